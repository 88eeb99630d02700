//! Placement and disruption do not disturb the nodes that are retained, or their pods.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::chaos::proxy::ApiFault;
use super::chaos::start_controller_manager;
use super::{
    FAST_TIMINGS, apply_dedicated_pool, apply_unconsolidated_pool, build_pool_workload, drift_pool,
    has_disrupted_taint, is_cordoned, list_claims, match_app, restrict_pool, set_disruption,
};
use crate::harness::{Sandbox, Watch, as_array, as_str, get_name, is_ready};
use crate::planning::objects::JsonMerge;

const MAX_HOLD_MILLISECONDS: i64 = 5000;
const NODE_WATCH_LAG: Duration = Duration::from_secs(5);

#[test]
fn no_retained_node_is_cordoned_while_it_runs_workload_pods() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    s.patch_world(json!({"podReadySeconds": 2}));
    let (nodes, pods) = (s.start_watch("nodes"), s.start_watch("pods"));
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    std::thread::scope(|scope| {
        scope.spawn(|| check_consolidation_onto_running_nodes(&s, &nodes));
        scope.spawn(|| check_slow_drain_onto_replacement(&s, &nodes, &pods));
        scope.spawn(|| check_release_after_foreign_binding(&s));
    });
}

fn build_pool_deployment(pool: &str, app: &str, replicas: usize, cpu: &str) -> Value {
    let mut deployment = crate::harness::build_deployment(app, replicas, cpu, "100Mi");
    let spec = &build_pool_workload(pool, 0)["spec"]["template"]["spec"];
    for field in ["nodeSelector", "tolerations"] {
        deployment["spec"]["template"]["spec"][field] = spec[field].clone();
    }
    deployment
}

fn get_node_name(pod: &Value) -> &str {
    as_str(&pod["spec"]["nodeName"])
}

fn check_consolidation_onto_running_nodes(s: &Sandbox, nodes: &Watch) {
    apply_dedicated_pool(s, "packed", json!({}));
    restrict_pool(s, "packed", &["m5.xlarge"], "on-demand");
    s.create_object(build_pool_deployment("packed", "web", 2, "1200m"));
    s.wait_for_ready_pods("web", 2);
    let protected = json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}});
    s.create_object(build_pool_deployment("packed", "db", 2, "2500m").with(json!({"spec": {"template": protected}})));
    let databases = s.wait_for_ready_pods("db", 2);
    let is_retained = |node: &Value| databases.iter().any(|pod| get_node_name(pod) == get_name(node));
    s.wait_until("the holds to end", || {
        !s.list_objects("nodes").iter().any(|node| is_retained(node) && is_cordoned(node))
    });
    sleep(Duration::from_secs(1));

    let first_index = nodes.get_events().len();
    set_disruption(s, "packed", json!({"consolidateAfter": "0s"}));
    s.wait_until("web's node to be removed", || list_claims(s, "packed").len() == 2);
    s.wait_for_ready_pods("web", 2);
    for node in nodes.get_events()[first_index..].iter().map(|event| &event["object"]).filter(|node| is_retained(node))
    {
        assert!(
            !is_cordoned(node) && !has_disrupted_taint(node),
            "the staying node {} was cordoned or tainted",
            get_name(node)
        );
    }
}

