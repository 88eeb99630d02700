//! Assigns a node to every pod that needs one, minimizing cost.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;

use super::pack::{self, SearchEffort};
use super::{
    HourlyCost, Placement, Plan, UnschedulablePod, UnschedulableReason, expander, first_fit, launch, rejection,
};
use crate::cluster::{
    Name, NodeView, OfferingIndex, PodAssignment, PodEquivalenceGroup, PodInfo, PredicateFailure, ShareGoal,
    Simulation, Snapshot, StateNode,
};

/// Plans for the pending pods, and for those on nodes that are being removed.
pub fn plan_provisioning(snapshot: &Snapshot, now: Timestamp) -> Plan {
    plan_provisioning_without(snapshot, &HashSet::new(), now)
}

/// Like [`plan_provisioning`], but ignores the pods in `excluded`.
pub fn plan_provisioning_without(snapshot: &Snapshot, excluded: &HashSet<Name>, now: Timestamp) -> Plan {
    let pods = list_pods_to_schedule(snapshot, now).filter(|pod| !excluded.contains(&pod.key));
    let mut problem =
        SchedulingProblem { skips_marked_nodes: true, ..SchedulingProblem::with_node_groups(snapshot, pods, now) };
    let solve = |problem: &SchedulingProblem| {
        problem.build_plan(problem.simulate(SearchEffort::Full, |node| !snapshot.is_marked_for_deletion(node)))
    };
    let mut plan = solve(&problem);
    // kube-scheduler ignores assignments when it binds a drain's replacement pods, which fragments the capacity
    // assigned to the rest.
    let is_reassigned = |pod: &Name| snapshot.assignments().contains_key(pod) && is_on_draining_node(snapshot, pod);
    if plan.launch.iter().flat_map(|launch| &launch.pods).any(is_reassigned) {
        problem.repacks_draining = true;
        let repacked = solve(&problem);
        problem.repacks_draining = repacked.unschedulable.len() <= plan.unschedulable.len()
            && repacked.hourly_cost.after < plan.hourly_cost.after;
        if problem.repacks_draining {
            plan = repacked;
        }
    }
    if super::disruption::should_defer_launches(snapshot, &plan.launch, now) {
        plan.launch.clear();
        plan.hourly_cost =
            HourlyCost::new(snapshot, snapshot.nodes().filter(|node| !snapshot.is_marked_for_deletion(node)), &[]);
    }
    if plan.launch.iter().all(|launch| launch.prepaid == 0.0) {
        return plan;
    }
    // A commitment that covers the cheapest nodes anyway only splits the bin packing in two, so retry without
    // commitments.
    problem.offerings.exclude_offerings(|offering_ref| offering_ref.get_purchase_option().commitment.is_some());
    let without_commitments = solve(&problem);
    let is_better = without_commitments.unschedulable.len() <= plan.unschedulable.len()
        && without_commitments.hourly_cost.after < plan.hourly_cost.after;
    if is_better { without_commitments } else { plan }
}

fn is_on_draining_node(snapshot: &Snapshot, pod: &str) -> bool {
    snapshot.get_pod(pod).and_then(|pod| snapshot.get_pod_node(pod)).is_some_and(StateNode::is_deleting)
}

pub(super) fn list_pods_to_schedule(snapshot: &Snapshot, now: Timestamp) -> impl Iterator<Item = &Arc<PodInfo>> {
    let leaving = snapshot.nodes().filter(|node| snapshot.is_marked_for_deletion(node));
    snapshot.list_pending_pods().chain(leaving.flat_map(move |node| snapshot.list_displaced_pods(node, now)))
}

/// The pods to schedule, and the offerings that can be launched for them.
pub(super) struct SchedulingProblem<'s> {
    pub snapshot: &'s Snapshot,
    pub groups: Vec<PodEquivalenceGroup>,
    pub rejected: Vec<(Arc<PodInfo>, PredicateFailure)>,
    pub offerings: OfferingIndex,
    /// Whether the pods of a disruption command that can still be aborted only keep their assignments, and get no new
    /// ones.
    skips_marked_nodes: bool,
    /// Whether the pods that still run on draining nodes are placed without regard to their assignments.
    repacks_draining: bool,
}

