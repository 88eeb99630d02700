use serde_json::json;

use super::chaos::invariants::find_undrained_pods;
use super::{
    FAST_TIMINGS, apply_unconsolidated_pool, build_anti_affinity_workload, get_instance_type, restrict_pool,
    wait_for_one_instance_per_claim,
};
use crate::harness::{Sandbox, as_str, get_name};
use crate::planning::objects::JsonMerge;

#[test]
fn a_crash_at_any_stage_of_a_launch_leaves_one_instance_for_the_claim() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    // As with EC2's eventual consistency, other calls do not see a new instance for 3 s.
    s.patch_world(json!({"visibilitySeconds": 3}));
    let mut controller = s.start_controller(&[]);
    s.create_object(build_anti_affinity_workload("web", 0));
    let faults = [
        json!({"action": "CreateFleet", "error": "RequestLimitExceeded"}),
        json!({"action": "CreateFleet", "stall": "before", "times": 1}),
        json!({"action": "CreateFleet", "stall": "after", "times": 1}),
        json!({"action": "CreateFleet", "error": "InternalError", "takesEffect": true}),
    ];
    for (replicas, fault) in (1..).zip(faults) {
        let call_count = s.list_calls("CreateFleet").len();
        s.inject_fault(fault);
        s.scale_deployment("web", replicas);
        s.wait_until("CreateFleet to be called", || s.list_calls("CreateFleet").len() > call_count);
        controller.kill();
        s.clear_faults();
        controller.restart();
        s.wait_for_ready_pods("web", replicas);
        wait_for_one_instance_per_claim(&s);
        assert_eq!(s.list_all_instances().len(), replicas);
    }
}

#[test]
fn a_crash_in_a_burst_of_launches_leaves_one_instance_for_each_claim() {
    let s = Sandbox::with_flags(&["--boot-delay", "600s"]);
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["c5.large"], "on-demand");
    let mut controller = s.start_controller(&[]);
    s.create_object(build_anti_affinity_workload("web", 200));
    s.wait_until("the burst to be under way", || s.list_instances().len() > 30);
    controller.restart();
    s.wait_until("200 launches", || s.list_instances().len() >= 200);
    wait_for_one_instance_per_claim(&s);
    assert_eq!(s.list_all_instances().len(), 200);
}

#[test]
fn pods_get_nodes_despite_shortages_throttling_and_an_outage() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["c5.large", "m5.large"], "on-demand");
    s.patch_world(json!({"noCapacity": [{"instanceType": "c5.large"}]}));
    let mut controller = s.start_controller(&[]);
    s.create_object(build_anti_affinity_workload("web", 1));
    s.wait_for_ready_pods("web", 1);
    assert_eq!(s.list_objects("nodeclaims").iter().map(get_instance_type).collect::<Vec<_>>(), ["m5.large"]);

    let zones = json!([{"zone": "us-east-1a"}, {"zone": "us-east-1b"}]);
    s.patch_world(json!({"noCapacity": zones}));
    s.scale_deployment("web", 2);
    s.wait_for_ready_pods("web", 2);
    assert_eq!(as_str(&s.list_instances()[1]["zone"]), "us-east-1c");

    for (replicas, error) in [(3, "RequestLimitExceeded"), (4, "Unavailable")] {
        let call_count = s.list_calls("*").len();
        s.inject_fault(json!({"action": "*", "error": error}));
        s.scale_deployment("web", replicas);
        s.assert_stable_for(6, "the controller lives", || controller.is_running());
        let new_call_count = s.list_calls("*").len() - call_count;
        assert!((1..120).contains(&new_call_count), "{new_call_count} calls in six seconds is no back-off");
        s.clear_faults();
        s.wait_for_ready_pods("web", replicas);
    }
    wait_for_one_instance_per_claim(&s);
}

#[test]
fn a_claim_that_is_deleted_before_its_launch_is_recorded_has_its_node_drained() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let pods = s.start_watch("pods");
    s.inject_fault(json!({"action": "CreateFleet", "stall": "after", "times": 1}));
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    // kube-scheduler binds this pod to a node that Dovetail has not registered.
    let tolerate_all = json!({"spec": {"template": {"spec": {"tolerations": [{"operator": "Exists"}]}}}});
    s.create_object(build_anti_affinity_workload("web", 1).with(tolerate_all));
    let node = s.wait_for_ready_pods("web", 1).remove(0)["spec"]["nodeName"].take();
    let claim = s.list_objects("nodeclaims").remove(0);
    assert!(claim["status"]["providerID"].is_null());

    s.delete_object("nodeclaims", get_name(&claim));
    s.wait_until("the claim to be removed", || s.get("nodeclaims", get_name(&claim)).is_none());
    let instance = s.list_all_instances().into_iter().find(|instance| instance["nodeName"] == node).unwrap();
    assert!(instance["ended"].is_string());
    assert_eq!(find_undrained_pods(&instance, &pods.get_events()), [""; 0]);
    assert!(s.get("nodes", as_str(&node)).is_none());
}
