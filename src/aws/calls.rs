//! The common path of every AWS call: rate limiting, the write guard, metrics, and retries of transient errors.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aws_runtime::retries::classifiers::{THROTTLING_ERRORS, TRANSIENT_ERRORS};
use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use tokio::time::{Instant, sleep, sleep_until};

use super::lock_mutex;
use crate::metrics;

/// Called immediately before each attempt of a mutating call. Returns whether it is allowed.
pub type WriteCheck = Arc<dyn Fn() -> bool + Send + Sync>;

/// Callers retry with their own backoff, so a few attempts are enough.
const MAX_ATTEMPTS: u32 = 3;
const BASE_BACKOFF: Duration = Duration::from_millis(200);
/// The fraction of EC2's account-wide rate limits that Dovetail uses. The rest is for the CNI, the CSI driver and
/// others.
const RATE_LIMIT_FRACTION: f64 = 0.8;

const UNREACHABLE: &str = "Unreachable";
const INCOMPLETE: &str = "IncompleteAnswer";
const NOT_LEADER: &str = "NotLeader";
/// The suffix of an action that is sent with `DryRun`, and so counts as a read.
const DRY_RUN: &str = ":DryRun";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{action}: {code}: {message}")]
pub struct Error {
    pub action: &'static str,
    pub code: String,
    pub message: String,
    http_status: Option<u16>,
}

impl Error {
    pub(super) fn new(action: &'static str, code: &str, message: impl Into<String>) -> Self {
        Self { action, code: code.into(), message: message.into(), http_status: None }
    }

    pub(super) fn incomplete(action: &'static str) -> Self {
        Self::new(action, INCOMPLETE, "the answer lacks what it must hold")
    }

    fn from_sdk<E: ProvideErrorMetadata + std::error::Error + 'static>(
        action: &'static str,
        error: &SdkError<E>,
    ) -> Self {
        let status = error.raw_response().map(|response| response.status());
        let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
        let chain = || causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
        let fallback_code = if status.is_some_and(|status| status.is_client_error()) { "Refused" } else { UNREACHABLE };
        Self {
            http_status: status.map(|status| status.as_u16()),
            ..Self::new(action, error.code().unwrap_or(fallback_code), error.message().map_or_else(chain, Into::into))
        }
    }

    pub fn is_throttling(&self) -> bool {
        self.http_status == Some(429) || THROTTLING_ERRORS.contains(&self.code.as_str())
    }

    /// Whether a retry of the same call may succeed without operator action.
    pub fn is_transient(&self) -> bool {
        let codes = [
            UNREACHABLE,
            INCOMPLETE,
            NOT_LEADER,
            "ExpiredToken",
            "ExpiredTokenException",
            "RequestExpired",
            "ScalingActivityInProgress",
            "ResourceContention",
            "InternalError",
            "ServiceUnavailable",
            "Unavailable",
        ];
        self.http_status >= Some(500)
            || self.is_throttling()
            || codes.iter().chain(TRANSIENT_ERRORS).any(|code| *code == self.code)
    }

    pub fn is_access_denied(&self) -> bool {
        self.code == "UnauthorizedOperation" || self.code.starts_with("AccessDenied")
    }

    pub fn is_not_found(&self) -> bool {
        let codes = ["NoSuchEntity", "QueueDoesNotExist", "AWS.SimpleQueueService.NonExistentQueue"];
        self.code.contains("NotFound") || self.code.ends_with(".Unknown") || codes.contains(&self.code.as_str())
    }

    /// Whether EC2 does not know a launch template or instance profile, as happens for seconds after its creation.
    pub fn is_propagation_delay(&self) -> bool {
        self.is_missing_template() || self.message.contains("Invalid IAM Instance Profile")
    }

    pub(super) fn is_missing_template(&self) -> bool {
        self.code.starts_with("InvalidLaunchTemplate") && self.code.contains("NotFound")
    }
}