impl<'s> SchedulingProblem<'s> {
    pub fn new(snapshot: &'s Snapshot, pods: impl Iterator<Item = &'s Arc<PodInfo>>, now: Timestamp) -> Self {
        Self::with_offerings(snapshot, pods, OfferingIndex::new, ShareGoal::Restore, now)
    }

    /// For a command that must reduce cost, and so only preserves on-demand shares instead of restoring them.
    pub fn for_consolidation(
        snapshot: &'s Snapshot,
        pods: impl Iterator<Item = &'s Arc<PodInfo>>,
        now: Timestamp,
    ) -> Self {
        Self::with_offerings(snapshot, pods, OfferingIndex::new, ShareGoal::Preserve, now)
    }

    /// For pods that need a node at any cost: they may also scale up a node group.
    pub fn with_node_groups(
        snapshot: &'s Snapshot,
        pods: impl Iterator<Item = &'s Arc<PodInfo>>,
        now: Timestamp,
    ) -> Self {
        let mut delayed = Vec::new();
        let undelayed = pods.filter(|pod| {
            let delay = snapshot.get_scale_up_delay_end(pod, now);
            delayed.extend(delay.map(|until| (Arc::clone(pod), PredicateFailure::Delayed { until })));
            delay.is_none()
        });
        let mut problem =
            Self::with_offerings(snapshot, undelayed, OfferingIndex::with_node_groups, ShareGoal::Restore, now);
        problem.groups = snapshot.apply_launch_backoffs(problem.groups, now);
        rejection::exclude_failed_nodes(snapshot, &mut problem.groups, now);
        problem.rejected.append(&mut delayed);
        problem
    }

    fn with_offerings(
        snapshot: &'s Snapshot,
        pods: impl Iterator<Item = &'s Arc<PodInfo>>,
        build_offerings: fn(&Snapshot, &[PodEquivalenceGroup], Timestamp) -> OfferingIndex,
        share_goal: ShareGoal,
        now: Timestamp,
    ) -> Self {
        let (groups, rejected) = snapshot.group_pods(pods);
        let groups = snapshot.split_by_on_demand_share(groups, share_goal);
        let offering_index =
            if groups.is_empty() { OfferingIndex::default() } else { build_offerings(snapshot, &groups, now) };
        Self {
            snapshot,
            groups,
            rejected,
            offerings: offering_index,
            skips_marked_nodes: false,
            repacks_draining: false,
        }
    }

