//! The checks of a chaos run that depend on when things happened. Times are Unix milliseconds.
//!
//! A deadline counts only the time in which a leader renewed its lease and no injected fault kept it from acting.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use jiff::Timestamp;
use serde_json::Value;

use super::workloads::{BLOCKING_APPS, BUDGETED_APPS, MIN_AVAILABLE};
use crate::controller::{has_disrupted_taint, is_cordoned, is_deleting};
use crate::harness::{as_str, get_name, is_ready};

/// The maximum time from a new node's first binding until the release of its hold.
const MAX_HOLD_MS: i64 = 5_000;
/// Well within EC2's two minutes, and above the visibility timeout of a message that a killed replica had received.
const MAX_SPOT_EVICTION_MS: i64 = 45_000;
/// Above the run's registration, initialization and scheduler timeouts and a back-off, one after another.
const MAX_PENDING_MS: i64 = 45_000;
/// A longer gap between two renewals of the lease means that no leader was acting.
const MAX_RENEWAL_GAP_MS: i64 = 1_000;
/// How long a PodDisruptionBudget's status may take to reflect a pod that was lost with its instance.
const BUDGET_LAG_MS: i64 = 2_000;

pub fn get_now_ms() -> i64 {
    Timestamp::now().as_millisecond()
}

/// The faults and demand that the chaos run generated.
#[derive(Default)]
pub struct FaultLog {
    /// The nodes whose instances were terminated, frozen or sent a spot warning.
    pub faulted_nodes: BTreeSet<String>,
    /// When each spot node that has a claim was warned.
    pub spot_warnings: BTreeMap<String, i64>,
    /// When the API server was unusable, or the watches were silent.
    pub api_faults: Vec<Range<i64>>,
    /// When EC2 lacked capacity, or instances did not join.
    pub capacity_faults: Vec<Range<i64>>,
    /// The number of pods requested plus the number of nodes removed by faults.
    pub demand: usize,
    pub faults_ended: Option<i64>,
    pub teardown_started: Option<i64>,
}

impl FaultLog {
    /// Allows one instance per unit of `demand`, and one more claim that fails for lack of capacity.
    pub fn check_launch_count(&self, claim_count: usize, instance_count: usize) -> Option<String> {
        let summary = format!("{claim_count} claims and {instance_count} instances for a demand of {}", self.demand);
        println!("{summary}");
        (instance_count > self.demand || claim_count > 2 * self.demand).then_some(summary)
    }
}

/// When one pod reached each stage.
#[derive(Default)]
struct PodLifecycle {
    name: String,
    app: String,
    node: String,
    created: i64,
    bound: Option<i64>,
    ready: Option<i64>,
    /// When it was last seen to turn unready, unless it has recovered.
    unready: Option<i64>,
    /// When it finished, failed or began to be deleted.
    ended: Option<i64>,
}

pub struct Timeline<'a> {
    log: &'a FaultLog,
    /// Excludes the DaemonSet's pods.
    pods: Vec<PodLifecycle>,
    /// Between consecutive renewals of the lease by one leader.
    active_intervals: Vec<Range<i64>>,
    now: i64,
}

fn get_time(event: &Value) -> i64 {
    event["at"].as_i64().unwrap_or(0)
}

fn compute_overlap(a: &Range<i64>, b: &Range<i64>) -> i64 {
    (a.end.min(b.end) - a.start.max(b.start)).max(0)
}

/// The intervals in which the PodDisruptionBudget `app` had `disruptedPods`. An entry stays for two minutes, and blocks
/// evictions, if the client disconnected during the eviction, or if a StatefulSet recreated the pod under the same name
/// before the disruption controller saw it terminate.
fn list_incomplete_evictions(budget_events: &[Value], app: &str) -> Vec<Range<i64>> {
    let events = Vec::from_iter(budget_events.iter().filter(|event| get_name(&event["object"]) == app));
    let ends = events.iter().skip(1).map(|event| get_time(event)).chain([i64::MAX]);
    let intervals = events.iter().zip(ends).filter(|(event, _)| event["object"]["status"]["disruptedPods"].is_object());
    intervals.map(|(event, end)| get_time(event)..end).collect()
}

