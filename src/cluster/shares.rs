//! Limits on the fraction of a workload that runs on spot, and in one spot pool.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use kube::ResourceExt;

use super::simulation::find_node_index;
use super::{
    NodeId, NodeOrigin, NodeTerms, NodeView, OfferingRef, Owner, PodEquivalenceGroup, PodInfo, PredicateFailure,
    Simulation, Snapshot, StateNode,
};
use crate::api::{Labels, NodePool, Operator, Requirement, labels};
use crate::catalog::CapacityType;

const ON_DEMAND_SHARE: &str = "dovetail.sh/on-demand-share";
const SPOT_POOL_SHARE: &str = "dovetail.sh/spot-pool-share";

pub(super) static NON_SPOT_TERMS: LazyLock<NodeTerms> = LazyLock::new(|| {
    let spot_labels = [(labels::CAPACITY_TYPE, "spot"), ("eks.amazonaws.com/capacityType", "SPOT")];
    NodeTerms::from_requirements(spot_labels.map(|(key, spot)| Requirement::new(key, Operator::NotIn, [spot])))
});

/// The shares that a pod's annotations request for its workload, in percent.
#[derive(Clone, Copy, Debug)]
pub struct Shares {
    on_demand: Result<Option<u8>, ()>,
    spot_pool: Result<Option<u8>, ()>,
}

impl Shares {
    pub(super) fn new(annotations: &Labels) -> Self {
        Self {
            on_demand: parse_percentage(annotations, ON_DEMAND_SHARE),
            spot_pool: parse_percentage(annotations, SPOT_POOL_SHARE),
        }
    }

    fn is_requested(&self) -> bool {
        matches!(self.on_demand, Ok(Some(_))) || matches!(self.spot_pool, Ok(Some(_)))
    }

    pub(super) fn validate_annotations(&self) -> Result<(), PredicateFailure> {
        let mut shares = [(ON_DEMAND_SHARE, self.on_demand), (SPOT_POOL_SHARE, self.spot_pool)].into_iter();
        shares.try_for_each(|(key, share)| share.map(drop).map_err(|()| PredicateFailure::InvalidShare { key }))
    }
}

fn parse_percentage(annotations: &Labels, key: &str) -> Result<Option<u8>, ()> {
    let parse = |text: &String| {
        text.trim().trim_end_matches('%').trim().parse().ok().filter(|percent| *percent <= 100).ok_or(())
    };
    annotations.get(key).map(parse).transpose()
}

/// Returns the minimum percentage of its pods' CPU that `pool` keeps on non-spot nodes.
pub fn get_on_demand_share(pool: &NodePool) -> Result<Option<u8>, PredicateFailure> {
    parse_percentage(pool.annotations(), ON_DEMAND_SHARE)
        .map_err(|()| PredicateFailure::InvalidShare { key: ON_DEMAND_SHARE })
}

/// What a plan does for a workload that is below its on-demand share.
#[derive(Clone, Copy, PartialEq)]
pub enum ShareGoal {
    /// Pods that run on spot are also used to cover the deficit.
    Restore,
    /// Pods that run on spot may stay on spot.
    Preserve,
}

/// The amount by which a share is violated.
#[derive(Clone, Debug)]
pub struct ShareDeficit {
    /// In pods for a workload, and in hundredths of a millicore for a pool.
    pub amount: i64,
    /// The spot nodes that contribute: for a workload, once for each of its pods there.
    pub nodes: Vec<NodeId>,
}

impl Snapshot {
    /// Returns the violated workload shares, each with a name. Skips a workload that is scaling or being disrupted, and
    /// a Job, whose pods would lose their work.
    pub fn find_workload_share_deficits(&self) -> Vec<(String, ShareDeficit)> {
        let mut workloads = HashMap::<&Owner, (Shares, Vec<&StateNode>)>::new();
        for (signature, pods) in self.pods.list_by_signature() {
            let shares = pods.iter().next().map(|pod| pod.shares).filter(Shares::is_requested);
            if let Some((owner, shares)) = signature.owner.as_ref().filter(|owner| &*owner.kind != "Job").zip(shares) {
                let nodes = pods.iter().filter(|pod| pod.is_live()).filter_map(|pod| self.get_pod_node(pod));
                workloads.entry(owner).or_insert((shares, Vec::new())).1.extend(nodes);
            }
        }
        let mut deficits = Vec::new();
        for (owner, (shares, nodes)) in workloads {
            if nodes.len() != self.get_desired_replicas(owner) as usize
                || nodes.iter().any(|node| self.is_marked_for_deletion(node))
            {
                continue;
            }
            let mut add_deficit = |share: &str, amount: i64, nodes: &[&StateNode]| {
                let name = format!("{share} of {} {}/{}", owner.kind, owner.namespace, owner.name);
                let nodes = nodes.iter().map(|node| node.id.clone()).collect();
                deficits.extend((amount > 0).then_some((name, ShareDeficit { amount, nodes })));
            };
            let (mut on_spot, non_spot): (Vec<_>, Vec<_>) =
                nodes.into_iter().partition(|node| node.get_capacity_type() == CapacityType::Spot);
            if let Ok(Some(percent)) = shares.on_demand {
                let required = i64::from(self.compute_replica_share(owner, percent));
                add_deficit(ON_DEMAND_SHARE, required - non_spot.len() as i64, &on_spot);
            }
            if let Ok(Some(percent)) = shares.spot_pool {
                let cap = self.compute_replica_share(owner, percent).max(1) as usize;
                on_spot.sort_by_key(|node| get_spot_pool(node));
                let pools = on_spot.chunk_by(|a, b| get_spot_pool(a) == get_spot_pool(b));
                let overfull = Vec::from_iter(pools.filter(|pods| pods.len() > cap));
                let excess: usize = overfull.iter().map(|pods| pods.len() - cap).sum();
                add_deficit(SPOT_POOL_SHARE, excess as i64, &overfull.concat());
            }
        }
        deficits
    }

