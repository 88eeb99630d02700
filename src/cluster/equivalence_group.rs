//! Groups the pods that need a node, so that a plan works on equivalence groups instead of single pods.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rustc_hash::FxHashMap;

use super::constraints::{NodeRules, PodTerm, Preference, SOFT_TAINT};
use super::selector::{NodeLabels, NodeTerms};
use super::storage::StorageRequirements;
use super::{Exclusions, PodInfo, PodSignature, PredicateFailure, Shared, Snapshot};
use crate::api::Taint;

/// Pods that no predicate can distinguish.
pub struct PodEquivalenceGroup {
    pub signature: Shared<PodSignature>,
    pub storage: StorageRequirements,
    /// Whether its pods make up their workload's on-demand share.
    pub requires_non_spot: bool,
    pub exclusions: Exclusions,
    /// Sorted by key.
    pub pods: Vec<Arc<PodInfo>>,
}

/// What a pod group requires of a node's labels and taints, at one relaxation level.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct NodeRequirements<'a> {
    rules: &'a Shared<NodeRules>,
    preferred: [Option<&'a NodeTerms>; 2],
    non_spot: Option<&'a NodeTerms>,
    pub volumes: &'a [NodeTerms],
    pub exclusions: &'a Exclusions,
    avoids_soft_taints: bool,
    /// Its pods' priority is too low to scale up a node group.
    pub is_expendable: bool,
}

impl<'a> NodeRequirements<'a> {
    pub fn find_untolerated_taint<'t>(&self, taints: &'t [Taint]) -> Option<&'t Taint> {
        taints
            .iter()
            .find(|taint| (self.avoids_soft_taints || taint.effect != SOFT_TAINT) && !self.rules.tolerates_taint(taint))
    }

    pub fn list_terms(&self) -> impl Iterator<Item = &'a NodeTerms> + use<'a> {
        let pod_terms = self.rules.required.iter().chain(self.preferred.into_iter().flatten());
        pod_terms.chain(self.volumes).chain(self.non_spot).chain(&self.exclusions.nodes)
    }

    pub fn find_unmet_terms(&self, labels: &NodeLabels) -> Option<&'a NodeTerms> {
        self.list_terms().find(|terms| !terms.matches_labels(labels))
    }

    pub fn is_for_volume(&self, terms: &NodeTerms) -> bool {
        self.volumes.iter().any(|affinity| std::ptr::eq(affinity, terms))
    }
}

impl PodEquivalenceGroup {
    /// Returns a group with the same constraints that contains `pods`.
    pub(super) fn with_pods(&self, pods: Vec<Arc<PodInfo>>) -> Self {
        let (signature, storage, exclusions) = (self.signature.clone(), self.storage.clone(), self.exclusions.clone());
        Self { signature, storage, requires_non_spot: self.requires_non_spot, exclusions, pods }
    }

    /// Returns the level at which only hard constraints remain. Level `n` drops the first `n` preferences, and the last
    /// level also drops the avoidance of `PreferNoSchedule` taints.
    pub fn get_max_relaxation_level(&self) -> usize {
        self.signature.constraints.preferences.len() + 1
    }

    /// Returns the preferences that are not ignored, each with the last level at which it applies.
    pub(super) fn list_preferences(&self, ignore_preferences: bool) -> impl Iterator<Item = (usize, &Preference)> {
        let is_enabled = move |(_, preference): &(_, &Preference)| {
            !ignore_preferences || matches!(preference, Preference::Alternative(_))
        };
        self.signature.constraints.preferences.iter().enumerate().filter(is_enabled)
    }

    pub(super) fn get_node_requirements(&self, level: usize, settings: &super::Settings) -> NodeRequirements<'_> {
        let mut preferred = [None, None];
        for (_, preference) in
            self.list_preferences(settings.ignore_preferences).filter(|&(max_level, _)| level <= max_level)
        {
            match preference {
                Preference::Alternative(terms) => preferred[0] = preferred[0].or(Some(terms)),
                Preference::Node(terms) => preferred[1] = preferred[1].or(Some(terms)),
                _ => {}
            }
        }
        let avoids_soft_taints = level < self.get_max_relaxation_level();
        let is_expendable = self.signature.constraints.priority < settings.groups.expendable_pods_priority_cutoff;
        NodeRequirements {
            rules: &self.signature.constraints.node_rules,
            preferred,
            non_spot: self.requires_non_spot.then(|| &*super::shares::NON_SPOT_TERMS),
            volumes: &self.storage.node_affinity,
            exclusions: &self.exclusions,
            avoids_soft_taints,
            is_expendable,
        }
    }

    /// Returns the number of EBS volumes that each of its pods attaches.
    pub fn count_ebs_volumes(&self) -> i64 {
        self.storage.attachments.iter().filter(|attachment| &*attachment.driver == super::EBS_DRIVER).count() as i64
    }

    /// Returns its spread, affinity and anti-affinity terms, both required and preferred.
    pub(super) fn list_pod_terms(&self) -> impl Iterator<Item = &PodTerm> {
        list_signature_terms(&self.signature)
    }
}

