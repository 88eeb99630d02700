use serde_json::json;

use super::{
    FAST_TIMINGS, apply_unconsolidated_pool, get_instance_type, has_disrupted_taint, is_deleting, restrict_pool,
    set_disruption, wait_for_event, wait_for_one_instance_per_claim,
};
use crate::harness::{DOVETAIL, Sandbox, get_condition, get_name, is_ready, run_command};

/// Provisions one m5.4xlarge for two small pods, then also allows the much cheaper m5.large. Returns the claim.
fn provision_oversized_node(s: &Sandbox) -> serde_json::Value {
    restrict_pool(s, "default", &["m5.4xlarge"], "on-demand");
    s.wait_for_ready_pods("web", 2);
    let claim = s.wait_for_value("one Ready claim", || s.list_objects("nodeclaims").into_iter().find(is_ready));
    restrict_pool(s, "default", &["m5.4xlarge", "m5.large"], "on-demand");
    claim
}

fn wait_for_single_claim(s: &Sandbox, instance_type: &str) {
    s.wait_until(&format!("one {instance_type} to be left"), || {
        s.list_objects("nodeclaims").iter().map(get_instance_type).eq([instance_type])
    });
}

#[test]
fn an_unremovable_node_reports_each_reason_and_is_removed_when_none_remains() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["m5.4xlarge"], "on-demand");
    let mut controller = s.start_controller(&[FAST_TIMINGS]);
    s.create_deployment("web", 2, "200m", "200Mi");
    let (claim, claims) = (provision_oversized_node(&s), s.start_watch("nodeclaims"));
    let run_dovetail = |arguments: &[&str]| run_command(s.build_command(DOVETAIL).args(arguments));
    let assert_unremovable = |reason: &str| {
        let explanation = run_dovetail(&["explain", "node", get_name(&claim)]);
        assert!(
            explanation.contains(reason) && explanation.contains("launch m5.large, and save $0.67"),
            "{explanation}"
        );
        s.assert_stable_for(3, reason, || {
            claims.list_added().len() == 1 && !s.list_objects("nodes").iter().any(has_disrupted_taint)
        });
    };
    assert_unremovable("consolidateAfter: Never");

    run_dovetail(&["pause", "--reason", "a sale"]);
    set_disruption(&s, "default", json!({"consolidateAfter": "0s"}));
    controller.restart();
    assert_unremovable("a sale");
    assert!(wait_for_event(&s, "DisruptionBlocked", get_name(&claim)).contains("paused"));

    set_disruption(&s, "default", json!({"budgets": [{"nodes": "1", "schedule": "0 25 * * *", "duration": "1h"}]}));
    run_dovetail(&["resume"]);
    assert_unremovable("0 25 * * *");
    let pool = s.get("nodepools", "default").unwrap();
    assert!(get_condition(&pool, "BudgetsReadable")["message"].as_str().unwrap().contains("0 25 * * *"));

    s.create_object(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "bare"},
        "spec": {"containers": [{"name": "app", "image": "app"}]}}));
    s.wait_until("the bare pod to run", || is_ready(&s.get("pods", "bare").unwrap()));
    set_disruption(&s, "default", json!({"budgets": [{"nodes": "1"}]}));
    assert_unremovable("has no controller");

    s.delete_object("pods", "bare");
    wait_for_single_claim(&s, "m5.large");
    s.wait_for_ready_pods("web", 2);
    s.assert_stable_for(4, "a settled cluster sees no move", || {
        claims.list_added().len() == 2 && !s.list_objects("nodes").iter().any(has_disrupted_taint)
    });

    s.scale_deployment("web", 0);
    s.wait_until("the empty node to go", || s.list_objects("nodeclaims").is_empty() && s.list_instances().is_empty());
}

#[test]
fn a_disruption_command_is_rolled_back_after_a_failure_or_a_crash() {
    let s = Sandbox::with_flags(&["--boot-delay", "3s"]);
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["m5.4xlarge"], "on-demand");
    let mut controller = s.start_controller(&[FAST_TIMINGS]);
    s.create_deployment("web", 2, "200m", "200Mi");
    let (claim, pods) = (provision_oversized_node(&s), s.start_watch("pods"));
    let is_rolled_back = || {
        let claims = s.list_objects("nodeclaims");
        claims.iter().map(get_name).eq([get_name(&claim)])
            && get_condition(&claims[0], "DisruptionReason").is_null()
            && !s.list_objects("nodes").iter().any(has_disrupted_taint)
            && s.list_instances().len() == 1
    };

    // Each zone is tried once, and is then marked unavailable for minutes.
    s.patch_world(json!({"noCapacity": [{"instanceType": "m5.large"}]}));
    let claims = s.start_watch("nodeclaims");
    set_disruption(&s, "default", json!({"consolidateAfter": "0s"}));
    s.wait_until("three attempts", || claims.list_added().len() == 4);
    s.wait_until("the move to be undone", is_rolled_back);
    s.assert_stable_for(8, "there is no loop", || claims.list_added().len() == 4);
    s.patch_world(json!({"noCapacity": []}));

    let stages: [(&str, &dyn Fn() -> bool); 3] = [
        ("the choice", &|| {
            s.list_objects("nodeclaims").iter().any(|claim| !get_condition(claim, "DisruptionReason").is_null())
        }),
        ("the replacement's launch", &|| s.list_instances().len() == 2),
        ("its registration", &|| s.list_objects("nodes").len() == 2),
    ];
    s.patch_world(json!({"notReadySeconds": 2}));
    for (stage, is_reached) in stages {
        controller.kill();
        set_disruption(&s, "default", json!({"consolidateAfter": "0s"}));
        controller.restart();
        s.wait_until(stage, is_reached);
        controller.kill();
        set_disruption(&s, "default", json!({"consolidateAfter": "Never"}));
        controller.restart();
        s.wait_until("the move to be undone", || is_rolled_back() && s.list_objects("nodes").len() == 1);
    }
    assert_eq!(pods.list_added().len(), 2, "no pod may have been evicted");

    set_disruption(&s, "default", json!({"consolidateAfter": "0s"}));
    s.patch_world(json!({"podReadySeconds": 2}));
    s.wait_until("the drain", || {
        s.list_objects("nodeclaims").iter().any(|other| get_name(other) == get_name(&claim) && is_deleting(other))
    });
    controller.restart();
    wait_for_single_claim(&s, "m5.large");
    s.wait_for_ready_pods("web", 2);
    wait_for_one_instance_per_claim(&s);
    assert_eq!(pods.list_added().len(), 4);
}

#[test]
fn consolidation_does_not_loop_when_ec2_picks_the_most_expensive_spot_pool() {
    let s = Sandbox::start();
    s.patch_world(json!({"dearestSpot": true}));
    s.apply_yaml(include_str!("../../../examples/default.yaml").replace("on-demand", "spot").as_str());
    let (_controller, claims) = (
        s.start_controller(&[FAST_TIMINGS, ("FEATURE_GATES", "SpotToSpotConsolidation=true")]),
        s.start_watch("nodeclaims"),
    );
    s.create_deployment("web", 1, "200m", "200Mi");
    s.wait_until("the dear node to be replaced", || {
        claims.list_added().len() == 2 && s.list_objects("nodeclaims").len() == 1
    });
    s.assert_stable_for(8, "its replacement stays", || claims.list_added().len() == 2);
    s.wait_for_ready_pods("web", 1);
}
