//! Plans that react to observed cluster state: predictions that kube-scheduler rejects, late labels that DaemonSets
//! select, unparsable limits and shares in deficit.

use dovetail::cluster::{Object, Snapshot};
use dovetail::planner::disruption::{self, CandidateEvaluator, TimerPolicy};
use dovetail::planner::{self, PodOutcome, shares};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::instance_types::{CAPACITY, InstanceType, TYPE, ZONES};
use super::objects::*;
use super::{build_snapshot, plan_consolidation, plan_provisioning};

fn get_time_after(seconds: i64) -> Timestamp {
    LONG_AGO.parse::<Timestamp>().unwrap() + SignedDuration::from_secs(seconds)
}

fn build_node(name: &str, pool: &Value, instance_type: &str, capacity_type: &str) -> [Value; 2] {
    initialize_claim(build_launched_claim(name, pool, InstanceType::from_name(instance_type), ZONES[0], capacity_type))
}

fn mark_unschedulable(pod: Value) -> Value {
    let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
    pod.with(json!({"metadata": {"uid": "1", "creationTimestamp": LONG_AGO},
        "status": {"phase": "Pending", "conditions": [condition]}}))
}

fn annotate(object: Value, name: &str, value: &str) -> Value {
    object.with(json!({"metadata": {"annotations": {format!("dovetail.sh/{name}"): value}}}))
}

#[test]
fn a_node_that_kube_scheduler_keeps_rejecting_is_excluded() {
    let pool = build_pool("default", &["m5.xlarge"]);
    let pod = mark_unschedulable(build_pod("web", "web", &with_requests(500, 100)));
    let snapshot = build_snapshot(
        &[&build_node("a", &pool, "m5.xlarge", "on-demand")[..], &[build_node_class(), pool, pod]].concat(),
    );
    let explain = |seconds| planner::explain_pod(&snapshot, "default/web", get_time_after(seconds)).unwrap();
    assert!(matches!(explain(59).outcome, PodOutcome::Fits { .. }) && explain(59).rejecting_nodes.is_empty());
    assert!(matches!(explain(61).outcome, PodOutcome::Launch(_)));
    assert_eq!(explain(61).rejecting_nodes, ["a".into()]);
}

#[test]
fn no_pod_is_planned_onto_a_node_that_has_missed_its_initialization_deadline() {
    let pool = build_pool("default", &["m5.xlarge"]);
    let [mut claim, node] = build_node("a", &pool, "m5.xlarge", "on-demand");
    claim["status"]["conditions"].as_array_mut().unwrap().retain(|condition| condition["type"] != "Initialized");
    let snapshot =
        build_snapshot(&[claim, node, build_node_class(), pool, build_pod("web", "web", &with_requests(500, 100))]);
    let launch_counts =
        [899, 900].map(|seconds| planner::plan_provisioning(&snapshot, get_time_after(seconds)).launch.len());
    assert_eq!(launch_counts, [0, 1]);
}

#[test]
fn a_daemon_set_that_requests_an_absent_resource_blocks_no_launch_and_replaces_no_node() {
    let pool = build_pool("default", &["m5.xlarge"]);
    let container = json!({"name": "fuse", "image": "app", "resources": {"limits": {"example.com/fuse": "1"}}});
    let daemon = build_daemon_set("fuse", &json!({"containers": [container]}));
    let web = build_pod("web", "web", &with_requests(500, 100));
    let plan = plan_provisioning(&[build_node_class(), pool.clone(), daemon.clone(), web.clone()]);
    let requests = plan["launch"][0]["claim"]["spec"]["resources"]["requests"].as_object().unwrap();
    assert!(requests.keys().eq(["cpu", "memory", "pods"]), "{requests:?}");

    let mut pending = build_daemon_pod(&daemon, "a");
    (pending["spec"]["nodeName"], pending["status"]) = (Value::Null, Value::Null);
    let others =
        [build_node_class(), pool.clone(), daemon, mark_unschedulable(pending), web.with(with_running_node("a"))];
    let (snapshot, now) = (
        build_snapshot(&[&build_node("a", &pool, "m5.xlarge", "on-demand")[..], &others].concat()),
        get_time_after(600),
    );
    assert!(
        disruption::find_nodes_to_replace(
            &snapshot,
            &CandidateEvaluator::new(&snapshot, TimerPolicy::Respect, now),
            now
        )
        .is_empty()
    );
}

#[test]
fn a_daemon_set_that_selects_a_late_label_is_counted_once_a_node_has_the_label() {
    let pool = build_pool("default", &["m5.large", "m5.xlarge"]);
    let daemon = build_daemon_set(
        "agent",
        &with_requests(1000, 100).with(json!({"nodeSelector": {"example.com/feature": "yes"}})),
    );
    let get_launched_type = |label: &str| {
        let [claim, node] = build_node("a", &pool, "m5.large", "on-demand");
        let node = node.with(json!({"metadata": {"labels": {"example.com/feature": label}}}));
        let pods = [
            build_pod("old", "old", &with_requests(800, 100)).with(with_running_node("a")),
            build_pod("web", "web", &with_requests(1500, 100)),
        ];
        let plan =
            plan_provisioning(&[&[claim, node, build_node_class(), pool.clone(), daemon.clone()][..], &pods].concat());
        plan["launch"][0]["instanceType"].clone()
    };
    assert_eq!(["no", "yes"].map(get_launched_type), ["m5.large", "m5.xlarge"]);
}

