//! The observed state of one cluster, with the changes that Dovetail expects. A clone is an independent fork.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;
use kube::ResourceExt;

use super::capacity_sources::{CapacitySources, DiscoveredAllocatable, UnavailableOfferings};
use super::pod_info::SignatureInterner;
use super::pods::{Pods, ReplicaCounts};
use super::state_nodes::StateNodes;
use super::storage::Volumes;
use super::workload::{PdbInfo, WorkloadInfo};
use super::{
    LaunchBackoffs, Name, NodeId, NodeView, Owner, PodInfo, PodSignature, Rejections, Settings, Shared, StateNode,
};
use crate::api::{Labels, NodePool, Resources};
use crate::catalog::{Catalog, NodeClass, NodeSize, Overlays};

#[derive(Clone)]
pub struct Snapshot {
    pub(super) sources: CapacitySources,
    pub(super) pods: Pods,
    pub(super) nodes: StateNodes,
    pub(super) volumes: Volumes,
    pub(super) namespaces: HashMap<Name, Labels>,
    pub(super) workloads: HashMap<Owner, WorkloadInfo>,
    /// By namespace, then name.
    pub(super) pdbs: HashMap<Name, BTreeMap<Name, PdbInfo>>,

    /// The node on which each pending pod is expected to run, by pod key.
    assignments: BTreeMap<Name, NodeId>,
    /// The nodes that a running disruption command will remove.
    marked_for_deletion: BTreeSet<NodeId>,
    /// On a fork: the nodes to which no pod may be assigned.
    pub(super) excluded_destinations: BTreeSet<NodeId>,
    pub(super) rejections: Option<Rejections>,
    pub(super) launch_backoffs: LaunchBackoffs,
    pub(super) signatures: SignatureInterner,
}

impl Snapshot {
    pub fn new(catalog: Arc<Catalog>, settings: Settings) -> Self {
        Self {
            sources: CapacitySources::new(catalog, settings),
            pods: Pods::default(),
            nodes: StateNodes::default(),
            volumes: Volumes::default(),
            namespaces: HashMap::default(),
            workloads: HashMap::default(),
            pdbs: HashMap::default(),

            assignments: BTreeMap::new(),
            marked_for_deletion: BTreeSet::new(),
            excluded_destinations: BTreeSet::new(),
            rejections: None,
            launch_backoffs: LaunchBackoffs::new(),
            signatures: SignatureInterner::default(),
        }
    }

    pub(super) fn refresh_sizes_and_prices(&mut self, is_stale: impl Fn(&StateNode) -> bool) {
        self.sources.update_memory_ratios();
        self.sources.invalidate_offerings();
        self.nodes.rebuild_stale_nodes(&self.sources, is_stale);
    }

    pub fn set_catalog(&mut self, catalog: Arc<Catalog>) {
        self.sources.catalog = catalog;
        self.refresh_sizes_and_prices(|_| true);
    }

    pub fn set_overlays(&mut self, overlays: Overlays) {
        if overlays != *self.sources.overlays {
            self.sources.overlays = Arc::new(overlays);
            self.refresh_sizes_and_prices(|_| true);
        }
    }

    pub fn overlays(&self) -> &Arc<Overlays> {
        &self.sources.overlays
    }

    /// Records the allocatable that a node reported. Types with no record inherit the lowest memory ratio of `class`.
    pub fn record_allocatable(&mut self, class: &str, instance_type: &str, allocatable: Resources) {
        let mut discovered = self.discovered_allocatable().clone();
        discovered.entry(class.into()).or_default().insert(instance_type.into(), allocatable);
        self.set_discovered_allocatable(discovered);
    }

    pub fn set_discovered_allocatable(&mut self, discovered: DiscoveredAllocatable) {
        if discovered != self.sources.discovered_allocatable {
            self.sources.discovered_allocatable = discovered;
            self.refresh_sizes_and_prices(|node| !node.initialized);
        }
    }

    pub fn mark_unavailable(&mut self, entries: Vec<UnavailableOfferings>, now: Timestamp) {
        for entry in entries {
            self.sources.unavailable_offerings.retain(|old| {
                old.expires_at > now && UnavailableOfferings { expires_at: entry.expires_at, ..old.clone() } != entry
            });
            self.sources.unavailable_offerings.push(entry);
        }
    }

