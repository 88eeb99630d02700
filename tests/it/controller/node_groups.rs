//! Auto Scaling groups and managed node groups.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::chaos::invariants::find_undrained_pods;
use super::{
    apply_unconsolidated_pool, compute_min_ready, create_pdb, is_cordoned, match_app, set_disruption, set_policy,
    wait_for_event, wait_for_event_message,
};
use crate::harness::{Controller, DOVETAIL, Sandbox, as_array, as_str, build_deployment, get_name, run_command};
use crate::planning::objects::JsonMerge;

const DISCOVERY_FLAG: &str =
    "--node-group-auto-discovery=asg:tag=k8s.io/cluster-autoscaler/enabled,k8s.io/cluster-autoscaler/sandbox";
const FAST_FLAGS: &str = "--scan-interval=500ms --scale-down-unneeded-time=1s --scale-down-delay-after-add=1s --scale-down-delay-after-failure=1s";
const TIMINGS: (&str, &str) = (
    "DOVETAIL_TIMINGS",
    "quiet=1s,drain_minimum=0s,termination_poll=200ms,replan=1s,refresh=2s,move_retry=2s,eviction_retry=500ms,aws_lag=3s",
);
const WITHOUT_POOLS: (&str, &str) = ("CLUSTER_NAME", "");

fn build_group(instance_type: &str, zone: &str, max: usize) -> Value {
    let tags = json!({"k8s.io/cluster-autoscaler/enabled": "true", "k8s.io/cluster-autoscaler/sandbox": "owned"});
    json!({"instanceTypes": [instance_type], "zones": [format!("us-east-1{zone}")], "max": max, "tags": tags})
}

fn start_group_controller(s: &Sandbox, flags: &str, variables: &[(&str, &str)]) -> Controller {
    let arguments = format!("run {DISCOVERY_FLAG} {FAST_FLAGS} {flags}");
    s.start_controller_with(&Vec::from_iter(arguments.split_whitespace()), &[&[TIMINGS], variables].concat())
}

fn get_desired_sizes<const N: usize>(s: &Sandbox, names: [&str; N]) -> [u64; N] {
    let world = s.get_cloud_state("/world");
    names.map(|name| world["groups"][name]["desired"].as_u64().unwrap())
}

fn read_status(s: &Sandbox) -> Value {
    let config_map = s.get("configmaps", "kube-system/cluster-autoscaler-status").unwrap_or_default();
    serde_saphyr::from_str(as_str(&config_map["data"]["status"])).unwrap_or_default()
}

#[test]
fn similar_groups_scale_evenly_with_cluster_autoscaler_flags_and_permissions() {
    let s = Sandbox::start();
    s.run_kubectl(&["delete", "crd", "--all"]);
    let untagged = json!({"instanceTypes": ["m5.large"], "zones": ["us-east-1a"], "max": 9});
    let denied = [
        "autoscaling:LaunchInstances",
        "ec2:DescribeInstanceTypeOff*",
        "ec2:DescribeInstances",
        "ec2:DescribeS*",
        "eks:DescribeCluster",
        "pricing:*",
        "sqs:*",
    ];
    s.patch_world(json!({"deniedActions": denied, "notReadySeconds": 0.7, "groups": {"other": untagged, "a": build_group("m5.large", "a", 3),
        "b": build_group("m5.large", "b", 3).with(json!({"launchConfiguration": true})), "c": build_group("m5.large", "c", 3)}}));
    let flags = "--cloud-provider=aws --v=4 --stderrthreshold=info --skip-nodes-with-local-storage=false \
                 --expander=least-waste --balance-similar-node-groups";
    let controller = start_group_controller(&s, flags, &[WITHOUT_POOLS, ("DISABLE_LEADER_ELECTION", "false")]);
    s.wait_until("the lease", || s.get("leases", "kube-system/cluster-autoscaler").is_some());
    assert_eq!(controller.read_log().matches("--stderrthreshold, --v").count(), 1);

    s.create_deployment("web", 6, "1500m", "1Gi");
    s.wait_for_ready_pods("web", 6);
    assert_eq!(get_desired_sizes(&s, ["a", "b", "c", "other"]), [2, 2, 2, 0]);
    wait_for_event(&s, "TriggeredScaleUp", "web");
    s.scale_deployment("web", 11);
    s.wait_for_ready_pods("web", 9);
    wait_for_event_message(&s, "NotTriggerScaleUp", "maximum size of 3");
    s.wait_until("the status to show nine nodes", || {
        read_status(&s)["clusterWide"]["health"]["nodeCounts"]["registered"]["ready"] == 9
    });

    s.patch_world(json!({"groups": {"a": {"min": 1}}}));
    s.scale_deployment("web", 0);
    s.wait_until("the groups to shrink", || get_desired_sizes(&s, ["a", "b", "c"]) == [1, 0, 0]);
    s.assert_stable_for(3, "the minimum holds", || s.list_instances().len() == 1);
    assert!(
        s.list_calls("*InAutoScalingGroup")
            .iter()
            .chain(&s.list_calls("SetDesired*"))
            .all(|call| call["outcome"] == "ok")
    );
}

