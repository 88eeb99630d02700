//! A node to launch: its preferred instance type, the fallback types for EC2, and the NodeClaim that requests them.

use std::collections::HashMap;

use kube::{Resource, ResourceExt};
use serde::Serialize;

use super::first_fit::rank_offering;
use crate::api::node_claim::ResourceRequests;
use crate::api::{Labels, NodeClaim, NodeClaimSpec, NodePool, Operator, Requirement, Resources, hash, labels};
use crate::catalog::CapacityType;
use crate::cluster::{Name, OfferingRef, PredicateFailure, Simulation};

/// How many instance types a spot launch offers, if its pool has that many. With fewer, EC2 has little choice of spot
/// pools.
pub const TARGET_SPOT_TYPE_COUNT: usize = 10;

/// The share of a node that a plan fills when kube-scheduler, and not Dovetail, will place the pods.
pub const FILL_WITHOUT_PLACEMENT: f64 = 0.9;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Launch {
    /// Tells the launches of one plan apart.
    pub name: String,
    pub node_pool: Name,
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: CapacityType,
    /// The values given to the labels that the pool leaves open.
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reservation: Option<String>,
    /// Dollars an hour with the first choice of type, disks and CPU credits included.
    pub hourly_cost: f64,
    /// The same for the type that EC2 is likely to choose, which differs for spot.
    pub expected_hourly_cost: f64,
    /// The list price that a commitment pays, which those two leave out.
    #[serde(skip)]
    pub prepaid: f64,
    /// The cheapest types that would hold the pods, the first choice first, with its hourly cost.
    #[serde(skip)]
    pub types: Vec<(Name, f64)>,
    /// Of the pods and the DaemonSets.
    #[serde(skip)]
    pub requests: Resources,
    #[serde(skip)]
    pub allocatable: Resources,
    #[serde(skip)]
    pub min_values_relaxed: bool,
    /// How many of the types, from the first, its pool's `minValues` cannot do without.
    #[serde(skip)]
    pub fewest_types: usize,
    pub pods: Vec<Name>,
}

/// The expected cost of a spot node, given the `costs` of its instance types in ascending order. EC2 weighs spare
/// capacity as well as price, so each type is assumed to be half as likely as the one before it.
pub fn estimate_spot_cost(costs: impl Iterator<Item = f64>) -> f64 {
    let weighted =
        costs.take(TARGET_SPOT_TYPE_COUNT).zip(std::iter::successors(Some(1.0), |weight| Some(weight / 2.0)));
    let (total, weights) = weighted.fold((0.0, 0.0), |(total, weights), (cost, w)| (total + cost * w, weights + w));
    total / weights
}

/// Converts the simulation's new nodes to launches. A node whose `minValues` cannot be met within its pool's limits is
/// cancelled; the second list has the source index and the exceeded limit for each.
pub fn build_launches(simulation: &mut Simulation) -> (Vec<Launch>, Vec<(usize, PredicateFailure)>) {
    let planned: Vec<_> = (0..simulation.nodes.len())
        .filter(|&node_index| simulation.nodes[node_index].as_offering().is_some())
        .collect();
    let mut nodes: Vec<_> = planned
        .into_iter()
        .filter_map(|node_index| Some((node_index, select_instance_types(simulation, node_index)?)))
        .collect();
    super::spot::distribute_fallback_types(simulation, &mut nodes);
    let over_limit = enforce_limits(simulation, &mut nodes);

    let names: Vec<_> =
        simulation.snapshot.catalog().instance_types.iter().map(|_| std::cell::OnceCell::new()).collect();
    let name = |offering_ref: &OfferingRef| {
        names[offering_ref.offering.instance_type].get_or_init(|| Name::from(offering_ref.get_type_name())).clone()
    };
    let mut numbers = HashMap::<&Name, usize>::new();
    let launches = nodes.iter().map(|(node_index, types)| {
        let (node, first) = (&simulation.nodes[*node_index], types[0]);
        let (offerings, capacity, option) = (first.source, &first.offering.node_capacity, first.get_purchase_option());
        let costs = || types.iter().map(|offering_ref| offering_ref.compute_billed_cost(node.requested.cpu));
        let mut requests = node.requested.clone();
        capacity.daemons.iter().for_each(|daemon| requests += &daemon.constraints.requests);
        // A DaemonSet may ask for a resource that the type lacks, and no type could be launched for such a claim.
        requests.lower_to(&capacity.size.allocatable);
        let mut pods: Vec<_> =
            node.assignments.iter().map(|a| simulation.groups[a.group].pods[a.pod].key.clone()).collect();
        pods.sort_unstable();
        let number = numbers.entry(&offerings.name).or_default();
        *number += 1;
        let hourly_cost = first.compute_billed_cost(node.requested.cpu);
        let required_count = offerings.count_for_min_values(types.iter().map(|offering_ref| offering_ref.offering));
        Launch {
            name: format!("{}-{number}", offerings.name),
            node_pool: offerings.name.clone(),
            instance_type: first.get_type_name().into(),
            zone: offerings.get_zone(first.offering).into(),
            capacity_type: option.capacity_type,
            labels: offerings.custom_labels.clone(),
            reservation: option.reservation.as_ref().map(|reservation| reservation.id.clone()),
            hourly_cost,
            expected_hourly_cost: if option.capacity_type == CapacityType::Spot {
                estimate_spot_cost(costs())
            } else {
                hourly_cost
            },
            prepaid: first.compute_prepaid_cost(),
            types: types.iter().map(name).zip(costs()).collect(),
            requests,
            allocatable: capacity.size.allocatable.clone(),
            min_values_relaxed: required_count.is_err(),
            fewest_types: required_count.unwrap_or(1).max(1),
            pods,
        }
    });
    (launches.collect(), over_limit)
}

