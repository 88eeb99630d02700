//! Consolidation: finds nodes whose removal or repacking reduces cost.

mod cost_model;
mod search;

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;

use super::disruption::{self, AllowedDisruptions, CandidateEvaluator, DisruptionCommand, TimerPolicy, is_empty};
use super::{Plan, plan_provisioning};
use crate::catalog::CapacityType;
use crate::cluster::{NodeId, Snapshot, StateNode};

/// One command for each empty node in `removable`, within `allowed_disruptions`.
pub fn plan_empty_node_removals(
    snapshot: &Snapshot,
    removable: &[NodeId],
    mut allowed_disruptions: AllowedDisruptions,
) -> Vec<DisruptionCommand> {
    let empty = removable.iter().filter_map(|id| snapshot.get_node(id)).filter(|node| is_empty(snapshot, node));
    let allowed = empty.filter(|node| {
        let remaining =
            node.get_pool_name().and_then(|pool| allowed_disruptions.get_mut(pool)).filter(|remaining| **remaining > 0);
        remaining.map(|remaining| *remaining -= 1).is_some()
    });
    allowed.map(|node| DisruptionCommand::from_removal(snapshot, node.id.clone())).collect()
}

/// Consolidation commands for non-empty nodes that can run concurrently and are each worthwhile alone, within
/// `allowed_disruptions`. `fork` comes from [`disruption::fork_for_simulation`].
pub fn plan_consolidation_commands(
    fork: &Snapshot,
    removable: &[NodeId],
    mut allowed_disruptions: AllowedDisruptions,
    now: Timestamp,
) -> Vec<DisruptionCommand> {
    let mut batches = BTreeMap::<_, Vec<&StateNode>>::new();
    for node in removable.iter().filter_map(|id| fork.get_node(id)).filter(|node| !is_empty(fork, node)) {
        let is_spot = node.get_capacity_type() == CapacityType::Spot;
        batches.entry((node.get_pool_name().unwrap_or_default(), is_spot)).or_default().push(node);
    }
    let (mut commands, mut after) = (Vec::<DisruptionCommand>::new(), None::<Snapshot>);
    for ((pool, _), mut nodes) in batches {
        let Some(remaining) = allowed_disruptions.get_mut(pool) else { continue };
        // Skip the destinations of earlier commands, or their pods would be evicted twice.
        nodes.retain(|node| {
            commands.iter().flat_map(|command| &command.place).all(|placement| placement.node != node.id)
        });
        // Also skip nodes with pods that match the affinity terms of the pods of an earlier command.
        let moved = commands
            .iter()
            .flat_map(|command| &command.remove)
            .filter_map(|id| fork.get_node(id))
            .flat_map(|node| fork.list_node_pods(node));
        let affinity_selectors: HashSet<_> =
            moved.flat_map(|pod| &pod.constraints().affinity).map(|term| &term.selector).collect();
        nodes.retain(|node| {
            !fork.list_node_pods(node).any(|pod| {
                pod.is_reschedulable()
                    && affinity_selectors.iter().any(|selector| selector.matches_labels(&pod.signature.labels))
            })
        });
        if let Some(found) = search::find_best_command(after.as_ref().unwrap_or(fork), nodes, *remaining, now) {
            *remaining -= found.remove.len();
            found.apply_to(after.get_or_insert_with(|| fork.clone()));
            commands.push(found);
        }
    }
    commands
}

/// The plan for provisioning and consolidation together, ignoring timers and temporary budgets.
pub fn plan_consolidation(snapshot: &Snapshot, now: Timestamp) -> Plan {
    add_consolidation(snapshot, plan_provisioning(snapshot, now), now)
}

/// Adds the consolidation commands to the provisioning `plan`, ignoring timers and temporary budgets.
pub fn add_consolidation(snapshot: &Snapshot, mut plan: Plan, now: Timestamp) -> Plan {
    let destinations: HashSet<_> = plan.place.iter().map(|placement| &placement.node).collect();
    let mut removable = CandidateEvaluator::new(snapshot, TimerPolicy::Ignore, now).list_removable_nodes();
    removable.retain(|id| !destinations.contains(id));
    let unlimited: AllowedDisruptions = snapshot.pools().keys().map(|pool| (pool.clone(), usize::MAX)).collect();
    let mut fork = disruption::fork_for_simulation(snapshot, TimerPolicy::Ignore, now);
    let mut commands = plan_empty_node_removals(&fork, &removable, unlimited.clone());
    let provisioning = DisruptionCommand::new(snapshot, Vec::new(), plan.launch.clone(), plan.place.clone());
    commands.iter().chain([&provisioning]).for_each(|command| command.apply_to(&mut fork));
    commands.extend(plan_consolidation_commands(&fork, &removable, unlimited, now));
    for command in commands {
        plan.remove.extend(command.remove);
        plan.place.extend(command.place);
        plan.launch.extend(command.launch);
    }
    plan.remove.sort_unstable();
    let kept = snapshot
        .nodes()
        .filter(|node| !snapshot.is_marked_for_deletion(node) && plan.remove.binary_search(&node.id).is_err());
    plan.hourly_cost = super::HourlyCost::new(snapshot, kept, &plan.launch);
    for (number, launch) in (1..).zip(&mut plan.launch) {
        launch.name = format!("{}-{number}", launch.node_pool);
    }
    plan
}
