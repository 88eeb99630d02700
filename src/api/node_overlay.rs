//! NodeOverlay: corrections to the price or capacity of instance types.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::conditions::VALIDATION_SUCCEEDED;
use super::schema::{self, Rule};
use super::{Condition, HasConditions, Quantities, Requirement};

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "karpenter.sh", version = "v1alpha1", kind = "NodeOverlay", category = "karpenter")]
#[kube(shortname = "overlays", status = "NodeOverlayStatus", derive = "PartialEq")]
#[kube(doc = "Changes the price or the extended resources that plans assume for some offerings.")]
#[kube(
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Weight", type_ = "integer", priority = 1, json_path = ".spec.weight")
)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = Rule("!has(self.price) || !has(self.priceAdjustment)", "set price or priceAdjustment, not both"))]
pub struct NodeOverlaySpec {
    /// The offerings that it applies to.
    #[schemars(
        transform = schema::constrain_requirements,
        transform = Rule("self.all(r, !has(r.minValues))", "an overlay's requirements take no minValues"),
        transform = Rule(
            "self.all(r, r.operator != 'NotIn' || has(r.values) && r.values.size() > 0)",
            "operator NotIn needs a value"
        )
    )]
    pub requirements: Vec<Requirement>,
    /// The hourly price to assume.
    #[schemars(regex(pattern = r"^\d+(\.\d+)?$"))]
    pub price: Option<String>,
    /// A change to the price: an amount such as +0.05, or a percentage such as -10%.
    #[schemars(regex(pattern = r"^([+-]\d*\.?\d+|\+\d*\.?\d+%|-\d{1,2}(\.\d+)?%|-100%)$"))]
    pub price_adjustment: Option<String>,
    /// Extended resources that the nodes will have.
    #[schemars(
        transform = schema::constrain_quantities,
        transform = Rule(
            "self.all(name, !(name in ['cpu', 'memory', 'ephemeral-storage', 'pods']))",
            "capacity takes extended resources only"
        )
    )]
    pub capacity: Option<Quantities>,
    /// Where overlays overlap, the heaviest wins.
    #[schemars(range(min = 1, max = 10000))]
    pub weight: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeOverlayStatus {
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = schema::constrain_conditions)]
    pub conditions: Vec<Condition>,
}

impl HasConditions for NodeOverlay {
    const READY_DEPENDENCIES: &[&str] = &[VALIDATION_SUCCEEDED];

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    fn conditions_mut(&mut self) -> &mut Vec<Condition> {
        &mut self.status.get_or_insert_default().conditions
    }
}
