//! Ineffective launches: nodes that never initialize or that kube-scheduler rejects, and claims that cannot launch.

use serde_json::{Value, json};

use super::{
    apply_dedicated_pool, apply_unconsolidated_pool, build_pool_workload, is_deleting, list_claims, wait_for_event,
};
use crate::harness::{Sandbox, Watch, as_str, build_deployment, get_condition, get_name, is_ready};
use crate::planning::objects::{JsonMerge, build_object, build_unbound_pvc, require_in, with_pvc};

const TIMINGS: &str = "initialization=12s,joining=6s,scheduler=1s,back_off=20s,replan=500ms,drain_minimum=0s,\
    termination_poll=200ms";

#[test]
fn an_ineffective_launch_is_not_retried_indefinitely() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let claims = s.start_watch("nodeclaims");
    let _controller = s.start_controller(&[("FEATURE_GATES", "StaticCapacity=true"), ("DOVETAIL_TIMINGS", TIMINGS)]);
    std::thread::scope(|scope| {
        scope.spawn(|| check_initialization_timeout(&s));
        scope.spawn(|| check_scheduler_rejection(&s, &claims));
        scope.spawn(|| check_daemon_with_absent_resource(&s, &claims));
        scope.spawn(|| check_static_pool_with_full_reservation(&s, &claims));
        scope.spawn(|| check_static_pool_backoff(&s, &claims));
    });
}

fn count_created_claims(claims: &Watch, pool: &str) -> usize {
    claims.list_added().iter().filter(|claim| claim["metadata"]["labels"]["karpenter.sh/nodepool"] == pool).count()
}

/// Creates a copy of the default class with `spec` merged in, and returns a `nodeClassRef` to it.
fn create_class(s: &Sandbox, class: &str, spec: Value) -> Value {
    let spec = s.get("ec2nodeclasses", "default").unwrap()["spec"].take().with(spec);
    s.create_object(build_object("karpenter.k8s.aws/v1", "EC2NodeClass", class).with(json!({"spec": spec})));
    json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": class})
}

fn check_initialization_timeout(s: &Sandbox) {
    let (class, taint) = (create_class(s, "stuck", json!({})), "example.com/agent-not-ready");
    apply_dedicated_pool(
        s,
        "stuck",
        json!({"nodeClassRef": class, "startupTaints": [{"key": taint, "effect": "NoSchedule"}]}),
    );
    s.create_object(build_pool_workload("stuck", 1));
    let claim = s.wait_for_value("a claim", || list_claims(s, "stuck").pop());
    assert!(wait_for_event(s, "NodesNotInitializing", get_name(&claim)).contains(taint));
    assert!(wait_for_event(s, "InitializationTimeout", get_name(&claim)).contains(taint));
    s.wait_until("the claim to be deleted", || {
        s.get("nodeclaims", get_name(&claim)).is_none_or(|claim| is_deleting(&claim))
    });
    s.wait_until("the class to back off", || {
        get_condition(&s.get("ec2nodeclasses", "stuck").unwrap(), "ValidationSucceeded")["reason"]
            == "NodesNotInitializing"
    });
}

