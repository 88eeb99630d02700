//! The kubelet's settings as command-line flags.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::BootstrapParams;

fn format_pairs(map: Option<&BTreeMap<String, impl Display>>, separator: char) -> Option<String> {
    let pairs: Vec<_> = map?.iter().map(|(key, value)| format!("{key}{separator}{value}")).collect();
    (!pairs.is_empty()).then(|| pairs.join(","))
}

pub(super) fn format_node_labels(params: &BootstrapParams) -> String {
    format!("--node-labels=\"{}\"", format_pairs(Some(params.node.labels), '=').unwrap_or_default())
}

/// Returns all flags as one string, for the families whose bootstrap script takes them as one argument.
pub(super) fn format_kubelet_flags(params: &BootstrapParams) -> String {
    let kubelet = &params.kubelet;
    let taints = params
        .node
        .taints
        .iter()
        .map(|taint| format!("{}={}:{}", taint.key, taint.value.as_deref().unwrap_or_default(), taint.effect));
    let lists = [
        ("register-with-taints", Some(taints.collect::<Vec<_>>().join(","))),
        ("system-reserved", format_pairs(kubelet.system_reserved.as_ref(), '=')),
        ("kube-reserved", format_pairs(kubelet.kube_reserved.as_ref(), '=')),
        ("eviction-hard", format_pairs(kubelet.eviction_hard.as_ref(), '<')),
        ("eviction-soft", format_pairs(kubelet.eviction_soft.as_ref(), '<')),
        ("eviction-soft-grace-period", format_pairs(kubelet.eviction_soft_grace_period.as_ref(), '=')),
    ];
    let numbers = [
        ("max-pods", kubelet.max_pods),
        ("pods-per-core", kubelet.pods_per_core),
        ("eviction-max-pod-grace-period", kubelet.eviction_max_pod_grace_period),
        ("image-gc-high-threshold", kubelet.image_gc_high_threshold_percent),
        ("image-gc-low-threshold", kubelet.image_gc_low_threshold_percent),
    ];
    let mut flags = vec![format_node_labels(params)];
    flags.extend(lists.into_iter().filter_map(|(flag, list)| Some(format!("--{flag}=\"{}\"", list?))));
    flags.extend(numbers.into_iter().filter_map(|(flag, number)| Some(format!("--{flag}={}", number?))));
    flags.extend(kubelet.cpu_cfs_quota.map(|enforced| format!("--cpu-cfs-quota={enforced}")));
    flags.join(" ")
}
