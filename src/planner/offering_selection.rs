//! Selects which of the offerings that a NodeClaim allows go into its launch request.

use std::collections::HashSet;

use crate::api::{NodeClaim, labels};
use crate::catalog::CapacityType;
use crate::cluster::{OfferingIndex, OfferingRef};

/// More would exceed EC2's limit on the size of a request.
pub(super) const MAX_INSTANCE_TYPES: usize = 60;

/// The offerings to request, the best first, all of one capacity type, and one for each instance type and zone. The
/// offering index must be the one built for `claim`.
pub fn select_launch_offerings<'a>(offering_index: &'a OfferingIndex, claim: &NodeClaim) -> Vec<OfferingRef<'a>> {
    let Some(offerings) = offering_index.sources.first() else { return Vec::new() };
    let requests = claim.get_requests();
    let is_usable = |offering_ref: &OfferingRef| {
        !offering_index.unavailable.contains(offering_ref.id)
            && offering_ref.get_purchase_option().commitment.is_none()
            && requests.find_exceeded(&offering_ref.offering.node_capacity.size.allocatable).is_none()
            && offering_ref.get_purchase_option().reservation.as_ref().is_none_or(|reservation| reservation.free > 0)
    };
    let mut candidates: Vec<_> = offering_index.list_source_offerings(0).filter(is_usable).collect();
    let is_ordinary = |offering_ref: &OfferingRef| !offering_ref.offering.is_specialized;
    let capacity_type = |offering_ref: &OfferingRef| offering_ref.get_purchase_option().capacity_type;
    if offerings.list_min_values().next().is_none() {
        if candidates.iter().any(is_ordinary) {
            candidates.retain(|offering_ref| {
                is_ordinary(offering_ref) || capacity_type(offering_ref) == CapacityType::Reserved
            });
        }
        if let Some(on_demand) =
            candidates.iter().copied().find(|offering_ref| capacity_type(offering_ref) == CapacityType::OnDemand)
        {
            candidates.retain(|offering_ref| {
                capacity_type(offering_ref) != CapacityType::Spot
                    || offering_ref.offering.price <= on_demand.offering.price
            });
        }
    }

    // A plan lists its preferred instance type first, and its pod assignments assume that type.
    let listed = claim.spec.requirements.iter().rfind(|requirement| requirement.key == labels::INSTANCE_TYPE);
    let planned = listed.filter(|_| claim.spec.resources.is_some()).and_then(|types| types.values().first());
    candidates.sort_by_cached_key(|offering_ref| {
        let capacity = &offering_ref.offering.node_capacity;
        let cost = offering_ref.compute_cost(requests.cpu - (capacity.size.allocatable.cpu - capacity.available.cpu));
        (capacity_type(offering_ref), cost.to_bits(), planned.is_none_or(|name| name != offering_ref.get_type_name()))
    });
    let get_purchase_kind = |offering_ref: &OfferingRef| {
        let reservation = offering_ref.get_purchase_option().reservation.as_ref();
        (capacity_type(offering_ref), reservation.map(|r| (r.is_interruptible, r.is_block.then(|| r.id.clone()))))
    };
    let (best, mut pools) = (candidates.first().map(get_purchase_kind), HashSet::new());
    candidates.retain(|offering_ref| {
        Some(get_purchase_kind(offering_ref)) == best
            && pools.insert((offering_ref.get_type_name(), offering_ref.get_purchase_option().zone))
    });

    let required_count =
        offerings.count_for_min_values(candidates.iter().map(|offering_ref| offering_ref.offering)).unwrap_or(0);
    let (mut types, mut position) = (HashSet::new(), 0);
    candidates.retain(|offering_ref| {
        position += 1;
        if types.len() < MAX_INSTANCE_TYPES || position <= required_count {
            types.insert(offering_ref.get_type_name());
        }
        types.contains(offering_ref.get_type_name())
    });
    candidates
}
