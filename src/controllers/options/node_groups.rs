//! Cluster Autoscaler's flags, so that its Deployment's arguments carry over.

use std::time::Duration;

use super::ignored_flags::IgnoredFlags;
use crate::api::{Resources, Taint, duration};
use crate::aws::GroupSelector;
use crate::cluster::{Expander, GroupRules, NODES, is_ephemeral};

pub const LEASE: &str = "cluster-autoscaler";
/// Load balancer controllers take a node with this taint out of service.
pub const DELETING_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Clone, Debug, clap::Args)]
#[group(id = "groups")]
#[command(next_help_heading = "Node groups")]
pub struct Settings {
    #[command(flatten)]
    pub selection: GroupSelector,
    #[command(flatten)]
    pub rules: GroupRules,
    /// Between looks at the groups while none is changing, and between searches for unneeded nodes
    #[arg(long, default_value = "10s", value_parser = duration::parse_flag)]
    pub scan_interval: Duration,
    /// How long a node may take to start
    #[arg(long, default_value = "15m", value_parser = duration::parse_flag)]
    pub max_node_provision_time: Duration,
    /// How long a group that failed to launch is passed over at first
    #[arg(long, default_value = "5m", value_parser = duration::parse_flag)]
    pub initial_node_group_backoff_duration: Duration,
    /// That doubles with each failure, up to this
    #[arg(long, default_value = "30m", value_parser = duration::parse_flag)]
    pub max_node_group_backoff_duration: Duration,
    /// It starts afresh after this long without a failure
    #[arg(long, default_value = "3h", value_parser = duration::parse_flag)]
    pub node_group_backoff_reset_timeout: Duration,
    /// Grow a group that is below its minimum
    #[arg(long)]
    pub enforce_node_group_min_size: bool,
    /// How long nothing is scaled down after a scale-up
    #[arg(long, default_value = "10m", value_parser = duration::parse_flag)]
    pub scale_down_delay_after_add: Duration,
    /// The same after a removal
    #[arg(long, default_value = "0s", value_parser = duration::parse_flag)]
    pub scale_down_delay_after_delete: Duration,
    /// The same after a removal that failed
    #[arg(long, default_value = "3m", value_parser = duration::parse_flag)]
    pub scale_down_delay_after_failure: Duration,
    /// Those delays hold only for the group concerned
    #[arg(long)]
    pub scale_down_delay_type_local: bool,
    /// How many unneeded nodes may go at once
    #[arg(long, default_value_t = 10, alias = "max-empty-bulk-delete")]
    pub max_scale_down_parallelism: usize,
    /// How many of them may have pods to evict
    #[arg(long, default_value_t = 1)]
    pub max_drain_parallelism: usize,
    /// How long a drain may make no progress before the node is kept
    #[arg(long, default_value = "2m", value_parser = duration::parse_flag)]
    pub max_pod_eviction_time: Duration,
    /// How long a delay-deletion annotation holds a drained node
    #[arg(long, default_value = "2m", value_parser = duration::parse_flag)]
    pub node_deletion_delay_timeout: Duration,
    /// Nothing is scaled down while a larger percentage of the groups' nodes is not Ready
    #[arg(long, default_value_t = 45.0)]
    pub max_total_unready_percentage: f64,
    /// Unless no more than this many are
    #[arg(long, default_value_t = 3)]
    pub ok_total_unready_count: usize,
    /// A taint that a node has only while it starts
    #[arg(long, value_name = "KEY", alias = "ignore-taint")]
    startup_taint: Vec<String>,
    /// The same, by the start of its key
    #[arg(long, value_name = "PREFIX")]
    startup_taint_prefix: Vec<String>,
    /// A taint that says nothing of a group's next node
    #[arg(long, value_name = "KEY")]
    status_taint: Vec<String>,
    /// The most nodes in the cluster; 0 is no limit
    #[arg(long, default_value_t = 0)]
    max_nodes_total: u32,
    /// The most cores in the cluster, as 0:MAX
    #[arg(long, value_parser = parse_upper_bound)]
    cores_total: Option<u32>,
    /// The most GiB of memory in the cluster, as 0:MAX
    #[arg(long, value_parser = parse_upper_bound)]
    memory_total: Option<u32>,
    /// Keep a ConfigMap with the groups' status
    #[arg(long, default_value_t = true)]
    pub write_status_configmap: bool,
    /// Its name
    #[arg(long, default_value = "cluster-autoscaler-status")]
    pub status_config_map_name: String,
    /// A further port for /metrics and /health-check, as :PORT [default: :8085, without a cluster name]
    #[arg(long, value_parser = parse_port)]
    pub address: Option<u16>,
    /// The opposite of --disable-leader-election
    #[arg(long, default_value_t = true)]
    pub leader_elect: bool,
    #[arg(long, hide = true, value_parser = ["aws"])]
    cloud_provider: Option<String>,
    #[command(flatten)]
    ignored: IgnoredFlags,
}

impl Settings {
    pub fn is_startup_taint(&self, taint: &Taint) -> bool {
        is_ephemeral(taint)
            || self.startup_taint.contains(&taint.key)
            || self.startup_taint_prefix.iter().any(|prefix| taint.key.starts_with(prefix))
    }

    /// Whether `taint` reflects one node's state rather than its group's template.
    pub fn is_transient_taint(&self, taint: &Taint) -> bool {
        let own = [crate::api::labels::DISRUPTED_TAINT, crate::cluster::UNNEEDED_TAINT, DELETING_TAINT];
        let prefixes = ["node.kubernetes.io/", "status-taint.cluster-autoscaler.kubernetes.io/"];
        self.is_startup_taint(taint)
            || self.status_taint.contains(&taint.key)
            || own.contains(&taint.key.as_str())
            || prefixes.iter().any(|prefix| taint.key.starts_with(prefix))
    }

    pub fn get_limits(&self) -> Vec<(String, i64)> {
        let nodes = Some(self.max_nodes_total).filter(|maximum| *maximum > 0);
        let limits = [
            (NODES, nodes, 1),
            (Resources::CPU, self.cores_total, 1000),
            (Resources::MEMORY, self.memory_total, 1 << 30),
        ];
        limits.into_iter().filter_map(|(name, maximum, unit)| Some((name.into(), i64::from(maximum?) * unit))).collect()
    }

    pub fn list_ignored_flags(&self) -> impl Iterator<Item = String> {
        let grpc = self.rules.expander.contains(&Expander::Grpc).then_some("expander=grpc");
        self.ignored.0.iter().copied().chain(grpc).map(|flag| format!("--{flag}"))
    }
}

fn parse_upper_bound(text: &str) -> Result<u32, &'static str> {
    let maximum = text.strip_prefix("0:").and_then(|maximum| maximum.parse().ok());
    maximum.ok_or("expected 0:MAX; Dovetail keeps no minimum for the whole cluster, only each group's own")
}

fn parse_port(text: &str) -> Result<u16, &'static str> {
    text.rsplit_once(':').and_then(|(_, port)| port.parse().ok()).ok_or("expected :PORT, such as :8085")
}
