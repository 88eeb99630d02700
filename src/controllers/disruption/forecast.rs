//! Estimates what consolidation would save if only blocking pods restricted it.

use std::sync::Arc;

use jiff::Timestamp;
use tokio::task::block_in_place;
use tracing::info;

use crate::controllers::{Context, run_throttled};
use crate::{metrics, planner};

/// Limits the forecast to under half a percent of the time.
const INTERVAL_FACTOR: u32 = 200;

pub async fn run(ctx: Arc<Context>) {
    // In shadow mode users read the log output. Otherwise the forecast only updates a gauge.
    let period = ctx.timings.refresh * if ctx.settings.shadow { 1 } else { 5 };
    run_throttled(ctx.clone(), "forecast", period, INTERVAL_FACTOR, update_forecast).await;
}

async fn update_forecast(ctx: Arc<Context>) -> anyhow::Result<()> {
    let (fork, now) = (ctx.lock_state().await.snapshot.clone(), Timestamp::now());
    let provisioning = block_in_place(|| planner::plan_provisioning(&fork, now));
    let (cost, launch_count) = (provisioning.hourly_cost.after, provisioning.launch.len());
    let consolidated = block_in_place(|| planner::add_consolidation(&fork, provisioning, now));
    let saving = cost - consolidated.hourly_cost.after;
    metrics::SAVINGS_AVAILABLE.set([], saving);
    if ctx.settings.shadow && !consolidated.remove.is_empty() {
        let (remove, launch) = (consolidated.remove.len(), consolidated.launch.len() - launch_count);
        info!(remove, launch, dollars_an_hour = saving, "would consolidate");
    }
    Ok(())
}
