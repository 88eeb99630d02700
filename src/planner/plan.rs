//! The planner's output types.

use std::sync::Arc;

use serde::Serialize;

use super::{Launch, UnschedulableReason};
use crate::catalog::CapacityType;
use crate::cluster::{Name, NodeId, Snapshot, StateNode};

/// Pods are named by their keys, `namespace/name`.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub launch: Vec<Launch>,
    /// Assignments to existing nodes. Pods whose assignment is unchanged are not listed.
    pub place: Vec<Placement>,
    pub remove: Vec<NodeId>,
    pub unschedulable: Vec<UnschedulablePod>,
    pub hourly_cost: HourlyCost,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Placement {
    pub node: NodeId,
    pub pods: Vec<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct UnschedulablePod {
    pub pod: Name,
    pub reason: Arc<UnschedulableReason>,
}

/// In dollars, for all the nodes whose price is known, with their disks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct HourlyCost {
    pub before: f64,
    pub after: f64,
    /// What commitments then pay, at list prices. The other two leave it out.
    #[serde(skip_serializing_if = "is_zero")]
    pub prepaid: f64,
}

fn is_zero(dollars: &f64) -> bool {
    *dollars == 0.0
}

impl HourlyCost {
    pub(super) fn new<'a>(
        snapshot: &'a Snapshot,
        retained: impl Iterator<Item = &'a StateNode> + Clone,
        launches: &'a [Launch],
    ) -> Self {
        let on_demand = launches.iter().filter(|launch| launch.capacity_type == CapacityType::OnDemand);
        let new = on_demand.filter_map(|launch| {
            Some((
                &*launch.instance_type,
                &*launch.zone,
                snapshot.catalog().get(&launch.instance_type)?.facts.on_demand?,
            ))
        });
        let prepaid =
            snapshot.compute_prepaid_cost(retained.clone().filter_map(StateNode::get_on_demand_usage).chain(new));
        let listed = retained
            .filter_map(|node| snapshot.compute_node_cost(node))
            .chain(launches.iter().map(|launch| launch.hourly_cost + launch.prepaid));
        Self {
            before: snapshot.compute_billed_cost(snapshot.nodes()),
            after: listed.fold(0.0, |sum, cost| sum + cost) - prepaid,
            prepaid,
        }
    }
}
