use serde_json::{Value, json};

use super::{FAST_TIMINGS, apply_unconsolidated_pool, is_deleting, read_env_number, restrict_pool, wait_for_event};
use crate::harness::{Sandbox, as_array, as_str, build_deployment, get_name, is_ready};
use crate::planning::objects::{JsonMerge, with_host_port};

fn build_event(kind: &str, detail: Value) -> Value {
    json!({"source": "aws.ec2", "detail-type": kind, "detail": detail})
}

/// `DOVETAIL_TEST_NODES` sets the number of nodes that receive a spot warning.
#[test]
fn a_spot_warning_launches_a_replacement_before_the_drain_and_other_messages_disrupt_nothing() {
    let (s, node_count) = (Sandbox::start(), read_env_number("DOVETAIL_TEST_NODES", 6) as usize);
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["c5.large", "m5.large", "r5.large"], "spot");
    s.patch_object("nodepools", "default", json!({"spec": {"limits": null}}));
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    // The PDB blocks each drain, which shows that replacements do not wait for drains.
    s.create_object(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"},
        "spec": {"maxUnavailable": "1%", "selector": {"matchLabels": {"app": "web"}}}}));
    s.create_object(
        build_deployment("web", node_count, "1", "1Gi")
            .with(json!({"spec": {"template": {"spec": with_host_port(80)}}})),
    );
    s.wait_for_ready_pods("web", node_count);
    s.wait_until("the claims to be Ready", || s.list_objects("nodeclaims").iter().all(is_ready));
    let ids: Vec<_> = s.list_instances().iter().map(|instance| as_str(&instance["id"]).to_owned()).collect();

    let build_warning = |id: &str| build_event("EC2 Spot Instance Interruption Warning", json!({"instance-id": id}));
    let stale =
        build_event("EC2 Instance State-change Notification", json!({"instance-id": ids[0], "state": "stopped"}));
    for harmless in
        ["not JSON".into(), json!([]), json!({"source": "aws.ec2"}), build_warning("i-0123456789abcdef0"), stale]
    {
        s.enqueue_message(harmless);
    }
    s.send_instance_event(&ids[0], "rebalance");
    wait_for_event(&s, "SpotRebalanceRecommendation", "default-");
    s.wait_until("the queue to be empty", || as_array(&s.get_cloud_state("/queue")).is_empty());
    assert!(!s.list_objects("nodeclaims").iter().any(is_deleting));

    let claims = s.start_watch("nodeclaims");
    for warned in [&ids[..1], &ids[1..]] {
        let (claim_count, sent_at) = (claims.list_added().len(), jiff::Timestamp::now().as_millisecond());
        warned.iter().for_each(|id| s.enqueue_message(build_warning(id)));
        s.enqueue_message(build_warning(&warned[0]));
        s.wait_until("the replacements", || claims.list_added().len() >= claim_count + warned.len());
        let last = claims.get_events().into_iter().rfind(|event| event["type"] == "ADDED").unwrap();
        println!("{} warned, and replaced after {} ms", warned.len(), last["at"].as_i64().unwrap() - sent_at);
    }
    s.delete_object("poddisruptionbudgets", "web");
    s.wait_until("the warned instances to go", || {
        s.list_instances().iter().all(|instance| !ids.iter().any(|id| instance["id"] == **id))
    });
    s.wait_for_ready_pods("web", node_count);
    assert_eq!(claims.list_added().len(), 2 * node_count);
}

#[test]
fn an_unhealthy_node_is_replaced_unless_too_many_are_unhealthy() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let _controller = s.start_controller(&[FAST_TIMINGS, ("FEATURE_GATES", "NodeRepair=true")]);
    s.create_object(
        build_deployment("web", 3, "1", "1Gi").with(json!({"spec": {"template": {"spec": with_host_port(80)}}})),
    );
    s.wait_for_ready_pods("web", 3);
    let nodes = s.list_objects("nodes");
    let set_condition = |node: &Value, status: &str, age_minutes: i64| {
        let since = jiff::Timestamp::now() - jiff::SignedDuration::from_mins(age_minutes);
        let condition = json!({"type": "KernelReady", "status": status, "lastTransitionTime": format!("{since:.0}")});
        let patch = json!({"status": {"conditions": [condition]}}).to_string();
        s.run_kubectl(&["patch", "node", get_name(node), "--subresource=status", "-p", &patch]);
    };
    // Both count as unhealthy, and only the second is past the 30 minutes for which the condition is tolerated.
    set_condition(&nodes[1], "False", 0);
    set_condition(&nodes[0], "False", 31);
    assert!(wait_for_event(&s, "NodeRepairBlocked", "default-").contains("2 of the pool's 3"));
    assert!(!s.list_objects("nodeclaims").iter().any(is_deleting));
    set_condition(&nodes[1], "True", 0);
    s.wait_until("the broken node to go", || s.get("nodes", get_name(&nodes[0])).is_none());
    s.wait_for_ready_pods("web", 3);
    assert!(s.get("nodes", get_name(&nodes[1])).is_some());
}