impl<'a> Timeline<'a> {
    pub fn new(pod_events: &[Value], lease_events: &[Value], log: &'a FaultLog) -> Self {
        let mut pods = BTreeMap::new();
        for event in pod_events.iter().filter(|event| event["object"]["metadata"]["labels"]["app"] != "agent") {
            let (pod, time) = (&event["object"], get_time(event));
            let lifecycle = pods.entry(as_str(&pod["metadata"]["uid"])).or_insert_with(|| PodLifecycle {
                name: get_name(pod).into(),
                app: as_str(&pod["metadata"]["labels"]["app"]).into(),
                created: time,
                ..PodLifecycle::default()
            });
            lifecycle.node = as_str(&pod["spec"]["nodeName"]).into();
            let has_finished = ["Succeeded", "Failed"].contains(&as_str(&pod["status"]["phase"]));
            lifecycle.bound = lifecycle.bound.or((!lifecycle.node.is_empty()).then_some(time));
            lifecycle.ready = lifecycle.ready.or(is_ready(pod).then_some(time));
            lifecycle.unready = lifecycle.unready.or(lifecycle.ready.and(Some(time))).filter(|_| !is_ready(pod));
            lifecycle.ended =
                lifecycle.ended.or((has_finished || is_deleting(pod) || event["type"] == "DELETED").then_some(time));
        }
        let renewals = lease_events.iter().filter(|event| get_name(&event["object"]) == "karpenter-leader-election");
        let renewals =
            Vec::from_iter(renewals.map(|event| (get_time(event), &event["object"]["spec"]["holderIdentity"])));
        let active_intervals = renewals
            .windows(2)
            .filter(|pair| pair[0].1 == pair[1].1 && pair[1].0 - pair[0].0 <= MAX_RENEWAL_GAP_MS)
            .map(|pair| pair[0].0..pair[1].0)
            .filter(|interval| log.api_faults.iter().all(|fault| compute_overlap(fault, interval) == 0));
        Self {
            log,
            pods: pods.into_values().collect(),
            active_intervals: active_intervals.collect(),
            now: get_now_ms(),
        }
    }

    /// Returns the milliseconds of `span` in which a leader could act, outside the intervals `excluded`.
    pub fn measure_active_ms(&self, span: Range<i64>, excluded: &[Range<i64>]) -> i64 {
        let is_included = |interval: &&Range<i64>| excluded.iter().all(|other| compute_overlap(other, interval) == 0);
        self.active_intervals.iter().filter(is_included).map(|interval| compute_overlap(interval, &span)).sum()
    }

    /// Nodes that were cordoned while they ran workload pods and were not being removed.
    pub fn find_cordoned_retained_nodes(&self, node_events: &[Value]) -> Vec<String> {
        let (mut cordoned_since, mut released, mut spans) = (BTreeMap::new(), BTreeSet::new(), Vec::new());
        for event in node_events {
            let (node, time) = (&event["object"], get_time(event));
            let annotations = &node["metadata"]["annotations"];
            let is_being_removed = is_deleting(node)
                || has_disrupted_taint(node)
                || event["type"] == "DELETED"
                || ["dovetail.sh/closed", "dovetail.sh/removing"].iter().any(|key| annotations[key].is_string());
            if is_cordoned(node) && !is_being_removed {
                cordoned_since.entry(get_name(node)).or_insert((time, released.contains(get_name(node))));
            } else if let Some((since, was_released)) = cordoned_since.remove(get_name(node)) {
                spans.push((get_name(node), since..time, was_released));
            }
            if !is_cordoned(node) && node["metadata"]["labels"]["karpenter.sh/initialized"] == "true" {
                released.insert(get_name(node));
            }
        }
        spans.extend(
            cordoned_since.into_iter().map(|(node, (since, was_released))| (node, since..self.now, was_released)),
        );
        let check = |(node, span, was_released): (&str, Range<i64>, bool)| {
            let pods = self.pods.iter().filter(|pod| pod.node == node);
            let intervals =
                pods.filter_map(|pod| Some(pod.bound?.max(span.start)..pod.ended.unwrap_or(self.now).min(span.end)));
            let intervals = Vec::from_iter(intervals.filter(|interval| !interval.is_empty()));
            let occupied = intervals.iter().map(|interval| interval.start).min()?
                ..intervals.iter().map(|interval| interval.end).max()?;
            let was_in_use = was_released && occupied.start == span.start;
            let active_ms = self.measure_active_ms(occupied, &[]);
            (was_in_use || active_ms > MAX_HOLD_MS).then(|| {
                format!("{node} was cordoned for {active_ms} ms with workload pods; in use before: {was_in_use}")
            })
        };
        spans.into_iter().filter_map(check).collect()
    }

