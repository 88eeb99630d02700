//! Maintains each NodePool's status: whether it can launch, and what it has launched.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

use kube::ResourceExt;
use tokio::sync::Mutex;

use crate::api::conditions::{
    BUDGETS_READABLE, ConditionStatus, NODE_CLASS_READY, NODE_REGISTRATION_HEALTHY, READY, TYPES_AVAILABLE,
    VALIDATION_SUCCEEDED,
};
use crate::api::{HasConditions, NodePool, Quantities, Resources, hash};
use crate::catalog::NodeClass;
use crate::cluster::NODES;
use crate::controllers::actions::unknown_fields::{read_unknown_fields, report_unhonoured_fields};
use crate::controllers::state::registration_history::RegistrationHistory;
use crate::controllers::{Change, Context, Kind, RequeueAfter, State, run_controller};

/// In a burst the totals change with every claim; they are written at most this often.
const MIN_WRITE_INTERVAL: Duration = Duration::from_millis(500);

/// By pool name: the uid and generation that were read, and the notes on their unknown fields.
type UnknownFieldCache = Arc<Mutex<HashMap<String, ((Option<String>, Option<i64>), Vec<String>)>>>;

pub async fn run(ctx: Arc<Context>) {
    let map_to_keys = |state: &State, change: &Change| match change.kind {
        Kind::Class | Kind::AutoClass => state.pools.keys().cloned().collect(),
        Kind::Pool | Kind::Claim | Kind::Node => Vec::from_iter(change.pool.map(str::to_owned)),
        _ => Vec::new(),
    };
    let unknown_fields = UnknownFieldCache::default();
    run_controller(ctx, "pool_status", map_to_keys, move |ctx, name| {
        reconcile_pool_status(ctx, name, unknown_fields.clone())
    })
    .await;
}

async fn reconcile_pool_status(
    ctx: Arc<Context>,
    name: String,
    unknown_fields: UnknownFieldCache,
) -> anyhow::Result<RequeueAfter> {
    let mut state = ctx.lock_state().await;
    let Some(pool) = state.pools.get(&name).cloned() else {
        unknown_fields.lock().await.remove(&name);
        return Ok(None);
    };
    let class = state.get_class(&pool.spec.template.spec.node_class_ref).cloned();
    if is_edited(&pool, class.as_deref()) {
        state.registrations.remove(&name);
    }
    let registrations = state.registrations.get(&name).cloned().unwrap_or_default();
    let usage = state.snapshot.compute_pool_usage(&name);
    let no_offerings_reason = state.snapshot.explain_no_offerings(&pool);
    drop(state);

    let pool = annotate_drift_hash(&ctx, &pool).await?;
    if let Some(cause) = &no_offerings_reason {
        ctx.events.publish_warning(&pool, NO_COMPATIBLE_TYPES, format!("The pool can launch nothing: {cause}"));
    }
    let generation = pool.metadata.generation;
    let field_notes = get_field_notes(&ctx, &pool, &unknown_fields).await?;
    let edit = |pool: &mut NodePool| {
        // A concurrent edit must get its hash before its generation is marked as observed.
        if pool.metadata.generation != generation {
            return;
        }
        match &no_offerings_reason {
            Some(cause) => pool.set_condition(
                TYPES_AVAILABLE,
                ConditionStatus::False,
                NO_COMPATIBLE_TYPES,
                &cause.to_string(),
                Timestamp::now(),
            ),
            None => pool.remove_condition(TYPES_AVAILABLE),
        };
        report_unhonoured_fields(pool, &field_notes, Timestamp::now());
        set_conditions(
            pool,
            class.as_deref(),
            &registrations,
            ctx.settings.feature_gates.static_capacity,
            Timestamp::now(),
        );
        let status = pool.status.get_or_insert_default();
        status.resources = build_status_resources(&usage);
        status.nodes = usage.get(NODES);
        status.node_class_observed_generation = class.as_ref().and_then(|class| class.metadata.generation);
    };
    if ctx
        .update_status(&pool, edit)
        .await?
        .status
        .is_some_and(|status| pool.status.as_ref().is_some_and(|before| before.nodes != status.nodes))
    {
        tokio::time::sleep(MIN_WRITE_INTERVAL).await;
    }
    Ok(None)
}

async fn get_field_notes(ctx: &Context, pool: &NodePool, cache: &UnknownFieldCache) -> anyhow::Result<Vec<String>> {
    let version = (pool.uid(), pool.metadata.generation);
    if let Some((_, notes)) = cache.lock().await.get(&pool.name_any()).filter(|(cached, _)| *cached == version) {
        return Ok(notes.clone());
    }
    let notes = read_unknown_fields(ctx, pool).await?;
    notes.iter().for_each(|note| ctx.events.publish_warning(pool, "FieldsNotHonoured", note));
    cache.lock().await.insert(pool.name_any(), (version, notes.clone()));
    Ok(notes)
}

