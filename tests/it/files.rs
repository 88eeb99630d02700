//! `dovetail plan` and `dovetail explain` on files, as a user runs them: no cluster and no AWS account.

use std::io::Write;
use std::process::{Command, Output, Stdio};

use serde_json::{Value, json};

const POOL: &str = include_str!("../../examples/default.yaml");

const WEB: &str = "\
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  replicas: 5
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: app
          resources:
            requests: {cpu: 500m, memory: 1G}
        - name: proxy
          resources:
            requests: {cpu: 500m, memory: 1G}
";

fn run_dovetail(arguments: &str, input: impl AsRef<[u8]>) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_dovetail"));
    command.args(arguments.split(' ')).args(["-f", "-"]).env_clear();
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
    child.wait_with_output().unwrap()
}

fn capture_stdout(arguments: &str, input: impl AsRef<[u8]>) -> String {
    let output = run_dovetail(arguments, input);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn run_plan(input: impl AsRef<[u8]>) -> Value {
    let mut plan: Value = serde_json::from_str(&capture_stdout("plan -o json", input)).unwrap();
    assert!(plan["planningSeconds"].take().as_f64().unwrap() >= 0.0);
    plan
}

fn list_planned_pods(plan: &Value) -> Vec<&str> {
    let launches = plan["launch"].as_array().unwrap().iter();
    let mut pods: Vec<_> =
        launches.flat_map(|launch| launch["pods"].as_array().unwrap()).map(|pod| pod.as_str().unwrap()).collect();
    pods.sort();
    pods
}

fn capture_error(input: &str) -> String {
    let output = run_dovetail("plan", input);
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]));
    String::from_utf8(output.stderr).unwrap().replace("dovetail: standard input:", "").trim_end().into()
}

fn join_documents(objects: &[Value]) -> String {
    objects.iter().map(|object| format!("---\n{object}\n")).collect()
}

