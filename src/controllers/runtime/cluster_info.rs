//! The cluster settings that nodes need to join, and the Kubernetes version that their images must match.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Service;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::aws::Aws;
use crate::bootstrap::ClusterConfig;
use crate::controllers::Context;

/// The interval between reads, as a multiple of the timing `refresh`.
const REFRESH_MULTIPLE: u32 = 5;

pub struct ClusterInfo {
    pub cluster: ClusterConfig,
    /// Such as `1.34`.
    pub version: String,
}

#[derive(Default)]
pub struct ClusterInfoCache(OnceCell<Mutex<Arc<ClusterInfo>>>);

impl ClusterInfoCache {
    /// Blocks only on the first read, so a hanging refresh delays no launch.
    pub async fn get(&self, ctx: &Context) -> anyhow::Result<Arc<ClusterInfo>> {
        let read_first =
            async || anyhow::Ok(Mutex::new(read_cluster(&ctx.client, &ctx.aws, ctx.timings.request).await?.into()));
        Ok(self.0.get_or_try_init(read_first).await?.lock().await.clone())
    }

    /// Never returns. A failed read leaves the cached value unchanged.
    pub async fn refresh_periodically(&self, ctx: &Context) {
        loop {
            sleep(ctx.timings.refresh * REFRESH_MULTIPLE).await;
            let Some(cached) = self.0.get() else { continue };
            match read_cluster(&ctx.client, &ctx.aws, ctx.timings.request).await {
                Ok(cluster_info) => *cached.lock().await = cluster_info.into(),
                Err(error) => warn!("could not read the cluster's version and DNS address: {error:#}"),
            }
        }
    }
}

pub async fn read_cluster(client: &kube::Client, aws: &Aws, request_timeout: Duration) -> anyhow::Result<ClusterInfo> {
    let read = async {
        let mut cluster = aws.cluster.clone();
        let service = kube::Api::<Service>::namespaced(client.clone(), "kube-system").get_opt("kube-dns").await?;
        cluster.dns = service.and_then(|service| service.spec?.cluster_ip).filter(|address| address != "None");
        if aws.settings.eks_control_plane {
            let (version, service_cidr) = aws.describe_cluster().await?;
            return Ok(ClusterInfo { cluster: ClusterConfig { service_cidr, ..cluster }, version });
        }
        // EKS reports its minor version as "34+".
        let server = client.apiserver_version().await?;
        Ok(ClusterInfo { cluster, version: format!("{}.{}", server.major, server.minor.trim_end_matches('+')) })
    };
    timeout(request_timeout, read).await.context("timed out").flatten()
}
