//! Tracks whether the workloads that a pool's last commands evicted have recovered. Until they have, further commands
//! are halted.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::ResourceExt;

use super::RemovalReason;
use crate::api::NodePool;
use crate::cluster::{Owner, PodInfo, Snapshot, StateNode};

/// Stored on a NodePool, so that a halt survives a restart of the controller.
pub const AWAITED_PODS_ANNOTATION: &str = "dovetail.sh/awaited-pods";
/// Keeps the annotation well within Kubernetes' size limit. This many workloads are enough to detect a bad image.
const MAX_WORKLOADS: usize = 300;

/// How many ready pods each workload had before the evictions.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RecoveryTargets(BTreeMap<Owner, RecoveryTarget>);

/// Stored as `ready_count[,deadline[,saving]]`, with the deadline in Unix seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
struct RecoveryTarget {
    ready_count: u32,
    /// Until when the workload halts all of its pool's commands.
    deadline: Timestamp,
    /// Whether only consolidation evicted its pods, so that no new node configuration can be the cause.
    is_from_consolidation: bool,
}

/// A workload that has fewer ready pods than it had.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplicaDeficit {
    pub workload: Owner,
    pub ready: u32,
    pub required: u32,
    target: RecoveryTarget,
}

impl ReplicaDeficit {
    pub(super) fn is_overdue(&self, now: Timestamp) -> bool {
        now >= self.target.deadline
    }

    /// Whether it blocks the removal of a node for `reason`. `pool` is the pool whose command evicted the pods.
    pub(super) fn halts_removal(
        &self,
        snapshot: &Snapshot,
        pool: &str,
        node: &StateNode,
        reason: RemovalReason,
        now: Timestamp,
    ) -> bool {
        let is_overdue = self.is_overdue(now);
        // After a replacement the new nodes may be at fault, so replacements halt until the workload recovers.
        let halts_pool = node.get_pool_name() == Some(pool)
            && !(is_overdue && (reason.is_consolidation() || self.target.is_from_consolidation));
        if !(halts_pool || is_overdue) {
            return false;
        }
        let pods = || snapshot.list_node_pods(node).map(|pod| &**pod).filter(|pod| pod.is_reschedulable());
        let is_of_workload = |pod: &PodInfo| pod.owner() == Some(&self.workload);
        // The node on which the replacement pods failed must stay removable, or no fix could be rolled out.
        if !reason.is_consolidation() && pods().any(|pod| is_of_workload(pod) && !pod.ready) {
            return false;
        }
        pods().any(
            |pod| if halts_pool { pod.ready || reason.is_consolidation() } else { pod.ready && is_of_workload(pod) },
        )
    }
}

impl RecoveryTargets {
    pub fn from_pool(pool: &NodePool) -> Self {
        let parse_entry = |text: &str| {
            let (path, target) = text.split_once('=')?;
            let [namespace, kind, name] = path.split('/').collect::<Vec<_>>()[..] else { return None };
            let mut fields = target.split(',');
            let target = RecoveryTarget {
                ready_count: fields.next()?.parse().ok()?,
                deadline: Timestamp::from_second(fields.next().unwrap_or("0").parse().ok()?).ok()?,
                is_from_consolidation: fields.next() == Some("saving"),
            };
            Some((Owner { namespace: namespace.into(), kind: kind.into(), name: name.into() }, target))
        };
        let entries = pool.annotations().get(AWAITED_PODS_ANNOTATION).into_iter().flat_map(|text| text.split(' '));
        Self(entries.filter_map(parse_entry).collect())
    }

    pub fn write_annotation(&self, pool: &mut NodePool) {
        let format_entry = |(Owner { namespace, kind, name }, target): (&Owner, &RecoveryTarget)| {
            let suffix = if target.is_from_consolidation { ",saving" } else { "" };
            format!("{namespace}/{kind}/{name}={},{}{suffix}", target.ready_count, target.deadline.as_second())
        };
        let text = self.0.iter().map(format_entry).collect::<Vec<_>>().join(" ");
        if !text.is_empty() {
            pool.annotations_mut().insert(AWAITED_PODS_ANNOTATION.into(), text);
        } else if pool.annotations().contains_key(AWAITED_PODS_ANNOTATION) {
            pool.annotations_mut().remove(AWAITED_PODS_ANNOTATION);
        }
    }

    /// Records a `workload` that is about to lose a ready pod for `reason`.
    pub fn add_workload(&mut self, snapshot: &Snapshot, workload: &Owner, reason: RemovalReason, now: Timestamp) {
        let ready_count = snapshot.get_replica_counts(workload).ready;
        let target = RecoveryTarget {
            ready_count,
            deadline: now + PodInfo::RECOVERY_TIMEOUT,
            is_from_consolidation: reason.is_consolidation(),
        };
        self.merge_target(workload, target);
    }

    pub fn merge(mut self, other: &Self) -> Self {
        other.0.iter().for_each(|(workload, target)| self.merge_target(workload, *target));
        self
    }

    fn merge_target(&mut self, workload: &Owner, new: RecoveryTarget) {
        if let Some(old) = self.0.get_mut(workload) {
            old.deadline = old.deadline.max(new.deadline);
            old.is_from_consolidation &= new.is_from_consolidation;
        } else if self.0.len() < MAX_WORKLOADS {
            self.0.insert(workload.clone(), new);
        }
    }

    /// Removes the workloads that have recovered, unless `is_being_evicted` accepts them.
    pub fn prune_recovered(&mut self, snapshot: &Snapshot, is_being_evicted: impl Fn(&Owner) -> bool) {
        self.0.retain(|workload, target| {
            is_being_evicted(workload) || find_deficit(snapshot, workload, *target).is_some()
        });
    }

    pub fn list_deficits(&self, snapshot: &Snapshot) -> Vec<ReplicaDeficit> {
        self.0.iter().filter_map(|(workload, target)| find_deficit(snapshot, workload, *target)).collect()
    }
}

fn find_deficit(snapshot: &Snapshot, workload: &Owner, target: RecoveryTarget) -> Option<ReplicaDeficit> {
    let (ready, required) =
        (snapshot.get_replica_counts(workload).ready, target.ready_count.min(snapshot.get_expected_replicas(workload)));
    (ready < required).then(|| ReplicaDeficit { workload: workload.clone(), ready, required, target })
}