/// Returns whether the annotation could be read.
fn apply_policy(snapshot: &mut Snapshot, name: &str, value: &str) -> bool {
    let namespace = annotate(build_namespace("kube-system", json!({})), name, value);
    snapshot.apply_object(Object::Namespace(serde_json::from_value(namespace).unwrap())).is_ok()
}

#[test]
fn an_unreadable_limit_stops_launches_until_it_is_corrected() {
    for (name, mistyped, corrected) in [("limits", "cpu=194, node=50", "cpu=194"), ("pods-per-node", "4O", "40")] {
        let mut snapshot = build_snapshot(&[
            build_node_class(),
            build_pool("default", &["m5.large"]),
            build_pod("web", "web", &with_requests(500, 100)),
        ]);
        assert!(!apply_policy(&mut snapshot, name, mistyped));
        let plan = planner::plan_provisioning(&snapshot, get_time_after(0));
        assert!(plan.launch.is_empty() && plan.unschedulable[0].reason.to_string().contains(name));
        assert!(apply_policy(&mut snapshot, name, corrected));
        assert_eq!(planner::plan_provisioning(&snapshot, get_time_after(0)).launch.len(), 1);
    }
}

#[test]
fn unreadable_commitments_stop_the_replacement_of_nodes_that_may_be_prepaid() {
    let pool = build_pool("default", &["c5.xlarge", "m5.2xlarge"]);
    let others = [
        build_node_class(),
        pool.clone(),
        build_pod("web", "web", &with_requests(1000, 100)).with(with_running_node("a")),
    ];
    let mut snapshot = build_snapshot(&[&build_node("a", &pool, "m5.2xlarge", "on-demand")[..], &others].concat());
    assert_eq!(planner::plan_consolidation(&snapshot, get_time_after(600)).remove.len(), 1);
    assert!(!apply_policy(&mut snapshot, "commitments", "instances=1 typo=m5.2xlarge"));
    assert!(planner::plan_consolidation(&snapshot, get_time_after(600)).remove.is_empty());
}

/// Three spot nodes of one type and zone, each with two of a workload's six pods.
fn build_spot_cluster(annotate_pool: impl Fn(Value) -> Value, annotate_pod: impl Fn(Value) -> Value) -> Vec<Value> {
    let pool = build_unrestricted_pool("default").with(with_requirement(require_in(CAPACITY, &["spot", "on-demand"])));
    let pool = annotate_pool(pool.with(with_requirement(require_in(TYPE, &["m5.xlarge"]))));
    let mut objects = vec![build_node_class(), pool.clone()];
    for node in ["a", "b", "c"] {
        objects.extend(build_node(node, &pool, "m5.xlarge", "spot"));
        let pods = [0, 1].map(|index| {
            build_pod(&format!("{node}{index}"), "web", &with_requests(900, 100)).with(with_running_node(node))
        });
        objects.extend(pods.map(&annotate_pod));
    }
    objects
}

#[test]
fn each_kind_of_share_is_restored_within_the_budget() {
    let on_demand = |object| annotate(object, "on-demand-share", "50%");
    let clusters = [
        (build_spot_cluster(|pool| pool, on_demand), "on-demand"),
        (build_spot_cluster(on_demand, |pod| pod), "on-demand"),
        (build_spot_cluster(|pool| pool, |pod| annotate(pod, "spot-pool-share", "30%")), "spot"),
    ];
    for (objects, expected_capacity_type) in clusters {
        let (snapshot, now) = (build_snapshot(&objects), get_time_after(600));
        let candidates = Vec::from_iter(shares::find_candidates(&snapshot).into_iter().map(|node| node.id.clone()));
        let mut simulation = disruption::fork_for_simulation(&snapshot, TimerPolicy::Respect, now);
        let plan_moves =
            |budget| shares::plan_commands(&simulation, &candidates, [("default".into(), budget)].into(), now);
        assert_eq!([0, 1, 3].map(|budget| plan_moves(budget).len()), [0, 1, 2]);
        let commands = plan_moves(3);
        assert_eq!(commands[0].launch[0].capacity_type.as_str(), expected_capacity_type);
        commands.iter().for_each(|command| command.apply_to(&mut simulation));
        assert!(shares::plan_commands(&simulation, &candidates, [("default".into(), 3)].into(), now).is_empty());
    }
    assert!(shares::find_candidates(&build_snapshot(&build_spot_cluster(|pool| pool, |pod| pod))).is_empty());
}

#[test]
fn a_share_in_deficit_does_not_block_consolidation() {
    let plan = plan_consolidation(&build_spot_cluster(|pool| pool, |pod| annotate(pod, "on-demand-share", "50%")));
    assert_eq!(plan["remove"].as_array().unwrap().len(), 1, "{plan}");
}
