//! Binds pods to the held nodes that were launched for them, and releases those nodes. See `docs/placement.md`.

pub mod bind;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::debug;

use self::bind::{NoExecuteKeys, WatchLag};
use super::actions::hold::{self, BindingWindows};
use super::runtime::work_queue::log_reconcile_error;
use super::runtime::writes::ignore_not_found;
use super::state::nodes;
use super::{Context, Kind, State, Timings};

use crate::cluster::{NodeId, PodInfo};
use crate::planner;

/// Between polls of the held nodes.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// About how many bindings are sent after one validation. With more, the validation would be stale for the last of
/// them.
const BINDINGS_PER_ROUND: usize = 250;
/// kube-scheduler watches pods and nodes separately. If it saw a release before the bindings, it would overfill the
/// node. So a release waits until no binding has been in flight for this long, as far as its deadline allows.
const BINDING_IDLE_PERIOD: Duration = Duration::from_secs(1);
/// How long after its creation an empty node may stay held while it waits for the other nodes of a burst.
const MAX_BURST_HOLD: SignedDuration = SignedDuration::from_mins(10);
/// A hold that is to continue is renewed when less than this remains. On a busy API server one round can take half of
/// that.
const RENEWAL_MARGIN: Duration = Duration::from_secs(60);

/// The inputs that decide whether a node's hold continues.
#[derive(Clone, Copy)]
struct HoldStatus {
    deadline: Timestamp,
    /// Until when the hold is extended, for a disruption command that waits for other replacements, or for a burst.
    extended_until: Option<Timestamp>,
    /// Whether its claim is being deleted, or binding is disabled or failing.
    is_unusable: bool,
    /// Whether it is Ready, and its pod assignments are known.
    is_bindable: bool,
    /// How long it has been initialized.
    initialized_for: Duration,
    /// Whether kube-scheduler can be assumed to have seen the pods that were bound to it.
    is_scheduler_synced: bool,
    /// How many of its assigned pods Dovetail will bind.
    bindable_pod_count: usize,
    /// Whether any of its assigned pods can be bound only by kube-scheduler.
    has_scheduler_only_pods: bool,
    /// Whether an assigned pod needs a toleration that Dovetail has no permission to add. The node then gets no
    /// binding.
    lacks_tolerations: bool,
    /// Whether a DaemonSet's pod is still missing there. kube-scheduler would give its capacity to other pods.
    has_pending_daemons: bool,
}

#[derive(Debug, PartialEq)]
enum HoldAction {
    Keep,
    Extend(Timestamp),
    Release(&'static str),
}

impl HoldStatus {
    fn decide_action(&self, timings: &Timings, now: Timestamp) -> HoldAction {
        let extended_until = self.extended_until.filter(|until| *until > now);
        match extended_until {
            _ if self.is_unusable => HoldAction::Release("nothing can be bound"),
            _ if self.deadline <= now => HoldAction::Release("the hold is over"),
            _ if self.needs_scheduler() && self.is_scheduler_synced => {
                HoldAction::Release("a pod needs kube-scheduler")
            }
            Some(_) if self.deadline < now + RENEWAL_MARGIN.min(timings.hold / 2) => {
                HoldAction::Extend(now + timings.hold)
            }
            Some(_) => HoldAction::Keep,
            None if self.is_bindable
                && self.bindable_pod_count == 0
                && !self.has_pending_daemons
                && self.is_scheduler_synced =>
            {
                HoldAction::Release("its pods are bound")
            }
            None if self.initialized_for > timings.hold_stall_timeout && self.is_scheduler_synced => {
                HoldAction::Release("its other pods cannot be bound yet")
            }
            None => HoldAction::Keep,
        }
    }

    fn needs_scheduler(&self) -> bool {
        self.is_bindable
            && (self.has_scheduler_only_pods || self.lacks_tolerations)
            && self.initialized_for > POLL_INTERVAL
    }

    /// Whether the first binding may wait until all of the node's pods can be bound.
    fn can_defer_binding(&self, timings: &Timings, now: Timestamp) -> bool {
        !self.needs_scheduler()
            && (self.extended_until > Some(now) || self.initialized_for <= timings.hold_stall_timeout)
    }
}

struct PlacementController<'a> {
    timings: &'a Timings,
    windows: &'a BindingWindows,
    /// The time of the current round. Bindings and hold actions share it, so a node that times out is filled first.
    round_start: (Instant, Timestamp),
    /// When each node on hold was first seen initialized.
    initialized_at: HashMap<String, Instant>,
    no_execute_keys: NoExecuteKeys,
    watch_lag: WatchLag,
    /// When a binding was last known to be unconfirmed by the watch.
    last_binding_at: Option<Instant>,
    /// When a round last had too many bindings to send them in order.
    last_burst: Option<Timestamp>,
}

