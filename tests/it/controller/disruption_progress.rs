//! Drift and consolidation make progress despite a pool without capacity, a large buffer, or a pod that a bad image
//! made unready.

use serde_json::{Value, json};

use super::{
    FAST_TIMINGS, apply_dedicated_pool, apply_unconsolidated_pool, build_anti_affinity_workload, build_pool_workload,
    create_pdb, drift_pool, list_claims, restrict_pool, set_disruption, set_policy,
};
use crate::harness::{Sandbox, as_str, get_condition, get_name, is_ready};
use crate::planning::objects::{JsonMerge, with_host_port};

fn is_drifted(claim: &Value) -> bool {
    get_condition(claim, "Drifted")["status"] == "True"
}

#[test]
fn a_launch_without_capacity_stops_only_the_replacement_that_needs_it() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let _controller =
        s.start_controller(&[(FAST_TIMINGS.0, &format!("{},unavailable=1s,move_retry=1h", FAST_TIMINGS.1))]);
    // The pool `mixed` has one node whose type is unavailable, and one whose type is not.
    let workloads =
        [("healthy", "healthy", "m5.large"), ("mixed", "starved", "c5.large"), ("mixed", "served", "m5.large")];
    for pool in ["healthy", "mixed"] {
        apply_dedicated_pool(&s, pool, json!({}));
        restrict_pool(&s, pool, &["m5.large", "c5.large"], "on-demand");
        set_disruption(&s, pool, json!({"budgets": [{"nodes": "100%"}]}));
    }
    for (pool, app, instance_type) in workloads {
        let selector = json!({"karpenter.sh/nodepool": pool, "node.kubernetes.io/instance-type": instance_type});
        let spec = with_host_port(80)
            .with(json!({"nodeSelector": selector, "tolerations": [{"key": pool, "operator": "Exists"}]}));
        s.create_object(build_pool_workload(app, 1).with(json!({"spec": {"template": {"spec": spec}}})));
    }
    let [healthy, starved, served] =
        workloads.map(|(_, app, _)| s.wait_for_ready_pods(app, 1)[0]["spec"]["nodeName"].clone());

    set_policy(&s, "paused", "until every node has drifted");
    s.patch_world(json!({"noCapacity": [{"instanceType": "c5.large"}]}));
    ["healthy", "mixed"].into_iter().for_each(|pool| drift_pool(&s, pool));
    s.wait_until("every node to drift", || s.list_objects("nodeclaims").iter().all(is_drifted));
    set_policy(&s, "paused", Value::Null);
    s.wait_until("both m5.large nodes to be replaced", || {
        [&healthy, &served].iter().all(|node| s.get("nodes", as_str(node)).is_none())
    });
    assert_eq!(s.list_all_instances().len(), 5, "an instance was launched and not used");
    assert_eq!(s.wait_for_ready_pods("starved", 1)[0]["spec"]["nodeName"], starved);
}

#[test]
fn a_large_buffer_stops_neither_consolidation_nor_the_drift_of_its_nodes() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let _controller = s.start_controller(&[FAST_TIMINGS, ("FEATURE_GATES", "CapacityBuffer=true")]);
    for pool in ["spare", "shrinking"] {
        apply_dedicated_pool(&s, pool, json!({}));
        set_disruption(&s, pool, json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]}));
    }
    restrict_pool(&s, "spare", &["m5.8xlarge"], "on-demand");
    s.create_object(build_pool_workload("spare", 0));
    s.create_object(
        json!({"apiVersion": "autoscaling.x-k8s.io/v1beta1", "kind": "CapacityBuffer", "metadata": {"name": "spare"},
        "spec": {"scalableRef": {"apiGroup": "apps", "kind": "Deployment", "name": "spare"}, "replicas": 210}}),
    );
    s.create_object(build_pool_workload("shrinking", 1));
    s.wait_for_ready_pods("shrinking", 1);
    let original = super::wait_for_ready_claim(&s, "spare");
    s.scale_deployment("shrinking", 0);
    s.wait_until("the empty node to be removed", || list_claims(&s, "shrinking").is_empty());
    assert_eq!(Vec::from_iter(list_claims(&s, "spare").iter().map(get_name)), [get_name(&original)]);

    drift_pool(&s, "spare");
    s.wait_until("the buffer's node to be replaced", || {
        let claims = list_claims(&s, "spare");
        assert!(
            claims.iter().any(|claim| is_ready(claim) && !super::is_deleting(claim)),
            "the buffer had no Ready node"
        );
        claims.len() == 1 && get_name(&claims[0]) != get_name(&original)
    });
}

#[test]
fn rolling_back_a_bad_image_replaces_the_node_whose_pod_exhausted_the_pdb() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let set_release = |release: &str| {
        s.patch_object(
            "ec2nodeclasses",
            "default",
            json!({"spec": {"amiSelectorTerms": [{"alias": format!("al2023@{release}")}]}}),
        );
    };
    s.patch_world(json!({"releases": ["v20260901", "v20261001"], "unreadyImages": ["*v20261001*"]}));
    set_release("v20260901");
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    s.create_object(build_anti_affinity_workload("web", 2));
    create_pdb(&s, "web", json!({"maxUnavailable": 1}));
    s.wait_for_ready_pods("web", 2);
    set_release("v20261001");
    s.wait_until("a pod to run on the bad image", || {
        s.list_by_selector("pods", "app=web").iter().any(|pod| pod["status"]["phase"] == "Running" && !is_ready(pod))
    });
    set_release("v20260901");
    s.wait_for_ready_pods("web", 2);
}
