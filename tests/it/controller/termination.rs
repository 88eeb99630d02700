use serde_json::{Value, json};

use super::{
    apply_dedicated_pool, apply_unconsolidated_pool, build_pool_workload, list_claims, wait_for_event,
    wait_for_ready_claim,
};
use crate::harness::{Controller, Sandbox, as_array, as_str, get_condition, get_name, is_ready};

const TIMINGS: &str =
    "drain_minimum=0s,termination_poll=200ms,eviction_retry=300ms,collect=500ms,orphan_age=1s,crd_check=1s";

#[test]
fn instances_are_terminated_only_once_it_is_safe() {
    let s = Sandbox::start();
    apply_unconsolidated_pool(&s);
    let controller = s.start_controller(&[("DOVETAIL_TIMINGS", TIMINGS)]);
    std::thread::scope(|scope| {
        scope.spawn(|| check_drain_waits_for_pdbs_annotations_and_volumes(&s));
        scope.spawn(|| check_grace_period_overrides_pdb(&s));
        scope.spawn(|| check_restored_claim_keeps_node(&s));
        scope.spawn(|| check_orphan_garbage_collection(&s));
    });
    check_no_drain_during_crd_deletion(&s, &controller);
}

fn forbid_evictions(s: &Sandbox, app: &str) {
    s.create_object(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": app},
        "spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"app": app}}}}));
}

fn is_running(s: &Sandbox, instance: &str) -> bool {
    s.list_instances().iter().any(|running| instance.ends_with(as_str(&running["id"])))
}

fn is_pod_alive(s: &Sandbox, pod: &Value) -> bool {
    s.get("pods", get_name(pod)).is_some_and(|pod| pod["metadata"]["deletionTimestamp"].is_null())
}

/// Creates a pod without a controller, bound to `node` by `nodeName`, and waits until it is Ready.
fn create_bound_pod(s: &Sandbox, pod: &str, node: &str, annotations: Value, priority_class: Option<&str>) -> Value {
    s.create_object(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod, "annotations": annotations},
        "spec": {"nodeName": node, "priorityClassName": priority_class, "containers": [{"name": "app", "image": "app"}]}}));
    s.wait_for_value("the pod to run", || s.get("pods", pod).filter(is_ready))
}

fn check_drain_waits_for_pdbs_annotations_and_volumes(s: &Sandbox) {
    apply_dedicated_pool(s, "careful", json!({}));
    forbid_evictions(s, "careful");
    s.create_object(build_pool_workload("careful", 1));
    let pdb_pod = s.wait_for_ready_pods("careful", 1).remove(0);
    let claim = wait_for_ready_claim(s, "careful");
    let (node, instance) = (as_str(&claim["status"]["nodeName"]), as_str(&claim["status"]["providerID"]));
    let protected = create_bound_pod(s, "protected", node, json!({"karpenter.sh/do-not-disrupt": "true"}), None);
    let critical = create_bound_pod(s, "critical", node, json!({}), Some("system-cluster-critical"));
    s.create_object(
        json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": "disk"},
        "spec": {"attacher": "ebs.csi.aws.com", "nodeName": node, "source": {"persistentVolumeName": "disk"}}}),
    );

    s.delete_object("nodes", node);
    assert!(wait_for_event(s, "FailedDraining", node).contains("disruption budget"));
    let draining = s.get("nodes", node).unwrap();
    assert!(as_array(&draining["spec"]["taints"]).iter().any(|taint| taint["key"] == "karpenter.sh/disrupted"));
    assert_eq!(draining["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"], "karpenter");
    assert!(is_pod_alive(s, &pdb_pod));

    s.delete_object("poddisruptionbudgets", "careful");
    s.wait_until("the guarded pod to go", || s.get("pods", get_name(&pdb_pod)).is_none());
    s.assert_stable_for(1, "a protected pod holds up the later waves", || {
        is_pod_alive(s, &protected) && is_pod_alive(s, &critical)
    });
    s.patch_object("pods", "protected", json!({"metadata": {"annotations": null}}));
    wait_for_event(s, "AwaitingVolumeDetachment", node);
    assert!(s.get("pods", "critical").is_none() && is_running(s, instance));
    assert_eq!(get_condition(&s.get("nodeclaims", get_name(&claim)).unwrap(), "Drained")["status"], "True");

    s.delete_object("volumeattachments", "disk");
    s.wait_until("the claim to go", || s.get("nodeclaims", get_name(&claim)).is_none());
    assert!(s.get("nodes", node).is_none() && !is_running(s, instance));
    s.wait_for_ready_pods("careful", 1);
}

fn check_grace_period_overrides_pdb(s: &Sandbox) {
    apply_dedicated_pool(s, "hurried", json!({"terminationGracePeriod": "3s"}));
    forbid_evictions(s, "hurried");
    s.create_object(build_pool_workload("hurried", 1));
    let pod = s.wait_for_ready_pods("hurried", 1).remove(0);
    let claim = wait_for_ready_claim(s, "hurried");
    s.delete_object("nodeclaims", get_name(&claim));
    wait_for_event(s, "Disrupted", get_name(&pod));
    s.wait_until("the claim to go", || s.get("nodeclaims", get_name(&claim)).is_none());
    assert!(!is_running(s, as_str(&claim["status"]["providerID"])));
}

