//! EKS Auto Mode's NodeClass, for clusters on which Auto Mode itself is off.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ec2_node_class::{
    self as ec2, NetworkInterface, NodeClassStatus, PlacementGroupSelector, SecurityGroupTerm, SubnetTerm,
};
use super::schema::Rule;
use super::{Condition, Duration, HasConditions, Labels};

/// AWS keeps adding fields. Those that Dovetail does not know are kept here, so that it can report them.
pub type UnknownFields = BTreeMap<String, Value>;

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "eks.amazonaws.com", version = "v1", kind = "NodeClass", root = "AutoNodeClass")]
#[kube(plural = "nodeclasses", status = "NodeClassStatus", derive = "PartialEq")]
#[kube(doc = "The network, disk and role of Bottlerocket nodes, as EKS Auto Mode describes them.")]
#[kube(
    printcolumn(name = "Role", type_ = "string", json_path = ".spec.role"),
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(
    transform = ec2::require_role_or_profile(),
    transform = Rule(
        "has(self.podSubnetSelectorTerms) == has(self.podSecurityGroupSelectorTerms)",
        "podSubnetSelectorTerms and podSecurityGroupSelectorTerms go together"
    )
)]
pub struct AutoNodeClassSpec {
    /// The nodes' IAM role. It needs an access entry of the type EC2_LINUX.
    #[schemars(length(min = 1, max = 64), transform = Rule("self == oldSelf", "role cannot be changed"))]
    pub role: Option<String>,
    /// An existing instance profile, in place of role.
    #[schemars(length(min = 1))]
    pub instance_profile: Option<String>,
    #[schemars(transform = ec2::constrain_subnet_terms)]
    pub subnet_selector_terms: Vec<SubnetTerm>,
    #[schemars(transform = ec2::constrain_security_group_terms)]
    pub security_group_selector_terms: Vec<SecurityGroupTerm>,
    #[schemars(length(max = 30))]
    pub capacity_reservation_selector_terms: Option<Vec<ReservationTerm>>,
    pub placement_group_selector: Option<PlacementGroupSelector>,
    #[schemars(extend("maxProperties" = 50), transform = Rule(
        "self.all(key, key != '' && !key.startsWith('kubernetes.io/cluster') && !(key in ['karpenter.sh/nodepool', 'karpenter.sh/nodeclaim', 'karpenter.sh/managed-by', 'karpenter.sh/provisioner-name', 'eks.amazonaws.com/nodeclass']))",
        "a tag's key cannot be empty, start with kubernetes.io/cluster, or be one that the controller sets"
    ))]
    pub tags: Option<Labels>,
    pub ephemeral_storage: Option<EphemeralStorage>,
    pub advanced_networking: Option<AdvancedNetworking>,
    /// Certificate authorities that the node trusts.
    pub certificate_bundles: Option<Vec<CertificateBundle>>,
    pub advanced_security: Option<AdvancedSecurity>,
    pub advanced_compute: Option<AdvancedCompute>,
    /// Set this in the VPC CNI: Dovetail cannot.
    #[schemars(extend("enum" = ["Random", "Disabled"]))]
    pub snat_policy: Option<String>,
    /// Set this in the VPC CNI: Dovetail cannot.
    #[schemars(extend("enum" = ["DefaultAllow", "DefaultDeny"]))]
    pub network_policy: Option<String>,
    /// Set this in the VPC CNI: Dovetail cannot.
    #[schemars(extend("enum" = ["Enabled", "Disabled"]))]
    pub network_policy_event_logs: Option<String>,
    /// Set this in the VPC CNI: Dovetail cannot.
    #[schemars(transform = ec2::constrain_subnet_terms)]
    pub pod_subnet_selector_terms: Option<Vec<SubnetTerm>>,
    /// Set this in the VPC CNI: Dovetail cannot.
    #[schemars(transform = ec2::constrain_security_group_terms)]
    pub pod_security_group_selector_terms: Option<Vec<SecurityGroupTerm>>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReservationTerm {
    pub id: Option<String>,
    #[schemars(transform = ec2::constrain_tags)]
    pub tags: Option<Labels>,
    /// The account that owns the reservation.
    pub owner: Option<String>,
}

