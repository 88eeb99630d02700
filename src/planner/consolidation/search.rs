//! Finds the best set of one pool's nodes to remove: ranks them, then simulates the removal of prefixes of the ranking.

use std::collections::BTreeMap;

use foldhash::HashSet;
use jiff::Timestamp;

use super::cost_model::{compute_eviction_cost, compute_max_replacement_cost, filter_types_by_cost};
use crate::api::{Resources, labels};
use crate::catalog::CapacityType;
use crate::cluster::{Name, OfferingIndex, Snapshot, StateNode};
use crate::planner::disruption::{DisruptionCommand, list_pods_to_move, rescheduling};
use crate::planner::pack::{Dimensions, DualPrices, LpColumn, SearchEffort};
use crate::planner::provision::SchedulingProblem;
use crate::planner::spot;

/// How many nodes are tried alone when no prefix of the ranking is worth removing.
const MAX_SINGLE_NODE_TRIALS: usize = 24;
/// How often the search restarts without the nodes whose pods are unschedulable elsewhere.
const MAX_RESTARTS: usize = 8;

/// The names of the nodes whose pods are unschedulable elsewhere.
type BlockedNodes = HashSet<Name>;

/// The candidates must be of one pool, and all spot or none. At most `max_nodes` of them are removed.
pub fn find_best_command(
    fork: &Snapshot,
    mut nodes: Vec<&StateNode>,
    max_nodes: usize,
    now: Timestamp,
) -> Option<DisruptionCommand> {
    rank_candidates(fork, &mut nodes, now);
    let simulator = RemovalSimulator { fork, now };
    for _ in 0..MAX_RESTARTS {
        let mut blocked_nodes = BlockedNodes::default();
        let mut sets = simulator.find_best_prefixes(&nodes[..max_nodes.min(nodes.len())], &mut blocked_nodes);
        if sets.is_empty() && max_nodes > 0 {
            let singles = nodes.chunks(1).take(MAX_SINGLE_NODE_TRIALS).skip(1);
            sets.extend(
                singles.filter(|single| simulator.estimate_net_saving(single, &mut blocked_nodes) > 0.0).take(2),
            );
        }
        let command = sets.into_iter().take(3).find_map(|set| simulator.plan_command(set, &mut blocked_nodes));
        if command.is_some() || blocked_nodes.is_empty() {
            return command;
        }
        nodes.retain(|node| !blocked_nodes.contains(node.id.name()));
    }
    None
}

/// Sorts nodes in descending order of cost per unit of capacity, net of commitments and of their eviction cost.
fn rank_candidates(fork: &Snapshot, nodes: &mut [&StateNode], now: Timestamp) {
    let Some(first) = nodes.first() else { return };
    let mut demand = Resources::default();
    nodes.iter().for_each(|node| demand += &fork.get_requested(node));
    let mut dimensions = Dimensions::default();
    dimensions.include_requests(&demand, 0);
    let offering_index = OfferingIndex::new(fork, &[], now);
    let sources = (0..offering_index.sources.len())
        .filter(|&offerings| Some(&*offering_index.sources[offerings].name) == first.get_pool_name());
    let candidates = sources
        .flat_map(|offerings| offering_index.list_source_offerings(offerings))
        .filter(|offering_ref| !offering_ref.get_purchase_option().is_prepaid());
    let columns = candidates.map(|offering_ref| {
        let available = &offering_ref.offering.node_capacity.available;
        LpColumn {
            cost: offering_ref.compute_cost(available.cpu),
            capacity: dimensions.to_capacity_vector(available, 0),
            counts_toward_min_nodes: false,
        }
    });
    let prices = DualPrices::new(&columns.collect::<Vec<_>>(), dimensions.to_request_vector(&demand, 0), 0);
    let prepaid = fork.apportion_prepaid_cost();
    nodes.sort_by_cached_key(|node| {
        let mut available = node.get_properties(crate::cluster::NodeView::Predicted).allocatable.clone();
        fork.list_node_pods(node)
            .filter(|pod| pod.is_daemon())
            .for_each(|pod| available -= &pod.constraints().requests);
        let net_cost =
            fork.compute_node_cost(node).unwrap_or(0.0) - prepaid(node) - compute_eviction_cost(fork, node, now);
        (-net_cost / f64::from(dimensions.to_capacity_vector(&available, 0).dot(prices.per_unit)).max(1e-6) * 1e9)
            as i64
    });
}

struct RemovalSimulator<'s> {
    fork: &'s Snapshot,
    now: Timestamp,
}