async fn annotate_drift_hash(ctx: &Context, pool: &NodePool) -> anyhow::Result<NodePool> {
    if pool.get_drift_hash() != hash::hash_node_pool(pool) {
        ctx.events.publish_warning(pool, "HashMismatch", hash::MISMATCH_MESSAGE);
    }
    ctx.update_object(pool, |pool| {
        let annotations = hash::POOL.build_annotations(pool.get_drift_hash());
        pool.annotations_mut().extend(annotations);
    })
    .await
}

const NO_COMPATIBLE_TYPES: &str = "NoCompatibleInstanceTypes";

fn build_status_resources(usage: &Resources) -> Quantities {
    let always_reported = [Resources::CPU, Resources::MEMORY, Resources::PODS, Resources::STORAGE, NODES];
    always_reported.into_iter().map(|name| (name.into(), Quantity("0".into()))).chain(usage.to_quantities()).collect()
}

/// Whether `pool` or `class` has changed since the condition `NodeRegistrationHealthy` was last set.
fn is_edited(pool: &NodePool, class: Option<&NodeClass>) -> bool {
    let observed_class_generation = pool.status.as_ref().and_then(|status| status.node_class_observed_generation);
    pool.get_condition(NODE_REGISTRATION_HEALTHY)
        .is_none_or(|condition| condition.observed_generation != pool.metadata.generation)
        || observed_class_generation != class.and_then(|class| class.metadata.generation)
}

fn set_conditions(
    pool: &mut NodePool,
    class: Option<&NodeClass>,
    registrations: &RegistrationHistory,
    serves_static: bool,
    now: Timestamp,
) {
    match registrations.compute_health() {
        Some(Ok(())) => pool.set_true(NODE_REGISTRATION_HEALTHY, now),
        Some(Err(reason)) => pool.set_condition(
            NODE_REGISTRATION_HEALTHY,
            ConditionStatus::False,
            reason,
            "nodes do not join in time",
            now,
        ),
        None if is_edited(pool, class) => {
            pool.set_condition(NODE_REGISTRATION_HEALTHY, ConditionStatus::Unknown, "AwaitingReconciliation", "", now)
        }
        None => false,
    };
    let feature_gate_error = || Err("replicas needs the feature gate StaticCapacity=true".to_owned());
    match if pool.spec.replicas.is_some() && !serves_static {
        feature_gate_error()
    } else {
        pool.validate().map_err(|cause| cause.to_string())
    } {
        Ok(()) => pool.set_true(VALIDATION_SUCCEEDED, now),
        Err(cause) => {
            pool.set_condition(VALIDATION_SUCCEEDED, ConditionStatus::False, "NodePoolValidationFailed", &cause, now)
        }
    };
    match crate::planner::disruption::find_unreadable_budget(pool, now) {
        Some(cause) => pool.set_condition(
            BUDGETS_READABLE,
            ConditionStatus::False,
            "UnreadableBudget",
            &format!("{cause}, so nothing is disrupted"),
            now,
        ),
        None => pool.remove_condition(BUDGETS_READABLE),
    };

    let class_ref = &pool.spec.template.spec.node_class_ref;
    let class_description = format!("{} {}", class_ref.kind, class_ref.name);
    let ready = class.and_then(|class| class.status.conditions.iter().find(|condition| condition.type_ == READY));
    let (reason, message) = match (class, ready) {
        (None, _) => ("NodeClassNotFound", format!("there is no {class_description}")),
        (Some(class), _) if class.metadata.deletion_timestamp.is_some() => {
            ("NodeClassTerminating", format!("{class_description} is being deleted"))
        }
        (_, Some(ready)) if ready.status == "True" => {
            pool.set_true(NODE_CLASS_READY, now);
            return;
        }
        (_, Some(ready)) if ready.status == "False" => {
            (ready.reason.as_str(), format!("{class_description}: {}", ready.message))
        }
        _ => ("NodeClassReadinessUnknown", format!("{class_description} has not been checked yet")),
    };
    pool.set_condition(NODE_CLASS_READY, ConditionStatus::False, reason, &message, now);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_timeouts_in_the_last_four_are_unhealthy() {
        let mut registrations = RegistrationHistory::default();
        let health = [Some("Late"), None, Some("Late"), None, None].map(|failure| {
            registrations.record_result(failure);
            registrations.compute_health().map(|health| health.is_ok())
        });
        assert_eq!(health, [None, Some(true), Some(false), Some(false), Some(true)]);
    }
}
