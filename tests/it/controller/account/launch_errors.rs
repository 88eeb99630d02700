//! Launches that EC2 rejects, or whose response is lost.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{apply_case, list_pool_instances, wait_for_instance};
use crate::controller::{
    FAST_TIMINGS, apply_unconsolidated_pool, build_anti_affinity_workload, build_pool_workload, restrict_pool,
};
use crate::harness::{Sandbox, as_str, get_condition, is_ready};
use crate::planning::objects::{JsonMerge, require_in};

const TYPE: &str = "node.kubernetes.io/instance-type";
const ZONE: &str = "topology.kubernetes.io/zone";
const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";

#[test]
fn any_permanent_launch_error_marks_its_offering_unavailable() {
    let s = Sandbox::start();
    let build_zone_error =
        |zone| json!({"instanceType": "c5.large", "zone": zone, "code": "InvalidFleetConfiguration"});
    let spot_error = json!({"instanceType": "m5.large", "capacityType": "spot", "code": "SpotMaxPriceTooLow"});
    s.patch_world(json!({"noCapacity": [build_zone_error("us-east-1a"), build_zone_error("us-east-1b"), spot_error]}));
    apply_unconsolidated_pool(&s);
    apply_case(
        &s,
        "zone",
        json!({}),
        json!([require_in(TYPE, &["c5.large"]), require_in(CAPACITY_TYPE, &["on-demand"])]),
        json!({}),
    );
    let requirements = json!([
        require_in(TYPE, &["m5.large"]),
        require_in(CAPACITY_TYPE, &["spot", "on-demand"]),
        require_in(ZONE, &["us-east-1a"])
    ]);
    apply_case(&s, "spot", json!({}), requirements, json!({}));
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    assert_eq!(wait_for_instance(&s, "zone")["zone"], "us-east-1c");
    assert_eq!(wait_for_instance(&s, "spot")["capacityType"], "on-demand");
}

#[test]
fn a_burst_spreads_over_subnets_and_a_full_subnet_does_not_block_its_zone() {
    let s = Sandbox::start();
    let build_subnet = |zone, addresses, group| json!({"zone": zone, "addresses": addresses, "tags": {"group": group}});
    let burst_subnets =
        Value::from_iter((1..=4).map(|n| (format!("subnet-a{n}"), build_subnet("us-east-1a", 250, "burst"))));
    let spare_subnets = json!({"subnet-b1": build_subnet("us-east-1b", 900, "full"),
        "subnet-b2": build_subnet("us-east-1b", 100, "full")});
    s.patch_world(json!({"subnets": burst_subnets.with(spare_subnets)}));
    apply_unconsolidated_pool(&s);
    let _controller = s.start_controller(&[]);
    for name in ["burst", "full"] {
        let class_spec = json!({"subnetSelectorTerms": [{"tags": {"group": name}}]});
        apply_case(
            &s,
            name,
            class_spec,
            json!([require_in(TYPE, &["m5.2xlarge"]), require_in(CAPACITY_TYPE, &["on-demand"])]),
            json!({}),
        );
        s.scale_deployment(name, 0);
    }
    s.wait_until("the classes to be Ready", || s.list_objects("nodepools").iter().all(is_ready));

    // Each node fits 58 pods and uses 60 addresses, so five nodes do not fit into one subnet.
    s.create_object(build_pool_workload("burst", 240));
    s.wait_for_ready_pods("burst", 240);
    let subnets = BTreeSet::from_iter(
        list_pool_instances(&s, "burst").iter().map(|instance| as_str(&instance["subnet"]).to_owned()),
    );
    assert_eq!(subnets.len(), 4, "{subnets:?}");

    // The class still shows 900 free addresses in the first subnet.
    s.patch_world(json!({"subnets": {"subnet-b1": {"addresses": 0}}}));
    s.scale_deployment("full", 1);
    assert_eq!(wait_for_instance(&s, "full")["subnet"], "subnet-b2");
    assert_eq!(s.list_events("InsufficientCapacityError").len(), 0);
}

#[test]
fn a_dry_run_tests_a_type_that_a_pool_allows_and_reports_any_permanent_error() {
    let s = Sandbox::start();
    s.patch_world(json!({"allowedInstanceTypes": ["r6i.*"]}));
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["r6i.large"], "on-demand");
    let requirements = json!([require_in(TYPE, &["r6i.large"])]);
    apply_case(&s, "typo", json!({"role": null, "instanceProfile": "typo"}), requirements, json!({}));
    let disk = json!({"deviceName": "/dev/xvda", "ebs": {"volumeSize": "4Gi"}});
    let small_disk = json!({"amiSelectorTerms": [{"alias": "bottlerocket@latest"}], "blockDeviceMappings": [disk]});
    apply_case(&s, "disk", small_disk, json!([require_in(TYPE, &["g5.xlarge"])]), json!({}));
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    let wait_for_reason = |class, reason| {
        s.wait_until(reason, || {
            get_condition(&s.get("ec2nodeclasses", class).unwrap(), "ValidationSucceeded")["reason"] == reason
        });
    };
    s.create_deployment("web", 1, "1", "1Gi");
    s.wait_for_ready_pods("web", 1);
    wait_for_reason("typo", "InstanceProfileNotFound");
    wait_for_reason("disk", "RunInstancesAuthCheckFailed");
    s.patch_world(json!({"allowedInstanceTypes": []}));
    wait_for_reason("disk", "LaunchFailed");
}

#[test]
fn a_lost_response_and_stale_reads_launch_one_instance_and_a_recent_orphan_is_kept() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let timings = ("DOVETAIL_TIMINGS", "aws_lag=1s,termination_poll=200ms,collect=500ms");
    let mut first = s.start_controller(&[timings]);
    let tags = json!({"kubernetes.io/cluster/sandbox": "owned", "eks:eks-cluster-name": "sandbox",
        "karpenter.sh/nodepool": "orphans", "karpenter.k8s.aws/ec2nodeclass": "default"});
    let launch_orphan = |age| {
        s.launch_instance(json!({"instanceType": "m5.large", "tags": tags, "ageSeconds": age, "neverJoin": true}))
    };
    let (recent, _old) = (launch_orphan(60), launch_orphan(400));
    s.wait_until("an orphan to be terminated", || list_pool_instances(&s, "orphans").len() < 2);

    s.patch_world(json!({"visibilitySeconds": 20}));
    s.inject_fault(json!({"action": "CreateFleet", "stall": "after", "times": 1}));
    s.create_object(build_anti_affinity_workload("web", 1));
    s.wait_until_stalled("CreateFleet");
    first.kill();
    s.clear_faults();
    // A different pod limit changes the request, so EC2 cannot replay its response.
    let _second = s.start_controller(&[timings, ("RESERVED_ENIS", "1")]);
    s.wait_for_ready_pods("web", 1);
    assert!(s.list_calls("CreateFleet").iter().any(|call| call["outcome"] == "IdempotentParameterMismatch"));
    assert_eq!(s.list_all_instances().len(), 3);
    assert_eq!(list_pool_instances(&s, "orphans")[0]["id"], recent);
}
