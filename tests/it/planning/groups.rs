//! Node groups in plans: what blocks scale-down, which group scales up, and what a group cannot guarantee.

use std::collections::BTreeMap;

use clap::Parser;
use dovetail::catalog::{GroupInstance, NodeGroup, NodeTemplate};
use dovetail::cluster::{GroupRules, NodeGroupInstance, NodeId, Settings, Snapshot, format_group_source};
use dovetail::planner::{self, disruption};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::instance_types::{InstanceType, TYPE, ZONE, ZONES};
use super::objects::{
    JsonMerge, build_launched_claim, build_owner_refs, build_pdb, build_pod, build_pods, build_unrestricted_pool,
    initialize_claim, with_requests, with_running_node,
};
use super::{CATALOG, with_objects};

const NOW: &str = "2025-01-01T00:00:00Z";

fn build_group(name: &str, types: &[&str], zones: &[&str]) -> NodeGroup {
    let strings = |all: &[&str]| all.iter().map(|item| item.to_string()).collect();
    let template = NodeTemplate { instance_types: strings(types), zones: strings(zones), ..NodeTemplate::default() };
    NodeGroup { name: name.into(), max: 50, template, ..NodeGroup::default() }
}

fn build_group_snapshot(flags: &str, groups: Vec<NodeGroup>, objects: &[Value]) -> Snapshot {
    let args = ["run"].into_iter().chain(flags.split_whitespace().filter(|flag| !flag.starts_with("no-")));
    let mut rules = GroupRules::parse_from(args);
    rules.skip_nodes_with_local_storage = !flags.contains("no-storage");
    rules.skip_nodes_with_system_pods = !flags.contains("no-system");
    rules.skip_nodes_with_custom_controller_pods = !flags.contains("no-custom");
    rules.scale_down_unready_enabled = !flags.contains("no-unready");
    rules.scale_down_enabled = !flags.contains("no-scale-down");
    let mut snapshot =
        with_objects(Snapshot::new(CATALOG.clone(), Settings { groups: rules, ..Settings::default() }), objects);
    for group in groups {
        let source = format_group_source(&group.name);
        let to_instance = |instance: &GroupInstance| NodeGroupInstance {
            name: instance.id.as_str().into(),
            source: source.clone(),
            provider_id: Some(instance.to_provider_id()),
            ..NodeGroupInstance::default()
        };
        snapshot.set_group_instances(&source, group.instances.iter().map(to_instance).collect());
        snapshot.set_node_group(source, Some(group));
    }
    snapshot
}

/// Builds a snapshot with a node group's only node, one pod on it, and a large node that belongs to no group.
fn build_single_node_group(
    flags: &str,
    edit: impl Fn(&mut NodeGroup),
    node_patch: &Value,
    pod_patch: &Value,
    extra_objects: &[Value],
) -> Snapshot {
    let node = |name, instance_type| {
        initialize_claim(build_launched_claim(
            name,
            &build_unrestricted_pool("none"),
            InstanceType::from_name(instance_type),
            ZONES[0],
            "on-demand",
        ))[1]
            .clone()
    };
    let mut tested = build_pod("tested", "tested", &with_requests(100, 100))
        .with(with_running_node("small"))
        .with(json!({"metadata": {"creationTimestamp": NOW}}));
    if pod_patch["metadata"]["ownerReferences"].is_array() {
        tested["metadata"]["ownerReferences"] = json!([]);
    }
    let mut small = node("small", "m5.large");
    if node_patch["status"]["conditions"].is_array() {
        small["status"]["conditions"] = json!([]);
    }
    let large = node("large", "m5.4xlarge").with(with_gpus());
    let objects = [&[small.with(node_patch.clone()), large, tested.with(pod_patch.clone())], extra_objects].concat();
    let instances = vec![GroupInstance { id: "i-small".into(), zone: ZONES[0].into(), is_terminating: false }];
    let mut group = NodeGroup { desired: 1, instances, ..build_group("a", &["m5.large"], &ZONES[..1]) };
    edit(&mut group);
    build_group_snapshot(flags, vec![group], &objects)
}

fn with_gpus() -> Value {
    json!({"status": {"allocatable": {"nvidia.com/gpu": "4"}}})
}

fn is_unneeded(snapshot: &Snapshot) -> bool {
    !disruption::find_unneeded_nodes(snapshot, NOW.parse().unwrap()).is_empty()
}

