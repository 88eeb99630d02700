//! Finalizes a deleted claim: drains its node, waits for the volumes to detach, terminates the instance, and only then
//! removes the finalizers of the Node and the claim.

use std::ops::ControlFlow::{self, Break, Continue};
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;
use tracing::info;

use crate::api::conditions::{ConditionStatus, DISRUPTION_REASON, DRAINED, INSTANCE_TERMINATING, VOLUMES_DETACHED};
use crate::api::{HasConditions, NodeClaim, labels};
use crate::cluster::{NodeId, StateNode};
use crate::controllers::actions::drain::{self, Drain};
use crate::controllers::runtime::crds;
use crate::controllers::runtime::writes::ignore_not_found;
use crate::controllers::state::{changes, nodes};
use crate::controllers::{Change, Context, Kind, RequeueAfter, State, get_time_until, run_controller};
use crate::metrics;
use crate::planner::disruption::INTERRUPTED;

/// Deletes `claim` and makes its drain forceful, even if a disruption command has chosen the node or is draining it
/// already.
pub async fn interrupt_claim(ctx: &Context, claim: &NodeClaim, reason: &str) -> anyhow::Result<()> {
    // The deletion comes first, because it starts the planning of the replacement.
    ctx.delete_claim(claim, reason).await?;
    let Some(current) = ctx.lock_state().await.claims.get(&claim.name_any()).cloned() else { return Ok(()) };
    let annotate = |claim: &mut NodeClaim| {
        claim.annotations_mut().entry(INTERRUPTED.into()).or_insert_with(|| reason.into());
    };
    ignore_not_found(ctx.update_object(&*current, annotate).await).map(drop)
}

/// Whether the drain of `claim` must not wait for replicas or capacity: it is interrupted or has expired, or its
/// `deadline` is earlier than its `terminationGracePeriod` gives.
fn is_forced(claim: &NodeClaim, deadline: Option<Timestamp>, now: Timestamp) -> bool {
    let lifetime = claim.spec.expire_after.get();
    let age = claim.creation_timestamp().map(|created| now.duration_since(created.0));
    claim.get_annotation(INTERRUPTED).is_some()
        || age.zip(lifetime).is_some_and(|(age, lifetime)| age >= lifetime)
        || deadline.is_some_and(|deadline| {
            get_grace_period_end(claim).is_none_or(|end| deadline.as_second() < end.as_second())
        })
}

fn get_grace_period_end(claim: &NodeClaim) -> Option<Timestamp> {
    nodes::get_deletion_time(claim)?.checked_add(claim.spec.termination_grace_period.as_ref()?.get()?).ok()
}

pub async fn run(ctx: Arc<Context>) {
    let map_to_keys = |state: &State, change: &Change| {
        changes::map_to_claim_if(state, change, |claim| {
            matches!(change.kind, Kind::Node | Kind::Claim) || nodes::get_deletion_time(claim).is_some()
        })
    };
    run_controller(ctx, "terminate", map_to_keys, reconcile_termination).await;
}

async fn reconcile_termination(ctx: Arc<Context>, name: String) -> anyhow::Result<RequeueAfter> {
    let (mut claim, node, is_restored) = {
        let state = ctx.lock_state().await;
        let Some(claim) = state.claims.get(&name) else { return Ok(None) };
        let state_node = state.snapshot.get_node(&NodeId::Claim(name.as_str().into()));
        (
            NodeClaim::clone(claim),
            state.get_claim_node(claim).cloned(),
            state_node.is_some_and(StateNode::has_lost_owner),
        )
    };
    if nodes::get_deletion_time(&claim).is_none() {
        match node.filter(|node| nodes::get_deletion_time(&**node).is_some()) {
            Some(node) if is_restored => {
                let cause = "Kubernetes marked this node for deletion when its NodeClaim vanished";
                ctx.events.publish_warning(
                    &*node,
                    "RestoredNodeClaim",
                    format!("{cause}. It stays as long as the restored {name}"),
                );
            }
            Some(_) => ctx.delete_claim(&claim, "node_deleted").await?,
            None => {}
        }
        return Ok(None);
    }
    if !nodes::has_finalizer(&claim) {
        return Ok(None);
    }
    let has_begun = claim.get_condition(DRAINED).is_some() || claim.is_true(INSTANCE_TERMINATING);
    if !has_begun && !crds::check_drain_allowed(&ctx, &claim).await? {
        return Ok(Some(ctx.timings.collect));
    }
    if let Some(node) = node.as_deref().filter(|_| !claim.is_true(INSTANCE_TERMINATING))
        && (nodes::is_ready(node) || !ctx.aws.list_remaining_instances(&claim).await?.is_empty())
        && let Break(requeue_after) = drain_and_detach_volumes(&ctx, &mut claim, node).await?
    {
        return Ok(requeue_after);
    }
    if terminate_instances(&ctx, &mut claim).await?.is_break() {
        return Ok(Some(ctx.timings.termination_poll));
    }
    if let Some(node) = node {
        remove_node(&ctx, &node).await?;
    }
    ignore_not_found(
        ctx.update_object(&claim, |claim| nodes::remove_finalizer(claim, labels::TERMINATION_FINALIZER)).await,
    )?;
    info!(claim = name, "removed a claim and its instance");
    Ok(None)
}

