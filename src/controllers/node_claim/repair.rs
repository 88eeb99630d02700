//! Replaces nodes that fail EC2's status checks or have an unhealthy condition, unless too much of their pool is
//! unhealthy.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::terminate;
use crate::api::{NodeClaim, labels};
use crate::aws::HealthIssue;
use crate::controllers::runtime::work_queue::log_reconcile_error;
use crate::controllers::state::nodes;
use crate::controllers::{Context, Timings, run_periodically};

const STATUS_CHECK_TOLERATION: SignedDuration = SignedDuration::from_mins(2);
/// Repair stops if more than one in this many of a pool's nodes is unhealthy: the cause is then probably not the nodes.
const MAX_UNHEALTHY_DIVISOR: usize = 5;

/// A failed status check or an unhealthy node condition.
#[derive(Clone, Copy, Debug, PartialEq)]
struct UnhealthySignal {
    /// A metric label.
    reason: &'static str,
    /// When the toleration ends and the node must be replaced.
    repair_at: Timestamp,
}

pub async fn run(ctx: Arc<Context>) {
    run_periodically(ctx.clone(), "repair", ctx.timings.refresh, repair_nodes).await;
}

async fn repair_nodes(ctx: Arc<Context>) -> anyhow::Result<()> {
    if ctx.lock_state().await.claims.is_empty() {
        return Ok(());
    }
    let health_issues: HashMap<_, _> = match ctx.aws.list_health_issues().await {
        // IAM roles created for older Karpenter versions lack this permission.
        Err(error) if error.is_access_denied() => HashMap::new(),
        listed => listed?.into_iter().collect(),
    };
    let state = ctx.lock_state().await;
    let (mut repairable, mut in_maintenance, mut pools) = (Vec::new(), Vec::new(), HashMap::<_, (usize, usize)>::new());
    for claim in state.claims.values() {
        let reported = state.get_claim_node(claim).filter(|_| ctx.settings.feature_gates.node_repair);
        let reported = reported.and_then(|node| find_unhealthy_condition(node, &ctx.timings));
        let failed =
            |reason, since: Timestamp| Some(UnhealthySignal { reason, repair_at: since + STATUS_CHECK_TOLERATION });
        let signal = match claim.get_instance_id().and_then(|id| health_issues.get(id)) {
            Some(HealthIssue::InstanceCheck { since }) => failed("instance_status", *since),
            Some(HealthIssue::SystemCheck { since }) => failed("system_status", *since),
            Some(HealthIssue::ScheduledEvent) => {
                in_maintenance.push(claim.clone());
                reported
            }
            None => reported,
        };
        let (total, unhealthy) = pools.entry(claim.get_pool_name().map(String::from)).or_default();
        (*total, *unhealthy) = (*total + 1, *unhealthy + usize::from(signal.is_some()));
        repairable.extend(
            signal.filter(|signal| signal.repair_at <= Timestamp::now()).map(|signal| (claim.clone(), signal.reason)),
        );
    }
    drop(state);

    for claim in in_maintenance {
        ctx.publish_claim_warning(&claim, "InstanceUnhealthy", "AWS has scheduled maintenance for this instance").await;
        terminate::interrupt_claim(&ctx, &claim, "event_status")
            .await
            .unwrap_or_else(|error| log_reconcile_error("repair", &claim.name_any(), &error));
    }
    for (claim, reason) in repairable {
        let (total, unhealthy) = pools[&claim.get_pool_name().map(String::from)];
        if unhealthy > total.div_ceil(MAX_UNHEALTHY_DIVISOR) {
            let message = format!("{unhealthy} of the pool's {total} nodes look unhealthy, so none is replaced");
            ctx.publish_claim_warning(&claim, "NodeRepairBlocked", &message).await;
        } else {
            replace_claim(&ctx, &claim, reason)
                .await
                .unwrap_or_else(|error| log_reconcile_error("repair", &claim.name_any(), &error));
        }
    }
    Ok(())
}

/// Deletes `claim` with an immediate drain deadline, because the pods of a broken node may never terminate.
async fn replace_claim(ctx: &Context, claim: &NodeClaim, reason: &str) -> anyhow::Result<()> {
    ctx.publish_claim_warning(claim, "InstanceUnhealthy", &format!("The node is replaced: {reason}")).await;
    let now = Timestamp::now();
    let set_deadline = |claim: &mut NodeClaim| {
        let deadline =
            claim.get_annotation(labels::TERMINATION_TIMESTAMP).and_then(|text| text.parse::<Timestamp>().ok());
        if deadline.is_none_or(|deadline| deadline > now) {
            claim.annotations_mut().insert(labels::TERMINATION_TIMESTAMP.into(), nodes::format_timestamp(now));
        }
    };
    ctx.delete_claim(&ctx.update_object(claim, set_deadline).await?, reason).await
}

fn find_unhealthy_condition(node: &Node, timings: &Timings) -> Option<UnhealthySignal> {
    let repair_times = node.status.as_ref()?.conditions.iter().flatten().filter_map(|condition| {
        let toleration = match (condition.type_.as_str(), condition.status.as_str()) {
            ("AcceleratedHardwareReady", "False") => timings.repair / 3,
            ("Ready", "False" | "Unknown")
            | ("StorageReady" | "NetworkingReady" | "KernelReady" | "ContainerRuntimeReady", "False") => timings.repair,
            _ => return None,
        };
        condition.last_transition_time.as_ref()?.0.checked_add(toleration).ok()
    });
    repair_times.min().map(|repair_at| UnhealthySignal { reason: "unhealthy", repair_at })
}
