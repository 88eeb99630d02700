//! The controllers. They share one [`State`] and one [`WriteGuard`].

mod actions;
mod disruption;
pub mod doctor;
mod exporters;
mod node_claim;
mod node_class;
mod node_group;
mod node_pool;
mod options;
mod placement;
mod provisioning;
mod runtime;
mod shadow;
mod state;

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context as _, anyhow, bail};
use futures::FutureExt;
use futures::future::{BoxFuture, join_all, select};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::{info, warn};

pub use options::settings::Settings;
use options::timings::Timings;
use runtime::connection::Connection;
use runtime::context::Context;
use runtime::events::{EventRecorder, PendingEvent};
pub use runtime::watch::{RawObject, get_object_key};
use runtime::work_queue::{RequeueAfter, get_time_until, run_controller, run_periodically, run_throttled};
use runtime::write_guard::WriteGuard;
use state::State;
use state::changes::Change;
pub use state::kind::Kind;

use crate::api::{AutoNodeClass, Ec2NodeClass};

/// Each controller runs for ever, on a standby too, and acts only while the write guard allows writes.
fn build_controllers(ctx: &Arc<Context>) -> Vec<BoxFuture<'static, ()>> {
    let mut controllers = vec![
        disruption::forecast::run(ctx.clone()).boxed(),
        provisioning::unschedulable_retry::run(ctx.clone()).boxed(),
    ];
    controllers.push(provisioning::rejections::run(ctx.clone()).boxed());
    controllers.extend(ctx.settings.serves_groups().then(|| node_group::scale_up::run(ctx.clone()).boxed()));
    if ctx.settings.shadow {
        controllers.push(shadow::run(ctx.clone()).boxed());
        return controllers;
    }
    controllers.extend([
        provisioning::run(ctx.clone()).boxed(),
        placement::run(ctx.clone()).boxed(),
        disruption::run(ctx.clone()).boxed(),
        node_group::scale_down::run(ctx.clone()).boxed(),
        provisioning::buffers::run(ctx.clone()).boxed(),
        exporters::run(ctx.clone()).boxed(),
    ]);
    if ctx.settings.serves_groups() {
        controllers
            .extend([node_group::unneeded::run(ctx.clone()).boxed(), node_group::status::run(ctx.clone()).boxed()]);
    }
    if ctx.settings.serves_pools() {
        controllers.extend([
            runtime::crds::run(ctx.clone()).boxed(),
            node_pool::pool_status::run(ctx.clone()).boxed(),
            node_class::run::<Ec2NodeClass>(ctx.clone()).boxed(),
            node_class::run::<AutoNodeClass>(ctx.clone()).boxed(),
            node_claim::launch::run(ctx.clone()).boxed(),
            node_claim::startup::run(ctx.clone()).boxed(),
            node_claim::drift::run(ctx.clone()).boxed(),
            node_claim::interruption::run(ctx.clone()).boxed(),
            node_claim::repair::run(ctx.clone()).boxed(),
            node_class::maintenance::run(ctx.clone()).boxed(),
            node_claim::register::run(ctx.clone()).boxed(),
            disruption::pod_events::run(ctx.clone()).boxed(),
            node_claim::deadlines::run(ctx.clone()).boxed(),
            node_claim::terminate::run(ctx.clone()).boxed(),
            node_claim::garbage_collection::run(ctx.clone()).boxed(),
            node_pool::static_pools::run(ctx.clone()).boxed(),
            node_pool::overlay_status::run(ctx.clone()).boxed(),
        ]);
    }
    controllers
}

/// Runs the controllers until SIGTERM or SIGINT, and then releases the lease.
pub async fn run(settings: Settings, config: kube::Config) -> anyhow::Result<()> {
    runtime::logs::init_logging(settings.log_level, &settings.log_output_paths)?;
    let (mut terminated, mut interrupted) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut shutdown = pin!(async { select(pin!(terminated.recv()), pin!(interrupted.recv())).map(drop).await });
    let listeners = exporters::health::Listeners::bind(&settings)?;
    let mut startup_servers = listeners.serve_during_startup()?;
    let (ctx, event_sender) = tokio::select! {
        connected = Context::connect(settings, config.clone()) => connected?,
        () = &mut shutdown => return Ok(()),
    };
    startup_servers.shutdown().await;
    let _servers = listeners.serve(&ctx)?;
    info!(version = env!("CARGO_PKG_VERSION"), shadow = ctx.settings.shadow, "starting");
    if let ignored @ [_, ..] = &ctx.settings.list_ignored_settings()[..] {
        info!("these settings have no effect in Dovetail: {}", ignored.join(", "));
    }

    let connection = Connection::new(config, ctx.client.clone());
    let (mut tasks, mut election) = (JoinSet::new(), runtime::leader::Election::new(&ctx, connection.clone()));
    tasks.spawn(event_sender.run(ctx.clone()));
    let outcome = tokio::select! {
        outcome = run_controllers(&ctx, &connection, &mut tasks, &mut election) => outcome,
        () = ctx.state.wait_until_poisoned() => Err(anyhow!("a loop panicked while it held the state lock")),
        () = shutdown => Ok(()),
    };
    info!("stopping");
    tasks.abort_all();
    if let Err(error) =
        timeout(ctx.timings.lease_renewal, election.release_lease()).await.context("timed out").flatten()
    {
        warn!("could not hand the lease over: {error:#}");
    }
    outcome
}

/// Lists every watched kind, and only then starts the controllers and leader election. Returns only on a failure.
async fn run_controllers(
    ctx: &Arc<Context>,
    connection: &Connection,
    tasks: &mut JoinSet<()>,
    election: &mut runtime::leader::Election<'_>,
) -> anyhow::Result<()> {
    let spawn_reflector = |kind: &Kind| {
        let (listed, first_list) = oneshot::channel();
        tasks.spawn(runtime::reflector::run(ctx.clone(), *kind, connection.clone(), listed));
        first_list
    };
    join_all(Kind::ALL.iter().filter(|kind| is_kind_watched(ctx, **kind)).map(spawn_reflector)).await;
    let mut sizes = node_class::sizes::AllocatableCache::default();
    if let Err(error) = sizes.load_config_map(ctx).await {
        warn!("could not read the learned node sizes: {error:#}");
    }
    if ctx.settings.serves_groups() {
        node_group::scale_up::load_initial_groups(ctx).await.context("cannot read the node groups")?;
    }
    ctx.synced.store(true, Ordering::Relaxed);
    info!("read the cluster");

    tasks.spawn(node_class::sizes::run(ctx.clone(), sizes));
    build_controllers(ctx).into_iter().for_each(|controller| drop(tasks.spawn(controller)));
    tokio::select! {
        () = election.run() => bail!("the election stopped"),
        ended = tasks.join_next() => bail!("a loop stopped: {ended:?}"),
    }
}

fn is_kind_watched(ctx: &Context, kind: Kind) -> bool {
    match kind {
        Kind::Pool | Kind::Claim | Kind::Class => ctx.settings.serves_pools(),
        Kind::AutoClass => ctx.aws.serves_auto_mode(),
        Kind::Overlay => ctx.settings.feature_gates.node_overlay,
        Kind::Buffer => ctx.settings.feature_gates.capacity_buffer,
        _ => true,
    }
}
