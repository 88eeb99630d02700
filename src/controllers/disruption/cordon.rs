//! Cordons nodes that await replacement, and uncordons them when they no longer do. DaemonSets tolerate the cordon.

use std::collections::HashMap;
use std::sync::Arc;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Node;

use crate::cluster::{CLOSED, Snapshot, StateNode};
use crate::controllers::Context;
use crate::controllers::state::nodes;
use crate::planner::disruption::{CandidateEvaluator, RemovalReason, should_cordon};

/// A Node and the reason to cordon it, or `None` to uncordon it.
pub type CordonChange = (Arc<Node>, Option<RemovalReason>);

/// Returns the nodes to cordon or uncordon. A cordon that Dovetail did not set is left unchanged.
pub fn compute_changes(
    snapshot: &Snapshot,
    evaluator: &CandidateEvaluator,
    overdue: &[(&StateNode, RemovalReason)],
) -> Vec<CordonChange> {
    let to_cordon =
        overdue.iter().filter(|(state_node, reason)| should_cordon(snapshot, evaluator, state_node, *reason));
    let to_cordon: HashMap<_, _> = to_cordon.map(|(state_node, reason)| (&state_node.id, *reason)).collect();
    let change = |state_node: &StateNode| {
        let (node, reason) = (state_node.node.as_ref()?, to_cordon.get(&state_node.id).copied());
        let needs_change = if reason.is_some() {
            !nodes::is_cordoned(node)
        } else {
            state_node.is_cordoned_for_replacement() && !snapshot.is_marked_for_deletion(state_node)
        };
        needs_change.then(|| (node.clone(), reason))
    };
    snapshot.nodes().filter_map(change).collect()
}

pub async fn apply_changes(ctx: &Context, changes: &[CordonChange]) -> anyhow::Result<()> {
    let writes = changes.iter().map(|(node, reason)| {
        if let Some(reason) = reason {
            ctx.events.publish_normal(
                &**node,
                "Closed",
                format!("The node takes no new pods while it waits to go: {}", reason.as_str()),
            );
        }
        ctx.update_object(&**node, move |node| match reason {
            Some(reason) => nodes::cordon_node(node, CLOSED, reason.as_str().into()),
            None => nodes::uncordon_node(node, CLOSED),
        })
    });
    try_join_all(Vec::from_iter(writes)).await.map(drop)
}
