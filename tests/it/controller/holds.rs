//! A hold can be released after a crash, after Dovetail has stopped, and after a failed binding.

use std::net::TcpListener;

use dovetail::sandbox::rest::RestClient;
use serde_json::{Value, json};

use super::{
    CONTROLLER_USER, apply_dedicated_pool, apply_unconsolidated_pool, build_pool_workload, is_cordoned, is_held,
    wait_for_event,
};
use crate::harness::{Controller, Sandbox, as_array, as_str, get_name, is_ready, run_command};
use crate::planning::objects::{JsonMerge, build_object};

const ADMISSION: &str = "admissionregistration.k8s.io/v1";

#[test]
fn a_hold_is_released_after_a_crash_or_a_failed_binding() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    // With these timings no hold times out during the test.
    let mut controller = s.start_controller(&[("DOVETAIL_TIMINGS", "hold=1h,hold_stall_timeout=1h,binding=3s")]);
    check_crash_recovery_and_manual_release(&s, &mut controller);
    controller.expect_rbac_denials();
    check_binding_denied_by_policy(&s);
    check_binding_timeout(&s);
    controller.restart();
    check_binding_denied_by_rbac(&s);
}

fn find_node(s: &Sandbox, pool: &str) -> Option<Value> {
    s.list_by_selector("nodes", &format!("karpenter.sh/nodepool={pool}")).pop()
}

fn check_crash_recovery_and_manual_release(s: &Sandbox, controller: &mut Controller) {
    let pools = ["completed", "overdue", "freed", "taken"];
    for pool in pools {
        apply_dedicated_pool(s, pool, json!({"startupTaints": [{"key": "starting", "effect": "NoSchedule"}]}));
        s.create_object(build_pool_workload(pool, 1));
    }
    let wait_for_hold =
        |pool| s.wait_for_value("a held node", || find_node(s, pool).filter(|node| is_held(node) && is_ready(node)));
    let nodes = pools.map(wait_for_hold);
    let [completed, overdue, freed, taken] = nodes.each_ref().map(get_name);
    let annotate = |node, value: Value| {
        s.patch_object("nodes", node, json!({"metadata": {"annotations": {"dovetail.sh/held-until": value}}}));
    };
    let is_released = |node| s.get("nodes", node).is_some_and(|node| !is_held(&node) && !is_cordoned(&node));

    controller.kill();
    annotate(overdue, "2020-01-01T00:00:00Z".into());
    annotate(taken, Value::Null);
    s.run_kubectl(&["taint", "node", completed, taken, "starting-"]);
    controller.restart();
    wait_for_event(s, "Scheduled", "completed");
    s.wait_until("two holds to end", || is_released(completed) && is_released(overdue));
    assert!(!is_released(freed));

    controller.kill();
    let manual = include_str!("../../../docs/placement.md");
    let command = manual.lines().find(|line| line.starts_with("kubectl get nodes")).unwrap();
    let path = format!("{}:/usr/bin:/bin", dovetail::sandbox::tools::ensure_pinned_tools().unwrap().display());
    run_command(s.build_command("/bin/sh").args(["-c", command]).env("PATH", path));
    assert!(is_released(freed));
    s.run_kubectl(&["taint", "node", freed, "starting-"]);
    s.wait_for_ready_pods("freed", 1);
    assert!(is_cordoned(&s.get("nodes", taken).unwrap()), "an operator's cordon stays");
    assert!(s.list_by_selector("pods", "app=taken").iter().all(|pod| pod["spec"]["nodeName"] != taken));
    controller.restart();
}

/// Starts two pods in a new `pool`, and returns the message of the `FailedBinding` event with which Dovetail left them
/// to kube-scheduler.
fn provoke_binding_failure(s: &Sandbox, pool: &str) -> String {
    apply_dedicated_pool(s, pool, json!({}));
    s.create_object(build_pool_workload(pool, 2));
    s.wait_for_ready_pods(pool, 2);
    assert!(!is_held(&find_node(s, pool).unwrap()));
    wait_for_event(s, "FailedBinding", pool)
}

fn build_binding_matchers() -> (Value, Value) {
    (
        json!([{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}]),
        json!([{"name": "ours", "expression": format!("request.userInfo.username == '{CONTROLLER_USER}'")}]),
    )
}

/// Waits until binding a nonexistent pod as the controller fails with an error that contains `substring`.
fn wait_for_binding_error(s: &Sandbox, substring: &str) {
    let api = s.block_on(RestClient::from_kubeconfig(s.get_controller_kubeconfig())).unwrap();
    let binding = build_object("v1", "Binding", "probe").with(json!({"target": {"name": "none"}}));
    let probe = || s.block_on(api.post("/api/v1/namespaces/default/pods/probe/binding", &binding));
    s.wait_until(substring, || probe().is_err_and(|error| error.to_string().contains(substring)));
}

fn check_binding_denied_by_policy(s: &Sandbox) {
    let (rules, conditions) = build_binding_matchers();
    s.create_object(build_object(ADMISSION, "ValidatingAdmissionPolicy", "no-bindings").with(json!({"spec": {
        "matchConstraints": {"resourceRules": rules}, "matchConditions": conditions,
        "validations": [{"expression": "false", "message": "only the scheduler binds"}]}})));
    let enforced = json!({"spec": {"policyName": "no-bindings", "validationActions": ["Deny"]}});
    s.create_object(build_object(ADMISSION, "ValidatingAdmissionPolicyBinding", "no-bindings").with(enforced));
    wait_for_binding_error(s, "only the scheduler binds");
    assert!(provoke_binding_failure(s, "vetoed").contains("only the scheduler binds"));
    s.delete_object("validatingadmissionpolicybindings", "no-bindings");
    wait_for_binding_error(s, "not found");
}

fn check_binding_timeout(s: &Sandbox) {
    let silent_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (rules, conditions) = build_binding_matchers();
    s.create_object(build_object(ADMISSION, "ValidatingWebhookConfiguration", "silent").with(json!({"webhooks": [{
        "name": "silent.example.com", "clientConfig": {"url": format!("https://{}", silent_listener.local_addr().unwrap())},
        "rules": rules, "matchConditions": conditions, "timeoutSeconds": 30, "sideEffects": "None",
        "admissionReviewVersions": ["v1"]}]})));
    let message = provoke_binding_failure(s, "unanswered");
    assert!(message.contains("no answer within 3s"), "{message}");
    s.delete_object("validatingwebhookconfigurations", "silent");
}

fn check_binding_denied_by_rbac(s: &Sandbox) {
    let mut rules = as_array(&s.get("clusterroles", "dovetail").unwrap()["rules"]).to_vec();
    for rule in &mut rules {
        rule["resources"].as_array_mut().unwrap().retain(|resource| as_str(resource) != "pods/binding");
    }
    rules.retain(|rule| !as_array(&rule["resources"]).is_empty());
    s.patch_object("clusterroles", "dovetail", json!({"rules": rules}));
    wait_for_binding_error(s, "is forbidden");
    assert!(provoke_binding_failure(s, "forbidden").contains("pods/binding"));
}