/// Deletes the Node of an instance that is gone.
pub async fn remove_node(ctx: &Context, node: &Node) -> anyhow::Result<()> {
    ignore_not_found(
        ctx.update_object(node, |node| nodes::remove_finalizer(node, labels::TERMINATION_FINALIZER)).await,
    )?;
    ctx.delete_object(node).await
}

/// Continues once the node has no pod or volume left to wait for.
async fn drain_and_detach_volumes(
    ctx: &Context,
    claim: &mut NodeClaim,
    node: &Node,
) -> anyhow::Result<ControlFlow<RequeueAfter>> {
    let deadline = persist_deadline(ctx, claim, node).await?;
    ctx.update_object(node, |node| {
        nodes::add_taint(node, &nodes::build_disrupted_taint());
        node.labels_mut().insert(labels::EXCLUDE_FROM_LOAD_BALANCERS.into(), "karpenter".into());
    })
    .await?;
    if claim.get_condition(DRAINED).is_none() {
        set_claim_condition(ctx, claim, DRAINED, ConditionStatus::Unknown, "Draining").await?;
    }
    if let Break(requeue_after) = drain_node(ctx, claim, node, deadline).await? {
        return Ok(Break(requeue_after));
    }
    let now = Timestamp::now();
    let attached_count = drain::count_attached_volumes(&*ctx.lock_state().await, &node.name_any(), now);
    if attached_count == 0 {
        set_claim_condition(ctx, claim, VOLUMES_DETACHED, ConditionStatus::True, VOLUMES_DETACHED).await?;
    } else if deadline.is_some_and(|deadline| deadline <= now) {
        set_claim_condition(ctx, claim, VOLUMES_DETACHED, ConditionStatus::False, "TerminationGracePeriodElapsed")
            .await?;
    } else {
        ctx.events.publish_normal(
            node,
            "AwaitingVolumeDetachment",
            format!("Waiting for {attached_count} volumes to be detached"),
        );
        set_claim_condition(ctx, claim, VOLUMES_DETACHED, ConditionStatus::Unknown, "AwaitingVolumeDetachment").await?;
        return Ok(Break(deadline.map(|deadline| get_time_until(deadline, now))));
    }
    Ok(Continue(()))
}

/// The drain's deadline. It is stored, so that it outlives this process and others can bring it forward.
async fn persist_deadline(ctx: &Context, claim: &mut NodeClaim, node: &Node) -> anyhow::Result<Option<Timestamp>> {
    let get_stored_deadline =
        |claim: &NodeClaim| claim.get_annotation(labels::TERMINATION_TIMESTAMP)?.parse::<Timestamp>().ok();
    if let Some(end) = get_grace_period_end(claim) {
        let edit = |claim: &mut NodeClaim| {
            if get_stored_deadline(claim).is_none() {
                claim.annotations_mut().insert(labels::TERMINATION_TIMESTAMP.into(), nodes::format_timestamp(end));
            }
        };
        *claim = ctx.update_object(claim, edit).await?;
    }
    if let Some(deadline) = get_stored_deadline(claim) {
        let message = format!("All pods will be deleted by {}", nodes::format_timestamp(deadline));
        ctx.events.publish_warning(claim, "TerminationGracePeriodExpiring", &message);
        ctx.events.publish_warning(node, "TerminationGracePeriodExpiring", message);
    }
    Ok(get_stored_deadline(claim))
}

