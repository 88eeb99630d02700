//! The CustomResourceDefinitions, and the pieces of schema that several resources share.

use kube::CustomResourceExt;
use schemars::Schema;
use schemars::transform::Transform;
use serde_json::{Value, json};

use super::{AutoNodeClass, CapacityBuffer, Ec2NodeClass, NodeClaim, NodeOverlay, NodePool, labels, requirement};

pub(super) const LABEL_KEY: &str =
    r"^([a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*/)?([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]$";
pub(super) const LABEL_VALUE: &str = "^(([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9])?$";
pub(super) const DURATION: &str = "^([0-9]+[smh])+$";
pub(super) const DURATION_OR_NEVER: &str = "^(([0-9]+[smh])+|Never)$";
pub(super) const QUANTITY: &str =
    r"^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$";

/// Every definition in `crds/`, with its file's name.
pub fn generate_crds() -> Vec<(String, Value)> {
    let crds = [
        NodePool::crd(),
        NodeClaim::crd(),
        Ec2NodeClass::crd(),
        AutoNodeClass::crd(),
        NodeOverlay::crd(),
        CapacityBuffer::crd(),
    ];
    let file =
        |crd: &Value| format!("{}_{}.yaml", as_text(&crd["spec"]["group"]), as_text(&crd["spec"]["names"]["plural"]));
    crds.iter().map(|crd| remove_nulls(json!(crd))).map(preserve_unknown_fields).map(|crd| (file(&crd), crd)).collect()
}

/// These definitions may replace those of a newer Karpenter. The API server would then prune that release's fields
/// from every stored object, so no object in the schema prunes. Controllers report a field that they do not know.
fn preserve_unknown_fields(mut crd: Value) -> Value {
    fn mark_objects(schema: &mut Value) {
        for child in ["items", "additionalProperties"] {
            schema.get_mut(child).into_iter().for_each(mark_objects);
        }
        if let Some(Value::Object(properties)) = schema.get_mut("properties") {
            properties.values_mut().for_each(mark_objects);
            schema["x-kubernetes-preserve-unknown-fields"] = true.into();
        }
    }

    for version in crd["spec"]["versions"].as_array_mut().into_iter().flatten() {
        mark_objects(&mut version["schema"]["openAPIV3Schema"]);
    }
    crd
}

fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// No field is nullable, so the API server treats a null as an absent field and applies the default.
fn remove_nulls(value: Value) -> Value {
    match value {
        Value::Object(map) => map
            .into_iter()
            .filter(|(key, value)| key != "nullable" && !value.is_null())
            .map(|(key, value)| (key, remove_nulls(value)))
            .collect(),
        Value::Array(items) => items.into_iter().filter(|item| !item.is_null()).map(remove_nulls).collect(),
        other => other,
    }
}

/// A CEL validation rule, and the message that the API server returns if it is false.
#[derive(Clone, Copy)]
pub(super) struct Rule<'a>(pub &'a str, pub &'a str);

impl Transform for Rule<'_> {
    fn transform(&mut self, schema: &mut Schema) {
        if let Value::Array(rules) = schema.ensure_object().entry("x-kubernetes-validations").or_insert(json!([])) {
            rules.push(json!({"rule": self.0, "message": self.1}));
        }
    }
}

fn extend_schema(schema: &mut Schema, keywords: Value) {
    if let Value::Object(keywords) = keywords {
        schema.ensure_object().extend(keywords);
    }
}

/// Forbids the label keys that only the controller may set. `wrap_test` adapts a CEL test of `key` to the value being
/// validated.
fn forbid_reserved_keys(schema: &mut Schema, wrap_test: impl Fn(&str) -> String) {
    let allowed = json!(labels::list_allowed_aws_keys().collect::<Vec<_>>());
    let outside = |domain| format!("!key.find('^[^/]+').endsWith('{domain}')");
    for (test, message) in [
        (format!("key != '{}'", labels::HOSTNAME), "the label kubernetes.io/hostname is reserved"),
        (
            format!("key in ['{}', '{}'] || {}", labels::CAPACITY_TYPE, labels::NODE_POOL, outside("karpenter.sh")),
            "labels under karpenter.sh are reserved, apart from karpenter.sh/capacity-type",
        ),
        (
            format!("key in {allowed} || {}", outside("karpenter.k8s.aws")),
            "labels under karpenter.k8s.aws are reserved, apart from the well-known ones",
        ),
    ] {
        Rule(&wrap_test(&test), message).transform(schema);
    }
}

pub(super) fn constrain_requirement_key(schema: &mut Schema) {
    forbid_reserved_keys(schema, |test| test.replace("key", "self"));
}

pub(super) fn constrain_pool_labels(schema: &mut Schema) {
    let value = json!({"type": "string", "maxLength": 63, "pattern": LABEL_VALUE});
    extend_schema(schema, json!({"maxProperties": 100, "additionalProperties": value}));
    forbid_reserved_keys(schema, |test| format!("self.all(key, {test})"));
    Rule("!('karpenter.sh/nodepool' in self)", "the label karpenter.sh/nodepool is reserved").transform(schema);
}

pub(super) fn constrain_requirements(schema: &mut Schema) {
    extend_schema(schema, json!({"maxItems": 100}));
    for mut rule in [requirement::IN_HAS_A_VALUE, requirement::COMPARISON_HAS_A_NUMBER, requirement::ENOUGH_VALUES] {
        rule.transform(schema);
    }
}

pub(super) fn constrain_quantities(schema: &mut Schema) {
    let quantity = json!({"pattern": QUANTITY, "x-kubernetes-int-or-string": true});
    extend_schema(schema, json!({"additionalProperties": quantity}));
}

pub(super) fn constrain_taints(schema: &mut Schema) {
    let properties = json!({
        "key": {"type": "string", "minLength": 1, "pattern": LABEL_KEY},
        "value": {"type": "string", "pattern": LABEL_KEY},
        "effect": {"type": "string", "enum": ["NoSchedule", "PreferNoSchedule", "NoExecute"]},
        "timeAdded": {"type": "string", "format": "date-time"},
    });
    extend_schema(
        schema,
        json!({"items": {"type": "object", "required": ["effect", "key"], "properties": properties}}),
    );
}

pub(super) fn constrain_conditions(schema: &mut Schema) {
    let properties = json!({
        "type": {"type": "string", "maxLength": 316},
        "status": {"type": "string", "enum": ["True", "False", "Unknown"]},
        "reason": {"type": "string", "maxLength": 1024},
        "message": {"type": "string", "maxLength": 32768},
        "lastTransitionTime": {"type": "string", "format": "date-time"},
        "observedGeneration": {"type": "integer", "format": "int64", "minimum": 0},
    });
    let item =
        json!({"type": "object", "required": ["lastTransitionTime", "status", "type"], "properties": properties});
    extend_schema(
        schema,
        json!({"items": item, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}),
    );
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    #[test]
    fn the_files_in_crds_are_current() {
        for (name, definition) in super::generate_crds() {
            let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("crds").join(&name);
            let yaml = serde_saphyr::to_string(&definition).unwrap();
            let current = format!("# Generated from src/api by `UPDATE_CRDS=1 cargo test --lib crds`.\n{yaml}");
            if std::env::var_os("UPDATE_CRDS").is_some() {
                std::fs::write(&path, &current).unwrap();
            }
            let stored = std::fs::read_to_string(&path).unwrap_or_default();
            assert!(stored == current, "crds/{name} is stale: run `UPDATE_CRDS=1 cargo test --lib crds`");
        }
    }
}
