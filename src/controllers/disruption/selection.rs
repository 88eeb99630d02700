//! Selects the next disruption commands: empty nodes first, then drifted or expiring nodes, then consolidation.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;

use tokio::task::block_in_place;
use tokio::time::Instant;

use super::cordon;
use crate::api::{HasConditions, conditions::DISRUPTION_REASON};
use crate::cluster::{NodeId, StateNode};
use crate::controllers::runtime::work_queue::log_reconcile_error;
use crate::controllers::{Context, PendingEvent, State};
use crate::metrics;
use crate::planner;
use crate::planner::disruption::{
    self, AllowedDisruptions, CandidateEvaluator, DisruptionCommand, RemovalReason, TimerPolicy, UnremovableReason,
    is_empty,
};

const REASON_ORDER: [RemovalReason; 8] = [
    RemovalReason::Empty,
    RemovalReason::Expired,
    RemovalReason::Drifted,
    RemovalReason::Crowded,
    RemovalReason::Retired,
    RemovalReason::Unneeded,
    RemovalReason::ShareDeficit,
    RemovalReason::Underutilized,
];
/// Consolidation is skipped while more pods than this are pending, because spare capacity is not yet known.
const MAX_PENDING_PODS: usize = 200;

/// By node: the earliest time at which to retry it after a failed command.
pub type RetryTimes = HashMap<NodeId, Instant>;

/// The nodes that are removable for one reason.
struct Candidates {
    removal_reason: RemovalReason,
    nodes: Vec<NodeId>,
    allowed: AllowedDisruptions,
}

pub async fn select_commands(
    ctx: &Context,
    with_consolidation: bool,
    retry_after: &mut RetryTimes,
) -> anyhow::Result<Vec<(RemovalReason, DisruptionCommand)>> {
    let (state, now) = (ctx.lock_state().await, Timestamp::now());
    let (candidate_sets, cordon_changes) =
        block_in_place(|| find_candidates(ctx, &state, with_consolidation, retry_after, now));
    let fork = (!candidate_sets.is_empty()).then(|| state.snapshot.clone());
    drop(state);
    cordon::apply_changes(ctx, &cordon_changes)
        .await
        .unwrap_or_else(|error| log_reconcile_error("disrupt", "", &error));
    let Some(fork) = fork else { return Ok(Vec::new()) };
    let forked = block_in_place(|| disruption::fork_for_simulation(&fork, TimerPolicy::Respect, now));
    let mut selected = Vec::<(RemovalReason, DisruptionCommand)>::new();
    for Candidates { removal_reason, nodes, allowed } in candidate_sets {
        let started = Instant::now();
        let (commands, unschedulable) = block_in_place(|| match removal_reason {
            RemovalReason::Empty => (planner::plan_empty_node_removals(&forked, &nodes, allowed), Vec::new()),
            RemovalReason::Underutilized => {
                (planner::plan_consolidation_commands(&forked, &nodes, allowed, now), Vec::new())
            }
            RemovalReason::ShareDeficit => (planner::shares::plan_commands(&forked, &nodes, allowed, now), Vec::new()),
            RemovalReason::Unneeded => (disruption::plan_scale_down(&forked, &nodes, allowed, now), Vec::new()),
            RemovalReason::Drifted | RemovalReason::Expired | RemovalReason::Retired | RemovalReason::Crowded => {
                disruption::plan_replacements(&forked, &nodes, allowed, now)
            }
        });
        metrics::DISRUPTION_PLANNING.observe(
            [&removal_reason.as_str().to_lowercase(), removal_reason.to_consolidation_type()],
            started.elapsed(),
        );
        for rejected in unschedulable {
            if let Some(node) = fork.get_pod(&rejected.pod).and_then(|pod| fork.get_pod_node(pod)) {
                emit_blocked_event(
                    ctx,
                    node,
                    "DisruptionBlocked",
                    &format!("the pod {} would have no node: {}", rejected.pod, rejected.reason),
                );
                retry_after.insert(node.id.clone(), Instant::now() + ctx.timings.refresh);
            }
        }
        // A command for a later reason that conflicts with these is dropped when it starts.
        selected.extend(commands.into_iter().map(|command| (removal_reason, command)));
    }
    Ok(selected)
}

