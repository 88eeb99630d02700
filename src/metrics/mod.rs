//! The metrics that count and time events. Gauges of the cluster's state are in `controllers::observe`.

mod instruments;

use instruments::{Counter, Gauge, Histogram, Summary};
pub use instruments::{GaugeSamples, ScrapeRegistry};

const POOL_LABEL: &str = "nodepool";
const CAPACITY_LABEL: &str = "capacity_type";

pub static CLAIMS_CREATED: Counter<3> =
    Counter::new("karpenter_nodeclaims_created", "NodeClaims created", ["reason", POOL_LABEL, "min_values_relaxed"]);
pub static CLAIMS_DISRUPTED: Counter<3> = Counter::new(
    "karpenter_nodeclaims_disrupted",
    "NodeClaims deleted by the controller",
    ["reason", POOL_LABEL, CAPACITY_LABEL],
);
pub static CLAIMS_TERMINATED: Counter<3> =
    Counter::new("karpenter_nodeclaims_terminated", "NodeClaims that are gone", [POOL_LABEL, CAPACITY_LABEL, "zone"]);
pub static CLAIM_TERMINATION: Histogram<1> = Histogram::with_long_buckets(
    "karpenter_nodeclaims_termination_duration_seconds",
    "Time from a NodeClaim's deletion until it is gone",
    [POOL_LABEL],
);
pub static INSTANCE_TERMINATION: Histogram<1> = Histogram::with_long_buckets(
    "karpenter_nodeclaims_instance_termination_duration_seconds",
    "Time from the request to terminate an instance until its NodeClaim is gone",
    [POOL_LABEL],
);

pub static NODES_CREATED: Counter<2> =
    Counter::new("karpenter_nodes_created", "Nodes registered", [POOL_LABEL, "zone"]);
pub static NODES_DRAINED: Counter<1> = Counter::new("karpenter_nodes_drained", "Nodes drained", [POOL_LABEL]);
pub static NODES_TERMINATED: Counter<2> =
    Counter::new("karpenter_nodes_terminated", "Registered nodes that are gone", [POOL_LABEL, "zone"]);
pub static NODE_LIFETIME: Histogram<1> = Histogram::with_long_buckets(
    "karpenter_nodes_lifetime_duration_seconds",
    "Time from a node's registration to its end",
    [POOL_LABEL],
);
pub static NODE_TERMINATION: Summary = Summary::new(
    "karpenter_nodes_termination_duration_seconds",
    "Time from a node's deletion until it is gone",
    Some(POOL_LABEL),
);

pub static POD_BOUND: Histogram<0> = Histogram::with_short_buckets(
    "karpenter_pods_bound_duration_seconds",
    "Time from a pod's creation until it is bound",
    [],
);
pub static POD_STARTUP: Summary =
    Summary::new("karpenter_pods_startup_duration_seconds", "Time from a pod's creation until it is ready", None);
pub static EVICTION_REQUESTS: Counter<1> =
    Counter::new("karpenter_pods_eviction_requests", "Eviction requests, by the API server's answer", ["code"]);
pub static PODS_DRAINED: Counter<1> =
    Counter::new("karpenter_pods_drained", "Pods evicted or deleted by a drain, by its cause", ["reason"]);

const DECISION_LABELS: [&str; 3] = ["decision", "reason", "consolidation_type"];

pub static DECISIONS: Counter<3> =
    Counter::new("karpenter_voluntary_disruption_decisions", "Voluntary moves that were started", DECISION_LABELS);
pub static DECISIONS_ABORTED: Counter<3> =
    Counter::new("karpenter_voluntary_disruption_queue_failures", "Voluntary moves that were undone", DECISION_LABELS);
pub static DISRUPTION_PLANNING: Histogram<2> = Histogram::with_short_buckets(
    "karpenter_voluntary_disruption_decision_evaluation_duration_seconds",
    "Time taken to look for voluntary moves",
    ["reason", "consolidation_type"],
);
pub static SAVINGS_AVAILABLE: Gauge<0> = Gauge::new(
    "dovetail_saving_available_dollars",
    "What consolidation would take off the hourly bill, with every timer and budget waited out",
    [],
);

pub static ACCOUNT_CHECKS: Gauge<1> = Gauge::new(
    "dovetail_account_checks",
    "The checks of `dovetail doctor` by their result, in shadow mode",
    ["status"],
);

pub static PLANNING: Histogram<1> = Histogram::with_short_buckets(
    "karpenter_scheduler_scheduling_duration_seconds",
    "Time taken to plan a batch",
    ["controller"],
);

pub static AWS_CALLS: Histogram<3> = Histogram::with_short_buckets(
    "karpenter_cloudprovider_duration_seconds",
    "Time taken by calls to AWS",
    ["controller", "method", "provider"],
);
pub static AWS_ERRORS: Counter<4> = Counter::new(
    "karpenter_cloudprovider_errors",
    "Failed calls to AWS",
    ["controller", "method", "provider", "error"],
);
pub static LAUNCH_FAILURES: Counter<3> = Counter::new(
    "karpenter_cloudprovider_instance_launch_failures",
    "Offerings that EC2 refused to launch",
    ["zone", CAPACITY_LABEL, "reason"],
);

pub static MESSAGES_RECEIVED: Counter<1> =
    Counter::new("karpenter_interruption_received_messages", "Messages read from the queue", ["message_type"]);
pub static MESSAGES_DELETED: Counter<0> =
    Counter::new("karpenter_interruption_deleted_messages", "Messages deleted from the queue", []);
pub static MESSAGE_WAIT: Histogram<0> = Histogram::with_short_buckets(
    "karpenter_interruption_message_queue_duration_seconds",
    "Time from an event until its message is handled",
    [],
);

pub static GROUP_NODES_ADDED: Counter<0> =
    Counter::new("cluster_autoscaler_scaled_up_nodes", "Nodes asked of groups", []);
pub static GROUP_NODES_REMOVED: Counter<1> =
    Counter::new("cluster_autoscaler_scaled_down_nodes", "Nodes removed from groups", ["reason"]);
pub static GROUP_FAILURES: Counter<1> =
    Counter::new("cluster_autoscaler_failed_scale_ups", "Scale-ups that failed", ["reason"]);

pub static RECONCILES: Counter<2> =
    Counter::new("controller_runtime_reconcile", "Steps that each loop has run", ["controller", "result"]);
pub static RECONCILE_ERRORS: Counter<1> =
    Counter::new("controller_runtime_reconcile_errors", "Steps that failed", ["controller"]);
pub static RECONCILE_TIME: Histogram<1> = Histogram::with_short_buckets(
    "controller_runtime_reconcile_time_seconds",
    "Time taken by each loop's steps",
    ["controller"],
);

/// Records the result and duration of one reconcile.
pub fn record_reconcile(controller_name: &str, started: std::time::Instant, succeeded: bool) {
    RECONCILES.inc([controller_name, if succeeded { "success" } else { "error" }]);
    RECONCILE_ERRORS.add([controller_name], usize::from(!succeeded));
    RECONCILE_TIME.observe([controller_name], started.elapsed());
}
