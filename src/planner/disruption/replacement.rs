//! Replaces the nodes that must be removed regardless of cost. One command covers many nodes, so their pods are
//! repacked too.

use std::collections::{BTreeMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::budget::get_longest_window;
use super::{
    AllowedDisruptions, BudgetUsage, CandidateEvaluator, DisruptionCommand, RemovalReason, count_spare_nodes, is_empty,
    is_static, simulate_replacement,
};
use crate::api::HasConditions;
use crate::api::Resources;
use crate::api::conditions::DRIFTED;
use crate::cluster::{NodeId, Snapshot, StateNode};
use crate::cluster::{NodeView, PodSignature};
use crate::planner::UnschedulablePod;

/// The time allowed for launching one batch of replacements, as large as the budget allows, and draining onto them.
const BATCH_DURATION: SignedDuration = SignedDuration::from_mins(15);
/// A node is replaced no earlier than its lifetime divided by this before it expires.
const LIFETIME_DIVISOR: i32 = 4;
/// A larger command would gain little in packing, and one slow node delays all of it.
const MAX_NODES_PER_COMMAND: usize = 50;

/// The nodes that are due for replacement, the most urgent first.
pub fn find_nodes_to_replace<'a>(
    snapshot: &'a Snapshot,
    evaluator: &CandidateEvaluator,
    now: Timestamp,
) -> Vec<(&'a StateNode, RemovalReason)> {
    let retained_nodes = || snapshot.nodes().filter(|node| !snapshot.is_marked_for_deletion(node));
    let drifted_at = |node: &StateNode| node.claim.as_ref()?.get_true_since(DRIFTED);
    let mut drifted: Vec<_> = retained_nodes().filter(|node| drifted_at(node).is_some()).collect();
    drifted.sort_by_cached_key(|node| (!is_empty(snapshot, node), drifted_at(node)));

    let mut by_pool = BTreeMap::<_, Vec<_>>::new();
    for node in retained_nodes().filter(|node| drifted_at(node).is_none()) {
        if let Some((pool, lifetime)) = node.get_pool_name().zip(get_lifetime(node)) {
            by_pool.entry(pool).or_default().push((lifetime, node));
        }
    }
    let mut expiring = Vec::new();
    for (name, mut nodes) in by_pool {
        let Some(pool) = snapshot.pools().get(name) else { continue };
        nodes.sort_by_key(|(lifetime, _)| lifetime.end);
        let lifetimes: Vec<_> = nodes.iter().map(|(lifetime, _)| *lifetime).collect();
        let batch_size = evaluator.get_budget_usage(name, RemovalReason::Expired).map_or(1, BudgetUsage::get_max_nodes);
        let start = now + get_longest_window(pool, RemovalReason::Expired.to_budget_reason());
        let due = nodes.into_iter().take(count_due_nodes(&lifetimes, batch_size, start));
        expiring.extend(
            due.filter(|(lifetime, _)| lifetime.end - lifetime.duration / LIFETIME_DIVISOR <= now)
                .map(|(_, node)| node),
        );
    }
    let expiring = expiring.into_iter().map(|node| (node, RemovalReason::Expired));
    let mut due: Vec<_> = expiring.chain(drifted.into_iter().map(|node| (node, RemovalReason::Drifted))).collect();
    let retiring =
        retained_nodes().filter(|node| snapshot.get_node_group(node).is_some_and(|group| snapshot.is_retiring(group)));
    let crowded = find_crowded_nodes(snapshot).filter(|node| due.iter().all(|(other, _)| other.id != node.id));
    let more: Vec<_> = retiring
        .map(|node| (node, RemovalReason::Retired))
        .chain(crowded.map(|node| (node, RemovalReason::Crowded)))
        .collect();
    due.extend(more);
    due
}

/// The pools' nodes on which a DaemonSet's pod is unschedulable for lack of capacity.
fn find_crowded_nodes(snapshot: &Snapshot) -> impl Iterator<Item = &StateNode> {
    let is_unschedulable = |daemon: &PodSignature| {
        daemon.owner.as_ref().is_some_and(|owner| snapshot.get_replica_counts(owner).unschedulable > 0)
    };
    let has_unschedulable = snapshot.daemons().any(is_unschedulable);
    // On these nodes, kube-scheduler is freeing the capacity by preemption.
    let preempted: HashSet<_> = snapshot
        .list_unbound_pods()
        .take_while(|_| has_unschedulable)
        .filter_map(|pod| pod.nominated_node.as_ref())
        .collect();
    let lacks_capacity = move |node: &&StateNode| {
        let (awaited, mut required) = (snapshot.list_missing_daemons(node), Resources::default());
        // Terminating pods are not counted: their capacity is about to be free.
        snapshot
            .list_node_pods(node)
            .filter(|pod| pod.is_live())
            .for_each(|pod| required += &pod.constraints().requests);
        awaited.iter().for_each(|daemon| required += &daemon.constraints.requests);
        awaited.iter().any(|daemon| is_unschedulable(daemon))
            && required.find_exceeded(&node.get_properties(NodeView::Current).allocatable).is_some()
            && !preempted.contains(node.id.name())
    };
    let pooled = snapshot
        .nodes()
        .take_while(move |_| has_unschedulable)
        .filter(|node| node.initialized && node.get_pool_name().is_some());
    pooled.filter(|node| !is_static(snapshot, node) && !snapshot.is_marked_for_deletion(node)).filter(lacks_capacity)
}

