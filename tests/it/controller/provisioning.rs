use std::collections::BTreeSet;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::json;

use super::{
    apply_dedicated_pool, apply_unconsolidated_pool, build_pool_workload, list_api_writes, list_claims, wait_for_event,
    wait_for_ready_claim,
};
use crate::harness::{DOVETAIL, Sandbox, as_array, as_str, build_deployment, get_condition, get_name, is_ready};

#[test]
fn pods_get_nodes_despite_invalid_objects_and_then_the_controller_stops_writing() {
    let s = Sandbox::with_flags(&["--audit"]);
    check_missing_configuration_errors(&s);

    apply_unconsolidated_pool(&s);
    // The schema accepts this `expireAfter`, but it overflows the duration type.
    apply_dedicated_pool(&s, "malformed", json!({"expireAfter": "9999999999h"}));
    let missing_class = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "absent"});
    apply_dedicated_pool(&s, "classless", json!({"nodeClassRef": missing_class}));
    let controller = s.start_controller(&[]);
    s.wait_until("the pool to be Ready", || is_ready(&s.get("nodepools", "default").unwrap()));
    s.create_deployment("huge", 1, "900", "1Gi");
    s.create_deployment("web", 6, "500m", "1Gi");

    let pods = s.wait_for_ready_pods("web", 6);
    assert!(wait_for_event(&s, "FailedScheduling", "huge").contains("900"));
    assert!(wait_for_event(&s, "Scheduled", "web").starts_with("Successfully assigned default/web-"));
    assert!(wait_for_event(&s, "Nominated", "web").contains("nodeclaim/default-"));
    assert!(controller.read_log().lines().any(|line| line.contains("cannot be read") && line.contains("malformed")));
    assert_eq!(
        get_condition(&s.get("nodepools", "classless").unwrap(), "NodeClassReady")["reason"],
        "NodeClassNotFound"
    );
    s.patch_object("nodepools", "classless", json!({"spec": {"template": {"spec": {"expireAfter": "9999999999h"}}}}));
    assert!(wait_for_event(&s, "Unreadable", "classless").contains("9999999999h"));

    let used_nodes: BTreeSet<_> = pods.iter().map(|pod| as_str(&pod["spec"]["nodeName"])).collect();
    s.wait_until("the claims to be Ready", || s.list_objects("nodeclaims").iter().all(is_ready));
    s.wait_until("the holds to end", || {
        s.list_objects("nodes").iter().all(|node| node["spec"]["unschedulable"].is_null())
    });
    assert_eq!(s.list_objects("nodeclaims").len(), used_nodes.len());
    for node in s.list_objects("nodes") {
        assert_eq!(node["metadata"]["labels"]["karpenter.sh/initialized"], "true");
        assert_eq!(node["metadata"]["finalizers"], json!(["karpenter.sh/termination"]));
        assert!(as_array(&node["spec"]["taints"]).iter().all(|taint| taint["key"] != "karpenter.sh/unregistered"));
    }
    s.wait_until("the pool to count its nodes", || {
        let pool = s.get("nodepools", "default").unwrap();
        pool["status"]["nodes"] == used_nodes.len()
            && get_condition(&pool, "NodeRegistrationHealthy")["status"] == "True"
    });

    let mut last_write = (0, Instant::now());
    s.wait_until("the controller to stop writing", || {
        let count = list_api_writes(&s).len();
        if count != last_write.0 {
            last_write = (count, Instant::now());
        }
        last_write.1.elapsed() > Duration::from_secs(3)
    });
    assert!(
        controller.read_log().lines().all(|line| line.starts_with("{\"timestamp\"")),
        "logs are JSON off a terminal"
    );
}

