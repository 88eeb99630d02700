//! The real etcd, kube-apiserver, kube-controller-manager and kube-scheduler, on loopback.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tempfile::TempDir;

use super::process::{Port, Process};
use super::rest::{RestClient, as_str};
use super::{CLUSTER, Options, tools};

/// Enables only the controllers that workloads, PodDisruptionBudgets, volumes and nodes need. The others would only
/// cost time.
pub const CONTROLLER_MANAGER_FLAGS: &str = "--leader-elect=false --secure-port=0 --kube-api-qps=200 \
    --kube-api-burst=400 --node-monitor-period=1s --controllers=deployment,replicaset,statefulset,daemonset,job,cronjob,\
    disruption,garbagecollector,podgc,nodelifecycle,taint-eviction-controller,namespace,serviceaccount,\
    persistentvolume-binder,pv-protection,pvc-protection,ephemeral-volume,clusterrole-aggregation";
const START_TIMEOUT: Duration = Duration::from_secs(300);

pub struct ControlPlane {
    pub api: RestClient,
    pub endpoint: String,
    /// The serving certificate as PEM, in base64.
    pub certificate_authority: String,
    processes: Vec<Process>,
    /// Keys and etcd's data. Dropped after the processes that use it.
    state_dir: TempDir,
    _port: Port,
}

