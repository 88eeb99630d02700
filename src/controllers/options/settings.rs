//! The flags and variables of `dovetail run`. They are Karpenter's, so that its Deployment's settings carry over.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, Args, ValueEnum};

use crate::api::duration;
use crate::cluster;
use crate::controllers::Timings;

pub const KARPENTER_LEASE: &str = "karpenter-leader-election";

#[derive(Args, Clone, Debug)]
#[command(mut_args = allow_explicit_bool, args_override_self = true)]
pub struct Settings {
    /// Decide and report, but write nothing and take no lease
    #[arg(long, env)]
    pub shadow: bool,
    /// Hold no node and bind no pod, and plan with the slack that kube-scheduler needs
    #[arg(long, env)]
    pub disable_placement: bool,
    /// Replace an opted-in Deployment's only pod before its eviction. Needs permission to patch pods
    #[arg(long, env)]
    pub surge: bool,
    /// Dollars an hour that each node costs beside its instance and disks, such as a licence
    #[arg(long, env, default_value = "0", value_parser = parse_dollars)]
    pub node_cost: f64,

    #[command(flatten)]
    pub aws: crate::aws::Settings,

    /// The longest that a pending pod waits for the rest of its burst
    #[arg(long, env, default_value = "10s", value_parser = duration::parse_flag)]
    pub batch_max_duration: Duration,
    /// The longest pause within a burst
    #[arg(long, env, default_value = "1s", value_parser = duration::parse_flag)]
    pub batch_idle_duration: Duration,
    /// Whether pods' preferred affinities and ScheduleAnyway spreads shape the plan
    #[arg(long, env, default_value = "Respect")]
    pub preference_policy: PreferencePolicy,
    /// Whether a pool's minValues may be lowered when they cannot be met
    #[arg(long, env, default_value = "Strict")]
    pub min_values_policy: MinValuesPolicy,
    /// Name=bool pairs: ReservedCapacity, SpotToSpotConsolidation, NodeRepair, NodeOverlay, StaticCapacity,
    /// CapacityBuffer
    #[arg(long, env, default_value = "", hide_default_value = true)]
    pub feature_gates: FeatureGates,

    /// Writes to the API server each second
    #[arg(long, env, default_value = "200")]
    pub kube_client_qps: NonZeroU32,
    /// Writes to the API server in a burst
    #[arg(long, env, default_value = "300")]
    pub kube_client_burst: NonZeroU32,

    /// Act without holding the lease. Safe only while no other autoscaler runs
    #[arg(long, env)]
    pub disable_leader_election: bool,
    /// The name of the lease [default: Karpenter's; without a cluster name, Cluster Autoscaler's]
    #[arg(long, env, alias = "leader-elect-resource-name")]
    leader_election_name: Option<String>,
    /// The namespace of the lease [default: Dovetail's own]
    #[arg(long, env)]
    pub leader_election_namespace: Option<String>,
    /// Dovetail's own namespace [default: that of the service account or kubeconfig]
    #[arg(long, env, alias = "namespace")]
    pub system_namespace: Option<String>,

    /// The address that the two servers listen on [default: every IPv4 and IPv6 address]
    #[arg(long, env)]
    pub bind_address: Option<IpAddr>,
    /// The port of /metrics; 0 turns it off
    #[arg(long, env, default_value_t = 8080)]
    pub metrics_port: u16,
    /// The port of /healthz and /readyz; 0 turns them off
    #[arg(long, env, default_value_t = 8081)]
    pub health_probe_port: u16,
    /// Leave out the gauges of each pod, node, pool and condition
    #[arg(long, env)]
    pub disable_cluster_state_observability: bool,
    /// debug, info, warn or error
    #[arg(long, env, default_value = "info")]
    pub log_level: tracing::Level,
    /// Where logs go: stdout, stderr or files
    #[arg(long, env, default_value = "stdout", value_delimiter = ',')]
    pub log_output_paths: Vec<String>,

    #[arg(long, env = "DOVETAIL_TIMINGS", default_value = "", hide = true)]
    pub timings: Timings,
    #[command(flatten)]
    inert: IgnoredSettings,
    #[command(flatten)]
    pub groups: super::node_groups::Settings,
}

/// Karpenter's settings that mean nothing here. They are accepted, and named at start.
#[derive(Args, Clone, Debug)]
struct IgnoredSettings {
    #[arg(long, env, hide = true, default_value_t = true)]
    ignore_dra_requests: bool,
    #[arg(long, env, hide = true)]
    enable_profiling: bool,
    #[arg(long, env, hide = true, default_value_t = true)]
    disable_controller_warmup: bool,
    #[arg(long, env, hide = true, default_value = "stderr")]
    log_error_output_paths: String,
    #[arg(long, env, hide = true, allow_negative_numbers = true)]
    memory_limit: Option<String>,
    #[arg(long, env, hide = true, allow_negative_numbers = true)]
    cpu_requests: Option<String>,
    #[arg(long, env, hide = true)]
    karpenter_service: Option<String>,
}

impl Settings {
    pub fn serves_pools(&self) -> bool {
        self.aws.cluster_name.as_ref().is_some_and(|name| !name.is_empty())
    }

    pub fn serves_groups(&self) -> bool {
        !self.groups.selection.is_empty()
    }

    /// The leases of the autoscalers whose work this process does.
    pub fn list_competing_leases(&self) -> impl Iterator<Item = &str> {
        let leases = [(self.serves_pools(), KARPENTER_LEASE), (self.serves_groups(), super::node_groups::LEASE)];
        leases.into_iter().filter_map(|(is_served, lease)| is_served.then_some(lease))
    }

