//! `dovetail doctor`, with the chart's ServiceAccount and the template's IAM policy.

use serde_json::{Value, json};

use crate::controller::{FAST_TIMINGS, apply_unconsolidated_pool, list_api_writes};
use crate::harness::{DOVETAIL, Sandbox, as_array, as_str};

/// Returns whether the command succeeded, and each check that did not pass as `status name subject`.
fn run_doctor(s: &Sandbox, arguments: &[&str]) -> (bool, Vec<String>) {
    let mut command = s.build_command(DOVETAIL);
    let output = command
        .args(["doctor", "-o", "json"])
        .args(arguments)
        .env("KUBECONFIG", s.get_controller_kubeconfig())
        .output()
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let problems = as_array(&report["checks"]).iter().filter(|check| check["status"] != "passed").map(|check| {
        assert!(!as_str(&check["fix"]).is_empty(), "{check}");
        ["status", "name", "subject"].map(|field| as_str(&check[field])).join(" ")
    });
    (output.status.success(), problems.collect())
}

fn start_sandbox() -> Sandbox {
    let s = Sandbox::with_flags(&["--audit"]);
    apply_unconsolidated_pool(&s);
    s.apply_yaml(include_str!("../../../../examples/spot.yaml"));
    s
}

#[test]
fn doctor_passes_a_valid_account_and_reports_each_fault_without_a_write() {
    let s = start_sandbox();
    assert_eq!(run_doctor(&s, &[]), (true, Vec::new()));

    let valid_world = s.get_cloud_state("/world");
    let full_subnets =
        Value::from_iter(valid_world["subnets"].as_object().unwrap().keys().map(|id| (id, json!({"addresses": 3}))));
    let independent_faults = json!({"deniedActions": ["ec2:TerminateInstances", "iam:CreateInstanceProfile"],
        "spotRoleMissing": true, "roles": {"KarpenterNodeRole-sandbox": false}, "spotVcpuQuota": 0,
        "subnets": full_subnets, "queuePolicyMissing": true,
        "eventRules": {"HealthEvents": {"disabled": true}}, "allowedInstanceTypes": ["t2.*"]});
    s.patch_world(independent_faults);
    let expected = [
        "failed subnets default",
        "failed access-entry default",
        "failed launch default",
        "failed quota spot spot",
        "failed spot-role AWSServiceRoleForEC2Spot",
        "failed permission ec2:TerminateInstances",
        "failed permission iam:CreateInstanceProfile",
        "failed queue sandbox",
        "failed event-rules sandbox",
    ];
    assert_eq!(run_doctor(&s, &[]), (false, expected.map(String::from).into()));
    s.patch_world(json!({"eventRules": null}));
    s.patch_world(valid_world);

    // A check that lacks its IAM permission has the status `unknown`, which does not fail the command.
    let denied = ["iam:SimulatePrincipalPolicy", "servicequotas:*", "events:*", "eks:DescribeAccessEntry"];
    s.patch_world(json!({"deniedActions": denied}));
    let (succeeded, problems) = run_doctor(&s, &[]);
    let names = Vec::from_iter(
        problems.iter().map(|problem| problem.strip_prefix("unknown ").unwrap().split(' ').next().unwrap()),
    );
    assert_eq!(
        (succeeded, names),
        (true, vec!["access-entry", "quota", "quota", "quota", "permission", "event-rules"])
    );

    s.patch_world(json!({"deniedActions": [], "hiddenImages": ["*"], "securityGroups": null}));
    s.run_kubectl(&["delete", "crd", "nodeclaims.karpenter.sh"]);
    s.inject_fault(json!({"action": "GetCallerIdentity", "error": "InvalidClientTokenId"}));
    let expected = [
        "failed crd nodeclaims.karpenter.sh",
        "failed security-groups default",
        "failed images default",
        "failed credentials us-east-1",
        "failed queue typo",
        "unknown launch default",
    ];
    assert_eq!(run_doctor(&s, &["--interruption-queue=typo"]), (false, expected.map(String::from).into()));

    assert_eq!(list_api_writes(&s), [""; 0]);
    assert_eq!(s.list_aws_writes(), [""; 0]);
}

#[test]
fn shadow_mode_reports_an_account_that_cannot_launch_and_a_launch_test_leaves_nothing() {
    let s = start_sandbox();
    s.patch_world(json!({"deniedActions": ["ec2:CreateFleet"]}));
    let shadow = s.start_controller_with(&["run", "--shadow"], &[]);
    s.wait_until("the account to be checked", || shadow.read_log().contains("checked the account"));
    let log = shadow.read_log();
    let errors = Vec::from_iter(log.lines().filter(|line| line.contains(r#""level":"ERROR""#)));
    assert!(errors.len() == 1 && errors[0].contains("ec2:CreateFleet"), "{errors:?}");
    assert_eq!(s.list_aws_writes(), [""; 0]);
    drop(shadow);

    s.patch_world(json!({"deniedActions": []}));
    let without_controller = run_doctor(&s, &["--launch-test", "--launch-timeout=1s"]);
    assert_eq!(without_controller, (false, vec!["failed launch-test default".into()]));
    let _controller = s.start_controller(&[FAST_TIMINGS]);
    assert_eq!(run_doctor(&s, &["--launch-test=default"]), (true, Vec::new()));
    assert_eq!((s.list_all_instances().len(), s.list_instances().len()), (1, 0));
    assert_eq!((s.list_objects("nodeclaims").len(), s.list_objects("nodes").len()), (0, 0));
}
