//! Detaches a Deployment's only pod from its ReplicaSet, and reattaches it if its node is not removed.
//!
//! The Deployment is never modified, so neither a pod autoscaler nor a GitOps tool has anything to revert.

use std::sync::Arc;

use futures::future::try_join_all;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;

use crate::cluster::{PodInfo, SURGED_FROM};
use crate::controllers::Context;

/// The label that a ReplicaSet adds to its Deployment's selector. Its value is the suffix of the ReplicaSet's name.
const TEMPLATE_HASH_LABEL: &str = "pod-template-hash";

async fn update_pod(ctx: &Context, pod_info: &PodInfo, edit: impl Fn(&mut Pod)) -> anyhow::Result<Option<Pod>> {
    let mut reference = Pod::default();
    let metadata = &mut reference.metadata;
    (metadata.name, metadata.namespace, metadata.uid) =
        (Some(pod_info.name().into()), Some(pod_info.namespace().into()), pod_info.uid.as_deref().map(Into::into));
    let Some(pod) = ctx.get_uncached(&reference).await? else { return Ok(None) };
    ctx.update_object(&pod, edit).await.map(Some)
}

pub async fn detach_pod(ctx: &Context, pod_info: &Arc<PodInfo>) -> anyhow::Result<()> {
    {
        let state = &mut *ctx.lock_state().await;
        state.placeholders.add_placeholder(&mut state.snapshot, pod_info);
    }
    let detach = |pod: &mut Pod| {
        let is_replica_set = |owner: &mut OwnerReference| owner.controller == Some(true) && owner.kind == "ReplicaSet";
        let owner = pod.owner_references_mut().extract_if(.., is_replica_set).next();
        if let Some(OwnerReference { name, uid, .. }) = owner {
            pod.labels_mut().remove(TEMPLATE_HASH_LABEL);
            pod.annotations_mut().insert(SURGED_FROM.into(), format!("{name}/{uid}"));
        }
    };
    if let Some(pod) = update_pod(ctx, pod_info, detach).await? {
        ctx.events.publish_normal(&pod, "Surging", "The pod serves on until its successor is Ready");
    }
    Ok(())
}

/// Reattaches surged pods whose node is not being removed. The ReplicaSet then has one extra pod, and deletes an
/// unready pod before a ready one.
pub async fn reattach_pods(ctx: &Context) -> anyhow::Result<()> {
    let retained: Vec<_> = {
        let snapshot = &ctx.lock_state().await.snapshot;
        let is_retained = |pod: &&Arc<PodInfo>| {
            snapshot.settings().surge
                && snapshot.get_pod_node(pod).is_some_and(|node| !snapshot.is_marked_for_deletion(node))
        };
        snapshot.list_surged_pods().filter(is_retained).cloned().collect()
    };
    let restore = |pod: &mut Pod| {
        let annotation = pod.annotations_mut().remove(SURGED_FROM).unwrap_or_default();
        if let Some((name, uid)) = annotation.split_once('/') {
            pod.labels_mut().insert(TEMPLATE_HASH_LABEL.into(), name.rsplit('-').next().unwrap_or_default().into());
            let (api_version, kind) = ("apps/v1".into(), "ReplicaSet".into());
            let owner = OwnerReference {
                api_version,
                kind,
                name: name.into(),
                uid: uid.into(),
                controller: Some(true),
                block_owner_deletion: None,
            };
            pod.owner_references_mut().push(owner);
        }
    };
    try_join_all(Vec::from_iter(retained.iter().map(|pod| update_pod(ctx, pod, restore)))).await.map(drop)
}
