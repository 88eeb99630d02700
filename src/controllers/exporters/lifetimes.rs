//! Counters and durations of the creation and termination of nodes and the startup of pods, from state changes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use jiff::Timestamp;

use super::get_time_since;
use crate::api::conditions::{INSTANCE_TERMINATING, REGISTERED};
use crate::api::{HasConditions, NodeClaim, labels};
use crate::cluster::{Name, Phase, PodInfo};
use crate::controllers::{Context, Kind};
use crate::metrics;

#[derive(Default)]
struct LifecycleTracker {
    /// The last version of each claim: the state no longer has one that was removed.
    claims: HashMap<String, Arc<NodeClaim>>,
    /// The pods that were seen before they had started, and whether each was bound by then.
    starting: HashMap<Name, bool>,
}

pub async fn run(ctx: Arc<Context>) {
    let (tracker, write_guard) = (Mutex::new(LifecycleTracker::default()), ctx.write_guard.clone());
    ctx.lock_state().await.add_listener(move |state, change| {
        let mut tracker = tracker.lock().unwrap_or_else(PoisonError::into_inner);
        match change.kind {
            Kind::Claim => tracker.observe_claim(change.key, state.claims.get(change.key), write_guard.is_leader()),
            Kind::Pod => {
                tracker.observe_pod(change.key, state.snapshot.get_pod(change.key).filter(|_| write_guard.is_leader()))
            }
            _ => {}
        }
    });
    std::future::pending().await
}

impl LifecycleTracker {
    fn observe_claim(&mut self, name: &str, claim: Option<&Arc<NodeClaim>>, is_leader: bool) {
        let before = self.claims.remove(name).filter(|_| is_leader);
        self.claims.extend(claim.map(|claim| (name.into(), claim.clone())));
        let Some(before) = before else { return };
        let label = |key| claim.unwrap_or(&before).get_label(key).unwrap_or_default();
        let (pool, zone, now) = (label(labels::NODE_POOL), label(labels::ZONE), Timestamp::now());
        let registered = before.get_true_since(REGISTERED);
        if let Some(claim) = claim {
            // Starting each series at zero lets `rate()` see its first increment.
            if !zone.is_empty() {
                metrics::NODES_CREATED.add([pool, zone], (registered.is_none() && claim.is_true(REGISTERED)).into());
                metrics::NODES_TERMINATED.add([pool, zone], 0);
            }
            return;
        }
        let termination_duration =
            get_time_since(before.metadata.deletion_timestamp.as_ref().map_or(now, |time| time.0), now);
        metrics::CLAIMS_TERMINATED.inc([pool, label(labels::CAPACITY_TYPE), zone]);
        metrics::CLAIM_TERMINATION.observe([pool], termination_duration);
        if let Some(requested) = before.get_true_since(INSTANCE_TERMINATING) {
            metrics::INSTANCE_TERMINATION.observe([pool], get_time_since(requested, now));
        }
        if let Some(registered) = registered {
            metrics::NODES_TERMINATED.inc([pool, zone]);
            metrics::NODE_TERMINATION.observe(pool, termination_duration);
            metrics::NODE_LIFETIME.observe([pool], get_time_since(registered, now));
        }
    }

    fn observe_pod(&mut self, key: &str, pod: Option<&Arc<PodInfo>>) {
        let was_bound = self.starting.remove(key);
        let Some((pod, created)) = pod.filter(|pod| pod.is_live()).and_then(|pod| Some((pod, pod.created?))) else {
            return;
        };
        let age = get_time_since(created, Timestamp::now());
        if was_bound == Some(false) && pod.node.is_some() {
            metrics::POD_BOUND.observe([], age);
        }
        if pod.ready && was_bound.is_some() {
            metrics::POD_STARTUP.observe("", age);
        } else if pod.phase == Phase::Pending || was_bound.is_some() {
            self.starting.insert(pod.key.clone(), pod.node.is_some());
        }
    }
}
