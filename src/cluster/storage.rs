//! Persistent volumes: their node affinity, and the attachment limits of nodes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim, PersistentVolumeClaimSpec};
use k8s_openapi::api::storage::v1::{CSINode, StorageClass};

use super::pod_info::PodOrigin;
use super::pods::Pods;
use super::predicate_failure::{PredicateFailure, PvcProblem};
use super::selector::NodeTerms;
use super::{Name, PodInfo};
use crate::api::{Operator, Requirement, labels};

pub const EBS_DRIVER: &str = "ebs.csi.aws.com";

/// A pod's reference to a PersistentVolumeClaim.
#[derive(Clone, Debug)]
pub struct PvcReference {
    /// `namespace/name`.
    pub key: Name,
    /// Substitutes for the PVC of an ephemeral volume until that is created.
    pub(super) template: Option<Arc<PvcInfo>>,
}

#[derive(Clone, Debug)]
pub(super) struct PvcInfo {
    volume: Option<Name>,
    class: Option<Name>,
    is_single_pod: bool,
    is_multi_node: bool,
    /// The node that kube-scheduler has selected for a volume that is still being provisioned.
    selected_node: Option<String>,
    problem: Option<PvcProblem>,
}

impl PvcInfo {
    pub fn from_spec(spec: &PersistentVolumeClaimSpec) -> Self {
        Self {
            volume: None,
            class: spec.storage_class_name.as_deref().map(Name::from),
            is_single_pod: spec.access_modes.iter().flatten().any(|mode| mode == "ReadWriteOncePod"),
            is_multi_node: spec.access_modes.iter().flatten().any(|mode| mode.ends_with("Many")),
            selected_node: None,
            problem: None,
        }
    }

    pub fn new(claim: PersistentVolumeClaim) -> Self {
        let spec = claim.spec.unwrap_or_default();
        let volume = spec.volume_name.as_deref().filter(|name| !name.is_empty()).map(Name::from);
        let mut annotations = claim.metadata.annotations.unwrap_or_default();
        let problem = match claim.status.and_then(|status| status.phase).as_deref() {
            _ if claim.metadata.deletion_timestamp.is_some() => Some(PvcProblem::Deleting),
            Some("Lost") => Some(PvcProblem::Lost),
            // A manifest has no phase, and binds once applied.
            Some(_) if volume.is_some() && !annotations.contains_key("pv.kubernetes.io/bind-completed") => {
                Some(PvcProblem::NotBoundYet)
            }
            _ => None,
        };
        let selected_node = annotations.remove("volume.kubernetes.io/selected-node");
        Self { volume, selected_node, problem, ..Self::from_spec(&spec) }
    }
}

/// A PersistentVolume, or the volumes that a StorageClass would provision.
#[derive(Clone, Debug)]
pub(super) struct VolumeSource {
    driver: Option<Name>,
    node_affinity: Vec<NodeTerms>,
    problem: Option<PvcProblem>,
    is_default: bool,
}

impl VolumeSource {
    pub fn from_volume(volume: PersistentVolume) -> Self {
        let spec = volume.spec.unwrap_or_default();
        let affinity = spec.node_affinity.and_then(|affinity| affinity.required);
        let affinity = affinity.map(|required| NodeTerms::from_terms(&required.node_selector_terms));
        let in_zones = volume.metadata.labels.iter().flatten().filter_map(|(key, zones)| {
            let key = [labels::ZONE, labels::REGION]
                .into_iter()
                .find(|key_name| *key_name == labels::canonicalize_key(key))?;
            Some(NodeTerms::from_requirements([Requirement::new(key, Operator::In, zones.split("__"))]))
        });
        let in_tree = spec.aws_elastic_block_store.map(|_| EBS_DRIVER.into());
        Self {
            driver: spec.csi.map(|csi| csi.driver.into()).or(in_tree),
            node_affinity: affinity.into_iter().chain(in_zones).collect(),
            problem: volume.metadata.deletion_timestamp.map(|_| PvcProblem::VolumeMissing),
            is_default: false,
        }
    }

    pub fn from_class(class: StorageClass) -> Self {
        let terms = class.allowed_topologies.into_iter().flatten().map(|term| -> Vec<_> {
            let expressions = term.match_label_expressions.into_iter().flatten();
            expressions.map(|expression| Requirement::new(&expression.key, Operator::In, expression.values)).collect()
        });
        let terms = NodeTerms(terms.collect());
        let waits_for_consumer = class.volume_binding_mode.as_deref() == Some("WaitForFirstConsumer");
        let annotations = class.metadata.annotations.unwrap_or_default();
        Self {
            driver: Some(
                if class.provisioner == "kubernetes.io/aws-ebs" { EBS_DRIVER } else { &class.provisioner }.into(),
            ),
            node_affinity: if terms.0.is_empty() { Vec::new() } else { vec![terms] },
            problem: (!waits_for_consumer).then_some(PvcProblem::NotBoundYet),
            is_default: annotations
                .get("storageclass.kubernetes.io/is-default-class")
                .is_some_and(|value| value == "true"),
        }
    }
}

