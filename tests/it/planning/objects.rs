//! Builders of Kubernetes objects, with defaults for every field but the one under test.

use serde_json::{Value, json};

use super::instance_types::{CAPACITY, EBS, HOSTNAME, InstanceType, POOL, TYPE, ZONE};
use super::rules::{REQUIRED, ResourceAmounts};

pub const LONG_AGO: &str = "2024-01-01T00:00:00Z";

pub trait JsonMerge {
    /// Merges objects key by key, and appends to lists.
    fn with(self, patch: Value) -> Value;
}

impl JsonMerge for Value {
    fn with(self, patch: Value) -> Value {
        match (self, patch) {
            (Value::Object(mut members), Value::Object(patch)) => {
                for (key, value) in patch {
                    let merged = members.remove(&key).unwrap_or_default().with(value);
                    members.insert(key, merged);
                }
                members.into()
            }
            (Value::Array(elements), Value::Array(patch)) => [elements, patch].concat().into(),
            (kept, Value::Null) => kept,
            (_, replacement) => replacement,
        }
    }
}

pub fn build_object(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
}

pub fn require_in(key: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": "In", "values": values})
}

fn build_class_ref() -> Value {
    json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"})
}

pub fn build_node_class() -> Value {
    build_object("karpenter.k8s.aws/v1", "EC2NodeClass", "default").with(json!({"spec": {"role": "node",
        "amiSelectorTerms": [{"alias": "al2023@latest"}], "subnetSelectorTerms": [{"tags": {"for": "nodes"}}],
        "securityGroupSelectorTerms": [{"tags": {"for": "nodes"}}]}}))
}

/// Builds a NodePool without requirements.
pub fn build_unrestricted_pool(name: &str) -> Value {
    build_object("karpenter.sh/v1", "NodePool", name).with(json!({"spec": {
        "template": {"spec": {"nodeClassRef": build_class_ref(), "expireAfter": "Never", "requirements": []}},
        "disruption": {"consolidateAfter": "0s"}}}))
}

pub fn build_pool(name: &str, types: &[&str]) -> Value {
    build_unrestricted_pool(name)
        .with(with_requirement(require_in(TYPE, types)))
        .with(with_requirement(require_in(CAPACITY, &["on-demand"])))
}

/// Returns a NodePool patch that adds `requirement`.
pub fn with_requirement(requirement: Value) -> Value {
    with_template(json!({"spec": {"requirements": [requirement]}}))
}

pub fn with_template(part: Value) -> Value {
    json!({"spec": {"template": part}})
}

pub fn build_container(name: &str, millicores: i64, mib: i64) -> Value {
    json!({"name": name, "image": "app", "resources": {"requests": {"cpu": format!("{millicores}m"), "memory": format!("{mib}Mi")}}})
}

/// Returns a pod spec with one container that requests `millicores` and `mib`.
pub fn with_requests(millicores: i64, mib: i64) -> Value {
    json!({"containers": [build_container("main", millicores, mib)]})
}

pub fn with_host_port(port: i64) -> Value {
    json!({"containers": [{"name": "listener", "image": "app", "ports": [{"containerPort": port, "hostPort": port}]}]})
}

pub fn select_app(app: &str, topology_key: &str) -> Value {
    json!({"topologyKey": topology_key, "labelSelector": {"matchLabels": {"app": app}}})
}