    /// Finds ready pods whose termination violated their PDB, except those on `faulted_nodes`.
    pub fn find_pdb_violations(&self) -> Vec<String> {
        let is_faulted = |pod: &PodLifecycle| self.log.faulted_nodes.contains(&pod.node);
        let is_available = |pod: &PodLifecycle, time: i64| {
            let lost = match is_faulted(pod) {
                true => pod.unready.into_iter().chain(pod.ended).min().map(|lost| lost + BUDGET_LAG_MS),
                false => pod.ended,
            };
            pod.ready.is_some_and(|ready| ready <= time) && lost.is_none_or(|lost| lost > time)
        };
        let check = |pod: &PodLifecycle| {
            let ended = pod.ended.filter(|ended| self.log.teardown_started.is_none_or(|teardown| *ended < teardown))?;
            pod.ready.filter(|ready| *ready < ended)?;
            let count = self.pods.iter().filter(|other| other.app == pod.app && is_available(other, ended)).count();
            (count < MIN_AVAILABLE)
                .then(|| format!("{} died on {} at {ended} and left {count} ready pods", pod.name, pod.node))
        };
        self.pods
            .iter()
            .filter(|pod| BUDGETED_APPS.contains(&&*pod.app) && !is_faulted(pod))
            .filter_map(check)
            .collect()
    }

    /// Pods that stayed on a spot node for too long after its warning, with nothing to forbid their eviction.
    pub fn find_ignored_spot_warnings(&self, budget_events: &[Value]) -> Vec<String> {
        let check = |pod: &PodLifecycle| {
            let warned = *self.log.spot_warnings.get(&pod.node).filter(|warned| pod.bound < Some(**warned))?;
            // Until the faults end, a PDB may be exhausted by pods that cannot be replaced.
            let start = if BUDGETED_APPS.contains(&&*pod.app) { self.log.faults_ended? } else { warned };
            let excluded = list_incomplete_evictions(budget_events, &pod.app);
            let active_ms = self.measure_active_ms(start..pod.ended.unwrap_or(self.now), &excluded);
            (active_ms > MAX_SPOT_EVICTION_MS)
                .then(|| format!("{} outlived the spot warning of {} by {active_ms} ms", pod.name, pod.node))
        };
        self.pods.iter().filter(|pod| !BLOCKING_APPS.contains(&&*pod.app)).filter_map(check).collect()
    }

    /// Finds pods that were Pending for more than `MAX_PENDING_MS` while capacity was available. Every pod of the run
    /// is schedulable.
    pub fn find_overdue_pods(&self) -> Vec<String> {
        let check = |pod: &PodLifecycle| {
            let span = pod.created..pod.bound.or(pod.ended).unwrap_or(self.now);
            let active_ms = self.measure_active_ms(span, &self.log.capacity_faults);
            (active_ms > MAX_PENDING_MS).then(|| format!("{} was Pending for {active_ms} ms", pod.name))
        };
        self.pods.iter().filter_map(check).collect()
    }
}

