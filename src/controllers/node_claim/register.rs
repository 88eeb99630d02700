//! Takes a launched claim through Registered and Initialized.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::{Resource, ResourceExt};
use tracing::info;

use crate::api::conditions::{CONSISTENT_STATE_FOUND, ConditionStatus, INITIALIZED, LAUNCHED, REGISTERED};
use crate::api::{HasConditions, NodeClaim, Resources, labels};
use crate::controllers::actions::hold;
use crate::controllers::state::{changes, nodes};
use crate::controllers::{Context, RequeueAfter, get_time_until, run_controller};

/// The annotations of a claim that are not copied to its Node.
const CLAIM_ONLY_ANNOTATIONS: [&str; 2] =
    [crate::aws::Aws::ATTEMPT_ANNOTATION, crate::controllers::actions::claims::REPLACEMENT];

/// What blocks a node's initialization changes often at first, and is written again only this long after registration.
const INITIALIZATION_DEBOUNCE: Duration = Duration::from_secs(8);

pub async fn run(ctx: Arc<Context>) {
    run_controller(ctx, "register", changes::map_to_claim, reconcile_registration).await;
}

async fn reconcile_registration(ctx: Arc<Context>, name: String) -> anyhow::Result<RequeueAfter> {
    let (claim, node, node_count) = {
        let state = ctx.lock_state().await;
        let is_active =
            |claim: &&Arc<NodeClaim>| claim.is_true(LAUNCHED) && nodes::get_deletion_time(&***claim).is_none();
        let Some(claim) = state.claims.get(&name).filter(is_active) else { return Ok(None) };
        (
            claim.clone(),
            state.get_claim_node(claim).cloned(),
            state.list_nodes_by_provider_id(claim.provider_id().unwrap_or_default()).count(),
        )
    };
    match node {
        None if claim.is_true(REGISTERED) => {}
        None => drop(ctx.update_status(&*claim, |claim| set_unregistered_condition(claim, node_count)).await?),
        Some(node) if !(claim.is_true(REGISTERED) && claim.is_true(INITIALIZED)) => {
            return register_and_initialize(&ctx, &claim, &node).await;
        }
        Some(_) => {}
    }
    Ok(None)
}

/// Records why a launched claim has no Node, given the `node_count` with its provider ID. `Registered` never reverts
/// from true.
pub fn set_unregistered_condition(claim: &mut NodeClaim, node_count: usize) {
    let (status, reason, message) = match node_count {
        _ if claim.is_true(REGISTERED) => return,
        0 | 1 => (ConditionStatus::Unknown, "NodeNotFound", "the node has not joined".into()),
        _ => (ConditionStatus::False, "MultipleNodesFound", format!("{node_count} nodes have this claim's providerID")),
    };
    claim.set_condition(REGISTERED, status, reason, &message, Timestamp::now());
}

/// Advances as far as the node allows with one write to each object: in a burst, these are the API server's most
/// expensive.
async fn register_and_initialize(ctx: &Context, claim: &NodeClaim, node: &Node) -> anyhow::Result<RequeueAfter> {
    let is_new = |node: &Node| {
        !(claim.is_true(REGISTERED) || (nodes::has_finalizer(node) && node.labels().contains_key(labels::REGISTERED)))
    };
    if is_new(node) && !nodes::get_taints(node).iter().any(|taint| taint.key == labels::UNREGISTERED_TAINT) {
        let message = "the node joined without the taint karpenter.sh/unregistered, so pods could reach it early";
        ctx.events.publish_warning(claim, "UnregisteredTaintMissing", message);
    }
    let held_until = if is_new(node) { hold::compute_deadline(ctx, &claim.name_any()).await } else { None };
    let prepare = |node: &mut Node| {
        if is_new(node) {
            // The hold records the taints that the node registered with, so it begins before any is removed.
            held_until.into_iter().for_each(|deadline| hold::begin_hold(node, deadline));
            sync_node(node, claim);
            hold::record_no_execute_keys(node);
        }
        if find_initialization_blocker(claim, node).is_none() {
            node.labels_mut().insert(labels::INITIALIZED.into(), "true".into());
        }
    };
    let node = &ctx.update_object(node, prepare).await?;

    let (blocker, now) = (find_initialization_blocker(claim, node), Timestamp::now());
    let debounce = claim.get_true_since(REGISTERED).map(|since| get_time_until(since + INITIALIZATION_DEBOUNCE, now));
    if blocker.is_some() && debounce.is_some_and(|remaining| !remaining.is_zero()) {
        return Ok(debounce);
    }
    let shortfall = find_capacity_shortfall(claim, node).filter(|_| blocker.is_none());
    shortfall.iter().for_each(|message| ctx.events.publish_warning(claim, "FailedConsistencyCheck", message));
    let edit_status = |claim: &mut NodeClaim| {
        claim.status.get_or_insert_default().node_name = Some(node.name_any());
        claim.set_true(REGISTERED, now);
        match (&blocker, &shortfall) {
            _ if claim.is_true(INITIALIZED) => false,
            (Some((reason, why)), _) => claim.set_condition(INITIALIZED, ConditionStatus::Unknown, reason, why, now),
            (None, Some(why)) => {
                claim.set_condition(CONSISTENT_STATE_FOUND, ConditionStatus::False, "ConsistencyCheckFailed", why, now)
            }
            (None, None) => claim.set_true(CONSISTENT_STATE_FOUND, now),
        };
        if blocker.is_none() {
            claim.set_true(INITIALIZED, now);
        }
    };
    ctx.update_status(claim, edit_status).await?;
    if !claim.is_true(REGISTERED) {
        ctx.lock_state().await.record_registration(claim, None);
        info!(claim = claim.name_any(), node = node.name_any(), "registered a node");
    }
    if blocker.is_none() {
        info!(claim = claim.name_any(), node = node.name_any(), "initialized a node");
    }
    Ok(None)
}