#[test]
fn pods_block_scale_down_by_cluster_autoscalers_rules() {
    let with_annotation = |key: &str, value: &str| json!({"metadata": {"annotations": {format!("cluster-autoscaler.kubernetes.io/{key}"): value}}});
    let owned = |kind| json!({"metadata": {"ownerReferences": build_owner_refs(kind, "tested")}});
    let bare = || json!({"metadata": {"ownerReferences": []}});
    let system = || json!({"metadata": {"namespace": "kube-system"}});
    let volume = |source: Value| json!({"spec": {"volumes": [json!({"name": "data"}).with(source)]}});
    let scratch = || volume(json!({"emptyDir": {}}));
    let unsafe_to_evict = || with_annotation("safe-to-evict", "false");
    let deleted = |timestamp: &str| bare().with(json!({"metadata": {"deletionTimestamp": timestamp}}));
    let cases = [
        (true, "", json!({}), None),
        (true, "", owned("Node").with(scratch()), None),
        (true, "", owned("DaemonSet").with(unsafe_to_evict()), None),
        (true, "", bare().with(with_annotation("daemonset-pod", "true")), None),
        (true, "", deleted("2024-12-31T23:59:00Z"), None),
        (false, "", deleted("2024-12-31T23:59:50Z"), None),
        (true, "", bare().with(scratch()).with(with_annotation("safe-to-evict", "true")), None),
        (true, "", bare().with(json!({"status": {"phase": "Succeeded"}})), None),
        (false, "", with_annotation("safe-to-evict", "on-completion"), None),
        (false, "no-custom", bare(), None),
        (true, "", bare().with(json!({"spec": {"priority": -11}})), None),
        (false, "", owned("Workflow"), None),
        (true, "no-custom", owned("Workflow"), None),
        (true, "", owned("Job"), None),
        (false, "", system(), None),
        (true, "no-system", system(), None),
        (true, "", system().with(json!({"metadata": {"creationTimestamp": "2024-12-31T22:59:00Z"}})), None),
        (true, "", system(), Some(build_pdb("kube-system", "tested", 1))),
        (false, "", unsafe_to_evict(), None),
        (false, "", scratch(), None),
        (false, "", volume(json!({"hostPath": {"path": "/data"}})), None),
        (true, "", volume(json!({"emptyDir": {"medium": "Memory"}})), None),
        (true, "", scratch().with(with_annotation("safe-to-evict-local-volumes", "other,data")), None),
        (true, "no-storage", scratch(), None),
        (false, "", json!({}), Some(build_pdb("default", "tested", 0))),
        (false, "", json!({"spec": {"nodeSelector": {TYPE: "m5.large"}}}), None),
    ];
    for (expected, flags, pod_patch, extra_object) in cases {
        let snapshot = build_single_node_group(flags, |_| {}, &json!({}), &pod_patch, extra_object.as_slice());
        assert_eq!(is_unneeded(&snapshot), expected, "{flags} {pod_patch} {extra_object:?}");
    }
    for edit in [|group: &mut NodeGroup| group.is_updating = true, |group: &mut NodeGroup| group.min = 1] {
        assert!(!is_unneeded(&build_single_node_group("", edit, &json!({}), &json!({}), &[])));
    }
}

#[test]
fn scale_down_follows_cluster_autoscalers_thresholds_and_delays() {
    let plain = || json!({});
    let unready = || json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    let with_annotation =
        |value| json!({"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/scale-down-disabled": value}}});
    let with_extra_requests = |millicores, mib| json!({"spec": with_requests(millicores, mib)});
    let gpus = |count: i64| json!({"spec": {"containers": [{"name": "gpu", "resources": {"requests": {"nvidia.com/gpu": count}}}]}});
    let large = |kind| {
        with_extra_requests(900, 100).with(json!({"metadata": {"ownerReferences": build_owner_refs(kind, "tested")}}))
    };
    // The minutes for which the node must be unneeded, if it is; flags; the group's option; the node; its pod.
    let cases = [
        (Some(10), "", "", plain(), plain()),
        (Some(3), "--scale-down-unneeded-time=3m", "", plain(), plain()),
        (Some(4), "--scale-down-unneeded-time=3m", "scaledownunneededtime=4m", plain(), plain()),
        (Some(20), "", "scaledownunneededtime=4m", unready(), plain()),
        (Some(5), "--scale-down-unready-time=5m", "", unready(), plain()),
        (Some(6), "--scale-down-unready-time=5m", "scaledownunreadytime=6m", unready(), plain()),
        (None, "no-unready", "", unready(), plain()),
        (Some(10), "no-unready", "", plain(), plain()),
        (None, "no-scale-down", "", plain(), plain()),
        (None, "", "", with_annotation("true"), plain()),
        (Some(10), "", "", with_annotation("false"), plain()),
        (None, "", "", plain(), with_extra_requests(900, 100)),
        (None, "", "", plain(), with_extra_requests(100, 4000)),
        (Some(10), "--scale-down-utilization-threshold=0.6", "", plain(), with_extra_requests(900, 100)),
        (None, "--scale-down-utilization-threshold=0.6", "scaledownutilizationthreshold=0.01", plain(), plain()),
        (Some(10), "", "", with_gpus(), gpus(1).with(with_extra_requests(1500, 100))),
        (None, "", "", with_gpus(), gpus(2)),
        (None, "--scale-down-utilization-threshold=0.9", "", with_gpus(), gpus(2)),
        (Some(10), "--scale-down-gpu-utilization-threshold=0.6", "", with_gpus(), gpus(2)),
        (None, "", "scaledowngpuutilizationthreshold=0.25", with_gpus(), gpus(1)),
        (None, "", "", plain(), large("DaemonSet")),
        (Some(10), "--ignore-daemonsets-utilization", "", plain(), large("DaemonSet")),
        (Some(10), "", "ignoredaemonsetsutilization=true", plain(), large("DaemonSet")),
        (None, "--ignore-daemonsets-utilization", "", plain(), large("Node")),
        (Some(10), "--ignore-mirror-pods-utilization", "", plain(), large("Node")),
    ];
    let candidate_taint =
        json!({"key": "DeletionCandidateOfClusterAutoscaler", "value": "0", "effect": "PreferNoSchedule"});
    for (expected, flags, option, node, pod) in cases {
        let tag = |(name, value): (&str, &str)| {
            (format!("k8s.io/cluster-autoscaler/node-template/autoscaling-options/{name}"), value.to_owned())
        };
        let tags = BTreeMap::from_iter(option.split_once('=').map(tag));
        let node = node.with(json!({"spec": {"taints": [candidate_taint]}}));
        let snapshot = build_single_node_group(flags, |group| group.read_tags(&tags), &node, &pod, &[]);
        let state_node = snapshot.get_node(&NodeId::Node("small".into())).unwrap();
        let removal_time = disruption::get_removable_time(&snapshot, state_node).filter(|_| is_unneeded(&snapshot));
        assert_eq!(
            removal_time.map(|removal_time| removal_time.as_second() / 60),
            expected,
            "{flags} {option} {node} {pod}"
        );
    }
}

