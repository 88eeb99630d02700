//! Leader election on Karpenter's lease, by the rules of its client library, so that only one of the two ever acts.

use anyhow::Context as _;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use kube::api::{Api, ListParams, PostParams};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::connection::Connection;
use super::write_guard::LeaseValidity;
use crate::controllers::Context;
use crate::controllers::state::lock::check_liveness;

pub struct Election<'a> {
    ctx: &'a Context,
    connection: Connection,
    namespace: &'a str,
    identity: String,
    /// The lease as last read, and when it last changed. Expiry is measured by our own clock, never the holder's.
    observed: Option<(LeaseSpec, Instant)>,
    /// The last logged role, so that only changes are logged.
    role: String,
}

impl<'a> Election<'a> {
    pub fn new(ctx: &'a Context, connection: Connection) -> Self {
        let configured = ctx.settings.leader_election_namespace.as_deref().filter(|namespace| !namespace.is_empty());
        let hostname = std::env::var("HOSTNAME").unwrap_or_default();
        let identity = format!("dovetail_{hostname}_{:016x}", fastrand::u64(..));
        let namespace = configured.unwrap_or(ctx.get_namespace());
        Self { ctx, connection, namespace, identity, observed: None, role: String::new() }
    }

    /// Allows writes for as long as we hold the lease. Never returns.
    pub async fn run(&mut self) {
        let Context { settings, timings, write_guard, .. } = self.ctx;
        if settings.shadow || settings.disable_leader_election || !settings.groups.leader_elect {
            write_guard.set_lease_validity(if settings.shadow {
                LeaseValidity::None
            } else {
                LeaseValidity::Unlimited
            });
            return std::future::pending().await;
        }
        loop {
            self.update_role().await;
            if write_guard.is_leader() {
                let competitor = wait_for_competitor(self.ctx, self.connection.clone(), self.namespace);
                tokio::select! {
                    () = self.renew_while_leading() => {}
                    () = competitor => write_guard.set_lease_validity(LeaseValidity::None),
                }
            } else {
                sleep(timings.lease_renewal.mul_f64(0.4 + fastrand::f64() / 10.0)).await;
            }
        }
    }

    async fn renew_while_leading(&mut self) {
        while self.ctx.write_guard.is_leader() {
            sleep(self.ctx.timings.lease_renewal).await;
            self.update_role().await;
        }
    }

    async fn update_role(&mut self) {
        match timeout(self.ctx.timings.lease_deadline / 2, self.try_acquire_or_renew())
            .await
            .context("timed out")
            .flatten()
        {
            Ok(role) if role == self.role => {}
            Ok(role) => {
                info!("{role}");
                self.role = role;
            }
            Err(error) => {
                warn!("could not take or renew the lease: {error:#}");
                self.connection.reset_on_timeout(&error);
            }
        }
    }

    /// Acquires or renews the lease if that is allowed, and returns a description of our role. A renewal is one `get`
    /// and one `update`: the API server gives its `leader-election` priority to those verbs, and not to `list`.
    async fn try_acquire_or_renew(&mut self) -> anyhow::Result<String> {
        // A replica that cannot act lets the lease expire, so that a standby takes over.
        check_liveness(&self.ctx.state, self.ctx.timings.liveness)?;
        if self.ctx.write_guard.has_stale_watch() {
            return Ok("standing by: a watch is stale".into());
        }
        let name = self.ctx.settings.get_lease_name();
        if !self.ctx.write_guard.is_leader()
            && let Some(competitor) = find_competing_lease(self.ctx, &self.connection, self.namespace).await?
        {
            self.release_lease().await?;
            return Ok(format!("standing by: another autoscaler holds the lease {competitor}"));
        }
        let started = Instant::now();
        let stored = self.build_lease_api().get_opt(name).await?;
        let spec = stored.as_ref().and_then(|lease| lease.spec.clone()).unwrap_or_default();
        let unchanged_since = match &self.observed {
            Some((observed_spec, since)) if *observed_spec == spec => *since,
            _ => self.observed.insert((spec.clone(), Instant::now())).1,
        };
        if let Some(holder) = get_holder(&spec).filter(|holder| *holder != self.identity) {
            self.ctx.write_guard.set_lease_validity(LeaseValidity::None);
            if unchanged_since.elapsed() < get_lease_duration(&spec).unsigned_abs() {
                return Ok(format!("standing by: {holder} holds the lease {}/{name}", self.namespace));
            }
        }
        let spec = Some(self.build_renewed_spec(spec));
        let params = PostParams::default();
        match stored {
            Some(lease) => self.build_lease_api().replace(name, &params, &Lease { spec, ..lease }).await?,
            None => {
                let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
                self.build_lease_api().create(&params, &Lease { metadata, spec }).await?
            }
        };
        self.ctx.write_guard.set_lease_validity(LeaseValidity::Until(started + self.ctx.timings.lease_deadline));
        Ok(format!("leading: holding the lease {}/{name}", self.namespace))
    }

