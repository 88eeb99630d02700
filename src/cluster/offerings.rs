//! A NodePool resolved against the catalogue: every node that it could launch.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::capacity_sources::CapacitySources;
use super::commitment::PREPAID_PRICE_FACTOR;
use super::predicate_failure::RequirementOrigin;
use super::selector::{NO_LABELS, NodeLabels, NodeTerms};
use super::shared::Shared;
use super::{Name, PodSignature, PredicateFailure};
use crate::api::{Labels, NodePool, Operator, Requirement, Resources, Taint, labels};
use crate::catalog::{
    BurstPricing, CapacityType, Catalog, InstanceType, NodeClass, NodeSize, Reservation, ZonalOffering,
};

/// The labels that distinguish the offerings of one instance type.
const PURCHASE_OPTION_KEYS: [&str; 6] = [
    labels::ZONE,
    labels::ZONE_ID,
    labels::CAPACITY_TYPE,
    labels::RESERVATION_ID,
    labels::RESERVATION_TYPE,
    labels::RESERVATION_INTERRUPTIBLE,
];

pub struct SourceOfferings {
    pub name: Name,
    /// Whether the source is a node group, in which case `pool` and `class` are synthetic.
    pub is_node_group: bool,
    pub pool: Arc<NodePool>,
    pub class: Arc<NodeClass>,
    /// The values chosen for the labels that the pool's requirements leave undetermined.
    pub custom_labels: Labels,
    /// The labels of all its nodes.
    pub labels: Labels,
    pub purchase_options: Vec<PurchaseOption>,
    /// Cheapest first.
    pub offerings: Vec<Offering>,
    /// The cost of each node in addition to its instance, in dollars per hour.
    pub overhead_cost: f64,
    /// The pool requirement that rejected the offerings that came closest to matching.
    closest_mismatch: Option<Requirement>,
    catalog: Arc<Catalog>,
}

/// A zone and a capacity type, with the reservation or commitment that applies.
pub struct PurchaseOption {
    pub zone: usize,
    pub capacity_type: CapacityType,
    pub reservation: Option<Arc<Reservation>>,
    /// An index in the policy's commitments, if one of them covers it.
    pub commitment: Option<usize>,
    pub(super) labels: Labels,
}

pub struct Offering {
    /// An index in the catalogue.
    pub instance_type: usize,
    pub option_index: usize,
    pub price: f64,
    pub burst: Option<BurstPricing>,
    /// Metal, or with accelerators.
    pub is_specialized: bool,
    pub node_capacity: Arc<NodeCapacity>,
}

/// The capacity of a new node, net of its DaemonSets.
pub struct NodeCapacity {
    pub size: NodeSize,
    pub daemons: Vec<Shared<PodSignature>>,
    /// The allocatable that `daemons` leave for other pods.
    pub available: Resources,
}

/// Returns the hourly cost of the CPU credits of a burstable node whose pods use `millicores`.
pub fn compute_credit_cost(burst: Option<BurstPricing>, millicores: i64) -> f64 {
    burst.map_or(0.0, |b| (millicores - b.baseline_millicores).max(0) as f64 / 1000.0 * b.credit_price_per_vcpu_hour)
}

impl Offering {
    /// Returns the instance's hourly cost with pods that request `millicores` in addition to its DaemonSets.
    pub fn compute_price(&self, millicores: i64) -> f64 {
        self.price
            + compute_credit_cost(
                self.burst,
                self.node_capacity.size.allocatable.cpu - self.node_capacity.available.cpu + millicores,
            )
    }
}

