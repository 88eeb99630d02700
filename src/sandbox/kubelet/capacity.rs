//! A node's capacity and allocatable. The controller's predictions are tested against this independent implementation.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{ImageFamily, SimulatedMachine};
use crate::sandbox::rest::as_str;

const MIB: i64 = 1 << 20;
const GIB: i64 = 1 << 30;
const STORAGE: &str = "ephemeral-storage";

/// Millicores for `cpu`, and whole units for the rest.
pub type ResourceAmounts = BTreeMap<String, i64>;

/// The sizes of a machine's EBS volumes in GiB, by device.
pub struct VolumeSizes(Vec<(String, i64)>);

impl VolumeSizes {
    pub fn from_mappings(mappings: &[Value]) -> Self {
        let disk = |mapping: &Value| {
            Some((as_str(&mapping["DeviceName"]).into(), as_str(&mapping["Ebs"]["VolumeSize"]).parse().ok()?))
        };
        Self(mappings.iter().filter_map(disk).collect())
    }
}

/// Parses `quantity` in the unit of `resource`. Returns 0 if it is invalid.
pub fn parse_quantity(resource: &str, quantity: &str) -> i64 {
    let number = quantity.trim_end_matches(char::is_alphabetic);
    let suffix = &quantity[number.len()..];
    let power = suffix
        .chars()
        .next()
        .and_then(|letter| "KMGTPE".find(letter.to_ascii_uppercase()))
        .map_or(0, |index| index + 1);
    let scale = match suffix {
        "m" => 1e-3,
        "u" => 1e-6,
        "n" => 1e-9,
        _ => f64::powi(if suffix.ends_with('i') { 1024.0 } else { 1000.0 }, power as i32),
    };
    let value = number.parse().unwrap_or(0.0) * scale * if resource == "cpu" { 1000.0 } else { 1.0 };
    ((value * 1e3).round() / 1e3).ceil() as i64
}

pub fn format_quantities(amounts: &ResourceAmounts) -> Value {
    let format_amount =
        |resource: &str, amount| if resource == "cpu" { format!("{amount}m") } else { format!("{amount}") };
    amounts.iter().map(|(resource, amount)| (resource, format_amount(resource, amount))).collect()
}

impl SimulatedMachine {
    pub(super) fn compute_capacity(&self) -> ResourceAmounts {
        let (hardware, bootstrap) = (&self.hardware, &self.bootstrap);
        let installed = f64::from(hardware.memory_mib) - if hardware.arch == "arm64" { 64.0 } else { 0.0 };
        let memory = (installed - (installed * 0.075).ceil()) * (1.0 - self.world.memory_shortfall);
        let (device, default_size) = match bootstrap.family {
            Some(ImageFamily::Bottlerocket) => ("/dev/xvdb", 20),
            Some(ImageFamily::Windows { .. }) => ("/dev/sda1", 50),
            _ => ("/dev/xvda", 20),
        };
        let disks = &self.disks.0;
        let volume =
            disks.iter().find(|(name, _)| name == device).or(disks.first().filter(|_| bootstrap.family.is_none()));
        let local = hardware.local_nvme_gb.or(hardware.local_other_gb).filter(|_| bootstrap.local_raid);
        let storage =
            local.map_or(volume.map_or(default_size, |(_, size)| *size) * GIB, |size| i64::from(size) * 1_000_000_000);
        let vcpus = hardware.vcpus as i64;
        let per_core =
            bootstrap.pods_per_core.filter(|pods| *pods > 0).map_or(i64::MAX, |pods| pods.saturating_mul(vcpus));
        let pods = bootstrap.max_pods.unwrap_or(if self.is_windows() { 110 } else { self.compute_eni_pod_limit() });
        [("cpu", vcpus * 1000), ("memory", memory as i64 * MIB), (STORAGE, storage), ("pods", pods.min(per_core))]
            .map(|(resource, amount)| (resource.to_owned(), amount))
            .into()
    }

