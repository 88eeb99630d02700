//! `dovetail run` on the real control plane: start-up, provisioning, placement, termination and leadership.

mod account;
mod chaos;
mod connections;
mod consolidation;
mod disruption;
mod disruption_progress;
mod evictions;
mod failed_launches;
mod feature_gates;
mod fields;
mod holds;
mod interruptions;
mod launching;
mod leadership;
mod moto;
mod node_classes;
mod node_groups;
mod placement;
mod policy;
mod provisioning;
mod replacement;
mod retained_nodes;
mod surge;
mod termination;
mod user_data;

use serde_json::{Value, json};

use crate::harness::{Sandbox, as_str, build_deployment, is_ready};
use crate::planning::objects::{JsonMerge, require_in, select_app, with_affinity};

const CONTROLLER_USER: &str = "system:serviceaccount:kube-system:dovetail";

/// Applies the default pool with `consolidateAfter: Never`, so that consolidation removes none of its nodes.
fn apply_unconsolidated_pool(s: &Sandbox) {
    s.apply_default_pool();
    s.patch_object("nodepools", "default", json!({"spec": {"disruption": {"consolidateAfter": "Never"}}}));
}

/// Applies a tainted copy of the default pool that only pods from [`build_pool_workload`] can use. `spec` is merged
/// into its template.
fn apply_dedicated_pool(s: &Sandbox, name: &str, spec: Value) {
    let mut pool = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}});
    pool["spec"] = s.get("nodepools", "default").unwrap()["spec"].clone();
    let template = pool["spec"]["template"]["spec"].as_object_mut().unwrap();
    template.insert("taints".into(), json!([{"key": name, "effect": "NoSchedule"}]));
    template.extend(spec.as_object().unwrap().clone());
    s.create_object(pool);
}

/// Builds a Deployment that selects and tolerates the dedicated pool `name`.
fn build_pool_workload(name: &str, replicas: usize) -> Value {
    let mut workload = build_deployment(name, replicas, "100m", "100Mi");
    let spec = &mut workload["spec"]["template"]["spec"];
    spec["nodeSelector"] = json!({"karpenter.sh/nodepool": name});
    spec["tolerations"] = json!([{"key": name, "operator": "Exists"}]);
    workload
}

/// Builds a Deployment whose anti-affinity allows one pod per node.
fn build_anti_affinity_workload(app: &str, replicas: usize) -> Value {
    let anti_affinity = with_affinity("podAntiAffinity", select_app(app, "kubernetes.io/hostname"));
    build_deployment(app, replicas, "1", "1Gi").with(json!({"spec": {"template": {"spec": anti_affinity}}}))
}

fn list_claims(s: &Sandbox, pool: &str) -> Vec<Value> {
    s.list_by_selector("nodeclaims", &format!("karpenter.sh/nodepool={pool}"))
}

fn wait_for_ready_claim(s: &Sandbox, pool: &str) -> Value {
    s.wait_for_value("a Ready claim", || list_claims(s, pool).into_iter().find(is_ready))
}

/// Waits for an event with `reason` whose object's name starts with `name_prefix`, and returns its message.
fn wait_for_event(s: &Sandbox, reason: &str, name_prefix: &str) -> String {
    let is_match = |event: &Value| {
        event["source"]["component"] == "karpenter" && as_str(&event["involvedObject"]["name"]).starts_with(name_prefix)
    };
    let event = s.wait_for_value(&format!("a {reason} event for {name_prefix}"), || {
        s.list_events(reason).into_iter().find(is_match)
    });
    as_str(&event["message"]).into()
}

fn wait_for_event_message(s: &Sandbox, reason: &str, substring: &str) {
    s.wait_until(substring, || s.list_events(reason).iter().any(|event| as_str(&event["message"]).contains(substring)));
}

/// Returns the API server's audit entries for the controller's writes.
fn read_audit_log(s: &Sandbox) -> Vec<Value> {
    let log = std::fs::read_to_string(s.dir().join("audit.log")).unwrap();
    let entries =
        log.lines().filter(|line| line.contains(CONTROLLER_USER)).filter_map(|line| serde_json::from_str(line).ok());
    entries.filter(|entry: &Value| entry["user"]["username"] == CONTROLLER_USER).collect()
}

