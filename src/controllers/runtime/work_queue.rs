//! A work queue: reconciles each object that changed or whose requeue delay has elapsed.

use std::collections::{BTreeSet, HashMap};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, warn};

use super::write_guard::WriteDenied;
use super::writes::get_api_status;
use crate::controllers::state::backoff::compute_backoff;
use crate::controllers::state::changes::DirtyKeys;
use crate::controllers::{Change, Context, State};

/// The delay until the next reconcile, if no change comes first.
pub type RequeueAfter = Option<Duration>;

/// How many reconciles start together. Each takes kilobytes, and at startup there is one for every object.
const START_BATCH_SIZE: usize = 64;
const MIN_BACKOFF: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// A change shortens a back-off only to this, or a reconcile that writes before it fails would busy-loop.
const BACKOFF_ON_CHANGE: Duration = Duration::from_secs(1);
/// Timers count monotonic time and deadlines are wall time, so longer delays are split.
const MAX_REQUEUE_DELAY: Duration = Duration::from_secs(3600);

/// The duration from `now` until `deadline`; zero once it has passed.
pub fn get_time_until(deadline: Timestamp, now: Timestamp) -> Duration {
    now.duration_until(deadline).try_into().unwrap_or_default()
}

/// Runs `reconcile` for each key that `map_to_keys` returns for a change: serially for one key, concurrently for
/// different keys, and only while the write guard allows writes. Never returns.
pub async fn run_controller<Fut>(
    ctx: Arc<Context>,
    controller_name: &'static str,
    map_to_keys: impl Fn(&State, &Change) -> Vec<String> + Send + Sync + 'static,
    reconcile: impl Fn(Arc<Context>, String) -> Fut + Send + Sync + 'static,
) where
    Fut: Future<Output = anyhow::Result<RequeueAfter>> + Send + 'static,
{
    // A standby queues no keys: a new listener is called for every existing object.
    ctx.write_guard.wait_until_allowed().await;
    let dirty_keys = Arc::new(DirtyKeys::default());
    let sender = dirty_keys.clone();
    ctx.lock_state().await.add_listener(move |state, change| sender.insert_keys(map_to_keys(state, change)));
    process_queue(ctx, controller_name, dirty_keys, Box::new(move |ctx, key| reconcile(ctx, key).boxed())).await;
}

/// Runs `reconcile` now and then every `period`, while the write guard allows writes; sooner after a failure. Never
/// returns.
pub async fn run_periodically<Fut>(
    ctx: Arc<Context>,
    controller_name: &'static str,
    period: Duration,
    reconcile: impl Fn(Arc<Context>) -> Fut + Send + Sync,
) where
    Fut: Future<Output = anyhow::Result<()>> + Send,
{
    loop {
        ctx.write_guard.wait_until_allowed().await;
        let outcome = run_reconcile(controller_name, "", reconcile(ctx.clone())).await;
        sleep(if outcome.is_ok() { period } else { period.clamp(BACKOFF_ON_CHANGE, MAX_BACKOFF) }).await;
    }
}

/// Runs `reconcile` repeatedly, on a standby too. Between runs it sleeps for `period`, or for `idle_factor` times the
/// duration of the last run if that is longer. Never returns.
pub async fn run_throttled<Fut>(
    ctx: Arc<Context>,
    controller_name: &str,
    period: Duration,
    idle_factor: u32,
    reconcile: impl Fn(Arc<Context>) -> Fut,
) where
    Fut: Future<Output = anyhow::Result<()>>,
{
    loop {
        let started = Instant::now();
        run_reconcile(controller_name, "", reconcile(ctx.clone())).await.ok();
        sleep(period.max(started.elapsed() * idle_factor)).await;
    }
}

type BoxedReconciler =
    Box<dyn Fn(Arc<Context>, String) -> BoxFuture<'static, anyhow::Result<RequeueAfter>> + Send + Sync>;

async fn process_queue(
    ctx: Arc<Context>,
    controller_name: &'static str,
    dirty_keys: Arc<DirtyKeys>,
    reconcile: BoxedReconciler,
) {
    let (mut queue, mut running) = (WorkQueue::default(), JoinSet::new());
    loop {
        ctx.write_guard.wait_until_allowed().await;
        while let Some(Ok((outcome, key))) = running.try_join_next() {
            queue.mark_finished(key, outcome, Instant::now());
        }
        let running_count = running.len();
        while running.len() < running_count + START_BATCH_SIZE
            && let Some(key) = queue.pop_due_key(Instant::now())
        {
            let future = reconcile(ctx.clone(), key.clone());
            running.spawn(async move { (run_reconcile(controller_name, &key, future).await, key) });
        }
        if running.len() == running_count + START_BATCH_SIZE {
            // Most reconciles only read the state, so they have finished once this task acquires the lock.
            tokio::task::yield_now().await;
            drop(ctx.lock_state().await);
        }
        let next = queue.due.first().map_or(Instant::now() + MAX_REQUEUE_DELAY, |(due_at, _)| *due_at);
        tokio::select! {
            keys = dirty_keys.take_keys() => keys.into_iter().for_each(|key| queue.mark_changed(key, Instant::now())),
            Some(Ok((outcome, key))) = running.join_next() => queue.mark_finished(key, outcome, Instant::now()),
            () = sleep_until(next) => {}
        }
    }
}

