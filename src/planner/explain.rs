//! Explains, for each pool, why a pod is unschedulable.

use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Serialize, Serializer};

use super::provision::{SchedulingProblem, list_pods_to_schedule};
use super::{Launch, first_fit};
use crate::api::{Operator, Resources, labels};
use crate::cluster::{
    EBS_DRIVER, Name, NodeId, OfferingRef, PredicateFailure, RequirementOrigin, Simulation, Snapshot,
};

/// The one-line message lists only this many pools, those closest to fitting the pod.
const MAX_POOLS_DISPLAYED: usize = 3;

/// Why a pod is unschedulable. Displays as one line, for use in an event.
#[derive(Clone, Debug, PartialEq)]
pub enum UnschedulableReason {
    /// The pod is unschedulable on any node.
    Pod(PredicateFailure),
    /// The pod requires a node outside all pools, so another autoscaler is responsible for it.
    NotForPools,
    /// The failed predicate of each pool, in descending order of `rank_failure`.
    Pools(Vec<(Name, PredicateFailure)>),
}

impl UnschedulableReason {
    pub(super) fn compute(simulation: &mut Simulation, group: usize, over_limit: &[(usize, PredicateFailure)]) -> Self {
        let excludes_pools = |term: &Vec<crate::api::Requirement>| {
            term.iter().any(|requirement| {
                requirement.key == labels::NODE_POOL && requirement.operator == Operator::DoesNotExist
            })
        };
        let mut terms =
            simulation.get_node_requirements(group, simulation.groups[group].get_max_relaxation_level()).list_terms();
        if simulation.snapshot.node_groups().is_empty()
            && terms.any(|terms| !terms.0.is_empty() && terms.0.iter().all(excludes_pools))
        {
            return Self::NotForPools;
        }
        let mut pools = simulation.offering_index.unavailable_sources.clone();
        for offerings in 0..simulation.offering_index.sources.len() {
            let failure = match first_fit::find_cheapest_offering(simulation, group, offerings) {
                Ok(_) => over_limit
                    .iter()
                    .find(|(cancelled, _)| *cancelled == offerings)
                    .map(|(_, limit_failure)| limit_failure.clone()),
                Err(failure) => failure.or_else(|| find_offering_mismatch(simulation, group, offerings)),
            };
            pools.extend(failure.map(|failure| (simulation.offering_index.sources[offerings].name.clone(), failure)));
        }
        pools.sort_by(|a, b| rank_failure(&b.1).cmp(&rank_failure(&a.1)).then_with(|| a.0.cmp(&b.0)));
        let mut seen = std::collections::HashSet::new();
        pools.retain(|(pool, _)| seen.insert(pool.clone()));
        Self::Pools(pools)
    }
}

/// Higher for a later predicate, that is, for a pool that is closer to fitting the pod.
fn rank_failure(failure: &PredicateFailure) -> u8 {
    match failure {
        PredicateFailure::Taint(_) => 0,
        PredicateFailure::NoMatchingType { origin: RequirementOrigin::Pod, .. } => 1,
        PredicateFailure::SourceUnavailable(_) | PredicateFailure::NoMatchingType { .. } => 2,
        PredicateFailure::TooLarge { .. } => 3,
        PredicateFailure::NoCapacity
        | PredicateFailure::ReservationFull { .. }
        | PredicateFailure::LaunchBackoff { .. } => 5,
        _ if failure.is_limit() => 5,
        _ => 4,
    }
}

