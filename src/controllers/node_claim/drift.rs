//! Sets the `Drifted` condition on claims that their pool or class would no longer launch. Missing data never counts as
//! drift.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use tokio::sync::Mutex;

use super::reservations;
use crate::api::conditions::{ConditionStatus, DRIFTED, LAUNCHED};
use crate::api::hash::{self, HashAnnotation};
use crate::api::{HasConditions, NodeClaim, NodePool, labels};
use crate::aws::Instance;
use crate::catalog::{Catalog, NodeClass};
use crate::controllers::runtime::work_queue::log_reconcile_error;
use crate::controllers::state::nodes;
use crate::controllers::{Change, Context, Kind, RequeueAfter, State, run_controller};

/// The minimum interval between scans while claims keep changing.
const MIN_SCAN_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
struct InstanceCache {
    refreshed_at: Option<Instant>,
    instances: HashMap<String, Instance>,
}

pub async fn run(ctx: Arc<Context>) {
    let keys = |_: &State, change: &Change| {
        Vec::from_iter(
            matches!(change.kind, Kind::Pool | Kind::Class | Kind::AutoClass | Kind::Claim).then(String::new),
        )
    };
    let instance_cache = Arc::new(Mutex::new(InstanceCache::default()));
    run_controller(ctx, "drift", keys, move |ctx, _| scan_claims(ctx, instance_cache.clone())).await;
}

async fn scan_claims(ctx: Arc<Context>, instance_cache: Arc<Mutex<InstanceCache>>) -> anyhow::Result<RequeueAfter> {
    let mut instance_cache = instance_cache.lock().await;
    if instance_cache.refreshed_at.is_none_or(|refreshed_at| refreshed_at.elapsed() >= ctx.timings.refresh) {
        instance_cache.refreshed_at = Some(Instant::now());
        match ctx.aws.list_cluster_instances().await {
            Ok(listed) => {
                instance_cache.instances = listed.into_iter().map(|instance| (instance.id.clone(), instance)).collect()
            }
            Err(error) => log_reconcile_error("drift", "", &error.into()),
        }
    }
    let state = ctx.lock_state().await;
    let launched =
        state.claims.values().filter(|claim| claim.is_true(LAUNCHED) && nodes::get_deletion_time(&***claim).is_none());
    let with_owners = launched.map(|claim| {
        let pool = claim.get_pool_name().and_then(|pool| state.pools.get(pool));
        let class = pool.map_or(&claim.spec.node_class_ref, |pool| &pool.spec.template.spec.node_class_ref);
        (claim.clone(), pool.cloned(), state.get_class(class).cloned())
    });
    let (claims, catalog): (Vec<_>, _) = (with_owners.collect(), state.snapshot.catalog().clone());
    drop(state);
    let checks = claims.iter().map(async |(claim, pool, class)| {
        let instance = claim.get_instance_id().and_then(|id| instance_cache.instances.get(id));
        let check = DriftCheck { claim, pool: pool.as_deref(), class: class.as_deref(), instance };
        Box::pin(reconcile_drift(&ctx, check, &catalog))
            .await
            .unwrap_or_else(|error| log_reconcile_error("drift", &claim.name_any(), &error));
    });
    join_all(checks.collect::<Vec<_>>()).await;
    tokio::time::sleep(MIN_SCAN_INTERVAL).await;
    Ok(Some(ctx.timings.refresh))
}

#[derive(Clone, Copy)]
struct DriftCheck<'a> {
    claim: &'a NodeClaim,
    pool: Option<&'a NodePool>,
    /// The class that the pool currently references.
    class: Option<&'a NodeClass>,
    instance: Option<&'a Instance>,
}

