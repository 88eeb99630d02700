//! Small clusters with exactly one correct plan. Many are cases that other autoscalers have handled incorrectly.

use serde_json::{Value, json};

use super::check::PlanChecker;
use super::instance_types::*;
use super::objects::*;
use super::rules::{as_array, as_str};

const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

struct CheckedPlan(Value);

impl CheckedPlan {
    fn new(planner: fn(&[Value]) -> Value, parts: &[&[Value]]) -> Self {
        let objects = [vec![build_node_class()], parts.concat()].concat();
        let plan = planner(&objects);
        let result = PlanChecker::new(&objects, &plan).and_then(|outcome| outcome.check_all());
        assert_eq!(result, Ok(()), "{}", super::summarize_plan(&plan));
        Self(plan)
    }

    /// A field of every launch, sorted.
    fn list_launch_values(&self, field: &str) -> Vec<&str> {
        let mut values: Vec<_> = as_array(&self.0["launch"]).iter().map(|launch| as_str(&launch[field])).collect();
        values.sort();
        values
    }

    fn list_reasons(&self) -> Vec<&str> {
        as_array(&self.0["unschedulable"]).iter().map(|entry| as_str(&entry["reason"])).collect()
    }
}

fn plan_provisioning(parts: &[&[Value]]) -> CheckedPlan {
    CheckedPlan::new(super::plan_provisioning, parts)
}

/// A running node with `count` pods of `app`.
fn build_node_with_pods(
    name: &str,
    pool: &Value,
    instance_type: &str,
    app: &str,
    count: usize,
    spec: &Value,
) -> Vec<Value> {
    let running_pods =
        (0..count).map(|n| build_pod(&format!("{app}-{n}-on-{name}"), app, spec).with(with_running_node(name)));
    initialize_claim(build_launched_claim(name, pool, InstanceType::from_name(instance_type), ZONES[0], "on-demand"))
        .into_iter()
        .chain(running_pods)
        .collect()
}

fn with_team_taint(team: &str) -> Value {
    with_template(
        json!({"metadata": {"labels": {"team": team}}, "spec": {"taints": [{"key": team, "effect": "NoSchedule"}]}}),
    )
}

fn with_team_selector(team: &str) -> Value {
    json!({"nodeSelector": {"team": team}, "tolerations": [{"key": team, "operator": "Exists"}]})
}

#[test]
fn a_spread_ignores_zones_that_its_pods_cannot_reach() {
    let two_zones = build_pool("edge", &["m5.large"])
        .with(with_team_taint("edge"))
        .with(with_requirement(require_in(ZONE, &ZONES[1..])));
    let spec = with_requests(200, 200).with(with_team_selector("edge")).with(with_spread(select_app("proxy", ZONE)));
    let plan = plan_provisioning(&[&[two_zones, build_pool("general", &["m5.large"])], &build_pods("proxy", 5, &spec)]);
    assert_eq!((plan.list_launch_values("zone"), plan.list_reasons()), (ZONES[1..].to_vec(), vec![]));
}

#[test]
fn min_domains_counts_zones_that_have_no_node_yet() {
    let spec = with_requests(200, 200)
        .with(with_team_selector("edge"))
        .with(with_spread(select_app("proxy", ZONE).with(json!({"minDomains": 3}))));
    let plan = plan_provisioning(&[
        &[build_pool("edge", &["m5.large"]).with(with_team_taint("edge"))],
        &build_pods("proxy", 5, &spec),
    ]);
    assert_eq!((plan.list_launch_values("zone"), plan.list_reasons()), (ZONES.to_vec(), vec![]));
}

#[test]
fn a_daemon_set_uses_capacity_only_on_the_types_that_it_runs_on() {
    let build_daemon =
        |name: &str, cpu| build_daemon_set(name, &with_requests(cpu, 100).with(json!({"nodeSelector": {TYPE: name}})));
    let setup = [
        build_pool("general", &["m5.large", "m5.2xlarge"]),
        build_daemon("m5.large", 200),
        build_daemon("m5.2xlarge", 1500),
    ];
    assert_eq!(
        plan_provisioning(&[&setup, &build_pods("web", 1, &with_requests(1600, 500))])
            .list_launch_values("instanceType"),
        ["m5.large"]
    );
}

#[test]
fn a_daemon_set_uses_capacity_under_each_of_its_affinity_terms() {
    let either =
        with_node_affinity(&[require_in(FAMILY, &["c5"])]).with(with_node_affinity(&[require_in(ARCH, &["arm64"])]));
    let setup = [
        build_pool("general", &["c5.xlarge", "m6g.xlarge", "m5.xlarge"]),
        build_daemon_set("agent", &with_requests(1500, 100).with(either)),
    ];
    assert_eq!(
        plan_provisioning(&[&setup, &build_pods("web", 1, &with_requests(2800, 500))])
            .list_launch_values("instanceType"),
        ["m5.xlarge"]
    );
}

#[test]
fn no_node_is_launched_for_a_host_port_that_a_daemon_set_uses() {
    let spec = with_requests(100, 100).with(with_host_port(4317));
    let plan = plan_provisioning(&[
        &[build_pool("general", &["m5.large"]), build_daemon_set("collector", &spec)],
        &build_pods("web", 1, &spec),
    ]);
    assert!(plan.list_launch_values("name").is_empty());
    assert!(
        matches!(plan.list_reasons()[..], [reason] if reason.contains("4317") && reason.contains("collector")),
        "{}",
        plan.0
    );
}

