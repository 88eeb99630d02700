//! The command-line interface. Each subcommand has its own module.

mod catalog;
mod convert;
#[cfg(feature = "controller")]
mod doctor;
mod explain;
mod explain_node;
mod groups;
mod input;
#[cfg(feature = "controller")]
mod live;
mod nodes;
#[cfg(feature = "controller")]
mod pause;
mod plan;
#[cfg(feature = "controller")]
mod run;
#[cfg(feature = "sandbox")]
mod sandbox;
#[cfg(feature = "controller")]
mod status;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// A Kubernetes node autoscaler for AWS.
#[derive(Parser)]
#[command(name = "dovetail", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the nodes that Dovetail would launch or remove, for manifests or the current cluster
    Plan(plan::Args),
    /// Say why a pod has no node, or why a node stays
    #[command(subcommand)]
    Explain(explain::Args),
    /// Show pools and nodes with their use and cost, and the pods that wait
    #[cfg(feature = "controller")]
    Status(status::Args),
    /// Stop consolidation and the replacement of drifted nodes, until `resume`
    #[cfg(feature = "controller")]
    Pause(pause::Args),
    /// End a pause
    #[cfg(feature = "controller")]
    Resume(input::ClusterArgs),
    /// Check whether launches will work in this AWS account, and say how to fix what would not
    #[cfg(feature = "controller")]
    Doctor(Box<doctor::Args>),
    /// Run the controller
    #[cfg(feature = "controller")]
    Run(Box<crate::controllers::Settings>),
    /// Run a local control plane with simulated AWS and kubelets
    #[cfg(feature = "sandbox")]
    Sandbox(sandbox::Args),
    /// Rewrite Karpenter's v1beta1 manifests, or node groups, as v1 manifests, and say what changes in meaning
    Convert(convert::Args),
    /// Write a region's instance types and prices, for `plan --catalog`
    Catalog(catalog::Args),
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let outcome: anyhow::Result<()> = match Cli::parse().command {
        Command::Plan(args) => plan::run(args),
        Command::Explain(args) => explain::run(args),
        #[cfg(feature = "controller")]
        Command::Status(args) => status::run(args),
        #[cfg(feature = "controller")]
        Command::Run(settings) => run::run(*settings),
        #[cfg(feature = "sandbox")]
        Command::Sandbox(args) => sandbox::run(args),
        #[cfg(feature = "controller")]
        Command::Pause(args) => pause::pause_disruption(args),
        #[cfg(feature = "controller")]
        Command::Resume(cluster) => pause::resume_disruption(cluster),
        #[cfg(feature = "controller")]
        Command::Doctor(args) => doctor::run(*args),
        Command::Convert(args) => convert::run(args),
        Command::Catalog(args) => catalog::run(args),
        Command::Completions { shell } => {
            let (mut command, mut script) = (<Cli as clap::CommandFactory>::command(), Vec::new());
            clap_complete::generate(shell, &mut command, "dovetail", &mut script);
            terminal::print_output(&String::from_utf8_lossy(&script)).map_err(Into::into)
        }
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("dovetail: {}", terminal::escape_control_chars(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}
