//! The pool, the node group and the workloads of a chaos run.

use serde_json::{Value, json};

use super::{BUDGET, CPU_LIMIT};
use crate::controller::{create_pdb, is_deleting, set_policy};
use crate::harness::{Sandbox, build_deployment, get_name};
use crate::planning::objects::{
    JsonMerge, build_bound_pvc, build_object, require_in, select_app, with_requests, with_spread,
};

/// The Deployments that the run scales, each with its maximum replica count.
pub const SCALED_APPS: [(&str, usize); 6] =
    [("web", 6), ("zonal", 6), ("clinging", 6), ("guarded", 2), ("protected", 2), ("grouped", 3)];
/// The apps whose pods must never be evicted.
pub const BLOCKING_APPS: [&str; 2] = ["guarded", "protected"];
/// A StatefulSet with volumes, an operator's pods, and a Deployment that tolerates every taint.
pub const BUDGETED_APPS: [&str; 3] = ["stateful", "operated", "tolerant"];
pub const BUDGETED_REPLICAS: usize = 3;
pub const MIN_AVAILABLE: usize = 2;
pub const INITIAL_REPLICAS: usize = 2;
pub const GROUP_FLAGS: &str = "--nodes=0:6:chaos --scan-interval=500ms --scale-down-unneeded-time=1s \
    --scale-down-unready-time=2s --scale-down-delay-after-add=1s --scale-down-delay-after-failure=1s \
    --max-node-provision-time=10s --initial-node-group-backoff-duration=1s";
const STARTUP_TAINT: &str = "example.com/agent-not-ready";

pub fn create_capacity(s: &Sandbox) {
    let tags = json!({"k8s.io/cluster-autoscaler/enabled": "true", "k8s.io/cluster-autoscaler/sandbox": "owned",
        "k8s.io/cluster-autoscaler/node-template/label/team": "grouped",
        "k8s.io/cluster-autoscaler/node-template/taint/team": "grouped:NoSchedule"});
    let group = json!({"instanceTypes": ["m5.large"], "zones": ["us-east-1b"], "max": 6, "tags": tags,
        "labels": {"team": "grouped"}, "taints": ["team=grouped:NoSchedule"]});
    // A pod on a terminated instance is deleted only after these delays, which distinguishes it from a drained pod.
    s.patch_world(json!({"shutdownSeconds": 1.2, "nodeRemovalSeconds": 2}));
    s.patch_world(json!({"startupTaints": {STARTUP_TAINT: 1}, "groups": {"chaos": group}}));
    s.apply_default_pool();
    let requirements = [
        require_in("node.kubernetes.io/instance-type", &["m5.large", "c5.large", "m5.xlarge", "c5.xlarge"]),
        require_in("karpenter.sh/capacity-type", &["spot", "on-demand"]),
    ];
    let template =
        json!({"requirements": requirements, "startupTaints": [{"key": STARTUP_TAINT, "effect": "NoExecute"}]});
    let spec = json!({"template": {"spec": template}, "limits": {"cpu": CPU_LIMIT},
        "disruption": {"consolidateAfter": "0s", "budgets": [{"nodes": BUDGET.to_string()}]}});
    s.patch_object("nodepools", "default", json!({"spec": spec}));
}

/// A pod spec whose pod leaves an unreachable node after two seconds.
fn build_short_toleration() -> Value {
    json!({"tolerations": [{"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute",
        "tolerationSeconds": 2}]})
}

fn with_template(workload: Value, template: Value) -> Value {
    workload.with(json!({"spec": {"template": template}}))
}

