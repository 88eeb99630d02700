//! CapacityBuffer: spare capacity for pods that do not exist yet.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::schema::{self, Rule};
use super::{Condition, HasConditions, Quantities};

pub const ACTIVE_CAPACITY: &str = "buffer.x-k8s.io/active-capacity";

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "autoscaling.x-k8s.io", version = "v1beta1", kind = "CapacityBuffer", namespaced)]
#[kube(category = "autoscaling", shortname = "cb", status = "CapacityBufferStatus", derive = "PartialEq")]
#[kube(doc = "Keeps room free for a number of pods, so that they start without waiting for a node.")]
#[kube(
    printcolumn(name = "Strategy", type_ = "string", json_path = ".spec.provisioningStrategy"),
    printcolumn(name = "PodTemplate", type_ = "string", json_path = ".status.podTemplateRef.name"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.replicas"),
    printcolumn(name = "ConditionsType", type_ = "string", json_path = ".status.conditions[*].type"),
    printcolumn(name = "ConditionsStatus", type_ = "string", json_path = ".status.conditions[*].status"),
    printcolumn(name = "ConditionsReason", type_ = "string", json_path = ".status.conditions[*].reason"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp")
)]
#[serde(rename_all = "camelCase")]
#[schemars(
    transform = Rule("!has(self.podTemplateRef) || !has(self.scalableRef)", "set podTemplateRef or scalableRef, not both"),
    transform = Rule(
        "!has(self.podTemplateRef) || has(self.replicas) || has(self.limits)",
        "podTemplateRef needs replicas or limits"
    )
)]
pub struct CapacityBufferSpec {
    #[schemars(extend("default" = ACTIVE_CAPACITY))]
    pub provisioning_strategy: Option<String>,
    /// The PodTemplate that gives the pods' shape.
    pub pod_template_ref: Option<TemplateRef>,
    /// The Deployment, StatefulSet or ReplicaSet that gives the pods' shape.
    pub scalable_ref: Option<ScalableRef>,
    /// How many pods to keep room for.
    #[schemars(range(min = 0))]
    pub replicas: Option<i32>,
    /// The same as a share of the workload's replicas. The larger of the two applies.
    #[schemars(range(min = 0))]
    pub percentage: Option<i32>,
    /// The most that the buffer's pods may request together.
    #[schemars(transform = schema::constrain_quantities)]
    pub limits: Option<Quantities>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateRef {
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ScalableRef {
    pub api_group: Option<String>,
    #[schemars(length(min = 1))]
    pub kind: String,
    #[schemars(length(min = 1))]
    pub name: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CapacityBufferStatus {
    pub replicas: Option<i32>,
    pub pod_template_ref: Option<TemplateRef>,
    pub pod_template_generation: Option<i64>,
    pub provisioning_strategy: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = schema::constrain_conditions)]
    pub conditions: Vec<Condition>,
}

impl HasConditions for CapacityBuffer {
    const READY_DEPENDENCIES: &[&str] = &[];

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    fn conditions_mut(&mut self) -> &mut Vec<Condition> {
        &mut self.status.get_or_insert_default().conditions
    }
}
