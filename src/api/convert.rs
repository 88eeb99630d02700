//! Karpenter's v1beta1 NodePools and EC2NodeClasses, as v1. Objects stay JSON, so that nothing else in them changes.

use serde_json::{Value, json};

use super::labels;

const KUBELET_ANNOTATION: &str = "compatibility.karpenter.sh/v1beta1-kubelet-conversion";
const CLASS_NAME_POINTER: &str = "/spec/template/spec/nodeClassRef/name";

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConversionError(String);

#[derive(Default)]
pub struct ConversionResult {
    pub objects: Vec<Value>,
    /// One sentence for each change in behaviour, naming its object.
    pub notes: Vec<String>,
}

/// Objects that are not Karpenter's pass through, with its old annotations and taint renamed.
pub fn convert_manifests(objects: Vec<Value>) -> Result<ConversionResult, ConversionError> {
    let mut converted = ConversionResult::default();
    let mut kubelets = Vec::new();
    for mut object in objects {
        let (title, mut notes) = (format!("{} {}", as_text(&object["kind"]), get_name(&object)), Vec::new());
        if has_group_kind(&object, "karpenter.sh", "NodePool") {
            kubelets.push((converted.objects.len(), take_kubelet_config(&mut object).map_err(ConversionError)?));
        }
        match (as_text(&object["apiVersion"]), as_text(&object["kind"])) {
            ("karpenter.sh/v1beta1", "NodePool") => convert_pool(&mut object, &mut notes).map_err(ConversionError)?,
            ("karpenter.k8s.aws/v1beta1", "EC2NodeClass") => {
                convert_class(&mut object, &mut notes).map_err(ConversionError)?
            }
            (_, "Provisioner" | "AWSNodeTemplate") => {
                return Err(ConversionError("alpha kinds are not converted".into()));
            }
            _ => {}
        }
        rename_legacy_keys(&mut object, &mut notes);
        notes.dedup();
        converted.notes.extend(notes.into_iter().map(|note| format!("{title}: {note}")));
        converted.objects.push(object);
    }
    converted.move_kubelet_configs(kubelets);
    Ok(converted)
}

fn as_text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn get_name(object: &Value) -> &str {
    as_text(&object["metadata"]["name"])
}

fn has_group_kind(object: &Value, group: &str, kind: &str) -> bool {
    object["kind"] == kind && as_text(&object["apiVersion"]).split('/').next() == Some(group)
}

fn take_field(object: &mut Value, parent: &str, key: &str) -> Option<Value> {
    object.pointer_mut(parent)?.as_object_mut()?.remove(key).filter(|value| !value.is_null())
}

/// Indexing for a write panics on anything but an object or null.
fn validate_objects(object: &Value, paths: &[&str]) -> Result<(), String> {
    let is_invalid = |path: &&&str| object.pointer(path).is_some_and(|value| !(value.is_object() || value.is_null()));
    paths.iter().find(is_invalid).map_or(Ok(()), |path| Err(format!("{} is not a map", path[1..].replace('/', "."))))
}

/// Removes the status, and the metadata that the API server, controllers and kubectl write.
fn remove_server_fields(object: &mut Value) {
    take_field(object, "", "status");
    for key in ["uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "finalizers"] {
        take_field(object, "/metadata", key);
    }
    if let Some(annotations) = object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut) {
        let is_hash_key = |key: &str| key.contains("-hash") && key.starts_with("karpenter.");
        annotations.retain(|key, _| !is_hash_key(key) && key != "kubectl.kubernetes.io/last-applied-configuration");
    }
}

fn take_kubelet_config(pool: &mut Value) -> Result<Option<Value>, String> {
    let stored =
        take_field(pool, "/metadata/annotations", KUBELET_ANNOTATION).map(|json| serde_json::from_str(as_text(&json)));
    let stored =
        stored.transpose().map_err(|error| format!("the annotation {KUBELET_ANNOTATION} is not JSON: {error}"))?;
    Ok(take_field(pool, "/spec/template/spec", "kubelet").or(stored).filter(|kubelet| *kubelet != json!({})))
}

fn convert_pool(pool: &mut Value, notes: &mut Vec<String>) -> Result<(), String> {
    let template = ["/spec/template", "/spec/template/spec", "/spec/template/spec/nodeClassRef"];
    validate_objects(pool, &[&["/spec", "/spec/disruption"][..], &template].concat())?;
    remove_server_fields(pool);
    pool["apiVersion"] = "karpenter.sh/v1".into();
    let expire_after = take_field(pool, "/spec/disruption", "expireAfter");
    if expire_after.as_ref().is_none_or(|after| after != "Never") {
        notes.push("expiry is now a deadline: at it a node is drained whatever the budgets say".into());
    }
    take_field(pool, "/spec/template/spec", "resources");
    take_field(pool, template[2], "apiVersion");
    let spec = &mut pool["spec"]["template"]["spec"];
    spec["nodeClassRef"]["group"] = "karpenter.k8s.aws".into();
    spec["nodeClassRef"]["kind"] = "EC2NodeClass".into();
    expire_after.into_iter().for_each(|after| spec["expireAfter"] = after);
    if spec["requirements"].is_null() {
        spec["requirements"] = json!([]);
    }
    let disruption = &mut pool["spec"]["disruption"];
    if disruption["consolidationPolicy"].as_str().is_none_or(|policy| policy == "WhenUnderutilized") {
        disruption["consolidationPolicy"] = "WhenEmptyOrUnderutilized".into();
    }
    if disruption["consolidateAfter"].is_null() {
        disruption["consolidateAfter"] = "0s".into();
    }
    Ok(())
}

