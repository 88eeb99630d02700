//! Loads documents into a snapshot of the cluster as it would be after they were applied.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Node, PersistentVolumeClaim};
use kube::Resource;
use serde::de::DeserializeOwned;

use super::defaults::Inventory;
use super::replicas::{self, WorkloadTemplate};
use super::{Converter, Document, Error};
use crate::api::{AutoNodeClass, Ec2NodeClass, NodeClaim, NodePool, Quantities, Resources};
use crate::cluster::{self, Name, Object, Owner, Snapshot, Workload};

/// Over three times the pods that Kubernetes supports in a cluster.
const MAX_REPLICAS: u64 = 500_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ManifestOrigin {
    /// Workloads are expanded into the pods that they would create.
    Files,
    /// The objects are complete, and the API server has validated them.
    Cluster,
}

pub struct Loader {
    pub snapshot: Snapshot,
    /// The time spent on objects once they were parsed, which counts as planning.
    pub apply_duration: Duration,
    /// What was assumed, in sentences for the user.
    pub notes: Vec<String>,
    origin: ManifestOrigin,
    namespace: String,
    inventory: Inventory,
    workloads: BTreeMap<Owner, (u32, WorkloadTemplate)>,
    replica_count: u64,
    /// The number of documents read, which makes generated names unique.
    document_count: usize,
    claims: HashSet<Name>,
    /// Buffers the pools and classes from files until all have been read.
    converter: Converter,
}

impl Loader {
    /// `namespace` is for the objects that name none.
    pub fn new(snapshot: Snapshot, origin: ManifestOrigin, namespace: &str) -> Self {
        Self {
            snapshot,
            origin,
            namespace: namespace.into(),
            inventory: Inventory::default(),
            workloads: BTreeMap::new(),
            replica_count: 0,
            document_count: 0,
            claims: HashSet::new(),
            converter: Converter::default(),
            apply_duration: Duration::ZERO,
            notes: Vec::new(),
        }
    }

    /// Kinds that have no bearing on a plan are skipped. A later object replaces an earlier one of its name.
    pub fn add_document(&mut self, document: &Document) -> Result<(), Error> {
        self.document_count += 1;
        let is_karpenter_kind = matches!(
            (document.group(), document.kind),
            ("karpenter.sh", "NodePool") | ("karpenter.k8s.aws", "EC2NodeClass")
        );
        let is_v1beta1 = document.api_version.ends_with("/v1beta1");
        if !(is_karpenter_kind && is_v1beta1) {
            self.load_document(document)?;
        }
        if is_karpenter_kind && self.origin == ManifestOrigin::Files {
            self.converter.add_document(document)?;
        }
        Ok(())
    }

    fn load_document(&mut self, document: &Document) -> Result<(), Error> {
        let object = match (document.group(), document.kind) {
            ("", "Pod") => Object::Pod(self.parse_namespaced(document)?),
            ("", "Node") => Object::Node(self.parse_node(document)?.into()),
            ("", "Namespace") => Object::Namespace(document.parse()?),
            ("", "PersistentVolume") => Object::PersistentVolume(document.parse()?),
            ("", "PersistentVolumeClaim") => {
                let claim: PersistentVolumeClaim = self.parse_namespaced(document)?;
                self.claims.insert(cluster::get_object_key(&claim.metadata));
                Object::PersistentVolumeClaim(claim)
            }
            ("apps", "DaemonSet") => {
                // Only parsing as `WorkloadTemplate` reports the line of an invalid quantity.
                document.parse::<WorkloadTemplate>()?;
                Object::DaemonSet(self.parse_namespaced(document)?)
            }
            ("apps", "Deployment" | "ReplicaSet" | "StatefulSet") | ("batch", "Job") => self.load_workload(document)?,
            ("policy", "PodDisruptionBudget") => Object::PodDisruptionBudget(self.parse_namespaced(document)?),
            ("storage.k8s.io", "StorageClass") => Object::StorageClass(document.parse()?),
            ("storage.k8s.io", "CSINode") => Object::CSINode(document.parse()?),
            ("karpenter.sh", "NodeClaim") => {
                Object::NodeClaim(self.ensure_name::<NodeClaim>(document, document.parse()?)?.into())
            }
            ("karpenter.sh", "NodePool") => Object::NodePool(self.parse_pool(document)?.into()),
            ("karpenter.k8s.aws", "EC2NodeClass") => {
                Object::NodeClass((&self.parse_v1_resource::<Ec2NodeClass>(document)?).into())
            }
            ("eks.amazonaws.com", "NodeClass") => {
                Object::NodeClass((&self.parse_v1_resource::<AutoNodeClass>(document)?).into())
            }
            ("karpenter.sh", "Provisioner") | ("karpenter.k8s.aws", "AWSNodeTemplate") => {
                return Err(document
                    .build_field_error(&["kind"], "this alpha kind is not read; use a NodePool and an EC2NodeClass"));
            }
            _ => return Ok(()),
        };
        self.apply_object(object).map_err(|invalid| document.build_field_error(&["spec"], invalid))
    }

    fn apply_object(&mut self, object: Object) -> Result<(), cluster::InvalidObject> {
        self.inventory.record_object(&object);
        let started = Instant::now();
        let outcome = self.snapshot.apply_object(object);
        self.apply_duration += started.elapsed();
        outcome
    }

    fn parse_namespaced<K: Resource + DeserializeOwned>(&self, document: &Document) -> Result<K, Error> {
        let mut object: K = self.ensure_name(document, document.parse()?)?;
        let namespace = &mut object.meta_mut().namespace;
        if namespace.as_deref().is_none_or(str::is_empty) {
            *namespace = Some(self.namespace.clone());
        }
        Ok(object)
    }

