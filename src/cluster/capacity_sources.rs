//! The sources of capacity: pools, node groups, node classes and the catalogue, with discovered sizes and unavailable
//! offerings.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, Mutex, PoisonError};

use jiff::Timestamp;

use super::late_labels::DaemonNodes;
use super::offerings::SourceOfferings;
use super::shared::Shared;
use super::{Name, PodSignature, Policy, PredicateFailure, Settings};
use crate::api::{ClassKind, HasConditions, Labels, NodeClassRef, NodePool, Resources, conditions};
use crate::catalog::{
    CapacityType, Catalog, InstanceType, NodeClass, NodeGroup, NodeSize, Overlays, get_exchange_rate,
};

/// The lower bound of `memory_ratios`, so that one outlier node cannot shrink the prediction for every type further.
const MIN_MEMORY_RATIO: f64 = 0.85;

/// Offerings to avoid until `expires_at`. A field that is `None` matches every value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct UnavailableOfferings {
    pub instance_types: Option<BTreeSet<String>>,
    pub class: Option<NodeClassRef>,
    /// The entry stops applying when the generation of the class changes.
    pub class_generation: Option<i64>,
    pub zone: Option<String>,
    pub capacity_type: Option<CapacityType>,
    pub reservation: Option<String>,
    pub expires_at: Timestamp,
}

impl UnavailableOfferings {
    /// Ignores `class` and `reservation`.
    pub fn covers_offering(&self, instance_type: &str, zone: &str, capacity_type: CapacityType) -> bool {
        self.capacity_type.is_none_or(|unavailable| unavailable == capacity_type)
            && self.zone.as_ref().is_none_or(|unavailable| unavailable == zone)
            && self.instance_types.as_ref().is_none_or(|unavailable| unavailable.contains(instance_type))
    }
}

/// The allocatable that nodes reported, by class and instance type.
pub type DiscoveredAllocatable = BTreeMap<String, BTreeMap<String, Resources>>;

/// Keyed by source name and by the values chosen for the pool's custom labels.
type OfferingsCache = HashMap<(Name, Labels), Arc<SourceOfferings>>;

#[derive(Clone)]
pub struct CapacitySources {
    pub settings: Settings,
    pub catalog: Arc<Catalog>,
    pub pools: BTreeMap<Name, Arc<NodePool>>,
    pub classes: BTreeMap<(ClassKind, String), Arc<NodeClass>>,
    /// Keyed by source name.
    pub node_groups: BTreeMap<Name, Arc<NodeGroup>>,
    pub policy: Policy,
    /// The pod signature of each DaemonSet, by its key.
    pub daemons: BTreeMap<Name, Shared<PodSignature>>,
    pub daemon_nodes: DaemonNodes,
    pub overlays: Arc<Overlays>,
    pub discovered_allocatable: DiscoveredAllocatable,
    /// By class: the lowest ratio of discovered to predicted allocatable memory.
    pub memory_ratios: BTreeMap<String, f64>,
    pub unavailable_offerings: Vec<UnavailableOfferings>,
    offerings_cache: Arc<Mutex<OfferingsCache>>,
}

impl CapacitySources {
    pub fn new(catalog: Arc<Catalog>, settings: Settings) -> Self {
        Self {
            settings,
            catalog,
            pools: BTreeMap::new(),
            classes: BTreeMap::new(),
            node_groups: BTreeMap::new(),
            policy: Policy::default(),
            daemons: BTreeMap::new(),
            daemon_nodes: DaemonNodes::new(),
            overlays: Arc::default(),
            discovered_allocatable: DiscoveredAllocatable::new(),
            memory_ratios: BTreeMap::new(),
            unavailable_offerings: Vec::new(),
            offerings_cache: Arc::default(),
        }
    }

    /// Must be called whenever an input of `SourceOfferings` changes. Forks keep the previous cache.
    pub fn invalidate_offerings(&mut self) {
        self.offerings_cache = Arc::default();
    }

    pub fn get_class(&self, reference: &NodeClassRef) -> Option<&Arc<NodeClass>> {
        self.classes.get(&(reference.get_class_kind()?, reference.name.clone()))
    }