    /// Returns the size of a new node of `class` with `labels`.
    pub fn predict_size(&self, class: &NodeClass, labels: &Labels) -> Option<NodeSize> {
        let size =
            self.sources.predict_size(class, self.catalog().get(labels.get(crate::api::labels::INSTANCE_TYPE)?)?)?;
        Some(size.with_overlay_capacity(&self.overlays().compute_capacity(|key| labels.get(key).map(String::as_str))))
    }

    /// Returns why `pool` has no offerings, if its class is ready and it has none.
    pub fn explain_no_offerings(&self, pool: &Arc<NodePool>) -> Option<super::PredicateFailure> {
        let class = self.get_pool_class(pool).filter(|class| class.ready)?;
        self.sources
            .get_pool_offerings(&pool.name_any().into(), pool, class, super::get_default_custom_labels(pool))
            .explain_empty()
    }

    /// Assigns `pod` to a node. Each plan validates the assignments again, and replaces those that are invalid.
    pub fn assign_pod(&mut self, pod: &str, node: NodeId) {
        if let Some(pod) = self.pods.get(pod) {
            self.assignments.insert(pod.key.clone(), node);
        }
    }

    pub fn unassign_pod(&mut self, pod: &str) {
        self.assignments.remove(pod);
    }

    /// Assumes that `pod` is bound to `node`, before the watch reports it.
    pub fn bind_pod(&mut self, pod: &str, node: &str) {
        self.set_pod_node(pod, Some(node.into()));
        self.unassign_pod(pod);
    }

    pub fn unbind_pod(&mut self, pod: &str) {
        self.set_pod_node(pod, None);
    }

    fn set_pod_node(&mut self, pod: &str, node: Option<Name>) {
        if let Some(pod) = self.pods.get(pod) {
            self.pods.insert(PodInfo { node, ..PodInfo::clone(pod) });
        }
    }

    /// Sets or clears a node's deletion mark. The pods of a marked node need other nodes, and it receives no more pods.
    pub fn mark_for_deletion(&mut self, node: &NodeId, is_marked: bool) {
        if is_marked {
            self.marked_for_deletion.insert(node.clone())
        } else {
            self.marked_for_deletion.remove(node)
        };
    }

    pub fn exclude_as_destination(&mut self, node: NodeId) {
        self.excluded_destinations.insert(node);
    }

    pub fn is_marked_for_deletion(&self, node: &StateNode) -> bool {
        node.is_deleting() || self.marked_for_deletion.contains(&node.id)
    }

    pub fn settings(&self) -> &Settings {
        &self.sources.settings
    }

    pub fn policy(&self) -> &super::Policy {
        &self.sources.policy
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.sources.catalog
    }

    pub fn discovered_allocatable(&self) -> &DiscoveredAllocatable {
        &self.sources.discovered_allocatable
    }

    pub fn unavailable_offerings(&self) -> &[UnavailableOfferings] {
        &self.sources.unavailable_offerings
    }

    pub fn pools(&self) -> &BTreeMap<Name, Arc<NodePool>> {
        &self.sources.pools
    }

    pub fn get_pool_class(&self, pool: &NodePool) -> Option<&Arc<NodeClass>> {
        self.sources.get_class(&pool.spec.template.spec.node_class_ref)
    }

    pub fn get_pod(&self, key: &str) -> Option<&Arc<PodInfo>> {
        self.pods.get(key)
    }

