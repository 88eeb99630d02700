//! On-demand shares, cluster-wide limits, drifted nodes that wait for a Job, and capacity for DaemonSets.

use serde_json::{Value, json};

use super::chaos::invariants::find_limit_violations;
use super::{
    FAST_TIMINGS, apply_unconsolidated_pool, compute_min_ready, is_cordoned, match_app, restrict_pool, set_disruption,
    set_policy, wait_for_event, wait_for_event_message,
};
use crate::harness::{Sandbox, as_str, build_deployment, get_name, is_ready};
use crate::planning::objects::{JsonMerge, build_object, require_in, with_requests};

fn is_spot(object: &Value) -> bool {
    object["metadata"]["labels"]["karpenter.sh/capacity-type"] == "spot"
}

#[test]
fn the_on_demand_share_is_kept_through_mass_spot_interruption_and_recovery() {
    let s = Sandbox::start();
    s.apply_default_pool();
    let requirements = [
        require_in("node.kubernetes.io/instance-type", &["m5.large", "m5a.large", "m6i.large"]),
        require_in("karpenter.sh/capacity-type", &["spot", "on-demand"]),
    ];
    s.patch_object("nodepools", "default", json!({"spec": {"template": {"spec": {"requirements": requirements}}}}));
    set_disruption(&s, "default", json!({"consolidateAfter": "0s", "budgets": [{"nodes": "100%"}]}));
    let share = json!({"metadata": {"annotations": {"dovetail.sh/on-demand-share": "30%"}}});
    s.create_object(build_deployment("web", 10, "1500m", "1Gi").with(json!({"spec": {"template": share}})));
    let (pods, nodes) = (s.start_watch("pods"), s.start_watch("nodes"));
    let _controller = s.start_controller(&[(FAST_TIMINGS.0, &format!("{},unavailable=5s", FAST_TIMINGS.1))]);
    let wait_for_spot_count = |count: usize| {
        s.wait_until(&format!("{count} of ten nodes to be spot"), || {
            let claims = s.list_objects("nodeclaims");
            claims.len() == 10
                && claims.iter().all(is_ready)
                && claims.iter().filter(|claim| is_spot(claim)).count() == count
        });
        s.wait_for_ready_pods("web", 10);
    };
    wait_for_spot_count(7);
    s.patch_world(json!({"noCapacity": [{"capacityType": "spot"}]}));
    let spot = s.list_instances().into_iter().filter(|instance| instance["capacityType"] == "spot");
    spot.for_each(|instance| s.send_instance_event(as_str(&instance["id"]), "spot-warning"));
    s.wait_until("the pods to be on on-demand nodes", || {
        let (nodes, pods) = (s.list_objects("nodes"), s.list_objects("pods"));
        !nodes.iter().any(is_spot) && pods.len() == 10 && pods.iter().all(is_ready)
    });
    s.patch_world(json!({"noCapacity": []}));
    wait_for_spot_count(7);

    let events = nodes.get_events();
    let is_on_demand = |node: &Value| node["metadata"]["labels"]["karpenter.sh/capacity-type"] == "on-demand";
    let on_demand =
        Vec::from_iter(events.iter().map(|event| &event["object"]).filter(|node| is_on_demand(node)).map(get_name));
    assert_eq!(
        compute_min_ready(&pods, 3, |pod| match_app("web")(pod)
            && on_demand.contains(&as_str(&pod["spec"]["nodeName"]))),
        3
    );
}

#[test]
fn a_burst_stops_at_the_cost_limit_and_a_new_daemon_set_gets_capacity_within_the_budget() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    restrict_pool(&s, "default", &["m5.xlarge"], "on-demand");
    set_disruption(&s, "default", json!({"budgets": [{"nodes": "2"}]}));
    set_policy(&s, "limits", "dollars=0.85");
    s.create_deployment("web", 20, "950m", "1Gi");
    let claims = s.start_watch("nodeclaims");
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    s.wait_for_ready_pods("web", 16);
    wait_for_event_message(&s, "FailedScheduling", "the cluster's limit of $0.85 an hour");
    assert_eq!(claims.list_added().len(), 4);

    s.scale_deployment("web", 16);
    set_policy(&s, "limits", Value::Null);
    let mut agent = build_deployment("agent", 0, "500m", "64Mi").with(json!({"kind": "DaemonSet"}));
    agent["spec"].as_object_mut().unwrap().remove("replicas");
    s.create_object(agent);
    // The DaemonSet controller does not sync when a Node is deleted, so a removed node's unscheduled pod can remain.
    s.wait_until("every node to run the DaemonSet", || {
        let agents = s.list_by_selector("pods", "app=agent");
        let has_agent =
            |node: &Value| agents.iter().any(|pod| pod["spec"]["nodeName"] == get_name(node) && is_ready(pod));
        s.list_objects("nodes").iter().all(has_agent)
    });
    s.wait_for_ready_pods("web", 16);
    assert_eq!(find_limit_violations(&claims.get_events()), [""; 0]);
}

#[test]
fn a_drifted_node_blocked_by_a_job_is_cordoned_and_removed_when_the_job_ends() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let container = json!({"name": "work", "image": "app", "resources": {"requests": {"cpu": "100m"}}});
    s.create_object(build_object("batch/v1", "Job", "long").with(json!({"spec": {"template": {
        "metadata": {"labels": {"app": "long"}, "annotations": {"karpenter.sh/do-not-disrupt": "true"}},
        "spec": {"restartPolicy": "Never", "containers": [container]}}}})));
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    let job = s.wait_for_ready_pods("long", 1).remove(0);
    let node = as_str(&job["spec"]["nodeName"]);
    s.wait_until("the hold to end", || !is_cordoned(&s.get("nodes", node).unwrap()));
    s.patch_object("nodepools", "default", json!({"spec": {"template": {"metadata": {"labels": {"release": "2"}}}}}));
    wait_for_event(&s, "Closed", node);
    s.wait_until("the node to be closed", || is_cordoned(&s.get("nodes", node).unwrap()));
    s.create_deployment("web", 2, "100m", "64Mi");
    assert!(s.wait_for_ready_pods("web", 2).iter().all(|pod| pod["spec"]["nodeName"] != node));
    assert!(is_ready(&s.get("pods", get_name(&job)).unwrap()));

    s.patch_status("pods", get_name(&job), json!({"status": {"phase": "Succeeded"}}));
    let ended_at = std::time::Instant::now();
    s.wait_until("the node to go", || s.get("nodes", node).is_none());
    println!("the node went {:?} after the job", ended_at.elapsed());
}

#[test]
fn heterogeneous_pods_blocked_by_a_limit_get_nodes_once_it_is_removed() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    set_policy(&s, "limits", "nodes=0");
    s.wait_until("the default account", || s.get("serviceaccounts", "default").is_some());
    for n in 1..=60 {
        s.create_object(
            build_object("v1", "Pod", &format!("odd-{n}"))
                .with(json!({"metadata": {"labels": {"app": "odd"}}, "spec": with_requests(n, 10)})),
        );
    }
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    wait_for_event_message(&s, "FailedScheduling", "the cluster's limit of 0 nodes");
    set_policy(&s, "limits", Value::Null);
    s.wait_for_ready_pods("odd", 60);
}
