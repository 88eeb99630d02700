//! Maintains the status of each node class, of either kind, and finalizes deleted classes.

pub mod image_cache;
pub mod maintenance;
pub mod resolve;
pub mod sizes;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use kube::ResourceExt;

use self::resolve::{ConditionResults, DueLookups, ResolveError, resolve_class, validate_class};
use super::actions::unknown_fields::{read_unknown_fields, report_unhonoured_fields};
use super::runtime::writes::{ApiObject, ignore_not_found};
use super::state::class_backoff::FailureCause;
use super::state::{Store, changes, nodes};
use super::{Context, Kind, RequeueAfter, State, get_time_until, run_controller};
use crate::api::conditions::{ConditionStatus, LAUNCHES_HEALTHY, VALIDATION_SUCCEEDED};
use crate::api::ec2_node_class::NodeClassStatus;
use crate::api::hash::{self, hash_fnv};
use crate::api::{AutoNodeClass, ClassKind, Ec2NodeClass, HasConditions, NodeClassRef, labels};
use crate::bootstrap;
use crate::catalog::{NodeClass, ObservedState};

const VALIDATION_TTL: Duration = Duration::from_secs(1800);

pub trait NodeClassResource: ApiObject + HasConditions + Send + Sync + 'static {
    const KIND: ClassKind;

    fn get_store(state: &State) -> &Store<Self>;

    fn status_mut(&mut self) -> &mut NodeClassStatus;
}

impl NodeClassResource for Ec2NodeClass {
    const KIND: ClassKind = ClassKind::Ec2;

    fn get_store(state: &State) -> &Store<Self> {
        &state.classes
    }

    fn status_mut(&mut self) -> &mut NodeClassStatus {
        self.status.get_or_insert_default()
    }
}

impl NodeClassResource for AutoNodeClass {
    const KIND: ClassKind = ClassKind::AutoMode;

    fn get_store(state: &State) -> &Store<Self> {
        &state.auto_classes
    }

    fn status_mut(&mut self) -> &mut NodeClassStatus {
        self.status.get_or_insert_default()
    }
}

/// The cached result of resolving one generation of a class in AWS.
#[derive(Clone)]
struct Resolution {
    /// The class with its resolved status.
    class: Arc<NodeClass>,
    results: ConditionResults,
    next_refresh: Instant,
    subnets_read_at: Instant,
    images_read_at: Instant,
    validated_at: Option<Instant>,
    unknown_fields: Vec<String>,
}

#[derive(Clone, Default)]
struct ResolutionCache(Arc<Mutex<HashMap<String, Resolution>>>);

impl ResolutionCache {
    fn lock(&self) -> MutexGuard<'_, HashMap<String, Resolution>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn run<K: NodeClassResource>(ctx: Arc<Context>) {
    let cache = ResolutionCache::default();
    let keys = changes::build_kind_mapper(Kind::from_class_kind(K::KIND));
    run_controller(ctx, "class", keys, move |ctx, name| reconcile_class::<K>(ctx, name, cache.clone())).await;
}

