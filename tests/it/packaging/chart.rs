//! The Helm chart, rendered and on the real control plane.

use std::process::Command;

use dovetail::sandbox::process::Port;
use dovetail::sandbox::rest::RestClient;
use dovetail::sandbox::tools;
use serde_json::{Value, json};

use crate::harness::{DOVETAIL, ROOT, Sandbox, as_array, as_str, get_name, run_command};

pub(super) const REQUIRED_FLAGS: &str =
    "--set settings.clusterName=sandbox,controller.image.repository=registry.example/dovetail";
const CRDS: &str = "customresourcedefinitions";
const VERSION_ANNOTATION: &str = "dovetail.sh/chart-version";

/// Runs helm without a cluster. Returns its stdout, or on failure its stdout and stderr.
fn run_helm_offline(arguments: &str, values: &Value) -> Result<String, String> {
    let home = tempfile::tempdir().unwrap();
    let file = home.path().join("values.json");
    std::fs::write(&file, values.to_string()).unwrap();
    let mut helm = Command::new(tools::ensure_pinned_tools().unwrap().join("helm"));
    helm.env_clear().env("HOME", home.path()).current_dir(ROOT).args(arguments.split(' ')).arg("charts/dovetail");
    let output = helm.args(["--namespace", "karpenter", "--values"]).arg(file).output().unwrap();
    let decode = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(decode(output.stdout))
    } else {
        Err(decode(output.stdout) + &decode(output.stderr))
    }
}

fn with_required(mut values: Value) -> Value {
    values["settings"]["clusterName"] = "prod".into();
    values["controller"]["image"]["repository"] = "registry.example/dovetail".into();
    values
}

pub(super) fn render_chart(values: Value) -> Vec<Value> {
    serde_saphyr::from_multiple(&run_helm_offline("template dovetail", &with_required(values)).unwrap()).unwrap()
}

pub(super) fn filter_by_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}

fn list_env_variables(deployment: &Value) -> impl Iterator<Item = (&str, &str)> {
    let listed = as_array(&deployment["spec"]["template"]["spec"]["containers"][0]["env"]);
    listed.iter().map(|variable| (as_str(&variable["name"]), as_str(&variable["value"])))
}

#[test]
fn by_default_two_unprivileged_replicas_run_and_no_tool_may_prune_a_crd() {
    run_helm_offline("lint --strict", &with_required(json!({}))).unwrap();
    let objects = render_chart(json!({}));
    let spec = &filter_by_kind(&objects, "Deployment").next().unwrap()["spec"];
    let security_context = &spec["template"]["spec"]["containers"][0]["securityContext"];
    assert_eq!(spec["replicas"], 2);
    assert!(security_context["runAsNonRoot"] == true && security_context["readOnlyRootFilesystem"] == true);
    assert_eq!(filter_by_kind(&objects, "PodDisruptionBudget").count(), 1);
    assert_eq!(
        filter_by_kind(&objects, "CustomResourceDefinition").count(),
        dovetail::api::schema::generate_crds().len()
    );
    for crd in filter_by_kind(&objects, "CustomResourceDefinition") {
        let annotations = &crd["metadata"]["annotations"];
        assert_eq!(annotations["helm.sh/resource-policy"], "keep");
        assert_eq!(annotations["argocd.argoproj.io/sync-options"], "Prune=false,Delete=false");
        assert_eq!(annotations["kustomize.toolkit.fluxcd.io/prune"], "disabled");
    }
    let with_karpenter =
        run_helm_offline("template dovetail --api-versions karpenter.sh/v1/NodePool", &with_required(json!({})));
    assert!(!with_karpenter.unwrap().contains("  name: nodepools.karpenter.sh"));
}

