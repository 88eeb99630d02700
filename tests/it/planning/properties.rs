//! Properties of every plan, tested on random clusters. `DOVETAIL_SEEDS=1000..5000` runs other seeds.

use std::ops::Range;

use serde_json::{Value, json};

use super::check::{CheckResult, PlanChecker, ensure};
use super::generate::{ClusterSize, Generator, shrink_objects};
use super::instance_types::InstanceType;
use super::objects::{JsonMerge, build_launched_claim, initialize_claim, with_running_node};
use super::rules::{as_array, as_str};
use super::{plan_consolidation, plan_provisioning};

const MIXED: ClusterSize = ClusterSize { pools: 3, types: 7, nodes: 4, apps: 5, replicas: 5, pending_percent: 70 };
const TINY: ClusterSize = ClusterSize { pools: 2, types: 2, nodes: 2, apps: 2, replicas: 3, pending_percent: 75 };
const RUNNING: ClusterSize = ClusterSize { pools: 2, types: 7, nodes: 8, apps: 5, replicas: 5, pending_percent: 0 };

fn assert_for_all_seeds(default_seeds: Range<u64>, size: ClusterSize, property: impl Fn(&[Value]) -> CheckResult) {
    let chosen = std::env::var("DOVETAIL_SEEDS").ok().map(|seeds| {
        let (first, end) = seeds.split_once("..").expect("a range such as 0..100");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let failing: Vec<_> = chosen
        .unwrap_or(default_seeds)
        .filter(|&seed| property(&Generator::new(seed).generate_cluster(size)).is_err())
        .collect();
    if let Some(&seed) = failing.first() {
        let objects = shrink_objects(Generator::new(seed).generate_cluster(size), |objects| property(objects).is_err());
        let lines: Vec<_> = objects.iter().map(Value::to_string).collect();
        panic!("seeds {failing:?} fail. The first, shrunk: {}\n{}", property(&objects).unwrap_err(), lines.join("\n"));
    }
}

fn check_plan(
    objects: &[Value],
    plan: &Value,
    check: impl Fn(&PlanChecker) -> CheckResult,
) -> Result<PlanChecker, String> {
    let outcome = PlanChecker::new(objects, plan).and_then(|outcome| check(&outcome).map(|()| outcome));
    outcome.map_err(|error| format!("{error}\nin the plan {}", super::summarize_plan(plan)))
}

#[test]
fn every_plan_satisfies_scheduler_and_pool_constraints() {
    assert_for_all_seeds(0..80, MIXED, |objects| {
        check_plan(objects, &plan_provisioning(objects), PlanChecker::check_all).map(drop)
    });
}

#[test]
fn every_consolidation_is_valid_saves_money_and_launches_nothing_that_it_removes() {
    assert_for_all_seeds(1350..1470, RUNNING, |objects| {
        check_plan(objects, &plan_consolidation(objects), PlanChecker::check_all).map(drop)
    });
}

#[test]
fn consolidation_converges() {
    assert_for_all_seeds(0..120, RUNNING, |objects| {
        let mut objects = objects.to_vec();
        for round in 0..8 {
            let plan = plan_consolidation(&objects);
            if as_array(&plan["remove"]).is_empty() {
                return Ok(());
            }
            objects = apply_plan(objects, &plan, round);
        }
        Err("an eighth round still finds a move".into())
    });
}

fn apply_plan(mut objects: Vec<Value>, plan: &Value, round: usize) -> Vec<Value> {
    let mut assignments: Vec<_> = as_array(&plan["place"])
        .iter()
        .map(|placement| (as_str(&placement["node"]).to_owned(), &placement["pods"]))
        .collect();
    for launch in as_array(&plan["launch"]) {
        let name = format!("{}-round-{round}", as_str(&launch["name"]));
        let pool = objects
            .iter()
            .find(|object| object["kind"] == "NodePool" && object["metadata"]["name"] == launch["nodePool"]);
        let claim = build_launched_claim(
            &name,
            pool.unwrap(),
            InstanceType::from_name(as_str(&launch["instanceType"])),
            as_str(&launch["zone"]),
            as_str(&launch["capacityType"]),
        );
        objects.extend(initialize_claim(claim.with(json!({"metadata": {"labels": launch["labels"]}}))));
        assignments.push((name, &launch["pods"]));
    }
    for pod in objects.iter_mut().filter(|object| object["kind"] == "Pod") {
        let key = json!(format!("{}/{}", as_str(&pod["metadata"]["namespace"]), as_str(&pod["metadata"]["name"])));
        if let Some((node, _)) = assignments.iter().find(|(_, pods)| as_array(pods).contains(&key)) {
            *pod = pod.take().with(with_running_node(node));
        }
    }
    let is_removed = |name: &Value| as_array(&plan["remove"]).contains(name);
    objects.retain(|object| !is_removed(&object["metadata"]["name"]) && !is_removed(&object["spec"]["nodeName"]));
    objects
}

#[test]
fn the_order_of_objects_does_not_matter() {
    for (size, plan) in [(MIXED, plan_provisioning as fn(&[Value]) -> Value), (RUNNING, plan_consolidation)] {
        assert_for_all_seeds(0..150, size, |objects| {
            let mut shuffled = objects.to_vec();
            fastrand::Rng::with_seed(1).shuffle(&mut shuffled);
            let (original, reordered) = (plan(objects), plan(&shuffled));
            ensure!(
                original == reordered,
                "{} differs from {}",
                super::summarize_plan(&original),
                super::summarize_plan(&reordered)
            );
            Ok(())
        });
    }
}

#[test]
fn a_pod_is_unschedulable_only_when_a_search_finds_no_node() {
    assert_for_all_seeds(0..160, TINY, |objects| {
        check_plan(objects, &plan_provisioning(objects), PlanChecker::check_unschedulable_pods).map(drop)
    });
}

/// Guards against vacuous properties: a planner that did nothing would satisfy them on clusters that needed no change.
#[test]
fn the_random_clusters_cover_every_kind_of_decision() {
    let count_plans_with = |size, plan: fn(&[Value]) -> Value, field: &str| {
        (0..100)
            .filter(|&seed| !as_array(&plan(&Generator::new(seed).generate_cluster(size))[field]).is_empty())
            .count()
    };
    for field in ["launch", "place", "unschedulable"] {
        assert!(count_plans_with(MIXED, plan_provisioning, field) >= 25, "{field}");
    }
    assert!(count_plans_with(TINY, plan_provisioning, "unschedulable") >= 25);
    assert!(
        count_plans_with(RUNNING, plan_consolidation, "remove") >= 50
            && count_plans_with(RUNNING, plan_consolidation, "launch") >= 10
    );
}
