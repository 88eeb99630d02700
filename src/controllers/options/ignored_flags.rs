//! Cluster Autoscaler's flags that have no effect in Dovetail. They are accepted, and logged at startup.

use clap::{Arg, ArgAction, ArgMatches, Command};

const FLAGS: &str = "\
    add-dir-header allowed-scheduler-names alsologtostderr async-node-groups aws-use-static-instance-list \
    bulk-mig-instances-listing-enabled bypassed-scheduler-names capacity-buffer-controller-enabled \
    capacity-buffer-pod-dry-run-enabled capacity-buffer-pod-injection-enabled capacity-quotas-enabled \
    check-capacity-batch-processing check-capacity-processor-instance \
    check-capacity-provisioning-request-batch-timebox check-capacity-provisioning-request-max-batch-size \
    cloud-config cluster-snapshot-parallelism cordon-node-before-terminating daemonset-eviction-for-empty-nodes \
    daemonset-eviction-for-occupied-nodes debugging-snapshot-enabled drain-priority-config \
    dynamic-node-delete-delay-after-taint-enabled emit-per-nodegroup-metrics enable-csi-node-aware-scheduling \
    enable-dynamic-resource-allocation enable-proactive-scaleup enable-provisioning-requests estimator \
    fastpath-binpacking-enabled force-delete-failed-nodes force-delete-unregistered-nodes force-ds \
    frequent-loops-enabled gpu-total grpc-expander-cert grpc-expander-url kube-api-content-type \
    leader-elect-lease-duration leader-elect-renew-deadline leader-elect-resource-lock leader-elect-retry-period \
    logging-format logtostderr max-allocatable-difference-ratio max-binpacking-time max-bulk-soft-taint-count \
    max-bulk-soft-taint-time max-failing-time max-free-difference-ratio max-graceful-termination-sec max-inactivity \
    max-node-skip-eval-time-tracker-enabled max-node-startup-time max-nodegroup-binpacking-duration \
    max-nodes-per-scaleup max-startup-time memory-difference-ratio min-replica-count node-delete-delay-after-taint \
    node-deletion-batcher-interval node-deletion-candidate-ttl node-info-cache-expire-time \
    node-removal-latency-tracking-enabled parallel-scale-up pod-injection-limit predicate-parallelism profiling \
    provisioning-request-initial-backoff-time provisioning-request-max-backoff-cache-size \
    provisioning-request-max-backoff-time record-duplicated-events regional salvo-scale-up salvo-scale-up-budget \
    scale-down-candidates-pool-min-count scale-down-candidates-pool-ratio scale-down-non-empty-candidates-count \
    scale-down-simulation-timeout scale-from-unschedulable scale-up-from-zero \
    scaleup-simulation-for-skipped-node-groups-enabled stderrthreshold unremovable-node-recheck-timeout user-agent v \
    vmodule";

/// Those that were given.
#[derive(Clone, Debug)]
pub struct IgnoredFlags(pub Vec<&'static str>);

impl clap::Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        let flag = |name| Arg::new(name).long(name).action(ArgAction::Append).num_args(0..=1).hide(true);
        command.args(FLAGS.split(' ').map(|name| flag(name).short((name == "v").then_some('v'))))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(FLAGS.split(' ').filter(|name| matches.contains_id(name)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}
