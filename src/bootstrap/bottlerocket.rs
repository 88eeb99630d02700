//! Bottlerocket: one TOML document, in which the generated settings override the user's.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use toml::Table;

use super::{BootstrapParams, Error, prune_nulls};
use crate::api::ec2_node_class::Family;
use crate::catalog::NodeClass;

/// Generated tables that replace the user's entirely. All others are merged key by key.
const REPLACED_TABLES: [&str; 6] =
    ["node-taints", "kube-reserved", "system-reserved", "eviction-hard", "eviction-soft", "eviction-soft-grace-period"];

pub(super) fn render_settings(class: &NodeClass, params: &BootstrapParams) -> Result<String, Error> {
    let mut document: Table = params.user_data.parse().map_err(|cause| Error::malformed("TOML", cause))?;
    let auto_mode = class.auto_mode.as_ref().map(|auto_mode| auto_mode.settings.clone());
    for settings in auto_mode.into_iter().chain([build_generated_settings(class, params)]) {
        if let Some(layer) = prune_nulls(json!({"settings": settings})) {
            merge_tables(&mut document, Table::try_from(layer).map_err(|cause| Error::malformed("TOML", cause))?);
        }
    }
    toml::to_string(&document).map_err(|cause| Error::malformed("TOML", cause))
}

/// Returns the settings in the user data of `class` that are overridden, because plans depend on their values.
pub(super) fn list_overridden_settings(class: &NodeClass) -> Vec<(String, &'static str)> {
    let user_data = class.spec.user_data.as_ref().filter(|_| class.family == Family::Bottlerocket);
    let remedies = [("max-pods", "use kubelet.maxPods"), ("node-taints", "use the NodePool's taints")];
    let found = remedies.into_iter().filter(|(key, _)| user_data.is_some_and(|user_data| has_setting(user_data, key)));
    found.map(|(key, remedy)| (format!("settings.kubernetes.{key} in userData"), remedy)).collect()
}

fn build_generated_settings(class: &NodeClass, params: &BootstrapParams) -> Value {
    let (cluster, kubelet) = (params.cluster, &params.kubelet);
    let mut taints: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for taint in params.node.taints {
        let value = taint.value.as_deref().unwrap_or_default();
        taints.entry(&taint.key).or_default().push(format!("{value}:{}", taint.effect));
    }
    let class_dns = class.spec.kubelet.as_ref().and_then(|kubelet| kubelet.cluster_dns.as_ref());
    // An address in the user data, such as a node-local cache's, takes precedence over the cluster default.
    let keeps_dns = class_dns.is_none() && has_setting(params.user_data, "cluster-dns-ip");
    let dns = match kubelet.cluster_dns.as_deref().filter(|_| !keeps_dns) {
        Some([only]) => json!(only),
        several => json!(several),
    };
    let percent = |percent: Option<i32>| percent.map(|percent| percent.to_string());
    json!({
        "kubernetes": {
            "cluster-name": cluster.name,
            "api-server": cluster.endpoint,
            "cluster-certificate": cluster.ca_bundle,
            "cluster-dns-ip": dns,
            "max-pods": kubelet.max_pods,
            "node-labels": params.node.labels,
            "node-taints": taints,
            "kube-reserved": kubelet.kube_reserved,
            "system-reserved": kubelet.system_reserved,
            "eviction-hard": kubelet.eviction_hard,
            "eviction-soft": kubelet.eviction_soft,
            "eviction-soft-grace-period": kubelet.eviction_soft_grace_period,
            "eviction-max-pod-grace-period": kubelet.eviction_max_pod_grace_period,
            "image-gc-high-threshold-percent": percent(kubelet.image_gc_high_threshold_percent),
            "image-gc-low-threshold-percent": percent(kubelet.image_gc_low_threshold_percent),
            "cpu-cfs-quota-enforced": kubelet.cpu_cfs_quota,
        },
        "bootstrap-commands": {"000-mount-instance-storage": params.node.local_disks.then(|| build_mount_command(class))},
    })
}

/// Whether `user_data` has `key` under `settings.kubernetes`.
fn has_setting(user_data: &str, key: &str) -> bool {
    let find_key = |document: Table| document.get("settings")?.get("kubernetes")?.get(key).map(drop);
    user_data.parse().ok().and_then(find_key).is_some()
}

/// From Bottlerocket 1.46, `bind` needs no `--dirs`.
fn build_mount_command(class: &NodeClass) -> Value {
    let is_recent = class.spec.parse_alias().is_some_and(|(_, version)| {
        let numbers: Vec<u32> = version.trim_start_matches('v').split('.').map_while(|n| n.parse().ok()).collect();
        version == "latest" || numbers.as_slice() >= [1, 46].as_slice()
    });
    let mut bind = vec!["apiclient", "ephemeral-storage", "bind"];
    if !is_recent {
        bind.extend(["--dirs", "/var/lib/containerd", "/var/lib/kubelet", "/var/log/pods"]);
    }
    json!({"commands": [["apiclient", "ephemeral-storage", "init"], bind], "essential": true, "mode": "always"})
}

fn merge_tables(base: &mut Table, layer: Table) {
    for (key, value) in layer {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(layer)) if !REPLACED_TABLES.contains(&key.as_str()) => {
                merge_tables(base, layer);
            }
            (_, value) => drop(base.insert(key, value)),
        }
    }
}
