//! Surge: a Deployment's only pod is detached from its ReplicaSet, which starts a replacement pod while the original
//! keeps serving.

use std::sync::Arc;

use super::{Owner, PodInfo, Snapshot, build_disrupted_taint};
use crate::api::labels;

/// Annotation on a surged pod: the name and the UID of its ReplicaSet.
pub const SURGED_FROM: &str = "dovetail.sh/surged-from";

impl Snapshot {
    /// Whether a disruption command would start the replacement of `pod` before evicting it.
    pub fn can_surge(&self, pod: &PodInfo) -> bool {
        let Some(owner) = pod.owner().filter(|_| self.settings().surge && pod.ready && pod.is_live()) else {
            return false;
        };
        let deployment = self.workloads.get(owner).and_then(|workload| self.workloads.get(workload.parent.as_ref()?));
        deployment.is_some_and(|workload| workload.allows_surge && workload.replicas == 1 && !workload.rolling_out)
            && self.get_replica_counts(owner).ready == 1
            && pod.claims.iter().all(|claim| self.volumes.supports_multiple_nodes(claim))
            // The replacement pod must be able to run at the same time, and only on another node.
            && pod.constraints().anti_affinity.iter().all(|term| term.key == labels::HOSTNAME)
            && !pod.tolerates_taint(&build_disrupted_taint())
            && self.get_pod_node(pod).is_some_and(|node| !node.is_deleting())
    }

    /// Returns the live pods that are detached from their ReplicaSets.
    pub fn list_surged_pods(&self) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.pods.surged.iter().filter_map(|key| self.get_pod(key)).filter(|pod| pod.is_live())
    }

    /// Whether `pod` is surged and is the only ready pod of its Deployment.
    pub fn is_awaiting_replacement(&self, pod: &PodInfo) -> bool {
        pod.surged_from.clone().is_some_and(|name| {
            let owner = Owner { namespace: pod.signature.namespace.clone(), kind: "ReplicaSet".into(), name };
            pod.ready && self.get_desired_replicas(&owner) > 0 && self.get_replica_counts(&owner).ready == 0
        })
    }
}
