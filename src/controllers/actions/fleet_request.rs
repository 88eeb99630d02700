//! Builds a claim's CreateFleet request, and maps EC2's launch errors to unavailable offerings.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::ec2_node_class::Subnet;
use crate::api::{Labels, NodeClaim, NodeClaimSpec, labels};
use crate::aws::{Aws, Error, FleetCandidate, FleetError, FleetParams, PreparedFleet};
use crate::bootstrap;
use crate::catalog::{CapacityType, Catalog, InstanceType, NodeClass, Overlays};
use crate::cluster::{SourceOfferings, UnavailableOfferings};
use crate::controllers::runtime::cluster_info::ClusterInfo;
use crate::controllers::state::class_backoff::FailureCause;

/// Returns the fleet overrides in the order of `candidates`. Calls `select_subnet` once for each zone, with the first
/// instance type listed in it.
pub fn build_overrides<'a>(
    candidates: &[crate::cluster::OfferingRef<'a>],
    mut select_subnet: impl FnMut(&'a NodeClass, &str, &InstanceType) -> Option<&'a Subnet>,
) -> Vec<FleetCandidate<'a>> {
    let mut subnets = BTreeMap::new();
    let in_subnet = |choice: &crate::cluster::OfferingRef<'a>| {
        let (offerings, option) = (choice.source, choice.get_purchase_option());
        let (zone, instance_type) = (offerings.get_zone(choice.offering), offerings.get_instance_type(choice.offering));
        let subnet = (*subnets.entry(zone).or_insert_with(|| select_subnet(&offerings.class, zone, instance_type)))?;
        Some(FleetCandidate {
            instance_type,
            zone: &subnet.zone,
            subnet: &subnet.id,
            capacity_type: option.capacity_type,
            reservation: option.reservation.clone(),
        })
    };
    candidates.iter().filter_map(in_subnet).collect()
}

/// Returns a claim and on-demand overrides that are representative of a pool's launches, for a dry run.
pub fn build_sample_launch(offerings: &SourceOfferings) -> (NodeClaim, Vec<FleetCandidate<'_>>) {
    let choices = offerings.sample_offerings().into_iter().filter_map(|offering| {
        let subnet =
            offerings.class.status.subnets.iter().find(|subnet| subnet.zone == offerings.get_zone(offering))?;
        Some(FleetCandidate {
            instance_type: offerings.get_instance_type(offering),
            zone: &subnet.zone,
            subnet: &subnet.id,
            capacity_type: CapacityType::OnDemand,
            reservation: None,
        })
    });
    let mut claim = NodeClaim::new("validation", NodeClaimSpec::default());
    claim
        .labels_mut()
        .extend(offerings.labels.get_key_value(labels::TENANCY).map(|(key, value)| (key.clone(), value.clone())));
    (claim, choices.collect())
}

/// Returns the annotations that record which kinds of overlay affect a launch. With a price overlay, EC2 is told to
/// follow the order of the overrides.
pub fn build_overlay_annotations(overlays: &Overlays, candidates: &[crate::cluster::OfferingRef]) -> Labels {
    let keys = candidates.iter().flat_map(|choice| {
        let labels = choice.get_labels();
        overlays.list_annotations(move |key| labels.get(key))
    });
    keys.map(|key| (key.into(), "true".into())).collect()
}

pub fn build_fleet<'a>(
    aws: &Aws,
    manages_reservations: bool,
    cluster_info: &'a ClusterInfo,
    claim: &'a NodeClaim,
    class: &'a NodeClass,
    choices: &'a [FleetCandidate<'a>],
) -> Result<PreparedFleet<'a>, FailureCause> {
    aws.prepare_fleet(FleetParams {
        claim,
        class,
        cluster: &cluster_info.cluster,
        candidates: choices,
        manages_reservations,
    })
    .map_err(|error| {
        let reason = match error {
            bootstrap::Error::TooLarge(_) => "UserDataSizeLimitExceeded",
            bootstrap::Error::Malformed { .. } => "UserDataMalformed",
            bootstrap::Error::NoServiceCidr => "ClusterCIDRResolutionFailed",
        };
        FailureCause::new(reason, error)
    })
}

/// The set of offerings that a launch error makes unavailable.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum ErrorScope {
    /// EC2 has no capacity in one offering.
    Offering,
    /// One offering, for the current generation of the class. Also the scope of any unrecognized permanent error.
    ClassOffering,
    /// Every instance type that is at least as large and counts against the same vCPU quota.
    Quota,
    Subnet,
    Zone,
    CapacityType,
}

