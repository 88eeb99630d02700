//! kubectl, `plan`, `explain` and `status` against a running cluster.

use dovetail::sandbox::process::Process;
use serde_json::{Value, json};

use crate::harness::{DOVETAIL, Sandbox, as_array, as_str, get_name, is_ready, run_command};

#[test]
fn the_commands_read_a_cluster_and_write_nothing() {
    let s = Sandbox::with_flags(&["--audit"]);
    s.run_kubectl(&["create", "serviceaccount", "reader"]);
    s.run_kubectl(&["create", "serviceaccount", "stranger"]);
    s.create_object(
        json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "reader"},
        "rules": [{"apiGroups": ["*"], "resources": ["*"], "verbs": ["list", "watch"]}]}),
    );
    s.run_kubectl(&[
        "create",
        "clusterrolebinding",
        "reader",
        "--clusterrole=reader",
        "--serviceaccount=default:reader",
    ]);
    s.run_kubectl(&["delete", "crd", "nodeclasses.eks.amazonaws.com"]);
    let build_dovetail = |account: &str, arguments: &str| {
        let mut command = s.build_command(DOVETAIL);
        command.args(arguments.split(' ')).env_remove("KUBECONFIG");
        command.args(["--context", "sandbox", "--kubeconfig"]).arg(s.create_kubeconfig("default", account));
        command
    };
    let run_dovetail = |arguments: &str| run_command(&mut build_dovetail("reader", arguments));
    let run_json =
        |arguments: &str| serde_json::from_str::<Value>(&run_dovetail(&format!("{arguments} -o json"))).unwrap();

    // Before any controller runs, the plan shows what a controller would launch.
    s.run_kubectl(&["apply", "-f", "examples/default.yaml", "-f", "examples/deployment.yaml"]);
    s.create_deployment("huge", 1, "900", "1Gi");
    let plan = s.wait_for_value("a plan for every pod", || {
        let plan = run_json("plan");
        let planned: usize = as_array(&plan["launch"]).iter().map(|launch| as_array(&launch["pods"]).len()).sum();
        (planned == 6 && as_array(&plan["unschedulable"]).len() == 1).then_some(plan)
    });
    assert!(run_dovetail("explain pod huge").contains("NodePool default: needs 900 of cpu; the largest type allowed"));
    assert_eq!(run_json("plan -n kube-system")["unschedulable"], json!([]));

    let status_log = s.dir().join("status.log");
    let _watch = Process::spawn(&mut build_dovetail("reader", "status --watch"), &status_log).unwrap();
    let wait_for_output =
        |expected: &str| s.wait_until(expected, || std::fs::read_to_string(&status_log).unwrap().contains(expected));
    wait_for_output("0 nodes with 0 pods");
    let _controller = s.start_controller(&[]);
    s.wait_for_ready_pods("web", 6);
    let claims = s.wait_for_value("ready claims", || {
        Some(s.list_objects("nodeclaims")).filter(|claims| claims.iter().all(is_ready))
    });
    wait_for_output("with 6 pods");

    let listed = s.run_kubectl(&["get", "nodeclaims"]);
    let rows: Vec<Vec<_>> = listed.lines().map(|line| line.split_whitespace().collect()).collect();
    let (claim, label) = (&claims[0], |key: &str| as_str(&claims[0]["metadata"]["labels"][key]));
    let (instance_type, zone) = (label("node.kubernetes.io/instance-type"), label("topology.kubernetes.io/zone"));
    assert_eq!(rows[0], ["NAME", "TYPE", "CAPACITY", "ZONE", "NODE", "READY", "AGE"]);
    assert_eq!(
        rows[1][..6],
        [get_name(claim), instance_type, "on-demand", zone, as_str(&claim["status"]["nodeName"]), "True"]
    );

    let status = run_json("status -L kubernetes.io/arch");
    assert_eq!(as_array(&status["nodes"]).len(), claims.len());
    assert_eq!(status["total"]["cpuMillis"]["requested"], 6000);
    let [cost, planned] =
        [&status["total"]["hourlyCost"], &plan["hourlyCost"]["after"]].map(|cost| cost.as_f64().unwrap());
    assert!((cost - planned).abs() < 1e-6, "{cost} was planned as {planned}");
    assert_eq!((&status["pools"][0]["status"], &status["pendingPods"]), (&json!("Ready"), &json!(1)));
    assert_eq!(status["nodes"][0]["labels"], json!({"kubernetes.io/arch": "amd64"}));
    let table = run_dovetail("status --pool default --sort-by cost");
    assert!(
        [instance_type, "███", "No node for 1 pod:\n  default/huge-"].iter().all(|part| table.contains(part)),
        "{table}"
    );
    assert_eq!(run_json("plan")["launch"], json!([]));

    s.scale_deployment("web", 2);
    wait_for_output("with 2 pods");
    let denied = build_dovetail("stranger", "status").output().unwrap();
    assert!(!denied.status.success() && String::from_utf8_lossy(&denied.stderr).contains("cannot list resource"));
    let writes = std::fs::read_to_string(s.dir().join("audit.log")).unwrap();
    assert!(!writes.contains(r#""username":"system:serviceaccount:default:reader""#));
}
