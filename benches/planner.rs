//! Times the planner on generated clusters: `cargo bench`. Each figure is the best of five runs.

use std::time::{Duration, Instant};

use dovetail::catalog::Catalog;
use dovetail::cluster::{Settings, Snapshot};
use dovetail::manifests::{self, Loader, ManifestOrigin};
use dovetail::planner::{self, Launch, Plan};
use jiff::Timestamp;
use serde_json::{Value, json};

const PAST_TIMESTAMP: &str = "2024-01-01T00:00:00Z";

fn build_snapshot(objects: &[Value]) -> Snapshot {
    let mut loader = Loader::new(
        Snapshot::new(Catalog::from_builtin().into(), Settings::default()),
        ManifestOrigin::Files,
        "default",
    );
    let pool = include_str!("../examples/default.yaml").replace("cpu: 1000", "cpu: 1000000");
    manifests::read_text("pool", &pool, |document| loader.add_document(document)).unwrap();
    manifests::read_text("objects", &json!(objects).to_string(), |document| loader.add_document(document)).unwrap();
    loader.snapshot
}

/// Services of mixed sizes. A quarter spread over zones, and some small ones have hostname anti-affinity.
fn generate_pods(count: usize) -> Vec<Value> {
    let (mut rng, mut pods) = (fastrand::Rng::with_seed(7), Vec::new());
    for app in (0..).map(|number| format!("app-{number}")) {
        let replicas = (2_f64.powf(rng.f64() * 6.5) as usize).min(count - pods.len());
        let millicores = 50 << rng.u32(0..7);
        let requests = json!({"cpu": format!("{millicores}m"), "memory": format!("{}Mi", millicores * rng.u32(1..8))});
        let mut spec = json!({"containers": [{"name": "app", "resources": {"requests": requests}}]});
        let term = |key| json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"});
        match rng.u32(0..8) {
            0 | 1 => spec["topologySpreadConstraints"] = json!([term("topology.kubernetes.io/zone")]),
            2 if replicas < 10 => {
                spec["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term("kubernetes.io/hostname")]}})
            }
            _ => {}
        }
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": app, "controller": true});
        pods.extend((0..replicas).map(|n| {
            json!({"apiVersion": "v1", "kind": "Pod", "spec": spec,
            "metadata": {"name": format!("{app}-{n}"), "labels": {"app": app}, "ownerReferences": [owner]}})
        }));
        if pods.len() == count {
            break;
        }
    }
    pods
}

fn build_node_objects(launch: &Launch) -> [Value; 2] {
    let labels = json!({"karpenter.sh/nodepool": "default", "node.kubernetes.io/instance-type": launch.instance_type,
        "topology.kubernetes.io/zone": launch.zone, "kubernetes.io/hostname": launch.name});
    let (metadata, id) =
        (json!({"name": launch.name, "labels": labels}), format!("aws:///{}/i-{}", launch.zone, launch.name));
    let build_conditions = |kind| json!([{"type": kind, "status": "True", "reason": kind, "message": "", "lastTransitionTime": PAST_TIMESTAMP}]);
    let (size, class) = (
        launch.allocatable.to_quantities(),
        json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}),
    );
    [
        json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"providerID": id},
            "status": {"capacity": size, "allocatable": size, "conditions": build_conditions("Ready")}}),
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": metadata,
            "spec": {"nodeClassRef": class, "requirements": []}, "status": {"providerID": id, "conditions": build_conditions("Initialized")}}),
    ]
}

/// The cluster after `plan` is executed, keeping one pod in every `pod_stride`.
fn build_running_cluster(pods: &[Value], plan: &Plan, pod_stride: usize) -> Vec<Value> {
    let node_names =
        plan.launch.iter().flat_map(|launch| launch.pods.iter().map(|pod| (&pod["default/".len()..], &launch.name)));
    let node_names: std::collections::HashMap<_, _> = node_names.collect();
    let bound = pods.iter().step_by(pod_stride).cloned().map(|mut pod| {
        pod["spec"]["nodeName"] = json!(node_names[pod["metadata"]["name"].as_str().unwrap()]);
        pod["status"] = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
        pod
    });
    bound.chain(plan.launch.iter().flat_map(build_node_objects)).collect()
}

fn time_planner(title: &str, objects: &[Value], planner: fn(&Snapshot, Timestamp) -> Plan) -> Plan {
    let (snapshot, mut best) = (build_snapshot(objects), (Duration::MAX, Plan::default()));
    for _ in 0..5 {
        let started = Instant::now();
        let plan = planner(&snapshot, Timestamp::now());
        best = (started.elapsed().min(best.0), plan);
    }
    let (elapsed, plan) = best;
    let (launch, remove, cost) = (plan.launch.len(), plan.remove.len(), plan.hourly_cost);
    println!(
        "{title:<32}{elapsed:>10.1?}  launch {launch:<4} remove {remove:<4} ${:.2} -> ${:.2}",
        cost.before, cost.after
    );
    plan
}

fn main() {
    for count in [100, 1000, 10_000, 100_000] {
        let pods = generate_pods(count);
        let plan = time_planner(&format!("{count} pending"), &pods, planner::plan_provisioning);
        let mut full = build_running_cluster(&pods, &plan, 1);
        full.push(pods[0].clone());
        full.last_mut().unwrap()["metadata"]["name"] = "one-more".into();
        time_planner(&format!("{count} running, one more"), &full, planner::plan_provisioning);
        time_planner(
            &format!("{count} halved, consolidate"),
            &build_running_cluster(&pods, &plan, 2),
            planner::plan_consolidation,
        );
    }
}
