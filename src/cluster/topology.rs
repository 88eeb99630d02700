//! Inter-pod constraints: topology spread, affinity and anti-affinity, as pod counts by domain.

use std::collections::{BTreeSet, HashMap};

use rustc_hash::FxHashMap;

use super::constraints::{NodeRules, PodTerm, Preference, Spread};
use super::selector::{NO_LABELS, NodeLabels};
use super::{
    NodeView, OfferingIndex, PodEquivalenceGroup, PodSignature, PredicateFailure, Shared, SimulatedNode, Snapshot,
};
use crate::api::{Operator, Taint, labels};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Domain<'a> {
    /// Each node is its own domain under the hostname label, whether or not it has a name yet.
    Node(usize),
    Value(&'a str),
}

/// The constraint on the pod count in a pod's domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopologyConstraint {
    Spread { max_skew: u32, min_domains: u32 },
    Affinity,
    AntiAffinity,
}

#[derive(Clone, Copy, Debug)]
pub struct TopologyCheck {
    pub counter: usize,
    pub constraint: TopologyConstraint,
    /// Whether the pod adds to the count that it checks.
    pub counts_itself: bool,
    /// The last relaxation level at which it applies.
    max_level: usize,
}

/// Which pods a counter counts, by the domains of `key`.
#[derive(Clone, PartialEq, Eq, Hash)]
struct CounterSpec<'a> {
    key: &'a str,
    /// Counts the pods that all of these terms select.
    terms: Vec<&'a PodTerm>,
    /// If set, counts the pods that have the term as an anti-affinity instead.
    is_inverse: bool,
    /// A spread counts only the nodes in its scope.
    scope: Option<usize>,
}

#[derive(Clone)]
struct Counter<'a> {
    spec: CounterSpec<'a>,
    /// Domains with a count of zero are omitted.
    counts: FxHashMap<Domain<'a>, u32>,
    total: u32,
}

/// The nodes that count for a spread.
#[derive(Clone, PartialEq, Eq, Hash)]
struct SpreadScope<'a> {
    key: &'a str,
    /// A node must have the keys of all the pod's spreads.
    keys: Vec<&'a str>,
    rules: &'a Shared<NodeRules>,
    honours_affinity: bool,
    honours_taints: bool,
}

/// The domains of a scope, including those with no pod.
#[derive(Clone, Default)]
struct ScopeDomains<'a> {
    values: BTreeSet<&'a str>,
    node_count: usize,
}

#[derive(Clone, Default)]
pub struct Topology<'a> {
    counters: Vec<Counter<'a>>,
    scopes: Vec<(SpreadScope<'a>, ScopeDomains<'a>)>,
    /// By group index.
    checks: Vec<Vec<TopologyCheck>>,
    /// The indexes of the counters that the pods of a group or a DaemonSet add to.
    counters_by_signature: FxHashMap<&'a Shared<PodSignature>, Vec<usize>>,
}

impl SpreadScope<'_> {
    fn includes_node(&self, labels: &NodeLabels, taints: &[Taint]) -> bool {
        (self.keys.len() == 1 || self.keys.iter().all(|key| labels.get(key).is_some()))
            && (!self.honours_affinity || self.rules.matches_labels(labels))
            && (!self.honours_taints || self.rules.tolerates_taints(taints))
    }
}

fn get_domain<'a>(key: &str, node_index: usize, node: &SimulatedNode<'a>) -> Option<Domain<'a>> {
    let value = node.labels.get(key)?;
    Some(if key == labels::HOSTNAME { Domain::Node(node_index) } else { Domain::Value(value) })
}