/// Continues once an uncached read confirms that `node` is drained.
async fn drain_node(
    ctx: &Context,
    claim: &mut NodeClaim,
    node: &Node,
    deadline: Option<Timestamp>,
) -> anyhow::Result<ControlFlow<RequeueAfter>> {
    let name = node.name_any();
    let disruption =
        claim.get_condition(DISRUPTION_REASON).filter(|_| !is_forced(claim, deadline, Timestamp::now())).cloned();
    let drain = Drain {
        node: &name,
        deadline,
        voluntary_reason: disruption.as_ref().map(|disruption| disruption.reason.as_str()),
    };
    let draining = claim.get_condition(DRAINED).filter(|_| !claim.is_true(DRAINED));
    let age = draining.map(|draining| get_time_until(Timestamp::now(), draining.last_transition_time.0));
    let mut progress = drain.drain_pods(ctx).await?;
    if progress.remaining_count == 0 {
        if let Some(remaining) = age.and_then(|age| ctx.timings.drain_minimum.checked_sub(age)) {
            return Ok(Break(Some(remaining)));
        }
        progress = drain.confirm_drained(ctx).await?;
    }
    if let Some(error) = &progress.eviction_error {
        ctx.events.publish_warning(node, "FailedDraining", format!("Failed to drain the node: {error}"));
    }
    if progress.remaining_count > 0 {
        return Ok(Break(progress.back_off_and_requeue(&ctx.timings, age.unwrap_or_default()).await));
    }
    if !claim.is_true(DRAINED) {
        set_claim_condition(ctx, claim, DRAINED, ConditionStatus::True, DRAINED).await?;
        metrics::NODES_DRAINED.inc([claim.get_pool_name().unwrap_or_default()]);
    }
    Ok(Continue(()))
}

/// Continues once the claim has no instance. One that was launched but never recorded is found by its tag.
async fn terminate_instances(ctx: &Context, claim: &mut NodeClaim) -> anyhow::Result<ControlFlow<()>> {
    let instances = ctx.aws.list_remaining_instances(claim).await?;
    let Some(first) = instances.first() else { return Ok(Continue(())) };
    // The instance may have a Node with pods by now. The provider ID links that Node, so the next reconcile drains it.
    if claim.provider_id().is_none() {
        let set_provider_id =
            |claim: &mut NodeClaim| claim.status.get_or_insert_default().provider_id = Some(first.provider_id.clone());
        *claim = ctx.update_status(claim, set_provider_id).await?;
        return Ok(Break(()));
    }
    for instance in instances.iter().filter(|instance| !instance.is_shutting_down()) {
        ctx.aws.terminate_instance(&instance.provider_id).await?;
        info!(claim = claim.name_any(), instance = instance.provider_id, "terminating an instance");
    }
    set_claim_condition(ctx, claim, INSTANCE_TERMINATING, ConditionStatus::True, INSTANCE_TERMINATING).await?;
    Ok(Break(()))
}

async fn set_claim_condition(
    ctx: &Context,
    claim: &mut NodeClaim,
    kind: &str,
    status: ConditionStatus,
    reason: &str,
) -> anyhow::Result<()> {
    let edit = |claim: &mut NodeClaim| {
        claim.set_condition(kind, status, reason, "", Timestamp::now());
    };
    *claim = ctx.update_status(claim, edit).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn expiry_and_an_earlier_deadline_force_a_drain_but_the_grace_period_does_not() {
        let to_time = |second| Timestamp::from_second(second).unwrap();
        let claim: NodeClaim = serde_json::from_value(json!({
            "metadata": {"name": "a", "creationTimestamp": to_time(0), "deletionTimestamp": to_time(100)},
            "spec": {"nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
                "requirements": [], "expireAfter": "200s", "terminationGracePeriod": "1000s"},
        }))
        .unwrap();
        assert!(!is_forced(&claim, Some(to_time(1100)), to_time(199)));
        assert!(is_forced(&claim, Some(to_time(1100)), to_time(200)));
        assert!(is_forced(&claim, Some(to_time(500)), to_time(101)));
    }
}
