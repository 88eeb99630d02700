//! Garbage-collects instances and Nodes without a claim, and claims without a Node or an instance.
//!
//! Claims can be lost in bulk, as in a restore from backup. So an instance whose Node is Ready and runs pods is only
//! reported, and is terminated once someone has drained it.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::api::ListParams;
use kube::core::Request;
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use tracing::{info, warn};

use super::terminate::remove_node;
use crate::api::conditions::REGISTERED;
use crate::api::node_claim::parse_instance_id;
use crate::api::{HasConditions, NodeClaim};
use crate::aws::Instance;
use crate::cluster::PodInfo;
use crate::controllers::actions::pods;
use crate::controllers::runtime::work_queue::log_reconcile_error;
use crate::controllers::state::nodes;
use crate::controllers::{Context, get_time_until, run_periodically};

pub async fn run(ctx: Arc<Context>) {
    run_periodically(ctx.clone(), "collect", ctx.timings.collect, collect_garbage).await;
}

async fn collect_garbage(ctx: Arc<Context>) -> anyhow::Result<()> {
    let (instances, now) = (ctx.aws.list_cluster_instances().await?, Timestamp::now());
    let listed_ids: HashSet<_> =
        instances.iter().filter_map(|instance| parse_instance_id(&instance.provider_id)).collect();
    let state = ctx.lock_state().await;
    let orphaned_instances: Vec<_> = instances
        .iter()
        .filter(|instance| {
            !instance.is_shutting_down() && get_time_until(now, instance.launched) >= ctx.timings.orphan_age
        })
        .filter(|instance| state.find_claim_by_provider_id(&instance.provider_id).is_none())
        .map(|instance| (instance, state.list_nodes_by_provider_id(&instance.provider_id).cloned().collect::<Vec<_>>()))
        .collect();
    let is_orphaned_claim = |claim: &&Arc<NodeClaim>| {
        let is_listed = claim.get_instance_id().is_some_and(|id| listed_ids.contains(id));
        claim.is_true(REGISTERED)
            && nodes::get_deletion_time(&***claim).is_none()
            && !state.get_claim_node(claim).is_some_and(|node| is_listed || nodes::is_ready(node))
    };
    let orphaned_claims: Vec<_> = state.claims.values().filter(is_orphaned_claim).cloned().collect();
    // A deleted Node with no claim would otherwise keep our finalizer for ever.
    let is_orphaned_node = |node: &&Arc<Node>| {
        nodes::has_finalizer(&***node)
            && nodes::get_deletion_time(&***node).is_some()
            && state.get_node_claim(node).is_none()
    };
    let orphaned_nodes: Vec<_> = state.nodes.values().filter(is_orphaned_node).cloned().collect();
    drop(state);

    // One failure must not stop the collection of the other objects.
    let log_failure = |key: &str, outcome: anyhow::Result<()>| {
        outcome.unwrap_or_else(|error| log_reconcile_error("collect", key, &error))
    };
    for claim in orphaned_claims {
        log_failure(&claim.name_any(), collect_claim(&ctx, &claim).await);
    }
    if orphaned_instances.is_empty() && orphaned_nodes.is_empty() {
        return Ok(());
    }
    let claimed = ClaimedInstances::fetch_all(&ctx).await?;
    for (instance, instance_nodes) in
        orphaned_instances.iter().filter(|(instance, _)| !claimed.contains_instance(instance))
    {
        log_failure(&instance.provider_id, collect_instance(&ctx, instance, instance_nodes).await);
    }
    for node in orphaned_nodes
        .iter()
        .filter(|node| nodes::get_provider_id(node).is_none_or(|id| !claimed.contains_provider_id(id)))
    {
        log_failure(&node.name_any(), collect_node(&ctx, node).await);
    }
    Ok(())
}

