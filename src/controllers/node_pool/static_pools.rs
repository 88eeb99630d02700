//! Keeps each static pool at its number of replicas.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};

use futures::future::try_join_all;
use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::conditions::{DISRUPTION_REASON, LAUNCHED, READY};
use crate::api::{HasConditions, NodeClaim, NodePool, labels};
use crate::cluster::{NodeId, Object, OfferingIndex, Snapshot, StateNode, get_default_custom_labels};
use crate::controllers::actions::claims;
use crate::controllers::state::backoff::{Backoff, Generations, get_generations};
use crate::controllers::{Change, Context, Kind, RequeueAfter, State, run_controller};
use crate::planner;

/// The maximum number of claims created in one reconcile.
const MAX_CLAIMS_PER_RECONCILE: i64 = 50;

/// The outcomes of one pool's launches.
#[derive(Default)]
struct LaunchHistory {
    generations: Generations,
    /// The claims that have been neither initialized nor deleted.
    starting_claims: Vec<NodeId>,
    backoff: Backoff,
}

type LaunchHistories = Arc<Mutex<HashMap<String, LaunchHistory>>>;

pub async fn run(ctx: Arc<Context>) {
    if !ctx.settings.feature_gates.static_capacity {
        return std::future::pending().await;
    }
    let map_to_keys = |state: &State, change: &Change| {
        let is_static = |name: &&str| state.pools.get(*name).is_some_and(|pool| pool.spec.replicas.is_some());
        let pool = change.pool.filter(|_| matches!(change.kind, Kind::Pool | Kind::Claim));
        Vec::from_iter(pool.filter(is_static).map(str::to_owned))
    };
    let histories = LaunchHistories::default();
    run_controller(ctx, "static_pools", map_to_keys, move |ctx, name| {
        reconcile_static_pool(ctx, name, histories.clone())
    })
    .await;
}

async fn reconcile_static_pool(
    ctx: Arc<Context>,
    name: String,
    histories: LaunchHistories,
) -> anyhow::Result<RequeueAfter> {
    let lock_histories = || histories.lock().unwrap_or_else(PoisonError::into_inner);
    let mut history = lock_histories().remove(&name).unwrap_or_default();
    let outcome = scale_pool(&ctx, name.clone(), &mut history).await;
    if !matches!(outcome, Ok(None)) {
        lock_histories().insert(name, history);
    }
    outcome
}

async fn scale_pool(ctx: &Arc<Context>, name: String, history: &mut LaunchHistory) -> anyhow::Result<RequeueAfter> {
    let (mut state, now) = (ctx.lock_state().await, Timestamp::now());
    let Some(pool) = state.pools.get(&name).filter(|pool| pool.metadata.deletion_timestamp.is_none()).cloned() else {
        return Ok(None);
    };
    let Some(replicas) = pool.spec.replicas else { return Ok(None) };
    history.record_outcomes(ctx, &state.snapshot, &pool, now);
    let pool_nodes: Vec<_> = state.snapshot.nodes().filter(|node| node.get_pool_name() == Some(&name)).collect();
    // A node that is chosen for disruption no longer counts, and so gets its replacement first.
    let is_active = |node: &&StateNode| {
        !state.snapshot.is_marked_for_deletion(node)
            && node.claim.as_ref().is_some_and(|claim| !claim.is_true(DISRUPTION_REASON))
    };
    let mut active_nodes: Vec<_> = pool_nodes.iter().copied().filter(is_active).collect();
    let deficit = replicas - active_nodes.len() as i64;
    if deficit < 0 {
        history.starting_claims.clear();
        active_nodes.sort_by_cached_key(|node| compute_removal_rank(&state.snapshot, node, now));
        let surplus: Vec<_> =
            active_nodes.iter().take(deficit.unsigned_abs() as usize).filter_map(|node| node.claim.clone()).collect();
        drop(state);
        try_join_all(surplus.iter().map(|claim| ctx.delete_claim(claim, "scaled_down"))).await?;
    } else if deficit > 0 && pool.is_true(READY) && history.backoff.until <= now {
        let launchable = count_launchable(&state.snapshot, &pool, now);
        if launchable == 0 {
            let message =
                "The pool is below its replicas: its reservations are full, or EC2 has no capacity for its types";
            ctx.events.publish_warning(&*pool, "InsufficientCapacityError", message);
        }
        let count =
            deficit.min(pool.get_node_limit() - pool_nodes.len() as i64).min(MAX_CLAIMS_PER_RECONCILE).min(launchable);
        let claims = (0..count).map(|_| reserve_claim(&mut state, &pool)).collect::<anyhow::Result<Vec<_>>>()?;
        drop(state);
        history.starting_claims.extend(claims.iter().map(|claim| NodeId::Claim(claim.name_any().into())));
        if !claims.is_empty() {
            let created = claims.into_iter().map(|claim| claims::create_reserved_claim(ctx, claim, "provisioned"));
            // `create_reserved_claim` reports failures, and the next reconcile creates the missing claims.
            futures::future::join_all(created).await;
            tokio::time::sleep(ctx.timings.termination_poll).await;
        }
    }
    Ok(Some(ctx.timings.replan))
}

