//! NodePool: which nodes may be launched, how many, and when they may be disrupted.

use std::collections::BTreeSet;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::conditions::{NODE_CLASS_READY, VALIDATION_SUCCEEDED};
use super::node_claim::default_expiry;
use super::schema::{self, Rule};
use super::{
    Condition, Duration, HasConditions, Labels, NodeClassRef, Operator, Quantities, Requirement, Taint, labels,
};

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "karpenter.sh", version = "v1", kind = "NodePool", category = "karpenter")]
#[kube(status = "NodePoolStatus", derive = "PartialEq", doc = "A kind of node that may be launched for pending pods.")]
#[kube(scale(spec_replicas_path = ".spec.replicas", status_replicas_path = ".status.nodes"))]
#[kube(
    printcolumn(name = "NodeClass", type_ = "string", json_path = ".spec.template.spec.nodeClassRef.name"),
    printcolumn(name = "Nodes", type_ = "string", json_path = ".status.nodes"),
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Weight", type_ = "integer", priority = 1, json_path = ".spec.weight"),
    printcolumn(name = "CPU", type_ = "string", priority = 1, json_path = ".status.resources.cpu"),
    printcolumn(name = "Memory", type_ = "string", priority = 1, json_path = ".status.resources.memory")
)]
#[schemars(
    transform = Rule("has(self.replicas) == has(oldSelf.replicas)", "replicas cannot be added to or removed from a pool"),
    transform = Rule("!has(self.replicas) || !has(self.weight)", "a pool with replicas cannot have a weight"),
    transform = Rule(
        "!has(self.replicas) || !has(self.limits) || size(self.limits) == ('nodes' in self.limits ? 1 : 0)",
        "a pool with replicas can have no limit but limits.nodes"
    )
)]
pub struct NodePoolSpec {
    pub template: Template,
    #[serde(default)]
    #[schemars(extend("default" = {"consolidateAfter": "0s"}))]
    pub disruption: Disruption,
    /// The most capacity that the pool's nodes may have together. The key `nodes` limits their number.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::constrain_quantities)]
    pub limits: Option<Quantities>,
    /// Pools with a higher weight are tried first.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 100))]
    pub weight: Option<i32>,
    /// Makes the pool static: it keeps this many nodes, whatever pods there are.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub replicas: Option<i64>,
}

/// What the pool's NodeClaims are made from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Template {
    #[serde(default, skip_serializing_if = "TemplateMetadata::is_absent")]
    pub metadata: TemplateMetadata,
    pub spec: TemplateSpec,
}

/// Labels and annotations for the pool's claims and nodes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateMetadata {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::constrain_pool_labels)]
    pub labels: Option<Labels>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub annotations: Option<Labels>,
}

impl TemplateMetadata {
    pub fn is_absent(&self) -> bool {
        self.labels.is_none() && self.annotations.is_none()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TemplateSpec {
    #[schemars(transform = Rule(
        "self.group == oldSelf.group && self.kind == oldSelf.kind",
        "the group and kind of nodeClassRef cannot be changed"
    ))]
    pub node_class_ref: NodeClassRef,
    /// Constraints on the nodes' labels, and so on their types, zones and capacity types.
    #[schemars(
        transform = schema::constrain_requirements,
        transform = Rule("self.all(r, r.key != 'karpenter.sh/nodepool')", "the label karpenter.sh/nodepool is reserved")
    )]
    pub requirements: Vec<Requirement>,
    /// Taints that the nodes keep.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::constrain_taints)]
    pub taints: Option<Vec<Taint>>,
    /// Taints that something else removes once a node is set up. Pods need not tolerate them.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(transform = schema::constrain_taints)]
    pub startup_taints: Option<Vec<Taint>>,
    /// The age at which a node is removed, or Never.
    #[serde(default = "default_expiry")]
    #[schemars(regex(pattern = schema::DURATION_OR_NEVER))]
    pub expire_after: Duration,
    /// The longest that a drain may take before the remaining pods are deleted. Without it there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = schema::DURATION))]
    pub termination_grace_period: Option<Duration>,
}

impl Default for TemplateSpec {
    fn default() -> Self {
        Self {
            node_class_ref: NodeClassRef::default(),
            requirements: Vec::new(),
            taints: None,
            startup_taints: None,
            expire_after: default_expiry(),
            termination_grace_period: None,
        }
    }
}

/// When nodes may be removed or replaced by choice.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Disruption {
    #[serde(default)]
    pub consolidation_policy: ConsolidationPolicy,
    /// How long a node's pods must have been unchanged before it is consolidated, or Never.
    #[serde(default = "at_once")]
    #[schemars(!default, regex(pattern = schema::DURATION_OR_NEVER))]
    pub consolidate_after: Duration,
    /// Limits on how many nodes are disrupted at once. The smallest that is active applies.
    #[serde(default = "default_budgets")]
    #[schemars(
        length(max = 50),
        transform = Rule("self.all(b, has(b.schedule) == has(b.duration))", "schedule and duration go together")
    )]
    pub budgets: Vec<Budget>,
}

fn at_once() -> Duration {
    Duration::from_secs(0)
}

