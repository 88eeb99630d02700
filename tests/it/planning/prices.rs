//! Choices by price, on real instance types.

use dovetail::catalog::Catalog;
use dovetail::cluster::{Settings, Snapshot};
use dovetail::planner::{self, Plan};
use serde_json::{Value, json};

use super::instance_types::{CAPACITY, TYPE};
use super::objects::*;

fn plan_with_settings(settings: Settings, planner: fn(&Snapshot, jiff::Timestamp) -> Plan, parts: &[&[Value]]) -> Plan {
    let objects = [vec![build_node_class()], parts.concat()].concat();
    planner(
        &super::with_objects(Snapshot::new(Catalog::from_builtin().into(), settings), &objects),
        "2025-01-01T00:00:00Z".parse().unwrap(),
    )
}

fn plan_provisioning(parts: &[&[Value]]) -> Plan {
    plan_with_settings(Settings::default(), planner::plan_provisioning, parts)
}

fn plan_consolidation(parts: &[&[Value]]) -> Plan {
    plan_with_settings(Settings::default(), planner::plan_consolidation, parts)
}

fn list_launched_types(plan: &Plan) -> Vec<&str> {
    let mut types: Vec<_> = plan.launch.iter().map(|launch| &*launch.instance_type).collect();
    types.sort();
    types
}

/// Builds a node of the default pool with `count` pods of an app called `name`. Only its labels and size are realistic.
fn build_node_with_pods(
    name: &str,
    (instance_type, cpus): (&str, i64),
    capacity_type: &str,
    count: usize,
    spec: &Value,
) -> Vec<Value> {
    let size = json!({"cpu": format!("{}m", cpus * 1000 - 200), "memory": format!("{}Mi", cpus * 3600), "pods": "110"});
    let claim = build_launched_claim(
        name,
        &build_unrestricted_pool("default"),
        &super::instance_types::INSTANCE_TYPES[0],
        "us-east-1a",
        capacity_type,
    )
    .with(json!({"metadata": {"labels": {TYPE: instance_type}}, "status": {"capacity": size, "allocatable": size}}));
    initialize_claim(claim)
        .into_iter()
        .chain(build_pods(name, count, spec).into_iter().map(|pod| pod.with(with_running_node(name))))
        .collect()
}

#[test]
fn pods_are_split_between_types_by_their_resource_requests() {
    let pool = [build_pool("default", &["c6a.4xlarge", "m6a.8xlarge", "r6a.4xlarge", "c6a.2xlarge"])];
    let plan = plan_provisioning(&[
        &pool,
        &build_pods("sums", 1, &with_requests(7500, 4096)),
        &build_pods("cache", 1, &with_requests(15_000, 110_000)),
    ]);
    assert_eq!(list_launched_types(&plan), ["c6a.2xlarge", "r6a.4xlarge"]);
}

#[test]
fn replicas_are_spread_over_planned_nodes_without_extra_launches() {
    let pool = [build_pool("default", &["m6a.large", "m6a.2xlarge"])];
    assert_eq!(
        list_launched_types(&plan_provisioning(&[&pool, &build_pods("web", 4, &with_requests(100, 100))])),
        ["m6a.large"]
    );
    let plan = plan_provisioning(&[
        &pool,
        &build_pods("web", 4, &with_requests(100, 100)),
        &build_pods("large", 4, &with_requests(7000, 1000)),
    ]);
    let count_web_pods = |launch: &&planner::Launch| launch.pods.iter().filter(|pod| pod.contains("web")).count();
    assert!(plan.launch.len() == 4 && plan.launch.iter().all(|launch| count_web_pods(&launch) <= 2));
    let zones: std::collections::BTreeSet<_> =
        plan.launch.iter().filter(|launch| count_web_pods(launch) > 0).map(|launch| &launch.zone).collect();
    assert!(zones.len() > 1);
}

#[test]
fn a_spot_launch_offers_ten_types_and_is_costed_above_the_cheapest() {
    let pool = build_unrestricted_pool("default").with(with_requirement(require_in(CAPACITY, &["spot"])));
    let plan = plan_provisioning(&[&[pool], &build_pods("web", 900, &with_requests(1000, 2000))]);
    assert!(plan.unschedulable.is_empty());
    assert!(
        plan.launch.iter().all(|launch| launch.types.len() >= 10 && launch.expected_hourly_cost > launch.hourly_cost)
    );
}

#[test]
fn a_burstable_type_is_chosen_only_while_its_credits_leave_it_cheaper() {
    let pool = [build_pool("default", &["t3.large", "m6a.large"])];
    assert_eq!(
        list_launched_types(&plan_provisioning(&[&pool, &build_pods("idle", 1, &with_requests(100, 4000))])),
        ["t3.large"]
    );
    assert_eq!(
        list_launched_types(&plan_provisioning(&[&pool, &build_pods("busy", 1, &with_requests(1800, 4000))])),
        ["m6a.large"]
    );
}