/// The encrypted gp3 volume that holds images and the pods' ephemeral storage.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EphemeralStorage {
    /// 80Gi if not set.
    #[schemars(regex(pattern = ec2::VOLUME_SIZE))]
    pub size: Option<String>,
    #[schemars(range(min = 3000, max = 16000))]
    pub iops: Option<i64>,
    /// In MiB/s.
    #[schemars(range(min = 125, max = 1000))]
    pub throughput: Option<i64>,
    /// A key id, an alias or the ARN of either. The controller's role must be allowed to use the key.
    #[serde(rename = "kmsKeyID")]
    pub kms_key_id: Option<String>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AdvancedNetworking {
    #[serde(rename = "associatePublicIPAddress")]
    pub associate_public_ip_address: Option<bool>,
    #[schemars(length(max = 255))]
    pub https_proxy: Option<String>,
    #[schemars(length(max = 50))]
    pub no_proxy: Option<Vec<String>>,
    #[schemars(transform = ec2::constrain_network_interfaces)]
    pub network_interfaces: Option<Vec<AddressedInterface>>,
    /// Set this in the VPC CNI: Dovetail cannot.
    #[schemars(extend("enum" = ["Auto", "32"]))]
    pub ipv4_prefix_size: Option<String>,
    /// Set this in the VPC CNI: Dovetail cannot.
    pub enable_v4_egress: Option<bool>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AddressedInterface {
    #[serde(flatten)]
    pub interface: NetworkInterface,
    #[serde(rename = "secondaryIPv4Count")]
    pub secondary_ipv4_count: Option<i32>,
    #[serde(rename = "secondaryIPv4PrefixCount")]
    pub secondary_ipv4_prefix_count: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CertificateBundle {
    pub name: String,
    /// PEM certificates, in base64.
    pub data: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AdvancedSecurity {
    /// Uses Bottlerocket's FIPS images.
    pub fips: Option<bool>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AdvancedCompute {
    pub kubelet: Option<Kubelet>,
    pub kernel: Option<Kernel>,
    pub hugepages: Option<Hugepages>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Kubelet {
    /// A ceiling: a type with addresses for fewer pods gets fewer.
    #[schemars(range(min = 1, max = 110))]
    pub max_pods: Option<i32>,
    pub eviction: Option<Eviction>,
    pub pod_pids_limit: Option<i64>,
    pub ids_per_pod: Option<i64>,
    #[serde(rename = "singleProcessOOMKill")]
    pub single_process_oom_kill: Option<bool>,
    pub allowed_unsafe_sysctls: Option<Vec<String>>,
    pub logging: Option<Logging>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Eviction {
    pub hard: Option<Labels>,
    pub soft: Option<Labels>,
    pub soft_grace_period: Option<BTreeMap<String, Duration>>,
    pub max_pod_grace_period: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Logging {
    pub container_log_max_size: Option<String>,
    pub container_log_max_files: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Kernel {
    pub sysctl: Option<BTreeMap<String, IntOrString>>,
    #[serde(flatten)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Hugepages {
    pub pages: Option<Vec<Pages>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Pages {
    /// Such as 2Mi.
    pub size: String,
    #[schemars(range(min = 0))]
    pub count: i32,
}

impl HasConditions for AutoNodeClass {
    const READY_DEPENDENCIES: &[&str] = NodeClassStatus::READY_DEPENDENCIES;

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    fn conditions_mut(&mut self) -> &mut Vec<Condition> {
        &mut self.status.get_or_insert_default().conditions
    }
}

impl AddressedInterface {
    pub fn is_primary(&self) -> bool {
        self.interface.network_card_index == 0 && self.interface.device_index == 0
    }
}
