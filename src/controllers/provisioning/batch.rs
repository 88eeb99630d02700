//! Decides when to plan. A single pod is planned immediately; a burst is planned as one batch, since that is cheaper.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use tokio::time::Instant;

use crate::api::HasConditions;
use crate::api::conditions::DRAINED;
use crate::cluster::{Name, Owner};
use crate::controllers::state::nodes;
use crate::controllers::{Change, Kind, State};

/// The idle window that ends a batch grows with its size: from a negligible delay for a single pod to more than the
/// gaps in a large `kubectl apply`.
const MIN_IDLE_WINDOW: Duration = Duration::from_millis(30);
const IDLE_WINDOW_PER_POD: Duration = Duration::from_millis(10);
const MAX_IDLE_WINDOW: Duration = Duration::from_millis(400);
/// Plans that no new pod triggered are spaced by this multiple of the last plan's duration.
const REPLAN_IDLE_FACTOR: u32 = 20;
const MIN_REPLAN_INTERVAL: Duration = Duration::from_millis(250);
/// A batch of this many pods counts as part of a burst.
const MIN_BURST_SIZE: usize = 10;

#[derive(Clone, Copy)]
pub struct BatchLimits {
    pub idle: Duration,
    pub max: Duration,
    /// Between plans when nothing changes.
    pub replan: Duration,
}

/// What has happened since the last plan.
pub struct Batch {
    limits: BatchLimits,
    /// The pods that have no assignment yet, and when the first and the last of them arrived.
    new_pods: HashSet<Name>,
    arrival_range: Option<(Instant, Instant)>,
    /// Workloads that are expected to create more pods, and when that was last observed.
    scaling_workloads: HashMap<Owner, Instant>,
    /// Pods that were unschedulable in the last plan. A change to one does not count as a new pod.
    unschedulable: HashSet<Name>,
    /// Whether anything else that a plan depends on has changed.
    is_stale: bool,
    /// When a claim's deletion was first observed: its pods need another node immediately.
    claim_deleted_at: Option<Instant>,
    planned_at: Instant,
    replan_interval: Duration,
}

impl Batch {
    pub fn new(limits: BatchLimits, now: Instant) -> Self {
        Self {
            limits,
            new_pods: HashSet::new(),
            arrival_range: None,
            scaling_workloads: HashMap::new(),
            unschedulable: HashSet::new(),
            is_stale: true,
            claim_deleted_at: None,
            planned_at: now,
            replan_interval: Duration::ZERO,
        }
    }

    /// Returns whether the next plan may now be due sooner.
    pub fn record_change(&mut self, state: &State, change: &Change, now: Instant) -> bool {
        match change.kind {
            // It may have taken the capacity of a buffer, or of a pod that is being rescheduled.
            Kind::Pod
                if change.node.is_some()
                    && !(state.buffers.is_empty()
                        && state.placeholders.is_empty()
                        && state.hold_extensions.is_empty()) =>
            {
                !std::mem::replace(&mut self.is_stale, true)
            }
            Kind::Pod => {
                let unassigned = state
                    .snapshot
                    .get_pod(change.key)
                    .filter(|_| state.snapshot.get_assigned_node(change.key).is_none());
                let Some(pod) = unassigned.filter(|pod| state.snapshot.is_pending(pod)) else { return false };
                if self.unschedulable.contains(&pod.key) {
                    return !std::mem::replace(&mut self.is_stale, true);
                }
                self.scaling_workloads.extend(pod.owner().map(|owner| (owner.clone(), now)));
                if self.new_pods.insert(pod.key.clone()) {
                    self.arrival_range = Some((self.arrival_range.map_or(now, |(first, _)| first), now));
                }
                self.new_pods.len() == 1
            }
            Kind::ReplicaSet | Kind::StatefulSet | Kind::Job => {
                let (namespace, name) = change.key.split_once('/').unwrap_or_default();
                let owner =
                    Owner { namespace: namespace.into(), kind: change.kind.resource().kind.into(), name: name.into() };
                if state.snapshot.expects_pods(&owner) {
                    self.scaling_workloads.insert(owner, now);
                }
                false
            }
            Kind::Deployment | Kind::Attachment => false,
            kind => {
                let is_claim_deleted = kind == Kind::Claim
                    && state.claims.get(change.key).is_some_and(|claim| {
                        nodes::get_deletion_time(&**claim).is_some() && claim.get_condition(DRAINED).is_none()
                    });
                let is_due_sooner = !self.is_stale || (is_claim_deleted && self.claim_deleted_at.is_none());
                self.is_stale = true;
                self.claim_deleted_at = self.claim_deleted_at.or(is_claim_deleted.then_some(now));
                is_due_sooner
            }
        }
    }