/// The instance types that the planned node `node_index` may be launched as, the preferred type first. Also switches
/// the node to that type.
fn select_instance_types<'a>(simulation: &mut Simulation<'a>, node_index: usize) -> Option<Vec<OfferingRef<'a>>> {
    let node = &simulation.nodes[node_index];
    let (planned, group) = (node.as_offering()?, &simulation.groups[node.assignments.first()?.group]);
    let mut types = simulation.find_alternatives(node_index, None, crate::cluster::AlternativeScope::PurchaseOption);
    let all_types = types.clone();

    let fill = if simulation.snapshot.settings().placement { 1.0 } else { FILL_WITHOUT_PLACEMENT };
    let keeps_slack = |other: &OfferingRef| {
        let has = |amount: fn(&Resources) -> i64| {
            let required = (amount(&node.requested) as f64 / fill) as i64;
            amount(&other.offering.node_capacity.available)
                >= required.min(amount(&planned.offering.node_capacity.available))
        };
        has(|resources| resources.cpu) && has(|resources| resources.memory)
    };
    types.retain(|other| keeps_slack(other) && rank_offering(other, group) <= rank_offering(&planned, group));
    // EC2 chooses by list price, and would pick a burstable type that is more expensive with its CPU credits.
    let first = types.first().copied().unwrap_or(planned);
    types.retain(|other| other.id != first.id && other.offering.price >= first.offering.price);
    types.insert(0, first);
    let meets_min_values = |types: &[OfferingRef]| {
        planned.source.count_for_min_values(types.iter().map(|offering_ref| offering_ref.offering)).is_ok()
    };
    if !meets_min_values(&types) && meets_min_values(&all_types) {
        types = all_types;
    }
    // The API server reads the whole list at each write of the claim, and a launch offers no more than this.
    let min_type_count =
        planned.source.count_for_min_values(types.iter().map(|offering_ref| offering_ref.offering)).unwrap_or(0);
    types.truncate(super::offering_selection::MAX_INSTANCE_TYPES.max(min_type_count));
    simulation.replace_offering(node_index, types[0]);
    Some(types)
}

/// Trims each node's instance types so that the limits are met even if EC2 picks the largest for every node.
fn enforce_limits(
    simulation: &mut Simulation,
    nodes: &mut Vec<(usize, Vec<OfferingRef>)>,
) -> Vec<(usize, PredicateFailure)> {
    if simulation.limits.remaining.is_empty() {
        return Vec::new();
    }
    let mut limits = simulation.limits.clone();
    limits.ignore_commitments();
    nodes.iter().for_each(|(_, types)| limits.consume_offering(types[0], -1));
    let mut remaining = limits.remaining.clone();
    let compute_max_usage = |types: &[OfferingRef]| {
        let mut usage = vec![0; limits.remaining.len()];
        types
            .iter()
            .flat_map(|&offering_ref| limits.compute_usage(offering_ref))
            .for_each(|(s, amount)| usage[s] = usage[s].max(amount));
        usage
    };
    let strict = !simulation.snapshot.settings().relax_min_values;
    let count_required_types = |types: &[OfferingRef]| {
        let required_count =
            types[0].source.count_for_min_values(types.iter().map(|offering_ref| offering_ref.offering));
        required_count.ok().filter(|_| strict).unwrap_or(1).max(1)
    };

    let (mut over_limit, mut cancelled) = (Vec::new(), Vec::new());
    nodes.retain(|(node_index, types)| {
        let required = compute_max_usage(&types[..count_required_types(types)]);
        if let Some(limit_index) =
            (0..remaining.len()).find(|&limit_index| required[limit_index] > remaining[limit_index].max(0))
        {
            over_limit.push((types[0].source_index, simulation.limits.to_predicate_failure(limit_index)));
            cancelled.push(*node_index);
            return false;
        }
        remaining.iter_mut().zip(required).for_each(|(remaining, required)| *remaining -= required);
        true
    });
    cancelled.into_iter().rev().for_each(|node_index| simulation.remove_node(node_index));

    // Divide the remaining limits evenly among the nodes, to allow fallback to larger types.
    let count = nodes.len();
    for (position, (_, types)) in nodes.iter_mut().enumerate() {
        let required = compute_max_usage(&types[..count_required_types(types)]);
        let get_allowed =
            |limit_index: usize| required[limit_index] + remaining[limit_index].max(0) / (count - position) as i64;
        types.retain(|&offering_ref| {
            limits.compute_usage(offering_ref).all(|(limit_index, amount)| amount <= get_allowed(limit_index))
        });
        for (limit_index, charged) in compute_max_usage(types).into_iter().enumerate() {
            remaining[limit_index] -= charged - required[limit_index];
        }
    }
    over_limit
}

