//! Checks Dovetail's bindings, made concurrently with kube-scheduler's during pod churn, against the independent
//! scheduling rules.
//!
//! `DOVETAIL_TEST_SEED` sets the random seed, and `DOVETAIL_TEST_STEPS` the number of steps.

use std::collections::{BTreeMap, BTreeSet};
use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::{apply_unconsolidated_pool, is_cordoned, is_held, read_audit_log, read_env_number};
use crate::harness::{Sandbox, as_array, as_str, build_deployment, get_name, is_ready};
use crate::planning::objects::{
    JsonMerge, build_bound_pvc, build_daemon_set, build_object, require_in, select_app, with_affinity, with_host_port,
    with_requests, with_spread,
};
use crate::planning::rules::{Cluster, Pod};

const ZONE: &str = "topology.kubernetes.io/zone";
const HOSTNAME: &str = "kubernetes.io/hostname";
const MAX_REPLICAS: usize = 6;
/// A binding cannot have a precondition on the node, so two schedulers that bind concurrently cannot see each other's
/// bindings. A binding is accepted if it was valid within this many milliseconds before it was made.
const RACE_WINDOW_MS: i64 = 1000;

#[test]
fn no_binding_violates_a_constraint_during_pod_churn() {
    let s = Sandbox::with_flags(&["--audit"]);
    s.patch_world(
        json!({"devicePluginSeconds": 2, "csiDriverSeconds": 2, "volumeLimit": 2, "startupTaints": {"starting": 1}}),
    );
    apply_unconsolidated_pool(&s);
    let types = require_in("node.kubernetes.io/instance-type", &["m5.large", "m5.xlarge", "g4dn.xlarge"]);
    let template = json!({"requirements": [types, require_in("karpenter.sh/capacity-type", &["on-demand"])],
        "startupTaints": [{"key": "starting", "effect": "NoSchedule"}]});
    s.patch_object("nodepools", "default", json!({"spec": {"template": {"spec": template}}}));
    let mut agent = build_daemon_set("agent", &build_agent_spec());
    agent["metadata"] = json!({"name": "agent"});
    s.create_object(agent);
    let watches = ["pods", "nodes", "csinodes"].map(|kind| s.start_watch(kind));
    let _controller = s.start_controller(&[("DOVETAIL_TIMINGS", "hold_stall_timeout=5s,replan=2s")]);
    let (mut replicas, volumes) = start_workloads(&s);
    s.wait_until("a first pod to run", || s.list_by_selector("pods", "app=plain").iter().any(is_ready));

    let mut rng = fastrand::Rng::with_seed(read_env_number("DOVETAIL_TEST_SEED", 1));
    let is_released = |node: &Value| is_ready(node) && !is_held(node) && node["metadata"]["finalizers"].is_array();
    let cordoned = s.wait_for_value("a released node", || {
        s.list_objects("nodes").into_iter().find(|node| is_released(node) && !has_gpu(node))
    });
    s.run_kubectl(&["cordon", get_name(&cordoned)]);
    for _ in 0..read_env_number("DOVETAIL_TEST_STEPS", 30) {
        let (&(kind, app), count) = rng.choice(&mut replicas).unwrap();
        *count = rng.usize(1..=MAX_REPLICAS);
        s.patch_object(kind, app, json!({"spec": {"replicas": count}}));
        s.delete_object("pods", get_name(rng.choice(&s.list_by_selector("pods", "app!=agent")).unwrap()));
        sleep(Duration::from_millis(rng.u64(..400)));
    }
    let wait_for_workloads = || replicas.iter().for_each(|((_, app), count)| drop(s.wait_for_ready_pods(app, *count)));
    wait_for_workloads();

    // These pods request one GPU more than the cluster has.
    let count = s.list_objects("nodes").iter().filter(|node| has_gpu(node)).count() + 1;
    s.create_object(build_object("scheduling.k8s.io/v1", "PriorityClass", "urgent").with(json!({"value": 1000})));
    s.create_object(build_workload(
        "urgent",
        count,
        100,
        build_gpu_spec().with(json!({"priorityClassName": "urgent"})),
    ));
    s.wait_for_ready_pods("urgent", count);
    s.wait_until("a preemption", || !s.list_events("Preempted").is_empty());
    wait_for_workloads();
    s.wait_until("every node to run its daemon, and no hold to be left", || {
        let (nodes, daemons) = (s.list_objects("nodes"), s.list_by_selector("pods", "app=agent"));
        !nodes.iter().any(is_held) && daemons.iter().filter(|pod| is_ready(pod)).count() == nodes.len()
    });
    let still_cordoned: Vec<_> = s.list_objects("nodes").into_iter().filter(is_cordoned).collect();
    assert_eq!(Vec::from_iter(still_cordoned.iter().map(get_name)), [get_name(&cordoned)]);

    let mut history: Vec<_> = watches.iter().flat_map(|watch| watch.get_events()).collect();
    history.sort_by_key(|event| get_resource_version(&event["object"]));
    let (bound, race_count) = check_bindings(&history, &read_audit_log(&s), &volumes);
    println!("bindings by app: {bound:?}; {race_count} crossed a change that came at the same moment");
    for app in ["plain", "zonal", "apart", "close", "port", "gpu", "db"] {
        assert!(bound.contains_key(app), "Dovetail bound no pod of {app}");
    }
}