/// Returns the controller's writes, each as `verb path`.
fn list_api_writes(s: &Sandbox) -> Vec<String> {
    read_audit_log(s)
        .iter()
        .map(|entry| format!("{} {}", as_str(&entry["verb"]), as_str(&entry["requestURI"])))
        .collect()
}

fn is_held(node: &Value) -> bool {
    node["metadata"]["annotations"]["dovetail.sh/held-until"].is_string()
}

fn is_cordoned(node: &Value) -> bool {
    node["spec"]["unschedulable"] == true
}

/// Parses the environment variable `variable`, or returns `default`. Used to vary a manual run.
fn read_env_number(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |value| value.parse().unwrap())
}

/// Timings with which a disruption command takes a few seconds.
const FAST_TIMINGS: (&str, &str) = (
    "DOVETAIL_TIMINGS",
    "quiet=1s,drain_minimum=0s,termination_poll=200ms,replan=1s,refresh=2s,move_retry=3s,eviction_retry=500ms",
);

/// Replaces the requirements of `pool` with the instance `types` and `capacity_type`.
fn restrict_pool(s: &Sandbox, pool: &str, types: &[&str], capacity_type: &str) {
    let requirements = [
        require_in("node.kubernetes.io/instance-type", types),
        require_in("karpenter.sh/capacity-type", &[capacity_type]),
    ];
    s.patch_object("nodepools", pool, json!({"spec": {"template": {"spec": {"requirements": requirements}}}}));
}

fn set_disruption(s: &Sandbox, pool: &str, disruption: Value) {
    s.patch_object("nodepools", pool, json!({"spec": {"disruption": disruption}}));
}

/// Makes every node of `pool` drift, by changing a label in its template.
fn drift_pool(s: &Sandbox, pool: &str) {
    s.patch_object("nodepools", pool, json!({"spec": {"template": {"metadata": {"labels": {"release": "2"}}}}}));
}

fn get_instance_type(claim: &Value) -> &str {
    as_str(&claim["metadata"]["labels"]["node.kubernetes.io/instance-type"])
}

fn is_deleting(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

fn has_disrupted_taint(node: &Value) -> bool {
    crate::harness::as_array(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == "karpenter.sh/disrupted")
}

fn wait_for_one_instance_per_claim(s: &Sandbox) {
    s.wait_until("one instance for each claim", || {
        let get_instance_id =
            |claim: &Value| as_str(&claim["status"]["providerID"]).rsplit('/').next().unwrap().to_owned();
        let mut claimed_ids: Vec<_> = s.list_objects("nodeclaims").iter().map(get_instance_id).collect();
        claimed_ids.sort();
        s.list_instances().iter().map(|instance| as_str(&instance["id"])).eq(&claimed_ids)
    });
}

/// Sets the cluster-wide annotation `dovetail.sh/NAME` on `kube-system`. A null `value` removes it.
fn set_policy(s: &Sandbox, name: &str, value: impl Into<Value>) {
    s.patch_object(
        "namespaces",
        "kube-system",
        json!({"metadata": {"annotations": {format!("dovetail.sh/{name}"): value.into()}}}),
    );
}

fn create_pdb(s: &Sandbox, app: &str, budget: Value) {
    let spec = json!({"selector": {"matchLabels": {"app": app}}}).with(budget);
    s.create_object(
        json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": app}, "spec": spec}),
    );
}

/// Returns the minimum number of ready pods that match `predicate`, from when that number first reached
/// `expected_count`.
fn compute_min_ready(pods: &crate::harness::Watch, expected_count: usize, predicate: impl Fn(&Value) -> bool) -> usize {
    let (events, mut ready) = (pods.get_events(), std::collections::BTreeSet::new());
    let ready_counts = events.iter().filter(|event| predicate(&event["object"])).map(|event| {
        let (pod, uid) = (&event["object"], as_str(&event["object"]["metadata"]["uid"]));
        if event["type"] != "DELETED" && is_ready(pod) && !is_deleting(pod) {
            ready.insert(uid)
        } else {
            ready.remove(uid)
        };
        ready.len()
    });
    ready_counts.skip_while(|count| *count < expected_count).min().expect("they were never all ready")
}

fn match_app(app: &str) -> impl Fn(&Value) -> bool {
    move |pod| pod["metadata"]["labels"]["app"] == app
}
