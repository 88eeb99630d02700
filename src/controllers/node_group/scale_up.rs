//! Polls the node groups, scales them up as plans require, and backs off a group that cannot launch.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use kube::ResourceExt;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{debug, info, warn};

use super::priorities::Priorities;
use super::status;
use crate::catalog::NodeGroup;
use crate::cluster::{Expander, Name, StateNode, format_group_source};
use crate::controllers::actions::hold;
use crate::controllers::runtime::work_queue::{log_reconcile_error, run_reconcile};
use crate::controllers::state::group_state::NodeGroupState;
use crate::controllers::state::node_groups::sync_snapshot;
use crate::controllers::state::nodes;
use crate::controllers::{Context, Kind};
use crate::{aws, metrics};

/// The first interval between reads while an instance is awaited. It doubles with each read, up to the scan interval,
/// because everything in the account shares Auto Scaling's low rate limit.
const FIRST_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Batches the events of nodes that start at the same time.
const BATCH_DELAY: Duration = Duration::from_millis(20);

/// Must run before the first plan, which would otherwise provision again for pods that a group is already scaling up
/// for.
pub async fn load_initial_groups(ctx: &Context) -> Result<(), aws::Error> {
    let priorities = read_priorities(ctx).await.unwrap_or_default();
    aws::retry_transient(|| refresh_groups(ctx, &priorities)).await?;
    let state = ctx.lock_state().await;
    match state.groups.len() {
        0 => warn!("no Auto Scaling group matches --nodes or --node-group-auto-discovery"),
        _ => {
            info!(groups = ?Vec::from_iter(state.groups.values().map(|group_state| &group_state.group.name)), "found node groups")
        }
    }
    Ok(())
}

/// A standby only reads.
pub async fn run(ctx: Arc<Context>) {
    let (settings, listener) = (&ctx.settings.groups, ctx.clone());
    ctx.lock_state().await.add_listener(move |state, change| {
        if change.kind == Kind::Node && !change.key.is_empty() && state.groups.values().any(NodeGroupState::is_changing)
        {
            listener.groups.changed.notify_one();
        }
    });
    let (mut next_read, mut cached_priorities) = (Instant::now(), (Instant::now(), Priorities::default()));
    let (mut held, mut has_failed, mut poll_interval) = (BTreeSet::new(), false, FIRST_POLL_INTERVAL);
    loop {
        timeout_at(next_read, ctx.groups.changed.notified()).await.ok();
        let needs_scale_up = !has_failed
            && ctx.lock_state().await.groups.values().any(|group_state| group_state.count_unrequested() > 0);
        if needs_scale_up || next_read <= Instant::now() {
            if cached_priorities.0 <= Instant::now() {
                cached_priorities = (
                    Instant::now() + settings.scan_interval,
                    read_priorities(&ctx).await.unwrap_or(cached_priorities.1),
                );
            }
            has_failed = run_reconcile("groups", "", reconcile_groups(&ctx, &cached_priorities.1)).await.is_err();
            let has_vacant_slots = ctx.lock_state().await.groups.values().any(NodeGroupState::has_vacant_slots);
            poll_interval = if needs_scale_up || !has_vacant_slots { FIRST_POLL_INTERVAL } else { poll_interval * 2 }
                .min(settings.scan_interval);
            next_read = Instant::now() + if has_vacant_slots { poll_interval } else { settings.scan_interval };
        }
        sync_snapshot(&mut *ctx.lock_state().await, settings);
        hold_new_nodes(&ctx, &mut held).await;
        sleep(BATCH_DELAY).await;
    }
}

async fn read_priorities(ctx: &Context) -> Option<Priorities> {
    let is_used = ctx.settings.groups.rules.expander.contains(&Expander::Priority);
    let outcome = if is_used { Priorities::read_config_map(ctx).await } else { return None };
    outcome.inspect_err(|error| log_reconcile_error("groups", "", error)).ok()
}

