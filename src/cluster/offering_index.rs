//! Every offering that one plan may choose from, indexed by a single id.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use fixedbitset::FixedBitSet;
use jiff::Timestamp;

use super::capacity_sources::{CapacitySources, UnavailableOfferings};
use super::constraints::Preference;
use super::offerings::{Offering, PurchaseOption, SourceOfferings};
use super::selector::{NodeLabels, NodeTerms};
use super::{Name, PodEquivalenceGroup, PredicateFailure, Snapshot};
use crate::api::{Labels, NodeClaim, NodePool, Operator, Requirement, labels};

/// The limit for each pool. Pods choose the values of its custom labels, and each combination needs its own
/// `SourceOfferings`.
const MAX_VARIANTS: usize = 256;

#[derive(Default)]
pub struct OfferingIndex {
    /// Highest weight first, then by name descending, as Karpenter orders pools.
    pub sources: Vec<Arc<SourceOfferings>>,
    /// The sources that launch nothing for pods, each with the reason.
    pub unavailable_sources: Vec<(Name, PredicateFailure)>,
    /// The offerings for which EC2 recently had no capacity.
    pub unavailable: FixedBitSet,
    /// The offerings that this plan must not launch. Their zones still count for spreads.
    pub(super) excluded: FixedBitSet,
    end_offsets: Vec<usize>,
}

/// A reference to an offering and its source.
#[derive(Clone, Copy)]
pub struct OfferingRef<'a> {
    pub id: usize,
    /// An index in `OfferingIndex::sources`.
    pub source_index: usize,
    pub source: &'a Arc<SourceOfferings>,
    pub offering: &'a Offering,
}

impl<'a> OfferingRef<'a> {
    pub fn get_labels(&self) -> NodeLabels<'a> {
        self.source.get_offering_labels(self.offering)
    }

    pub fn get_purchase_option(&self) -> &'a PurchaseOption {
        &self.source.purchase_options[self.offering.option_index]
    }

    pub fn get_type_name(&self) -> &'a str {
        &self.source.get_instance_type(self.offering).name
    }

    /// Returns the cost of the whole node in dollars per hour, with pods that request `millicores`.
    pub fn compute_cost(&self, millicores: i64) -> f64 {
        self.offering.compute_price(millicores) + self.source.overhead_cost
    }

    /// The list price that a commitment pays for it.
    pub fn compute_prepaid_cost(&self) -> f64 {
        self.get_purchase_option()
            .commitment
            .map_or(0.0, |_| self.offering.price / super::commitment::PREPAID_PRICE_FACTOR)
    }

    /// Returns the increase in billed cost: its cost without the nominal price of a prepaid instance.
    pub fn compute_billed_cost(&self, millicores: i64) -> f64 {
        self.compute_cost(millicores) - self.get_purchase_option().commitment.map_or(0.0, |_| self.offering.price)
    }

    fn is_covered_by(&self, entry: &UnavailableOfferings) -> bool {
        let option = self.get_purchase_option();
        entry.covers_offering(self.get_type_name(), self.source.get_zone(self.offering), option.capacity_type)
            && entry.class.as_ref().is_none_or(|class| *class == self.source.pool.spec.template.spec.node_class_ref)
            && entry.class_generation.is_none_or(|generation| self.source.class.metadata.generation == Some(generation))
            && entry.reservation.as_ref().is_none_or(|id| option.reservation.as_ref().is_some_and(|r| r.id == *id))
    }
}

impl OfferingIndex {
    /// Indexes only the pools, because disruption commands launch from no other source.
    pub fn new(snapshot: &Snapshot, groups: &[PodEquivalenceGroup], now: Timestamp) -> Self {
        Self::default().with_pools(snapshot, groups, now)
    }

    pub fn with_node_groups(snapshot: &Snapshot, groups: &[PodEquivalenceGroup], now: Timestamp) -> Self {
        let mut offering_index = Self::default();
        for (source, group) in snapshot.node_groups() {
            match snapshot.explain_unavailable_group(group) {
                None => offering_index.sources.extend(snapshot.sources.get_node_group_offerings(source)),
                Some(failure) => offering_index.unavailable_sources.push((source.clone(), failure)),
            }
        }
        offering_index.with_pools(snapshot, groups, now)
    }

