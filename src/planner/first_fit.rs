//! First-fit placement of one pod at a time: slow and not cost-optimal, but it finds a node if any fits.

use std::cmp::Reverse;

use crate::cluster::{OfferingRef, PodEquivalenceGroup, PredicateFailure, Simulation};

/// How many more times a plan may search for a larger instance type for a planned node.
pub struct ResizeBudget(usize);

impl Default for ResizeBudget {
    fn default() -> Self {
        Self(20_000)
    }
}

pub type OfferingRank = (Reverse<i32>, bool);

/// Lower is better, and outranks price: the pool's weight, then ordinary types before metal and unrequested GPUs.
pub fn rank_offering(offering_ref: &OfferingRef, group: &PodEquivalenceGroup) -> OfferingRank {
    let requests_devices = group.signature.constraints.requests.extended().next().is_some();
    let exotic =
        offering_ref.offering.is_specialized && (!requests_devices || offering_ref.get_type_name().contains("metal"));
    (Reverse(offering_ref.source.weight()), exotic)
}

/// Places the pods of `groups` round-robin, since one pod's assignment can make another schedulable.
pub fn place_pods(simulation: &mut Simulation, groups: &[usize], resize_budget: &mut ResizeBudget) {
    // Each group, with the node index at which its search resumes.
    let mut cursors: Vec<_> = groups.iter().map(|&group| (group, 0)).collect();
    let (mut blocked, mut placed_since_blocked) = (Vec::new(), false);
    while !cursors.is_empty() {
        cursors.retain_mut(|(group, start_index)| {
            if simulation.unassigned[*group].is_empty() {
                return false;
            }
            let placed = place_on_existing_capacity(simulation, *group, start_index)
                || place_on_new_capacity(simulation, *group, resize_budget);
            placed_since_blocked |= placed && !blocked.is_empty();
            // Only a pod with topology constraints can become schedulable through other pods' assignments.
            if !placed && simulation.topology.list_checks(*group, simulation.relaxation_levels[*group]).next().is_some()
            {
                blocked.push((*group, 0));
            }
            placed
        });
        if cursors.is_empty() && std::mem::take(&mut placed_since_blocked) {
            cursors = std::mem::take(&mut blocked);
        }
    }
}

fn place_on_existing_capacity(simulation: &mut Simulation, group: usize, start_index: &mut usize) -> bool {
    let requests = &simulation.groups[group].signature.constraints.requests;
    let mut nodes = (*start_index..simulation.nodes.len()).chain(0..*start_index);
    let found = nodes.find(|&node_index| {
        simulation.may_fit_requests(node_index, requests) && simulation.try_assign_pod(group, node_index).is_ok()
    });
    *start_index = found.unwrap_or(0);
    found.is_some()
}