#[test]
fn without_placement_a_plan_leaves_a_tenth_free() {
    let parts: [&[Value]; 2] =
        [&[build_pool("default", &["m6a.2xlarge"])], &build_pods("web", 156, &with_requests(200, 100))];
    let plan =
        plan_with_settings(Settings { placement: false, ..Settings::default() }, planner::plan_provisioning, &parts);
    assert_eq!((plan_provisioning(&parts).launch.len(), plan.launch.len()), (4, 5));
}

#[test]
fn a_zone_that_is_running_out_of_addresses_is_avoided() {
    let subnet = |zone: &str| json!({"id": zone, "zone": zone});
    let observed = json!({"freeAddresses": {"us-east-1a": 12, "us-east-1b": 5000}}).to_string();
    let class = build_node_class().with(json!({"metadata": {"annotations": {"dovetail.sh/observed": observed}},
        "status": {"subnets": [subnet("us-east-1a"), subnet("us-east-1b")]}}));
    let plan = plan_provisioning(&[
        &[class, build_pool("default", &["m6a.large"])],
        &build_pods("web", 1, &with_requests(1000, 100)),
    ]);
    assert_eq!(plan.launch[0].zone, "us-east-1b");
}

#[test]
fn one_node_splits_into_smaller_ones() {
    let pool = [build_pool("default", &["m6a.xlarge", "m6a.2xlarge", "m6a.4xlarge"])];
    let plan = plan_consolidation(&[
        &pool,
        &build_node_with_pods("big", ("m6a.4xlarge", 16), "on-demand", 3, &with_requests(3500, 4096)),
    ]);
    assert!(plan.remove.len() == 1 && plan.hourly_cost.after < plan.hourly_cost.before * 0.77);
}

#[test]
fn many_nodes_become_fewer_though_no_two_would_merge() {
    let nodes = ["a", "b", "c"]
        .map(|name| build_node_with_pods(name, ("m6a.12xlarge", 48), "on-demand", 2, &with_requests(20_000, 8192)));
    let plan = plan_consolidation(&[&[build_pool("default", &["m6a.12xlarge", "m6a.16xlarge"])], &nodes.concat()]);
    assert_eq!((list_launched_types(&plan), plan.remove.len()), (vec!["m6a.16xlarge"; 2], 3));
}

#[test]
fn a_small_saving_is_not_worth_many_evictions_or_a_jobs_lost_work() {
    let pool = [build_pool("default", &["m5.2xlarge", "m6a.2xlarge", "m6a.xlarge"])];
    assert!(
        plan_consolidation(&[
            &pool,
            &build_node_with_pods("full", ("m5.2xlarge", 8), "on-demand", 30, &with_requests(250, 100))
        ])
        .remove
        .is_empty()
    );
    let mut half = build_node_with_pods("half", ("m5.2xlarge", 8), "on-demand", 1, &with_requests(3500, 100));
    assert_eq!(list_launched_types(&plan_consolidation(&[&pool, &half])), ["m6a.xlarge"]);
    half[2]["metadata"]["ownerReferences"] = build_owner_refs("Job", "since-last-year");
    assert!(plan_consolidation(&[&pool, &half]).remove.is_empty());
}

#[test]
fn spot_replaces_spot_only_with_the_feature_gate_and_fifteen_cheaper_types() {
    let (spot, running) = (
        with_requirement(require_in(CAPACITY, &["spot"])),
        build_node_with_pods("big", ("m5.8xlarge", 32), "spot", 1, &with_requests(500, 500)),
    );
    let plan_spot_to_spot = |pool: Value| {
        plan_with_settings(
            Settings { spot_to_spot: true, ..Settings::default() },
            planner::plan_consolidation,
            &[&[pool], &running],
        )
    };
    let spot_pool = build_unrestricted_pool("default").with(spot);
    assert!(plan_consolidation(&[std::slice::from_ref(&spot_pool), &running]).remove.is_empty());
    assert_eq!(plan_spot_to_spot(spot_pool.clone()).launch[0].types.len(), 15);
    assert!(
        plan_spot_to_spot(spot_pool.with(with_requirement(require_in(TYPE, &["m5.8xlarge", "m5.large", "c5.large"]))))
            .remove
            .is_empty()
    );
}

#[test]
fn replicas_that_must_share_a_node_are_not_moved() {
    let (pool, size) = ([build_pool("default", &["m6a.large", "m6a.4xlarge"])], ("m6a.4xlarge", 16));
    let colocated_spec =
        with_requests(100, 100).with(with_affinity("podAffinity", select_app("pair", "kubernetes.io/hostname")));
    assert!(
        plan_consolidation(&[&pool, &build_node_with_pods("pair", size, "on-demand", 2, &colocated_spec)])
            .remove
            .is_empty()
    );
    assert_eq!(
        list_launched_types(&plan_consolidation(&[
            &pool,
            &build_node_with_pods("pair", size, "on-demand", 1, &colocated_spec)
        ])),
        ["m6a.large"]
    );
}
