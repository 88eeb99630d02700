//! A node, running or planned, as a row of a table.

use comfy_table::Cell;
use serde::Serialize;

use super::terminal::{format_cost_cell, format_number_cell, format_text_cell, format_usage_bar};
use crate::api::{Resources, labels};
use crate::cluster::{NodeView, Snapshot, StateNode};
use crate::planner::Launch;

pub const HEADINGS: [&str; 9] = ["NODE", "POOL", "TYPE", "ZONE", "CAPACITY", "CPU", "MEMORY", "PODS", "$/HOUR"];

/// The resource usage and cost of a node, or the sum over several.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub cpu_millis: ResourceUsage,
    pub memory_bytes: ResourceUsage,
    /// Without DaemonSets' pods.
    pub pods: usize,
    pub hourly_cost: Option<f64>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct ResourceUsage {
    pub requested: i64,
    pub allocatable: i64,
}

impl Usage {
    fn new(requested: &Resources, allocatable: &Resources, pods: usize, hourly_cost: Option<f64>) -> Self {
        let usage = |name| ResourceUsage { requested: requested.get(name), allocatable: allocatable.get(name) };
        Self { cpu_millis: usage(Resources::CPU), memory_bytes: usage(Resources::MEMORY), pods, hourly_cost }
    }

    pub fn from_rows<'a>(rows: impl IntoIterator<Item = &'a NodeRow<'a>>) -> Self {
        let add = |a: ResourceUsage, b: ResourceUsage| ResourceUsage {
            requested: a.requested.saturating_add(b.requested),
            allocatable: a.allocatable.saturating_add(b.allocatable),
        };
        rows.into_iter().fold(Self::default(), |sum, NodeRow { load, .. }| Self {
            cpu_millis: add(sum.cpu_millis, load.cpu_millis),
            memory_bytes: add(sum.memory_bytes, load.memory_bytes),
            pods: sum.pods + load.pods,
            hourly_cost: [sum.hourly_cost, load.hourly_cost].into_iter().flatten().reduce(|a, b| a + b),
        })
    }

    pub fn to_cells(self) -> [Cell; 4] {
        let [cpu, memory] =
            [self.cpu_millis, self.memory_bytes].map(|usage| format_usage_bar(usage.requested, usage.allocatable));
        [cpu, memory, format_number_cell(self.pods), format_cost_cell(self.hourly_cost)]
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeRow<'a> {
    pub name: &'a str,
    pub node_pool: Option<&'a str>,
    instance_type: Option<&'a str>,
    zone: Option<&'a str>,
    capacity_type: &'a str,
    #[serde(flatten)]
    pub load: Usage,
}

impl<'a> NodeRow<'a> {
    pub fn from_launch(launch: &'a Launch) -> Self {
        Self {
            name: &launch.name,
            node_pool: Some(&launch.node_pool),
            instance_type: Some(&launch.instance_type),
            zone: Some(&launch.zone),
            capacity_type: launch.capacity_type.as_str(),
            load: Usage::new(&launch.requests, &launch.allocatable, launch.pods.len(), Some(launch.hourly_cost)),
        }
    }

    pub fn from_node(snapshot: &Snapshot, node: &'a StateNode) -> Self {
        let pods = snapshot.list_node_pods(node).filter(|pod| pod.is_reschedulable()).count();
        Self {
            name: node.id.name(),
            node_pool: node.get_source_name(),
            instance_type: node.get_label(labels::INSTANCE_TYPE),
            zone: node.get_label(labels::ZONE),
            capacity_type: node.get_capacity_type().as_str(),
            load: Usage::new(
                &snapshot.get_requested(node),
                &node.get_properties(NodeView::Predicted).allocatable,
                pods,
                snapshot.compute_node_cost(node),
            ),
        }
    }

    pub fn to_cells(&self) -> Vec<Cell> {
        let values = [Some(self.name), self.node_pool, self.instance_type, self.zone, Some(self.capacity_type)];
        values.into_iter().map(|value| format_text_cell(value.unwrap_or("-"))).chain(self.load.to_cells()).collect()
    }
}
