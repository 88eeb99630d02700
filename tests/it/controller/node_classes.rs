use serde_json::{Value, json};

use super::{FAST_TIMINGS, apply_unconsolidated_pool, list_claims, wait_for_ready_claim};
use crate::harness::{
    DOVETAIL, ROOT, Sandbox, as_array, as_str, build_deployment, get_condition, get_name, is_ready, run_command,
};
use crate::planning::objects::{JsonMerge, require_in, with_node_affinity};

fn build_workload(pool: &str) -> Value {
    let spec = json!({"nodeSelector": {"karpenter.sh/nodepool": pool}, "tolerations": [{"operator": "Exists", "effect": "NoSchedule"}]});
    build_deployment(pool, 1, "500m", "1Gi").with(json!({"spec": {"template": {"spec": spec}}}))
}

fn find_instance(s: &Sandbox, pool: &str) -> Value {
    s.list_instances().into_iter().find(|instance| instance["tags"]["karpenter.sh/nodepool"] == pool).unwrap()
}

fn get_disks(instance: &Value) -> &[Value] {
    as_array(&instance["template"]["data"]["BlockDeviceMapping"])
}

#[test]
fn every_example_provisions_a_node_and_an_invalid_pool_is_rejected_by_field() {
    let s = Sandbox::start();
    let _controller = s.start_controller(&[]);
    s.run_kubectl(&["apply", "-f", "examples"]);
    let pools = s.list_objects("nodepools");
    assert_eq!(pools.len(), 6);
    pools.iter().for_each(|pool| drop(s.create_object(build_workload(get_name(pool)))));
    pools.iter().for_each(|pool| drop(s.wait_for_ready_pods(get_name(pool), 1)));
    let headings = s.run_kubectl(&["get", "nodeclaims"]);
    assert!(headings.split_whitespace().take(7).eq(["NAME", "TYPE", "CAPACITY", "ZONE", "NODE", "READY", "AGE"]));

    let labels = &wait_for_ready_claim(&s, "auto-mode")["metadata"]["labels"];
    assert!(["2", "4", "8"].contains(&as_str(&labels["eks.amazonaws.com/instance-cpu"])));
    assert!(["m", "c"].contains(&as_str(&labels["eks.amazonaws.com/instance-category"])));
    let instance = find_instance(&s, "auto-mode");
    assert_eq!(instance["capacityType"], "spot");
    let disk = &get_disks(&instance)[1]["Ebs"];
    let key = "arn:aws:kms:us-east-1:123456789012:alias/nodes";
    assert_eq!(
        ["VolumeSize", "Iops", "Throughput", "KmsKeyId"].map(|field| as_str(&disk[field])),
        ["100", "6000", "250", key]
    );

    let example = include_str!("../../../examples/default.yaml");
    let error = s.try_apply_yaml(&example.replace("operator: Gt", "operator: Above")).unwrap_err();
    assert!(error.contains("spec.template.spec.requirements[3].operator"), "{error}");
}

