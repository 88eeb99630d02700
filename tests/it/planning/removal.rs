//! What keeps a node from being removed, and what must not.

use dovetail::cluster::NodeId;
use dovetail::planner::disruption::{self, CandidateEvaluator, RemovalReason, TimerPolicy};
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::instance_types::{HOSTNAME, InstanceType, ZONES};
use super::objects::*;
use super::{build_snapshot, plan_consolidation};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn get_time_before(minutes: i64) -> Timestamp {
    NOW - SignedDuration::from_mins(minutes)
}

fn build_default_pool() -> Value {
    build_pool("default", &["m5.large", "m5.4xlarge"])
        .with(json!({"spec": {"disruption": {"budgets": [{"nodes": "100%"}]}}}))
}

/// `objects`, with a pool that has the oversized nodes `a` and `b`. A NodePool in `objects` replaces the default.
fn build_cluster(objects: &[Value]) -> Vec<Value> {
    let nodes = ["a", "b"].map(|name| {
        initialize_claim(build_launched_claim(
            name,
            &build_default_pool(),
            InstanceType::from_name("m5.4xlarge"),
            ZONES[0],
            "on-demand",
        ))
    });
    [&[build_node_class(), build_default_pool()], nodes.as_flattened(), objects].concat()
}

fn build_running_pod(name: &str, app: &str, node: &str) -> Value {
    build_pod(name, app, &with_requests(500, 100)).with(with_running_node(node))
}

fn set_owner(mut pod: Value, kind: &str, name: &str) -> Value {
    pod["metadata"]["ownerReferences"] = build_owner_refs(kind, name);
    pod
}

fn set_unready(mut pod: Value, since: Timestamp) -> Value {
    pod["status"]["conditions"] = json!([{"type": "Ready", "status": "False", "lastTransitionTime": since}]);
    pod
}

/// Returns the reasons why node `a` cannot be removed for `reason`, as one string.
fn explain_node(objects: &[Value], reason: RemovalReason) -> String {
    let snapshot = build_snapshot(&build_cluster(objects));
    let reasons = CandidateEvaluator::new(&snapshot, TimerPolicy::Respect, NOW)
        .list_unremovable_reasons(snapshot.get_node(&NodeId::Node("a".into())).unwrap(), reason);
    reasons.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
}

#[track_caller]
fn assert_blocked(objects: &[Value], reason: RemovalReason, expected_reason: &str) {
    let reasons = explain_node(objects, reason);
    assert!(reasons.contains(expected_reason), "{reason:?}: expected {expected_reason:?} in {reasons:?}");
}

#[track_caller]
fn assert_removable(objects: &[Value], reason: RemovalReason) {
    assert_eq!(explain_node(objects, reason), "", "{reason:?}");
}

fn is_consolidated(objects: &[Value]) -> bool {
    plan_consolidation(&build_cluster(objects))["remove"].as_array().unwrap().contains(&json!("a"))
}

#[test]
fn a_terminating_pod_of_an_unknown_controller_counts_as_down() {
    let mut replicas = [0, 1, 2, 3]
        .map(|index| set_owner(build_running_pod(&format!("kafka-{index}"), "kafka", "a"), "StrimziPodSet", "kafka"));
    assert_removable(&replicas, RemovalReason::Drifted);
    replicas[0]["metadata"]["deletionTimestamp"] = json!(NOW);
    assert_blocked(&replicas, RemovalReason::Drifted, "1 of its 4 pods not ready");
}

#[test]
fn a_pdb_blocks_exactly_the_evictions_that_the_api_server_refuses() {
    let build_exhausted_pdb = |current: u32, desired: u32| {
        build_pdb("default", "web", 1).with(json!({"status":
            {"disruptionsAllowed": 0, "currentHealthy": current, "desiredHealthy": desired, "expectedPods": 3}}))
    };
    let ready = build_running_pod("web", "web", "a");
    let unready = set_unready(ready.clone(), NOW);
    let pending = unready.clone().with(json!({"status": {"phase": "Pending"}}));
    let second_pdb = build_exhausted_pdb(1, 2).with(json!({"metadata": {"name": "second"}}));
    let stale_pdb = build_exhausted_pdb(3, 2)
        .with(json!({"metadata": {"generation": 2}, "status": {"disruptionsAllowed": 1, "observedGeneration": 1}}));
    assert_removable(&[unready.clone(), build_exhausted_pdb(2, 2)], RemovalReason::Drifted);
    assert_removable(&[pending, build_exhausted_pdb(1, 2), second_pdb], RemovalReason::Drifted);
    for objects in [
        [&ready, &build_exhausted_pdb(2, 2)],
        [&unready, &build_exhausted_pdb(1, 2)],
        [&unready, &build_exhausted_pdb(0, 0)],
        [&ready, &stale_pdb],
    ] {
        assert_blocked(&objects.map(Value::clone), RemovalReason::Drifted, "PodDisruptionBudget");
    }
}

