//! The chart beside a release of Karpenter, as `docs/karpenter.md` installs it.

use serde_json::{Value, json};

use super::chart::{REQUIRED_FLAGS, filter_by_kind, render_chart};
use crate::harness::{Sandbox, as_array, as_str, get_condition, run_command};

#[test]
fn a_shadow_release_is_granted_only_reads() {
    let objects = render_chart(json!({"shadow": true, "surge": true, "nodeGroups": {"args": ["--nodes=0:1:a"]}}));
    let bindings = filter_by_kind(&objects, "ClusterRoleBinding").chain(filter_by_kind(&objects, "RoleBinding"));
    let mut verbs = Vec::new();
    for reference in bindings.map(|binding| &binding["roleRef"]) {
        let role = filter_by_kind(&objects, as_str(&reference["kind"]))
            .find(|role| role["metadata"]["name"] == reference["name"]);
        verbs.extend(as_array(&role.unwrap()["rules"]).iter().flat_map(|rule| as_array(&rule["verbs"])).map(as_str));
    }
    verbs.sort();
    verbs.dedup();
    assert_eq!(verbs, ["get", "list", "watch"]);
}

#[test]
fn dovetail_keeps_its_service_account_after_karpenter_is_uninstalled_and_prunes_no_field() {
    let s = Sandbox::start();
    let build_helm = |arguments: &str| {
        let mut command = s.build_command("helm");
        command.args(arguments.split(' ')).args(["--namespace", "kube-system"]);
        command
    };
    let (chart, values) = (s.dir().join("karpenter"), s.dir().join("values.json"));
    std::fs::create_dir_all(chart.join("templates")).unwrap();
    std::fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: karpenter, version: 1.16.0}").unwrap();
    std::fs::write(
        chart.join("templates/account.yaml"),
        "{apiVersion: v1, kind: ServiceAccount, metadata: {name: karpenter}}",
    )
    .unwrap();
    let role = json!({"eks.amazonaws.com/role-arn": "arn:aws:iam::123456789012:role/karpenter"});
    std::fs::write(&values, json!({"serviceAccount": {"name": "karpenter", "annotations": role}}).to_string()).unwrap();
    run_command(&mut build_helm(&format!("install karpenter {}", chart.display())));

    let install = format!("install dovetail charts/dovetail {REQUIRED_FLAGS} -f {}", values.display());
    let error = String::from_utf8(build_helm(&install).output().unwrap().stderr).unwrap();
    assert!(error.contains("charts/beside-karpenter.yaml"), "{error}");
    run_command(&mut build_helm(&format!("{install} -f charts/beside-karpenter.yaml")));
    run_command(&mut build_helm("upgrade dovetail charts/dovetail --reuse-values --set shadow=false"));
    run_command(&mut build_helm("uninstall karpenter"));
    let pod = s.get("deployments", "kube-system/dovetail").unwrap()["spec"]["template"]["spec"].take();
    let account = s.get("serviceaccounts", &format!("kube-system/{}", as_str(&pod["serviceAccountName"]))).unwrap();
    assert_eq!(account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"], Value::Null);

    // The sandbox has Dovetail's CRDs. These fields simulate those of a newer Karpenter.
    s.apply_default_pool();
    let class_fields = json!({"futureOption": {"enabled": true}, "kubelet": {"futureKey": 1}});
    s.patch_object("ec2nodeclasses", "default", json!({"spec": class_fields}));
    s.patch_object("nodepools", "default", json!({"spec": {"disruption": {"futureKey": 1}}}));
    let mut command = s.build_command(crate::harness::DOVETAIL);
    command.arg("run").env("KUBECONFIG", s.create_kubeconfig("kube-system", "dovetail"));
    let _controller = s.spawn_controller(command);
    for (kind, paths) in
        [("ec2nodeclasses", &["futureOption", "kubelet.futureKey"][..]), ("nodepools", &["disruption.futureKey"])]
    {
        let object = s.wait_for_value("unknown fields to be reported", || {
            s.get(kind, "default").filter(|object| !get_condition(object, "FieldsHonoured").is_null())
        });
        for path in paths {
            assert!(
                as_str(&get_condition(&object, "FieldsHonoured")["message"]).contains(&format!("{path}:")),
                "{object}"
            );
            assert!(object["spec"].pointer(&format!("/{}", path.replace('.', "/"))).is_some(), "{path} was pruned");
        }
    }
}