#[derive(Clone, Copy)]
struct Lifetime {
    end: Timestamp,
    duration: SignedDuration,
}

fn get_lifetime(node: &StateNode) -> Option<Lifetime> {
    let claim = node.claim.as_ref()?;
    let duration = claim.spec.expire_after.get()?;
    Some(Lifetime { end: claim.creation_timestamp()?.0.checked_add(duration).ok()?, duration })
}

/// How many of the first `lifetimes` must begin replacement at `start`, for every node to be replaced before it expires
/// at `batch_size` nodes per batch.
fn count_due_nodes(lifetimes: &[Lifetime], batch_size: usize, start: Timestamp) -> usize {
    let is_late =
        |index: &usize| start + BATCH_DURATION * (index / batch_size.max(1) + 1) as i32 >= lifetimes[*index].end;
    (0..lifetimes.len()).rfind(is_late).map_or(0, |index| index + 1)
}

/// The commands for the nodes in `due`, which are all removable for one reason, and the unschedulable pods that block
/// some of them. `fork` comes from [`super::fork_for_simulation`]. A static pool launches its own replacements, so its
/// commands have no launches.
pub fn plan_replacements(
    fork: &Snapshot,
    due: &[NodeId],
    allowed_disruptions: AllowedDisruptions,
    now: Timestamp,
) -> (Vec<DisruptionCommand>, Vec<UnschedulablePod>) {
    let (mut after, mut commands, mut unschedulable) = (fork.clone(), Vec::new(), Vec::new());
    let mut by_source = BTreeMap::<_, Vec<_>>::new();
    for node in due.iter().filter_map(|id| fork.get_node(id)) {
        after.exclude_as_destination(node.id.clone());
        by_source.entry(node.get_source_name().unwrap_or_default()).or_default().push(node);
    }
    // Each pool has its own command, so that a launch that fails in one pool does not abort the others.
    for (source, nodes) in by_source {
        let allowed_count =
            allowed_disruptions.get(source).map_or(0, |remaining| count_spare_nodes(fork, source).min(*remaining));
        let (planned, pool_unschedulable) = plan_pool_commands(&after, nodes, allowed_count, now);
        planned.iter().for_each(|command| command.apply_to(&mut after));
        commands.extend(planned);
        unschedulable.extend(pool_unschedulable);
    }
    (commands, unschedulable)
}

/// The commands for up to `allowed_count` nodes of one pool, and the pods that would be unschedulable.
fn plan_pool_commands(
    fork: &Snapshot,
    nodes: Vec<&StateNode>,
    mut allowed_count: usize,
    now: Timestamp,
) -> (Vec<DisruptionCommand>, Vec<UnschedulablePod>) {
    let (mut queue, mut batch, mut commands, mut unschedulable) =
        (nodes.into_iter(), Vec::new(), Vec::new(), Vec::new());
    loop {
        while batch.len() < MAX_NODES_PER_COMMAND
            && allowed_count > 0
            && let Some(node) = queue.next()
        {
            allowed_count -= 1;
            if is_empty(fork, node) || is_static(fork, node) {
                commands.push(DisruptionCommand::from_removal(fork, node.id.clone()));
            } else {
                batch.push(node);
            }
        }
        if batch.is_empty() {
            return (commands, unschedulable);
        }
        let ids: Vec<_> = batch.iter().map(|node| node.id.clone()).collect();
        let pool_unschedulable = match simulate_replacement(fork, &ids, now) {
            Ok(replacement) => return (commands.into_iter().chain([replacement]).collect(), unschedulable),
            Err(pool_unschedulable) => pool_unschedulable,
        };
        // A node that cannot be replaced returns its share of `allowed_count` to the next in `queue`.
        let is_blocked = |node: &StateNode| {
            fork.list_node_pods(node)
                .any(|pod| pool_unschedulable.iter().any(|unschedulable_pod| unschedulable_pod.pod == pod.key))
        };
        allowed_count += batch.extract_if(.., |node| is_blocked(node)).count();
        unschedulable.extend(pool_unschedulable);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_that_expire_together_start_one_batch_duration_early_per_batch() {
        let end = Timestamp::from_second(1_000_000).unwrap();
        let lifetimes = [Lifetime { end, duration: SignedDuration::from_hours(720) }; 10];
        let second = SignedDuration::from_secs(1);
        for (batch_size, batch_count) in [(1, 10), (3, 4), (usize::MAX, 1)] {
            assert_eq!(count_due_nodes(&lifetimes, batch_size, end - BATCH_DURATION * batch_count - second), 0);
            assert_eq!(count_due_nodes(&lifetimes, batch_size, end - BATCH_DURATION * batch_count), 10);
        }
    }
}
