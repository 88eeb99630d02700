//! The controller's cache of the cluster, updated by watches and by the responses to our own writes.

mod assumed;
pub mod backoff;
pub mod changes;
pub mod class_backoff;
pub mod group_state;
pub mod kind;
pub mod lock;
pub mod node_groups;
pub mod nodes;
pub mod placeholders;
pub mod registration_history;
mod store;
pub mod versions;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use self::registration_history::RegistrationHistory;
use self::versions::ResourceVersions;
use super::{Change, Kind};
use crate::api::node_claim::parse_instance_id;
use crate::api::{AutoNodeClass, CapacityBuffer, Ec2NodeClass, NodeClaim, NodeClassRef, NodeOverlay, NodePool};
use crate::catalog::NodeClass;
use crate::cluster::{Name, Snapshot};

/// Whole objects, by `name` or `namespace/name`.
pub type Store<K> = BTreeMap<String, Arc<K>>;
type Listener = Box<dyn Fn(&State, &Change) + Send + Sync>;

pub struct State {
    pub snapshot: Snapshot,
    /// Excludes pools that reference a kind of class which we do not serve.
    pub pools: Store<NodePool>,
    pub claims: Store<NodeClaim>,
    pub classes: Store<Ec2NodeClass>,
    pub auto_classes: Store<AutoNodeClass>,
    pub overlays: Store<NodeOverlay>,
    pub buffers: Store<CapacityBuffer>,
    pub nodes: Store<Node>,
    /// Claims whose nodes are to stay held until the given time, for pods that have not been evicted yet.
    pub hold_extensions: HashMap<String, Timestamp>,
    /// The names of the nodes that have a hold.
    pub held_nodes: BTreeSet<String>,
    pub bindings_suspended_until: Option<Timestamp>,
    /// Whether a plan has been committed since startup. Until then, a node without assignments may still be needed.
    pub has_planned: bool,
    /// The pods that the last plan found no node for.
    pub unschedulable: Vec<crate::planner::UnschedulablePod>,
    pub registrations: HashMap<String, RegistrationHistory>,
    pub class_backoffs: class_backoff::LaunchBackoff,
    pub placeholders: placeholders::PlaceholderPods,
    pub groups: node_groups::NodeGroupStates,
    serves_auto_mode: bool,
    inner_classes: HashMap<NodeClassRef, Arc<NodeClass>>,
    /// Pairs of an instance id and the name of a claim, or of a node, that references it.
    claims_by_instance: BTreeSet<(String, String)>,
    nodes_by_instance: BTreeSet<(String, String)>,
    /// The node and the PersistentVolume of each VolumeAttachment.
    attachments: HashMap<String, (String, String)>,
    /// The node of each pod whose binding the watch has yet to show.
    assumed_bindings: HashMap<Name, Name>,
    versions: HashMap<Kind, ResourceVersions>,
    unreadable: HashSet<(Kind, String)>,
    listeners: Vec<Listener>,
}

/// The node, claim and pool that an object belongs to.
#[derive(Default)]
struct RelatedObjects {
    node: Option<String>,
    claim: Option<String>,
    pool: Option<String>,
}

impl State {
    pub fn new(snapshot: Snapshot, serves_auto_mode: bool) -> Self {
        Self {
            snapshot,
            serves_auto_mode,
            pools: Store::new(),
            claims: Store::new(),
            classes: Store::new(),
            auto_classes: Store::new(),
            overlays: Store::new(),
            buffers: Store::new(),
            nodes: Store::new(),
            hold_extensions: HashMap::new(),
            held_nodes: BTreeSet::new(),
            bindings_suspended_until: None,
            has_planned: false,
            unschedulable: Vec::new(),
            registrations: HashMap::new(),
            class_backoffs: Default::default(),
            placeholders: Default::default(),
            groups: Default::default(),
            inner_classes: HashMap::new(),
            claims_by_instance: BTreeSet::new(),
            nodes_by_instance: BTreeSet::new(),
            attachments: HashMap::new(),
            assumed_bindings: HashMap::new(),
            versions: HashMap::new(),
            unreadable: HashSet::new(),
            listeners: Vec::new(),
        }
    }

    pub fn get_class(&self, reference: &NodeClassRef) -> Option<&Arc<NodeClass>> {
        self.inner_classes.get(reference)
    }

    pub fn find_claim_by_provider_id(&self, provider_id: &str) -> Option<&Arc<NodeClaim>> {
        self.find_claim_by_instance(parse_instance_id(provider_id)?)
    }

    pub fn find_claim_by_instance(&self, instance_id: &str) -> Option<&Arc<NodeClaim>> {
        self.claims.get(list_names_by_instance(&self.claims_by_instance, instance_id).next()?)
    }

    /// Every Node whose provider ID references this instance. More than one means that one reports a false ID.
    pub fn list_nodes_by_provider_id(&self, provider_id: &str) -> impl Iterator<Item = &Arc<Node>> {
        let names = list_names_by_instance(&self.nodes_by_instance, parse_instance_id(provider_id).unwrap_or_default());
        names.filter_map(|name| self.nodes.get(name))
    }

    /// The Node that `claim` registered; before registration, the only one that references its instance.
    pub fn get_claim_node(&self, claim: &NodeClaim) -> Option<&Arc<Node>> {
        let mut candidates = self.list_nodes_by_provider_id(claim.provider_id()?);
        match claim.node_name() {
            Some(name) => candidates.find(|node| node.metadata.name.as_deref() == Some(name)),
            None => candidates.next().filter(|_| candidates.next().is_none()),
        }
    }

