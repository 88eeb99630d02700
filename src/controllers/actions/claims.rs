//! Reserves new NodeClaims in the snapshot, and creates them.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use tokio::time::sleep;
use tracing::info;

use crate::api::{NodeClaim, NodePool, labels};
use crate::cluster::{self, NodeId, Object};
use crate::controllers::runtime::work_queue::log_reconcile_error;
use crate::controllers::runtime::writes::get_api_status;
use crate::controllers::{Context, State};
use crate::metrics;
use crate::planner::Launch;

/// Annotation on a replacement's claim until it is known to be in use. The value is the reason for its launch.
pub const REPLACEMENT: &str = "dovetail.sh/replacement";
const MAX_CREATE_ATTEMPTS: usize = 3;

/// A name for a new claim of `pool`. Generating it here lets the snapshot count the claim before it exists.
pub fn generate_claim_name(state: &State, pool: &NodePool) -> String {
    const ALPHABET: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    loop {
        let suffix: String = (0..5).map(|_| char::from(ALPHABET[fastrand::usize(..ALPHABET.len())])).collect();
        let name = format!("{}-{suffix}", format!("{:.57}", pool.name_any()).trim_end_matches('.'));
        if state.snapshot.get_node(&NodeId::Claim(name.as_str().into())).is_none() {
            return name;
        }
    }
}

/// Builds each launch's claim, adds it to the snapshot and assigns its pods. Each claim must then be passed to
/// [`create_reserved_claim`].
pub fn reserve_claims(state: &mut State, launches: &[Launch]) -> Vec<NodeClaim> {
    let reserve_claim = |launch: &Launch| {
        let pool = state.pools.get(&*launch.node_pool)?;
        let name = generate_claim_name(state, pool);
        let claim = launch.build_claim(pool, &name);
        state.snapshot.apply_object(Object::NodeClaim(Arc::new(claim.clone()))).ok()?;
        let node_id = NodeId::Claim(name.into());
        launch.pods.iter().for_each(|pod| state.snapshot.assign_pod(pod, node_id.clone()));
        Some(claim)
    };
    launches.iter().filter_map(reserve_claim).collect()
}

/// Creates a reserved claim. If that fails, the failure is reported and the reservation is cancelled.
pub async fn create_reserved_claim(ctx: &Arc<Context>, claim: NodeClaim, reason: &str) -> anyhow::Result<NodeClaim> {
    let (name, pool) = (claim.name_any(), claim.get_pool_name().unwrap_or_default());
    let outcome = create_with_retries(ctx, &claim).await;
    match &outcome {
        Ok(_) => {
            let relaxed = claim.get_annotation(labels::MIN_VALUES_RELAXED).unwrap_or("false");
            metrics::CLAIMS_CREATED.inc([reason, pool, relaxed]);
            info!(claim = name, reason, "created a claim");
        }
        Err(error) => {
            log_reconcile_error("provision", &name, error);
            if let Some((pool, status)) = ctx.lock_state().await.pools.get(pool).zip(get_api_status(error)) {
                let message = status.message.replace(&name, "…");
                ctx.events.publish_warning(&**pool, "FailedCreate", format!("A NodeClaim was refused: {message}"));
            }
            tokio::spawn(cancel_reservation(ctx.clone(), name));
        }
    }
    outcome
}

/// The name is fixed, so a request whose response was lost can be repeated.
async fn create_with_retries(ctx: &Context, claim: &NodeClaim) -> anyhow::Result<NodeClaim> {
    let mut attempt = 1;
    loop {
        let error = match ctx.create_object(claim).await {
            Ok(stored) => return Ok(stored),
            Err(error) => error,
        };
        match get_api_status(&error) {
            Some(status) if status.is_already_exists() => return ctx.get_uncached(claim).await?.ok_or(error),
            Some(status) if status.code < 500 && status.code != 429 => return Err(error),
            _ if attempt == MAX_CREATE_ATTEMPTS => return Err(error),
            _ => sleep(Duration::from_millis(250 << attempt)).await,
        }
        attempt += 1;
    }
}

/// The delay throttles the next attempt, and gives the watch time to show a claim that was created after all.
async fn cancel_reservation(ctx: Arc<Context>, name: String) {
    sleep(ctx.timings.replan).await;
    let mut state = ctx.lock_state().await;
    if !state.claims.contains_key(&name) {
        state.snapshot.remove_object(cluster::ObjectKind::NodeClaim, &name);
        state.hold_extensions.remove(&name);
    }
}
