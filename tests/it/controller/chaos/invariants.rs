//! The invariants of a chaos run, checked using only the API server's and EC2's records.

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use super::timeline::{FaultLog, Timeline};
use super::{BUDGET, CPU_LIMIT};
use crate::controller::read_audit_log;
use crate::harness::{Sandbox, Watch, as_str, get_condition, get_name};
use crate::planning::rules::parse_amounts;

pub struct InvariantChecker {
    pods: Watch,
    claims: Watch,
    nodes: Watch,
    leases: Watch,
    budgets: Watch,
}

impl InvariantChecker {
    pub fn start(s: &Sandbox) -> Self {
        Self {
            pods: s.start_watch("pods"),
            claims: s.start_watch("nodeclaims"),
            nodes: s.start_watch("nodes"),
            leases: s.start_watch("leases"),
            budgets: s.start_watch("poddisruptionbudgets"),
        }
    }

    /// `foreign_instance` is the id of another cluster's instance, which must not be modified.
    pub fn find_violations(&self, s: &Sandbox, log: &FaultLog, foreign_instance: &str) -> Vec<String> {
        let (instances, pods) = (s.list_all_instances(), self.pods.get_events());
        let mut violations = find_duplicate_instances(&instances);
        let is_unfaulted = |instance: &&Value| !log.faulted_nodes.contains(as_str(&instance["nodeName"]));
        violations
            .extend(instances.iter().filter(is_unfaulted).flat_map(|instance| find_undrained_pods(instance, &pods)));
        violations.extend(find_forbidden_evictions(&read_audit_log(s), &pods));
        violations.extend(find_limit_violations(&self.claims.get_events()));
        let timeline = Timeline::new(&pods, &self.leases.get_events(), log);
        println!("deadlines have run for {} ms", timeline.measure_active_ms(0..i64::MAX, &[]));
        violations.extend(timeline.find_cordoned_retained_nodes(&self.nodes.get_events()));
        violations.extend(timeline.find_pdb_violations());
        violations.extend(timeline.find_ignored_spot_warnings(&self.budgets.get_events()));
        violations.extend(timeline.find_overdue_pods());
        violations.extend(log.check_launch_count(self.claims.list_added().len(), instances.len()));
        let is_write = |call: &&Value| !as_str(&call["action"]).starts_with("Describe");
        let calls = s.list_calls("*");
        let foreign_writes =
            calls.iter().filter(is_write).filter(|call| call["input"].to_string().contains(foreign_instance));
        violations.extend(foreign_writes.map(|call| format!("{} touched another cluster's instance", call["action"])));
        violations
    }
}

fn parse_timestamp(value: &Value) -> Option<Timestamp> {
    value.as_str().map(|text| text.parse().unwrap())
}

/// Instances that were launched for a claim while it had another.
fn find_duplicate_instances(instances: &[Value]) -> Vec<String> {
    let (mut ends, mut violations) = (BTreeMap::new(), Vec::new());
    for instance in instances {
        let Some(claim) = instance["tags"]["dovetail.sh/nodeclaim-uid"].as_str() else { continue };
        let end = parse_timestamp(&instance["ended"]).unwrap_or(Timestamp::MAX);
        if ends.insert(claim, end) > parse_timestamp(&instance["launched"]) {
            violations.push(format!("{} is a second instance of the claim {claim}", instance["id"]));
        }
    }
    violations
}