impl<'a> Topology<'a> {
    pub(super) fn new(
        snapshot: &'a Snapshot,
        groups: &'a [PodEquivalenceGroup],
        offering_index: &'a OfferingIndex,
        nodes: &[SimulatedNode<'a>],
        view: NodeView,
    ) -> Self {
        let mut builder = TopologyBuilder::new(snapshot);
        let ignore_preferences = snapshot.settings().ignore_preferences;
        builder.topology.checks =
            groups.iter().map(|group| builder.build_group_checks(group, ignore_preferences)).collect();
        let placed = || snapshot.pods.list_by_signature().map(|(signature, _)| signature);
        let incoming = || groups.iter().map(|group| &group.signature).chain(snapshot.sources.daemons.values());
        builder.add_inverse_anti_affinities(groups, incoming().chain(placed()));
        if builder.topology.counters.is_empty() {
            return builder.topology;
        }

        let index = SelectorIndex::new(builder.topology.counters.iter().map(|counter| &counter.spec));
        let counters_by_signature =
            incoming().map(|signature| (signature, builder.find_counters(signature, &index))).collect();
        let existing_pods =
            snapshot.pods.list_by_signature().map(|(signature, pods)| (builder.find_counters(signature, &index), pods));
        let existing_pods: Vec<_> = existing_pods.filter(|(counters, _)| !counters.is_empty()).collect();
        let mut topology = Self { counters_by_signature, ..builder.topology };
        for (group, checks) in groups.iter().zip(&mut topology.checks) {
            let counter_indexes = &topology.counters_by_signature[&group.signature];
            checks.iter_mut().for_each(|check| check.counts_itself = counter_indexes.contains(&check.counter));
        }
        topology.count_existing_pods(existing_pods, nodes, view);
        topology.find_domains(offering_index, nodes, view);
        topology
    }

    fn count_existing_pods(
        &mut self,
        existing_pods: Vec<(Vec<usize>, &rustc_hash::FxHashSet<Shared<super::PodInfo>>)>,
        nodes: &[SimulatedNode<'a>],
        view: NodeView,
    ) {
        for (counters, pods) in existing_pods {
            for pod in pods {
                let Some(node_index) =
                    pod.get_occupied_node().and_then(|name| super::simulation::find_node_index(nodes, name))
                else {
                    continue;
                };
                for &counter in &counters {
                    // kube-scheduler counts a terminating pod for affinity and anti-affinity, but not for spreads.
                    let is_spread = self.counters[counter].spec.scope.is_some();
                    if pod.deleted.is_none() || (view == NodeView::Current && !is_spread) {
                        self.adjust_counter(counter, node_index, &nodes[node_index], 1);
                    }
                }
            }
        }
    }

    fn find_domains(&mut self, offering_index: &'a OfferingIndex, nodes: &[SimulatedNode<'a>], view: NodeView) {
        for (node_index, node) in nodes.iter().enumerate() {
            self.register_node(node_index, node);
        }
        for (scope, domains) in self.scopes.iter_mut().filter(|_| view == NodeView::Predicted) {
            if scope.key == labels::HOSTNAME {
                // Another node can always be launched.
                domains.node_count = usize::MAX;
                continue;
            }
            for (source_index, offerings) in offering_index.sources.iter().enumerate() {
                let rules = scope.rules;
                if !rules.tolerates_taints(offerings.taints())
                    || rules.required.iter().any(|terms| offerings.fails_terms(terms))
                {
                    continue;
                }
                for labels in offering_index
                    .list_source_offerings(source_index)
                    .filter(|c| !offering_index.unavailable.contains(c.id))
                    .map(|offering| offering.get_labels())
                {
                    if scope.key == labels::ZONE && offerings.list_zones().all(|zone| domains.values.contains(zone)) {
                        break;
                    }
                    let value = labels.get(scope.key).filter(|value| !domains.values.contains(value));
                    domains
                        .values
                        .extend(value.filter(|_| rules.matches_labels(&labels) && scope.includes_node(&labels, &[])));
                }
            }
        }
    }

    /// Adds the domains of `node` to the scopes that include it.
    pub(super) fn register_node(&mut self, node_index: usize, node: &SimulatedNode<'a>) {
        for (scope, domains) in &mut self.scopes {
            match get_domain(scope.key, node_index, node).filter(|_| scope.includes_node(&node.labels, node.taints)) {
                Some(Domain::Value(value)) => drop(domains.values.insert(value)),
                Some(Domain::Node(_)) => domains.node_count = domains.node_count.saturating_add(1),
                None => {}
            }
        }
    }

    /// Adds `delta` to each counter that counts the given pod signature, in the domain of `node`.
    pub(super) fn adjust_pod_counts(
        &mut self,
        signature: &'a Shared<PodSignature>,
        node_index: usize,
        node: &SimulatedNode<'a>,
        delta: i32,
    ) {
        for index in 0..self.get_counters(signature).len() {
            self.adjust_counter(self.get_counters(signature)[index], node_index, node, delta);
        }
    }

    fn adjust_counter(&mut self, counter: usize, node_index: usize, node: &SimulatedNode<'a>, delta: i32) {
        let Counter { spec, counts, total } = &mut self.counters[counter];
        if spec.scope.is_some_and(|scope| !self.scopes[scope].0.includes_node(&node.labels, node.taints)) {
            return;
        }
        let domain = get_domain(spec.key, node_index, node);
        if domain.is_some() || spec.terms.iter().any(|term| node.labels.get(&term.key).is_some()) {
            *total = total.saturating_add_signed(delta);
        }
        if let Some(domain) = domain {
            let count = counts.entry(domain).or_default();
            *count = count.saturating_add_signed(delta);
            if *count == 0 {
                counts.remove(&domain);
            }
        }
    }

    pub(super) fn check_node(
        &self,
        group: usize,
        level: usize,
        node_index: usize,
        node: &SimulatedNode<'a>,
    ) -> Result<(), PredicateFailure> {
        for check in self.list_checks(group, level) {
            let CounterSpec { key, terms, is_inverse, .. } = &self.counters[check.counter].spec;
            let domain = get_domain(key, node_index, node);
            if domain.map_or(check.constraint == TopologyConstraint::AntiAffinity, |domain| {
                self.allows_domain(check, domain)
            }) {
                continue;
            }
            let own_term = terms.iter().find(|term| term.key == *key).unwrap_or(&terms[0]);
            let (key, selector) = (key.to_string(), || own_term.selector.clone());
            return Err(match (check.constraint, domain) {
                (_, None) => PredicateFailure::MissingTopologyKey { key },
                (TopologyConstraint::Spread { max_skew, .. }, Some(domain)) => PredicateFailure::Spread {
                    key,
                    skew: self.count_with_pod(check, domain) - self.get_min_count(check),
                    max_skew,
                },
                (TopologyConstraint::Affinity, _) => PredicateFailure::Affinity { key, selector: selector() },
                (TopologyConstraint::AntiAffinity, _) if *is_inverse => {
                    PredicateFailure::ExistingPodAntiAffinity { key }
                }
                (TopologyConstraint::AntiAffinity, _) => PredicateFailure::AntiAffinity { key, selector: selector() },
            });
        }
        Ok(())
    }

    /// Whether `check` allows one more pod in `domain`.
    pub fn allows_domain(&self, check: &TopologyCheck, domain: Domain<'a>) -> bool {
        match check.constraint {
            TopologyConstraint::Spread { max_skew, .. } => {
                let count = self.count_with_pod(check, domain);
                count <= max_skew || count <= max_skew + self.get_min_count(check)
            }
            // The first pod of a set with affinity to itself may use any domain.
            TopologyConstraint::Affinity => self.get_count(check.counter, domain) > 0 || self.is_first_pod(check),
            TopologyConstraint::AntiAffinity => self.get_count(check.counter, domain) == 0,
        }
    }

    pub fn is_first_pod(&self, check: &TopologyCheck) -> bool {
        check.counts_itself && self.counters[check.counter].total == 0
    }

    fn count_with_pod(&self, check: &TopologyCheck, domain: Domain<'a>) -> u32 {
        self.get_count(check.counter, domain) + u32::from(check.counts_itself)
    }

    /// Returns the lowest count among the domains of a spread.
    fn get_min_count(&self, check: &TopologyCheck) -> u32 {
        let Counter { spec, counts, .. } = &self.counters[check.counter];
        let (TopologyConstraint::Spread { min_domains, .. }, Some(scope)) = (check.constraint, spec.scope) else {
            return 0;
        };
        let domain_count = self.scopes[scope].1.node_count.max(self.scopes[scope].1.values.len());
        if counts.len() < domain_count || domain_count < min_domains as usize {
            return 0;
        }
        counts.values().copied().min().unwrap_or(0)
    }

    pub fn get_count(&self, counter: usize, domain: Domain<'a>) -> u32 {
        self.counters[counter].counts.get(&domain).copied().unwrap_or(0)
    }

    /// Returns the index and pod count of each node with pods in the hostname counter `counter`, in unspecified order.
    pub fn list_node_counts(&self, counter: usize) -> impl Iterator<Item = (usize, u32)> {
        self.counters[counter].counts.iter().filter_map(|(domain, count)| match domain {
            Domain::Node(node_index) => Some((*node_index, *count)),
            Domain::Value(_) => None,
        })
    }

    pub fn list_checks(&self, group: usize, level: usize) -> impl Iterator<Item = &TopologyCheck> + Clone {
        self.checks[group].iter().filter(move |check| level <= check.max_level)
    }

    pub fn get_counters(&self, signature: &'a Shared<PodSignature>) -> &[usize] {
        self.counters_by_signature.get(signature).map_or(&[], Vec::as_slice)
    }

    pub fn get_key(&self, counter: usize) -> &'a str {
        self.counters[counter].spec.key
    }