impl<'s> RemovalSimulator<'s> {
    /// The prefixes of `ranked` with a positive net saving, the best first. A coarse search over lengths is refined
    /// around its best result.
    fn find_best_prefixes<'h>(
        &self,
        ranked: &'h [&'h StateNode],
        blocked_nodes: &mut BlockedNodes,
    ) -> Vec<&'h [&'h StateNode]> {
        let mut savings = BTreeMap::new();
        let mut step = ranked.len().div_ceil(4).max(1);
        let mut sizes: Vec<_> = (1..=ranked.len()).rev().step_by(step).collect();
        let sort_by_saving = |savings: &BTreeMap<usize, f64>| {
            let mut sizes: Vec<_> = savings.keys().copied().collect();
            sizes.sort_by(|a, b| savings[b].total_cmp(&savings[a]));
            sizes
        };
        for _ in 0..3 {
            for size in sizes.into_iter().filter(|size| (1..=ranked.len()).contains(size)) {
                savings.entry(size).or_insert_with(|| self.estimate_net_saving(&ranked[..size], blocked_nodes));
            }
            step = step.div_ceil(2);
            sizes = match sort_by_saving(&savings).first().filter(|best| savings[*best] > 0.0) {
                Some(best) => vec![best.saturating_sub(step), best + step],
                None => vec![1, 2, step],
            };
        }
        sort_by_saving(&savings).into_iter().filter(|size| savings[size] > 0.0).map(|size| &ranked[..size]).collect()
    }

    fn build_problem(&self, nodes: &[&StateNode]) -> (SchedulingProblem<'s>, impl Fn(&StateNode) -> bool) {
        let fork = self.fork;
        let mut problem = SchedulingProblem::for_consolidation(
            fork,
            nodes.iter().flat_map(|node| list_pods_to_move(fork, node, self.now)),
            self.now,
        );
        let offerings = nodes.iter().map(|node| {
            (node.get_label(labels::INSTANCE_TYPE), node.get_label(labels::ZONE), node.get_capacity_type())
        });
        let removed: HashSet<_> = offerings.collect();
        let may_launch = !is_spot(nodes) || fork.settings().spot_to_spot;
        problem.offerings.exclude_offerings(|offering_ref| {
            let (zone, capacity_type) =
                (offering_ref.source.get_zone(offering_ref.offering), offering_ref.get_purchase_option().capacity_type);
            removed.contains(&(Some(offering_ref.get_type_name()), Some(zone), capacity_type))
                || !(may_launch || offering_ref.get_purchase_option().is_prepaid())
        });
        let ids: HashSet<_> = nodes.iter().map(|node| node.id.clone()).collect();
        (problem, move |node: &StateNode| !fork.is_marked_for_deletion(node) && !ids.contains(&node.id))
    }

    /// Estimates the hourly saving from removing these nodes, beyond the required minimum.
    fn estimate_net_saving(&self, nodes: &[&StateNode], blocked_nodes: &mut BlockedNodes) -> f64 {
        let max_cost = compute_max_replacement_cost(self.fork, nodes, self.now);
        if max_cost <= 0.0 {
            return f64::MIN;
        }
        let (problem, keep) = self.build_problem(nodes);
        let simulation = problem.simulate(SearchEffort::Greedy, keep);
        let mut unscheduled = problem.list_unscheduled(&simulation).peekable();
        if unscheduled.peek().is_some() {
            // In a larger set, the pod may be unschedulable only because other pods took the capacity.
            blocked_nodes.extend(unscheduled.filter(|_| nodes.len() == 1).filter_map(|pod| pod.node.clone()));
            return f64::MIN;
        }
        if spot::worsens_share_deficit(&simulation) {
            return f64::MIN;
        }
        max_cost
            - simulation
                .nodes
                .iter()
                .filter_map(|node| Some(node.as_offering()?.compute_billed_cost(node.requested.cpu)))
                .sum::<f64>()
    }

    fn plan_command(&self, nodes: &[&StateNode], blocked_nodes: &mut BlockedNodes) -> Option<DisruptionCommand> {
        let (problem, keep) = self.build_problem(nodes);
        let simulation = problem.simulate(SearchEffort::Full, keep);
        if spot::worsens_share_deficit(&simulation) {
            return None;
        }
        let blocked = rescheduling::find_blocked_pods(&simulation);
        blocked_nodes.extend(blocked.iter().filter_map(|(pod, _)| pod.node.clone()));
        let plan =
            Some(problem.build_plan(simulation)).filter(|plan| plan.unschedulable.is_empty() && blocked.is_empty())?;
        let ids = nodes.iter().map(|node| node.id.clone()).collect();
        let mut command = DisruptionCommand::new(self.fork, ids, plan.launch, plan.place);
        filter_types_by_cost(&mut command, compute_max_replacement_cost(self.fork, nodes, self.now), is_spot(nodes))
            .then_some(command)
    }
}

fn is_spot(nodes: &[&StateNode]) -> bool {
    nodes.iter().all(|node| node.get_capacity_type() == CapacityType::Spot)
}
