//! Exponential backoff.

use std::time::Duration;

use jiff::Timestamp;

use crate::cluster::Snapshot;

const MAX_BACKOFF: Duration = Duration::from_mins(30);

/// `initial`, doubled `failure_count` times, and at most `max`.
pub fn compute_backoff(initial: Duration, failure_count: u32, max: Duration) -> Duration {
    initial.saturating_mul(1 << failure_count.min(16)).min(max)
}

/// Consecutive failures. The first causes no delay.
#[derive(Default)]
pub struct Backoff {
    pub failure_count: u32,
    pub until: Timestamp,
}

impl Backoff {
    /// Returns the delay that begins at `now`, if any: `initial`, doubled for each further failure.
    pub fn record_failure(&mut self, initial: Duration, now: Timestamp) -> Option<Duration> {
        self.failure_count += 1;
        let delay = compute_backoff(initial, self.failure_count.checked_sub(2)?, MAX_BACKOFF);
        self.until = now + delay;
        Some(delay)
    }
}

/// The generations of a pool and its class. An edit of either may be the fix, so it ends a back-off.
pub type Generations = (Option<i64>, Option<i64>);

pub fn get_generations(snapshot: &Snapshot, source: &str) -> Generations {
    let pool = snapshot.pools().get(source);
    let class = pool.and_then(|pool| snapshot.get_pool_class(pool));
    (pool.and_then(|pool| pool.metadata.generation), class.and_then(|class| class.metadata.generation))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_failure_has_no_delay_and_the_delay_then_doubles_up_to_its_maximum() {
        let mut backoff = Backoff::default();
        let delays = [(); 9].map(|()| backoff.record_failure(Duration::from_secs(30), Timestamp::UNIX_EPOCH));
        assert_eq!(delays.map(|delay| delay.map_or(0, |d| d.as_secs())), [0, 30, 60, 120, 240, 480, 960, 1800, 1800]);
    }
}