/// Why no offering of a source has the labels and capacity for a pod of `group`: the first predicate that filters out
/// all of them.
fn find_offering_mismatch(simulation: &Simulation, group: usize, offerings: usize) -> Option<PredicateFailure> {
    let (requirements, offering_index) =
        (simulation.get_node_requirements(group, simulation.relaxation_levels[group]), simulation.offering_index);
    if let Some(taint) = requirements.find_untolerated_taint(offering_index.sources[offerings].taints()) {
        return Some(PredicateFailure::Taint(Box::new(taint.clone())));
    }
    if let Some(until) = requirements.exclusions.get_backoff_end(&offering_index.sources[offerings].name) {
        return Some(PredicateFailure::LaunchBackoff { until });
    }
    if let Some(failure) = offering_index.sources[offerings].explain_empty() {
        return Some(failure);
    }
    if offering_index.sources[offerings].is_node_group && requirements.is_expendable {
        return Some(PredicateFailure::Expendable);
    }
    let mut candidates: Vec<_> = offering_index.list_source_offerings(offerings).collect();
    for terms in requirements.list_terms() {
        let before = candidates.clone();
        candidates.retain(|offering_ref| terms.matches_labels(&offering_ref.get_labels()));
        if candidates.is_empty() {
            // The first requirement of `term` after which no offering remains.
            let find_unmet = |term| {
                before
                    .iter()
                    .filter_map(|offering_ref| offering_ref.get_labels().find_unmet_requirement(term))
                    .max_by_key(|r| std::ptr::from_ref(*r))
            };
            let by = if requirements.is_for_volume(terms) { RequirementOrigin::Volume } else { RequirementOrigin::Pod };
            return Some(PredicateFailure::NoMatchingType {
                required: terms.0.first().and_then(|term| find_unmet(term)).cloned(),
                origin: by,
            });
        }
        if let Some(mismatched) = before
            .iter()
            .find(|offering_ref| offering_ref.source.is_node_group && !terms.matches_labels(&offering_ref.get_labels()))
        {
            return Some(PredicateFailure::UncertainOffering {
                required: terms.find_closest_mismatch(&mismatched.get_labels()).cloned(),
            });
        }
    }
    let (requests, volumes) =
        (&simulation.groups[group].signature.constraints.requests, simulation.groups[group].count_ebs_volumes());
    let get_available =
        |offering_ref: &OfferingRef, name: &str| offering_ref.offering.node_capacity.available.get(name);
    // Check first the resources that no instance type has enough of, as they are the clearest cause.
    let mut requested: Vec<_> = requests.iter().collect();
    requested.sort_by_key(|&(name, needs)| {
        (candidates.iter().any(|offering_ref| get_available(offering_ref, name) >= needs), name == Resources::PODS)
    });
    for (name, needs) in requested {
        let largest = *candidates.iter().rev().max_by_key(|offering_ref| get_available(offering_ref, name))?;
        candidates.retain(|offering_ref| get_available(offering_ref, name) >= needs);
        if candidates.is_empty() {
            let (largest, has) = (largest.get_type_name().into(), get_available(&largest, name));
            return Some(PredicateFailure::TooLarge {
                resource: name.into(),
                required: needs,
                largest,
                available: has,
            });
        }
    }
    let limit = candidates.iter().map(|offering_ref| offering_ref.offering.node_capacity.size.volume_slots).max()?;
    Some(if volumes > limit {
        PredicateFailure::AttachmentLimit { driver: EBS_DRIVER.into(), limit }
    } else {
        PredicateFailure::NoCapacity
    })
}

impl fmt::Display for UnschedulableReason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Pod(failure) => write!(f, "{failure}"),
            Self::NotForPools => write!(f, "it asks for a node that belongs to no NodePool"),
            Self::Pools(pools) if pools.is_empty() => write!(f, "no node has room for it, and there is no NodePool"),
            Self::Pools(pools) => {
                let messages = pools
                    .iter()
                    .take(MAX_POOLS_DISPLAYED)
                    .map(|(pool, failure)| format!("{}: {failure}", crate::cluster::format_source_title(pool)));
                write!(f, "{}", messages.collect::<Vec<_>>().join(". "))?;
                match pools.len().saturating_sub(MAX_POOLS_DISPLAYED) {
                    0 => Ok(()),
                    others => write!(f, ". {others} more turned it away"),
                }
            }
        }
    }
}