impl LaunchHistory {
    /// Counts a failure if claims were deleted before their initialization, and none has succeeded meanwhile.
    fn record_outcomes(&mut self, ctx: &Context, snapshot: &Snapshot, pool: &NodePool, now: Timestamp) {
        let generations = get_generations(snapshot, &pool.name_any());
        if std::mem::replace(&mut self.generations, generations) != generations {
            self.backoff = Backoff::default();
        }
        let (mut has_failed, mut has_succeeded) = (false, false);
        self.starting_claims.retain(|id| {
            let is_initialized = snapshot.get_node(id).filter(|node| !node.is_deleting()).map(|node| node.initialized);
            has_failed |= is_initialized.is_none();
            has_succeeded |= is_initialized == Some(true);
            is_initialized == Some(false)
        });
        if has_succeeded {
            self.backoff = Backoff::default();
        } else if has_failed && let Some(delay) = self.backoff.record_failure(ctx.timings.back_off, now) {
            // Claims that were created together count as one launch.
            self.starting_claims.clear();
            let count = self.backoff.failure_count;
            let message =
                format!("{count} launches in a row gave no initialized node, so the next waits for {delay:?}");
            ctx.events.publish_warning(pool, "LaunchBackoff", message);
        }
    }
}

/// How many more claims of `pool` could get an instance. Only capacity reservations bound a number above zero.
fn count_launchable(snapshot: &Snapshot, pool: &NodePool, now: Timestamp) -> i64 {
    let name = pool.name_any();
    let offering_index = OfferingIndex::from_claim(
        snapshot,
        &planner::build_template_claim(pool, &name, get_default_custom_labels(pool)),
        now,
    );
    let offerings =
        (0..offering_index.sources.len()).flat_map(|source_index| offering_index.list_source_offerings(source_index));
    let (mut reservation_ids, mut free_count) = (HashSet::new(), 0);
    for offering in offerings.filter(|offering| !offering_index.unavailable.contains(offering.id)) {
        let Some(reservation) = &offering.get_purchase_option().reservation else { return i64::MAX };
        free_count += if reservation_ids.insert(&reservation.id) { reservation.free } else { 0 };
    }
    let claims =
        snapshot.nodes().filter(|node| node.get_pool_name() == Some(&name)).filter_map(|node| node.claim.as_ref());
    (free_count - claims.filter(|claim| !claim.is_true(LAUNCHED)).count() as i64).max(0)
}

fn reserve_claim(state: &mut State, pool: &NodePool) -> anyhow::Result<NodeClaim> {
    let claim =
        planner::build_template_claim(pool, &claims::generate_claim_name(state, pool), get_default_custom_labels(pool));
    state.snapshot.apply_object(Object::NodeClaim(Arc::new(claim.clone())))?;
    Ok(claim)
}

/// Orders nodes for removal: unlaunched, then empty, then by pod count times remaining lifetime, and protected ones
/// last.
fn compute_removal_rank(snapshot: &Snapshot, state_node: &StateNode, now: Timestamp) -> (bool, bool, bool, i64) {
    let Some(claim) = &state_node.claim else { return Default::default() };
    let pods = || snapshot.list_node_pods(state_node).filter(|pod| pod.is_reschedulable());
    let is_protected = pods().any(|pod| pod.get_protection_end(now).is_some())
        || state_node
            .node
            .as_ref()
            .is_some_and(|node| node.annotations().get(labels::DO_NOT_DISRUPT).is_some_and(|v| v == "true"));
    let age = claim.creation_timestamp().map_or(0.0, |created| now.duration_since(created.0).as_secs_f64());
    let remaining_lifetime_fraction =
        claim.spec.expire_after.get().map_or(1.0, |lifetime| (1.0 - age / lifetime.as_secs_f64()).clamp(0.0, 1.0));
    let pod_count = pods().count() as f64;
    (
        claim.is_true(LAUNCHED),
        is_protected,
        pods().next().is_some(),
        (pod_count * remaining_lifetime_fraction * 1e3) as i64,
    )
}
