//! Commitments, capacity shares and pod caps, as configured by annotations.

use std::collections::BTreeMap;

use dovetail::cluster::{Settings, Snapshot};
use serde_json::{Value, json};

use super::instance_types::{CAPACITY, InstanceType, TYPE, ZONES};
use super::objects::*;
use super::{CATALOG, plan_consolidation, plan_provisioning, with_objects};

fn with_annotation(name: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {format!("dovetail.sh/{name}"): value}}})
}

fn build_policy(name: &str, value: &str) -> Value {
    build_namespace("kube-system", json!({})).with(with_annotation(name, value))
}

fn get_launches(plan: &Value) -> &[Value] {
    assert_eq!(plan["unschedulable"], json!([]));
    plan["launch"].as_array().unwrap()
}

fn count_pods(launch: &Value) -> usize {
    launch["pods"].as_array().unwrap().len()
}

fn build_mixed_pool() -> Value {
    build_unrestricted_pool("default").with(with_requirement(require_in(CAPACITY, &["spot", "on-demand"])))
}

#[test]
fn a_commitment_is_used_up_first_and_then_no_longer_preferred() {
    for commitment in ["dollars=0.8 discount=50% family=m5", "instances=4 type=m5.2xlarge"] {
        let objects = [
            build_node_class(),
            build_pool("default", &["c5.xlarge", "m5.xlarge"]),
            build_policy("commitments", commitment),
        ];
        let plan = plan_provisioning(&[&objects[..], &build_pods("web", 20, &with_requests(3500, 100))].concat());
        let count_launches =
            |name: &str| get_launches(&plan).iter().filter(|launch| launch["instanceType"] == name).count();
        assert_eq!((count_launches("m5.xlarge"), count_launches("c5.xlarge")), (8, 12), "{commitment}");
        assert_eq!(plan["hourlyCost"]["prepaid"], 1.6);
    }
}

#[test]
fn a_prepaid_node_is_replaced_only_if_the_billed_cost_decreases() {
    let is_removed = |commitment: &str| {
        let pool = build_pool("default", &["c5.xlarge", "m5.2xlarge"]);
        let node = initialize_claim(build_launched_claim(
            "a",
            &pool,
            InstanceType::from_name("m5.2xlarge"),
            ZONES[0],
            "on-demand",
        ));
        let web = build_pod("web", "web", &with_requests(1000, 100)).with(with_running_node("a"));
        plan_consolidation(
            &[&node[..], &[build_node_class(), pool, web, build_policy("commitments", commitment)]].concat(),
        )["remove"]
            == json!(["a"])
    };
    assert_eq!(["", "instances=1 type=m5.large", "instances=1 type=m5.2xlarge"].map(is_removed), [true, true, false]);
}

#[test]
fn half_empty_prepaid_nodes_stay_and_take_the_pods_of_those_that_are_billed() {
    let pool = build_pool("default", &["m5.xlarge", "c5.xlarge"]);
    let mut objects = vec![build_node_class(), pool.clone(), build_policy("commitments", "instances=3 type=m5.xlarge")];
    for name in ["m5-a", "m5-b", "m5-c", "c5-a", "c5-b", "c5-c"] {
        let instance_type = InstanceType::from_name(&format!("{}.xlarge", &name[..2]));
        objects.extend(initialize_claim(build_launched_claim(name, &pool, instance_type, ZONES[0], "on-demand")));
        objects.push(build_pod(name, name, &with_requests(1700, 100)).with(with_running_node(name)));
    }
    let plan = plan_consolidation(&objects);
    assert_eq!((&plan["remove"], get_launches(&plan).len()), (&json!(["c5-a", "c5-b", "c5-c"]), 0));
}

#[test]
fn a_workload_or_a_pool_gets_its_on_demand_share() {
    let (share, web) = (with_annotation("on-demand-share", "30%"), build_pods("web", 40, &with_requests(1500, 100)));
    let small = || build_mixed_pool().with(with_requirement(require_in(TYPE, &["m5.xlarge"])));
    let annotated_workload =
        web.iter().map(|pod| pod.clone().with(share.clone())).chain([build_node_class(), small()]).collect();
    for objects in [annotated_workload, [&web[..], &[build_node_class(), small().with(share.clone())]].concat()] {
        let plan = plan_provisioning(&objects);
        assert_eq!(
            get_launches(&plan).iter().filter(|launch| launch["capacityType"] != "spot").map(count_pods).sum::<usize>(),
            12
        );
    }
    let misspelt = plan_provisioning(&[
        build_node_class(),
        small(),
        web[0].clone().with(with_annotation("on-demand-share", "a third")),
    ]);
    assert!(misspelt["unschedulable"][0]["reason"].as_str().unwrap().contains("is not a percentage"));
}