/// The CSI drivers registered on a node, each with its limit on attached volumes.
pub(super) type CsiDriverLimits = BTreeMap<String, Option<i64>>;

pub(super) fn get_driver_limits(node: CSINode) -> CsiDriverLimits {
    let limit = |driver: &k8s_openapi::api::storage::v1::CSINodeDriver| driver.allocatable.as_ref()?.count;
    node.spec.drivers.iter().map(|driver| (driver.name.clone(), limit(driver).map(i64::from))).collect()
}

#[derive(Clone, Default)]
pub(super) struct Volumes {
    pub claims: HashMap<Name, PvcInfo>,
    pub volumes: HashMap<Name, Arc<VolumeSource>>,
    pub classes: BTreeMap<Name, Arc<VolumeSource>>,
    pub nodes: HashMap<Name, Arc<CsiDriverLimits>>,
}

/// What a pod's volumes require of its node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct StorageRequirements {
    pub node_affinity: Vec<NodeTerms>,
    pub attachments: Vec<Attachment>,
    /// Only kube-scheduler can trigger the provisioning of the missing volumes.
    pub has_unbound_claims: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attachment {
    pub driver: Name,
    /// Set only if other pods use the PVC too, so that pods with their own PVCs stay equivalent.
    pub shared_claim: Option<Name>,
}

impl Volumes {
    pub fn compute_requirements(&self, pod: &PodInfo, pods: &Pods) -> Result<StorageRequirements, PredicateFailure> {
        let mut storage = StorageRequirements::default();
        for (index, reference) in pod.claims.iter().enumerate() {
            if pod.claims[..index].iter().any(|earlier| earlier.key == reference.key) {
                continue;
            }
            let to_failure = |problem| PredicateFailure::VolumeClaim { claim: reference.key.clone(), problem };
            // An ephemeral volume is deleted with its pod, and the replacement pod gets a new one from the template.
            let is_replacement = pod.node.is_some() || pod.origin == PodOrigin::Placeholder;
            if let Some(template) = reference.template.as_deref().filter(|_| is_replacement) {
                let class = self.find_source(template).map_err(to_failure)?;
                storage.has_unbound_claims = true;
                storage.node_affinity.extend(class.node_affinity.iter().cloned());
                storage
                    .attachments
                    .extend(class.driver.clone().map(|driver| Attachment { driver, shared_claim: None }));
                continue;
            }
            let (claim, source) = self.resolve_claim(reference).map_err(to_failure)?;
            if let Some(problem) = claim.problem.or(source.problem) {
                return Err(to_failure(problem));
            }
            let others = || pods.list_pvc_users(&reference.key).filter(|other| other.key != pod.key);
            // Of several pods that wait for the PVC, the first by key gets it.
            let has_precedence = |other: &Arc<PodInfo>| other.get_occupied_node().is_some() || other.key < pod.key;
            if claim.is_single_pod && pod.node.is_none() && others().any(has_precedence) {
                return Err(to_failure(PvcProblem::InUse));
            }
            storage.has_unbound_claims |= claim.volume.is_none();
            storage.node_affinity.extend(source.node_affinity.iter().cloned());
            if let (None, Some(node)) = (&claim.volume, &claim.selected_node) {
                let name = Requirement::new(super::selector::NODE_NAME, Operator::In, [node]);
                storage.node_affinity.push(NodeTerms::from_requirements([name]));
            }
            let shared_claim = others().next().map(|_| reference.key.clone());
            storage.attachments.extend(source.driver.clone().map(|driver| Attachment { driver, shared_claim }));
        }
        Ok(storage)
    }

    fn resolve_claim<'a>(&'a self, reference: &'a PvcReference) -> Result<(&'a PvcInfo, &'a VolumeSource), PvcProblem> {
        let claim = self.claims.get(&reference.key).or(reference.template.as_deref()).ok_or(PvcProblem::Missing)?;
        Ok((claim, self.find_source(claim)?))
    }

    fn find_source(&self, claim: &PvcInfo) -> Result<&VolumeSource, PvcProblem> {
        let source = match (&claim.volume, &claim.class) {
            (Some(volume), _) => self.volumes.get(volume).ok_or(PvcProblem::VolumeMissing),
            (None, Some(class)) => self.classes.get(class).ok_or(PvcProblem::NoClass),
            (None, None) => self.classes.values().find(|class| class.is_default).ok_or(PvcProblem::NoClass),
        };
        Ok(source?)
    }

    /// Whether a replacement pod can start on another node while the pod runs. An ephemeral volume is not shared with
    /// it.
    pub fn supports_multiple_nodes(&self, reference: &PvcReference) -> bool {
        reference.template.is_some() || self.claims.get(&reference.key).is_some_and(|claim| claim.is_multi_node)
    }

    pub fn get_driver<'a>(&'a self, reference: &'a PvcReference) -> Option<&'a str> {
        self.resolve_claim(reference).ok()?.1.driver.as_deref()
    }

    /// Returns the name of the PersistentVolume that the PVC with the key `claim` is bound to.
    pub fn get_volume_name(&self, claim: &str) -> Option<&Name> {
        self.claims.get(claim)?.volume.as_ref()
    }
}