async fn refresh_groups(ctx: &Context, priorities: &Priorities) -> Result<(), aws::Error> {
    let listed = ctx.aws.account.list_node_groups(&ctx.settings.groups.selection, ctx.timings.refresh).await?;
    let (mut state, now) = (ctx.lock_state().await, Timestamp::now());
    let catalog = state.snapshot.catalog();
    let zones = BTreeSet::from_iter(listed.iter().flat_map(|group| group.template.zones.iter().cloned()));
    if ctx.aws.catalog().zones.is_empty() && zones.iter().any(|zone| catalog.find_zone_index(zone).is_none()) {
        let relocated = catalog.with_zones(&catalog.region, &zones);
        state.snapshot.set_catalog(relocated.into());
    }
    let mut previous = std::mem::take(&mut state.groups);
    for mut group in listed {
        let source = format_group_source(&group.name);
        let mut group_state = previous.remove(&source).unwrap_or_default();
        for tag in group.invalid_tags.iter().filter(|tag| !group_state.group.invalid_tags.contains(tag)) {
            warn!(group = ?group.name, ?tag, "passing over a tag that cannot be read");
        }
        group.priority = priorities.get_priority(&group.name);
        group_state.update_from_aws(group, now);
        state.groups.insert(source, group_state);
    }
    // One response that omits a group does not prove that it was deleted, and its pods would be provisioned for again.
    previous.retain(|_, group_state| now < *group_state.unlisted_since.get_or_insert(now) + ctx.timings.aws_lag);
    state.groups.append(&mut previous);
    // The first sync provides the group's predicted node, and the second compares its nodes with that prediction.
    (0..2).for_each(|_| sync_snapshot(&mut state, &ctx.settings.groups));
    Ok(())
}

async fn reconcile_groups(ctx: &Context, priorities: &Priorities) -> anyhow::Result<()> {
    let _guard = ctx.groups.resize_lock.lock().await;
    refresh_groups(ctx, priorities).await?;
    if ctx.write_guard.check_allowed().is_err() {
        return Ok(());
    }
    let is_listed =
        |(source, group_state): (&Name, &NodeGroupState)| group_state.unlisted_since.is_none().then(|| source.clone());
    let sources = Vec::from_iter(ctx.lock_state().await.groups.iter().filter_map(is_listed));
    // AWS has no compare-and-swap for the desired size, so the write directly follows the read.
    let scaled = join_all(sources.iter().map(|source| scale_up_group(ctx, source))).await;
    let checked = join_all(sources.iter().map(|source| check_launches(ctx, source))).await;
    scaled.into_iter().chain(checked).collect()
}

async fn scale_up_group(ctx: &Context, source: &Name) -> anyhow::Result<()> {
    let settings = &ctx.settings.groups;
    let (group, token, slot_count, target_size) = {
        let group_state = &ctx.lock_state().await.groups[source];
        let min_size =
            if settings.enforce_node_group_min_size { group_state.group.min.min(group_state.group.max) } else { 0 };
        (
            group_state.group.clone(),
            group_state.get_scale_up_token(),
            group_state.count_unrequested(),
            group_state.compute_target_size().max(min_size),
        )
    };
    let (name, before) = (&group.name, group.desired);
    if target_size > before {
        match increase_size(ctx, &group, target_size, token).await {
            Err(error) if error.is_transient() || ctx.write_guard.check_allowed().is_err() => return Err(error.into()),
            Err(error) => return back_off_group(ctx, source, "FailedToScaleUpGroup", error.to_string()).await,
            Ok(()) => info!(group = name, before, desired = target_size, "grew a group"),
        }
        metrics::GROUP_NODES_ADDED.add([], (target_size - before) as usize);
        ctx.events.publish_normal(
            &status::build_config_map(ctx),
            "ScaledUpGroup",
            format!("{name} grows from {before} to {target_size}"),
        );
    }
    if let Some(group_state) =
        ctx.lock_state().await.groups.get_mut(source).filter(|_| slot_count > 0 || target_size > before)
    {
        group_state.record_scale_up(slot_count, target_size, Timestamp::now());
        group_state.delay_scale_down(settings.scale_down_delay_after_add);
    }
    Ok(())
}

/// Increments the size where AWS allows that, which preserves another writer's increase. Otherwise sets it to
/// `desired`.
async fn increase_size(
    ctx: &Context,
    group: &NodeGroup,
    desired: i64,
    token: Option<String>,
) -> Result<(), aws::Error> {
    let account = &ctx.aws.account;
    if let Some(token) = token {
        let Err(error) = account.add_to_group(group, desired - group.desired, &token).await else { return Ok(()) };
        // The retries of a transient error take seconds, in which the size that `desired` is based on may change.
        if error.is_transient() && account.get_desired_size(&group.name).await? != Some(group.desired) {
            return Err(error);
        }
        debug!(group = group.name, "setting the size instead: {error}");
    }
    account.resize_group(&group.name, desired).await
}

