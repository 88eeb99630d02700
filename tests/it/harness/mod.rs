//! A sandbox for one test: a real control plane, simulated AWS, and the controller under the chart's ServiceAccount.
//!
//! All methods are blocking, use JSON values, and panic on failure. A failed test prints the cluster's state and keeps
//! the logs.

mod cloud;
mod controller;
mod objects;
pub mod python;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, OnceLock};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use dovetail::sandbox::process::{Process, read_log_tail};
use dovetail::sandbox::rest::{ResourceKind, RestClient};
pub use dovetail::sandbox::rest::{as_array, as_str};
use dovetail::sandbox::tools;
pub use rustix::process::Signal;
use tempfile::TempDir;
use tokio::runtime::Runtime;

pub use self::controller::Controller;
pub use self::objects::{Watch, build_deployment, get_condition, get_name, is_ready};

pub const DOVETAIL: &str = env!("CARGO_BIN_EXE_dovetail");
pub const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Sized for a loaded machine. A passing test never waits this long.
const WAIT_TIMEOUT: Duration = Duration::from_secs(180);

pub struct Sandbox {
    /// A client with cluster administrator permissions.
    pub api: RestClient,
    /// The variables of the sandbox's `env` file.
    pub environment: BTreeMap<String, String>,
    control: RestClient,
    kinds: Vec<ResourceKind>,
    /// The kubeconfig of the chart's ServiceAccount.
    controller_kubeconfig: OnceLock<PathBuf>,
    logs: Mutex<Vec<PathBuf>>,
    runtime: Runtime,
    process: Process,
    dir: TempDir,
    _slot: File,
}

impl Sandbox {
    /// Starts a sandbox whose nodes boot in one second. No controller runs until [`Self::start_controller`] is called.
    pub fn start() -> Self {
        Self::with_flags(&[])
    }

