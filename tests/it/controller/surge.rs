//! Surge: a Deployment's only pod gets a replacement pod before it is removed.

use serde_json::{Value, json};

use super::{
    FAST_TIMINGS, compute_min_ready, create_pdb, get_instance_type, has_disrupted_taint, match_app, restrict_pool,
    set_disruption, set_policy,
};
use crate::harness::{Sandbox, build_deployment, get_name};
use crate::planning::objects::JsonMerge;

const APPS: [&str; 2] = ["plain", "pinned"];

#[test]
fn a_single_replica_is_ready_throughout_a_consolidation_a_crash_and_a_drift() {
    let s = Sandbox::start();
    s.apply_default_pool();
    s.patch_world(json!({"podReadySeconds": 2}));
    restrict_pool(&s, "default", &["m5.2xlarge"], "on-demand");
    set_disruption(&s, "default", json!({"consolidateAfter": "0s"}));
    let opted_in = json!({"metadata": {"annotations": {"dovetail.sh/surge": "true"}}});
    let created = APPS.map(|app| s.create_object(build_deployment(app, 1, "500m", "256Mi").with(opted_in.clone())));
    create_pdb(&s, "pinned", json!({"minAvailable": 1}));
    let pods = s.start_watch("pods");
    let mut controller = s.start_controller(&[FAST_TIMINGS, ("SURGE", "true")]);
    let wait_for_single_pod = |app| {
        s.wait_for_value("one pod", || {
            Some(s.list_by_selector("pods", &format!("app={app}"))).filter(|pods| pods.len() == 1)
        })
    };
    let wait_for_single_claim = |predicate: &dyn Fn(&Value) -> bool| {
        s.wait_until(
            "one claim of the new kind",
            || matches!(&s.list_objects("nodeclaims")[..], [claim] if predicate(claim)),
        );
    };
    APPS.iter().for_each(|app| drop(s.wait_for_ready_pods(app, 1)));
    restrict_pool(&s, "default", &["m5.2xlarge", "m5.large"], "on-demand");
    wait_for_single_claim(&|claim| get_instance_type(claim) == "m5.large");

    // The replacement pods of this drift never become Ready, and the controller is killed while it waits for them.
    let before = APPS.map(|app| wait_for_single_pod(app).remove(0));
    s.patch_world(json!({"unreadyImages": ["app"]}));
    s.patch_object("nodepools", "default", json!({"spec": {"template": {"metadata": {"labels": {"release": "2"}}}}}));
    s.wait_until("both successors", || s.list_objects("pods").len() == 4);
    controller.kill();
    set_policy(&s, "paused", "for the test");
    s.patch_world(json!({"unreadyImages": []}));
    controller.restart();
    for (app, before) in APPS.into_iter().zip(&before) {
        let after = wait_for_single_pod(app).remove(0);
        assert_eq!((get_name(&after), &after["metadata"]["labels"]), (get_name(before), &before["metadata"]["labels"]));
        assert_eq!(after["metadata"]["ownerReferences"][0]["uid"], before["metadata"]["ownerReferences"][0]["uid"]);
    }
    s.wait_until("the node to be open", || !s.list_objects("nodes").iter().any(has_disrupted_taint));
    s.list_objects("nodeclaims")
        .iter()
        .filter(|claim| claim["metadata"]["labels"]["release"] == "2")
        .for_each(|sickly| s.delete_object("nodeclaims", get_name(sickly)));
    set_policy(&s, "paused", Value::Null);
    wait_for_single_claim(&|claim| claim["metadata"]["labels"]["release"] == "2");

    for (app, created) in APPS.into_iter().zip(created) {
        assert_eq!(compute_min_ready(&pods, 1, match_app(app)), 1, "{app}");
        let current = s.get("deployments", app).unwrap();
        assert_eq!(current["spec"], created["spec"]);
    }
}
