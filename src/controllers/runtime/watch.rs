//! Applies objects from the API server to the state, one at a time.
//!
//! They arrive as JSON text and are parsed separately, so a malformed one does not affect the others.

use std::borrow::Cow;

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use tracing::warn;

use crate::controllers::state::versions::UpdateSource;
use crate::controllers::{Context, Kind, PendingEvent, State};

/// An object of any kind, of which only the identifying metadata has been parsed.
#[derive(Clone, Debug)]
pub struct RawObject {
    metadata: ObjectMeta,
    json: Box<RawValue>,
}

/// `name`, or `namespace/name`.
pub fn get_object_key(metadata: &ObjectMeta) -> String {
    let name = metadata.name.as_deref().unwrap_or_default();
    metadata.namespace.as_ref().map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}

/// Stores the object, unless the state already has this version or a later one.
pub async fn record_object(ctx: &Context, kind: Kind, raw: &RawObject, source: UpdateSource) {
    let key = get_object_key(&raw.metadata);
    if let Err(error) = apply_update(&mut *ctx.lock_state().await, kind, &key, raw, source) {
        let resource = kind.resource();
        warn!(kind = resource.kind, key, "ignoring an object that cannot be read: {error:#}");
        let object_ref: ObjectReference = raw.object_ref(&resource);
        ctx.events.publish(PendingEvent::warning(
            object_ref,
            "Unreadable",
            format!("Dovetail cannot read this object: {error:#}"),
        ));
    }
}

fn apply_update(state: &mut State, kind: Kind, key: &str, raw: &RawObject, source: UpdateSource) -> anyhow::Result<()> {
    let is_newer = state.record_version(kind, key, raw.get_version(), source);
    // A list in progress would neither return such an object nor prune it, and no watch would report its deletion.
    if source == UpdateSource::Response && raw.is_deleted() {
        state.mark_deleted(kind, key, raw.get_version());
    } else if is_newer {
        state.store_object(kind, key, raw.json())?;
    }
    Ok(())
}

impl RawObject {
    pub fn json(&self) -> &str {
        self.json.get()
    }

    /// Whether this is the final state of an object, as returned by a write that removes its last finalizer.
    fn is_deleted(&self) -> bool {
        self.metadata.deletion_grace_period_seconds == Some(0) && self.metadata.finalizers.iter().all(Vec::is_empty)
    }

    /// The resource version, or 0 if there is none. Within one kind, versions are integers that only grow.
    pub fn get_version(&self) -> u64 {
        self.metadata.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0)
    }
}

impl<'de> Deserialize<'de> for RawObject {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct PartialObject {
            metadata: PartialMetadata,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct PartialMetadata {
            name: Option<String>,
            namespace: Option<String>,
            uid: Option<String>,
            resource_version: Option<String>,
            deletion_grace_period_seconds: Option<i64>,
            finalizers: Option<Vec<String>>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let partial: PartialObject = serde_json::from_str(json.get()).map_err(serde::de::Error::custom)?;
        let PartialMetadata { name, namespace, uid, resource_version, deletion_grace_period_seconds, finalizers } =
            partial.metadata;
        Ok(Self {
            metadata: ObjectMeta {
                name,
                namespace,
                uid,
                resource_version,
                deletion_grace_period_seconds,
                finalizers,
                ..ObjectMeta::default()
            },
            json,
        })
    }
}

impl Resource for RawObject {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_object_whose_last_finalizer_we_remove_during_a_list_stays_deleted() {
        let mut state = crate::controllers::state::tests::create_empty_state();
        let apply = |state: &mut State, source, version: &str, finalizers: &[&str]| {
            let metadata = json!({"name": "a", "resourceVersion": version, "deletionGracePeriodSeconds": 0, "finalizers": finalizers});
            let raw = serde_json::from_str(&json!({"metadata": metadata}).to_string()).unwrap();
            apply_update(state, Kind::Node, "a", &raw, source).unwrap();
            state.nodes.contains_key("a")
        };
        assert!(apply(&mut state, UpdateSource::Response, "5", &["ours"]));
        state.start_list(Kind::Node);
        assert!(!apply(&mut state, UpdateSource::Response, "5", &[]));
        state.finish_list(Kind::Node);
        assert!(!apply(&mut state, UpdateSource::Watch, "4", &["ours"]));
        assert!(apply(&mut state, UpdateSource::Watch, "9", &["a successor's"]));
        assert!(apply(&mut state, UpdateSource::Response, "5", &[]));
    }
}