async fn reconcile_drift(ctx: &Context, check: DriftCheck<'_>, catalog: &Catalog) -> anyhow::Result<()> {
    let DriftCheck { claim, pool, class, instance } = check;
    if reservations::reconcile_reservation(ctx, claim, class, instance).await? {
        return Ok(());
    }
    let owners = [(hash::POOL, pool.map(|pool| &pool.metadata)), (hash::CLASS, class.map(|class| &class.metadata))];
    for (stamp, owner) in owners {
        // Hashes of different versions are not comparable, so the claim adopts its owner's hash.
        if let Some(hash) = owner.and_then(|owner| stamp.get_hash(owner)).filter(|_| stamp.is_outdated(&claim.metadata))
        {
            let skip_count = usize::from(claim.get_condition(DRIFTED).is_some());
            let update_hash = |claim: &mut NodeClaim| {
                claim.annotations_mut().extend(stamp.build_annotations(hash.clone()).into_iter().skip(skip_count))
            };
            return ctx.update_object(claim, update_hash).await.map(drop);
        }
    }
    let (now, recorded_reason) =
        (Timestamp::now(), claim.get_condition(DRIFTED).map(|drifted| drifted.reason.as_str()));
    let reason = check.detect_drift(catalog, now);
    if reason != recorded_reason {
        let edit = |claim: &mut NodeClaim| {
            match reason {
                Some(reason) => claim.set_condition(DRIFTED, ConditionStatus::True, reason, reason, now),
                None => claim.remove_condition(DRIFTED),
            };
        };
        ctx.update_status(claim, edit).await?;
    }
    Ok(())
}

impl DriftCheck<'_> {
    fn detect_drift(self, catalog: &Catalog, now: Timestamp) -> Option<&'static str> {
        let (claim, pool) = (self.claim, self.pool?);
        let differs = |stamp: HashAnnotation, owner| {
            stamp.get_hash(&claim.metadata).zip(stamp.get_hash(owner)).is_some_and(|(a, b)| a != b)
        };
        let instance_type = claim.get_label(labels::INSTANCE_TYPE).and_then(|name| catalog.get(name));
        let zone = claim.get_label(labels::ZONE).and_then(|zone| catalog.find_zone_index(zone));
        let is_old = claim
            .creation_timestamp()
            .is_some_and(|created| now.duration_since(created.0) > SignedDuration::from_hours(1));
        if differs(hash::POOL, &pool.metadata) {
            return Some("NodePoolDrifted");
        }
        if !pool.spec.template.spec.requirements.iter().all(|requirement| requirement.matches_labels(claim.labels())) {
            return Some("RequirementsDrifted");
        }
        if is_old && !instance_type.zip(zone).is_some_and(|(type_info, zone)| type_info.is_offered_in(zone)) {
            return Some("InstanceTypeNotFound");
        }

        let class = self.class.filter(|class| class.metadata.deletion_timestamp.is_none())?;
        if differs(hash::CLASS, &class.metadata) {
            return Some("NodeClassDrift");
        }
        let (status, instance) = (&class.status, self.instance);
        let image = instance_type
            .and_then(|type_info| class.find_image(type_info))
            .zip(claim.status.as_ref()?.image_id.as_ref());
        let groups = instance.map(|instance| &instance.security_groups).filter(|groups| !groups.is_empty());
        let expected_groups: Vec<_> = status.security_groups.iter().map(|group| group.id.clone()).collect();
        let is_unlisted = |listed: Vec<&String>, id: Option<&String>| {
            !listed.is_empty() && id.is_some_and(|id| !listed.contains(&id))
        };
        let reservations = status.capacity_reservations.iter().map(|reservation| &reservation.id).collect();
        let is_reserved = claim.get_label(labels::RESERVATION_ID).is_some();
        let reservation = instance.and_then(|instance| instance.reservation.as_ref()).filter(|_| is_reserved);
        let selects_none = class.spec.capacity_reservation_selector_terms.as_ref().is_none_or(Vec::is_empty);
        let group = class.observed.placement_group.as_ref().map(|group| group.id.as_str());
        let subnets = status.subnets.iter().map(|subnet| &subnet.id).collect();
        [
            ("AMIDrift", image.is_some_and(|(expected, actual)| expected.id != *actual)),
            (
                "SecurityGroupDrift",
                !expected_groups.is_empty() && groups.is_some_and(|groups| *groups != expected_groups),
            ),
            ("SubnetDrift", is_unlisted(subnets, instance.and_then(|instance| instance.subnet.as_ref()))),
            (
                "CapacityReservationDrift",
                is_unlisted(reservations, reservation) || (selects_none && reservation.is_some()),
            ),
            ("PlacementGroupDrift", group.is_some() && group != claim.get_label(labels::PLACEMENT_GROUP_ID)),
        ]
        .into_iter()
        .find_map(|(reason, is_drifted)| is_drifted.then_some(reason))
    }
}
