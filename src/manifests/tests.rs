use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::*;

fn parse_values(text: &str) -> Vec<Value> {
    let mut found = Vec::new();
    read_text("f", text, |document| document.parse().map(|value| found.push(value))).unwrap();
    found
}

fn parse_kinds(text: &str) -> Vec<String> {
    let mut found = Vec::new();
    let record_kind = |document: &Document| {
        found.push(format!("{} {}", document.api_version, document.kind));
        Ok(())
    };
    read_text("f", text, record_kind).unwrap();
    found
}

fn get_parse_error(text: &str) -> String {
    read_text("f", text, |document| document.parse_strictly::<Deployment>().map(drop)).unwrap_err().to_string()
}

const DEPLOYMENT_HEADER: &str = "apiVersion: apps/v1\nkind: Deployment\nmetadata:\n  name: web\n";

#[test]
fn yaml_reads_as_kubectl_reads_it() {
    let text = "---\n# nothing\n---\napiVersion: v1\nkind: A\nbase: &base {a: 1, b: yes}\nmerged:\n  <<: *base\n  a: 2\n\
                absent:\n80: 0644\nreal: 0.5\nwhole: 1e9\ntwice: 1\ntwice: 2\nlist: [~, 'x:null', []]\n---\n";
    let expected = json!({"apiVersion": "v1", "kind": "A", "base": {"a": 1, "b": true}, "merged": {"a": 2, "b": true},
        "80": 420, "real": 0.5, "whole": 1_000_000_000, "twice": 2, "list": [null, "x:null", []]});
    assert_eq!(parse_values(text), [expected]);
}

#[test]
fn every_list_format_yields_its_items() {
    let pod = r#"{"apiVersion": "v1", "kind": "Pod"}"#;
    for text in [
        format!(r#"{{"apiVersion": "v1", "items": [{pod}, {pod}], "kind": "List"}}"#),
        r#"{"kind": "PodList", "apiVersion": "v1", "items": [{"metadata": {}}, {"metadata": {}}]}"#.into(),
        format!("[{pod},\n{pod}]"),
        format!("{pod}\n{pod}\n"),
        format!("---\n{pod}\n---\n{{}}\n---\n{pod}"),
        format!("apiVersion: v1\nkind: List\nitems:\n- {pod}\n- {{apiVersion: v1, kind: Pod}}"),
        "{apiVersion: v1, kind: Pod}\n---\n{apiVersion: v1, kind: Pod}".into(),
    ] {
        assert_eq!(parse_kinds(&text), ["v1 Pod", "v1 Pod"], "{text}");
    }
}

#[test]
fn null_in_json_means_absent() {
    #[derive(serde::Deserialize)]
    struct NameList {
        #[serde(default)]
        names: Vec<String>,
    }
    let text = "{\"apiVersion\": \"v1\",\n\t\"kind\": \"A\", \"names\": null}";
    let mut lengths = Vec::new();
    read_text("f", text, |document| document.parse().map(|read: NameList| lengths.push(read.names.len()))).unwrap();
    assert_eq!(lengths, [0]);
}

#[test]
fn a_parse_error_reports_its_line_and_cause() {
    for (text, expected) in [
        (
            format!("{DEPLOYMENT_HEADER}---\n\n{DEPLOYMENT_HEADER}spec:\n  # why\n\n  replicas: two\n"),
            r#"f:14: Deployment "web": spec.replicas: invalid type: string "two", expected i32"#,
        ),
        (
            format!("{DEPLOYMENT_HEADER}  labels:\n    version: 1.5\n"),
            "f:6: Deployment \"web\": metadata.labels.version: invalid type: floating point `1.5`, \
             expected a string; put it in quotes",
        ),
        (
            format!("{DEPLOYMENT_HEADER}spec:\n  paused: true\n  replica: 2\n"),
            r#"f:7: Deployment "web": unknown field spec.replica"#,
        ),
        (format!("{DEPLOYMENT_HEADER}---\napiVersion: v1\nKind: Pod\n"), "f:6: this object has no kind"),
        ("# note\nhello\n".into(), "f:2: expected a Kubernetes object, with apiVersion and kind"),
        ("{\"kind\": \"List\",\n\"items\": [\n{\"kind\": }]}".into(), "f:3: expected value"),
        (
            format!("{DEPLOYMENT_HEADER}{{{{- if .Values.on }}}}\nspec: 1\n"),
            "f:5: this is a template, not yet YAML: render it first, as with `helm template`",
        ),
    ] {
        assert_eq!(get_parse_error(&text), expected);
    }
    assert!(get_parse_error(&format!("{DEPLOYMENT_HEADER} labels: {{}}\n")).starts_with("f:5: "));
}

#[test]
fn input_over_a_limit_is_rejected() {
    let nested_aliases: String =
        (1..12).map(|n| format!("a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9))).collect();
    for text in [
        format!("a: {}{}", "[".repeat(101), "]".repeat(101)),
        format!("{}{{\"a\": 1}}{}", "[".repeat(100_000), "]".repeat(100_000)),
        format!("a0: &a0 x\n{nested_aliases}"),
        format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(100)),
    ] {
        let message = get_parse_error(&text);
        assert!(message.contains("limit"), "{message}");
    }
    let sparse = tempfile::NamedTempFile::new().unwrap();
    sparse.as_file().set_len(MAX_FILE_BYTES + 1).unwrap();
    assert!(matches!(read_paths(&[sparse.path().into()], |_| Ok(())), Err(Error::TooLarge { .. })));
}

#[test]
fn a_directory_yields_its_manifests_in_order() {
    let directory = tempfile::tempdir().unwrap();
    let pod = |name: &str| format!("apiVersion: v1\nkind: Pod\nmetadata: {{name: {name}}}\n");
    let utf16: Vec<u8> = format!("\u{feff}{}", pod("c")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (path, bytes) in [
        ("z.YAML", utf16),
        ("a.yml", pod("a").into()),
        ("sub/b.yaml", pod("b").into()),
        (".git/x.yaml", pod("hidden").into()),
        ("notes.txt", pod("text").into()),
        ("values.yaml", "replicas: 3".into()),
    ] {
        let path = directory.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    let mut names = Vec::new();
    read_paths(&[directory.path().into()], |document| document.parse().map(|pod: Pod| names.extend(pod.metadata.name)))
        .unwrap();
    assert_eq!(names, ["a", "b", "c"]);
}
