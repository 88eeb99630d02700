//! Drains a Node: in priority tiers, through the Eviction API, and by force only at a deadline.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{DeleteParams, PostParams};
use serde_json::json;

use super::pods::{build_pod_request, refresh_node_pods, to_object_reference};
use crate::api::Resources;
use crate::cluster::{PodInfo, Protection, StateNode};
use crate::controllers::runtime::work_queue::log_reconcile_error;
use crate::controllers::runtime::writes::{build_delete_params, get_api_status, ignore_not_found};
use crate::controllers::state::nodes;
use crate::controllers::{Context, PendingEvent, RequeueAfter, State, Timings, get_time_until};
use crate::metrics;
use crate::planner::disruption::{EvictionOrder, rescheduling};

/// A pod still there this long after its grace period has a dead kubelet or a stuck finalizer, and is not waited for.
const STUCK_AFTER: SignedDuration = SignedDuration::from_mins(1);
const SECOND: SignedDuration = SignedDuration::from_secs(1);

/// The minimum delay after a rejected eviction.
const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct Drain<'a> {
    pub node: &'a str,
    /// When the last pod must be gone.
    pub deadline: Option<Timestamp>,
    /// The disruption reason, if the removal of the node is voluntary.
    pub voluntary_reason: Option<&'a str>,
}

#[derive(Default)]
pub struct DrainProgress {
    /// How many pods the drain still waits for.
    pub remaining_count: usize,
    /// The error message of an eviction that failed.
    pub eviction_error: Option<String>,
    /// The delay until the next reconcile, if no pod changes first.
    requeue_after: Option<Duration>,
}

impl DrainProgress {
    /// Returns the requeue delay of a drain that has run for `elapsed` and still has pods. Sleeps after a failed
    /// eviction.
    pub async fn back_off_and_requeue(&self, timings: &Timings, elapsed: Duration) -> RequeueAfter {
        let clamp_delay = |limit: Duration| self.requeue_after.map_or(limit, |requeue_after| requeue_after.min(limit));
        if self.eviction_error.is_none() {
            // The instance may terminate meanwhile, and no watch reports that.
            return Some(clamp_delay(timings.termination_poll));
        }
        // Sleeps here, since a change to any of the node's pods would shorten a requeue delay.
        tokio::time::sleep(clamp_delay((elapsed / 4).max(MIN_RETRY_DELAY).min(timings.eviction_retry))).await;
        Some(Duration::ZERO)
    }
}

/// The pods to evict, delete or wait for in one reconcile.
#[derive(Default)]
struct DrainActions {
    to_evict: Vec<Arc<PodInfo>>,
    to_delete: Vec<Arc<PodInfo>>,
    protected: Vec<(Arc<PodInfo>, Timestamp)>,
    remaining_count: usize,
    next_check_at: Option<Timestamp>,
}

/// Whether a drain waits for `pod` to be removed.
pub fn must_wait_for_pod(pod: &PodInfo, now: Timestamp) -> bool {
    let is_stuck = pod.deleted.is_some_and(|deleted| now.duration_since(deleted) > STUCK_AFTER);
    pod.node.is_some() && !(is_stuck || pod.is_finished() || pod.is_skipped_by_drain())
}

