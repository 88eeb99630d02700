//! Handles EC2's interruption warnings. Deleting the claim starts the drain and triggers planning of its replacement.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{join_all, try_join_all};
use jiff::Timestamp;
use tokio::sync::OnceCell;

use super::terminate;
use crate::api::conditions::{INSTANCE_TERMINATING, REGISTERED};
use crate::api::{HasConditions, NodeClaim, labels};
use crate::aws::{InterruptionKind, QueueMessage};
use crate::catalog::CapacityType;
use crate::cluster::UnavailableOfferings;
use crate::controllers::runtime::work_queue::log_reconcile_error;
use crate::controllers::{Context, get_time_until, run_periodically};
use crate::metrics;
use crate::planner::disruption::INTERRUPTED;

/// A poll returns at most ten messages, and a mass interruption produces hundreds.
const POLLER_COUNT: usize = 4;

pub async fn run(ctx: Arc<Context>) {
    let Some(queue) = ctx.aws.settings.interruption_queue.as_deref().filter(|name| !name.is_empty()) else {
        return std::future::pending().await;
    };
    let url = &OnceCell::new();
    let poll = |ctx: Arc<Context>| async move {
        let url = url.get_or_try_init(|| ctx.aws.get_queue_url(queue)).await?;
        let messages = ctx.aws.receive_messages(url).await?;
        let handle = async |message| {
            handle_message(&ctx, url, message)
                .await
                .unwrap_or_else(|error| log_reconcile_error("interrupt", "", &error))
        };
        join_all(messages.iter().map(handle).collect::<Vec<_>>()).await;
        Ok(())
    };
    join_all([(); POLLER_COUNT].map(|()| run_periodically(ctx.clone(), "interrupt", Duration::ZERO, poll))).await;
}

/// Handles and deletes `message`. If handling fails, the message stays in the queue.
async fn handle_message(ctx: &Context, url: &str, message: &QueueMessage) -> anyhow::Result<()> {
    metrics::MESSAGES_RECEIVED.inc([message.event.as_ref().map_or("no_op", |notice| notice.kind.as_str())]);
    if let Some(notice) = &message.event {
        let state = ctx.lock_state().await;
        let claims: Vec<_> =
            notice.instances.iter().filter_map(|id| state.find_claim_by_instance(id).cloned()).collect();
        drop(state);
        try_join_all(claims.iter().map(|claim| handle_warning(ctx, claim, notice.kind)).collect::<Vec<_>>()).await?;
        notice
            .time
            .into_iter()
            .for_each(|sent| metrics::MESSAGE_WAIT.observe([], get_time_until(Timestamp::now(), sent)));
    }
    ctx.aws.acknowledge_message(url, message).await?;
    metrics::MESSAGES_DELETED.inc([]);
    Ok(())
}

async fn handle_warning(ctx: &Context, claim: &NodeClaim, warning: InterruptionKind) -> anyhow::Result<()> {
    if claim.get_annotation(INTERRUPTED).is_some() || claim.is_true(INSTANCE_TERMINATING) {
        return Ok(());
    }
    if matches!(warning, InterruptionKind::Stopped | InterruptionKind::Terminated) {
        // The message may be stale. The `startup` controller diagnoses instances that terminate before they register.
        let instance = ctx.aws.get_instance(claim.get_instance_id().unwrap_or_default()).await?;
        if !claim.is_true(REGISTERED) || instance.is_none_or(|instance| !instance.has_ended()) {
            return Ok(());
        }
    }
    let (reason, message) = match warning {
        InterruptionKind::SpotInterrupted => ("SpotInterrupted", "EC2 takes this spot instance back in two minutes"),
        InterruptionKind::Rebalance => {
            ("SpotRebalanceRecommendation", "EC2 is more likely than before to take this instance back")
        }
        InterruptionKind::Stopped => ("InstanceStopping", "The instance is stopping"),
        InterruptionKind::Terminated => ("InstanceTerminating", "The instance is terminating"),
        InterruptionKind::ReservationInterrupted => {
            ("CapacityReservationInstanceInterrupted", "The reservation's owner takes it back in two minutes")
        }
        InterruptionKind::ScheduledChange => ("InstanceUnhealthy", "AWS has scheduled maintenance for this instance"),
    };
    ctx.publish_claim_warning(claim, reason, message).await;
    if warning == InterruptionKind::Rebalance {
        return Ok(());
    }
    let (now, label) = (Timestamp::now(), |key| claim.get_label(key).map(String::from));
    let offering = UnavailableOfferings {
        instance_types: Some(label(labels::INSTANCE_TYPE).into_iter().collect()),
        zone: label(labels::ZONE),
        expires_at: now + ctx.timings.unavailable,
        ..UnavailableOfferings::default()
    };
    let unavailable = match warning {
        InterruptionKind::SpotInterrupted => {
            Some(UnavailableOfferings { capacity_type: Some(CapacityType::Spot), ..offering })
        }
        InterruptionKind::ReservationInterrupted => {
            label(labels::RESERVATION_ID).map(|id| UnavailableOfferings { reservation: Some(id), ..offering })
        }
        _ => None,
    };
    ctx.lock_state().await.snapshot.mark_unavailable(Vec::from_iter(unavailable), now);
    terminate::interrupt_claim(ctx, claim, warning.as_str()).await?;
    ctx.publish_claim_warning(claim, "TerminatingOnInterruption", "The node is drained and replaced").await;
    Ok(())
}
