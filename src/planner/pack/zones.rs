//! Converts zonal topology constraints into the minimum and maximum pod count of each item in each zone.

use rustc_hash::FxHashMap;

use super::problem::{PackingItem, PackingProblem};
use crate::api::labels;
use crate::cluster::{Domain, Simulation, TopologyCheck, TopologyConstraint};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ZoneQuota {
    pub min: u32,
    pub max: u32,
}

/// By item, then by zone.
pub fn compute_zone_quotas(problem: &PackingProblem, spread_out: bool) -> Vec<Vec<ZoneQuota>> {
    let simulation = problem.simulation;
    let list_zone_checks = |item: &PackingItem| {
        let checks = simulation.topology.list_checks(item.group, simulation.relaxation_levels[item.group]);
        checks.filter(|check| simulation.topology.get_key(check.counter) == labels::ZONE)
    };
    let mut item_counts = FxHashMap::<usize, u32>::default();
    problem
        .items
        .iter()
        .flat_map(list_zone_checks)
        .for_each(|check| *item_counts.entry(check.counter).or_default() += 1);
    let mut zone_classes = vec![0; problem.zone_count];
    problem.existing_nodes.iter().for_each(|existing| zone_classes[existing.zone] |= existing.classes);
    let mut all: Vec<_> = problem.items.iter().map(|item| build_initial_quotas(problem, item, &zone_classes)).collect();
    let mut order: Vec<_> = (0..all.len()).collect();
    order.sort_by_key(|&item_index| list_eligible_zones(&all[item_index]).count() > 1);
    let mut builder =
        QuotaBuilder { problem, reserved: FxHashMap::default(), affinity_values: vec![0.0; problem.zone_count] };
    for item_index in order {
        let (item, quotas) = (&problem.items[item_index], &mut all[item_index][..]);
        list_zone_checks(item)
            .for_each(|check| builder.apply_check(item, check, item_counts[&check.counter] > 1, quotas));
        if list_zone_checks(item).any(|check| item_counts[&check.counter] > 1) {
            builder.pin_quotas(item, quotas);
        } else if list_zone_checks(item).next().is_some() {
            keep_current_zones(problem, item, quotas);
        } else if spread_out && list_eligible_zones(quotas).count() > 1 {
            avoid_single_zone(problem, item, quotas);
        }
    }
    all
}

fn build_initial_quotas(problem: &PackingProblem, item: &PackingItem, zone_classes: &[u64]) -> Vec<ZoneQuota> {
    let quota = |(zone, classes): (usize, &u64)| {
        let mut bin_types = problem
            .bin_types
            .iter()
            .rev()
            .filter(|bin_type| bin_type.zone == zone && bin_type.classes >> item.class & 1 == 1);
        let is_eligible =
            classes >> item.class & 1 == 1 || bin_types.any(|bin_type| item.size.fits_in(&bin_type.capacity));
        ZoneQuota { min: 0, max: if is_eligible { item.count } else { 0 } }
    };
    zone_classes.iter().enumerate().map(quota).collect()
}

fn list_eligible_zones(quotas: &[ZoneQuota]) -> impl Iterator<Item = usize> {
    (0..quotas.len()).filter(|&zone| quotas[zone].max > 0)
}

struct QuotaBuilder<'z, 'p, 'a> {
    problem: &'z PackingProblem<'p, 'a>,
    /// By counter and zone: the pods that earlier items are certain to add.
    reserved: FxHashMap<(usize, usize), u32>,
    /// By zone: the dual value of the items that affinity confines to that zone.
    affinity_values: Vec<f32>,
}