    fn build_renewed_spec(&self, mut spec: LeaseSpec) -> LeaseSpec {
        let now = Some(MicroTime(Timestamp::now()));
        if get_holder(&spec) != Some(&self.identity) {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = now.clone();
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        let lease_duration_seconds = Some(self.ctx.timings.lease.as_secs_f64().ceil() as i32);
        LeaseSpec { renew_time: now, lease_duration_seconds, ..spec }
    }

    /// Denies writes, then releases the lease if it is ours, so that a standby need not wait for it to expire.
    pub async fn release_lease(&self) -> anyhow::Result<()> {
        self.ctx.write_guard.set_lease_validity(LeaseValidity::None);
        let name = self.ctx.settings.get_lease_name();
        if self.observed.is_some()
            && let Some(mut lease) = self.build_lease_api().get_opt(name).await?
            && let Some(spec) = lease.spec.as_mut().filter(|spec| get_holder(spec) == Some(&self.identity))
        {
            spec.holder_identity = Some(String::new());
            self.build_lease_api().replace(name, &PostParams::default(), &lease).await?;
        }
        Ok(())
    }

    fn build_lease_api(&self) -> Api<Lease> {
        Api::namespaced(self.connection.client(), self.namespace)
    }
}

/// An active lease with another autoscaler's name or ours, other than our own in `own_namespace`.
async fn find_competing_lease(
    ctx: &Context,
    connection: &Connection,
    own_namespace: &str,
) -> anyhow::Result<Option<String>> {
    let own_name = ctx.settings.get_lease_name();
    for name in std::collections::BTreeSet::from_iter(ctx.settings.list_competing_leases().chain([own_name])) {
        let params = ListParams::default().fields(&format!("metadata.name={name}")).match_any();
        for lease in Api::<Lease>::all(connection.client()).list(&params).await? {
            let (namespace, spec) = (lease.metadata.namespace.unwrap_or_default(), lease.spec.unwrap_or_default());
            let renewal_age = spec.renew_time.as_ref().map(|renew_time| Timestamp::now().duration_since(renew_time.0));
            let is_active = get_holder(&spec).is_some()
                && renewal_age.is_some_and(|renewal_age| renewal_age < get_lease_duration(&spec));
            if is_active && (namespace.as_str(), name) != (own_namespace, own_name) {
                return Ok(Some(format!("{namespace}/{name}")));
            }
        }
    }
    Ok(None)
}

/// Runs concurrently with the renewals, so that a slow or rejected list delays none of them.
async fn wait_for_competitor(ctx: &Context, mut connection: Connection, own_namespace: &str) {
    loop {
        sleep(ctx.timings.lease_renewal).await;
        let search = timeout(ctx.timings.lease_deadline, find_competing_lease(ctx, &connection, own_namespace));
        match search.await.context("timed out").flatten() {
            Ok(Some(_)) => return,
            Ok(None) => {}
            Err(error) => {
                warn!("could not list the leases of other autoscalers: {error:#}");
                connection.reset_on_timeout(&error);
            }
        }
    }
}

fn get_holder(spec: &LeaseSpec) -> Option<&str> {
    spec.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

fn get_lease_duration(spec: &LeaseSpec) -> SignedDuration {
    SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or(0).into())
}
