//! Each family's user data, read back by Python's parsers and by a real shell.

use dovetail::api::Ec2NodeClass;
use dovetail::bootstrap::{ClusterConfig, NodeParams, render_user_data};
use serde_json::{Value, json};

use crate::harness::python::build_python_command;
use crate::harness::{as_str, run_command};
use crate::planning::objects::{JsonMerge, build_node_class};

const SPECIAL_CHARACTERS: &str = "a 'b' \"c\" $(touch d) `e`\n--//\n--//--\n[f]\n\\g: #h";

const PARSERS: &str = r#"
import email, json, sys, tomllib, yaml
def mime(text):
    message = email.message_from_string(text)
    assert not message.defects
    return [part.get_payload(decode=True).decode() for part in message.get_payload()]
print(json.dumps({"toml": tomllib.loads, "yaml": yaml.safe_load, "mime": mime}[sys.argv[1]](sys.argv[2])))
"#;

pub fn parse_with_python(format: &str, text: &str) -> Value {
    serde_json::from_str(&run_command(build_python_command().args(["-c", PARSERS, format, text]))).unwrap()
}

/// Renders the user data of `family` with `SPECIAL_CHARACTERS` as the cluster name.
fn render_with_special_characters(family: &str, custom_data: &str) -> String {
    let class = build_node_class().with(json!({"spec": {"amiFamily": family, "userData": custom_data}}));
    let class: Ec2NodeClass = serde_json::from_value(class).unwrap();
    let (endpoint, service_cidr) = ("https://cluster".into(), Some("10.100.0.0/16".into()));
    let cluster =
        ClusterConfig { name: SPECIAL_CHARACTERS.into(), endpoint, ca_bundle: "Y2E=".into(), service_cidr, dns: None };
    let labels = [("team".into(), "a".into())].into();
    render_user_data(
        &(&class).into(),
        &cluster,
        NodeParams { labels: &labels, taints: &[], max_pods: 17, local_disks: false },
    )
    .unwrap()
}

#[test]
fn al2023_preserves_a_script_that_contains_the_mime_boundary() {
    let custom_data = format!("#!/bin/sh\ncat <<'END'\n{SPECIAL_CHARACTERS}\nEND\n");
    let parts = parse_with_python("mime", &render_with_special_characters("AL2023", &custom_data));
    assert_eq!((parts.as_array().unwrap().len(), as_str(&parts[0])), (2, &*custom_data));
    let config = parse_with_python("yaml", as_str(&parts[1]));
    assert_eq!(config["spec"]["cluster"]["name"], SPECIAL_CHARACTERS);
    assert_eq!(config["spec"]["kubelet"]["config"]["maxPods"], 17);
}

#[test]
fn al2_passes_literal_arguments_to_the_bootstrap_script() {
    let parts = parse_with_python("mime", &render_with_special_characters("AL2", "echo first"));
    assert_eq!(parts[0], "echo first");
    let (_, arguments) = as_str(&parts[1]).split_once("/etc/eks/bootstrap.sh").unwrap();
    let directory = tempfile::tempdir().unwrap();
    let mut shell = std::process::Command::new("bash");
    let stdout = run_command(shell.args(["-c", &format!("printf '%s\\0' {arguments}")]).current_dir(&directory));
    let arguments: Vec<_> = stdout.split('\0').collect();
    assert_eq!(arguments[..3], [SPECIAL_CHARACTERS, "--apiserver-endpoint", "https://cluster"]);
    assert_eq!(directory.path().read_dir().unwrap().count(), 0);
}

#[test]
fn bottlerocket_merges_the_users_settings_with_its_own() {
    let custom_data = format!(
        "[settings]\nmotd = {}\n[settings.kubernetes.node-labels]\n\"a.b/c\" = \"d\"\n",
        json!(SPECIAL_CHARACTERS)
    );
    let settings =
        &parse_with_python("toml", &render_with_special_characters("Bottlerocket", &custom_data))["settings"];
    assert_eq!([&settings["motd"], &settings["kubernetes"]["cluster-name"]], [SPECIAL_CHARACTERS; 2]);
    assert_eq!(settings["kubernetes"]["node-labels"], json!({"a.b/c": "d", "team": "a"}));
}

#[test]
fn windows_quotes_its_arguments_and_custom_is_unchanged() {
    let script = render_with_special_characters("Windows2022", "<powershell>Write-Host 1</powershell>");
    assert!(script.starts_with("<powershell>\nWrite-Host 1\n& ") && script.matches("</powershell>").count() == 1);
    assert!(script.contains(&format!("-EKSClusterName '{}' -API", SPECIAL_CHARACTERS.replace('\'', "''"))));
    assert_eq!(render_with_special_characters("Custom", SPECIAL_CHARACTERS), SPECIAL_CHARACTERS);
}
