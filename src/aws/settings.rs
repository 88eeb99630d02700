//! The settings of Karpenter's AWS provider, under the same flags and variables.

use std::time::Duration;

use clap::ArgAction;
use clap::builder::BoolishValueParser;

use crate::catalog::SizingOptions;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "aws")]
#[command(next_help_heading = "AWS")]
pub struct Settings {
    /// The EKS cluster's name. Without one, only node groups are scaled
    #[arg(long, env)]
    pub cluster_name: Option<String>,
    /// The API server's URL, for nodes [default: from eks:DescribeCluster]
    #[arg(long, env, value_parser = parse_url)]
    pub cluster_endpoint: Option<String>,
    /// The cluster's CA in base64, for nodes [default: the controller's own]
    #[arg(long, env, hide_env_values = true)]
    pub cluster_ca_bundle: Option<String>,
    /// The SQS queue that gets EC2's interruption events
    #[arg(long, env)]
    pub interruption_queue: Option<String>,
    /// Do without the Pricing API and the clean-up of instance profiles
    #[arg(long, env, action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub isolated_vpc: bool,
    /// Ask EKS for the Kubernetes version, in place of the API server
    #[arg(long, env, action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub eks_control_plane: bool,
    /// Do not test a node class's permissions with dry runs
    #[arg(long, env, action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub disable_dry_run: bool,
    /// Launch and terminate nothing in a zone that a zonal shift has left
    #[arg(long, env, action = ArgAction::Set, num_args = 0..=1, default_value = "false", default_missing_value = "true", value_parser = BoolishValueParser::new())]
    pub enable_zonal_shift: bool,
    /// The fraction of memory assumed lost to the VM, for a type that has not been seen yet
    #[arg(long, env, default_value = "0.075", value_parser = parse_fraction)]
    pub vm_memory_overhead_percent: f64,
    /// Network interfaces that hold no pods, as with the VPC CNI's custom networking
    #[arg(long, env, default_value = "0")]
    pub reserved_enis: u16,
    /// How often a node class's images are looked up
    #[arg(long, env, default_value = "1m", value_parser = parse_interval)]
    pub ami_refresh_interval: Duration,
    /// How often a node class's subnets are looked up
    #[arg(long, env, default_value = "1m", value_parser = parse_interval)]
    pub subnet_refresh_interval: Duration,
}

impl Settings {
    pub fn to_sizing_options(&self) -> SizingOptions {
        SizingOptions { vm_memory_overhead: self.vm_memory_overhead_percent, reserved_enis: self.reserved_enis.into() }
    }
}

fn parse_url(text: &str) -> Result<String, &'static str> {
    let is_absolute = text.parse::<http::Uri>().is_ok_and(|url| url.scheme().is_some());
    if is_absolute || text.is_empty() { Ok(text.into()) } else { Err("not a URL, such as https://example.com") }
}

fn parse_fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|share| (0.0..1.0).contains(share)).ok_or("not a fraction below 1, such as 0.075")
}

fn parse_interval(text: &str) -> Result<Duration, &'static str> {
    let length = crate::api::duration::parse(text).filter(|length| length.as_secs() >= 60);
    length.map(|length| length.unsigned_abs()).ok_or("not a duration of 1m or more")
}
