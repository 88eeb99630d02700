//! The reasons why a pod may not be evicted.

use std::fmt;

use jiff::{SignedDuration, Timestamp};

use super::workload::PdbInfo;
use super::{Name, Owner, Phase, PodInfo, Snapshot, StateNode};
use crate::api::{Taint, labels};

/// Returns the taint of a node that is selected for disruption or is draining.
pub fn build_disrupted_taint() -> Taint {
    Taint { key: labels::DISRUPTED_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() }
}

/// Why a pod blocks voluntary disruption.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum BlockingPodReason {
    /// An `until` of `Timestamp::MAX` means indefinitely.
    DoNotDisrupt {
        until: Timestamp,
    },
    Pdb {
        name: Name,
    },
    /// The Eviction API always rejects a pod that matches more than one PodDisruptionBudget.
    MultiplePdbs {
        names: [Name; 2],
    },
    NotSafeToEvict,
    NoController,
    MustComplete,
    /// It runs to completion, and an eviction would lose its work or could fail its Job.
    NotRetried,
    /// Its replacement pod could not attach the volume while `other_pod` runs.
    SharedVolume {
        claim: Name,
        other_pod: Name,
    },
    CustomController {
        kind: Name,
    },
    SystemPod,
    LocalStorage,
    RollingOut {
        workload: Owner,
    },
    /// Its workload already has the maximum number of unavailable pods.
    Degraded {
        unavailable: u32,
        replicas: u32,
    },
}

impl fmt::Display for BlockingPodReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::DoNotDisrupt { until } if *until == Timestamp::MAX => {
                write!(f, "is annotated karpenter.sh/do-not-disrupt")
            }
            Self::DoNotDisrupt { until } => write!(f, "is annotated karpenter.sh/do-not-disrupt, until {until}"),
            Self::Pdb { name } => write!(f, "is under the PodDisruptionBudget {name}, which allows no eviction now"),
            Self::MultiplePdbs { names: [a, b] } => write!(f, "is under two PodDisruptionBudgets, {a} and {b}"),
            Self::NotSafeToEvict => write!(f, "is annotated cluster-autoscaler.kubernetes.io/safe-to-evict: false"),
            Self::NoController => write!(f, "has no controller, so nothing would recreate it"),
            Self::MustComplete => {
                write!(f, "is annotated cluster-autoscaler.kubernetes.io/safe-to-evict: on-completion")
            }
            Self::NotRetried => write!(f, "runs to completion, and is not certain to be retried after an eviction"),
            Self::SharedVolume { claim, other_pod } => {
                write!(f, "shares the ReadWriteOnce claim {claim} with {other_pod}, so neither can move alone")
            }
            Self::CustomController { kind } => write!(f, "belongs to a {kind}, which may not recreate it"),
            Self::SystemPod => write!(f, "is a young pod in kube-system with no PodDisruptionBudget"),
            Self::LocalStorage => write!(f, "keeps data on the node's disk"),
            Self::RollingOut { workload } => {
                write!(f, "belongs to {} {}, in mid-rollout", workload.kind, workload.name)
            }
            Self::Degraded { unavailable, replicas } => {
                write!(f, "belongs to a workload with {unavailable} of its {replicas} pods not ready")
            }
        }
    }
}

impl PodInfo {
    /// How long a pod may take to become ready. After this, waiting for it is not expected to help.
    pub const RECOVERY_TIMEOUT: SignedDuration = SignedDuration::from_mins(10);

    /// Whether a drain leaves it running. A node agent that tolerates the taint would be recreated on the same node.
    pub fn is_skipped_by_drain(&self) -> bool {
        self.is_mirror()
            || (self.is_node_agent() && (self.traits.skips_eviction || self.tolerates_taint(&build_disrupted_taint())))
    }
}

impl Snapshot {
    pub(super) fn list_matching_pdbs<'a>(&'a self, pod: &'a PodInfo) -> impl Iterator<Item = &'a PdbInfo> {
        let in_namespace = self.pdbs.get(pod.namespace()).into_iter().flat_map(|pdbs| pdbs.values());
        in_namespace.filter(|pdb| pdb.selector.matches_labels(&pod.signature.labels))
    }

    /// Returns the desired replica count of `owner`, or its live pod count if its spec is not watched.
    pub fn get_desired_replicas(&self, owner: &Owner) -> u32 {
        self.workloads.get(owner).map_or(self.get_replica_counts(owner).live, |workload| workload.replicas)
    }

