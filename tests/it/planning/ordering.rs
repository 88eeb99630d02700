//! The order of bindings and evictions, which replaces long holds.

use dovetail::cluster::{NodeId, Snapshot};
use dovetail::planner;
use dovetail::planner::disruption::EvictionOrder;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::build_snapshot;
use super::instance_types::{InstanceType, ZONE, ZONES};
use super::objects::*;

fn build_node(name: &str, instance_type: &str, zone: &str) -> [Value; 2] {
    initialize_claim(build_launched_claim(
        name,
        &build_unrestricted_pool("default"),
        InstanceType::from_name(instance_type),
        zone,
        "on-demand",
    ))
}

fn to_id(node: &str) -> NodeId {
    NodeId::Node(node.into())
}

/// The nodes `a` and `b` in two zones, with `count` pods of one zone spread assigned to each.
fn assign_spread_pods(count: usize) -> Snapshot {
    let nodes = [build_node("a", "m5.4xlarge", ZONES[0]), build_node("b", "m5.4xlarge", ZONES[1])];
    let pods = build_pods("web", 2 * count, &with_requests(10, 10).with(with_spread(select_app("web", ZONE))));
    let mut snapshot = build_snapshot(&[nodes.as_flattened(), &pods].concat());
    (0..2 * count).for_each(|index| snapshot.assign_pod(&format!("default/web-{index}"), to_id(["a", "b"][index % 2])));
    snapshot
}

#[test]
fn a_node_gets_no_pod_until_it_can_get_all_or_has_timed_out() {
    let snapshot = assign_spread_pods(3);
    let count_bindings = |held: &[&str], may_wait: bool| {
        planner::plan_bindings(&snapshot, &Vec::from_iter(held.iter().copied().map(to_id)), |_| may_wait).bindings.len()
    };
    assert_eq!(count_bindings(&["a"], true), 0);
    assert_eq!(count_bindings(&["a"], false), 1);
    assert_eq!(count_bindings(&["a", "b"], true), 6);
}

#[test]
fn a_burst_is_bound_one_node_at_a_time() {
    let plan = planner::plan_bindings(&assign_spread_pods(40), &["b", "a"].map(to_id), |_| true);
    let runs = plan.bindings.chunk_by(|first, second| first.1 == second.1).map(|run| (&*run[0].1, run.len()));
    assert_eq!(Vec::from_iter(runs), [("b", 40), ("a", 40)]);
}

#[test]
fn a_small_pod_is_evicted_after_a_large_one_whose_capacity_it_could_take() {
    let drain_start: Timestamp = LONG_AGO.parse().unwrap();
    let list_waiting_pods = |large_destination: &str, elapsed_minutes: i64| {
        let mut source = build_node("source", "m5.xlarge", ZONES[0]);
        source[0]["metadata"]["deletionTimestamp"] = json!(drain_start);
        let nodes = [source, build_node("a", large_destination, ZONES[0]), build_node("b", "m5.large", ZONES[0])];
        let pods = [("large", 1800), ("small", 500)]
            .map(|(name, cpu)| build_pod(name, name, &with_requests(cpu, 100)).with(with_running_node("source")));
        let mut snapshot = build_snapshot(&[nodes.as_flattened(), &pods].concat());
        snapshot.assign_pod("default/large", to_id("a"));
        snapshot.assign_pod("default/small", to_id("b"));
        let order = EvictionOrder::new(&snapshot, drain_start + SignedDuration::from_mins(elapsed_minutes));
        Vec::from_iter(snapshot.pods().filter(|pod| order.must_wait(pod)).map(|pod| pod.name().to_owned()))
    };
    assert_eq!(list_waiting_pods("m5.large", 0), ["small"]);
    assert_eq!(list_waiting_pods("m5.xlarge", 0), [""; 0]);
    assert_eq!(list_waiting_pods("m5.large", 5), [""; 0]);
}

#[test]
fn consolidation_launches_for_leftover_pods_only_once_its_evictions_have_stopped() {
    let drain_start: Timestamp = LONG_AGO.parse().unwrap();
    let count_launches = |reason: &str, elapsed_seconds: i64| {
        let [claim, node] = build_node("source", "m5.xlarge", ZONES[0]);
        let condition = json!({"type": "DisruptionReason", "status": "True", "reason": reason, "message": "", "lastTransitionTime": LONG_AGO});
        let claim =
            claim.with(json!({"metadata": {"deletionTimestamp": drain_start}, "status": {"conditions": [condition]}}));
        let pods = ["fits", "leftover"]
            .map(|name| build_pod(name, name, &with_requests(1500, 100)).with(with_running_node("source")));
        let objects = [
            [claim, node],
            build_node("a", "m5.large", ZONES[0]),
            [build_node_class(), build_pool("default", &["m5.large"])],
            pods,
        ];
        planner::plan_provisioning(
            &build_snapshot(objects.as_flattened()),
            drain_start + SignedDuration::from_secs(elapsed_seconds),
        )
        .launch
        .len()
    };
    assert_eq!(count_launches("Underutilized", 1), 0);
    assert_eq!(count_launches("Underutilized", 15), 1);
    assert_eq!(count_launches("Drifted", 1), 1);
}
