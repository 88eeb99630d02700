//! The internal node class, into which both an EC2NodeClass and an Auto Mode NodeClass are converted.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use kube::core::ObjectMeta;
use serde::{Deserialize, Serialize};

use super::offerings::Reservation;
use super::size::ReservedResources;
use super::{AutoModeSettings, InstanceType, InstanceTypeFacts};
use crate::api::conditions::READY;
use crate::api::ec2_node_class::{
    BlockDeviceMapping, Ebs, Ec2NodeClassSpec, Family, Image, InterfaceType, NetworkInterface, NodeClassStatus,
};
use crate::api::{AutoNodeClass, ClassKind, Condition, Ec2NodeClass, Labels, NodeClassRef, hash, labels};

const HOURS_PER_MONTH: f64 = 730.0;

#[derive(Clone, Debug, PartialEq)]
pub struct NodeClass {
    pub name: String,
    pub kind: ClassKind,
    /// Whether nodes may be launched. A class that no controller has reconciled, such as one from a file, counts as
    /// ready.
    pub ready: bool,
    /// Whether a controller has reconciled the class.
    pub resolved: bool,
    pub metadata: ObjectMeta,
    pub family: Family,
    /// For an Auto Mode class, the part of it that an EC2NodeClass can express.
    pub spec: Ec2NodeClassSpec,
    /// The rest of an Auto Mode class.
    pub auto_mode: Option<AutoModeSettings>,
    pub status: NodeClassStatus,
    pub observed: ObservedState,
    pub(super) disks: Vec<BlockDeviceMapping>,
    pub(super) reserved_resources: ReservedResources,
    pub(super) reservations: Vec<Arc<Reservation>>,
}

/// What AWS said about a class that its status has no field for. It is kept in an annotation, so that a standby
/// and `dovetail plan` know it too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ObservedState {
    /// By subnet id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub free_addresses: BTreeMap<String, i64>,
    /// Until when an `@latest` alias keeps the images in the status.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub images_cached_until: Option<Timestamp>,
    /// By reservation id.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub free_instances: BTreeMap<String, i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub placement_group: Option<PlacementGroup>,
    /// The ids of the zones that a zonal shift has left.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shifted_zones: Vec<String>,
    /// A digest of the cluster's CA, which is part of the drift hash.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authority: Option<String>,
}

impl ObservedState {
    pub const ANNOTATION: &str = "dovetail.sh/observed";
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PlacementGroup {
    pub id: String,
    /// cluster, spread or partition.
    pub strategy: String,
    pub partitions: i32,
}

impl From<&Ec2NodeClass> for NodeClass {
    fn from(class: &Ec2NodeClass) -> Self {
        Self::new(&class.metadata, class.spec.clone(), None, class.status.clone())
    }
}

impl From<&AutoNodeClass> for NodeClass {
    fn from(class: &AutoNodeClass) -> Self {
        let (spec, auto_mode) = AutoModeSettings::split_class(class);
        Self::new(&class.metadata, spec, Some(auto_mode), class.status.clone())
    }
}

/// An AL2023 class named `default`, with default settings.
impl Default for NodeClass {
    fn default() -> Self {
        Self::from(&Ec2NodeClass::new("default", Ec2NodeClassSpec::default()))
    }
}

impl NodeClass {
    fn new(
        metadata: &ObjectMeta,
        spec: Ec2NodeClassSpec,
        auto_mode: Option<AutoModeSettings>,
        status: Option<NodeClassStatus>,
    ) -> Self {
        let status = status.unwrap_or_default();
        let resolved = !status.conditions.is_empty();
        let is_ready = status.conditions.iter().any(|condition| {
            let current = condition
                .observed_generation
                .zip(metadata.generation)
                .is_none_or(|(observed_generation, generation)| observed_generation == generation);
            condition.type_ == READY && condition.status == "True" && current
        });
        let annotation =
            metadata.annotations.as_ref().and_then(|annotations| annotations.get(ObservedState::ANNOTATION));
        let observed: ObservedState = annotation.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let family = spec.get_family();
        let disks = spec.block_device_mappings.clone().filter(|disks| !disks.is_empty());
        let disks = disks.unwrap_or_else(|| build_default_disks(family));
        Self {
            name: metadata.name.clone().unwrap_or_default(),
            kind: if auto_mode.is_some() { ClassKind::AutoMode } else { ClassKind::Ec2 },
            ready: (is_ready || !resolved) && metadata.deletion_timestamp.is_none(),
            resolved,
            metadata: ObjectMeta { managed_fields: None, ..metadata.clone() },
            reserved_resources: ReservedResources::new(&spec, &disks),
            reservations: status.capacity_reservations.iter().filter_map(|r| Reservation::new(r, &observed)).collect(),
            family,
            spec,
            auto_mode,
            status,
            observed,
            disks,
        }
    }

