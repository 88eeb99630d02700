//! One instance type: the attributes that EC2 reports, and the labels and resources derived from them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{CapacityType, NodeClass, Zone};
use crate::api::{Labels, Resources, labels};

/// A reservation is billed whether or not it is used, so its price is near zero. A nonzero factor preserves the price
/// order among reserved offerings.
const RESERVED_PRICE_FACTOR: f64 = 1e-7;

/// A type as the catalogue file holds it. Prices are per hour, in the region's currency.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct InstanceTypeFacts {
    pub name: String,
    pub arch: String,
    pub vcpus: u16,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    /// The most interfaces on the default network card.
    pub enis: u16,
    pub ipv4_per_eni: u16,
    #[serde(default)]
    pub cpu_manufacturer: String,
    /// Empty on metal.
    #[serde(default)]
    pub hypervisor: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ebs_attachments: Option<EbsAttachments>,
    #[serde(rename = "localNvmeGB", skip_serializing_if = "Option::is_none")]
    pub local_nvme_gb: Option<u32>,
    /// Local disks that are not NVMe.
    #[serde(rename = "localOtherGB", skip_serializing_if = "Option::is_none")]
    pub local_other_gb: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Gpu>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accelerator: Option<Accelerator>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock_mhz: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption_in_transit: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ebs_mbps: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network_mbps: Option<u32>,
    /// The most interfaces on each card, for a type with several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub network_cards: Vec<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub efa_interfaces: Option<u16>,
    /// How many pods can have security groups of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch_interfaces: Option<u16>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub nested_virtualization: bool,
    /// The placement strategies that the type does not support.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unsupported_placements: Vec<String>,
    /// Which of `on-demand` and `spot` the type is not sold as.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unsupported_usage_classes: Vec<String>,
    pub zones: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on_demand: Option<f64>,
    /// `on_demand` is derived from the prices of similar types.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub price_estimated: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub spot: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EbsAttachments {
    pub max: u16,
    /// Whether further network interfaces take slots from the same limit.
    pub shared: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub manufacturer: String,
    pub count: u16,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Accelerator {
    pub name: String,
    pub manufacturer: String,
    pub count: u16,
    /// Neuron cores on each device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cores: Option<u16>,
}

/// A burstable type's price covers only its baseline; CPU used beyond that is billed in credits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BurstPricing {
    pub baseline_millicores: i64,
    pub credit_price_per_vcpu_hour: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct InstanceType {
    pub name: String,
    /// The well-known labels that depend on the type alone.
    pub labels: Labels,
    pub burst: Option<BurstPricing>,
    pub facts: InstanceTypeFacts,
    /// GPUs and other devices.
    pub(super) devices: Resources,
    /// By zone index; `None` where the type is not offered, else the spot price if there is one.
    zonal_spot_prices: Vec<Option<Option<f64>>>,
}

impl InstanceType {
    pub(super) fn new(facts: InstanceTypeFacts, zones: &[Zone]) -> Self {
        let get_zonal_price =
            |zone: &Zone| facts.zones.contains(&zone.name).then(|| facts.spot.get(&zone.name).copied());
        Self {
            name: facts.name.clone(),
            labels: facts.build_labels(),
            burst: facts.get_burst_pricing(),
            devices: facts.compute_devices(),
            zonal_spot_prices: zones.iter().map(get_zonal_price).collect(),
            facts,
        }
    }

    /// Returns the hourly price in the region's currency, if the type is offered in `Catalog::zones[zone_index]`.
    pub fn get_price(&self, zone_index: usize, capacity_type: CapacityType) -> Option<f64> {
        let spot = (*self.zonal_spot_prices.get(zone_index)?)?;
        match capacity_type {
            CapacityType::Spot => spot,
            CapacityType::OnDemand => self.facts.on_demand,
            CapacityType::Reserved => Some(self.facts.on_demand.unwrap_or(1.0) * RESERVED_PRICE_FACTOR),
        }
    }

    pub fn is_offered_in(&self, zone_index: usize) -> bool {
        matches!(self.zonal_spot_prices.get(zone_index), Some(Some(_)))
    }

    /// The vCPU quota that the type counts against: `standard` for the general families, and else its category.
    pub fn get_quota_group(&self) -> &str {
        match self.labels.get(labels::INSTANCE_CATEGORY).map_or("", String::as_str) {
            "a" | "c" | "d" | "h" | "i" | "im" | "is" | "m" | "r" | "t" | "z" => "standard",
            "gr" | "vt" => "g",
            category => category,
        }
    }

    /// Whether this is a metal or accelerated type, which a launch uses only if no other type is suitable.
    pub fn is_specialized(&self) -> bool {
        self.name.contains("metal") || self.facts.gpu.is_some() || self.facts.accelerator.is_some()
    }
}

impl InstanceTypeFacts {
    pub fn split_name(&self) -> (&str, &str) {
        self.name.split_once('.').unwrap_or((&self.name, ""))
    }

    pub(super) fn supports_usage(&self, usage_class: &str) -> bool {
        !self.unsupported_usage_classes.iter().any(|unsupported| unsupported == usage_class)
    }

