//! Executes one disruption command. It can be aborted until its nodes' claims are deleted, and `cleanup` then reverts
//! it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use futures::FutureExt;
use futures::future::try_join_all;
use jiff::Timestamp;
use kube::ResourceExt;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep};
use tracing::info;

use crate::api::conditions::{ConditionStatus, DISRUPTION_REASON};
use crate::api::{HasConditions, NodeClaim};
use crate::cluster::{self, Name, NodeId, Snapshot, StateNode};
use crate::controllers::actions::claims::{self, REPLACEMENT};
use crate::controllers::actions::{group_removal, hold, pods};
use crate::controllers::state::nodes;
use crate::controllers::{Context, State};
use crate::metrics;
use crate::planner::disruption::{
    self, CandidateEvaluator, DisruptionCommand, RecoveryTargets, RemovalReason, TimerPolicy, is_empty, is_static,
};
use crate::planner::{Launch, Placement};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How many times one command may plan additional replacements.
const MAX_REPLANS: usize = 3;

enum Readiness {
    /// Every pod is assigned to a Ready node.
    Ready,
    Starting,
    ReplacementFailed {
        claim: String,
    },
    /// The replacements are Ready, but the pods no longer fit.
    InsufficientCapacity,
}

pub struct RunningCommand {
    removal_reason: RemovalReason,
    sources: Vec<NodeId>,
    replacements: Vec<NodeClaim>,
    /// The claim names of all replacements that the command has reserved.
    reserved_claims: BTreeSet<String>,
    /// The sources that were dropped from the command because their pods were unschedulable.
    dropped: Vec<NodeId>,
    replan_count: usize,
    hourly_saving: f64,
}

/// Reserves the disruption budget and pod assignments of `command`. Returns `None` if a cluster change since planning
/// has invalidated it.
pub fn start_command(
    state: &mut State,
    ctx: &Context,
    removal_reason: RemovalReason,
    command: DisruptionCommand,
) -> Option<RunningCommand> {
    let (snapshot, now) = (&state.snapshot, Timestamp::now());
    let evaluator = CandidateEvaluator::new(snapshot, TimerPolicy::Respect, now);
    let mut allowed = evaluator.get_allowed_disruptions(removal_reason);
    let mut needs_assignments = false;
    for id in &command.remove {
        let node =
            snapshot.get_node(id).filter(|node| evaluator.list_unremovable_reasons(node, removal_reason).is_empty())?;
        let remaining = allowed.get_mut(node.get_source_name()?)?;
        *remaining = remaining.checked_sub(1)?;
        needs_assignments |= !is_empty(snapshot, node) && !is_static(snapshot, node);
    }
    command.remove.iter().for_each(|id| state.snapshot.mark_for_deletion(id, true));
    let mut running = RunningCommand {
        removal_reason,
        sources: command.remove,
        replacements: Vec::new(),
        reserved_claims: BTreeSet::new(),
        dropped: Vec::new(),
        replan_count: 0,
        hourly_saving: command.hourly_saving,
    };
    running.reserve_capacity(state, ctx, &command.place, &command.launch);
    if needs_assignments
        && (removal_reason == RemovalReason::Empty || running.refresh_assignments(state, now).is_none())
    {
        running.release_reservations(state);
        running
            .replacements
            .iter()
            .for_each(|claim| state.snapshot.remove_object(cluster::ObjectKind::NodeClaim, &claim.name_any()));
        return None;
    }
    Some(running)
}