    fn compute_replica_share(&self, owner: &Owner, percent: u8) -> u32 {
        (u64::from(self.get_desired_replicas(owner)) * u64::from(percent)).div_ceil(100) as u32
    }

    /// Splits from `groups` as many pods as their workloads still need on non-spot nodes, and restricts them to such
    /// nodes.
    pub fn split_by_on_demand_share(
        &self,
        groups: Vec<PodEquivalenceGroup>,
        goal: ShareGoal,
    ) -> Vec<PodEquivalenceGroup> {
        let share = |group: &PodEquivalenceGroup| {
            group.signature.owner.clone().zip(group.pods[0].shares.on_demand.ok().flatten())
        };
        let sharing = groups.iter().filter(|group| share(group).is_some());
        let planned: HashSet<_> = sharing.flat_map(|group| group.pods.iter().map(|pod| pod.key.clone())).collect();
        let is_non_spot = |node: &StateNode| node.get_capacity_type() != CapacityType::Spot;
        let count_deficit = |owner: &Owner, percent| {
            let all = self
                .pods
                .list_placed_by_owner(owner)
                .chain(self.list_unbound_pods().map(|pod| &**pod).filter(|pod| pod.owner() == Some(owner)));
            let nodes = all
                .filter(|pod| !planned.contains(&pod.key))
                .filter_map(|pod| self.get_assigned_node(&pod.key).or(self.get_pod_node(pod)));
            let non_spot_count = nodes.filter(|node| is_non_spot(node) && !self.is_marked_for_deletion(node)).count();
            (self.compute_replica_share(owner, percent) as usize).saturating_sub(non_spot_count)
        };
        // Pods that are already on non-spot nodes rank first, and those that would lose an assignment last.
        let rank = |pod: &Arc<PodInfo>| match self.get_assigned_node(&pod.key) {
            Some(assigned) if is_non_spot(assigned) => 0,
            None if self.get_pod_node(pod).is_some_and(is_non_spot) => 1,
            None => 2,
            Some(_) => 3,
        };
        // A disruption command that assigns a pod from spot to spot must stay valid when it is checked again.
        let stays_on_spot = |pod: &PodInfo| {
            self.get_pod_node(pod).is_some_and(|node| !is_non_spot(node))
                && self
                    .get_assigned_node(&pod.key)
                    .map_or(goal == ShareGoal::Preserve, |assigned| !is_non_spot(assigned))
        };
        let mut ranked = HashMap::<Owner, (u8, Vec<&Arc<PodInfo>>)>::new();
        for (group, (owner, percent)) in groups.iter().filter_map(|group| Some((group, share(group)?))) {
            ranked.entry(owner).or_insert((percent, Vec::new())).1.extend(&group.pods);
        }
        let mut restricted = HashSet::new();
        for (owner, (percent, mut pods)) in ranked {
            pods.retain(|pod| !stays_on_spot(pod));
            pods.sort_by_cached_key(|pod| rank(pod));
            restricted.extend(pods.into_iter().take(count_deficit(&owner, percent)).map(|pod| pod.key.clone()));
        }
        if restricted.is_empty() {
            return groups;
        }
        let split = groups.into_iter().flat_map(|group| {
            let (pods, rest) = group.pods.iter().cloned().partition(|pod| restricted.contains(&pod.key));
            [PodEquivalenceGroup { requires_non_spot: true, ..group.with_pods(pods) }, group.with_pods(rest)]
        });
        split.filter(|group| !group.pods.is_empty()).collect()
    }
}

/// An instance type and a zone.
type SpotPool<'a> = (&'a str, &'a str);

fn get_spot_pool(node: &StateNode) -> SpotPool<'_> {
    (node.get_label(labels::INSTANCE_TYPE).unwrap_or_default(), node.get_label(labels::ZONE).unwrap_or_default())
}

/// For each workload on one node that has a spot pool limit: its owner, the limit, its pod count on this node, and its
/// pod count in each spot pool on other nodes.
pub struct SpotPoolLimits<'a>(Vec<(&'a Owner, u32, u32, HashMap<SpotPool<'a>, u32>)>);

