//! Random workloads scale up and down while the pool is consolidated and drifts. Every eviction is then checked using
//! only the API server's watch events. `DOVETAIL_TEST_SEED` sets the random seed.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{FAST_TIMINGS, has_disrupted_taint, is_deleting, read_env_number, restrict_pool, set_disruption};
use crate::harness::{Sandbox, Watch, as_array, as_str, build_deployment, get_condition, get_name, is_ready};
use crate::planning::objects::{JsonMerge, select_app, with_affinity, with_spread};
use crate::planning::rules::parse_amounts;

const BUDGET: usize = 2;
const APPS: [&str; 6] = ["web", "api", "zonal", "apart", "guarded", "protected"];

#[test]
fn every_eviction_respects_budgets_do_not_disrupt_and_available_capacity() {
    let (s, seed) = (Sandbox::start(), read_env_number("DOVETAIL_TEST_SEED", 1));
    let mut rng = fastrand::Rng::with_seed(seed);
    s.apply_default_pool();
    s.patch_world(json!({"podReadySeconds": 0.5}));
    restrict_pool(&s, "default", &["m5.large", "m5.xlarge", "m5.2xlarge", "c5.xlarge", "c5.2xlarge"], "on-demand");
    set_disruption(&s, "default", json!({"consolidateAfter": "0s", "budgets": [{"nodes": BUDGET.to_string()}]}));
    s.create_object(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "guarded"},
        "spec": {"maxUnavailable": 1, "selector": {"matchLabels": {"app": "guarded"}}}}));
    let watches = ["pods", "nodes", "nodeclaims"].map(|kind| s.start_watch(kind));
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    for app in APPS {
        let template = match app {
            "zonal" => json!({"spec": with_spread(select_app(app, "topology.kubernetes.io/zone"))}),
            "apart" => json!({"spec": with_affinity("podAntiAffinity", select_app(app, "kubernetes.io/hostname"))}),
            "protected" => json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}),
            _ => Value::Null,
        };
        let cpu = format!("{}m", rng.u32(3..12) * 100);
        s.create_object(build_deployment(app, 0, &cpu, "700Mi").with(json!({"spec": {"template": template}})));
    }
    for (round, replicas) in [8..14, 2..6, 2..6].into_iter().enumerate() {
        for app in APPS {
            let count = rng.usize(replicas.clone());
            s.scale_deployment(
                app,
                match app {
                    "protected" => 1,
                    "apart" => count / 3,
                    _ => count,
                },
            );
        }
        if round == 2 {
            s.patch_object(
                "nodepools",
                "default",
                json!({"spec": {"template": {"metadata": {"labels": {"release": "2"}}}}}),
            );
        }
        wait_until_stable(&s, &watches[2]);
    }
    let (eviction_count, violations) = check_evictions(&watches);
    assert_eq!(violations, [""; 0], "seed {seed}");
    assert!(eviction_count >= 5, "{eviction_count} evictions prove little");
}

fn wait_until_stable(s: &Sandbox, claims: &Watch) {
    let mut last_change = (0, std::time::Instant::now());
    s.wait_until("the cluster to settle", || {
        let is_idle =
            s.list_objects("pods").iter().all(is_ready) && !s.list_objects("nodes").iter().any(has_disrupted_taint);
        let event_count = claims.get_events().len();
        if event_count != last_change.0 || !is_idle {
            last_change = (event_count, std::time::Instant::now());
        }
        last_change.1.elapsed().as_secs() >= 5
    });
}

/// Replays the events in resource version order. Returns the number of evictions, and the violations.
fn check_evictions(watches: &[Watch; 3]) -> (usize, Vec<String>) {
    let mut events: Vec<_> =
        (0..3).flat_map(|kind| watches[kind].get_events().into_iter().map(move |event| (kind, event))).collect();
    events.sort_by_key(|(_, event)| as_str(&event["object"]["metadata"]["resourceVersion"]).parse::<u64>().unwrap());
    let mut stores: [BTreeMap<&str, &Value>; 3] = Default::default();
    let (mut eviction_count, mut violations) = (0, Vec::new());
    let has_condition = |object: &Value, kind| get_condition(object, kind)["status"] == "True";
    for (kind, event) in &events {
        let object = &event["object"];
        let before = stores[*kind].get(get_name(object)).copied();
        let became_true =
            |kind| has_condition(object, kind) && !before.is_some_and(|before| has_condition(before, kind));
        if became_true("DisruptionTarget") {
            eviction_count += 1;
            violations.extend(
                find_violation(object, &stores[0], &stores[1])
                    .map(|reason| format!("{} was evicted {reason}", get_name(object))),
            );
        }
        let disrupted = stores[2]
            .values()
            .filter(|claim| has_condition(claim, "DisruptionReason") && !has_condition(claim, "InstanceTerminating"));
        if became_true("DisruptionReason") && disrupted.count() >= BUDGET {
            violations.push(format!("{} went past the budget", get_name(object)));
        }
        match event["type"] == "DELETED" {
            true => stores[*kind].remove(get_name(object)),
            false => stores[*kind].insert(get_name(object), object),
        };
    }
    (eviction_count, violations)
}

fn find_violation(pod: &Value, pods: &BTreeMap<&str, &Value>, nodes: &BTreeMap<&str, &Value>) -> Option<&'static str> {
    let app = |pod: &Value| as_str(&pod["metadata"]["labels"]["app"]).to_owned();
    let cpu = |pod: &Value| parse_amounts(&as_array(&pod["spec"]["containers"])[0]["resources"]["requests"])["cpu"];
    let has_capacity = |node: &&&Value| {
        let node_pods = || pods.values().filter(|other| other["spec"]["nodeName"] == get_name(node));
        is_ready(node)
            && !has_disrupted_taint(node)
            && node_pods().map(|other| cpu(other)).sum::<i64>() + cpu(pod)
                <= parse_amounts(&node["status"]["allocatable"])["cpu"]
            && !(app(pod) == "apart" && node_pods().any(|other| app(other) == "apart"))
    };
    let siblings = || pods.values().filter(|other| app(other) == app(pod) && !is_deleting(other));
    let max_unavailable = if app(pod) == "guarded" { 1 } else { (siblings().count() / 4).max(1) };
    match () {
        () if app(pod) == "protected" => Some("despite its annotation"),
        () if is_ready(pod) && siblings().filter(|other| !is_ready(other)).count() >= max_unavailable => {
            Some("with too many others down")
        }
        () if !nodes.values().any(|node| has_capacity(&node)) => Some("with no room for it"),
        () => None,
    }
}