impl SourceOfferings {
    pub(super) fn new(
        sources: &CapacitySources,
        name: &Name,
        pool: &Arc<NodePool>,
        class: &Arc<NodeClass>,
        custom_labels: &Labels,
    ) -> Self {
        let mut labels = class.build_labels();
        labels.extend(pool.spec.template.metadata.labels.clone().unwrap_or_default());
        labels.extend(custom_labels.clone());
        labels.extend(
            [
                (labels::NODE_POOL, &**name),
                (labels::REGION, &sources.catalog.region),
                (labels::HOSTNAME, "a new node"),
                (labels::REGISTERED, "true"),
                (labels::INITIALIZED, "true"),
            ]
            .map(|(key, value)| (key.into(), value.into())),
        );
        let mut source_offerings =
            Self { custom_labels: custom_labels.clone(), ..Self::new_empty(sources, name, pool, class, labels) };
        source_offerings.populate_offerings(sources);
        source_offerings.offerings.sort_by(|a, b| a.price.total_cmp(&b.price));
        source_offerings
    }

    pub(super) fn new_empty(
        sources: &CapacitySources,
        name: &Name,
        pool: &Arc<NodePool>,
        class: &Arc<NodeClass>,
        labels: Labels,
    ) -> Self {
        Self {
            name: name.clone(),
            pool: pool.clone(),
            class: class.clone(),
            custom_labels: Labels::new(),
            labels,
            purchase_options: Vec::new(),
            offerings: Vec::new(),
            overhead_cost: sources.compute_overhead_cost(Some(class)),
            closest_mismatch: None,
            catalog: sources.catalog.clone(),
            is_node_group: super::parse_group_name(name).is_some(),
        }
    }

    fn populate_offerings(&mut self, sources: &CapacitySources) {
        let (pool, class) = (self.pool.clone(), self.class.clone());
        // A well-known label in the template acts as a requirement on the offering.
        let pinned = pool.spec.template.metadata.labels.iter().flatten().filter(|(key, _)| labels::is_well_known(key));
        let pinned: Vec<_> = pinned.map(|(key, value)| Requirement::new(key, Operator::In, [value])).collect();
        let requirements = pool.spec.template.spec.requirements.iter().chain(&pinned).cloned();
        let (option_requirements, type_requirements): (Vec<_>, Vec<_>) = requirements
            .partition(|requirement| PURCHASE_OPTION_KEYS.contains(&labels::canonicalize_key(&requirement.key)));
        let daemons: Vec<_> =
            sources.daemons.values().filter(|d| d.constraints.node_rules.tolerates_taints(self.taints())).collect();

        let mut option_indexes = rustc_hash::FxHashMap::default();
        let (mut type_mismatch, mut option_mismatch) = (None, None);
        for (index, instance_type) in sources.catalog.instance_types.iter().enumerate() {
            let node_labels = build_predicted_labels([&instance_type.labels, &self.labels, &NO_LABELS]);
            if let Some(position) = type_requirements.iter().position(|r| !r.matches_value(node_labels.get(&r.key))) {
                type_mismatch = type_mismatch.max(Some(position));
                continue;
            }
            let Some(size) = sources.predict_size(&class, instance_type) else { continue };
            let (mut node_capacity, is_specialized) = (None::<Arc<NodeCapacity>>, instance_type.is_specialized());
            for (offer, commitment) in class
                .list_offerings(&sources.catalog, instance_type)
                .flat_map(|offer| expand_commitments(sources, instance_type, offer))
            {
                let id =
                    (offer.zone, offer.capacity_type, commitment, offer.reservation.as_ref().map(|r| r.id.clone()));
                let option_index = *option_indexes.entry(id).or_insert_with(|| {
                    let option = PurchaseOption { commitment, ..PurchaseOption::new(&offer, &sources.catalog) };
                    let node_labels = build_predicted_labels([&option.labels, &NO_LABELS, &NO_LABELS]);
                    let unmet = option_requirements.iter().position(|r| !r.matches_value(node_labels.get(&r.key)));
                    option_mismatch = option_mismatch.max(unmet);
                    self.purchase_options.extend(unmet.is_none().then_some(option));
                    unmet.is_none().then(|| self.purchase_options.len() - 1)
                });
                let Some(option_index) = option_index else { continue };
                let labels = build_predicted_labels([
                    &self.purchase_options[option_index].labels,
                    &instance_type.labels,
                    &self.labels,
                ]);
                let node_daemons =
                    daemons.iter().copied().filter(|daemon| sources.expects_daemon(daemon, &self.name, &labels));
                let size =
                    size.clone().with_overlay_capacity(&sources.overlays.compute_capacity(|key| labels.get(key)));
                node_capacity.take_if(|node_capacity| {
                    node_capacity.size != size || !node_capacity.daemons.iter().eq(node_daemons.clone())
                });
                let node_capacity = node_capacity
                    .get_or_insert_with(|| Arc::new(NodeCapacity::new(sources, size, node_daemons)))
                    .clone();
                let price = sources.overlays.compute_price(|key| labels.get(key), offer.price).unwrap_or(offer.price);
                let price = if commitment.is_some() { price * PREPAID_PRICE_FACTOR } else { price };
                let burst = instance_type.burst;
                self.offerings.push(Offering {
                    instance_type: index,
                    option_index,
                    price,
                    burst,
                    is_specialized,
                    node_capacity,
                });
            }
        }
        self.closest_mismatch = option_mismatch
            .map(|position| &option_requirements[position])
            .or(type_mismatch.map(|position| &type_requirements[position]))
            .cloned();
    }

