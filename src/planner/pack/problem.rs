//! The numeric model of one subproblem's pods and of the nodes that could take them.

use rustc_hash::FxHashMap;

use super::bin_types::BinType;
use super::dual_prices::{DualPrices, LpColumn};
use super::resource_vector::ResourceVector;
use super::subproblems::Subproblem;
use super::zones::{self, ZoneQuota};
use crate::api::{Resources, labels};
use crate::cluster::{EBS_DRIVER, Owner, PodSignature, Simulation, TopologyConstraint};

pub struct PackingProblem<'p, 'a> {
    pub simulation: &'p Simulation<'a>,
    pub subproblem: &'p Subproblem<'a>,
    pub bin_types: &'p [BinType<'a>],
    /// In descending order of `dual_value`.
    pub items: Vec<PackingItem>,
    /// The nodes of the simulation that may have available capacity.
    pub existing_nodes: Vec<ExistingNode>,
    /// The catalogue's zones, plus one for a node that is in none of them.
    pub zone_count: usize,
    counters: FxHashMap<CounterKey<'a>, usize>,
}

/// The waiting pods of one pod equivalence group.
pub struct PackingItem {
    pub group: usize,
    pub class: usize,
    pub count: u32,
    pub size: ResourceVector,
    /// Dollars an hour for one pod, in a perfect packing.
    pub dual_value: f32,
    /// Items of about the same ratio of memory to CPU share a bucket.
    pub bucket: usize,
    /// By zone.
    pub quotas: Vec<ZoneQuota>,
    pub node_limits: Vec<PerNodeLimit>,
    /// The per-node counters that each of its pods increments.
    pub incremented_counters: Vec<usize>,
    /// How many of its pods one node may have.
    pub max_per_node: u32,
}

/// A pod may be added to a node on which `counter` is below `limit`.
pub struct PerNodeLimit {
    pub counter: usize,
    pub limit: u32,
    pub counts_itself: bool,
}

pub struct ExistingNode {
    pub node_index: usize,
    pub zone: usize,
    pub classes: u64,
    topology_counts: Vec<(usize, u32)>,
}