    fn ensure_name<K: Resource>(&self, document: &Document, mut object: K) -> Result<K, Error> {
        let metadata = object.meta_mut();
        if metadata.name.as_deref().is_none_or(str::is_empty) {
            let generated = metadata.generate_name.as_ref().map(|prefix| format!("{prefix}{}", self.document_count));
            metadata.name =
                Some(generated.ok_or_else(|| document.build_field_error(&["metadata"], "it has no metadata.name"))?);
        }
        Ok(object)
    }

    /// Rejects unknown fields in files, where a misspelt one would silently change the plan. In a cluster, an unknown
    /// field is from a newer CRD.
    fn parse_v1_resource<K: Resource + DeserializeOwned>(&self, document: &Document) -> Result<K, Error> {
        if !document.api_version.ends_with("/v1") {
            return Err(document.build_field_error(&["apiVersion"], "only v1 and v1beta1 are read"));
        }
        self.ensure_name(
            document,
            if self.origin == ManifestOrigin::Files { document.parse_strictly()? } else { document.parse()? },
        )
    }

    fn parse_node(&self, document: &Document) -> Result<Node, Error> {
        let node: Node = self.ensure_name(document, document.parse()?)?;
        if let Some(status) = &node.status {
            check_quantities(document, &["status", "allocatable"], &status.allocatable)?;
            check_quantities(document, &["status", "capacity"], &status.capacity)?;
        }
        Ok(node)
    }

    fn parse_pool(&self, document: &Document) -> Result<NodePool, Error> {
        let pool: NodePool = self.parse_v1_resource(document)?;
        check_quantities(document, &["spec", "limits"], &pool.spec.limits)?;
        match pool.validate() {
            Err(invalid) if self.origin == ManifestOrigin::Files => {
                Err(document.build_field_error(&["spec", "template"], invalid))
            }
            _ => Ok(pool),
        }
    }

    fn load_workload(&mut self, document: &Document) -> Result<Object, Error> {
        let mut workload: Workload = self.parse_namespaced(document)?;
        workload.kind = document.kind.into();
        let info = workload.to_info();
        if self.origin == ManifestOrigin::Files && !(document.kind == "ReplicaSet" && info.parent.is_some()) {
            let template: WorkloadTemplate = document.parse()?;
            self.replica_count += u64::from(info.replicas) * template.count_objects_per_replica();
            if self.replica_count > MAX_REPLICAS {
                let cause = format!("the replicas and their volume claims add up to over the limit of {MAX_REPLICAS}");
                return Err(document.build_field_error(&["spec", "replicas"], cause));
            }
            let [namespace, name] = [&workload.metadata.namespace, &workload.metadata.name]
                .map(|part| part.as_deref().unwrap_or_default().into());
            self.workloads.insert(Owner { namespace, kind: document.kind.into(), name }, (info.replicas, template));
        }
        Ok(Object::Workload(workload))
    }

    /// Adds converted objects, workload replicas and defaults for missing objects, once all documents have been read.
    pub fn finish_loading(&mut self) -> anyhow::Result<()> {
        let converted = std::mem::take(&mut self.converter).finish();
        super::conversion::visit_objects(&converted.objects, |document| self.load_document(document))?;
        self.notes.extend(converted.notes);
        self.add_replicas()?;
        for (object, note) in self.inventory.build_missing_objects() {
            self.apply_object(object)?;
            self.notes.push(note);
        }
        Ok(())
    }

    /// Maps the catalogue to the zones that the objects name, if it is for another region.
    pub fn relocate_catalog(&mut self) {
        if let Some((catalog, note)) = self.inventory.relocate_catalog(self.snapshot.catalog()) {
            self.snapshot.set_catalog(catalog.into());
            self.notes.push(note);
        }
    }

    /// Adds the pods that each workload lacks.
    fn add_replicas(&mut self) -> Result<(), cluster::InvalidObject> {
        let mut workloads = Vec::from_iter(std::mem::take(&mut self.workloads));
        // StatefulSets go first, since only their pods need exactly the names that are generated here.
        workloads.sort_by_key(|(owner, _)| &*owner.kind != "StatefulSet");
        let live = if workloads.is_empty() { Default::default() } else { replicas::count_live_pods(&self.snapshot) };
        for (owner, (replicas, template)) in workloads {
            let missing = replicas.saturating_sub(live.get(&owner).copied().unwrap_or(0)) as usize;
            let is_free = |name: &String| self.snapshot.get_pod(&format!("{}/{name}", owner.namespace)).is_none();
            let names: BTreeSet<_> = template.generate_pod_names(&owner).filter(is_free).take(missing).collect();
            for name in names {
                let (pod, claims) = template.build_replica(&owner, &name);
                self.apply_object(pod)?;
                for claim in claims {
                    if !self.claims.contains(&cluster::get_object_key(&claim.metadata)) {
                        self.apply_object(Object::PersistentVolumeClaim(claim))?;
                    }
                }
            }
        }
        Ok(())
    }
}

fn check_quantities(document: &Document, field: &[&str], list: &Option<Quantities>) -> Result<(), Error> {
    list.iter().flatten().try_for_each(|(name, quantity)| {
        let invalid = |cause| document.build_field_error(&[field, &[name]].concat(), cause);
        Resources::parse_amount(name, &quantity.0).map(drop).map_err(invalid)
    })
}
