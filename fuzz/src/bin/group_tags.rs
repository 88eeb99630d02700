//! A group's node-template tags.

#![no_main]

use std::sync::LazyLock;

use dovetail::catalog::NodeGroup;
use dovetail::cluster::GroupRules;

static RULES: LazyLock<GroupRules> = LazyLock::new(GroupRules::default);

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (key, value) = text.split_once('\n').unwrap_or_default();
    let mut group = NodeGroup::default();
    for kind in ["", "label/", "taint/", "resources/", "autoscaling-options/"] {
        group.read_tags([(&format!("k8s.io/cluster-autoscaler/node-template/{kind}{key}"), &value.into())]);
    }
    assert!(group.template.resources.iter().all(|(_, amount)| amount >= 0));
    RULES.with_overrides(&group);
    group.to_manifests();
});
