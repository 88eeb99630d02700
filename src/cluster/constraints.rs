//! A pod's scheduling constraints. Pods with equal constraints share one interned value.

use std::cmp::Reverse;

use k8s_openapi::api::core::v1 as core;

use super::pod::{PodSpec, PodStatus};
use super::selector::{NodeLabels, NodeTerms, Selector, Toleration, to_equality_requirements};
use super::shared::{Interner, Shared};
use super::{Name, PredicateFailure, requests};
use crate::api::{Labels, Operator, Resources};

/// Each preference can cost one more planning round, so only this many of each kind are kept, by highest weight.
const MAX_PREFERENCES: usize = 8;

pub const SOFT_TAINT: &str = "PreferNoSchedule";

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SchedulingConstraints {
    pub requests: Resources,
    pub ports: Vec<HostPort>,
    pub node_rules: Shared<NodeRules>,
    pub spreads: Vec<Spread>,
    pub affinity: Vec<PodTerm>,
    pub anti_affinity: Vec<PodTerm>,
    /// In the order in which they are relaxed.
    pub preferences: Vec<Preference>,
    pub priority: i32,
    pub has_resource_claims: bool,
}

impl SchedulingConstraints {
    /// Each term is evaluated on thousands of offerings, so a pod with more terms would delay every plan.
    pub const MAX_TERMS: usize = 100;

    /// Returns why no plan accepts a pod with these constraints, if none does.
    pub(super) fn find_unsupported_reason(&self) -> Option<PredicateFailure> {
        let node_term_count: usize = self.node_rules.required.iter().flat_map(|terms| &terms.0).map(Vec::len).sum();
        let term_count = node_term_count + self.spreads.len() + self.affinity.len() + self.anti_affinity.len();
        self.has_resource_claims
            .then_some(PredicateFailure::ResourceClaims)
            .or((term_count > Self::MAX_TERMS).then_some(PredicateFailure::TooManyTerms))
    }
}

/// The constraints that depend only on a node's labels and taints, not on its pods.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeRules {
    /// The node selector and the required node affinity.
    pub required: Vec<NodeTerms>,
    pub tolerations: Vec<Toleration>,
}

impl NodeRules {
    pub fn tolerates_taint(&self, taint: &core::Taint) -> bool {
        self.tolerations.iter().any(|toleration| toleration.tolerates_taint(taint))
    }

    pub fn tolerates_taints(&self, taints: &[core::Taint]) -> bool {
        taints.iter().all(|taint| taint.effect == SOFT_TAINT || self.tolerates_taint(taint))
    }

