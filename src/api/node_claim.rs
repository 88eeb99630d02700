//! NodeClaim: the request for one node, and the record of its instance.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::conditions::{INITIALIZED, LAUNCHED, REGISTERED};
use super::schema::{self, Rule};
use super::{Condition, Duration, HasConditions, Quantities, Requirement, Taint, labels};

/// What the node must be. It cannot be changed.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "karpenter.sh", version = "v1", kind = "NodeClaim", category = "karpenter")]
#[kube(status = "NodeClaimStatus", derive = "PartialEq", doc = "One node, from its launch to its termination.")]
#[kube(
    printcolumn(name = "Type", type_ = "string", json_path = r".metadata.labels.node\.kubernetes\.io/instance-type"),
    printcolumn(name = "Capacity", type_ = "string", json_path = r".metadata.labels.karpenter\.sh/capacity-type"),
    printcolumn(name = "Zone", type_ = "string", json_path = r".metadata.labels.topology\.kubernetes\.io/zone"),
    printcolumn(name = "Node", type_ = "string", json_path = ".status.nodeName"),
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "ImageID", type_ = "string", priority = 1, json_path = ".status.imageID"),
    printcolumn(name = "ID", type_ = "string", priority = 1, json_path = ".status.providerID"),
    printcolumn(
        name = "NodePool",
        type_ = "string",
        priority = 1,
        json_path = r".metadata.labels.karpenter\.sh/nodepool"
    ),
    printcolumn(name = "NodeClass", type_ = "string", priority = 1, json_path = ".spec.nodeClassRef.name"),
    printcolumn(
        name = "Drifted",
        type_ = "string",
        priority = 1,
        json_path = r#".status.conditions[?(@.type=="Drifted")].status"#
    )
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = Rule("self == oldSelf", "a NodeClaim's spec cannot be changed"))]
pub struct NodeClaimSpec {
    pub node_class_ref: NodeClassRef,
    /// Constraints on the node's labels, and so on its type, zone and capacity type.
    #[schemars(transform = schema::constrain_requirements)]
    pub requirements: Vec<Requirement>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequests>,
    /// Taints that the node keeps.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::constrain_taints)]
    pub taints: Option<Vec<Taint>>,
    /// Taints that something else removes once the node is set up. Pods need not tolerate them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::constrain_taints)]
    pub startup_taints: Option<Vec<Taint>>,
    /// The age at which the node is removed, or Never.
    #[serde(default = "default_expiry")]
    #[schemars(regex(pattern = schema::DURATION_OR_NEVER))]
    pub expire_after: Duration,
    /// The longest that a drain may take before the remaining pods are deleted. Without it there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = schema::DURATION))]
    pub termination_grace_period: Option<Duration>,
}

pub(super) fn default_expiry() -> Duration {
    Duration::from_hours(720)
}

impl Default for NodeClaimSpec {
    fn default() -> Self {
        Self {
            node_class_ref: NodeClassRef::default(),
            requirements: Vec::new(),
            resources: None,
            taints: None,
            startup_taints: None,
            expire_after: default_expiry(),
            termination_grace_period: None,
        }
    }
}

/// The room that the node must have.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ResourceRequests {
    /// The requests of its pods and DaemonSets together.
    #[serde(default, skip_serializing_if = "Quantities::is_empty")]
    #[schemars(transform = schema::constrain_quantities)]
    pub requests: Quantities,
}

/// The node class that says how the machine is set up.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct NodeClassRef {
    /// karpenter.k8s.aws or eks.amazonaws.com.
    #[schemars(regex(pattern = "^[^/]*$"), length(min = 1))]
    pub group: String,
    /// EC2NodeClass or NodeClass.
    #[schemars(length(min = 1))]
    pub kind: String,
    #[schemars(length(min = 1))]
    pub name: String,
}

/// The kinds of node class that Dovetail supports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ClassKind {
    #[default]
    Ec2,
    AutoMode,
}

impl ClassKind {
    pub const ALL: [Self; 2] = [Self::Ec2, Self::AutoMode];

