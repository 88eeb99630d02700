//! A hold keeps kube-scheduler off a new node while Dovetail binds the pods that it was launched for. It is a cordon,
//! which DaemonSets tolerate, and an annotation that marks the cordon as Dovetail's and stores its deadline.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;

use crate::controllers::Context;
use crate::controllers::state::nodes::{self};

use crate::cluster::HELD_UNTIL;

/// On a held Node: the keys of the NoExecute taints that it had when the hold began, separated by commas.
const NO_EXECUTE_TAINTS: &str = "dovetail.sh/no-execute-taints";
/// How long after a held node's first workload pod further pods may be bound to it.
const BINDING_WINDOW: Duration = Duration::from_millis(2500);
/// When it is released at the latest. Other controllers interpret a cordon as a drain; the documented limit is 5 s.
const RELEASE_DEADLINE: Duration = Duration::from_millis(3500);

/// When each held node got its first workload pod.
#[derive(Default)]
pub struct BindingWindows(Mutex<HashMap<String, Instant>>);

impl BindingWindows {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts the window of `node`, unless it has started. Returns whether it is still open.
    pub fn start_window(&self, node: &str) -> bool {
        self.lock().entry(node.into()).or_insert_with(Instant::now).elapsed() < BINDING_WINDOW
    }

    pub fn has_started(&self, node: &str) -> bool {
        self.lock().contains_key(node)
    }

    pub fn has_closed(&self, node: &str) -> bool {
        self.lock().get(node).is_some_and(|start| start.elapsed() >= BINDING_WINDOW)
    }

    pub fn is_release_due(&self, node: &str) -> bool {
        self.lock().get(node).is_some_and(|start| start.elapsed() >= RELEASE_DEADLINE)
    }

    pub fn retain_nodes(&self, is_held: impl Fn(&str) -> bool) {
        self.lock().retain(|node, _| is_held(node));
    }
}

/// The end of the hold that this claim's node gets as it registers, if any pod may be waiting for it.
pub async fn compute_deadline(ctx: &Context, claim: &str) -> Option<Timestamp> {
    let (state, now) = (ctx.lock_state().await, Timestamp::now());
    let is_needed = state.hold_extensions.contains_key(claim) || state.has_demand();
    let is_binding_enabled = state.bindings_suspended_until.is_none_or(|until| until <= now);
    now.checked_add(ctx.timings.hold)
        .ok()
        .filter(|_| !ctx.settings.disable_placement && is_binding_enabled && is_needed)
}

pub fn begin_hold(node: &mut Node, deadline: Timestamp) {
    nodes::cordon_node(node, HELD_UNTIL, nodes::format_timestamp(deadline));
    record_no_execute_keys(node);
}

/// Adds the node's current NoExecute taints to the record of its hold, if it is held.
pub fn record_no_execute_keys(node: &mut Node) {
    let keys = Vec::from_iter(BTreeSet::from_iter(list_no_execute_keys(node))).join(",");
    if !keys.is_empty() && node.annotations().contains_key(HELD_UNTIL) {
        node.annotations_mut().insert(NO_EXECUTE_TAINTS.into(), keys);
    }
}

/// The keys of the NoExecute taints that `node` has, or had when its hold began.
pub fn list_no_execute_keys(node: &Node) -> impl Iterator<Item = &str> {
    let current = nodes::get_taints(node).iter().filter(|taint| taint.effect == "NoExecute").map(|taint| &*taint.key);
    current.chain(node.annotations().get(NO_EXECUTE_TAINTS).into_iter().flat_map(|keys| keys.split(',')))
}

pub fn extend_hold(node: &mut Node, deadline: Timestamp) {
    if let Some(until) = node.annotations_mut().get_mut(HELD_UNTIL) {
        *until = nodes::format_timestamp(deadline);
    }
}

pub fn release_hold(node: &mut Node) {
    node.annotations_mut().remove(NO_EXECUTE_TAINTS);
    nodes::uncordon_node(node, HELD_UNTIL);
}

/// Releases a node that has no workload pod. If it had a NoExecute taint, the cordon's taint is left for
/// kube-controller-manager to remove, so kube-scheduler binds nothing before that has seen the NoExecute taint go.
pub fn release_empty_node(node: &mut Node) {
    let had_no_execute_taint = node.annotations().contains_key(NO_EXECUTE_TAINTS);
    release_hold(node);
    if had_no_execute_taint {
        let key = "node.kubernetes.io/unschedulable".into();
        nodes::add_taint(node, &Taint { key, effect: "NoSchedule".into(), ..Taint::default() });
    }
}

pub async fn release_node(ctx: &Context, node: &Node) -> anyhow::Result<Node> {
    let is_empty =
        !ctx.lock_state().await.snapshot.list_pods_by_node_name(&node.name_any()).any(|pod| pod.is_reschedulable());
    ctx.update_object(node, if is_empty { release_empty_node } else { release_hold }).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controllers::state::nodes::is_cordoned;

    #[test]
    fn only_our_own_cordon_is_removed() {
        let deadline = Timestamp::from_second(60).unwrap();
        let mut held_node = Node::default();
        begin_hold(&mut held_node, deadline);
        assert_eq!((nodes::get_hold_deadline(&held_node), is_cordoned(&held_node)), (Some(deadline), true));
        release_hold(&mut held_node);
        assert_eq!((nodes::get_hold_deadline(&held_node), is_cordoned(&held_node)), (None, false));

        let mut cordoned_node = Node::default();
        cordoned_node.spec.get_or_insert_default().unschedulable = Some(true);
        begin_hold(&mut cordoned_node, deadline);
        release_hold(&mut cordoned_node);
        assert_eq!((nodes::get_hold_deadline(&cordoned_node), is_cordoned(&cordoned_node)), (None, true));
    }
}