    /// Starts `dovetail sandbox` with the additional `flags`.
    pub fn with_flags(flags: &[&str]) -> Self {
        let (tools, slot) = (tools::ensure_pinned_tools().unwrap(), acquire_slot());
        let dir = tempfile::Builder::new().prefix("dovetail-test-").tempdir().unwrap();
        let mut command = Command::new(DOVETAIL);
        command.args(["sandbox", "--no-controller", "--dir"]).arg(dir.path()).args(flags).env("PATH", tools);
        if !flags.contains(&"--boot-delay") {
            command.args(["--boot-delay", "1s"]);
        }
        let log = dir.path().join("sandbox.log");
        let mut process = Process::spawn(&mut command, &log).unwrap();
        let script = wait_for_value("the sandbox to start", || {
            process.ensure_running().unwrap();
            std::fs::read_to_string(dir.path().join("env")).ok()
        });
        let tokens = shlex::split(&script).unwrap();
        let exports = tokens.iter().filter_map(|token| token.split_once('=')).filter(|(name, _)| *name != "PATH");
        let environment: BTreeMap<String, String> = exports.map(|(name, value)| (name.into(), value.into())).collect();

        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let (api, control, kinds) = runtime.block_on(async {
            let api = RestClient::from_kubeconfig(environment["KUBECONFIG"].as_ref()).await.unwrap();
            let mut kinds = api.list_kinds("v1").await.unwrap();
            for group in as_array(&api.get("/apis").await.unwrap()["groups"]) {
                for version in as_array(&group["versions"]) {
                    kinds.extend(api.list_kinds(as_str(&version["groupVersion"])).await.unwrap());
                }
            }
            (api, RestClient::from_url(&environment["DOVETAIL_SANDBOX"]).unwrap(), kinds)
        });
        let (controller_kubeconfig, logs) = (OnceLock::new(), Mutex::new(vec![log]));
        Self { api, environment, control, kinds, controller_kubeconfig, logs, runtime, process, dir, _slot: slot }
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    /// Builds a command with only the sandbox's environment variables. `program` is `DOVETAIL`, `kubectl`, `helm` or a
    /// path.
    pub fn build_command(&self, program: &str) -> Command {
        let mut command = Command::new(tools::ensure_pinned_tools().unwrap().join(program));
        command.env_clear().envs(&self.environment).env("HOME", self.dir()).current_dir(ROOT);
        command
    }

    /// Runs kubectl and returns its stdout. Panics if it fails.
    #[track_caller]
    pub fn run_kubectl(&self, arguments: &[&str]) -> String {
        run_command(self.build_command("kubectl").args(arguments))
    }

    #[track_caller]
    pub fn wait_until(&self, description: &str, mut is_done: impl FnMut() -> bool) {
        wait_for_value(description, || is_done().then_some(()));
    }

    #[track_caller]
    pub fn wait_for_value<T>(&self, description: &str, poll: impl FnMut() -> Option<T>) -> T {
        wait_for_value(description, poll)
    }

    /// Asserts that `predicate` stays true for `seconds`.
    #[track_caller]
    pub fn assert_stable_for(&self, seconds: u64, description: &str, mut predicate: impl FnMut() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(seconds);
        self.wait_until(description, || {
            assert!(predicate(), "it did not stay true that {description}");
            Instant::now() > deadline
        });
    }

    fn print_diagnostics(&self) {
        for log in self.logs.lock().iter().flat_map(|logs| logs.iter()) {
            eprintln!("---- the end of {}\n{}", log.display(), read_log_tail(log, 40));
        }
        for listing in ["get nodepools,ec2nodeclasses,nodeclaims,nodes,pods -A -o wide", "events -A --types=Warning"] {
            if let Ok(output) =
                self.build_command("kubectl").args(listing.split(' ')).arg("--request-timeout=10s").output()
            {
                let lines = String::from_utf8_lossy(&output.stdout).lines().take(60).collect::<Vec<_>>().join("\n");
                eprintln!("---- kubectl {listing}\n{lines}");
            }
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if thread::panicking() {
            self.print_diagnostics();
            self.dir.disable_cleanup(true);
        }
        // SIGTERM comes first so that the sandbox reaps its child processes and removes etcd's data.
        let signaled_at = Instant::now();
        self.process.send_signal(Signal::TERM).ok();
        while matches!(self.process.poll_exit_status(), Ok(None)) && signaled_at.elapsed() < Duration::from_secs(10) {
            sleep(Duration::from_millis(20));
        }
    }
}

#[track_caller]
pub fn wait_for_value<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    // Set DOVETAIL_TEST_TIMEOUT=20 to shorten the timeout while debugging a test.
    let seconds = std::env::var("DOVETAIL_TEST_TIMEOUT").ok().map(|seconds| seconds.parse().unwrap());
    let (started, timeout) = (Instant::now(), seconds.map_or(WAIT_TIMEOUT, Duration::from_secs));
    loop {
        let poll_started = Instant::now();
        if let Some(value) = poll() {
            return value;
        }
        assert!(started.elapsed() < timeout, "waited {timeout:?} in vain for {description}");
        // Sleep in proportion to the duration of `poll`, so that polling does not starve the processes under test.
        sleep((poll_started.elapsed() * 3).clamp(Duration::from_millis(100), Duration::from_secs(2)));
    }
}

/// Runs `command` and returns its stdout. Panics if it fails.
#[track_caller]
pub fn run_command(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(
        output.status.success(),
        "{:?} {:?}: {}\n{stdout}{stderr}",
        command.get_program(),
        command.get_args(),
        output.status
    );
    stdout.into_owned()
}

/// Blocks until one of the lock files that limit concurrent control planes is free. Closing the returned file releases
/// it. Too many control planes would starve each other.
pub fn acquire_slot() -> File {
    let slot_count = thread::available_parallelism().map_or(2, usize::from).div_ceil(2) + 2;
    let dir = tools::ensure_pinned_tools().unwrap().with_file_name("test-slots");
    std::fs::create_dir_all(&dir).unwrap();
    loop {
        let mut files = (0..slot_count).map(|slot| File::create(dir.join(slot.to_string())).unwrap());
        match files.find(|file| file.try_lock().is_ok()) {
            Some(file) => return file,
            None => sleep(Duration::from_millis(250)),
        }
    }
}