impl ControlPlane {
    /// Writes `kubeconfig` and the programs' logs into `dir`.
    pub async fn start(dir: &Path, options: &Options) -> Result<Self> {
        let (state_dir, port) = (tempfile::Builder::new().prefix(".state-").tempdir_in(dir)?, Port::reserve()?);
        let endpoint = format!("https://127.0.0.1:{}", port.number);
        let serving = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned(), "localhost".to_owned()])?;
        let certificate_authority = BASE64_STANDARD.encode(serving.cert.pem());
        let service_account_key = rcgen::KeyPair::generate()?;
        // An otherwise unused key pair serves as the source of secure random bytes.
        let token: String = rcgen::KeyPair::generate()?.public_key_raw().iter().map(|b| format!("{b:02x}")).collect();
        let audit = json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]}]});
        for (name, content) in [
            ("serving.crt", serving.cert.pem()),
            ("serving.key", serving.signing_key.serialize_pem()),
            ("accounts.pub", service_account_key.public_key_pem()),
            ("accounts.key", service_account_key.serialize_pem()),
            ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
            ("audit.json", audit.to_string()),
        ] {
            write_secret(&state_dir.path().join(name), &content)?;
        }
        let kubeconfig = dir.join("kubeconfig");
        let config = json!({"apiVersion": "v1", "kind": "Config", "current-context": CLUSTER,
            "clusters": [{"name": CLUSTER, "cluster": {"server": endpoint, "certificate-authority-data": certificate_authority}}],
            "users": [{"name": CLUSTER, "user": {"token": token}}],
            "contexts": [{"name": CLUSTER, "context": {"cluster": CLUSTER, "user": CLUSTER}}]});
        write_secret(&kubeconfig, &format!("{config:#}\n"))?;

        let api = RestClient::from_kubeconfig(&kubeconfig).await?;
        let mut apiserver_args = vec![format!("--secure-port={}", port.number)];
        let mut plane = Self { api, endpoint, certificate_authority, processes: Vec::new(), state_dir, _port: port };
        // These addresses name Unix socket files, which other users cannot open. etcd before 3.4.31 does not support
        // watch progress requests: without the notify interval, a watch from the latest revision on a rarely changed
        // kind times out.
        let etcd_flags = "--data-dir=etcd --unsafe-no-fsync --experimental-watch-progress-notify-interval=1s \
            --listen-client-urls=unix://etcd:1 --advertise-client-urls=unix://etcd:1 --listen-peer-urls=unix://etcd:2 \
            --initial-advertise-peer-urls=unix://etcd:2 --initial-cluster=default=unix://etcd:2 \
            --heartbeat-interval=10 --election-timeout=100";
        plane.spawn_component(dir, "etcd", etcd_flags, &[])?;
        if options.audit {
            apiserver_args.push("--audit-policy-file=audit.json".into());
            apiserver_args.push(format!("--audit-log-path={}", dir.join("audit.log").display()));
        }
        let apiserver_flags = "--etcd-servers=unix://etcd:1 --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
            --tls-cert-file=serving.crt --tls-private-key-file=serving.key --cert-dir=. --token-auth-file=tokens.csv \
            --authorization-mode=RBAC --enable-admission-plugins=OwnerReferencesPermissionEnforcement \
            --endpoint-reconciler-type=none --service-cluster-ip-range=10.100.0.0/16 \
            --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=accounts.pub \
            --service-account-signing-key-file=accounts.key --enable-priority-and-fairness=false --profiling=false";
        plane.wait_until(async |plane| plane.state_dir.path().join("etcd:1").exists()).await?;
        plane.spawn_component(dir, "kube-apiserver", apiserver_flags, &apiserver_args)?;
        plane.wait_until(async |plane| plane.api.0.request_text(build_readiness_request()).await.is_ok()).await?;

        // Before the controllers start: the garbage collector looks for new kinds only twice a minute.
        plane.install_resources(&options.definitions).await?;
        let scheduler_flags = "--leader-elect=false --secure-port=0 --kube-api-qps=200 --kube-api-burst=400";
        let arguments = [format!("--kubeconfig={}", kubeconfig.display())];
        plane.spawn_component(dir, "kube-scheduler", scheduler_flags, &arguments)?;
        if !options.bare {
            plane.spawn_component(dir, "kube-controller-manager", CONTROLLER_MANAGER_FLAGS, &arguments)?;
        }
        // Admission rejects pods in a namespace until it has a default ServiceAccount.
        for namespace in ["default", "kube-system"] {
            let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts");
            if options.bare {
                plane.api.post(&path, &json!({"metadata": {"name": "default"}})).await?;
            }
            plane.wait_until(async |plane| plane.api.get(&format!("{path}/default")).await.is_ok()).await?;
        }
        Ok(plane)
    }

    /// Fails if one of the programs has stopped.
    pub fn ensure_running(&mut self) -> Result<()> {
        self.processes.iter_mut().try_for_each(Process::ensure_running)
    }

    /// Major and minor, as in `1.34`.
    pub async fn fetch_version(&self) -> Result<String> {
        let version = self.api.0.apiserver_version().await?;
        Ok(format!("{}.{}", version.major, version.minor.trim_end_matches('+')))
    }

    /// Creates the custom resource definitions, and the DNS Service that provides the nodes' resolver address.
    async fn install_resources(&mut self, definitions: &[serde_json::Value]) -> Result<()> {
        let path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";
        futures::future::try_join_all(definitions.iter().map(|definition| self.api.post(path, definition))).await?;
        for spec in definitions.iter().map(|definition| &definition["spec"]) {
            let version = format!("{}/{}", as_str(&spec["group"]), as_str(&spec["versions"][0]["name"]));
            let is_served = async |plane: &Self| {
                let kinds = plane.api.list_kinds(&version).await.unwrap_or_default();
                kinds.iter().any(|kind| spec["names"]["kind"] == kind.name)
            };
            self.wait_until(is_served).await?;
        }
        let dns = json!({"apiVersion": "v1", "kind": "Service",
            "metadata": {"name": "kube-dns", "namespace": "kube-system"},
            "spec": {"clusterIP": "10.100.0.10", "ports": [{"name": "dns", "port": 53, "protocol": "UDP"}]}});
        self.wait_until(async |plane| plane.api.apply(&dns).await.is_ok()).await
    }

    fn spawn_component(&mut self, dir: &Path, program: &str, flags: &str, extra_args: &[String]) -> Result<()> {
        let mut command = Command::new(tools::find_program(program)?);
        command.args(flags.split_whitespace()).args(extra_args).current_dir(&self.state_dir).env_clear();
        // A higher GOGC trades memory for much less CPU time. etcd 3.4 runs on Arm only with ETCD_UNSUPPORTED_ARCH.
        command.env("GOGC", "300").envs(cfg!(target_arch = "aarch64").then_some(("ETCD_UNSUPPORTED_ARCH", "arm64")));
        self.processes.push(Process::spawn(&mut command, &dir.join(format!("{program}.log")))?);
        Ok(())
    }

    async fn wait_until(&mut self, ready: impl AsyncFn(&Self) -> bool) -> Result<()> {
        let started = Instant::now();
        while !ready(self).await {
            self.ensure_running()?;
            ensure!(started.elapsed() < START_TIMEOUT, "the control plane was not ready after {START_TIMEOUT:?}");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }
}

fn build_readiness_request() -> http::Request<Vec<u8>> {
    let mut request = http::Request::default();
    *request.uri_mut() = http::Uri::from_static("/readyz");
    request
}

fn write_secret(path: &Path, content: &str) -> Result<()> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    file.and_then(|mut file| file.write_all(content.as_bytes())).with_context(|| format!("writing {}", path.display()))
}
