//! Kubernetes events. They are queued and sent one at a time, so that no controller blocks on them and a burst of them
//! does not delay other requests.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, EventSource, ObjectReference};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time};
use kube::Resource;
use kube::api::{Api, PostParams};
use serde_json::Value;
use tokio::sync::mpsc;

use crate::controllers::{Context, WriteGuard};

/// Events past this many are dropped.
const QUEUE_CAPACITY: usize = 16_384;
/// Alerts and event exporters select on Karpenter's name.
const SOURCE: &str = "karpenter";

pub struct PendingEvent {
    pub object_ref: ObjectReference,
    pub is_warning: bool,
    pub reason: Cow<'static, str>,
    pub message: String,
    /// How long an event with the same object, reason and message is suppressed.
    pub dedupe_timeout: Duration,
}

impl PendingEvent {
    pub fn normal(object_ref: ObjectReference, reason: &'static str, message: impl Into<String>) -> Self {
        Self {
            object_ref,
            is_warning: false,
            reason: reason.into(),
            message: message.into(),
            dedupe_timeout: Duration::from_secs(120),
        }
    }

    pub fn warning(object_ref: ObjectReference, reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::normal(object_ref, reason, message) }
    }
}

/// An event, named after the condition, for each condition whose status `patch` changes.
pub fn build_transition_events(object_ref: ObjectReference, before: &Value, patch: &Value) -> Vec<PendingEvent> {
    fn list_conditions(object: &Value) -> impl Iterator<Item = [&str; 3]> {
        let listed = object["status"]["conditions"].as_array().into_iter().flatten();
        listed.map(|condition| ["type", "status", "reason"].map(|field| condition[field].as_str().unwrap_or_default()))
    }
    let changed = list_conditions(patch).filter_map(|[kind, status, reason]| {
        let old_status =
            list_conditions(before).find(|[old, ..]| *old == kind).map_or("Unknown", |[_, status, _]| status);
        (old_status != status).then(|| {
            let message = format!("{kind} went from {old_status} to {status}: {reason}");
            PendingEvent { reason: kind.to_owned().into(), ..PendingEvent::normal(object_ref.clone(), "", message) }
        })
    });
    changed.collect()
}

pub struct EventRecorder {
    write_guard: WriteGuard,
    high_priority: mpsc::Sender<PendingEvent>,
    low_priority: mpsc::Sender<PendingEvent>,
    dedupe_cache: Mutex<DedupeCache>,
}

pub struct EventSender {
    high_priority: mpsc::Receiver<PendingEvent>,
    low_priority: mpsc::Receiver<PendingEvent>,
}

impl EventRecorder {
    pub fn new(write_guard: WriteGuard) -> (Self, EventSender) {
        let (high_priority, low_priority) = (mpsc::channel(QUEUE_CAPACITY), mpsc::channel(QUEUE_CAPACITY));
        (
            Self {
                write_guard,
                high_priority: high_priority.0,
                low_priority: low_priority.0,
                dedupe_cache: Mutex::default(),
            },
            EventSender { high_priority: high_priority.1, low_priority: low_priority.1 },
        )
    }

    pub fn publish_normal(
        &self,
        object: &impl Resource<DynamicType = ()>,
        reason: &'static str,
        message: impl Into<String>,
    ) {
        self.publish(PendingEvent::normal(object.object_ref(&()), reason, message));
    }

    pub fn publish_warning(
        &self,
        object: &impl Resource<DynamicType = ()>,
        reason: &'static str,
        message: impl Into<String>,
    ) {
        self.publish(PendingEvent::warning(object.object_ref(&()), reason, message));
    }

    /// Publishes the same event on a node's claim and on its Node.
    pub fn publish_for_node(
        &self,
        state_node: &crate::cluster::StateNode,
        build_event: impl Fn(ObjectReference) -> PendingEvent,
    ) {
        state_node.claim.iter().for_each(|claim| self.publish(build_event(claim.object_ref(&()))));
        state_node.node.iter().for_each(|node| self.publish(build_event(node.object_ref(&()))));
    }

    pub fn publish(&self, event: PendingEvent) {
        if self.write_guard.check_allowed().is_err() {
            return;
        }
        // Normal events on pods come in thousands, so all other events have priority.
        let queue = if event.object_ref.kind.as_deref() == Some("Pod") && !event.is_warning {
            &self.low_priority
        } else {
            &self.high_priority
        };
        if let Ok(permit) = queue.try_reserve()
            && self.dedupe_cache.lock().unwrap_or_else(PoisonError::into_inner).record_if_new(&event, Instant::now())
        {
            permit.send(event);
        }
    }
}

#[derive(Default)]
struct DedupeCache {
    hasher: RandomState,
    suppressed_until: HashMap<u64, Instant>,
    prune_threshold: usize,
}

impl DedupeCache {
    fn record_if_new(&mut self, event: &PendingEvent, now: Instant) -> bool {
        if self.suppressed_until.len() >= self.prune_threshold {
            self.suppressed_until.retain(|_, until| *until > now);
            self.prune_threshold = self.suppressed_until.len() * 2 + 64;
        }
        let key = self.hasher.hash_one((&event.object_ref.uid, &event.object_ref.name, &event.reason, &event.message));
        let until = self.suppressed_until.entry(key).or_insert(now);
        let is_new = *until <= now;
        if is_new {
            *until = now + event.dedupe_timeout;
        }
        is_new
    }
}

impl EventSender {
    pub async fn run(mut self, ctx: Arc<Context>) {
        loop {
            let event = tokio::select! {
                biased;
                Some(event) = self.high_priority.recv() => event,
                Some(event) = self.low_priority.recv() => event,
                else => return,
            };
            if let Err(error) = send_event(&ctx, event).await {
                tracing::debug!("dropped an event: {error:#}");
            }
        }
    }
}

async fn send_event(ctx: &Context, pending: PendingEvent) -> anyhow::Result<()> {
    let events =
        Api::<Event>::namespaced(ctx.client.clone(), pending.object_ref.namespace.as_deref().unwrap_or("default"));
    let now = Some(Time(Timestamp::now()));
    let generate_name = pending.object_ref.name.as_ref().map(|name| format!("{name}-"));
    let event = Event {
        metadata: ObjectMeta { generate_name, ..ObjectMeta::default() },
        involved_object: pending.object_ref,
        type_: Some(if pending.is_warning { "Warning" } else { "Normal" }.into()),
        reason: Some(pending.reason.into()),
        message: Some(pending.message),
        source: Some(EventSource { component: Some(SOURCE.into()), host: None }),
        reporting_component: Some(SOURCE.into()),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    };
    ctx.write_guard.check_allowed()?;
    tokio::time::timeout(ctx.timings.request, events.create(&PostParams::default(), &event)).await??;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duplicate_event_is_published_only_after_the_dedupe_timeout() {
        let (mut dedupe_cache, now) = (DedupeCache::default(), Instant::now());
        let build_event = |message| PendingEvent::normal(ObjectReference::default(), "Evicted", message);
        assert!(dedupe_cache.record_if_new(&build_event("a"), now));
        assert!(!dedupe_cache.record_if_new(&build_event("a"), now + Duration::from_secs(119)));
        assert!(dedupe_cache.record_if_new(&build_event("b"), now));
        assert!(dedupe_cache.record_if_new(&build_event("a"), now + Duration::from_secs(120)));
    }
}
