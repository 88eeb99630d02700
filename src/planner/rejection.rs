//! Finds pods that stay unschedulable past a timeout although the simulation predicts that they fit.
//!
//! kube-scheduler has predicates that Dovetail lacks, and gains more with each release. If it leaves a pod
//! unschedulable while a node passes every known predicate, the pod is assumed to fail an unknown one on that node.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::HasConditions;
use crate::api::conditions::{INITIALIZED, REGISTERED};
use crate::cluster::{
    Name, NodeView, OfferingIndex, PodEquivalenceGroup, PodInfo, Rejections, Simulation, Snapshot, StateNode,
};

/// What each pod in kube-scheduler's queue adds to the timeout. Its default rate limit allows 50 writes a second.
const TIMEOUT_PER_QUEUED_POD: Duration = Duration::from_millis(50);

/// kube-scheduler is assumed to have processed the pods and nodes created before the returned time.
fn compute_cutoff(snapshot: &Snapshot, now: Timestamp) -> Timestamp {
    let timeout =
        snapshot.settings().scheduler_timeout + TIMEOUT_PER_QUEUED_POD * snapshot.list_unbound_pods().count() as u32;
    now.checked_sub(timeout).unwrap_or(Timestamp::MIN)
}

/// The pods that kube-scheduler has marked unschedulable, and that are older than the timeout.
pub fn find_overdue_pods(snapshot: &Snapshot, now: Timestamp) -> Vec<&Arc<PodInfo>> {
    let cutoff = compute_cutoff(snapshot, now);
    let is_overdue = |pod: &&Arc<PodInfo>| {
        pod.is_real() && pod.unschedulable && pod.created.is_some_and(|created| created <= cutoff)
    };
    let mut pods = Vec::from_iter(snapshot.list_pending_pods().filter(is_overdue));
    if !pods.is_empty() {
        // A gang scheduler rejects all the pods of a workload until the last has a node.
        let awaits_node = |key: &&Name| snapshot.get_assigned_node(key).is_some_and(|node| !node.initialized);
        let awaiting = snapshot.assignments().keys().filter(awaits_node);
        let owners: HashSet<_> = awaiting.filter_map(|key| snapshot.get_pod(key)?.owner()).collect();
        pods.retain(|pod| pod.owner().is_none_or(|owner| !owners.contains(owner)));
    }
    pods
}

/// Each overdue pod that fits, at this moment, on nodes that are older than the timeout too.
pub fn find_rejections(snapshot: &Snapshot, now: Timestamp) -> Rejections {
    let (groups, _) = snapshot.group_pods(find_overdue_pods(snapshot, now));
    if groups.is_empty() {
        return Rejections::new();
    }
    let (cutoff, offering_index) = (compute_cutoff(snapshot, now), OfferingIndex::default());
    let is_past_timeout = |state_node: &StateNode| {
        let joined = state_node.node.as_ref().and_then(|node| node.creation_timestamp()).map(|time| time.0);
        let initialized = state_node.claim.as_ref().and_then(|claim| claim.get_true_since(INITIALIZED));
        state_node.initialized
            && state_node.is_ready()
            && !state_node.is_held()
            && joined.max(initialized) <= Some(cutoff)
    };
    let simulation =
        Simulation::new(snapshot, &groups, &offering_index, NodeView::Current, |state_node| state_node.node.is_some());
    let state_nodes =
        simulation.nodes.iter().enumerate().filter_map(|(index, node)| Some((index, node.as_existing()?)));
    let state_nodes = Vec::from_iter(
        state_nodes.filter(|(_, state_node)| is_past_timeout(state_node) && !state_node.is_fargate_or_hybrid()),
    );
    let mut rejections = Rejections::new();
    for (group_index, group) in groups.iter().enumerate() {
        let requests = &group.signature.constraints.requests;
        let fits = |index| {
            simulation.may_fit_requests(index, requests) && simulation.check_predicates(group_index, index).is_ok()
        };
        let fitting = state_nodes.iter().filter(|(index, _)| fits(*index));
        let nodes = Vec::from_iter(fitting.map(|(_, state_node)| state_node.id.name().clone()));
        if !nodes.is_empty() {
            rejections.extend(group.pods.iter().map(|pod| (pod.key.clone(), nodes.clone())));
        }
    }
    rejections
}

/// The rejections that apply to a plan at `now`: those stored in `snapshot`, or else newly computed.
pub(super) fn get_rejections(snapshot: &Snapshot, now: Timestamp) -> Rejections {
    snapshot.rejections().cloned().unwrap_or_else(|| find_rejections(snapshot, now))
}

/// Keeps each of `groups` off the nodes that have rejected one of its pods, and off those that failed to initialize.
pub(super) fn exclude_failed_nodes(snapshot: &Snapshot, groups: &mut [PodEquivalenceGroup], now: Timestamp) {
    if groups.is_empty() {
        return;
    }
    let has_timed_out = |node: &&StateNode| {
        let registered = node.claim.as_ref().and_then(|claim| claim.get_true_since(REGISTERED));
        registered.is_some_and(|registered| registered + snapshot.settings().initialization_timeout <= now)
    };
    let uninitialized = snapshot.nodes().filter(|node| !node.initialized).filter(has_timed_out);
    let uninitialized = Vec::from_iter(uninitialized.filter_map(StateNode::get_node_name));
    let rejections = get_rejections(snapshot, now);
    for group in groups.iter_mut().filter(|_| !(rejections.is_empty() && uninitialized.is_empty())) {
        let rejecting = group.pods.iter().filter_map(|pod| rejections.get(&pod.key)).flatten();
        let names = std::collections::BTreeSet::from_iter(rejecting.chain(uninitialized.iter().copied()));
        group.exclusions.exclude_nodes(names.into_iter());
    }
}
