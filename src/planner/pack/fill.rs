//! Fills one node, always adding the pod whose resource vector best aligns with the remaining capacity.

use super::packing::BinLoad;
use super::problem::PackingItem;
use super::resource_vector::{ResourceVector, SLOT_DIMENSIONS};

/// How many items are compared at each step. Each bucket gets an equal part, so that every memory-to-CPU ratio is
/// represented.
const WINDOW_SIZE: usize = 48;
/// Bucket 0 is for items that have priority regardless of their memory-to-CPU ratio.
const BUCKET_COUNT: usize = 9;

/// Indexed by bucket, the largest items first.
pub type CandidateBuckets = [Vec<FillCandidate>; BUCKET_COUNT];

pub fn compute_bucket(size: ResourceVector) -> usize {
    let mib_per_millicore = size.0[1].max(1.0) / size.cpu().max(1.0);
    (mib_per_millicore.log2() * 1.5 + 2.5).clamp(1.0, (BUCKET_COUNT - 1) as f32) as usize
}
/// The weight of each dimension in the alignment score. Pod slots, storage and volumes rarely run out.
const DIMENSION_WEIGHTS: ResourceVector = ResourceVector([1.0, 1.0, 0.3, 0.3, 0.3, 1.0, 1.0, 1.0]);

/// Pods of one item that may go on the node.
#[derive(Clone, Copy)]
pub struct FillCandidate {
    pub item: usize,
    pub count: u32,
    /// Added to its alignment score, which is at most about 1.
    pub bonus: f32,
}

pub struct BinFiller<'p> {
    items: &'p [PackingItem],
    counters: Vec<u32>,
    /// Each with its size, its direction and its bucket.
    window: Vec<(FillCandidate, ResourceVector, ResourceVector, usize)>,
    /// Counts the steps taken, which is how the search is bounded.
    pub step_count: usize,
}

impl<'p> BinFiller<'p> {
    pub fn new(items: &'p [PackingItem], counter_count: usize) -> Self {
        Self { items, counters: vec![0; counter_count], window: Vec::new(), step_count: 0 }
    }

    /// The candidates of a bucket enter the window in order, as the bucket's slots become free.
    pub fn fill_bin(
        &mut self,
        candidates: &CandidateBuckets,
        capacity: ResourceVector,
        classes: u64,
        counted: &[(usize, u32)],
    ) -> BinLoad {
        counted.iter().for_each(|&(counter, count)| self.counters[counter] += count);
        let scale = DIMENSION_WEIGHTS.zip_with(capacity, |weight, amount| weight / amount.max(1.0));
        let (mut load, items) = (BinLoad::default(), self.items);
        let slots_per_bucket = WINDOW_SIZE / candidates.iter().filter(|bucket| !bucket.is_empty()).count().max(1);
        let mut buckets = candidates.each_ref().map(|bucket| (bucket.iter(), slots_per_bucket));
        self.window.clear();
        self.step_count += candidates.iter().map(Vec::len).sum::<usize>();
        loop {
            let free = capacity - load.size;
            self.window.retain(|(candidate, size, _, bucket)| {
                let is_retained = candidate.count > 0 && size.fits_in(&free);
                buckets[*bucket].1 += usize::from(!is_retained);
                is_retained
            });
            for (bucket, (candidates, free_slots)) in buckets.iter_mut().enumerate() {
                let fitting =
                    candidates.filter(|o| items[o.item].size.fits_in(&free) && classes >> items[o.item].class & 1 == 1);
                for candidate in fitting.take(std::mem::take(free_slots)) {
                    let size = items[candidate.item].size;
                    self.window.push((*candidate, size, compute_direction(size, scale), bucket));
                }
            }
            self.step_count += self.window.len() + 8;
            let Some(best) = self.find_best_match(free, scale) else { break };
            let (candidate, size, ..) = self.window[best];
            let count = (size.count_fitting(free) / 4)
                .clamp(1, candidate.count)
                .min(self.count_admissible(&items[candidate.item]));
            self.window[best].0.count = if count == 0 { 0 } else { candidate.count - count };
            if count > 0 {
                load.add_pods(candidate.item, &items[candidate.item], count);
                items[candidate.item].incremented_counters.iter().for_each(|&counter| self.counters[counter] += count);
            }
        }
        counted.iter().for_each(|&(counter, _)| self.counters[counter] = 0);
        self.reset_counters(&load);
        load
    }

    fn find_best_match(&self, free: ResourceVector, scale: ResourceVector) -> Option<usize> {
        let mut target = free.zip_with(scale, |free, scale| free * scale);
        let main = target.0[0].max(target.0[1]);
        SLOT_DIMENSIONS
            .for_each(|dimension| target.0[dimension] = target.0[dimension].min(main * DIMENSION_WEIGHTS.0[dimension]));
        let length = target.dot(target).sqrt();
        let mut best = (None, f32::MIN);
        for (index, (candidate, _, direction, _)) in self.window.iter().enumerate() {
            let score = direction.dot(target) + candidate.bonus * length;
            if score > best.1 {
                best = (Some(index), score);
            }
        }
        best.0
    }

    /// How many more pods of `item` the node's counters allow.
    fn count_admissible(&self, item: &PackingItem) -> u32 {
        let remaining_counts =
            item.node_limits.iter().map(|cap| match cap.limit.saturating_sub(self.counters[cap.counter]) {
                remaining if remaining > 0 && !cap.counts_itself => u32::MAX,
                remaining => remaining,
            });
        remaining_counts.min().unwrap_or(u32::MAX)
    }

    /// Whether the per-node limits let the pods of `load` share one node.
    pub fn can_colocate(&mut self, load: &BinLoad) -> bool {
        self.step_count += load.pods.len();
        let is_allowed = load.pods.iter().all(|&(item, count)| {
            let is_admitted = self.count_admissible(&self.items[item]) >= count;
            self.items[item].incremented_counters.iter().for_each(|&counter| self.counters[counter] += count);
            is_admitted
        });
        self.reset_counters(load);
        is_allowed
    }

    fn reset_counters(&mut self, load: &BinLoad) {
        load.pods
            .iter()
            .flat_map(|&(item, _)| &self.items[item].incremented_counters)
            .for_each(|&counter| self.counters[counter] = 0);
    }
}

/// `size` scaled to this node and normalized, slightly longer for a larger pod, so that small pods are kept for the
/// gaps.
fn compute_direction(size: ResourceVector, scale: ResourceVector) -> ResourceVector {
    let scaled = size.zip_with(scale, |size, scale| size * scale);
    let length = scaled.dot(scaled).sqrt().max(f32::MIN_POSITIVE);
    let factor = length.sqrt().sqrt().sqrt() / length;
    ResourceVector(scaled.0.map(|amount| amount * factor))
}