    /// Returns why it has no offerings, if it has none.
    pub fn explain_empty(&self) -> Option<PredicateFailure> {
        self.offerings.is_empty().then(|| PredicateFailure::NoMatchingType {
            required: self.closest_mismatch.clone(),
            origin: RequirementOrigin::Pool,
        })
    }

    pub fn taints(&self) -> &[Taint] {
        self.pool.spec.template.spec.taints.as_deref().unwrap_or_default()
    }

    pub fn weight(&self) -> i32 {
        self.pool.spec.weight.unwrap_or_default()
    }

    pub fn get_instance_type(&self, offering: &Offering) -> &InstanceType {
        &self.catalog.instance_types[offering.instance_type]
    }

    pub fn get_zone(&self, offering: &Offering) -> &str {
        &self.catalog.zones[self.purchase_options[offering.option_index].zone].name
    }

    pub fn list_zones(&self) -> impl Iterator<Item = &str> {
        self.purchase_options.iter().map(|option| &*self.catalog.zones[option.zone].name)
    }

    pub fn get_offering_labels(&self, offering: &Offering) -> NodeLabels<'_> {
        // A node group's nodes do not get Karpenter's labels.
        let type_labels = if self.is_node_group { &NO_LABELS } else { &self.get_instance_type(offering).labels };
        build_predicted_labels([&self.purchase_options[offering.option_index].labels, type_labels, &self.labels])
    }

    /// Whether `terms` fail on every offering, based only on the labels that all offerings share.
    pub fn fails_terms(&self, terms: &NodeTerms) -> bool {
        let fails =
            |r: &Requirement| is_on_shared_label(r) && !r.matches_value(self.labels.get(&r.key).map(String::as_str));
        terms.0.iter().all(|term| term.iter().any(fails))
    }

    /// Whether `terms` use only labels that all the offerings of a source share.
    pub fn uses_only_shared_labels(terms: &NodeTerms) -> bool {
        terms.0.iter().flatten().all(is_on_shared_label)
    }

    /// The pool's `minValues`: how many values of each label a claim's types must span.
    pub fn list_min_values(&self) -> impl Iterator<Item = (&str, usize)> {
        let requirements = self.pool.spec.template.spec.requirements.iter();
        // A claim is pinned to one purchase option, so `minValues` applies only to keys that distinguish instance
        // types.
        let type_requirements = requirements.filter(|r| {
            labels::is_well_known(&r.key) && !PURCHASE_OPTION_KEYS.contains(&labels::canonicalize_key(&r.key))
        });
        type_requirements.filter_map(|r| Some((r.key.as_str(), usize::try_from(r.min_values?).ok()?)))
    }

    /// Returns the length of the shortest prefix of `offerings` that meets the pool's `minValues`.
    pub fn count_for_min_values<'a>(
        &'a self,
        offerings: impl Iterator<Item = &'a Offering> + Clone,
    ) -> Result<usize, PredicateFailure> {
        let mut offering_count = 0;
        for (key, required) in self.list_min_values() {
            let mut values = BTreeSet::new();
            let last_index = offerings.clone().position(|offering| {
                values.extend(self.get_offering_labels(offering).get(key));
                values.len() >= required
            });
            offering_count = offering_count.max(
                1 + last_index.ok_or_else(|| PredicateFailure::MinValues {
                    key: key.into(),
                    required,
                    available: values.len(),
                })?,
            );
        }
        Ok(offering_count)
    }
}