impl RunningCommand {
    /// Returns the nodes that the command failed to remove.
    pub async fn execute_command(mut self, ctx: Arc<Context>) -> Vec<NodeId> {
        let decision = if self.replacements.is_empty() { "delete" } else { "replace" };
        let labels =
            [decision, &self.removal_reason.as_str().to_lowercase(), self.removal_reason.to_consolidation_type()];
        metrics::DECISIONS.inc(labels);
        let (remove, launch) = (Vec::from_iter(self.sources.iter().map(ToString::to_string)), self.replacements.len());
        info!(
            ?remove,
            launch,
            dollars_an_hour = self.hourly_saving,
            reason = self.removal_reason.as_str(),
            "began a move"
        );
        let outcome = std::panic::AssertUnwindSafe(self.replace_sources(&ctx)).catch_unwind().await;
        let outcome = outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("panicked")));
        if let Err(error) = &outcome {
            metrics::DECISIONS_ABORTED.inc(labels);
            info!(?remove, "called a move off: {error:#}");
            self.emit_events(&ctx, "DisruptionBlocked", &format!("The move was called off: {error:#}")).await;
        }
        self.release_reservations(&mut *ctx.lock_state().await);
        if outcome.is_ok() { self.dropped } else { [self.dropped, self.sources].concat() }
    }

    /// Assigns the pods, and reserves a claim for each launch. Returns the new claims, which must then be created.
    fn reserve_capacity(
        &mut self,
        state: &mut State,
        ctx: &Context,
        placements: &[Placement],
        launches: &[Launch],
    ) -> Vec<NodeClaim> {
        for placement in placements {
            placement.pods.iter().for_each(|pod| state.snapshot.assign_pod(pod, placement.node.clone()));
        }
        let mut claims = claims::reserve_claims(state, launches);
        for claim in &mut claims {
            claim.annotations_mut().insert(REPLACEMENT.into(), self.removal_reason.as_str().into());
            state.hold_extensions.insert(claim.name_any(), Timestamp::now() + ctx.timings.replacement);
            self.reserved_claims.insert(claim.name_any());
        }
        self.replacements.extend(claims.iter().cloned());
        claims
    }

    async fn create_replacements(&self, ctx: &Arc<Context>, claims: &[NodeClaim]) -> anyhow::Result<()> {
        let reason = self.removal_reason.as_str().to_lowercase();
        let create = |claim: &NodeClaim| claims::create_reserved_claim(ctx, claim.clone(), &reason);
        for claim in futures::future::join_all(claims.iter().map(create)).await {
            ctx.events.publish_normal(
                &claim?,
                "DisruptionLaunching",
                format!("Launching a replacement: {}", self.format_summary()),
            );
        }
        Ok(())
    }

    async fn replace_sources(&mut self, ctx: &Arc<Context>) -> anyhow::Result<()> {
        // This comes first, so that every reserved claim is either created or released.
        let (created, marked) = tokio::join!(self.create_replacements(ctx, &self.replacements), self.mark_claims(ctx));
        created.and(marked)?;
        let deadline = Instant::now() + ctx.timings.replacement;
        self.wait_until_ready(ctx, deadline).await?;
        self.taint_sources(ctx).await?;
        try_join_all(self.sources.iter().map(|id| pods::refresh_node_pods(ctx, id.name()))).await?;
        // Consolidation does not justify keeping nodes tainted while waiting.
        self.wait_until_ready(ctx, if self.removal_reason.is_consolidation() { Instant::now() } else { deadline })
            .await?;
        self.release_replacements(ctx).await?;
        self.surge_pods(ctx).await?;
        self.store_recovery_targets(ctx).await?;
        let reason = self.removal_reason.as_str().to_lowercase();
        self.emit_events(ctx, "DisruptionTerminating", &format!("Removing the node: {}", self.format_summary())).await;
        let (claims, group_nodes): (Vec<_>, Vec<_>) = {
            let snapshot = &ctx.lock_state().await.snapshot;
            let group_nodes = self
                .source_nodes(snapshot)
                .filter(|state_node| state_node.group_instance.is_some())
                .filter_map(|state_node| state_node.node.clone());
            (
                self.source_nodes(snapshot).filter_map(|state_node| state_node.claim.clone()).collect(),
                group_nodes.collect(),
            )
        };
        try_join_all(group_nodes.iter().map(|node| group_removal::mark_for_removal(ctx, node, self.removal_reason)))
            .await?;
        try_join_all(claims.iter().map(|claim| ctx.delete_claim(claim, &reason))).await.map(drop)
    }

    fn format_summary(&self) -> String {
        let (removal_reason, removed, launched) =
            (self.removal_reason.as_str(), self.sources.len(), self.replacements.len());
        let change = if self.hourly_saving < 0.0 { "costs" } else { "saves" };
        format!(
            "{removal_reason}. Removing {removed} and launching {launched} {change} ${:.4} an hour",
            self.hourly_saving.abs()
        )
    }

    fn source_nodes<'s>(&self, snapshot: &'s Snapshot) -> impl Iterator<Item = &'s StateNode> {
        self.sources.iter().filter_map(|id| snapshot.get_node(id))
    }

    async fn emit_events(&self, ctx: &Context, reason: &'static str, message: &str) {
        for node in self.source_nodes(&ctx.lock_state().await.snapshot) {
            ctx.events
                .publish_for_node(node, |object| crate::controllers::PendingEvent::normal(object, reason, message));
        }
    }

    async fn mark_claims(&self, ctx: &Context) -> anyhow::Result<()> {
        let claims: Vec<_> =
            self.source_nodes(&ctx.lock_state().await.snapshot).filter_map(|node| node.claim.clone()).collect();
        let (reason, summary) = (self.removal_reason.as_str(), &self.format_summary());
        let set_reason = |claim: &mut NodeClaim| {
            claim.set_condition(DISRUPTION_REASON, ConditionStatus::True, reason, summary, Timestamp::now());
        };
        try_join_all(claims.iter().map(|claim| ctx.update_status(&**claim, set_reason))).await.map(drop)
    }

    /// Load balancers and operators interpret the taint as a drain, so it is set only once the replacements are Ready.
    async fn taint_sources(&self, ctx: &Context) -> anyhow::Result<()> {
        let sources: Vec<_> = self
            .source_nodes(&ctx.lock_state().await.snapshot)
            .filter_map(|state_node| state_node.node.clone())
            .collect();
        let add_taint = |node: &mut _| nodes::add_taint(node, &nodes::build_disrupted_taint());
        try_join_all(sources.iter().map(|node| ctx.update_object(&**node, add_taint))).await.map(drop)
    }

    /// A hold cannot outlast the drains, so the replacements are released to kube-scheduler before the first eviction.
    async fn release_replacements(&self, ctx: &Context) -> anyhow::Result<()> {
        let held: Vec<_> = {
            let snapshot = &ctx.lock_state().await.snapshot;
            let nodes =
                self.reserved_claims.iter().filter_map(|name| snapshot.get_node(&NodeId::Claim(name.as_str().into())));
            nodes.filter(|state_node| state_node.is_held()).filter_map(|state_node| state_node.node.clone()).collect()
        };
        try_join_all(held.iter().map(|node| hold::release_node(ctx, node))).await.map(drop)
    }

    async fn wait_until_ready(&mut self, ctx: &Arc<Context>, deadline: Instant) -> anyhow::Result<()> {
        loop {
            match self.check_readiness(ctx).await? {
                Readiness::Ready => return Ok(()),
                Readiness::Starting => {}
                Readiness::ReplacementFailed { claim } => {
                    ensure!(self.can_replan(ctx).await, "the replacement {claim} failed");
                    self.replan_replacements(ctx).await?;
                }
                Readiness::InsufficientCapacity => {
                    ensure!(self.can_replan(ctx).await, "its pods no longer fit elsewhere");
                    // Otherwise new pods could keep arriving for as long as further replacements take to start.
                    if !self.replacements.is_empty() {
                        self.taint_sources(ctx).await?;
                    }
                    self.replan_replacements(ctx).await?;
                }
            }
            ensure!(Instant::now() < deadline, "its pods' new nodes were not ready in time");
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Only a command that runs regardless of cost may launch more than it planned.
    async fn can_replan(&self, ctx: &Context) -> bool {
        let snapshot = &ctx.lock_state().await.snapshot;
        matches!(
            self.removal_reason,
            RemovalReason::Drifted | RemovalReason::Expired | RemovalReason::Retired | RemovalReason::Crowded
        ) && !self.source_nodes(snapshot).any(|node| is_static(snapshot, node))
    }

    /// Launches the capacity that the pods still need. A source with unschedulable pods is dropped, and the others
    /// continue.
    async fn replan_replacements(&mut self, ctx: &Arc<Context>) -> anyhow::Result<()> {
        self.replan_count += 1;
        let may_launch = self.replan_count <= MAX_REPLANS;
        let claims = {
            let state = &mut *ctx.lock_state().await;
            self.replacements.retain(|claim| find_replacement(&state.snapshot, claim).is_some());
            let plan = loop {
                let snapshot = &state.snapshot;
                let plan = block_in_place(|| {
                    disruption::replan_command(snapshot, &self.sources, may_launch, Timestamp::now())
                });
                let blocked = plan.unschedulable.iter().find_map(|rejected| {
                    let node = snapshot.get_pod_node(snapshot.get_pod(&rejected.pod)?)?;
                    Some((self.sources.iter().position(|id| *id == node.id)?, rejected))
                });
                let Some((index, rejected)) = blocked else { break plan };
                ensure!(self.sources.len() > 1, "the pod {} would have no node: {}", rejected.pod, rejected.reason);
                let source = self.sources.remove(index);
                release_source(state, &source);
                self.dropped.push(source);
            };
            self.reserve_capacity(state, ctx, &plan.place, &plan.launch)
        };
        self.create_replacements(ctx, &claims).await
    }

    /// Whether every pod is assigned to a Ready node. Fails if that would require a new plan.
    async fn is_ready(&self, ctx: &Context) -> anyhow::Result<bool> {
        match self.check_readiness(ctx).await? {
            Readiness::Ready => Ok(true),
            Readiness::Starting => Ok(false),
            Readiness::ReplacementFailed { claim } => bail!("the replacement {claim} failed"),
            Readiness::InsufficientCapacity => bail!("its pods no longer fit elsewhere"),
        }
    }

    /// Fails if the command is no longer valid.
    async fn check_readiness(&self, ctx: &Context) -> anyhow::Result<Readiness> {
        ctx.write_guard.check_allowed()?;
        let (mut state, now) = (ctx.lock_state().await, Timestamp::now());
        let is_ready = |node: &StateNode| node.initialized && node.is_ready();
        let (snapshot, mut ready) = (&state.snapshot, true);
        let evaluator = CandidateEvaluator::new(snapshot, TimerPolicy::Respect, now);
        for node in self.source_nodes(snapshot).filter(|node| !node.is_deleting()) {
            if let Some(blocker) = evaluator.list_abort_reasons(node, self.removal_reason).first() {
                bail!("{} stays: {blocker}", node.id);
            }
            ensure!(
                self.removal_reason != RemovalReason::Empty || is_empty(snapshot, node),
                "{} is no longer empty",
                node.id
            );
            let pool_source_count =
                self.source_nodes(snapshot).filter(|other| other.get_source_name() == node.get_source_name()).count();
            ensure!(
                evaluator.is_within_budget(node, self.removal_reason, pool_source_count),
                "the budget for {} has shrunk",
                node.id
            );
            if let Some(replicas) = node.get_pool_name().and_then(|pool| snapshot.pools().get(pool)?.spec.replicas) {
                let retained = snapshot.nodes().filter(|other| {
                    other.get_pool_name() == node.get_pool_name() && !snapshot.is_marked_for_deletion(other)
                });
                ready &= retained.filter(|other| is_ready(other)).count() as i64 >= replicas;
            }
        }
        for claim in &self.replacements {
            let Some(node) = find_replacement(snapshot, claim) else {
                return Ok(Readiness::ReplacementFailed { claim: claim.name_any() });
            };
            ready &= is_ready(node);
        }
        if ready && !self.source_nodes(snapshot).all(|node| is_empty(snapshot, node)) {
            if self.refresh_assignments(&mut state, now).is_none() {
                return Ok(Readiness::InsufficientCapacity);
            }
            let snapshot = &state.snapshot;
            let pods = self.source_nodes(snapshot).flat_map(|node| snapshot.list_node_pods(node));
            ready = pods.filter_map(|pod| snapshot.get_assigned_node(&pod.key)).all(is_ready);
        }
        Ok(if ready { Readiness::Ready } else { Readiness::Starting })
    }

    /// Validates the assignments of the command's pods and repairs invalid ones. Returns `None` if the pods do not fit.
    fn refresh_assignments(&self, state: &mut State, now: Timestamp) -> Option<()> {
        let assignments = block_in_place(|| disruption::find_assignments(&state.snapshot, &self.sources, now))?;
        assignments.into_iter().for_each(|(pod, node)| state.snapshot.assign_pod(&pod, node));
        Some(())
    }

    /// Starts replacement pods for single-replica Deployments, and waits until they are Ready.
    async fn surge_pods(&self, ctx: &Context) -> anyhow::Result<()> {
        let singletons: Vec<_> = {
            let snapshot = &ctx.lock_state().await.snapshot;
            self.source_nodes(snapshot)
                .flat_map(|node| snapshot.list_node_pods(node))
                .filter(|pod| snapshot.can_surge(pod))
                .cloned()
                .collect()
        };
        try_join_all(singletons.iter().map(|pod| super::surge::detach_pod(ctx, pod))).await?;
        let deadline = Instant::now() + ctx.timings.replacement;
        let is_replacement_pending = |snapshot: &Snapshot| {
            singletons
                .iter()
                .filter_map(|pod| snapshot.get_pod(&pod.key))
                .any(|pod| snapshot.is_awaiting_replacement(pod))
        };
        while !singletons.is_empty()
            && (!self.is_ready(ctx).await? || is_replacement_pending(&ctx.lock_state().await.snapshot))
        {
            ensure!(Instant::now() < deadline, "the successor of a Deployment's only pod was not Ready in time");
            sleep(POLL_INTERVAL * 2).await;
        }
        Ok(())
    }

    /// Records on each pool which workloads must recover before its next command.
    async fn store_recovery_targets(&self, ctx: &Context) -> anyhow::Result<()> {
        let (mut pools, now) = (BTreeMap::new(), Timestamp::now());
        {
            let snapshot = &ctx.lock_state().await.snapshot;
            for (node, pool) in self
                .source_nodes(snapshot)
                .filter_map(|node| Some((node, snapshot.pools().get(node.get_pool_name()?)?)))
            {
                let (_, targets) =
                    pools.entry(pool.name_any()).or_insert_with(|| (pool.clone(), RecoveryTargets::default()));
                let owners =
                    snapshot.list_displaced_pods(node, now).filter(|pod| pod.ready).filter_map(|pod| pod.owner());
                owners.for_each(|owner| targets.add_workload(snapshot, owner, self.removal_reason, now));
            }
        }
        for (pool, targets) in pools.into_values() {
            ctx.update_object(&*pool, |pool| RecoveryTargets::from_pool(pool).merge(&targets).write_annotation(pool))
                .await?;
        }
        Ok(())
    }

    fn release_reservations(&self, state: &mut State) {
        self.sources.iter().for_each(|id| release_source(state, id));
        state.hold_extensions.retain(|name, _| !self.reserved_claims.contains(name));
    }
}

/// Returns the node of the replacement `claim`, or `None` if it has failed.
fn find_replacement<'a>(snapshot: &'a Snapshot, claim: &NodeClaim) -> Option<&'a StateNode> {
    snapshot.get_node(&NodeId::Claim(claim.name_any().into())).filter(|node| !node.is_deleting())
}

/// Releases a command's reservation of `source`. If the node is not being deleted, its pods are unassigned.
fn release_source(state: &mut State, source: &NodeId) {
    let snapshot = &state.snapshot;
    let retained = snapshot.get_node(source).filter(|node| !node.is_deleting());
    let pods: Vec<Name> =
        retained.into_iter().flat_map(|node| snapshot.list_node_pods(node)).map(|pod| pod.key.clone()).collect();
    pods.iter().for_each(|pod| state.snapshot.unassign_pod(pod));
    state.snapshot.mark_for_deletion(source, false);
}
