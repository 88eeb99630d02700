//! The mutex around the state. It is poisoned by a panic, and reports how long it has been held.

use std::ops::{Deref, DerefMut};
use std::sync::PoisonError;
use std::time::{Duration, Instant};

use tokio::sync::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

pub struct StateLock<T> {
    value: Mutex<T>,
    acquired_at: std::sync::Mutex<Option<Instant>>,
    poison: CancellationToken,
}

pub struct StateGuard<'a, T> {
    value: MutexGuard<'a, T>,
    lock: &'a StateLock<T>,
}

impl<T> StateLock<T> {
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), acquired_at: Default::default(), poison: CancellationToken::new() }
    }

    /// Never returns once the lock is poisoned: the panic may have left the value partly updated.
    pub async fn lock(&self) -> StateGuard<'_, T> {
        let value = self.value.lock().await;
        if self.poison.is_cancelled() {
            std::future::pending::<()>().await;
        }
        *self.lock_acquired_at() = Some(Instant::now());
        StateGuard { value, lock: self }
    }

    /// How long the current owner has held the lock; zero if it is free.
    pub fn get_locked_duration(&self) -> Duration {
        self.lock_acquired_at().map_or(Duration::ZERO, |acquired_at| acquired_at.elapsed())
    }

    /// Returns when an owner of the lock has panicked.
    pub async fn wait_until_poisoned(&self) {
        self.poison.cancelled().await;
    }

    fn lock_acquired_at(&self) -> std::sync::MutexGuard<'_, Option<Instant>> {
        self.acquired_at.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Drop for StateGuard<'_, T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.lock.poison.cancel();
        }
        *self.lock.lock_acquired_at() = None;
    }
}

impl<T> Deref for StateGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for StateGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

/// Every controller needs the state, so the process is hung if one owner has held its lock for `timeout`.
pub fn check_liveness<T>(state: &StateLock<T>, timeout: Duration) -> anyhow::Result<()> {
    anyhow::ensure!(state.get_locked_duration() < timeout, "the state lock has been held for over {timeout:?}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;
    use crate::controllers::runtime::work_queue::run_reconcile;

    #[tokio::test]
    async fn only_a_panic_under_the_lock_poisons_it() {
        let lock = StateLock::new(vec![0]);
        let read_after_unlock = async {
            let values = lock.lock().await.clone();
            Ok(values[1])
        };
        assert_eq!(run_reconcile("test", "", read_after_unlock).await, Err(()));
        assert!(lock.wait_until_poisoned().now_or_never().is_none());

        let read_under_lock = async {
            let values = lock.lock().await;
            tokio::task::yield_now().await;
            Ok(values[1])
        };
        assert_eq!(run_reconcile("test", "", read_under_lock).await, Err(()));
        assert!(lock.wait_until_poisoned().now_or_never().is_some());
        assert!(lock.lock().now_or_never().is_none());
    }
}