/// The pod spec of a DaemonSet without tolerations, whose pod is created only after the startup taint is removed.
fn build_agent_spec() -> Value {
    with_requests(400, 200).with(json!({"priorityClassName": "system-node-critical"}))
}

fn build_gpu_spec() -> Value {
    json!({"containers": [{"name": "gpu", "image": "app", "resources": {"limits": {"nvidia.com/gpu": "1"}}}]})
}

fn has_gpu(node: &Value) -> bool {
    node["metadata"]["labels"]["node.kubernetes.io/instance-type"] == "g4dn.xlarge"
}

fn get_resource_version(object: &Value) -> u64 {
    as_str(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

fn build_workload(app: &str, replicas: usize, millicores: u32, spec: Value) -> Value {
    build_deployment(app, replicas, &format!("{millicores}m"), "256Mi")
        .with(json!({"spec": {"template": {"spec": spec}}}))
}

/// Returns each workload's replica count by kind and name, and the volumes with their PVCs.
fn start_workloads(s: &Sandbox) -> (BTreeMap<(&'static str, &'static str), usize>, Vec<Value>) {
    let zones = ["us-east-1a", "us-east-1b"];
    let volumes: Vec<_> =
        (0..MAX_REPLICAS).flat_map(|n| build_bound_pvc("default", &format!("data-db-{n}"), &[zones[n % 2]])).collect();
    volumes.iter().rev().for_each(|volume| drop(s.create_object(volume.clone())));
    s.wait_until("the volumes to be bound", || {
        s.list_objects("persistentvolumeclaims").iter().all(|claim| claim["status"]["phase"] == "Bound")
    });
    let disk = json!({"metadata": {"name": "data"}, "spec": volumes[0]["spec"]});
    let stateful = json!({"podManagementPolicy": "Parallel", "volumeClaimTemplates": [disk]});
    s.create_object(build_workload("db", 4, 200, json!({})).with(json!({"kind": "StatefulSet", "spec": stateful})));

    let deployments = [
        ("plain", 4, 700, json!({})),
        ("zonal", 4, 500, with_spread(select_app("zonal", ZONE))),
        ("apart", 3, 300, with_affinity("podAntiAffinity", select_app("apart", HOSTNAME))),
        ("close", 3, 600, with_affinity("podAffinity", select_app("close", ZONE))),
        ("port", 3, 100, with_host_port(8080)),
        ("gpu", 2, 100, build_gpu_spec()),
        ("tolerant", 1, 300, json!({"tolerations": [{"operator": "Exists"}]})),
    ];
    let mut replicas = BTreeMap::from([(("statefulsets", "db"), 4)]);
    for (app, count, millicores, spec) in deployments {
        s.create_object(build_workload(app, count, millicores, spec));
        replicas.insert(("deployments", app), count);
    }
    (replicas, volumes)
}

/// Returns the number of pods that Dovetail bound per app, and the number of bindings that were valid only earlier
/// within `RACE_WINDOW_MS`.
fn check_bindings(history: &[Value], audit: &[Value], volumes: &[Value]) -> (BTreeMap<String, usize>, usize) {
    let is_binding =
        |entry: &&Value| entry["objectRef"]["subresource"] == "binding" && entry["responseStatus"]["code"] == 201;
    let uids: BTreeSet<_> = audit.iter().filter(is_binding).map(|entry| as_str(&entry["objectRef"]["uid"])).collect();
    let mut seen = BTreeSet::new();
    let mut is_dovetail_binding = |index: &usize| {
        let pod = &history[*index]["object"];
        let uid = as_str(&pod["metadata"]["uid"]);
        uids.contains(uid) && pod["spec"]["nodeName"].is_string() && seen.insert(uid)
    };
    let binding_indexes: Vec<_> = (0..history.len()).filter(&mut is_dovetail_binding).collect();
    assert_eq!(binding_indexes.len(), uids.len());

    let (mut bound, mut race_count) = (BTreeMap::new(), 0);
    for &index in &binding_indexes {
        let pod = &history[index]["object"];
        // Check against the cluster after the first `event_count` events, plus Dovetail's own later bindings.
        let violations_as_of = |event_count: usize| {
            let since = binding_indexes
                .iter()
                .filter(|other| (event_count..index).contains(other))
                .map(|other| &history[*other]);
            find_violations(&replay_events(history[..event_count].iter().chain(since), volumes), pod)
        };
        let violations = violations_as_of(index);
        if !violations.is_empty() {
            let get_time_ms = |event: usize| history[event]["at"].as_i64().unwrap();
            let mut recent =
                (0..index).rev().take_while(|&event| get_time_ms(index) - get_time_ms(event) < RACE_WINDOW_MS);
            assert!(
                recent.any(|event_count| violations_as_of(event_count).is_empty()),
                "{}: {violations:?}",
                get_name(pod)
            );
            println!("{} crossed another change: {violations:?}", get_name(pod));
            race_count += 1;
        }
        *bound.entry(as_str(&pod["metadata"]["labels"]["app"]).to_owned()).or_default() += 1;
    }
    (bound, race_count)
}

fn replay_events<'a>(events: impl Iterator<Item = &'a Value>, volumes: &[Value]) -> Cluster {
    let mut objects = BTreeMap::new();
    for event in events {
        let key = (as_str(&event["object"]["kind"]), get_name(&event["object"]));
        if event["type"] == "DELETED" {
            objects.remove(&key)
        } else {
            objects.insert(key, &event["object"])
        };
    }
    Cluster::new(&Vec::from_iter(objects.into_values().chain(volumes).cloned()))
}

/// Returns the reasons for which kube-scheduler would reject `pod` on its node, ignoring the hold, and the violations
/// of Dovetail's own binding preconditions.
fn find_violations(cluster: &Cluster, pod: &Value) -> Vec<String> {
    let (mut cluster, target) = (cluster.clone(), as_str(&pod["spec"]["nodeName"]));
    let node_index = cluster.nodes.iter().position(|node| node.name == target).unwrap();
    let (node, drivers) = (cluster.get("Node", target).clone(), cluster.get("CSINode", target).clone());
    let state_node = &mut cluster.nodes[node_index];
    state_node.cordoned = false;
    state_node.taints.retain(|taint| taint["key"] != "node.kubernetes.io/unschedulable");
    let is_starting = !state_node.taints.is_empty();
    if !state_node.pods.iter().any(|pod| pod.labels["app"] == "agent") {
        state_node.pods.push(Pod::new(&json!({"spec": build_agent_spec()})));
    }
    let has_disk = as_array(&pod["spec"]["volumes"]).iter().any(|volume| volume["persistentVolumeClaim"].is_object());
    let dovetail_checks = [
        ("the node is not held", !is_held(&node)),
        ("the node is still starting", is_starting || !is_ready(&node)),
        ("the CSI driver has not started", has_disk && drivers.is_null()),
    ];
    let violated = cluster.find_violations(&Pod::new(pod), node_index).into_iter().map(|rule| format!("{rule:?}"));
    violated
        .chain(dovetail_checks.into_iter().filter(|(_, is_violated)| *is_violated).map(|(message, _)| message.into()))
        .collect()
}