/// Copies the labels, annotations and taints of `claim` to `node`, adds the finalizer and owner reference, and removes
/// the unregistered taint.
fn sync_node(node: &mut Node, claim: &NodeClaim) {
    nodes::add_finalizer(node, labels::TERMINATION_FINALIZER);
    if let Some(mut owner) = claim.owner_ref(&())
        && !node.owner_references().iter().any(|existing| existing.uid == owner.uid)
    {
        owner.block_owner_deletion = Some(true);
        node.owner_references_mut().push(owner);
    }
    if node.labels().get(labels::DO_NOT_SYNC_TAINTS).is_none_or(|value| value != "true") {
        for taint in claim.spec.taints.iter().chain(&claim.spec.startup_taints).flatten() {
            nodes::add_taint(node, taint);
        }
    }
    nodes::remove_taint(node, labels::UNREGISTERED_TAINT);
    node.annotations_mut().extend(
        claim.annotations().clone().into_iter().filter(|(key, _)| !CLAIM_ONLY_ANNOTATIONS.contains(&key.as_str())),
    );
    node.labels_mut().extend(claim.labels().clone());
    node.labels_mut().insert(labels::REGISTERED.into(), "true".into());
}

/// Why `node` is not initialized yet: a condition's reason and message.
pub fn find_initialization_blocker(claim: &NodeClaim, node: &Node) -> Option<(&'static str, String)> {
    let describe_taint = |taint: &Taint| format!("the node still has the taint {}:{}", taint.key, taint.effect);
    if !nodes::is_ready(node) {
        return Some(("NodeNotReady", "the node is not Ready".into()));
    }
    if let Some(taint) = claim.spec.startup_taints.iter().flatten().find(|taint| nodes::has_taint(node, taint)) {
        return Some(("StartupTaintsExist", describe_taint(taint)));
    }
    if let Some(taint) = nodes::get_taints(node).iter().find(|taint| crate::cluster::is_ephemeral(taint)) {
        return Some(("KnownEphemeralTaintsExist", describe_taint(taint)));
    }
    let allocatable = nodes::get_allocatable(node);
    let requested = claim.get_requests();
    let (missing_resource, _) = requested.iter().find(|(name, _)| allocatable.get(name) == 0)?;
    Some(("ResourceNotRegistered", format!("the node does not offer {missing_resource} yet")))
}

/// Names a requested resource of which the node has under 90% of what was predicted.
fn find_capacity_shortfall(claim: &NodeClaim, node: &Node) -> Option<String> {
    let predicted = Resources::from_quantities(claim.status.as_ref().map(|status| &status.capacity));
    let actual = nodes::get_capacity(node);
    let requested = claim.get_requests();
    let (name, _) = requested.iter().find(|(name, _)| actual.get(name) * 10 < predicted.get(name) * 9)?;
    let [actual, predicted] = [actual, predicted].map(|amounts| Resources::format_amount(name, amounts.get(name)));
    Some(format!("the node has {actual} of {name}, where {predicted} was expected"))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn build_claim() -> NodeClaim {
        from_value(json!({
            "metadata": {"name": "a", "uid": "1", "labels": {"team": "web"}},
            "spec": {
                "nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"},
                "requirements": [],
                "resources": {"requests": {"cpu": "1", "nvidia.com/gpu": "1"}},
                "startupTaints": [{"key": "cni", "effect": "NoSchedule"}],
            },
        }))
        .unwrap()
    }

    fn build_node(taint: &str, allocatable: Value) -> Node {
        from_value(json!({
            "metadata": {"labels": {"team": "other"}},
            "spec": {"taints": [{"key": taint, "effect": "NoSchedule"}]},
            "status": {"allocatable": allocatable, "conditions": [{"type": "Ready", "status": "True"}]},
        }))
        .unwrap()
    }

    #[test]
    fn sync_replaces_the_unregistered_taint_with_the_claims_taints_and_overwrites_labels() {
        let mut node = build_node(labels::UNREGISTERED_TAINT, json!({}));
        sync_node(&mut node, &build_claim());
        assert_eq!(nodes::get_taints(&node), build_claim().spec.startup_taints.unwrap());
        assert_eq!(node.labels()["team"], "web");
        assert!(nodes::has_finalizer(&node) && node.owner_references()[0].uid == "1");
    }

    #[test]
    fn a_node_is_initialized_only_without_startup_or_ephemeral_taints_and_with_its_devices() {
        let get_reason = |taint, gpus| {
            find_initialization_blocker(&build_claim(), &build_node(taint, json!({"cpu": "2", "nvidia.com/gpu": gpus})))
                .map(|(reason, _)| reason)
        };
        assert_eq!(get_reason("cni", "1"), Some("StartupTaintsExist"));
        assert_eq!(get_reason("node.kubernetes.io/not-ready", "1"), Some("KnownEphemeralTaintsExist"));
        assert_eq!(get_reason("dedicated", "0"), Some("ResourceNotRegistered"));
        assert_eq!(get_reason("dedicated", "1"), None);
    }
}