fn find_candidates(
    ctx: &Context,
    state: &State,
    with_consolidation: bool,
    retry_after: &RetryTimes,
    now: Timestamp,
) -> (Vec<Candidates>, Vec<cordon::CordonChange>) {
    let snapshot = &state.snapshot;
    if !state.has_planned {
        return Default::default();
    }
    let evaluator = CandidateEvaluator::new(snapshot, TimerPolicy::Respect, now);
    let mut due = disruption::find_nodes_to_replace(snapshot, &evaluator, now);
    let cordon_changes = cordon::compute_changes(snapshot, &evaluator, &due);
    let unneeded = crate::controllers::state::node_groups::list_removable_nodes(state, &ctx.settings.groups, now);
    let unneeded = Vec::from_iter(unneeded.into_iter().filter(|node| due.iter().all(|(other, _)| other.id != node.id)));
    due.extend(unneeded.into_iter().map(|node| (node, RemovalReason::Unneeded)));
    if with_consolidation {
        let unschedulable: HashSet<_> = state.unschedulable.iter().map(|rejected| &rejected.pod).collect();
        let pending = || snapshot.list_pending_pods().filter(|pod| !unschedulable.contains(&pod.key));
        let are_pods_assigned = pending().filter(|pod| pod.is_real()).nth(MAX_PENDING_PODS).is_none()
            && pending().all(|pod| snapshot.get_assigned_node(&pod.key).is_some());
        // A pool is not consolidated further until the pods of its previous command have been rescheduled.
        let is_draining = |node: &&StateNode| {
            let is_disrupted = node.claim.as_ref().is_some_and(|claim| claim.is_true(DISRUPTION_REASON));
            is_disrupted && snapshot.list_displaced_pods(node, now).next().is_some()
        };
        let draining_pools: HashSet<_> = snapshot.nodes().filter(is_draining).map(StateNode::get_pool_name).collect();
        let already_due: HashSet<_> = due.iter().map(|(node, _)| node.id.clone()).collect();
        let others = snapshot
            .nodes()
            .filter(|node| are_pods_assigned && node.group_instance.is_none() && !already_due.contains(&node.id));
        let others = others.filter(|node| is_empty(snapshot, node) || !draining_pools.contains(&node.get_pool_name()));
        due.extend(others.map(|node| (node, evaluator.get_consolidation_reason(node))));
        let share_candidates =
            planner::shares::find_candidates(snapshot).into_iter().filter(|node| !already_due.contains(&node.id));
        due.extend(share_candidates.map(|node| (node, RemovalReason::ShareDeficit)));
    }
    due.retain(|(node, removal_reason)| {
        !retry_after.contains_key(&node.id) && check_removable(ctx, &evaluator, node, *removal_reason)
    });
    let collect_candidates = |removal_reason| {
        let nodes: Vec<_> = due.iter().filter(|due| due.1 == removal_reason).map(|(node, _)| node.id.clone()).collect();
        (!nodes.is_empty()).then(|| Candidates {
            removal_reason,
            nodes,
            allowed: evaluator.get_allowed_disruptions(removal_reason),
        })
    };
    (REASON_ORDER.into_iter().filter_map(collect_candidates).collect(), cordon_changes)
}

fn check_removable(
    ctx: &Context,
    evaluator: &CandidateEvaluator,
    node: &StateNode,
    removal_reason: RemovalReason,
) -> bool {
    let blockers = evaluator.list_unremovable_reasons(node, removal_reason);
    let reason = match blockers.first() {
        Some(
            UnremovableReason::StaticPool
            | UnremovableReason::NeverConsolidated
            | UnremovableReason::OnlyWhenEmpty
            | UnremovableReason::NoPrice,
        ) => "Unconsolidatable",
        Some(
            UnremovableReason::NoPool
            | UnremovableReason::Starting
            | UnremovableReason::BeingRemoved
            | UnremovableReason::HasAssignedPods
            | UnremovableReason::RecentPodEvent { .. },
        )
        | None => "",
        Some(_) => "DisruptionBlocked",
    };
    if !reason.is_empty() {
        emit_blocked_event(ctx, node, reason, &blockers[0].to_string());
    }
    blockers.is_empty()
}

fn emit_blocked_event(ctx: &Context, node: &StateNode, reason: &'static str, detail: &str) {
    let message = format!("The node stays: {detail}");
    ctx.events.publish_for_node(node, |object| PendingEvent {
        dedupe_timeout: Duration::from_mins(15),
        ..PendingEvent::normal(object, reason, &message)
    });
}
