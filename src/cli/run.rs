//! `dovetail run`: the controller.

use anyhow::{Context, Result, ensure};

use crate::controllers::{self, Settings};

pub fn run(settings: Settings) -> Result<()> {
    ensure!(
        settings.serves_pools() || settings.serves_groups(),
        "the cluster name is missing: set CLUSTER_NAME or --cluster-name to the EKS cluster's name. To scale only node \
         groups, name them with --nodes or --node-group-auto-discovery"
    );
    // A plan occupies one thread while it runs, and the lease needs another.
    let threads = std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, 4));
    tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?.block_on(async {
        let cluster = kube::Config::infer().await;
        let cluster = cluster.map_err(|cause| anyhow::anyhow!("{cause}"));
        controllers::run(settings, cluster.context("no Kubernetes cluster was found: run in a pod, or set KUBECONFIG")?)
            .await
    })
}