/// Runs one reconcile, records its metrics and logs its error. A panic for one object does not stop the others, unless
/// it poisons the state lock, which ends the process.
pub async fn run_reconcile<T>(
    controller_name: &str,
    key: &str,
    reconcile: impl Future<Output = anyhow::Result<T>>,
) -> Result<T, ()> {
    let started = std::time::Instant::now();
    let outcome = AssertUnwindSafe(reconcile).catch_unwind().await.unwrap_or_else(|_| Err(anyhow::anyhow!("panicked")));
    crate::metrics::record_reconcile(controller_name, started, outcome.is_ok());
    outcome.map_err(|error| log_reconcile_error(controller_name, key, &error))
}

/// A write conflict, a missing object and a denied write are routine, and logged at debug level. `duty` is the
/// controller's name; the parameter names the log field.
pub fn log_reconcile_error(duty: &str, key: &str, error: &anyhow::Error) {
    if error.is::<WriteDenied>()
        || get_api_status(error).is_some_and(|status| status.is_conflict() || status.is_not_found())
    {
        debug!(duty, key, "will retry: {error:#}");
    } else {
        warn!(duty, key, "will retry: {error:#}");
    }
}

/// Contains only keys that are running or due, so that it shrinks as objects are deleted.
#[derive(Default)]
struct WorkQueue {
    keys: HashMap<String, KeyState>,
    due: BTreeSet<(Instant, String)>,
}

#[derive(Default)]
struct KeyState {
    due: Option<Instant>,
    is_running: bool,
    is_dirty: bool,
    failure_count: u32,
}

impl WorkQueue {
    fn mark_changed(&mut self, key: String, now: Instant) {
        let entry = self.keys.entry(key.clone()).or_default();
        if entry.is_running {
            entry.is_dirty = true;
        } else {
            let due_at = if entry.failure_count == 0 { now } else { now + BACKOFF_ON_CHANGE };
            self.enqueue_at(key, due_at);
        }
    }

    fn enqueue_at(&mut self, key: String, due_at: Instant) {
        let entry = self.keys.entry(key.clone()).or_default();
        if entry.due.is_none_or(|due| due_at < due) {
            if let Some(due) = entry.due.replace(due_at) {
                self.due.remove(&(due, key.clone()));
            }
            self.due.insert((due_at, key));
        }
    }

    fn pop_due_key(&mut self, now: Instant) -> Option<String> {
        self.due.first().filter(|(due_at, _)| *due_at <= now)?;
        let (_, key) = self.due.pop_first()?;
        let entry = self.keys.get_mut(&key)?;
        *entry = KeyState { is_running: true, failure_count: entry.failure_count, ..KeyState::default() };
        Some(key)
    }

    fn mark_finished(&mut self, key: String, outcome: Result<RequeueAfter, ()>, now: Instant) {
        let previous = self.keys.remove(&key).unwrap_or_default();
        let requeue_after = outcome.unwrap_or_else(|()| {
            self.keys
                .insert(key.clone(), KeyState { failure_count: previous.failure_count + 1, ..KeyState::default() });
            Some(compute_backoff(MIN_BACKOFF, previous.failure_count, MAX_BACKOFF))
        });
        if let Some(delay) = requeue_after {
            self.enqueue_at(key.clone(), now + delay.min(MAX_REQUEUE_DELAY));
        }
        if previous.is_dirty {
            self.mark_changed(key, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_during_a_reconcile_requeues_the_key_and_an_idle_key_is_removed() {
        let (mut queue, now) = (WorkQueue::default(), Instant::now());
        queue.mark_changed("a".into(), now);
        assert_eq!(queue.pop_due_key(now).as_deref(), Some("a"));
        queue.mark_changed("a".into(), now);
        assert_eq!(queue.pop_due_key(now), None);
        queue.mark_finished("a".into(), Ok(Some(MAX_REQUEUE_DELAY)), now);
        assert_eq!(queue.pop_due_key(now).as_deref(), Some("a"));
        queue.mark_finished("a".into(), Ok(None), now);
        assert!(queue.keys.is_empty() && queue.due.is_empty());
    }

    #[test]
    fn failures_back_off_and_a_change_only_shortens_the_wait() {
        let (mut queue, mut now) = (WorkQueue::default(), Instant::now());
        queue.mark_changed("a".into(), now);
        for _ in 0..40 {
            now += MAX_BACKOFF;
            assert!(queue.pop_due_key(now).is_some());
            queue.mark_finished("a".into(), Err(()), now);
        }
        assert_eq!(queue.pop_due_key(now + MAX_BACKOFF / 2), None);
        queue.mark_changed("a".into(), now);
        assert_eq!(queue.pop_due_key(now), None);
        assert!(queue.pop_due_key(now + BACKOFF_ON_CHANGE).is_some());
    }
}
