//! The bin packer: chooses instance types and their pods together, by price. It works on a simplified model and only
//! proposes: the scheduling predicates in `cluster` check every pod.

mod bin_types;
mod dual_prices;
mod exact;
mod fill;
mod greedy;
mod packing;
mod problem;
mod resource_vector;
mod search;
mod subproblems;
mod zones;

pub use dual_prices::{DualPrices, LpColumn};
pub use resource_vector::Dimensions;

use std::collections::BTreeMap;

use crate::api::labels;
use crate::cluster::{OfferingRef, PodAssignment, Simulation};
use problem::PackingProblem;
use subproblems::Subproblem;

/// Search steps for each pod, and the maximum for one plan. A step takes a few nanoseconds.
const STEPS_PER_POD: usize = 1000;
const MAX_STEPS: usize = 40_000_000;
/// Spreading replicas is abandoned if it needs more nodes and exceeds the dense packing's cost by this factor.
const MAX_SPREAD_COST_RATIO: f64 = 1.03;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SearchEffort {
    /// One attempt, to compare one plan with another.
    Greedy,
    Full,
}

/// Target nodes, each with the number of pods that it gets from each pod equivalence group.
struct PackingProposal<'a> {
    nodes: Vec<(TargetNode<'a>, Vec<(usize, u32)>)>,
    unplaced_count: u32,
    cost: f64,
    launch_count: usize,
}

enum TargetNode<'a> {
    Existing(usize),
    New(OfferingRef<'a>),
}

/// Returns whether any pod was assigned.
pub fn pack_pods(simulation: &mut Simulation, groups: &[usize], effort: SearchEffort) -> bool {
    let waiting: usize = groups.iter().map(|&group| simulation.unassigned[group].len()).sum();
    let steps_per_pod = if effort == SearchEffort::Full { STEPS_PER_POD.min(MAX_STEPS / waiting.max(1)) } else { 0 };
    let mut placed = false;
    for subproblem in subproblems::split_into_subproblems(simulation, groups) {
        let proposal = propose_packing(simulation, &subproblem, steps_per_pod);
        placed |= apply_proposal(simulation, proposal);
    }
    placed
}

fn propose_packing<'a>(
    simulation: &Simulation<'a>,
    subproblem: &Subproblem<'a>,
    steps_per_pod: usize,
) -> PackingProposal<'a> {
    let groups = || subproblem.classes.iter().flat_map(|class| &class.groups);
    let pod_count = groups().map(|&group| simulation.unassigned[group].len()).sum();
    let bin_types = bin_types::build_bin_types(simulation, subproblem, pod_count);
    let solve = |spread_out| {
        let problem = PackingProblem::new(simulation, subproblem, &bin_types, spread_out);
        let packing = search::solve_packing(&problem, steps_per_pod * pod_count);
        let existing =
            packing.existing_loads.iter().map(|(node_index, load)| (TargetNode::Existing(*node_index), load));
        let new = packing.bins.iter().map(|bin| (TargetNode::New(bin_types[bin.bin_type].offering_ref), &bin.load));
        let by_group = |&(item, count): &(usize, u32)| (problem.items[item].group, count);
        let nodes = existing.chain(new).map(|(target, load)| (target, load.pods.iter().map(by_group).collect()));
        let (unplaced_count, cost) = packing.compute_score();
        PackingProposal { nodes: nodes.collect(), unplaced_count, cost, launch_count: packing.bins.len() }
    };
    let spread = solve(true);
    // A large plan has enough nodes that spreading adds none.
    let may_have_extra_nodes =
        spread.unplaced_count > 0 || (spread.launch_count > 0 && (spread.launch_count <= 3 || pod_count <= 100));
    if !may_have_extra_nodes || groups().all(|&group| simulation.get_replicated_workload(group).is_none()) {
        return spread;
    }
    let dense = solve(false);
    let is_cheaper = dense.launch_count < spread.launch_count && dense.cost * MAX_SPREAD_COST_RATIO < spread.cost;
    if dense.unplaced_count < spread.unplaced_count || (dense.unplaced_count == spread.unplaced_count && is_cheaper) {
        dense
    } else {
        spread
    }
}

fn apply_proposal<'a>(simulation: &mut Simulation<'a>, proposal: PackingProposal<'a>) -> bool {
    let (first_new, mut assignments) = (simulation.nodes.len(), Vec::new());
    let mut node_indexes = BTreeMap::<usize, Vec<usize>>::new();
    for (target, pods) in proposal.nodes {
        let node_index = match target {
            TargetNode::Existing(node_index) => Ok(node_index),
            TargetNode::New(offering_ref) => simulation.add_node(offering_ref),
        };
        let Ok(node_index) = node_index else { continue };
        for (group, count) in pods {
            node_indexes.entry(group).or_default().extend(std::iter::repeat_n(node_index, count as usize));
        }
    }
    for (group, node_indexes) in node_indexes {
        let level = simulation.relaxation_levels[group];
        assignments.extend(
            match_pods_to_nodes(simulation, group, node_indexes)
                .into_iter()
                .map(|(pod, node_index)| (PodAssignment { group, pod, level }, node_index)),
        );
    }
    let applied = simulation.apply_assignments(assignments);
    for node_index in (first_new..simulation.nodes.len()).rev() {
        simulation.remove_node_if_empty(node_index);
    }
    !applied.is_empty()
}

/// Pairs each of `node_indexes` with a pod. A running pod with topology constraints stays in its zone if possible.
fn match_pods_to_nodes(simulation: &Simulation, group: usize, mut node_indexes: Vec<usize>) -> Vec<(usize, usize)> {
    let has_topology_constraints =
        simulation.topology.list_checks(group, simulation.relaxation_levels[group]).next().is_some();
    let (mut by_origin, mut pairs) = (BTreeMap::<_, Vec<usize>>::new(), Vec::new());
    for &pod in &simulation.unassigned[group] {
        by_origin
            .entry(has_topology_constraints.then(|| zones::get_current_zone(simulation, group, pod)).flatten())
            .or_default()
            .push(pod);
    }
    node_indexes.retain(|&node_index| {
        let same_zone_pod = has_topology_constraints
            .then(|| by_origin.get_mut(&simulation.nodes[node_index].labels.get(labels::ZONE))?.pop())
            .flatten();
        pairs.extend(same_zone_pod.map(|pod| (pod, node_index)));
        same_zone_pod.is_none()
    });
    pairs.extend(by_origin.into_values().flatten().rev().zip(node_indexes));
    pairs
}
