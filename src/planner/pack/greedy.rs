//! Builds a packing node by node, each time choosing the node with the highest dual value per unit of cost.

use super::dual_prices::DualPrices;
use super::fill::{BinFiller, CandidateBuckets, FillCandidate};
use super::packing::{Bin, BinLoad, Packing, sum_costs};
use super::problem::PackingProblem;
use super::resource_vector::ResourceVector;

/// A node that reaches this fraction of the upper bound ends the search for a better one.
const TARGET_VALUE_RATIO: f64 = 0.998;
const MAX_TRIES: usize = 24;

pub struct GreedyPacker<'p> {
    pub filler: BinFiller<'p>,
    /// By item: the factor applied to its dual value.
    pub multipliers: Vec<f32>,
    /// The amplitude of random noise in choices, as a fraction of a node's dual value.
    pub noise: f64,
    pub rng: fastrand::Rng,
}

/// Estimates for the unplaced pods, used to choose the next node.
struct DemandEstimate {
    /// By class.
    prices: Vec<DualPrices>,
    /// The item that needs the most nodes.
    most_spread_item: Option<usize>,
    /// How many more nodes are expected.
    node_count: f32,
    demand: ResourceVector,
}

impl<'p> GreedyPacker<'p> {
    pub fn new(problem: &'p PackingProblem) -> Self {
        let filler = BinFiller::new(&problem.items, problem.counter_count());
        Self { filler, multipliers: vec![1.0; problem.items.len()], noise: 0.0, rng: fastrand::Rng::with_seed(0) }
    }

    /// Packs pods into the available capacity of the simulation's nodes.
    pub fn fill_existing_nodes(&mut self, packing: &mut Packing) {
        let (problem, mut items) = (packing.problem, Vec::from_iter(packing.list_unplaced_items()));
        for (index, existing) in problem.existing_nodes.iter().enumerate() {
            items.retain(|&item| packing.unplaced[item] > 0);
            if items.is_empty() {
                return;
            }
            let available = problem.compute_available(existing);
            let fitting: Vec<_> =
                items.iter().copied().filter(|&item| problem.items[item].size.fits_in(&available)).collect();
            if !fitting.is_empty() {
                let candidates = self.build_candidates(
                    packing,
                    &fitting,
                    existing.zone,
                    (problem.existing_nodes.len() - index) as f32,
                );
                let load =
                    self.filler.fill_bin(&candidates, available, existing.classes, &problem.list_node_counts(existing));
                packing.update_counts(&load, existing.zone, 1);
                packing.existing_loads.push((existing.node_index, load));
            }
        }
    }

    /// Adds bins for the unplaced pods of `items`. Stops once they would cost more than `max_cost`.
    pub fn add_bins(&mut self, packing: &mut Packing, mut items: Vec<usize>, max_cost: f64) {
        let (start, mut spent) = (packing.bins.len(), 0.0);
        // The best early finish: how many bins precede it, the bin that takes all remaining pods, and the total cost.
        let mut best_finish: Option<(usize, Bin, f64)> = None;
        loop {
            items.retain(|&item| packing.unplaced[item] > 0);
            if items.is_empty() {
                break;
            }
            let estimate = self.estimate_demand(packing, &items);
            let bound = best_finish.as_ref().map_or(max_cost, |best_finish| best_finish.2.min(max_cost));
            if let Some(last) = self.try_single_bin(packing, &items, &estimate).filter(|last| spent + last.cost < bound)
            {
                best_finish = Some((packing.bins.len(), last.clone(), spent + last.cost));
            }
            let mix = estimate.prices.iter().flat_map(|prices| &prices.mix);
            let lower_bound: f64 =
                mix.map(|&(bin_type, node_count)| packing.problem.bin_types[bin_type].max_cost * node_count).sum();
            if estimate.prices.len() == 1 && packing.problem.has_fixed_prices() && spent + lower_bound >= bound {
                break;
            }
            let Some(bin) = self.choose_next_bin(packing, &items, &estimate) else { break };
            for _ in 0..count_bin_copies(packing, &bin) {
                if packing.is_within_limits(&packing.problem.bin_types[bin.bin_type]) {
                    spent += bin.cost;
                    packing.push(bin.clone());
                }
            }
        }
        if let Some((before, last, total)) = best_finish
            && (!items.is_empty() || total <= sum_costs(&packing.bins[start..]))
        {
            packing.truncate(before);
            packing.push(last);
        }
    }