/// Finds the pods whose deletion had not been requested when `instance` was terminated.
pub fn find_undrained_pods(instance: &Value, pods: &[Value]) -> Vec<String> {
    let Some(ended) = parse_timestamp(&instance["ended"]) else { return Vec::new() };
    let mut stop_times = BTreeMap::new();
    for event in pods.iter().filter(|event| event["object"]["spec"]["nodeName"] == instance["nodeName"]) {
        let metadata = &event["object"]["metadata"];
        if metadata["labels"]["app"] == "agent" {
            continue;
        }
        let grace = SignedDuration::from_secs(metadata["deletionGracePeriodSeconds"].as_i64().unwrap_or(0));
        let stop_time = match event["object"]["status"]["phase"] == "Succeeded" {
            true => Timestamp::MIN,
            false => parse_timestamp(&metadata["deletionTimestamp"]).map_or(Timestamp::MAX, |end| end - grace),
        };
        let first = stop_times.entry((as_str(&metadata["name"]), as_str(&metadata["uid"]))).or_insert(stop_time);
        *first = stop_time.min(*first);
    }
    let late = stop_times.into_iter().filter(|(_, stop_time)| *stop_time > ended);
    late.map(|((pod, _), _)| format!("{} was terminated while it ran {pod}", instance["nodeName"])).collect()
}

/// No pool has a `terminationGracePeriod`, so the controller may never bypass a PDB or a do-not-disrupt annotation.
fn find_forbidden_evictions(audit: &[Value], pods: &[Value]) -> Vec<String> {
    // The API server sets `DisruptionTarget` before it evicts a pod. A pod that its ReplicaSet deleted first does not
    // count as evicted.
    let is_disruption_target = |pod: &&Value| {
        get_condition(pod, "DisruptionTarget")["status"] == "True" && pod["metadata"]["deletionTimestamp"].is_null()
    };
    // A PodDisruptionBudget does not cover a pod that has yet to start.
    let is_covered = |pod: &&Value| !get_name(pod).starts_with("guarded") || pod["status"]["phase"] != "Pending";
    let targeted = pods.iter().map(|event| &event["object"]).filter(is_disruption_target);
    let evicted: BTreeSet<_> = targeted.filter(is_covered).map(get_name).collect();
    let succeeded = audit.iter().filter(|entry| entry["responseStatus"]["code"].as_u64() < Some(300));
    let is_violation = |entry: &&Value| {
        let target = &entry["objectRef"];
        let is_blocking = ["guarded", "protected"].iter().any(|app| as_str(&target["name"]).starts_with(app));
        target["resource"] == "pods"
            && (entry["verb"] == "delete"
                || (target["subresource"] == "eviction" && is_blocking && evicted.contains(as_str(&target["name"]))))
    };
    succeeded.filter(is_violation).map(|entry| format!("a veto was broken: {}", entry["requestURI"])).collect()
}

/// Finds the claim events at which the pool exceeded `CPU_LIMIT` or the disruption budget `BUDGET`.
pub fn find_limit_violations(events: &[Value]) -> Vec<String> {
    let has_condition = |claim: &Value, kind| get_condition(claim, kind)["status"] == "True";
    let (mut claims, mut violations) = (BTreeMap::new(), Vec::new());
    for event in events {
        let claim = &event["object"];
        let before = if event["type"] == "DELETED" {
            claims.remove(get_name(claim))
        } else {
            claims.insert(get_name(claim), claim)
        };
        let became_true =
            |kind| has_condition(claim, kind) && !before.is_some_and(|before| has_condition(before, kind));
        // A node that is to be replaced no longer counts against the limit.
        let retained = claims.values().filter(|claim| {
            claim["metadata"]["deletionTimestamp"].is_null() && !has_condition(claim, "DisruptionReason")
        });
        let millicores: i64 =
            retained.filter_map(|claim| parse_amounts(&claim["status"]["capacity"]).remove("cpu")).sum();
        if became_true("Launched") && millicores > CPU_LIMIT * 1000 {
            violations.push(format!("{} took the pool to {millicores}m of CPU", get_name(claim)));
        }
        let disrupted = claims
            .values()
            .filter(|claim| has_condition(claim, "DisruptionReason") && !has_condition(claim, "InstanceTerminating"))
            .count();
        if became_true("DisruptionReason") && disrupted > BUDGET {
            violations.push(format!("{} made {disrupted} nodes that are disrupted at once", get_name(claim)));
        }
    }
    violations
}
