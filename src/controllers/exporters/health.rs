//! The HTTP servers, and the endpoints that the kubelet probes.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context as _, ensure};
use axum::Router;
use axum::routing::{MethodRouter, get};
use http::StatusCode;
use http::header::CONNECTION;
use tokio::task::JoinSet;

use crate::controllers::runtime::write_guard::WriteDenied;
use crate::controllers::state::lock::check_liveness;
use crate::controllers::{Context, Settings, exporters};

/// IPv6 comes first: unless `net.ipv6.bindv6only` is set, its socket accepts IPv4 too.
const ALL_ADDRESSES: [IpAddr; 2] = [IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(Ipv4Addr::UNSPECIFIED)];
const CLUSTER_AUTOSCALER_PORT: u16 = 8085;

/// The listening sockets. They outlive the servers, so no connection is refused when one server replaces another.
pub struct Listeners {
    probes: Vec<TcpListener>,
    metrics: Vec<TcpListener>,
    /// Cluster Autoscaler serves both on one port.
    combined: Vec<TcpListener>,
}

impl Listeners {
    pub fn bind(settings: &Settings) -> anyhow::Result<Self> {
        let addresses = settings.bind_address.map_or(ALL_ADDRESSES.to_vec(), |address| vec![address]);
        let default_port = (!settings.serves_pools() && settings.metrics_port != 0).then_some(CLUSTER_AUTOSCALER_PORT);
        let bind = |port| if port == 0 { Ok(Vec::new()) } else { bind_port(&addresses, port) };
        Ok(Self {
            probes: bind(settings.health_probe_port)?,
            metrics: bind(settings.metrics_port)?,
            combined: bind(settings.groups.address.or(default_port).unwrap_or(0))?,
        })
    }

    /// Responds "live, but not ready" until the result is dropped. No client may keep a connection to these routes.
    pub fn serve_during_startup(&self) -> anyhow::Result<JoinSet<()>> {
        let respond = |status, text| get(async move || (status, [(CONNECTION, "close")], text));
        let respond_starting = || respond(StatusCode::SERVICE_UNAVAILABLE, "still connecting to Kubernetes and AWS");
        let probes = build_probe_routes(respond(StatusCode::OK, "ok"), respond_starting());
        self.serve_routes(probes, Router::new().route("/metrics", respond_starting()))
    }

    /// Serves the probes and the metrics until the result is dropped.
    pub fn serve(&self, ctx: &Arc<Context>) -> anyhow::Result<JoinSet<()>> {
        let (for_liveness, for_readiness) = (ctx.clone(), ctx.clone());
        let liveness = async move || to_response(check_liveness(&for_liveness.state, for_liveness.timings.liveness));
        let readiness = async move || to_response(check_readiness(&for_readiness));
        self.serve_routes(build_probe_routes(get(liveness), get(readiness)), exporters::build_routes(ctx.clone()))
    }

    fn serve_routes(&self, probes: Router, metrics: Router) -> anyhow::Result<JoinSet<()>> {
        let (combined, mut servers) = (probes.clone().merge(metrics.clone()), JoinSet::new());
        for (listeners, routes) in [(&self.probes, probes), (&self.metrics, metrics), (&self.combined, combined)] {
            for listener in listeners {
                let server = axum::serve(tokio::net::TcpListener::from_std(listener.try_clone()?)?, routes.clone());
                servers.spawn(async { server.await.unwrap_or_default() });
            }
        }
        Ok(servers)
    }
}

/// Listens on `port` at each of `addresses` that the host has. Fails if it has none, or if the port is taken.
fn bind_port(addresses: &[IpAddr], port: u16) -> anyhow::Result<Vec<TcpListener>> {
    let mut listeners = Vec::new();
    for (index, address) in addresses.iter().enumerate() {
        match TcpListener::bind((*address, port)) {
            Ok(listener) => {
                listener.set_nonblocking(true)?;
                listeners.push(listener);
            }
            Err(_) if !listeners.is_empty() => {}
            Err(error) if error.kind() != ErrorKind::AddrInUse && index + 1 < addresses.len() => {}
            Err(error) => return Err(error).with_context(|| format!("cannot listen on port {port} of {address}")),
        }
    }
    Ok(listeners)
}

fn build_probe_routes(liveness: MethodRouter, readiness: MethodRouter) -> Router {
    Router::new().route("/healthz", liveness.clone()).route("/health-check", liveness).route("/readyz", readiness)
}

fn to_response(outcome: anyhow::Result<()>) -> (StatusCode, String) {
    match outcome {
        Ok(()) => (StatusCode::OK, "ok".into()),
        Err(error) => (StatusCode::SERVICE_UNAVAILABLE, error.to_string()),
    }
}

fn check_readiness(ctx: &Context) -> anyhow::Result<()> {
    ensure!(ctx.synced.load(Ordering::Relaxed), "still reading the cluster");
    ensure!(!ctx.write_guard.is_crd_missing(), WriteDenied::CrdMissing);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::controllers::state::lock::StateLock;

    #[tokio::test]
    async fn liveness_fails_while_the_state_lock_is_held_past_the_timeout() {
        let (state, timeout) = (StateLock::new(()), Duration::from_millis(20));
        let get_status = |timeout| to_response(check_liveness(&state, timeout)).0;
        let guard = state.lock().await;
        tokio::time::sleep(timeout).await;
        assert_eq!(get_status(Duration::from_secs(3600)), StatusCode::OK);
        assert_eq!(get_status(timeout), StatusCode::SERVICE_UNAVAILABLE);
        drop(guard);
        assert_eq!(get_status(timeout), StatusCode::OK);
    }

    #[test]
    fn a_host_without_the_ipv6_address_listens_on_ipv4() {
        // The documentation prefix is on no interface, so binding to it fails as any IPv6 address does without IPv6.
        let (absent, loopback) = ("2001:db8::1".parse().unwrap(), IpAddr::V4(Ipv4Addr::LOCALHOST));
        let listeners = bind_port(&[absent, loopback], 0).unwrap();
        let address = listeners[0].local_addr().unwrap();
        assert_eq!((listeners.len(), address.ip()), (1, loopback));
        assert!(bind_port(&[absent], 0).is_err());
        assert!(bind_port(&[absent, loopback], address.port()).is_err());
    }
}
