//! Turns each CapacityBuffer into virtual pending pods of the lowest priority. They exist only in the snapshot, where
//! they are planned like any others.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use kube::api::{ApiResource, GetParams};
use kube::core::{DynamicObject, Request, Resource};
use serde_json::{Value, json};

use crate::api::capacity_buffer::{ACTIVE_CAPACITY, CapacityBufferSpec};
use crate::api::conditions::ConditionStatus;
use crate::api::{CapacityBuffer, HasConditions, Resources};
use crate::cluster::{Name, Pod, PodInfo};
use crate::controllers::runtime::writes::ignore_not_found;
use crate::controllers::{Change, Context, Kind, RequeueAfter, State, run_controller};

const READY_FOR_PROVISIONING: &str = "ReadyForProvisioning";
const PROVISIONING: &str = "Provisioning";
const MAX_PODS: i64 = 10_000;

/// A condition's reason and message.
type ResolutionError = (&'static str, String);

/// What a buffer refers to.
struct TemplateSource {
    template: Value,
    generation: Option<i64>,
    /// Of a workload.
    replicas: Option<i64>,
}

pub async fn run(ctx: Arc<Context>) {
    let map_to_keys = |state: &State, change: &Change| match change.kind {
        Kind::Buffer => vec![change.key.to_owned()],
        Kind::Claim => state.buffers.keys().cloned().collect(),
        _ => Vec::new(),
    };
    run_controller(ctx, "buffers", map_to_keys, reconcile_buffer).await;
}

async fn reconcile_buffer(ctx: Arc<Context>, key: String) -> anyhow::Result<RequeueAfter> {
    let buffer = ctx.lock_state().await.buffers.get(&key).cloned();
    let Some(buffer) = buffer else {
        set_buffer_pods(&mut *ctx.lock_state().await, &key, None);
        return Ok(None);
    };
    let source = resolve_source(&ctx, &buffer).await?;
    let mut state = ctx.lock_state().await;
    let resolved = source.and_then(|source| {
        let pod = build_buffer_pod(&mut state, &key, &source.template)
            .map_err(|error| ("ResolutionFailed", format!("{error:#}")))?;
        let count = compute_pod_count(&buffer.spec, source.replicas, &pod.constraints().requests)?;
        Ok((pod, count, source.generation))
    });
    set_buffer_pods(&mut state, &key, resolved.as_ref().ok().map(|(pod, count, _)| (pod, *count)));
    let fits =
        |index| state.snapshot.get_assigned_node(&build_pod_key(&key, index)).is_some_and(|node| node.initialized);
    let provisioning = match &resolved {
        Err(_) => (ConditionStatus::False, "NotReadyForProvisioning"),
        Ok((_, 0, _)) => (ConditionStatus::False, "BufferEmpty"),
        Ok((_, count, _)) if (0..*count).all(fits) => (ConditionStatus::True, "FitsExistingCapacity"),
        Ok(_) => (ConditionStatus::False, "RequiresNewCapacity"),
    };
    drop(state);

    ctx.update_status(&*buffer, |buffer| {
        let now = Timestamp::now();
        match &resolved {
            Ok(_) => buffer.set_condition(READY_FOR_PROVISIONING, ConditionStatus::True, "Resolved", "", now),
            Err((reason, message)) => {
                buffer.set_condition(READY_FOR_PROVISIONING, ConditionStatus::False, reason, message, now)
            }
        };
        buffer.set_condition(PROVISIONING, provisioning.0, provisioning.1, "", now);
        let (status, resolved) = (buffer.status.get_or_insert_default(), resolved.as_ref().ok());
        status.replicas = resolved.and_then(|(_, count, _)| i32::try_from(*count).ok());
        status.pod_template_generation = resolved.and_then(|(.., generation)| *generation);
        status.pod_template_ref.clone_from(&buffer.spec.pod_template_ref);
        status.provisioning_strategy =
            Some(buffer.spec.provisioning_strategy.as_deref().unwrap_or(ACTIVE_CAPACITY).into());
    })
    .await?;
    Ok(Some(ctx.timings.replan))
}

/// The outer error is a failed request, which leaves the buffer unchanged.
async fn resolve_source(
    ctx: &Context,
    buffer: &CapacityBuffer,
) -> anyhow::Result<Result<TemplateSource, ResolutionError>> {
    let unresolved = |message: &str| Ok(Err(("ResolutionFailed", message.into())));
    if buffer.spec.provisioning_strategy.as_deref().is_some_and(|strategy| strategy != ACTIVE_CAPACITY) {
        return unresolved(&format!("the only strategy is {ACTIVE_CAPACITY}"));
    }
    let (resource, name, not_found_reason) = match (&buffer.spec.pod_template_ref, &buffer.spec.scalable_ref) {
        (Some(template), _) => {
            (ApiResource::erase::<k8s_openapi::api::core::v1::PodTemplate>(&()), &template.name, "PodTemplateNotFound")
        }
        (None, Some(workload)) => match (Kind::from_name(&workload.kind), workload.api_group.as_deref()) {
            (Some(kind @ (Kind::Deployment | Kind::StatefulSet | Kind::ReplicaSet)), None | Some("" | "apps")) => {
                (kind.resource(), &workload.name, "ScalableRefNotFound")
            }
            _ => return unresolved("scalableRef must name a Deployment, StatefulSet or ReplicaSet"),
        },
        (None, None) => return unresolved("set podTemplateRef or scalableRef"),
    };
    // The name becomes part of a URL.
    let is_valid_name =
        name.starts_with(char::is_alphanumeric) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    let collection = Request::new(DynamicObject::url_path(&resource, buffer.namespace().as_deref()));
    let response = if is_valid_name {
        ignore_not_found(ctx.send_request(collection.get(name, &GetParams::default())?).await)?
    } else {
        None
    };
    let Some(json) = response else {
        return Ok(Err((not_found_reason, format!("there is no {} {name}", resource.kind))));
    };
    let object: Value = serde_json::from_str(&json)?;
    Ok(Ok(TemplateSource {
        template: object.get("template").unwrap_or(&object["spec"]["template"]).clone(),
        generation: object.get("template").and(object["metadata"]["generation"].as_i64()),
        replicas: object["spec"]["replicas"].as_i64(),
    }))
}

/// The pod that the buffer reserves capacity for. It has no volumes, and is never bound.
fn build_buffer_pod(state: &mut State, buffer: &str, template: &Value) -> anyhow::Result<PodInfo> {
    let mut spec = template["spec"].as_object().cloned().unwrap_or_default();
    spec.retain(|field, _| !["volumes", "nodeName", "schedulingGates"].contains(&field.as_str()));
    spec.insert("priority".into(), i32::MIN.into());
    let (namespace, name) = buffer.split_once('/').unwrap_or_default();
    let metadata = json!({"name": name, "namespace": namespace, "labels": template["metadata"]["labels"]});
    let pod: Pod = serde_json::from_value(json!({"metadata": metadata, "spec": spec}))?;
    Ok(state.snapshot.build_pod_info(pod).into_buffer_pod())
}

fn compute_pod_count(
    spec: &CapacityBufferSpec,
    workload_replicas: Option<i64>,
    requests: &Resources,
) -> Result<i64, ResolutionError> {
    let percentage_count =
        spec.percentage.zip(workload_replicas).map(|(percent, replicas)| (i64::from(percent) * replicas + 99) / 100);
    let requested_count = spec.replicas.map(i64::from).max(percentage_count);
    let limited = spec.limits.iter().flatten().filter(|(name, _)| requests.get(name) > 0);
    let max_counts =
        limited.filter_map(|(name, limit)| Some(Resources::parse_amount(name, &limit.0).ok()? / requests.get(name)));
    match requested_count.into_iter().chain(max_counts).min() {
        Some(count @ ..=MAX_PODS) => Ok(count.max(0)),
        Some(count) => Err(("ResolutionFailed", format!("a buffer holds at most {MAX_PODS} pods, not {count}"))),
        None => {
            Err(("ResolutionFailed", "set replicas, percentage, or limits on a resource that the pod requests".into()))
        }
    }
}

/// No real pod has a colon in its name.
fn build_pod_key(buffer: &str, index: i64) -> Name {
    format!("{}:{index}", buffer.replacen('/', "/buffer:", 1)).into()
}

/// Sets the buffer's pods in the snapshot to `desired`: a pod and its number of copies, or none.
fn set_buffer_pods(state: &mut State, buffer: &str, desired: Option<(&PodInfo, i64)>) {
    for index in 0.. {
        let key = build_pod_key(buffer, index);
        let existing = state.snapshot.get_pod(&key);
        match desired.filter(|(_, count)| index < *count) {
            Some((pod, _)) if existing.is_some_and(|existing| existing.signature == pod.signature) => {}
            Some((pod, _)) => state.set_virtual_pod(&key, Some(PodInfo { key: key.clone(), ..pod.clone() })),
            None if existing.is_some() => state.set_virtual_pod(&key, None),
            None => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pod_count_is_the_larger_of_replicas_and_percentage_within_the_limits() {
        let count_pods = |spec: Value| {
            compute_pod_count(&serde_json::from_value(spec).unwrap(), Some(11), &Resources::new(500, 0, 1, 0)).ok()
        };
        assert_eq!(count_pods(json!({"replicas": 2, "percentage": 20})), Some(3));
        assert_eq!(count_pods(json!({"replicas": 9, "limits": {"cpu": "2200m", "memory": "1"}})), Some(4));
        assert_eq!(count_pods(json!({"limits": {"cpu": "1"}})), Some(2));
        assert_eq!(count_pods(json!({"limits": {"memory": "1Gi"}})), None);
        assert_eq!(count_pods(json!({"replicas": 2_000_000_000})), None);
    }
}
