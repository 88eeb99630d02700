//! Drains of pods that do not behave like an ordinary Deployment's, and drains during which an interruption arrives.

use serde_json::{Value, json};

use super::{
    FAST_TIMINGS, apply_dedicated_pool, apply_unconsolidated_pool, build_pool_workload, compute_min_ready, create_pdb,
    drift_pool, is_deleting, match_app, wait_for_ready_claim,
};
use crate::harness::{Sandbox, Watch, as_str, get_name};
use crate::planning::objects::{JsonMerge, build_object};

#[test]
fn drains_obey_budgets_for_every_pod_until_an_interruption_forces_them() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let pods = s.start_watch("pods");
    let mut controller = s.start_controller(&[FAST_TIMINGS]);
    std::thread::scope(|scope| {
        scope.spawn(|| check_interruption_of_voluntary_drain(&s));
        scope.spawn(|| check_pods_that_tolerate_every_taint(&s, &pods));
    });
    check_drained_node_rejects_tolerant_pods(&s);
    check_pods_of_unknown_controller(&s, &mut controller);
}

fn list_live_pods(s: &Sandbox, app: &str, node: &Value) -> Vec<Value> {
    let mut pods = s.list_by_selector("pods", &format!("app={app}"));
    pods.retain(|pod| pod["spec"]["nodeName"] == *node && !is_deleting(pod));
    pods
}

fn check_interruption_of_voluntary_drain(s: &Sandbox) {
    apply_dedicated_pool(s, "warned", json!({}));
    let mut deployment = build_pool_workload("warned", 4);
    deployment["spec"]["template"]["spec"]["containers"][0]["image"] = "slow".into();
    s.create_object(deployment);
    s.wait_for_ready_pods("warned", 4);
    let claim = wait_for_ready_claim(s, "warned");
    let node = &claim["status"]["nodeName"];
    s.patch_world(json!({"unreadyImages": ["slow"]}));
    drift_pool(s, "warned");
    s.wait_until("the first eviction", || list_live_pods(s, "warned", node).len() == 3);
    s.assert_stable_for(2, "the drain waits for the successor", || list_live_pods(s, "warned", node).len() == 3);

    let instance_id = as_str(&claim["status"]["providerID"]).rsplit('/').next().unwrap();
    s.enqueue_message(json!({"source": "aws.ec2", "detail-type": "EC2 Spot Instance Interruption Warning",
        "detail": {"instance-id": instance_id}}));
    s.wait_until("the remaining pods to be evicted", || list_live_pods(s, "warned", node).is_empty());
}

fn check_pods_that_tolerate_every_taint(s: &Sandbox, pods: &Watch) {
    apply_dedicated_pool(s, "tolerant", json!({}));
    create_pdb(s, "tolerant", json!({"maxUnavailable": 1}));
    s.create_object(
        build_pool_workload("tolerant", 3)
            .with(json!({"spec": {"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}}})),
    );
    let node = s.wait_for_ready_pods("tolerant", 3)[0]["spec"]["nodeName"].clone();
    drift_pool(s, "tolerant");
    s.wait_until("the drifted node to be removed", || s.get("nodes", as_str(&node)).is_none());
    s.wait_until("its pods to be gone", || list_live_pods(s, "tolerant", &node).is_empty());
    s.wait_for_ready_pods("tolerant", 3);
    assert_eq!(compute_min_ready(pods, 3, match_app("tolerant")), 2);
    let created_count = pods.list_added().into_iter().filter(match_app("tolerant")).count();
    assert_eq!(created_count, 6, "a successor was scheduled on the draining node");
}

/// The Deployment `tolerant` runs on another node, and the drained one never had a pod of it.
fn check_drained_node_rejects_tolerant_pods(s: &Sandbox) {
    apply_dedicated_pool(s, "drained", json!({}));
    s.create_object(build_pool_workload("drained", 1));
    s.wait_for_ready_pods("drained", 1);
    let claim = wait_for_ready_claim(s, "drained");
    s.inject_fault(json!({"action": "TerminateInstances", "stall": "before"}));
    s.scale_deployment("drained", 0);
    s.run_kubectl(&["delete", "nodeclaim", get_name(&claim), "--wait=false"]);
    s.wait_until_stalled("TerminateInstances");
    let node = s.get("nodes", as_str(&claim["status"]["nodeName"])).unwrap();
    assert_eq!(node["status"]["allocatable"]["pods"], "0");
    s.clear_faults();
}

/// The test acts as the operator: it recreates a pod only after that pod is deleted.
fn check_pods_of_unknown_controller(s: &Sandbox, controller: &mut crate::harness::Controller) {
    apply_dedicated_pool(s, "operated", json!({}));
    let owner = s.create_object(build_object("v1", "ConfigMap", "operator"));
    let create_member = |pod_name: &str| {
        let reference = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "operator", "uid": owner["metadata"]["uid"], "controller": true});
        s.create_object(
            build_object("v1", "Pod", pod_name)
                .with(build_pool_workload("operated", 0)["spec"]["template"].clone())
                .with(json!({"metadata":
            {"ownerReferences": [reference], "annotations": {"sandbox.dovetail.sh/stop-seconds": "30"}}})),
        );
    };
    (0..4).for_each(|index| create_member(&format!("member-{index}")));
    let node = s.wait_for_ready_pods("operated", 4)[0]["spec"]["nodeName"].clone();
    let count_live_pods = || list_live_pods(s, "operated", &node).len();
    drift_pool(s, "operated");
    s.wait_until("the first eviction", || count_live_pods() == 3);
    controller.restart();
    s.assert_stable_for(4, "only one pod is down", || count_live_pods() == 3);

    let evicted = s.list_by_selector("pods", "app=operated").into_iter().find(is_deleting).unwrap();
    controller.kill();
    s.run_kubectl(&["delete", "pod", get_name(&evicted), "--force"]);
    create_member(get_name(&evicted));
    controller.restart();
    s.wait_until("the second eviction", || count_live_pods() == 2);
}