    pub(super) fn find_invalid_value(&self) -> Option<&'static str> {
        if self.vcpus == 0 || self.memory_mib == 0 {
            Some("no CPUs or memory")
        } else if self.on_demand.iter().chain(self.spot.values()).any(|price| !(0.0..1e6).contains(price)) {
            Some("a price that is negative or past a million")
        } else {
            None
        }
    }

    fn build_labels(&self) -> Labels {
        let (family, size) = self.split_name();
        let (category, generation) = parse_family(family).unzip();
        let number = |number: Option<u32>| number.map(|number| number.to_string());
        let (gpu, accelerator) = (self.gpu.as_ref(), self.accelerator.as_ref());
        let values = [
            (labels::INSTANCE_TYPE, Some(self.name.clone())),
            (labels::ARCH, Some(self.arch.clone())),
            (labels::INSTANCE_FAMILY, Some(family.into())),
            (labels::INSTANCE_SIZE, Some(size.into())),
            (labels::INSTANCE_CATEGORY, category.map(Into::into)),
            (labels::INSTANCE_GENERATION, generation.map(Into::into)),
            (labels::INSTANCE_FLEX, Some(family.contains("-flex").to_string())),
            (labels::INSTANCE_CPU, Some(self.vcpus.to_string())),
            (labels::INSTANCE_MEMORY, Some(self.memory_mib.to_string())),
            (labels::INSTANCE_CPU_MANUFACTURER, Some(self.cpu_manufacturer.clone()).filter(|name| !name.is_empty())),
            (labels::INSTANCE_CLOCK, number(self.clock_mhz)),
            (labels::INSTANCE_HYPERVISOR, Some(self.hypervisor.clone())),
            (labels::INSTANCE_ENCRYPTION, self.encryption_in_transit.map(|supported| supported.to_string())),
            (labels::INSTANCE_LOCAL_NVME, number(self.local_nvme_gb)),
            (labels::INSTANCE_EBS_BANDWIDTH, number(self.ebs_mbps)),
            (labels::INSTANCE_NETWORK_BANDWIDTH, number(self.network_mbps)),
            (labels::GPU_NAME, gpu.map(|gpu| gpu.name.clone())),
            (labels::GPU_MANUFACTURER, gpu.map(|gpu| gpu.manufacturer.clone())),
            (labels::GPU_COUNT, gpu.map(|gpu| gpu.count.to_string())),
            (labels::GPU_MEMORY, gpu.map(|gpu| gpu.memory_mib.to_string())),
            (labels::ACCELERATOR_NAME, accelerator.map(|device| device.name.clone())),
            (labels::ACCELERATOR_MANUFACTURER, accelerator.map(|device| device.manufacturer.clone())),
            (labels::ACCELERATOR_COUNT, accelerator.map(|device| device.count.to_string())),
        ];
        values.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }

    fn compute_devices(&self) -> Resources {
        let mut devices = Resources::default();
        if let Some(gpu) = &self.gpu {
            match gpu.manufacturer.as_str() {
                "nvidia" => devices.set("nvidia.com/gpu", gpu.count.into()),
                "amd" => devices.set("amd.com/gpu", gpu.count.into()),
                "habana" => devices.set("habana.ai/gaudi", gpu.count.into()),
                _ => {}
            }
        }
        if let Some(neuron) = self.accelerator.as_ref().filter(|device| device.manufacturer == "aws") {
            devices.set("aws.amazon.com/neuron", neuron.count.into());
            devices.set("aws.amazon.com/neuroncore", i64::from(neuron.count) * i64::from(neuron.cores.unwrap_or(0)));
        }
        devices.set(NodeClass::POD_ENI, self.branch_interfaces.unwrap_or(0).into());
        devices
    }

    /// The baselines are those of the EC2 user guide's credit table; the API does not report them.
    pub(super) fn get_burst_pricing(&self) -> Option<BurstPricing> {
        let (family, size) = self.split_name();
        parse_family(family).filter(|(category, _)| *category == "t")?;
        let millicores_per_vcpu = match (family, size) {
            ("t2", "xlarge") => 225,
            ("t2", "2xlarge") => 170,
            (_, "nano") => 50,
            (_, "micro") => 100,
            (_, "small" | "medium") => 200,
            (_, "large") => 300,
            _ => 400,
        };
        Some(BurstPricing {
            baseline_millicores: millicores_per_vcpu * i64::from(self.vcpus),
            credit_price_per_vcpu_hour: if self.arch == "arm64" { 0.04 } else { 0.05 },
        })
    }
}

/// `m7i-flex` gives `m` and `7`; `u-6tb1` gives `u` and `1`.
fn parse_family(family: &str) -> Option<(&str, &str)> {
    let (category, rest) = family.split_at(family.find(|c: char| !c.is_ascii_lowercase())?);
    let rest = if rest.starts_with('-') { rest.split_once("tb")?.1 } else { rest };
    let generation = &rest[..rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len())];
    (!generation.is_empty()).then_some((category, generation))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_has_a_category_and_a_generation() {
        for (family, parts) in [("m7i-flex", ("m", "7")), ("u-6tb1", ("u", "1")), ("trn1n", ("trn", "1"))] {
            assert_eq!(parse_family(family), Some(parts));
        }
    }
}
