//! Node groups as a capacity source in addition to pools. See `docs/node-groups.md`.

mod blocking_pods;
mod offerings;
mod rules;

use std::sync::Arc;

pub use blocking_pods::ScaleDownTraits;
pub use rules::{Expander, GroupRules};

use super::{Name, NodeId, PredicateFailure, Snapshot, StateNode};
use crate::api::{Labels, Resources, Taint};
use crate::catalog::NodeGroup;

/// The prefix of a node group's source name. No pool name contains a slash.
const SOURCE_PREFIX: &str = "group/";
/// Annotation on a node group's Node that is being drained: the removal reason.
pub const REMOVING: &str = "dovetail.sh/removing";
/// Taint on a Node that its node group does not need. The value is the Unix time since which it is unneeded.
pub const UNNEEDED_TAINT: &str = "DeletionCandidateOfClusterAutoscaler";

pub fn format_group_source(group: &str) -> Name {
    format!("{SOURCE_PREFIX}{group}").into()
}

/// Returns the node group name in `source`, or `None` if `source` is a pool.
pub fn parse_group_name(source: &str) -> Option<&str> {
    source.strip_prefix(SOURCE_PREFIX)
}

/// Formats `source` for messages to users.
pub fn format_source_title(source: &str) -> String {
    parse_group_name(source).map_or_else(|| format!("NodePool {source}"), |name| format!("Node group {name}"))
}

/// An existing or requested instance of a node group: the counterpart of a pool's NodeClaim.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeGroupInstance {
    /// Distinct from every NodeClaim name.
    pub name: Name,
    pub source: Name,
    pub provider_id: Option<String>,
    pub is_terminating: bool,
    /// The predicted node, until the real one has started.
    pub prediction: Option<PredictedNode>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PredictedNode {
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub capacity: Resources,
    pub allocatable: Resources,
}

impl Snapshot {
    /// Keyed by source name.
    pub fn node_groups(&self) -> &std::collections::BTreeMap<Name, Arc<NodeGroup>> {
        &self.sources.node_groups
    }

    pub fn get_node_group(&self, node: &StateNode) -> Option<&Arc<NodeGroup>> {
        self.node_groups().get(&node.group_instance.as_ref()?.source)
    }

    /// Returns whether anything changed.
    pub fn set_node_group(&mut self, source: Name, group: Option<NodeGroup>) -> bool {
        let old = self.sources.node_groups.remove(&source);
        if old.as_ref().map(|old| &old.template) != group.as_ref().map(|new| &new.template) {
            self.sources.invalidate_offerings();
        }
        let has_changed = old.as_deref() != group.as_ref();
        self.sources.node_groups.extend(group.map(|group| (source, Arc::new(group))));
        has_changed
    }

    /// Replaces the instances of the node group `source`. Returns whether anything changed.
    pub fn set_group_instances(&mut self, source: &str, instances: Vec<NodeGroupInstance>) -> bool {
        self.nodes.set_group_instances(source, instances, &self.sources)
    }

    /// Predicts the next node of the node group `source`, if it is launched in `zone`.
    pub fn predict_node(&self, source: &Name, zone: &str) -> Option<PredictedNode> {
        let source_offerings = self.sources.get_node_group_offerings(source)?;
        let offering =
            source_offerings.offerings.iter().min_by_key(|offering| source_offerings.get_zone(offering) != zone)?;
        let layers = source_offerings.get_offering_labels(offering).layers.into_iter().rev().flatten();
        Some(PredictedNode {
            labels: layers.map(|(key, value)| (key.clone(), value.clone())).collect(),
            taints: source_offerings.taints().into(),
            capacity: offering.node_capacity.size.capacity.clone(),
            allocatable: offering.node_capacity.size.allocatable.clone(),
        })
    }

    /// Whether the pods of `group` are being migrated to pools.
    pub fn is_retiring(&self, group: &NodeGroup) -> bool {
        [&group.name].into_iter().chain(&group.managed).any(|name| self.policy().retiring_groups.contains(name))
    }

    pub(super) fn explain_unavailable_group(&self, group: &NodeGroup) -> Option<PredicateFailure> {
        let retiring = self.is_retiring(group).then(|| "it is being retired".into());
        retiring.or_else(|| group.scale_up_error.clone()).map(PredicateFailure::SourceUnavailable)
    }

    /// Returns the nodes of the node group `source`.
    pub fn list_group_nodes(&self, source: &str) -> impl Iterator<Item = &StateNode> {
        self.nodes.list_instance_names(source).filter_map(|name| self.get_node(&NodeId::Claim(name.clone())))
    }
}