#[test]
fn each_pod_causes_at_most_one_launch_among_pools_groups_and_fargate() {
    let s = Sandbox::start();
    let gpu = json!({"managed": "UPDATING", "taints": ["nvidia.com/gpu=true:NoSchedule"]});
    let batch = |instance_type| {
        let tags = json!({"k8s.io/cluster-autoscaler/node-template/label/team": "batch"});
        build_group(instance_type, "a", 3).with(json!({"labels": {"team": "batch"}, "tags": tags}))
    };
    s.patch_world(json!({"devicePluginSeconds": 5, "groups": {"gpu": build_group("g4dn.xlarge", "a", 3).with(gpu),
        "cheap": batch("m5.large"), "favoured": batch("m5.xlarge")}}));
    s.create_object(json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"priorities": "9: [fav.*]"},
        "metadata": {"name": "cluster-autoscaler-priority-expander", "namespace": "kube-system"}}));
    apply_unconsolidated_pool(&s);
    s.wait_until("kube-system", || s.get("serviceaccounts", "default").is_some());
    let _controller = start_group_controller(&s, "--expander=priority", &[]);
    s.wait_until("the pool", || crate::harness::is_ready(&s.get("nodepools", "default").unwrap()));
    let deploy = |app, spec: Value| {
        s.create_object(build_deployment(app, 1, "1800m", "1Gi").with(json!({"spec": {"template": {"spec": spec}}})))
    };
    deploy("serverless", json!({"schedulerName": "fargate-scheduler"}));
    deploy("web", json!({}));
    s.wait_for_ready_pods("web", 1);
    deploy("batch", json!({"nodeSelector": {"team": "batch"}}));
    s.wait_for_ready_pods("batch", 1);
    assert_eq!(get_desired_sizes(&s, ["gpu", "cheap", "favoured"]), [0, 0, 1]);

    let trainer = json!({"name": "gpu", "image": "app", "resources": {"limits": {"nvidia.com/gpu": 1}}});
    deploy(
        "train",
        json!({"tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}], "containers": [trainer],
        "nodeSelector": {"eks.amazonaws.com/nodegroup": "gpu"}}),
    );
    s.wait_until("the GPU group to grow", || get_desired_sizes(&s, ["gpu"]) == [1]);
    s.inject_fault(json!({"action": "DescribeAutoScalingGroups", "empty": true, "times": 1}));
    s.wait_for_ready_pods("train", 1);
    assert_eq!(
        (s.list_all_instances().len(), s.list_calls("LaunchInstances").len(), s.list_calls("CreateFleet").len()),
        (3, 2, 1)
    );

    s.scale_deployment("train", 0);
    s.assert_stable_for(5, "a group that is updating keeps its node", || get_desired_sizes(&s, ["gpu"]) == [1]);
    s.patch_world(json!({"groups": {"gpu": {"managed": "ACTIVE"}}}));
    s.wait_until("the GPU node to go", || get_desired_sizes(&s, ["gpu"]) == [0]);
}