/// Each check must report a history that breaks its rule, and pass the same history within the rule.
mod tests {
    use serde_json::json;

    use super::*;

    fn build_pod_event(time: i64, pod: &str, app: &str, node: Option<&str>, is_deleted: bool) -> Value {
        let ready = json!([{"type": "Ready", "status": if node.is_some() { "True" } else { "False" }}]);
        json!({"type": if is_deleted { "DELETED" } else { "MODIFIED" }, "at": time, "object": {
            "metadata": {"name": pod, "uid": pod, "labels": {"app": app}},
            "spec": {"nodeName": node}, "status": {"conditions": ready}}})
    }

    fn build_timeline<'a>(pod_events: &[Value], log: &'a FaultLog) -> Timeline<'a> {
        let lease = json!({"metadata": {"name": "karpenter-leader-election"}, "spec": {"holderIdentity": "a"}});
        let renewals = Vec::from_iter((0..200).map(|index| json!({"at": index * 500, "object": lease})));
        Timeline::new(pod_events, &renewals, log)
    }

    #[test]
    fn a_long_hold_and_a_second_cordon_are_violations() {
        let log = FaultLog::default();
        let timeline = build_timeline(&[build_pod_event(1000, "a", "web", Some("node"), false)], &log);
        let count_violations = |changes: &[(i64, bool)]| {
            let events = changes.iter().map(|(time, is_cordoned)| {
                json!({"at": time, "object": {"spec": {"unschedulable": is_cordoned},
                    "metadata": {"name": "node", "labels": {"karpenter.sh/initialized": "true"}}}})
            });
            timeline.find_cordoned_retained_nodes(&Vec::from_iter(events)).len()
        };
        assert_eq!(count_violations(&[(0, true), (5500, false)]), 0);
        assert_eq!(count_violations(&[(0, true), (6500, false)]), 1);
        assert_eq!(count_violations(&[(0, true), (2000, false), (9000, true), (9100, false)]), 1);
    }

    #[test]
    fn a_second_pod_deletion_within_a_budget_of_one_is_a_violation() {
        let build_event = |time, pod, is_deleted| build_pod_event(time, pod, "tolerant", Some("node"), is_deleted);
        let mut events = Vec::from(["a", "b", "c"].map(|pod| build_event(0, pod, false)));
        events.push(build_event(1000, "a", true));
        assert!(build_timeline(&events, &FaultLog::default()).find_pdb_violations().is_empty());
        events.push(build_event(2000, "b", true));
        assert_eq!(build_timeline(&events, &FaultLog::default()).find_pdb_violations().len(), 1);
    }

    #[test]
    fn late_evictions_late_bindings_and_excess_launches_are_violations() {
        let log = FaultLog { spot_warnings: [("node".into(), 1000)].into(), demand: 10, ..FaultLog::default() };
        for (time, expected_count) in [(40_000, 0), (50_000, 1)] {
            let evicted = [(0, false), (time, true)]
                .map(|(t, is_deleted)| build_pod_event(t, "a", "web", Some("node"), is_deleted));
            assert_eq!(build_timeline(&evicted, &log).find_ignored_spot_warnings(&[]).len(), expected_count);
            let budget_events = [(2000, json!({"a": "2026-01-01T00:00:00Z"})), (3000, Value::Null)].map(|(t, pods)| {
                json!({"at": t, "object": {"metadata": {"name": "web"}, "status": {"disruptedPods": pods}}})
            });
            let count_violations = |events| build_timeline(&evicted, &log).find_ignored_spot_warnings(events).len();
            assert_eq!((count_violations(&budget_events[..1]), count_violations(&budget_events)), (0, expected_count));
            let bound = [(0, None), (time, Some("other"))].map(|(t, node)| build_pod_event(t, "a", "web", node, false));
            assert_eq!(build_timeline(&bound, &log).find_overdue_pods().len(), expected_count);
        }
        assert!(log.check_launch_count(20, 10).is_none() && log.check_launch_count(21, 0).is_some());
    }
}