    pub fn matches_labels(&self, labels: &NodeLabels) -> bool {
        self.required.iter().all(|terms| terms.matches_labels(labels))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPort {
    pub port: u16,
    pub protocol: String,
    /// `None` is every address.
    pub address: Option<String>,
}

impl HostPort {
    pub fn conflicts_with(&self, other: &Self) -> bool {
        self.port == other.port
            && self.protocol == other.protocol
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

/// A pod selector with its namespaces and topology key.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodTerm {
    pub key: String,
    pub selector: Selector,
    pub namespaces: Vec<String>,
    pub namespace_selector: Selector,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Spread {
    pub term: PodTerm,
    pub max_skew: u32,
    pub min_domains: u32,
    pub honours_affinity: bool,
    pub honours_taints: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Preference {
    /// One of several required node terms, which are tried in the order written.
    Alternative(NodeTerms),
    Affinity(PodTerm),
    AntiAffinity(PodTerm),
    Node(NodeTerms),
    Spread(Spread),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Owner {
    pub namespace: Name,
    pub kind: Name,
    pub name: Name,
}

/// The constraints, labels and owner that pods share: usually the replicas of one workload.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodSignature {
    pub constraints: Shared<SchedulingConstraints>,
    pub namespace: Name,
    pub labels: Labels,
    pub owner: Option<Owner>,
}

impl PodSignature {
    pub fn is_owned_by(&self, kind: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| &*owner.kind == kind)
    }
}

/// The parts of a pod or pod template from which its constraints are derived.
pub struct ConstraintsInput<'a> {
    pub namespace: &'a str,
    pub labels: &'a Labels,
    pub spec: &'a PodSpec,
    pub status: &'a PodStatus,
}

impl ConstraintsInput<'_> {
    pub fn build_node_rules(&self) -> NodeRules {
        let selector = self.spec.node_selector.as_ref().filter(|selector| !selector.is_empty());
        let selector =
            selector.map(|_| NodeTerms::from_requirements(to_equality_requirements(&self.spec.node_selector)));
        NodeRules {
            required: selector.into_iter().chain(self.parse_required_node_affinity()).collect(),
            tolerations: self.spec.tolerations.iter().flatten().filter_map(Toleration::new).collect(),
        }
    }

    pub fn build_constraints(&self, rules: NodeRules, interner: &mut Interner<NodeRules>) -> SchedulingConstraints {
        let affinity = self.spec.affinity.as_deref();
        let pod_affinity = affinity.and_then(|affinity| affinity.pod_affinity.as_ref());
        let anti_affinity = affinity.and_then(|affinity| affinity.pod_anti_affinity.as_ref());
        let required = |terms: Option<&Vec<_>>| terms.into_iter().flatten().map(|term| self.parse_term(term)).collect();
        let preferred = |terms: Option<&Vec<core::WeightedPodAffinityTerm>>| -> Vec<PodTerm> {
            take_highest_weighted(terms, |term| term.weight)
                .map(|term| self.parse_term(&term.pod_affinity_term))
                .collect()
        };

        let mut preferences = Vec::new();
        if let Some(NodeTerms(terms)) = self.parse_required_node_affinity().filter(|terms| terms.0.len() > 1) {
            let alternatives = terms.into_iter().take(MAX_PREFERENCES);
            preferences.extend(alternatives.map(|term| Preference::Alternative(NodeTerms::from_requirements(term))));
        }
        let terms =
            preferred(pod_affinity.and_then(|a| a.preferred_during_scheduling_ignored_during_execution.as_ref()));
        preferences.extend(terms.into_iter().map(Preference::Affinity));
        let terms =
            preferred(anti_affinity.and_then(|a| a.preferred_during_scheduling_ignored_during_execution.as_ref()));
        preferences.extend(terms.into_iter().map(Preference::AntiAffinity));
        let terms =
            self.get_node_affinity().and_then(|a| a.preferred_during_scheduling_ignored_during_execution.as_ref());
        let terms = take_highest_weighted(terms, |term| term.weight);
        preferences.extend(terms.map(|term| Preference::Node(NodeTerms::from_terms([&term.preference]))));
        preferences.extend(self.parse_spreads(true).take(MAX_PREFERENCES).map(Preference::Spread));

        SchedulingConstraints {
            requests: requests::compute_pod_requests(self.spec, self.status),
            ports: self.list_host_ports(),
            node_rules: interner.intern(rules),
            spreads: self.parse_spreads(false).collect(),
            affinity: required(
                pod_affinity.and_then(|a| a.required_during_scheduling_ignored_during_execution.as_ref()),
            ),
            anti_affinity: required(
                anti_affinity.and_then(|a| a.required_during_scheduling_ignored_during_execution.as_ref()),
            ),
            preferences,
            priority: self.spec.priority.unwrap_or_default(),
            has_resource_claims: self.spec.resource_claims.as_ref().is_some_and(|claims| !claims.is_empty()),
        }
    }

    fn get_node_affinity(&self) -> Option<&core::NodeAffinity> {
        self.spec.affinity.as_ref()?.node_affinity.as_ref()
    }

    fn parse_required_node_affinity(&self) -> Option<NodeTerms> {
        let required = self.get_node_affinity()?.required_during_scheduling_ignored_during_execution.as_ref()?;
        Some(NodeTerms::from_terms(&required.node_selector_terms))
    }

    fn parse_term(&self, term: &core::PodAffinityTerm) -> PodTerm {
        let mut namespaces = term.namespaces.clone().unwrap_or_default();
        if namespaces.is_empty() && term.namespace_selector.is_none() {
            namespaces.push(self.namespace.into());
        }
        PodTerm {
            key: term.topology_key.clone(),
            selector: Selector::new(term.label_selector.as_ref())
                .with_label_keys(Operator::In, &term.match_label_keys, self.labels)
                .with_label_keys(Operator::NotIn, &term.mismatch_label_keys, self.labels),
            namespaces,
            namespace_selector: Selector::new(term.namespace_selector.as_ref()),
        }
    }

    fn parse_spreads(&self, soft: bool) -> impl Iterator<Item = Spread> {
        let spreads = self.spec.topology_spread_constraints.iter().flatten();
        spreads.filter(move |spread| (spread.when_unsatisfiable == "ScheduleAnyway") == soft).map(|spread| {
            let selector = Selector::new(spread.label_selector.as_ref());
            let selector = selector.with_label_keys(Operator::In, &spread.match_label_keys, self.labels);
            Spread {
                term: PodTerm {
                    key: spread.topology_key.clone(),
                    // kube-scheduler counts no pod for a spread whose selector is empty.
                    selector: Selector(selector.0.filter(|requirements| !requirements.is_empty())),
                    namespaces: vec![self.namespace.into()],
                    namespace_selector: Selector(None),
                },
                max_skew: spread.max_skew.max(1).unsigned_abs(),
                min_domains: spread.min_domains.unwrap_or(1).max(1).unsigned_abs(),
                honours_affinity: spread.node_affinity_policy.as_deref() != Some("Ignore"),
                honours_taints: spread.node_taints_policy.as_deref() == Some("Honor"),
            }
        })
    }

    fn list_host_ports(&self) -> Vec<HostPort> {
        let sidecars = self.spec.init_containers.iter().filter(|container| container.is_sidecar());
        let ports = self.spec.containers.iter().chain(sidecars).flat_map(|container| &container.ports);
        let on_host_network = self.spec.host_network == Some(true);
        ports
            .filter_map(|port| {
                let host_port = port.host_port.filter(|&number| number != 0);
                Some(HostPort {
                    port: host_port.or(port.container_port.filter(|_| on_host_network))?,
                    protocol: port.protocol.clone().filter(|protocol| !protocol.is_empty()).unwrap_or("TCP".into()),
                    address: port.host_ip.clone().filter(|address| !address.is_empty() && address != "0.0.0.0"),
                })
            })
            .collect()
    }
}

fn take_highest_weighted<T>(terms: Option<&Vec<T>>, weight: impl Fn(&T) -> i32) -> impl Iterator<Item = &T> {
    let mut terms: Vec<_> = terms.into_iter().flatten().collect();
    terms.sort_by_key(|term| Reverse(weight(term)));
    terms.into_iter().take(MAX_PREFERENCES)
}
