//! Small launches that a class's pools allow, for dry runs and launch tests.

use std::sync::Arc;

use super::offerings::{Offering, SourceOfferings};
use super::{Snapshot, get_default_custom_labels};
use crate::api::NodePool;
use crate::catalog::NodeClass;

/// An account may deny some families, so a sample has more than one.
const FAMILIES_PER_SAMPLE: usize = 3;
/// The family that accounts with a restricted list of types most often allow.
const PREFERRED_FAMILY: &str = "m5";
/// Smaller types cannot boot every image.
const MIN_MEMORY_MIB: u32 = 3072;

impl Snapshot {
    /// Returns the offerings of each pool that uses `class`, regardless of the snapshot's state for that class. If
    /// those pools have none, it returns the offerings of a pool without requirements.
    pub fn list_class_offerings(&self, class: &Arc<NodeClass>) -> Vec<SourceOfferings> {
        let resolve = |name, pool: &Arc<NodePool>| {
            SourceOfferings::new(&self.sources, name, pool, class, &get_default_custom_labels(pool))
        };
        let pools =
            self.pools().iter().filter(|(_, pool)| pool.spec.template.spec.node_class_ref == class.to_reference());
        let mut sources = Vec::from_iter(pools.map(|(name, pool)| resolve(name, pool)));
        sources.retain(|source_offerings| !source_offerings.offerings.is_empty());
        if sources.is_empty() {
            sources.push(resolve(&"".into(), &Arc::new(NodePool::new("", Default::default()))));
        }
        sources
    }
}

impl SourceOfferings {
    /// Returns a small type of each of a few families, once for each of its zones.
    pub fn sample_offerings(&self) -> Vec<&Offering> {
        let get_facts = |offering: &Offering| &self.get_instance_type(offering).facts;
        let mut ranked = Vec::from_iter(&self.offerings);
        ranked.sort_by_key(|offering| {
            let facts = get_facts(offering);
            let is_unusual = facts.memory_mib < MIN_MEMORY_MIB || facts.hypervisor == "xen" || facts.price_estimated;
            (offering.is_specialized, is_unusual, facts.vcpus.max(2), facts.split_name().0 != PREFERRED_FAMILY)
        });
        let (mut families, mut sample) = (Vec::new(), Vec::new());
        for first in &ranked {
            let family = get_facts(first).split_name().0;
            if families.len() < FAMILIES_PER_SAMPLE && !families.contains(&family) {
                families.push(family);
                let mut in_zones =
                    Vec::from_iter(self.offerings.iter().filter(|o| o.instance_type == first.instance_type));
                in_zones.sort_by_key(|offering| self.get_zone(offering));
                in_zones.dedup_by_key(|offering| self.get_zone(offering));
                sample.extend(in_zones);
            }
        }
        sample
    }
}
