//! Savings Plans and Reserved Instances: on-demand usage that is paid for whether or not it occurs.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::policy::to_microdollars;
use super::{NodeId, Snapshot, StateNode};
use crate::api::labels;
use crate::catalog::{CapacityType, Catalog, InstanceType};

/// The nominal price of a prepaid instance in a plan, as a fraction of its list price. It is below any spot price, but
/// not zero, so that the packer uses each prepaid dollar efficiently.
pub(super) const PREPAID_PRICE_FACTOR: f64 = 0.05;

/// The variants are in the order in which AWS applies them.
#[derive(Clone, Debug, PartialEq, PartialOrd)]
pub enum Commitment {
    Zonal {
        instance_type: String,
        zone: String,
        instances: u32,
    },
    Regional {
        instance_type: String,
        instances: u32,
    },
    /// `hourly_value` is the usage that it covers, in dollars per hour at list prices.
    Family {
        family: String,
        hourly_value: f64,
    },
    Compute {
        hourly_value: f64,
    },
}

impl FromStr for Commitment {
    type Err = String;

    fn from_str(entry: &str) -> Result<Self, String> {
        let parse = || {
            let mut fields =
                entry.split_whitespace().map(|field| field.split_once('=')).collect::<Option<BTreeMap<_, _>>>()?;
            let mut take = |key| fields.remove(key).map(String::from);
            let commitment = if let Some(instances) = take("instances") {
                let (instances, instance_type) = (instances.parse().ok()?, take("type")?);
                match take("zone") {
                    Some(zone) => Self::Zonal { instance_type, zone, instances },
                    None => Self::Regional { instance_type, instances },
                }
            } else {
                let discount = take("discount")?
                    .strip_suffix('%')?
                    .parse::<f64>()
                    .ok()
                    .filter(|percent| (0.0..100.0).contains(percent))?;
                let hourly_value = super::policy::parse_dollars(&take("dollars")?)? / (1.0 - discount / 100.0);
                take("family").map_or(Self::Compute { hourly_value }, |family| Self::Family { family, hourly_value })
            };
            fields.is_empty().then_some(commitment)
        };
        parse().ok_or(format!(
            "{entry:?} is not a commitment, such as `dollars=10 discount=28% family=m6i` or `instances=6 type=m5.large`"
        ))
    }
}

impl Commitment {
    pub(super) fn covers_instance(&self, type_info: &InstanceType, zone: &str) -> bool {
        let (family, _) = type_info.facts.split_name();
        match self {
            Self::Zonal { instance_type, zone: reserved_zone, .. } => {
                *instance_type == type_info.name && reserved_zone == zone
            }
            // A regional reservation covers other sizes of its family proportionally, except for most GPU types.
            Self::Regional { instance_type, .. } => {
                *instance_type == type_info.name
                    || (!type_info.is_specialized() && instance_type.split('.').next() == Some(family))
            }
            Self::Family { family: covered_family, .. } => covered_family == family,
            Self::Compute { .. } => true,
        }
    }

    /// Returns the usage that it covers, in dollars per hour at list prices.
    pub fn compute_hourly_value(&self, catalog: &Catalog) -> f64 {
        match self {
            Self::Zonal { instance_type, instances, .. } | Self::Regional { instance_type, instances } => {
                catalog.get(instance_type).and_then(|type_info| type_info.facts.on_demand).unwrap_or_default()
                    * f64::from(*instances)
            }
            Self::Family { hourly_value, .. } | Self::Compute { hourly_value } => *hourly_value,
        }
    }

    /// Whether it matches no instance type in `catalog`, which is most likely a typo.
    pub(super) fn is_unmatched(&self, catalog: &Catalog) -> bool {
        let zone = if let Self::Zonal { zone, .. } = self { zone.as_str() } else { "" };
        let is_priced = !matches!(self, Self::Regional { instance_type, .. } if catalog.get(instance_type).is_none());
        !(is_priced && catalog.instance_types.iter().any(|type_info| self.covers_instance(type_info, zone)))
    }
}

/// An on-demand instance: its type, its zone and its list price.
pub type OnDemandUsage<'a> = (&'a str, &'a str, f64);

