//! Karpenter's gauges that have series for each pool, node, pod and condition.

use jiff::Timestamp;
use kube::ResourceExt;

use super::get_time_since;
use crate::api::{HasConditions, Resources, labels};
use crate::cluster::{NodeView, Phase, Snapshot, StateNode};
use crate::controllers::State;
use crate::controllers::state::Store;
use crate::metrics::{GaugeSamples, ScrapeRegistry};

const RESOURCE: &str = "resource_type";

/// The node labels that a node's series carry, under the names that they have there.
const NODE_LABELS: [(&str, &str); 14] = [
    ("nodepool", labels::NODE_POOL),
    ("zone", labels::ZONE),
    ("zone_id", labels::ZONE_ID),
    ("region", labels::REGION),
    ("arch", labels::ARCH),
    ("os", labels::OS),
    ("capacity_type", labels::CAPACITY_TYPE),
    ("instance_type", labels::INSTANCE_TYPE),
    ("instance_category", labels::INSTANCE_CATEGORY),
    ("instance_family", labels::INSTANCE_FAMILY),
    ("instance_generation", labels::INSTANCE_GENERATION),
    ("instance_size", labels::INSTANCE_SIZE),
    ("instance_cpu", labels::INSTANCE_CPU),
    ("instance_memory", labels::INSTANCE_MEMORY),
];

/// Adds one series for each of `resource_names`, in cores or bytes.
fn add_resource_series<'a>(
    gauge: &GaugeSamples,
    values: &[&str],
    amounts: &Resources,
    resource_names: impl Iterator<Item = &'a str>,
) {
    for name in resource_names {
        let amount = amounts.get(name) as f64 / if name == Resources::CPU { 1000.0 } else { 1.0 };
        gauge.add(&[values, &[&name.replace('-', "_")]].concat(), amount);
    }
}

fn list_resource_names(amounts: &Resources) -> impl Iterator<Item = &str> {
    amounts.iter().map(|(name, _)| name)
}

pub fn export_pools(scrape: &mut ScrapeRegistry, snapshot: &Snapshot) {
    let usage =
        scrape.register_gauge("karpenter_nodepools_usage", "The capacity of a pool's nodes", &["nodepool", RESOURCE]);
    let limit = scrape.register_gauge("karpenter_nodepools_limit", "A pool's limits", &["nodepool", RESOURCE]);
    for (name, pool) in snapshot.pools() {
        let (used, limits) = (snapshot.compute_pool_usage(name), pool.spec.limits.iter().flatten());
        let always_reported = [Resources::CPU, Resources::MEMORY, Resources::PODS, Resources::STORAGE, "nodes"];
        add_resource_series(
            &usage,
            &[name],
            &used,
            list_resource_names(&used).filter(|name| !always_reported.contains(name)).chain(always_reported),
        );
        let amounts = Resources::parse(limits.clone()).unwrap_or_default();
        add_resource_series(&limit, &[name], &amounts, limits.map(|(name, _)| name.as_str()));
    }
}

pub fn export_nodes(scrape: &mut ScrapeRegistry, snapshot: &Snapshot, now: Timestamp) {
    let keys = [&["node_name", "managed"][..], &NODE_LABELS.map(|(name, _)| name)].concat();
    let age = scrape.register_gauge("karpenter_nodes_current_lifetime_seconds", "A node's age", &keys);
    let mut gauge = |name, help| scrape.register_gauge(name, help, &[&keys[..], &[RESOURCE]].concat());
    let allocatable = gauge("karpenter_nodes_allocatable", "The room for pods on a node");
    let overhead = gauge("karpenter_nodes_system_overhead", "A node's capacity less its allocatable");
    let pod_requests = gauge("karpenter_nodes_total_pod_requests", "What a node's pods request, DaemonSets apart");
    let daemon_requests = gauge("karpenter_nodes_total_daemon_requests", "What the DaemonSets' pods on a node request");
    for (state_node, node) in snapshot.nodes().filter_map(|state_node| Some((state_node, state_node.node.as_ref()?))) {
        let values = NODE_LABELS.map(|(_, key)| state_node.get_label(key).unwrap_or_default());
        let values = [&[state_node.id.name(), to_managed_label(Some(state_node))][..], &values].concat();
        let node_allocatable = &state_node.get_properties(NodeView::Current).allocatable;
        let (mut reserved, mut requested, mut daemons) =
            (state_node.capacity.clone(), snapshot.get_requested(state_node), Resources::default());
        for pod in snapshot.list_node_pods(state_node).filter(|pod| pod.is_daemon() && !pod.is_finished()) {
            daemons += &pod.constraints().requests;
        }
        reserved -= node_allocatable;
        requested -= &daemons;
        for (gauge, amounts) in [
            (&allocatable, node_allocatable),
            (&overhead, &reserved),
            (&pod_requests, &requested),
            (&daemon_requests, &daemons),
        ] {
            add_resource_series(gauge, &values, amounts, list_resource_names(node_allocatable));
        }
        age.add(&values, get_time_since(node.creation_timestamp().map_or(now, |time| time.0), now).as_secs_f64());
    }
}

