//! `dovetail sandbox`: a local cluster and a simulated AWS account for experiments.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::signal::unix::{SignalKind, signal};

use crate::sandbox::{Options, Sandbox};
use crate::{api, catalog};

#[derive(clap::Args)]
pub struct Args {
    /// Scale a Deployment up and down, print what happens to its nodes, and exit
    #[arg(long, conflicts_with_all = ["no_controller", "bare"])]
    demo: bool,
    /// Where to write kubeconfig, env and the logs [default: a temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Start no controller, so that you can run one yourself
    #[arg(long)]
    no_controller: bool,
    /// Instance types and prices, as `dovetail catalog` writes them [default: the built-in us-east-1]
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
    /// From an instance's launch until its node is Ready
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = parse_duration)]
    boot_delay: Duration,
    /// Leave out kube-controller-manager, which acts on hand-made Nodes and pods
    #[arg(long)]
    bare: bool,
    /// Have the API server record every write in audit.log
    #[arg(long)]
    audit: bool,
}

fn parse_duration(text: &str) -> Result<Duration> {
    let duration = if text == "0" { jiff::SignedDuration::ZERO } else { text.parse()? };
    Duration::try_from(duration).ok().filter(|duration| duration.as_secs() <= 86_400).context("not from 0s to 24h")
}

pub fn run(args: Args) -> Result<()> {
    let temporary = tempfile::Builder::new().prefix("dovetail-sandbox-").tempdir()?;
    let dir = args.dir.as_deref().unwrap_or(temporary.path());
    tokio::runtime::Runtime::new()?.block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let (mut terminate, mut hangup) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
        tokio::select! {
            outcome = run_sandbox(dir, &args) => return outcome,
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
        ensure!(!args.demo, "the demo was interrupted");
        Ok(())
    })
}

async fn run_sandbox(dir: &Path, args: &Args) -> Result<()> {
    let catalog = match &args.catalog {
        Some(path) => std::fs::read_to_string(path).with_context(|| format!("reading {}", path.display()))?,
        None => catalog::BUILTIN_JSON.into(),
    };
    let definitions = api::schema::generate_crds().into_iter().map(|(_, definition)| definition).collect();
    let options = Options { catalog, definitions, boot_delay: args.boot_delay, bare: args.bare, audit: args.audit };
    eprintln!("Starting a Kubernetes control plane and a simulated AWS account, both on loopback.");
    let mut sandbox = Sandbox::start(dir, &options).await?;
    if !args.no_controller {
        sandbox.start_controller(Command::new(std::env::current_exe()?).arg("run"))?;
    }
    if args.demo {
        return sandbox.run_demo().await;
    }
    let env = std::path::absolute(dir)?.join("env");
    eprintln!("Ready. In another terminal:\n\n  source {}", shlex::try_quote(&env.to_string_lossy())?);
    eprintln!("  kubectl apply -f examples/default.yaml -f examples/deployment.yaml\n  kubectl get nodeclaims -w");
    eprintln!("\nLogs are in {}. Ctrl-C stops everything.", dir.display());
    Err(sandbox.wait_for_failure().await)
}
