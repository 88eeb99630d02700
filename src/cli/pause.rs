//! `dovetail pause` and `dovetail resume`: one switch for all voluntary disruption.

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::json;

use super::input::ClusterArgs;
use super::{live, terminal};
use crate::cluster::{PAUSED, POLICY_NAMESPACE};

#[derive(clap::Args)]
pub struct Args {
    /// Why, for whoever finds the cluster paused
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub fn pause_disruption(args: Args) -> anyhow::Result<()> {
    let reason = args.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
    set_paused_annotation(&args.cluster, Some(format!("since {:.0}{reason}", jiff::Timestamp::now())))?;
    Ok(terminal::print_output(
        "Paused: no node is consolidated or replaced for drift. Drains under way finish, and new pods still get nodes.\n",
    )?)
}

pub fn resume_disruption(cluster: ClusterArgs) -> anyhow::Result<()> {
    set_paused_annotation(&cluster, None)?;
    Ok(terminal::print_output("Resumed.\n")?)
}

fn set_paused_annotation(cluster: &ClusterArgs, value: Option<String>) -> anyhow::Result<()> {
    let patch = Patch::Merge(json!({"metadata": {"annotations": {PAUSED: value}}}));
    live::block_on(async {
        let namespaces = Api::<Namespace>::all(live::connect_client(cluster).await?);
        Ok(namespaces.patch(POLICY_NAMESPACE, &PatchParams::default(), &patch).await.map(drop)?)
    })
}
