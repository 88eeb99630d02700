//! Launches exactly one instance for each claim.
//!
//! The client token of a CreateFleet call is stored on the claim before the call. A reconcile that finds a token looks
//! up the instance by its tag, and otherwise retries with that token. A claim gets a second token only after EC2 has
//! confirmed that the first launched nothing, so no crash, lost response or stale read can cause a second instance.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use tokio::sync::Mutex;
use tracing::info;

use super::subnets::{SubnetAllocator, count_addresses};
use crate::api::conditions::{ConditionStatus, LAUNCHED};
use crate::api::{ClassKind, HasConditions, Labels, NodeClaim, hash, labels};
use crate::aws::{Aws, Error, FleetCandidate, FleetError, FleetResult, Instance};
use crate::catalog::NodeClass;
use crate::cluster::OfferingIndex;
use crate::controllers::actions::class_health::{self, FailureAction};
use crate::controllers::actions::fleet_request::{self, ErrorScope};
use crate::controllers::state::class_backoff::FailureCause;
use crate::controllers::state::{changes, nodes};
use crate::controllers::{Context, Kind, RequeueAfter, run_controller};
use crate::{metrics, planner};

pub async fn run(ctx: Arc<Context>) {
    let allocator = Arc::new(Mutex::new(SubnetAllocator::default()));
    run_controller(ctx, "launch", changes::build_kind_mapper(Kind::Claim), move |ctx, name| {
        reconcile_launch(ctx, name, allocator.clone())
    })
    .await;
}

async fn find_unlaunched_claim(ctx: &Context, name: &str) -> Option<Arc<NodeClaim>> {
    let is_waiting =
        |claim: &&Arc<NodeClaim>| claim.provider_id().is_none() && nodes::get_deletion_time(&***claim).is_none();
    ctx.lock_state().await.claims.get(name).filter(is_waiting).cloned()
}

/// Returns the client token of a CreateFleet call that may have launched an instance.
fn get_pending_token(claim: &NodeClaim) -> Option<&str> {
    claim.get_annotation(Aws::ATTEMPT_ANNOTATION).filter(|token| !token.ends_with(Aws::REJECTED_SUFFIX))
}

async fn reconcile_launch(
    ctx: Arc<Context>,
    name: String,
    allocator: Arc<Mutex<SubnetAllocator>>,
) -> anyhow::Result<RequeueAfter> {
    let Some(claim) = find_unlaunched_claim(&ctx, &name).await else { return Ok(None) };
    if let Some(token) = get_pending_token(&claim) {
        if let Some(instance) = ctx.aws.list_launched_instances(&claim).await?.first() {
            return record_launch(&ctx, &claim, instance).await.map(|()| None);
        }
        if !token.starts_with(&claim.uid().unwrap_or_default()) {
            // The claim was restored from a backup, and its status may be restored next.
            return reject_restored_token(&ctx, &claim).await;
        }
    }
    ctx.aws.wait_for_launch_token().await;
    let Some(claim) = find_unlaunched_claim(&ctx, &name).await else { return Ok(None) };
    let (state, now) = (ctx.lock_state().await, Timestamp::now());
    let class = state.get_class(&claim.spec.node_class_ref).cloned();
    let is_backed_off = class.as_ref().is_some_and(|class| state.class_backoffs.get_backoff_end(class, now).is_some());
    let (offering_index, overlays) =
        (OfferingIndex::from_claim(&state.snapshot, &claim, now), state.snapshot.overlays().clone());
    drop(state);
    let class = match class {
        Some(class) if class.ready && !is_backed_off => class,
        Some(class) if !(is_backed_off || class.is_unusable()) => {
            let cause = FailureCause::new("NodeClassReadinessUnknown", "the node class has not been checked yet");
            return set_launch_condition(&ctx, &claim, &cause).await.map(|()| Some(ctx.timings.termination_poll));
        }
        _ => return ctx.delete_claim(&claim, "nodeclass_not_ready").await.map(|()| None),
    };
    let candidates = planner::select_launch_offerings(&offering_index, &claim);
    let (mut subnets, pod_count) = (allocator.lock().await, claim.get_requests().pods);
    let choices = fleet_request::build_overrides(&candidates, |class, zone, instance_type| {
        let addresses = if ctx.aws.cluster.is_ipv6() { 1 } else { count_addresses(&instance_type.facts, pod_count) };
        subnets.reserve_addresses(class, zone, &name, addresses, now)
    });
    drop(subnets);
    let annotations = fleet_request::build_overlay_annotations(&overlays, &candidates);
    if choices.is_empty() {
        return abandon_claim(&ctx, &claim, "no instance type that the claim allows is available").await;
    }
    let claim = ctx.update_object(&*claim, |claim| claim.annotations_mut().extend(annotations.clone())).await?;
    launch_instance(&ctx, &claim, &class, &choices, &allocator).await
}