    /// Like [`Self::get_desired_replicas`], but an eviction does not lower it for a controller whose spec is not
    /// watched.
    pub fn get_expected_replicas(&self, owner: &Owner) -> u32 {
        let counts = self.get_replica_counts(owner);
        let observed = counts.live + counts.terminating.saturating_sub(counts.placeholders);
        self.workloads.get(owner).map_or(observed, |workload| workload.replicas)
    }

    /// Whether the spec of `owner` is watched.
    pub fn is_known_controller(&self, owner: &Owner) -> bool {
        self.workloads.contains_key(owner)
    }

    /// Returns the pods for which kube-scheduler is preempting others on the given node.
    pub fn list_nominated_pods(&self, node: &StateNode) -> impl Iterator<Item = &PodInfo> {
        let node_pods = node.get_node_name().and_then(|name| self.pods.get_node_pods(name));
        node_pods.into_iter().flat_map(|node_pods| &node_pods.pods).map(|pod| &**pod).filter(|pod| pod.node.is_none())
    }

    fn get_owner_replicas(&self, pod: &PodInfo) -> u32 {
        pod.owner().map_or(1, |owner| self.get_expected_replicas(owner))
    }

    /// Who paused all voluntary disruption and why, if anyone has.
    pub fn pause_reason(&self) -> Option<&str> {
        self.policy().pause_reason.as_deref()
    }

    /// Returns why `pod` blocks every voluntary disruption at `now`, if it does.
    pub fn find_disruption_blocker(&self, pod: &PodInfo, now: Timestamp) -> Option<BlockingPodReason> {
        if let Some(until) = pod.get_protection_end(now) {
            return Some(BlockingPodReason::DoNotDisrupt { until });
        }
        // The Eviction API consults no budget for a Pending pod. A manifest without a status is not known to be one.
        let is_pending = pod.phase == Phase::Pending && !pod.unschedulable;
        let mut pdbs =
            self.list_matching_pdbs(pod).filter(|_| pod.is_live() && !is_pending && !pod.is_skipped_by_drain());
        match (pdbs.next()?, pdbs.next()) {
            (first, Some(second)) => {
                Some(BlockingPodReason::MultiplePdbs { names: [first.key.clone(), second.key.clone()] })
            }
            // A surged replacement pod gives the budget one spare pod.
            (_, None) if pod.surged_from.is_some() || self.can_surge(pod) => None,
            (pdb, None) if pdb.allows_unready_eviction && !pod.ready => None,
            (pdb, None) => {
                let blocks = pdb
                    .disruptions_allowed
                    .map_or_else(|| pdb.never_allows_eviction(self.get_owner_replicas(pod)), |allows| allows <= 0);
                blocks.then(|| BlockingPodReason::Pdb { name: pdb.key.clone() })
            }
        }
    }

    /// Returns why a replacement pod could not continue the work of `pod`. This blocks every voluntary disruption.
    pub fn find_replacement_blocker(&self, pod: &PodInfo) -> Option<BlockingPodReason> {
        if !(pod.is_live() && pod.is_reschedulable()) || self.is_expendable(pod) {
            return None;
        }
        // Any number of a Job's pods may be evicted before its status counts the first.
        if self.count_remaining_retries(pod) < pod.owner().map_or(1, |owner| self.get_replica_counts(owner).live) {
            return Some(BlockingPodReason::NotRetried);
        }
        pod.claims.iter().filter(|reference| !self.volumes.supports_multiple_nodes(reference)).find_map(|reference| {
            let other =
                self.pods.list_pvc_users(&reference.key).find(|other| other.key != pod.key && other.node.is_some())?;
            Some(BlockingPodReason::SharedVolume { claim: reference.key.clone(), other_pod: other.key.clone() })
        })
    }

    /// How many more evictions the controller of `pod` is known to recover from.
    fn count_remaining_retries(&self, pod: &PodInfo) -> u32 {
        match pod.owner() {
            _ if !pod.runs_to_completion || pod.traits.safe_to_evict == Some(true) => u32::MAX,
            Some(owner) if &*owner.kind == "Job" => {
                self.workloads.get(owner).map_or(u32::MAX, |job| job.remaining_retries)
            }
            _ => 0,
        }
    }

