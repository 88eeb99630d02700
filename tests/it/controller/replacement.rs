use serde_json::{Value, json};

use super::{
    FAST_TIMINGS, apply_unconsolidated_pool, build_anti_affinity_workload, has_disrupted_taint, is_deleting,
    restrict_pool, set_disruption, wait_for_event,
};
use crate::harness::{Sandbox, as_str, get_condition, get_name, is_ready};
use crate::planning::objects::JsonMerge;

#[test]
fn drift_ignores_failed_lookups_and_halts_on_an_image_that_breaks_pods() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["m5.large"], "on-demand");
    set_disruption(&s, "default", json!({"budgets": [{"nodes": "1"}]}));
    let timings = format!("{},collect=1s,orphan_age=1s,image_cache=0s", FAST_TIMINGS.1);
    let mut controller = s.start_controller(&[(FAST_TIMINGS.0, &timings)]);
    s.create_object(build_anti_affinity_workload("web", 4));
    s.wait_for_ready_pods("web", 4);
    let claims = s.start_watch("nodeclaims");
    let is_drifted = |claim: &Value| !get_condition(claim, "Drifted").is_null();

    for fault in [json!({"empty": true}), json!({"error": "InternalError"}), json!({"error": "UnauthorizedOperation"})]
    {
        for action in ["Describe*", "GetParameter*"] {
            s.inject_fault(fault.clone().with(json!({"action": action})));
        }
        s.assert_stable_for(5, "nothing drifts or goes", || {
            !claims.get_events().iter().any(|e| is_drifted(&e["object"]) || is_deleting(&e["object"]))
        });
        s.clear_faults();
    }

    s.patch_world(json!({"releases": ["v20261001", "v20261101"], "unreadyImages": ["*v20261101*"]}));
    s.wait_until("a node to be replaced", || {
        s.list_by_selector("pods", "app=web").iter().any(|pod| !is_ready(pod) && pod["status"]["phase"] == "Running")
    });
    s.wait_until("the halt to be explained", || {
        s.list_events("DisruptionBlocked")
            .iter()
            .any(|event| as_str(&event["message"]).contains("1 of its 4 pods not ready"))
    });
    controller.restart();
    s.assert_stable_for(6, "the drift stays halted", || claims.list_added().len() == 5);

    s.patch_world(json!({"releases": ["v20261101", "v20261102"]}));
    s.wait_until("every node to be renewed", || {
        let claims = s.list_objects("nodeclaims");
        claims.len() == 4
            && claims.iter().all(|claim| is_ready(claim) && !is_drifted(claim))
            && s.list_by_selector("pods", "app=web").iter().all(is_ready)
    });
}

#[test]
fn nodes_created_together_are_replaced_one_by_one_before_they_expire() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    s.patch_object("nodepools", "default", json!({"spec": {"template": {"spec": {"expireAfter": "60s"}}}}));
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    s.create_object(build_anti_affinity_workload("web", 2));
    s.wait_for_ready_pods("web", 2);
    let (original_claims, nodes) = (s.list_objects("nodeclaims"), s.start_watch("nodes"));
    assert!(wait_for_event(&s, "DisruptionLaunching", "default-").contains("Expired"));
    s.wait_until("both to go", || {
        assert!(s.list_by_selector("pods", "app=web").iter().any(is_ready));
        original_claims.iter().all(|claim| s.get("nodeclaims", get_name(claim)).is_none())
    });
    let mut tainted_nodes = std::collections::BTreeSet::new();
    tainted_nodes.extend(
        nodes
            .get_events()
            .iter()
            .filter(|event| has_disrupted_taint(&event["object"]))
            .map(|event| get_name(&event["object"]).to_owned()),
    );
    assert_eq!(tainted_nodes.len(), 2);
    s.wait_until("both to be explained", || {
        let events = s.list_events("DisruptionTerminating");
        original_claims
            .iter()
            .all(|claim| events.iter().any(|event| event["involvedObject"]["name"] == get_name(claim)))
    });
}
