//! Tracks an instance from its launch until its node is initialized: tags it, or reports why the node did not start.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::conditions::{INITIALIZED, LAUNCHED, REGISTERED};
use crate::api::{HasConditions, NodeClaim, labels};
use crate::controllers::actions::class_health::{self, FailureAction};
use crate::controllers::state::class_backoff::FailureCause;
use crate::controllers::state::{changes, nodes};
use crate::controllers::{Context, Kind, RequeueAfter, get_time_until, run_controller};

const MIN_POLL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);

pub async fn run(ctx: Arc<Context>) {
    run_controller(ctx, "starting", changes::build_kind_mapper(Kind::Claim), reconcile_startup).await;
}

async fn reconcile_startup(ctx: Arc<Context>, name: String) -> anyhow::Result<RequeueAfter> {
    let claim =
        ctx.lock_state().await.claims.get(&name).filter(|claim| nodes::get_deletion_time(&***claim).is_none()).cloned();
    let Some(claim) = claim else { return Ok(None) };
    let next_check = check_initialization(&ctx, &claim).await;
    if claim.get_annotation(labels::TAGGED).is_some() {
        return Ok(next_check);
    }
    let Some((id, launched)) = claim.get_instance_id().zip(claim.get_true_since(LAUNCHED)) else { return Ok(None) };
    if let Some(registered) = claim.get_true_since(REGISTERED) {
        // Delay tagging, whose write to the claim would conflict with those that initialize it.
        let timeout = get_time_until(registered + MAX_POLL_INTERVAL, Timestamp::now());
        if !claim.is_true(INITIALIZED) && !timeout.is_zero() {
            return Ok(Some(timeout));
        }
        return tag_instance(&ctx, &claim, id).await;
    }
    let age = get_time_until(Timestamp::now(), launched);
    if age < MIN_POLL_INTERVAL {
        return Ok(Some(MIN_POLL_INTERVAL - age));
    }
    let class = ctx.lock_state().await.get_class(&claim.spec.node_class_ref).cloned();
    match ctx.aws.get_instance(id).await? {
        Some(instance) if instance.has_ended() => {
            let (code, message) = instance.end_reason.unwrap_or_default();
            match class.and_then(|class| FailureCause::from_early_termination(&code, &class)) {
                Some(cause) => class_health::record_failure(&ctx, &claim, &cause, FailureAction::BackOff).await,
                None => ctx.events.publish_warning(
                    &*claim,
                    "InstanceTerminating",
                    format!("The instance ended before it joined. {message}"),
                ),
            }
            return ctx.delete_claim(&claim, "instance_terminated").await.map(|()| None);
        }
        Some(_) if age >= ctx.timings.joining => report_unregistered(&ctx, &claim, FailureAction::Report).await,
        _ => {}
    }
    Ok(Some((age / 2).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)))
}

/// Reports a registered node that is slow to initialize, and clears its class's launch failures once it has.
async fn check_initialization(ctx: &Context, claim: &NodeClaim) -> RequeueAfter {
    if let Some(initialized) = claim.get_true_since(INITIALIZED) {
        class_health::record_success(ctx, claim, initialized).await;
        return None;
    }
    let remaining = get_time_until(claim.get_true_since(REGISTERED)? + ctx.timings.joining, Timestamp::now());
    if remaining.is_zero() {
        class_health::record_failure(
            ctx,
            claim,
            &FailureCause::from_initialization_timeout(claim),
            FailureAction::Report,
        )
        .await;
    }
    Some(remaining).filter(|remaining| !remaining.is_zero())
}

/// Reports that `claim` exceeded its initialization timeout, and backs off its class.
pub async fn report_initialization_timeout(ctx: &Context, claim: &NodeClaim) {
    let cause = FailureCause::from_initialization_timeout(claim);
    let message = format!("The node is removed after {:?}. {}", ctx.timings.initialization, cause.message);
    ctx.publish_claim_warning(claim, "InitializationTimeout", &message).await;
    class_health::record_failure(ctx, claim, &cause, FailureAction::BackOff).await;
}

async fn report_unregistered(ctx: &Context, claim: &NodeClaim, action: FailureAction) {
    let class = ctx.lock_state().await.get_class(&claim.spec.node_class_ref).cloned();
    if let Some(class) = class {
        class_health::record_failure(ctx, claim, &FailureCause::from_registration_timeout(&class), action).await;
    }
}

/// Reports that `claim` exceeded its registration timeout, and backs off its class.
pub async fn report_registration_timeout(ctx: &Context, claim: &NodeClaim) {
    report_unregistered(ctx, claim, FailureAction::BackOff).await;
}

async fn tag_instance(ctx: &Context, claim: &NodeClaim, id: &str) -> anyhow::Result<RequeueAfter> {
    let Some(instance) = ctx.aws.get_instance(id).await? else { return Ok(Some(ctx.timings.termination_poll)) };
    ctx.aws.tag_instance(&instance, claim.node_name().unwrap_or_default(), &claim.name_any()).await?;
    let partition = instance.partition.map(|number| (labels::PLACEMENT_PARTITION.to_owned(), number.to_string()));
    let node = ctx.lock_state().await.get_claim_node(claim).cloned();
    if let Some(node) = node {
        ctx.update_object(&*node, |node| node.labels_mut().extend(partition.clone())).await?;
    }
    ctx.update_object(claim, |claim| {
        claim.labels_mut().extend(partition.clone());
        claim
            .annotations_mut()
            .extend([labels::TAGGED, labels::CLUSTER_NAME_TAGGED].map(|key| (key.into(), "true".into())));
    })
    .await?;
    Ok(None)
}
