//! A class's user data, merged with Dovetail's own for each image family.

#![no_main]

use dovetail::api::ec2_node_class::Family;
use dovetail::bootstrap::{ClusterConfig, NodeParams, render_user_data};
use dovetail::catalog::NodeClass;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let cluster =
        ClusterConfig { name: "a".into(), service_cidr: Some("10.0.0.0/16".into()), ..ClusterConfig::default() };
    let mut class = NodeClass::default();
    class.spec.user_data = Some(text.into());
    for family in [Family::Al2023, Family::Al2, Family::Bottlerocket, Family::Windows2022] {
        class.family = family;
        let node = NodeParams { labels: &Default::default(), taints: &[], max_pods: 29, local_disks: false };
        assert!(render_user_data(&class, &cluster, node).map_or(true, |merged| merged.contains("29")));
    }
});
