//! `/metrics`. Gauges are computed from the state at each request, so an object's series disappear with it.

mod aggregates;
pub mod health;
mod lifetimes;
mod objects;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;
use jiff::Timestamp;
pub use lifetimes::run;

use super::Context;
use crate::metrics::ScrapeRegistry;

pub fn build_routes(ctx: Arc<Context>) -> Router {
    let handler = async move || match render_metrics(ctx).await {
        Ok(text) => Ok(([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)),
        Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, error.to_string())),
    };
    Router::new().route("/metrics", get(handler))
}

async fn render_metrics(ctx: Arc<Context>) -> anyhow::Result<String> {
    let (mut scrape, now) = (ScrapeRegistry::default(), Timestamp::now());
    let (synced, is_leader) = (ctx.synced.load(Ordering::Relaxed), ctx.write_guard.is_leader());
    for name in ["karpenter_build_info", "dovetail_build_info"] {
        scrape
            .register_gauge(name, "The version of Dovetail that runs", &["version"])
            .add(&[env!("CARGO_PKG_VERSION")], 1.0);
    }
    let tasks = tokio::runtime::Handle::current().metrics().num_alive_tasks();
    scrape.register_gauge("dovetail_tasks", "Tasks that are alive in this process", &[]).add(&[], tasks as f64);
    let leadership = scrape.register_gauge("leader_election_master_status", "Whether this replica acts", &["name"]);
    leadership.add(&[ctx.settings.get_lease_name()], is_leader.into());
    scrape
        .register_gauge("karpenter_cluster_state_synced", "Whether the cluster has been read", &[])
        .add(&[], synced.into());
    // A standby's series would be added to the leader's by every query that sums.
    if !(synced && is_leader) {
        return Ok(scrape.encode()?);
    }

    let detailed = !ctx.settings.disable_cluster_state_observability;
    let state = ctx.lock_state().await;
    if detailed {
        objects::export_conditions(&mut scrape, &state, now);
    }
    aggregates::export_waiting_pods(&mut scrape, &state);
    if ctx.settings.serves_groups() {
        super::node_group::status::collect_gauges(&mut scrape, &state, &ctx.settings.groups);
    }
    let snapshot = state.snapshot.clone();
    drop(state);
    let export_snapshot = move || {
        aggregates::export_totals(&mut scrape, &snapshot, now);
        aggregates::export_offerings(&mut scrape, &snapshot, now);
        if detailed {
            objects::export_pools(&mut scrape, &snapshot);
            objects::export_nodes(&mut scrape, &snapshot, now);
            objects::export_pods(&mut scrape, &snapshot, now);
        }
        scrape.encode()
    };
    Ok(tokio::task::spawn_blocking(export_snapshot).await??)
}

fn get_time_since(start: Timestamp, now: Timestamp) -> Duration {
    super::runtime::work_queue::get_time_until(now, start)
}
