//! Kubernetes objects. A kind is named by its plural, and an object as `name` or `namespace/name`.

use std::sync::{Arc, Mutex};

use dovetail::sandbox::rest::ResourceKind;
use futures::{AsyncBufReadExt, StreamExt};
use serde_json::{Value, json};

use super::{Sandbox, as_array, as_str};

impl Sandbox {
    /// Applies each document, server-side.
    #[track_caller]
    pub fn apply_yaml(&self, yaml: &str) {
        self.try_apply_yaml(yaml).unwrap();
    }

    /// Like `apply_yaml`, but returns the API server's error message.
    pub fn try_apply_yaml(&self, yaml: &str) -> Result<(), String> {
        let documents: Vec<Value> = serde_saphyr::from_multiple(yaml).unwrap();
        let mut objects = documents.iter().filter(|document| !document.is_null());
        objects.try_for_each(|object| {
            self.block_on(self.api.apply(object)).map(drop).map_err(|error| format!("{error:#}"))
        })
    }

    /// Creates the object, or applies it again, and returns it as stored.
    #[track_caller]
    pub fn create_object(&self, object: Value) -> Value {
        self.block_on(self.api.apply(&object)).unwrap()
    }

    /// Applies the NodePool and EC2NodeClass named `default`.
    #[track_caller]
    pub fn apply_default_pool(&self) {
        self.apply_yaml(include_str!("../../../examples/default.yaml"));
    }

    /// Creates a Deployment whose pods have the label `app: NAME`.
    #[track_caller]
    pub fn create_deployment(&self, name: &str, replicas: usize, cpu: &str, memory: &str) {
        self.create_object(build_deployment(name, replicas, cpu, memory));
    }

    #[track_caller]
    pub fn scale_deployment(&self, name: &str, replicas: usize) {
        self.patch_object("deployments", name, json!({"spec": {"replicas": replicas}}));
    }

    /// Lists the objects of `kind` in all namespaces.
    #[track_caller]
    pub fn list_objects(&self, kind: &str) -> Vec<Value> {
        self.list_by_selector(kind, "")
    }

    /// Lists the objects of `kind` that match the label `selector`, such as `app=web`.
    #[track_caller]
    pub fn list_by_selector(&self, kind: &str, selector: &str) -> Vec<Value> {
        self.query_objects(kind, "labelSelector", selector)
    }

    #[track_caller]
    pub fn list_events(&self, reason: &str) -> Vec<Value> {
        self.query_objects("events", "fieldSelector", &format!("reason={reason}"))
    }

    #[track_caller]
    pub fn get(&self, kind: &str, name: &str) -> Option<Value> {
        ignore_not_found(self.block_on(self.api.get(&self.get_object_path(kind, name))))
    }

    /// Applies a JSON merge patch.
    #[track_caller]
    pub fn patch_object(&self, kind: &str, name: &str, patch: Value) -> Value {
        self.block_on(self.api.patch(&self.get_object_path(kind, name), &patch)).unwrap()
    }

    /// Like `patch_object`, but ignores a 404.
    #[track_caller]
    pub fn try_patch_object(&self, kind: &str, name: &str, patch: Value) {
        ignore_not_found(self.block_on(self.api.patch(&self.get_object_path(kind, name), &patch)));
    }

    #[track_caller]
    pub fn patch_status(&self, kind: &str, name: &str, patch: Value) -> Value {
        self.block_on(self.api.patch(&format!("{}/status", self.get_object_path(kind, name)), &patch)).unwrap()
    }

    /// Deletes the object without waiting for finalizers. Ignores a 404.
    #[track_caller]
    pub fn delete_object(&self, kind: &str, name: &str) {
        ignore_not_found(
            self.block_on(
                self.api.delete(&self.get_object_path(kind, name), &json!({"propagationPolicy": "Background"})),
            ),
        );
    }

    /// Waits until exactly `count` pods of `app` are Ready and not being deleted, and returns them.
    #[track_caller]
    pub fn wait_for_ready_pods(&self, app: &str, count: usize) -> Vec<Value> {
        self.wait_for_value(&format!("{count} ready pods of {app}"), || {
            let mut pods = self.list_by_selector("pods", &format!("app={app}"));
            pods.retain(|pod| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null());
            (pods.len() == count).then_some(pods)
        })
    }

