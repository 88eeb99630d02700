//! Why a node cannot be removed, and the user-facing message for each reason.

use std::collections::{BTreeMap, HashSet};
use std::fmt;

use jiff::Timestamp;

use super::{
    AllowedDisruptions, BudgetLimit, BudgetUsage, RecoveryTargets, RemovalReason, ReplicaDeficit,
    compute_budget_usages, count_spare_nodes, is_annotated,
};
use crate::api::conditions::{DISRUPTION_REASON, INITIALIZED};
use crate::api::node_pool::{ConsolidationPolicy, DisruptionReason};
use crate::api::{HasConditions, NodePool, labels};
use crate::cluster::{BlockingPodReason, Name, NodeId, PodInfo, Snapshot, StateNode};

const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimerPolicy {
    Respect,
    /// As if every timer had expired, and temporary budgets and a pause had ended. Blocking pods still apply.
    Ignore,
}

#[derive(Clone, Debug, PartialEq)]
pub enum UnremovableReason {
    NoPool,
    Starting,
    BeingRemoved,
    /// Pods are assigned to it but not yet bound, or it is held.
    HasAssignedPods,
    /// kube-scheduler is preempting pods on it for this pod.
    Preempting {
        pod: Name,
    },
    Paused {
        note: String,
    },
    Annotated {
        key: &'static str,
    },
    StaticPool,
    NoSpareNode,
    NeverConsolidated,
    OnlyWhenEmpty,
    NoPrice,
    GroupUpdating,
    AtMinimum {
        min: i64,
    },
    ScaleDownDisabled {
        flag: &'static str,
    },
    AboveUtilizationThreshold {
        utilization: f64,
        threshold: f64,
    },
    NotRetiring,
    RunsDovetail,
    BlockingPod {
        pod: Name,
        reason: BlockingPodReason,
    },
    RecentPodEvent {
        until: Timestamp,
    },
    AwaitingRecovery(ReplicaDeficit),
    Budget {
        reason: DisruptionReason,
        usage: BudgetUsage,
    },
}

impl UnremovableReason {
    /// When the reason expires by itself, if that is known.
    pub fn get_end_time(&self) -> Option<Timestamp> {
        match *self {
            Self::RecentPodEvent { until }
            | Self::BlockingPod { reason: BlockingPodReason::DoNotDisrupt { until }, .. } => {
                Some(until).filter(|until| *until != Timestamp::MAX)
            }
            Self::Budget { usage: BudgetUsage { limit: BudgetLimit::Nodes { until, .. }, .. }, .. } => until,
            _ => None,
        }
    }
}

impl fmt::Display for UnremovableReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoPool => write!(f, "it belongs to no NodePool"),
            Self::Starting => write!(f, "it is still starting"),
            Self::BeingRemoved => write!(f, "it is being removed already"),
            Self::HasAssignedPods => write!(f, "pods are on their way to it"),
            Self::Preempting { pod } => write!(f, "kube-scheduler has nominated it for the pod {pod}"),
            Self::Paused { note } => write!(f, "disruption is paused ({note}); `dovetail resume` ends the pause"),
            Self::Annotated { key } => write!(f, "it is annotated {key}"),
            Self::StaticPool => write!(f, "its NodePool has a fixed number of replicas"),
            Self::NoSpareNode => write!(f, "limits.nodes of its NodePool leaves no room for a replacement"),
            Self::NeverConsolidated => write!(f, "its NodePool has consolidateAfter: Never"),
            Self::OnlyWhenEmpty => write!(f, "it runs pods, and its NodePool consolidates only WhenEmpty"),
            Self::NoPrice => write!(f, "the price of its instance is not known"),
            Self::GroupUpdating => write!(f, "its managed node group is updating, or its status is not known"),
            Self::AtMinimum { min } => write!(f, "its node group is at its minimum size of {min}"),
            Self::ScaleDownDisabled { flag } => write!(f, "--{flag} is false"),
            Self::AboveUtilizationThreshold { utilization, threshold } => write!(
                f,
                "its pods request {:.0}% of it, and the threshold is {:.0}%",
                utilization * 100.0,
                threshold * 100.0
            ),
            Self::NotRetiring => write!(f, "its node group is no longer being retired"),
            Self::RunsDovetail => write!(f, "it runs Dovetail"),
            Self::BlockingPod { pod, reason: veto } => write!(f, "the pod {pod} {veto}"),
            Self::RecentPodEvent { until } => {
                write!(f, "its pods changed within consolidateAfter, which ends at {until:.0}")
            }
            Self::AwaitingRecovery(ReplicaDeficit { workload, ready, required, .. }) => write!(
                f,
                "{} {}/{} has {ready} of the {required} ready pods that it had before the last evictions",
                workload.kind, workload.namespace, workload.name
            ),
            Self::Budget { reason, usage: quota } => match &quota.limit {
                BudgetLimit::Unreadable { field, text } => write!(f, "a budget's {field} {text:?} cannot be read"),
                limit => {
                    let reason = reason.as_str();
                    match quota.get_max_nodes() {
                        0 => write!(f, "a budget allows no disruption for the reason {reason}")?,
                        max_nodes => write!(f, "the budget for {reason}, {max_nodes} at a time, is used up")?,
                    }
                    match limit {
                        BudgetLimit::Nodes { until: Some(until), .. } => write!(f, "; its window ends at {until:.0}"),
                        _ => Ok(()),
                    }
                }
            },
        }
    }
}

