//! `dovetail explain node`: why a node is not removed, and what removing it would save.

use anyhow::Context as _;
use jiff::Timestamp;
use serde::Serialize;

use super::terminal::format_count;
use crate::cluster::{NodeId, Snapshot, StateNode};
use crate::planner;
use crate::planner::disruption::{self, CandidateEvaluator, RemovalReason, TimerPolicy};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    node: NodeId,
    hourly_cost: Option<f64>,
    /// The cause for which it would go.
    cause: &'static str,
    holds: Vec<RemovalBlocker>,
    /// Of removing this node alone. Absent if a pod would have nowhere to go.
    hourly_saving: Option<f64>,
    removal: String,
}

#[derive(Serialize)]
struct RemovalBlocker {
    reason: String,
    until: Option<Timestamp>,
}

impl NodeReport {
    pub fn new(snapshot: &Snapshot, name: &str) -> anyhow::Result<Self> {
        let (name, now) = (name.rsplit('/').next().unwrap_or(name), Timestamp::now());
        let state_node =
            snapshot.get_node(&NodeId::Node(name.into())).or_else(|| snapshot.get_node(&NodeId::Claim(name.into())));
        let state_node = state_node.with_context(|| format!("there is no Node or NodeClaim {name}"))?;
        let evaluator = CandidateEvaluator::new(snapshot, TimerPolicy::Respect, now);
        let due = disruption::find_nodes_to_replace(snapshot, &evaluator, now)
            .into_iter()
            .find(|(due, _)| due.id == state_node.id);
        let cause = due.map_or(evaluator.get_consolidation_reason(state_node), |(_, cause)| cause);
        let holds = evaluator
            .list_unremovable_reasons(state_node, cause)
            .into_iter()
            .map(|blocker| RemovalBlocker { reason: blocker.to_string(), until: blocker.get_end_time() });
        let (hourly_saving, removal) = describe_removal(snapshot, state_node, cause, now);
        let (node, hourly_cost) = (state_node.id.clone(), snapshot.compute_node_cost(state_node));
        Ok(Self { node, hourly_cost, cause: cause.as_str(), holds: holds.collect(), hourly_saving, removal })
    }

    pub fn format_text(&self) -> String {
        let cost = self.hourly_cost.map(|cost| format!(" (${cost:.4} an hour)")).unwrap_or_default();
        let holds: String = self.holds.iter().map(|blocker| format!("  - {}\n", blocker.reason)).collect();
        let conclusion = if holds.is_empty() { "is held by nothing." } else { "stays, because" };
        format!("{}{cost} {conclusion}\n{holds}{}\n", self.node, self.removal)
    }
}

fn describe_removal(
    snapshot: &Snapshot,
    node: &StateNode,
    cause: RemovalReason,
    now: Timestamp,
) -> (Option<f64>, String) {
    let (forked, sources) = (disruption::fork_for_simulation(snapshot, TimerPolicy::Ignore, now), [node.id.clone()]);
    let command = match disruption::simulate_replacement(&forked, &sources, now) {
        Ok(command) => command,
        Err(unschedulable) => {
            return (
                None,
                format!(
                    "Without it, the pod {} would have no node: {}.",
                    unschedulable[0].pod, unschedulable[0].reason
                ),
            );
        }
    };
    let pods = format_count(snapshot.list_node_pods(node).filter(|pod| pod.is_reschedulable()).count(), "pod");
    let types: Vec<_> = command.launch.iter().map(|launch| launch.instance_type.as_str()).collect();
    let launch = if types.is_empty() { "nothing".into() } else { types.join(" and ") };
    let change = if command.hourly_saving < 0.0 { "cost" } else { "save" };
    let is_worthwhile = || {
        let allowed = node.get_pool_name().map(|pool| (pool.into(), 1)).into_iter().collect();
        !planner::plan_consolidation_commands(&forked, &sources, allowed, now).is_empty()
    };
    let conclusion = match cause {
        RemovalReason::Drifted => "It has drifted, so it is due for that whatever the price.",
        RemovalReason::Expired => "It will soon expire, so it is due for that whatever the price.",
        RemovalReason::Retired => "Its node group is being retired, so it is due for that whatever the price.",
        RemovalReason::Crowded => "A DaemonSet has no room on it, so it is due for that whatever the price.",
        RemovalReason::ShareDeficit => "Its pods exceed a share of spot, so it is due for that whatever the price.",
        RemovalReason::Unneeded if command.launch.is_empty() => "Its pods fit on other nodes.",
        RemovalReason::Unneeded => "A node group's node goes only if nothing has to be launched.",
        RemovalReason::Empty => "It is empty, so that is worth doing.",
        RemovalReason::Underutilized if is_worthwhile() => "That is worth the evictions.",
        RemovalReason::Underutilized => "That is not worth doing, though it may still go as part of a larger move.",
    };
    let amount = command.hourly_saving.abs();
    let text = format!(
        "Removing it alone would evict {pods}, launch {launch}, and {change} ${amount:.4} an hour. {conclusion}"
    );
    let singletons = snapshot.list_node_pods(node).filter(|pod| snapshot.can_surge(pod));
    let surges = singletons.map(|pod| format!(" {} would first get a Ready successor.", pod.key));
    let cordon_note = node.is_cordoned_for_replacement().then(|| " Until then it takes no new pods.".into());
    (Some(command.hourly_saving), [text].into_iter().chain(cordon_note).chain(surges).collect())
}
