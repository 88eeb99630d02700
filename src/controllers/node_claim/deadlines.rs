//! Deletes a claim that did not launch, register or initialize in time, or that has expired.

use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::conditions::{INITIALIZED, LAUNCHED, REGISTERED};
use crate::api::{HasConditions, NodeClaim};
use crate::cluster::{NodeId, Snapshot, StateNode};
use crate::controllers::state::{changes, nodes};
use crate::controllers::{Context, Kind, RequeueAfter, Timings, get_time_until, run_controller};
use crate::planner::disruption::{CandidateEvaluator, RemovalReason, TimerPolicy};

const LAUNCH_TIMEOUT: &str = "launch_timeout";
const REGISTRATION_TIMEOUT: &str = "registration_timeout";
const INITIALIZATION_TIMEOUT: &str = "initialization_timeout";
const EXPIRED: &str = "expired";

pub async fn run(ctx: Arc<Context>) {
    run_controller(ctx, "deadlines", changes::build_kind_mapper(Kind::Claim), reconcile_deadlines).await;
}

async fn reconcile_deadlines(ctx: Arc<Context>, name: String) -> anyhow::Result<RequeueAfter> {
    let Some(claim) = ctx.lock_state().await.claims.get(&name).cloned() else { return Ok(None) };
    let now = Timestamp::now();
    let Some((deadline, reason)) = get_earliest_deadline(&claim, &ctx.timings) else { return Ok(None) };
    if now < deadline {
        return Ok(Some(get_time_until(deadline, now)));
    }
    let is_expired = get_expiry(&claim).is_some_and(|expiry| expiry <= now);
    let reason = if reason == INITIALIZATION_TIMEOUT && is_expired { EXPIRED } else { reason };
    if reason == INITIALIZATION_TIMEOUT {
        return remove_uninitialized(&ctx, &claim, now).await;
    }
    if reason != EXPIRED {
        // After a controller outage, a claim whose node has joined meanwhile is about to be registered.
        let state = ctx.lock_state().await;
        if state.get_claim_node(&claim).is_some_and(|node| nodes::is_ready(node)) {
            return Ok(Some(ctx.timings.replan));
        }
    }
    if reason == REGISTRATION_TIMEOUT {
        super::startup::report_registration_timeout(&ctx, &claim).await;
    }
    ctx.delete_claim(&claim, reason).await?;
    let launch_failure = claim.get_condition(LAUNCHED).map_or("LaunchFailed", |launched| launched.reason.as_str());
    match reason {
        LAUNCH_TIMEOUT => ctx.lock_state().await.record_registration(&claim, Some(launch_failure)),
        REGISTRATION_TIMEOUT => ctx.lock_state().await.record_registration(&claim, Some("RegistrationFailed")),
        _ => {}
    }
    Ok(None)
}

async fn remove_uninitialized(ctx: &Context, claim: &NodeClaim, now: Timestamp) -> anyhow::Result<RequeueAfter> {
    let mut state = ctx.lock_state().await;
    let Some(state_node) = state.snapshot.get_node(&NodeId::Claim(claim.name_any().into())) else { return Ok(None) };
    // After a controller outage, a node that has started meanwhile is about to be marked as initialized.
    let has_started = state_node
        .node
        .as_ref()
        .is_some_and(|node| super::register::find_initialization_blocker(claim, node).is_none());
    if has_started || !can_drain(&state.snapshot, state_node, now) {
        return Ok(Some(ctx.timings.replan));
    }
    // The mark makes concurrent reconciles see this removal before the API server has responded.
    let id = state_node.id.clone();
    state.snapshot.mark_for_deletion(&id, true);
    drop(state);
    super::startup::report_initialization_timeout(ctx, claim).await;
    let outcome = ctx.delete_claim(claim, INITIALIZATION_TIMEOUT).await;
    ctx.lock_state().await.snapshot.mark_for_deletion(&id, false);
    outcome.map(|()| None)
}

/// A node can serve pods without being initialized, as when only its GPU is missing. Such nodes are removed one at a
/// time in each pool, and only if drift could remove them.
fn can_drain(snapshot: &Snapshot, node: &StateNode, now: Timestamp) -> bool {
    if !snapshot.list_node_pods(node).any(|pod| pod.ready && pod.is_reschedulable()) {
        return true;
    }
    let evaluator = CandidateEvaluator::new(snapshot, TimerPolicy::Respect, now);
    evaluator.list_abort_reasons(node, RemovalReason::Drifted).is_empty()
        && evaluator.is_within_budget(node, RemovalReason::Drifted, 1)
        && !snapshot
            .nodes()
            .any(|other| other.get_pool_name() == node.get_pool_name() && snapshot.is_marked_for_deletion(other))
}

fn get_expiry(claim: &NodeClaim) -> Option<Timestamp> {
    claim.creation_timestamp()?.0.checked_add(claim.spec.expire_after.get()?).ok()
}

fn get_earliest_deadline(claim: &NodeClaim, timings: &Timings) -> Option<(Timestamp, &'static str)> {
    let created = claim.creation_timestamp().filter(|_| nodes::get_deletion_time(claim).is_none())?.0;
    let stage = match (claim.get_true_since(LAUNCHED), claim.get_true_since(REGISTERED)) {
        _ if claim.is_true(INITIALIZED) => None,
        (_, Some(registered)) => Some((registered.checked_add(timings.initialization), INITIALIZATION_TIMEOUT)),
        (Some(launched), None) => Some((launched.checked_add(timings.registration), REGISTRATION_TIMEOUT)),
        (None, None) => Some((created.checked_add(timings.launch), LAUNCH_TIMEOUT)),
    };
    let stage = stage.and_then(|(deadline, reason)| Some((deadline.ok()?, reason)));
    stage.into_iter().chain(get_expiry(claim).map(|expiry| (expiry, EXPIRED))).min()
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;

    #[test]
    fn each_stage_has_its_own_deadline() {
        let to_time = |second| Timestamp::from_second(second).unwrap();
        let get_deadline = |claim: &NodeClaim| get_earliest_deadline(claim, &Timings::default());
        let mut claim = NodeClaim::new("a", Default::default());
        claim.metadata.creation_timestamp = Some(Time(to_time(0)));
        assert_eq!(get_deadline(&claim), Some((to_time(300), LAUNCH_TIMEOUT)));
        claim.set_true(LAUNCHED, to_time(10));
        assert_eq!(get_deadline(&claim), Some((to_time(910), REGISTRATION_TIMEOUT)));
        claim.set_true(REGISTERED, to_time(20));
        assert_eq!(get_deadline(&claim), Some((to_time(920), INITIALIZATION_TIMEOUT)));
        claim.set_true(INITIALIZED, to_time(30));
        assert_eq!(get_deadline(&claim), Some((to_time(720 * 3600), EXPIRED)));
        claim.spec.expire_after = crate::api::Duration::never();
        assert_eq!(get_deadline(&claim), None);
    }
}
