//! Reads and edits of Node objects, without I/O.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;

use crate::api::labels;
pub use crate::api::node::{
    get_allocatable, get_capacity, get_provider_id, get_taints, has_taint, is_cordoned, is_ready,
};
pub use crate::cluster::build_disrupted_taint;

pub fn add_taint(node: &mut Node, taint: &Taint) {
    if !has_taint(node, taint) {
        node.spec.get_or_insert_default().taints.get_or_insert_default().push(taint.clone());
    }
}

pub fn remove_taint(node: &mut Node, key: &str) {
    if let Some(taints) = node.spec.as_mut().and_then(|spec| spec.taints.as_mut()) {
        taints.retain(|taint| taint.key != key);
    }
}

pub fn has_finalizer(object: &impl ResourceExt) -> bool {
    object.finalizers().iter().any(|finalizer| finalizer == labels::TERMINATION_FINALIZER)
}

pub fn add_finalizer(object: &mut impl ResourceExt, name: &str) {
    if !object.finalizers().iter().any(|finalizer| finalizer == name) {
        object.finalizers_mut().push(name.into());
    }
}

pub fn remove_finalizer(object: &mut impl ResourceExt, name: &str) {
    object.meta_mut().finalizers.iter_mut().for_each(|finalizers| finalizers.retain(|finalizer| finalizer != name));
}

/// When the object's deletion was requested.
pub fn get_deletion_time(object: &impl ResourceExt) -> Option<Timestamp> {
    object.meta().deletion_timestamp.as_ref().map(|time| time.0)
}

/// Formats `time` for an annotation: RFC 3339, in whole seconds.
pub fn format_timestamp(time: Timestamp) -> String {
    format!("{time:.0}")
}

/// `annotation` marks the cordon as ours. A node that is already cordoned is not changed, since our uncordon would
/// remove the other owner's cordon.
pub fn cordon_node(node: &mut Node, annotation: &str, value: String) {
    if !is_cordoned(node) {
        node.spec.get_or_insert_default().unschedulable = Some(true);
        node.annotations_mut().insert(annotation.into(), value);
    }
}

pub fn uncordon_node(node: &mut Node, annotation: &str) {
    if node.annotations_mut().remove(annotation).is_some() {
        node.spec.get_or_insert_default().unschedulable = None;
        remove_taint(node, "node.kubernetes.io/unschedulable");
    }
}

/// The deadline of the node's hold, if it has one. A hold whose annotation is invalid or whose cordon was removed has
/// expired.
pub fn get_hold_deadline(node: &Node) -> Option<Timestamp> {
    let annotated = node.annotations().get(crate::cluster::HELD_UNTIL)?.parse().ok();
    Some(annotated.filter(|_| is_cordoned(node)).unwrap_or(Timestamp::MIN))
}