    fn estimate_demand(&mut self, packing: &Packing, items: &[usize]) -> DemandEstimate {
        let problem = packing.problem;
        let mut demands = vec![ResourceVector::default(); problem.subproblem.classes.len()];
        for &item_index in items {
            let item = &problem.items[item_index];
            demands[item.class] = demands[item.class] + item.size * packing.unplaced[item_index];
        }
        let most_spread_item = items.iter().copied().rev().max_by_key(|&item| count_required_nodes(packing, item));
        let most_spread_item = most_spread_item.filter(|&item| count_required_nodes(packing, item) > 1);
        let prices = demands.iter().enumerate().map(|(class, &demand)| {
            let most_spread_item = most_spread_item.filter(|&item| problem.items[item].class == class);
            let spread_demand =
                most_spread_item.map(|item| (problem.items[item].size, count_required_nodes(packing, item)));
            if demand == ResourceVector::default() {
                DualPrices::default()
            } else {
                problem.compute_dual_prices(class, demand, spread_demand)
            }
        });
        let prices: Vec<_> = prices.collect();
        self.filler.step_count +=
            problem.bin_types.len() * (10 + 10 * prices.len()) + items.len() * problem.zone_count * 4;
        let node_count = prices.iter().flat_map(|prices| &prices.mix).map(|(_, node_count)| *node_count as f32).sum();
        DemandEstimate {
            prices,
            most_spread_item,
            node_count,
            demand: demands.into_iter().fold(ResourceVector::default(), |sum, demand| sum + demand),
        }
    }

    fn try_single_bin(&mut self, packing: &Packing, items: &[usize], estimate: &DemandEstimate) -> Option<Bin> {
        let problem = packing.problem;
        if estimate.most_spread_item.is_some()
            || !problem.bin_types.iter().rev().any(|bin_type| estimate.demand.fits_in(&bin_type.capacity))
        {
            return None;
        }
        let mut load = BinLoad::default();
        items.iter().for_each(|&item| load.add_pods(item, &problem.items[item], packing.unplaced[item]));
        let takes_all =
            |zone: &usize| items.iter().all(|&item| packing.count_allowed(item, *zone) == packing.unplaced[item]);
        let bins =
            (0..problem.zone_count).filter(takes_all).filter_map(|zone| packing.find_cheapest_bin(load.clone(), zone));
        bins.min_by(|a, b| a.cost.total_cmp(&b.cost)).filter(|_| self.filler.can_colocate(&load))
    }

    fn choose_next_bin(&mut self, packing: &Packing, items: &[usize], estimate: &DemandEstimate) -> Option<Bin> {
        let mut zones: Vec<_> = (0..packing.problem.zone_count)
            .filter_map(|zone| ZoneCandidate::new(packing, items, estimate, zone))
            .collect();
        // Of the zones within 2% of the best value per dollar, the one with the highest `priority` goes first.
        let best = zones.iter().map(|zone| zone.bin_types[0].1).fold(0.0, f64::max);
        zones.sort_by_cached_key(|zone| {
            let jitter = 1.0 + self.noise * 50.0 * self.rng.f64();
            (zone.bin_types[0].1 < best * 0.98, std::cmp::Reverse((zone.priority * jitter).to_bits()))
        });
        zones.into_iter().find_map(|zone| self.find_best_bin(packing, items, estimate, &zone))
    }

    fn find_best_bin(
        &mut self,
        packing: &Packing,
        items: &[usize],
        estimate: &DemandEstimate,
        zone: &ZoneCandidate,
    ) -> Option<Bin> {
        let (problem, candidates) =
            (packing.problem, self.build_candidates(packing, items, zone.zone, estimate.node_count));
        let compute_dual_value = |item_index: usize| {
            let (item, prices) = (&problem.items[item_index], &estimate.prices[problem.items[item_index].class]);
            item.size.dot(prices.per_unit)
                + if estimate.most_spread_item == Some(item_index) {
                    prices.per_node / item.max_per_node as f32
                } else {
                    0.0
                }
        };
        let (mut best, mut best_ratio, mut tries) = (None::<(Bin, f64)>, 0.0, 0);
        for &(bin_type, upper_bound) in &zone.bin_types {
            if best.is_some() && (best_ratio >= upper_bound * TARGET_VALUE_RATIO || tries >= MAX_TRIES) {
                break;
            }
            let load = self.filler.fill_bin(
                &candidates,
                problem.bin_types[bin_type].capacity,
                problem.bin_types[bin_type].classes,
                &[],
            );
            let Some(bin) = Some(load)
                .filter(|load| !load.pods.is_empty())
                .and_then(|load| packing.find_cheapest_bin(load, zone.zone))
            else {
                continue;
            };
            self.filler.step_count += problem.bin_types.len() / 2;
            let jitter = 1.0 + self.noise * self.rng.f64();
            let value = bin.load.compute_dual_value(|item| compute_dual_value(item) * self.multipliers[item])
                / bin.cost.max(1e-9)
                * jitter;
            best_ratio =
                f64::max(best_ratio, bin.load.compute_dual_value(compute_dual_value) / bin.cost.max(1e-9) - self.noise);
            tries += 1;
            best = best.filter(|best| best.1 >= value).or(Some((bin, value)));
        }
        best.map(|(bin, _)| bin)
    }

