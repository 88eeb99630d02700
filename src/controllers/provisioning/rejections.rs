//! Detects nodes on which a pod is predicted to fit but which kube-scheduler keeps rejecting.
//!
//! A pod that has been pending for long also fits somewhere for an instant when capacity is freed. So a rejection
//! counts only once the same node has fitted at every check for `timings.scheduler`.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::cluster::{Name, Rejections};
use crate::controllers::actions::pods::to_object_reference;
use crate::controllers::{Context, Kind, PendingEvent, run_throttled};
use crate::planner;

/// Checks are spaced by at least this multiple of the last one's duration.
const IDLE_FACTOR: u32 = 10;

/// By pod key: a node that has fitted at every check since the given time.
type UnconfirmedRejections = HashMap<Name, (Name, Instant)>;

pub async fn run(ctx: Arc<Context>) {
    let unconfirmed = Mutex::new(UnconfirmedRejections::new());
    let period = ctx.timings.replan.min(ctx.timings.scheduler / 4);
    let check = async |ctx: Arc<Context>| check_rejections(&ctx, &mut *unconfirmed.lock().await).await;
    run_throttled(ctx.clone(), "rejections", period, IDLE_FACTOR, &check).await;
}

async fn check_rejections(ctx: &Context, unconfirmed: &mut UnconfirmedRejections) -> anyhow::Result<()> {
    let (state, now) = (ctx.lock_state().await, Timestamp::now());
    let is_needed = !ctx.write_guard.has_stale_watch() && !planner::find_overdue_pods(&state.snapshot, now).is_empty();
    let fork = is_needed.then(|| state.snapshot.clone());
    drop(state);
    let found = match fork {
        Some(fork) => tokio::task::spawn_blocking(move || planner::find_rejections(&fork, now)).await?,
        None => Rejections::new(),
    };
    let confirmed = confirm_rejections(unconfirmed, found, ctx.timings.scheduler, Instant::now());

    let mut state = ctx.lock_state().await;
    let mut rejections = state.snapshot.rejections().cloned().unwrap_or_default();
    let mut has_new_rejection = false;
    for (key, nodes) in confirmed {
        let known = rejections.entry(key.clone()).or_default();
        let new_nodes = Vec::from_iter(nodes.into_iter().filter(|node| !known.contains(node)));
        if let Some((pod, node)) = state.snapshot.get_pod(&key).zip(new_nodes.first()) {
            let message = format!(
                "kube-scheduler does not put the pod on {node}, where it fits by every rule that Dovetail knows. It is \
                 planned elsewhere; kube-scheduler's FailedScheduling event names the rule"
            );
            ctx.events.publish(PendingEvent::warning(to_object_reference(pod), "SchedulerRejected", message));
            has_new_rejection = true;
        }
        known.extend(new_nodes);
    }
    rejections.retain(|key, nodes| {
        nodes.retain(|node| state.nodes.contains_key(&**node));
        state.snapshot.get_pod(key).is_some_and(|pod| pod.node.is_none())
    });
    state.snapshot.set_rejections(rejections);
    if has_new_rejection {
        state.trigger_reconcile(Kind::Node, "");
    }
    Ok(())
}

/// Updates `unconfirmed` with the result of one check, and returns the part of `found` that has lasted for `timeout`.
fn confirm_rejections(
    unconfirmed: &mut UnconfirmedRejections,
    mut found: Rejections,
    timeout: std::time::Duration,
    now: Instant,
) -> Rejections {
    unconfirmed.retain(|pod, (node, _)| found.get(pod).is_some_and(|nodes| nodes.contains(node)));
    found.retain(|pod, nodes| {
        let (_, since) = unconfirmed.entry(pod.clone()).or_insert_with(|| (nodes[0].clone(), now));
        now - *since >= timeout
    });
    found
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_rejection_is_confirmed_only_if_one_node_fits_for_the_whole_timeout() {
        let (mut unconfirmed, start) = (UnconfirmedRejections::new(), Instant::now());
        let mut is_confirmed = |node: &str, seconds| {
            let found = Rejections::from([("default/pod".into(), vec![node.into()])]);
            let now = start + Duration::from_secs(seconds);
            !confirm_rejections(&mut unconfirmed, found, Duration::from_secs(60), now).is_empty()
        };
        assert!(!is_confirmed("a", 0) && !is_confirmed("b", 60) && !is_confirmed("b", 119));
        assert!(is_confirmed("b", 120));
    }
}
