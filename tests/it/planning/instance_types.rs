//! A small catalogue, and the resources of a default AL2023 node of each type, computed independently of the product.

use serde_json::{Value, json};

use super::rules::{Labels, ResourceAmounts};

pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const HOSTNAME: &str = "kubernetes.io/hostname";
pub const TYPE: &str = "node.kubernetes.io/instance-type";
pub const ARCH: &str = "kubernetes.io/arch";
pub const CAPACITY: &str = "karpenter.sh/capacity-type";
pub const POOL: &str = "karpenter.sh/nodepool";
pub const FAMILY: &str = "karpenter.k8s.aws/instance-family";
pub const CPUS: &str = "karpenter.k8s.aws/instance-cpu";
pub const GPU_COUNT: &str = "karpenter.k8s.aws/instance-gpu-count";
pub const GPU: &str = "nvidia.com/gpu";
pub const EBS: &str = "ebs.csi.aws.com";

pub const ZONES: [&str; 3] = ["eu-west-1a", "eu-west-1b", "eu-west-1c"];

pub struct InstanceType {
    pub name: &'static str,
    pub cpus: i64,
    memory_gib: i64,
    interfaces: i64,
    addresses: i64,
    pub zones: &'static [&'static str],
    on_demand: f64,
}

const fn define_type(
    name: &'static str,
    cpus: i64,
    memory_gib: i64,
    network: (i64, i64),
    on_demand: f64,
) -> InstanceType {
    InstanceType { name, cpus, memory_gib, interfaces: network.0, addresses: network.1, zones: &ZONES, on_demand }
}

pub static INSTANCE_TYPES: [InstanceType; 10] = [
    define_type("m5.large", 2, 8, (3, 10), 0.1),
    define_type("c5.xlarge", 4, 8, (4, 15), 0.18),
    define_type("m5.xlarge", 4, 16, (4, 15), 0.2),
    InstanceType { zones: &[ZONES[0], ZONES[1]], ..define_type("m6g.xlarge", 4, 16, (4, 15), 0.16) },
    InstanceType { zones: &[ZONES[0], ZONES[2]], ..define_type("g4dn.xlarge", 4, 16, (3, 10), 0.55) },
    define_type("m5.2xlarge", 8, 32, (4, 15), 0.4),
    define_type("r5.2xlarge", 8, 64, (4, 15), 0.53),
    define_type("m5.4xlarge", 16, 64, (8, 30), 0.8),
    define_type("m5.12xlarge", 48, 192, (8, 30), 2.4),
    define_type("m5.16xlarge", 64, 256, (15, 50), 3.2),
];

/// Of a node's 28 attachments, one is its root volume and one its first network interface.
pub const VOLUME_LIMIT: usize = 26;

impl InstanceType {
    pub fn from_name(name: &str) -> &'static Self {
        INSTANCE_TYPES
            .iter()
            .find(|instance_type| instance_type.name == name)
            .unwrap_or_else(|| panic!("no type {name}"))
    }

    fn get_arch(&self) -> &'static str {
        if self.name.starts_with("m6g") { "arm64" } else { "amd64" }
    }

    fn count_gpus(&self) -> i64 {
        self.name.starts_with('g').into()
    }

    pub fn compute_price(&self, zone: &str, capacity_type: &str) -> f64 {
        let zone_index = ZONES.iter().position(|name| *name == zone).unwrap() as f64;
        self.on_demand * if capacity_type == "spot" { 0.4 + 0.05 * zone_index } else { 1.0 }
    }

    pub fn build_labels(&self, zone: &str, capacity_type: &str) -> Labels {
        let (family, cpus) = (self.name.split('.').next().unwrap(), self.cpus.to_string());
        let base_labels = [(TYPE, self.name), (ARCH, self.get_arch()), ("kubernetes.io/os", "linux"), (FAMILY, family)];
        let labels = base_labels.into_iter().chain([(CPUS, &*cpus), (ZONE, zone), (CAPACITY, capacity_type)]);
        labels.chain((self.count_gpus() > 0).then_some((GPU_COUNT, "1"))).map(|(k, v)| (k.into(), v.into())).collect()
    }

    pub fn compute_capacity(&self) -> ResourceAmounts {
        let mib = self.memory_gib * 1024 - if self.get_arch() == "arm64" { 64 } else { 0 };
        let memory = (mib - (mib * 75 + 999) / 1000) << 20;
        let pods = self.interfaces * (self.addresses - 1) + 2;
        [
            ("cpu", self.cpus * 1000),
            ("memory", memory),
            ("pods", pods),
            ("ephemeral-storage", 20 << 30),
            (GPU, self.count_gpus()),
        ]
        .into_iter()
        .filter(|(_, amount)| *amount > 0)
        .map(|(name, amount)| (name.into(), amount))
        .collect()
    }

    pub fn compute_allocatable(&self) -> ResourceAmounts {
        let mut allocatable = self.compute_capacity();
        let cpu = 70 + (self.cpus.min(4) - 2) * 5 + (self.cpus - 4).max(0) * 5 / 2;
        let memory = (255 + 11 * allocatable["pods"] + 100) << 20;
        for (name, reserved) in [("cpu", cpu), ("memory", memory), ("ephemeral-storage", 3 << 30)] {
            *allocatable.get_mut(name).unwrap() -= reserved;
        }
        allocatable
    }
}

pub fn build_catalog() -> Value {
    let describe = |instance_type: &InstanceType| {
        let spot: Value =
            instance_type.zones.iter().map(|zone| (*zone, instance_type.compute_price(zone, "spot"))).collect();
        let mut entry = json!({"name": instance_type.name, "arch": instance_type.get_arch(), "vcpus": instance_type.cpus,
            "memoryMiB": instance_type.memory_gib * 1024, "enis": instance_type.interfaces, "ipv4PerEni": instance_type.addresses,
            "cpuManufacturer": "intel", "hypervisor": "nitro", "ebsAttachments": {"max": 28, "shared": true},
            "zones": instance_type.zones, "onDemand": instance_type.on_demand, "spot": spot});
        if instance_type.count_gpus() > 0 {
            entry["gpu"] = json!({"name": "t4", "manufacturer": "nvidia", "count": 1, "memoryMiB": 16384});
        }
        entry
    };
    let zones: Value =
        ZONES.iter().zip(1..).map(|(name, n)| json!({"name": name, "id": format!("euw1-az{n}")})).collect();
    json!({"region": "eu-west-1", "zones": zones, "instanceTypes": INSTANCE_TYPES.iter().map(describe).collect::<Value>()})
}