    /// In unspecified order.
    pub fn pods(&self) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.pods.iter()
    }

    /// Returns the live pods that have no node, sorted by key.
    pub fn list_unbound_pods(&self) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.pods.list_unbound()
    }

    /// Returns the pods that are bound to `node`, including finished ones, sorted by key.
    pub fn list_pods_by_node_name(&self, node: &str) -> impl Iterator<Item = &Arc<PodInfo>> + use<'_> {
        self.pods.get_node_pods(node).into_iter().flat_map(|node_pods| &node_pods.pods).filter(|pod| pod.node.is_some())
    }

    pub fn list_node_pods(&self, node: &StateNode) -> impl Iterator<Item = &Arc<PodInfo>> + use<'_> {
        self.list_pods_by_node_name(node.get_node_name().map_or("", |name| name))
    }

    pub fn daemons(&self) -> impl Iterator<Item = &PodSignature> {
        self.sources.daemons.values().map(|daemon| &**daemon)
    }

    /// Returns the DaemonSets that should run on a node and have no pod there yet, including those that a startup taint
    /// blocks.
    pub fn list_missing_daemons(&self, node: &StateNode) -> Vec<&Shared<PodSignature>> {
        let (labels, taints) = (node.get_labels(NodeView::Predicted), &node.get_properties(NodeView::Predicted).taints);
        let mut daemons: Vec<_> = self.sources.daemons.values().collect();
        for pod in self.list_node_pods(node).filter(|pod| pod.is_daemon() && !pod.is_finished()) {
            daemons.retain(|daemon| daemon.owner != pod.signature.owner);
        }
        let is_expected = |daemon: &PodSignature| match node.initialized {
            false => self.sources.expects_daemon(daemon, node.get_pool_name().unwrap_or_default(), &labels),
            // Neither freeing capacity nor replacing the node helps a DaemonSet that requests a resource which the node
            // lacks.
            true => {
                let mut extended = daemon.constraints.requests.extended();
                daemon.constraints.node_rules.matches_labels(&labels)
                    && extended.all(|(name, _)| node.get_properties(NodeView::Current).allocatable.get(name) > 0)
            }
        };
        daemons.retain(|daemon| daemon.constraints.node_rules.tolerates_taints(taints) && is_expected(daemon));
        daemons
    }

    /// Returns the total requests of the pods on a node, including DaemonSet pods.
    pub fn get_requested(&self, node: &StateNode) -> Resources {
        node.get_node_name()
            .and_then(|name| self.pods.get_node_pods(name))
            .map(|node_pods| node_pods.used.clone())
            .unwrap_or_default()
    }

    /// Returns a node's cost in dollars per hour, if its instance has a known price.
    pub fn compute_node_cost(&self, node: &StateNode) -> Option<f64> {
        let credits =
            node.burst.map_or(0.0, |_| super::offerings::compute_credit_cost(node.burst, self.get_requested(node).cpu));
        Some(node.price? + credits + node.overhead_cost)
    }

    /// Sorted by id.
    pub fn nodes(&self) -> impl Iterator<Item = &StateNode> + Clone {
        self.nodes.iter()
    }

    pub fn get_node(&self, id: &NodeId) -> Option<&StateNode> {
        self.nodes.get(id)
    }

    /// Returns the node that `pod` is bound to.
    pub fn get_pod_node(&self, pod: &PodInfo) -> Option<&StateNode> {
        self.get_node(&NodeId::Node(pod.node.clone()?))
    }

    pub fn assignments(&self) -> &BTreeMap<Name, NodeId> {
        &self.assignments
    }

    /// Returns the node that `pod` is assigned to, if that still exists.
    pub fn get_assigned_node(&self, pod: &str) -> Option<&StateNode> {
        self.get_node(self.assignments.get(pod)?)
    }

    /// Whether only kube-scheduler may bind this pod.
    pub fn requires_scheduler(&self, pod: &PodInfo) -> bool {
        let has_volumes =
            || self.volumes.compute_requirements(pod, &self.pods).is_ok_and(|storage| !storage.has_unbound_claims);
        let breaks_unknown_rule = self.rejections().is_some_and(|rejections| rejections.contains_key(&pod.key));
        breaks_unknown_rule || !(pod.bindable && pod.nominated_node.is_none() && has_volumes())
    }

    pub fn get_replica_counts(&self, owner: &Owner) -> ReplicaCounts {
        self.pods.get_replica_counts(owner)
    }

    /// Returns the capacity of the nodes of `pool`, with their count as the resource `nodes`. Excludes nodes being
    /// deleted.
    pub fn compute_pool_usage(&self, pool: &str) -> Resources {
        super::remaining_limits::sum_capacity(
            self.nodes().filter(|node| node.get_pool_name() == Some(pool) && !node.is_deleting()),
        )
    }

    /// Returns the name of the PersistentVolume that the PVC with the key `claim` is bound to.
    pub fn get_volume_name(&self, claim: &str) -> Option<&Name> {
        self.volumes.get_volume_name(claim)
    }
}
