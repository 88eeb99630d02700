//! The dependencies that all controllers share.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context as _, bail};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use tokio::sync::Mutex;

use super::crds::CrdStatus;
use super::events::EventSender;
use super::writes::RateLimiter;
use crate::api::{NodeClaim, labels};
use crate::aws::Aws;
use crate::cluster::Snapshot;
use crate::controllers::state::lock::{StateGuard, StateLock};
use crate::controllers::{EventRecorder, Settings, State, Timings, WriteGuard};
use crate::metrics;

#[derive(Default)]
pub struct GroupSync {
    /// Locked from the read of a group's size until the call that changes it has returned.
    pub resize_lock: tokio::sync::Mutex<()>,
    /// Notified when a plan needs a scale-up, or a starting node has changed.
    pub changed: tokio::sync::Notify,
}

pub struct Context {
    pub settings: Settings,
    pub timings: Timings,
    pub aws: Aws,
    /// For reads. Writes use the methods in `writes.rs`, which check the write guard.
    pub client: kube::Client,
    pub events: EventRecorder,
    pub write_guard: WriteGuard,
    pub facts: super::cluster_info::ClusterInfoCache,
    pub rate_limiter: RateLimiter,
    pub groups: GroupSync,
    /// Whether every kind has been listed once.
    pub synced: AtomicBool,
    pub crds: Mutex<CrdStatus>,
    pub state: StateLock<State>,
}

impl Context {
    /// Fails with a message that names what is missing: the cluster's name, the cluster, its CRDs, or AWS.
    pub async fn connect(settings: Settings, mut config: kube::Config) -> anyhow::Result<(Arc<Self>, EventSender)> {
        // kube would retry an eviction that a PodDisruptionBudget rejects for minutes, bypassing the write guard.
        config.default_retry = false;
        let (server, timings) = (config.cluster_url.clone(), settings.timings.clone());
        let ca_bundle =
            config.root_cert_file.as_ref().map(std::fs::read).transpose().context("cannot read the cluster's CA")?;
        let client = kube::Client::try_from(config)?;
        let crds = CrdStatus::fetch_current(&client, &settings).await;
        let crds = crds.with_context(|| format!("cannot read the Kubernetes cluster at {server}"))?;
        if let Some(crd) = crds.missing {
            bail!(
                "the CRD {crd} is missing or being deleted. The Helm chart installs it, as does `kubectl apply -f crds/`"
            );
        }

        let write_guard = WriteGuard::default();
        let aws_write_guard = write_guard.clone();
        let aws = Aws::connect(
            &settings.aws,
            ca_bundle,
            Arc::new(move || aws_write_guard.check_allowed().is_ok()),
            timings.aws_lag,
        )
        .await?;
        let state = State::new(Snapshot::new(aws.catalog(), settings.to_cluster_settings()), aws.serves_auto_mode());
        let (events, event_sender) = EventRecorder::new(write_guard.clone());
        let rate_limiter = RateLimiter::new(settings.kube_client_qps.get(), settings.kube_client_burst.get());
        let (state, crds, synced) = (StateLock::new(state), Mutex::new(crds), AtomicBool::new(false));
        Ok((
            Arc::new(Self {
                settings,
                timings,
                aws,
                client,
                events,
                write_guard,
                facts: Default::default(),
                groups: Default::default(),
                rate_limiter,
                synced,
                crds,
                state,
            }),
            event_sender,
        ))
    }

    /// The lock is exclusive and first in, first out. Never keep the guard across I/O.
    pub async fn lock_state(&self) -> StateGuard<'_, State> {
        self.state.lock().await
    }

    /// The namespace that Dovetail runs in.
    pub fn get_namespace(&self) -> &str {
        let configured = self.settings.system_namespace.as_deref().filter(|namespace| !namespace.is_empty());
        configured.unwrap_or(self.client.default_namespace())
    }

    /// An empty ConfigMap called `name` in Dovetail's namespace, labelled as managed by Dovetail.
    pub fn build_config_map(&self, name: &str) -> ConfigMap {
        let mut map = ConfigMap::default();
        (map.metadata.name, map.metadata.namespace) = (Some(name.into()), Some(self.get_namespace().into()));
        map.labels_mut().insert("app.kubernetes.io/managed-by".into(), "dovetail".into());
        map
    }

    /// Publishes a warning event on `claim` and on its Node.
    pub async fn publish_claim_warning(&self, claim: &NodeClaim, reason: &'static str, message: &str) {
        if let Some(node) =
            self.lock_state().await.snapshot.get_node(&crate::cluster::NodeId::Claim(claim.name_any().into()))
        {
            self.events.publish_for_node(node, |object_ref| {
                crate::controllers::PendingEvent::warning(object_ref, reason, message)
            });
        }
    }

    /// Deletes `claim`, which starts the termination of its node. `reason` is a metric label, such as `expired`.
    pub async fn delete_claim(&self, claim: &NodeClaim, reason: &str) -> anyhow::Result<()> {
        if claim.metadata.deletion_timestamp.is_none() {
            self.delete_object(claim).await?;
            let [pool, capacity_type] =
                [labels::NODE_POOL, labels::CAPACITY_TYPE].map(|key| claim.get_label(key).unwrap_or_default());
            metrics::CLAIMS_DISRUPTED.inc([reason, pool, capacity_type]);
            tracing::info!(claim = claim.name_any(), node = claim.node_name(), reason, "deleted a claim");
        }
        Ok(())
    }
}