    /// A simulation of the nodes that `keep` accepts, with the existing assignments that are still valid applied.
    pub fn start_simulation(&self, keep: impl Fn(&StateNode) -> bool) -> Simulation<'_> {
        let mut simulation = Simulation::new(self.snapshot, &self.groups, &self.offerings, NodeView::Predicted, keep);
        let is_repacked = |assignment: &PodAssignment| {
            self.repacks_draining
                && is_on_draining_node(self.snapshot, &self.groups[assignment.group].pods[assignment.pod].key)
        };
        simulation.apply_assignments(
            list_assignments(&simulation).filter(|(assignment, _)| !is_repacked(assignment)).collect(),
        );
        for (group, waiting) in self.groups.iter().zip(&mut simulation.unassigned).filter(|_| self.skips_marked_nodes) {
            waiting.retain(|&pod| self.snapshot.get_pod_node(&group.pods[pod]).is_none_or(StateNode::is_deleting));
        }
        simulation
    }

    pub fn list_unscheduled(&self, simulation: &Simulation) -> impl Iterator<Item = &Arc<PodInfo>> {
        let waiting = self
            .groups
            .iter()
            .zip(&simulation.unassigned)
            .flat_map(|(group, pods)| pods.iter().map(|&pod| &group.pods[pod]));
        waiting.chain(self.rejected.iter().map(|(pod, _)| pod))
    }

    pub fn simulate(&self, effort: SearchEffort, keep: impl Fn(&StateNode) -> bool) -> Simulation<'_> {
        let all: Vec<_> = (0..self.groups.len()).collect();
        let mut simulation = self.start_simulation(&keep);
        expander::place_with_expanders(&mut simulation, &all, effort);
        // If not all pods fit, restart and schedule them in order of priority.
        let priority = |group: usize| self.groups[group].signature.constraints.priority;
        let first_unscheduled = all.iter().find(|&&group| !simulation.unassigned[group].is_empty());
        if first_unscheduled.is_some_and(|&group| priority(group) > priority(all.len() - 1)) {
            simulation = self.start_simulation(&keep);
            all.chunk_by(|&a, &b| priority(a) == priority(b))
                .for_each(|tier| expander::place_with_expanders(&mut simulation, tier, effort));
            expander::place_with_expanders(&mut simulation, &all, effort);
        }
        super::spot::enforce_on_demand_shares(&mut simulation);
        simulation
    }

    pub fn build_plan(&self, mut simulation: Simulation) -> Plan {
        let snapshot = self.snapshot;
        let (launch, over_limit) = launch::build_launches(&mut simulation);
        let nodes = simulation.nodes.iter().filter_map(|node| Some((node.as_existing()?, node)));
        let place = nodes.clone().filter_map(|(state_node, node)| {
            let pods =
                node.assignments.iter().map(|assignment| &self.groups[assignment.group].pods[assignment.pod].key);
            let moved =
                pods.filter(|pod| snapshot.get_assigned_node(pod).is_none_or(|assigned| assigned.id != state_node.id));
            Some(Placement { node: state_node.id.clone(), pods: moved.cloned().collect() })
                .filter(|p| !p.pods.is_empty())
        });
        let place = place.collect();
        let hourly_cost = HourlyCost::new(snapshot, nodes.map(|(state_node, _)| state_node), &launch);

        let rejected =
            self.rejected.iter().map(|(pod, failure)| (pod, Arc::new(UnschedulableReason::Pod(failure.clone()))));
        let mut unschedulable: Vec<_> =
            rejected.map(|(pod, reason)| UnschedulablePod { pod: pod.key.clone(), reason }).collect();
        for (group_index, group) in self.groups.iter().enumerate() {
            if !simulation.unassigned[group_index].is_empty() {
                let reason = Arc::new(UnschedulableReason::compute(&mut simulation, group_index, &over_limit));
                let pods = simulation.unassigned[group_index].iter().map(|&pod| group.pods[pod].key.clone());
                unschedulable.extend(pods.map(|pod| UnschedulablePod { pod, reason: reason.clone() }));
            }
        }
        unschedulable.sort_unstable_by(|a, b| a.pod.cmp(&b.pod));
        Plan { launch, place, remove: Vec::new(), unschedulable, hourly_cost }
    }
}

/// The existing assignments of the simulation's waiting pods, each with its node index. Preferences were considered
/// when an assignment was made, so only required constraints can invalidate it.
pub(super) fn list_assignments<'l>(simulation: &'l Simulation) -> impl Iterator<Item = (PodAssignment, usize)> + 'l {
    let assignments = simulation.snapshot.assignments();
    simulation.groups.iter().enumerate().filter(|_| !assignments.is_empty()).flat_map(move |(group, members)| {
        simulation.unassigned[group].iter().rev().filter_map(move |&pod| {
            let node_index = simulation.get_node_index(assignments.get(&members.pods[pod].key)?)?;
            Some((PodAssignment { group, pod, level: members.get_max_relaxation_level() }, node_index))
        })
    })
}

/// Places as many pods of `groups` as possible, relaxing the preferences of the remaining pods one at a time.
pub(super) fn place_with_relaxation(simulation: &mut Simulation, groups: &[usize], search_effort: SearchEffort) {
    /// A round can exhaust a pool, or place pods that satisfy the affinity of others.
    const PACKING_ROUNDS: usize = 6;

    let mut resize_budget = first_fit::ResizeBudget::default();
    let mut groups = groups.to_vec();
    loop {
        groups.retain(|&group| !simulation.unassigned[group].is_empty());
        for _ in 0..PACKING_ROUNDS {
            if !pack::pack_pods(simulation, &groups, search_effort) {
                break;
            }
        }
        first_fit::place_pods(simulation, &groups, &mut resize_budget);
        let mut relaxed = false;
        for &group in &groups {
            if !simulation.unassigned[group].is_empty()
                && simulation.relaxation_levels[group] < simulation.groups[group].get_max_relaxation_level()
            {
                simulation.relaxation_levels[group] += 1;
                relaxed = true;
            }
        }
        if !relaxed {
            return;
        }
    }
}
