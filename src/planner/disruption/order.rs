//! Orders voluntary evictions. kube-scheduler places each replacement pod wherever it fits, so a small pod that is
//! evicted first can fragment the capacity that was planned for a large one.

use std::collections::{BTreeMap, HashSet};

use jiff::{SignedDuration, Timestamp};

use super::RemovalReason;
use crate::api::conditions::DISRUPTION_REASON;
use crate::api::{HasConditions, Resources};
use crate::cluster::{NodeId, NodeView, PodInfo, Snapshot, StateNode};
use crate::planner::Launch;

/// How long after the start of its drain a pod stops waiting for larger ones.
const ORDERING_TIMEOUT: SignedDuration = SignedDuration::from_mins(5);

/// How long after its last replacement pod was created a drain is considered idle.
const IDLE_TIMEOUT: SignedDuration = SignedDuration::from_secs(15);

/// The annotation on a deleted NodeClaim whose instance EC2 is about to terminate. Its value is the reason.
pub const INTERRUPTED: &str = "dovetail.sh/interrupted";

/// Whether `launches` are only for pods that still run on nodes being consolidated, while other evictions proceed.
/// Each of those changes what is left over, and one launch at the end packs better than a small one after each.
pub fn should_defer_launches(snapshot: &Snapshot, launches: &[Launch], now: Timestamp) -> bool {
    let get_consolidation_start = |pod: &PodInfo| {
        let claim =
            snapshot.get_pod_node(pod)?.claim.as_ref().filter(|claim| claim.get_annotation(INTERRUPTED).is_none())?;
        let is_consolidated = claim.get_condition(DISRUPTION_REASON)?.reason == RemovalReason::Underutilized.as_str();
        snapshot.get_drain_start(pod).filter(|start| is_consolidated && now < *start + ORDERING_TIMEOUT)
    };
    let keys = || launches.iter().flat_map(|launch| &launch.pods);
    let starts: Option<Vec<_>> = keys().map(|key| get_consolidation_start(snapshot.get_pod(key)?)).collect();
    let Some(latest_start) = starts.into_iter().flatten().max() else { return false };
    let draining =
        Vec::from_iter(snapshot.pods().filter(|pod| pod.is_reschedulable() && get_consolidation_start(pod).is_some()));
    let owners: HashSet<_> = draining.iter().map(|pod| pod.owner()).collect();
    let replacement_times = snapshot.pods().filter(|pod| owners.contains(&pod.owner())).filter_map(|pod| pod.created);
    draining.len() > keys().count() && replacement_times.fold(latest_start, Timestamp::max) > now - IDLE_TIMEOUT
}

pub struct EvictionOrder<'a> {
    snapshot: &'a Snapshot,
    now: Timestamp,
    destinations: BTreeMap<&'a NodeId, Destination<'a>>,
}

/// A schedulable node to which pods are assigned.
struct Destination<'a> {
    node: &'a StateNode,
    available: Resources,
    /// `available`, less the requests of the assigned pods.
    unassigned: Resources,
    /// The largest `compute_size` among the assigned pods that can move next.
    largest_size: i64,
}

/// A pod's requests as a scalar, with one core equal to 4 GiB.
fn compute_size(pod: &PodInfo) -> i64 {
    let requests = &pod.constraints().requests;
    requests.cpu.saturating_add(requests.memory >> 22)
}

impl<'a> EvictionOrder<'a> {
    pub fn new(snapshot: &'a Snapshot, now: Timestamp) -> Self {
        let mut destinations = BTreeMap::new();
        for (pod, node) in
            snapshot.assignments().iter().filter_map(|(key, id)| snapshot.get_pod(key).zip(snapshot.get_node(id)))
        {
            if pod.is_buffer() || !node.is_ready() || node.is_cordoned() {
                continue;
            }
            let destination = destinations.entry(&node.id).or_insert_with(|| {
                let mut available = node.get_properties(NodeView::Current).allocatable.clone();
                available -= &snapshot.get_requested(node);
                Destination { node, unassigned: available.clone(), available, largest_size: 0 }
            });
            destination.unassigned -= &pod.constraints().requests;
            // A critical pod, or one with an affinity, may itself be waiting for smaller pods to move.
            let is_blocked =
                pod.critical || !pod.constraints().affinity.is_empty() || pod.get_protection_end(now).is_some();
            if !is_blocked && snapshot.get_pod_node(pod).is_none_or(StateNode::is_deleting) {
                destination.largest_size = destination.largest_size.max(compute_size(pod));
            }
        }
        Self { snapshot, now, destinations }
    }

    /// Whether the replacement of `pod` could take capacity that is assigned to a pod at least 1.5 times its size.
    pub fn must_wait(&self, pod: &PodInfo) -> bool {
        let is_in_time = self.snapshot.get_drain_start(pod).is_some_and(|start| self.now < start + ORDERING_TIMEOUT);
        let Some(assigned) = self.snapshot.get_assigned_node(&pod.key).filter(|_| is_in_time) else { return false };
        let (constraints, size) = (pod.constraints(), compute_size(pod));
        self.destinations.values().any(|Destination { node, available, unassigned, largest_size }| {
            *largest_size > size.saturating_add(size / 2)
                && node.id != assigned.id
                && constraints.requests.find_exceeded(available).is_none()
                && constraints.requests.find_exceeded(unassigned).is_some()
                && constraints.node_rules.tolerates_taints(&node.get_properties(NodeView::Current).taints)
                && constraints.node_rules.matches_labels(&node.get_labels(NodeView::Current))
        })
    }
}