fn list_signature_terms(signature: &PodSignature) -> impl Iterator<Item = &PodTerm> {
    let constraints = &signature.constraints;
    let preferred = constraints.preferences.iter().filter_map(|preference| match preference {
        Preference::Affinity(term) | Preference::AntiAffinity(term) => Some(term),
        Preference::Spread(spread) => Some(&spread.term),
        Preference::Alternative(_) | Preference::Node(_) => None,
    });
    constraints
        .spreads
        .iter()
        .map(|spread| &spread.term)
        .chain(&constraints.affinity)
        .chain(&constraints.anti_affinity)
        .chain(preferred)
}

impl Snapshot {
    /// Returns the equivalence groups of `pods`, highest priority first, and separately the pods whose constraints or
    /// volumes exclude every node.
    pub fn group_pods<'p>(
        &self,
        pods: impl IntoIterator<Item = &'p Arc<PodInfo>>,
    ) -> (Vec<PodEquivalenceGroup>, Vec<(Arc<PodInfo>, PredicateFailure)>) {
        let (mut groups, mut rejected) = (Vec::<PodEquivalenceGroup>::new(), Vec::new());
        let mut group_indexes = FxHashMap::default();
        for pod in pods {
            match pod.shares.validate_annotations().and_then(|()| self.volumes.compute_requirements(pod, &self.pods)) {
                Err(failure) => rejected.push((pod.clone(), failure)),
                Ok(storage) => {
                    let group_index =
                        *group_indexes.entry((&pod.signature, storage)).or_insert_with_key(|(_, storage)| {
                            groups.push(PodEquivalenceGroup {
                                signature: pod.signature.clone(),
                                storage: storage.clone(),
                                pods: Vec::new(),
                                requires_non_spot: false,
                                exclusions: Exclusions::default(),
                            });
                            groups.len() - 1
                        });
                    groups[group_index].pods.push(pod.clone());
                }
            }
        }
        groups.retain(|group| {
            let Some(failure) = group.signature.constraints.find_unsupported_reason() else { return true };
            rejected.extend(group.pods.iter().map(|pod| (pod.clone(), failure.clone())));
            false
        });
        let mut groups = self.merge_across_labels(groups);
        for group in &mut groups {
            group.pods.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        }
        groups.sort_unstable_by(|a, b| {
            b.signature
                .constraints
                .priority
                .cmp(&a.signature.constraints.priority)
                .then_with(|| a.pods[0].key.cmp(&b.pods[0].key))
        });
        (groups, rejected)
    }

    /// Merges groups that differ only in labels that no term selects on, as the pods of a StatefulSet or an indexed Job
    /// usually do.
    fn merge_across_labels(&self, groups: Vec<PodEquivalenceGroup>) -> Vec<PodEquivalenceGroup> {
        let placed = self.pods.list_by_signature().map(|(signature, _)| signature).chain(self.sources.daemons.values());
        let terms = placed
            .flat_map(|signature| &signature.constraints.anti_affinity)
            .chain(groups.iter().flat_map(PodEquivalenceGroup::list_pod_terms));
        let selected_keys: HashSet<_> = terms.flat_map(|term| term.selector.requirements()).map(|r| &r.key).collect();
        let mut first_equivalent = HashMap::default();
        let targets = groups.iter().enumerate().map(|(group_index, PodEquivalenceGroup { signature, storage, .. })| {
            let labels: Vec<_> = signature.labels.iter().filter(|(key, _)| selected_keys.contains(key)).collect();
            *first_equivalent
                .entry((&signature.constraints, &signature.namespace, &signature.owner, labels, storage))
                .or_insert(group_index)
        });
        let targets: Vec<usize> = targets.collect();
        let mut groups = groups;
        for (group_index, target) in
            targets.into_iter().enumerate().filter(|(group_index, target)| group_index != target)
        {
            let pods = std::mem::take(&mut groups[group_index].pods);
            groups[target].pods.extend(pods);
        }
        groups.retain(|group| !group.pods.is_empty());
        groups
    }
}
