//! Drains a group's node that a disruption command has selected, and removes exactly its instance. Until then the
//! removal can be aborted.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tracing::info;

use super::status;
use crate::catalog::GroupInstance;
use crate::cluster::{Name, NodeId, REMOVING, parse_group_name};
use crate::controllers::actions::drain::{self, Drain};
use crate::controllers::state::group_state::NodeGroupState;
use crate::controllers::state::nodes;
use crate::controllers::{Change, Context, Kind, RequeueAfter, State, get_time_until, run_controller};
use crate::metrics;
use crate::planner::disruption::RemovalReason;

/// Node annotation: the time just before its instance's termination was requested.
const TERMINATION_REQUESTED: &str = "dovetail.sh/termination-requested";
const DELAY_DELETION_PREFIX: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/";

/// By node name: how many pods its drain still waits for, and when it last made progress.
type DrainProgressByNode = Mutex<HashMap<String, (usize, Timestamp)>>;

pub async fn run(ctx: Arc<Context>) {
    let keys = |state: &State, change: &Change| {
        let name = if change.kind == Kind::Node { Some(change.key) } else { change.node };
        let is_marked =
            |name: &&str| state.nodes.get(*name).is_some_and(|node| node.annotations().contains_key(REMOVING));
        Vec::from_iter(name.filter(is_marked).map(String::from))
    };
    let drains = Arc::new(DrainProgressByNode::default());
    run_controller(ctx, "remove", keys, move |ctx, name| {
        let drains = drains.clone();
        async move {
            let requeue_after = reconcile_removal(&ctx, &name, &drains).await?;
            drains
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .retain(|other, _| requeue_after.is_some() || *other != name);
            Ok(requeue_after)
        }
    })
    .await;
}

async fn reconcile_removal(ctx: &Context, name: &str, drains: &DrainProgressByNode) -> anyhow::Result<RequeueAfter> {
    let state = ctx.lock_state().await;
    let Some(state_node) = state.snapshot.get_node(&NodeId::Node(name.into())) else { return Ok(None) };
    let Some((node, group_instance)) = state_node.node.clone().map(|node| (node, state_node.group_instance.clone()))
    else {
        return Ok(None);
    };
    let Some(removal_reason) = node.annotations().get(REMOVING) else { return Ok(None) };
    let is_ambiguous = state.list_nodes_by_provider_id(nodes::get_provider_id(&node).unwrap_or_default()).count() != 1;
    drop(state);
    let source = match &group_instance {
        // The cloud controller manager deletes the Node of a terminated instance.
        Some(group_instance) if group_instance.is_terminating => return Ok(None),
        None if node.annotations().contains_key(TERMINATION_REQUESTED) => return Ok(None),
        None => return abort_removal(ctx, &node, "it is in no group that Dovetail scales").await,
        Some(_) if is_ambiguous => return abort_removal(ctx, &node, "another Node names its instance").await,
        Some(group_instance) => &group_instance.source,
    };

    ctx.update_object(&*node, |node| nodes::add_taint(node, &nodes::build_disrupted_taint())).await?;
    let drain = Drain { node: name, deadline: None, voluntary_reason: Some(removal_reason) };
    let mut progress = drain.drain_pods(ctx).await?;
    if progress.remaining_count == 0 {
        progress = drain.confirm_drained(ctx).await?;
    }
    let (state, now, settings) = (ctx.lock_state().await, Timestamp::now(), &ctx.settings.groups);
    let is_stopping = state
        .snapshot
        .list_pods_by_node_name(name)
        .any(|pod| pod.deleted.is_some() && drain::must_wait_for_pod(pod, now));
    let volume_count = drain::count_attached_volumes(&state, name, now);
    drop(state);
    let stalled_for = {
        let mut drains = drains.lock().unwrap_or_else(PoisonError::into_inner);
        let last = drains.entry(name.into()).or_insert((progress.remaining_count, now));
        if last.0 != progress.remaining_count || is_stopping {
            *last = (progress.remaining_count, now);
        }
        get_time_until(now, last.1)
    };
    if progress.remaining_count + volume_count > 0 {
        if stalled_for > settings.max_pod_eviction_time {
            let reason = progress.eviction_error.unwrap_or_else(|| "its pods or volumes did not leave in time".into());
            return abort_removal(ctx, &node, &reason).await;
        }
        return Ok(progress.back_off_and_requeue(&ctx.timings, stalled_for).await);
    }
    let is_delayed = node.annotations().keys().any(|key| key.starts_with(DELAY_DELETION_PREFIX));
    let min_delay = if is_delayed { settings.node_deletion_delay_timeout } else { ctx.timings.drain_minimum };
    match min_delay.checked_sub(stalled_for) {
        Some(remaining) if !remaining.is_zero() => Ok(Some(remaining)),
        _ => terminate_node(ctx, &node, source, removal_reason).await,
    }
}