/// The four evictions take at least 6 s, because each waits for the previous replacement pod.
fn check_slow_drain_onto_replacement(s: &Sandbox, nodes: &Watch, pods: &Watch) {
    apply_dedicated_pool(s, "slow", json!({}));
    s.create_object(build_pool_workload("slow", 4));
    let source = get_node_name(&s.wait_for_ready_pods("slow", 4)[0]).to_owned();
    drift_pool(s, "slow");
    s.wait_until("the drifted node to be removed", || s.get("nodes", &source).is_none());
    let replacement = get_node_name(&s.wait_for_ready_pods("slow", 4)[0]).to_owned();

    let (node_events, pod_events) = (nodes.get_events(), pods.get_events());
    let find_time = |events: &[Value], matches: &dyn Fn(&Value) -> bool| {
        events.iter().find(|event| matches(&event["object"])).unwrap()["at"].as_i64().unwrap()
    };
    let tainted_at = find_time(&node_events, &|node| get_name(node) == source && has_disrupted_taint(node));
    let ready_at = find_time(&node_events, &|node| get_name(node) == replacement && is_ready(node));
    assert!(
        tainted_at >= ready_at,
        "the source was tainted {} ms before its replacement was Ready",
        ready_at - tainted_at
    );
    let bound_at = find_time(&pod_events, &|pod| get_node_name(pod) == replacement);
    let last_cordoned = node_events
        .iter()
        .rposition(|event| get_name(&event["object"]) == replacement && is_cordoned(&event["object"]));
    let released_at = find_time(&node_events[last_cordoned.unwrap() + 1..], &|node| get_name(node) == replacement);
    assert!(
        released_at - bound_at <= MAX_HOLD_MILLISECONDS,
        "released {} ms after the first binding",
        released_at - bound_at
    );
}

#[test]
fn no_pod_is_deleted_by_a_controller_manager_that_lags_behind_a_taint_removal() {
    let s = Sandbox::with_flags(&["--bare"]);
    let (proxy, _controller_manager) = start_controller_manager(&s);
    apply_unconsolidated_pool(&s);
    let pods = s.start_watch("pods");
    // With permission to patch pods, Dovetail binds them; without it, kube-scheduler does.
    for (pool, may_patch_pods) in [("scheduled", false), ("bound", true)] {
        let _controller = s.start_controller(&[FAST_TIMINGS, ("SURGE", &may_patch_pods.to_string())]);
        apply_dedicated_pool(&s, pool, json!({"startupTaints": [{"key": "agent-not-ready", "effect": "NoExecute"}]}));
        s.create_object(build_pool_workload(pool, 10));
        let node = s.wait_for_value("a held node without the not-ready taint", || {
            let is_starting =
                |node: &Value| node["spec"]["taints"].to_string().contains("node.kubernetes.io/not-ready");
            let mut nodes = s.list_by_selector("nodes", &format!("karpenter.sh/nodepool={pool}")).into_iter();
            nodes.find(|node| is_ready(node) && is_cordoned(node) && !is_starting(node))
        });
        proxy.inject_fault(ApiFault::LaggingNodeWatch, NODE_WATCH_LAG);
        s.run_kubectl(&["taint", "node", get_name(&node), "agent-not-ready-"]);
        sleep(NODE_WATCH_LAG);
        let running = s.wait_for_ready_pods(pool, 10);
        assert_eq!(
            pods.list_added().into_iter().filter(match_app(pool)).count(),
            10,
            "{pool}: pods were deleted and recreated"
        );
        let has_toleration =
            |pod: &Value| as_array(&pod["spec"]["tolerations"]).iter().any(|entry| entry["key"] == "agent-not-ready");
        assert!(running.iter().all(|pod| has_toleration(pod) == may_patch_pods));
    }
}

fn check_release_after_foreign_binding(s: &Sandbox) {
    apply_dedicated_pool(s, "early", json!({"startupTaints": [{"key": "never-removed", "effect": "NoSchedule"}]}));
    s.create_object(build_pool_workload("early", 1));
    let held = s.wait_for_value("a held node", || {
        s.list_by_selector("nodes", "karpenter.sh/nodepool=early")
            .into_iter()
            .find(|node| is_ready(node) && is_cordoned(node))
    });
    s.create_object(build_pool_workload("tolerant", 1).with(json!({"spec": {"template": {"spec":
        {"nodeSelector": {"karpenter.sh/nodepool": "early"}, "tolerations": [{"operator": "Exists"}]}}}})));
    s.wait_for_ready_pods("tolerant", 1);
    let started = std::time::Instant::now();
    s.wait_until("the release", || !is_cordoned(&s.get("nodes", get_name(&held)).unwrap()));
    assert!(started.elapsed().as_millis() as i64 <= MAX_HOLD_MILLISECONDS, "released after {:?}", started.elapsed());
}
