use serde_json::{Value, json};

use super::{apply_dedicated_pool, apply_unconsolidated_pool, build_pool_workload, list_claims, wait_for_ready_claim};
use crate::harness::{Sandbox, as_str, get_condition, get_name, is_ready};
use crate::planning::objects::require_in;

#[test]
fn static_pools_overlays_and_buffers_work_with_their_feature_gates() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let _controller = s.start_controller(&[
        ("FEATURE_GATES", "StaticCapacity=true,NodeOverlay=true,CapacityBuffer=true"),
        ("DOVETAIL_TIMINGS", "drain_minimum=0s,termination_poll=200ms,replan=500ms"),
    ]);
    std::thread::scope(|scope| {
        scope.spawn(|| check_static_pool_removes_empty_nodes_first(&s));
        scope.spawn(|| check_overlay_price_and_capacity(&s));
        scope.spawn(|| check_buffer_provisions_without_pods(&s));
    });
}

fn check_static_pool_removes_empty_nodes_first(s: &Sandbox) {
    let mut spec = s.get("nodepools", "default").unwrap()["spec"].clone();
    (spec["replicas"], spec["limits"]) = (4.into(), json!({"nodes": 3}));
    spec["template"]["spec"]["taints"] = json!([{"key": "fixed", "effect": "NoSchedule"}]);
    s.create_object(
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "fixed"}, "spec": spec}),
    );
    s.wait_until("three Ready nodes", || list_claims(s, "fixed").iter().filter(|claim| is_ready(claim)).count() == 3);
    s.create_object(build_pool_workload("fixed", 1));
    let pod = s.wait_for_ready_pods("fixed", 1).remove(0);
    assert_eq!(list_claims(s, "fixed").len(), 3);

    s.patch_object("nodepools", "fixed", json!({"spec": {"replicas": 1}}));
    s.wait_until("one node to be left", || list_claims(s, "fixed").len() == 1);
    let kept = list_claims(s, "fixed").remove(0);
    assert_eq!(kept["status"]["nodeName"], pod["spec"]["nodeName"]);
    s.delete_object("nodeclaims", get_name(&kept));
    s.wait_until("its successor", || list_claims(s, "fixed").iter().any(|claim| get_name(claim) != get_name(&kept)));
}

fn check_overlay_price_and_capacity(s: &Sandbox) {
    let create_overlay = |name: &str, mut spec: Value| {
        spec["requirements"] = json!([
            {"key": "karpenter.sh/nodepool", "operator": "In", "values": ["overlaid"]},
            {"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["m5.4xlarge", spec["also"].take()]},
        ]);
        spec.as_object_mut().unwrap().remove("also");
        s.create_object(json!({"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": name}, "spec": spec}));
    };
    create_overlay("fuse", json!({"also": "m5.large", "capacity": {"example.com/fuse": "1"}}));
    create_overlay("price-b", json!({"also": "m5.8xlarge", "priceAdjustment": "-99%"}));
    create_overlay("price-a", json!({"also": "m5.8xlarge", "price": "100"}));
    s.wait_until("the conflict to be reported", || {
        get_condition(&s.get("nodeoverlays", "price-a").unwrap(), "ValidationSucceeded")["reason"] == "Conflict"
    });

    s.patch_world(json!({"devices": {"example.com/fuse": 1}}));
    apply_dedicated_pool(s, "overlaid", json!({"requirements": [require_in("karpenter.sh/capacity-type", &["spot"])]}));
    let mut workload = build_pool_workload("overlaid", 1);
    workload["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] = json!({"example.com/fuse": "1"});
    s.create_object(workload);
    s.wait_for_ready_pods("overlaid", 1);
    let claims = list_claims(s, "overlaid");
    let types: Vec<_> =
        claims.iter().map(|claim| as_str(&claim["metadata"]["labels"]["node.kubernetes.io/instance-type"])).collect();
    assert_eq!(types, ["m5.4xlarge"]);
    for kind in ["price", "capacity"] {
        assert_eq!(claims[0]["metadata"]["annotations"][format!("karpenter.sh/{kind}-overlay-applied")], "true");
    }
    let strategies =
        s.list_calls("CreateFleet").into_iter().map(|call| call["input"]["SpotOptions"]["AllocationStrategy"].clone());
    assert_eq!(strategies.filter(|strategy| strategy == "capacity-optimized-prioritized").count(), 1);
}

fn check_buffer_provisions_without_pods(s: &Sandbox) {
    apply_dedicated_pool(s, "spare", json!({}));
    s.create_object(
        json!({"apiVersion": "autoscaling.x-k8s.io/v1beta1", "kind": "CapacityBuffer", "metadata": {"name": "spare"},
        "spec": {"scalableRef": {"apiGroup": "apps", "kind": "Deployment", "name": "spare"}, "replicas": 3}}),
    );
    let get_reason = |kind| get_condition(&s.get("capacitybuffers", "spare").unwrap(), kind)["reason"].clone();
    s.wait_until("the missing workload to be reported", || get_reason("ReadyForProvisioning") == "ScalableRefNotFound");

    s.create_object(build_pool_workload("spare", 0));
    wait_for_ready_claim(s, "spare");
    s.wait_until("the buffer to fit", || get_reason("Provisioning") == "FitsExistingCapacity");
    assert_eq!(s.get("capacitybuffers", "spare").unwrap()["status"]["replicas"], 3);
    assert!(s.list_by_selector("pods", "app=spare").is_empty());
}
