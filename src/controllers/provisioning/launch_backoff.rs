//! Backs off from launches that do not get their pods running, whatever the cause.
//!
//! A launch has failed if its workload needs another before any of its new pods has kept running. Each workload backs
//! off from each pool or node group separately, so it may still use the others. The counts are kept in memory: after a
//! restart, two more failures restore a back-off.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;

use crate::catalog::CapacityType;
use crate::cluster::{LaunchBackoff, LaunchBackoffs, Name, Owner, Phase, PodInfo, Snapshot};
use crate::controllers::Timings;
use crate::controllers::state::backoff::{Backoff, Generations, get_generations};
use crate::planner::Launch;

/// A record without a launch for this long is removed.
const RECORD_LIFETIME: Duration = Duration::from_hours(2);

/// By workload, then by pool or node group.
#[derive(Default)]
pub struct LaunchTracker(HashMap<Owner, HashMap<Name, LaunchRecord>>);

#[derive(Default)]
struct LaunchRecord {
    generations: Generations,
    backoff: Backoff,
    last_launch: Timestamp,
    attempt: Option<LaunchAttempt>,
}

/// The launches since the last failure.
#[derive(Default)]
struct LaunchAttempt {
    started: Timestamp,
    pods: HashSet<Name>,
    /// The instance type, zone and capacity type of each launch's preferred offering.
    offerings: BTreeSet<(String, String, CapacityType)>,
    /// A pod of the workload that has started on a node of the source since `started`, and when that was observed.
    started_pod: Option<(Name, Timestamp)>,
}

/// A back-off that has just begun.
pub struct NewBackoff {
    pub workload: Owner,
    /// One of the pods that now wait.
    pub pod: Name,
    pub source: Name,
    pub failure_count: u32,
    pub delay: Duration,
}

impl LaunchAttempt {
    /// Since when its started pod has been running, if it still is.
    fn get_running_since(&self, snapshot: &Snapshot) -> Option<Timestamp> {
        let (key, since) = self.started_pod.as_ref()?;
        snapshot.get_pod(key).filter(|pod| pod.is_live() && pod.phase == Phase::Running).map(|_| *since)
    }

    /// Whether it has failed, given that its workload needs a launch for the pods `replanned`.
    fn has_failed(&self, snapshot: &Snapshot, replanned: &BTreeSet<&Name>) -> bool {
        let has_node = |key: &Name| {
            let pod = snapshot.get_pod(key).filter(|pod| pod.is_live());
            let node = pod.and_then(|pod| snapshot.get_assigned_node(key).or(snapshot.get_pod_node(pod)));
            node.is_some_and(|node| !snapshot.is_marked_for_deletion(node))
        };
        // A pod that still runs on a draining node is planned again whenever other replicas are bound elsewhere than
        // planned.
        let is_repacked = |key: &Name| snapshot.get_pod(key).is_some_and(|pod| pod.node.is_some()) && has_node(key);
        replanned.iter().any(|key| self.pods.contains(*key) && !is_repacked(key)) || !self.pods.iter().any(has_node)
    }

    /// Whether EC2 had no capacity for it. The plan avoids that offering already, and must try the next at once.
    fn is_offering_unavailable(&self, snapshot: &Snapshot) -> bool {
        let mut unavailable = snapshot
            .unavailable_offerings()
            .iter()
            .filter(|entry| entry.class.is_none() && entry.expires_at > self.started);
        unavailable.any(|entry| {
            self.offerings.iter().any(|(name, zone, capacity)| entry.covers_offering(name, zone, *capacity))
        })
    }
}

impl LaunchTracker {
    /// To be called for each change of a pod.
    pub fn observe_pod(&mut self, snapshot: &Snapshot, pod: &PodInfo, now: Timestamp) {
        if self.0.is_empty() || !matches!(pod.phase, Phase::Running | Phase::Succeeded) {
            return;
        }
        let Some(records) = self.0.get_mut(&pod.get_backoff_key()) else { return };
        let Some(source) = snapshot.get_pod_node(pod).and_then(|node| node.get_source_name()) else { return };
        let Some(attempt) = records.get_mut(source).and_then(|record| record.attempt.as_mut()) else { return };
        // The API server stores whole seconds.
        if pod.started.is_none_or(|started| started.as_second() < attempt.started.as_second()) {
            return;
        }
        if pod.phase == Phase::Succeeded {
            records.remove(source);
        } else if attempt.get_running_since(snapshot).is_none() {
            attempt.started_pod = Some((pod.key.clone(), now));
        }
    }

