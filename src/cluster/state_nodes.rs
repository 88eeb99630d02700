//! Nodes, matched by provider ID with their NodeClaims or node group instances.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;

use super::capacity_sources::CapacitySources;
use super::pods::update_and_prune;
use super::{Name, NodeGroupInstance, NodeId, StateNode};
use crate::api::{NodeClaim, node};

#[derive(Clone, Default)]
pub(super) struct StateNodes {
    nodes: HashMap<Name, Arc<Node>>,
    claims: HashMap<Name, Arc<NodeClaim>>,
    group_instances: HashMap<Name, Arc<NodeGroupInstance>>,
    /// The instance names of each node group, by source name.
    instance_names: HashMap<Name, BTreeSet<Name>>,
    by_provider_id: HashMap<String, BTreeSet<NodeId>>,
    state_nodes: BTreeMap<NodeId, Arc<StateNode>>,
}

impl StateNodes {
    pub fn set_node(&mut self, name: Name, node: Option<Arc<Node>>, sources: &CapacitySources) {
        self.apply_change(NodeId::Node(name.clone()), sources, |state| {
            state.nodes.remove(&name);
            state.nodes.extend(node.map(|node| (name, node)));
        });
    }

    pub fn set_claim(&mut self, name: Name, claim: Option<Arc<NodeClaim>>, sources: &CapacitySources) {
        self.apply_change(NodeId::Claim(name.clone()), sources, |state| {
            state.claims.remove(&name);
            state.claims.extend(claim.map(|claim| (name, claim)));
        });
    }

    /// Returns whether anything changed.
    pub fn set_group_instances(
        &mut self,
        source: &str,
        group_instances: Vec<NodeGroupInstance>,
        sources: &CapacitySources,
    ) -> bool {
        let names: BTreeSet<_> = group_instances.iter().map(|instance| instance.name.clone()).collect();
        let mut changes: Vec<_> = self
            .list_instance_names(source)
            .filter(|name| !names.contains(*name))
            .map(|name| (name.clone(), None))
            .collect();
        let updated = group_instances
            .into_iter()
            .filter(|instance| self.group_instances.get(&instance.name).is_none_or(|old| **old != *instance));
        changes.extend(updated.map(|instance| (instance.name.clone(), Some(Arc::new(instance)))));
        self.instance_names.insert(source.into(), names);
        self.instance_names.retain(|_, names| !names.is_empty());
        let has_changed = !changes.is_empty();
        for (name, instance) in changes {
            self.apply_change(NodeId::Claim(name.clone()), sources, |state| {
                state.group_instances.remove(&name);
                state.group_instances.extend(instance.map(|instance| (name, instance)));
            });
        }
        has_changed
    }

    pub fn list_instance_names(&self, source: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.instance_names.get(source).into_iter().flatten()
    }

    fn apply_change(&mut self, id: NodeId, sources: &CapacitySources, write: impl FnOnce(&mut Self)) {
        let mut affected: BTreeSet<_> = self.list_same_instance_ids(&id).chain([&id]).cloned().collect();
        if let Some(provider_id) = self.get_provider_id(&id).map(String::from) {
            update_and_prune(&mut self.by_provider_id, &provider_id, |ids| ids.remove(&id) && ids.is_empty());
        }
        write(self);
        if let Some(provider_id) = self.get_provider_id(&id).map(String::from) {
            self.by_provider_id.entry(provider_id).or_default().insert(id.clone());
        }
        affected.extend(self.list_same_instance_ids(&id).cloned());
        affected.into_iter().for_each(|id| self.rebuild_node(id, sources));
    }

    /// Rebuilds the nodes that match `is_stale`. Must be called when an input of their price or size has changed.
    pub fn rebuild_stale_nodes(&mut self, sources: &CapacitySources, is_stale: impl Fn(&StateNode) -> bool) {
        let stale: Vec<_> = self.iter().filter(|node| is_stale(node)).map(|node| node.id.clone()).collect();
        stale.into_iter().for_each(|id| self.rebuild_node(id, sources));
    }

    fn rebuild_node(&mut self, id: NodeId, sources: &CapacitySources) {
        let (node, origin) = match &id {
            NodeId::Node(name) => (
                self.nodes.get(name),
                self.list_same_instance_ids(&id).find(|claim| self.find_node_id(claim) == Some(&id)),
            ),
            NodeId::Claim(_) => (None, self.find_node_id(&id).is_none().then_some(&id)),
        };
        let claim = origin.and_then(|origin| self.claims.get(origin.name()));
        let instance = origin.and_then(|origin| self.group_instances.get(origin.name()));
        if node.is_some() || claim.is_some() || instance.is_some_and(|instance| instance.prediction.is_some()) {
            let state_node = StateNode::new(id.clone(), node, claim, instance, sources);
            self.state_nodes.insert(id, Arc::new(state_node));
        } else {
            self.state_nodes.remove(&id);
        }
    }

    fn get_provider_id(&self, id: &NodeId) -> Option<&str> {
        match id {
            NodeId::Node(name) => node::get_provider_id(self.nodes.get(name)?),
            NodeId::Claim(name) => match self.group_instances.get(name) {
                Some(instance) => instance.provider_id.as_deref(),
                None => self.claims.get(name)?.provider_id(),
            },
        }
    }

    fn list_same_instance_ids(&self, id: &NodeId) -> impl Iterator<Item = &NodeId> {
        self.get_provider_id(id).and_then(|provider_id| self.by_provider_id.get(provider_id)).into_iter().flatten()
    }

    /// Returns the id of the Node of the claim `id`. A claim that names its Node matches no other Node with that
    /// provider ID.
    fn find_node_id(&self, id: &NodeId) -> Option<&NodeId> {
        let NodeId::Claim(name) = id else { return None };
        let node_name = self.claims.get(name).and_then(|claim| claim.node_name());
        self.list_same_instance_ids(id)
            .find(|other| matches!(other, NodeId::Node(node) if node_name.is_none_or(|name| name == &**node)))
    }

    pub fn get(&self, id: &NodeId) -> Option<&StateNode> {
        self.state_nodes.get(id).or_else(|| self.state_nodes.get(self.find_node_id(id)?)).map(|node| &**node)
    }

    /// Sorted by id.
    pub fn iter(&self) -> impl Iterator<Item = &StateNode> + Clone {
        self.state_nodes.values().map(|node| &**node)
    }
}
