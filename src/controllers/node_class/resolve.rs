//! Resolves a class's selectors in AWS, and validates the class with a dry-run launch.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::image_cache;
use crate::api::conditions::{
    AMIS_READY, CAPACITY_RESERVATIONS_READY, INSTANCE_PROFILE_READY, PLACEMENT_GROUP_READY, SECURITY_GROUPS_READY,
    SUBNETS_READY,
};
use crate::aws::{Error, ImageError};
use crate::bootstrap;
use crate::catalog::NodeClass;
use crate::controllers::Context;
use crate::controllers::actions::fleet_request::{self, ErrorScope};
use crate::controllers::runtime::cluster_info::ClusterInfo;
use crate::controllers::state::class_backoff::FailureCause;

/// Each pool takes up to a dozen dry runs, from the smallest of EC2's token buckets.
const MAX_VALIDATED_POOLS: usize = 4;

/// Why a condition of a class is not `True`.
#[derive(Clone, Debug)]
pub enum ResolveError {
    Invalid(FailureCause),
    /// The AWS request failed. The previous result remains valid.
    LookupFailed(String),
}

impl ResolveError {
    fn invalid(reason: &'static str, message: impl ToString) -> Self {
        Self::Invalid(FailureCause::new(reason, message))
    }
}

impl From<Error> for ResolveError {
    fn from(error: Error) -> Self {
        Self::LookupFailed(error.to_string())
    }
}

pub type ConditionResults = BTreeMap<&'static str, Result<(), ResolveError>>;

/// Which of the lookups with a separate refresh interval are due.
#[derive(Clone, Copy)]
pub struct DueLookups {
    pub subnets: bool,
    pub images: bool,
}

/// Updates `class.status` and `class.observed`, and returns a result for each condition that it evaluated.
pub async fn resolve_class(
    ctx: &Context,
    cluster_info: &ClusterInfo,
    class: &mut NodeClass,
    due: DueLookups,
) -> ConditionResults {
    let (aws, old, mut results) = (&ctx.aws, class.clone(), ConditionResults::new());
    let (spec, status) = (&old.spec, &old.status);
    let require_match = |is_empty: bool, reason, terms: &str| match is_empty {
        true => Err(ResolveError::invalid(reason, format!("{terms} match nothing in this account and region"))),
        false => Ok(()),
    };
    if due.subnets {
        let lookup = async || Ok(aws.list_subnets(&spec.subnet_selector_terms).await?);
        let found =
            lookup_with_recheck(lookup, |found| status.subnets.iter().all(|old| found.iter().any(|new| new.0 == *old)));
        let result = found.await.and_then(|found| {
            class.observed.free_addresses =
                found.iter().map(|(subnet, free)| (subnet.id.clone(), round_address_count(*free))).collect();
            class.status.subnets = found.into_iter().map(|(subnet, _)| subnet).collect();
            require_match(class.status.subnets.is_empty(), "SubnetsNotFound", "subnetSelectorTerms")
        });
        results.insert(SUBNETS_READY, result);
    }

    let lookup = async || Ok(aws.list_security_groups(&spec.security_group_selector_terms).await?);
    let result =
        lookup_with_recheck(lookup, |found| status.security_groups.iter().all(|old| found.contains(old))).await;
    let result = result.and_then(|found| {
        class.status.security_groups = found;
        require_match(class.status.security_groups.is_empty(), "SecurityGroupsNotFound", "securityGroupSelectorTerms")
    });
    results.insert(SECURITY_GROUPS_READY, result);

    if due.images {
        let lookup = async || match aws.resolve_images(&old, &cluster_info.version).await {
            Ok(images) => Ok(images),
            Err(ImageError::Aws(error)) => Err(error.into()),
            Err(unsupported) => Err(ResolveError::invalid("UnsupportedAlias", unsupported)),
        };
        let result = async {
            let found = lookup_with_recheck(lookup, |found| status.amis.iter().all(|old| found.contains(old))).await?;
            image_cache::update_images(ctx, class, found, &cluster_info.version).await?;
            require_match(class.status.amis.is_empty(), "AMINotFound", "amiSelectorTerms")
        };
        results.insert(AMIS_READY, result.await);
    }

    let terms = spec.capacity_reservation_selector_terms.as_deref();
    let terms = terms.filter(|_| ctx.settings.feature_gates.reserved_capacity).unwrap_or_default();
    let lookup = async || Ok(aws.list_reservations(terms).await?);
    let keeps_all = |found: &Vec<_>| status.capacity_reservations.len() <= found.len();
    let result = lookup_with_recheck(lookup, keeps_all).await.map(|found| {
        class.observed.free_instances =
            found.iter().map(|(reservation, free)| (reservation.id.clone(), *free)).collect();
        class.status.capacity_reservations = found.into_iter().map(|(reservation, _)| reservation).collect();
    });
    results.insert(CAPACITY_RESERVATIONS_READY, result);

    results.insert(PLACEMENT_GROUP_READY, resolve_placement_group(ctx, class).await);
    let profile = match &spec.role {
        Some(role) => aws.ensure_profile(&old, role).await.map(Some),
        None => Ok(spec.instance_profile.clone()),
    };
    let result = profile.map(|profile| class.status.instance_profile = profile);
    results.insert(INSTANCE_PROFILE_READY, result.map_err(ResolveError::from));
    class.observed.shifted_zones = aws.shifted_zones();
    results
}