fn plan_drain_actions<'a>(
    pods: impl Iterator<Item = &'a Arc<PodInfo>>,
    deadline: Option<Timestamp>,
    now: Timestamp,
) -> DrainActions {
    let get_tier = |pod: &PodInfo| (pod.critical, pod.is_node_agent());
    let pods: Vec<_> = pods.filter(|pod| must_wait_for_pod(pod, now)).collect();
    let current_tier = pods.iter().map(|pod| get_tier(pod)).min();
    let mut actions = DrainActions { remaining_count: pods.len(), ..DrainActions::default() };
    let mut check_times = Vec::new();
    for pod in pods {
        let force_delete_at = deadline.and_then(|deadline| deadline.checked_sub(pod.grace_period).ok());
        let exceeds_deadline = |deadline: Timestamp| {
            pod.deleted.is_none_or(|deleted_at| deleted_at.duration_since(deadline.max(now)) > SECOND * 2)
        };
        check_times.extend(
            force_delete_at
                .into_iter()
                .chain(pod.deleted.and_then(|deleted_at| deleted_at.checked_add(STUCK_AFTER + SECOND).ok())),
        );
        if force_delete_at.is_some_and(|time| time <= now) && deadline.is_some_and(exceeds_deadline) {
            actions.to_delete.push(pod.clone());
        } else if let Some(until) = pod.get_protection_end(now) {
            check_times.push(until);
            actions.protected.push((pod.clone(), until));
        } else if pod.deleted.is_none() && Some(get_tier(pod)) == current_tier {
            actions.to_evict.push(pod.clone());
        }
    }
    // Large pods first, before kube-scheduler has fragmented the capacity that was planned for them.
    actions.to_evict.sort_by_key(|pod| std::cmp::Reverse(pod.constraints().requests.cpu));
    DrainActions { next_check_at: check_times.into_iter().filter(|time| *time > now).min(), ..actions }
}

