//! Plans for pending pods, creates the claims, and records the pod assignments.

pub mod batch;
pub mod buffers;
pub mod launch_backoff;
pub mod rejections;
pub mod unschedulable_retry;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::Notify;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{info, warn};

use self::batch::{Batch, BatchLimits};
use self::launch_backoff::{LaunchTracker, NewBackoff};
use super::actions::claims::{create_reserved_claim, reserve_claims};
use super::actions::pods::to_object_reference;
use super::{Context, Kind, PendingEvent, State};
use crate::cluster::{self, NodeId};
use crate::metrics;
use crate::planner::{self, Plan, UnschedulableReason};

/// More of these events would cost a burst as many writes as its bindings do.
const NOMINATIONS_PER_PLAN: usize = 50;

#[derive(Clone)]
struct PlanTrigger {
    batch: Arc<Mutex<Batch>>,
    due_time_changed: Arc<Notify>,
    launches: Arc<Mutex<LaunchTracker>>,
}

impl PlanTrigger {
    fn lock_batch(&self) -> MutexGuard<'_, Batch> {
        self.batch.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn lock_launches(&self) -> MutexGuard<'_, LaunchTracker> {
        self.launches.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn run(ctx: Arc<Context>) {
    for_each_batch(&ctx, |state, plan| commit_plan(&ctx, state, plan)).await;
}

/// Plans whenever a batch closes. `handle_plan` runs under the same state lock, so no pod is provisioned for twice.
pub async fn for_each_batch(ctx: &Context, mut handle_plan: impl FnMut(&mut State, &Plan)) {
    let settings = &ctx.settings;
    let limits = BatchLimits {
        idle: settings.batch_idle_duration,
        max: settings.batch_max_duration,
        replan: ctx.timings.replan,
    };
    let batch = Arc::new(Mutex::new(Batch::new(limits, Instant::now())));
    let trigger = PlanTrigger { batch, due_time_changed: Arc::default(), launches: Arc::default() };
    let listener = trigger.clone();
    // Until `rejections` has confirmed one, no rejection counts.
    ctx.lock_state().await.snapshot.set_rejections(Default::default());
    ctx.lock_state().await.add_listener(move |state, change| {
        if let Some(pod) = state.snapshot.get_pod(change.key).filter(|_| change.kind == Kind::Pod) {
            listener.lock_launches().observe_pod(&state.snapshot, pod, Timestamp::now());
        }
        if listener.lock_batch().record_change(state, change, Instant::now()) {
            listener.due_time_changed.notify_one();
        }
    });
    loop {
        // The changes that a standby has batched are irrelevant to its first plan.
        while !settings.shadow && timeout(limits.replan, ctx.write_guard.wait_until_allowed()).await.is_err() {
            *trigger.lock_batch() = Batch::new(limits, Instant::now());
        }
        let mut state = ctx.lock_state().await;
        let started = Instant::now();
        let due = trigger.lock_batch().compute_due_time(|owner| state.snapshot.expects_pods(owner), started);
        if due > started {
            drop(state);
            timeout_at(due, trigger.due_time_changed.notified()).await.ok();
            continue;
        }
        trigger.lock_launches().prune_records(&state.snapshot, &ctx.timings, Timestamp::now());
        let mut plan = Plan::default();
        if state.has_demand() || !state.snapshot.assignments().is_empty() {
            plan = block_in_place(|| make_plan(ctx, &mut state, &mut trigger.lock_launches()));
            metrics::PLANNING.observe(["provisioner"], started.elapsed());
        }
        handle_plan(&mut state, &plan);
        state.unschedulable.clone_from(&plan.unschedulable);
        trigger.lock_batch().start_next_batch(
            plan.unschedulable.into_iter().map(|entry| entry.pod).collect(),
            started,
            Instant::now(),
        );
    }
}

/// Plans under the launch back-offs, including those that the plan itself triggers.
fn make_plan(ctx: &Context, state: &mut State, tracker: &mut LaunchTracker) -> Plan {
    let (deferred, now) = (unschedulable_retry::list_deferred_pods(state), Timestamp::now());
    loop {
        state.snapshot.set_launch_backoffs(tracker.list_backoffs(now));
        let mut plan = planner::plan_provisioning_without(&state.snapshot, &deferred, now);
        let new_backoffs = tracker.record_failures(&state.snapshot, &plan.launch, &ctx.timings, now);
        if new_backoffs.is_empty() {
            if !ctx.settings.shadow {
                tracker.record_launches(&state.snapshot, &plan.launch, now);
            }
            plan.unschedulable
                .extend(state.unschedulable.iter().filter(|entry| deferred.contains(&entry.pod)).cloned());
            return plan;
        }
        new_backoffs.iter().for_each(|backoff| report_backoff(ctx, state, backoff));
    }
}

fn report_backoff(ctx: &Context, state: &State, backoff: &NewBackoff) {
    let NewBackoff { workload, pod, source, failure_count, delay } = backoff;
    let message = format!(
        "{failure_count} launches in a row did not get a pod of {} {}/{} running, so {} launches none for it \
         for {delay:?}",
        workload.kind,
        workload.namespace,
        workload.name,
        cluster::format_source_title(source),
    );
    warn!("{message}");
    if let Some(pool) = state.pools.get(&**source) {
        ctx.events.publish_warning(&**pool, "LaunchBackoff", &message);
    }
    if let Some(pod) = state.snapshot.get_pod(pod) {
        ctx.events.publish(PendingEvent::warning(to_object_reference(pod), "LaunchBackoff", message));
    }
}

fn commit_plan(ctx: &Arc<Context>, state: &mut State, plan: &Plan) {
    state.has_planned = true;
    for placement in &plan.place {
        placement.pods.iter().for_each(|pod| state.snapshot.assign_pod(pod, placement.node.clone()));
    }
    for claim in reserve_claims(state, &plan.launch) {
        let ctx = ctx.clone();
        tokio::spawn(async move { create_reserved_claim(&ctx, claim, "provisioned").await.ok() });
    }
    if plan.launch.iter().any(|launch| cluster::parse_group_name(&launch.node_pool).is_some()) {
        plan.launch.iter().for_each(|launch| super::state::node_groups::reserve_slot(state, launch));
        super::state::node_groups::sync_snapshot(state, &ctx.settings.groups);
        ctx.groups.changed.notify_one();
    }
    if !plan.launch.is_empty() {
        let pods: usize = plan.launch.iter().map(|launch| launch.pods.len()).sum();
        info!(pods, nodes = plan.launch.len(), "planned new nodes");
    }
    publish_plan_events(ctx, state, plan);
    plan.unschedulable.iter().for_each(|entry| state.snapshot.unassign_pod(&entry.pod));
}

fn publish_plan_events(ctx: &Context, state: &State, plan: &Plan) {
    let placed = plan.launch.iter().flat_map(|launch| &launch.pods).chain(plan.place.iter().flat_map(|p| &p.pods));
    for key in placed.take(NOMINATIONS_PER_PLAN) {
        if let Some((pod, node_id)) =
            state.snapshot.get_pod(key).filter(|pod| pod.uid.is_some()).zip(state.snapshot.assignments().get(key))
        {
            let group = state
                .snapshot
                .get_node(node_id)
                .filter(|state_node| state_node.node.is_none())
                .and_then(|state_node| state.snapshot.get_node_group(state_node));
            let (reason, message) = match (group, node_id) {
                (Some(group), _) => ("TriggeredScaleUp", format!("pod triggered scale-up: {}", group.name)),
                (None, NodeId::Claim(name)) => ("Nominated", format!("Pod should schedule on: nodeclaim/{name}")),
                (None, NodeId::Node(name)) => ("Nominated", format!("Pod should schedule on: node/{name}")),
            };
            ctx.events.publish(PendingEvent::normal(to_object_reference(pod), reason, message));
        }
    }
    for entry in plan.unschedulable.iter().filter(|entry| *entry.reason != UnschedulableReason::NotForPools) {
        if let Some(pod) = state.snapshot.get_pod(&entry.pod).filter(|pod| pod.uid.is_some()) {
            let event = match ctx.settings.serves_pools() {
                true => PendingEvent::warning(
                    to_object_reference(pod),
                    "FailedScheduling",
                    format!("Failed to schedule pod, {}", entry.reason),
                ),
                false => PendingEvent::normal(
                    to_object_reference(pod),
                    "NotTriggerScaleUp",
                    format!("pod didn't trigger scale-up: {}", entry.reason),
                ),
            };
            ctx.events.publish(PendingEvent { dedupe_timeout: Duration::from_secs(300), ..event });
        }
    }
}
