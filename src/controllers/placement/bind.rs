//! Sends the bindings that placement has validated and assumed, and reverts those that fail.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use futures::future::join_all;
use jiff::Timestamp;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::json;
use tokio::time::timeout;
use tracing::warn;

use crate::api::Taint;
use crate::cluster::{Name, PodInfo, PodSignature, Shared};
use crate::controllers::actions::hold::BindingWindows;
use crate::controllers::actions::pods::{build_pod_request, to_object_reference};
use crate::controllers::runtime::write_guard::WriteDenied;
use crate::controllers::runtime::writes::get_api_status;
use crate::controllers::{Context, PendingEvent, State};

const MAX_CONCURRENT_BINDINGS: usize = 16;
/// How long no node is held after a binding timed out or failed with a server or transport error.
const SUSPENSION_DURATION: Duration = Duration::from_secs(60);
/// How long a pod tolerates a NoExecute taint that its node no longer has. Kubernetes' default for `not-ready`.
const TOLERATION_SECONDS: u32 = 300;

/// No node gets its first binding while the pod watch is further behind than this.
const MAX_WATCH_LAG: Duration = Duration::from_secs(1);

/// Measures how long bindings take to appear in the pod watch, as an estimate of kube-scheduler's own lag. A release
/// cannot be postponed, and a scheduler that sees it before the bindings overfills the node.
#[derive(Default)]
pub struct WatchLag {
    /// The pods whose bindings the watch has yet to show, each with the time of the response, the oldest first.
    unconfirmed: VecDeque<(Name, Instant)>,
    paused_until: Option<Instant>,
}

impl WatchLag {
    /// Whether the watch lags by over `MAX_WATCH_LAG`, or caught up less long ago than it had lagged.
    pub fn is_excessive(&mut self, state: &State, now: Instant) -> bool {
        self.unconfirmed.retain(|(pod, _)| state.is_assumed_bound(pod));
        let lag = self.unconfirmed.front().map(|(_, sent_at)| now.saturating_duration_since(*sent_at));
        if let Some(lag) = lag.filter(|lag| *lag > MAX_WATCH_LAG) {
            self.paused_until = Some(now + lag);
        }
        self.paused_until > Some(now)
    }
}

/// By node: the keys of the NoExecute taints that it has had.
pub type NoExecuteKeys = HashMap<String, BTreeSet<String>>;

/// The keys of the NoExecute taints that `node` has had and `pod` does not tolerate.
pub fn list_untolerated_keys(no_execute_keys: &NoExecuteKeys, node: &str, pod: &PodInfo) -> Vec<String> {
    let to_taint = |key: &str| Taint { key: key.into(), effect: "NoExecute".into(), ..Taint::default() };
    no_execute_keys
        .get(node)
        .into_iter()
        .flatten()
        .filter(|key| !pod.tolerates_taint(&to_taint(key)))
        .cloned()
        .collect()
}

pub struct Binding {
    pod: Arc<PodInfo>,
    node: Name,
    /// The binding is sent after those of earlier stages have completed.
    stage: usize,
    preconditions: BindingPreconditions,
    untolerated_keys: Vec<String>,
}

/// The inputs of a binding's validation that others can change: the Node's resource version, its number of pods apart
/// from the DaemonSets' (whose capacity is reserved), and the workload's number of bound pods if the pod has a topology
/// constraint.
#[derive(PartialEq)]
struct BindingPreconditions(Option<String>, usize, Option<u32>);

impl BindingPreconditions {
    fn from_state(state: &State, pod: &PodInfo, node: &str) -> Self {
        let constraints = pod.constraints();
        let has_rules = !(constraints.spreads.is_empty()
            && constraints.affinity.is_empty()
            && constraints.anti_affinity.is_empty());
        Self(
            state.nodes.get(node).and_then(|node| node.metadata.resource_version.clone()),
            state.snapshot.list_pods_by_node_name(node).filter(|pod| !pod.is_daemon()).count(),
            pod.owner().filter(|_| has_rules).map(|owner| state.snapshot.get_replica_counts(owner).bound),
        )
    }
}