async fn check_launches(ctx: &Context, source: &Name) -> anyhow::Result<()> {
    let (now, provision_timeout) = (Timestamp::now(), ctx.settings.groups.max_node_provision_time);
    let (group, requested_at, timed_out) = {
        let group_state = &ctx.lock_state().await.groups[source];
        let timed_out = group_state
            .list_unregistered()
            .find(|(_, since)| now > *since + provision_timeout)
            .map(|(instance, _)| instance.clone());
        (group_state.group.clone(), group_state.get_oldest_request_time(), timed_out)
    };
    if let Some(since) = requested_at {
        if let Some(message) = ctx.aws.account.find_launch_failure(&group.name, since).await? {
            return back_off_group(ctx, source, "FailedToScaleUpGroup", message).await;
        }
        if now > since + provision_timeout {
            return back_off_group(
                ctx,
                source,
                "ScaleUpTimedOut",
                format!("it launched nothing for {provision_timeout:?}"),
            )
            .await;
        }
    }
    if let Some(instance) = timed_out {
        if ctx.lock_state().await.groups[source].get_backoff_reason(now).is_none() {
            back_off_group(
                ctx,
                source,
                "ScaleUpTimedOut",
                format!("{} did not join within {provision_timeout:?}", instance.id),
            )
            .await?;
        }
        if group.count_removable_instances() > 0 && !group.is_updating {
            super::scale_down::remove_unregistered(ctx, source, &instance).await?;
        }
    }
    Ok(())
}

async fn back_off_group(ctx: &Context, source: &Name, reason: &'static str, message: String) -> anyhow::Result<()> {
    let name = crate::cluster::parse_group_name(source).unwrap_or_default();
    warn!(group = name, "backing off: {message}");
    metrics::GROUP_FAILURES.inc([if reason == "ScaleUpTimedOut" { "timeout" } else { "cloudProviderError" }]);
    ctx.events.publish_warning(
        &status::build_config_map(ctx),
        reason,
        format!("{name} is passed over for a while: {message}"),
    );
    if let Some(group_state) = ctx.lock_state().await.groups.get_mut(source) {
        group_state.start_backoff(message, &ctx.settings.groups, Timestamp::now());
    }
    sync_snapshot(&mut *ctx.lock_state().await, &ctx.settings.groups);

    // AWS chooses which instances a lower size terminates, so the size is reverted only if the group has no live
    // instance.
    let latest = ctx.aws.account.find_node_groups(name, &ctx.settings.groups.selection).await?;
    if let Some(group) =
        latest.iter().find(|group| group.name == name && group.count_live_instances() == 0 && group.desired > group.min)
    {
        ctx.lock_state().await.groups.entry(source.clone()).and_modify(NodeGroupState::record_size_decrease);
        ctx.aws.account.resize_group(name, group.min).await?;
    }
    Ok(())
}

/// A group's node has no startup taint for Dovetail, so it is held only if it is observed before it is Ready.
async fn hold_new_nodes(ctx: &Context, held: &mut BTreeSet<String>) {
    let new_nodes: Vec<_> = {
        let state = ctx.lock_state().await;
        let starting = state.groups.keys().flat_map(|source| state.snapshot.list_group_nodes(source));
        let starting = starting.filter(|state_node: &&StateNode| {
            !state_node.initialized && !state_node.is_ready() && ctx.write_guard.is_leader()
        });
        held.retain(|name| state.nodes.contains_key(name));
        starting.filter_map(|state_node| state_node.node.clone()).filter(|node| held.insert(node.name_any())).collect()
    };
    let hold = async |node: &Arc<k8s_openapi::api::core::v1::Node>| {
        let Some(deadline) = hold::compute_deadline(ctx, &node.name_any()).await else { return };
        let result = ctx
            .update_object(&**node, |node| {
                if !nodes::is_ready(node) {
                    hold::begin_hold(node, deadline)
                }
            })
            .await;
        result.map(drop).unwrap_or_else(|error| log_reconcile_error("groups", &node.name_any(), &error));
    };
    join_all(Vec::from_iter(new_nodes.iter().map(hold))).await;
}
