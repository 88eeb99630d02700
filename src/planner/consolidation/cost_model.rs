//! The cost model of consolidation: the saving that justifies a command's evictions and keeps the next command from
//! reverting it.

use jiff::Timestamp;

use crate::api::node_pool::ConsolidationPolicy;
use crate::catalog::CapacityType;
use crate::cluster::{PodInfo, Snapshot, StateNode};
use crate::planner::disruption::DisruptionCommand;

/// What a command must save for each ordinary pod that it evicts: dollars an hour, and a share of what the pod costs.
const MIN_SAVING_PER_EVICTION: f64 = 0.002;
const MIN_SAVING_RATIO_PER_EVICTION: f64 = 0.08;
/// The hours in which a saving must pay for the work that a Job loses.
const PAYBACK_HOURS: f64 = 4.0;
/// The share of the removed nodes' cost that must be saved in addition, so that nearly optimal nodes are not disrupted.
const SAVING_MARGIN: f64 = 0.01;
/// With fewer instance types to choose from, EC2 may have to use a spot pool with a high interruption rate.
const MIN_SPOT_TO_SPOT_TYPES: usize = 15;

fn compute_eviction_weight(pod: &PodInfo) -> f64 {
    let (cost, priority) = (f64::from(pod.deletion_cost), f64::from(pod.constraints().priority));
    (1.0 + cost / f64::from(1 << 27) + priority / f64::from(1 << 25)).clamp(0.1, 10.0)
}

fn list_reschedulable_pods<'a>(
    snapshot: &'a Snapshot,
    node: &StateNode,
) -> impl Iterator<Item = &'a PodInfo> + use<'a> {
    snapshot.list_node_pods(node).map(|pod| &**pod).filter(|pod| pod.is_reschedulable())
}

/// The cost assigned to evicting a node's pods, in dollars an hour.
pub fn compute_eviction_cost(snapshot: &Snapshot, node: &StateNode, now: Timestamp) -> f64 {
    let cost = |pod: &PodInfo| {
        let (requests, capacity) = (&pod.constraints().requests, &node.capacity);
        let share = f64::max(
            requests.cpu as f64 / capacity.cpu.max(1) as f64,
            requests.memory as f64 / capacity.memory.max(1) as f64,
        );
        let own_cost = share * node.price.unwrap_or(0.0);
        let job_started = pod.started.filter(|_| pod.signature.is_owned_by("Job"));
        let hours_lost = job_started.map_or(0.0, |started| now.duration_since(started).as_secs_f64().max(0.0) / 3600.0);
        (MIN_SAVING_PER_EVICTION + own_cost * MIN_SAVING_RATIO_PER_EVICTION) * compute_eviction_weight(pod)
            + own_cost * hours_lost / PAYBACK_HOURS
    };
    list_reschedulable_pods(snapshot, node).map(cost).sum()
}

/// The maximum hourly cost of the replacements for these nodes, which are of one pool.
pub fn compute_max_replacement_cost(snapshot: &Snapshot, nodes: &[&StateNode], now: Timestamp) -> f64 {
    let cost = |node: &StateNode| snapshot.compute_node_cost(node).unwrap_or(0.0);
    let removed_cost = snapshot.compute_savings(&Vec::from_iter(nodes.iter().map(|node| node.id.clone())));
    let mut min_saving =
        nodes.iter().map(|node| compute_eviction_cost(snapshot, node, now)).sum::<f64>() + SAVING_MARGIN * removed_cost;
    let name = nodes.first().and_then(|node| node.get_pool_name());
    let pool = name.and_then(|name| snapshot.pools().get(name));
    if pool.is_some_and(|pool| pool.spec.disruption.consolidation_policy == ConsolidationPolicy::Balanced) {
        // The share of the pool's cost that is saved must be half the share of its pods that are disrupted.
        let disruption =
            |node: &StateNode| 1.0 + list_reschedulable_pods(snapshot, node).map(compute_eviction_weight).sum::<f64>();
        let pool_nodes = || snapshot.nodes().filter(|node| node.get_pool_name() == name);
        let share = nodes.iter().map(|node| disruption(node)).sum::<f64>() / pool_nodes().map(disruption).sum::<f64>();
        min_saving = min_saving.max(share / 2.0 * pool_nodes().map(cost).sum::<f64>());
    }
    removed_cost - min_saving
}

/// Drops the instance types with which `command` could exceed `max_cost`. Returns whether enough types remain.
pub fn filter_types_by_cost(command: &mut DisruptionCommand, max_cost: f64, from_spot: bool) -> bool {
    let headroom = max_cost / command.launch.iter().map(|launch| launch.hourly_cost).sum::<f64>();
    max_cost > 0.0
        && command.launch.iter_mut().all(|launch| {
            let max_type_cost = launch.hourly_cost * headroom;
            launch.types.retain(|(_, cost)| *cost <= max_type_cost);
            let mut min_type_count = launch.fewest_types;
            if from_spot && launch.capacity_type == CapacityType::Spot {
                // Whichever of these EC2 picks has fewer than `min_type_count` cheaper types, so it is not replaced
                // again.
                min_type_count = min_type_count.max(MIN_SPOT_TO_SPOT_TYPES);
                launch.types.truncate(min_type_count);
            }
            launch.types.len() >= min_type_count
        })
}
