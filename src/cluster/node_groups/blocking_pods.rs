//! Cluster Autoscaler's rules on which pods block the scale-down of a node group's node.

use jiff::{SignedDuration, Timestamp};

use crate::api::{Labels, duration};
use crate::cluster::{BlockingPodReason, PodInfo, PodSpec, Snapshot};

const KNOWN_CONTROLLERS: [&str; 4] = ["ReplicaSet", "ReplicationController", "StatefulSet", "Job"];
const TERMINATING_TIMEOUT: SignedDuration = SignedDuration::from_secs(30);

/// The scale-down properties of a pod, from its volumes and Cluster Autoscaler's annotations.
#[derive(Clone, Copy, Debug, Default)]
pub struct ScaleDownTraits {
    pub safe_to_evict: Option<bool>,
    pub must_complete: bool,
    pub acts_as_daemon: bool,
    /// For a DaemonSet pod: it is not evicted, and runs until its node terminates.
    pub skips_eviction: bool,
    pub has_local_storage: bool,
    pub scale_up_delay_seconds: u32,
}

impl ScaleDownTraits {
    pub(in crate::cluster) fn new(annotations: &Labels, spec: &PodSpec) -> Self {
        let get_annotation = |name: &str| {
            let mut entries = annotations.iter();
            entries
                .find(|(key, _)| key.strip_prefix("cluster-autoscaler.kubernetes.io/") == Some(name))
                .map_or("", |(_, value)| value)
        };
        let is_safe_volume =
            |name: &str| get_annotation("safe-to-evict-local-volumes").split(',').any(|listed| listed.trim() == name);
        let delay = duration::parse(get_annotation("pod-scale-up-delay"));
        Self {
            safe_to_evict: get_annotation("safe-to-evict").parse().ok(),
            must_complete: get_annotation("safe-to-evict") == "on-completion",
            acts_as_daemon: get_annotation("daemonset-pod") == "true",
            skips_eviction: get_annotation("enable-ds-eviction") == "false",
            has_local_storage: spec
                .volumes
                .iter()
                .any(|volume| volume.is_on_node_disk() && !is_safe_volume(&volume.name)),
            scale_up_delay_seconds: delay.map_or(0, |delay| delay.as_secs().try_into().unwrap_or(u32::MAX)),
        }
    }
}

impl Snapshot {
    /// Returns why `pod` blocks the scale-down of its node. The first matching rule applies.
    pub fn find_scale_down_blocker(&self, pod: &PodInfo, now: Timestamp) -> Option<BlockingPodReason> {
        let (rules, traits) = (&self.settings().groups, pod.traits);
        let is_long_terminating = pod.deleted.is_some_and(|end| now.duration_since(end) > TERMINATING_TIMEOUT);
        let protected = pod.get_protection_end(now).map(|until| BlockingPodReason::DoNotDisrupt { until });
        let custom = pod.owner().filter(|owner| !KNOWN_CONTROLLERS.contains(&&*owner.kind));
        let system_pod_deadline = pod.created.map_or(Timestamp::MAX, |created| created + rules.system_pod_age);
        let is_system_pod_without_pdb =
            || pod.namespace() == "kube-system" && self.list_matching_pdbs(pod).next().is_none();
        Some(match custom {
            _ if protected.is_some() => protected?,
            _ if pod.is_mirror()
                || pod.is_daemon()
                || is_long_terminating
                || pod.surged_from.is_some()
                || self.is_expendable(pod) =>
            {
                return None;
            }
            _ if traits.safe_to_evict == Some(true) || pod.is_finished() => return None,
            _ if traits.must_complete => BlockingPodReason::MustComplete,
            _ if pod.owner().is_none() => BlockingPodReason::NoController,
            Some(owner) if rules.skip_nodes_with_custom_controller_pods => {
                BlockingPodReason::CustomController { kind: owner.kind.clone() }
            }
            _ if rules.skip_nodes_with_system_pods && now < system_pod_deadline && is_system_pod_without_pdb() => {
                BlockingPodReason::SystemPod
            }
            _ if traits.safe_to_evict == Some(false) => BlockingPodReason::NotSafeToEvict,
            _ if rules.skip_nodes_with_local_storage && traits.has_local_storage => BlockingPodReason::LocalStorage,
            _ => self.find_disruption_blocker(pod, now)?,
        })
    }

    /// Whether `pod` is on a node group's node and may be evicted without a destination.
    pub fn is_expendable(&self, pod: &PodInfo) -> bool {
        (pod.traits.acts_as_daemon
            || pod.constraints().priority < self.settings().groups.expendable_pods_priority_cutoff)
            && self.get_pod_node(pod).is_some_and(|node| node.group_instance.is_some())
    }

    /// Returns the end of the scale-up delay of `pod`, if it is after `now`. Applies only in a cluster with node
    /// groups.
    pub fn get_scale_up_delay_end(&self, pod: &PodInfo, now: Timestamp) -> Option<Timestamp> {
        let pod_delay = std::time::Duration::from_secs(pod.traits.scale_up_delay_seconds.into());
        let delay = pod_delay.max(self.settings().groups.new_pod_scale_up_delay);
        let applies = !(delay.is_zero() || self.node_groups().is_empty()) && pod.node.is_none();
        pod.created.filter(|_| applies)?.checked_add(delay).ok().filter(|end| *end > now)
    }
}
