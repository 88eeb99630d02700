//! Compares Dovetail with the real kube-scheduler on whether a pod fits a node.
//!
//! The cluster has many small partitions, each with its own nodes and namespaces, so that one probe pod can be pending
//! in each at a time. A probe targets one node by requesting a resource that only that node has: unlike node affinity,
//! that does not change its spread domains. Pods that fit remain bound, and so affect the next probe.

use std::collections::BTreeMap;
use std::rc::Rc;

use dovetail::cluster::Snapshot;
use serde_json::{Value, json};

use super::generate::Generator;
use super::instance_types::*;
use super::objects::*;
use super::rules::{Cluster, Pod, Predicate, as_array, as_str};
use crate::harness::Sandbox;

const PARTITION_COUNT: usize = 30;
const NODE_COUNT: usize = 4;
const PVC_COUNT: usize = 6;
const MIN_PROBES: usize = 1000;
const MIN_FITTING_PROBES: usize = 400;
const MIN_PROBES_PER_PREDICATE: usize = 30;
/// The number of random pods from which each probe is chosen.
const CANDIDATE_COUNT: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum FilterResult {
    Fits,
    Only(Predicate),
    Several,
}

impl FilterResult {
    fn new(violations: &[Predicate]) -> Self {
        match violations {
            [] => Self::Fits,
            [rule] => Self::Only(*rule),
            _ => Self::Several,
        }
    }

    fn get_quota(self) -> usize {
        match self {
            Self::Fits => MIN_FITTING_PROBES,
            Self::Only(_) => MIN_PROBES_PER_PREDICATE,
            Self::Several => MIN_PROBES - MIN_FITTING_PROBES - Predicate::ALL.len() * MIN_PROBES_PER_PREDICATE,
        }
    }
}

struct Partition {
    name: String,
    generator: Generator,
}

impl Partition {
    fn new(number: usize) -> Self {
        let name = format!("world-{number}");
        let mut generator = Generator::new(number as u64);
        generator.apps.truncate(3);
        generator.namespaces = ["near", "far"].map(|side| format!("{name}-{side}"));
        generator.namespace_selector = json!({"matchLabels": {"world": name}});
        Self { name, generator }
    }

    fn format_node_name(&self, number: usize) -> String {
        format!("{}-node-{number}", self.name)
    }

    fn generate_fixtures(&mut self) -> Vec<Value> {
        let mut objects = vec![build_storage_class(&self.name, &self.generator.pick_subset(&ZONES, 2))];
        for (name, side) in self.generator.namespaces.clone().iter().zip(["near", "far"]) {
            objects.push(build_namespace(name, json!({"world": self.name, "side": side})));
            objects
                .push(build_object("v1", "ServiceAccount", "default").with(json!({"metadata": {"namespace": name}})));
        }
        let near = self.generator.namespaces[0].clone();
        objects.push(build_unbound_pvc(&near, "unbound", &self.name));
        for number in 0..PVC_COUNT {
            objects.extend(build_bound_pvc(&near, &format!("disk-{number}"), &self.generator.pick_subset(&ZONES, 3)));
        }
        for number in 0..NODE_COUNT {
            objects.extend([
                self.generate_node(number),
                build_csi_node(&self.format_node_name(number), self.generator.pick(&[1, 1, 2, 26])),
            ]);
        }
        objects
    }

    fn generate_node(&mut self, number: usize) -> Value {
        let (name, generator) = (self.format_node_name(number), &mut self.generator);
        let instance_type = &INSTANCE_TYPES[generator.rng.usize(..7)];
        let mut labels = instance_type.build_labels(generator.pick(&ZONES), generator.pick(&["spot", "on-demand"]));
        labels.retain(|key, _| key != ZONE || generator.sample_bool(92));
        let labels = json!(labels).with(json!({HOSTNAME: name, "world": self.name}));
        let mut allocatable = instance_type.compute_allocatable();
        allocatable
            .extend([(format!("example.com/{name}"), 1000), ("pods".into(), generator.pick(&[3, 5, 30, 30, 30]))]);
        build_object("v1", "Node", &name)
            .with(json!({"metadata": {"labels": labels}, "spec": {"taints": [], "unschedulable": generator.sample_bool(12)},
                "status": {"capacity": format_quantities(&allocatable), "allocatable": format_quantities(&allocatable),
                    "conditions": [{"type": "Ready", "status": "True"}]}}))
            .with(generator.generate_optional(65, |generator| json!({"metadata": {"labels": {"tier": generator.pick(&["gold", "silver"])}}})))
            .with(generator.generate_optional(25, |generator| json!({"spec": {"taints": [generator.generate_taint()]}})))
    }