fn check_missing_configuration_errors(s: &Sandbox) {
    let read_error = |command: &mut Command| {
        let output = command.arg("run").output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    for (variable, missing) in [
        ("CLUSTER_NAME", "cluster name"),
        ("KUBECONFIG", "no Kubernetes cluster"),
        ("AWS_ACCESS_KEY_ID", "credentials"),
    ] {
        let message = read_error(s.build_command(DOVETAIL).env_remove(variable));
        assert!(message.contains(missing), "without {variable}: {message}");
    }
}

#[test]
fn overestimated_allocatable_causes_one_extra_round_only_once_across_a_restart() {
    // All claims must launch before the first node reports its size. The API server delays a create by 2 s if its CRD is
    // under 2 s old, which may apply to only some of them.
    let s = Sandbox::with_flags(&["--boot-delay", "5s"]);
    s.patch_world(json!({"memoryShortfall": 0.05}));
    apply_unconsolidated_pool(&s);
    let types = json!([
        {"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["m5.2xlarge"]},
        {"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]},
    ]);
    s.patch_object("nodepools", "default", json!({"spec": {"template": {"spec": {"requirements": types}}}}));

    // The predicted allocatable fits five of these pods per node; the actual allocatable fits four.
    let claims = s.start_watch("nodeclaims");
    s.create_object(build_deployment("first", 20, "100m", "5700Mi"));
    s.wait_until("all the pods to be there for the first plan", || s.list_objects("pods").len() == 20);
    let mut controller = s.start_controller(&[]);
    s.wait_for_ready_pods("first", 20);
    let get_planned_pod_count =
        |claim: &serde_json::Value| as_str(&claim["spec"]["resources"]["requests"]["pods"]).parse::<u32>().unwrap();
    assert!(
        claims.list_added().iter().any(|claim| get_planned_pod_count(claim) == 5),
        "the first round must be too tight"
    );
    assert_eq!(
        claims.list_added().len(),
        5,
        "{:?}",
        Vec::from_iter(claims.list_added().iter().map(get_planned_pod_count))
    );

    s.wait_until("the size to be stored", || s.get("configmaps", "kube-system/dovetail-node-sizes").is_some());
    s.scale_deployment("first", 0);
    s.wait_for_ready_pods("first", 0);
    s.list_objects("nodeclaims").iter().for_each(|claim| s.delete_object("nodeclaims", get_name(claim)));
    s.wait_until("the nodes to go", || s.list_objects("nodeclaims").is_empty());
    controller.restart();

    let claims = s.start_watch("nodeclaims");
    s.create_object(build_deployment("second", 20, "100m", "5700Mi"));
    s.wait_for_ready_pods("second", 20);
    assert_eq!(claims.list_added().len(), 5);
    assert!(
        claims.list_added().iter().all(|claim| get_planned_pod_count(claim) <= 4),
        "every node must be planned at its true size"
    );
}

#[test]
fn claims_that_never_register_or_have_expired_are_replaced() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let timings = "drain_minimum=0s,termination_poll=200ms";
    let mut controller = s.start_controller(&[("DOVETAIL_TIMINGS", &format!("{timings},registration=1s"))]);
    s.patch_world(json!({"neverJoin": true}));
    apply_dedicated_pool(&s, "late", json!({}));
    s.create_object(build_pool_workload("late", 1));
    s.wait_until("the pool to report its failures", || {
        get_condition(&s.get("nodepools", "late").unwrap(), "NodeRegistrationHealthy")["reason"] == "RegistrationFailed"
    });
    s.delete_object("deployments", "late");
    s.wait_until("the late claims and their instances to go", || {
        list_claims(&s, "late").is_empty() && s.list_instances().is_empty()
    });
    controller.kill();

    let _controller = s.start_controller(&[("DOVETAIL_TIMINGS", timings)]);
    s.patch_world(json!({"neverJoin": false}));
    let mut claim = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {"name": "by-hand"}});
    claim["spec"] = s.get("nodepools", "default").unwrap()["spec"]["template"]["spec"].clone();
    claim["spec"]["expireAfter"] = "4s".into();
    s.create_object(claim);
    s.create_object(build_pool_workload("late", 1));
    wait_for_ready_claim(&s, "late");
    s.wait_until("the expired claim to go", || {
        s.get("nodeclaims", "by-hand").is_none() && s.list_instances().len() == 1
    });
}