/// Whether no pod on a node would need rescheduling.
pub fn is_empty(snapshot: &Snapshot, node: &StateNode) -> bool {
    !snapshot.list_node_pods(node).any(|pod| pod.is_reschedulable())
}

/// When a node's `consolidateAfter` elapses. `None` if it never will.
pub fn get_consolidatable_time(snapshot: &Snapshot, node: &StateNode) -> Option<Timestamp> {
    let (claim, pool) = (node.claim.as_ref()?, snapshot.pools().get(node.get_pool_name()?)?);
    let last_event = claim.status.as_ref()?.last_pod_event_time.as_ref().map(|time| time.0);
    let since = claim.get_true_since(INITIALIZED).map(|initialized| last_event.unwrap_or(initialized))?;
    let delay = pool.spec.disruption.consolidate_after.get().filter(|_| pool.spec.replicas.is_none())?;
    since.checked_add(delay).ok()
}

/// Determines, for each node of one snapshot, what blocks its removal.
pub struct CandidateEvaluator<'a> {
    snapshot: &'a Snapshot,
    timer_policy: TimerPolicy,
    pub(super) now: Timestamp,
    /// The nodes to which pods other than buffer pods are assigned.
    destinations: HashSet<&'a NodeId>,
    /// The nodes to which buffer pods are assigned.
    buffer_destinations: HashSet<&'a NodeId>,
    budget_usages: BTreeMap<DisruptionReason, BTreeMap<Name, BudgetUsage>>,
    /// Each with the pool whose command caused it.
    deficits: Vec<(&'a str, ReplicaDeficit)>,
}

impl<'a> CandidateEvaluator<'a> {
    pub fn new(snapshot: &'a Snapshot, timer_policy: TimerPolicy, now: Timestamp) -> Self {
        let reasons = [DisruptionReason::Empty, DisruptionReason::Underutilized, DisruptionReason::Drifted];
        let deficits = snapshot.pools().iter().flat_map(|(name, pool)| {
            RecoveryTargets::from_pool(pool).list_deficits(snapshot).into_iter().map(move |deficit| (&**name, deficit))
        });
        let (mut destinations, mut buffer_destinations) = (HashSet::new(), HashSet::new());
        for (pod, id) in snapshot.assignments() {
            let is_buffer = snapshot.get_pod(pod).is_some_and(|pod| pod.is_buffer());
            let nodes = if is_buffer { &mut buffer_destinations } else { &mut destinations };
            nodes.extend(snapshot.get_node(id).map(|node| &node.id));
        }
        Self {
            snapshot,
            timer_policy,
            now,
            destinations,
            buffer_destinations,
            budget_usages: reasons
                .map(|reason| (reason, compute_budget_usages(snapshot, reason, timer_policy, now)))
                .into(),
            deficits: deficits.collect(),
        }
    }

    pub fn get_budget_usage(&self, pool: &str, reason: RemovalReason) -> Option<&BudgetUsage> {
        self.budget_usages[&reason.to_budget_reason()].get(pool)
    }