async fn launch_instance(
    ctx: &Context,
    claim: &NodeClaim,
    class: &NodeClass,
    choices: &[FleetCandidate<'_>],
    allocator: &Mutex<SubnetAllocator>,
) -> anyhow::Result<RequeueAfter> {
    let cluster_info = ctx.facts.get(ctx).await?;
    let fleet = match fleet_request::build_fleet(
        &ctx.aws,
        ctx.settings.feature_gates.reserved_capacity,
        &cluster_info,
        claim,
        class,
        choices,
    ) {
        Ok(fleet) => fleet,
        Err(cause) => {
            class_health::record_failure(ctx, claim, &cause, FailureAction::BackOff).await;
            return ctx.delete_claim(claim, "nodeclass_not_ready").await.map(|()| None);
        }
    };
    let templates = match ctx.aws.create_templates(&fleet).await {
        Ok(templates) => templates,
        Err(error) => return fail_launch(ctx, claim, error).await,
    };

    let is_retry = get_pending_token(claim).is_some();
    let new_token = format!("{}-{:08x}", claim.uid().unwrap_or_default(), fastrand::u32(..));
    let store_token = |claim: &mut NodeClaim| {
        if nodes::get_deletion_time(claim).is_none() && get_pending_token(claim).is_none() {
            nodes::add_finalizer(claim, labels::TERMINATION_FINALIZER);
            claim
                .annotations_mut()
                .extend(build_class_annotations(class).chain([(Aws::ATTEMPT_ANNOTATION.into(), new_token.clone())]));
        }
    };
    let claim = &ctx.update_object(claim, store_token).await?;
    let is_waiting = claim.provider_id().is_none() && nodes::get_deletion_time(claim).is_none();
    let Some(token) = get_pending_token(claim).filter(|_| is_waiting) else { return Ok(None) };

    // An `Err` does not show whether an earlier call with this token launched an instance.
    let (FleetResult { instance, errors: failures }, is_conclusive) =
        match ctx.aws.launch_instance(&fleet, &templates, token).await {
            Ok(outcome) => (outcome, true),
            Err(error) if error.code == "IdempotentParameterMismatch" => return wait_for_instance(ctx, claim).await,
            Err(error) if error.is_transient() => return fail_launch(ctx, claim, error).await,
            Err(error) => {
                (FleetResult { instance: None, errors: vec![FleetError { candidate_index: None, error }] }, !is_retry)
            }
        };
    let mut subnets = allocator.lock().await;
    subnets.release_addresses(&claim.name_any(), instance.as_ref().and_then(|instance| instance.subnet.as_deref()));
    let (now, blocked_until) = (Timestamp::now(), Timestamp::now() + ctx.timings.unavailable);
    for failure in &failures {
        let failed = fleet_request::get_failed_overrides(failure, choices);
        metrics::LAUNCH_FAILURES.inc([failed[0].zone, failed[0].capacity_type.as_str(), &failure.error.code]);
        if ErrorScope::from_error(&failure.error) == Some(ErrorScope::Subnet) {
            failed.iter().for_each(|choice| subnets.block_subnet(choice.subnet, blocked_until));
        }
    }
    let has_other_subnet = |zone: &str| subnets.has_unblocked_subnet(class, zone, now);
    let unavailable = fleet_request::compute_unavailable_offerings(
        &failures,
        has_other_subnet,
        choices,
        class,
        &ctx.aws.catalog(),
        blocked_until,
    );
    drop(subnets);
    let is_any_blocked = !unavailable.is_empty();
    ctx.lock_state().await.snapshot.mark_unavailable(unavailable, now);
    if let Some(instance) = instance {
        return record_launch(ctx, claim, &instance).await.map(|()| None);
    }

    let claim = &if is_conclusive { mark_token_rejected(ctx, claim).await? } else { claim.clone() };
    let errors = failures.into_iter().map(|failure| (ErrorScope::from_error(&failure.error), failure.error));
    let Some((scope, error)) = errors.max_by_key(|(scope, _)| (scope.is_none(), *scope)) else { return Ok(None) };
    match scope {
        None => return fail_launch(ctx, claim, error).await,
        Some(ErrorScope::Subnet) if !is_any_blocked && is_conclusive => return Ok(Some(Duration::ZERO)),
        Some(ErrorScope::Offering) => {}
        Some(_) => {
            class_health::record_failure(ctx, claim, &FailureCause::from_launch_error(&error), FailureAction::Report)
                .await
        }
    }
    // A claim without resource requests belongs to a static pool or was created manually, so replanning would not
    // change it.
    match claim.spec.resources {
        None if is_conclusive => Ok(Some(Duration::ZERO)),
        _ => abandon_claim(ctx, claim, &error.to_string()).await,
    }
}

/// Deletes `claim`, so that its pods are planned again.
async fn abandon_claim(ctx: &Context, claim: &NodeClaim, message: &str) -> anyhow::Result<RequeueAfter> {
    ctx.events.publish_warning(claim, "InsufficientCapacityError", message);
    ctx.delete_claim(claim, "insufficient_capacity").await.map(|()| None)
}

/// Reports `error` on `claim`, and returns it so that the launch is retried with backoff.
async fn fail_launch(ctx: &Context, claim: &NodeClaim, error: Error) -> anyhow::Result<RequeueAfter> {
    let cause = FailureCause::from_launch_error(&error);
    if ErrorScope::from_error(&error).is_some() {
        class_health::record_failure(ctx, claim, &cause, FailureAction::Report).await;
    }
    set_launch_condition(ctx, claim, &cause).await?;
    // Sleep here, because the controller's own writes to the claim would cut the work queue's backoff short.
    let age = claim.creation_timestamp().map(|created| crate::controllers::get_time_until(Timestamp::now(), created.0));
    tokio::time::sleep((age.unwrap_or_default() / 4).min(ctx.timings.replan)).await;
    Err(error.into())
}

async fn set_launch_condition(ctx: &Context, claim: &NodeClaim, cause: &FailureCause) -> anyhow::Result<()> {
    let edit = |claim: &mut NodeClaim| {
        if !claim.is_true(LAUNCHED) {
            claim.set_condition(LAUNCHED, ConditionStatus::Unknown, cause.reason, &cause.message, Timestamp::now());
        }
    };
    ctx.update_status(claim, edit).await.map(drop)
}

/// Polls for the instance of an attempt that cannot be retried and that EC2 does not list yet. `claim` gets no new
/// token.
async fn wait_for_instance(ctx: &Context, claim: &NodeClaim) -> anyhow::Result<RequeueAfter> {
    if claim.creation_timestamp().is_some_and(|created| Timestamp::now() > created.0 + ctx.timings.orphan_age) {
        return abandon_claim(ctx, claim, "EC2 lists no instance for a launch whose reply was lost").await;
    }
    Ok(Some(ctx.timings.termination_poll / 2))
}

/// Marks the token of a claim restored from a backup as rejected, once neither a status nor an instance has appeared
/// for a while.
async fn reject_restored_token(ctx: &Context, claim: &NodeClaim) -> anyhow::Result<RequeueAfter> {
    if ctx.aws.confirm_instance_absent(&claim.uid().unwrap_or_default()).is_ok()
        && ctx.aws.list_remaining_instances(claim).await?.is_empty()
    {
        mark_token_rejected(ctx, claim).await?;
    }
    Ok(Some(ctx.timings.termination_poll / 2))
}

async fn mark_token_rejected(ctx: &Context, claim: &NodeClaim) -> anyhow::Result<NodeClaim> {
    let annotation = get_pending_token(claim)
        .map(|token| (Aws::ATTEMPT_ANNOTATION.to_owned(), format!("{token}{}", Aws::REJECTED_SUFFIX)));
    ctx.update_object(claim, |claim| claim.annotations_mut().extend(annotation.clone())).await
}

/// Returns the drift hash and instance profile of `class`. They are stored with the token, because the class may change
/// before the launch is recorded.
fn build_class_annotations(class: &NodeClass) -> impl Iterator<Item = (String, String)> {
    let hash = hash::CLASS.get_hash(&class.metadata).map(|hash| hash::CLASS.build_annotations(hash.clone()));
    let profile = class.status.instance_profile.clone().map(|name| (labels::INSTANCE_PROFILE_NAME.into(), name));
    hash.into_iter().flatten().chain(profile)
}

async fn record_launch(ctx: &Context, claim: &NodeClaim, instance: &Instance) -> anyhow::Result<()> {
    let state = ctx.lock_state().await;
    let class = state.get_class(&claim.spec.node_class_ref);
    let mut node_labels =
        class.map(|class| build_instance_labels(state.snapshot.catalog(), class, instance)).unwrap_or_default();
    node_labels.extend(claim.labels().clone());
    let size = class.and_then(|class| state.snapshot.predict_size(class, &node_labels));
    if state.snapshot.catalog().get(&instance.instance_type).is_some_and(|type_info| type_info.facts.price_estimated) {
        let message = format!(
            "AWS gave no on-demand price for {}, so it is estimated from similar types",
            instance.instance_type
        );
        ctx.events.publish_normal(claim, "PriceEstimated", message);
    }
    drop(state);
    let claim = ctx.update_object(claim, |claim| claim.metadata.labels = Some(node_labels.clone())).await?;
    ctx.update_status(&claim, |claim| {
        let status = claim.status.get_or_insert_default();
        (status.provider_id, status.image_id) = (Some(instance.provider_id.clone()), instance.image.clone());
        if let Some(size) = &size {
            (status.capacity, status.allocatable) = (size.capacity.to_quantities(), size.allocatable.to_quantities());
        }
        claim.set_true(LAUNCHED, Timestamp::now());
        super::register::set_unregistered_condition(claim, 0);
    })
    .await?;
    let Instance { id, instance_type, zone, capacity_type, .. } = instance;
    info!(claim = claim.name_any(), instance = id, instance_type, zone, %capacity_type, "launched an instance");
    Ok(())
}

fn build_instance_labels(catalog: &crate::catalog::Catalog, class: &NodeClass, instance: &Instance) -> Labels {
    let mut node_labels = class.build_labels();
    node_labels.extend(
        catalog.get(&instance.instance_type).map(|instance_type| instance_type.labels.clone()).unwrap_or_default(),
    );
    let reservation = instance.reservation.as_ref().and_then(|id| class.get_reservation(id));
    node_labels.extend(reservation.map(|reservation| reservation.labels.clone()).unwrap_or_default());
    let zone_id = catalog.find_zone_index(&instance.zone).map(|zone| catalog.zones[zone].id.as_str());
    let instance_labels = [
        (labels::INSTANCE_TYPE, instance.instance_type.as_str()),
        (labels::REGION, &catalog.region),
        (labels::ZONE, &instance.zone),
        (labels::ZONE_ID, zone_id.unwrap_or_default()),
        (labels::CAPACITY_TYPE, instance.capacity_type.as_str()),
        (labels::TENANCY, "default"),
    ];
    node_labels.extend(
        instance_labels
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(key, value)| (key.into(), value.into())),
    );
    if class.kind == ClassKind::AutoMode {
        let aliases =
            node_labels.iter().filter_map(|(key, value)| Some((labels::to_auto_mode_key(key)?, value.clone())));
        node_labels.extend(aliases.collect::<Vec<_>>());
    }
    node_labels
}