fn to_managed_label(node: Option<&StateNode>) -> &'static str {
    if node.is_some_and(|node| node.claim.is_some()) { "true" } else { "false" }
}

pub fn export_pods(scrape: &mut ScrapeRegistry, snapshot: &Snapshot, now: Timestamp) {
    let keys = [
        "name",
        "namespace",
        "owner",
        "node",
        "scheduled",
        "phase",
        "ready",
        "managed",
        "nodepool",
        "zone",
        "arch",
        "capacity_type",
        "instance_type",
    ];
    let state = scrape.register_gauge("karpenter_pods_state", "One for each pod", &keys);
    let unbound =
        scrape.register_gauge("karpenter_pods_unbound_time_seconds", "The age of a pod that has no node", &keys[..2]);
    let unstarted =
        scrape.register_gauge("karpenter_pods_unstarted_time_seconds", "The age of a Pending pod", &keys[..2]);
    for pod in snapshot.pods().filter(|pod| pod.is_real()) {
        let node = snapshot.get_pod_node(pod);
        let label = |key| node.map_or("N/A", |node| node.get_label(key).unwrap_or_default());
        let owner = pod.owner().map(|owner| format!("{}/{}", owner.kind, owner.name)).unwrap_or_default();
        let (scheduled, phase, ready) =
            (pod.node.is_some().to_string(), format!("{:?}", pod.phase), pod.ready.to_string());
        let pod_values = [
            pod.name(),
            pod.namespace(),
            &owner,
            pod.node.as_deref().unwrap_or_default(),
            &scheduled,
            &phase,
            &ready,
            to_managed_label(node),
        ];
        let node_values =
            [labels::NODE_POOL, labels::ZONE, labels::ARCH, labels::CAPACITY_TYPE, labels::INSTANCE_TYPE].map(label);
        state.add(&[&pod_values[..], &node_values].concat(), 1.0);
        if let Some(created) = pod.created.filter(|_| pod.phase == Phase::Pending) {
            let gauges = [&unstarted].into_iter().chain(pod.node.is_none().then_some(&unbound));
            gauges.for_each(|gauge| gauge.add(&pod_values[..2], get_time_since(created, now).as_secs_f64()));
        }
    }
}

pub fn export_conditions(scrape: &mut ScrapeRegistry, state: &State, now: Timestamp) {
    export_kind_conditions(scrape, "nodepool", &state.pools, now);
    export_kind_conditions(scrape, "nodeclaim", &state.claims, now);
    export_kind_conditions(scrape, "ec2nodeclass", &state.classes, now);
}

fn export_kind_conditions<K: HasConditions>(
    scrape: &mut ScrapeRegistry,
    kind: &str,
    objects: &Store<K>,
    now: Timestamp,
) {
    let keys = ["name", "type", "status", "reason"];
    let mut gauge = |name, help, keys| scrape.register_gauge(&format!("operator_{kind}_{name}"), help, keys);
    let count = gauge("status_condition_count", "One for each condition of an object", &keys[..]);
    let status_age = gauge("status_condition_current_status_seconds", "How long a condition has had its status", &keys);
    let termination_age =
        gauge("termination_current_time_seconds", "How long an object has been terminating", &keys[..1]);
    for (name, object) in objects {
        for condition in object.conditions() {
            let values = [name, &condition.type_, &condition.status, &condition.reason].map(String::as_str);
            count.add(&values, 1.0);
            status_age.add(&values, get_time_since(condition.last_transition_time.0, now).as_secs_f64());
        }
        if let Some(deleted) = &object.meta().deletion_timestamp {
            termination_age.add(&[name], get_time_since(deleted.0, now).as_secs_f64());
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::PodInfo;
    use crate::controllers::state::tests::create_empty_state;

    #[test]
    fn virtual_pods_are_not_exported() {
        let (mut state, mut scrape) = (create_empty_state(), ScrapeRegistry::default());
        let real =
            state.snapshot.build_pod_info(serde_json::from_value(json!({"metadata": {"name": "real"}})).unwrap());
        state.snapshot.insert_pod(PodInfo { key: "default/buffer".into(), ..real.clone() }.into_buffer_pod());
        state.snapshot.insert_pod(real.to_placeholder("default/placeholder".into()));
        state.snapshot.insert_pod(real);
        export_pods(&mut scrape, &state.snapshot, Timestamp::now());
        crate::controllers::exporters::aggregates::export_waiting_pods(&mut scrape, &state);
        let text = scrape.encode().unwrap();
        assert_eq!(text.lines().filter(|line| line.starts_with("karpenter_pods_state")).count(), 1, "{text}");
        assert!(text.contains("dovetail_pods_waiting{reason=\"not_yet_planned\"} 1"), "{text}");
    }
}