/// Calls `lookup`, and again if `keeps_all` rejects the result, because removing an entry from a class's status drifts
/// nodes.
async fn lookup_with_recheck<T, F: Future<Output = Result<T, ResolveError>>>(
    lookup: impl Fn() -> F,
    keeps_all: impl Fn(&T) -> bool,
) -> Result<T, ResolveError> {
    let first = lookup().await?;
    if keeps_all(&first) { Ok(first) } else { lookup().await }
}

/// Rounds `count` down to five significant bits, so that not every address allocation causes a write to the class.
fn round_address_count(count: i64) -> i64 {
    let dropped_bits = count.max(1).ilog2().saturating_sub(4);
    count >> dropped_bits << dropped_bits
}

async fn resolve_placement_group(ctx: &Context, class: &mut NodeClass) -> Result<(), ResolveError> {
    class.observed.placement_group = match &class.spec.placement_group_selector {
        None => None,
        Some(selector) => {
            let absent =
                || ResolveError::invalid("PlacementGroupNotFound", "placementGroupSelector names no available group");
            Some(ctx.aws.find_placement_group(selector).await?.ok_or_else(absent)?)
        }
    };
    Ok(())
}

/// Builds launch requests for small nodes that the class's pools allow, and succeeds if EC2 accepts a dry run of one.
pub async fn validate_class(
    ctx: &Context,
    cluster_info: &ClusterInfo,
    class: &Arc<NodeClass>,
) -> Result<(), ResolveError> {
    if let Some(field) = bootstrap::list_unsupported_fields(class).into_iter().find(|field| field.blocks_readiness) {
        let message = format!(
            "{} cannot be honoured, and nodes would be less secure without it: {}. Then list the field in the \
             annotation dovetail.sh/acknowledged",
            field.field, field.remedy
        );
        return Err(ResolveError::invalid("FieldNotHonoured", message));
    }
    let sources = ctx.lock_state().await.snapshot.list_class_offerings(class);
    let mut first_failure = None;
    for source_offerings in
        sources.iter().filter(|source_offerings| !source_offerings.offerings.is_empty()).take(MAX_VALIDATED_POOLS)
    {
        let (claim, choices) = fleet_request::build_sample_launch(source_offerings);
        let manages_reservations = ctx.settings.feature_gates.reserved_capacity;
        let fleet = fleet_request::build_fleet(&ctx.aws, manages_reservations, cluster_info, &claim, class, &choices)
            .map_err(ResolveError::Invalid)?;
        if ctx.aws.settings.disable_dry_run {
            return Ok(());
        }
        match ctx.aws.dry_run_launch(&fleet).await.or_else(|error| classify_dry_run_error(class, error)) {
            Err(failure @ ResolveError::Invalid(_)) => first_failure.get_or_insert(failure),
            outcome => return outcome,
        };
    }
    let no_types = || {
        ResolveError::invalid("NoInstanceTypes", "no instance type in the region suits the class's images and settings")
    };
    Err(first_failure.unwrap_or_else(no_types))
}

/// Maps a dry-run `error` to a validation result. Insufficient capacity is not a failure of `class`: a launch would try
/// other offerings.
pub fn classify_dry_run_error(class: &NodeClass, error: Error) -> Result<(), ResolveError> {
    let cause = FailureCause::from_launch_error(&error);
    let reason = match (ErrorScope::from_error(&error), error.action.split(':').next()) {
        (None, _) if cause.reason == "InstanceProfileNameInvalid" && class.spec.role.is_none() => {
            "InstanceProfileNotFound"
        }
        (None, _) => return Err(error.into()),
        (Some(ErrorScope::ClassOffering), _) if !error.is_access_denied() => cause.reason,
        (Some(ErrorScope::ClassOffering), Some("CreateFleet")) => "CreateFleetAuthCheckFailed",
        (Some(ErrorScope::ClassOffering), Some("RunInstances")) => "RunInstancesAuthCheckFailed",
        (Some(ErrorScope::ClassOffering), _) => "CreateLaunchTemplateAuthCheckFailed",
        (Some(_), _) => return Ok(()),
    };
    Err(ResolveError::Invalid(FailureCause { reason, ..cause }))
}
