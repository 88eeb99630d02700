//! Assumed state: Dovetail's writes to pods, applied before the watch reports them and reverted if they fail.

use std::sync::Arc;

use jiff::Timestamp;

use super::State;
use crate::cluster::{self, Name, NodeId, PodInfo};
use crate::controllers::Kind;

impl State {
    /// Counts the pod as bound ahead of the watch.
    pub fn assume_bound(&mut self, pod: &Name, node: &Name) {
        self.assumed_bindings.insert(pod.clone(), node.clone());
        self.snapshot.bind_pod(pod, node);
    }

    /// Whether the watch has shown the pod neither bound nor gone since [`Self::assume_bound`].
    pub fn is_assumed_bound(&self, pod: &str) -> bool {
        self.assumed_bindings.contains_key(pod)
    }

    pub fn has_assumed_bindings(&self) -> bool {
        !self.assumed_bindings.is_empty()
    }

    /// Unbinds `pod` and restores its assignment, unless the watch has shown it bound since.
    pub fn revert_binding(&mut self, pod: &str) {
        if let Some(node) = self.assumed_bindings.remove(pod) {
            self.snapshot.unbind_pod(pod);
            self.snapshot.assign_pod(pod, NodeId::Node(node));
        }
    }

    /// Adds or removes a pod that exists only in the snapshot.
    pub fn set_virtual_pod(&mut self, key: &str, pod: Option<PodInfo>) {
        self.snapshot.remove_object(cluster::ObjectKind::Pod, key);
        pod.into_iter().for_each(|pod| self.snapshot.insert_pod(pod));
        self.trigger_reconcile(Kind::Pod, key);
    }

    /// Counts the pod as terminating ahead of the watch. Returns false if it has changed since it was read.
    pub fn assume_deleted(&mut self, pod: &Arc<PodInfo>, deleted_at: Timestamp) -> bool {
        let is_current = self.snapshot.get_pod(&pod.key).is_some_and(|current| Arc::ptr_eq(current, pod));
        if is_current {
            self.placeholders.add_placeholder(&mut self.snapshot, pod);
            self.snapshot.insert_pod(PodInfo { deleted: Some(deleted_at), ..PodInfo::clone(pod) });
        }
        is_current
    }

    /// Reverts [`Self::assume_deleted`], unless the watch has shown a real deletion since.
    pub fn revert_deletion(&mut self, pod: &PodInfo, deleted_at: Timestamp) {
        if let Some(current) = self.snapshot.get_pod(&pod.key).filter(|current| current.deleted == Some(deleted_at)) {
            self.snapshot.insert_pod(PodInfo { deleted: None, ..PodInfo::clone(current) });
            self.placeholders.cancel_placeholder(&mut self.snapshot, pod);
        }
    }

    pub fn expire_placeholders(&mut self) {
        self.placeholders.expire_placeholders(&mut self.snapshot);
    }
}
