//! The custom resources as users write them: absent and empty values stay distinct, and values keep their original
//! formatting.

#![allow(clippy::duplicated_attributes, reason = "printer columns share a type")]

pub mod auto_node_class;
pub mod capacity_buffer;
pub mod conditions;
pub mod convert;
pub mod duration;
pub mod ec2_node_class;
pub mod hash;
pub mod labels;
pub mod node;
pub mod node_claim;
pub mod node_overlay;
pub mod node_pool;
pub mod quantity;
mod requirement;
mod resources;
pub mod schema;

pub use auto_node_class::AutoNodeClass;
pub use capacity_buffer::CapacityBuffer;
pub use conditions::HasConditions;
pub use duration::Duration;
pub use ec2_node_class::Ec2NodeClass;
pub use k8s_openapi::api::core::v1::Taint;
pub use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
pub use node_claim::{ClassKind, NodeClaim, NodeClaimSpec, NodeClaimStatus, NodeClassRef};
pub use node_overlay::NodeOverlay;
pub use node_pool::{Budget, ConsolidationPolicy, DisruptionReason, NodePool};
pub use requirement::{Operator, Requirement};
pub use resources::Resources;

/// An object's labels or annotations.
pub type Labels = std::collections::BTreeMap<String, String>;

/// Quantities by resource name, as written.
pub type Quantities = std::collections::BTreeMap<String, k8s_openapi::apimachinery::pkg::api::resource::Quantity>;

/// Recursively removes nulls, and maps that contain nothing else.
pub fn prune_nulls(value: serde_json::Value) -> Option<serde_json::Value> {
    match value {
        serde_json::Value::Null => None,
        serde_json::Value::Object(map) => {
            let kept: serde_json::Map<_, _> = map.into_iter().filter_map(|(k, v)| Some((k, prune_nulls(v)?))).collect();
            (!kept.is_empty()).then(|| kept.into())
        }
        other => Some(other),
    }
}
