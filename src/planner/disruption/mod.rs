//! Voluntary disruption: which nodes may be removed, how many at once, and the commands that remove them.

mod budget;
mod cordon;
mod node_groups;
mod order;
mod recovery;
mod replacement;
pub mod rescheduling;
mod unremovable;

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

pub use budget::{AllowedDisruptions, BudgetLimit, BudgetUsage, compute_budget_usages, find_unreadable_budget};
pub use cordon::should_cordon;
pub use node_groups::{find_unneeded_nodes, get_removable_time, get_unneeded_since, plan_scale_down};
pub use order::{EvictionOrder, INTERRUPTED, should_defer_launches};
pub use recovery::{AWAITED_PODS_ANNOTATION, RecoveryTargets, ReplicaDeficit};
pub use replacement::{find_nodes_to_replace, plan_replacements};
pub use unremovable::{
    CandidateEvaluator, TimerPolicy, UnremovableReason, get_consolidatable_time, ignores_blocking_pods, is_empty,
};

use super::pack::SearchEffort;
use super::provision::{SchedulingProblem, list_pods_to_schedule};
use super::{Launch, Placement, Plan, UnschedulablePod, UnschedulableReason};
use crate::api::HasConditions;
use crate::api::conditions::DRIFTED;
use crate::api::node_pool::DisruptionReason;
use crate::cluster::{Name, NodeId, Object, PodInfo, Snapshot, StateNode};

/// Why Dovetail chooses to remove a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RemovalReason {
    Empty,
    Underutilized,
    Drifted,
    /// It is close to the end of its `expireAfter`.
    Expired,
    /// Its node group does not need it.
    Unneeded,
    /// Its node group is being emptied into pools.
    Retired,
    /// A DaemonSet's pod does not fit on it.
    Crowded,
    /// It is a spot node, and its pool or the workload of one of its pods is below its on-demand share.
    ShareDeficit,
}

impl RemovalReason {
    pub fn is_consolidation(self) -> bool {
        matches!(self, Self::Empty | Self::Underutilized)
    }

    /// Whether the removal is optional, so that the weaker reasons for a pod to block it apply too.
    pub fn is_optional(self) -> bool {
        !matches!(self, Self::Drifted | Self::Expired)
    }

    /// The reason under which budgets count it. Budgets have no reason for expiry, which replaces a node as drift does.
    pub fn to_budget_reason(self) -> DisruptionReason {
        match self {
            Self::Empty => DisruptionReason::Empty,
            Self::Underutilized | Self::Unneeded => DisruptionReason::Underutilized,
            Self::Drifted | Self::Expired | Self::Retired | Self::Crowded | Self::ShareDeficit => {
                DisruptionReason::Drifted
            }
        }
    }

    /// Karpenter's name for the kind of consolidation, in metrics.
    pub fn to_consolidation_type(self) -> &'static str {
        match self {
            Self::Empty => "empty",
            Self::Underutilized => "multi",
            _ => "",
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Expired => "Expired",
            Self::Unneeded => "Unneeded",
            Self::Retired => "Retired",
            Self::Crowded => "Crowded",
            Self::ShareDeficit => "ShareDeficit",
            _ => self.to_budget_reason().as_str(),
        }
    }
}

/// Nodes to remove, with a destination for each of their pods.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DisruptionCommand {
    pub remove: Vec<NodeId>,
    pub launch: Vec<Launch>,
    /// The pods that go to existing nodes.
    pub place: Vec<Placement>,
    /// In dollars. Negative if the cost increases.
    pub hourly_saving: f64,
}

impl DisruptionCommand {
    pub fn new(snapshot: &Snapshot, remove: Vec<NodeId>, launch: Vec<Launch>, place: Vec<Placement>) -> Self {
        let hourly_saving = launch
            .iter()
            .fold(snapshot.compute_savings(&remove), |saving, launch| saving - launch.expected_hourly_cost);
        Self { remove, launch, place, hourly_saving }
    }

    /// The command that removes `node_id`, with no launches and no placements.
    pub fn from_removal(snapshot: &Snapshot, node_id: NodeId) -> Self {
        Self::new(snapshot, vec![node_id], Vec::new(), Vec::new())
    }