#[test]
fn scale_up_keeps_a_concurrent_increase_and_applies_once_after_a_lost_response() {
    let s = Sandbox::start();
    s.patch_world(json!({"groups": {"a": build_group("m5.large", "a", 9)}}));
    // Stall both calls that can increase a group's desired size.
    s.inject_fault(json!({"action": "LaunchInstances", "stall": "before", "times": 1,
        "error": "InternalFailure", "takesEffect": true}));
    s.inject_fault(json!({"action": "SetDesiredCapacity", "stall": "before", "times": 1}));
    let _controller = start_group_controller(&s, "--scale-down-enabled=false", &[WITHOUT_POOLS]);
    s.create_deployment("web", 1, "1500m", "1Gi");
    s.wait_until_stalled("*");
    s.patch_world(json!({"groups": {"a": {"desired": 3}}}));
    s.clear_faults();
    s.wait_for_ready_pods("web", 1);
    assert_eq!(get_desired_sizes(&s, ["a"]), [4]);
}

#[test]
fn failed_launches_other_writers_and_crashes_lose_no_pod_and_decrement_no_size_twice() {
    let s = Sandbox::start();
    s.patch_world(json!({"noCapacity": [{"instanceType": "c5.large"}], "shutdownSeconds": 8,
        "groups": {"cheap": build_group("c5.large", "a", 9), "next": build_group("m5.large", "a", 9)}}));
    let pods = s.start_watch("pods");
    s.create_deployment("web", 3, "1500m", "1Gi");
    s.wait_until("the pods to be turned down", || s.list_events("FailedScheduling").len() >= 3);
    s.inject_fault(json!({"action": "LaunchInstances", "stall": "after", "times": 1}));
    let mut controller = start_group_controller(&s, "", &[WITHOUT_POOLS]);
    let mut crash_during = |action: &str| {
        s.wait_until_stalled(action);
        controller.kill();
        s.clear_faults();
        controller.restart();
    };
    crash_during("LaunchInstances");
    s.wait_for_ready_pods("web", 3);
    assert!(
        wait_for_event(&s, "FailedToScaleUpGroup", "cluster-autoscaler-status")
            .contains("sufficient c5.large capacity")
    );
    assert_eq!(get_desired_sizes(&s, ["cheap", "next"]), [0, 3]);

    // Another writer adds nodes. Each is removed once, although responses are lost and the controller crashes during
    // the calls.
    const TERMINATE_ACTION: &str = "TerminateInstanceInAutoScalingGroup";
    for fault in [
        json!({"stall": "before"}),
        json!({"stall": "after"}),
        json!({"error": "InternalFailure", "takesEffect": true}),
        json!({"error": "Throttling"}),
    ] {
        let (stalls, launched_count) = (fault["stall"].is_string(), s.list_all_instances().len());
        s.inject_fault(fault.with(json!({"action": TERMINATE_ACTION, "times": 1})));
        s.patch_world(json!({"groups": {"next": {"desired": 4}}}));
        if stalls {
            crash_during(TERMINATE_ACTION);
        }
        s.wait_until("the spare node to go", || {
            s.list_all_instances().len() > launched_count && s.list_instances().len() == 3
        });
    }

    // A drain that a crash interrupts is resumed.
    let slow = json!({"spec": {"template": {"metadata": {"annotations": {"sandbox.dovetail.sh/stop-seconds": "3"}}}}});
    s.create_object(build_deployment("small", 3, "100m", "64Mi").with(slow));
    s.wait_for_ready_pods("small", 3);
    s.scale_deployment("web", 0);
    wait_for_event(&s, "Evicted", "small");
    controller.restart();
    s.wait_until("one node to be left", || s.list_instances().len() == 1);
    s.wait_for_ready_pods("small", 3);

    assert_eq!(get_desired_sizes(&s, ["next"]), [1]);
    let removals =
        Vec::from_iter(s.list_calls(TERMINATE_ACTION).into_iter().filter(|call| call["outcome"] != "Throttling"));
    let removed = BTreeSet::from_iter(removals.iter().map(|call| as_str(&call["input"]["InstanceId"])));
    assert_eq!((removals.len(), removed.len(), s.list_all_instances().len()), (6, 6, 7));
    assert_eq!(
        Vec::from_iter(
            s.list_all_instances().iter().flat_map(|instance| find_undrained_pods(instance, &pods.get_events()))
        ),
        [""; 0]
    );
}