pub fn create_workloads(s: &Sandbox) {
    create_pdb(s, "guarded", json!({"maxUnavailable": 0}));
    BUDGETED_APPS.iter().for_each(|app| create_pdb(s, app, json!({"minAvailable": MIN_AVAILABLE})));
    for (app, _) in SCALED_APPS {
        let template = match app {
            "zonal" => json!({"spec": with_spread(select_app(app, "topology.kubernetes.io/zone"))}),
            "clinging" => json!({"metadata": {"finalizers": ["example.com/stuck"]}}),
            "protected" => json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}),
            "grouped" => {
                json!({"spec": {"nodeSelector": {"team": app}, "tolerations": [{"key": "team", "operator": "Exists"}]}})
            }
            _ => Value::Null,
        };
        let template = json!({"spec": build_short_toleration()}).with(template);
        s.create_object(with_template(build_deployment(app, INITIAL_REPLICAS, "800m", "512Mi"), template));
    }
    let tolerate_all = json!({"spec": {"tolerations": [{"operator": "Exists"}]}});
    s.create_object(with_template(
        build_deployment("tolerant", BUDGETED_REPLICAS, "200m", "128Mi"),
        tolerate_all.clone(),
    ));
    let mut agent = build_deployment("agent", 0, "100m", "64Mi").with(json!({"kind": "DaemonSet"}));
    agent["spec"].as_object_mut().unwrap().remove("replicas");
    s.create_object(with_template(
        agent,
        tolerate_all.with(json!({"spec": {"priorityClassName": "system-node-critical"}})),
    ));
    create_stateful_set(s);
    s.create_object(build_object("v1", "ConfigMap", "operated"));
    s.create_object(build_object("autoscaling.x-k8s.io/v1beta1", "CapacityBuffer", "spare").with(
        json!({"spec": {"scalableRef": {"apiGroup": "apps", "kind": "Deployment", "name": "web"}, "replicas": 1}}),
    ));
}

fn create_stateful_set(s: &Sandbox) {
    for (index, zone) in ["us-east-1a", "us-east-1b", "us-east-1c"].into_iter().enumerate() {
        for mut object in build_bound_pvc("default", &format!("data-stateful-{index}"), &[zone]) {
            // kube-controller-manager completes the binding.
            object["metadata"].as_object_mut().unwrap().remove("annotations");
            object.as_object_mut().unwrap().remove("status");
            s.create_object(object);
        }
    }
    let claim = json!({"metadata": {"name": "data"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}});
    s.create_object(
        build_deployment("stateful", BUDGETED_REPLICAS, "200m", "128Mi").with(json!({"kind": "StatefulSet",
        "spec": {"podManagementPolicy": "Parallel", "volumeClaimTemplates": [claim]}})),
    );
}

/// A Job of one pod that runs for three seconds.
pub fn create_job(s: &Sandbox, job: &str) {
    let metadata = json!({"labels": {"app": "job"}, "annotations": {"sandbox.dovetail.sh/run-seconds": "3"}});
    let spec = with_requests(400, 128).with(build_short_toleration()).with(json!({"restartPolicy": "Never"}));
    let job = build_object("batch/v1", "Job", job).with(json!({"spec": {"backoffLimit": 100}}));
    s.create_object(with_template(job, json!({"metadata": metadata, "spec": spec})));
}

/// One reconcile pass of an operator that is unknown to Dovetail. A ConfigMap serves as its custom resource.
pub fn reconcile_operated_pods(s: &Sandbox, next_index: &mut usize) {
    let Some(owner) = s.get("configmaps", "operated") else { return };
    let owners = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "operated", "controller": true,
        "uid": owner["metadata"]["uid"]}]);
    let mut pods = s.list_by_selector("pods", "app=operated");
    pods.extract_if(.., |pod| pod["status"]["phase"] == "Failed")
        .for_each(|pod| s.delete_object("pods", get_name(&pod)));
    for _ in pods.iter().filter(|pod| !is_deleting(pod)).count()..BUDGETED_REPLICAS {
        *next_index += 1;
        s.create_object(build_object("v1", "Pod", &format!("operated-{next_index}")).with(json!({
            "metadata": {"labels": {"app": "operated"}, "ownerReferences": owners},
            "spec": with_requests(200, 128).with(build_short_toleration())})));
    }
}

/// Sets Dovetail's own policy annotations.
pub fn add_policies(s: &Sandbox) {
    set_policy(s, "commitments", "instances=2 type=m5.large");
    set_policy(s, "limits", "dollars=3");
    set_policy(s, "pods-per-node", "3");
    let share = json!({"metadata": {"annotations": {"dovetail.sh/on-demand-share": "30%"}}});
    s.patch_object("nodepools", "default", share.clone());
    s.patch_object(
        "deployments",
        "web",
        with_template(json!({"metadata": {"annotations": {"dovetail.sh/surge": "true"}}}), share),
    );
}

pub fn delete_workloads(s: &Sandbox) {
    s.delete_object("capacitybuffers", "spare");
    s.delete_object("configmaps", "operated");
    for kind in ["deployments", "statefulsets", "jobs"] {
        s.list_objects(kind).iter().for_each(|workload| s.delete_object(kind, get_name(workload)));
    }
}