#[test]
fn a_misconfigured_class_reports_the_cause_and_stops_launching() {
    let s = Sandbox::start();
    let timings = format!("{},joining=2s", FAST_TIMINGS.1);
    let _controller = s.start_controller(&[(FAST_TIMINGS.0, &timings)]);
    let wait_for_status = |kind: &str, object: &str, substrings: &[&str]| {
        s.wait_until(&format!("{object} to say {substrings:?}"), || {
            let status = s.get(kind, object).unwrap()["status"]["conditions"].to_string();
            substrings.iter().all(|substring| status.contains(substring))
        });
    };
    s.patch_world(json!({"deniedKmsKeys": ["*alias/nodes"]}));
    s.apply_yaml(include_str!("../../../examples/auto-mode.yaml"));
    s.create_object(build_workload("auto-mode"));
    wait_for_status("nodeclasses", "auto-mode", &["alias/nodes", "kms:CreateGrant", "controller's role"]);
    s.assert_stable_for(10, "it backs off", || s.list_all_instances().len() <= 3);
    s.delete_object("deployments", "auto-mode");

    apply_unconsolidated_pool(&s);
    let patch_class = |spec: Value| s.patch_object("ec2nodeclasses", "default", json!({"spec": spec}));
    let set_requirement = |requirement: Value| {
        s.patch_object("nodepools", "default", json!({"spec": {"template": {"spec": {"requirements": [requirement]}}}}))
    };
    patch_class(json!({"userData": "#!/bin/sh\n".repeat(2000)}));
    wait_for_status("ec2nodeclasses", "default", &["16384"]);
    patch_class(json!({"userData": null}));
    set_requirement(require_in("karpenter.k8s.aws/instance-family", &["z9"]));
    wait_for_status("nodepools", "default", &["instance-family", "z9"]);

    s.create_object(build_workload("default"));
    let failures = [
        (json!({"onDemandVcpuQuota": 0}), "on-demand", "vCPU quota"),
        (json!({"onDemandVcpuQuota": null, "spotRoleMissing": true}), "spot", "create-service-linked-role"),
    ];
    for (world, capacity_type, fix) in failures {
        s.patch_world(world);
        set_requirement(require_in("karpenter.sh/capacity-type", &[capacity_type]));
        wait_for_status("ec2nodeclasses", "default", &[fix]);
    }
    assert!(s.list_calls("CreateFleet").len() < 12);
}

#[test]
fn a_node_role_without_an_access_entry_is_reported() {
    let s = Sandbox::start();
    s.patch_world(json!({"roles": {"KarpenterNodeRole-sandbox": false}}));
    apply_unconsolidated_pool(&s);
    let _controller = s.start_controller(&[("DOVETAIL_TIMINGS", "joining=2s")]);
    s.create_deployment("web", 1, "1", "1Gi");
    s.wait_until("the class to name the role", || {
        let class = s.get("ec2nodeclasses", "default").unwrap();
        as_str(&get_condition(&class, "LaunchesHealthy")["message"])
            .contains("KarpenterNodeRole-sandbox has no access entry")
    });
}

#[test]
fn converted_manifests_provision_the_nodes_that_the_originals_specify() {
    let s = Sandbox::start();
    s.patch_world(json!({"images": {"ami-0123456789abcdef0": {"name": "bottlerocket-custom"}}}));
    let old_manifest = format!("{ROOT}/tests/it/controller/v1beta1.yaml");
    s.apply_yaml(&run_command(s.build_command(DOVETAIL).args(["convert", "-f", &old_manifest])));
    let _controller = s.start_controller(&[]);
    let toleration = json!({"tolerations": [{"key": "role", "value": "observability"}]});
    let spec = with_node_affinity(&[require_in("role", &["observability"])]).with(toleration);
    s.create_object(
        build_deployment("metrics", 1, "3500m", "24Gi").with(json!({"spec": {"template": {"spec": spec}}})),
    );
    let metrics = s.wait_for_ready_pods("metrics", 1).remove(0);
    s.create_deployment("web", 2, "100m", "100Mi");
    assert!(s.wait_for_ready_pods("web", 2).iter().all(|pod| pod["spec"]["nodeName"] != metrics["spec"]["nodeName"]));
    let claim = wait_for_ready_claim(&s, "observability");
    assert_eq!(claim["status"]["nodeName"], metrics["spec"]["nodeName"]);
    assert!(super::get_instance_type(&claim).starts_with('r') && super::get_instance_type(&claim).ends_with(".xlarge"));

    let claim = list_claims(&s, "old").into_iter().find(is_ready).unwrap();
    assert_eq!((as_str(&claim["spec"]["expireAfter"]), as_str(&claim["status"]["capacity"]["pods"])), ("10m", "20"));
    let instance = find_instance(&s, "old");
    assert_eq!(instance["image"], "ami-0123456789abcdef0");
    assert!(get_disks(&instance).iter().map(|disk| &disk["Ebs"]["Encrypted"]).eq(["true", "true"].iter()));
    let settings = &super::user_data::parse_with_python("toml", as_str(&instance["template"]["userData"]))["settings"];
    assert_eq!(settings["kernel"], json!({"lockdown": "integrity", "sysctl": {"net.core.somaxconn": "4096"}}));
    assert_eq!(settings["host-containers"], json!({"admin": {"enabled": false}}));
}