fn convert_class(class: &mut Value, notes: &mut Vec<String>) -> Result<(), String> {
    validate_objects(class, &["/spec", "/spec/metadataOptions"])?;
    remove_server_fields(class);
    class["apiVersion"] = "karpenter.k8s.aws/v1".into();
    let spec = &mut class["spec"];
    let family = as_text(&spec["amiFamily"]).to_owned();
    let has_terms = spec["amiSelectorTerms"].as_array().is_some_and(|terms| !terms.is_empty());
    match (family.as_str(), has_terms) {
        ("", false) => return Err("it has neither amiFamily nor amiSelectorTerms".into()),
        ("Ubuntu" | "Custom", false) => {
            return Err(format!("in v1, {family} needs amiSelectorTerms that name the images"));
        }
        ("Ubuntu", true) => {
            spec["amiFamily"] = "AL2".into();
            notes.push("v1 has no Ubuntu family, so it becomes AL2, which starts a node in the same way".into());
            if spec["blockDeviceMappings"].as_array().is_none_or(Vec::is_empty) {
                let ebs = json!({"volumeSize": "20Gi", "volumeType": "gp3", "encrypted": true});
                spec["blockDeviceMappings"] = json!([{"deviceName": "/dev/sda1", "rootVolume": true, "ebs": ebs}]);
            }
        }
        (_, false) => {
            spec["amiSelectorTerms"] = json!([{"alias": format!("{}@latest", family.to_lowercase())}]);
            notes.push("its image is now the alias @latest, and each release drifts its nodes; pin a version".into());
        }
        _ => {}
    }
    if spec["metadataOptions"]["httpPutResponseHopLimit"].is_null() {
        spec["metadataOptions"]["httpPutResponseHopLimit"] = 2.into();
        notes.push("httpPutResponseHopLimit: 2 is written out, so that pods still reach instance metadata; v1's default of 1 is safer".into());
    }
    match family.as_str() {
        _ if spec["userData"].is_null() => {}
        "Custom" => notes.push(format!(
            "its user data must now register nodes with the taint {}:NoExecute",
            labels::UNREGISTERED_TAINT
        )),
        "AL2023" => notes.push("generated settings now override those in its user data".into()),
        _ => {}
    }
    Ok(())
}

/// Recursively renames legacy annotations and tolerations, in a pod or in any workload's template.
fn rename_legacy_keys(value: &mut Value, notes: &mut Vec<String>) {
    for old in ["karpenter.sh/do-not-evict", "karpenter.sh/do-not-consolidate"] {
        if take_field(value, "/annotations", old).is_some_and(|set| set == "true") {
            value["annotations"][labels::DO_NOT_DISRUPT] = "true".into();
            notes.push(format!("{old} no longer does anything, and becomes {}", labels::DO_NOT_DISRUPT));
        }
    }
    if value["key"] == "karpenter.sh/disruption" {
        take_field(value, "", "value");
        (value["key"], value["operator"]) = (labels::DISRUPTED_TAINT.into(), "Exists".into());
        notes.push(format!("the taint karpenter.sh/disruption that it tolerates is now {}", labels::DISRUPTED_TAINT));
    }
    match value {
        Value::Object(members) => members.values_mut().for_each(|member| rename_legacy_keys(member, notes)),
        Value::Array(items) => items.iter_mut().for_each(|item| rename_legacy_keys(item, notes)),
        _ => {}
    }
}

impl ConversionResult {
    /// A class gets the kubelet settings of the first pool that uses it. A pool with different settings gets a copy of
    /// the class.
    fn move_kubelet_configs(&mut self, pools: Vec<(usize, Option<Value>)>) {
        let mut assigned = Vec::<(String, Option<Value>, String)>::new();
        for (pool, kubelet) in pools {
            let pool_name = get_name(&self.objects[pool]).to_owned();
            let referenced_class = self.objects[pool].pointer(CLASS_NAME_POINTER).map_or("", as_text).to_owned();
            let is_class = |object: &Value| {
                has_group_kind(object, "karpenter.k8s.aws", "EC2NodeClass") && get_name(object) == referenced_class
            };
            let Some(mut class) = self.objects.iter().position(|object| is_class(object) && object["spec"].is_object())
            else {
                let format_missing_note = |kubelet| {
                    format!(
                        "NodePool {pool_name}: its EC2NodeClass {referenced_class} is not here; give that spec.kubelet: {kubelet}"
                    )
                };
                self.notes.extend(kubelet.map(format_missing_note));
                continue;
            };
            let class_name = match assigned
                .iter()
                .find(|(source_class, settings, _)| *source_class == referenced_class && *settings == kubelet)
            {
                Some((.., name)) => name.clone(),
                None => {
                    if assigned.iter().any(|(source_class, ..)| *source_class == referenced_class) {
                        let mut copy = self.objects[class].clone();
                        copy["metadata"]["name"] = format!("{referenced_class}-{pool_name}").into();
                        take_field(&mut copy, "/spec", "kubelet");
                        class = self.objects.len();
                        self.objects.push(copy);
                    }
                    kubelet.iter().for_each(|kubelet| self.objects[class]["spec"]["kubelet"] = kubelet.clone());
                    let class_name = get_name(&self.objects[class]).to_owned();
                    assigned.push((referenced_class.clone(), kubelet, class_name.clone()));
                    class_name
                }
            };
            if class_name != referenced_class {
                let reason = "kubelet settings now belong to a class";
                self.notes.push(format!(
                    "NodePool {pool_name}: {reason}, so it uses the copy {class_name}, and its nodes will drift"
                ));
                self.objects[pool]
                    .pointer_mut(CLASS_NAME_POINTER)
                    .into_iter()
                    .for_each(|name| *name = class_name.clone().into());
            }
        }
    }
}