fn check_orphan_garbage_collection(s: &Sandbox) {
    let launch = |cluster: &str| {
        let tags = json!({"karpenter.sh/nodepool": "default", "karpenter.k8s.aws/ec2nodeclass": "default",
            "eks:eks-cluster-name": cluster, format!("kubernetes.io/cluster/{cluster}"): "owned"});
        s.launch_instance(json!({"instanceType": "m5.large", "tags": tags, "ageSeconds": 600, "neverJoin": true}))
    };
    let (foreign, orphan) = (launch("other"), launch("sandbox"));
    s.wait_until("the orphan to be terminated", || !is_running(s, &orphan));

    apply_dedicated_pool(s, "lost", json!({}));
    s.create_object(build_pool_workload("lost", 1));
    let pod = s.wait_for_ready_pods("lost", 1).remove(0);
    let claim = wait_for_ready_claim(s, "lost");
    let (node, instance) = (as_str(&claim["status"]["nodeName"]), as_str(&claim["status"]["providerID"]));
    s.patch_object("nodeclaims", get_name(&claim), json!({"metadata": {"finalizers": null}}));
    s.delete_object("nodeclaims", get_name(&claim));
    wait_for_event(s, "OrphanedNode", node);
    s.wait_until("Kubernetes to mark the Node", || {
        !s.get("nodes", node).unwrap()["metadata"]["deletionTimestamp"].is_null()
    });
    s.assert_stable_for(2, "a busy orphan stays, and is not replaced", || {
        is_running(s, instance) && is_pod_alive(s, &pod) && list_claims(s, "lost").is_empty()
    });
    s.delete_object("deployments", "lost");
    s.wait_until("the emptied orphan to go", || !is_running(s, instance) && s.get("nodes", node).is_none());
    assert!(is_running(s, &foreign));
}

fn check_restored_claim_keeps_node(s: &Sandbox) {
    apply_dedicated_pool(s, "restored", json!({}));
    s.create_object(build_pool_workload("restored", 1));
    let pod = s.wait_for_ready_pods("restored", 1).remove(0);
    let mut claim = wait_for_ready_claim(s, "restored");
    let status = claim["status"].take();
    let (node, instance) = (as_str(&status["nodeName"]), as_str(&status["providerID"]));
    s.patch_object("nodeclaims", get_name(&claim), json!({"metadata": {"finalizers": null}}));
    s.delete_object("nodeclaims", get_name(&claim));
    s.wait_until("Kubernetes to mark the Node", || {
        !s.get("nodes", node).unwrap()["metadata"]["deletionTimestamp"].is_null()
    });

    // Restore as a backup tool does: first the object, with a new uid, and then its status.
    let kept_fields = ["name", "labels", "annotations", "finalizers", "ownerReferences"];
    claim["metadata"].as_object_mut().unwrap().retain(|field, _| kept_fields.contains(&field.as_str()));
    s.create_object(claim.clone());
    s.patch_status("nodeclaims", get_name(&claim), json!({"status": status}));
    wait_for_event(s, "RestoredNodeClaim", node);
    s.assert_stable_for(2, "the node stays, and is not replaced", || {
        is_running(s, instance) && is_pod_alive(s, &pod) && list_claims(s, "restored").len() == 1
    });

    s.delete_object("nodeclaims", get_name(&claim));
    s.wait_until("the node to go with its claim", || !is_running(s, instance) && s.get("nodes", node).is_none());
}

fn check_no_drain_during_crd_deletion(s: &Sandbox, controller: &Controller) {
    let pod = s.wait_for_ready_pods("careful", 1).remove(0);
    let claim = wait_for_ready_claim(s, "careful");
    let instance = claim["status"]["providerID"].clone();
    s.delete_object("customresourcedefinitions", "nodepools.karpenter.sh");
    s.wait_until("the controller to stand down", || {
        controller.read_log().contains("nodepools.karpenter.sh is being deleted")
    });
    s.wait_until("the CRD to go", || s.get("customresourcedefinitions", "nodepools.karpenter.sh").is_none());
    s.assert_stable_for(1, "the pod and its instance stay", || {
        is_pod_alive(s, &pod) && is_running(s, as_str(&instance))
    });

    // Reapply the CRD, as a GitOps tool would.
    s.apply_yaml(include_str!("../../../crds/karpenter.sh_nodepools.yaml"));
    s.delete_object("nodeclaims", get_name(&claim));
    wait_for_event(s, "DrainRefused", get_name(&claim));
    s.apply_default_pool();
    s.wait_until("the controller to resume", || crate::harness::is_ready(&s.get("nodepools", "default").unwrap()));
    assert!(is_pod_alive(s, &pod) && is_running(s, as_str(&instance)));
}