    /// The domains that a spread's skew is measured over.
    pub fn list_domains(&self, counter: usize) -> impl Iterator<Item = &'a str> {
        self.counters[counter].spec.scope.into_iter().flat_map(|scope| &self.scopes[scope].1.values).copied()
    }

    /// Whether `counter` treats all new nodes of one zone equally or, with `is_single_source`, those of one source.
    fn ignores_instance_type(&self, counter: usize, is_single_source: bool) -> bool {
        let CounterSpec { key, scope, .. } = self.counters[counter].spec;
        let is_zone_or_hostname = |key: &&str| [labels::ZONE, labels::HOSTNAME].contains(key);
        let scope = scope.map(|scope| &self.scopes[scope].0);
        is_zone_or_hostname(&key)
            && scope.is_none_or(|scope| {
                scope.keys.iter().all(is_zone_or_hostname)
                    && scope
                        .rules
                        .required
                        .iter()
                        .all(|terms| is_single_source && super::SourceOfferings::uses_only_shared_labels(terms))
            })
    }

    /// Returns one of `counters` for each key and scope that can distinguish two new nodes of one zone.
    pub(super) fn find_distinguishing_counters(
        &self,
        counters: impl Iterator<Item = usize>,
        is_single_source: bool,
    ) -> Vec<usize> {
        let sort_key = |&counter: &usize| (self.get_key(counter), self.counters[counter].spec.scope);
        let mut counters: Vec<_> =
            counters.filter(|&counter| !self.ignores_instance_type(counter, is_single_source)).collect();
        counters.sort_unstable_by_key(sort_key);
        counters.dedup_by_key(|counter| sort_key(counter));
        counters
    }

    /// Whether a pod would count towards `counter` equally on new nodes with the labels `a` and `b`.
    pub(super) fn is_counted_equally(&self, counter: usize, a: &NodeLabels, b: &NodeLabels) -> bool {
        let CounterSpec { key, scope, .. } = self.counters[counter].spec;
        a.get(key) == b.get(key)
            && scope.is_none_or(|s| self.scopes[s].0.includes_node(a, &[]) == self.scopes[s].0.includes_node(b, &[]))
    }
}

