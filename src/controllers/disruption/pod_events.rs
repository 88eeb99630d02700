//! Records when each node's pods last changed, and whether `consolidateAfter` has passed since.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, PoisonError};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use crate::api::conditions::CONSOLIDATABLE;
use crate::api::{HasConditions, NodeClaim};
use crate::cluster::{NodeId, Snapshot, StateNode};
use crate::controllers::{Change, Context, Kind, RequeueAfter, State, get_time_until, run_controller};
use crate::planner::disruption::get_consolidatable_time;

const MIN_WRITE_INTERVAL: SignedDuration = SignedDuration::from_secs(10);

/// By claim name: a fingerprint of the pods that its `lastPodEventTime` reflects.
type PodFingerprints = Mutex<HashMap<String, u64>>;

pub async fn run(ctx: Arc<Context>) {
    let keys = |state: &State, change: &Change| match change.kind {
        Kind::Pool => {
            state.claims.values().filter(|claim| claim.get_pool_name() == change.pool).map(|c| c.name_any()).collect()
        }
        Kind::Pod | Kind::Claim | Kind::Node => Vec::from_iter(change.claim.map(String::from)),
        _ => Vec::new(),
    };
    let fingerprints = Arc::new(PodFingerprints::default());
    run_controller(ctx, "stir", keys, move |ctx, name| reconcile_pod_events(ctx, name, fingerprints.clone())).await;
}

async fn reconcile_pod_events(
    ctx: Arc<Context>,
    name: String,
    fingerprints: Arc<PodFingerprints>,
) -> anyhow::Result<RequeueAfter> {
    let fingerprints = || fingerprints.lock().unwrap_or_else(PoisonError::into_inner);
    let (state, now) = (ctx.lock_state().await, Timestamp::now());
    let node = state.snapshot.get_node(&NodeId::Claim(name.as_str().into()));
    let node = node.filter(|node| node.initialized && !node.is_deleting());
    let Some((node, claim)) = node.and_then(|node| Some((node, node.claim.clone()?))) else {
        fingerprints().remove(&name);
        return Ok(None);
    };
    let fingerprint = compute_pod_fingerprint(&state.snapshot, node);
    let has_changed = *fingerprints().entry(name.clone()).or_insert(fingerprint) != fingerprint;
    if node.is_held() {
        return Ok(None);
    }
    let consolidate_after =
        node.get_pool_name().and_then(|pool| state.pools.get(pool)?.spec.disruption.consolidate_after.get());
    let write_interval = consolidate_after
        .filter(|consolidate_after| consolidate_after.is_positive())
        .map_or(MIN_WRITE_INTERVAL, |consolidate_after| MIN_WRITE_INTERVAL.min(consolidate_after / 2));
    let recorded = claim.status.as_ref().and_then(|status| status.last_pod_event_time.as_ref());
    let next_write = recorded.map_or(now, |last| last.0 + write_interval);
    let should_record = has_changed && next_write <= now;
    let due_at = get_consolidatable_time(&state.snapshot, node);
    let is_due = due_at.is_some_and(|due_at| due_at <= now)
        && !(should_record && consolidate_after.is_some_and(|consolidate_after| consolidate_after.is_positive()));
    drop(state);
    if should_record || is_due != claim.is_true(CONSOLIDATABLE) {
        let edit = |claim: &mut NodeClaim| {
            if should_record {
                claim.status.get_or_insert_default().last_pod_event_time = Some(Time(now));
            }
            if is_due {
                claim.set_true(CONSOLIDATABLE, now)
            } else {
                claim.remove_condition(CONSOLIDATABLE)
            };
        };
        ctx.update_status(&*claim, edit).await?;
    }
    if should_record {
        fingerprints().insert(name, fingerprint);
    }
    let deadlines = due_at.into_iter().chain(has_changed.then_some(next_write));
    Ok(deadlines.filter(|deadline| *deadline > now).min().map(|deadline| get_time_until(deadline, now)))
}

fn compute_pod_fingerprint(snapshot: &Snapshot, node: &StateNode) -> u64 {
    let pods = snapshot.list_node_pods(node).filter(|pod| pod.is_live() && !pod.is_daemon());
    pods.map(|pod| rustc_hash::FxBuildHasher.hash_one(&pod.uid)).fold(0, u64::wrapping_add)
}
