//! The capacity and allocatable that a node of some type and class will report.

use super::node_class::build_default_disks;
use super::{InstanceType, InstanceTypeFacts, NodeClass};
use crate::api::ec2_node_class::{BlockDeviceMapping, Ec2NodeClassSpec, Family};
use crate::api::{Labels, Resources, quantity};

const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;
/// The kubelet's default, and the maximum that Auto Mode allows.
const DEFAULT_MAX_PODS: i64 = 110;
/// Every Nitro type has at least this many slots, which volumes share with network interfaces.
const DEFAULT_ATTACHMENT_LIMIT: i64 = 27;

/// The settings that sizes depend on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SizingOptions {
    /// The fraction of an instance's memory that is not visible to the kubelet.
    pub vm_memory_overhead: f64,
    /// The number of network interfaces that provide no pod addresses.
    pub reserved_enis: i64,
}

impl Default for SizingOptions {
    fn default() -> Self {
        Self { vm_memory_overhead: 0.075, reserved_enis: 0 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeSize {
    pub capacity: Resources,
    pub allocatable: Resources,
    /// How many EBS volumes its pods can attach.
    pub volume_slots: i64,
}

/// A class's parsed kubelet reservations, eviction thresholds and disk size.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ReservedResources {
    /// The bytes of the volume that holds ephemeral storage.
    pub volume_bytes: i64,
    kube: [Option<i64>; 3],
    system: [Option<i64>; 3],
    memory_threshold: EvictionThreshold,
    storage_threshold: EvictionThreshold,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum EvictionThreshold {
    Amount(i64),
    Percent(f64),
}

impl EvictionThreshold {
    fn parse(text: &str) -> Option<Self> {
        match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().map(Self::Percent),
            None => quantity::parse_units(text).ok().map(Self::Amount),
        }
    }

    fn to_amount(self, capacity: i64) -> i64 {
        match self {
            Self::Amount(amount) => amount,
            // The kubelet treats 100% as disabling the signal.
            Self::Percent(100.0) => 0,
            Self::Percent(percent) => (capacity as f64 * percent / 100.0).ceil() as i64,
        }
    }
}

impl ReservedResources {
    pub(super) fn new(spec: &Ec2NodeClassSpec, disks: &[BlockDeviceMapping]) -> Self {
        let kubelet = spec.kubelet.clone().unwrap_or_default();
        let amounts = |list: &Option<Labels>| {
            [Resources::CPU, Resources::MEMORY, Resources::STORAGE]
                .map(|name| Resources::parse_amount(name, list.as_ref()?.get(name)?).ok())
        };
        let threshold = |signal| EvictionThreshold::parse(kubelet.eviction_hard.as_ref()?.get(signal)?);
        Self {
            volume_bytes: get_ephemeral_volume_size(spec.get_family(), disks),
            kube: amounts(&kubelet.kube_reserved),
            system: amounts(&kubelet.system_reserved),
            memory_threshold: threshold("memory.available").unwrap_or(EvictionThreshold::Amount(100 * MIB)),
            storage_threshold: threshold("nodefs.available").unwrap_or(EvictionThreshold::Percent(10.0)),
        }
    }
}

fn get_ephemeral_volume_size(family: Family, disks: &[BlockDeviceMapping]) -> i64 {
    let default = build_default_disks(family).pop();
    let data = match &default {
        Some(default) => disks.iter().find(|disk| disk.device_name == default.device_name),
        None => disks.last(),
    };
    let root = disks.iter().find(|disk| disk.root_volume == Some(true));
    [root, data, default.as_ref()].into_iter().find_map(|disk| disk?.ebs.as_ref()?.get_size_bytes()).unwrap_or(20 * GIB)
}

impl NodeClass {
    pub const EFA: &str = "vpc.amazonaws.com/efa";
    pub const POD_ENI: &str = "vpc.amazonaws.com/pod-eni";

    /// Returns `None` if `instance_type` is incompatible with the class.
    pub fn compute_size(&self, instance_type: &InstanceType, sizing: &SizingOptions) -> Option<NodeSize> {
        if self.find_incompatibility(instance_type).is_some() {
            return None;
        }
        let facts = &instance_type.facts;
        // Graviton sets 64 MiB aside for its contiguous memory allocator.
        let memory = i64::from(facts.memory_mib) - if facts.arch == "arm64" { 64 } else { 0 };
        let mut capacity = instance_type.devices.clone();
        capacity.cpu = i64::from(facts.vcpus) * 1000;
        capacity.memory = (memory - (memory as f64 * sizing.vm_memory_overhead.min(1.0)).ceil() as i64) * MIB;
        capacity.pods = self.compute_max_pods(facts, sizing);
        capacity.storage = self.get_local_storage(facts).unwrap_or(self.reserved_resources.volume_bytes);
        let has_interfaces = !self.interfaces().is_empty();
        capacity.set(
            Self::EFA,
            if has_interfaces {
                self.iter_efa_only_interfaces().count() as i64
            } else {
                facts.efa_interfaces.unwrap_or(0).into()
            },
        );
        if self.family.is_windows() {
            capacity.set("vpc.amazonaws.com/PrivateIPv4Address", i64::from(facts.ipv4_per_eni) - 1);
        }
        let mut huge_pages = 0;
        for (name, bytes) in self.auto_mode.iter().flat_map(|auto_mode| auto_mode.huge_pages.extended()) {
            capacity.set(name, bytes);
            huge_pages += bytes;
        }

        let ReservedResources { kube, system, memory_threshold, storage_threshold, .. } = &self.reserved_resources;
        // Amazon Linux computes its reservation from the instance type alone, regardless of maxPods.
        let by_type = matches!(self.family, Family::Al2 | Family::Al2023 | Family::Custom);
        let counted_pods = if by_type { self.count_addressable_pods(facts, 0) } else { capacity.pods };
        let defaults = [compute_reserved_cpu(capacity.cpu), (255 + 11 * counted_pods) * MIB, GIB];
        let [cpu, memory, storage] = [0, 1, 2].map(|i| kube[i].unwrap_or(defaults[i]) + system[i].unwrap_or(0));
        let mut allocatable = capacity.clone();
        allocatable.cpu = (capacity.cpu - cpu).max(0);
        allocatable.memory =
            (capacity.memory - memory - huge_pages - memory_threshold.to_amount(capacity.memory)).max(0);
        allocatable.storage = (capacity.storage - storage - storage_threshold.to_amount(capacity.storage)).max(0);
        Some(NodeSize { capacity, allocatable, volume_slots: self.count_volume_slots(facts) })
    }

    /// The kubelet's limit on pods.
    pub fn compute_max_pods(&self, facts: &InstanceTypeFacts, sizing: &SizingOptions) -> i64 {
        let kubelet = self.spec.kubelet.as_ref();
        let configured = kubelet.and_then(|kubelet| kubelet.max_pods).map(i64::from);
        let addressable = self.count_addressable_pods(facts, sizing.reserved_enis);
        let pods = match configured {
            _ if self.auto_mode.is_some() => configured.unwrap_or(DEFAULT_MAX_PODS).min(addressable),
            Some(configured) => configured,
            None if self.family.is_windows() => DEFAULT_MAX_PODS,
            None => addressable,
        };
        match kubelet.and_then(|kubelet| kubelet.pods_per_core) {
            Some(pods_per_core @ 1..) if self.family != Family::Bottlerocket => {
                pods.min(i64::from(pods_per_core) * i64::from(facts.vcpus))
            }
            _ => pods,
        }
    }

    /// Each interface keeps one address for itself; two pods use the host's network.
    fn count_addressable_pods(&self, facts: &InstanceTypeFacts, reserved_enis: i64) -> i64 {
        let without_addresses =
            self.iter_efa_only_interfaces().filter(|interface| interface.network_card_index == 0).count() as i64;
        match i64::from(facts.enis) - reserved_enis - without_addresses {
            ..=0 => 0,
            enis => enis * (i64::from(facts.ipv4_per_eni) - 1).max(0) + 2,
        }
    }

    /// The CNI may attach every interface that the type allows, so all of them are subtracted from a shared limit.
    fn count_volume_slots(&self, facts: &InstanceTypeFacts) -> i64 {
        let (slots, shared) =
            facts.ebs_attachments.map_or((DEFAULT_ATTACHMENT_LIMIT, true), |ebs| (ebs.max.into(), ebs.shared));
        let interfaces = if shared { i64::from(facts.enis) - 1 } else { 0 };
        (slots - interfaces - self.disks.len().max(1) as i64).max(0)
    }
}

fn compute_reserved_cpu(millicores: i64) -> i64 {
    let bands = [(0, 1000, 600), (1000, 2000, 100), (2000, 4000, 50), (4000, i64::MAX, 25)];
    bands.iter().map(|&(from, to, basis_points)| (millicores.clamp(from, to) - from) * basis_points / 10_000).sum()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::{AutoNodeClass, Ec2NodeClass};
    use crate::catalog::Catalog;

    fn get_allocatable(class: &NodeClass, name: &str) -> Option<(i64, i64, i64, i64)> {
        let allocatable =
            class.compute_size(Catalog::from_builtin().get(name).unwrap(), &SizingOptions::default())?.allocatable;
        Some((allocatable.cpu, allocatable.memory / MIB, allocatable.pods, allocatable.storage / MIB))
    }

    fn build_class(spec: Value) -> NodeClass {
        NodeClass::from(&Ec2NodeClass::new("a", serde_json::from_value(spec).unwrap()))
    }

    #[test]
    fn a_default_node_has_the_allocatable_of_eks() {
        assert_eq!(get_allocatable(&NodeClass::default(), "m5.large"), Some((1930, 6903, 29, 17 * 1024)));
    }

    #[test]
    fn max_pods_changes_the_reservation_on_bottlerocket_only() {
        let with_family =
            |family| build_class(json!({"amiFamily": family, "kubelet": {"maxPods": 110, "podsPerCore": 50}}));
        assert_eq!(get_allocatable(&with_family("AL2023"), "m5.large"), Some((1930, 6903, 100, 17 * 1024)));
        assert_eq!(get_allocatable(&with_family("Bottlerocket"), "m5.large"), Some((1930, 6012, 110, 17 * 1024)));
    }

    #[test]
    fn kubelet_settings_and_disks_replace_the_defaults() {
        let class = build_class(json!({
            "kubelet": {
                "kubeReserved": {"cpu": "200m"},
                "systemReserved": {"memory": "1Gi"},
                "evictionHard": {"memory.available": "500Mi", "nodefs.available": "100%"},
            },
            "blockDeviceMappings": [{"deviceName": "/dev/xvda", "ebs": {"volumeSize": "100Gi"}}],
        }));
        assert_eq!(get_allocatable(&class, "m5.large"), Some((1800, 5479, 29, 99 * 1024)));
    }

    #[test]
    fn a_type_that_is_incompatible_with_the_class_has_no_size() {
        assert_eq!(
            get_allocatable(&build_class(json!({"cpuOptions": {"nestedVirtualization": "enabled"}})), "m5.large"),
            None
        );
        assert_eq!(get_allocatable(&build_class(json!({"amiFamily": "Windows2022"})), "m6g.large"), None);
        assert_eq!(get_allocatable(&build_class(json!({"connectionTracking": {"udpTimeout": 30}})), "m4.large"), None);
    }

    #[test]
    fn auto_mode_caps_pods_and_uses_local_disks_that_are_larger() {
        let class = NodeClass::from(&AutoNodeClass::new("a", Default::default()));
        assert_eq!(get_allocatable(&class, "t3.small"), None);
        assert_eq!(get_allocatable(&class, "m5d.large").unwrap().3, 71 * 1024);
        assert_eq!(
            get_allocatable(&class, "m5d.4xlarge").map(|allocatable| (allocatable.2, allocatable.3)),
            Some((110, 513_960))
        );
    }
}