async fn reconcile_class<K: NodeClassResource>(
    ctx: Arc<Context>,
    name: String,
    cache: ResolutionCache,
) -> anyhow::Result<RequeueAfter> {
    let (mut state, reference) = (ctx.lock_state().await, NodeClassRef::new(K::KIND, &name));
    let Some((object, class)) = K::get_store(&state).get(&name).cloned().zip(state.get_class(&reference).cloned())
    else {
        cache.lock().remove(&name);
        state.class_backoffs.remove_class(&reference);
        return Ok(None);
    };
    drop(state);
    if nodes::get_deletion_time(&*object).is_some() {
        return finalize_class(&ctx, &*object, &class).await;
    }
    // Add the finalizer before creating any AWS resource that needs cleanup.
    let object =
        ctx.update_object(&*object, |object| nodes::add_finalizer(object, labels::NODE_CLASS_FINALIZER)).await?;

    let cached = cache.lock().get(&name).filter(|cached| has_same_spec(&cached.class, &class)).cloned();
    let resolution = match cached {
        Some(cached) if cached.next_refresh > Instant::now() => cached,
        Some(cached) => refresh_resolution(&ctx, &class, Some(cached)).await?,
        None => Resolution {
            unknown_fields: read_unknown_fields(&ctx, &object).await?,
            ..refresh_resolution(&ctx, &class, None).await?
        },
    };
    cache.lock().insert(name, resolution.clone());

    let (state, now) = (ctx.lock_state().await, Timestamp::now());
    let (failure, backoff_until) =
        (state.class_backoffs.get_cause(&class).cloned(), state.class_backoffs.get_backoff_end(&class, now));
    drop(state);
    // A concurrent edit must not be marked as observed.
    let is_current = |object: &K| object.meta().generation == class.metadata.generation;
    let annotations = build_annotations(&ctx, &object, &class, &resolution.class)?;
    let annotate = |object: &mut K| {
        if is_current(object) {
            object.annotations_mut().extend(annotations.clone());
        }
    };
    let object = ctx.update_object(&object, annotate).await?;
    ctx.update_status(&object, |object| {
        if is_current(object) {
            apply_status(object, &resolution, failure.as_ref(), backoff_until.is_some(), now);
        }
    })
    .await?;
    let refresh = resolution.next_refresh.saturating_duration_since(Instant::now());
    Ok(Some(backoff_until.map_or(refresh, |end| get_time_until(end, now).min(refresh))))
}

fn has_same_spec(old: &NodeClass, new: &NodeClass) -> bool {
    (&old.metadata.uid, old.metadata.generation, &old.spec, &old.auto_mode)
        == (&new.metadata.uid, new.metadata.generation, &new.spec, &new.auto_mode)
}

async fn refresh_resolution(
    ctx: &Context,
    class: &NodeClass,
    cached: Option<Resolution>,
) -> anyhow::Result<Resolution> {
    let (cluster_info, now, settings) = (ctx.facts.get(ctx).await?, Instant::now(), &ctx.aws.settings);
    let is_first = cached.is_none();
    let mut resolution = cached.unwrap_or_else(|| Resolution {
        class: class.clone().into(),
        results: ConditionResults::new(),
        next_refresh: now,
        subnets_read_at: now,
        images_read_at: now,
        validated_at: None,
        unknown_fields: Vec::new(),
    });
    let is_healthy = resolution.results.values().all(Result::is_ok);
    let is_due = |read_at: Instant, interval: Duration| {
        is_first || !is_healthy || interval.as_secs() <= 60 || read_at.elapsed() >= interval
    };
    let due = DueLookups {
        subnets: is_due(resolution.subnets_read_at, settings.subnet_refresh_interval),
        images: is_due(resolution.images_read_at, settings.ami_refresh_interval),
    };
    let before = resolution.class.clone();
    let resolved = Arc::make_mut(&mut resolution.class);
    if is_first {
        image_cache::expire_if_edited(resolved);
    }
    resolution.results.remove(VALIDATION_SUCCEEDED);
    resolution.results.extend(resolve_class(ctx, &cluster_info, resolved, due).await);
    for (read_at, was_due) in
        [(&mut resolution.subnets_read_at, due.subnets), (&mut resolution.images_read_at, due.images)]
    {
        *read_at = if was_due { now } else { *read_at };
    }

    let (old, new) = (&before.status, &resolved.status);
    let is_unchanged = (&old.amis, &old.security_groups, &old.instance_profile)
        == (&new.amis, &new.security_groups, &new.instance_profile);
    resolution.validated_at =
        resolution.validated_at.filter(|validated_at| is_unchanged && validated_at.elapsed() < VALIDATION_TTL);
    let result = match resolution.results.iter().find_map(|(kind, result)| Some((kind, result.as_ref().err()?))) {
        Some((kind, ResolveError::Invalid(_))) => {
            Err(ResolveError::Invalid(FailureCause::new("DependenciesNotReady", format!("{kind} is False"))))
        }
        Some((_, error)) => Err(error.clone()),
        None if resolution.validated_at.is_some() => Ok(()),
        None => {
            validate_class(ctx, &cluster_info, &resolution.class).await.map(|()| resolution.validated_at = Some(now))
        }
    };
    let delay = match result {
        Ok(()) => ctx.timings.refresh,
        Err(ResolveError::Invalid(_)) => ctx.timings.refresh.min(ctx.timings.replan),
        // A new instance profile takes seconds to propagate to EC2, and the first launch waits for it.
        Err(ResolveError::LookupFailed(_)) => ctx.timings.refresh.min(ctx.timings.termination_poll),
    };
    resolution.results.insert(VALIDATION_SUCCEEDED, result);
    Ok(Resolution { next_refresh: Instant::now() + delay, ..resolution })
}

