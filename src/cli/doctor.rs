//! `dovetail doctor`: whether launches will work in this account, and the fix for each fault.

use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;

use super::input::ClusterArgs;
use super::live;
use super::terminal::{self, Format, escape_control_chars, format_count};
use crate::api::duration;
use crate::controllers::doctor::{self, Check, Status};

#[derive(clap::Args)]
pub struct Args {
    /// Check the permissions of this IAM role [default: those of the caller]
    #[arg(long, value_name = "ARN")]
    role_arn: Option<String>,
    /// Also have the running controller launch one small node of a class, wait until it is Ready, and remove it
    #[arg(long, value_name = "CLASS", num_args = 0..=1, default_missing_value = "")]
    launch_test: Option<String>,
    /// How long that node may take to become Ready
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration::parse_flag)]
    #[arg(requires = "launch_test")]
    launch_timeout: Duration,
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[command(flatten)]
    aws: crate::aws::Settings,
}

#[derive(Serialize)]
struct DoctorReport<'a> {
    checks: &'a [Check],
}

pub fn run(args: Args) -> anyhow::Result<()> {
    ensure!(
        args.aws.cluster_name.as_ref().is_some_and(|name| !name.is_empty()),
        "the cluster name is missing: set CLUSTER_NAME or --cluster-name, or run this command in the controller's pod"
    );
    let mut checks = live::block_on(async {
        let client = live::connect_client(&args.cluster).await?;
        let (mut checks, inventory) = doctor::run_checks(&client, &args.aws, args.role_arn.as_deref()).await;
        if let Some(class_name) = &args.launch_test {
            checks.push(doctor::test_launch(&client, &inventory, class_name, args.launch_timeout).await);
        }
        Ok(checks)
    })?;
    checks.sort_by_key(|check| check.finding.status);
    terminal::print_output(&args.output.render(&DoctorReport { checks: &checks }, || format_checks(&checks))?)?;
    let failure_count = count_checks(&checks, Status::Failed);
    ensure!(failure_count == 0, "{} failed", format_count(failure_count, "check"));
    Ok(())
}

fn count_checks(checks: &[Check], status: Status) -> usize {
    checks.iter().filter(|check| check.finding.status == status).count()
}

fn format_checks(checks: &[Check]) -> String {
    let format_check = |Check { name, subject, finding }: &Check| {
        let fix = finding.fix.as_ref().map(|fix| format!("         {fix}\n")).unwrap_or_default();
        format!("{:<8} {name} {subject}: {}\n{fix}", finding.status.as_str(), finding.message)
    };
    let totals = Status::ALL.map(|status| format!("{} {}", count_checks(checks, status), status.as_str()));
    escape_control_chars(&format!("{}\n{}\n", checks.iter().map(format_check).collect::<String>(), totals.join(", ")))
}
