//! Applies objects to a snapshot and removes them, for both watch events and files.

use std::sync::Arc;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::api::storage::v1::{CSINode, StorageClass};
use kube::ResourceExt;

use super::storage::{self, PvcInfo, VolumeSource};
use super::workload::PdbInfo;
use super::{
    Name, NodeId, Owner, Pod, PodInfo, PodSpec, PodStatus, SchedulingConstraints, Snapshot, Workload, get_namespace,
    get_object_key,
};
use crate::api::{ClassKind, NodeClaim, NodePool, Resources};
use crate::catalog::NodeClass;

#[expect(clippy::large_enum_variant, reason = "an object lives only on its way into a snapshot")]
pub enum Object {
    Pod(Pod),
    Workload(Workload),
    Node(Arc<Node>),
    NodeClaim(Arc<NodeClaim>),
    NodePool(Arc<NodePool>),
    NodeClass(NodeClass),
    DaemonSet(DaemonSet),
    PersistentVolumeClaim(PersistentVolumeClaim),
    PersistentVolume(PersistentVolume),
    StorageClass(StorageClass),
    CSINode(CSINode),
    Namespace(Namespace),
    PodDisruptionBudget(PodDisruptionBudget),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ObjectKind {
    Pod,
    /// With its Kubernetes kind, such as `ReplicaSet`.
    Workload(&'static str),
    Node,
    NodeClaim,
    NodePool,
    NodeClass(ClassKind),
    DaemonSet,
    PersistentVolumeClaim,
    PersistentVolume,
    StorageClass,
    CSINode,
    Namespace,
    PodDisruptionBudget,
}

/// An object that was rejected, and is not in the snapshot.
#[derive(Debug, thiserror::Error)]
#[error("{kind} {name}: {cause}")]
pub struct InvalidObject {
    kind: &'static str,
    name: String,
    cause: String,
}

impl Snapshot {
    /// Adds `object`, or replaces the object of the same name.
    pub fn apply_object(&mut self, object: Object) -> Result<(), InvalidObject> {
        match object {
            Object::Pod(pod) => self.apply_pod(pod),
            Object::Workload(workload) => {
                self.workloads
                    .insert(parse_owner(&workload.kind, &get_object_key(&workload.metadata)), workload.to_info());
            }
            Object::Node(node) => {
                let name = get_name(&*node);
                self.nodes.set_node(name.clone(), Some(node), &self.sources);
                self.index_daemons_of_node(&name);
            }
            Object::NodeClaim(claim) => self.nodes.set_claim(get_name(&*claim), Some(claim), &self.sources),
            Object::NodePool(pool) => return self.apply_pool(pool),
            Object::NodeClass(class) => self.set_class(class.kind, class.name.clone(), Some(class)),
            Object::DaemonSet(set) => return self.apply_daemon_set(set),
            Object::PersistentVolumeClaim(claim) => {
                self.volumes.claims.insert(get_object_key(&claim.metadata), PvcInfo::new(claim));
            }
            Object::PersistentVolume(volume) => {
                self.volumes.volumes.insert(get_name(&volume), VolumeSource::from_volume(volume).into());
            }
            Object::StorageClass(class) => {
                self.volumes.classes.insert(get_name(&class), VolumeSource::from_class(class).into());
            }
            Object::CSINode(node) => {
                drop(self.volumes.nodes.insert(get_name(&node), storage::get_driver_limits(node).into()))
            }
            Object::Namespace(namespace) => {
                self.namespaces.insert(get_name(&namespace), namespace.labels().clone());
                if namespace.name_any() == super::POLICY_NAMESPACE {
                    return self.apply_policy(&namespace);
                }
            }
            Object::PodDisruptionBudget(budget) => {
                let pdbs = self.pdbs.entry(get_namespace(&budget.metadata).into()).or_default();
                pdbs.insert(get_name(&budget), PdbInfo::new(budget));
            }
        }
        Ok(())
    }

    /// `key` is `namespace/name`, or the bare name of an object that has no namespace.
    pub fn remove_object(&mut self, kind: ObjectKind, key: &str) {
        match kind {
            ObjectKind::Pod => {
                self.pods.remove(key);
                self.unassign_pod(key);
            }
            ObjectKind::Workload(kind) => drop(self.workloads.remove(&parse_owner(kind, key))),
            ObjectKind::Node => {
                self.mark_for_deletion(&NodeId::Node(key.into()), false);
                self.nodes.set_node(key.into(), None, &self.sources);
                self.index_daemons_of_node(&key.into());
            }
            ObjectKind::NodeClaim => self.nodes.set_claim(key.into(), None, &self.sources),
            ObjectKind::NodePool => {
                self.sources.pools.remove(key);
                self.sources.invalidate_offerings();
            }
            ObjectKind::NodeClass(kind) => self.set_class(kind, key.into(), None),
            ObjectKind::DaemonSet => {
                self.sources.daemons.remove(key);
                self.reindex_daemons();
            }
            ObjectKind::PersistentVolumeClaim => drop(self.volumes.claims.remove(key)),
            ObjectKind::PersistentVolume => drop(self.volumes.volumes.remove(key)),
            ObjectKind::StorageClass => drop(self.volumes.classes.remove(key)),
            ObjectKind::CSINode => drop(self.volumes.nodes.remove(key)),
            ObjectKind::Namespace => {
                self.namespaces.remove(key);
                self.pdbs.remove(key);
            }
            ObjectKind::PodDisruptionBudget => {
                let Owner { namespace, name, .. } = parse_owner("", key);
                self.pdbs.entry(namespace).or_default().remove(&name);
            }
        }
    }

    fn apply_pod(&mut self, pod: Pod) {
        let mut pod = self.build_pod_info(pod);
        // Binding and deletion are irreversible, so an event that lacks either predates Dovetail's binding or eviction.
        if let Some(old) = self.get_pod(&pod.key).filter(|old| old.uid.is_some() && old.uid == pod.uid) {
            pod.node = pod.node.or_else(|| old.node.clone());
            pod.deleted = pod.deleted.or(old.deleted);
        }
        self.insert_pod(pod);
    }

    /// Converts `pod` to a `PodInfo` without storing it.
    pub fn build_pod_info(&mut self, pod: Pod) -> PodInfo {
        PodInfo::new(pod, &mut self.signatures)
    }

    /// Stores `pod` in the state that Dovetail expects, before the watch reports it.
    pub fn insert_pod(&mut self, pod: PodInfo) {
        let is_unchanged = || self.get_pod(&pod.key).is_some_and(|old| old.node == pod.node && old.uid == pod.uid);
        if self.assignments().contains_key(&pod.key) && !(pod.is_reschedulable() && is_unchanged()) {
            self.unassign_pod(&pod.key);
        }
        if pod.is_daemon() {
            self.raise_daemon_requests(&pod);
        }
        self.pods.insert(pod);
    }

    fn apply_pool(&mut self, pool: Arc<NodePool>) -> Result<(), InvalidObject> {
        let name = get_name(&*pool);
        if let Err(cause) = Resources::parse(pool.spec.limits.iter().flatten()) {
            self.remove_object(ObjectKind::NodePool, &name);
            return Err(InvalidObject {
                kind: "NodePool",
                name: name.to_string(),
                cause: format!("in limits, {cause}"),
            });
        }
        let is_same = |old: &Arc<NodePool>| old.spec == pool.spec && old.metadata.uid == pool.metadata.uid;
        if !self.sources.pools.get(&name).is_some_and(is_same) {
            self.sources.invalidate_offerings();
        }
        self.sources.pools.insert(name, pool);
        Ok(())
    }

    fn apply_policy(&mut self, namespace: &Namespace) -> Result<(), InvalidObject> {
        let before = self.sources.policy.clone();
        let outcome = self.sources.policy.parse_annotations(namespace.annotations(), &self.sources.catalog);
        if self.sources.policy != before {
            self.refresh_sizes_and_prices(|_| true);
        }
        outcome.map_err(|cause| InvalidObject { kind: "Namespace", name: namespace.name_any(), cause })
    }

    fn set_class(&mut self, kind: ClassKind, name: String, class: Option<NodeClass>) {
        let disk_cost = |class: Option<&Arc<NodeClass>>| class.map(|class| class.compute_disk_cost());
        let key = (kind, name);
        let before = disk_cost(self.sources.classes.remove(&key).as_ref());
        self.sources.classes.extend(class.map(|class| (key.clone(), Arc::new(class))));
        let repriced = before != disk_cost(self.sources.classes.get(&key));
        self.refresh_sizes_and_prices(|node| repriced || !node.initialized);
    }

    fn apply_daemon_set(&mut self, set: DaemonSet) -> Result<(), InvalidObject> {
        let key = get_object_key(&set.metadata);
        let template = set.spec.map(|spec| spec.template).unwrap_or_default();
        let spec = serde_json::to_value(template.spec.unwrap_or_default()).and_then(serde_json::from_value::<PodSpec>);
        let spec =
            spec.map_err(|cause| InvalidObject { kind: "DaemonSet", name: key.to_string(), cause: cause.to_string() })?;
        let (owner, labels) =
            (parse_owner("DaemonSet", &key), template.metadata.and_then(|m| m.labels).unwrap_or_default());
        let namespace = owner.namespace.clone();
        let daemon = self.signatures.intern(&namespace, labels, Some(owner), &spec, &PodStatus::default());
        let before = self.sources.daemons.remove(&key);
        if !daemon.constraints.has_resource_claims && set.metadata.deletion_timestamp.is_none() {
            self.sources.daemons.insert(key.clone(), daemon.clone());
        }
        let running = self.pods.list_by_signature().filter(|(signature, _)| signature.owner == daemon.owner);
        let running: Vec<_> = running.filter_map(|(_, pods)| pods.iter().next().cloned()).collect();
        running.iter().for_each(|pod| self.raise_daemon_requests(pod));
        if before.as_ref() != self.sources.daemons.get(&key) {
            self.reindex_daemons();
        }
        Ok(())
    }

    /// Raises a DaemonSet's requests to those of `pod`: admission can make its pods larger than its template.
    fn raise_daemon_requests(&mut self, pod: &PodInfo) {
        let Some(Owner { namespace, name, .. }) = pod.owner() else { return };
        let Some(daemon) = self.sources.daemons.get_mut(format!("{namespace}/{name}").as_str()) else { return };
        if pod.constraints().requests.find_exceeded(&daemon.constraints.requests).is_some() {
            let mut constraints = SchedulingConstraints::clone(&daemon.constraints);
            constraints.requests.raise_to(&pod.constraints().requests);
            *daemon = self.signatures.intern_with_constraints(daemon, constraints);
            self.sources.invalidate_offerings();
        }
    }
}

fn get_name(object: &impl ResourceExt) -> Name {
    object.name_any().into()
}

fn parse_owner(kind: &str, key: &str) -> Owner {
    let (namespace, name) = key.split_once('/').unwrap_or(("default", key));
    Owner { namespace: namespace.into(), kind: kind.into(), name: name.into() }
}
