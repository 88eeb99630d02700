//! Checks and orders the bindings that Dovetail makes instead of kube-scheduler, against the current state.

use std::collections::{HashMap, HashSet};

use super::provision::list_assignments;
use crate::cluster::{
    Name, NodeId, NodeView, OfferingIndex, PredicateFailure, Simulation, Snapshot, StateNode, is_ephemeral,
};

/// Up to this many bindings can be sent one after another within the time for which a node with pods may stay held.
const MAX_ORDERED_BINDINGS: usize = 50;

/// The pods to bind now, each with its node.
#[derive(Debug, Default)]
pub struct BindingPlan {
    pub bindings: Vec<(Name, Name)>,
    /// If false, `bindings` is grouped by node: the set was checked in a valid order, but is not sent in that order.
    pub is_ordered: bool,
}

fn has_node(state_node: &StateNode) -> bool {
    state_node.node.is_some()
}

/// Checks that kube-scheduler would allow the unbound `pod` on `node` now, with capacity reserved for DaemonSets.
pub fn check_binding(snapshot: &Snapshot, pod: &str, node: &str) -> Result<(), PredicateFailure> {
    let (groups, mut failures) = snapshot.group_pods([snapshot.get_pod(pod).ok_or(PredicateFailure::NodeRemoved)?]);
    if let Some((_, failure)) = failures.pop() {
        return Err(failure);
    }
    let offering_index = OfferingIndex::default();
    let simulation = Simulation::new(snapshot, &groups, &offering_index, NodeView::Current, has_node);
    simulation.check_predicates(
        0,
        simulation.get_node_index(&NodeId::Node(node.into())).ok_or(PredicateFailure::NodeRemoved)?,
    )
}

/// The bindings to make now on the `held` nodes, which are in order of urgency. A node is released seconds after its
/// first binding, so one that `may_wait` accepts gets none until all of its pods can be bound.
pub fn plan_bindings(snapshot: &Snapshot, held: &[NodeId], may_wait: impl Fn(&str) -> bool) -> BindingPlan {
    let mut nodes = held.to_vec();
    loop {
        let (mut bindings, mut deferred) = order_bindings(snapshot, &nodes);
        deferred.retain(|node| may_wait(node));
        if bindings.len() > MAX_ORDERED_BINDINGS {
            let ranks: HashMap<_, _> = held.iter().map(NodeId::name).zip(0..).collect();
            bindings.retain(|(_, node)| !deferred.contains(node));
            bindings.sort_by_key(|(_, node)| ranks.get(node));
            return BindingPlan { bindings, is_ordered: false };
        }
        // The topology spread constraints on a node that cannot wait may depend on the bindings of any other.
        if deferred.is_empty() || bindings.iter().any(|(_, node)| !may_wait(node)) {
            return BindingPlan { bindings, is_ordered: true };
        }
        nodes.retain(|id| !deferred.contains(id.name()));
    }
}