    /// Whether the budget of a node's pool still covers a running command that removes `node_count` of its nodes.
    pub fn is_within_budget(&self, node: &StateNode, reason: RemovalReason, node_count: usize) -> bool {
        node.get_source_name()
            .and_then(|source| self.get_budget_usage(source, reason))
            .is_some_and(|usage| usage.get_max_nodes() >= node_count)
    }

    pub fn get_allowed_disruptions(&self, reason: RemovalReason) -> AllowedDisruptions {
        self.budget_usages[&reason.to_budget_reason()]
            .iter()
            .map(|(pool, usage)| (pool.clone(), usage.get_remaining()))
            .collect()
    }

    /// The reason for which consolidation would remove a node. One with buffer pods assigned is not empty.
    pub fn get_consolidation_reason(&self, node: &StateNode) -> RemovalReason {
        match node.group_instance {
            Some(_) => RemovalReason::Unneeded,
            None if is_empty(self.snapshot, node) && !self.buffer_destinations.contains(&node.id) => {
                RemovalReason::Empty
            }
            None => RemovalReason::Underutilized,
        }
    }

    /// The nodes that consolidation may remove, empty ones included.
    pub fn list_removable_nodes(&self) -> Vec<NodeId> {
        let is_removable = |node: &&StateNode| {
            node.group_instance.is_none()
                && self.list_unremovable_reasons(node, self.get_consolidation_reason(node)).is_empty()
        };
        self.snapshot.nodes().filter(is_removable).map(|node| node.id.clone()).collect()
    }

    /// Everything that blocks selecting a node for removal for `reason`, the most permanent first.
    pub fn list_unremovable_reasons(&self, node: &StateNode, reason: RemovalReason) -> Vec<UnremovableReason> {
        let is_chosen = node.claim.as_ref().is_some_and(|claim| claim.is_true(DISRUPTION_REASON));
        let mut reasons = match node.get_source_name() {
            None => return vec![UnremovableReason::NoPool],
            Some(_) if self.snapshot.is_marked_for_deletion(node) || is_chosen => {
                return vec![UnremovableReason::BeingRemoved];
            }
            Some(_) if !node.initialized => return vec![UnremovableReason::Starting],
            Some(_) => self.list_abort_reasons(node, reason),
        };
        let respects_timers = self.timer_policy == TimerPolicy::Respect;
        let find_temporary_blocker = |pod: &PodInfo| match self.snapshot.find_disruption_blocker(pod, self.now) {
            Some(blocker) => (reason != RemovalReason::Unneeded
                && !self.snapshot.blocks_drain_indefinitely(pod, self.now))
            .then_some(blocker),
            None => self.snapshot.find_availability_blocker(pod, self.now).filter(|_| respects_timers),
        };
        reasons.extend(
            self.list_blocking_pods(node, find_temporary_blocker).filter(|_| !ignores_blocking_pods(node, reason)),
        );
        // For every other reason, the command finds new capacity for the buffer pods.
        let keeps_buffer = matches!(reason, RemovalReason::Empty | RemovalReason::Unneeded)
            && self.buffer_destinations.contains(&node.id);
        if self.destinations.contains(&node.id) || keeps_buffer || node.is_held() {
            reasons.push(UnremovableReason::HasAssignedPods);
        }
        let pool = node.get_source_name().unwrap_or_default();
        if !reason.is_consolidation() && count_spare_nodes(self.snapshot, pool) == 0 {
            reasons.push(UnremovableReason::NoSpareNode);
        }
        if respects_timers {
            let until = get_consolidatable_time(self.snapshot, node)
                .filter(|deadline| reason.is_consolidation() && *deadline > self.now);
            reasons.extend(until.map(|until| UnremovableReason::RecentPodEvent { until }));
            let deficit = self
                .deficits
                .iter()
                .find(|(pool, deficit)| deficit.halts_removal(self.snapshot, pool, node, reason, self.now));
            reasons.extend(deficit.map(|(_, deficit)| UnremovableReason::AwaitingRecovery(deficit.clone())));
        }
        let usage = self.get_budget_usage(pool, reason).filter(|usage| usage.get_remaining() == 0);
        reasons.extend(
            usage.map(|usage| UnremovableReason::Budget { reason: reason.to_budget_reason(), usage: usage.clone() }),
        );
        reasons
    }