/// Returns the nodes added to each group as `name:count`, followed by the reason of the first unschedulable pod.
fn describe_scale_up(flags: &str, groups: Vec<NodeGroup>, pods: &[Value]) -> String {
    let plan = planner::plan_provisioning(&build_group_snapshot(flags, groups, pods), Timestamp::UNIX_EPOCH);
    let mut counts = BTreeMap::<_, usize>::new();
    plan.launch.iter().for_each(|launch| *counts.entry(launch.node_pool.replace("group/", "")).or_default() += 1);
    let counts = counts.iter().map(|(name, count)| format!("{name}:{count}"));
    Vec::from_iter(counts.chain(plan.unschedulable.first().map(|entry| entry.reason.to_string()))).join(" ")
}

#[test]
fn each_expander_picks_its_group_and_without_one_the_cheapest_mix_wins() {
    let groups = || {
        let prioritized = NodeGroup { priority: Some(1), max: 1, ..build_group("r", &["r5.2xlarge"], &ZONES[..1]) };
        vec![
            build_group("c", &["c5.xlarge"], &ZONES[..1]),
            build_group("huge", &["m5.12xlarge"], &ZONES[..1]),
            build_group("m", &["m5.large"], &ZONES[..1]),
            prioritized,
        ]
    };
    let pending = build_pods("web", 5, &with_requests(1700, 3000));
    for (flags, expected) in [
        ("", "c:2 m:1"),
        ("--expander=least-waste", "c:3"),
        ("--expander=least-nodes,most-pods", "huge:1"),
        ("--expander=price", "m:5"),
        ("--expander=priority", "m:1 r:1"),
    ] {
        assert_eq!(describe_scale_up(flags, groups(), &pending), expected, "{flags}");
    }
}

#[test]
fn fargate_pods_get_no_node_and_fargate_nodes_provide_no_capacity() {
    let node = |kind: &str| {
        let [_, node] = initialize_claim(build_launched_claim(
            kind,
            &build_unrestricted_pool("none"),
            InstanceType::from_name("m5.4xlarge"),
            ZONES[0],
            "on-demand",
        ));
        node.with(json!({"metadata": {"labels": {"eks.amazonaws.com/compute-type": kind}}}))
    };
    let serverless = build_pod(
        "serverless",
        "serverless",
        &with_requests(1500, 100).with(json!({"schedulerName": "fargate-scheduler"})),
    );
    let objects = [node("fargate"), node("hybrid"), serverless, build_pod("web", "web", &with_requests(1500, 100))];
    assert_eq!(describe_scale_up("", vec![build_group("a", &["m5.large"], &ZONES)], &objects), "a:1");
}

#[test]
fn a_group_guarantees_only_what_all_of_its_types_and_zones_provide() {
    let mixed = || vec![build_group("a", &["m5.2xlarge", "m5.large"], &ZONES)];
    assert_eq!(describe_scale_up("", mixed(), &build_pods("web", 2, &with_requests(1500, 100))), "a:2");
    assert!(
        describe_scale_up("", mixed(), &build_pods("web", 1, &with_requests(3000, 100))).contains("needs 3 of cpu")
    );
    let zonal = with_requests(100, 100).with(json!({"nodeSelector": {ZONE: ZONES[1]}}));
    assert!(
        describe_scale_up("", mixed(), &build_pods("web", 1, &zonal))
            .contains("AWS may launch another type or in another zone")
    );
}