/// Assumes that the pods of `accepted` are bound to their nodes, and returns the bindings to send. With `is_ordered`,
/// pods whose spreads or affinities select each other are sent in the order of `accepted`. Without it, each node is one
/// stage.
pub fn assume_bindings(
    state: &mut State,
    accepted: &[(Name, Name)],
    is_ordered: bool,
    no_execute_keys: &NoExecuteKeys,
) -> Vec<Binding> {
    accepted.iter().for_each(|(pod, node)| state.assume_bound(pod, node));
    let mut last_stages = HashMap::<&Shared<PodSignature>, usize>::new();
    let mut bindings = Vec::<Binding>::new();
    for (pod, node) in accepted.iter().filter_map(|(pod, node)| Some((state.snapshot.get_pod(pod)?, node))) {
        let predecessors = last_stages.iter().filter(|(other, _)| is_order_dependent(&pod.signature, other));
        let stage = match is_ordered {
            true => predecessors.map(|(_, stage)| stage + 1).max().unwrap_or(0),
            false => bindings.last().map_or(0, |previous| previous.stage + usize::from(previous.node != *node)),
        };
        last_stages.insert(&pod.signature, stage);
        bindings.push(Binding {
            untolerated_keys: list_untolerated_keys(no_execute_keys, node, pod),
            pod: pod.clone(),
            node: node.clone(),
            stage,
            preconditions: BindingPreconditions::from_state(state, pod, node),
        });
    }
    bindings.sort_by_key(|binding| binding.stage);
    bindings
}

/// Whether a spread or affinity of either selects the other. Resources, ports and anti-affinity do not depend on order.
fn is_order_dependent(first: &PodSignature, other: &PodSignature) -> bool {
    [(first, other), (other, first)].into_iter().any(|(constrained, counted)| {
        let mut terms =
            constrained.constraints.spreads.iter().map(|spread| &spread.term).chain(&constrained.constraints.affinity);
        terms.any(|term| term.selector.matches_labels(&counted.labels))
    })
}

/// The nodes with a successful binding, and those that are left to kube-scheduler after a failed one.
#[derive(Default)]
pub struct BindOutcome {
    pub bound_nodes: HashSet<Name>,
    pub failed_nodes: HashSet<Name>,
}

impl Binding {
    /// kube-controller-manager and the kubelet watch pods and nodes separately, so either can see the binding before
    /// it sees that a NoExecute taint has gone, and would delete or reject a pod that does not tolerate the taint.
    async fn add_tolerations(&self, ctx: &Context) -> anyhow::Result<()> {
        let Self { pod, untolerated_keys, .. } = self;
        let mut operations = vec![json!({"op": "test", "path": "/metadata/uid", "value": pod.uid})];
        if pod.constraints().node_rules.tolerations.is_empty() {
            operations.push(json!({"op": "add", "path": "/spec/tolerations", "value": []}));
        }
        operations.extend(untolerated_keys.iter().map(|key| {
            json!({"op": "add", "path": "/spec/tolerations/-", "value":
                {"key": key, "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": TOLERATION_SECONDS}})
        }));
        // The client is built without its JSON Patch type, so the request is a merge patch with another content type.
        let mut request =
            build_pod_request(pod).patch(pod.name(), &PatchParams::default(), &Patch::Merge(operations))?;
        request.headers_mut().insert(http::header::CONTENT_TYPE, "application/json-patch+json".parse()?);
        ctx.send_request(request).await.map(drop)
    }

    async fn send_binding(&self, ctx: &Context) -> anyhow::Result<()> {
        let Self { pod, node, .. } = self;
        let binding = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.name(), "namespace": pod.namespace(), "uid": pod.uid},
            "target": {"kind": "Node", "name": node},
        });
        let body = binding.to_string().into_bytes();
        let request = build_pod_request(pod).create_subresource("binding", pod.name(), &PostParams::default(), body)?;
        let binding_timeout = ctx.timings.binding;
        let send_requests = async {
            if !self.untolerated_keys.is_empty() {
                self.add_tolerations(ctx).await?;
            }
            ctx.send_request(request).await
        };
        timeout(binding_timeout, send_requests)
            .await
            .map_err(|_| anyhow!("no answer within {binding_timeout:?}"))??;
        let message = format!("Successfully assigned {} to {node}", pod.key);
        ctx.events.publish(PendingEvent::normal(to_object_reference(pod), "Scheduled", message));
        Ok(())
    }
}

/// Stops at the first failure or concurrent change, since the later bindings were validated without it.
pub async fn send_bindings(
    ctx: &Context,
    bindings: Vec<Binding>,
    windows: &BindingWindows,
    lag: &mut WatchLag,
) -> BindOutcome {
    let (mut outcome, mut has_no_failure, mut sent_count) = (BindOutcome::default(), true, 0);
    for chunk in bindings.chunk_by(|a, b| a.stage == b.stage).flat_map(|stage| stage.chunks(MAX_CONCURRENT_BINDINGS)) {
        if !(has_no_failure && are_preconditions_met(&*ctx.lock_state().await, chunk, &bindings[sent_count..])) {
            break;
        }
        let starts_window = chunk.iter().any(|binding| !windows.has_started(&binding.node));
        if starts_window && lag.is_excessive(&*ctx.lock_state().await, Instant::now()) {
            break;
        }
        if !chunk.iter().all(|binding| windows.start_window(&binding.node)) {
            break;
        }
        sent_count += chunk.len();
        for (binding, result) in chunk.iter().zip(join_all(chunk.iter().map(|binding| binding.send_binding(ctx))).await)
        {
            match result {
                Ok(()) => {
                    outcome.bound_nodes.insert(binding.node.clone());
                    lag.unconfirmed.push_back((binding.pod.key.clone(), Instant::now()));
                }
                Err(error) => {
                    has_no_failure = false;
                    outcome.failed_nodes.extend(handle_bind_failure(ctx, binding, &error).await);
                }
            }
        }
    }
    let mut state = ctx.lock_state().await;
    bindings[sent_count..].iter().for_each(|binding| state.revert_binding(&binding.pod.key));
    outcome
}

