//! The stored representation of a pod.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::SURGED_FROM;
use super::constraints::{ConstraintsInput, NodeRules, Owner, PodSignature, SchedulingConstraints};
use super::node_groups::ScaleDownTraits;
use super::pod::{Pod, PodSpec, PodStatus};
use super::selector::{NO_LABELS, NODE_NAME, Toleration};
use super::shared::{Interner, Shared};
use super::shares::Shares;
use super::storage::{PvcInfo, PvcReference};
use super::{Name, get_namespace, get_object_key};
use crate::api::{Labels, Taint, duration, labels};

const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

#[derive(Clone, Debug)]
pub struct PodInfo {
    /// `namespace/name`.
    pub key: Name,
    pub uid: Option<Box<str>>,
    pub origin: PodOrigin,
    pub signature: Shared<PodSignature>,
    pub node: Option<Name>,
    /// The node on which kube-scheduler is preempting other pods for it.
    pub nominated_node: Option<Name>,
    pub claims: Box<[PvcReference]>,
    pub phase: Phase,
    pub ready: bool,
    /// When `ready` last changed. `Timestamp::MIN` if the pod has no timestamps.
    pub readiness_changed: Timestamp,
    /// Its `restartPolicy` is not `Always`, or it belongs to a Job.
    pub runs_to_completion: bool,
    /// kube-scheduler has marked it unschedulable, or it comes from a manifest and has no status.
    pub unschedulable: bool,
    pub gated: bool,
    /// Dovetail knows all the predicates that kube-scheduler would apply to it.
    pub bindable: bool,
    /// Its priority class is `system-cluster-critical` or `system-node-critical`.
    pub critical: bool,
    pub created: Option<Timestamp>,
    pub started: Option<Timestamp>,
    /// Its deletion timestamp: the end of its grace period.
    pub deleted: Option<Timestamp>,
    pub grace_period: SignedDuration,
    pub protection: Protection,
    pub traits: ScaleDownTraits,
    pub shares: Shares,
    /// The ReplicaSet that it was detached from, so that a replacement pod starts.
    pub surged_from: Option<Name>,
    /// It is scheduled by Fargate, which creates a dedicated node for it.
    pub on_fargate: bool,
    pub deletion_cost: i32,
}

/// Whether a pod is an API object, or a virtual pod that only reserves capacity in the snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodOrigin {
    Real,
    /// One replica of a CapacityBuffer.
    Buffer,
    /// Represents an evicted pod's replacement until its controller creates that.
    Placeholder,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Pending,
    Running,
    Succeeded,
    Failed,
}

/// The parsed value of a pod's do-not-disrupt annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    None,
    /// The value is neither `true` nor a positive duration, and protects nothing.
    Invalid,
    For(SignedDuration),
    Always,
}