/// The pods to bind to the `held` nodes now, each with its node, in an order in which every binding is allowed; and the
/// nodes that are expected to admit more of their assigned pods later. A pending pod of higher priority comes before
/// the assigned pods, since the hold blocks it too.
fn order_bindings(snapshot: &Snapshot, held: &[NodeId]) -> (Vec<(Name, Name)>, HashSet<Name>) {
    let held: Vec<_> = held
        .iter()
        .filter_map(|id| snapshot.get_node(id))
        .filter(|node| is_ready_for_binding(snapshot, node))
        .collect();
    let held_ids: HashSet<_> = held.iter().map(|node| &node.id).collect();
    let is_assigned = |pod: &str| snapshot.get_assigned_node(pod).is_some_and(|node| held_ids.contains(&node.id));
    let waiting = || snapshot.list_pending_pods().filter(|_| !held.is_empty());
    let Some(lowest_priority) =
        waiting().filter(|pod| is_assigned(&pod.key)).map(|pod| pod.constraints().priority).min()
    else {
        return Default::default();
    };
    let (groups, _) = snapshot
        .group_pods(waiting().filter(|pod| pod.constraints().priority > lowest_priority || is_assigned(&pod.key)));
    let offering_index = OfferingIndex::default();
    let mut simulation = Simulation::new(snapshot, &groups, &offering_index, NodeView::Current, has_node);
    let nodes: Vec<_> = held.iter().filter_map(|node| simulation.get_node_index(&node.id)).collect();
    let has_drivers = |simulation: &Simulation, group: usize, node_index: usize| {
        groups[group]
            .storage
            .attachments
            .iter()
            .all(|volume| simulation.get_reported_limit(node_index, &volume.driver).is_some())
    };

    let mut order = Vec::new();
    let all: Vec<_> = (0..groups.len()).collect();
    for tier in
        all.chunk_by(|&a, &b| groups[a].signature.constraints.priority == groups[b].signature.constraints.priority)
    {
        let in_tier = |group: usize| (tier[0]..=tier[tier.len() - 1]).contains(&group);
        let bindable = list_assignments(&simulation).filter(|&(assignment, node_index)| {
            let pod = &groups[assignment.group].pods[assignment.pod];
            in_tier(assignment.group)
                && is_assigned(&pod.key)
                && !snapshot.requires_scheduler(pod)
                && has_drivers(&simulation, assignment.group, node_index)
        });
        let bindable = bindable.collect();
        order.extend(simulation.apply_assignments(bindable));
        for &group in tier.iter().filter(|&&group| groups[group].signature.constraints.priority > lowest_priority) {
            for &node_index in &nodes {
                while !simulation.unassigned[group].is_empty() && simulation.try_assign_pod(group, node_index).is_ok() {
                    // If Dovetail may not bind the pod, its capacity stays reserved for kube-scheduler to bind it.
                    let assignment = simulation.nodes[node_index].assignments.last().copied().filter(|assignment| {
                        !snapshot.requires_scheduler(&groups[group].pods[assignment.pod])
                            && has_drivers(&simulation, group, node_index)
                    });
                    order.extend(assignment.map(|assignment| (assignment, node_index)));
                }
            }
        }
    }
    let bindings = order.into_iter().filter_map(|(assignment, node_index)| {
        Some((
            groups[assignment.group].pods[assignment.pod].key.clone(),
            simulation.nodes[node_index].as_existing()?.get_node_name()?.clone(),
        ))
    });
    // A pod whose capacity is taken is assigned elsewhere by the next plan, so its node does not wait for it.
    let unbound = list_assignments(&simulation).filter_map(|(assignment, index)| {
        let (pod, node) = (&groups[assignment.group].pods[assignment.pod], simulation.nodes[index].as_existing()?);
        let may_fit = !node.initialized
            || pod.constraints().requests.find_exceeded(&simulation.compute_available(index)).is_none();
        (may_fit && held_ids.contains(&node.id) && !snapshot.requires_scheduler(pod)).then_some(node)
    });
    let incomplete = unbound.chain(held.iter().copied().filter(|node| awaits_daemon_binding(snapshot, node)));
    (bindings.collect(), incomplete.map(|node| node.id.name().clone()).collect())
}

/// Whether kube-scheduler has yet to process a DaemonSet's pod for this node. After a release it could allocate that
/// capacity to other pods.
fn awaits_daemon_binding(snapshot: &Snapshot, node: &StateNode) -> bool {
    let owners = snapshot.list_missing_daemons(node).into_iter().filter_map(|daemon| daemon.owner.as_ref());
    owners
        .map(|owner| snapshot.get_replica_counts(owner))
        .any(|counts| counts.live > counts.bound + counts.unschedulable)
}

/// Whether a node is ready, not being removed and free of startup taints. This applies even to pods that tolerate them.
fn is_ready_for_binding(snapshot: &Snapshot, node: &StateNode) -> bool {
    let is_transient =
        |taint| is_ephemeral(taint) || node.claim.as_ref().is_some_and(|claim| claim.has_startup_taint(taint));
    node.is_ready()
        && !snapshot.is_marked_for_deletion(node)
        && !node.get_properties(NodeView::Current).taints.iter().any(is_transient)
}
