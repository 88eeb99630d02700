//! What launches consume: the limits of pools, node groups and the cluster, capacity reservations and commitments.

use std::ops::Range;

use super::policy::to_microdollars;
use super::{DOLLARS, NODES, OfferingIndex, OfferingRef, PredicateFailure, Snapshot, StateNode};
use crate::api::{HasConditions, Resources, conditions, labels};

pub(super) fn sum_capacity<'a>(state_nodes: impl Iterator<Item = &'a StateNode>) -> Resources {
    let mut total = Resources::default();
    let node_count = state_nodes.map(|node| total += &node.capacity).count();
    total.set(NODES, node_count as i64);
    total
}

#[derive(Clone)]
pub struct RemainingLimits<'a> {
    pub remaining: Vec<i64>,
    kinds: Vec<LimitKind<'a>>,
    /// By source index: its range in `remaining`. The `SourceOfferings` of one pool share its limits.
    source_ranges: Vec<Range<usize>>,
    /// The number of leading entries that are cluster-wide limits.
    cluster_limit_count: usize,
    /// The index of the first commitment. Commitments are the last entries.
    commitments_start: usize,
}

#[derive(Clone, PartialEq)]
enum LimitKind<'a> {
    Resource { resource: &'a str, limit: i64 },
    NodeGroup { max: i64 },
    Reservation(&'a str),
    Commitment,
}

impl<'a> RemainingLimits<'a> {
    pub(super) fn new(snapshot: &'a Snapshot, offering_index: &'a OfferingIndex, nodes: &[&StateNode]) -> Self {
        let mut result = Self {
            remaining: Vec::new(),
            kinds: Vec::new(),
            source_ranges: Vec::new(),
            cluster_limit_count: 0,
            commitments_start: 0,
        };
        for (resource, limit) in snapshot.policy().limits.iter().chain(&snapshot.settings().limits) {
            let counted = nodes.iter().copied().filter(|node| !node.is_fargate_or_hybrid());
            let used = match resource.as_str() {
                DOLLARS => to_microdollars(
                    counted.clone().map(|node| node.price_risk).sum::<f64>() + snapshot.compute_billed_cost(counted),
                ),
                _ => sum_capacity(counted).get(resource),
            };
            result.add_limit(LimitKind::Resource { resource, limit: *limit }, limit - used);
        }
        result.cluster_limit_count = result.remaining.len();
        for (source_index, offerings) in offering_index.sources.iter().enumerate() {
            if source_index > 0 && offering_index.sources[source_index - 1].name == offerings.name {
                result.source_ranges.push(result.source_ranges[source_index - 1].clone());
                continue;
            }
            let start = result.remaining.len();
            if let Some(limits) = &offerings.pool.spec.limits {
                let used =
                    sum_capacity(nodes.iter().copied().filter(|node| node.get_pool_name() == Some(&offerings.name)));
                for (resource, quantity) in limits {
                    let limit = Resources::parse_amount(resource, &quantity.0).unwrap_or_default();
                    result.add_limit(LimitKind::Resource { resource, limit }, limit - used.get(resource));
                }
            }
            if let Some(group) = snapshot.node_groups().get(&offerings.name) {
                result.add_limit(LimitKind::NodeGroup { max: group.max }, group.max - group.desired);
            }
            result.source_ranges.push(start..result.remaining.len());
        }
        let purchase_options = offering_index.sources.iter().flat_map(|offerings| &offerings.purchase_options);
        for reservation in purchase_options.filter_map(|option| option.reservation.as_ref()) {
            let kind = LimitKind::Reservation(&reservation.id);
            if !result.kinds.contains(&kind) {
                let in_flight = nodes.iter().filter(|node| {
                    node.claim.as_ref().is_some_and(|claim| !claim.is_true(conditions::LAUNCHED))
                        && node.get_label(labels::RESERVATION_ID) == Some(&reservation.id)
                });
                result.add_limit(kind, reservation.free - in_flight.count() as i64);
            }
        }
        result.commitments_start = result.remaining.len();
        let remaining =
            snapshot.compute_remaining_commitments(nodes.iter().filter_map(|node| node.get_on_demand_usage()));
        remaining.into_iter().for_each(|remaining| result.add_limit(LimitKind::Commitment, remaining));
        result
    }

    /// Makes commitments unlimited. Exceeding one only costs money, so it must not restrict the types of a launch.
    pub fn ignore_commitments(&mut self) {
        self.remaining[self.commitments_start..].fill(i64::MAX / 2);
    }

    fn add_limit(&mut self, kind: LimitKind<'a>, remaining: i64) {
        self.kinds.push(kind);
        self.remaining.push(remaining);
    }

    /// Returns the index of each limit that a node of `offering` consumes, with the amount.
    pub fn compute_usage(&self, offering: OfferingRef) -> impl Iterator<Item = (usize, i64)> {
        let reservation = offering.get_purchase_option().reservation.as_ref();
        let reserved =
            reservation.and_then(|r| self.kinds.iter().position(|kind| *kind == LimitKind::Reservation(&r.id)));
        let get_amount = move |limit_index: usize| match self.kinds[limit_index] {
            LimitKind::Resource { resource: DOLLARS, .. } => {
                to_microdollars(offering.compute_billed_cost(offering.offering.node_capacity.available.cpu))
            }
            LimitKind::Commitment => to_microdollars(offering.compute_prepaid_cost()),
            LimitKind::Resource { resource, .. } if resource != NODES => {
                offering.offering.node_capacity.size.capacity.get(resource)
            }
            _ => 1,
        };
        let limit_indexes = (0..self.cluster_limit_count)
            .chain(self.source_ranges[offering.source_index].clone())
            .chain(reserved)
            .chain(offering.get_purchase_option().commitment.map(|index| self.commitments_start + index));
        limit_indexes.map(move |limit_index| (limit_index, get_amount(limit_index))).filter(|&(_, amount)| amount > 0)
    }

    /// Checks that the limits allow a node of `offering`, once the usage of `released` is added back.
    pub fn check_offering(&self, offering: OfferingRef, released: Option<OfferingRef>) -> Result<(), PredicateFailure> {
        let released_amount = |limit_index| {
            released
                .and_then(|old| self.compute_usage(old).find(|usage| usage.0 == limit_index))
                .map_or(0, |usage| usage.1)
        };
        let Some((limit_index, _)) = self
            .compute_usage(offering)
            .find(|&(limit_index, amount)| amount > self.remaining[limit_index] + released_amount(limit_index))
        else {
            return Ok(());
        };
        Err(self.to_predicate_failure(limit_index))
    }

    pub fn to_predicate_failure(&self, limit_index: usize) -> PredicateFailure {
        match self.kinds[limit_index] {
            LimitKind::Resource { resource, limit } if limit_index < self.cluster_limit_count => {
                PredicateFailure::ClusterLimit {
                    resource: resource.into(),
                    limit,
                    remaining: self.remaining[limit_index],
                }
            }
            LimitKind::Commitment => PredicateFailure::CommitmentExhausted,
            LimitKind::NodeGroup { max } => PredicateFailure::NodeGroupFull { max },
            LimitKind::Resource { resource, limit } => {
                PredicateFailure::PoolLimit { resource: resource.into(), limit, remaining: self.remaining[limit_index] }
            }
            LimitKind::Reservation(id) => PredicateFailure::ReservationFull { id: id.into() },
        }
    }

    /// Subtracts the usage of `node_count` nodes of `offering`. A negative `node_count` releases it.
    pub fn consume_offering(&mut self, offering: OfferingRef, node_count: i64) {
        for (limit_index, amount) in self.compute_usage(offering).collect::<Vec<_>>() {
            self.remaining[limit_index] -= amount * node_count;
        }
    }
}
