//! Converts a node group into an equivalent NodePool and EC2NodeClass.

use serde_json::{Value, json};

use super::NodeGroup;
use crate::api::convert::ConversionResult;
use crate::api::{Operator, Requirement, labels};

/// Labels in these domains are set by the kubelet or by EKS, or are rejected in a NodePool.
const RESERVED_DOMAINS: [&str; 5] =
    ["kubernetes.io", "k8s.io", "eks.amazonaws.com", "karpenter.sh", "karpenter.k8s.aws"];

impl NodeGroup {
    pub fn to_manifests(&self) -> ConversionResult {
        let name = self.managed.as_ref().unwrap_or(&self.name).to_lowercase();
        let name = format!("{:.63}", name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"));
        let (name, mut notes) = (name.trim_matches('-'), Vec::new());
        let objects = [self.build_class_manifest(name, &mut notes), self.build_pool_manifest(name, &mut notes)]
            .map(crate::api::prune_nulls);
        let notes = notes.into_iter().map(|note| format!("{}: {note}", self.name));
        ConversionResult { objects: objects.into_iter().flatten().collect(), notes: notes.collect() }
    }

    fn build_pool_manifest(&self, name: &str, notes: &mut Vec<String>) -> Value {
        let template = &self.template;
        let is_reserved = |key: &str| RESERVED_DOMAINS.iter().any(|domain| labels::is_in_domain(key, domain));
        let mut kept = template.labels.clone();
        let dropped: Vec<_> = kept.extract_if(.., |key, _| is_reserved(key)).map(|(key, _)| key).collect();
        if !dropped.is_empty() {
            notes.push(format!("the pool does not set {}, so check what selects on them.", dropped.join(", ")));
        }
        let capacity_type = if template.is_spot { "spot" } else { "on-demand" };
        let mut requirements = vec![Requirement::new(labels::CAPACITY_TYPE, Operator::In, [capacity_type])];
        match template.min_cpu_and_memory {
            None => requirements.push(Requirement::new(labels::INSTANCE_TYPE, Operator::In, &template.instance_types)),
            Some((vcpus, mib)) => {
                let at_least =
                    |key, amount: i64| Requirement::new(key, Operator::Gt, [(amount - 1).max(0).to_string()]);
                requirements.extend([at_least(labels::INSTANCE_CPU, vcpus), at_least(labels::INSTANCE_MEMORY, mib)]);
                notes.push("of its instance requirements, only the least vCPUs and memory carry over.".into());
            }
        }
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": {
            "limits": {"nodes": self.max.to_string()},
            "template": {"metadata": {"labels": kept}, "spec": {
                "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": name},
                "expireAfter": "Never", "requirements": requirements, "taints": omit_if_empty(&template.taints)}}}})
    }

    fn build_class_manifest(&self, name: &str, notes: &mut Vec<String>) -> Value {
        let launch = &self.launch;
        let by_id = |ids: &[String]| Value::from_iter(ids.iter().map(|id| json!({"id": id})));
        let disks = Vec::from_iter(launch.disks.iter().filter_map(|disk| crate::api::prune_nulls(json!(disk))));
        let mut spec = json!({"role": launch.role, "blockDeviceMappings": omit_if_empty(&disks),
            "instanceProfile": launch.instance_profile.as_ref().filter(|_| launch.role.is_none()),
            "subnetSelectorTerms": by_id(&launch.subnets), "securityGroupSelectorTerms": by_id(&launch.security_groups)});
        match launch.image_type.as_deref().and_then(to_alias_family) {
            Some(family) => {
                spec["amiSelectorTerms"] = json!([{"alias": format!("{family}@latest")}]);
                notes.push(
                    "nodes get the latest image, and none of the user data of the group's launch template.".into(),
                );
            }
            None => {
                (spec["amiFamily"], spec["userData"]) = ("Custom".into(), json!(launch.user_data));
                spec["amiSelectorTerms"] = by_id(launch.image.as_slice());
                let taint = labels::UNREGISTERED_TAINT;
                notes.push(format!("its user data is copied as it is. Have it register nodes with {taint}:NoExecute."));
            }
        }
        json!({"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": name}, "spec": spec})
    }
}

fn omit_if_empty<T>(list: &[T]) -> Option<&[T]> {
    Some(list).filter(|list| !list.is_empty())
}

fn to_alias_family(image_type: &str) -> Option<String> {
    match image_type.split('_').collect::<Vec<_>>()[..] {
        [family @ ("AL2" | "AL2023" | "BOTTLEROCKET"), ..] => Some(family.to_lowercase()),
        ["WINDOWS", _, year, ..] => Some(format!("windows{year}")),
        _ => None,
    }
}