impl Drain<'_> {
    /// Evicts and deletes the pods that may be removed now.
    pub async fn drain_pods(&self, ctx: &Context) -> anyhow::Result<DrainProgress> {
        let now = Timestamp::now();
        let (actions, is_any_deferred) = {
            let snapshot = &ctx.lock_state().await.snapshot;
            let mut actions = plan_drain_actions(snapshot.list_pods_by_node_name(self.node), self.deadline, now);
            let evictable_count = actions.to_evict.len();
            if self.voluntary_reason.is_some() && evictable_count > 0 {
                let order = EvictionOrder::new(snapshot, now);
                actions.to_evict.retain(|pod| !order.must_wait(pod));
            }
            let is_any_deferred = actions.to_evict.len() < evictable_count;
            (actions, is_any_deferred)
        };
        self.block_rescheduling(ctx, now).await.unwrap_or_else(|error| log_reconcile_error("drain", self.node, &error));
        for (pod, until) in actions.protected.iter().filter(|(_, until)| *until != Timestamp::MAX) {
            let message =
                format!("The drain of {} waits for this pod until {}", self.node, nodes::format_timestamp(*until));
            ctx.events.publish(PendingEvent::normal(to_object_reference(pod), "DoNotDisruptUntil", message));
        }
        let deletions = join_all(actions.to_delete.iter().map(|pod| self.delete_pod(ctx, pod)));
        let evictions = join_all(actions.to_evict.iter().map(|pod| self.evict_pod(ctx, pod)));
        let (deletions, evictions) = tokio::join!(deletions, evictions);
        deletions.into_iter().collect::<anyhow::Result<()>>()?;
        let eviction_error = evictions.iter().find_map(|outcome| outcome.as_ref().err());
        let eviction_error = eviction_error
            .map(|error| get_api_status(error).map_or_else(|| format!("{error:#}"), |s| s.message.clone()));
        // A workload's other pods become ready on other nodes, whose changes do not requeue this drain.
        let is_postponed = is_any_deferred || evictions.iter().any(|outcome| matches!(outcome, Ok(false)));
        let postponed = is_postponed.then_some(Duration::from_millis(250));
        let requeue_after =
            actions.next_check_at.map(|time| get_time_until(time, now)).into_iter().chain(postponed).min();
        Ok(DrainProgress { remaining_count: actions.remaining_count, eviction_error, requeue_after })
    }

    /// Sets the node's allocatable pods to 0 while it has a workload pod that tolerates the drain's taint. No taint
    /// keeps that pod's replacement off the node. The kubelet resets the value, and each reconcile sets it again.
    async fn block_rescheduling(&self, ctx: &Context, now: Timestamp) -> anyhow::Result<()> {
        let state = ctx.lock_state().await;
        let taint = nodes::build_disrupted_taint();
        let may_reschedule_here =
            |pod: &Arc<PodInfo>| must_wait_for_pod(pod, now) && pod.owner().is_some() && pod.tolerates_taint(&taint);
        // A drained node is the emptiest, so kube-scheduler prefers it for such a pod from anywhere in the cluster.
        let is_drained = !state.snapshot.list_pods_by_node_name(self.node).any(|pod| must_wait_for_pod(pod, now));
        let is_exposed = state.snapshot.list_pods_by_node_name(self.node).any(may_reschedule_here)
            || (is_drained && state.snapshot.pods().any(|pod| pod.is_reschedulable() && pod.tolerates_taint(&taint)));
        let node = state.nodes.get(self.node).filter(|_| is_exposed).cloned();
        drop(state);
        let Some(node) = node else { return Ok(()) };
        let clear_pod_capacity = |node: &mut Node| {
            let allocatable = node.status.get_or_insert_default().allocatable.get_or_insert_default();
            allocatable.insert(Resources::PODS.into(), Quantity("0".into()));
        };
        ignore_not_found(ctx.update_status(&*node, clear_pod_capacity).await).map(drop)
    }

    /// Like [`Self::drain_pods`], after an uncached list of the node's pods, for a drain that appears to be complete.
    pub async fn confirm_drained(&self, ctx: &Context) -> anyhow::Result<DrainProgress> {
        refresh_node_pods(ctx, self.node).await?;
        self.drain_pods(ctx).await
    }

    /// The only check before an eviction. The API server then applies the PodDisruptionBudgets.
    fn can_evict(&self, ctx: &Context, state: &State, pod: &Arc<PodInfo>) -> bool {
        let snapshot = &state.snapshot;
        let has_capacity = |node: &StateNode| {
            let unbound = snapshot.list_unbound_pods().filter(|other| !other.is_buffer());
            let assigned = unbound.filter(|other| {
                snapshot.get_assigned_node(&other.key).is_some_and(|assigned_node| assigned_node.id == node.id)
            });
            rescheduling::can_reschedule_on(snapshot, pod, node, assigned)
        };
        let has_destination = || {
            let has_destination =
                !snapshot.needs_replacement_pod(pod) || snapshot.get_assigned_node(&pod.key).is_some_and(has_capacity);
            if !has_destination {
                let message = format!("The drain of {} waits until a Ready node has room for this pod", self.node);
                ctx.events.publish(PendingEvent::normal(to_object_reference(pod), "AwaitingRoom", message));
            }
            has_destination
        };
        self.voluntary_reason.is_none() || (snapshot.can_evict(pod, Timestamp::now()) && has_destination())
    }

    /// Returns false if the eviction is postponed.
    async fn evict_pod(&self, ctx: &Context, pod: &Arc<PodInfo>) -> anyhow::Result<bool> {
        let _permit = ctx.rate_limiter.evictions.acquire().await?;
        let deleted_at = Timestamp::now() + pod.grace_period;
        {
            let mut state = ctx.lock_state().await;
            // Assumed deleted from now on, so that concurrent drains cannot each use a workload's last allowed
            // disruption.
            if !(self.can_evict(ctx, &state, pod) && state.assume_deleted(pod, deleted_at)) {
                return Ok(false);
            }
        }
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name(), "namespace": pod.namespace()},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let body = eviction.to_string().into_bytes();
        let request =
            build_pod_request(pod).create_subresource("eviction", pod.name(), &PostParams::default(), body)?;
        let outcome = ctx.send_request(request).await;
        if let Some(code) = outcome.as_ref().map_or_else(|error| get_api_status(error).map(|s| s.code), |_| Some(200)) {
            metrics::EVICTION_REQUESTS.inc([&code.to_string()]);
        }
        match ignore_not_found(outcome) {
            // The 404 may be for a PodDisruptionBudget that has just been deleted. If it is for the pod, the watch
            // reports that.
            Ok(None) => {
                ctx.lock_state().await.revert_deletion(pod, deleted_at);
                return Ok(false);
            }
            Ok(Some(_)) => {
                if let Protection::For(_) = pod.protection {
                    let message = "The time that karpenter.sh/do-not-disrupt asked for is over";
                    ctx.events.publish(PendingEvent::normal(
                        to_object_reference(pod),
                        "DoNotDisruptGracePeriodElapsed",
                        message,
                    ));
                }
                self.record_pod_removal(ctx, pod, "Evicted", format!("Evicted pod: {}", self.get_reason()));
            }
            Err(error) => {
                ctx.lock_state().await.revert_deletion(pod, deleted_at);
                return Err(error);
            }
        }
        Ok(true)
    }

    async fn delete_pod(&self, ctx: &Context, pod: &Arc<PodInfo>) -> anyhow::Result<()> {
        let _permit = ctx.rate_limiter.evictions.acquire().await?;
        let now = Timestamp::now();
        let grace_period = self.deadline.map_or(SECOND, |deadline| now.duration_until(deadline).max(SECOND));
        let params: DeleteParams =
            build_delete_params(pod.uid.as_deref().map(Into::into)).grace_period(grace_period.as_secs().try_into()?);
        if ignore_not_found(ctx.send_request(build_pod_request(pod).delete(pod.name(), &params)?).await)?.is_some() {
            let message =
                format!("Deleted with {}s of grace, to meet the deadline of {}", grace_period.as_secs(), self.node);
            self.record_pod_removal(ctx, pod, "Disrupted", message);
        }
        ctx.lock_state().await.assume_deleted(pod, now + grace_period);
        Ok(())
    }

    fn record_pod_removal(&self, ctx: &Context, pod: &PodInfo, reason: &'static str, message: String) {
        metrics::PODS_DRAINED.inc([self.get_reason()]);
        ctx.events.publish(PendingEvent::normal(to_object_reference(pod), reason, message));
    }

    fn get_reason(&self) -> &str {
        self.voluntary_reason.unwrap_or("Forceful Termination")
    }
}

