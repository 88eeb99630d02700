//! Restores the on-demand shares that kube-scheduler or a scale-down has reduced, by replacing spot nodes.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::disruption::{self, AllowedDisruptions, DisruptionCommand};
use crate::catalog::CapacityType;
use crate::cluster::{NodeId, ShareDeficit, Snapshot, StateNode};

/// The number of failed replacements after which the search continues with the next share.
const MAX_FAILURES_PER_SHARE: usize = 2;
/// The most replacements that one search simulates.
const MAX_TRIALS: usize = 32;

/// Keyed by the name of the share.
type ShareDeficits = BTreeMap<String, ShareDeficit>;

fn measure_deficits(snapshot: &Snapshot) -> ShareDeficits {
    snapshot.find_workload_share_deficits().into_iter().chain(super::spot::find_pool_deficits(snapshot)).collect()
}

/// The spot nodes whose pods contribute to a deficit, in the pools that have no node starting or being emptied.
pub fn find_candidates(snapshot: &Snapshot) -> Vec<&StateNode> {
    let mut ids = Vec::from_iter(measure_deficits(snapshot).into_values().flat_map(|deficit| deficit.nodes));
    ids.sort_unstable();
    ids.dedup();
    // The effect of moving pods on a share is not known until they are bound.
    let is_changing = |node: &&StateNode| {
        if snapshot.is_marked_for_deletion(node) { !disruption::is_empty(snapshot, node) } else { !node.initialized }
    };
    let nodes = snapshot.nodes().take_while(|_| !ids.is_empty());
    let changing_pools =
        std::collections::HashSet::<_>::from_iter(nodes.filter(is_changing).map(StateNode::get_pool_name));
    let is_replaceable = |node: &&StateNode| {
        node.get_pool_name().is_some()
            && !changing_pools.contains(&node.get_pool_name())
            && !disruption::is_static(snapshot, node)
    };
    ids.iter().filter_map(|id| snapshot.get_node(id)).filter(is_replaceable).collect()
}

/// Commands that each replace one of `candidates`, reduce a deficit and increase none, within `allowed_disruptions`.
/// `fork` comes from [`disruption::fork_for_simulation`].
pub fn plan_commands(
    fork: &Snapshot,
    candidates: &[NodeId],
    mut allowed_disruptions: AllowedDisruptions,
    now: Timestamp,
) -> Vec<DisruptionCommand> {
    let (mut fork, mut commands, mut trial_count) = (fork.clone(), Vec::<DisruptionCommand>::new(), 0);
    let mut deficits = measure_deficits(&fork);
    for (share, deficit) in deficits.clone() {
        let mut failure_count = 0;
        for id in rank_nodes(&fork, &deficit).into_iter().filter(|id| candidates.contains(id)) {
            if !deficits.contains_key(&share) || failure_count == MAX_FAILURES_PER_SHARE || trial_count == MAX_TRIALS {
                break;
            }
            let is_destination =
                commands.iter().flat_map(|planned| &planned.place).any(|placement| placement.node == id);
            let node = fork.get_node(&id).filter(|node| !is_destination && !fork.is_marked_for_deletion(node));
            let Some(allowed) =
                node.and_then(|node| allowed_disruptions.get_mut(node.get_pool_name()?)).filter(|count| **count > 0)
            else {
                continue;
            };
            trial_count += 1;
            match plan_replacement(&fork, &id, &deficits, now) {
                Some((planned, after)) => {
                    *allowed -= 1;
                    (deficits, fork) = (measure_deficits(&after), after);
                    commands.push(planned);
                }
                None => failure_count += 1,
            }
        }
    }
    commands
}

/// The nodes of `deficit`, in ascending order of evictions per pod that counts towards it.
fn rank_nodes(snapshot: &Snapshot, deficit: &ShareDeficit) -> Vec<NodeId> {
    let mut pod_counts = BTreeMap::<&NodeId, usize>::new();
    deficit.nodes.iter().for_each(|id| *pod_counts.entry(id).or_default() += 1);
    let mut ranked = Vec::from_iter(pod_counts);
    ranked.sort_by_cached_key(|(id, pod_count)| {
        snapshot.list_pods_by_node_name(id.name()).filter(|pod| pod.is_reschedulable()).count() * 1000 / pod_count
    });
    ranked.into_iter().map(|(id, _)| id.clone()).collect()
}

/// The command that replaces the node `id` and the snapshot after it, if that improves on `before`.
fn plan_replacement(
    fork: &Snapshot,
    id: &NodeId,
    before: &ShareDeficits,
    now: Timestamp,
) -> Option<(DisruptionCommand, Snapshot)> {
    let evaluate = |planned_on: &Snapshot| {
        let planned = disruption::simulate_replacement(planned_on, std::slice::from_ref(id), now).ok()?;
        let mut after = fork.clone();
        planned.apply_to(&mut after);
        let deficits = measure_deficits(&after);
        let get_amount = |deficits: &ShareDeficits, share| deficits.get(share).map_or(0, |deficit| deficit.amount);
        let is_better = before.iter().any(|(share, old)| get_amount(&deficits, share) < old.amount)
            && deficits.iter().all(|(share, new)| new.amount <= get_amount(before, share));
        is_better.then_some((planned, after))
    };
    // A pool's share constrains only new nodes, so available capacity on its spot nodes would absorb the pods.
    evaluate(fork).or_else(|| {
        let mut without_spot = fork.clone();
        let spot_nodes = fork.nodes().filter(|node| node.get_capacity_type() == CapacityType::Spot);
        spot_nodes.for_each(|node| without_spot.exclude_as_destination(node.id.clone()));
        evaluate(&without_spot)
    })
}