    /// Returns an additional reason that blocks only consolidation, whose sole benefit is cost.
    pub fn find_consolidation_blocker(&self, pod: &PodInfo, now: Timestamp) -> Option<BlockingPodReason> {
        match (pod.traits.safe_to_evict, pod.owner()) {
            _ if !pod.is_reschedulable() => None,
            (Some(false), _) => Some(BlockingPodReason::NotSafeToEvict),
            (None, None) => Some(BlockingPodReason::NoController),
            (_, owner) => {
                let parent = owner.and_then(|owner| self.workloads.get(owner)?.parent.as_ref());
                // A StatefulSet has no progress deadline; its rollout stops at a pod that does not become ready.
                let is_rolling_out = |owner: &&Owner| {
                    self.workloads.get(owner).is_some_and(|workload| workload.rolling_out)
                        && self.pods.count_unready_before(owner, now - PodInfo::RECOVERY_TIMEOUT) == 0
                };
                owner
                    .into_iter()
                    .chain(parent)
                    .find(is_rolling_out)
                    .map(|owner| BlockingPodReason::RollingOut { workload: owner.clone() })
            }
        }
    }

    /// Whether a drain with no deadline could wait for `pod` indefinitely.
    pub fn blocks_drain_indefinitely(&self, pod: &PodInfo, now: Timestamp) -> bool {
        match self.find_disruption_blocker(pod, now) {
            Some(BlockingPodReason::Pdb { .. }) => {
                self.list_matching_pdbs(pod).any(|pdb| pdb.never_allows_eviction(self.get_owner_replicas(pod)))
            }
            blocker => blocker.is_some(),
        }
    }

    /// Limits a workload with no PodDisruptionBudget to a quarter of its pods unavailable at once, with a minimum of
    /// one. Pods that were unready long before the disruption are not counted.
    pub fn find_availability_blocker(&self, pod: &PodInfo, now: Timestamp) -> Option<BlockingPodReason> {
        let owner = pod.owner().filter(|_| pod.ready && pod.is_live() && pod.is_reschedulable())?;
        let replicas = self.get_owner_replicas(pod);
        let unavailable = replicas.saturating_sub(self.get_replica_counts(owner).ready);
        let is_degraded =
            |excluded: u32| unavailable.saturating_sub(excluded) >= (replicas.saturating_sub(excluded) / 4).max(1);
        (unavailable > 0
            && is_degraded(self.count_already_unready(pod, owner, now))
            && self.list_matching_pdbs(pod).next().is_none())
        .then_some(BlockingPodReason::Degraded { unavailable, replicas })
    }

    /// Returns the number of pods of `owner` that had been unready for `RECOVERY_TIMEOUT` when the drain of the pod's
    /// node began, or else at `now`. Zero if the replacement of `pod` would wait for one of them.
    fn count_already_unready(&self, pod: &PodInfo, owner: &Owner, now: Timestamp) -> u32 {
        let is_ordered = &*owner.kind == "StatefulSet"
            && self.workloads.get(owner).is_some_and(|workload| !workload.creates_in_parallel);
        if is_ordered && let Some((prefix, ordinal)) = pod.key.rsplit_once('-') {
            let is_unready =
                |index: u32| self.get_pod(&format!("{prefix}-{index}")).is_some_and(|sibling| !sibling.ready);
            if (0..ordinal.parse::<u16>().map_or(0, u32::from)).any(is_unready) {
                return 0;
            }
        }
        self.pods.count_unready_before(owner, self.get_drain_start(pod).unwrap_or(now) - PodInfo::RECOVERY_TIMEOUT)
    }

    /// When the NodeClaim of the pod's node was deleted.
    pub fn get_drain_start(&self, pod: &PodInfo) -> Option<Timestamp> {
        Some(self.get_pod_node(pod)?.claim.as_ref()?.metadata.deletion_timestamp.as_ref()?.0)
    }

    /// Whether a voluntary drain may evict `pod` at `now`.
    pub fn can_evict(&self, pod: &PodInfo, now: Timestamp) -> bool {
        let is_retried = self.count_remaining_retries(pod) > 0 || !pod.is_reschedulable() || self.is_expendable(pod);
        is_retried && self.find_availability_blocker(pod, now).is_none() && !self.is_awaiting_replacement(pod)
    }
}