    pub fn get_node_claim(&self, node: &Node) -> Option<&Arc<NodeClaim>> {
        let claim = self.find_claim_by_provider_id(nodes::get_provider_id(node)?)?;
        (self.get_claim_node(claim)?.metadata.name == node.metadata.name).then_some(claim)
    }

    /// The PersistentVolumes that are attached to a node.
    pub fn list_attached_volumes(&self, node: &str) -> impl Iterator<Item = &str> {
        self.attachments
            .values()
            .filter(move |(attached_node, _)| attached_node == node)
            .map(|(_, volume)| volume.as_str())
    }

    /// Whether any pod waits for a node, or soon will.
    pub fn has_demand(&self) -> bool {
        self.snapshot.list_pending_pods().next().is_some()
            || self.snapshot.nodes().any(|node| self.snapshot.is_marked_for_deletion(node))
    }

    pub fn is_unreadable(&self, kind: Kind, key: &str) -> bool {
        self.unreadable.contains(&(kind, key.to_owned()))
    }

    /// Records that `claim` registered, or the reason of its `failure`.
    pub fn record_registration(&mut self, claim: &NodeClaim, failure: Option<&str>) {
        if let Some(pool) = claim.get_pool_name().filter(|pool| self.pools.contains_key(*pool)) {
            self.registrations.entry(pool.into()).or_default().record_result(failure);
            self.trigger_reconcile(Kind::Pool, pool);
        }
    }

    /// Notifies the listeners of an object, though it has not changed.
    pub fn trigger_reconcile(&self, kind: Kind, key: &str) {
        self.notify_listeners(kind, key, RelatedObjects::default());
    }

    /// Calls `listener` after every change, and immediately for each object in a `Store`. It must be fast.
    pub fn add_listener(&mut self, listener: impl Fn(&State, &Change) + Send + Sync + 'static) {
        fn list_keys<K>(kind: Kind, store: &Store<K>) -> impl Iterator<Item = (Kind, &String)> {
            store.keys().map(move |key| (kind, key))
        }
        let existing = list_keys(Kind::Class, &self.classes)
            .chain(list_keys(Kind::AutoClass, &self.auto_classes))
            .chain(list_keys(Kind::Overlay, &self.overlays))
            .chain(list_keys(Kind::Buffer, &self.buffers))
            .chain(list_keys(Kind::Pool, &self.pools))
            .chain(list_keys(Kind::Claim, &self.claims))
            .chain(list_keys(Kind::Node, &self.nodes));
        existing.for_each(|(kind, key)| listener(self, &self.find_related(kind, key).to_change(kind, key)));
        self.listeners.push(Box::new(listener));
    }

    fn notify_listeners(&self, kind: Kind, key: &str, before: RelatedObjects) {
        let RelatedObjects { node, claim, pool } = self.find_related(kind, key);
        let related =
            RelatedObjects { node: node.or(before.node), claim: claim.or(before.claim), pool: pool.or(before.pool) };
        self.listeners.iter().for_each(|listener| listener(self, &related.to_change(kind, key)));
    }

    fn find_related(&self, kind: Kind, key: &str) -> RelatedObjects {
        let node = match kind {
            Kind::Pod => self.snapshot.get_pod(key).and_then(|pod| pod.node.as_deref()),
            Kind::Attachment => self.attachments.get(key).map(|(node, _)| node.as_str()),
            _ => None,
        };
        let claim = match (kind, if kind == Kind::Node { Some(key) } else { node }) {
            (Kind::Claim, _) => self.claims.get(key),
            (_, name) => {
                name.and_then(|name| self.find_claim_by_provider_id(nodes::get_provider_id(self.nodes.get(name)?)?))
            }
        };
        let pool = if kind == Kind::Pool { Some(key) } else { claim.and_then(|claim| claim.get_pool_name()) };
        RelatedObjects {
            node: node.map(Into::into),
            claim: claim.map(|claim| claim.name_any()),
            pool: pool.map(Into::into),
        }
    }
}

impl RelatedObjects {
    fn to_change<'a>(&'a self, kind: Kind, key: &'a str) -> Change<'a> {
        Change { kind, key, node: self.node.as_deref(), claim: self.claim.as_deref(), pool: self.pool.as_deref() }
    }
}

fn list_names_by_instance<'a>(
    index: &'a BTreeSet<(String, String)>,
    instance_id: &str,
) -> impl Iterator<Item = &'a String> + use<'a> {
    let (first, after) = (instance_id.to_owned(), format!("{instance_id}\0"));
    index.range((first, String::new())..(after, String::new())).map(|(_, name)| name)
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;

    use super::*;

    pub fn create_empty_state() -> State {
        State::new(Snapshot::new(Arc::default(), Default::default()), false)
    }

    #[test]
    fn a_second_node_with_the_same_provider_id_gets_no_claim() {
        let (mut state, id) = (create_empty_state(), "aws:///a/i-1");
        let mut store = |kind, name: &str, mut object: serde_json::Value| {
            object["metadata"]["name"] = name.into();
            state.store_object(kind, name, &object.to_string()).unwrap();
        };
        let spec = crate::api::NodeClaimSpec::default();
        store(Kind::Claim, "claim", json!({"spec": spec, "status": {"providerID": id, "nodeName": "real"}}));
        store(Kind::Node, "liar", json!({"spec": {"providerID": id}}));
        store(Kind::Node, "real", json!({"spec": {"providerID": id}}));
        assert!(state.get_node_claim(&state.nodes["real"]).is_some());
        assert!(state.get_node_claim(&state.nodes["liar"]).is_none());
    }
}