    /// Items that need nearly every one of the remaining `node_count` nodes come first, and get a bonus.
    fn build_candidates(
        &mut self,
        packing: &Packing,
        items: &[usize],
        zone: usize,
        node_count: f32,
    ) -> CandidateBuckets {
        let build_candidate = |&item: &usize| {
            let count = packing.count_allowed(item, zone).min(packing.problem.items[item].max_per_node);
            let urgency = ((count_required_nodes(packing, item) - 1) as f32 / (node_count - 1.0).max(1.0)).min(1.0);
            let quota_bonus = if packing.count_required(item, zone) > 0 { 0.05 } else { 0.0 };
            let jitter = self.noise as f32 * 5.0 * self.rng.f32();
            (count > 0).then(|| FillCandidate {
                item,
                count,
                bonus: urgency * urgency + quota_bonus + self.multipliers[item] - 1.0 + jitter,
            })
        };
        let mut buckets = CandidateBuckets::default();
        for candidate in items.iter().filter_map(build_candidate) {
            buckets[if candidate.bonus > 0.25 { 0 } else { packing.problem.items[candidate.item].bucket }]
                .push(candidate);
        }
        buckets[0].sort_by(|a, b| b.bonus.total_cmp(&a.bonus));
        buckets
    }
}

/// The options for a new node in one zone.
struct ZoneCandidate {
    zone: usize,
    /// The bin types, each with the upper bound of its dual value per dollar, the best first. Never empty.
    bin_types: Vec<(usize, f64)>,
    /// The dual value of the pods that the zone must get, plus 1% of that of the pods that it may get.
    priority: f64,
}

impl ZoneCandidate {
    fn new(packing: &Packing, items: &[usize], estimate: &DemandEstimate, zone: usize) -> Option<Self> {
        let problem = packing.problem;
        let (mut demand, mut classes, mut priority) = (ResourceVector::default(), 0_u64, 0.0);
        for &item_index in items {
            let (item, allowed) = (&problem.items[item_index], packing.count_allowed(item_index, zone));
            demand = demand + item.size * allowed.min(item.max_per_node);
            classes |= u64::from(allowed > 0) << item.class;
            priority += f64::from(item.dual_value)
                * (f64::from(packing.count_required(item_index, zone)) + f64::from(allowed) / 100.0);
        }
        let most_spread_item = estimate
            .most_spread_item
            .filter(|&item| packing.count_allowed(item, zone) > 0)
            .map(|item| problem.items[item].size);
        let usable = |(_, bin_type): &(usize, &super::bin_types::BinType)| {
            bin_type.zone == zone && bin_type.classes & classes != 0 && packing.is_within_limits(bin_type)
        };
        let compute_upper_bound = |(type_index, bin_type): (usize, &super::bin_types::BinType)| {
            let (packable, fits_spread_item) = (
                demand.zip_with(bin_type.capacity, f32::min),
                most_spread_item.is_some_and(|size| size.fits_in(&bin_type.capacity)),
            );
            let prices =
                estimate.prices.iter().enumerate().filter(|(class, _)| (bin_type.classes & classes) >> class & 1 == 1);
            let dual_values = prices.map(|(_, prices)| {
                // As a tie-break, the larger part of the mix goes first, which keeps the remaining demand balanced.
                let in_mix =
                    prices.mix.iter().filter(|(other, _)| problem.bin_types[*other].capacity == bin_type.capacity);
                let share = in_mix
                    .map(|(_, node_count)| {
                        *node_count as f32 * bin_type.capacity.cpu() / estimate.demand.cpu().max(1.0)
                    })
                    .sum::<f32>();
                (packable.dot(prices.per_unit) + if fits_spread_item { prices.per_node } else { 0.0 })
                    * (1.0 + share.min(1.0) / 1000.0)
            });
            (type_index, f64::from(dual_values.fold(0.0, f32::max)) / bin_type.compute_cost(packable).max(1e-9))
        };
        let mut bin_types: Vec<_> =
            problem.bin_types.iter().enumerate().filter(usable).map(compute_upper_bound).collect();
        bin_types.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
        (!bin_types.is_empty()).then_some(Self { zone, bin_types, priority })
    }
}

fn count_required_nodes(packing: &Packing, item: usize) -> u32 {
    packing.unplaced[item].div_ceil(packing.problem.items[item].max_per_node)
}

/// How many copies of `bin` to add: half as many as the unplaced pods allow, as the rest may pack better with other
/// pods.
fn count_bin_copies(packing: &Packing, bin: &Bin) -> u32 {
    let (zone, mut pods) = (packing.problem.bin_types[bin.bin_type].zone, bin.load.pods.clone());
    pods.sort_unstable();
    let times =
        |same: &[(usize, u32)]| packing.count_allowed(same[0].0, zone) / same.iter().map(|pods| pods.1).sum::<u32>();
    (pods.chunk_by(|a, b| a.0 == b.0).map(times).min().unwrap_or(0) / 2).max(1)
}