    fn generate_pod(&mut self, name: &str) -> Value {
        let generator = &mut self.generator;
        let (app, side) = (generator.pick(&generator.apps.clone()), generator.pick(&[0, 0, 0, 1]));
        let mut spec = generator.generate_pod_spec(app).with(json!({"nodeSelector": {"world": self.name}}));
        if side == 0 && generator.sample_bool(30) {
            let disks: Vec<_> = (0..PVC_COUNT).map(|number| with_pvc(&format!("disk-{number}"))).collect();
            spec = generator.pick_subset(&disks, 2).into_iter().fold(spec, JsonMerge::with);
        }
        generator.generate_pod(name, app, &generator.namespaces[side].clone(), &spec)
    }

    fn generate_bound_pods(&mut self) -> Vec<Value> {
        let generate_bound_pod = |number| {
            let node = self.generator.rng.usize(..NODE_COUNT);
            self.generate_pod(&format!("resident-{number}"))
                .with(json!({"spec": {"nodeName": self.format_node_name(node)}}))
        };
        (0..5).map(generate_bound_pod).collect()
    }

    /// Returns the candidate pod and node whose expected result is furthest from its quota.
    fn generate_probe(
        &mut self,
        round: usize,
        cluster: &Cluster,
        counts: &BTreeMap<FilterResult, usize>,
    ) -> (Value, String) {
        let mut local = cluster.clone();
        local.nodes.retain(|node| node.labels["world"] == self.name);
        let mut options: Vec<(usize, Rc<Pod>, usize)> = Vec::new();
        for _ in 0..CANDIDATE_COUNT {
            let mut pod = self.generate_pod(&format!("probe-{round}"));
            let needs_provisioning =
                pod["metadata"]["namespace"] == self.generator.namespaces[0] && self.generator.sample_bool(6);
            pod["spec"] = pod["spec"].take().with(if needs_provisioning { with_pvc("unbound") } else { Value::Null });
            let pod = Pod::new(&pod);
            for node_index in 0..NODE_COUNT {
                let result = FilterResult::new(&local.find_violations(&pod, node_index));
                // With no provisioner to make its volume, such a pod would never be bound.
                if !(needs_provisioning && result != FilterResult::Only(Predicate::VolumeZone)) {
                    options.push((
                        counts.get(&result).unwrap_or(&0) * 100 / result.get_quota(),
                        pod.clone(),
                        node_index,
                    ));
                }
            }
        }
        let (_, pod, node_index) = options.into_iter().min_by_key(|(quota_percent, ..)| *quota_percent).unwrap();
        let (mut pod, node) = (pod.object.clone(), local.nodes[node_index].name.clone());
        let resources = &mut pod["spec"]["containers"][0]["resources"];
        *resources = resources.take().with(json!({"limits": {format!("example.com/{node}"): "1"}}));
        (pod.with(json!({"metadata": {"labels": {"round": round.to_string()}}})), node)
    }
}

fn format_key(pod: &Value) -> String {
    format!("{}/{}", as_str(&pod["metadata"]["namespace"]), as_str(&pod["metadata"]["name"]))
}

fn is_bound(pod: &Value) -> bool {
    !pod["spec"]["nodeName"].is_null()
}

fn is_unschedulable(pod: &Value) -> bool {
    as_array(&pod["status"]["conditions"]).iter().any(|condition| condition["reason"] == "Unschedulable")
}

/// Creates the objects of `partitions`, and returns them as the API server stored them.
fn populate_cluster(sandbox: &Sandbox, partitions: &mut [Partition]) -> Vec<Value> {
    let boxed = json!({"handler": "boxed", "overhead": {"podFixed": {"cpu": "250m", "memory": "128Mi"}}});
    sandbox.create_object(build_object("node.k8s.io/v1", "RuntimeClass", "boxed").with(boxed));
    let mut stored = Vec::new();
    for object in partitions.iter_mut().flat_map(Partition::generate_fixtures) {
        let (name, created) = (as_str(&object["metadata"]["name"]), sandbox.create_object(object.clone()));
        stored.push(match as_str(&object["kind"]) {
            // Admission taints every new node as not ready.
            "Node" => sandbox.patch_object("nodes", name, json!({"spec": {"taints": object["spec"]["taints"]}})),
            "PersistentVolumeClaim" if !object["status"].is_null() => sandbox.patch_status(
                "persistentvolumeclaims",
                &format_key(&object),
                json!({"status": object["status"]}),
            ),
            _ => created,
        });
    }
    for (number, pod) in partitions.iter_mut().flat_map(Partition::generate_bound_pods).enumerate() {
        sandbox.create_object(pod.clone());
        match number % 11 {
            0 => sandbox.delete_object("pods", &format_key(&pod)),
            1 => drop(sandbox.patch_status("pods", &format_key(&pod), json!({"status": {"phase": "Succeeded"}}))),
            _ => {}
        }
    }
    stored.extend(
        sandbox.list_objects("pods").into_iter().map(|pod| pod.with(json!({"apiVersion": "v1", "kind": "Pod"}))),
    );
    stored
}