    /// The subset of `list_unremovable_reasons` that also aborts a running command: those that a drain cannot wait out.
    pub fn list_abort_reasons(&self, state_node: &StateNode, reason: RemovalReason) -> Vec<UnremovableReason> {
        let note = self.snapshot.pause_reason().filter(|_| self.timer_policy == TimerPolicy::Respect);
        let mut reasons = Vec::from_iter(note.map(|note| UnremovableReason::Paused { note: note.into() }));
        let keys = [labels::DO_NOT_DISRUPT].into_iter().chain(reason.is_optional().then_some(SCALE_DOWN_DISABLED));
        let annotated = keys.filter(|key| state_node.node.as_deref().is_some_and(|node| is_annotated(node, key)));
        reasons.extend(annotated.map(|key| UnremovableReason::Annotated { key }));
        match (self.snapshot.get_node_group(state_node), self.get_pool(state_node)) {
            (Some(group), _) => {
                reasons.extend(super::node_groups::list_abort_reasons(self.snapshot, state_node, group, reason))
            }
            (None, Some(pool)) => reasons.extend(check_pool_policy(state_node, pool, reason)),
            (None, None) => return vec![UnremovableReason::NoPool],
        }
        let find_permanent_blocker = |pod: &PodInfo| {
            if reason == RemovalReason::Unneeded {
                return self.snapshot.find_scale_down_blocker(pod, self.now);
            }
            let pinned = self
                .snapshot
                .find_disruption_blocker(pod, self.now)
                .filter(|_| self.snapshot.blocks_drain_indefinitely(pod, self.now));
            pinned.or_else(|| self.snapshot.find_consolidation_blocker(pod, self.now).filter(|_| reason.is_optional()))
        };
        let find_permanent_blocker =
            |pod: &PodInfo| find_permanent_blocker(pod).or_else(|| self.snapshot.find_replacement_blocker(pod));
        reasons.extend(
            self.list_blocking_pods(state_node, find_permanent_blocker)
                .filter(|_| !ignores_blocking_pods(state_node, reason)),
        );
        let nominated = self.snapshot.list_nominated_pods(state_node).find(|pod| pod.is_reschedulable());
        reasons.extend(nominated.map(|pod| UnremovableReason::Preempting { pod: pod.key.clone() }));
        reasons
    }

    fn list_blocking_pods(
        &self,
        node: &StateNode,
        find_blocker: impl Fn(&PodInfo) -> Option<BlockingPodReason>,
    ) -> impl Iterator<Item = UnremovableReason> {
        self.snapshot.list_node_pods(node).filter_map(move |pod| {
            Some(UnremovableReason::BlockingPod { reason: find_blocker(pod)?, pod: pod.key.clone() })
        })
    }

    fn get_pool(&self, node: &StateNode) -> Option<&'a NodePool> {
        self.snapshot.pools().get(node.get_pool_name()?).map(|pool| &**pool)
    }
}

fn check_pool_policy(node: &StateNode, pool: &NodePool, reason: RemovalReason) -> Option<UnremovableReason> {
    let rules = &pool.spec.disruption;
    match reason {
        _ if !reason.is_consolidation() => None,
        _ if pool.spec.replicas.is_some() => Some(UnremovableReason::StaticPool),
        _ if rules.consolidate_after.get().is_none() => Some(UnremovableReason::NeverConsolidated),
        RemovalReason::Empty => None,
        _ if rules.consolidation_policy == ConsolidationPolicy::WhenEmpty => Some(UnremovableReason::OnlyWhenEmpty),
        _ => node.price.is_none().then_some(UnremovableReason::NoPrice),
    }
}

/// Whether a drifted node has a `terminationGracePeriod`, which bounds how long a pod may delay its replacement.
pub fn ignores_blocking_pods(node: &StateNode, reason: RemovalReason) -> bool {
    reason == RemovalReason::Drifted
        && node.claim.as_ref().is_some_and(|claim| claim.spec.termination_grace_period.is_some())
}
