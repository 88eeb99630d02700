//! Searches for a low-cost packing: repeated greedy attempts that reweight hard-to-pack pods, then local search over a
//! few nodes at a time.

use super::exact;
use super::greedy::GreedyPacker;
use super::packing::{Bin, Packing, sum_costs};
use super::problem::PackingProblem;

/// The search stops when the cost is within this factor of the pods' dual value.
const TARGET_COST_RATIO: f64 = 1.005;
const MAX_ATTEMPTS: usize = 30;
/// How many consecutive local search iterations may bring no improvement, plus one for each node.
const MAX_STALLED_ITERATIONS: usize = 30;

/// `max_steps` bounds the steps taken beyond the first attempt.
pub fn solve_packing<'p, 'a>(problem: &'p PackingProblem<'p, 'a>, max_steps: usize) -> Packing<'p, 'a> {
    let (mut start, mut greedy) = (Packing::new(problem), GreedyPacker::new(problem));
    greedy.fill_existing_nodes(&mut start);
    let attempt = |greedy: &mut GreedyPacker| {
        let mut packing = start.clone();
        greedy.add_bins(&mut packing, start.list_unplaced_items().collect(), f64::INFINITY);
        packing
    };
    let mut best = attempt(&mut greedy);
    if start.compute_score().0 <= exact::MAX_PODS {
        let all: Vec<_> = (0..best.bins.len()).rev().collect();
        repack_bins(&mut best, &mut greedy, &all);
        return best;
    }
    let (initial_steps, mut latest) = (greedy.filler.step_count, best.clone());
    let target_cost = TARGET_COST_RATIO * best.bins.iter().map(|bin| compute_dual_value(problem, bin)).sum::<f64>();
    for _ in 1..MAX_ATTEMPTS.min(problem.items.len()) {
        if greedy.filler.step_count > max_steps / 2 || sum_costs(&best.bins) <= target_cost {
            break;
        }
        update_multipliers(&latest, &mut greedy.multipliers);
        latest = attempt(&mut greedy);
        if latest.compute_score() < best.compute_score() {
            best = latest.clone();
        }
    }
    greedy.multipliers.fill(1.0);
    greedy.noise = 0.01;
    let (mut best_cost, mut stalled_count) = (sum_costs(&best.bins), 0);
    while best.bins.len() > 1
        && greedy.filler.step_count < initial_steps + max_steps
        && best_cost > target_cost
        && stalled_count < MAX_STALLED_ITERATIONS + best.bins.len()
    {
        let chosen = sample_wasteful_bins(&best, &mut greedy.rng);
        greedy.filler.step_count += best.bins.len();
        repack_bins(&mut best, &mut greedy, &chosen);
        let current_cost = sum_costs(&best.bins);
        (best_cost, stalled_count) =
            if current_cost < best_cost - 1e-6 { (current_cost, 0) } else { (best_cost, stalled_count + 1) };
    }
    best
}

fn compute_dual_value(problem: &PackingProblem, bin: &Bin) -> f64 {
    bin.load.compute_dual_value(|item| problem.items[item].dual_value)
}

/// Raises the `multipliers` of items on wasteful nodes, so that the next attempt packs them early.
fn update_multipliers(packing: &Packing, multipliers: &mut [f32]) {
    let items = &packing.problem.items;
    let mut charged = vec![(0.0, 0.0); items.len()];
    for bin in &packing.bins {
        let ratio = (bin.cost
            / bin.load.compute_dual_value(|item| items[item].dual_value * multipliers[item]).max(1e-9))
        .clamp(0.5, 2.0);
        for &(item, count) in &bin.load.pods {
            charged[item] = (charged[item].0 + ratio as f32 * count as f32, charged[item].1 + count as f32);
        }
    }
    for (multiplier, (total, pods)) in multipliers.iter_mut().zip(charged).filter(|(_, (_, pods))| *pods > 0.0) {
        *multiplier *= (total / pods).sqrt();
    }
}

/// A few random bin indexes, in descending order. Bins that waste more are likelier.
fn sample_wasteful_bins(packing: &Packing, rng: &mut fastrand::Rng) -> Vec<usize> {
    let waste = |&bin_index: &usize| {
        1.0 - compute_dual_value(packing.problem, &packing.bins[bin_index]) / packing.bins[bin_index].cost.max(1e-9)
    };
    let mut chosen = Vec::new();
    for sample_size in [4, 2, 2, 1, 1].into_iter().take(rng.usize(2..=5)) {
        let drawn = (0..sample_size).map(|_| rng.usize(..packing.bins.len()));
        chosen.extend(drawn.max_by(|a, b| waste(a).total_cmp(&waste(b))));
    }
    chosen.sort_unstable_by(|a, b| b.cmp(a));
    chosen.dedup();
    chosen
}

/// Repacks the pods of the `chosen` bins, and keeps the result unless it is worse.
fn repack_bins(packing: &mut Packing, greedy: &mut GreedyPacker, chosen: &[usize]) {
    let mut items: Vec<_> =
        chosen.iter().flat_map(|&bin_index| &packing.bins[bin_index].load.pods).map(|pods| pods.0).collect();
    items.sort_unstable();
    items.dedup();
    let count_unplaced = |packing: &Packing| items.iter().map(|&item| packing.unplaced[item]).sum::<u32>();
    let unplaced_before = count_unplaced(packing);
    let old: Vec<_> = chosen.iter().map(|&bin_index| packing.remove(bin_index)).collect();
    let (kept, max_cost) = (packing.bins.len(), sum_costs(&old) + 1e-7);
    if count_unplaced(packing) <= exact::MAX_PODS {
        let found = exact::solve_exactly(packing, &mut greedy.filler, &items, sum_costs(&old));
        found.into_iter().flatten().for_each(|bin| packing.push(bin));
    } else {
        greedy.add_bins(packing, items.clone(), max_cost);
    }
    if (count_unplaced(packing), sum_costs(&packing.bins[kept..])) > (unplaced_before, max_cost) {
        packing.truncate(kept);
        old.into_iter().for_each(|bin| packing.push(bin));
    }
}