/// Creates `pods`, and waits until the scheduler has bound or rejected each.
fn schedule_pods(sandbox: &Sandbox, pods: &[Value]) -> Vec<Value> {
    pods.iter().for_each(|pod| drop(sandbox.create_object(pod.clone())));
    let get_decided =
        |pod: &Value| sandbox.get("pods", &format_key(pod)).filter(|pod| is_bound(pod) || is_unschedulable(pod));
    pods.iter().map(|pod| sandbox.wait_for_value("the scheduler's answer", || get_decided(pod))).collect()
}

fn check_fit(snapshot: &Snapshot, pod: &Value, node: &str) -> Result<(), String> {
    let mut pending = pod.clone();
    pending["spec"]["nodeName"].take();
    let snapshot = super::with_objects(snapshot.clone(), &[pending]);
    dovetail::planner::check_binding(&snapshot, &format_key(pod), node).map_err(|failure| failure.to_string())
}

#[test]
fn dovetail_and_kube_scheduler_agree_on_random_pods_and_nodes() {
    let sandbox = Sandbox::with_flags(&["--bare"]);
    let mut partitions: Vec<_> = (0..PARTITION_COUNT).map(Partition::new).collect();
    let objects = populate_cluster(&sandbox, &mut partitions);
    let (mut model, mut snapshot) = (Cluster::new(&objects), super::build_snapshot(&objects));
    // A synchronization barrier: the scheduler rejects this oversized pod only after it has seen all earlier pods.
    let oversized = json!({"metadata": {"namespace": partitions[0].generator.namespaces[0]}});
    schedule_pods(&sandbox, &[build_pod("giant", "giant", &with_requests(1_000_000, 1)).with(oversized)]);

    let mut counts: BTreeMap<FilterResult, usize> = Predicate::ALL.map(|rule| (FilterResult::Only(rule), 0)).into();
    let mut disagreements = Vec::new();
    for round in 0..60 {
        let (pods, nodes): (Vec<_>, Vec<_>) =
            partitions.iter_mut().map(|partition| partition.generate_probe(round, &model, &counts)).unzip();
        let decided = schedule_pods(&sandbox, &pods);
        for ((written, stored), node) in pods.iter().zip(&decided).zip(&nodes) {
            let node_index = model.nodes.iter().position(|candidate| candidate.name == *node).unwrap();
            let expected = FilterResult::new(&model.find_violations(&Pod::new(written), node_index));
            let dovetail_results = [written, stored].map(|pod| check_fit(&snapshot, pod, node));
            *counts.entry(expected).or_default() += 1;
            if dovetail_results
                .iter()
                .map(Result::is_ok)
                .chain([expected == FilterResult::Fits])
                .any(|fits| fits != is_bound(stored))
            {
                let scheduler_conditions = &stored["status"]["conditions"];
                let node_pods: Vec<_> = model.nodes[node_index].pods.iter().map(|pod| pod.spec().to_string()).collect();
                disagreements.push(format!("{written} on {node}, beside {node_pods:?}\nDovetail: {dovetail_results:?}\nchecker: {expected:?}\nscheduler: {scheduler_conditions}"));
            }
            if is_bound(stored) {
                model.nodes[node_index].pods.push(Pod::new(stored));
                snapshot = super::with_objects(snapshot, std::slice::from_ref(stored));
            } else {
                sandbox.delete_object("pods", &format_key(stored));
            }
        }
        if counts.values().sum::<usize>() >= MIN_PROBES
            && counts.iter().all(|(result, count)| *count >= result.get_quota())
        {
            break;
        }
    }
    println!("{counts:?}");
    assert!(disagreements.is_empty(), "{} disagreements:\n{}", disagreements.len(), disagreements.join("\n\n"));
    assert!(
        counts.values().sum::<usize>() >= MIN_PROBES && counts[&FilterResult::Fits] * 3 >= counts.values().sum(),
        "{counts:?}"
    );
    assert!(
        Predicate::ALL.iter().all(|rule| counts[&FilterResult::Only(*rule)] >= MIN_PROBES_PER_PREDICATE),
        "{counts:?}"
    );
}