pub fn with_spread(term: Value) -> Value {
    json!({"topologySpreadConstraints": [json!({"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}).with(term)]})
}

pub fn with_affinity(kind: &str, term: Value) -> Value {
    json!({"affinity": {kind: {REQUIRED: [term]}}})
}

/// One alternative of a required node affinity. Merge several for more.
pub fn with_node_affinity(requirements: &[Value]) -> Value {
    json!({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": requirements}]}}}})
}

pub fn with_pvc(claim: &str) -> Value {
    json!({"volumes": [{"name": claim, "persistentVolumeClaim": {"claimName": claim}}]})
}

pub fn build_owner_refs(kind: &str, name: &str) -> Value {
    json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": format!("uid-{name}"), "controller": true}])
}

pub fn build_pod(name: &str, app: &str, spec: &Value) -> Value {
    build_object("v1", "Pod", name).with(json!({"spec": spec,
        "metadata": {"namespace": "default", "labels": {"app": app}, "ownerReferences": build_owner_refs("ReplicaSet", app)}}))
}

pub fn build_pods(app: &str, count: usize, spec: &Value) -> Vec<Value> {
    (0..count).map(|n| build_pod(&format!("{app}-{n}"), app, spec)).collect()
}

/// Returns a pod patch that makes it Running and Ready on `node`.
pub fn with_running_node(node: &str) -> Value {
    json!({"spec": {"nodeName": node},
        "status": {"phase": "Running", "startTime": LONG_AGO, "conditions": [{"type": "Ready", "status": "True"}]}})
}

pub fn build_daemon_set(name: &str, spec: &Value) -> Value {
    build_object("apps/v1", "DaemonSet", name).with(json!({"metadata": {"namespace": "system", "uid": format!("uid-{name}")},
        "spec": {"selector": {"matchLabels": {"app": name}}, "template": {"metadata": {"labels": {"app": name}}, "spec": spec}}}))
}

pub fn build_daemon_pod(daemon_set: &Value, node: &str) -> Value {
    let name = daemon_set["metadata"]["name"].as_str().unwrap();
    build_object("v1", "Pod", &format!("{name}-{node}"))
        .with(daemon_set["spec"]["template"].clone())
        .with(json!({"metadata": {"namespace": "system", "ownerReferences": build_owner_refs("DaemonSet", name)}}))
        .with(with_running_node(node))
}

pub fn format_quantities(amounts: &ResourceAmounts) -> Value {
    amounts.iter().map(|(name, amount)| (name, format!("{amount}{}", if name == "cpu" { "m" } else { "" }))).collect()
}

fn build_conditions(kinds: &[&str]) -> Value {
    let build_condition =
        |kind| json!({"type": kind, "status": "True", "reason": kind, "message": "", "lastTransitionTime": LONG_AGO});
    kinds.iter().map(build_condition).collect()
}

/// A launched NodeClaim of `pool`, whose node has not yet appeared.
pub fn build_launched_claim(
    name: &str,
    pool: &Value,
    instance_type: &InstanceType,
    zone: &str,
    capacity_type: &str,
) -> Value {
    let template = &pool["spec"]["template"];
    let labels = json!(instance_type.build_labels(zone, capacity_type))
        .with(json!({POOL: pool["metadata"]["name"], "karpenter.k8s.aws/ec2nodeclass": "default"}))
        .with(template["metadata"]["labels"].clone());
    build_object("karpenter.sh/v1", "NodeClaim", name).with(json!({
        "metadata": {"labels": labels, "creationTimestamp": LONG_AGO, "uid": format!("uid-{name}")},
        "spec": template["spec"],
        "status": {"providerID": format!("aws:///{zone}/i-{name}"), "conditions": build_conditions(&["Launched"]),
            "capacity": format_quantities(&instance_type.compute_capacity()), "allocatable": format_quantities(&instance_type.compute_allocatable())}}))
}

/// Returns `claim` as initialized, and its Node of the same name.
pub fn initialize_claim(claim: Value) -> [Value; 2] {
    let (name, status) = (claim["metadata"]["name"].as_str().unwrap(), &claim["status"]);
    let node_labels = json!({HOSTNAME: name, "karpenter.sh/registered": "true", "karpenter.sh/initialized": "true"});
    let node = build_object("v1", "Node", name).with(json!({
        "metadata": {"labels": node_labels.with(claim["metadata"]["labels"].clone()), "creationTimestamp": LONG_AGO},
        "spec": {"providerID": status["providerID"], "taints": json!([]).with(claim["spec"]["taints"].clone())},
        "status": {"capacity": status["capacity"], "allocatable": status["allocatable"], "conditions": build_conditions(&["Ready"])}}));
    let conditions = build_conditions(&["Registered", "Initialized", "Ready", "Consolidatable"]);
    let status_patch = json!({"status": {"nodeName": name, "conditions": conditions}});
    [claim.with(status_patch), node]
}

pub fn build_csi_node(name: &str, volume_limit: usize) -> Value {
    build_object("storage.k8s.io/v1", "CSINode", name)
        .with(json!({"spec": {"drivers": [{"name": EBS, "nodeID": name, "allocatable": {"count": volume_limit}}]}}))
}

/// Builds a StorageClass. If `zones` is empty, it provisions in any zone.
pub fn build_storage_class(name: &str, zones: &[&str]) -> Value {
    let terms: Value =
        zones.iter().map(|zone| json!({"matchLabelExpressions": [{"key": ZONE, "values": [zone]}]})).collect();
    build_object("storage.k8s.io/v1", "StorageClass", name)
        .with(json!({"provisioner": EBS, "volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": terms}))
}

pub fn build_unbound_pvc(namespace: &str, name: &str, class: &str) -> Value {
    build_object("v1", "PersistentVolumeClaim", name).with(json!({"metadata": {"namespace": namespace},
        "spec": {"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}}))
}

/// Builds a PersistentVolumeClaim and its PersistentVolume, which is accessible from `zones`.
pub fn build_bound_pvc(namespace: &str, name: &str, zones: &[&str]) -> [Value; 2] {
    let volume = format!("{namespace}-{name}");
    let terms: Value = zones.iter().map(|zone| json!({"matchExpressions": [require_in(ZONE, &[zone])]})).collect();
    [
        build_unbound_pvc(namespace, name, "")
            .with(json!({"spec": {"volumeName": volume}, "status": {"phase": "Bound"},
            "metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}})),
        build_object("v1", "PersistentVolume", &volume).with(json!({"spec": {"accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"}, "csi": {"driver": EBS, "volumeHandle": volume},
            "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}}})),
    ]
}

pub fn build_namespace(name: &str, labels: Value) -> Value {
    let labels = labels.with(json!({"kubernetes.io/metadata.name": name}));
    build_object("v1", "Namespace", name).with(json!({"metadata": {"labels": labels}}))
}

pub fn build_pdb(namespace: &str, app: &str, allowed: usize) -> Value {
    build_object("policy/v1", "PodDisruptionBudget", app).with(json!({"metadata": {"namespace": namespace},
        "spec": {"selector": {"matchLabels": {"app": app}}, "maxUnavailable": allowed},
        "status": {"disruptionsAllowed": allowed, "currentHealthy": 1, "desiredHealthy": 1, "expectedPods": 1}}))
}