    pub fn to_reference(&self) -> NodeClassRef {
        NodeClassRef::new(self.kind, &self.name)
    }

    /// Whether it is known to be unable to launch, as opposed to not checked yet.
    pub fn is_unusable(&self) -> bool {
        let is_unready = |condition: &Condition| condition.type_ == READY && condition.status == "False";
        self.metadata.deletion_timestamp.is_some() || self.status.conditions.iter().any(is_unready)
    }

    pub fn compute_drift_hash(&self, ca_bundle: &str) -> String {
        let hash = hash::hash_node_class(&self.spec, ca_bundle);
        match &self.auto_mode {
            None => hash,
            Some(AutoModeSettings { fips, settings, .. }) => {
                hash::hash_fnv(format!("{hash}{fips}{settings}")).to_string()
            }
        }
    }

    pub fn get_reservation(&self, id: &str) -> Option<&Arc<Reservation>> {
        self.reservations.iter().find(|reservation| reservation.id == id)
    }

    /// The labels that every node of the class has.
    pub fn build_labels(&self) -> Labels {
        let values = [
            (self.kind.label_key(), Some(self.name.as_str())),
            (labels::OS, Some(if self.family.is_windows() { "windows" } else { "linux" })),
            (labels::WINDOWS_BUILD, self.family.get_windows_build()),
            (labels::PLACEMENT_GROUP_ID, self.observed.placement_group.as_ref().map(|group| group.id.as_str())),
        ];
        values.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into()))).collect()
    }

    /// Returns the cost of a node's volumes, in dollars per hour at us-east-1's list prices.
    pub fn compute_disk_cost(&self) -> f64 {
        self.disks.iter().filter_map(|disk| disk.ebs.as_ref()).map(compute_monthly_cost).sum::<f64>() / HOURS_PER_MONTH
    }

    /// The volumes that a node of this type gets.
    pub fn build_disks(&self, instance_type: &InstanceType) -> Vec<BlockDeviceMapping> {
        let mut disks = self.disks.clone();
        if self.auto_mode.is_some()
            && self.get_local_storage(&instance_type.facts).is_some()
            && let Some(data) = disks.last_mut().and_then(|disk| disk.ebs.as_mut())
        {
            *data = Ebs { kms_key_id: data.kms_key_id.take(), ..build_gp3_volume("20Gi") };
        }
        disks
    }

    /// The bytes of the type's local disks, if the class puts the pods' ephemeral storage on them.
    pub fn get_local_storage(&self, facts: &InstanceTypeFacts) -> Option<i64> {
        let bytes = |gigabytes: u32| i64::from(gigabytes) * 1_000_000_000;
        if self.auto_mode.is_some() {
            return facts.local_nvme_gb.map(bytes).filter(|local| *local > self.reserved_resources.volume_bytes);
        }
        let policy = self.spec.instance_store_policy.filter(|_| !self.family.is_windows());
        policy.and(facts.local_nvme_gb.or(facts.local_other_gb)).map(bytes)
    }

    /// The image that a node of this type boots.
    pub fn find_image(&self, instance_type: &InstanceType) -> Option<&Image> {
        let facts = &instance_type.facts;
        let present = |is_present: bool| is_present.then_some("1");
        self.status.amis.iter().find(|image| {
            image.requirements.iter().all(|requirement| match requirement.key.as_str() {
                labels::ARCH => requirement.matches_value(Some(&facts.arch)),
                labels::GPU_COUNT => requirement.matches_value(present(facts.gpu.is_some())),
                labels::ACCELERATOR_COUNT => requirement.matches_value(present(facts.accelerator.is_some())),
                labels::OS | labels::WINDOWS_BUILD => true,
                _ => requirement.matches_labels(&instance_type.labels),
            })
        })
    }

    pub fn interfaces(&self) -> &[NetworkInterface] {
        self.spec.network_interfaces.as_deref().unwrap_or_default()
    }

    /// Returns the reason why `instance_type` is incompatible with this class, if it is.
    pub fn find_incompatibility(&self, instance_type: &InstanceType) -> Option<&'static str> {
        let facts = &instance_type.facts;
        let nested = self.spec.cpu_options.as_ref().and_then(|options| options.nested_virtualization.as_deref());
        let strategy = self.observed.placement_group.as_ref().map(|group| &group.strategy);
        let is_too_small = || facts.vcpus < 2 || matches!(facts.split_name().1, "nano" | "micro" | "small");
        Some(if self.family == Family::Al2023 && facts.name.starts_with("a1.") {
            "AL2023 does not run on a1"
        } else if self.family.is_windows() && facts.arch != "amd64" {
            "Windows runs on amd64 only"
        } else if self.auto_mode.is_some() && is_too_small() {
            "Auto Mode classes use neither one CPU nor the sizes nano, micro and small"
        } else if self.spec.connection_tracking.is_some() && facts.hypervisor == "xen" {
            "connectionTracking needs a Nitro type"
        } else if nested == Some("enabled") && !facts.nested_virtualization {
            "the type lacks nested virtualization"
        } else if strategy.is_some_and(|strategy| facts.unsupported_placements.contains(strategy)) {
            "the type does not support the placement group's strategy"
        } else if !self.interfaces().iter().all(|interface| can_attach_interface(facts, interface))
            || self.iter_efa_only_interfaces().count() > facts.efa_interfaces.unwrap_or(0).into()
        {
            "the type cannot attach the class's networkInterfaces"
        } else if !self.status.amis.is_empty() && self.find_image(instance_type).is_none() {
            "none of the class's images suits the type"
        } else {
            return None;
        })
    }

    pub(super) fn iter_efa_only_interfaces(&self) -> impl Iterator<Item = &NetworkInterface> {
        self.interfaces().iter().filter(|interface| interface.interface_type == InterfaceType::EfaOnly)
    }
}