    /// Records an `ADDED` event for each existing object of `kind`, and then every later change.
    #[track_caller]
    pub fn start_watch(&self, kind: &str) -> Watch {
        let (api, path) = (self.api.clone(), self.find_kind(kind).format_path(None));
        let listed = self.block_on(api.get(&path)).unwrap();
        let existing = as_array(&listed["items"]).iter().map(|object| json!({"type": "ADDED", "object": object}));
        let watch = Watch(Arc::new(Mutex::new(existing.collect())));
        let (events, mut version) = (watch.0.clone(), listed["metadata"]["resourceVersion"].clone());
        self.runtime.spawn(async move {
            loop {
                let request = http::Request::get(format!("{path}?watch=1&resourceVersion={}", as_str(&version)));
                let stream = match api.0.request_stream(request.body(Vec::new()).unwrap()).await {
                    Ok(stream) => stream,
                    // The watch cache of a new CRD is still being filled.
                    Err(kube::Error::Api(status)) if status.code == 429 => {
                        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
                        continue;
                    }
                    Err(error) => {
                        return events.lock().unwrap().push(json!({"type": "ERROR", "object": error.to_string()}));
                    }
                };
                let mut lines = Box::pin(stream.lines());
                while let Some(Ok(mut event)) =
                    lines.next().await.map(|line| serde_json::from_str::<Value>(&line.unwrap_or_default()))
                {
                    if event["type"] != "ERROR" {
                        version = event["object"]["metadata"]["resourceVersion"].clone();
                        event["at"] = jiff::Timestamp::now().as_millisecond().into();
                    } else if event["object"]["code"] == 410 {
                        return events.lock().unwrap().push(event);
                    } else {
                        break;
                    }
                    events.lock().unwrap().push(event);
                }
            }
        });
        watch
    }

    #[track_caller]
    fn query_objects(&self, kind: &str, parameter: &str, value: &str) -> Vec<Value> {
        let query = form_urlencoded::Serializer::new(String::new()).append_pair(parameter, value).finish();
        let mut listed =
            self.block_on(self.api.get(&format!("{}?{query}", self.find_kind(kind).format_path(None)))).unwrap();
        listed["items"].as_array_mut().map(std::mem::take).unwrap_or_default()
    }

    #[track_caller]
    fn find_kind(&self, plural: &str) -> &ResourceKind {
        self.kinds.iter().find(|kind| kind.plural == plural).unwrap_or_else(|| panic!("no kind is called {plural}"))
    }

    #[track_caller]
    pub fn get_object_path(&self, kind: &str, name: &str) -> String {
        let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
        format!("{}/{name}", self.find_kind(kind).format_path(Some(namespace)))
    }
}

pub struct Watch(Arc<Mutex<Vec<Value>>>);

impl Watch {
    /// Returns the events in order, each as `{"type": "ADDED" | "MODIFIED" | "DELETED", "object": ..}`. A change also
    /// has `at`, the Unix time in milliseconds at which it was received.
    #[track_caller]
    pub fn get_events(&self) -> Vec<Value> {
        let events = self.0.lock().unwrap().clone();
        assert!(events.iter().all(|event| event["type"] != "ERROR"), "the watch broke off: {:?}", events.last());
        events
    }

    /// Returns the object of every `ADDED` event.
    #[track_caller]
    pub fn list_added(&self) -> Vec<Value> {
        self.get_events()
            .into_iter()
            .filter(|event| event["type"] == "ADDED")
            .map(|mut event| event["object"].take())
            .collect()
    }
}

#[track_caller]
fn ignore_not_found(response: kube::Result<Value>) -> Option<Value> {
    match response {
        Err(kube::Error::Api(status)) if status.code == 404 => None,
        response => Some(response.unwrap()),
    }
}

/// Builds a Deployment to customize and pass to [`Sandbox::create_object`].
pub fn build_deployment(name: &str, replicas: usize, cpu: &str, memory: &str) -> Value {
    let container = json!({"name": "app", "image": "app", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": {"matchLabels": {"app": name}},
            "template": {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container]}}}})
}

/// Returns the condition of `condition_type`, with its `status`, `reason` and `message`, or null if there is none.
pub fn get_condition<'a>(object: &'a Value, condition_type: &str) -> &'a Value {
    as_array(&object["status"]["conditions"])
        .iter()
        .find(|condition| condition["type"] == condition_type)
        .unwrap_or(&Value::Null)
}

pub fn is_ready(object: &Value) -> bool {
    get_condition(object, "Ready")["status"] == "True"
}

pub fn get_name(object: &Value) -> &str {
    as_str(&object["metadata"]["name"])
}
