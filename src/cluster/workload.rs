//! The desired state of Deployments, ReplicaSets, StatefulSets and Jobs, and the PodDisruptionBudgets of their pods.

use std::borrow::Cow;

use k8s_openapi::api::batch::v1::{PodFailurePolicy, PodFailurePolicyRule};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::ApiResource;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::pod::{or_default, slim_metadata};
use super::pod_info::get_controller;
use super::selector::Selector;
use super::{Name, Owner, get_object_key};

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Workload {
    /// The items of a list carry no kind: whoever lists them sets it.
    #[serde(default)]
    pub kind: String,
    #[serde(default, deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default, deserialize_with = "or_default")]
    spec: Spec,
    #[serde(default, deserialize_with = "or_default")]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    replicas: Option<u32>,
    parallelism: Option<u32>,
    completions: Option<u32>,
    backoff_limit: Option<u32>,
    backoff_limit_per_index: Option<u32>,
    pod_failure_policy: Option<PodFailurePolicy>,
    #[serde(alias = "suspend")]
    paused: Option<bool>,
    pod_management_policy: Option<String>,
    #[serde(alias = "strategy")]
    update_strategy: Option<UpdateStrategy>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct UpdateStrategy {
    #[serde(rename = "type")]
    kind: Option<String>,
    rolling_update: Option<RollingUpdate>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct RollingUpdate {
    partition: Option<u32>,
    #[serde(rename = "maxSurge")]
    max_surge: Option<IntOrString>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    replicas: Option<u32>,
    updated_replicas: Option<u32>,
    succeeded: Option<u32>,
    failed: Option<u32>,
    completion_time: Option<IgnoredAny>,
    conditions: Option<Vec<super::pod::PodCondition>>,
}

impl kube::Resource for Workload {
    type DynamicType = ApiResource;
    type Scope = kube::core::DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        (&resource.kind).into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        (&resource.group).into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        (&resource.version).into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        (&resource.plural).into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

/// The stored representation of a workload.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkloadInfo {
    /// The desired number of live pods.
    pub replicas: u32,
    /// Whether it creates missing pods without waiting for others to run, and nothing prevents their creation.
    pub creates_in_parallel: bool,
    /// A rollout is in progress, and has not passed its progress deadline.
    pub rolling_out: bool,
    /// How many more evicted pods it replaces without failing. `u32::MAX` for all but Jobs.
    pub remaining_retries: u32,
    /// It is annotated `dovetail.sh/surge: "true"`, and its update strategy allows two pods at once.
    pub allows_surge: bool,
    /// A ReplicaSet's Deployment.
    pub parent: Option<Owner>,
}

impl Workload {
    pub fn to_info(&self) -> WorkloadInfo {
        let Self { kind, metadata, spec, status } = self;
        let has_condition =
            |kind: &str| status.conditions.iter().flatten().any(|c| c.kind == kind && c.status == "True");
        let paused = spec.paused == Some(true);
        let replicas = match kind.as_str() {
            _ if metadata.deletion_timestamp.is_some() => 0,
            "Job" if paused || status.completion_time.is_some() || has_condition("Failed") => 0,
            "Job" => {
                let remaining_completions =
                    spec.completions.map(|total| total.saturating_sub(status.succeeded.unwrap_or(0)));
                spec.parallelism.unwrap_or(1).min(remaining_completions.unwrap_or(u32::MAX))
            }
            _ => spec.replicas.unwrap_or(1),
        };
        let is_manual_update = spec.update_strategy.as_ref().is_some_and(|strategy| {
            strategy.kind.as_deref() == Some("OnDelete")
                || strategy.rolling_update.as_ref().is_some_and(|update| update.partition > Some(0))
        });
        let forbids_surge = spec.update_strategy.as_ref().is_some_and(|strategy| {
            let max_surge = strategy.rolling_update.as_ref().and_then(|update| update.max_surge.as_ref());
            strategy.kind.as_deref() == Some("Recreate")
                || [IntOrString::Int(0), IntOrString::String("0%".into())].iter().any(|zero| max_surge == Some(zero))
        });
        let annotation = metadata.annotations.as_ref().and_then(|annotations| annotations.get("dovetail.sh/surge"));
        let is_past_deadline =
            status.conditions.iter().flatten().any(|c| c.reason.as_deref() == Some("ProgressDeadlineExceeded"));
        WorkloadInfo {
            replicas,
            remaining_retries: if kind == "Job" { self.count_remaining_retries() } else { u32::MAX },
            allows_surge: !forbids_surge && annotation.is_some_and(|value| value == "true"),
            creates_in_parallel: !(has_condition("ReplicaFailure") || self.is_finishing_work_queue())
                && (kind != "StatefulSet" || spec.pod_management_policy.as_deref() == Some("Parallel")),
            rolling_out: matches!(kind.as_str(), "Deployment" | "StatefulSet")
                && !(paused || is_manual_update || is_past_deadline)
                && status.updated_replicas.unwrap_or(0) < status.replicas.unwrap_or(0),
            parent: get_controller(metadata),
        }
    }

    /// A Job without `completions` creates no pod after its first success.
    fn is_finishing_work_queue(&self) -> bool {
        self.spec.completions.is_none() && self.status.succeeded > Some(0)
    }

    /// The Job controller counts an evicted pod as failed, unless a `podFailurePolicy` rule decides otherwise.
    fn count_remaining_retries(&self) -> u32 {
        const DEFAULT_BACKOFF_LIMIT: u32 = 6;
        let Self { spec, status, .. } = self;
        let mut rules = spec.pod_failure_policy.iter().flat_map(|policy| &policy.rules);
        match (rules.find(|rule| matches_eviction(rule)).map(|rule| rule.action.as_str()), spec.backoff_limit_per_index)
        {
            _ if self.is_finishing_work_queue() => 0,
            (Some("Ignore"), _) => u32::MAX,
            (Some("FailJob" | "FailIndex"), _) | (_, Some(0)) => 0,
            (_, per_index) => {
                let default_limit = if per_index.is_some() { u32::MAX } else { DEFAULT_BACKOFF_LIMIT };
                spec.backoff_limit.unwrap_or(default_limit).saturating_sub(status.failed.unwrap_or(0))
            }
        }
    }
}

/// Whether `rule` can apply to an evicted pod. An `Ignore` rule on exit codes is not certain to, so it does not match.
fn matches_eviction(rule: &PodFailurePolicyRule) -> bool {
    /// After SIGKILL and after SIGTERM.
    const EXIT_CODES: [i32; 2] = [137, 143];
    let mut exit_rules = rule.on_exit_codes.iter().filter(|_| rule.action != "Ignore");
    rule.on_pod_conditions.iter().flatten().any(|pattern| pattern.type_ == "DisruptionTarget")
        || exit_rules.any(|exit| EXIT_CODES.iter().any(|code| exit.values.contains(code) == (exit.operator == "In")))
}

/// The stored representation of a PodDisruptionBudget.
#[derive(Clone, Debug)]
pub struct PdbInfo {
    pub key: Name,
    pub selector: Selector,
    /// The number of evictions that it currently allows. `None` if it has no status, as in a manifest.
    pub disruptions_allowed: Option<i32>,
    /// Whether a pod that is not ready may be evicted regardless.
    pub allows_unready_eviction: bool,
    expected_pods: Option<i32>,
    min_available: Option<IntOrString>,
    max_unavailable: Option<IntOrString>,
}

impl PdbInfo {
    pub(super) fn new(budget: PodDisruptionBudget) -> Self {
        let spec = budget.spec.unwrap_or_default();
        let status = budget.status.as_ref();
        let is_healthy =
            status.is_some_and(|status| status.current_healthy >= status.desired_healthy && status.desired_healthy > 0);
        // The Eviction API rejects evictions while the status describes an older generation.
        let is_stale = status.is_some_and(|status| status.observed_generation < budget.metadata.generation);
        Self {
            key: get_object_key(&budget.metadata),
            selector: Selector::new(spec.selector.as_ref()),
            disruptions_allowed: status.map(|status| if is_stale { 0 } else { status.disruptions_allowed }),
            allows_unready_eviction: is_healthy || spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow"),
            expected_pods: status.map(|status| status.expected_pods),
            min_available: spec.min_available,
            max_unavailable: spec.max_unavailable,
        }
    }

    /// Whether it would allow no eviction even with every pod healthy. `replicas` is used if it has no status.
    pub fn never_allows_eviction(&self, replicas: u32) -> bool {
        let pod_count = self.expected_pods.map_or(replicas.into(), i64::from).max(1);
        let to_pod_count = |amount: &IntOrString| match amount {
            IntOrString::Int(count) => i64::from(*count),
            IntOrString::String(text) => {
                (text.trim_end_matches('%').parse::<u8>().map_or(0, i64::from) * pod_count + 99) / 100
            }
        };
        self.max_unavailable.as_ref().is_some_and(|max| to_pod_count(max) == 0)
            || self.min_available.as_ref().is_some_and(|min| to_pod_count(min) >= pod_count)
    }
}