    pub fn get_lease_name(&self) -> &str {
        self.leader_election_name.as_deref().or_else(|| self.list_competing_leases().next()).unwrap_or_default()
    }

    pub fn to_cluster_settings(&self) -> cluster::Settings {
        cluster::Settings {
            sizing: self.aws.to_sizing_options(),
            ignore_preferences: self.preference_policy == PreferencePolicy::Ignore,
            relax_min_values: self.min_values_policy == MinValuesPolicy::BestEffort,
            placement: !self.disable_placement,
            spot_to_spot: self.feature_gates.spot_to_spot_consolidation,
            node_cost: self.node_cost,
            surge: self.surge,
            groups: self.groups.rules.clone(),
            limits: self.groups.get_limits(),
            scheduler_timeout: self.timings.scheduler,
            initialization_timeout: self.timings.initialization,
        }
    }

    /// The variables that were given a value which Dovetail does not act on.
    pub fn list_ignored_settings(&self) -> Vec<String> {
        let inert = &self.inert;
        [
            ("IGNORE_DRA_REQUESTS", !inert.ignore_dra_requests),
            ("ENABLE_PROFILING", inert.enable_profiling),
            ("DISABLE_CONTROLLER_WARMUP", !inert.disable_controller_warmup),
            ("LOG_ERROR_OUTPUT_PATHS", inert.log_error_output_paths != "stderr"),
            ("MEMORY_LIMIT", inert.memory_limit.is_some()),
            ("CPU_REQUESTS", inert.cpu_requests.is_some()),
            ("KARPENTER_SERVICE", inert.karpenter_service.is_some()),
        ]
        .into_iter()
        .filter_map(|(name, is_set)| is_set.then_some(name))
        .map(String::from)
        .chain(self.groups.list_ignored_flags())
        .collect()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum PreferencePolicy {
    Respect,
    Ignore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "verbatim")]
pub enum MinValuesPolicy {
    Strict,
    BestEffort,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeatureGates {
    pub reserved_capacity: bool,
    pub spot_to_spot_consolidation: bool,
    pub node_repair: bool,
    pub node_overlay: bool,
    pub static_capacity: bool,
    pub capacity_buffer: bool,
}

impl FromStr for FeatureGates {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut gates = Self { reserved_capacity: true, ..Self::default() };
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let malformed = || format!("{entry:?} is not Name=true or Name=false");
            let (name, value) = entry.split_once('=').ok_or_else(malformed)?;
            let is_enabled = value.trim().to_lowercase().parse().map_err(|_| malformed())?;
            match name.trim() {
                "ReservedCapacity" => gates.reserved_capacity = is_enabled,
                "SpotToSpotConsolidation" => gates.spot_to_spot_consolidation = is_enabled,
                "NodeRepair" => gates.node_repair = is_enabled,
                "NodeOverlay" => gates.node_overlay = is_enabled,
                "StaticCapacity" => gates.static_capacity = is_enabled,
                "CapacityBuffer" => gates.capacity_buffer = is_enabled,
                // Helm values files contain the feature gates of older and newer Karpenter versions.
                _ => {}
            }
        }
        Ok(gates)
    }
}

/// Lets a boolean flag be written as in Go: `--flag`, `--flag=true` or `--flag=false`.
fn allow_explicit_bool(arg: Arg) -> Arg {
    if !matches!(arg.get_action(), ArgAction::SetTrue) {
        return arg;
    }
    let arg = if arg.get_default_values().is_empty() { arg.default_value("false") } else { arg };
    arg.action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_name("BOOL")
        .value_parser(BoolishValueParser::new())
        .hide_possible_values(true)
}

fn parse_dollars(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|amount| (0.0..=1e4).contains(amount))
        .ok_or("expected dollars from 0 to 10000, such as 0.02")
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        settings: Settings,
    }

    fn parse_flags(flags: &str) -> Result<Settings, clap::Error> {
        Command::try_parse_from(format!("run {flags}").split_whitespace()).map(|command| command.settings)
    }

    #[test]
    fn boolean_flags_are_parsed_as_in_go() {
        assert!(parse_flags("").unwrap().inert.ignore_dra_requests);
        assert!(!parse_flags("--ignore-dra-requests=false").unwrap().inert.ignore_dra_requests);
        assert!(!parse_flags("").unwrap().shadow);
        assert!(parse_flags("--shadow --log-level debug").unwrap().shadow);
    }

    #[test]
    fn omitted_gates_keep_their_default_and_unknown_ones_are_ignored() {
        let gates = parse_flags("--feature-gates NodeRepair=true,Drift=false").unwrap().feature_gates;
        assert_eq!(gates, FeatureGates { reserved_capacity: true, node_repair: true, ..FeatureGates::default() });
    }

    #[test]
    fn an_invalid_value_fails_parsing() {
        for flags in [
            "--feature-gates NodeRepair",
            "--preference-policy Sometimes",
            "--batch-max-duration 10",
            "--kube-client-qps 0",
            "--timings lunch=1s",
        ] {
            assert!(parse_flags(flags).is_err(), "{flags}");
        }
    }

    #[test]
    fn ignored_settings_are_listed() {
        let settings = parse_flags("--enable-profiling --memory-limit -1 --logtostderr -v=4 --v 2").unwrap();
        assert_eq!(settings.list_ignored_settings(), ["ENABLE_PROFILING", "MEMORY_LIMIT", "--logtostderr", "--v"]);
    }
}