impl PodInfo {
    pub(super) fn new(pod: Pod, signatures: &mut SignatureInterner) -> Self {
        let Pod { mut metadata, spec, status } = pod;
        let labels = metadata.labels.take().unwrap_or_default();
        let annotations = metadata.annotations.as_ref().unwrap_or(&NO_LABELS);
        let non_empty = |name: &Option<String>| name.as_deref().filter(|name| !name.is_empty()).map(Name::from);
        let gated = spec.scheduling_gates.as_ref().is_some_and(|gates| !gates.is_empty());
        let signature = signatures.intern(get_namespace(&metadata), labels, get_controller(&metadata), &spec, &status);
        Self {
            key: get_object_key(&metadata),
            origin: PodOrigin::Real,
            node: non_empty(&spec.node_name),
            nominated_node: non_empty(&status.nominated_node_name),
            claims: list_pvc_references(&metadata, &spec),
            phase: match status.phase.as_deref() {
                Some("Running" | "Unknown") => Phase::Running,
                Some("Succeeded") => Phase::Succeeded,
                Some("Failed") => Phase::Failed,
                _ => Phase::Pending,
            },
            ready: status.get_condition("Ready").is_some_and(|ready| ready.status == "True"),
            readiness_changed: status
                .get_condition("Ready")
                .and_then(|ready| ready.last_transition_time)
                .or(metadata.creation_timestamp.as_ref().map(|time| time.0))
                .unwrap_or(Timestamp::MIN),
            runs_to_completion: matches!(spec.restart_policy.as_deref(), Some("Never" | "OnFailure"))
                || signature.is_owned_by("Job"),
            unschedulable: status.phase.is_none() || status.has_reason("PodScheduled", "Unschedulable"),
            gated,
            bindable: matches!(spec.scheduler_name.as_deref(), None | Some("" | "default-scheduler"))
                && !(gated || spec.has_unknown_fields || signature.constraints.has_resource_claims)
                && !spec.volumes.iter().any(|volume| volume.is_inline_disk()),
            critical: matches!(
                spec.priority_class_name.as_deref(),
                Some("system-cluster-critical" | "system-node-critical")
            ),
            created: metadata.creation_timestamp.map(|time| time.0),
            started: status.start_time,
            deleted: metadata.deletion_timestamp.map(|time| time.0),
            grace_period: SignedDuration::from_secs(
                spec.termination_grace_period_seconds.unwrap_or(30).clamp(0, i32::MAX.into()),
            ),
            protection: match annotations.get(labels::DO_NOT_DISRUPT).map(String::as_str) {
                None => Protection::None,
                Some("true") => Protection::Always,
                Some(text) => duration::parse(text)
                    .filter(|period| period.is_positive())
                    .map_or(Protection::Invalid, Protection::For),
            },
            traits: ScaleDownTraits::new(annotations, &spec),
            shares: Shares::new(annotations),
            surged_from: annotations
                .get(SURGED_FROM)
                .filter(|_| signature.owner.is_none())
                .and_then(|text| Some(text.split_once('/')?.0.into())),
            on_fargate: spec.scheduler_name.as_deref() == Some("fargate-scheduler"),
            deletion_cost: annotations.get(DELETION_COST).and_then(|text| text.parse().ok()).unwrap_or_default(),
            uid: metadata.uid.map(Into::into),
            signature,
        }
    }

    pub fn namespace(&self) -> &str {
        &self.signature.namespace
    }

    pub fn name(&self) -> &str {
        &self.key[self.namespace().len() + 1..]
    }

    pub fn constraints(&self) -> &SchedulingConstraints {
        &self.signature.constraints
    }

    pub fn owner(&self) -> Option<&Owner> {
        self.signature.owner.as_ref()
    }

    pub fn tolerates_taint(&self, taint: &Taint) -> bool {
        self.constraints().node_rules.tolerates_taint(taint)
    }

    pub fn is_daemon(&self) -> bool {
        self.signature.is_owned_by("DaemonSet")
    }

    /// Whether it serves only its own node: a DaemonSet's pod, or one annotated as such, like Mountpoint for S3's.
    pub fn is_node_agent(&self) -> bool {
        self.is_daemon() || self.traits.acts_as_daemon
    }

    pub fn is_real(&self) -> bool {
        self.origin == PodOrigin::Real
    }

    pub fn is_buffer(&self) -> bool {
        self.origin == PodOrigin::Buffer
    }

    /// The buffer pod that reserves capacity for a pod like this one.
    pub fn into_buffer_pod(self) -> Self {
        Self { origin: PodOrigin::Buffer, bindable: false, ..self }
    }

    /// Returns the placeholder for this pod's replacement.
    pub fn to_placeholder(&self, key: Name) -> Self {
        let (origin, phase) = (PodOrigin::Placeholder, Phase::Pending);
        Self { key, uid: None, origin, node: None, phase, ready: false, bindable: false, ..self.clone() }
    }