fn are_preconditions_met(state: &State, next: &[Binding], unsent: &[Binding]) -> bool {
    unsent.iter().all(|binding| state.is_assumed_bound(&binding.pod.key))
        && next.iter().all(|binding| {
            BindingPreconditions::from_state(state, &binding.pod, &binding.node) == binding.preconditions
        })
}

/// Reverts a failed binding. Returns its node if that is to be left to kube-scheduler.
async fn handle_bind_failure(ctx: &Context, binding: &Binding, error: &anyhow::Error) -> Option<Name> {
    let mut state = ctx.lock_state().await;
    state.revert_binding(&binding.pod.key);
    let reason = match get_api_status(error) {
        // The pod has been deleted or scheduled, and the watch will report that.
        Some(status) if status.is_not_found() || status.is_conflict() => {
            state.snapshot.unassign_pod(&binding.pod.key);
            return None;
        }
        Some(status) if status.code == 429 => return None,
        None if error.is::<WriteDenied>() => return None,
        Some(status) if status.code < 500 => status.message.clone(),
        _ => {
            // Repeating this failure for every node would delay the last of them by minutes.
            state.bindings_suspended_until = Some(Timestamp::now() + SUSPENSION_DURATION);
            format!("{error:#}")
        }
    };
    let message =
        format!("Could not bind {}, so {} is left to kube-scheduler: {reason}", binding.pod.key, binding.node);
    warn!("{message}");
    if let Some(node) = state.nodes.get(&*binding.node) {
        ctx.events.publish_warning(&**node, "FailedBinding", &message);
    }
    ctx.events.publish(PendingEvent::warning(to_object_reference(&binding.pod), "FailedBinding", message));
    Some(binding.node.clone())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controllers::Kind;
    use crate::controllers::state::tests::create_empty_state;

    #[test]
    fn a_lagging_pod_watch_pauses_first_bindings_until_it_has_been_current_for_as_long() {
        let (mut state, start) = (create_empty_state(), Instant::now());
        let store_pod = |state: &mut State, node: Option<&str>| {
            let pod = json!({"metadata": {"name": "web"}, "spec": {"nodeName": node}});
            state.store_object(Kind::Pod, "default/web", &pod.to_string()).unwrap();
        };
        store_pod(&mut state, None);
        state.assume_bound(&"default/web".into(), &"node".into());
        let mut lag = WatchLag { unconfirmed: [("default/web".into(), start)].into(), paused_until: None };
        let mut is_excessive = |state: &State, seconds| lag.is_excessive(state, start + Duration::from_secs(seconds));
        assert!(!is_excessive(&state, 1) && is_excessive(&state, 3));
        store_pod(&mut state, Some("node"));
        assert!(is_excessive(&state, 5) && !is_excessive(&state, 6));
    }

    #[test]
    fn only_pods_whose_constraints_select_each_other_are_bound_in_separate_stages() {
        let (mut state, mut accepted) = (create_empty_state(), Vec::new());
        for (name, app, spread_over) in
            [("a", "web", "web"), ("b", "web", "web"), ("c", "db", "db"), ("d", "job", "none"), ("e", "cache", "web")]
        {
            let spread = json!({"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule",
                "labelSelector": {"matchLabels": {"app": spread_over}}});
            let pod = json!({"metadata": {"name": name, "labels": {"app": app}},
                "spec": {"topologySpreadConstraints": [spread]}});
            let key = format!("default/{name}");
            state.store_object(Kind::Pod, &key, &pod.to_string()).unwrap();
            accepted.push((key.into(), "node".into()));
        }
        let bindings = assume_bindings(&mut state, &accepted, true, &NoExecuteKeys::new());
        let stages: Vec<_> = bindings.iter().map(|binding| (binding.pod.name(), binding.stage)).collect();
        assert_eq!(stages, [("a", 0), ("c", 0), ("d", 0), ("b", 1), ("e", 2)]);

        assert!(are_preconditions_met(&state, &bindings, &bindings));
        let bound_elsewhere = json!({"metadata": {"name": "b"}, "spec": {"nodeName": "elsewhere"}});
        state.store_object(Kind::Pod, "default/b", &bound_elsewhere.to_string()).unwrap();
        assert!(!are_preconditions_met(&state, &[], &bindings));
    }
}