#[test]
fn a_job_that_would_not_retry_its_pod_keeps_the_node() {
    let build_policy = |rule: Value| json!({"backoffLimit": 0, "podFailurePolicy": {"rules": [rule]}});
    let on_disruption =
        |action| json!({"action": action, "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]});
    let on_any_error = json!({"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [0]}});
    for (spec, status, is_retried) in [
        (json!({"completions": 5}), json!({"succeeded": 1}), true),
        (json!({}), json!({}), true),
        (json!({}), json!({"succeeded": 1}), false),
        (json!({"backoffLimit": 0}), json!({}), false),
        (json!({"backoffLimit": 2}), json!({"failed": 2}), false),
        (json!({"backoffLimitPerIndex": 0}), json!({}), false),
        (build_policy(on_disruption("Ignore")), json!({}), true),
        (build_policy(on_disruption("FailJob")).with(json!({"backoffLimit": 6})), json!({}), false),
        (build_policy(on_any_error).with(json!({"backoffLimit": 6})), json!({}), false),
    ] {
        let job = build_object("batch/v1", "Job", "work").with(json!({"spec": spec, "status": status}));
        let just_started = json!({"status": {"startTime": NOW}});
        let objects = [job, set_owner(build_running_pod("work", "work", "a"), "Job", "work").with(just_started)];
        assert_eq!(is_consolidated(&objects), is_retried, "{spec} {status}");
        assert_eq!(explain_node(&objects, RemovalReason::Drifted).is_empty(), is_retried, "{spec} {status}");
    }
}

#[test]
fn a_spark_executor_keeps_a_drifted_node_unless_it_is_safe_to_evict() {
    let executor = set_owner(build_running_pod("executor", "spark", "a"), "Pod", "driver")
        .with(json!({"spec": {"restartPolicy": "Never"}}));
    assert_blocked(std::slice::from_ref(&executor), RemovalReason::Drifted, "runs to completion");
    let safe = json!({"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}}});
    assert_removable(&[executor.with(safe)], RemovalReason::Drifted);
}

#[test]
fn pods_that_share_a_read_write_once_volume_keep_their_node() {
    for (access_mode, is_reschedulable) in [("ReadWriteOnce", false), ("ReadWriteMany", true)] {
        let mut volume = build_bound_pvc("default", "data", &ZONES);
        volume[0]["spec"]["accessModes"] = json!([access_mode]);
        let pods =
            ["web-0", "web-1"].map(|name| build_running_pod(name, "web", "a").with(json!({"spec": with_pvc("data")})));
        let objects = [volume, pods].concat();
        assert_eq!(is_consolidated(&objects), is_reschedulable, "{access_mode}");
        assert_eq!(explain_node(&objects, RemovalReason::Drifted).is_empty(), is_reschedulable, "{access_mode}");
    }
}

#[test]
fn each_pool_is_replaced_in_its_own_command() {
    let other_pool = build_pool("other", &["m5.large"]);
    let other_node = initialize_claim(build_launched_claim(
        "c",
        &other_pool,
        InstanceType::from_name("m5.large"),
        ZONES[0],
        "on-demand",
    ));
    let pods = ["a", "b", "c"].map(|node| build_running_pod(node, node, node));
    let snapshot = build_snapshot(&build_cluster(&[&other_node[..], &pods, &[other_pool]].concat()));
    let due = ["a", "c", "b"].map(|name| NodeId::Node(name.into()));
    let (commands, _) =
        disruption::plan_replacements(&snapshot, &due, [("default".into(), 2), ("other".into(), 1)].into(), NOW);
    assert_eq!(json!(Vec::from_iter(commands.iter().map(|command| &command.remove))), json!([["a", "b"], ["c"]]));
}

#[test]
fn a_workload_that_does_not_recover_halts_its_pool_for_a_limited_time() {
    let build_objects = |target: String, app_on_a: &str| {
        let annotations = json!({"dovetail.sh/awaited-pods": format!("default/ReplicaSet/broken={target}")});
        let pool = build_default_pool().with(json!({"metadata": {"annotations": annotations}}));
        [
            pool,
            build_running_pod("ready", app_on_a, "a"),
            set_unready(build_running_pod("broken", "broken", "b"), get_time_before(30)),
        ]
    };
    let (future, past) = (get_time_before(-1).as_second(), get_time_before(1).as_second());
    let halted = "ready pods that it had before";
    assert_blocked(&build_objects(format!("1,{future},saving"), "web"), RemovalReason::Underutilized, halted);
    assert_removable(&build_objects(format!("1,{past},saving"), "web"), RemovalReason::Underutilized);
    assert_removable(&build_objects(format!("1,{past},saving"), "web"), RemovalReason::Drifted);
    // No further pod of the workload that has not recovered is evicted.
    assert_blocked(&build_objects(format!("2,{past},saving"), "broken"), RemovalReason::Underutilized, halted);
    // After a replacement, and in the format without a deadline, the node image may be at fault.
    for target in [format!("1,{past}"), "1".into()] {
        assert_removable(&build_objects(target.clone(), "web"), RemovalReason::Underutilized);
        assert_blocked(&build_objects(target, "web"), RemovalReason::Drifted, halted);
    }
}

#[test]
fn the_node_on_which_replacement_pods_failed_can_be_replaced_despite_other_ready_pods() {
    let pool = build_default_pool()
        .with(json!({"metadata": {"annotations": {"dovetail.sh/awaited-pods": "default/ReplicaSet/broken=1"}}}));
    assert_removable(
        &[pool, build_running_pod("web", "web", "a"), set_unready(build_running_pod("broken", "broken", "a"), NOW)],
        RemovalReason::Drifted,
    );
}

#[test]
fn a_replica_that_has_long_been_unready_does_not_block_evicting_the_others() {
    let build_pair = |since| {
        [build_running_pod("vault-1", "vault", "a"), set_unready(build_running_pod("vault-0", "vault", "b"), since)]
    };
    assert_blocked(&build_pair(get_time_before(1)), RemovalReason::Drifted, "1 of its 2 pods not ready");
    assert_removable(&build_pair(get_time_before(60)), RemovalReason::Drifted);

    // An OrderedReady StatefulSet would not recreate vault-1 while vault-0 is unready.
    let pods = build_pair(get_time_before(60)).map(|pod| set_owner(pod, "StatefulSet", "vault"));
    let set = build_object("apps/v1", "StatefulSet", "vault").with(json!({"spec": {"replicas": 2}}));
    assert_blocked(&[&pods[..], &[set]].concat(), RemovalReason::Drifted, "1 of its 2 pods not ready");
}

#[test]
fn a_rollout_past_its_progress_deadline_does_not_keep_a_node() {
    let build_objects = |status: &str, reason: &str| {
        let condition = json!({"type": "Progressing", "status": status, "reason": reason});
        let deployment = build_object("apps/v1", "Deployment", "web")
            .with(json!({"status": {"replicas": 2, "updatedReplicas": 1, "conditions": [condition]}}));
        let set = build_object("apps/v1", "ReplicaSet", "web")
            .with(json!({"metadata": {"ownerReferences": build_owner_refs("Deployment", "web")}}));
        [deployment, set, build_running_pod("web", "web", "a")]
    };
    assert_blocked(&build_objects("True", "ReplicaSetUpdated"), RemovalReason::Underutilized, "mid-rollout");
    assert_removable(&build_objects("False", "ProgressDeadlineExceeded"), RemovalReason::Underutilized);
}

#[test]
fn a_mountpoint_pod_does_not_keep_its_node() {
    let mut helper = build_running_pod("mp-abcde", "mountpoint", "a").with(json!({
        "metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/daemonset-pod": "true"}},
        "spec": {"nodeSelector": {HOSTNAME: "a"}, "restartPolicy": "OnFailure", "tolerations": [{"operator": "Exists"}]}}));
    helper["metadata"]["ownerReferences"] = Value::Null;
    assert!(is_consolidated(&[helper, build_running_pod("web", "web", "a")]));
}

#[test]
fn an_ephemeral_volume_does_not_pin_the_replacement_pod_to_the_node() {
    let [claim, mut volume] = build_bound_pvc("default", "web-scratch", &ZONES);
    volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"] =
        json!([{"matchExpressions": [require_in(HOSTNAME, &["a"])]}]);
    let template = json!({"spec": build_unbound_pvc("default", "", "local")["spec"]});
    let volumes = json!({"spec": {"volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": template}}]}});
    assert!(is_consolidated(&[
        claim,
        volume,
        build_storage_class("local", &[]),
        build_running_pod("web", "web", "a").with(volumes)
    ]));
}

#[test]
fn a_node_that_is_nominated_for_a_preempting_pod_is_not_empty() {
    let victim = build_running_pod("victim", "victim", "a").with(json!({"metadata": {"deletionTimestamp": NOW}}));
    let preemptor = build_pod("urgent", "urgent", &with_requests(500, 100))
        .with(json!({"status": {"phase": "Pending", "nominatedNodeName": "a"}}));
    assert_removable(std::slice::from_ref(&victim), RemovalReason::Empty);
    assert_blocked(&[victim, preemptor], RemovalReason::Empty, "nominated it for the pod default/urgent");
}

#[test]
fn a_drifted_node_is_cordoned_only_for_pods_that_will_end() {
    let is_cordoned = |restart_policy: &str, age_minutes: i64, budget: &str| {
        let broker = set_owner(build_running_pod("broker", "broker", "a"), "StrimziPodSet", "broker").with(json!({
            "metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}},
            "spec": {"restartPolicy": restart_policy}, "status": {"startTime": get_time_before(age_minutes)}}));
        let pool = build_default_pool().with(json!({"spec": {"disruption": {"budgets": [{"nodes": budget}]}}}));
        let snapshot = build_snapshot(&build_cluster(&[broker, pool]));
        let node = snapshot.get_node(&NodeId::Node("a".into())).unwrap();
        disruption::should_cordon(
            &snapshot,
            &CandidateEvaluator::new(&snapshot, TimerPolicy::Respect, NOW),
            node,
            RemovalReason::Drifted,
        )
    };
    assert!(is_cordoned("Never", 60, "1"));
    assert!(!is_cordoned("Always", 60, "1"));
    assert!(!is_cordoned("Never", 25 * 60, "1"));
    assert!(!is_cordoned("Never", 60, "0"));
}