impl Serialize for UnschedulableReason {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Debug)]
pub struct PodExplanation {
    pub outcome: PodOutcome,
    /// The pools that cannot launch a node for the pod in the current state, each with the failed predicate.
    pub failures: Vec<(Name, PredicateFailure)>,
    /// The nodes that pass every known predicate, but to which kube-scheduler does not bind the pod.
    pub rejecting_nodes: Vec<Name>,
}

#[derive(Debug)]
pub enum PodOutcome {
    Running {
        node: Name,
    },
    /// It has finished or is being deleted.
    Terminated,
    Gated,
    /// kube-scheduler is preempting pods on `node` for it.
    Nominated {
        node: Name,
    },
    /// Its DaemonSet pins it to one node, so a new node would not help.
    Daemon,
    Fargate,
    Fits {
        node_id: NodeId,
    },
    Launch(Box<Launch>),
    Unschedulable(Arc<UnschedulableReason>),
}

/// What the next plan would do for the pod `key`. `None` if there is no such pod.
pub fn explain_pod(snapshot: &Snapshot, key: &str, now: Timestamp) -> Option<PodExplanation> {
    let pod = snapshot.get_pod(key)?;
    let early_outcome = match (&pod.node, &pod.nominated_node) {
        _ if !pod.is_live() => Some(PodOutcome::Terminated),
        (Some(node), _) => Some(PodOutcome::Running { node: node.clone() }),
        (None, Some(node)) => Some(PodOutcome::Nominated { node: node.clone() }),
        (None, None) if pod.on_fargate => Some(PodOutcome::Fargate),
        (None, None) if pod.gated => Some(PodOutcome::Gated),
        (None, None) => (!pod.is_reschedulable()).then_some(PodOutcome::Daemon),
    };
    if let Some(outcome) = early_outcome {
        return Some(PodExplanation { outcome, failures: Vec::new(), rejecting_nodes: Vec::new() });
    }

    let is_retained = |state_node: &crate::cluster::StateNode| !snapshot.is_marked_for_deletion(state_node);
    let problem = SchedulingProblem::with_node_groups(
        snapshot,
        list_pods_to_schedule(snapshot, now).filter(|other| other.key != pod.key).chain([pod]),
        now,
    );
    let plan = problem.build_plan(problem.simulate(super::pack::SearchEffort::Full, is_retained));
    let placed = plan.place.into_iter().find(|placement| placement.pods.contains(&pod.key));
    let (outcome, reason) =
        if let Some(unschedulable) = plan.unschedulable.into_iter().find(|other| other.pod == pod.key) {
            (PodOutcome::Unschedulable(unschedulable.reason.clone()), UnschedulableReason::clone(&unschedulable.reason))
        } else {
            let single_pod_problem = SchedulingProblem::with_node_groups(snapshot, [pod].into_iter(), now);
            let mut simulation = Simulation::new(
                snapshot,
                &single_pod_problem.groups,
                &single_pod_problem.offerings,
                crate::cluster::NodeView::Predicted,
                is_retained,
            );
            simulation.relaxation_levels[0] = single_pod_problem.groups[0].get_max_relaxation_level();
            let outcome = match plan.launch.into_iter().find(|launch| launch.pods.contains(&pod.key)) {
                Some(launch) => PodOutcome::Launch(Box::new(launch)),
                None => PodOutcome::Fits {
                    node_id: placed.map(|p| p.node).or_else(|| Some(snapshot.get_assigned_node(key)?.id.clone()))?,
                },
            };
            (outcome, UnschedulableReason::compute(&mut simulation, 0, &[]))
        };
    let failures = if let UnschedulableReason::Pools(pools) = reason { pools } else { Vec::new() };
    let rejecting_nodes = super::rejection::get_rejections(snapshot, now).remove(key).unwrap_or_default();
    Some(PodExplanation { outcome, failures, rejecting_nodes })
}