fn can_attach_interface(facts: &InstanceTypeFacts, interface: &NetworkInterface) -> bool {
    let slots = match interface.network_card_index {
        0 => Some(&facts.enis),
        card => facts.network_cards.get(card as usize),
    };
    slots.is_some_and(|slots| interface.device_index < i32::from(*slots))
}

pub(super) fn build_gp3_volume(size: &str) -> Ebs {
    Ebs { volume_size: Some(size.into()), volume_type: Some("gp3".into()), encrypted: Some(true), ..Ebs::default() }
}

/// The family's disks. The last holds the pods' ephemeral storage.
pub(super) fn build_default_disks(family: Family) -> Vec<BlockDeviceMapping> {
    let disks: &[(&str, &str)] = match family {
        Family::Al2 | Family::Al2023 => &[("/dev/xvda", "20Gi")],
        Family::Bottlerocket => &[("/dev/xvda", "6Gi"), ("/dev/xvdb", "20Gi")],
        Family::Windows2019 | Family::Windows2022 | Family::Windows2025 => &[("/dev/sda1", "50Gi")],
        Family::Custom => &[],
    };
    let disk = |&(device, size): &(&str, &str)| BlockDeviceMapping {
        device_name: Some(device.into()),
        root_volume: None,
        ebs: Some(build_gp3_volume(size)),
    };
    disks.iter().map(disk).collect()
}

fn compute_monthly_cost(volume: &Ebs) -> f64 {
    let size = volume.get_size_gib().unwrap_or(0) as f64;
    let excess = |amount: Option<i64>, included: i64| (amount.unwrap_or(0).max(included) - included) as f64;
    match volume.volume_type.as_deref() {
        Some("gp3") => size * 0.08 + excess(volume.iops, 3000) * 0.005 + excess(volume.throughput, 125) * 0.04,
        Some("io1" | "io2") => size * 0.125 + excess(volume.iops, 0) * 0.065,
        Some("st1") => size * 0.045,
        Some("sc1") => size * 0.015,
        Some("standard") => size * 0.05,
        _ => size * 0.10,
    }
}
