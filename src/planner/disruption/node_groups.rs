//! Scale-down of node groups: which nodes are unremovable, which are unneeded, and how many may be removed at once.

use jiff::Timestamp;

use super::{
    AllowedDisruptions, CandidateEvaluator, DisruptionCommand, RemovalReason, TimerPolicy, UnremovableReason, is_empty,
    simulate_removal,
};
use crate::api::{Resources, node};
use crate::catalog::NodeGroup;
use crate::cluster::{BlockingPodReason, NodeId, NodeView, PodInfo, Snapshot, StateNode, UNNEEDED_TAINT};

const GPU: &str = "nvidia.com/gpu";
/// The chart puts it on Dovetail's own pods.
const CONTROLLER_POD_LABEL: &str = "dovetail.sh/controller";

/// What blocks the removal of a node group's node, apart from a pause, its annotations and blocking pods.
pub(super) fn list_abort_reasons(
    snapshot: &Snapshot,
    node: &StateNode,
    group: &NodeGroup,
    reason: RemovalReason,
) -> Vec<UnremovableReason> {
    let rules = snapshot.settings().groups.with_overrides(group);
    let mut reasons = Vec::from_iter(group.is_updating.then_some(UnremovableReason::GroupUpdating));
    reasons.extend((group.count_removable_instances() == 0).then_some(UnremovableReason::AtMinimum { min: group.min }));
    if reason == RemovalReason::Retired {
        let runs_dovetail =
            snapshot.list_node_pods(node).any(|pod| pod.signature.labels.contains_key(CONTROLLER_POD_LABEL));
        reasons.extend(runs_dovetail.then_some(UnremovableReason::RunsDovetail));
        reasons.extend((!snapshot.is_retiring(group)).then_some(UnremovableReason::NotRetiring));
        return reasons;
    }
    let switches = [
        ("scale-down-enabled", rules.scale_down_enabled),
        ("scale-down-unready-enabled", rules.scale_down_unready_enabled || node.is_ready()),
    ];
    reasons.extend(
        switches.into_iter().filter(|(_, is_on)| !is_on).map(|(flag, _)| UnremovableReason::ScaleDownDisabled { flag }),
    );
    let is_ignored = |pod: &PodInfo| {
        (rules.ignore_daemonsets_utilization && (pod.is_daemon() || pod.traits.acts_as_daemon))
            || (rules.ignore_mirror_pods_utilization && pod.is_mirror())
    };
    let (mut used, mut allocatable) =
        (Resources::default(), node.get_properties(NodeView::Current).allocatable.clone());
    for pod in snapshot.list_node_pods(node).filter(|pod| !pod.is_finished()) {
        if is_ignored(pod) { allocatable -= &pod.constraints().requests } else { used += &pod.constraints().requests }
    }
    let compute_utilization = |name| used.get(name) as f64 / allocatable.get(name).max(1) as f64;
    let (utilization, threshold) = match allocatable.get(GPU) {
        0 => (
            compute_utilization(Resources::CPU).max(compute_utilization(Resources::MEMORY)),
            rules.scale_down_utilization_threshold,
        ),
        _ => (compute_utilization(GPU), rules.scale_down_gpu_utilization_threshold),
    };
    reasons.extend(
        (utilization >= threshold).then_some(UnremovableReason::AboveUtilizationThreshold { utilization, threshold }),
    );
    reasons
}

/// The node groups' nodes that could all be removed together, with nothing launched.
pub fn find_unneeded_nodes(snapshot: &Snapshot, now: Timestamp) -> Vec<NodeId> {
    let evaluator = CandidateEvaluator::new(snapshot, TimerPolicy::Respect, now);
    // A reason that clears in seconds must not reset a node's `scale_down_unneeded_time` timer.
    let is_transient = |blocker: &UnremovableReason| {
        matches!(
            blocker,
            UnremovableReason::Budget { .. }
                | UnremovableReason::BlockingPod { reason: BlockingPodReason::Degraded { .. }, .. }
        )
    };
    let is_candidate = |node: &&StateNode| {
        node.group_instance.is_some()
            && evaluator.list_unremovable_reasons(node, RemovalReason::Unneeded).iter().all(is_transient)
    };
    let mut candidates: Vec<_> = snapshot.nodes().filter(is_candidate).collect();
    // Tainted nodes come first, or two nodes that could each take the other's pods would alternate forever.
    candidates.sort_by_cached_key(|node| (get_unneeded_since(node).unwrap_or(now), snapshot.get_requested(node).cpu));
    let ids: Vec<_> = candidates.iter().map(|node| node.id.clone()).collect();
    if ids.is_empty() {
        return ids;
    }
    let commands = plan_scale_down(
        &super::fork_for_simulation(snapshot, TimerPolicy::Ignore, now),
        &ids,
        evaluator.get_allowed_disruptions(RemovalReason::Unneeded),
        now,
    );
    commands.into_iter().flat_map(|planned| planned.remove).collect()
}

/// A command for each of these nodes whose pods fit on the nodes that remain after the earlier commands.
pub fn plan_scale_down(
    fork: &Snapshot,
    nodes: &[NodeId],
    mut allowed_disruptions: AllowedDisruptions,
    now: Timestamp,
) -> Vec<DisruptionCommand> {
    let (mut after, mut commands) = (fork.clone(), Vec::new());
    for node in nodes.iter().filter_map(|id| fork.get_node(id)) {
        let Some(remaining) = node
            .get_source_name()
            .and_then(|source| allowed_disruptions.get_mut(source))
            .filter(|remaining| **remaining > 0)
        else {
            continue;
        };
        let command = match is_empty(&after, node) {
            true => Ok(DisruptionCommand::from_removal(&after, node.id.clone())),
            false => simulate_removal(&after, std::slice::from_ref(&node.id), false, now),
        };
        if let Ok(command) = command {
            command.apply_to(&mut after);
            *remaining -= 1;
            commands.push(command);
        }
    }
    commands
}

pub fn get_unneeded_since(state_node: &StateNode) -> Option<Timestamp> {
    let unneeded_taint =
        node::get_taints(state_node.node.as_ref()?).iter().find(|taint| taint.key == UNNEEDED_TAINT)?;
    Timestamp::from_second(unneeded_taint.value.as_ref()?.parse().ok()?).ok()
}

/// When a node will have been unneeded for `scale_down_unneeded_time`, or `scale_down_unready_time` if it is not ready.
pub fn get_removable_time(snapshot: &Snapshot, node: &StateNode) -> Option<Timestamp> {
    let rules = snapshot.settings().groups.with_overrides(snapshot.get_node_group(node)?);
    let delay = if node.is_ready() { rules.scale_down_unneeded_time } else { rules.scale_down_unready_time };
    get_unneeded_since(node)?.checked_add(delay).ok()
}
