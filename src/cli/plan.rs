//! `dovetail plan`: what Dovetail would do, without doing it.

use std::collections::BTreeSet;
use std::time::Instant;

use jiff::Timestamp;
use serde::Serialize;

use super::input::InputArgs;
use super::nodes::{HEADINGS, NodeRow, Usage};
use super::terminal::{self, Format, format_cost, format_count, format_table, format_text_cell};
use crate::cluster::Snapshot;
use crate::planner::{self, Plan};

/// A longer table is truncated unless the output format is `wide`.
const MAX_ROWS: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    /// Also repack the running nodes, and show where that would end once every timer and budget allowed it
    #[arg(long)]
    consolidate: bool,
    /// Show what emptying this node group into pools would save, and which pods would lose their protection
    #[arg(long, value_name = "NAME", conflicts_with = "consolidate")]
    retire: Vec<String>,
    #[command(flatten)]
    input: InputArgs,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PlanReport<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
    planning_seconds: f64,
    assumptions: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    exposed: &'a [planner::UnprotectedPod],
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let (mut loader, _) = args.input.load_snapshot(true)?;
    let retired = super::groups::read_node_groups(&args.retire)?;
    let sources = Vec::from_iter(retired.iter().map(|group| crate::cluster::format_group_source(&group.name)));
    retired.into_iter().for_each(|group| super::groups::add_node_group(&mut loader.snapshot, group));
    let (snapshot, format, started) = (&loader.snapshot, args.input.common.output, Instant::now());
    let (mut plan, exposed) = match args.consolidate {
        _ if !sources.is_empty() => planner::plan_retirement(snapshot, &sources, Timestamp::now()),
        true => (planner::plan_consolidation(snapshot, Timestamp::now()), Vec::new()),
        false => (planner::plan_provisioning(snapshot, Timestamp::now()), Vec::new()),
    };
    let planning_seconds = (loader.apply_duration + started.elapsed()).as_secs_f64();
    plan.unschedulable
        .retain(|rejected| !args.input.files.is_empty() || args.input.common.matches_namespace(&rejected.pod));
    let is_estimated =
        |name: &&str| snapshot.catalog().get(name).is_some_and(|instance_type| instance_type.facts.price_estimated);
    let estimated =
        BTreeSet::from_iter(plan.launch.iter().map(|launch| launch.instance_type.as_str()).filter(is_estimated));
    if !estimated.is_empty() {
        let note = format!(
            "The catalogue has no price for {}; it is estimated from similar types.",
            Vec::from_iter(estimated).join(", ")
        );
        eprintln!("{}", terminal::escape_control_chars(&note));
        loader.notes.push(note);
    }
    let report = PlanReport { plan: &plan, planning_seconds, assumptions: &loader.notes, exposed: &exposed };
    terminal::print_output(&format.render(&report, || format_plan(&report, snapshot, &args))?)?;
    // Dropping a large snapshot would take as long as planning did.
    std::mem::forget(loader);
    Ok(())
}

fn format_plan(PlanReport { plan, exposed, .. }: &PlanReport, snapshot: &Snapshot, args: &Args) -> String {
    let wide = args.input.common.output == Format::Wide;
    let mut parts = Vec::new();
    if !plan.launch.is_empty() {
        let rows: Vec<_> = plan.launch.iter().map(NodeRow::from_launch).collect();
        let pods = format_count(Usage::from_rows(&rows).pods, "pod");
        parts.push(format!(
            "Launch {} for {pods}:\n{}",
            format_count(rows.len(), "node"),
            format_node_table(&rows, wide)
        ));
    }
    if !plan.remove.is_empty() {
        let rows: Vec<_> =
            plan.remove.iter().filter_map(|id| Some(NodeRow::from_node(snapshot, snapshot.get_node(id)?))).collect();
        let pods = format_count(Usage::from_rows(&rows).pods, "pod");
        parts.push(format!(
            "Remove {}, evicting {pods}:\n{}",
            format_count(rows.len(), "node"),
            format_node_table(&rows, wide)
        ));
    }
    if !plan.place.is_empty() {
        let pods = format_count(plan.place.iter().map(|placement| placement.pods.len()).sum(), "pod");
        parts.push(format!("Place {pods} on {} already there.\n", format_count(plan.place.len(), "node")));
    }
    if !plan.unschedulable.is_empty() {
        parts.push(terminal::format_unschedulable(&plan.unschedulable, wide));
    }
    if !exposed.is_empty() {
        let lines = exposed
            .iter()
            .map(|exposed| terminal::escape_control_chars(&format!("  {} {}\n", exposed.pod, exposed.protection)));
        let pods = format_count(exposed.len(), "pod");
        parts.push(format!(
            "A pool would evict {pods} that Cluster Autoscaler protects:\n{}",
            lines.collect::<String>()
        ));
    }
    if parts.is_empty() {
        parts.push(describe_empty_plan(snapshot, args).into());
    }
    let (before, after) = (plan.hourly_cost.before, plan.hourly_cost.after);
    let change = match before > 0.0 && before != after {
        true => format!(" (now {}; {:+.1}%)", format_cost(before), (after / before - 1.0) * 100.0),
        false => String::new(),
    };
    let commitment_value: f64 = snapshot
        .policy()
        .commitments
        .iter()
        .map(|commitment| commitment.compute_hourly_value(snapshot.catalog()))
        .sum();
    let used = plan.hourly_cost.prepaid;
    let prepaid = if commitment_value > 0.0 {
        format!(
            "That is beyond the commitments, of whose ${commitment_value:.2} an hour at list prices ${used:.2} is used.\n"
        )
    } else {
        String::new()
    };
    format!("{}\nCost: {}{change}\n{prepaid}", parts.join("\n"), format_cost(after))
}

fn format_node_table(rows: &[NodeRow], wide: bool) -> String {
    let (shown, hidden) = rows.split_at(if wide { rows.len() } else { rows.len().min(MAX_ROWS) });
    let total = ["total", "", "", "", ""].map(format_text_cell).into_iter().chain(Usage::from_rows(rows).to_cells());
    let table =
        format_table(&HEADINGS, shown.iter().map(NodeRow::to_cells).chain((rows.len() > 1).then(|| total.collect())));
    match hidden.len() {
        0 => table,
        hidden_count => format!("{table}The total includes {hidden_count} more, which -o wide shows.\n"),
    }
}

fn describe_empty_plan(snapshot: &Snapshot, args: &Args) -> &'static str {
    match (snapshot.pods().next(), snapshot.nodes().next()) {
        (None, None) if !args.input.files.is_empty() => {
            "Nothing to do: found no Pod, Deployment, StatefulSet or Job.\n"
        }
        (_, Some(_)) if args.consolidate => "Nothing to do. `dovetail explain node NAME` says why a node stays.\n",
        (_, Some(_)) => "Nothing to do: no pod is waiting. --consolidate looks for savings.\n",
        (_, None) => "Nothing to do: no pod is waiting.\n",
    }
}
