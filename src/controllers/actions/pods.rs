//! References and requests for pods, of which the state keeps only a summary.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::Resource;
use kube::api::ListParams;
use kube::core::{ObjectList, Request};

use crate::cluster::{Pod, PodInfo};
use crate::controllers::runtime::watch::{RawObject, get_object_key, record_object};
use crate::controllers::state::versions::UpdateSource;
use crate::controllers::{Context, Kind};

pub fn to_object_reference(pod: &PodInfo) -> ObjectReference {
    ObjectReference {
        api_version: Some("v1".into()),
        kind: Some("Pod".into()),
        namespace: Some(pod.namespace().into()),
        name: Some(pod.name().into()),
        uid: pod.uid.as_deref().map(Into::into),
        ..ObjectReference::default()
    }
}

pub fn build_pod_request(pod: &PodInfo) -> Request {
    Request::new(Pod::url_path(&(), Some(pod.namespace())))
}

/// Lists the pods of `node` into the state, bypassing every cache. Call it before an irreversible action.
pub async fn refresh_node_pods(ctx: &Context, node: &str) -> anyhow::Result<()> {
    let _permit = ctx.rate_limiter.pod_lists.acquire().await?;
    let params = ListParams::default().fields(&format!("spec.nodeName={node}"));
    let response = ctx.send_request(Request::new(Pod::url_path(&(), None)).list(&params)?).await?;
    for raw in serde_json::from_str::<ObjectList<RawObject>>(&response)? {
        record_object(ctx, Kind::Pod, &raw, UpdateSource::Response).await;
        let key = get_object_key(raw.meta());
        anyhow::ensure!(
            !ctx.lock_state().await.is_unreadable(Kind::Pod, &key),
            "the pod {key} on {node} cannot be read"
        );
    }
    Ok(())
}

#[cfg(test)]
pub mod tests {
    use std::sync::Arc;

    use serde_json::Value;

    use super::*;
    use crate::controllers::state::tests::create_empty_state;

    /// The state's summary of each of `pods`, in the same order.
    pub fn build_pod_infos(pods: impl IntoIterator<Item = Value>) -> Vec<Arc<PodInfo>> {
        let mut state = create_empty_state();
        let build_pod_info = |pod: Value| {
            let key = format!("default/{}", pod["metadata"]["name"].as_str().unwrap());
            state.store_object(Kind::Pod, &key, &pod.to_string()).unwrap();
            state.snapshot.get_pod(&key).unwrap().clone()
        };
        pods.into_iter().map(build_pod_info).collect()
    }
}
