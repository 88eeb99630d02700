//! Cleans up state that belongs to no running command, because the command was aborted, finished, or lost in a restart.

use std::collections::HashSet;

use futures::future::try_join_all;
use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::conditions::DISRUPTION_REASON;
use crate::api::{HasConditions, NodeClaim, labels};
use crate::controllers::Context;
use crate::controllers::actions::claims::REPLACEMENT;
use crate::controllers::actions::{drain, pods};
use crate::controllers::state::nodes;

use crate::planner::disruption::{AWAITED_PODS_ANNOTATION, RecoveryTargets, is_empty};

const DISRUPTION_TAINTS: [&str; 2] =
    [labels::DISRUPTED_TAINT, crate::controllers::options::node_groups::DELETING_TAINT];

pub async fn clean_up_commands(ctx: &Context) -> anyhow::Result<()> {
    let (surges, marks, replacements, pools) = tokio::join!(
        super::surge::reattach_pods(ctx),
        clear_disruption_marks(ctx),
        resolve_orphaned_replacements(ctx),
        prune_recovery_targets(ctx)
    );
    surges.and(marks).and(replacements).and(pools)
}

async fn clear_disruption_marks(ctx: &Context) -> anyhow::Result<()> {
    let marked: Vec<_> = {
        let snapshot = &ctx.lock_state().await.snapshot;
        let retained = snapshot.nodes().filter(|state_node| !snapshot.is_marked_for_deletion(state_node));
        let managed = retained
            .filter(|state_node| state_node.get_source_name().is_some())
            .filter_map(|state_node| Some((state_node.node.as_ref()?, &state_node.claim)));
        let marked = managed.filter(|(node, claim)| {
            nodes::get_taints(node).iter().any(|taint| DISRUPTION_TAINTS.contains(&taint.key.as_str()))
                || claim.as_ref().is_some_and(|claim| claim.get_condition(DISRUPTION_REASON).is_some())
        });
        marked.map(|(node, claim)| (node.clone(), claim.clone())).collect()
    };
    let clear = marked.iter().map(|(node, claim)| async move {
        let node = ctx.update_status(&**node, drain::restore_pod_capacity).await?;
        ctx.update_object(&node, |node| DISRUPTION_TAINTS.iter().for_each(|key| nodes::remove_taint(node, key)))
            .await?;
        let Some(claim) = claim else { return Ok(()) };
        let clear = |claim: &mut NodeClaim| {
            claim.remove_condition(DISRUPTION_REASON);
        };
        ctx.update_status(&**claim, clear).await.map(drop)
    });
    try_join_all(clear).await.map(drop)
}

/// Keeps an orphaned replacement as a regular node if it has running or assigned pods, and deletes it otherwise.
async fn resolve_orphaned_replacements(ctx: &Context) -> anyhow::Result<()> {
    let orphans: Vec<_> = {
        let state = ctx.lock_state().await;
        let snapshot = &state.snapshot;
        let is_orphan = |claim: &NodeClaim| {
            state.has_planned
                && claim.get_annotation(REPLACEMENT).is_some()
                && !state.hold_extensions.contains_key(&claim.name_any())
        };
        let with_assignments =
            std::cell::LazyCell::new(|| crate::planner::disruption::list_destination_nodes(snapshot));
        let retained = snapshot.nodes().filter(|state_node| !snapshot.is_marked_for_deletion(state_node));
        let orphans = retained
            .filter_map(|state_node| Some((state_node, state_node.claim.clone().filter(|claim| is_orphan(claim))?)));
        orphans
            .map(|(state_node, claim)| {
                (claim, with_assignments.contains(&state_node.id) || !is_empty(snapshot, state_node))
            })
            .collect()
    };
    for (claim, mut is_used) in orphans {
        if let Some(node) = claim.node_name().filter(|_| !is_used) {
            pods::refresh_node_pods(ctx, node).await?;
            is_used = ctx.lock_state().await.snapshot.list_pods_by_node_name(node).any(|pod| pod.is_reschedulable());
        }
        if is_used {
            ctx.update_object(&*claim, |claim| drop(claim.annotations_mut().remove(REPLACEMENT))).await?;
        } else {
            ctx.delete_claim(&claim, "unused_replacement").await?;
        }
    }
    Ok(())
}

async fn prune_recovery_targets(ctx: &Context) -> anyhow::Result<()> {
    let changed: Vec<_> = {
        let snapshot = &ctx.lock_state().await.snapshot;
        let pools: Vec<_> =
            snapshot.pools().values().filter(|pool| pool.annotations().contains_key(AWAITED_PODS_ANNOTATION)).collect();
        let terminating = snapshot.nodes().filter(|node| !pools.is_empty() && snapshot.is_marked_for_deletion(node));
        let pods = terminating.flat_map(|node| snapshot.list_displaced_pods(node, Timestamp::now()));
        let displaced_owners: HashSet<_> = pods.filter_map(|pod| pod.owner()).collect();
        let pruned = pools.into_iter().map(|pool| {
            let mut targets = RecoveryTargets::from_pool(pool);
            targets.prune_recovered(snapshot, |owner| displaced_owners.contains(owner));
            (pool.clone(), targets)
        });
        pruned.collect()
    };
    for (pool, pruned) in changed {
        let before = RecoveryTargets::from_pool(&pool);
        // A command may have added targets concurrently.
        let store_pruned = |pool: &mut _| {
            if RecoveryTargets::from_pool(pool) == before {
                pruned.write_annotation(pool);
            }
        };
        ctx.update_object(&*pool, store_pruned).await?;
    }
    Ok(())
}
