//! `dovetail explain`: why a pod is unschedulable, and why a node is not removed.

use anyhow::Context as _;
use jiff::Timestamp;
use serde::Serialize;

use super::input::InputArgs;
use super::terminal::{self, escape_control_chars};
use crate::cluster::format_source_title;
use crate::cluster::{Name, Snapshot};
use crate::manifests::list_pod_workloads;
use crate::planner::{self, PodOutcome};

#[derive(clap::Subcommand)]
pub enum Args {
    /// Why a pod has no node: what each NodePool turns it away for
    #[command(visible_aliases = ["pods", "po"])]
    Pod {
        /// NAME or NAMESPACE/NAME. A workload's name stands for one of its pods, a waiting one if it has any
        name: String,
        #[command(flatten)]
        input: InputArgs,
    },
    /// Why a node stays: which pod or budget holds it and until when, and what removing it would save
    #[command(visible_aliases = ["nodes", "no", "nodeclaim"])]
    Node {
        /// The name of a Node or of its NodeClaim
        name: String,
        #[command(flatten)]
        input: InputArgs,
    },
}

#[derive(Serialize)]
struct PodReport {
    pod: Name,
    /// One word, for scripts.
    outcome: &'static str,
    summary: String,
    refusals: Vec<PoolRejection>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PoolRejection {
    node_pool: Name,
    reason: String,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let output = match args {
        Args::Pod { name, input } => {
            let (loader, namespace) = input.load_snapshot(false)?;
            let report = build_pod_report(&loader.snapshot, &name, &namespace)?;
            input.common.output.render(&report, || {
                let pools = report
                    .refusals
                    .iter()
                    .map(|pool| format!("  {}: {}\n", format_source_title(&pool.node_pool), pool.reason));
                escape_control_chars(&format!("{} {}\n{}", report.pod, report.summary, pools.collect::<String>()))
            })?
        }
        Args::Node { name, input } => {
            let (loader, _) = input.load_snapshot(false)?;
            let report = super::explain_node::NodeReport::new(&loader.snapshot, &name)?;
            input.common.output.render(&report, || escape_control_chars(&report.format_text()))?
        }
    };
    Ok(terminal::print_output(&output)?)
}

fn build_pod_report(snapshot: &Snapshot, name: &str, namespace: &str) -> anyhow::Result<PodReport> {
    let pod = find_pod(snapshot, name, namespace)?;
    let explanation = planner::explain_pod(snapshot, &pod, Timestamp::now()).context("the pod is in no plan")?;
    let is_rejected = !explanation.failures.is_empty();
    let (outcome, mut summary) = match &explanation.outcome {
        PodOutcome::Running { node } => ("runs", format!("is on the node {node}.")),
        PodOutcome::Terminated => ("ended", "has finished or is being deleted, and needs no node.".into()),
        PodOutcome::Gated => ("gated", "has scheduling gates, and gets no node until they are removed.".into()),
        PodOutcome::Nominated { node } => {
            ("nominated", format!("waits while kube-scheduler makes room for it on {node}."))
        }
        PodOutcome::Daemon => ("daemon", "is tied to one node by its DaemonSet, so a new node would not help.".into()),
        PodOutcome::Fargate => ("fargate", "is bound for Fargate, which gives it a node.".into()),
        PodOutcome::Fits { node_id: state_node } => ("fits", format!("fits on {state_node}, and needs no new node.")),
        PodOutcome::Launch(launch) => {
            let offering = format!("{} {} in {}", launch.capacity_type, launch.instance_type, launch.zone);
            let others = terminal::format_count(launch.pods.len() - 1, "other pod");
            let prepaid = if launch.prepaid > 0.0 { " beside what a commitment pays" } else { "" };
            let cost = format!("${:.4} an hour{prepaid}", launch.hourly_cost);
            (
                "launch",
                format!(
                    "gets a new node from {}: {offering}, with {others}, at {cost}.",
                    format_source_title(&launch.node_pool)
                ),
            )
        }
        PodOutcome::Unschedulable(_) if is_rejected => {
            ("unschedulable", "gets no node. The nearest miss comes first:".into())
        }
        PodOutcome::Unschedulable(reason) => ("unschedulable", format!("gets no node: {reason}.")),
    };
    if is_rejected && outcome != "unschedulable" {
        summary += " These pools would turn it away:";
    }
    if let Some(node) = explanation.rejecting_nodes.first() {
        let others = terminal::format_count(explanation.rejecting_nodes.len() - 1, "other node");
        summary = format!("is refused by kube-scheduler on {node} and {others}, by a rule unknown here. It {summary}");
    }
    let refusals = explanation
        .failures
        .into_iter()
        .map(|(node_pool, message)| PoolRejection { node_pool, reason: message.to_string() });
    Ok(PodReport { pod, outcome, summary, refusals: refusals.collect() })
}

fn find_pod(snapshot: &Snapshot, name: &str, namespace: &str) -> anyhow::Result<Name> {
    // kubectl prints pods as pod/NAME.
    let (namespace, name) = name
        .split_once('/')
        .filter(|(first, _)| *first != "pod")
        .unwrap_or((namespace, name.trim_start_matches("pod/")));
    let candidates =
        snapshot.pods().filter(|pod| pod.name() == name || list_pod_workloads(pod).any(|owner| &*owner.name == name));
    let best =
        candidates.min_by_key(|pod| (pod.namespace() != namespace, pod.name() != name, pod.node.is_some(), &pod.key));
    match best {
        Some(pod) if pod.namespace() == namespace => Ok(pod.key.clone()),
        Some(pod) => anyhow::bail!("there is no pod {name} in the namespace {namespace}; did you mean {}?", pod.key),
        None => anyhow::bail!("there is no pod {name} in the namespace {namespace}"),
    }
}