    /// Returns the node class of `pool`, or the reason why `pool` may not launch nodes for pods.
    pub fn get_launchable_class(&self, pool: &NodePool) -> Result<&Arc<NodeClass>, PredicateFailure> {
        super::get_on_demand_share(pool)?;
        let reference = &pool.spec.template.spec.node_class_ref;
        let (kind, name) = (&reference.kind, &reference.name);
        let reason = match (self.get_class(reference), pool.validate()) {
            _ if pool.metadata.deletion_timestamp.is_some() => "it is being deleted".into(),
            _ if pool.spec.replicas.is_some() => "it has a fixed number of replicas".into(),
            (_, Err(invalid)) => format!("it is not valid: {invalid}"),
            (None, _) => format!("its {kind} {name} does not exist"),
            (Some(class), _) if !class.ready => format!("its {kind} {name} is not ready"),
            _ if pool.is_false(conditions::READY) => "it is not ready".into(),
            (Some(class), Ok(())) => return Ok(class),
        };
        Err(PredicateFailure::SourceUnavailable(reason))
    }

    /// Returns the offerings of `pool` for nodes that have `custom_labels`.
    pub fn get_pool_offerings(
        &self,
        name: &Name,
        pool: &Arc<NodePool>,
        class: &Arc<NodeClass>,
        custom_labels: Labels,
    ) -> Arc<SourceOfferings> {
        self.get_cached_offerings(name, custom_labels, |custom_labels| {
            SourceOfferings::new(self, name, pool, class, custom_labels)
        })
    }

    pub fn get_node_group_offerings(&self, source: &Name) -> Option<Arc<SourceOfferings>> {
        let group = self.node_groups.get(source)?;
        Some(
            self.get_cached_offerings(source, Labels::new(), |_| SourceOfferings::from_node_group(self, source, group)),
        )
    }

    fn get_cached_offerings(
        &self,
        source: &Name,
        custom_labels: Labels,
        build: impl FnOnce(&Labels) -> SourceOfferings,
    ) -> Arc<SourceOfferings> {
        /// Pods choose the label values, so the cache could otherwise grow without bound.
        const MAX_CACHE_ENTRIES: usize = 1024;
        let mut cache = self.offerings_cache.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.len() > MAX_CACHE_ENTRIES {
            cache.clear();
        }
        cache
            .entry((source.clone(), custom_labels))
            .or_insert_with_key(|(_, custom_labels)| Arc::new(build(custom_labels)))
            .clone()
    }

    /// Returns the size of a new node: as discovered for `instance_type` if it has been, else as predicted.
    pub fn predict_size(&self, class: &NodeClass, instance_type: &InstanceType) -> Option<NodeSize> {
        let mut size = class.compute_size(instance_type, &self.settings.sizing)?;
        let allocatable = &mut size.allocatable;
        if let Some(discovered) =
            self.discovered_allocatable.get(&class.name).and_then(|types| types.get(&instance_type.name))
        {
            for name in [Resources::CPU, Resources::MEMORY, Resources::PODS, Resources::STORAGE, NodeClass::POD_ENI] {
                allocatable.set(
                    name,
                    Some(discovered.get(name)).filter(|&amount| amount > 0).unwrap_or(allocatable.get(name)),
                );
            }
        } else if let Some(ratio) = self.memory_ratios.get(&class.name) {
            allocatable.memory = (allocatable.memory as f64 * ratio) as i64;
        }
        Some(size)
    }

    pub fn update_memory_ratios(&mut self) {
        let min_ratio = |class: &Arc<NodeClass>| {
            let ratios = self.discovered_allocatable.get(&class.name)?.iter().filter_map(|(name, discovered)| {
                let predicted = class.compute_size(self.catalog.get(name)?, &self.settings.sizing)?.allocatable.memory;
                (discovered.memory < predicted).then(|| discovered.memory as f64 / predicted as f64)
            });
            Some((class.name.clone(), ratios.reduce(f64::min)?.max(MIN_MEMORY_RATIO)))
        };
        self.memory_ratios = self.classes.values().filter_map(min_ratio).collect();
    }

    /// Returns the hourly cost of a node in addition to its instance: disks and `node_cost`.
    pub fn compute_overhead_cost(&self, class: Option<&Arc<NodeClass>>) -> f64 {
        class.map_or(0.0, |class| class.compute_disk_cost() * get_exchange_rate(&self.catalog.region))
            + self.settings.node_cost
    }
}