    fn with_pools(self, snapshot: &Snapshot, groups: &[PodEquivalenceGroup], now: Timestamp) -> Self {
        let (sources, mut offering_index) = (&snapshot.sources, self);
        for (name, pool) in sources.pools.iter().rev() {
            match sources.get_launchable_class(pool) {
                Ok(class) => {
                    let source_offerings = list_label_variants(pool, groups)
                        .into_iter()
                        .map(|custom_labels| sources.get_pool_offerings(name, pool, class, custom_labels));
                    offering_index.sources.extend(source_offerings);
                }
                Err(failure) => offering_index.unavailable_sources.push((name.clone(), failure)),
            }
        }
        if let Some(error) = &sources.policy.launch_error {
            let failure =
                PredicateFailure::SourceUnavailable(format!("a limit of the cluster cannot be read: {error}"));
            offering_index
                .unavailable_sources
                .extend(offering_index.sources.drain(..).map(|offerings| (offerings.name.clone(), failure.clone())));
        }
        offering_index.sources.sort_by_key(|offerings| std::cmp::Reverse(offerings.weight()));
        offering_index.index_offerings(sources, now)
    }

    /// Indexes the offerings that `claim` allows, whether or not its pool still does.
    pub fn from_claim(snapshot: &Snapshot, claim: &NodeClaim, now: Timestamp) -> Self {
        let (sources, name) = (&snapshot.sources, claim.get_pool_name().unwrap_or_default());
        let mut pool = NodePool::new(name, Default::default());
        let template = &mut pool.spec.template;
        template.metadata.labels.clone_from(&claim.metadata.labels);
        template.spec.node_class_ref = claim.spec.node_class_ref.clone();
        template.spec.requirements.clone_from(&claim.spec.requirements);
        template.spec.taints.clone_from(&claim.spec.taints);
        let (custom_labels, pool) = (get_default_custom_labels(&pool), Arc::new(pool));
        let offerings = sources
            .get_class(&claim.spec.node_class_ref)
            .map(|class| SourceOfferings::new(sources, &name.into(), &pool, class, &custom_labels));
        Self { sources: Vec::from_iter(offerings.map(Arc::new)), ..Self::default() }.index_offerings(sources, now)
    }

    fn index_offerings(mut self, sources: &CapacitySources, now: Timestamp) -> Self {
        for source_offerings in &self.sources {
            self.end_offsets.push(self.end_offsets.last().unwrap_or(&0) + source_offerings.offerings.len());
        }
        self.unavailable = FixedBitSet::with_capacity(self.end_offsets.last().copied().unwrap_or(0));
        let entries: Vec<_> = sources.unavailable_offerings.iter().filter(|entry| entry.expires_at > now).collect();
        if !entries.is_empty() {
            self.unavailable =
                self.select_offerings(|offering| entries.iter().any(|entry| offering.is_covered_by(entry)));
        }
        self
    }

    pub fn exclude_offerings(&mut self, is_excluded: impl Fn(&OfferingRef) -> bool) {
        self.excluded = self.select_offerings(is_excluded);
    }

    fn select_offerings(&self, is_selected: impl Fn(&OfferingRef) -> bool) -> FixedBitSet {
        let (all, mut set) = (
            (0..self.sources.len()).flat_map(|source_index| self.list_source_offerings(source_index)),
            self.new_offering_set(),
        );
        set.extend(all.filter(is_selected).map(|offering| offering.id));
        set
    }

    pub fn new_offering_set(&self) -> FixedBitSet {
        FixedBitSet::with_capacity(self.unavailable.len())
    }

    pub fn get_id_range(&self, source_index: usize) -> Range<usize> {
        self.end_offsets[source_index] - self.sources[source_index].offerings.len()..self.end_offsets[source_index]
    }

    /// Cheapest first.
    pub fn list_source_offerings(&self, source_index: usize) -> impl Iterator<Item = OfferingRef<'_>> + Clone {
        let source_offerings = &self.sources[source_index];
        self.get_id_range(source_index).zip(&source_offerings.offerings).map(move |(id, offering)| OfferingRef {
            id,
            source_index,
            source: source_offerings,
            offering,
        })
    }

    pub fn get(&self, id: usize) -> OfferingRef<'_> {
        let source_index = self.end_offsets.partition_point(|&end| end <= id);
        let source_offerings = &self.sources[source_index];
        OfferingRef {
            id,
            source_index,
            source: source_offerings,
            offering: &source_offerings.offerings[id - self.get_id_range(source_index).start],
        }
    }
}