    pub(super) fn compute_allocatable(&self) -> ResourceAmounts {
        let (mut allocatable, bootstrap) = (self.compute_capacity(), &self.bootstrap);
        // Amazon Linux reserves memory for the ENI-based pod limit, regardless of maxPods.
        let uses_max_pods = self.is_windows() || bootstrap.family == Some(ImageFamily::Bottlerocket);
        let pods = if uses_max_pods { allocatable["pods"] } else { self.compute_eni_pod_limit() };
        let bands = [(0, 1000, 600), (1000, 2000, 100), (2000, 4000, 50), (4000, i64::MAX, 25)];
        let cpu =
            bands.iter().map(|(from, to, share)| (allocatable["cpu"].min(*to) - from).max(0) * share / 10_000).sum();
        for (resource, reserved, signal, threshold) in [
            ("cpu", cpu, "", "0"),
            ("memory", (255 + 11 * pods) * MIB, "memory.available", "100Mi"),
            (STORAGE, GIB, "nodefs.available", "10%"),
        ] {
            let parse = |quantity: &String| parse_quantity(resource, quantity);
            let threshold = bootstrap.eviction_hard.get(signal).map_or(threshold, String::as_str);
            let threshold = match threshold.strip_suffix('%').and_then(|percent| percent.parse::<f64>().ok()) {
                Some(100.0) => 0,
                Some(percent) => (allocatable[resource] as f64 * percent / 100.0).ceil() as i64,
                None => parse_quantity(resource, threshold),
            };
            let kube = bootstrap.kube_reserved.get(resource).map_or(reserved, parse);
            let system = bootstrap.system_reserved.get(resource).map_or(0, parse);
            let remaining = [kube, system, threshold].into_iter().fold(allocatable[resource], i64::saturating_sub);
            allocatable.insert(resource.into(), remaining.max(0));
        }
        allocatable
    }

    /// What device plugins and the VPC resource controller advertise.
    pub(super) fn list_devices(&self) -> ResourceAmounts {
        let (hardware, mut devices) = (&self.hardware, self.world.devices.clone());
        let mut add = |resource: &str, count: i64| {
            if count > 0 {
                devices.insert(resource.into(), count);
            }
        };
        match hardware.gpu.as_ref().map(|gpu| (gpu.manufacturer.as_str(), i64::from(gpu.count))) {
            Some(("habana", count)) => add("habana.ai/gaudi", count),
            Some((manufacturer, count)) => add(&format!("{manufacturer}.com/gpu"), count),
            None => {}
        }
        if let Some(neuron) = hardware.accelerator.as_ref().filter(|device| device.manufacturer == "aws") {
            add("aws.amazon.com/neuron", neuron.count.into());
            add("aws.amazon.com/neuroncore", i64::from(neuron.count) * i64::from(neuron.cores.unwrap_or(0)));
        }
        add("vpc.amazonaws.com/efa", self.efa_interfaces as i64);
        add("vpc.amazonaws.com/pod-eni", hardware.branch_interfaces.unwrap_or(0).into());
        add(
            "vpc.amazonaws.com/PrivateIPv4Address",
            if self.is_windows() { hardware.ipv4_per_eni as i64 - 1 } else { 0 },
        );
        devices
    }

    /// What the EBS driver reports at boot: the limit of the type, less the volumes that the machine has.
    pub(super) fn compute_volume_limit(&self) -> i64 {
        let limit = self.hardware.ebs_attachments.as_ref().map_or(27, |limit| i64::from(limit.max));
        self.world.volume_limit.unwrap_or((limit - self.disks.0.len().max(1) as i64).max(1))
    }

    pub(super) fn is_windows(&self) -> bool {
        matches!(self.bootstrap.family, Some(ImageFamily::Windows { .. }))
    }

    fn compute_eni_pod_limit(&self) -> i64 {
        i64::from(self.hardware.enis) * (self.hardware.ipv4_per_eni as i64 - 1) + 2
    }
}

#[cfg(test)]
mod tests {
    use super::parse_quantity;

    #[test]
    fn quantities_read_as_kubernetes_writes_them() {
        assert_eq!(["0.1", "250m", "2", "1500u"].map(|text| parse_quantity("cpu", text)), [100, 250, 2000, 2]);
        assert_eq!(
            ["1Ki", "1k", "1M", "1e3", "2Gi"].map(|text| parse_quantity("memory", text)),
            [1024, 1000, 1_000_000, 1000, 2 << 30]
        );
    }
}
