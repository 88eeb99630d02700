//! Cluster Autoscaler's status ConfigMap and gauges.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::cluster::StateNode;
use crate::controllers::options::node_groups::Settings;
use crate::controllers::state::group_state::NodeGroupState;
use crate::controllers::state::node_groups::is_unhealthy;
use crate::controllers::state::nodes;
use crate::controllers::{Context, State, run_periodically};
use crate::metrics::ScrapeRegistry;
use crate::planner::disruption::get_unneeded_since;

pub(super) fn build_config_map(ctx: &Context) -> ConfigMap {
    ctx.build_config_map(&ctx.settings.groups.status_config_map_name)
}

/// Writes only when something has changed, so `time` is that of the last change.
pub async fn run(ctx: Arc<Context>) {
    let written = &Mutex::new(Value::Null);
    let write = |ctx: Arc<Context>| async move {
        let (mut written, status) =
            (written.lock().await, build_status(&*ctx.lock_state().await, &ctx.settings.groups));
        if *written != status && ctx.settings.groups.write_status_configmap {
            let mut timestamped = status.clone();
            timestamped["time"] = nodes::format_timestamp(Timestamp::now()).into();
            let data = Some([("status".into(), serde_saphyr::to_string(&timestamped)?)].into());
            match ctx.get_uncached(&build_config_map(&ctx)).await? {
                Some(map) => ctx.update_object(&map, |map| map.data.clone_from(&data)).await?,
                None => ctx.create_object(&ConfigMap { data, ..build_config_map(&ctx) }).await?,
            };
            *written = status;
        }
        Ok(())
    };
    run_periodically(ctx.clone(), "group_status", ctx.settings.groups.scan_interval, write).await;
}

fn build_status(state: &State, settings: &Settings) -> Value {
    let snapshot = &state.snapshot;
    let group_statuses = state.groups.iter().map(|(source, group_state)| {
        let mut status = summarize_nodes(&Vec::from_iter(snapshot.list_group_nodes(source)), &[group_state], settings);
        let group = &group_state.group;
        status["name"] = group.name.as_str().into();
        for (field, size) in [("cloudProviderTarget", group.desired), ("minSize", group.min), ("maxSize", group.max)] {
            status["health"][field] = size.into();
        }
        if let Some(reason) = group_state.get_backoff_reason(Timestamp::now()) {
            status["scaleUp"] =
                json!({"status": "Backoff", "backoffInfo": {"errorCode": "LaunchFailed", "errorMessage": reason}});
        }
        status
    });
    json!({"autoscalerStatus": "Running", "clusterWide": build_cluster_status(state, settings), "nodeGroups": Value::from_iter(group_statuses)})
}

fn build_cluster_status(state: &State, settings: &Settings) -> Value {
    let nodes = Vec::from_iter(state.snapshot.nodes().filter(|node| !node.is_fargate_or_hybrid()));
    summarize_nodes(&nodes, &Vec::from_iter(state.groups.values()), settings)
}

fn summarize_nodes(nodes: &[&StateNode], states: &[&NodeGroupState], settings: &Settings) -> Value {
    let count = |predicate: &dyn Fn(&StateNode) -> bool| {
        nodes.iter().filter(|state_node| state_node.node.is_some() && predicate(state_node)).count()
    };
    let (total, deleting) = (count(&|_| true), count(&StateNode::is_deleting));
    let starting = count(&|state_node| !state_node.is_deleting() && !state_node.initialized);
    let ready = count(&|state_node| !state_node.is_deleting() && state_node.initialized && state_node.is_ready());
    let unregistered = || states.iter().flat_map(|group_state| group_state.list_unregistered());
    let overdue =
        unregistered().filter(|(_, since)| Timestamp::now() > *since + settings.max_node_provision_time).count();
    let candidates = count(&|state_node| get_unneeded_since(state_node).is_some() && !state_node.is_deleting());
    json!({
        "health": {
            "status": if is_unhealthy(nodes.iter().copied(), settings) { "Unhealthy" } else { "Healthy" },
            "nodeCounts": {
                "registered": {"total": total, "ready": ready, "notStarted": starting, "beingDeleted": deleting,
                    "unready": {"total": total - ready - starting - deleting}},
                "unregistered": unregistered().count() - overdue, "longUnregistered": overdue}},
        "scaleUp": {"status": if states.iter().any(|group_state| group_state.is_changing()) { "InProgress" } else { "NoActivity" }},
        "scaleDown": {"status": if candidates > 0 { "CandidatesPresent" } else { "NoCandidates" }, "candidates": candidates},
    })
}

pub fn collect_gauges(scrape: &mut ScrapeRegistry, state: &State, settings: &Settings) {
    let (status, number) = (build_cluster_status(state, settings), |value: &Value| value.as_f64().unwrap_or_default());
    let mut gauge = |name: &str, help, keys| scrape.register_gauge(&format!("cluster_autoscaler_{name}"), help, keys);
    let (nodes, counts) = (gauge("nodes_count", "Nodes, by their state", &["state"]), &status["health"]["nodeCounts"]);
    ["ready", "notStarted"].iter().for_each(|state| nodes.add(&[state], number(&counts["registered"][state])));
    ["unregistered", "longUnregistered"].iter().for_each(|state| nodes.add(&[state], number(&counts[state])));
    nodes.add(&["unready"], number(&counts["registered"]["unready"]["total"]));
    gauge("cluster_safe_to_autoscale", "Whether enough nodes are Ready", &[])
        .add(&[], (status["health"]["status"] == "Healthy").into());
    gauge("unneeded_nodes_count", "Nodes that their groups can do without", &[])
        .add(&[], number(&status["scaleDown"]["candidates"]));
    gauge("unschedulable_pods_count", "Pods that wait for a node", &["type"])
        .add(&["unschedulable"], state.snapshot.list_pending_pods().filter(|pod| pod.is_real()).count() as f64);
    gauge("node_groups_count", "Node groups", &["node_group_type"]).add(&["autoscaled"], state.groups.len() as f64);
    let sizes = ["min", "max", "target"]
        .map(|size| gauge(&format!("node_group_{size}_count"), "A size of a node group", &["node_group"]));
    for NodeGroupState { group, .. } in state.groups.values() {
        sizes
            .iter()
            .zip([group.min, group.max, group.desired])
            .for_each(|(gauge, size)| gauge.add(&[&group.name], size as f64));
    }
}
