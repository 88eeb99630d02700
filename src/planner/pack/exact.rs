//! Branch-and-bound search over all ways to distribute a few pods among nodes.

use super::fill::BinFiller;
use super::packing::{Bin, BinLoad, Packing, sum_costs};

pub const MAX_PODS: u32 = 8;
const MAX_STEPS: usize = 3000;

/// The cheapest bins for the unplaced pods of `items`, if there are any that cost less than `max_cost`.
pub fn solve_exactly(
    packing: &mut Packing,
    filler: &mut BinFiller,
    items: &[usize],
    max_cost: f64,
) -> Option<Vec<Bin>> {
    let pods: Vec<_> =
        items.iter().flat_map(|&item| std::iter::repeat_n(item, packing.unplaced[item] as usize)).collect();
    let mut search = BranchAndBound { first_bin: packing.bins.len(), max_cost, best: None, step_count: 0 };
    search.place_remaining(packing, filler, &pods);
    filler.step_count += search.step_count * packing.problem.bin_types.len() / 2;
    search.best
}

struct BranchAndBound {
    first_bin: usize,
    max_cost: f64,
    best: Option<Vec<Bin>>,
    step_count: usize,
}

impl BranchAndBound {
    fn place_remaining(&mut self, packing: &mut Packing, filler: &mut BinFiller, pods: &[usize]) {
        // A node never gets cheaper by taking another pod.
        let spent = sum_costs(&packing.bins[self.first_bin..]);
        if spent >= self.max_cost - 1e-9 || self.step_count > MAX_STEPS {
            return;
        }
        let Some((&item, rest)) = pods.split_first() else {
            (self.max_cost, self.best) = (spent, Some(packing.bins[self.first_bin..].to_vec()));
            return;
        };
        let last = packing.bins.len();
        for bin_index in self.first_bin..last {
            let zone = packing.problem.bin_types[packing.bins[bin_index].bin_type].zone;
            if packing.count_allowed(item, zone) > 0 {
                let bin = packing.remove(bin_index);
                self.try_add_pod(packing, filler, (bin.load.clone(), zone), item, rest);
                packing.push(bin);
                packing.bins.swap(bin_index, last - 1);
            }
        }
        for zone in 0..packing.problem.zone_count {
            if packing.count_allowed(item, zone) > 0 {
                self.try_add_pod(packing, filler, (BinLoad::default(), zone), item, rest);
            }
        }
    }

    fn try_add_pod(
        &mut self,
        packing: &mut Packing,
        filler: &mut BinFiller,
        node: (BinLoad, usize),
        item: usize,
        rest: &[usize],
    ) {
        let (mut load, zone) = node;
        self.step_count += 1;
        load.add_pods(item, &packing.problem.items[item], 1);
        if let Some(bin) = filler.can_colocate(&load).then(|| packing.find_cheapest_bin(load, zone)).flatten() {
            packing.push(bin);
            self.place_remaining(packing, filler, rest);
            packing.truncate(packing.bins.len() - 1);
        }
    }
}
