//! Writes to the API server. Each is rate-limited, checks the write guard, has a timeout, and is in the state when it
//! returns.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::Context as _;
use kube::api::{DeleteParams, GetParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::{Request, Status};
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until, timeout};

use super::events::build_transition_events;
use super::watch::{RawObject, get_object_key, record_object};
use crate::controllers::state::versions::UpdateSource;
use crate::controllers::{Context, Kind};

/// Each request in flight needs its own connection, and each handshake adds load on the API server.
const MAX_IN_FLIGHT: usize = 32;
/// How often an update is tried against an object that others keep changing.
const MAX_UPDATE_ATTEMPTS: usize = 4;

pub trait ApiObject: Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned {}
impl<K: Resource<DynamicType = ()> + Clone + Serialize + DeserializeOwned> ApiObject for K {}

/// The API server's status, if `error` is an error response and not a transport failure.
pub fn get_api_status(error: &anyhow::Error) -> Option<&Status> {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => Some(status),
        _ => None,
    }
}

/// Turns "not found" into `None`.
pub fn ignore_not_found<T>(outcome: anyhow::Result<T>) -> anyhow::Result<Option<T>> {
    match outcome {
        Err(error) if get_api_status(&error).is_some_and(Status::is_not_found) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Parameters that delete only the object with `uid`, and never a recreated one of the same name.
pub fn build_delete_params(uid: Option<String>) -> DeleteParams {
    DeleteParams::default().preconditions(Preconditions { uid, resource_version: None })
}

/// A token bucket, and a cap on requests in flight.
pub struct RateLimiter {
    interval: Duration,
    burst: Duration,
    /// When the bucket will be full again.
    full_at: Mutex<Instant>,
    in_flight: Semaphore,
    /// Taken before a token, so that thousands of evictions cannot queue ahead of the claims that replace their nodes.
    pub evictions: Semaphore,
    /// To list one node's pods, the API server reads them all. Dozens of such lists at once would all time out.
    pub pod_lists: Semaphore,
}

impl RateLimiter {
    pub fn new(per_second: u32, burst: u32) -> Self {
        let interval = Duration::from_secs(1) / per_second;
        Self {
            interval,
            burst: interval * burst,
            full_at: Mutex::new(Instant::now()),
            in_flight: Semaphore::new(MAX_IN_FLIGHT),
            evictions: Semaphore::new(MAX_IN_FLIGHT / 4),
            pod_lists: Semaphore::new(MAX_IN_FLIGHT / 8),
        }
    }

    /// Takes a token, and returns the time from which it may be used.
    fn reserve_token(&self, now: Instant) -> Instant {
        let mut full_at = self.full_at.lock().unwrap_or_else(PoisonError::into_inner);
        *full_at = now.max(*full_at) + self.interval;
        now + (*full_at - now).saturating_sub(self.burst)
    }
}

/// The object that a request is about.
struct RequestTarget {
    collection: Request,
    kind: String,
    name: String,
    key: String,
}

impl RequestTarget {
    fn from_object<K: ApiObject>(object: &K) -> Self {
        Self {
            collection: Request::new(K::url_path(&(), object.meta().namespace.as_deref())),
            kind: K::kind(&()).into(),
            name: object.name_any(),
            key: get_object_key(object.meta()),
        }
    }
}

impl Context {
    pub async fn create_object<K: ApiObject>(&self, object: &K) -> anyhow::Result<K> {
        let target = RequestTarget::from_object(object);
        let request = target.collection.create(&PostParams::default(), serde_json::to_vec(object)?)?;
        Ok(serde_json::from_str(&self.send_and_record(&target, request).await?)?)
    }

    /// Changes metadata and spec. Sends nothing if `edit` changes nothing; after a conflict, `edit` gets a fresh copy.
    pub async fn update_object<K: ApiObject>(&self, object: &K, edit: impl Fn(&mut K)) -> anyhow::Result<K> {
        self.patch_object(object, false, edit).await
    }

    /// Like [`Self::update_object`], for the status.
    pub async fn update_status<K: ApiObject>(&self, object: &K, edit: impl Fn(&mut K)) -> anyhow::Result<K> {
        self.patch_object(object, true, edit).await
    }

    async fn patch_object<K: ApiObject>(
        &self,
        object: &K,
        is_status: bool,
        edit: impl Fn(&mut K),
    ) -> anyhow::Result<K> {
        let (target, params) = (RequestTarget::from_object(object), PatchParams::default());
        let (mut before, mut attempt) = (object.clone(), 1);
        loop {
            let mut after = before.clone();
            edit(&mut after);
            let old = serde_json::to_value(&before)?;
            let Some(mut patch) = compute_merge_patch(&old, serde_json::to_value(after)?) else { return Ok(before) };
            let transitions = build_transition_events(object.object_ref(&()), &old, &patch);
            patch["metadata"]["resourceVersion"] = before.resource_version().into();
            let request = match is_status {
                true => target.collection.patch_subresource("status", &target.name, &params, &Patch::Merge(patch))?,
                false => target.collection.patch(&target.name, &params, &Patch::Merge(patch))?,
            };
            match self.send_and_record(&target, request).await {
                Err(error)
                    if attempt < MAX_UPDATE_ATTEMPTS && get_api_status(&error).is_some_and(Status::is_conflict) =>
                {
                    before = self.get_uncached(object).await?.ok_or(error)?;
                    attempt += 1;
                }
                response => {
                    let written = serde_json::from_str(&response?)?;
                    transitions.into_iter().for_each(|event| self.events.publish(event));
                    return Ok(written);
                }
            }
        }
    }

    /// Succeeds also if the object is already gone.
    pub async fn delete_object<K: ApiObject>(&self, object: &K) -> anyhow::Result<()> {
        let target = RequestTarget::from_object(object);
        let request = target.collection.delete(&target.name, &build_delete_params(object.uid()))?;
        ignore_not_found(self.send_and_record(&target, request).await).map(drop)
    }

    /// Reads `object` from the API server, bypassing every cache. Returns `None` if it was deleted or recreated.
    pub async fn get_uncached<K: ApiObject>(&self, object: &K) -> anyhow::Result<Option<K>> {
        let target = RequestTarget::from_object(object);
        let request = target.collection.get(&target.name, &GetParams::default())?;
        let response = ignore_not_found(self.send_and_record(&target, request).await)?;
        let current: Option<K> = response.map(|json| serde_json::from_str(&json)).transpose()?;
        Ok(current.filter(|current| object.meta().uid.is_none() || current.meta().uid == object.meta().uid))
    }

    /// Sends a request about one object, and applies the response to the state.
    async fn send_and_record(&self, target: &RequestTarget, request: http::Request<Vec<u8>>) -> anyhow::Result<String> {
        let response = ignore_not_found(self.send_request(request).await)?;
        if let Some(kind) = Kind::from_name(&target.kind) {
            match response.as_deref().map(serde_json::from_str::<RawObject>).transpose()? {
                Some(raw) if raw.get_version() > 0 => record_object(self, kind, &raw, UpdateSource::Response).await,
                // "Not found", or the `Status` that is returned for the deletion of an object without finalizers.
                _ => self.lock_state().await.forget_object(kind, &target.key),
            }
        }
        let build_not_found = || Status::failure("not found", "NotFound").with_code(404).boxed();
        response
            .ok_or_else(|| kube::Error::Api(build_not_found()))
            .with_context(|| format!("{} {}", target.kind, target.key))
    }

    /// Sends any request. Every method but GET checks the write guard.
    pub async fn send_request(&self, request: http::Request<Vec<u8>>) -> anyhow::Result<String> {
        let call = format!("{} {}", request.method(), request.uri().path());
        let ready_at = self.rate_limiter.reserve_token(Instant::now());
        if ready_at > Instant::now() {
            sleep_until(ready_at).await;
        }
        let _permit = self.rate_limiter.in_flight.acquire().await?;
        if request.method() != http::Method::GET {
            self.write_guard.check_allowed()?;
        }
        let response = timeout(self.timings.request, self.client.request_text(request)).await;
        response.with_context(|| call.clone())?.context(call)
    }
}

/// The JSON merge patch that turns `before` into `after`, if they differ.
fn compute_merge_patch(before: &Value, after: Value) -> Option<Value> {
    match (before, after) {
        (Value::Object(before), Value::Object(after)) => {
            let removed = before.keys().filter(|key| !after.contains_key(*key));
            let mut patch: Map<_, _> = removed.map(|key| (key.clone(), Value::Null)).collect();
            for (key, value) in after {
                patch.extend(
                    compute_merge_patch(before.get(&key).unwrap_or(&Value::Null), value).map(|change| (key, change)),
                );
            }
            (!patch.is_empty()).then_some(Value::Object(patch))
        }
        (before, after) => (*before != after).then_some(after),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_contains_only_changed_fields() {
        let before = json!({"labels": {"kept": "1", "gone": "1"}, "taints": [1, 2], "same": {"a": 1}});
        let after = json!({"labels": {"kept": "1", "new": "2"}, "taints": [1], "same": {"a": 1}});
        assert_eq!(
            compute_merge_patch(&before, after),
            Some(json!({"labels": {"gone": null, "new": "2"}, "taints": [1]}))
        );
        assert_eq!(compute_merge_patch(&before, before.clone()), None);
    }

    #[test]
    fn requests_past_the_burst_are_spaced_out() {
        let limiter = RateLimiter::new(10, 2);
        let now = Instant::now();
        assert_eq!([(); 4].map(|()| (limiter.reserve_token(now) - now).as_millis()), [0, 0, 100, 200]);
    }
}
