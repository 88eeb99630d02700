//! Cluster Autoscaler's expanders, and its balancing of similar node groups.

use std::collections::HashMap;
use std::hash::BuildHasher;

use super::pack::SearchEffort;
use super::provision::place_with_relaxation;
use crate::api::{Resources, labels};
use crate::cluster::{AlternativeScope, Expander, GroupRules, OfferingRef, Simulation};

/// The labels in which similar node groups may differ, along with their aliases.
const BALANCING_IGNORED_LABELS: [&str; 10] = [
    labels::HOSTNAME,
    labels::ZONE,
    labels::ZONE_ID,
    labels::REGION,
    "eks.amazonaws.com/nodegroup",
    "eks.amazonaws.com/sourceLaunchTemplateId",
    "alpha.eksctl.io/nodegroup-name",
    "k8s.amazonaws.com/eniConfig",
    "kops.k8s.io/instancegroup",
    "lifecycle",
];

/// The simulated result of scaling up one node group, or one set of similar node groups, for the waiting pods.
struct ExpansionOption<'a> {
    sources: Vec<usize>,
    simulated: Simulation<'a>,
    pod_count: usize,
    node_count: usize,
    /// The unused share of the new nodes' CPU, plus that of their memory.
    waste: f64,
    cost: f64,
}

/// Like [`place_with_relaxation`], but applies the expanders and balancing to node groups.
pub fn place_with_expanders(simulation: &mut Simulation, groups: &[usize], effort: SearchEffort) {
    let (rules, offering_index) = (&simulation.snapshot.settings().groups, simulation.offering_index);
    let mut candidates = list_similar_group_sets(simulation, rules);
    if !(rules.expander.is_empty() || candidates.is_empty()) {
        let levels = simulation.relaxation_levels.clone();
        simulation.restrict_sources(|offerings| !offering_index.sources[offerings].is_node_group);
        place_with_relaxation(simulation, groups, effort);
        loop {
            simulation.relaxation_levels.clone_from(&levels);
            let mut options: Vec<_> = candidates
                .into_iter()
                .filter_map(|sources| ExpansionOption::new(simulation, groups, sources))
                .collect();
            let Some(best_index) = choose_best_option(&options, rules) else { break };
            *simulation = options.remove(best_index).simulated;
            candidates = options.into_iter().map(|option| option.sources).collect();
        }
        // The remaining pods need several node groups together, for example for a spread over their zones.
        simulation.restrict_sources(|_| true);
    }
    place_with_relaxation(simulation, groups, effort);
    if rules.balance_similar_node_groups {
        balance_similar_groups(simulation, rules);
    }
}

fn list_similar_group_sets(simulation: &Simulation, rules: &GroupRules) -> Vec<Vec<usize>> {
    let (offering_index, mut sets) = (simulation.offering_index, Vec::<(OfferingRef, Vec<usize>)>::new());
    for offerings in
        (0..offering_index.sources.len()).filter(|&offerings| offering_index.sources[offerings].is_node_group)
    {
        let Some(offering_ref) = offering_index.list_source_offerings(offerings).next() else { continue };
        match sets
            .iter_mut()
            .find(|(other, _)| rules.balance_similar_node_groups && is_similar(other, &offering_ref, rules))
        {
            Some((_, sources)) => sources.push(offerings),
            None => sets.push((offering_ref, vec![offerings])),
        }
    }
    sets.into_iter().map(|(_, sources)| sources).collect()
}

impl<'a> ExpansionOption<'a> {
    fn new(simulation: &Simulation<'a>, groups: &[usize], sources: Vec<usize>) -> Option<Self> {
        let count_waiting =
            |simulation: &Simulation| groups.iter().map(|&group| simulation.unassigned[group].len()).sum::<usize>();
        let mut simulated = (count_waiting(simulation) > 0).then(|| simulation.clone())?;
        simulated.restrict_sources(|offerings| sources.contains(&offerings));
        place_with_relaxation(&mut simulated, groups, SearchEffort::Greedy);
        let (mut load, mut capacity, mut nodes, mut cost) = (Resources::default(), Resources::default(), 0, 0.0);
        for (node, offering_ref) in
            simulated.nodes.iter().skip(simulation.nodes.len()).filter_map(|node| Some((node, node.as_offering()?)))
        {
            load += &node.requested;
            capacity += &offering_ref.offering.node_capacity.size.capacity;
            (nodes, cost) = (nodes + 1, cost + offering_ref.compute_cost(node.requested.cpu));
        }
        let waste = 2.0 - load.cpu as f64 / capacity.cpu as f64 - load.memory as f64 / capacity.memory as f64;
        (nodes > 0).then(|| Self {
            pod_count: count_waiting(simulation) - count_waiting(&simulated),
            sources,
            simulated,
            node_count: nodes,
            waste,
            cost,
        })
    }

