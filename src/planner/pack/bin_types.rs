//! The non-dominated offerings for one subproblem, each with its expected cost.

use super::resource_vector::ResourceVector;
use super::subproblems::Subproblem;
use crate::catalog::CapacityType;
use crate::cluster::{OfferingRef, Simulation};
use crate::planner::launch::{FILL_WITHOUT_PLACEMENT, TARGET_SPOT_TYPE_COUNT, estimate_spot_cost};

/// The cost multiplier that makes a bin type a last resort.
const PENALTY_FACTOR: f64 = 2.0;

pub struct BinType<'a> {
    pub offering_ref: OfferingRef<'a>,
    /// An index in the catalogue.
    pub zone: usize,
    pub capacity: ResourceVector,
    /// A bitmask of the subproblem's classes that accept it.
    pub classes: u64,
    pub limit_usage: Vec<(usize, i64)>,
    /// The cost at full load.
    pub max_cost: f64,
    /// The factor by which its price is multiplied.
    markup: f64,
}

impl BinType<'_> {
    pub fn compute_cost(&self, load: ResourceVector) -> f64 {
        if self.offering_ref.offering.burst.is_none() {
            self.max_cost
        } else {
            self.offering_ref.compute_cost(load.cpu() as i64) * self.markup
        }
    }

    pub fn is_prepaid(&self) -> bool {
        self.offering_ref.get_purchase_option().is_prepaid()
    }

    fn can_substitute_for(&self, other: &Self) -> bool {
        other.capacity.fits_in(&self.capacity) && other.classes & !self.classes == 0
    }

    fn dominates(&self, other: &Self) -> bool {
        let uses_less = |&(limit_index, amount): &(usize, i64)| {
            other.limit_usage.iter().any(|d| d.0 == limit_index && d.1 >= amount)
        };
        self.can_substitute_for(other)
            && self.max_cost <= other.compute_cost(ResourceVector::default())
            && self.offering_ref.get_purchase_option().capacity_type
                == other.offering_ref.get_purchase_option().capacity_type
            && self.limit_usage.iter().all(uses_less)
    }
}

/// Cheapest first.
pub fn build_bin_types<'a>(simulation: &Simulation<'a>, subproblem: &Subproblem, pod_count: usize) -> Vec<BinType<'a>> {
    let mut offered = simulation.offering_index.new_offering_set();
    subproblem.classes.iter().for_each(|class| offered.union_with(&class.offerings));
    let leaves_slack = !simulation.snapshot.settings().placement && pod_count > 1;
    let build_bin_type = |id: usize| {
        let offering_ref = simulation.offering_index.get(id);
        let node_capacity = &offering_ref.offering.node_capacity;
        let mut capacity =
            subproblem.dimensions.to_capacity_vector(&node_capacity.available, node_capacity.size.volume_slots);
        for amount in capacity.0[..2].iter_mut().filter(|_| leaves_slack) {
            *amount = (*amount * FILL_WITHOUT_PLACEMENT as f32).floor();
        }
        let accepting = subproblem.classes.iter().enumerate().filter(|(_, class)| class.offerings.contains(id));
        let (classes, limit_usage) =
            (accepting.map(|(bit, _)| 1 << bit).sum(), simulation.limits.compute_usage(offering_ref).collect());
        let max_cost = offering_ref.compute_cost(capacity.cpu() as i64);
        BinType {
            offering_ref,
            zone: offering_ref.get_purchase_option().zone,
            capacity,
            classes,
            limit_usage,
            max_cost,
            markup: 1.0,
        }
    };
    let mut all: Vec<_> = offered.ones().map(build_bin_type).collect();
    all.sort_by_key(|bin_type| (bin_type.zone, bin_type.max_cost.to_bits()));
    let mut bin_types = Vec::new();
    for in_zone in all.chunk_by(|a, b| a.zone == b.zone) {
        let mut best = Vec::<&BinType>::new();
        for bin_type in in_zone {
            if !best.iter().rev().any(|cheaper| cheaper.dominates(bin_type)) {
                best.push(bin_type);
            }
        }
        let pods_per_zone = pod_count.div_ceil(simulation.snapshot.catalog().zones.len());
        bin_types.extend(best.into_iter().filter_map(|bin_type| {
            let markup = compute_markup(simulation, bin_type, in_zone, pods_per_zone)?;
            Some(BinType {
                markup,
                max_cost: bin_type.max_cost * markup,
                limit_usage: bin_type.limit_usage.clone(),
                ..*bin_type
            })
        }));
    }
    bin_types.sort_by_key(|bin_type| bin_type.compute_cost(ResourceVector::default()).to_bits());
    bin_types
}

/// `None` if too few instance types can substitute for `bin_type` to meet its pool's `minValues`.
fn compute_markup(simulation: &Simulation, bin_type: &BinType, in_zone: &[BinType], pod_count: usize) -> Option<f64> {
    /// Enough for a node's own address and those that its network plugin keeps warm.
    const SPARE_ADDRESSES: usize = 32;
    let OfferingRef { source: offerings, source_index: menu_id, offering, .. } = bin_type.offering_ref;
    let same_option = in_zone.iter().filter(|other| {
        (other.offering_ref.source_index, other.offering_ref.offering.option_index) == (menu_id, offering.option_index)
    });
    let substitutes = same_option.clone().filter(|other| other.can_substitute_for(bin_type));
    let mut markup = 1.0;
    if offerings.count_for_min_values(substitutes.clone().map(|other| other.offering_ref.offering)).is_err() {
        markup *= simulation.snapshot.settings().relax_min_values.then_some(PENALTY_FACTOR)?;
    }
    if bin_type.offering_ref.get_purchase_option().capacity_type == CapacityType::Spot {
        markup *= estimate_spot_cost(substitutes.clone().map(|other| other.max_cost))
            / bin_type.max_cost.max(f64::MIN_POSITIVE);
        if substitutes.take(TARGET_SPOT_TYPE_COUNT).count() < TARGET_SPOT_TYPE_COUNT
            && same_option.count() >= TARGET_SPOT_TYPE_COUNT
        {
            markup *= PENALTY_FACTOR;
        }
    }
    if offerings
        .class
        .get_free_addresses(offerings.get_zone(offering))
        .is_some_and(|free| free < (pod_count + SPARE_ADDRESSES) as i64)
    {
        markup *= PENALTY_FACTOR;
    }
    Some(markup)
}
