//! A partial solution: the bins so far, and the pods still unplaced.

use super::bin_types::BinType;
use super::problem::{PackingItem, PackingProblem};
use super::resource_vector::ResourceVector;

#[derive(Clone)]
pub struct Packing<'p, 'a> {
    pub problem: &'p PackingProblem<'p, 'a>,
    pub bins: Vec<Bin>,
    /// The pods added to nodes of the simulation, each load with its node index.
    pub existing_loads: Vec<(usize, BinLoad)>,
    /// By item.
    pub unplaced: Vec<u32>,
    /// By item, then zone.
    zone_counts: Vec<u32>,
    remaining_limits: Vec<i64>,
}

/// A new node.
#[derive(Clone)]
pub struct Bin {
    pub bin_type: usize,
    pub load: BinLoad,
    pub cost: f64,
}

#[derive(Clone, Default)]
pub struct BinLoad {
    /// Item indexes, each with a pod count. An item may appear more than once.
    pub pods: Vec<(usize, u32)>,
    pub size: ResourceVector,
    pub classes: u64,
}

impl BinLoad {
    pub fn add_pods(&mut self, item_index: usize, item: &PackingItem, count: u32) {
        self.pods.push((item_index, count));
        self.size = self.size + item.size * count;
        self.classes |= 1 << item.class;
    }

    pub fn compute_dual_value(&self, get_value: impl Fn(usize) -> f32) -> f64 {
        self.pods.iter().map(|&(item, count)| f64::from(get_value(item) * count as f32)).sum()
    }
}

pub fn sum_costs(bins: &[Bin]) -> f64 {
    bins.iter().map(|bin| bin.cost).sum()
}

impl<'p, 'a> Packing<'p, 'a> {
    pub fn new(problem: &'p PackingProblem<'p, 'a>) -> Self {
        Self {
            problem,
            bins: Vec::new(),
            existing_loads: Vec::new(),
            unplaced: problem.items.iter().map(|item| item.count).collect(),
            zone_counts: vec![0; problem.items.len() * problem.zone_count],
            remaining_limits: problem.simulation.limits.remaining.clone(),
        }
    }

    pub fn list_unplaced_items(&self) -> impl Iterator<Item = usize> {
        (0..self.unplaced.len()).filter(|&item| self.unplaced[item] > 0)
    }

    /// Lower is better: the number of unplaced pods, then the cost.
    pub fn compute_score(&self) -> (u32, f64) {
        (self.unplaced.iter().sum(), sum_costs(&self.bins))
    }

    /// How many more pods of `item` the zone must get.
    pub fn count_required(&self, item: usize, zone: usize) -> u32 {
        self.problem.items[item].quotas[zone]
            .min
            .saturating_sub(self.zone_counts[item * self.problem.zone_count + zone])
    }

    /// How many more pods of `item` the zone may get.
    pub fn count_allowed(&self, item: usize, zone: usize) -> u32 {
        let (quotas, placed) = (&self.problem.items[item].quotas, &self.zone_counts[item * self.problem.zone_count..]);
        let required: u32 = quotas.iter().zip(placed).map(|(quota, placed)| quota.min.saturating_sub(*placed)).sum();
        quotas[zone]
            .max
            .saturating_sub(placed[zone])
            .min((self.unplaced[item] + self.count_required(item, zone)).saturating_sub(required))
    }

    pub fn is_within_limits(&self, bin_type: &BinType) -> bool {
        bin_type.limit_usage.iter().all(|&(limit_index, amount)| amount <= self.remaining_limits[limit_index])
    }

    /// The cheapest bin in `zone` that fits `load`.
    pub fn find_cheapest_bin(&self, load: BinLoad, zone: usize) -> Option<Bin> {
        let mut best: Option<(usize, f64)> = None;
        for (type_index, bin_type) in self.problem.bin_types.iter().enumerate() {
            if bin_type.zone == zone
                && load.size.fits_in(&bin_type.capacity)
                && load.classes & !bin_type.classes == 0
                && self.is_within_limits(bin_type)
            {
                let cost = bin_type.compute_cost(load.size);
                best = best.filter(|best| best.1 <= cost).or(Some((type_index, cost)));
                if bin_type.offering_ref.offering.burst.is_none() {
                    break;
                }
            }
        }
        best.map(|(bin_type, cost)| Bin { bin_type, load, cost })
    }

    pub fn push(&mut self, bin: Bin) {
        self.update_usage(&bin, 1);
        self.bins.push(bin);
    }

    /// Swap-removes the bin at `bin_index`: the last bin takes its index.
    pub fn remove(&mut self, bin_index: usize) -> Bin {
        let bin = self.bins.swap_remove(bin_index);
        self.update_usage(&bin, -1);
        bin
    }

    pub fn truncate(&mut self, bin_count: usize) {
        while self.bins.len() > bin_count {
            self.remove(self.bins.len() - 1);
        }
    }

    fn update_usage(&mut self, bin: &Bin, sign: i32) {
        let bin_type = &self.problem.bin_types[bin.bin_type];
        bin_type
            .limit_usage
            .iter()
            .for_each(|&(limit_index, amount)| self.remaining_limits[limit_index] -= amount * i64::from(sign));
        self.update_counts(&bin.load, bin_type.zone, sign);
    }

    pub fn update_counts(&mut self, load: &BinLoad, zone: usize, sign: i32) {
        for &(item, count) in &load.pods {
            let (change, zone_count) =
                (count as i32 * sign, &mut self.zone_counts[item * self.problem.zone_count + zone]);
            *zone_count = zone_count.saturating_add_signed(change);
            self.unplaced[item] = self.unplaced[item].saturating_add_signed(-change);
        }
    }
}