impl<'a> SpotPoolLimits<'a> {
    fn check_pool(&self, pool: SpotPool<'a>) -> Result<(), PredicateFailure> {
        let full = self.0.iter().find(|(_, max_pods, local_count, other_counts)| {
            local_count + other_counts.get(&pool).unwrap_or(&0) > *max_pods
        });
        full.map_or(Ok(()), |(_, max_pods, ..)| Err(PredicateFailure::SpotPoolLimit { max_pods: *max_pods }))
    }

    pub fn allows_offering(&self, offering: &OfferingRef<'a>) -> bool {
        self.0.is_empty() || get_offering_spot_pool(offering).is_none_or(|pool| self.check_pool(pool).is_ok())
    }

    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds the pods of the node `other` to the spot pool of `offering`, which EC2 may choose for that node.
    pub fn add_node_counts(&mut self, other: &Self, offering: &OfferingRef<'a>) {
        for (owner, _, _, other_counts) in &mut self.0 {
            let theirs = other.0.iter().filter(|(theirs, ..)| theirs == owner).map(|(_, _, pods, _)| pods);
            get_offering_spot_pool(offering)
                .into_iter()
                .for_each(|pool| *other_counts.entry(pool).or_default() += theirs.clone().sum::<u32>());
        }
    }
}

fn get_offering_spot_pool<'a>(offering: &OfferingRef<'a>) -> Option<SpotPool<'a>> {
    (offering.get_purchase_option().capacity_type == CapacityType::Spot)
        .then(|| (offering.get_type_name(), offering.source.get_zone(offering.offering)))
}

impl<'a> Simulation<'a> {
    /// Returns the owner of `group` and the maximum number of its pods in one spot pool.
    pub fn get_spot_pool_limit(&self, group: usize) -> Option<(&'a Owner, u32)> {
        let group = &self.groups[group];
        let percent = group.pods[0].shares.spot_pool.ok().flatten().filter(|_| self.view == NodeView::Predicted)?;
        group.signature.owner.as_ref().map(|owner| (owner, self.snapshot.compute_replica_share(owner, percent).max(1)))
    }

    fn list_spot_pools(&self, node_index: usize) -> Vec<SpotPool<'a>> {
        match self.nodes[node_index].origin {
            NodeOrigin::New(offering) => Vec::from_iter(get_offering_spot_pool(&offering)),
            NodeOrigin::Existing(node)
                if node.get_capacity_type() == CapacityType::Spot && !self.snapshot.is_marked_for_deletion(node) =>
            {
                let zone = node.get_label(labels::ZONE).unwrap_or_default();
                node.list_possible_types().into_iter().map(|name| (name, zone)).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Returns the limits for the pods assigned to the node `node_index`, plus one pod of `added_group`.
    pub fn compute_spot_pool_limits(&self, node_index: usize, added_group: Option<usize>) -> SpotPoolLimits<'a> {
        let assigned_groups =
            self.nodes[node_index].assignments.iter().map(|assignment| assignment.group).chain(added_group);
        let caps: HashMap<_, _> = assigned_groups.filter_map(|group| self.get_spot_pool_limit(group)).collect();
        let count_pods = |(owner, max_pods): (&'a Owner, u32)| {
            let is_same_owner = |group: usize| self.groups[group].signature.owner.as_ref() == Some(owner);
            let running = self
                .snapshot
                .pods
                .list_placed_by_owner(owner)
                .filter_map(|pod| find_node_index(&self.nodes, pod.get_occupied_node()?));
            let assigned = self.nodes.iter().enumerate().flat_map(|(node, simulated)| {
                simulated.assignments.iter().filter(|a| is_same_owner(a.group)).map(move |_| node)
            });
            let mut by_node = HashMap::<usize, u32>::new();
            running
                .chain(assigned)
                .chain(added_group.filter(|group| is_same_owner(*group)).map(|_| node_index))
                .for_each(|node| *by_node.entry(node).or_default() += 1);
            let (local_count, mut other_counts) = (by_node.remove(&node_index).unwrap_or(0), HashMap::new());
            for (node, pods) in by_node {
                self.list_spot_pools(node).into_iter().for_each(|pool| *other_counts.entry(pool).or_default() += pods);
            }
            (owner, max_pods, local_count, other_counts)
        };
        SpotPoolLimits(caps.into_iter().map(count_pods).collect())
    }

    pub(super) fn check_spot_pool(&self, group: usize, node_index: usize) -> Result<(), PredicateFailure> {
        let Some((owner, _)) = self.get_spot_pool_limit(group) else { return Ok(()) };
        let mut limits = self.compute_spot_pool_limits(node_index, Some(group));
        limits.0.retain(|(other, ..)| *other == owner);
        self.list_spot_pools(node_index).into_iter().try_for_each(|pool| limits.check_pool(pool))
    }
}