/// Undoes [`Drain::block_rescheduling`] in the status of a node whose drain was aborted.
pub fn restore_pod_capacity(node: &mut Node) {
    let Some(status) = &mut node.status else { return };
    let capacity = status.capacity.as_ref().and_then(|capacity| capacity.get(Resources::PODS));
    let allocatable = status.allocatable.as_mut().and_then(|allocatable| allocatable.get_mut(Resources::PODS));
    if let Some((allocatable, capacity)) = allocatable.filter(|quantity| quantity.0 == "0").zip(capacity) {
        allocatable.clone_from(capacity);
    }
}

/// How many volumes are still attached to `node`, apart from those of pods that the drain does not wait for.
pub fn count_attached_volumes(state: &State, node: &str, now: Timestamp) -> usize {
    let remaining_pods = state.snapshot.list_pods_by_node_name(node).filter(|pod| !must_wait_for_pod(pod, now));
    let retained_volumes: Vec<_> = remaining_pods
        .flat_map(|pod| &pod.claims)
        .filter_map(|volume_claim| state.snapshot.get_volume_name(&volume_claim.key))
        .collect();
    state
        .list_attached_volumes(node)
        .filter(|volume| !retained_volumes.iter().any(|retained| ***retained == **volume))
        .count()
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::controllers::actions::pods::tests::build_pod_infos;

    fn to_time(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn build_pod(name: &str, mut metadata: Value, mut spec: Value) -> Value {
        (metadata["name"], spec["nodeName"]) = (name.into(), "node".into());
        json!({"metadata": metadata, "spec": spec, "status": {"phase": "Running", "startTime": to_time(0)}})
    }

    fn list_names(pods: &[Arc<PodInfo>]) -> Vec<&str> {
        pods.iter().map(|pod| pod.name()).collect()
    }

    #[test]
    fn each_eviction_tier_waits_for_the_previous_one() {
        let daemon =
            json!({"ownerReferences": [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1"}]});
        let critical = json!({"priorityClassName": "system-node-critical"});
        let mut exempt = daemon.clone();
        exempt["annotations"] = json!({"cluster-autoscaler.kubernetes.io/enable-ds-eviction": "false"});
        let pods = build_pod_infos([
            build_pod("plain", json!({}), json!({})),
            build_pod("daemon", daemon.clone(), json!({})),
            build_pod("critical", json!({}), critical.clone()),
            build_pod("critical-daemon", daemon.clone(), critical),
            build_pod("tolerant-daemon", daemon, json!({"tolerations": [{"operator": "Exists"}]})),
            build_pod("spared-daemon", exempt, json!({})),
        ]);
        for removed_count in 0..4 {
            let actions = plan_drain_actions(pods[removed_count..].iter(), None, to_time(0));
            assert_eq!(
                (list_names(&actions.to_evict), actions.remaining_count),
                (vec![pods[removed_count].name()], 4 - removed_count)
            );
        }
        assert_eq!(plan_drain_actions(pods[4..].iter(), None, to_time(0)).remaining_count, 0);
    }

    #[test]
    fn a_pod_that_tolerates_every_taint_is_evicted_unless_it_is_a_node_agent() {
        let tolerant = json!({"tolerations": [{"operator": "Exists"}]});
        let agent = json!({"annotations": {"cluster-autoscaler.kubernetes.io/daemonset-pod": "true"}});
        let pods = build_pod_infos([
            build_pod("workload", json!({}), tolerant.clone()),
            build_pod("mountpoint", agent, tolerant),
        ]);
        let actions = plan_drain_actions(pods.iter(), None, to_time(0));
        assert_eq!((list_names(&actions.to_evict), actions.remaining_count), (vec!["workload"], 1));
    }

    #[test]
    fn a_protected_pod_blocks_later_tiers_until_its_protection_ends_or_it_is_force_deleted() {
        let pods = build_pod_infos([
            build_pod("job", json!({"annotations": {"karpenter.sh/do-not-disrupt": "10m"}}), json!({})),
            build_pod(
                "critical",
                json!({}),
                json!({"priorityClassName": "system-node-critical", "terminationGracePeriodSeconds": 5}),
            ),
        ]);
        let early = plan_drain_actions(pods.iter(), None, to_time(1));
        assert_eq!((early.to_evict.len(), early.next_check_at), (0, Some(to_time(600))));
        assert_eq!(list_names(&plan_drain_actions(pods.iter(), None, to_time(600)).to_evict), ["job"]);
        assert_eq!(plan_drain_actions(pods.iter(), Some(to_time(100)), to_time(1)).next_check_at, Some(to_time(70)));
        assert_eq!(list_names(&plan_drain_actions(pods.iter(), Some(to_time(100)), to_time(70)).to_delete), ["job"]);
        assert_eq!(
            list_names(&plan_drain_actions(pods.iter(), Some(to_time(100)), to_time(95)).to_delete),
            ["job", "critical"]
        );
    }

    #[test]
    fn a_terminating_pod_is_deleted_for_a_deadline_and_ignored_a_minute_after_its_grace_period() {
        let pods = build_pod_infos([build_pod("slow", json!({"deletionTimestamp": to_time(30)}), json!({}))]);
        assert_eq!(plan_drain_actions(pods.iter(), Some(to_time(30)), to_time(1)).to_delete.len(), 0);
        assert_eq!(plan_drain_actions(pods.iter(), Some(to_time(10)), to_time(1)).to_delete.len(), 1);
        assert_eq!(plan_drain_actions(pods.iter(), None, to_time(90)).remaining_count, 1);
        assert_eq!(plan_drain_actions(pods.iter(), None, to_time(91)).remaining_count, 0);
    }
}