fn default_budgets() -> Vec<Budget> {
    vec![Budget { nodes: a_tenth(), reasons: None, schedule: None, duration: None }]
}

fn a_tenth() -> String {
    "10%".into()
}

impl Default for Disruption {
    fn default() -> Self {
        Self { consolidation_policy: Default::default(), consolidate_after: at_once(), budgets: default_budgets() }
    }
}

/// Which nodes consolidation considers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ConsolidationPolicy {
    WhenEmpty,
    #[default]
    WhenEmptyOrUnderutilized,
    Balanced,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Budget {
    /// A number of nodes, or a percentage of the pool's.
    #[serde(default = "a_tenth")]
    #[schemars(regex(pattern = "^((100|[0-9]{1,2})%|[0-9]+)$"))]
    pub nodes: String,
    /// The reasons that the budget covers. Without the list it covers all.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 50), extend("x-kubernetes-list-type" = "set"))]
    pub reasons: Option<Vec<DisruptionReason>>,
    /// When the budget becomes active: five cron fields, in UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^@(annually|yearly|monthly|weekly|daily|midnight|hourly)|(.+\s){4}.+$"))]
    pub schedule: Option<String>,
    /// How long it then stays active, in hours and minutes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^([0-9]+[hm]|[0-9]+h[0-9]+m)(0s)?$"))]
    pub duration: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
pub enum DisruptionReason {
    Underutilized,
    Empty,
    Drifted,
}

impl DisruptionReason {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Underutilized => "Underutilized",
            Self::Empty => "Empty",
            Self::Drifted => "Drifted",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodePoolStatus {
    /// The capacity of the pool's nodes together.
    #[serde(default, skip_serializing_if = "Quantities::is_empty")]
    #[schemars(transform = schema::constrain_quantities)]
    pub resources: Quantities,
    #[serde(default)]
    pub nodes: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_class_observed_generation: Option<i64>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(transform = schema::constrain_conditions)]
    pub conditions: Vec<Condition>,
}

/// A validation error that the schema cannot express.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidPool {
    #[error("the taint {key}:{effect} appears twice in taints and startupTaints")]
    RepeatedTaint { key: String, effect: String },
    #[error("the requirement on {key} needs {needed} of the values {}", known.join(", "))]
    UnknownValues { key: String, needed: usize, known: &'static [&'static str] },
    #[error("{0:?} in the template is not a valid label")]
    InvalidLabel(String),
}

impl NodePool {
    pub fn get_node_limit(&self) -> i64 {
        let limit = self.spec.limits.as_ref().and_then(|limits| limits.get("nodes"));
        limit.and_then(|limit| super::Resources::parse_amount("nodes", &limit.0).ok()).unwrap_or(i64::MAX)
    }

    pub fn validate(&self) -> Result<(), InvalidPool> {
        let Template { metadata, spec } = &self.spec.template;
        let mut seen = BTreeSet::new();
        let mut taints = spec.taints.iter().chain(&spec.startup_taints).flatten();
        if let Some(taint) = taints.find(|taint| !seen.insert((&taint.key, &taint.effect))) {
            return Err(InvalidPool::RepeatedTaint { key: taint.key.clone(), effect: taint.effect.clone() });
        }
        let keys = metadata.labels.iter().flat_map(Labels::keys).chain(spec.requirements.iter().map(|r| &r.key));
        let values = spec.requirements.iter().flat_map(Requirement::values);
        let mut invalid = keys.filter(|key| !is_label_key(key)).chain(values.filter(|value| !is_label_value(value)));
        if let Some(text) = invalid.next() {
            return Err(InvalidPool::InvalidLabel(text.clone()));
        }
        for requirement in spec.requirements.iter().filter(|requirement| requirement.operator == Operator::In) {
            let known: &[&str] = match requirement.key.as_str() {
                labels::CAPACITY_TYPE => &["on-demand", "spot", "reserved"],
                labels::TENANCY => &["default", "dedicated"],
                _ => continue,
            };
            let needed = requirement.min_values.unwrap_or(1).max(1) as usize;
            if known.iter().filter(|value| requirement.matches_value(Some(value))).count() < needed {
                return Err(InvalidPool::UnknownValues { key: requirement.key.clone(), needed, known });
            }
        }
        Ok(())
    }
}

fn is_label_value(text: &str) -> bool {
    let punctuation = ['-', '_', '.'];
    text.len() <= 63
        && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(&c))
        && text.trim_matches(punctuation) == text
}

fn is_label_key(key: &str) -> bool {
    let (domain, name) = key.split_once('/').unwrap_or(("none", key));
    let is_part = |part: &str| !part.is_empty() && is_label_value(part);
    is_part(name) && domain.split('.').all(is_part) && !domain.contains(|c: char| c == '_' || c.is_uppercase())
}

impl HasConditions for NodePool {
    const READY_DEPENDENCIES: &[&str] = &[VALIDATION_SUCCEEDED, NODE_CLASS_READY];

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    fn conditions_mut(&mut self) -> &mut Vec<Condition> {
        &mut self.status.get_or_insert_default().conditions
    }
}