#[test]
fn a_karpenter_values_file_is_compatible() {
    let role = json!({"eks.amazonaws.com/role-arn": "arn:aws:iam::123456789012:role/karpenter"});
    let objects = render_chart(json!({
        "serviceAccount": {"annotations": role}, "serviceMonitor": {"enabled": true}, "dnsPolicy": "Default",
        "podDisruptionBudget": {"name": "karpenter"}, "terminationGracePeriodSeconds": 0,
        "settings": {"interruptionQueue": "{{ .Release.Namespace }}-queue", "vmMemoryOverheadPercent": 0,
            "reservedENIs": 1, "featureGates": {"spotToSpotConsolidation": true, "drift": true}},
        "controller": {"env": [{"name": "LOG_LEVEL", "value": "debug"}], "resources": {"limits": {"memory": "1Gi"}}},
    }));
    let find_object = |kind| filter_by_kind(&objects, kind).next().unwrap();
    let get_env = |expected| {
        list_env_variables(find_object("Deployment"))
            .filter(|(name, _)| *name == expected)
            .map(|(_, value)| value)
            .collect::<Vec<_>>()
    };
    assert_eq!(get_env("INTERRUPTION_QUEUE"), ["karpenter-queue"]);
    assert_eq!(
        [get_env("VM_MEMORY_OVERHEAD_PERCENT"), get_env("RESERVED_ENIS"), get_env("LOG_LEVEL")],
        [["0"], ["1"], ["debug"]]
    );
    assert!(get_env("FEATURE_GATES")[0].contains("SpotToSpotConsolidation=true"));
    assert_eq!(find_object("Deployment")["spec"]["template"]["spec"]["terminationGracePeriodSeconds"], 0);
    assert_eq!(find_object("ServiceAccount")["metadata"]["annotations"], role);
    assert_eq!(get_name(find_object("PodDisruptionBudget")), "dovetail");
    assert_eq!(
        find_object("Service")["metadata"]["labels"][as_str(&find_object("ServiceMonitor")["spec"]["jobLabel"])],
        "karpenter"
    );
}

#[test]
fn node_groups_need_no_cluster_name_and_pods_are_patched_only_on_request() {
    let flag = "--node-group-auto-discovery=asg:tag=a,b=c";
    let values = json!({"nodeGroups": {"args": [flag]}, "controller": {"image": {"repository": "dovetail"}}});
    let objects: Vec<Value> =
        serde_saphyr::from_multiple(&run_helm_offline("template dovetail", &values).unwrap()).unwrap();
    let pod = &filter_by_kind(&objects, "Deployment").next().unwrap()["spec"]["template"];
    assert_eq!(pod["spec"]["containers"][0]["args"], json!(["run", flag]));
    assert_eq!(pod["metadata"]["labels"]["dovetail.sh/controller"], "true");
    let patches_pods = |objects: &[Value]| {
        let mut rules = filter_by_kind(objects, "ClusterRole").flat_map(|role| as_array(&role["rules"]));
        rules.any(|rule| {
            as_array(&rule["resources"]).contains(&json!("pods")) && as_array(&rule["verbs"]).contains(&json!("patch"))
        })
    };
    assert!(!patches_pods(&objects) && patches_pods(&render_chart(json!({"surge": true}))));
}

