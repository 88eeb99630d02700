//! Which pods need a node, and which soon will.

use std::sync::Arc;

use jiff::Timestamp;

use super::{Owner, PodInfo, Snapshot, StateNode};

impl Snapshot {
    /// Returns the unbound pods for which a plan should find a node.
    pub fn list_pending_pods(&self) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.list_unbound_pods().filter(|pod| self.is_pending(pod))
    }

    pub fn is_pending(&self, pod: &PodInfo) -> bool {
        let is_presumed =
            || pod.bindable && self.is_presumed_unschedulable(pod.owner(), pod.constraints().preferences.is_empty());
        let needs_node = || pod.unschedulable || self.assignments().contains_key(&pod.key) || is_presumed();
        pod.is_live() && pod.get_occupied_node().is_none() && pod.is_reschedulable() && !pod.gated && needs_node()
    }

    /// Whether more pods of `owner` are expected to become pending soon.
    pub fn expects_pods(&self, owner: &Owner) -> bool {
        let (counts, workload) = (self.get_replica_counts(owner), self.workloads.get(owner));
        workload.is_some_and(|workload| workload.creates_in_parallel && workload.replicas > counts.live)
            || (counts.live > counts.bound && !self.is_presumed_unschedulable(Some(owner), true))
    }

    /// Whether a pod can be treated as unschedulable before kube-scheduler marks it so, which lags by minutes in a
    /// burst. It can if another pod of `owner` is unschedulable. During a backlog it also can if it has no preferences,
    /// because such a pod gets a new node only if it fits on no existing one.
    fn is_presumed_unschedulable(&self, owner: Option<&Owner>, has_no_preferences: bool) -> bool {
        owner.is_some_and(|owner| self.get_replica_counts(owner).unschedulable > 0)
            || (has_no_preferences && self.pods.is_backlogged())
    }

    /// Returns the pods that will be recreated on other nodes once the given node is drained.
    pub fn list_displaced_pods(
        &self,
        node: &StateNode,
        now: Timestamp,
    ) -> impl Iterator<Item = &Arc<PodInfo>> + use<'_> {
        let is_forced = node.claim.as_ref().is_some_and(|claim| claim.spec.termination_grace_period.is_some());
        let is_evictable = move |pod: &PodInfo| is_forced || !self.blocks_drain_indefinitely(pod, now);
        self.list_node_pods(node).filter(move |pod| self.needs_replacement_pod(pod) && is_evictable(pod))
    }

    /// Whether evicting `pod` creates a replacement pod that needs a node.
    pub fn needs_replacement_pod(&self, pod: &PodInfo) -> bool {
        pod.is_reschedulable() && pod.owner().is_some() && !self.is_expendable(pod)
    }
}
