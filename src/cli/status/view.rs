//! One frame of `dovetail status`.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use crate::api::conditions::{DRIFTED, READY};
use crate::api::{HasConditions, NodePool, Resources, labels};
use crate::cli::input::CommonArgs;
use crate::cli::nodes::{self, NodeRow, ResourceUsage, Usage};
use crate::cli::terminal::{
    self, escape_control_chars, format_cost, format_count, format_number_cell, format_table, format_text_cell,
};
use crate::cluster::{NodeView, Snapshot, StateNode};
use crate::manifests::Loader;
use crate::planner::{self, UnschedulablePod};

#[derive(clap::Args)]
pub struct ViewArgs {
    /// Show only this NodePool's nodes
    #[arg(long, value_name = "NAME")]
    pool: Option<String>,
    /// Which nodes come first
    #[arg(long, value_name = "KEY", value_enum, default_value = "age")]
    sort_by: SortKey,
    /// Node labels to show as further columns
    #[arg(short = 'L', long, value_name = "KEYS", value_delimiter = ',')]
    label_columns: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SortKey {
    /// The newest
    Age,
    /// The most expensive
    Cost,
    /// The emptiest
    Use,
    Name,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusView<'a> {
    total: Usage,
    pools: Vec<PoolStatus<'a>>,
    nodes: Vec<NodeStatus<'a>>,
    pending_pods: usize,
    unschedulable: Vec<UnschedulablePod>,
    assumptions: &'a [String],
    #[serde(skip)]
    label_columns: &'a [String],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PoolStatus<'a> {
    name: &'a str,
    status: String,
    nodes: usize,
    /// For each limit, the share of it that is taken.
    limits_used: BTreeMap<&'a str, f64>,
    #[serde(flatten)]
    load: Usage,
}

#[derive(Serialize)]
struct NodeStatus<'a> {
    #[serde(flatten)]
    row: NodeRow<'a>,
    status: &'static str,
    created: Option<Timestamp>,
    labels: BTreeMap<&'a str, &'a str>,
}

impl<'a> StatusView<'a> {
    pub fn new(loader: &'a Loader, args: &'a ViewArgs, common: &CommonArgs) -> anyhow::Result<Self> {
        let snapshot = &loader.snapshot;
        let is_selected = |pool: Option<&str>| args.pool.is_none() || args.pool.as_deref() == pool;
        let state_nodes = snapshot.nodes().filter(|state_node| is_selected(state_node.get_pool_name()));
        let mut nodes: Vec<_> =
            state_nodes.map(|state_node| NodeStatus::new(snapshot, state_node, &args.label_columns)).collect();
        nodes.sort_by(|a, b| {
            a.compute_sort_value(args.sort_by)
                .total_cmp(&b.compute_sort_value(args.sort_by))
                .then(a.row.name.cmp(b.row.name))
        });
        let pools = snapshot.pools().iter().filter(|(name, _)| is_selected(Some(name)));
        let pools: Vec<_> = pools.map(|(name, pool)| PoolStatus::new(snapshot, name, pool, &nodes)).collect();
        if let Some(name) = args.pool.as_ref().filter(|_| pools.is_empty() && nodes.is_empty()) {
            anyhow::bail!("there is no NodePool {name}");
        }
        let mut unschedulable = planner::plan_provisioning(snapshot, Timestamp::now()).unschedulable;
        unschedulable.retain(|rejected| common.matches_namespace(&rejected.pod));
        Ok(Self {
            total: Usage::from_rows(nodes.iter().map(|node| &node.row)),
            pending_pods: snapshot
                .list_unbound_pods()
                .filter(|pod| pod.is_reschedulable() && common.matches_namespace(&pod.key))
                .count(),
            assumptions: &loader.notes,
            label_columns: &args.label_columns,
            pools,
            nodes,
            unschedulable,
        })
    }