impl StateNode {
    pub fn get_on_demand_usage(&self) -> Option<OnDemandUsage<'_>> {
        let price = self.price.filter(|_| self.get_capacity_type() != CapacityType::Spot)?;
        Some((self.get_label(labels::INSTANCE_TYPE)?, self.get_label(labels::ZONE)?, price))
    }
}

impl Snapshot {
    /// Returns the unused amount of each commitment after `usages`, in microdollars per hour.
    pub(super) fn compute_remaining_commitments<'u>(
        &self,
        usages: impl Iterator<Item = OnDemandUsage<'u>>,
    ) -> Vec<i64> {
        let (commitments, catalog) = (&self.policy().commitments, self.catalog());
        if commitments.is_empty() {
            return Vec::new();
        }
        let mut uncovered = Vec::from_iter(
            usages.filter_map(|(name, zone, price)| Some((catalog.get(name)?, zone, to_microdollars(price)))),
        );
        let remaining = commitments.iter().map(|commitment| {
            let covered =
                uncovered.iter_mut().filter(|(type_info, zone, _)| commitment.covers_instance(type_info, zone));
            covered.fold(to_microdollars(commitment.compute_hourly_value(catalog)), |remaining, (.., price)| {
                let paid = remaining.min(*price);
                *price -= paid;
                remaining - paid
            })
        });
        remaining.collect()
    }

    /// Returns the part of the list price of `usages` that the commitments pay, in dollars per hour.
    pub fn compute_prepaid_cost<'u>(&self, usages: impl Iterator<Item = OnDemandUsage<'u>>) -> f64 {
        let sum = |remaining: Vec<i64>| remaining.into_iter().sum::<i64>();
        (sum(self.compute_remaining_commitments(std::iter::empty())) - sum(self.compute_remaining_commitments(usages)))
            as f64
            / 1e6
    }

    /// Returns a function that gives a node's part of the prepaid cost, divided by price among all covered nodes.
    pub fn apportion_prepaid_cost(&self) -> impl Fn(&StateNode) -> f64 {
        let covered = |node: &StateNode| {
            let mut commitments = self.policy().commitments.iter();
            let (name, zone, price) = node.get_on_demand_usage()?;
            commitments
                .any(|commitment| {
                    self.catalog().get(name).is_some_and(|type_info| commitment.covers_instance(type_info, zone))
                })
                .then_some(price)
        };
        let retained_nodes = || self.nodes().filter(|node| !self.is_marked_for_deletion(node));
        let share = self.compute_prepaid_cost(retained_nodes().filter_map(StateNode::get_on_demand_usage))
            / retained_nodes().filter_map(covered).sum::<f64>();
        move |node| covered(node).map_or(0.0, |price| price * share)
    }

    /// Returns the hourly cost of the given nodes, less what the commitments pay.
    pub fn compute_billed_cost<'h>(&self, nodes: impl Iterator<Item = &'h StateNode> + Clone) -> f64 {
        let list_cost = nodes.clone().filter_map(|node| self.compute_node_cost(node)).fold(0.0, |sum, cost| sum + cost);
        list_cost - self.compute_prepaid_cost(nodes.filter_map(StateNode::get_on_demand_usage))
    }

    /// Returns the decrease in hourly billed cost without the nodes `removed`. Zero if `has_savings_error` is set.
    pub fn compute_savings(&self, removed: &[NodeId]) -> f64 {
        if self.policy().has_savings_error {
            return 0.0;
        }
        let list_cost: f64 = removed.iter().filter_map(|id| self.compute_node_cost(self.get_node(id)?)).sum();
        let retained_nodes =
            || self.nodes().filter(|node| !self.is_marked_for_deletion(node) && !removed.contains(&node.id));
        let all = retained_nodes().chain(removed.iter().filter_map(|id| self.get_node(id)));
        list_cost - self.compute_prepaid_cost(all.filter_map(StateNode::get_on_demand_usage))
            + self.compute_prepaid_cost(retained_nodes().filter_map(StateNode::get_on_demand_usage))
    }
}
