//! The sandbox itself: what the other tests rely on.

use serde_json::{Value, json};

use crate::harness::{Sandbox, build_deployment, get_name, is_ready};

#[test]
fn kubelets_run_pods_that_fit_and_reject_the_rest() {
    let s = Sandbox::start();
    let user_data = "/etc/eks/bootstrap.sh sandbox --kubelet-extra-args '--node-labels=team=a'";
    let id = s.launch_instance(json!({"instanceType": "m5.large", "userData": user_data}));
    let node = s.wait_for_value("a ready node", || s.list_objects("nodes").into_iter().find(is_ready));
    assert_eq!(node["metadata"]["labels"]["team"], "a");
    assert_eq!(node["spec"]["providerID"], format!("aws:///us-east-1a/{id}"));
    let expected = json!({"cpu": "1930m", "memory": (6903_u64 << 20).to_string(), "pods": "29",
        "vpc.amazonaws.com/pod-eni": "9",
        "ephemeral-storage": (17_u64 << 30).to_string()});
    assert_eq!(node["status"]["allocatable"], expected);

    s.create_deployment("web", 3, "600m", "1Gi");
    s.wait_for_ready_pods("web", 3);
    let mut spec: Value = build_deployment("extra", 1, "131m", "1Mi")["spec"]["template"]["spec"].take();
    spec["nodeName"] = get_name(&node).into();
    s.create_object(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "extra"}, "spec": spec}));
    s.wait_until("the rejection", || s.get("pods", "extra").unwrap()["status"]["reason"] == "OutOfcpu");

    s.scale_deployment("web", 1);
    s.wait_until("deletions to finish", || s.list_by_selector("pods", "app=web").len() == 1);
    s.patch_world(json!({"shutdownSeconds": 0}));
    s.send_instance_event(&id, "terminate");
    s.wait_until("the node and its pods to go", || {
        s.list_objects("nodes").is_empty() && s.list_objects("pods").iter().all(|pod| pod["spec"]["nodeName"].is_null())
    });
}