/// Adds a node or enlarges a planned one, whichever adds less cost.
fn place_on_new_capacity(simulation: &mut Simulation, group: usize, resize_budget: &mut ResizeBudget) -> bool {
    let (members, offering_index) = (&simulation.groups[group], simulation.offering_index);
    let requests = &members.signature.constraints.requests;
    let accepted = simulation.get_compatible_offerings(group, simulation.relaxation_levels[group]);
    let mut options = Vec::new();
    let mut useful = vec![false; offering_index.sources.len()];
    for (offerings, useful) in useful
        .iter_mut()
        .enumerate()
        .filter(|(offerings, _)| accepted.contains_any_in_range(offering_index.get_id_range(*offerings)))
    {
        let new_node = find_cheapest_offering(simulation, group, offerings);
        *useful = !matches!(new_node, Err(None));
        options.extend(new_node.ok().map(|offering_ref| (offering_ref, offering_ref.compute_cost(requests.cpu), None)));
    }
    // If a new node is possible, compare it with only the last few planned nodes.
    let max_candidates = if options.is_empty() { usize::MAX } else { 8 };
    let planned = (0..simulation.nodes.len())
        .rev()
        .map_while(|node_index| simulation.nodes[node_index].as_existing().is_none().then_some(node_index));
    let planned = planned.filter_map(|node_index| {
        Some((node_index, simulation.nodes[node_index].as_offering().filter(|old| useful[old.source_index])?))
    });
    for (node_index, old) in planned
        .filter(|&(node_index, _)| simulation.check_topology(group, node_index).is_ok())
        .take(max_candidates.min(resize_budget.0))
    {
        resize_budget.0 -= 1;
        let cpu = simulation.nodes[node_index].requested.cpu;
        let larger = simulation
            .find_alternatives(node_index, Some(group), crate::cluster::AlternativeScope::Source)
            .into_iter()
            .min_by_key(|offering_ref| rank_offering(offering_ref, members));
        options.extend(larger.map(|offering_ref| {
            (
                offering_ref,
                offering_ref.compute_cost(cpu + requests.cpu) - old.compute_cost(cpu),
                Some((node_index, old)),
            )
        }));
    }
    options.sort_by(|a, b| rank_offering(&a.0, members).cmp(&rank_offering(&b.0, members)).then(a.1.total_cmp(&b.1)));
    options.into_iter().any(|(offering_ref, _, enlarged)| match enlarged {
        None => simulation
            .add_node(offering_ref)
            .is_ok_and(|node_index| simulation.try_assign_pod(group, node_index).is_ok()),
        Some((node_index, old)) => {
            simulation.replace_offering(node_index, offering_ref);
            simulation
                .try_assign_pod(group, node_index)
                .inspect_err(|_| simulation.replace_offering(node_index, old))
                .is_ok()
        }
    })
}

/// The best offering of a source on which one pod of `group` may run. The error is the failed predicate of the best
/// offering with matching labels and enough capacity, or `None` if there is no such offering.
pub fn find_cheapest_offering<'a>(
    simulation: &mut Simulation<'a>,
    group: usize,
    offerings: usize,
) -> Result<OfferingRef<'a>, Option<PredicateFailure>> {
    let members = &simulation.groups[group];
    let (requests, volumes) = (&members.signature.constraints.requests, members.count_ebs_volumes());
    let accepted = simulation.get_compatible_offerings(group, simulation.relaxation_levels[group]);
    let fits = |offering_ref: &OfferingRef| {
        offering_ref.offering.node_capacity.fits_requests(requests, volumes) && accepted.contains(offering_ref.id)
    };
    let mut candidates: Vec<_> = simulation.offering_index.list_source_offerings(offerings).filter(fits).collect();
    candidates.sort_by_cached_key(|offering_ref| {
        (rank_offering(offering_ref, members), offering_ref.compute_cost(requests.cpu).to_bits())
    });

    let mut closest_failure = None;
    // The topology domains that rejected the pod. They reject it on every other instance type too.
    let mut rejected_domains: Vec<(String, Option<&str>)> = Vec::new();
    for offering_ref in candidates {
        if rejected_domains.iter().any(|(key, value)| offering_ref.get_labels().get(key) == *value) {
            continue;
        }
        let result = simulation.add_node(offering_ref).and_then(|node_index| {
            let result = simulation.check_predicates(group, node_index);
            simulation.remove_node_if_empty(node_index);
            result
        });
        let Err(failure) = result else { return Ok(offering_ref) };
        // The same offering appears again, at its list price.
        if failure == PredicateFailure::CommitmentExhausted {
            continue;
        }
        if let PredicateFailure::Spread { key, .. } | PredicateFailure::MissingTopologyKey { key } = &failure {
            rejected_domains.push((key.clone(), offering_ref.get_labels().get(key)));
        }
        // Prefer to report a limit, since raising it would be enough.
        if closest_failure.as_ref().is_none_or(|first: &PredicateFailure| failure.is_limit() && !first.is_limit()) {
            closest_failure = Some(failure);
        }
    }
    Err(closest_failure)
}