#[test]
fn invalid_values_are_rejected_by_name() {
    let image =
        |repository| json!({"settings": {"clusterName": "a"}, "controller": {"image": {"repository": repository}}});
    for (values, expected) in [
        (image("public.ecr.aws/karpenter/controller"), "Karpenter's image"),
        (image("mirror.example/karpenter"), "Karpenter's image"),
        (image(""), "Set controller.image.repository"),
        (json!({"controller": {"image": {"repository": "dovetail"}}}), "Set settings.clusterName"),
        (with_required(json!({"settings": {"interuptionQueue": "a"}})), "interuptionQueue"),
        (with_required(json!({"settings": {"batchMaxDuration": "10"}})), "batchMaxDuration"),
    ] {
        let error = run_helm_offline("template dovetail", &values).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_release_provisions_a_node_and_keeps_nodes_and_crds_on_uninstall() {
    let s = Sandbox::start();
    let helm = |arguments: &str| {
        run_command(s.build_command("helm").args(arguments.split(' ')).args(["--namespace", "autoscaler"]))
    };
    let crd = |name| s.get(CRDS, name).unwrap();
    // Some CRDs already exist, as if from another autoscaler, and the release installs the rest.
    let (foreign_crd, owned_crd, newer_crd) =
        ("nodepools.karpenter.sh", "nodeclaims.karpenter.sh", "nodeoverlays.karpenter.sh");
    s.run_kubectl(&["delete", "crd", owned_crd, newer_crd]);
    let untouched = crd(foreign_crd);
    helm(&format!(
        "install dovetail charts/dovetail --create-namespace {REQUIRED_FLAGS},settings.interruptionQueue=sandbox"
    ));
    s.run_kubectl(&["wait", "--for=condition=Established", "crd", owned_crd]);

    let deployment = s.get("deployments", "autoscaler/dovetail").unwrap();
    let (pod, probes) = (&deployment["spec"]["template"]["spec"], Port::reserve().unwrap());
    let mut command = s.build_command(DOVETAIL);
    for sandbox_variable in ["CLUSTER_NAME", "INTERRUPTION_QUEUE", "SYSTEM_NAMESPACE", "LEADER_ELECTION_NAMESPACE"] {
        command.env_remove(sandbox_variable);
    }
    command.args(as_array(&pod["containers"][0]["args"]).iter().map(as_str)).envs(list_env_variables(&deployment));
    command.env("KUBECONFIG", s.create_kubeconfig("autoscaler", as_str(&pod["serviceAccountName"])));
    command.env("METRICS_PORT", "0").env("HEALTH_PROBE_PORT", probes.number.to_string());
    let mut controller = s.spawn_controller(command);
    let kubelet = s.block_on(async { RestClient::from_url(&format!("http://127.0.0.1:{}", probes.number)) }).unwrap();
    for probe in ["livenessProbe", "readinessProbe"] {
        let request =
            || http::Request::get(as_str(&pod["containers"][0][probe]["httpGet"]["path"])).body(Vec::new()).unwrap();
        s.wait_until(probe, || s.block_on(kubelet.0.request_text(request())).is_ok());
    }
    s.apply_default_pool();
    s.create_deployment("web", 3, "1", "1Gi");
    s.wait_for_ready_pods("web", 3);
    assert!(s.get("leases", "autoscaler/karpenter-leader-election").is_some());

    // An upgrade updates the release's own CRDs, but not one that a newer chart has written.
    for (name, version) in [(owned_crd, "0.0.1"), (newer_crd, "99.0.0")] {
        let mut written = crd(name);
        written["metadata"] = json!({"name": name, "labels": written["metadata"]["labels"], "annotations": written["metadata"]["annotations"]});
        written["metadata"]["annotations"][VERSION_ANNOTATION] = version.into();
        let file = s.dir().join("crd.json");
        std::fs::write(&file, written.to_string()).unwrap();
        s.run_kubectl(&["apply", "--server-side", "--field-manager=helm", "-f", file.to_str().unwrap()]);
    }
    helm("upgrade dovetail charts/dovetail --reuse-values --set logLevel=debug");
    assert!(
        list_env_variables(&s.get("deployments", "autoscaler/dovetail").unwrap())
            .any(|variable| variable == ("LOG_LEVEL", "debug"))
    );
    assert_eq!(crd(owned_crd)["metadata"]["annotations"][VERSION_ANNOTATION], env!("CARGO_PKG_VERSION"));
    assert_eq!(crd(newer_crd)["metadata"]["annotations"][VERSION_ANNOTATION], "99.0.0");

    // The controller keeps running briefly after its RBAC objects are deleted, as its pod would.
    let (nodes, instances) = (s.list_objects("nodes").len(), s.list_instances().len());
    controller.expect_rbac_denials();
    helm("uninstall dovetail");
    controller.send_signal(crate::harness::Signal::TERM);
    assert!(controller.wait_for_exit().success());
    assert!(s.get("deployments", "autoscaler/dovetail").is_none());
    assert_eq!(crd(foreign_crd), untouched);
    let kept = [
        vec![crd(owned_crd), crd(newer_crd)],
        s.list_objects("nodeclaims"),
        s.list_objects("nodepools"),
        s.list_objects("nodes"),
    ]
    .concat();
    assert!(kept.iter().all(|object| object["metadata"]["deletionTimestamp"].is_null()));
    assert_eq!((s.list_objects("nodes").len(), s.list_instances().len()), (nodes, instances));
}
