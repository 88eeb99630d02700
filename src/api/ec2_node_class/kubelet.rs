//! The kubelet settings that a class may hold.

use std::collections::BTreeMap;

use schemars::transform::Transform;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::api::schema::{QUANTITY, Rule};
use crate::api::{Duration, Labels};

/// Settings for the kubelet, under its own names. Plans take them into account, unlike any made in userData.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(
    transform = Rule(
        "!has(self.imageGCHighThresholdPercent) || !has(self.imageGCLowThresholdPercent) || self.imageGCHighThresholdPercent > self.imageGCLowThresholdPercent",
        "imageGCHighThresholdPercent must exceed imageGCLowThresholdPercent"
    ),
    transform = Rule(
        "!has(self.evictionSoft) || self.evictionSoft.all(s, has(self.evictionSoftGracePeriod) && s in self.evictionSoftGracePeriod)",
        "each signal in evictionSoft needs an entry in evictionSoftGracePeriod"
    ),
    transform = Rule(
        "!has(self.evictionSoftGracePeriod) || self.evictionSoftGracePeriod.all(s, has(self.evictionSoft) && s in self.evictionSoft)",
        "each signal in evictionSoftGracePeriod needs an entry in evictionSoft"
    )
)]
pub struct Kubelet {
    /// Without it, the address of the Service kube-system/kube-dns.
    #[serde(rename = "clusterDNS")]
    pub cluster_dns: Option<Vec<String>>,
    /// Without it, as many as the type's network interfaces have addresses for.
    #[schemars(range(min = 0))]
    pub max_pods: Option<i32>,
    #[schemars(range(min = 0))]
    pub pods_per_core: Option<i32>,
    #[schemars(transform = constrain_reserved)]
    pub system_reserved: Option<Labels>,
    #[schemars(transform = constrain_reserved)]
    pub kube_reserved: Option<Labels>,
    #[schemars(transform = constrain_thresholds)]
    pub eviction_hard: Option<Labels>,
    #[schemars(transform = constrain_thresholds)]
    pub eviction_soft: Option<Labels>,
    #[schemars(transform = constrain_signals)]
    pub eviction_soft_grace_period: Option<BTreeMap<String, Duration>>,
    pub eviction_max_pod_grace_period: Option<i32>,
    #[serde(rename = "imageGCHighThresholdPercent")]
    #[schemars(range(min = 0, max = 100))]
    pub image_gc_high_threshold_percent: Option<i32>,
    #[serde(rename = "imageGCLowThresholdPercent")]
    #[schemars(range(min = 0, max = 100))]
    pub image_gc_low_threshold_percent: Option<i32>,
    #[serde(rename = "cpuCFSQuota")]
    pub cpu_cfs_quota: Option<bool>,
}

fn restrict_keys(schema: &mut Schema, allowed: &[&str]) {
    let message = format!("the keys are {}", allowed.join(", "));
    Rule(&format!("self.all(key, key in {})", json!(allowed)), &message).transform(schema);
}

fn constrain_reserved(schema: &mut Schema) {
    schema.insert("additionalProperties".into(), json!({"type": "string", "pattern": QUANTITY}));
    restrict_keys(schema, &["cpu", "memory", "ephemeral-storage", "pid"]);
    Rule("self.all(key, !self[key].startsWith('-'))", "a reserved amount cannot be negative").transform(schema);
}

fn constrain_signals(schema: &mut Schema) {
    let disks = ["nodefs.available", "nodefs.inodesFree", "imagefs.available", "imagefs.inodesFree"];
    restrict_keys(schema, &[&["memory.available", "pid.available"][..], &disks].concat());
}

fn constrain_thresholds(schema: &mut Schema) {
    let pattern = format!(r"^(\d{{1,2}}(\.\d{{1,2}})?|100(\.0{{1,2}})?)%$|^$|{QUANTITY}");
    schema.insert("additionalProperties".into(), json!({"type": "string", "pattern": pattern}));
    constrain_signals(schema);
}