struct TopologyBuilder<'a> {
    snapshot: &'a Snapshot,
    topology: Topology<'a>,
    counters: HashMap<CounterSpec<'a>, usize>,
    scopes: HashMap<SpreadScope<'a>, usize>,
}

impl<'a> TopologyBuilder<'a> {
    fn new(snapshot: &'a Snapshot) -> Self {
        Self { snapshot, topology: Topology::default(), counters: HashMap::new(), scopes: HashMap::new() }
    }

    fn build_check(
        &mut self,
        spec: CounterSpec<'a>,
        constraint: TopologyConstraint,
        max_level: usize,
    ) -> TopologyCheck {
        let counters = &mut self.topology.counters;
        let counter = *self.counters.entry(spec).or_insert_with_key(|spec| {
            counters.push(Counter { spec: spec.clone(), counts: FxHashMap::default(), total: 0 });
            counters.len() - 1
        });
        TopologyCheck { counter, constraint, counts_itself: false, max_level }
    }

    fn build_group_checks(&mut self, group: &'a PodEquivalenceGroup, ignore_preferences: bool) -> Vec<TopologyCheck> {
        let constraints = &group.signature.constraints;
        let mut checks = Vec::new();
        for spread in &constraints.spreads {
            checks.push(self.build_spread_check(spread, &constraints.spreads, &constraints.node_rules, usize::MAX));
        }
        for term in &constraints.affinity {
            // To kube-scheduler, a pod satisfies a required affinity only if all the terms select it.
            let spec = CounterSpec { terms: constraints.affinity.iter().collect(), ..build_counter_spec(term) };
            checks.push(self.build_check(spec, TopologyConstraint::Affinity, usize::MAX));
        }
        for term in &constraints.anti_affinity {
            checks.push(self.build_check(build_counter_spec(term), TopologyConstraint::AntiAffinity, usize::MAX));
        }
        for (max_level, preference) in group.list_preferences(ignore_preferences) {
            checks.push(match preference {
                Preference::Spread(spread) => {
                    self.build_spread_check(spread, std::slice::from_ref(spread), &constraints.node_rules, max_level)
                }
                Preference::Affinity(term) => {
                    self.build_check(build_counter_spec(term), TopologyConstraint::Affinity, max_level)
                }
                Preference::AntiAffinity(term) => {
                    self.build_check(build_counter_spec(term), TopologyConstraint::AntiAffinity, max_level)
                }
                Preference::Alternative(_) | Preference::Node(_) => continue,
            });
        }
        checks
    }