/// Dovetail does not match PVCs to local volumes, and only nodes of the lower-weight pool can mount the available one.
fn check_scheduler_rejection(s: &Sandbox, claims: &Watch) {
    for (pool, weight) in [("diskless", 20), ("local", 10)] {
        apply_dedicated_pool(s, pool, json!({"taints": [{"key": "diskless", "effect": "NoSchedule"}]}));
        s.patch_object("nodepools", pool, json!({"spec": {"weight": weight}}));
        s.wait_until("the pool to be Ready", || is_ready(&s.get("nodepools", pool).unwrap()));
    }
    s.create_object(
        build_object("storage.k8s.io/v1", "StorageClass", "nvme")
            .with(json!({"provisioner": "kubernetes.io/no-provisioner", "volumeBindingMode": "WaitForFirstConsumer"})),
    );
    let terms = json!([{"matchExpressions": [require_in("karpenter.sh/nodepool", &["local"])]}]);
    s.create_object(build_object("v1", "PersistentVolume", "nvme").with(json!({"spec": {"storageClassName": "nvme",
        "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "local": {"path": "/mnt/nvme"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}})));
    s.create_object(build_unbound_pvc("default", "nvme", "nvme"));
    let spec = with_pvc("nvme").with(json!({"tolerations": [{"key": "diskless", "operator": "Exists"}]}));
    s.create_object(
        build_deployment("database", 1, "100m", "100Mi").with(json!({"spec": {"template": {"spec": spec}}})),
    );

    assert!(wait_for_event(s, "SchedulerRejected", "database").contains("planned elsewhere"));
    assert!(wait_for_event(s, "LaunchBackoff", "diskless").starts_with("2 launches in a row"));
    let pod = s.wait_for_ready_pods("database", 1).remove(0);
    assert_eq!(list_claims(s, "local")[0]["status"]["nodeName"], as_str(&pod["spec"]["nodeName"]));
    assert_eq!([count_created_claims(claims, "diskless"), count_created_claims(claims, "local")], [2, 1]);
}

fn check_daemon_with_absent_resource(s: &Sandbox, claims: &Watch) {
    apply_dedicated_pool(s, "fuse", json!({}));
    let mut daemon_set = build_pool_workload("fuse", 0).with(json!({"kind": "DaemonSet",
        "spec": {"selector": {"matchLabels": {"app": "mounter"}}, "template": {"metadata": {"labels": {"app": "mounter"}}}}}));
    daemon_set["spec"].as_object_mut().unwrap().remove("replicas");
    daemon_set["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] = json!({"example.com/fuse": "1"});
    s.create_object(daemon_set);
    s.create_object(build_pool_workload("fuse", 1));
    s.wait_for_ready_pods("fuse", 1);
    s.assert_stable_for(8, "the node is not replaced", || count_created_claims(claims, "fuse") == 1);
}

fn check_static_pool_with_full_reservation(s: &Sandbox, claims: &Watch) {
    let id = "cr-00000000000000001";
    s.patch_world(json!({"reservations": {id: {"instanceType": "m5.large", "zone": "us-east-1a", "count": 0}}}));
    let class = create_class(s, "reserved", json!({"capacityReservationSelectorTerms": [{"id": id}]}));
    let template =
        json!({"nodeClassRef": class, "requirements": [require_in("karpenter.sh/capacity-type", &["reserved"])]});
    let spec = json!({"replicas": 2, "template": {"spec": template}});
    s.create_object(build_object("karpenter.sh/v1", "NodePool", "reserved").with(json!({"spec": spec})));
    assert!(wait_for_event(s, "InsufficientCapacityError", "reserved").contains("reservations are full"));
    s.assert_stable_for(3, "no claim is created", || count_created_claims(claims, "reserved") == 0);
}

/// The pool's claims are deleted before their startup taint is removed.
fn check_static_pool_backoff(s: &Sandbox, claims: &Watch) {
    let template = json!({"nodeClassRef": create_class(s, "fixed", json!({})), "requirements": [],
        "startupTaints": [{"key": "example.com/agent-not-ready", "effect": "NoSchedule"}]});
    let spec = json!({"replicas": 1, "template": {"spec": template}});
    s.create_object(build_object("karpenter.sh/v1", "NodePool", "fixed").with(json!({"spec": spec})));
    for _ in 0..2 {
        let claim =
            s.wait_for_value("a claim", || list_claims(s, "fixed").into_iter().find(|claim| !is_deleting(claim)));
        s.delete_object("nodeclaims", get_name(&claim));
    }
    assert!(wait_for_event(s, "LaunchBackoff", "fixed").starts_with("2 launches in a row"));
    s.assert_stable_for(3, "no claim is created", || count_created_claims(claims, "fixed") == 2);
}

#[test]
fn an_on_demand_share_that_kube_scheduler_violated_is_restored() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let requirements = [
        require_in("node.kubernetes.io/instance-type", &["m5.xlarge"]),
        require_in("karpenter.sh/capacity-type", &["spot", "on-demand"]),
    ];
    s.patch_object("nodepools", "default", json!({"spec": {"template": {"spec": {"requirements": requirements}}}}));
    super::set_disruption(&s, "default", json!({"budgets": [{"nodes": "0"}]}));
    let _controller = s.start_controller(&[super::FAST_TIMINGS]);
    s.create_deployment("neighbour", 1, "100m", "100Mi");
    let spot_node = s.wait_for_ready_pods("neighbour", 1).remove(0)["spec"]["nodeName"].take();
    s.wait_until("the hold to end", || !s.list_objects("nodes").iter().any(super::is_cordoned));
    let share = json!({"metadata": {"annotations": {"dovetail.sh/on-demand-share": "50%"}}});
    s.create_object(build_deployment("web", 4, "100m", "100Mi").with(json!({"spec": {"template": share}})));
    assert!(s.wait_for_ready_pods("web", 4).iter().all(|pod| pod["spec"]["nodeName"] == spot_node));
    s.assert_stable_for(3, "the budget forbids the move", || s.list_all_instances().len() == 1);

    super::set_disruption(&s, "default", json!({"budgets": [{"nodes": "1"}]}));
    s.wait_until("two pods to be on an on-demand node", || {
        let nodes = s.list_by_selector("nodes", "karpenter.sh/capacity-type=on-demand");
        let is_on_demand =
            |pod: &&Value| is_ready(pod) && nodes.iter().any(|node| pod["spec"]["nodeName"] == get_name(node));
        s.list_by_selector("pods", "app=web").iter().filter(is_on_demand).count() >= 2
    });
}
