//! The Cluster Autoscaler flags that plans depend on.

use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::api::duration;
use crate::catalog::{NodeGroup, parse_threshold};

#[derive(Parser, Clone, Debug, PartialEq)]
pub struct GroupRules {
    /// How to choose among groups; each narrows the choice for the next [default: the cheapest mix]
    #[arg(long, value_delimiter = ',')]
    pub expander: Vec<Expander>,
    /// Keep groups that launch like nodes equal in size
    #[arg(long)]
    pub balance_similar_node_groups: bool,
    /// A label in which similar groups may differ
    #[arg(long, value_name = "KEY")]
    pub balancing_ignore_label: Vec<String>,
    /// Take groups as similar if they agree in these labels, whatever else differs
    #[arg(long, value_name = "KEY")]
    pub balancing_label: Vec<String>,
    /// Pods of a lower priority neither grow a group nor keep its nodes
    #[arg(long, default_value_t = -10, allow_negative_numbers = true)]
    pub expendable_pods_priority_cutoff: i32,
    /// How old a pod must be to get a new node
    #[arg(long, default_value = "0s", value_parser = duration::parse_flag)]
    pub new_pod_scale_up_delay: Duration,
    /// Remove the nodes that groups do not need
    #[arg(long, default_value_t = true)]
    pub scale_down_enabled: bool,
    /// The share of its CPU or memory under which a node may be unneeded
    #[arg(long, default_value_t = 0.5, value_parser = parse_threshold)]
    pub scale_down_utilization_threshold: f64,
    /// The same for the GPUs of a node that has any
    #[arg(long, default_value_t = 0.5, value_parser = parse_threshold)]
    pub scale_down_gpu_utilization_threshold: f64,
    /// How long a node must be unneeded
    #[arg(long, default_value = "10m", value_parser = duration::parse_flag)]
    pub scale_down_unneeded_time: Duration,
    /// The same for a node that is not Ready
    #[arg(long, default_value = "20m", value_parser = duration::parse_flag)]
    pub scale_down_unready_time: Duration,
    /// Remove such a node at all
    #[arg(long, default_value_t = true)]
    pub scale_down_unready_enabled: bool,
    /// Leave DaemonSets' pods out of a node's use
    #[arg(long)]
    pub ignore_daemonsets_utilization: bool,
    /// Leave mirror pods out of a node's use
    #[arg(long)]
    pub ignore_mirror_pods_utilization: bool,
    /// A young pod in kube-system with no PodDisruptionBudget keeps its node
    #[arg(long, default_value_t = true)]
    pub skip_nodes_with_system_pods: bool,
    /// Until what age it does
    #[arg(long = "blocking-system-pod-distruption-timeout", default_value = "1h", value_parser = duration::parse_flag)]
    pub system_pod_age: Duration,
    /// A pod with a hostPath or an emptyDir on disk keeps its node
    #[arg(long, default_value_t = true)]
    pub skip_nodes_with_local_storage: bool,
    /// A pod of a controller that Kubernetes does not ship keeps its node
    #[arg(long, default_value_t = true)]
    pub skip_nodes_with_custom_controller_pods: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Expander {
    Random,
    MostPods,
    LeastWaste,
    LeastNodes,
    Price,
    Priority,
    /// Not honoured: it narrows nothing
    Grpc,
}

impl Default for GroupRules {
    fn default() -> Self {
        Self::parse_from(["defaults"])
    }
}

impl GroupRules {
    /// Returns these rules with the overrides from the tags of `group`.
    pub fn with_overrides(&self, group: &NodeGroup) -> Self {
        let overrides = &group.options;
        Self {
            scale_down_utilization_threshold: overrides.threshold.unwrap_or(self.scale_down_utilization_threshold),
            scale_down_gpu_utilization_threshold: overrides
                .gpu_threshold
                .unwrap_or(self.scale_down_gpu_utilization_threshold),
            scale_down_unneeded_time: overrides.unneeded_time.unwrap_or(self.scale_down_unneeded_time),
            scale_down_unready_time: overrides.unready_time.unwrap_or(self.scale_down_unready_time),
            ignore_daemonsets_utilization: overrides.ignores_daemon_sets.unwrap_or(self.ignore_daemonsets_utilization),
            ..self.clone()
        }
    }
}