fn build_annotations(
    ctx: &Context,
    object: &impl NodeClassResource,
    class: &NodeClass,
    resolved: &NodeClass,
) -> anyhow::Result<[(String, String); 3]> {
    let authority = &ctx.aws.cluster.ca_bundle;
    let observed = ObservedState { authority: Some(hash_fnv(authority).to_string()), ..resolved.observed.clone() };
    let is_rotated = class.observed.authority.is_some() && class.observed.authority != observed.authority;
    let computed = class.compute_drift_hash(authority);
    let existing = hash::CLASS.get_current_hash(object).filter(|_| !is_rotated);
    if existing.is_some_and(|existing| *existing != computed) {
        ctx.events.publish_warning(object, "HashMismatch", hash::MISMATCH_MESSAGE);
    }
    let [hash, version] = hash::CLASS.build_annotations(existing.cloned().unwrap_or(computed));
    Ok([hash, version, (ObservedState::ANNOTATION.into(), serde_json::to_string(&observed)?)])
}

fn apply_status(
    object: &mut impl NodeClassResource,
    resolution: &Resolution,
    failure: Option<&FailureCause>,
    is_backed_off: bool,
    now: Timestamp,
) {
    let conditions = std::mem::take(&mut object.status_mut().conditions);
    *object.status_mut() = NodeClassStatus { conditions, ..resolution.class.status.clone() };
    let generation = object.meta().generation;
    for (&kind, result) in &resolution.results {
        let is_current = object
            .get_condition(kind)
            .is_some_and(|old| old.observed_generation == generation && old.status != "Unknown");
        match (result, failure.filter(|_| is_backed_off && kind == VALIDATION_SUCCEEDED)) {
            (_, Some(cause)) | (Err(ResolveError::Invalid(cause)), _) => {
                object.set_condition(kind, ConditionStatus::False, cause.reason, &cause.message, now)
            }
            (Err(ResolveError::LookupFailed(_)), _) if is_current => false,
            (Err(ResolveError::LookupFailed(message)), _) => {
                object.set_condition(kind, ConditionStatus::Unknown, "LookupFailed", message, now)
            }
            (Ok(()), _) => object.set_true(kind, now),
        };
    }
    match failure {
        Some(cause) => {
            object.set_condition(LAUNCHES_HEALTHY, ConditionStatus::False, cause.reason, &cause.message, now)
        }
        None => object.remove_condition(LAUNCHES_HEALTHY),
    };
    let fields = bootstrap::list_unsupported_fields(&resolution.class)
        .into_iter()
        .map(|field| format!("{}: {}", field.field, field.remedy));
    report_unhonoured_fields(object, &Vec::from_iter(fields.chain(resolution.unknown_fields.clone())), now);
}

/// Deletes the class's AWS resources and removes its finalizer once no claim references it. Never deletes a claim.
async fn finalize_class(
    ctx: &Context,
    object: &impl NodeClassResource,
    class: &NodeClass,
) -> anyhow::Result<RequeueAfter> {
    let reference = class.to_reference();
    let claim_count =
        ctx.lock_state().await.claims.values().filter(|claim| claim.spec.node_class_ref == reference).count();
    if claim_count > 0 {
        ctx.events.publish_normal(
            object,
            "WaitingOnNodeClaimTermination",
            format!("Waiting for {claim_count} NodeClaims to go"),
        );
        return Ok(Some(ctx.timings.termination_poll));
    }
    if !ctx.aws.settings.isolated_vpc || class.spec.role.is_some() {
        ctx.aws.delete_profiles(class).await?;
    }
    ctx.aws.delete_templates(Some(&class.name), Duration::ZERO).await?;
    ignore_not_found(
        ctx.update_object(object, |object| nodes::remove_finalizer(object, labels::NODE_CLASS_FINALIZER)).await,
    )?;
    Ok(None)
}
