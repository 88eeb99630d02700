//! Default objects for those that a plan needs and the user's files lack.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::PersistentVolumeClaimSpec;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::ResourceExt;

use crate::api::{ClassKind, NodePool, Operator, Requirement, labels};
use crate::catalog::{Catalog, NodeClass};
use crate::cluster::{EBS_DRIVER, Object};

/// The kinds of objects that were loaded, and the classes and zones that they refer to.
#[derive(Default)]
pub struct Inventory {
    has_pool: bool,
    classes: BTreeSet<(ClassKind, String)>,
    referenced_classes: BTreeSet<(ClassKind, String)>,
    has_storage_class: bool,
    /// `None` is the default class.
    referenced_storage_classes: BTreeSet<Option<String>>,
    zones: BTreeSet<String>,
}

impl Inventory {
    pub fn record_object(&mut self, object: &Object) {
        match object {
            Object::Pod(pod) => {
                let templates = pod
                    .spec
                    .volumes
                    .iter()
                    .filter_map(|volume| volume.ephemeral.as_ref()?.volume_claim_template.as_ref());
                templates.for_each(|template| self.record_volume_claim(&template.spec));
                self.zones
                    .extend(pod.spec.node_selector.as_ref().and_then(|selector| selector.get(labels::ZONE)).cloned());
            }
            Object::Node(node) => self.zones.extend(node.labels().get(labels::ZONE).cloned()),
            Object::NodePool(pool) => {
                let spec = &pool.spec.template.spec;
                self.has_pool = true;
                self.referenced_classes
                    .extend(spec.node_class_ref.get_class_kind().map(|kind| (kind, spec.node_class_ref.name.clone())));
                let on_zones = spec
                    .requirements
                    .iter()
                    .filter(|requirement| labels::canonicalize_key(&requirement.key) == labels::ZONE);
                self.zones.extend(on_zones.flat_map(Requirement::values).cloned());
            }
            Object::NodeClass(class) => {
                self.classes.insert((class.kind, class.name.clone()));
                self.zones.extend(class.status.subnets.iter().map(|subnet| subnet.zone.clone()));
            }
            Object::StorageClass(_) => self.has_storage_class = true,
            Object::PersistentVolumeClaim(claim) => claim.spec.iter().for_each(|spec| self.record_volume_claim(spec)),
            _ => {}
        }
    }

    fn record_volume_claim(&mut self, spec: &PersistentVolumeClaimSpec) {
        if spec.volume_name.is_none() && spec.storage_class_name.as_deref() != Some("") {
            self.referenced_storage_classes.insert(spec.storage_class_name.clone());
        }
    }

    /// A default is added only if the files have no object of its kind: otherwise a missing one is a mistake to report.
    pub fn build_missing_objects(&self) -> Vec<(Object, String)> {
        let mut missing = Vec::new();
        let mut referenced_classes = self.referenced_classes.clone();
        if !self.has_pool {
            let (kind, name) = self.classes.first().cloned().unwrap_or((ClassKind::Ec2, "default".into()));
            let note = "No NodePool given: assuming one of on-demand amd64 types in the c, m, r, g and p categories.";
            missing.push((Object::NodePool(build_default_pool(kind, &name).into()), note.into()));
            referenced_classes.insert((kind, name));
        }
        for (kind, name) in referenced_classes.into_iter().filter(|_| self.classes.is_empty()) {
            let note = format!("No {} given: assuming that {name} is AL2023 with default settings.", kind.as_str());
            let mut class = NodeClass::default();
            (class.kind, class.name) = (kind, name);
            missing.push((Object::NodeClass(class), note));
        }
        for name in self.referenced_storage_classes.iter().filter(|_| !self.has_storage_class) {
            let shown = name.as_deref().unwrap_or("the default");
            let note = format!("No StorageClass given: assuming that {shown} makes EBS volumes in any zone.");
            missing.push((Object::StorageClass(build_ebs_storage_class(name.as_deref())), note));
        }
        missing
    }

    /// The catalogue's types and prices in the zones that the objects name, if it lacks some of those.
    pub fn relocate_catalog(&self, catalog: &Catalog) -> Option<(Catalog, String)> {
        let unknown = self.zones.iter().find(|zone| catalog.find_zone_index(zone).is_none())?;
        let region = unknown
            .strip_suffix(|letter: char| letter.is_ascii_lowercase())
            .filter(|region| region.ends_with(char::is_numeric))?;
        let mut names: BTreeSet<_> = self.zones.iter().filter(|zone| zone.starts_with(region)).cloned().collect();
        for letter in ['a', 'b', 'c'] {
            if names.len() < 3 {
                names.insert(format!("{region}{letter}"));
            }
        }
        let note = format!(
            "Using {}'s types and prices for {}. For the real ones, pass --catalog a file from `dovetail catalog`.",
            catalog.region,
            Vec::from_iter(names.iter().cloned()).join(", ")
        );
        Some((catalog.with_zones(region, &names), note))
    }
}

fn build_default_pool(kind: ClassKind, class: &str) -> NodePool {
    let mut pool = NodePool::new("default", Default::default());
    pool.spec.template.spec.node_class_ref = crate::api::NodeClassRef::new(kind, class);
    pool.spec.template.spec.requirements = vec![
        Requirement::new(labels::ARCH, Operator::In, ["amd64"]),
        Requirement::new(labels::CAPACITY_TYPE, Operator::In, ["on-demand"]),
        Requirement::new(labels::INSTANCE_CATEGORY, Operator::In, ["c", "m", "r", "g", "p"]),
        Requirement::new(labels::INSTANCE_GENERATION, Operator::Gt, ["2"]),
    ];
    pool
}

fn build_ebs_storage_class(name: Option<&str>) -> StorageClass {
    let mut class = StorageClass {
        provisioner: EBS_DRIVER.into(),
        volume_binding_mode: Some("WaitForFirstConsumer".into()),
        ..StorageClass::default()
    };
    class.metadata.name = Some(name.unwrap_or("(default)").into());
    class.annotations_mut().insert("storageclass.kubernetes.io/is-default-class".into(), name.is_none().to_string());
    class
}