    fn build_spread_check(
        &mut self,
        spread: &'a Spread,
        all: &'a [Spread],
        rules: &'a Shared<NodeRules>,
        max_level: usize,
    ) -> TopologyCheck {
        let Spread { ref term, max_skew, min_domains, honours_affinity, honours_taints } = *spread;
        let keys = all.iter().map(|spread| spread.term.key.as_str()).collect();
        let scopes = &mut self.topology.scopes;
        let scope = SpreadScope { key: &term.key, keys, rules, honours_affinity, honours_taints };
        let scope = *self.scopes.entry(scope).or_insert_with_key(|scope| {
            scopes.push((scope.clone(), ScopeDomains::default()));
            scopes.len() - 1
        });
        self.build_check(
            CounterSpec { scope: Some(scope), ..build_counter_spec(term) },
            TopologyConstraint::Spread { max_skew, min_domains },
            max_level,
        )
    }

    /// Adds checks to the groups that other pods' anti-affinity terms select, because anti-affinity is symmetric.
    fn add_inverse_anti_affinities(
        &mut self,
        groups: &'a [PodEquivalenceGroup],
        signatures: impl Iterator<Item = &'a Shared<PodSignature>>,
    ) {
        let mut seen = std::collections::HashSet::new();
        let terms =
            signatures.flat_map(|signature| &signature.constraints.anti_affinity).filter(|term| seen.insert(*term));
        let specs: Vec<_> = terms.map(build_counter_spec).collect();
        let index = SelectorIndex::new(&specs);
        for (group_index, group) in groups.iter().enumerate().filter(|_| !specs.is_empty()) {
            let matching = index.list_candidates(&group.signature).map(|found| &specs[found]);
            let mut matching: Vec<_> = matching.filter(|spec| self.selects_signature(spec, &group.signature)).collect();
            // The signatures of placed pods are unordered, and the first failure is the one reported.
            matching.sort_by_key(|spec| (spec.key, spec.terms[0].selector.requirements()));
            for spec in matching {
                let check = self.build_check(
                    CounterSpec { is_inverse: true, ..spec.clone() },
                    TopologyConstraint::AntiAffinity,
                    usize::MAX,
                );
                self.topology.checks[group_index].push(check);
            }
        }
    }

