//! Hands a node group's node over to the reconciler that drains and removes it.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::api::Taint;
use crate::cluster::REMOVING;
use crate::controllers::Context;
use crate::controllers::options::node_groups::DELETING_TAINT;
use crate::controllers::state::nodes;
use crate::planner::disruption::RemovalReason;

/// Annotates and taints `node`, so that `node_group::scale_down` removes it.
pub async fn mark_for_removal(ctx: &Context, node: &Node, removal_reason: RemovalReason) -> anyhow::Result<()> {
    let value = Some(Timestamp::now().as_second().to_string());
    let taint = Taint { key: DELETING_TAINT.into(), value, effect: "NoSchedule".into(), ..Taint::default() };
    let mark = |node: &mut Node| {
        node.annotations_mut().insert(REMOVING.into(), removal_reason.as_str().into());
        nodes::add_taint(node, &taint);
    };
    ctx.events.publish_normal(
        node,
        "ScaleDown",
        format!("The node is drained and removed from its group: {}", removal_reason.as_str()),
    );
    ctx.update_object(node, mark).await.map(drop)
}