    /// When to plan, or to call this again. `expects_pods` returns whether a workload has pods that are yet to arrive.
    pub fn compute_due_time(&self, expects_pods: impl Fn(&Owner) -> bool, now: Instant) -> Instant {
        let BatchLimits { idle, max, replan } = self.limits;
        let earliest_replan = self.planned_at + self.replan_interval;
        let regular_due_time = match self.arrival_range {
            Some((first, last)) => {
                let idle_window =
                    MAX_IDLE_WINDOW.min(MIN_IDLE_WINDOW + IDLE_WINDOW_PER_POD * self.new_pods.len().min(1000) as u32);
                let expects_more =
                    self.scaling_workloads.iter().any(|(owner, seen_at)| now < *seen_at + max && expects_pods(owner));
                // The expected pod may be scheduled on an existing node, and then no new pod ends the wait.
                let end =
                    if expects_more { (last + idle).min(now + idle_window) } else { last + idle_window.min(idle) };
                end.min(first + max)
            }
            None if self.is_stale => earliest_replan,
            None => self.planned_at + replan,
        };
        self.claim_deleted_at.map_or(regular_due_time, |claim_deleted_at| {
            regular_due_time.min(earliest_replan.max(claim_deleted_at + MIN_IDLE_WINDOW))
        })
    }

    /// Starts the next batch, after a plan that began at `started`.
    pub fn start_next_batch(&mut self, unschedulable: HashSet<Name>, started: Instant, now: Instant) {
        let mut scaling_workloads = std::mem::take(&mut self.scaling_workloads);
        // During a burst, a workload that shows no change is only queued behind the others.
        if self.new_pods.len() >= MIN_BURST_SIZE {
            scaling_workloads.values_mut().for_each(|seen_at| *seen_at = now);
        }
        scaling_workloads.retain(|_, seen_at| now < *seen_at + self.limits.max);
        let replan_interval = ((now - started) * REPLAN_IDLE_FACTOR).max(MIN_REPLAN_INTERVAL).min(self.limits.replan);
        *self =
            Self { scaling_workloads, unschedulable, is_stale: false, replan_interval, ..Self::new(self.limits, now) };
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::controllers::state::tests::create_empty_state;

    const LIMITS: BatchLimits =
        BatchLimits { idle: Duration::from_secs(1), max: Duration::from_secs(10), replan: Duration::from_secs(60) };

    /// A batch in which pods of one ReplicaSet arrived at these milliseconds.
    fn build_batch(start: Instant, arrival_times: impl IntoIterator<Item = u64>) -> Batch {
        let (mut state, mut batch) = (create_empty_state(), Batch::new(LIMITS, start));
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1", "controller": true});
        for millis in arrival_times {
            let key = format!("default/{millis}");
            let pod = json!({"metadata": {"name": millis.to_string(), "ownerReferences": [owner]}});
            state.store_object(Kind::Pod, &key, &pod.to_string()).unwrap();
            let change = Change { kind: Kind::Pod, key: &key, node: None, claim: None, pool: None };
            batch.record_change(&state, &change, start + Duration::from_millis(millis));
        }
        batch
    }

    /// The millisecond at which `batch` closes, if it is first polled at `from_millis`.
    fn compute_close_millis(batch: &Batch, expects_pods: bool, start: Instant, from_millis: u64) -> u128 {
        let mut now = start + Duration::from_millis(from_millis);
        while batch.compute_due_time(|_| expects_pods, now) > now {
            now = batch.compute_due_time(|_| expects_pods, now);
        }
        (now - start).as_millis()
    }

    #[test]
    fn a_single_pod_is_planned_immediately_unless_its_workload_expects_more() {
        let start = Instant::now();
        assert_eq!(compute_close_millis(&build_batch(start, [0]), false, start, 0), 40);
        assert_eq!(compute_close_millis(&build_batch(start, [0]), true, start, 0), 1000);
    }

    #[test]
    fn a_continuous_burst_closes_at_the_max_duration() {
        let start = Instant::now();
        assert_eq!(compute_close_millis(&build_batch(start, (0..100).map(|n| n * 100)), true, start, 9900), 10_000);
    }
}