async fn terminate_node(
    ctx: &Context,
    node: &Node,
    source: &Name,
    removal_reason: &str,
) -> anyhow::Result<RequeueAfter> {
    let (name, now, poll_interval) =
        (parse_group_name(source).unwrap_or_default(), Timestamp::now(), ctx.timings.termination_poll);
    // A request whose response was lost shows in the group only after a delay, and a retry could decrease the size
    // again.
    let requested = |node: &Node| node.annotations().get(TERMINATION_REQUESTED)?.parse::<Timestamp>().ok();
    let Some(node) = ctx.get_uncached(node).await?.filter(|node| node.annotations().contains_key(REMOVING)) else {
        return Ok(None);
    };
    if requested(&node).is_some_and(|requested_at| now < requested_at + ctx.timings.aws_lag) {
        return Ok(Some(poll_interval));
    }
    let _guard = ctx.groups.resize_lock.lock().await;
    let groups = ctx.aws.account.find_node_groups(name, &ctx.settings.groups.selection).await?;
    let Some(group) = groups.iter().find(|group| group.name == name) else { return Ok(Some(poll_interval)) };
    let is_node_instance = |instance: &&GroupInstance| {
        nodes::get_provider_id(&node) == Some(&instance.to_provider_id()) && !instance.is_terminating
    };
    let Some(instance) = group.instances.iter().find(is_node_instance) else { return Ok(Some(poll_interval)) };
    if group.is_updating || group.count_removable_instances() == 0 {
        return abort_removal(ctx, &node, "its group is updating, or at its minimum size").await;
    }
    ctx.update_object(&node, |node| {
        drop(node.annotations_mut().insert(TERMINATION_REQUESTED.into(), Timestamp::now().to_string()))
    })
    .await?;
    remove_instance(
        ctx,
        source,
        instance,
        if removal_reason == RemovalReason::Retired.as_str() { "retired" } else { "underutilized" },
    )
    .await?;
    ctx.events.publish_normal(
        &status::build_config_map(ctx),
        "ScaleDown",
        format!("{} has left {name}", node.name_any()),
    );
    Ok(Some(poll_interval))
}

/// Removes `instance`, which never registered. The caller must have locked `resize_lock` and just read the group.
pub(super) async fn remove_unregistered(ctx: &Context, source: &Name, instance: &GroupInstance) -> anyhow::Result<()> {
    let mut state = ctx.lock_state().await;
    let is_registered = state.list_nodes_by_provider_id(&instance.to_provider_id()).next().is_some();
    if is_registered
        || !state
            .groups
            .get_mut(source)
            .is_some_and(|group_state| group_state.reset_registration_timeout(&instance.id, Timestamp::now()))
    {
        return Ok(());
    }
    drop(state);
    ctx.events.publish_warning(
        &status::build_config_map(ctx),
        "DeleteUnregistered",
        format!("{} never joined, and is removed", instance.id),
    );
    remove_instance(ctx, source, instance, "unregistered").await
}

async fn remove_instance(ctx: &Context, source: &Name, instance: &GroupInstance, reason: &str) -> anyhow::Result<()> {
    ctx.lock_state().await.groups.entry(source.clone()).and_modify(NodeGroupState::record_size_decrease);
    ctx.aws.account.remove_from_group(&instance.id).await?;
    info!(instance = instance.id, group = parse_group_name(source), reason, "removed an instance from its group");
    metrics::GROUP_NODES_REMOVED.inc([reason]);
    let mut state = ctx.lock_state().await;
    if let Some(group_state) = state.groups.get_mut(source) {
        group_state.record_removal(&instance.id);
        group_state.delay_scale_down(ctx.settings.groups.scale_down_delay_after_delete);
    }
    crate::controllers::state::node_groups::sync_snapshot(&mut state, &ctx.settings.groups);
    Ok(())
}

/// Aborts the removal of `node`. The disruption controller's cleanup then removes the taints.
async fn abort_removal(ctx: &Context, node: &Node, reason: &str) -> anyhow::Result<RequeueAfter> {
    ctx.events.publish_warning(node, "ScaleDownFailed", format!("The node stays: {reason}"));
    let mut state = ctx.lock_state().await;
    let source = state
        .snapshot
        .get_node(&NodeId::Node(node.name_any().into()))
        .and_then(|state_node| state_node.get_source_name())
        .map(Name::from);
    if let Some(group_state) = source.and_then(|source| state.groups.get_mut(&source)) {
        group_state.delay_scale_down(ctx.settings.groups.scale_down_delay_after_failure);
    }
    drop(state);
    ctx.update_object(node, |node| {
        node.annotations_mut().retain(|key, _| key != REMOVING && key != TERMINATION_REQUESTED)
    })
    .await?;
    Ok(None)
}