/// Turns "not found" into `None`.
pub(super) fn ignore_not_found<T>(outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Err(error) if error.is_not_found() => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Turns the error with which a dry run reports success into `Ok`.
pub(super) fn accept_dry_run<T>(outcome: Result<T, Error>) -> Result<(), Error> {
    outcome.map(drop).or_else(|error| if error.code == "DryRunOperation" { Ok(()) } else { Err(error) })
}

pub(super) struct ApiCaller {
    may_write: WriteCheck,
    buckets: Mutex<HashMap<&'static str, TokenBucket>>,
}

impl ApiCaller {
    pub fn new(may_write: WriteCheck) -> Self {
        Self { may_write, buckets: Mutex::default() }
    }

    pub async fn call_api<T, E, F>(&self, action: &'static str, send: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let mut attempt = 1;
        loop {
            match self.call_once(action, &send).await {
                Err(error) if attempt < MAX_ATTEMPTS && error.is_transient() => {}
                outcome => return outcome,
            }
            sleep((BASE_BACKOFF * (1 << attempt)).mul_f64(fastrand::f64())).await;
            attempt += 1;
        }
    }

    /// Makes a single rate-limited attempt, for calls that are not safe to retry.
    pub async fn call_once<T, E, F>(&self, action: &'static str, send: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        self.wait_for_token(action).await;
        self.send_request(action, &send).await
    }

    /// Makes a single attempt. The caller must have called `wait_for_token`.
    pub async fn send_request<T, E, F>(&self, action: &'static str, send: &impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, SdkError<E>>>,
        E: ProvideErrorMetadata + std::error::Error + 'static,
    {
        let is_read = ["Describe", "Get", "List", "Simulate"].iter().any(|verb| action.starts_with(verb));
        if !(is_read || action.ends_with(DRY_RUN) || (self.may_write)()) {
            return Err(Error::new(action, NOT_LEADER, "this replica may not write"));
        }
        let started = Instant::now();
        // The SDK's futures are tens of kilobytes each.
        let outcome = Box::pin(send()).await.map_err(|error| Error::from_sdk(action, &error));
        metrics::AWS_CALLS.observe(["aws", action, "aws"], started.elapsed());
        outcome.inspect_err(|error| {
            if error.code != "DryRunOperation" {
                metrics::AWS_ERRORS.inc(["aws", action, "aws", &error.code]);
            }
            if error.is_throttling() {
                self.with_bucket(action, |bucket| bucket.drain_tokens(Instant::now()));
            }
        })
    }

    pub async fn wait_for_token(&self, action: &'static str) {
        let available_at = self.with_bucket(action, |bucket| bucket.reserve_token(Instant::now()));
        if available_at > Instant::now() {
            sleep_until(available_at).await;
        }
    }

    fn with_bucket<T>(&self, action: &'static str, operation: impl FnOnce(&mut TokenBucket) -> T) -> T {
        let action = action.trim_end_matches(DRY_RUN);
        operation(lock_mutex(&self.buckets).entry(action).or_insert_with(|| TokenBucket::for_action(action)))
    }
}

/// A client-side token bucket with `RATE_LIMIT_FRACTION` of the size and rate of EC2's.
struct TokenBucket {
    interval: Duration,
    /// The time to refill an empty bucket.
    refill_time: Duration,
    full_at: Instant,
}

impl TokenBucket {
    fn for_action(action: &str) -> Self {
        let (size, per_second) = match action {
            "CreateFleet" | "CreateLaunchTemplate" | "DeleteLaunchTemplate" => (50.0, 5.0),
            "RunInstances" => (5.0, 2.0),
            "TerminateInstances" => (100.0, 5.0),
            "CreateTags" => (100.0, 10.0),
            "ReceiveMessage" | "DeleteMessage" => (1000.0, 1000.0),
            _ => (100.0, 20.0),
        };
        let interval = Duration::from_secs_f64(1.0 / (per_second * RATE_LIMIT_FRACTION));
        Self { interval, refill_time: interval.mul_f64(size * RATE_LIMIT_FRACTION), full_at: Instant::now() }
    }

    /// Reserves a token and returns the time at which it may be used.
    fn reserve_token(&mut self, now: Instant) -> Instant {
        self.full_at = self.full_at.max(now) + self.interval;
        now + (self.full_at - now).saturating_sub(self.refill_time)
    }

    /// Empties the bucket after throttling, which shows that other clients have exhausted EC2's bucket.
    fn drain_tokens(&mut self, now: Instant) {
        self.full_at = self.full_at.max(now + self.refill_time);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn create_fleet_has_a_burst_of_forty_and_a_rate_of_four_per_second() {
        let mut bucket = TokenBucket::for_action("CreateFleet");
        let now = Instant::now();
        let waits: Vec<_> = (0..44).map(|_| (bucket.reserve_token(now) - now).as_millis()).collect();
        assert_eq!(waits[39..], [0, 250, 500, 750, 1000]);
    }

    #[test]
    fn every_throttling_code_of_the_sdk_is_transient() {
        for code in ["TooManyRequestsException", "RequestThrottled", "EC2ThrottledException", "Throttling"] {
            let error = Error::new("DescribeCluster", code, "");
            assert!(error.is_throttling() && error.is_transient(), "{code}");
        }
        assert!(!Error::new("DescribeCluster", "AccessDeniedException", "").is_transient());
    }

    #[test]
    fn throttling_ends_the_burst() {
        let mut bucket = TokenBucket::for_action("CreateFleet");
        let now = Instant::now();
        bucket.drain_tokens(now);
        assert_eq!(bucket.reserve_token(now) - now, Duration::from_millis(250));
    }
}
