//! Accessors for a Node's spec and status.

use k8s_openapi::api::core::v1::Node;

use super::{Resources, Taint};

pub fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

pub fn get_provider_id(node: &Node) -> Option<&str> {
    node.spec.as_ref()?.provider_id.as_deref().filter(|id| !id.is_empty())
}

pub fn get_taints(node: &Node) -> &[Taint] {
    node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
}

pub fn has_taint(node: &Node, taint: &Taint) -> bool {
    get_taints(node).iter().any(|present| present.key == taint.key && present.effect == taint.effect)
}

pub fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}

pub fn get_capacity(node: &Node) -> Resources {
    Resources::from_quantities(node.status.as_ref().and_then(|status| status.capacity.as_ref()))
}

pub fn get_allocatable(node: &Node) -> Resources {
    Resources::from_quantities(node.status.as_ref().and_then(|status| status.allocatable.as_ref()))
}