    pub fn is_mirror(&self) -> bool {
        self.signature.is_owned_by("Node")
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Succeeded | Phase::Failed)
    }

    /// Whether it is neither finished nor terminating.
    pub fn is_live(&self) -> bool {
        !self.is_finished() && self.deleted.is_none()
    }

    /// Whether it would need another node if its node were removed. A terminating pod of a StatefulSet does, because it
    /// is recreated only after it is gone.
    pub fn is_reschedulable(&self) -> bool {
        let is_recreated = self.deleted.is_none() || self.signature.is_owned_by("StatefulSet");
        is_recreated
            && !(self.is_finished()
                || self.is_node_agent()
                || self.is_mirror()
                || self.on_fargate
                || self.surged_from.is_some())
    }

    /// Returns the node whose resources it uses: the one that it is bound to or nominated for.
    pub fn get_occupied_node(&self) -> Option<&Name> {
        self.node.as_ref().or(self.nominated_node.as_ref()).filter(|_| !self.is_finished())
    }

    /// Returns when its do-not-disrupt annotation expires, if that still applies at `now`. `Timestamp::MAX` means
    /// never.
    pub fn get_protection_end(&self, now: Timestamp) -> Option<Timestamp> {
        let end = match (self.protection, self.started) {
            (Protection::None | Protection::Invalid, _) => return None,
            (Protection::For(period), Some(started)) => started.checked_add(period).unwrap_or(Timestamp::MAX),
            (Protection::For(_), None) | (Protection::Always, _) => Timestamp::MAX,
        };
        (self.is_live() && end > now).then_some(end)
    }
}

pub(super) fn get_controller(metadata: &ObjectMeta) -> Option<Owner> {
    let owners = metadata.owner_references.as_deref()?;
    let owner = owners.iter().find(|owner| owner.controller == Some(true) || owner.kind == "DaemonSet")?;
    Some(Owner { namespace: get_namespace(metadata).into(), kind: (*owner.kind).into(), name: (*owner.name).into() })
}

fn list_pvc_references(metadata: &ObjectMeta, spec: &PodSpec) -> Box<[PvcReference]> {
    let namespace = get_namespace(metadata);
    let claims = spec.volumes.iter().filter_map(|volume| {
        if let Some(source) = &volume.persistent_volume_claim {
            return Some(PvcReference { key: format!("{namespace}/{}", source.claim_name).into(), template: None });
        }
        let template = volume.ephemeral.as_ref()?.volume_claim_template.as_ref()?;
        let template = Some(Arc::new(PvcInfo::from_spec(&template.spec)));
        Some(PvcReference { key: format!("{}-{}", get_object_key(metadata), volume.name).into(), template })
    });
    claims.collect()
}

/// Interns pod signatures, scheduling constraints and node rules.
#[derive(Clone, Default)]
pub(super) struct SignatureInterner {
    signatures: Interner<PodSignature>,
    constraints: Interner<SchedulingConstraints>,
    rules: Interner<NodeRules>,
}

impl SignatureInterner {
    pub fn intern(
        &mut self,
        namespace: &str,
        labels: Labels,
        owner: Option<Owner>,
        spec: &PodSpec,
        status: &PodStatus,
    ) -> Shared<PodSignature> {
        let source = ConstraintsInput { namespace, labels: &labels, spec, status };
        let mut rules = source.build_node_rules();
        if owner.as_ref().is_some_and(|owner| &*owner.kind == "DaemonSet") {
            apply_daemon_set_defaults(&mut rules);
        }
        let constraints = self.constraints.intern(source.build_constraints(rules, &mut self.rules));
        let namespace = owner.as_ref().map_or_else(|| namespace.into(), |owner| owner.namespace.clone());
        self.signatures.intern(PodSignature { constraints, namespace, labels, owner })
    }

    pub fn intern_with_constraints(
        &mut self,
        signature: &PodSignature,
        constraints: SchedulingConstraints,
    ) -> Shared<PodSignature> {
        self.signatures.intern(PodSignature { constraints: self.constraints.intern(constraints), ..signature.clone() })
    }
}

/// Adds the tolerations that Kubernetes gives every DaemonSet pod, and removes the affinity to a single node, which
/// would give each pod distinct constraints.
fn apply_daemon_set_defaults(rules: &mut NodeRules) {
    rules.required.retain(|terms| !matches!(&terms.0[..], [term] if term.len() == 1 && term[0].key == NODE_NAME));
    let states = ["not-ready", "unreachable", "disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"];
    rules.tolerations.extend(states.map(|state| Toleration::from_key(&format!("node.kubernetes.io/{state}"))));
}