    /// Applies the command's result to `fork`, so that the next command can be planned on it.
    pub fn apply_to(&self, fork: &mut Snapshot) {
        self.remove.iter().for_each(|id| fork.mark_for_deletion(id, true));
        for placement in &self.place {
            placement.pods.iter().for_each(|pod| fork.bind_pod(pod, placement.node.name()));
        }
        for launch in &self.launch {
            let Some(pool) = fork.pools().get(&launch.node_pool) else { continue };
            // The claim counts towards limits, and the pods on its node for spreads and affinities.
            let name = format!("for {}", launch.pods[0]);
            let (mut claim, mut node) = (launch.build_claim(pool, &name), Node::default());
            node.metadata.name = Some(name.clone());
            node.spec.get_or_insert_default().provider_id = Some(name.clone());
            claim.status.get_or_insert_default().provider_id = Some(name.clone());
            [Object::NodeClaim(claim.into()), Object::Node(node.into())]
                .into_iter()
                .for_each(|object| drop(fork.apply_object(object)));
            launch.pods.iter().for_each(|pod| fork.bind_pod(pod, &name));
            fork.exclude_as_destination(NodeId::Node(name.into()));
        }
    }
}

/// The command that replaces `nodes` at any cost, or the pods that would be unschedulable.
pub fn simulate_replacement(
    snapshot: &Snapshot,
    nodes: &[NodeId],
    now: Timestamp,
) -> Result<DisruptionCommand, Vec<UnschedulablePod>> {
    simulate_removal(snapshot, nodes, true, now)
}

/// The pods that need another node if this one is removed. On a fork, that includes the buffer pods assigned to it.
pub(super) fn list_pods_to_move<'a>(
    fork: &'a Snapshot,
    node: &StateNode,
    now: Timestamp,
) -> impl Iterator<Item = &'a Arc<PodInfo>> + use<'a> {
    fork.list_displaced_pods(node, now).chain(fork.list_node_pods(node).filter(|pod| pod.is_buffer()))
}

fn simulate_removal(
    snapshot: &Snapshot,
    nodes: &[NodeId],
    may_launch: bool,
    now: Timestamp,
) -> Result<DisruptionCommand, Vec<UnschedulablePod>> {
    let state_nodes = nodes.iter().filter_map(|id| snapshot.get_node(id));
    let mut problem =
        SchedulingProblem::new(snapshot, state_nodes.flat_map(|node| list_pods_to_move(snapshot, node, now)), now);
    if !may_launch {
        problem.offerings.exclude_offerings(|_| true);
    }
    let simulation = problem
        .simulate(SearchEffort::Full, |node| !snapshot.is_marked_for_deletion(node) && !nodes.contains(&node.id));
    let blocked = rescheduling::find_blocked_pods(&simulation).into_iter();
    let mut plan = problem.build_plan(simulation);
    plan.unschedulable.extend(blocked.map(|(pod, failure)| UnschedulablePod {
        pod: pod.key.clone(),
        reason: UnschedulableReason::Pod(failure).into(),
    }));
    match plan.unschedulable.is_empty() {
        true => Ok(DisruptionCommand::new(snapshot, nodes.to_vec(), plan.launch, plan.place)),
        false => Err(plan.unschedulable),
    }
}

/// The fork on which commands are planned. Assigned pods are treated as bound. A node that must not receive pods is
/// excluded as a destination but kept, so that its own pods still count for spreads and affinities.
pub fn fork_for_simulation(snapshot: &Snapshot, timer_policy: TimerPolicy, now: Timestamp) -> Snapshot {
    let mut fork = snapshot.clone();
    for pod in snapshot.assignments().keys() {
        if let Some(node) = snapshot.get_assigned_node(pod).and_then(StateNode::get_node_name) {
            fork.bind_pod(pod, node);
        }
    }
    for state_node in snapshot.nodes().filter(|state_node| !snapshot.is_marked_for_deletion(state_node)) {
        // Pods that move to a drifted node would be evicted twice.
        let is_drifted = state_node.claim.as_ref().is_some_and(|claim| claim.is_true(DRIFTED));
        let is_available = state_node.initialized && state_node.is_ready() && !state_node.is_held();
        let has_recent_pod_event = timer_policy == TimerPolicy::Respect
            && get_consolidatable_time(snapshot, state_node).is_some_and(|deadline| deadline > now);
        let is_retiring = snapshot.get_node_group(state_node).is_some_and(|group| snapshot.is_retiring(group));
        if !is_available || is_drifted || is_retiring || has_recent_pod_event {
            fork.exclude_as_destination(state_node.id.clone());
        }
    }
    fork
}