    /// Lower is better.
    fn compute_score(&self, expander: Expander) -> f64 {
        let (snapshot, offering_index) = (self.simulated.snapshot, self.simulated.offering_index);
        match expander {
            Expander::MostPods => -(self.pod_count as f64),
            Expander::LeastWaste => self.waste,
            Expander::LeastNodes => self.node_count as f64,
            Expander::Price => self.cost / self.pod_count as f64,
            Expander::Priority => {
                let priorities = self
                    .sources
                    .iter()
                    .filter_map(|&offerings| snapshot.node_groups()[&offering_index.sources[offerings].name].priority);
                priorities.max().map_or(f64::MAX, |priority| -(priority as f64))
            }
            // Plans are deterministic, so the score is a hash of the names of the node group and of a pod.
            Expander::Random => {
                let names = (&offering_index.sources[self.sources[0]].name, &self.simulated.groups[0].pods[0].key);
                rustc_hash::FxBuildHasher.hash_one(names) as f64
            }
            Expander::Grpc => 0.0,
        }
    }
}

/// The index of the best of `options` by the configured expanders. Price breaks ties.
fn choose_best_option(options: &[ExpansionOption], rules: &GroupRules) -> Option<usize> {
    let scores = |option: &ExpansionOption| {
        Vec::from_iter(rules.expander.iter().chain([&Expander::Price]).map(|by| option.compute_score(*by)))
    };
    (0..options.len())
        .min_by(|&a, &b| scores(&options[a]).partial_cmp(&scores(&options[b])).unwrap_or(std::cmp::Ordering::Equal))
}

/// Moves each planned node to the smallest of the similar node groups that its pods allow.
fn balance_similar_groups(simulation: &mut Simulation, rules: &GroupRules) {
    let (groups, offering_index) = (simulation.snapshot.node_groups(), simulation.offering_index);
    let get_group_offering = |node_index: usize| {
        Some((
            node_index,
            simulation.nodes[node_index].as_offering().filter(|offering_ref| offering_ref.source.is_node_group)?,
        ))
    };
    let planned: Vec<_> = (0..simulation.nodes.len()).filter_map(get_group_offering).collect();
    let mut added = HashMap::<usize, i64>::new();
    planned.iter().for_each(|(_, offering_ref)| *added.entry(offering_ref.source_index).or_default() += 1);
    for (node_index, current) in planned {
        *added.entry(current.source_index).or_default() -= 1;
        let size = |offerings: usize| {
            groups[&offering_index.sources[offerings].name].desired + added.get(&offerings).unwrap_or(&0)
        };
        let similar = simulation
            .find_alternatives(node_index, None, AlternativeScope::NodeGroups)
            .into_iter()
            .filter(|other| is_similar(&current, other, rules));
        let smallest =
            similar.min_by_key(|other| (size(other.source_index), other.id != current.id)).unwrap_or(current);
        *added.entry(smallest.source_index).or_default() += 1;
        simulation.replace_offering(node_index, smallest);
    }
}

fn is_similar(one: &OfferingRef, other: &OfferingRef, rules: &GroupRules) -> bool {
    let (ours, theirs) = (one.get_labels(), other.get_labels());
    if !rules.balancing_label.is_empty() {
        return rules.balancing_label.iter().all(|key| ours.get(key).is_some() && ours.get(key) == theirs.get(key));
    }
    let is_within_ratio = |a: i64, b: i64, ratio: f64| (a - b).abs() as f64 <= a.max(b) as f64 * ratio;
    let (a, b) = (&one.offering.node_capacity, &other.offering.node_capacity);
    let is_ignored = |key: &String| {
        BALANCING_IGNORED_LABELS.contains(&labels::canonicalize_key(key)) || rules.balancing_ignore_label.contains(key)
    };
    // A node group of size zero lacks the labels that are only known from nodes, so only conflicting values count.
    let is_compatible =
        |key: &String| is_ignored(key) || theirs.get(key).is_none_or(|value| ours.get(key) == Some(value));
    a.size.capacity.cpu == b.size.capacity.cpu
        && a.size.capacity.extended().eq(b.size.capacity.extended())
        && is_within_ratio(a.size.capacity.memory, b.size.capacity.memory, 0.015)
        && is_within_ratio(a.available.cpu, b.available.cpu, 0.05)
        && is_within_ratio(a.available.memory, b.available.memory, 0.05)
        && one.get_purchase_option().capacity_type == other.get_purchase_option().capacity_type
        && ours.layers.into_iter().flat_map(|layer| layer.keys()).all(is_compatible)
}
