//! Inserts objects into the state and removes them.

use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::storage::v1::VolumeAttachment;
use kube::Resource;
use serde::de::DeserializeOwned;

use super::versions::UpdateSource;
use super::{State, Store, nodes};
use crate::api::node_claim::parse_instance_id;
use crate::api::{ClassKind, NodeClaim, NodeClassRef, NodePool};
use crate::catalog::{NodeClass, Overlays};
use crate::cluster::{self, Object, Workload};
use crate::controllers::Kind;

impl State {
    pub fn record_version(&mut self, kind: Kind, key: &str, version: u64, source: UpdateSource) -> bool {
        self.versions.entry(kind).or_default().record_version(key, version, source)
    }

    pub fn start_list(&mut self, kind: Kind) {
        self.versions.entry(kind).or_default().start_list();
    }

    pub fn finish_list(&mut self, kind: Kind) {
        for key in self.versions.entry(kind).or_default().find_unlisted_keys() {
            self.forget_object(kind, &key);
        }
    }

    pub fn handle_deletion(&mut self, kind: Kind, key: &str, version: u64) {
        if self.versions.entry(kind).or_default().record_deletion(key, version) {
            self.forget_object(kind, key);
        }
    }

    pub fn forget_object(&mut self, kind: Kind, key: &str) {
        if self.versions.entry(kind).or_default().remove(key) {
            self.remove_and_notify(kind, key);
        }
    }

    /// Removes an object that our own write has deleted. Its version is kept, so a lagging watch cannot restore it.
    pub fn mark_deleted(&mut self, kind: Kind, key: &str, version: u64) {
        if self.versions.entry(kind).or_default().is_latest(key, version) {
            self.remove_and_notify(kind, key);
        }
    }

    fn remove_and_notify(&mut self, kind: Kind, key: &str) {
        let before = self.find_related(kind, key);
        self.unreadable.remove(&(kind, key.into()));
        self.remove(kind, key);
        self.notify_listeners(kind, key, before);
    }

    /// An object that cannot be parsed keeps its last valid version, except for a pool, which is removed: nothing is
    /// then launched or disrupted under rules that its owner has tried to change.
    pub fn store_object(&mut self, kind: Kind, key: &str, json: &str) -> anyhow::Result<()> {
        let before = self.find_related(kind, key);
        let outcome = self.insert(kind, key, json);
        if outcome.is_err() {
            self.unreadable.insert((kind, key.into()));
            if kind == Kind::Pool {
                self.remove(kind, key);
            }
        } else if !self.unreadable.is_empty() {
            self.unreadable.remove(&(kind, key.into()));
        }
        self.notify_listeners(kind, key, before);
        outcome
    }

    fn insert(&mut self, kind: Kind, key: &str, json: &str) -> anyhow::Result<()> {
        let object = match kind {
            Kind::Pool => {
                let pool: NodePool = parse_object(json)?;
                if !self.is_served_class(&pool.spec.template.spec.node_class_ref) {
                    return Ok(());
                }
                Object::NodePool(insert_shared(&mut self.pools, key, pool))
            }
            Kind::Claim => {
                let claim: NodeClaim = parse_object(json)?;
                if !self.is_served_class(&claim.spec.node_class_ref) {
                    return Ok(());
                }
                self.remove_from_indexes(kind, key);
                self.claims_by_instance.extend(claim.get_instance_id().map(|id| (id.into(), key.into())));
                Object::NodeClaim(insert_shared(&mut self.claims, key, claim))
            }
            Kind::Node => {
                let mut node: Node = parse_object(json)?;
                node.status.iter_mut().for_each(|status| status.images = None);
                self.remove_from_indexes(kind, key);
                self.nodes_by_instance.extend(get_instance_id(&node).map(|id| (id.into(), key.into())));
                self.held_nodes.extend(nodes::get_hold_deadline(&node).map(|_| key.into()));
                Object::Node(insert_shared(&mut self.nodes, key, node))
            }
            Kind::Class => {
                let class = NodeClass::from(&*insert_shared(&mut self.classes, key, parse_object(json)?));
                self.store_class(class)
            }
            Kind::AutoClass => {
                let class = NodeClass::from(&*insert_shared(&mut self.auto_classes, key, parse_object(json)?));
                self.store_class(class)
            }
            Kind::Overlay => {
                insert_shared(&mut self.overlays, key, parse_object(json)?);
                self.apply_overlays();
                return Ok(());
            }
            Kind::Buffer => {
                insert_shared(&mut self.buffers, key, parse_object(json)?);
                return Ok(());
            }
            Kind::Attachment => {
                let spec = parse_object::<VolumeAttachment>(json)?.spec;
                self.attachments
                    .extend(spec.source.persistent_volume_name.map(|pv| (key.into(), (spec.node_name, pv))));
                return Ok(());
            }
            Kind::Deployment | Kind::ReplicaSet | Kind::StatefulSet | Kind::Job => {
                let mut workload: Workload = serde_json::from_str(json)?;
                workload.kind = kind.resource().kind;
                Object::Workload(workload)
            }
            Kind::Pod => {
                let pod: cluster::Pod = parse_object(json)?;
                if pod.spec.node_name.is_some() {
                    self.assumed_bindings.remove(key);
                }
                let is_new =
                    self.snapshot.get_pod(key).is_none_or(|old| old.uid.as_deref() != pod.metadata.uid.as_deref());
                self.snapshot.apply_object(Object::Pod(pod))?;
                if is_new {
                    self.placeholders.inherit_assignment(&mut self.snapshot, key);
                }
                return Ok(());
            }
            Kind::Namespace => Object::Namespace(parse_object(json)?),
            Kind::DaemonSet => Object::DaemonSet(parse_object(json)?),
            Kind::DisruptionBudget => Object::PodDisruptionBudget(parse_object(json)?),
            Kind::VolumeClaim => Object::PersistentVolumeClaim(parse_object(json)?),
            Kind::Volume => Object::PersistentVolume(parse_object(json)?),
            Kind::StorageClass => Object::StorageClass(parse_object(json)?),
            Kind::CsiNode => Object::CSINode(parse_object(json)?),
        };
        Ok(self.snapshot.apply_object(object)?)
    }

