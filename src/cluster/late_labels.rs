//! DaemonSets that select a label which is added to a node after it has joined, as Node Feature Discovery does. No
//! template predicts such a label, so it is inferred from the pool's running nodes.

use std::collections::{BTreeSet, HashMap};

use super::capacity_sources::CapacitySources;
use super::selector::NODE_NAME;
use super::{Name, NodeId, NodeLabels, NodeView, Owner, PodSignature, Snapshot};
use crate::api::{Requirement, labels};

/// By DaemonSet, then by pool: the nodes that it selects. Only DaemonSets that require a custom label are listed.
pub type DaemonNodes = HashMap<Owner, HashMap<Name, BTreeSet<Name>>>;

fn requires_custom_label(requirement: &Requirement) -> bool {
    requirement.key != NODE_NAME && !labels::is_well_known(&requirement.key) && !requirement.matches_value(None)
}

impl CapacitySources {
    /// Whether `daemon` will select a new node of `pool`, which starts with `labels`, once its late labels are there.
    pub(super) fn expects_daemon(&self, daemon: &PodSignature, pool: &str, labels: &NodeLabels) -> bool {
        let is_on_pool = |owner| self.daemon_nodes.get(owner).is_some_and(|pools| pools.contains_key(pool));
        let is_chosen_at_launch = |key: &str| {
            let requirements = self.pools.get(pool).into_iter().flat_map(|pool| &pool.spec.template.spec.requirements);
            requirements.into_iter().any(|requirement| requirement.key == key)
        };
        let will_match = |requirement: &Requirement| match labels.get(&requirement.key) {
            None if requires_custom_label(requirement) => !is_chosen_at_launch(&requirement.key),
            value => requirement.matches_value(value),
        };
        let mut required = daemon.constraints.node_rules.required.iter();
        daemon.constraints.node_rules.matches_labels(labels)
            || (daemon.owner.as_ref().is_some_and(is_on_pool)
                && required.all(|terms| terms.0.iter().any(|term| term.iter().all(will_match))))
    }
}

impl Snapshot {
    /// Must be called when the Node `name` is changed or deleted.
    pub(super) fn index_daemons_of_node(&mut self, name: &Name) {
        let labels = self.nodes.get(&NodeId::Node(name.clone())).map(|node| node.get_labels(NodeView::Current));
        let pool = labels.and_then(|labels| labels.get(labels::NODE_POOL));
        let mut has_changed = false;
        for daemon in self.sources.daemons.values() {
            let mut requirements =
                daemon.constraints.node_rules.required.iter().flat_map(|terms| terms.0.iter().flatten());
            let Some(owner) = daemon.owner.as_ref().filter(|_| requirements.any(requires_custom_label)) else {
                continue;
            };
            let selected_pool =
                pool.filter(|_| labels.is_some_and(|labels| daemon.constraints.node_rules.matches_labels(&labels)));
            let pools = self.sources.daemon_nodes.entry(owner.clone()).or_default();
            pools.retain(|pool, nodes| {
                let was_last = selected_pool != Some(pool) && nodes.remove(name) && nodes.is_empty();
                has_changed |= was_last;
                !was_last
            });
            if let Some(pool) = selected_pool {
                let nodes = pools.entry(pool.into()).or_default();
                has_changed |= nodes.is_empty();
                nodes.insert(name.clone());
            }
        }
        if has_changed {
            self.sources.invalidate_offerings();
        }
    }

    /// Must be called when a DaemonSet is changed or deleted.
    pub(super) fn reindex_daemons(&mut self) {
        self.sources.daemon_nodes.clear();
        let names = Vec::from_iter(self.nodes().filter_map(|node| node.get_node_name().cloned()));
        names.iter().for_each(|name| self.index_daemons_of_node(name));
        self.sources.invalidate_offerings();
    }
}
