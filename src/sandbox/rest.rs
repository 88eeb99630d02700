//! JSON over HTTP, for the API server and for the sandbox's control API.

use std::path::Path;

use anyhow::{Context, Result};
use http::{Method, Request, header::CONTENT_TYPE};
use kube::config::{Config, KubeConfigOptions, Kubeconfig};
use serde_json::Value;

#[derive(Clone)]
pub struct RestClient(pub kube::Client);

impl RestClient {
    pub fn from_url(url: &str) -> Result<Self> {
        Self::new(Config::new(url.parse()?))
    }

    pub async fn from_kubeconfig(path: &Path) -> Result<Self> {
        Self::new(Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default()).await?)
    }

    fn new(mut config: Config) -> Result<Self> {
        // Callers must see a 429 rather than a retry, and loopback is never behind the user's proxy.
        (config.default_retry, config.proxy_url) = (false, None);
        Ok(Self(config.try_into()?))
    }

    pub async fn get(&self, path: &str) -> kube::Result<Value> {
        self.send_request(Method::GET, path, "application/json", &Value::Null).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> kube::Result<Value> {
        self.send_request(Method::POST, path, "application/json", body).await
    }

    pub async fn delete(&self, path: &str, options: &Value) -> kube::Result<Value> {
        self.send_request(Method::DELETE, path, "application/json", options).await
    }

    /// A JSON merge patch: lists are replaced, and null removes a field.
    pub async fn patch(&self, path: &str, patch: &Value) -> kube::Result<Value> {
        self.send_request(Method::PATCH, path, "application/merge-patch+json", patch).await
    }

    /// A patch that merges the lists of built-in kinds, such as conditions, by their keys.
    pub async fn strategic_merge_patch(&self, path: &str, patch: &Value) -> kube::Result<Value> {
        self.send_request(Method::PATCH, path, "application/strategic-merge-patch+json", patch).await
    }

    /// Creates or updates an object of any kind, as `kubectl apply --server-side` does.
    pub async fn apply(&self, object: &Value) -> Result<Value> {
        let version = object["apiVersion"].as_str().context("an object has no apiVersion")?;
        let kind = self.list_kinds(version).await?.into_iter().find(|kind| object["kind"] == kind.name);
        let kind = kind.with_context(|| format!("{version} has no kind {}", object["kind"]))?;
        let name = object["metadata"]["name"].as_str().context("an object has no name")?;
        let collection = kind.format_path(Some(object["metadata"]["namespace"].as_str().unwrap_or("default")));
        let path = format!("{collection}/{name}?fieldManager=sandbox&force=true");
        Ok(self.send_request(Method::PATCH, &path, "application/apply-patch+yaml", object).await?)
    }

    /// The kinds of an API version such as `apps/v1`.
    pub async fn list_kinds(&self, version: &str) -> kube::Result<Vec<ResourceKind>> {
        let root = if version.contains('/') { format!("/apis/{version}") } else { format!("/api/{version}") };
        let listed = self.get(&root).await?;
        let kinds = as_array(&listed["resources"]).iter().map(|resource| ResourceKind {
            name: as_str(&resource["kind"]).into(),
            plural: as_str(&resource["name"]).into(),
            namespaced: resource["namespaced"] == true,
            root: root.clone(),
        });
        Ok(kinds.filter(|kind| !kind.plural.contains('/')).collect())
    }

    async fn send_request(&self, method: Method, path: &str, content_type: &str, body: &Value) -> kube::Result<Value> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = Request::builder().method(method).uri(path).header(CONTENT_TYPE, content_type).body(body);
        self.0.request(request.map_err(kube::Error::HttpError)?).await
    }
}

pub struct ResourceKind {
    pub name: String,
    pub plural: String,
    namespaced: bool,
    root: String,
}

impl ResourceKind {
    /// Returns the collection path for `namespace`, or for all namespaces if it is `None`.
    pub fn format_path(&self, namespace: Option<&str>) -> String {
        match namespace.filter(|_| self.namespaced) {
            Some(namespace) => format!("{}/namespaces/{namespace}/{}", self.root, self.plural),
            None => format!("{}/{}", self.root, self.plural),
        }
    }
}

/// Returns `value` as a string, or an empty string if it has another type.
pub fn as_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the items of `value`, or an empty slice if it is not an array.
pub fn as_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Applies a JSON merge patch (RFC 7386).
pub(super) fn apply_merge_patch(target: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else { return target.clone_from(patch) };
    let mut fields = target.as_object_mut().map(std::mem::take).unwrap_or_default();
    for (key, change) in changes {
        if change.is_null() {
            fields.remove(key);
        } else {
            apply_merge_patch(fields.entry(key).or_insert(Value::Null), change);
        }
    }
    *target = fields.into();
}