    /// Truncates the node table so that the output fits in `max_lines`.
    pub fn format_text(&self, wide: bool, max_lines: Option<usize>, now: Timestamp) -> String {
        let Usage { pods, hourly_cost, cpu_millis, memory_bytes } = self.total;
        let mut header = format!(
            "{} with {}, {:.0}% of CPU and {:.0}% of memory requested; {} pending. {}\n",
            format_count(self.nodes.len(), "node"),
            format_count(pods, "pod"),
            compute_utilization(cpu_millis) * 100.0,
            compute_utilization(memory_bytes) * 100.0,
            self.pending_pods,
            format_cost(hourly_cost.unwrap_or_default()),
        );
        header.extend(self.assumptions.iter().map(|note| escape_control_chars(note) + "\n"));
        if !self.pools.is_empty() {
            let headings = [&["POOL", "NODES"], &nodes::HEADINGS[5..], &["LIMITS", "STATUS"]].concat();
            header += &format!("\n{}", format_table(&headings, self.pools.iter().map(PoolStatus::to_cells)));
        }
        let footer = match &self.unschedulable[..] {
            [] => String::new(),
            unschedulable => format!("\n{}", terminal::format_unschedulable(unschedulable, wide)),
        };
        if self.nodes.is_empty() {
            return header + &footer;
        }
        let other_lines = header.lines().count() + footer.lines().count() + "\nheadings\nmore\n".lines().count();
        let max_rows =
            max_lines.map_or(usize::MAX, |max_lines| max_lines.saturating_sub(other_lines).max(max_lines / 3));
        let (shown, hidden) = self.nodes.split_at(self.nodes.len().min(max_rows));
        let columns = self.label_columns.iter().map(|key| key.rsplit('/').next().unwrap_or(key).to_uppercase());
        let columns: Vec<_> = columns.collect();
        let headings: Vec<_> =
            nodes::HEADINGS.into_iter().chain(["AGE", "STATUS"]).chain(columns.iter().map(String::as_str)).collect();
        let rows = format_table(&headings, shown.iter().map(|node| node.to_cells(self.label_columns, now)));
        let more = match hidden.len() {
            0 => String::new(),
            more => format!("... and {more} more; --sort-by and --pool choose which are shown\n"),
        };
        format!("{header}\n{rows}{more}{footer}")
    }
}

impl<'a> PoolStatus<'a> {
    fn new(snapshot: &Snapshot, name: &'a str, pool: &'a NodePool, nodes: &[NodeStatus]) -> Self {
        let rows = nodes.iter().map(|node| &node.row).filter(|row| row.node_pool == Some(name));
        let usage = snapshot.compute_pool_usage(name);
        let used = pool.spec.limits.iter().flatten().filter_map(|(resource, limit)| {
            let limit = Resources::parse_amount(resource, &limit.0).ok()?;
            Some((resource.as_str(), if limit > 0 { usage.get(resource) as f64 / limit as f64 } else { 1.0 }))
        });
        let status = match pool.get_condition(READY) {
            Some(ready) if ready.status == "True" => "Ready".into(),
            Some(ready) => format!("NotReady: {}", ready.message),
            None => "Unknown: no controller has seen it".into(),
        };
        Self { name, status, nodes: rows.clone().count(), limits_used: used.collect(), load: Usage::from_rows(rows) }
    }

    fn to_cells(&self) -> Vec<comfy_table::Cell> {
        let limits = self.limits_used.iter().map(|(resource, share)| format!("{resource} {:.0}%", share * 100.0));
        let limits = limits.reduce(|all, one| format!("{all}, {one}")).unwrap_or("-".into());
        let cells =
            [format_text_cell(self.name), format_number_cell(self.nodes)].into_iter().chain(self.load.to_cells());
        cells.chain([format_text_cell(&limits), format_text_cell(&self.status)]).collect()
    }
}

impl<'a> NodeStatus<'a> {
    fn new(snapshot: &Snapshot, state_node: &'a StateNode, keys: &'a [String]) -> Self {
        let claim_created = state_node.claim.as_ref().and_then(|claim| claim.creation_timestamp());
        Self {
            row: NodeRow::from_node(snapshot, state_node),
            status: get_node_status(state_node),
            created: claim_created.or_else(|| state_node.node.as_ref()?.creation_timestamp()).map(|time| time.0),
            labels: keys.iter().filter_map(|key| Some((key.as_str(), state_node.get_label(key)?))).collect(),
        }
    }

    /// Lower values sort first.
    fn compute_sort_value(&self, sort_key: SortKey) -> f64 {
        let load = &self.row.load;
        match sort_key {
            SortKey::Age => -self.created.map_or(0.0, |created| created.as_second() as f64),
            SortKey::Cost => -load.hourly_cost.unwrap_or_default(),
            SortKey::Use => compute_utilization(load.cpu_millis).max(compute_utilization(load.memory_bytes)),
            SortKey::Name => 0.0,
        }
    }

    fn to_cells(&self, keys: &[String], now: Timestamp) -> Vec<comfy_table::Cell> {
        let age = self.created.map_or("-".into(), |created| format_age(now.duration_since(created).as_secs()));
        let labels = keys.iter().map(|key| format_text_cell(self.labels.get(key.as_str()).unwrap_or(&"-")));
        self.row
            .to_cells()
            .into_iter()
            .chain([format_number_cell(age), format_text_cell(self.status)])
            .chain(labels)
            .collect()
    }
}

fn get_node_status(state_node: &StateNode) -> &'static str {
    let states = [
        (state_node.is_deleting(), "Deleting"),
        (state_node.node.is_none(), "Launching"),
        (
            state_node
                .get_properties(NodeView::Current)
                .taints
                .iter()
                .any(|taint| taint.key == labels::DISRUPTED_TAINT),
            "Leaving",
        ),
        (!state_node.initialized, "Starting"),
        (!state_node.is_ready(), "NotReady"),
        (state_node.is_held(), "Held"),
        (state_node.is_cordoned(), "Cordoned"),
        (state_node.claim.as_ref().is_some_and(|claim| claim.is_true(DRIFTED)), "Drifted"),
    ];
    states.into_iter().find(|(applies, _)| *applies).map_or("Ready", |(_, status)| status)
}

fn compute_utilization(share: ResourceUsage) -> f64 {
    share.requested as f64 / share.allocatable.max(1) as f64
}

/// Formats `seconds` in the largest unit that gives a value of at least 2.
fn format_age(seconds: i64) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{unit}", seconds.max(0) / length)
}
