//! Pods are evicted one at a time, so each replacement pod must be schedulable while the others are still on their old
//! nodes.

use std::sync::Arc;

use crate::cluster::{NodeOrigin, NodeView, OfferingIndex, PodInfo, PredicateFailure, Simulation, Snapshot, StateNode};

/// The pods of `planned` that cannot reach their assigned nodes in any order, such as replicas that must share a node.
pub fn find_blocked_pods(planned: &Simulation) -> Vec<(Arc<PodInfo>, PredicateFailure)> {
    let (snapshot, groups) = (planned.snapshot, planned.groups);
    let has_topology_constraints =
        |group: usize| planned.topology.list_checks(group, groups[group].get_max_relaxation_level()).next().is_some();
    if !(0..groups.len()).any(has_topology_constraints) {
        return Vec::new();
    }
    let mut simulation = Simulation::new(snapshot, groups, planned.offering_index, NodeView::Predicted, |state_node| {
        !snapshot.is_marked_for_deletion(state_node)
    });
    simulation.relaxation_levels = groups.iter().map(|group| group.get_max_relaxation_level()).collect();
    simulation.limits.remaining.fill(i64::MAX / 2);
    let mut waiting = Vec::new();
    for node in planned.nodes.iter().filter(|node| !node.assignments.is_empty()) {
        let target = match node.origin {
            NodeOrigin::Existing(state_node) => simulation.get_node_index(&state_node.id),
            _ => node.as_offering().and_then(|offering_ref| simulation.add_node(offering_ref).ok()),
        };
        waiting.extend(
            target
                .into_iter()
                .flat_map(|node_index| node.assignments.iter().map(move |assignment| (*assignment, node_index))),
        );
    }
    loop {
        let (before, mut failures) = (waiting.len(), Vec::new());
        waiting.retain(|&(assignment, node_index)| {
            let outcome = simulation.try_move_pod(assignment.group, assignment.pod, node_index);
            outcome
                .map_err(|failure| failures.push((groups[assignment.group].pods[assignment.pod].clone(), failure)))
                .is_err()
        });
        if waiting.len() == before {
            return failures;
        }
    }
}

/// Whether the replacement of the running `pod` could run on a node right after the eviction. `incoming` are the
/// replacement pods already expected on that node.
pub fn can_reschedule_on<'p>(
    snapshot: &Snapshot,
    pod: &Arc<PodInfo>,
    state_node: &StateNode,
    incoming: impl Iterator<Item = &'p Arc<PodInfo>>,
) -> bool {
    let ((groups, _), offering_index) = (snapshot.group_pods([pod]), OfferingIndex::default());
    let mut simulation = Simulation::new(snapshot, &groups, &offering_index, NodeView::Predicted, |state_node| {
        state_node.node.is_some()
    });
    let is_schedulable = state_node.initialized
        && state_node.is_ready()
        && !snapshot.is_marked_for_deletion(state_node)
        && !groups.is_empty();
    let Some(node_index) = simulation.get_node_index(&state_node.id).filter(|_| is_schedulable) else { return false };
    simulation.relaxation_levels[0] = groups[0].get_max_relaxation_level();
    incoming.for_each(|other| simulation.nodes[node_index].requested += &other.constraints().requests);
    simulation.adjust_topology_counts(0, 0, -1);
    simulation.check_predicates(0, node_index).is_ok()
}