fn build_workload(kind: &str, name: &str, mut spec: Value) -> Value {
    spec["template"]["spec"]["containers"] = json!([{"name": "app", "resources": {"requests": {"cpu": "1"}}}]);
    json!({"apiVersion": if kind == "Job" { "batch/v1" } else { "apps/v1" }, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

#[test]
fn manifest_encoding_and_syntax_variants_give_the_same_plan() {
    let clean = format!("{POOL}---\n{WEB}");
    let expected = run_plan(&clean);
    assert_eq!(list_planned_pods(&expected).len(), 5);
    let anchored = clean
        .replacen("requests: {", "requests: &small {", 1)
        .replace("requests: {cpu: 500m, memory: 1G}", "requests: {<<: *small}");
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let objects: Vec<Value> = serde_saphyr::from_multiple(&clean).unwrap();
    let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
    for (name, variant) in [
        ("CRLF", clean.replace('\n', "\r\n").into_bytes()),
        ("byte-order mark", format!("\u{feff}{clean}").into()),
        ("UTF-16", utf16),
        ("comments", clean.replace('\n', " # note\n").into()),
        ("Latin-1 comment", [b"# caf\xe9\n", clean.as_bytes()].concat()),
        ("anchors", anchored.into()),
        ("empty documents", format!("---\n---\n# Source: none.yaml\n---\n{clean}---\n...\n").into()),
        ("plain numbers", clean.replace("500m", "0.5").replace("1G", "1e9").into()),
        (
            "keys with no value",
            clean.replace("      containers:", "      nodeSelector:\n      volumes:\n      containers:").into(),
        ),
        (
            "other kinds",
            format!("{clean}---\napiVersion: v1\nkind: ConfigMap\nmetadata: {{name: x}}\ndata: {{a: 1}}\n").into(),
        ),
        ("repeated", format!("{clean}---\n{clean}").into()),
        ("JSON list", format!("{list:#}").into()),
        ("YAML list", serde_saphyr::to_string(&list).unwrap().into()),
    ] {
        assert_eq!(run_plan(variant), expected, "{name}");
    }
}

#[test]
fn an_invalid_file_is_reported_with_its_name_line_and_cause() {
    assert_eq!(
        capture_error(&WEB.replacen("1G", "1GB", 1)),
        "14: Deployment \"web\": spec.template.spec.containers[0].resources.requests.memory: \
         \"1GB\" is not a quantity, such as 500m, 2 or 1.5Gi"
    );
    assert!(capture_error(&WEB.replace("  replicas", "\treplicas")).starts_with("6: "));
    assert_eq!(
        capture_error(&WEB.replace("  name: web\n", "  labels: {}\n")),
        "3: Deployment: it has no metadata.name"
    );
    assert_eq!(
        capture_error(&WEB.replace("replicas: 5", "replicas: 2000000000")),
        "6: Deployment \"web\": the replicas and their volume claims add up to over the limit of 500000"
    );
}

#[test]
fn a_misspelt_field_of_a_pool_or_a_class_is_reported() {
    for (correct, misspelt, path) in [
        ("limits:", "limit:", "spec.limit"),
        ("requirements:", "requirments:", "spec.template.spec.requirments"),
        ("values: [amd64]", "value: [amd64]", "spec.template.spec.requirements.0.value"),
        ("amiSelectorTerms:", "amiSelectorTerm:", "spec.amiSelectorTerm"),
    ] {
        let line = POOL.lines().position(|line| line.contains(correct)).unwrap() + 1;
        let error = capture_error(&POOL.replacen(correct, misspelt, 1));
        assert!(
            error.starts_with(&format!("{line}: ")) && error.ends_with(&format!("unknown field {path}")),
            "{error}"
        );
    }
}

#[test]
fn workloads_expand_to_the_pods_that_they_would_create() {
    let disk = json!({"metadata": {"name": "data"}, "spec": {"storageClassName": "fast"}});
    let plan = run_plan(join_documents(&[
        build_workload("Deployment", "db", json!({})),
        build_workload("Deployment", "off", json!({"replicas": 0})),
        build_workload("StatefulSet", "db", json!({"replicas": 2, "volumeClaimTemplates": [disk]})),
        build_workload("Job", "import", json!({"parallelism": 5, "completions": 2})),
        build_workload("Job", "later", json!({"suspend": true})),
        build_workload("DaemonSet", "agent", json!({})),
    ]));
    assert_eq!(
        list_planned_pods(&plan),
        ["db-0", "db-1", "db-2", "import-0", "import-1"].map(|name| format!("default/{name}"))
    );
    let assumptions = plan["assumptions"].to_string();
    assert!(
        ["NodePool", "EC2NodeClass", "StorageClass"]
            .iter()
            .all(|kind| assumptions.contains(&format!("No {kind} given"))),
        "{assumptions}"
    );
}

#[test]
fn a_dump_of_a_cluster_does_not_count_a_pod_twice() {
    let owner = |kind: &str, name: &str| json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": "1", "controller": true}]);
    let mut replica_set = build_workload("ReplicaSet", "web-5d9", json!({"replicas": 2}));
    replica_set["metadata"]["ownerReferences"] = owner("Deployment", "web");
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": replica_set["spec"]["template"]["spec"], "metadata":
        {"name": "web-5d9-x", "labels": {"pod-template-hash": "5d9"}, "ownerReferences": owner("ReplicaSet", "web-5d9")}});
    let plan =
        run_plan(join_documents(&[build_workload("Deployment", "web", json!({"replicas": 2})), replica_set, pod]));
    assert_eq!(list_planned_pods(&plan), ["default/web-0", "default/web-5d9-x"]);
}

#[test]
fn a_pool_in_another_region_uses_the_built_in_prices_and_reports_the_assumption() {
    let zonal = POOL.replace(
        "requirements:\n",
        "requirements:\n        - {key: topology.kubernetes.io/zone, operator: In, values: [eu-north-1b]}\n",
    );
    let plan = run_plan(format!("{zonal}---\n{WEB}"));
    assert_eq!(plan["launch"][0]["zone"], "eu-north-1b");
    assert!(plan["assumptions"][0].as_str().unwrap().contains("us-east-1's types and prices"));
}

#[test]
fn the_default_output_is_a_table_with_utilization_bars_and_the_cost() {
    let (table, plan) = (capture_stdout("plan", WEB), run_plan(WEB));
    let hourly = plan["hourlyCost"]["after"].as_f64().unwrap();
    assert!(table.contains(plan["launch"][0]["instanceType"].as_str().unwrap()) && table.contains("███"), "{table}");
    assert!(table.ends_with(&format!("Cost: ${hourly:.2} an hour, ${:.0} a month\n", hourly * 730.0)), "{table}");
    assert!(capture_stdout("plan -n shop -o yaml", WEB).contains("- shop/web-0\n"));
    assert!(capture_stdout("plan", "").starts_with("Nothing to do: found no Pod"));
}

#[test]
fn explain_reports_each_pools_failed_predicate_with_its_values() {
    let small = POOL.replace("requirements:\n", "requirements:\n        - {key: node.kubernetes.io/instance-type, operator: In, values: [m5.large, r5.large]}\n");
    let tainted = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": "gpu"}, "spec": {"template": {"spec": {
        "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
        "requirements": [], "taints": [{"key": "gpu", "effect": "NoSchedule"}]}}}});
    let input = format!("{small}{}---\n{}", join_documents(&[tainted]), WEB.replace("1G", "16Gi"));
    assert_eq!(
        capture_stdout("explain pod web", &input),
        "default/web-0 gets no node. The nearest miss comes first:\n  \
         NodePool default: needs 32Gi of memory; the largest type allowed, r5.large, has 14.1Gi after DaemonSets\n  \
         NodePool gpu: does not tolerate the taint gpu:NoSchedule\n"
    );
    let wrong_namespace = run_dovetail("explain pod shop/web-1", &input);
    assert!(String::from_utf8_lossy(&wrong_namespace.stderr).contains("did you mean default/web-1?"));
}