    fn find_counters(&self, signature: &'a PodSignature, index: &SelectorIndex) -> Vec<usize> {
        let selecting = index
            .list_candidates(signature)
            .filter(|&counter_index| self.selects_signature(&self.topology.counters[counter_index].spec, signature));
        let inverse = signature
            .constraints
            .anti_affinity
            .iter()
            .map(|term| CounterSpec { is_inverse: true, ..build_counter_spec(term) });
        let mut counters: Vec<_> = selecting.chain(inverse.filter_map(|s| self.counters.get(&s).copied())).collect();
        counters.sort_unstable();
        counters.dedup();
        counters
    }

    fn selects_signature(&self, spec: &CounterSpec, signature: &PodSignature) -> bool {
        let namespace = &*signature.namespace;
        let by_labels = |term: &PodTerm| {
            let labels = self.snapshot.namespaces.get(namespace).unwrap_or(&NO_LABELS);
            let label = |key| {
                if key == "kubernetes.io/metadata.name" { Some(namespace) } else { labels.get(key).map(String::as_str) }
            };
            term.namespace_selector
                .0
                .as_ref()
                .is_some_and(|all| all.iter().all(|r| r.matches_value(label(r.key.as_str()))))
        };
        spec.terms.iter().all(|term| {
            term.selector.matches_labels(&signature.labels)
                && (term.namespaces.iter().any(|n| n == namespace) || by_labels(term))
        })
    }
}

fn build_counter_spec(term: &PodTerm) -> CounterSpec<'_> {
    CounterSpec { key: &term.key, terms: vec![term], is_inverse: false, scope: None }
}

/// Finds the few counter specs that may select a pod, by a label that each requires.
#[derive(Default)]
struct SelectorIndex<'a> {
    by_label: HashMap<(&'a str, &'a str), Vec<usize>>,
    others: Vec<usize>,
}

impl<'a> SelectorIndex<'a> {
    fn new<'s>(specs: impl IntoIterator<Item = &'s CounterSpec<'a>>) -> Self
    where
        'a: 's,
    {
        let mut index = Self::default();
        for (spec_index, spec) in specs.into_iter().enumerate().filter(|(_, spec)| !spec.is_inverse) {
            match spec.terms[0].selector.requirements().iter().rfind(|r| r.operator == Operator::In) {
                Some(r) => {
                    r.values().iter().for_each(|v| index.by_label.entry((&r.key, v)).or_default().push(spec_index))
                }
                None => index.others.push(spec_index),
            }
        }
        index
    }

    fn list_candidates(&self, signature: &'a PodSignature) -> impl Iterator<Item = usize> {
        let by_label =
            signature.labels.iter().filter_map(|(key, value)| self.by_label.get(&(key.as_str(), value.as_str())));
        by_label.flatten().chain(&self.others).copied()
    }
}
