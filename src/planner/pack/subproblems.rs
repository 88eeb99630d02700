//! Splits the waiting pods into subproblems that share no offering, and so can be packed independently.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::Rc;

use fixedbitset::FixedBitSet;

use super::resource_vector::Dimensions;
use crate::api::labels;
use crate::cluster::{OfferingRef, Simulation, TopologyConstraint};
use crate::planner::first_fit::{OfferingRank, rank_offering};

pub struct Subproblem<'a> {
    pub dimensions: Dimensions<'a>,
    /// At most 64, so that a set of them fits in a `u64` bitmask.
    pub classes: Vec<OfferingClass>,
}

/// Pod equivalence groups that accept the same offerings.
pub struct OfferingClass {
    /// Of the best rank only.
    pub offerings: FixedBitSet,
    pub groups: Vec<usize>,
}

/// The worst rank comes first: its pods have no better offering, and others may use the capacity that they leave.
pub fn split_into_subproblems<'a>(simulation: &Simulation<'a>, groups: &[usize]) -> Vec<Subproblem<'a>> {
    let mut subproblems = Vec::<(OfferingRank, FixedBitSet, Vec<OfferingClass>)>::new();
    for (rank, class) in build_classes(simulation, groups) {
        let overlaps = |(other, offerings, classes): &&mut (OfferingRank, FixedBitSet, Vec<OfferingClass>)| {
            *other == rank && classes.len() < 64 && !offerings.is_disjoint(&class.offerings)
        };
        match subproblems.iter_mut().find(overlaps) {
            Some((_, offerings, classes)) => {
                offerings.union_with(&class.offerings);
                classes.push(class);
            }
            None => subproblems.push((rank, class.offerings.clone(), vec![class])),
        }
    }
    subproblems.sort_by_key(|(rank, ..)| Reverse(*rank));
    let build_subproblem = |(.., mut classes): (_, _, Vec<OfferingClass>)| {
        let mut dimensions = Dimensions::default();
        for class in &mut classes {
            let groups = simulation.groups;
            class.groups.retain(|&group_index| {
                dimensions.include_requests(
                    &groups[group_index].signature.constraints.requests,
                    groups[group_index].count_ebs_volumes(),
                )
            });
        }
        Subproblem { dimensions, classes }
    };
    subproblems.into_iter().map(build_subproblem).collect()
}

/// The class with the most offerings comes first, so that smaller ones join its subproblem.
fn build_classes(simulation: &Simulation, groups: &[usize]) -> Vec<(OfferingRank, OfferingClass)> {
    let mut tiers = BTreeMap::new();
    let mut classes = Vec::<(OfferingRank, OfferingClass)>::new();
    for &group_index in groups.iter().filter(|&&group_index| is_packable(simulation, group_index)) {
        let (group, accepted) = (
            &simulation.groups[group_index],
            simulation.get_compatible_offerings(group_index, simulation.relaxation_levels[group_index]),
        );
        let (requests, volumes) = (&group.signature.constraints.requests, group.count_ebs_volumes());
        let tiers = tiers.entry((Rc::as_ptr(&accepted), requests.extended().next().is_some())).or_insert_with(|| {
            let mut tiers = BTreeMap::<OfferingRank, (Vec<OfferingRef>, Option<usize>)>::new();
            let candidates = accepted.ones().map(|id| simulation.offering_index.get(id));
            for offering_ref in
                candidates.filter(|offering_ref| simulation.limits.check_offering(*offering_ref, None).is_ok())
            {
                tiers.entry(rank_offering(&offering_ref, group)).or_default().0.push(offering_ref);
            }
            tiers
        });
        // The most expensive offerings are the likeliest to fit a pod.
        let fits_any = |candidates: &[OfferingRef]| {
            candidates.iter().rev().any(|c| c.offering.node_capacity.fits_requests(requests, volumes))
        };
        let Some((rank, (candidates, class))) = tiers.iter_mut().find(|(_, tier)| fits_any(&tier.0)) else { continue };
        let class = *class.get_or_insert_with(|| {
            let mut offerings = simulation.offering_index.new_offering_set();
            offerings.extend(candidates.iter().map(|offering_ref| offering_ref.id));
            classes.push((*rank, OfferingClass { offerings, groups: Vec::new() }));
            classes.len() - 1
        });
        classes[class].1.groups.push(group_index);
    }
    classes.sort_by_cached_key(|(_, class)| Reverse(class.offerings.count_ones(..)));
    classes
}

/// The bin packer models limits per node and quotas per zone. Pods with other topology constraints are left to
/// `first_fit`.
fn is_packable(simulation: &Simulation, group: usize) -> bool {
    let mut checks = simulation.topology.list_checks(group, simulation.relaxation_levels[group]);
    !simulation.unassigned[group].is_empty()
        && simulation.get_spot_pool_limit(group).is_none()
        && checks.all(|check| match simulation.topology.get_key(check.counter) {
            labels::HOSTNAME => check.constraint != TopologyConstraint::Affinity,
            key => key == labels::ZONE,
        })
}
