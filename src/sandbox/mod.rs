//! This module uses nothing from the rest of the crate, because it could not test logic that it shared with the
//! controller.

mod aws;
mod control;
mod control_plane;
mod demo;
mod hardware;
mod kubelet;
pub mod process;
pub mod rest;
pub mod tools;
mod world;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use self::aws::{Aws, Endpoints};
pub use self::control_plane::CONTROLLER_MANAGER_FLAGS;
use self::control_plane::ControlPlane;
use self::demo::Demo;
use self::hardware::Region;
use self::process::Process;
use self::world::World;

/// The name of the cluster and of its queue.
pub const CLUSTER: &str = "sandbox";

pub struct Options {
    /// The text of a catalogue file.
    pub catalog: String,
    /// Custom resource definitions to install.
    pub definitions: Vec<serde_json::Value>,
    pub boot_delay: Duration,
    /// Omits kube-controller-manager.
    pub bare: bool,
    /// Enables the API server's audit log for every write.
    pub audit: bool,
}

/// A running sandbox. Dropping it stops all of its processes and tasks.
pub struct Sandbox {
    dir: PathBuf,
    environment: Vec<(&'static str, String)>,
    controller: Option<Process>,
    _tasks: JoinSet<()>,
    control_plane: ControlPlane,
    _lock: std::fs::File,
}

impl Sandbox {
    /// Writes `kubeconfig` and logs into `dir`, and last of all `env`, which shows that the sandbox is ready.
    pub async fn start(dir: &Path, options: &Options) -> Result<Self> {
        let region = Region::from_json(&options.catalog)?;
        let dir = std::path::absolute(dir)?;
        let lock = lock_directory(&dir)?;
        let control_plane = ControlPlane::start(&dir, options).await?;
        let ((aws_socket, aws_url), (control_socket, control_url)) = (bind_loopback().await?, bind_loopback().await?);
        let environment = vec![
            ("KUBECONFIG", dir.join("kubeconfig").display().to_string()),
            ("DOVETAIL_SANDBOX", control_url),
            ("AWS_ENDPOINT_URL", aws_url.clone()),
            ("AWS_REGION", region.name.clone()),
            ("AWS_ACCESS_KEY_ID", CLUSTER.into()),
            ("AWS_SECRET_ACCESS_KEY", CLUSTER.into()),
            ("AWS_CONFIG_FILE", "/dev/null".into()),
            ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null".into()),
            ("AWS_EC2_METADATA_DISABLED", "true".into()),
            ("CLUSTER_NAME", CLUSTER.into()),
            ("INTERRUPTION_QUEUE", CLUSTER.into()),
            ("SYSTEM_NAMESPACE", "kube-system".into()),
            ("LEADER_ELECTION_NAMESPACE", "kube-system".into()),
            ("BIND_ADDRESS", "127.0.0.1".into()),
            ("METRICS_PORT", "0".into()),
            ("HEALTH_PROBE_PORT", "0".into()),
        ];

        let world = World::new(&region, control_plane.fetch_version().await?, options.boot_delay);
        let endpoints = Endpoints {
            aws: aws_url,
            cluster: control_plane.endpoint.clone(),
            cluster_authority: control_plane.certificate_authority.clone(),
        };
        let (launch_sender, launch_receiver) = tokio::sync::mpsc::unbounded_channel();
        let aws = Aws::new(region, world, endpoints, launch_sender)?;
        let mut tasks = JoinSet::new();
        for (socket, router) in [(aws_socket, aws.build_router()), (control_socket, control::build_router(aws.clone()))]
        {
            tasks.spawn(async { axum::serve(socket, router).await.unwrap_or_default() });
        }
        tasks.spawn(aws.run_timers());
        tasks.spawn(kubelet::run(control_plane.api.clone(), launch_receiver));

        let sandbox = Self { dir, environment, controller: None, _tasks: tasks, control_plane, _lock: lock };
        sandbox.write_environment()?;
        Ok(sandbox)
    }

    /// Runs `command` with the sandbox's variables and none of the user's, logging to `controller.log`.
    pub fn start_controller(&mut self, command: &mut Command) -> Result<()> {
        command.env_clear().envs(self.environment.iter().cloned());
        self.controller = Some(Process::spawn(command, &self.dir.join("controller.log"))?);
        Ok(())
    }

    /// Waits until a child process exits, and returns an error that names it.
    pub async fn wait_for_failure(&mut self) -> anyhow::Error {
        loop {
            if let Err(error) = self
                .control_plane
                .ensure_running()
                .and_then(|()| self.controller.iter_mut().try_for_each(Process::ensure_running))
            {
                return error;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    /// Runs the demo scenario against the controller and prints its progress.
    pub async fn run_demo(&mut self) -> Result<()> {
        let demo = Demo::new(self)?;
        tokio::select! {
            outcome = demo.run() => outcome,
            error = self.wait_for_failure() => Err(error),
        }
    }

    fn get_env_var(&self, name: &str) -> &str {
        self.environment.iter().find(|(key, _)| *key == name).map_or("", |(_, value)| value)
    }

    fn write_environment(&self) -> Result<()> {
        let mut script = String::new();
        for (name, value) in &self.environment {
            script += &format!("export {name}={}\n", shlex::try_quote(value)?);
        }
        // For a user without a kubectl of their own.
        if let Some(tools) = tools::find_program("kube-apiserver")?.parent() {
            script += &format!("export PATH=\"$PATH\":{}\n", shlex::try_quote(&tools.to_string_lossy())?);
        }
        // Written atomically, so that a script that waits for the file never reads part of it.
        let temp_file = tempfile::NamedTempFile::new_in(&self.dir)?;
        std::fs::write(&temp_file, script)?;
        temp_file.persist(self.dir.join("env"))?;
        Ok(())
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        // The endpoints in these files are stale, and `env` would tell a script that the next sandbox in `dir` is
        // ready.
        for name in ["env", "kubeconfig"] {
            std::fs::remove_file(self.dir.join(name)).ok();
        }
    }
}

/// Locks `dir` exclusively. Fails if it contains an `env` or `kubeconfig` file that no sandbox wrote.
fn lock_directory(dir: &Path) -> Result<std::fs::File> {
    std::fs::create_dir_all(dir).with_context(|| format!("creating {}", dir.display()))?;
    let (marker, output_files) = (dir.join(".dovetail-sandbox"), ["env", "kubeconfig"].map(|name| dir.join(name)));
    if let Some(file) = output_files.iter().find(|file| file.exists() && !marker.exists()) {
        bail!("{} exists, and no sandbox wrote it; choose another --dir", file.display());
    }
    let lock = std::fs::File::create(&marker).with_context(|| format!("writing in {}", dir.display()))?;
    lock.try_lock().with_context(|| format!("another sandbox is running in {}", dir.display()))?;
    for file in output_files.iter().filter(|file| file.exists()) {
        std::fs::remove_file(file)?;
    }
    Ok(lock)
}

async fn bind_loopback() -> Result<(TcpListener, String)> {
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("listening on loopback")?;
    let url = format!("http://{}", socket.local_addr()?);
    Ok((socket, url))
}
