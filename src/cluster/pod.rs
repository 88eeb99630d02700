//! A pod as read from a watch or a file, with only the fields that affect scheduling and eviction.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Affinity, Toleration, TopologySpreadConstraint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

use super::requests::{ContainerResources, ResourceList};
use crate::api::Labels;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Pod {
    #[serde(default, deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default, deserialize_with = "or_default")]
    pub spec: Arc<PodSpec>,
    #[serde(default, deserialize_with = "or_default")]
    pub status: PodStatus,
}

impl kube::Resource for Pod {
    type DynamicType = ();
    type Scope = k8s_openapi::NamespaceResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        "Pod".into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        "pods".into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// Templates often leave a key with no value, which Kubernetes reads as absent.
pub(super) fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Skips managed fields, which can be most of an object.
pub(super) fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct PartialMetadata {
        name: Option<String>,
        generate_name: Option<String>,
        namespace: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        labels: Option<Labels>,
        annotations: Option<Labels>,
        owner_references: Option<Vec<OwnerReference>>,
        creation_timestamp: Option<Time>,
        deletion_timestamp: Option<Time>,
    }
    let partial: PartialMetadata = or_default(deserializer)?;
    Ok(ObjectMeta {
        name: partial.name,
        generate_name: partial.generate_name,
        namespace: partial.namespace,
        uid: partial.uid,
        resource_version: partial.resource_version,
        labels: partial.labels,
        annotations: partial.annotations,
        owner_references: partial.owner_references,
        creation_timestamp: partial.creation_timestamp,
        deletion_timestamp: partial.deletion_timestamp,
        ..ObjectMeta::default()
    })
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub node_selector: Option<Labels>,
    pub affinity: Option<Box<Affinity>>,
    pub tolerations: Option<Vec<Toleration>>,
    pub topology_spread_constraints: Option<Vec<TopologySpreadConstraint>>,
    #[serde(default, deserialize_with = "or_default")]
    pub containers: Vec<Container>,
    #[serde(default, deserialize_with = "or_default")]
    pub init_containers: Vec<Container>,
    pub resources: Option<ContainerResources>,
    pub overhead: Option<ResourceList>,
    #[serde(default, deserialize_with = "or_default")]
    pub volumes: Vec<Volume>,
    pub host_network: Option<bool>,
    pub priority: Option<i32>,
    pub priority_class_name: Option<String>,
    pub scheduler_name: Option<String>,
    pub scheduling_gates: Option<Vec<IgnoredAny>>,
    pub resource_claims: Option<Vec<IgnoredAny>>,
    pub termination_grace_period_seconds: Option<i64>,
    pub restart_policy: Option<String>,
    #[serde(flatten, deserialize_with = "any_unknown")]
    pub has_unknown_fields: bool,
}

/// Whether the spec has a field that is not in `IRRELEVANT_FIELDS`. It may restrict scheduling in a way that only
/// kube-scheduler knows.
fn any_unknown<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    const IRRELEVANT_FIELDS: &[&str] = &[
        "activeDeadlineSeconds",
        "automountServiceAccountToken",
        "dnsConfig",
        "dnsPolicy",
        "enableServiceLinks",
        "ephemeralContainers",
        "hostAliases",
        "hostIPC",
        "hostPID",
        "hostUsers",
        "hostname",
        "hostnameOverride",
        "imagePullSecrets",
        "os",
        "preemptionPolicy",
        "readinessGates",
        "runtimeClassName",
        "securityContext",
        "serviceAccount",
        "serviceAccountName",
        "setHostnameAsFQDN",
        "shareProcessNamespace",
        "subdomain",
    ];
    let others = BTreeMap::<String, IgnoredAny>::deserialize(deserializer)?;
    Ok(others.keys().any(|key| !IRRELEVANT_FIELDS.contains(&key.as_str())))
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Container {
    #[serde(default)]
    pub name: String,
    #[serde(default, deserialize_with = "or_default")]
    pub resources: ContainerResources,
    #[serde(default, deserialize_with = "or_default")]
    pub ports: Vec<Port>,
    pub restart_policy: Option<String>,
}

impl Container {
    /// Whether an init container keeps running alongside the regular containers.
    pub fn is_sidecar(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Port {
    pub container_port: Option<u16>,
    pub host_port: Option<u16>,
    #[serde(rename = "hostIP")]
    pub host_ip: Option<String>,
    pub protocol: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Volume {
    #[serde(default)]
    pub name: String,
    pub persistent_volume_claim: Option<ClaimSource>,
    pub ephemeral: Option<EphemeralSource>,
    pub aws_elastic_block_store: Option<IgnoredAny>,
    pub gce_persistent_disk: Option<IgnoredAny>,
    pub iscsi: Option<IgnoredAny>,
    pub rbd: Option<IgnoredAny>,
    pub host_path: Option<IgnoredAny>,
    pub empty_dir: Option<EmptyDir>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct EmptyDir {
    pub medium: Option<String>,
}

impl Volume {
    pub fn is_on_node_disk(&self) -> bool {
        self.host_path.is_some() || self.empty_dir.as_ref().is_some_and(|dir| dir.medium.as_deref() != Some("Memory"))
    }

    /// Whether it is an inline disk volume, for which kube-scheduler has separate rules.
    pub fn is_inline_disk(&self) -> bool {
        [self.aws_elastic_block_store, self.gce_persistent_disk, self.iscsi, self.rbd].iter().any(Option::is_some)
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClaimSource {
    pub claim_name: String,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EphemeralSource {
    pub volume_claim_template: Option<Box<k8s_openapi::api::core::v1::PersistentVolumeClaimTemplate>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Option<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub conditions: Vec<PodCondition>,
    pub nominated_node_name: Option<String>,
    pub start_time: Option<Timestamp>,
    #[serde(default, deserialize_with = "or_default")]
    pub container_statuses: Vec<ContainerStatus>,
    #[serde(default, deserialize_with = "or_default")]
    pub init_container_statuses: Vec<ContainerStatus>,
}

impl PodStatus {
    pub fn get_condition(&self, kind: &str) -> Option<&PodCondition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    pub fn has_reason(&self, kind: &str, reason: &str) -> bool {
        self.get_condition(kind).is_some_and(|condition| condition.reason.as_deref() == Some(reason))
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct PodCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: Option<String>,
    #[serde(rename = "lastTransitionTime")]
    pub last_transition_time: Option<Timestamp>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ContainerStatus {
    pub name: String,
    pub resources: Option<ContainerResources>,
    pub allocated_resources: Option<ResourceList>,
}
