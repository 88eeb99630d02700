//! The region's zones and instance types, parsed from a catalogue file independently of the code under test.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

const UNLISTED_PRICE_PER_VCPU: f64 = 0.06;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Region {
    #[serde(rename = "region")]
    pub name: String,
    pub zones: Vec<Zone>,
    /// Sorted by name.
    pub instance_types: Vec<Arc<InstanceType>>,
}

#[derive(Deserialize)]
pub struct Zone {
    pub name: String,
    pub id: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct InstanceType {
    pub name: String,
    pub arch: String,
    pub vcpus: u64,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: u32,
    pub enis: u16,
    pub ipv4_per_eni: u64,
    pub cpu_manufacturer: String,
    pub hypervisor: String,
    pub ebs_attachments: Option<AttachmentLimit>,
    #[serde(rename = "localNvmeGB")]
    pub local_nvme_gb: Option<u32>,
    #[serde(rename = "localOtherGB")]
    pub local_other_gb: Option<u32>,
    pub gpu: Option<Device>,
    pub accelerator: Option<Device>,
    pub clock_mhz: Option<f64>,
    pub encryption_in_transit: Option<bool>,
    pub ebs_mbps: Option<u32>,
    pub network_mbps: Option<f64>,
    pub network_cards: Vec<u16>,
    pub efa_interfaces: Option<u16>,
    pub branch_interfaces: Option<u16>,
    pub nested_virtualization: bool,
    pub unsupported_placements: Vec<String>,
    pub unsupported_usage_classes: Vec<String>,
    pub zones: Vec<String>,
    pub on_demand: Option<f64>,
    pub spot: BTreeMap<String, f64>,
}

#[derive(Deserialize)]
pub struct AttachmentLimit {
    pub max: u16,
    /// Network interfaces count against the same limit.
    pub shared: bool,
}

#[derive(Deserialize)]
pub struct Device {
    pub name: String,
    pub manufacturer: String,
    pub count: u16,
    #[serde(rename = "memoryMiB")]
    pub memory_mib: Option<u32>,
    pub cores: Option<u16>,
}

impl Region {
    pub fn from_json(text: &str) -> Result<Self> {
        let region = serde_json::from_str(text.trim_start_matches('\u{feff}'));
        let mut region: Self = region.context("not a catalogue, as `dovetail catalog` writes them")?;
        ensure!(
            !region.zones.is_empty() && !region.instance_types.is_empty(),
            "the catalogue has no zones or no types"
        );
        for hardware in &region.instance_types {
            let is_valid =
                hardware.vcpus > 0 && hardware.memory_mib > 0 && hardware.enis > 0 && hardware.ipv4_per_eni > 0;
            ensure!(is_valid, "{:?} in the catalogue has no CPUs, memory or addresses", hardware.name);
        }
        region.instance_types.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(region)
    }

    pub fn find_instance_type(&self, name: &str) -> Option<&Arc<InstanceType>> {
        let index = self.instance_types.binary_search_by(|hardware| hardware.name.as_str().cmp(name)).ok()?;
        self.instance_types.get(index)
    }

    pub fn get_zone_id(&self, name: &str) -> &str {
        self.zones.iter().find(|zone| zone.name == name).map_or("", |zone| &zone.id)
    }
}

impl InstanceType {
    pub fn get_price(&self, zone: &str, spot: bool) -> Option<f64> {
        // EC2 also sells instance types that are missing from the price list.
        let unlisted = self.vcpus as f64 * UNLISTED_PRICE_PER_VCPU;
        let price = if spot { self.spot.get(zone).copied() } else { self.on_demand.or(Some(unlisted)) };
        price.filter(|_| self.zones.iter().any(|offered| offered == zone))
    }

    pub fn to_ec2_arch(&self) -> &str {
        if self.arch == "amd64" { "x86_64" } else { &self.arch }
    }

    pub fn is_metal(&self) -> bool {
        self.hypervisor.is_empty()
    }
}