/// A node for each pod on `sources`, which are marked for deletion, with nothing launched. Assignments that are still
/// valid are kept. `None` if one of those pods does not fit.
pub fn find_assignments(snapshot: &Snapshot, sources: &[NodeId], now: Timestamp) -> Option<Vec<(Name, NodeId)>> {
    let mut problem = build_command_problem(snapshot, sources, now);
    problem.offerings.exclude_offerings(|_| true);
    let simulation = problem.simulate(SearchEffort::Greedy, |state_node| !snapshot.is_marked_for_deletion(state_node));
    if problem.list_unscheduled(&simulation).any(|pod| is_on_any_node(pod, sources)) {
        return None;
    }
    let nodes = simulation.nodes.iter().filter_map(|node| Some((node.as_existing()?, &node.assignments)));
    let assignments = nodes.flat_map(|(state_node, node_assignments)| {
        node_assignments.iter().map(move |assignment| (state_node, assignment))
    });
    let assignments = assignments
        .map(|(state_node, assignment)| (&problem.groups[assignment.group].pods[assignment.pod], state_node));
    Some(assignments.map(|(pod, state_node)| (pod.key.clone(), state_node.id.clone())).collect())
}

/// The further launches that the pods on `sources`, which are marked for deletion, need after a replacement failed or
/// pods were added.
pub fn replan_command(snapshot: &Snapshot, sources: &[NodeId], may_launch: bool, now: Timestamp) -> Plan {
    let mut problem = build_command_problem(snapshot, sources, now);
    problem.offerings.exclude_offerings(|_| !may_launch);
    problem.build_plan(problem.simulate(SearchEffort::Full, |node| !snapshot.is_marked_for_deletion(node)))
}

/// The scheduling problem of the pods on `sources`, together with all pods that are already assigned to a node.
fn build_command_problem<'a>(snapshot: &'a Snapshot, sources: &[NodeId], now: Timestamp) -> SchedulingProblem<'a> {
    let pods = list_pods_to_schedule(snapshot, now)
        .filter(|pod| is_on_any_node(pod, sources) || snapshot.get_assigned_node(&pod.key).is_some());
    SchedulingProblem::new(snapshot, pods, now)
}

fn is_on_any_node(pod: &PodInfo, nodes: &[NodeId]) -> bool {
    pod.node.as_ref().is_some_and(|node| nodes.iter().any(|id| id.name() == node))
}

/// Whether a node's pool has a fixed number of replicas.
pub fn is_static(snapshot: &Snapshot, node: &StateNode) -> bool {
    node.get_pool_name().and_then(|pool| snapshot.pools().get(pool)).is_some_and(|pool| pool.spec.replicas.is_some())
}

/// How many replacements the node limit of the static pool `name` allows. `usize::MAX` for other pools, whose limits
/// the bin packer enforces.
fn count_spare_nodes(snapshot: &Snapshot, name: &str) -> usize {
    let Some(pool) = snapshot.pools().get(name).filter(|pool| pool.spec.replicas.is_some()) else { return usize::MAX };
    let nodes = snapshot.nodes().filter(|node| node.get_pool_name() == Some(name)).count();
    usize::try_from(pool.get_node_limit()).unwrap_or(0).saturating_sub(nodes)
}

/// The nodes to which pods are assigned.
pub fn list_destination_nodes(snapshot: &Snapshot) -> HashSet<&NodeId> {
    snapshot.assignments().values().filter_map(|id| snapshot.get_node(id)).map(|node| &node.id).collect()
}

fn is_annotated(object: &impl ResourceExt, key: &str) -> bool {
    object.annotations().get(key).is_some_and(|value| value == "true")
}
