//! Periodic tasks: refreshes prices and zonal shifts, and deletes unused launch templates and instance profiles.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use tokio::time::sleep;
use tracing::warn;

use crate::api::labels;
use crate::controllers::state::backoff::compute_backoff;
use crate::controllers::{Context, run_periodically};

const CATALOG_REFRESH_INTERVAL: Duration = Duration::from_secs(12 * 3600);
const MAX_CATALOG_RETRY_DELAY: Duration = Duration::from_secs(3600);
const SHIFT_POLL_INTERVAL: Duration = Duration::from_secs(30);
/// How long an unused launch template is kept, so that the next launch need not create it.
const TEMPLATE_IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const PROFILE_CLEANUP_INTERVAL: Duration = Duration::from_secs(1800);
const MIN_PROFILE_AGE: SignedDuration = SignedDuration::from_hours(1);

pub async fn run(ctx: Arc<Context>) {
    let templates = async |ctx: Arc<Context>| Ok(ctx.aws.delete_templates(None, TEMPLATE_IDLE_TIMEOUT).await?);
    tokio::join!(
        refresh_catalog(&ctx),
        ctx.facts.refresh_periodically(&ctx),
        run_periodically(ctx.clone(), "templates", TEMPLATE_IDLE_TIMEOUT / 2, templates),
        run_periodically(ctx.clone(), "profiles", PROFILE_CLEANUP_INTERVAL, delete_unused_profiles),
        run_periodically(
            ctx.clone(),
            "zonal_shift",
            SHIFT_POLL_INTERVAL.min(ctx.timings.refresh),
            refresh_zonal_shifts
        ),
    );
}

/// Also runs on a standby. A failed read is retried with exponential backoff, starting at the timing `refresh`.
async fn refresh_catalog(ctx: &Context) {
    let mut failure_count = u32::from(ctx.aws.account.has_stale_prices());
    loop {
        let retry_delay = failure_count
            .checked_sub(1)
            .map(|retries| compute_backoff(ctx.timings.refresh, retries, MAX_CATALOG_RETRY_DELAY));
        sleep(retry_delay.unwrap_or(CATALOG_REFRESH_INTERVAL)).await;
        let outcome = ctx.aws.refresh_catalog().await;
        failure_count = if outcome.is_err() || ctx.aws.account.has_stale_prices() { failure_count + 1 } else { 0 };
        match outcome {
            Ok(catalog) => ctx.lock_state().await.snapshot.set_catalog(catalog),
            Err(error) => warn!("keeping the instance types and prices that are known: {error}"),
        }
    }
}

async fn delete_unused_profiles(ctx: Arc<Context>) -> anyhow::Result<()> {
    let listed = match ctx.aws.settings.isolated_vpc {
        true => return Ok(()),
        false => ctx
            .aws
            .list_profiles(None)
            .await
            .or_else(|error| if error.is_access_denied() { Ok(Vec::new()) } else { Err(error) })?,
    };
    let state = ctx.lock_state().await;
    let statuses = state.classes.values().map(|class| &class.status);
    let statuses = statuses.chain(state.auto_classes.values().map(|class| &class.status)).flatten();
    let claim_profiles = state.claims.values().filter_map(|claim| claim.get_annotation(labels::INSTANCE_PROFILE_NAME));
    let used: HashSet<_> = statuses
        .filter_map(|status| status.instance_profile.as_deref())
        .chain(claim_profiles)
        .map(String::from)
        .collect();
    // An orphaned node may still run with a profile that no claim names.
    let has_orphans = state.snapshot.nodes().any(|node| node.has_lost_owner());
    drop(state);
    for (name, created) in listed {
        if !has_orphans && !used.contains(&name) && Timestamp::now().duration_since(created) > MIN_PROFILE_AGE {
            ctx.aws.delete_profile(&name).await?;
        }
    }
    Ok(())
}

async fn refresh_zonal_shifts(ctx: Arc<Context>) -> anyhow::Result<()> {
    if !ctx.aws.settings.enable_zonal_shift {
        return Ok(());
    }
    let before = ctx.aws.shifted_zones();
    ctx.aws.refresh_zonal_shifts().await?;
    let (after, state) = (ctx.aws.shifted_zones(), ctx.lock_state().await);
    for pool in state.pools.values() {
        for zone in after.iter().filter(|zone| !before.contains(zone)) {
            ctx.events.publish_warning(
                &**pool,
                "ZonalShiftActive",
                format!("Nothing is launched or terminated in {zone}"),
            );
        }
        for zone in before.iter().filter(|zone| !after.contains(zone)) {
            ctx.events.publish_normal(&**pool, "ZonalShiftCleared", format!("The shift away from {zone} has ended"));
        }
    }
    Ok(())
}
