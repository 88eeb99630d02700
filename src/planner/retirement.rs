//! Simulates the migration of node groups' pods to NodePools.

use jiff::Timestamp;
use serde::Serialize;

use super::Plan;
use super::pack::SearchEffort;
use super::provision::{SchedulingProblem, list_pods_to_schedule};
use crate::cluster::{Name, Snapshot, StateNode};

/// A pod that blocks the scale-down of its node in a node group, but would not block consolidation in a NodePool.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct UnprotectedPod {
    pub pod: Name,
    pub protection: String,
}

/// The plan that removes all nodes of the node groups `sources`, ignoring timers, budgets and blocking pods.
pub fn plan_retirement(snapshot: &Snapshot, sources: &[Name], now: Timestamp) -> (Plan, Vec<UnprotectedPod>) {
    let is_retired = |node: &StateNode| sources.iter().any(|source| node.get_source_name() == Some(source));
    let retired = || snapshot.nodes().filter(|node| is_retired(node) && !snapshot.is_marked_for_deletion(node));
    let pods = || retired().flat_map(|node| snapshot.list_node_pods(node)).filter(|pod| pod.is_reschedulable());
    let problem = SchedulingProblem::new(snapshot, list_pods_to_schedule(snapshot, now).chain(pods()), now);
    let plan = problem.build_plan(
        problem.simulate(SearchEffort::Full, |node| !snapshot.is_marked_for_deletion(node) && !is_retired(node)),
    );

    let evictable = pods().filter(|pod| {
        snapshot.find_disruption_blocker(pod, now).or_else(|| snapshot.find_consolidation_blocker(pod, now)).is_none()
    });
    let unprotected = evictable.filter_map(|pod| {
        Some(UnprotectedPod {
            pod: pod.key.clone(),
            protection: snapshot.find_scale_down_blocker(pod, now)?.to_string(),
        })
    });
    (Plan { remove: retired().map(|node| node.id.clone()).collect(), ..plan }, unprotected.collect())
}
