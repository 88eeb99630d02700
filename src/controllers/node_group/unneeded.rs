//! Taints the unneeded nodes of node groups. The taint's value is a timestamp, so the timer survives a restart.

use std::sync::Arc;

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use tokio::task::block_in_place;

use crate::api::Taint;
use crate::cluster::UNNEEDED_TAINT;
use crate::controllers::state::nodes;
use crate::controllers::{Context, run_periodically};
use crate::planner::disruption::{find_unneeded_nodes, get_unneeded_since};

pub async fn run(ctx: Arc<Context>) {
    run_periodically(ctx.clone(), "unneeded", ctx.settings.groups.scan_interval, update_unneeded_taints).await;
}

async fn update_unneeded_taints(ctx: Arc<Context>) -> anyhow::Result<()> {
    let (state, now) = (ctx.lock_state().await, Timestamp::now());
    if !state.has_planned {
        return Ok(());
    }
    let fork = state.snapshot.clone();
    drop(state);
    let unneeded_nodes = block_in_place(|| find_unneeded_nodes(&fork, now));
    let taint = &Taint {
        key: UNNEEDED_TAINT.into(),
        value: Some(now.as_second().to_string()),
        effect: "PreferNoSchedule".into(),
        ..Taint::default()
    };
    let group_nodes = fork
        .nodes()
        .filter(|state_node| state_node.group_instance.is_some() && !fork.is_marked_for_deletion(state_node));
    let changed = group_nodes
        .filter(|state_node| unneeded_nodes.contains(&state_node.id) != get_unneeded_since(state_node).is_some());
    let writes = changed.filter_map(|state_node| {
        let is_unneeded = unneeded_nodes.contains(&state_node.id);
        let edit = move |node: &mut Node| {
            nodes::remove_taint(node, UNNEEDED_TAINT);
            if is_unneeded {
                nodes::add_taint(node, taint);
            }
        };
        Some(ctx.update_object(&**state_node.node.as_ref()?, edit))
    });
    try_join_all(Vec::from_iter(writes)).await.map(drop)
}
