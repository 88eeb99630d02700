//! Deleting a CRD deletes every object of its kind, and so would drain every node. Dovetail suspends its writes
//! instead.

use std::sync::Arc;

use anyhow::Context as _;
use jiff::Timestamp;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, CustomResourceExt, ResourceExt};
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info, warn};

use crate::api::{Ec2NodeClass, NodeClaim, NodePool};
use crate::controllers::Context;

const RECOVERY_HINT: &str = "To keep the nodes, remove the ownerReferences of the Nodes, then the finalizers of the \
    NodeClaims and node classes, and apply the CRDs, classes and pools again. docs/settings.md has the commands";

/// The result of one read of the CRDs.
#[derive(Clone, Copy)]
pub struct CrdStatus {
    started_at: Instant,
    /// The first CRD that is absent or being deleted.
    pub missing: Option<&'static str>,
    /// When the NodePool CRD was created.
    pool_crd_created_at: Option<Timestamp>,
}

impl CrdStatus {
    pub async fn fetch_current(client: &kube::Client, settings: &crate::controllers::Settings) -> anyhow::Result<Self> {
        let crds = Api::<CustomResourceDefinition>::all(client.clone());
        let mut crd_status = Self { started_at: Instant::now(), missing: None, pool_crd_created_at: None };
        let names = [NodePool::crd_name(), NodeClaim::crd_name(), Ec2NodeClass::crd_name()];
        for name in names.into_iter().filter(|_| settings.serves_pools()) {
            let crd = timeout(settings.timings.request, crds.get_metadata_opt(name)).await.context("timed out")??;
            match crd.filter(|crd| crd.metadata.deletion_timestamp.is_none()) {
                None => return Ok(Self { missing: Some(name), ..crd_status }),
                Some(crd) if name == NodePool::crd_name() => {
                    crd_status.pool_crd_created_at = crd.creation_timestamp().map(|time| time.0)
                }
                Some(_) => {}
            }
        }
        Ok(crd_status)
    }
}

/// Denies writes while a CRD is missing, and allows them again when all exist. Concurrent callers share one read.
async fn check_crds(ctx: &Context) -> anyhow::Result<CrdStatus> {
    let requested_at = Instant::now();
    let mut last = ctx.crds.lock().await;
    if last.started_at < requested_at {
        *last = CrdStatus::fetch_current(&ctx.client, &ctx.settings).await?;
        match (ctx.write_guard.set_crd_missing(last.missing.is_some()), last.missing) {
            (true, Some(crd)) => {
                error!("the CRD {crd} is being deleted, so nothing is launched or drained. {RECOVERY_HINT}")
            }
            (true, None) => info!("the CRDs are back"),
            (false, _) => {}
        }
    }
    Ok(*last)
}

/// Returns false if the deletion of `claim` is a side effect of a CRD's deletion. That marks claims before the periodic
/// check can detect it, and they stay marked when the CRD is recreated.
pub async fn check_drain_allowed(ctx: &Context, claim: &NodeClaim) -> anyhow::Result<bool> {
    let crd_status = check_crds(ctx).await?;
    ctx.write_guard.check_allowed()?;
    let has_pool = claim.owner_references().iter().any(|owner| owner.kind == "NodePool");
    let predates_pool_crd = has_pool && claim.creation_timestamp().map(|time| time.0) < crd_status.pool_crd_created_at;
    if predates_pool_crd {
        let message =
            format!("This claim was deleted along with the NodePool CRD, and is not drained. {RECOVERY_HINT}");
        warn!(claim = claim.name_any(), "{message}");
        ctx.events.publish_warning(claim, "DrainRefused", message);
    }
    Ok(!predates_pool_crd)
}

pub async fn run(ctx: Arc<Context>) {
    loop {
        sleep(ctx.timings.crd_check).await;
        if let Err(error) = check_crds(&ctx).await {
            warn!("could not read the CRDs: {error:#}");
        }
    }
}