impl ErrorScope {
    /// Returns `None` if a retry of the same request may succeed.
    pub fn from_error(error: &Error) -> Option<Self> {
        let mentions = |text| error.message.contains(text);
        Some(match error.code.as_str() {
            "InsufficientInstanceCapacity" if mentions("placement group") => Self::Zone,
            "InsufficientInstanceCapacity"
            | "InsufficientCapacity"
            | "UnfulfillableCapacity"
            | "Unsupported"
            | "SpotMaxPriceTooLow"
            | "ReservationCapacityExceeded"
            | "InvalidCapacityReservationState.Unavailable"
            | "MaxFleetCountExceeded" => Self::Offering,
            "VcpuLimitExceeded" | "InstanceLimitExceeded" | "MaxSpotInstanceCountExceeded" => Self::Quota,
            "InsufficientFreeAddressesInSubnet" | "InsufficientCidrBlocks" | "InvalidSubnetID.NotFound" => Self::Subnet,
            "InvalidParameterValue" if mentions("free addresses") || mentions("free Ipv4 addresses") => Self::Subnet,
            "AuthFailure.ServiceLinkedRoleCreationNotPermitted" => Self::CapacityType,
            _ if error.is_transient() || error.is_propagation_delay() => return None,
            _ => Self::ClassOffering,
        })
    }
}

/// Returns the `choices` to which `failure` applies.
pub fn get_failed_overrides<'a, 'b>(
    failure: &FleetError,
    choices: &'a [FleetCandidate<'b>],
) -> &'a [FleetCandidate<'b>] {
    failure.candidate_index.map_or(choices, |index| &choices[index..=index])
}

/// Maps `failures` to the offerings that are unavailable until `until`. A subnet error excludes its zone only if
/// `has_other_subnet` is false for that zone.
pub fn compute_unavailable_offerings(
    failures: &[FleetError],
    has_other_subnet: impl Fn(&str) -> bool,
    choices: &[FleetCandidate],
    class: &NodeClass,
    catalog: &Catalog,
    until: Timestamp,
) -> Vec<UnavailableOfferings> {
    let mut failed = BTreeMap::<_, Vec<&FleetCandidate>>::new();
    for (scope, failure) in
        failures.iter().filter_map(|failure| Some((ErrorScope::from_error(&failure.error)?, failure)))
    {
        let is_blocked = |choice: &&FleetCandidate| scope != ErrorScope::Subnet || !has_other_subnet(choice.zone);
        for choice in get_failed_overrides(failure, choices).iter().filter(is_blocked) {
            let reservation = choice.reservation.as_ref().map(|reservation| &reservation.id);
            failed.entry((scope, choice.zone, choice.capacity_type, reservation)).or_default().push(choice);
        }
    }
    let build_entry = |((scope, zone, capacity_type, reservation), choices): (
        (_, &str, CapacityType, Option<&String>),
        Vec<&FleetCandidate>,
    )| {
        let by_class = UnavailableOfferings {
            class: Some(class.to_reference()),
            class_generation: class.metadata.generation,
            expires_at: until,
            ..UnavailableOfferings::default()
        };
        let by_capacity_type = UnavailableOfferings {
            capacity_type: Some(capacity_type),
            expires_at: until,
            ..UnavailableOfferings::default()
        };
        let types = |covers: &dyn Fn(&InstanceType, &InstanceType) -> bool| {
            let is_covered = |other: &&InstanceType| choices.iter().any(|choice| covers(choice.instance_type, other));
            Some(
                catalog
                    .instance_types
                    .iter()
                    .filter(is_covered)
                    .map(|instance_type| instance_type.name.clone())
                    .collect::<BTreeSet<_>>(),
            )
        };
        match scope {
            ErrorScope::Offering | ErrorScope::ClassOffering => UnavailableOfferings {
                instance_types: types(&|failed, other| failed.name == other.name),
                zone: Some(zone.into()),
                capacity_type: Some(capacity_type),
                reservation: reservation.cloned(),
                ..if scope == ErrorScope::Offering { by_capacity_type } else { by_class }
            },
            ErrorScope::Quota => {
                let shares_quota = |a: &InstanceType, b: &InstanceType| {
                    a.facts.vcpus <= b.facts.vcpus && a.get_quota_group() == b.get_quota_group()
                };
                UnavailableOfferings { instance_types: types(&shares_quota), ..by_capacity_type }
            }
            ErrorScope::Subnet | ErrorScope::Zone => UnavailableOfferings { zone: Some(zone.into()), ..by_class },
            ErrorScope::CapacityType => by_capacity_type,
        }
    };
    failed.into_iter().map(build_entry).collect()
}