    pub fn api_group(self) -> &'static str {
        match self {
            Self::Ec2 => "karpenter.k8s.aws",
            Self::AutoMode => "eks.amazonaws.com",
        }
    }

    /// The object's `kind`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ec2 => "EC2NodeClass",
            Self::AutoMode => "NodeClass",
        }
    }

    /// The label that holds the class's name on claims and nodes.
    pub fn label_key(self) -> &'static str {
        match self {
            Self::Ec2 => labels::EC2_NODE_CLASS,
            Self::AutoMode => labels::AUTO_NODE_CLASS,
        }
    }
}

impl NodeClassRef {
    pub fn new(kind: ClassKind, name: &str) -> Self {
        Self { group: kind.api_group().into(), kind: kind.as_str().into(), name: name.into() }
    }

    /// Returns `None` for another provider's class, whose pools and claims are ignored.
    pub fn get_class_kind(&self) -> Option<ClassKind> {
        ClassKind::ALL.into_iter().find(|kind| kind.api_group() == self.group && kind.as_str() == self.kind)
    }
}

impl Default for NodeClassRef {
    fn default() -> Self {
        Self::new(ClassKind::Ec2, "default")
    }
}

/// What was launched, and how far it has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeClaimStatus {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_name: Option<String>,
    /// aws:///ZONE/INSTANCE-ID
    #[serde(rename = "providerID", skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
    #[serde(rename = "imageID", skip_serializing_if = "Option::is_none")]
    pub image_id: Option<String>,
    /// The node's predicted capacity.
    #[serde(default, skip_serializing_if = "Quantities::is_empty")]
    #[schemars(transform = schema::constrain_quantities)]
    pub capacity: Quantities,
    /// The part of it that pods may use.
    #[serde(default, skip_serializing_if = "Quantities::is_empty")]
    #[schemars(transform = schema::constrain_quantities)]
    pub allocatable: Quantities,
    /// When a pod last came or went. consolidateAfter counts from here.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>", extend("format" = "date-time"))]
    pub last_pod_event_time: Option<Time>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = schema::constrain_conditions)]
    pub conditions: Vec<Condition>,
}

impl NodeClaim {
    pub fn get_label(&self, key: &str) -> Option<&str> {
        self.metadata.labels.as_ref()?.get(key).map(String::as_str)
    }

    pub fn get_annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub fn get_pool_name(&self) -> Option<&str> {
        self.get_label(labels::NODE_POOL)
    }

    pub fn node_name(&self) -> Option<&str> {
        self.status.as_ref()?.node_name.as_deref().filter(|name| !name.is_empty())
    }

    pub fn provider_id(&self) -> Option<&str> {
        self.status.as_ref()?.provider_id.as_deref().filter(|id| !id.is_empty())
    }

    /// Returns the total resource requests of the claim's pods and DaemonSets.
    pub fn get_requests(&self) -> super::Resources {
        super::Resources::from_quantities(self.spec.resources.as_ref().map(|resources| &resources.requests))
    }

    pub fn has_startup_taint(&self, taint: &super::Taint) -> bool {
        self.spec
            .startup_taints
            .iter()
            .flatten()
            .any(|startup_taint| startup_taint.key == taint.key && startup_taint.effect == taint.effect)
    }

    pub fn get_instance_id(&self) -> Option<&str> {
        parse_instance_id(self.provider_id()?)
    }
}

/// Returns the EC2 instance id in `provider_id`, or `None` if it has another format.
pub fn parse_instance_id(provider_id: &str) -> Option<&str> {
    let (_zone, id) = provider_id.strip_prefix("aws:///")?.split_once('/')?;
    id.starts_with("i-").then_some(id)
}

impl HasConditions for NodeClaim {
    const READY_DEPENDENCIES: &[&str] = &[LAUNCHED, REGISTERED, INITIALIZED];

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    fn conditions_mut(&mut self) -> &mut Vec<Condition> {
        &mut self.status.get_or_insert_default().conditions
    }
}