/// Identifies a per-node counter.
#[derive(PartialEq, Eq, Hash)]
enum CounterKey<'a> {
    Topology(usize),
    Port(u16, &'a str),
    Replicas(&'a Owner),
}

impl<'p, 'a> PackingProblem<'p, 'a> {
    /// With `spread_out`, no node gets over half of a workload, and no zone gets all.
    pub fn new(
        simulation: &'p Simulation<'a>,
        subproblem: &'p Subproblem<'a>,
        bin_types: &'p [BinType<'a>],
        spread_out: bool,
    ) -> Self {
        let zone_count = simulation.snapshot.catalog().zones.len() + 1;
        let (items, existing_nodes, counters) = Default::default();
        let mut problem = Self { simulation, subproblem, bin_types, items, existing_nodes, zone_count, counters };
        for (class, members) in subproblem.classes.iter().enumerate() {
            members.groups.iter().for_each(|&group| problem.add_item(group, class, spread_out));
        }
        problem.link_counters();
        problem.compute_dual_values();
        problem.collect_existing_nodes();
        let quotas = zones::compute_zone_quotas(&problem, spread_out);
        for (item, quotas) in problem.items.iter_mut().zip(quotas) {
            item.count = item.count.min(quotas.iter().map(|quota| quota.max).sum());
            item.quotas = quotas;
        }
        problem
    }

    fn add_item(&mut self, group: usize, class: usize, spread_out: bool) {
        let (simulation, members) = (self.simulation, &self.simulation.groups[group]);
        let checks = simulation.topology.list_checks(group, simulation.relaxation_levels[group]);
        let checks =
            checks.filter(|check| simulation.topology.get_key(check.counter) == labels::HOSTNAME).map(|check| {
                let limit = match check.constraint {
                    TopologyConstraint::Spread { max_skew, .. } => max_skew + u32::from(!check.counts_itself),
                    _ => 1,
                };
                (CounterKey::Topology(check.counter), limit, check.counts_itself)
            });
        let ports = members
            .signature
            .constraints
            .ports
            .iter()
            .map(|port| (CounterKey::Port(port.port, &port.protocol), 1, true));
        let replicas = simulation.get_replicated_workload(group).filter(|_| spread_out);
        let replicas = replicas.map(|(owner, replicas)| (CounterKey::Replicas(owner), replicas.div_ceil(2), true));
        let build_limit = |(counter_key, limit, counts_itself)| {
            let next = self.counters.len();
            PerNodeLimit { counter: *self.counters.entry(counter_key).or_insert(next), limit, counts_itself }
        };
        let node_limits: Vec<_> = checks.chain(ports).chain(replicas).map(build_limit).collect();
        let size = self
            .subproblem
            .dimensions
            .to_request_vector(&members.signature.constraints.requests, members.count_ebs_volumes());
        self.items.push(PackingItem {
            group,
            class,
            count: simulation.unassigned[group].len() as u32,
            size,
            dual_value: 0.0,
            bucket: super::fill::compute_bucket(size),
            quotas: Vec::new(),
            max_per_node: node_limits
                .iter()
                .filter(|node_limit| node_limit.counts_itself)
                .map(|node_limit| node_limit.limit)
                .min()
                .unwrap_or(u32::MAX),
            node_limits,
            incremented_counters: Vec::new(),
        });
    }

    fn link_counters(&mut self) {
        for item_index in 0..self.items.len() {
            let signature = &self.simulation.groups[self.items[item_index].group].signature;
            let counters = self.simulation.topology.get_counters(signature).iter();
            let counters = counters.filter_map(|&counter| self.counters.get(&CounterKey::Topology(counter)).copied());
            self.items[item_index].incremented_counters = counters.chain(self.list_own_counters(signature)).collect();
        }
    }

    fn list_own_counters(&self, signature: &'a PodSignature) -> impl Iterator<Item = usize> {
        let ports = signature.constraints.ports.iter().map(|port| CounterKey::Port(port.port, &port.protocol));
        ports
            .chain(signature.owner.as_ref().map(CounterKey::Replicas))
            .filter_map(|counter_key| self.counters.get(&counter_key).copied())
    }

    fn compute_dual_values(&mut self) {
        for class in 0..self.subproblem.classes.len() {
            let members = self.items.iter().filter(|item| item.class == class);
            let demand = members.fold(ResourceVector::default(), |sum, item| sum + item.size * item.count);
            let prices = self.compute_dual_prices(class, demand, None);
            self.items
                .iter_mut()
                .filter(|item| item.class == class)
                .for_each(|item| item.dual_value = item.size.dot(prices.per_unit));
        }
        self.items.sort_by(|a, b| b.dual_value.total_cmp(&a.dual_value));
    }

    /// The columns of the mix are the bin types. `spread_demand` is a pod size, and how many nodes must be able to fit
    /// it.
    pub fn compute_dual_prices(
        &self,
        class: usize,
        demand: ResourceVector,
        spread_demand: Option<(ResourceVector, u32)>,
    ) -> DualPrices {
        let column = |bin_type: &BinType| {
            let is_accepted = bin_type.classes >> class & 1 == 1;
            // A reservation is nearly free but finite, so its price must not determine the dual prices.
            let cost = if bin_type.is_prepaid() { f64::from(bin_type.capacity.cpu()) } else { bin_type.max_cost };
            let capacity = if is_accepted { bin_type.capacity } else { ResourceVector::default() };
            LpColumn {
                cost,
                capacity,
                counts_toward_min_nodes: is_accepted && spread_demand.is_some_and(|(size, _)| size.fits_in(&capacity)),
            }
        };
        let columns: Vec<_> = self.bin_types.iter().map(column).collect();
        DualPrices::new(&columns, demand, spread_demand.map_or(0, |(_, nodes)| nodes))
    }

    fn collect_existing_nodes(&mut self) {
        let simulation = self.simulation;
        let requests = || self.items.iter().map(|item| &simulation.groups[item.group].signature.constraints.requests);
        let find_minimum = |amount: fn(&Resources) -> i64| requests().map(amount).min().unwrap_or(0);
        let min_requests =
            Resources::new(find_minimum(|requested| requested.cpu), find_minimum(|requested| requested.memory), 0, 0);
        let firsts =
            self.subproblem.classes.iter().enumerate().filter_map(|(bit, class)| Some((bit, *class.groups.first()?)));
        let requirements: Vec<_> = firsts
            .map(|(bit, group)| (bit, simulation.get_node_requirements(group, simulation.relaxation_levels[group])))
            .collect();
        for (node_index, node) in simulation
            .nodes
            .iter()
            .enumerate()
            .filter(|(node_index, _)| simulation.may_fit_requests(*node_index, &min_requests))
        {
            let matching = requirements.iter().filter(|(_, w)| {
                w.find_untolerated_taint(node.taints).is_none() && w.find_unmet_terms(&node.labels).is_none()
            });
            let classes = matching.map(|(bit, _)| 1 << bit).sum();
            if classes != 0 {
                let zone = self.get_zone_index(node.labels.get(labels::ZONE));
                self.existing_nodes.push(ExistingNode { node_index, zone, classes, topology_counts: Vec::new() });
            }
        }
        for (counter_key, &index) in &self.counters {
            let CounterKey::Topology(counter) = *counter_key else { continue };
            for (node_index, count) in simulation.topology.list_node_counts(counter) {
                if let Ok(found) = self.existing_nodes.binary_search_by_key(&node_index, |existing| existing.node_index)
                {
                    self.existing_nodes[found].topology_counts.push((index, count));
                }
            }
        }
    }

    pub fn get_zone_index(&self, name: Option<&str>) -> usize {
        name.and_then(|name| self.simulation.snapshot.catalog().find_zone_index(name)).unwrap_or(self.zone_count - 1)
    }

    /// Whether every bin type costs its list price at any load: none is burstable or prepaid.
    pub fn has_fixed_prices(&self) -> bool {
        self.bin_types.iter().all(|bin_type| bin_type.offering_ref.offering.burst.is_none() && !bin_type.is_prepaid())
    }

    pub fn counter_count(&self) -> usize {
        self.counters.len()
    }

    /// The available capacity of a node. It is computed lazily, only for the nodes that the bin packer visits.
    pub fn compute_available(&self, existing: &ExistingNode) -> ResourceVector {
        let (simulation, axes) = (self.simulation, &self.subproblem.dimensions);
        let limit = simulation.get_attachment_limit(existing.node_index, EBS_DRIVER).filter(|_| axes.has_volumes());
        let volumes = limit.map_or(i16::MAX.into(), |limit| {
            limit - simulation.count_attachments(existing.node_index, EBS_DRIVER, None)
        });
        axes.to_capacity_vector(&simulation.compute_available(existing.node_index), volumes)
    }

    pub fn list_node_counts(&self, existing: &ExistingNode) -> Vec<(usize, u32)> {
        let own = self
            .simulation
            .list_pod_signatures(existing.node_index)
            .flat_map(|signature| self.list_own_counters(signature));
        own.map(|counter| (counter, 1)).chain(existing.topology_counts.iter().copied()).collect()
    }
}