impl QuotaBuilder<'_, '_, '_> {
    fn count_pods(&self, counter: usize, zone: usize) -> u32 {
        let simulation = self.problem.simulation;
        let named = simulation.snapshot.catalog().zones.get(zone);
        let existing_count = named.map_or(0, |zone| simulation.topology.get_count(counter, Domain::Value(&zone.name)));
        existing_count + self.reserved.get(&(counter, zone)).unwrap_or(&0)
    }

    fn apply_check(&mut self, item: &PackingItem, check: &TopologyCheck, is_shared: bool, quotas: &mut [ZoneQuota]) {
        let counts: Vec<_> = (0..quotas.len()).map(|zone| self.count_pods(check.counter, zone)).collect();
        quotas[counts.len() - 1].max = 0;
        let limit = |quotas: &mut [ZoneQuota], get_max: &dyn Fn(usize) -> u32| {
            (0..quotas.len()).for_each(|zone| quotas[zone].max = quotas[zone].max.min(get_max(zone)));
        };
        let zero_if = |is_excluded: bool| if is_excluded { 0 } else { u32::MAX };
        match check.constraint {
            TopologyConstraint::AntiAffinity if check.counts_itself => {
                limit(quotas, &|zone| u32::from(counts[zone] == 0))
            }
            TopologyConstraint::AntiAffinity => limit(quotas, &|zone| zero_if(counts[zone] > 0)),
            TopologyConstraint::Affinity if check.counts_itself && counts.iter().all(|&count| count == 0) => {
                let current_counts = count_current_zones(self.problem, item);
                let cost = |zone: usize| (current_counts[zone] == 0, self.affinity_values[zone].to_bits());
                let Some(chosen) = list_eligible_zones(quotas).min_by_key(|&zone| cost(zone)) else { return };
                self.affinity_values[chosen] += item.dual_value * item.count as f32;
                (0..quotas.len()).filter(|&zone| zone != chosen).for_each(|zone| quotas[zone].max = 0);
            }
            TopologyConstraint::Affinity => limit(quotas, &|zone| zero_if(counts[zone] == 0)),
            // With one eligible zone, the skew depends only on the other groups, so leave it to the scheduling
            // predicates.
            TopologyConstraint::Spread { .. } if is_shared && list_eligible_zones(quotas).count() == 1 => {}
            TopologyConstraint::Spread { max_skew, min_domains } => {
                let topology = &self.problem.simulation.topology;
                let domains: Vec<_> =
                    topology.list_domains(check.counter).map(|name| self.problem.get_zone_index(Some(name))).collect();
                let lacks_domains = domains.len() < min_domains as usize;
                let floor = |count: &dyn Fn(usize) -> u32| {
                    domains.iter().map(|&zone| count(zone)).min().filter(|_| !lacks_domains).unwrap_or(0)
                };
                if !check.counts_itself {
                    return limit(quotas, &|zone| zero_if(counts[zone] > floor(&|zone| counts[zone]) + max_skew));
                }
                let compute_max =
                    |zone: usize, level: u32| (level + max_skew).saturating_sub(counts[zone]).min(quotas[zone].max);
                let highest = floor(&|zone| counts[zone] + quotas[zone].max);
                let is_enough =
                    |level: &u32| (0..counts.len()).map(|zone| compute_max(zone, *level)).sum::<u32>() >= item.count;
                let level = (floor(&|zone| counts[zone])..highest).find(is_enough).unwrap_or(highest);
                let maximums: Vec<_> = (0..counts.len()).map(|zone| compute_max(zone, level)).collect();
                quotas.iter_mut().zip(maximums).for_each(|(quota, max)| quota.max = max);
                domains.iter().for_each(|&zone| quotas[zone].min = level.saturating_sub(counts[zone]));
            }
        }
    }

    /// Fixes the pod count of `item` in each zone, so that items which share its counters can account for it.
    fn pin_quotas(&mut self, item: &PackingItem, quotas: &mut [ZoneQuota]) {
        for _ in quotas.iter().map(|quota| quota.min).sum()..item.count {
            let unfilled = quotas.iter_mut().filter(|quota| quota.min < quota.max);
            unfilled.max_by_key(|quota| quota.max - quota.min).into_iter().for_each(|quota| quota.min += 1);
        }
        let simulation = self.problem.simulation;
        for (zone, quota) in quotas.iter_mut().enumerate() {
            quota.max = quota.min;
            for &counter in simulation.topology.get_counters(&simulation.groups[item.group].signature) {
                *self.reserved.entry((counter, zone)).or_default() += quota.min;
            }
        }
    }
}

/// The zone of the node that a pod is on now.
pub fn get_current_zone<'a>(simulation: &Simulation<'a>, group: usize, pod: usize) -> Option<&'a str> {
    simulation.snapshot.get_pod_node(&simulation.groups[group].pods[pod])?.get_label(labels::ZONE)
}

/// By zone: how many of an item's pods are on a node there now.
fn count_current_zones(problem: &PackingProblem, item: &PackingItem) -> Vec<u32> {
    let (simulation, mut current_counts) = (problem.simulation, vec![0; problem.zone_count]);
    for zone in
        simulation.unassigned[item.group].iter().filter_map(|&pod| get_current_zone(simulation, item.group, pod))
    {
        current_counts[problem.get_zone_index(Some(zone))] += 1;
    }
    current_counts
}

/// Pods are evicted one by one, and a balanced spread admits each replacement only to the zone that the pod left.
fn keep_current_zones(problem: &PackingProblem, item: &PackingItem, quotas: &mut [ZoneQuota]) {
    let current_counts = count_current_zones(problem, item);
    let is_allowed = |(quota, count): (&ZoneQuota, &u32)| (quota.min..=quota.max).contains(count);
    if current_counts.iter().sum::<u32>() == item.count && quotas.iter().zip(&current_counts).all(is_allowed) {
        quotas.iter_mut().zip(current_counts).for_each(|(quota, count)| *quota = ZoneQuota { min: count, max: count });
    }
}

fn avoid_single_zone(problem: &PackingProblem, item: &PackingItem, quotas: &mut [ZoneQuota]) {
    let simulation = problem.simulation;
    if simulation.get_replicated_workload(item.group).is_none() {
        return;
    }
    let mut zones = simulation
        .list_sibling_nodes(item.group)
        .map(|node_index| problem.get_zone_index(simulation.nodes[node_index].labels.get(labels::ZONE)));
    let capped_zones = match zones.next() {
        None if item.count > 1 => 0..quotas.len(),
        Some(first) if zones.all(|zone| zone == first) => first..first + 1,
        _ => return,
    };
    quotas[capped_zones].iter_mut().for_each(|quota| quota.max = quota.max.min(item.count - 1));
}