pub async fn run(ctx: Arc<Context>) {
    let (sender, changes) = watch::channel(());
    ctx.lock_state().await.add_listener(move |state, change| {
        if change.kind == Kind::Node && state.held_nodes.contains(change.key) {
            sender.send_replace(());
        }
    });
    let windows = BindingWindows::default();
    tokio::join!(run_rounds(&ctx, &windows, changes.clone()), enforce_release_deadlines(&ctx, &windows, changes));
}

async fn run_rounds(ctx: &Context, windows: &BindingWindows, mut changes: watch::Receiver<()>) {
    let mut controller = PlacementController {
        timings: &ctx.timings,
        windows,
        round_start: (Instant::now(), Timestamp::now()),
        initialized_at: HashMap::new(),
        no_execute_keys: HashMap::new(),
        watch_lag: WatchLag::default(),
        last_binding_at: None,
        last_burst: None,
    };
    loop {
        ctx.write_guard.wait_until_allowed().await;
        let bound_any = controller.run_round(ctx).await;
        if ctx.lock_state().await.held_nodes.is_empty() {
            changes.changed().await.ok();
        } else if !bound_any {
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// Releases each node that has had a workload pod for too long, whoever bound it. No round or slow request delays this.
async fn enforce_release_deadlines(ctx: &Context, windows: &BindingWindows, mut changes: watch::Receiver<()>) {
    let (mut requests, mut releasing) = (FuturesUnordered::new(), HashSet::new());
    loop {
        let scan_nodes = async {
            sleep(POLL_INTERVAL).await;
            ctx.write_guard.wait_until_allowed().await;
            let state = ctx.lock_state().await;
            windows.retain_nodes(|name| state.held_nodes.contains(name));
            for name in state.held_nodes.iter().filter(|name| has_workload_pod(&state, name)) {
                windows.start_window(name);
            }
            let due = state.held_nodes.iter().filter(|name| windows.is_release_due(name));
            (Vec::from_iter(due.filter_map(|name| state.nodes.get(name).cloned())), state.held_nodes.is_empty())
        };
        let mut scan_nodes = std::pin::pin!(scan_nodes);
        let (due, is_idle) = loop {
            tokio::select! {
                scanned = &mut scan_nodes => break scanned,
                Some(name) = requests.next() => drop(releasing.remove(&name)),
            }
        };
        for node in due.into_iter().filter(|node| releasing.insert(node.name_any())) {
            requests.push(async move {
                apply_hold_action(ctx, HoldAction::Release("it runs workload pods"), node.clone()).await;
                node.name_any()
            });
        }
        if is_idle && requests.is_empty() {
            changes.changed().await.ok();
        }
    }
}

fn has_workload_pod(state: &State, node: &str) -> bool {
    state.snapshot.list_pods_by_node_name(node).any(|pod| pod.is_reschedulable() && !state.is_assumed_bound(&pod.key))
}

impl PlacementController<'_> {
    /// Binds some pods, and then keeps, extends or releases every hold. Returns whether any pod was bound.
    async fn run_round(&mut self, ctx: &Context) -> bool {
        let bindings = {
            let mut state = ctx.lock_state().await;
            self.round_start = (Instant::now(), Timestamp::now());
            self.select_bindings(&mut state)
        };
        let outcome = bind::send_bindings(ctx, bindings, self.windows, &mut self.watch_lag).await;
        if !outcome.bound_nodes.is_empty() {
            self.last_binding_at = Some(Instant::now());
        }
        let (held, now) = (self.compute_hold_statuses(&*ctx.lock_state().await), self.round_start.1);
        let apply_action = |(node, mut status): (Arc<Node>, HoldStatus)| {
            status.is_unusable |= outcome.failed_nodes.contains(node.name_any().as_str());
            apply_hold_action(ctx, status.decide_action(&ctx.timings, now), node)
        };
        join_all(held.into_iter().map(apply_action)).await;
        !outcome.bound_nodes.is_empty()
    }

    /// The next bindings that kube-scheduler would accept. They are assumed in `state`.
    fn select_bindings(&mut self, state: &mut State) -> Vec<bind::Binding> {
        let (statuses, now, windows) = (self.compute_hold_statuses(state), self.round_start.1, self.windows);
        let mut candidates = Vec::from_iter(statuses.into_iter().map(|(node, status)| (node.name_any(), status)));
        candidates.retain(|(name, status)| {
            status.is_bindable
                && !(status.is_unusable || status.lacks_tolerations)
                && status.deadline > now
                && !windows.has_closed(name)
        });
        if self.watch_lag.is_excessive(state, self.round_start.0.into_std()) {
            candidates.retain(|(name, _)| windows.has_started(name));
        }
        candidates.sort_by_cached_key(|(name, status)| (!windows.has_started(name), status.deadline));
        let node_ids: Vec<_> = candidates.iter().map(|(name, _)| NodeId::Node(name.as_str().into())).collect();
        let waiting = candidates
            .iter()
            .filter(|(name, status)| status.can_defer_binding(self.timings, now) && !windows.has_started(name));
        let deferrable: HashSet<_> = waiting.map(|(name, _)| name.as_str()).collect();
        let mut plan = planner::plan_bindings(&state.snapshot, &node_ids, |node| deferrable.contains(node));
        if !(plan.is_ordered || plan.bindings.is_empty()) {
            self.last_burst = Some(now);
            // A round takes whole nodes, so that none spends its binding window waiting for the next.
            let mut binding_count = 0;
            for node_bindings in plan.bindings.chunk_by(|a, b| a.1 == b.1) {
                binding_count += if binding_count < BINDINGS_PER_ROUND { node_bindings.len() } else { 0 };
            }
            plan.bindings.truncate(binding_count);
        }
        bind::assume_bindings(state, &plan.bindings, plan.is_ordered, &self.no_execute_keys)
    }

    fn compute_hold_statuses(&mut self, state: &State) -> Vec<(Arc<Node>, HoldStatus)> {
        self.initialized_at.retain(|name, _| state.held_nodes.contains(name));
        self.no_execute_keys.retain(|name, _| state.held_nodes.contains(name));
        self.last_binding_at = if state.has_assumed_bindings() { Some(Instant::now()) } else { self.last_binding_at };
        let assignments = group_assigned_pods(state);
        state.held_nodes.iter().filter_map(|name| self.compute_hold_status(state, &assignments, name)).collect()
    }

    fn compute_hold_status(
        &mut self,
        state: &State,
        assignments: &PodsByNode,
        name: &str,
    ) -> Option<(Arc<Node>, HoldStatus)> {
        let node = state.nodes.get(name)?.clone();
        let state_node = state.snapshot.get_node(&NodeId::Node(name.into()))?;
        let startup_taints = state_node.claim.iter().flat_map(|claim| claim.spec.startup_taints.iter().flatten());
        let declared_keys = startup_taints.filter(|taint| taint.effect == "NoExecute").map(|taint| taint.key.as_str());
        let keys = hold::list_no_execute_keys(&node).chain(declared_keys).map(String::from);
        self.no_execute_keys.entry(name.into()).or_default().extend(keys);

        let original_id = state_node.get_original_id().filter(|_| !state_node.is_deleting());
        let assigned_pods = || assignments.get(name).into_iter().flatten();
        // A pod that is still on another node represents the replacement pod that follows its eviction.
        let can_bind = |pod: &PodInfo| pod.node.is_some() || !state.snapshot.requires_scheduler(pod);
        let bindable_pod_count = assigned_pods().filter(|pod| can_bind(pod)).count();
        let is_suspended = state.bindings_suspended_until.is_some_and(|until| until > Timestamp::now());
        let initialized_at =
            state_node.initialized.then(|| *self.initialized_at.entry(name.into()).or_insert_with(Instant::now));
        let command_extension =
            original_id.as_ref().and_then(|original_id| state.hold_extensions.get(&**original_id.name())).copied();
        // A topology spread admits pods only as its zones fill evenly, and the last nodes of a burst join minutes after
        // the first.
        let burst_extension = node.creation_timestamp().zip(self.last_burst).filter(|_| bindable_pod_count > 0);
        let burst_extension = burst_extension
            .map(|(joined, last)| (last + self.timings.hold_stall_timeout).min(joined.0 + MAX_BURST_HOLD));
        let status = HoldStatus {
            deadline: nodes::get_hold_deadline(&node)?,
            extended_until: command_extension.max(burst_extension),
            is_unusable: original_id.is_none() || is_suspended || !state.snapshot.settings().placement,
            is_bindable: state.has_planned && nodes::is_ready(&node),
            initialized_for: initialized_at
                .map_or(Duration::ZERO, |initialized_at| self.round_start.0.saturating_duration_since(initialized_at)),
            is_scheduler_synced: !self.windows.has_started(name)
                || self.last_binding_at.is_none_or(|last_binding_at| last_binding_at.elapsed() > BINDING_IDLE_PERIOD),
            bindable_pod_count,
            has_scheduler_only_pods: assigned_pods().any(|pod| !can_bind(pod) && pod.is_real()),
            lacks_tolerations: !state.snapshot.settings().surge
                && assigned_pods().any(|pod| {
                    pod.is_real()
                        && pod.node.is_none()
                        && !bind::list_untolerated_keys(&self.no_execute_keys, name, pod).is_empty()
                }),
            has_pending_daemons: !state.snapshot.list_missing_daemons(state_node).is_empty(),
        };
        Some((node, status))
    }
}

/// The pods that are assigned to each held Ready node.
type PodsByNode<'a> = HashMap<&'a str, Vec<&'a Arc<PodInfo>>>;

fn group_assigned_pods(state: &State) -> PodsByNode<'_> {
    let (snapshot, mut assignments) = (&state.snapshot, PodsByNode::new());
    let ready = state.held_nodes.iter().filter_map(|name| snapshot.get_node(&NodeId::Node(name.as_str().into())));
    // An assignment identifies its node by the claim or by the Node.
    let mut node_names_by_id = HashMap::new();
    for state_node in ready.filter(|state_node| state_node.is_ready()) {
        node_names_by_id.extend(
            state_node
                .get_original_id()
                .into_iter()
                .chain([state_node.id.clone()])
                .map(|id| (id, state_node.id.name())),
        );
    }
    for (pod, node_id) in snapshot.assignments().iter().take_while(|_| !node_names_by_id.is_empty()) {
        if let Some(&node) = node_names_by_id.get(node_id) {
            assignments.entry(node).or_default().extend(snapshot.get_pod(pod));
        }
    }
    assignments
}

async fn apply_hold_action(ctx: &Context, action: HoldAction, node: Arc<Node>) {
    let outcome = match action {
        HoldAction::Keep => return,
        HoldAction::Extend(deadline) => ctx.update_object(&*node, |node| hold::extend_hold(node, deadline)).await,
        HoldAction::Release(reason) => {
            debug!(node = node.name_any(), "releasing a node: {reason}");
            hold::release_node(ctx, &node).await
        }
    };
    if let Err(error) = ignore_not_found(outcome) {
        log_reconcile_error("place", &node.name_any(), &error);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hold_lasts_only_while_it_is_needed_and_never_past_its_deadline() {
        let to_time = |second| Timestamp::from_second(second).unwrap();
        let decide = |status: HoldStatus, now| status.decide_action(&Timings::default(), to_time(now));
        let is_released = |status, now| matches!(decide(status, now), HoldAction::Release(_));
        let waiting = HoldStatus {
            deadline: to_time(120),
            extended_until: None,
            is_unusable: false,
            is_bindable: true,
            initialized_for: Duration::from_secs(1),
            is_scheduler_synced: true,
            bindable_pod_count: 1,
            has_scheduler_only_pods: false,
            lacks_tolerations: false,
            has_pending_daemons: false,
        };
        assert!(!is_released(waiting, 119) && is_released(waiting, 120));
        assert!(is_released(HoldStatus { bindable_pod_count: 0, ..waiting }, 0));
        assert!(!is_released(HoldStatus { bindable_pod_count: 0, is_bindable: false, ..waiting }, 0));
        assert!(!is_released(HoldStatus { bindable_pod_count: 0, has_pending_daemons: true, ..waiting }, 0));
        assert!(!is_released(HoldStatus { bindable_pod_count: 0, is_scheduler_synced: false, ..waiting }, 0));
        assert!(is_released(HoldStatus { has_scheduler_only_pods: true, ..waiting }, 0));
        assert!(!is_released(HoldStatus { has_scheduler_only_pods: true, is_bindable: false, ..waiting }, 0));
        assert!(is_released(HoldStatus { initialized_for: Duration::from_secs(31), ..waiting }, 0));

        let extended = HoldStatus { extended_until: Some(to_time(200)), bindable_pod_count: 0, ..waiting };
        assert_eq!((decide(extended, 0), decide(extended, 115)), (HoldAction::Keep, HoldAction::Extend(to_time(235))));
        assert!(is_released(HoldStatus { is_unusable: true, ..extended }, 0));
    }
}