/// Returns `offer` once for each commitment that covers it, and once with no commitment.
fn expand_commitments<'a>(
    sources: &'a CapacitySources,
    instance_type: &'a InstanceType,
    offer: ZonalOffering,
) -> impl Iterator<Item = (ZonalOffering, Option<usize>)> + 'a {
    let (zone, is_on_demand) = (&sources.catalog.zones[offer.zone].name, offer.capacity_type == CapacityType::OnDemand);
    let covering = sources
        .policy
        .commitments
        .iter()
        .enumerate()
        .filter(move |(_, paid)| is_on_demand && paid.covers_instance(instance_type, zone));
    covering.map(|(index, _)| Some(index)).chain([None]).map(move |commitment| (offer.clone(), commitment))
}

fn is_on_shared_label(requirement: &Requirement) -> bool {
    requirement.key == labels::NODE_POOL || !labels::is_well_known(&requirement.key)
}

pub(super) fn build_predicted_labels(layers: [&Labels; 3]) -> NodeLabels<'_> {
    NodeLabels { layers, name: None, predicted: true }
}

impl PurchaseOption {
    fn new(offer: &ZonalOffering, catalog: &Catalog) -> Self {
        let zone = &catalog.zones[offer.zone];
        let mut labels = offer.reservation.as_ref().map(|reservation| reservation.labels.clone()).unwrap_or_default();
        let well_known = [
            (labels::ZONE, &*zone.name),
            (labels::ZONE_ID, &zone.id),
            (labels::CAPACITY_TYPE, offer.capacity_type.as_str()),
        ];
        labels.extend(
            well_known
                .into_iter()
                .filter(|(_, value)| !value.is_empty())
                .map(|(key, value)| (key.into(), value.into())),
        );
        Self {
            zone: offer.zone,
            capacity_type: offer.capacity_type,
            reservation: offer.reservation.clone(),
            commitment: None,
            labels,
        }
    }

    /// Whether it is already paid for, and so nearly free until it is exhausted.
    pub fn is_prepaid(&self) -> bool {
        self.reservation.is_some() || self.commitment.is_some()
    }
}

impl NodeCapacity {
    /// Whether it fits pods that need `requests` and attach `volume_count` EBS volumes.
    pub fn fits_requests(&self, requests: &Resources, volume_count: i64) -> bool {
        requests.cpu <= self.available.cpu.max(0)
            && requests.find_exceeded(&self.available).is_none()
            && volume_count <= self.size.volume_slots
    }

    pub(super) fn new<'a>(
        sources: &CapacitySources,
        size: NodeSize,
        daemons: impl Iterator<Item = &'a Shared<PodSignature>>,
    ) -> Self {
        let daemons: Vec<_> = daemons.cloned().collect();
        let mut available = size.allocatable.clone();
        for daemon in &daemons {
            available -= &daemon.constraints.requests;
        }
        available.pods =
            sources.policy.pods_per_node.map_or(available.pods, |max_pods| available.pods.min(max_pods.get().into()));
        // A node that cannot fit all its DaemonSets would be replaced for that reason, by an identical node.
        if available.iter().any(|(name, amount)| amount < 0 && size.allocatable.get(name) > 0) {
            available.pods = 0;
        }
        Self { size, daemons, available }
    }
}