    fn store_class(&mut self, mut class: NodeClass) -> Object {
        // A class in a file counts as ready without a status; one in a cluster must have been resolved.
        class.ready &= class.resolved;
        self.inner_classes.insert(class.to_reference(), Arc::new(class.clone()));
        Object::NodeClass(class)
    }

    fn apply_overlays(&mut self) {
        let overlays = Overlays::new(self.overlays.values().map(|overlay| &**overlay), self.snapshot.catalog());
        self.snapshot.set_overlays(overlays);
    }

    fn is_served_class(&self, class: &NodeClassRef) -> bool {
        class.get_class_kind().is_some_and(|kind| kind == ClassKind::Ec2 || self.serves_auto_mode)
    }

    fn remove(&mut self, kind: Kind, key: &str) {
        self.remove_from_indexes(kind, key);
        match kind {
            Kind::Pool => drop((self.pools.remove(key), self.registrations.remove(key))),
            Kind::Claim => drop((self.claims.remove(key), self.hold_extensions.remove(key))),
            Kind::Node => drop(self.nodes.remove(key)),
            Kind::Class => {
                drop((self.classes.remove(key), self.inner_classes.remove(&NodeClassRef::new(ClassKind::Ec2, key))))
            }
            Kind::AutoClass => drop((
                self.auto_classes.remove(key),
                self.inner_classes.remove(&NodeClassRef::new(ClassKind::AutoMode, key)),
            )),
            Kind::Overlay => {
                self.overlays.remove(key);
                self.apply_overlays();
            }
            Kind::Buffer => drop(self.buffers.remove(key)),
            Kind::Attachment => drop(self.attachments.remove(key)),
            Kind::Pod => drop(self.assumed_bindings.remove(key)),
            _ => {}
        }
        if let Some(kind) = kind.to_snapshot_kind() {
            self.snapshot.remove_object(kind, key);
        }
    }

    fn remove_from_indexes(&mut self, kind: Kind, key: &str) {
        match kind {
            Kind::Claim => {
                if let Some(id) = self.claims.get(key).and_then(|claim| claim.get_instance_id()) {
                    self.claims_by_instance.remove(&(id.into(), key.into()));
                }
            }
            Kind::Node => {
                self.held_nodes.remove(key);
                if let Some(id) = self.nodes.get(key).and_then(|node| get_instance_id(node)) {
                    self.nodes_by_instance.remove(&(id.into(), key.into()));
                }
            }
            _ => {}
        }
    }
}

fn parse_object<K: Resource + DeserializeOwned>(json: &str) -> serde_json::Result<K> {
    let mut object: K = serde_json::from_str(json)?;
    object.meta_mut().managed_fields = None;
    Ok(object)
}

fn insert_shared<K>(store: &mut Store<K>, key: &str, object: K) -> Arc<K> {
    let object = Arc::new(object);
    store.insert(key.into(), object.clone());
    object
}

fn get_instance_id(node: &Node) -> Option<&str> {
    parse_instance_id(nodes::get_provider_id(node)?)
}