/// Returns the values of the custom labels of `pool` when no pod requests any.
pub fn get_default_custom_labels(pool: &NodePool) -> Labels {
    list_label_variants(pool, &[]).pop_first().unwrap_or_default()
}

/// Returns the combinations of custom label values that `pool` must offer for `groups`. The value for a requirement on
/// a key that is not well known is chosen at launch.
fn list_label_variants(pool: &NodePool, groups: &[PodEquivalenceGroup]) -> BTreeSet<Labels> {
    let template = &pool.spec.template;
    let is_fixed = |key: &str| template.metadata.labels.as_ref().is_some_and(|labels| labels.contains_key(key));
    let keys = template.spec.requirements.iter().map(|requirement| requirement.key.as_str());
    let custom_keys: BTreeSet<_> = keys.filter(|key| !labels::is_well_known(key) && !is_fixed(key)).collect();

    let choose = |requested: &[&Requirement], spread_over: &BTreeSet<&str>| {
        let mut combinations = vec![Labels::new()];
        for &key in &custom_keys {
            let rules = template.spec.requirements.iter().chain(requested.iter().copied());
            let values = list_label_values(key, &rules.filter(|rule| rule.key == key).collect::<Vec<_>>());
            let values = &values[..if spread_over.contains(key) { values.len() } else { values.len().min(1) }];
            let with = |labels: &Labels, value: &Option<String>| {
                labels.clone().into_iter().chain(value.clone().map(|value| (key.into(), value))).collect()
            };
            let combined = combinations.iter().flat_map(|labels| values.iter().map(move |value| with(labels, value)));
            combinations = combined.take(MAX_VARIANTS).collect();
        }
        combinations
    };

    let mut variants: BTreeSet<_> = choose(&[], &BTreeSet::new()).into_iter().collect();
    for group in groups.iter().filter(|_| !custom_keys.is_empty()) {
        let constraints = &group.signature.constraints;
        let spread_over = group.list_pod_terms().map(|term| term.key.as_str()).collect();
        let hard: Vec<&NodeTerms> =
            constraints.node_rules.required.iter().chain(&group.storage.node_affinity).collect();
        let always = || hard.iter().filter(|terms| terms.0.len() == 1).flat_map(|terms| &terms.0[0]);
        let preferred = constraints.preferences.iter().filter_map(|preference| match preference {
            Preference::Node(terms) => terms.0.first(),
            _ => None,
        });
        let none = Vec::new();
        for term in hard.iter().flat_map(|terms| &terms.0).chain([&none]).take(MAX_VARIANTS) {
            for wish in preferred.clone().chain([&none]) {
                let requested: Vec<_> = always().chain(term).chain(wish).collect();
                let remaining = MAX_VARIANTS.saturating_sub(variants.len());
                variants.extend(choose(&requested, &spread_over).into_iter().take(remaining));
            }
        }
    }
    variants
}

/// Returns the values of `key` that meet all of `rules`, in order of preference. `None` omits the label.
fn list_label_values(key: &str, rules: &[&Requirement]) -> Vec<Option<String>> {
    let listed = rules.iter().filter(|rule| rule.operator == Operator::In).flat_map(|rule| rule.values()).cloned();
    let bounds = rules.iter().flat_map(|rule| rule.values()).filter_map(|value| value.parse::<u32>().ok());
    let near_bounds = bounds.flat_map(|n| [n, n.saturating_add(1), n.saturating_sub(1)]).chain([1]);
    // Dedicated tenancy costs more, so it is chosen only if `rules` exclude the default.
    let default_value = (key == labels::TENANCY).then(|| "default".to_string());
    let candidates =
        default_value.into_iter().chain(listed).chain(near_bounds.map(|n| n.to_string())).map(Some).chain([None]);
    let mut seen = BTreeSet::new();
    candidates
        .filter(|value| rules.iter().all(|r| r.matches_value(value.as_deref())) && seen.insert(value.clone()))
        .collect()
}
