//! Decides which nodes to cordon while they wait for replacement.

use jiff::{SignedDuration, Timestamp};

use super::{BudgetLimit, CandidateEvaluator, RemovalReason, UnremovableReason};
use crate::cluster::{BlockingPodReason, Snapshot, StateNode};

/// No node is cordoned for a pod that has run for longer than this, or whose protection lasts longer.
const MAX_CORDON_DURATION: SignedDuration = SignedDuration::from_hours(24);

/// For a node that is due for replacement. A node blocked by jobs would never become removable if new ones kept
/// arriving, and a pod scheduled to a retiring node group would be evicted twice. A node that is blocked indefinitely
/// is never cordoned.
pub fn should_cordon(
    snapshot: &Snapshot,
    evaluator: &CandidateEvaluator,
    node: &StateNode,
    reason: RemovalReason,
) -> bool {
    let ends_soon = |blocker: &UnremovableReason| match blocker {
        UnremovableReason::BlockingPod { reason: BlockingPodReason::DoNotDisrupt { until }, .. }
            if *until < evaluator.now + MAX_CORDON_DURATION =>
        {
            true
        }
        UnremovableReason::BlockingPod { pod, .. } => snapshot.get_pod(pod).is_some_and(|pod| {
            let started = pod.started.or(pod.created).unwrap_or(Timestamp::MAX);
            pod.runs_to_completion && started > evaluator.now - MAX_CORDON_DURATION
        }),
        _ => false,
    };
    let is_indefinite = |blocker: &UnremovableReason| match blocker {
        UnremovableReason::Budget { usage: quota, .. } => {
            matches!(quota.limit, BudgetLimit::Unreadable { .. } | BudgetLimit::Nodes { max_nodes: 0, until: None })
        }
        UnremovableReason::AwaitingRecovery(deficit) => deficit.is_overdue(evaluator.now),
        blocker => *blocker == UnremovableReason::NoSpareNode,
    };
    let abort_reasons = evaluator.list_abort_reasons(node, reason);
    let is_useful = match reason {
        RemovalReason::Retired => !snapshot.pools().is_empty(),
        RemovalReason::Drifted | RemovalReason::Expired => {
            node.is_cordoned_for_replacement() || !abort_reasons.is_empty()
        }
        _ => false,
    };
    is_useful
        && abort_reasons.iter().all(ends_soon)
        && !evaluator.list_unremovable_reasons(node, reason).iter().any(is_indefinite)
}