impl Launch {
    pub fn build_claim(&self, pool: &NodePool, name: &str) -> NodeClaim {
        let template = &pool.spec.template;
        let mut claim = build_template_claim(pool, name, self.labels.clone());
        let labels = claim.labels();

        let option_labels = [
            (labels::ZONE, Some(self.zone.as_str())),
            (labels::CAPACITY_TYPE, Some(self.capacity_type.as_str())),
            (labels::RESERVATION_ID, self.reservation.as_deref()),
        ];
        let known = labels.iter().map(|(key, value)| (key.as_str(), Some(value.as_str()))).chain(option_labels);
        let mut requirements: Vec<_> =
            known.filter_map(|(key, value)| Some(Requirement::new(key, Operator::In, [value?]))).collect();
        requirements.retain(|requirement| requirement.key != labels::INSTANCE_TYPE);
        let mut types =
            Requirement::new(labels::INSTANCE_TYPE, Operator::In, self.types.iter().map(|(name, _)| &**name));
        for requirement in &template.spec.requirements {
            let min_values = requirement.min_values.filter(|_| !self.min_values_relaxed);
            if requirement.key == labels::INSTANCE_TYPE {
                types.min_values = types.min_values.max(min_values);
            } else if requirements.iter().all(|pinned| pinned.key != requirement.key) {
                requirements.push(Requirement { min_values, ..requirement.clone() });
            }
        }
        requirements.push(types);

        claim.annotations_mut().insert(labels::MIN_VALUES_RELAXED.into(), self.min_values_relaxed.to_string());
        claim.spec.requirements = requirements;
        claim.spec.resources = Some(ResourceRequests { requests: self.requests.to_quantities() });
        claim
    }
}

/// A NodeClaim for any node that `pool` allows. `chosen` has the values of the labels that the pool does not pin.
pub fn build_template_claim(pool: &NodePool, name: &str, chosen: Labels) -> NodeClaim {
    let template = &pool.spec.template;
    let class = &template.spec.node_class_ref;
    let mut labels = template.metadata.labels.clone().unwrap_or_default();
    labels.extend(chosen);
    labels.insert(labels::NODE_POOL.into(), pool.name_any());
    labels.extend(class.get_class_kind().map(|kind| (kind.label_key().into(), class.name.clone())));
    let mut annotations = template.metadata.annotations.clone().unwrap_or_default();
    annotations.extend(hash::POOL.build_annotations(pool.get_drift_hash()));
    let pinned = labels.iter().map(|(key, value)| Requirement::new(key, Operator::In, [value]));
    let unpinned = template.spec.requirements.iter().filter(|requirement| !labels.contains_key(&requirement.key));
    let spec = NodeClaimSpec {
        node_class_ref: class.clone(),
        requirements: pinned.chain(unpinned.cloned()).collect(),
        resources: None,
        taints: template.spec.taints.clone(),
        startup_taints: template.spec.startup_taints.clone(),
        expire_after: template.spec.expire_after.clone(),
        termination_grace_period: template.spec.termination_grace_period.clone(),
    };
    let mut claim = NodeClaim::new(name, spec);
    claim.metadata.labels = Some(labels);
    claim.metadata.annotations = Some(annotations);
    claim.metadata.finalizers = Some(vec![labels::TERMINATION_FINALIZER.into()]);
    claim.metadata.owner_references = pool.owner_ref(&()).map(|mut owner| {
        owner.block_owner_deletion = Some(true);
        vec![owner]
    });
    claim
}