#[test]
fn an_unregistered_instance_is_removed_and_a_stalled_drain_is_aborted() {
    let s = Sandbox::start();
    s.patch_world(json!({"neverJoin": true, "groups": {"a": build_group("m5.large", "a", 9)}}));
    let flags = "--max-node-provision-time=8s --initial-node-group-backoff-duration=1s --max-pod-eviction-time=2s";
    let _controller = start_group_controller(&s, flags, &[WITHOUT_POOLS]);
    s.create_deployment("web", 1, "100m", "64Mi");
    let unregistered = s.wait_for_value("an instance", || s.list_instances().pop());
    s.patch_world(json!({"neverJoin": false}));
    wait_for_event_message(&s, "DeleteUnregistered", as_str(&unregistered["id"]));
    let pod = s.wait_for_ready_pods("web", 1).remove(0);

    // The API server rejects every eviction, which the planner cannot predict.
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/eviction"]});
    let build_policy_object =
        |kind| crate::planning::objects::build_object("admissionregistration.k8s.io/v1", kind, "stay");
    s.create_object(build_policy_object("ValidatingAdmissionPolicy").with(
        json!({"spec": {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false"}]}}),
    ));
    s.create_object(
        build_policy_object("ValidatingAdmissionPolicyBinding")
            .with(json!({"spec": {"policyName": "stay", "validationActions": ["Deny"]}})),
    );
    s.patch_world(json!({"groups": {"a": {"desired": 2, "min": 2}}}));
    let spare = s.wait_for_value("a second node", || {
        s.list_objects("nodes").into_iter().find(|node| pod["spec"]["nodeName"] != get_name(node))
    });
    s.patch_object(
        "nodes",
        get_name(&spare),
        json!({"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/scale-down-disabled": "true"}}}),
    );
    s.assert_stable_for(3, "both nodes stay", || s.list_instances().len() == 2);
    s.patch_world(json!({"groups": {"a": {"min": 0}}}));
    wait_for_event_message(&s, "ScaleDownFailed", "ValidatingAdmissionPolicy");
    set_policy(&s, "paused", "for the test");
    s.wait_until("the node to be open again", || {
        s.list_objects("nodes").iter().all(|node| as_array(&node["spec"]["taints"]).is_empty())
    });
    assert_eq!((get_desired_sizes(&s, ["a"]), get_name(&s.wait_for_ready_pods("web", 1)[0])), ([2], get_name(&pod)));
}

#[test]
fn an_annotation_delays_a_deletion_and_an_unready_node_is_removed_only_if_enabled() {
    const DELAY_ANNOTATION: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/backup";
    let s = Sandbox::start();
    s.patch_world(json!({"groups": {"a": build_group("m5.large", "a", 9).with(json!({"desired": 3}))}}));
    let [released, overdue, unready] = s.wait_for_value("three nodes", || {
        <[Value; 3]>::try_from(Vec::from_iter(s.list_objects("nodes").into_iter().filter(crate::harness::is_ready)))
            .ok()
    });
    let get_instance_id = |node: &Value| as_str(&node["spec"]["providerID"]).rsplit('/').next().unwrap().to_owned();
    let is_running = |node: &Value| s.list_instances().iter().any(|running| running["id"] == get_instance_id(node));
    let set_delay = |node: &Value, value: Value| {
        s.patch_object("nodes", get_name(node), json!({"metadata": {"annotations": {DELAY_ANNOTATION: value}}}));
    };
    set_delay(&released, "yes".into());
    set_delay(&overdue, "yes".into());
    s.send_instance_event(&get_instance_id(&unready), "freeze");
    s.wait_until("the frozen node to be unready", || {
        !crate::harness::is_ready(&s.get("nodes", get_name(&unready)).unwrap())
    });

    // Until `--max-node-provision-time` elapses, a node that the controller has never seen Ready counts as starting.
    let flags = "--node-deletion-delay-timeout=1h --scale-down-unready-time=1s --max-node-provision-time=1s";
    let controller =
        start_group_controller(&s, &format!("{flags} --scale-down-unready-enabled=false"), &[WITHOUT_POOLS]);
    wait_for_event(&s, "ScaleDown", get_name(&released));
    wait_for_event(&s, "ScaleDown", get_name(&overdue));
    s.assert_stable_for(3, "all three stay", || s.list_instances().len() == 3);
    set_delay(&released, Value::Null);
    s.wait_until("the released node to go", || !is_running(&released));
    assert!(is_running(&overdue) && is_running(&unready));

    drop(controller);
    let _controller = start_group_controller(&s, &flags.replace("1h", "2s"), &[WITHOUT_POOLS]);
    s.wait_until("the others to go", || s.list_instances().is_empty());
    assert_eq!((get_desired_sizes(&s, ["a"]), s.list_all_instances().len()), ([0], 3));
}

#[test]
fn a_group_of_thirty_nodes_migrates_to_a_pool_within_its_disruption_budgets() {
    let s = Sandbox::start();
    let old = json!({"desired": 30, "managed": "ACTIVE", "labels": {"team": "web"}});
    s.patch_world(json!({"groups": {"old": build_group("m5.large", "a", 40).with(old)}}));
    s.wait_until("thirty nodes", || {
        s.list_objects("nodes").iter().filter(|node| crate::harness::is_ready(node)).count() == 30
    });
    let pods = s.start_watch("pods");
    for (app, volumes) in [("web", json!([])), ("cache", json!([{"name": "data", "emptyDir": {}}]))] {
        let spec = json!({"nodeSelector": {"team": "web"}, "volumes": volumes});
        s.create_object(build_deployment(app, 15, "1200m", "1Gi").with(json!({"spec": {"template": {"spec": spec}}})));
        create_pdb(&s, app, json!({"maxUnavailable": 2}));
        s.wait_for_ready_pods(app, 15);
    }
    let run_dovetail = |arguments: &str| run_command(s.build_command(DOVETAIL).args(arguments.split(' ')));
    s.apply_yaml(&run_dovetail("convert --node-group old"));
    set_disruption(&s, "old", json!({"budgets": [{"nodes": "8"}]}));
    let plan: Value = serde_json::from_str(&run_dovetail("plan --retire old -o json")).unwrap();
    assert_eq!(["remove", "launch", "exposed"].map(|list| as_array(&plan[list]).len()), [30, 30, 15]);

    run_dovetail("pause");
    set_policy(&s, "retire-groups", "old");
    let _controller = start_group_controller(&s, "", &[]);
    s.wait_until("the pool", || crate::harness::is_ready(&s.get("nodepools", "old").unwrap()));
    s.assert_stable_for(2, "the pause holds", || {
        s.list_objects("nodeclaims").is_empty() && !s.list_objects("nodes").iter().any(is_cordoned)
    });
    run_dovetail("resume");
    s.wait_until("the group to be empty", || get_desired_sizes(&s, ["old"]) == [0]);
    for app in ["web", "cache"] {
        s.wait_for_ready_pods(app, 15);
        assert!(compute_min_ready(&pods, 15, match_app(app)) >= 13);
    }
    assert_eq!(
        (s.list_objects("nodeclaims").len(), pods.list_added().len()),
        (30, 60),
        "{:?}",
        Vec::from_iter(pods.list_added().iter().map(get_name))
    );
}