/// Deletes `claim` if uncached reads confirm that its Node is gone, or is not Ready and has no instance.
async fn collect_claim(ctx: &Context, claim: &NodeClaim) -> anyhow::Result<()> {
    let Some(name) = claim.node_name() else { return Ok(()) };
    let mut node_ref = Node::default();
    node_ref.metadata.name = Some(name.into());
    let is_lost = match ctx.get_uncached(&node_ref).await? {
        Some(node) => !nodes::is_ready(&node) && ctx.aws.list_remaining_instances(claim).await?.is_empty(),
        None => true,
    };
    if is_lost {
        ctx.delete_claim(claim, "garbage_collected").await?;
    }
    Ok(())
}

async fn collect_instance(ctx: &Context, instance: &Instance, instance_nodes: &[Arc<Node>]) -> anyhow::Result<()> {
    for node in instance_nodes {
        if check_node_in_use(ctx, node).await? {
            return Ok(());
        }
    }
    ctx.aws.terminate_instance(&instance.provider_id).await?;
    info!(instance = instance.provider_id, "terminated an instance that had no claim");
    for node in instance_nodes {
        remove_node(ctx, node).await?;
    }
    Ok(())
}

async fn collect_node(ctx: &Context, node: &Node) -> anyhow::Result<()> {
    if check_node_in_use(ctx, node).await? { Ok(()) } else { remove_node(ctx, node).await }
}

/// Whether `node` must be kept because it is Ready and runs pods, by an uncached read. An empty node is first tainted,
/// and is removed only if the next collection finds it still empty.
async fn check_node_in_use(ctx: &Context, node: &Node) -> anyhow::Result<bool> {
    let Some(node) = ctx.get_uncached(node).await?.filter(nodes::is_ready) else { return Ok(false) };
    let (name, taint) = (node.name_any(), nodes::build_disrupted_taint());
    pods::refresh_node_pods(ctx, &name).await?;
    let is_workload_pod = |pod: &Arc<PodInfo>| !(pod.is_finished() || pod.is_daemon() || pod.is_mirror());
    if ctx.lock_state().await.snapshot.list_pods_by_node_name(&name).any(is_workload_pod) {
        let message = "This node has no NodeClaim. It stays while it runs pods: drain it, and it will be terminated";
        warn!(node = name, "{message}");
        ctx.events.publish_warning(&node, "OrphanedNode", message);
        ctx.update_object(&node, |node| nodes::remove_taint(node, &taint.key)).await?;
        return Ok(true);
    }
    ctx.update_object(&node, |node| nodes::add_taint(node, &taint)).await?;
    Ok(!nodes::has_taint(&node, &taint))
}

/// The instances that claims reference, from an uncached list that is parsed so leniently that a malformed claim
/// counts.
#[derive(Default)]
struct ClaimedInstances {
    instance_ids: HashSet<String>,
    /// The uids of claims whose launch may still be in progress.
    launching_uids: HashSet<String>,
}

impl ClaimedInstances {
    async fn fetch_all(ctx: &Context) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct ClaimList {
            items: Vec<PartialClaim>,
        }
        #[derive(Deserialize)]
        struct PartialClaim {
            metadata: Metadata,
            status: Option<Status>,
        }
        #[derive(Deserialize)]
        struct Metadata {
            uid: String,
        }
        #[derive(Deserialize)]
        struct Status {
            #[serde(rename = "providerID")]
            provider_id: Option<String>,
        }
        let request = Request::new(NodeClaim::url_path(&(), None)).list(&ListParams::default())?;
        let mut claimed = Self::default();
        for claim in serde_json::from_str::<ClaimList>(&ctx.send_request(request).await?)?.items {
            match claim.status.and_then(|status| status.provider_id).as_deref().and_then(parse_instance_id) {
                Some(id) => claimed.instance_ids.insert(id.into()),
                None => claimed.launching_uids.insert(claim.metadata.uid),
            };
        }
        Ok(claimed)
    }

    fn contains_provider_id(&self, provider_id: &str) -> bool {
        parse_instance_id(provider_id).is_some_and(|id| self.instance_ids.contains(id))
    }

    fn contains_instance(&self, instance: &Instance) -> bool {
        self.contains_provider_id(&instance.provider_id)
            || instance.claim_uid.as_ref().is_some_and(|uid| self.launching_uids.contains(uid))
    }
}