#[test]
fn control_characters_from_a_manifest_are_not_printed() {
    let hostile = WEB.replace("name: web", r#"name: "web\e[2J\u009b""#);
    let (unschedulable, error) =
        (capture_stdout("plan", hostile.replace("500m", "9000")), capture_error(&hostile.replace("1G", r#""\e[2J""#)));
    for text in [unschedulable, error] {
        assert!(text.contains("[2J") && !text.contains(['\u{1b}', '\u{9b}']), "{text:?}");
    }
}

#[test]
fn old_manifests_plan_like_their_conversion_and_convert_reports_the_changes() {
    let old = include_str!("controller/v1beta1.yaml");
    let annotated = WEB.replace("labels: {app: web}", "annotations: {karpenter.sh/do-not-evict: \"true\"}");
    let output = run_dovetail("convert", format!("{old}---\n{annotated}"));
    let (converted, notes) = (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap());
    for change in [
        "NodePool old: expiry is now a deadline",
        "the copy old-observability",
        "httpPutResponseHopLimit",
        "do-not-evict",
    ] {
        assert!(notes.contains(change), "{notes}");
    }
    assert!(converted.contains("karpenter.sh/do-not-disrupt") && !converted.contains("v1beta1"));
    assert_eq!(run_plan(&converted)["launch"], run_plan(format!("{old}---\n{WEB}"))["launch"]);
    assert_eq!(capture_stdout("convert", &converted), converted);
    let failure = run_dovetail("convert", old.replace("consolidateAfter", "consolidateAftre"));
    assert!(String::from_utf8(failure.stderr).unwrap().contains("unknown field spec.disruption.consolidateAftre"));
}