#[test]
fn a_new_node_takes_no_more_volumes_than_it_can_attach() {
    let shard = |n| {
        let name = format!("shard-{n}");
        [
            build_pod(&name, "shard", &with_requests(20, 50).with(with_pvc(&name))),
            build_unbound_pvc("default", &name, "gp3"),
        ]
    };
    let shards: Vec<_> = (0..VOLUME_LIMIT + 4).flat_map(shard).collect();
    let plan = plan_provisioning(&[&[build_pool("general", &["m5.xlarge"]), build_storage_class("gp3", &[])], &shards]);
    assert_eq!((plan.list_launch_values("name").len(), plan.list_reasons()), (2, vec![]));
}

#[test]
fn one_batch_cannot_exceed_a_limit() {
    let anti_affine_spec =
        with_requests(200, 200).with(with_affinity("podAntiAffinity", select_app("broker", HOSTNAME)));
    for limits in [json!({"nodes": "3"}), json!({"cpu": "7"})] {
        let general = build_pool("general", &["m5.large"]).with(json!({"spec": {"limits": limits}}));
        let plan = plan_provisioning(&[
            &build_node_with_pods("a", &general, "m5.large", "broker", 1, &anti_affine_spec),
            &[general],
            &build_pods("broker", 4, &anti_affine_spec),
        ]);
        assert_eq!(plan.list_launch_values("name").len(), 2);
        assert!(
            plan.list_reasons().len() == 2 && plan.list_reasons().iter().all(|reason| reason.contains("limit")),
            "{}",
            plan.0
        );
    }
}

#[test]
fn weight_overrides_price_and_a_lower_weight_pool_takes_the_rest() {
    let heavy = build_pool("heavy", &["m5.xlarge"]).with(json!({"spec": {"weight": 50, "limits": {"nodes": "1"}}}));
    let plan = plan_provisioning(&[
        &[heavy, build_pool("light", &["c5.xlarge"])],
        &build_pods("web", 2, &with_requests(3000, 500)),
    ]);
    assert_eq!(plan.list_launch_values("nodePool"), ["heavy", "light"]);
}

#[test]
fn a_preference_overrides_price_and_is_relaxed_when_it_cannot_be_met() {
    for (family, expected) in [("r5", "r5.2xlarge"), ("x1", "m5.large")] {
        let preference = json!({"weight": 1, "preference": {"matchExpressions": [require_in(FAMILY, &[family])]}});
        let spec = with_requests(100, 100).with(json!({"affinity": {"nodeAffinity": {PREFERRED: [preference]}}}));
        let plan =
            plan_provisioning(&[&[build_pool("general", &["m5.large", "r5.2xlarge"])], &build_pods("web", 1, &spec)]);
        assert_eq!(plan.list_launch_values("instanceType"), [expected]);
    }
}

#[test]
fn an_in_flight_node_is_used_before_another_is_launched() {
    let general = build_pool("general", &["m5.large"])
        .with(with_template(json!({"spec": {"startupTaints": [{"key": "cni", "effect": "NoSchedule"}]}})));
    let in_flight =
        build_launched_claim("coming", &general, InstanceType::from_name("m5.large"), ZONES[0], "on-demand");
    let plan = plan_provisioning(&[&[general, in_flight], &build_pods("web", 1, &with_requests(1000, 1000))]);
    assert_eq!(plan.0["place"][0]["node"], "coming");
}

#[test]
fn a_pod_with_a_resource_claim_is_reported_unschedulable() {
    let spec = with_requests(100, 100).with(json!({"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}));
    let plan = plan_provisioning(&[&[build_pool("general", &["m5.large"])], &build_pods("trainer", 1, &spec)]);
    assert!(matches!(plan.list_reasons()[..], [reason] if reason.contains("claim")), "{}", plan.0);
}

#[test]
fn a_stale_node_condition_taint_causes_no_launch() {
    for key in ["node.kubernetes.io/unschedulable", "node.kubernetes.io/not-ready"] {
        let pool = build_pool("default", &["m5.large"]);
        let [claim, node] = initialize_claim(build_launched_claim(
            "a",
            &pool,
            InstanceType::from_name("m5.large"),
            ZONES[0],
            "on-demand",
        ));
        let node = node.with(json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}));
        let plan = super::plan_provisioning(&[
            build_node_class(),
            pool,
            claim,
            node,
            build_pod("web", "web", &with_requests(100, 100)),
        ]);
        assert_eq!((&plan["launch"], &plan["place"][0]["node"]), (&json!([]), &json!("a")), "{key}");
    }
}

#[test]
fn a_pod_with_too_many_terms_is_reported_unschedulable_without_blocking_others() {
    let plan = |terms: usize| {
        let anti_affine_spec = (0..terms).fold(with_requests(100, 100), |spec, n| {
            spec.with(with_affinity("podAntiAffinity", select_app(&n.to_string(), HOSTNAME)))
        });
        super::plan_provisioning(&[
            build_node_class(),
            build_pool("default", &["m5.large"]),
            build_pod("odd", "odd", &anti_affine_spec),
            build_pod("web", "web", &with_requests(100, 100)),
        ])
    };
    assert_eq!(plan(100)["launch"][0]["pods"], json!(["default/odd", "default/web"]));
    assert_eq!(plan(101)["launch"][0]["pods"], json!(["default/web"]));
    assert!(as_str(&plan(101)["unschedulable"][0]["reason"]).contains("over 100 terms"));
}
