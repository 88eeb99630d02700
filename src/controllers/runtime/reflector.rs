//! Lists and watches one kind, and denies writes while the state's copy of that kind may be stale.
//!
//! A dropped connection is indistinguishable from an idle watch. So each watch asks the API server to end it after
//! `timings.watch`, and one that is idle for longer has failed. kube's `watcher` reports neither that nor a list that
//! hangs.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use futures::StreamExt;
use kube::Resource;
use kube::api::{Api, ListParams, WatchEvent, WatchParams};
use tokio::sync::oneshot;
use tokio::time::error::Elapsed;
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use super::connection::Connection;
use super::watch::{RawObject, get_object_key, record_object};
use super::writes::get_api_status;
use crate::controllers::state::backoff::compute_backoff;
use crate::controllers::state::versions::UpdateSource;
use crate::controllers::{Context, Kind};

const PAGE_SIZE: u32 = 500;
/// The length of the first watch after a failure. When it ends, the events that were missed have been applied.
const CATCH_UP_DURATION: Duration = Duration::from_secs(1);
/// How long writes stay allowed after an explicit failure: enough to reconnect and catch up at the first attempt.
const RECONNECT_GRACE: Duration = Duration::from_secs(2);
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// After this many failures in a row, the resource version itself may be the cause, as after a restore of etcd.
const MAX_WATCH_FAILURES: u32 = 10;
/// Between lists of a kind whose CRD is not installed.
const MISSING_CRD_INTERVAL: Duration = Duration::from_secs(30);

struct Reflector {
    ctx: Arc<Context>,
    kind: Kind,
    connection: Connection,
    /// Where the next watch resumes. `None` requires a list.
    resource_version: Option<String>,
}

/// Runs for ever, and signals `listed` when the first list is complete.
pub async fn run(ctx: Arc<Context>, kind: Kind, connection: Connection, listed: oneshot::Sender<()>) {
    let mut reflector = Reflector { ctx: ctx.clone(), kind, connection, resource_version: None };
    let (plural, mut listed, mut failure_count) = (kind.resource().plural, Some(listed), 0);
    let mut report_listed = || listed.take().map(|listed| listed.send(()));
    loop {
        let outcome = match reflector.resource_version.clone() {
            None => reflector.list_objects().await,
            Some(version) if failure_count > 0 => reflector.watch_objects(&version, CATCH_UP_DURATION).await,
            Some(version) => reflector.watch_objects(&version, ctx.timings.watch).await,
        };
        let Err(error) = outcome else {
            failure_count = 0;
            ctx.write_guard.mark_current(kind);
            report_listed();
            continue;
        };
        let status = get_api_status(&error);
        if status.is_some_and(|status| status.code == 404) && kind.is_optional() {
            debug!("the cluster has no CRD for {plural}");
            reflector.resource_version = None;
            ctx.write_guard.mark_current(kind);
            report_listed();
            sleep(MISSING_CRD_INTERVAL).await;
            continue;
        }
        let grace = if error.is::<Elapsed>() { Duration::ZERO } else { RECONNECT_GRACE };
        ctx.write_guard.mark_stale(kind, Instant::now() + grace);
        reflector.connection.reset_on_timeout(&error);
        match status.map(|status| status.code) {
            Some(410) => debug!("the resource version of {plural} has expired"),
            _ => warn!("the watch of {plural} failed, and will be retried: {error:#}"),
        }
        if status.is_some_and(|status| matches!(status.code, 404 | 410) || failure_count >= MAX_WATCH_FAILURES) {
            reflector.resource_version = None;
        }
        sleep(compute_backoff(MIN_BACKOFF, failure_count, MAX_BACKOFF).mul_f64(1.0 + fastrand::f64())).await;
        failure_count += 1;
    }
}

impl Reflector {
    fn build_api(&self) -> Api<RawObject> {
        Api::all_with(self.connection.client(), &self.kind.resource())
    }

    /// Buffers nothing: the state marks the objects that are listed, and then removes the others.
    async fn list_objects(&mut self) -> anyhow::Result<()> {
        let (ctx, api, mut params) = (&self.ctx, self.build_api(), ListParams::default().limit(PAGE_SIZE));
        ctx.lock_state().await.start_list(self.kind);
        loop {
            let page = timeout(ctx.timings.request, api.list(&params)).await.context("a list timed out")??;
            for raw in &page.items {
                record_object(ctx, self.kind, raw, UpdateSource::Watch).await;
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                let version = page.metadata.resource_version.filter(|version| !version.is_empty());
                self.resource_version = Some(version.context("a list has no resourceVersion")?);
                ctx.lock_state().await.finish_list(self.kind);
                return Ok(());
            }
        }
    }

    /// Succeeds only if the API server ends the watch after `duration`, as asked.
    async fn watch_objects(&mut self, version: &str, duration: Duration) -> anyhow::Result<()> {
        let (ctx, seconds, started) = (&self.ctx, duration.as_secs().max(1), Instant::now());
        let idle_timeout = Duration::from_secs(seconds) + ctx.timings.watch_margin;
        let (api, params) = (self.build_api(), WatchParams::default().timeout(seconds as u32));
        let opened = timeout(idle_timeout, api.watch(&params, version)).await;
        let mut events = opened.context("the API server did not answer")??.boxed();
        while let Some(event) = timeout(idle_timeout, events.next()).await.context("the connection went silent")? {
            self.resource_version = match event? {
                WatchEvent::Added(raw) | WatchEvent::Modified(raw) => {
                    record_object(ctx, self.kind, &raw, UpdateSource::Watch).await;
                    raw.meta().resource_version.clone()
                }
                WatchEvent::Deleted(raw) => {
                    ctx.lock_state().await.handle_deletion(self.kind, &get_object_key(raw.meta()), raw.get_version());
                    raw.meta().resource_version.clone()
                }
                WatchEvent::Bookmark(bookmark) => Some(bookmark.metadata.resource_version),
                WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
            };
        }
        // The two clocks may run at slightly different rates.
        ensure!(started.elapsed().as_secs_f64() > seconds as f64 * 0.9, "the connection was closed early");
        Ok(())
    }
}