    /// Drops the records of launches that have succeeded, of pools that were edited, and old ones.
    pub fn prune_records(&mut self, snapshot: &Snapshot, timings: &Timings, now: Timestamp) {
        self.0.retain(|_, records| {
            records.retain(|source, record| {
                let running_since = record.attempt.as_ref().and_then(|attempt| attempt.get_running_since(snapshot));
                running_since.is_none_or(|since| now < since + timings.stable_pod)
                    && record.generations == get_generations(snapshot, source)
                    && now < record.last_launch + RECORD_LIFETIME
            });
            !records.is_empty()
        });
    }

    /// Counts the earlier launches that `launches` would repeat as failures. A plan that begins a back-off is outdated.
    pub fn record_failures(
        &mut self,
        snapshot: &Snapshot,
        launches: &[Launch],
        timings: &Timings,
        now: Timestamp,
    ) -> Vec<NewBackoff> {
        let mut replanned = HashMap::<Owner, BTreeSet<&Name>>::new();
        for pod in launches.iter().flat_map(|launch| list_real_pods(snapshot, launch)).filter(|_| !self.0.is_empty()) {
            replanned.entry(pod.get_backoff_key()).or_default().insert(&pod.key);
        }
        let mut new_backoffs = Vec::new();
        for (workload, pods) in replanned {
            let Some(records) = self.0.get_mut(&workload) else { continue };
            records.retain(|_, record| record.attempt.as_ref().and_then(|a| a.get_running_since(snapshot)).is_none());
            for (source, LaunchRecord { backoff, attempt, .. }) in records {
                let failed = attempt.take_if(|attempt| attempt.has_failed(snapshot, &pods));
                if failed.is_some_and(|attempt| !attempt.is_offering_unavailable(snapshot))
                    && let Some(delay) = backoff.record_failure(timings.back_off, now)
                    && let Some(&pod) = pods.first()
                {
                    let (workload, pod, source) = (workload.clone(), pod.clone(), source.clone());
                    new_backoffs.push(NewBackoff {
                        workload,
                        pod,
                        source,
                        failure_count: backoff.failure_count,
                        delay,
                    });
                }
            }
        }
        new_backoffs
    }

    pub fn record_launches(&mut self, snapshot: &Snapshot, launches: &[Launch], now: Timestamp) {
        for launch in launches {
            let mut pods_by_workload = HashMap::<Owner, Vec<Name>>::new();
            for pod in list_real_pods(snapshot, launch) {
                pods_by_workload.entry(pod.get_backoff_key()).or_default().push(pod.key.clone());
            }
            let generations = get_generations(snapshot, &launch.node_pool);
            for (workload, pods) in pods_by_workload {
                let record = self.0.entry(workload).or_default().entry(launch.node_pool.clone()).or_default();
                (record.generations, record.last_launch) = (generations, now);
                let attempt =
                    record.attempt.get_or_insert_with(|| LaunchAttempt { started: now, ..LaunchAttempt::default() });
                attempt.pods.extend(pods);
                attempt.offerings.insert((launch.instance_type.clone(), launch.zone.clone(), launch.capacity_type));
            }
        }
    }

    /// The back-offs that are in force at `now`.
    pub fn list_backoffs(&self, now: Timestamp) -> LaunchBackoffs {
        let mut backoffs = LaunchBackoffs::new();
        for (workload, records) in &self.0 {
            for (source, record) in records.iter().filter(|(_, record)| record.backoff.until > now) {
                let backoff = LaunchBackoff { source: source.clone(), expires_at: record.backoff.until };
                backoffs.entry(workload.clone()).or_default().push(backoff);
            }
        }
        backoffs
    }
}

/// Buffer pods and placeholders never run, so they are no evidence about a launch.
fn list_real_pods<'a>(snapshot: &'a Snapshot, launch: &'a Launch) -> impl Iterator<Item = &'a PodInfo> {
    launch.pods.iter().filter_map(|key| snapshot.get_pod(key)).map(|pod| &**pod).filter(|pod| pod.is_real())
}
