//! Retries unschedulable pods. With many distinct scheduling constraints that is slow, so it runs on a copy of the
//! snapshot and delays no new pod.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;

use crate::cluster::Name;
use crate::controllers::{Context, Kind, State, run_throttled};
use crate::planner;

/// With up to this many distinct scheduling constraints, the unschedulable pods are part of every plan.
const MAX_INLINE_CONSTRAINT_SETS: usize = 50;
/// Retries take at most a fifth of the time.
const IDLE_FACTOR: u32 = 4;

/// The pods that the next plan excludes.
pub fn list_deferred_pods(state: &State) -> HashSet<Name> {
    let pods = || {
        state
            .unschedulable
            .iter()
            .filter_map(|entry| state.snapshot.get_pod(&entry.pod))
            .filter(|pod| pod.node.is_none())
    };
    let constraint_sets = HashSet::<_>::from_iter(pods().map(|pod| &pod.signature.constraints));
    pods().filter(|_| constraint_sets.len() > MAX_INLINE_CONSTRAINT_SETS).map(|pod| pod.key.clone()).collect()
}

pub async fn run(ctx: Arc<Context>) {
    run_throttled(ctx.clone(), "hopeless", ctx.timings.replan / 5, IDLE_FACTOR, retry_unschedulable).await;
}

async fn retry_unschedulable(ctx: Arc<Context>) -> anyhow::Result<()> {
    let state = ctx.lock_state().await;
    let retried = list_deferred_pods(&state);
    if retried.is_empty() {
        return Ok(());
    }
    let fork = state.snapshot.clone();
    drop(state);
    let plan = tokio::task::spawn_blocking(move || planner::plan_provisioning(&fork, Timestamp::now())).await?;
    let mut reasons = HashMap::<_, _>::from_iter(plan.unschedulable.into_iter().map(|entry| (entry.pod, entry.reason)));
    let mut state = ctx.lock_state().await;
    let previous_count = state.unschedulable.len();
    state.unschedulable.retain_mut(|entry| {
        !retried.contains(&entry.pod) || reasons.remove(&entry.pod).map(|reason| entry.reason = reason).is_some()
    });
    if state.unschedulable.len() < previous_count {
        state.trigger_reconcile(Kind::Node, "");
    }
    Ok(())
}
