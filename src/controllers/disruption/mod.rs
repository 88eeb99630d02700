//! Voluntary disruption: selects commands, executes them, and cleans up after them. See `docs/disruption.md`.

mod cleanup;
mod cordon;
mod execute;
pub mod forecast;
pub mod pod_events;
mod selection;
mod surge;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::runtime::work_queue::run_reconcile;
use super::{Context, Kind};
use crate::cluster::NodeId;

const MIN_INTERVAL: Duration = Duration::from_millis(500);
/// The loop sleeps this many times as long as an iteration took, which bounds the time spent searching for commands.
const INTERVAL_FACTOR: u32 = 10;
/// The same factor for consolidation of an unchanged cluster, where only a timer can make a node removable.
const IDLE_INTERVAL_FACTOR: u32 = 1000;

/// When the cluster changed since the last consolidation search.
#[derive(Clone, Copy)]
struct ChangeWindow {
    first_change: Instant,
    last_pod_change: Instant,
}

pub async fn run(ctx: Arc<Context>) {
    let window =
        Arc::new(Mutex::new(Some(ChangeWindow { first_change: Instant::now(), last_pod_change: Instant::now() })));
    let (listener, quiet_period) = (window.clone(), ctx.timings.quiet);
    ctx.lock_state().await.add_listener(move |_, change| {
        if !matches!(change.kind, Kind::Node | Kind::Attachment | Kind::CsiNode) {
            let (mut window, now) = (listener.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
            let window = window.get_or_insert(ChangeWindow {
                first_change: now,
                last_pod_change: now.checked_sub(quiet_period).unwrap_or(now),
            });
            window.last_pod_change = if change.kind == Kind::Pod { now } else { window.last_pod_change };
        }
    });
    let mut commands = JoinSet::<Vec<NodeId>>::new();
    let (mut retry_after, mut next_search) = (HashMap::new(), Instant::now() + quiet_period * 6);
    loop {
        ctx.write_guard.wait_until_allowed().await;
        let started = Instant::now();
        while let Some(ended) = commands.try_join_next() {
            retry_after.extend(ended.into_iter().flatten().map(|node| (node, started + ctx.timings.move_retry)));
        }
        ctx.lock_state().await.expire_placeholders();
        retry_after.retain(|_, until| *until > started);
        // Consolidating a cluster that is still changing would optimize for a load that is about to differ.
        let is_settled = |window: &mut ChangeWindow| {
            started > window.last_pod_change + quiet_period || started > window.first_change + quiet_period * 3
        };
        let settled = window.lock().unwrap_or_else(PoisonError::into_inner).take_if(is_settled);
        let with_consolidation = settled.is_some() || started > next_search;
        run_reconcile("disrupt", "", cleanup::clean_up_commands(&ctx)).await.ok();
        let selected =
            run_reconcile("disrupt", "", selection::select_commands(&ctx, with_consolidation, &mut retry_after)).await;
        for (reason, command) in selected.into_iter().flatten() {
            if let Some(running) = execute::start_command(&mut *ctx.lock_state().await, &ctx, reason, command) {
                commands.spawn(running.execute_command(ctx.clone()));
            }
        }
        if with_consolidation {
            next_search =
                started + (started.elapsed() * IDLE_INTERVAL_FACTOR).clamp(quiet_period * 6, quiet_period * 30);
        }
        sleep((started.elapsed() * INTERVAL_FACTOR).clamp(MIN_INTERVAL, MIN_INTERVAL.max(quiet_period))).await;
    }
}
