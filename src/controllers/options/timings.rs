//! Every interval and timeout of the controllers, defined together so that tests can shorten them.

use std::str::FromStr;
use std::time::Duration;

use crate::api::duration;

macro_rules! timings {
    ($($(#[$doc:meta])* $name:ident = $seconds:expr,)*) => {
        #[derive(Clone, Debug)]
        pub struct Timings {
            $($(#[$doc])* pub $name: Duration,)*
        }

        impl Default for Timings {
            fn default() -> Self {
                Self { $($name: Duration::from_secs_f64(f64::from($seconds)),)* }
            }
        }

        impl Timings {
            fn get_mut(&mut self, name: &str) -> Option<&mut Duration> {
                match name {
                    $(stringify!($name) => Some(&mut self.$name),)*
                    _ => None,
                }
            }
        }
    };
}

timings! {
    /// How long one request to the API server may take.
    request = 30,
    /// After how long the API server is asked to end a watch, in whole seconds.
    watch = 15,
    /// How much longer than `watch` a watch may be silent before its connection counts as dropped.
    watch_margin = 10,
    /// How long the state lock may be held before the process counts as hung.
    liveness = 60,
    /// How long a standby waits for a lease that is not renewed.
    lease = 15,
    /// How long a leader writes after its last renewal. The rest of `lease` lets writes in flight finish.
    lease_deadline = 10,
    /// Between renewals. A standby polls twice as often.
    lease_renewal = 2,
    /// Between checks that no CRD is being deleted.
    crd_check = 10,
    /// From a claim's creation until it is deleted, if it has no instance.
    launch = 300,
    /// From a claim's launch until it is deleted, if it has no Node.
    registration = 900,
    /// From a node's registration until it is removed, if it has not been initialized.
    initialization = 900,
    /// How old a pod and a node must be before a rejection by kube-scheduler counts, and how long it must then last.
    scheduler = 60,
    /// How long a pod must have run for its launch to count as a success.
    stable_pod = 60,
    /// From a claim's launch until its class is suspected of a fault, if no Node has joined; and from registration, if
    /// the node is not initialized.
    joining = 180,
    /// The initial back-off of a class whose instances failed to start.
    back_off = 30,
    /// How long an offering is avoided after EC2 had no capacity in it.
    unavailable = 180,
    /// Between polls of AWS for a class's selectors, for drift and for status checks.
    refresh = 60,
    /// How long an `@latest` alias keeps its images before it takes newer ones.
    image_cache = 86400,
    /// How long a node may be unhealthy before it is replaced.
    repair = 1800,
    /// From a node's registration until its hold is released, whether or not its pods are bound.
    hold = 120,
    /// How long a Ready node stays held without a binding, for a driver or a sibling node to come up.
    hold_stall_timeout = 30,
    /// How long a binding may take before held nodes are left to kube-scheduler.
    binding = 10,
    /// Between plans while some pod is unschedulable: capacity returns without an event.
    replan = 10,
    /// How long pods must have been unchanged before consolidation is evaluated. A busy cluster waits three times as
    /// long.
    quiet = 10,
    /// How long a disruption command waits for its replacements.
    replacement = 600,
    /// How long the nodes of an aborted disruption command are not candidates.
    move_retry = 180,
    /// The maximum delay before a rejected eviction is retried.
    eviction_retry = 10,
    /// The minimum duration of the drain of a node that had pods: load balancers need it to deregister the node.
    drain_minimum = 5,
    /// Between polls of an instance that is shutting down.
    termination_poll = 5,
    /// How long an instance must be absent from EC2's responses before it counts as terminated.
    aws_lag = 60,
    /// Between garbage collections of instances without a claim, and claims without an instance.
    collect = 120,
    /// How long an instance may lack a claim, or a launch without a response may lack an instance, before it is
    /// abandoned.
    orphan_age = 300,
}

/// Reads `name=duration,...`, over the defaults.
impl FromStr for Timings {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut timings = Self::default();
        for entry in text.split(',').map(str::trim).filter(|entry| !entry.is_empty()) {
            let (name, value) = entry.split_once('=').ok_or(format!("{entry:?} is not name=duration"))?;
            *timings.get_mut(name).ok_or(format!("there is no timing called {name:?}"))? = duration::parse_flag(value)?;
        }
        Ok(timings)
    }
}