#[test]
fn consolidation_does_not_move_a_share_to_spot() {
    let share = with_annotation("on-demand-share", "50%");
    for (pod_patch, pool_patch, expected) in
        [(json!({}), json!({}), 1), (share.clone(), json!({}), 0), (json!({}), share, 0)]
    {
        let pool = build_mixed_pool().with(pool_patch).with(with_requirement(require_in(TYPE, &["m5.xlarge"])));
        let mut objects = vec![build_node_class(), pool.clone()];
        for (name, capacity_type) in [("a", "on-demand"), ("b", "spot")] {
            let [claim, node] = initialize_claim(build_launched_claim(
                name,
                &pool,
                InstanceType::from_name("m5.xlarge"),
                ZONES[0],
                capacity_type,
            ));
            objects.extend([
                claim,
                node,
                build_pod(name, "web", &with_requests(1500, 100)).with(with_running_node(name)).with(pod_patch.clone()),
            ]);
        }
        let plan = plan_consolidation(&objects);
        let on_demand = get_launches(&plan).iter().filter(|launch| launch["capacityType"] != "spot").count();
        assert_eq!(
            plan["remove"].as_array().unwrap().iter().filter(|name| *name == "a").count() - on_demand,
            expected,
            "{plan}"
        );
    }
}

#[test]
fn no_spot_pool_exceeds_its_cap_whichever_types_ec2_picks() {
    let web = build_pods("web", 20, &with_requests(500, 100))
        .into_iter()
        .map(|pod| pod.with(with_annotation("spot-pool-share", "20%")));
    let plan = plan_provisioning(&Vec::from_iter(web.chain([
        build_node_class(),
        build_unrestricted_pool("default").with(with_requirement(require_in(CAPACITY, &["spot"]))),
    ])));
    let mut worst_case = BTreeMap::<_, usize>::new();
    for launch in get_launches(&plan) {
        let requirement = launch["claim"]["spec"]["requirements"]
            .as_array()
            .unwrap()
            .iter()
            .find(|requirement| requirement["key"] == TYPE);
        for name in requirement.unwrap()["values"].as_array().unwrap() {
            *worst_case.entry((name.to_string(), launch["zone"].to_string())).or_default() += count_pods(launch);
        }
    }
    assert!(
        worst_case.len() > get_launches(&plan).len() && worst_case.values().all(|pods| *pods <= 4),
        "{worst_case:?}"
    );
}

#[test]
fn a_node_blocked_by_a_pdb_is_removed_only_if_the_deployment_can_surge() {
    let is_removed = |strategy: Value, mode: &str| {
        let pool = build_pool("default", &["m5.large", "m5.4xlarge"]);
        let node = initialize_claim(build_launched_claim(
            "a",
            &pool,
            InstanceType::from_name("m5.4xlarge"),
            ZONES[0],
            "on-demand",
        ));
        let deployment = build_object("apps/v1", "Deployment", "web")
            .with(with_annotation("surge", "true"))
            .with(json!({"spec": {"strategy": strategy}}));
        let set = build_object("apps/v1", "ReplicaSet", "web")
            .with(json!({"metadata": {"ownerReferences": build_owner_refs("Deployment", "web")}}));
        let mut volume = build_bound_pvc("default", "data", &ZONES);
        volume[0]["spec"]["accessModes"] = json!([mode]);
        let web = build_pod("web", "web", &with_requests(500, 100).with(with_pvc("data"))).with(with_running_node("a"));
        let objects =
            [&node[..], &volume, &[build_node_class(), pool, deployment, set, web, build_pdb("default", "web", 0)]]
                .concat();
        let snapshot =
            with_objects(Snapshot::new(CATALOG.clone(), Settings { surge: true, ..Settings::default() }), &objects);
        !dovetail::planner::plan_consolidation(&snapshot, jiff::Timestamp::now()).remove.is_empty()
    };
    assert!(is_removed(json!({}), "ReadWriteMany"));
    assert!(!is_removed(json!({}), "ReadWriteOnce"));
    assert!(!is_removed(json!({"type": "Recreate"}), "ReadWriteMany"));
    assert!(!is_removed(json!({"rollingUpdate": {"maxSurge": 0}}), "ReadWriteMany"));
}

#[test]
fn no_node_is_planned_with_more_pods_than_the_cap() {
    let plan = plan_provisioning(
        &[
            &build_pods("web", 30, &with_requests(10, 10))[..],
            &[build_node_class(), build_mixed_pool(), build_policy("pods-per-node", "5")],
        ]
        .concat(),
    );
    assert!(get_launches(&plan).iter().map(count_pods).eq([5; 6]));
}
