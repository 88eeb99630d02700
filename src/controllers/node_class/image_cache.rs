//! The cache is stored in the class's status, so neither a restart nor a takeover from Karpenter drifts a node.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::api::conditions::AMIS_READY;
use crate::api::ec2_node_class::Image;
use crate::aws::Error;
use crate::catalog::NodeClass;
use crate::controllers::Context;

/// Discards the cache of a class whose images were resolved for an earlier generation, or never.
pub fn expire_if_edited(class: &mut NodeClass) {
    let mut conditions = class.status.conditions.iter();
    let resolved = conditions.find(|condition| condition.type_ == AMIS_READY && condition.status == "True");
    if resolved.is_none_or(|condition| condition.observed_generation != class.metadata.generation) {
        class.observed.images_cached_until = Some(Timestamp::UNIX_EPOCH);
    }
}

/// Writes `found` to the class's status, but keeps an unexpired cached image with the same requirements. A cached image
/// expires early if it is deprecated, deleted, or built for another `kubernetes_version`.
pub async fn update_images(
    ctx: &Context,
    class: &mut NodeClass,
    mut found: Vec<Image>,
    kubernetes_version: &str,
) -> Result<(), Error> {
    let now = Timestamp::now();
    let next_expiry = now + ctx.timings.image_cache;
    // A status without an expiry was written by Karpenter, whose cache is at most a day old.
    let expiry = class.observed.images_cached_until.unwrap_or(next_expiry);
    if class.spec.parse_alias().is_none_or(|(_, version)| version != "latest") {
        (class.status.amis, class.observed.images_cached_until) = (found, Some(Timestamp::UNIX_EPOCH));
        return Ok(());
    }
    let is_superseded = |old: &&Image| {
        now < expiry
            && old.name.contains(&format!("-{kubernetes_version}"))
            && !found.iter().any(|new| new.id == old.id)
    };
    let superseded = Vec::from_iter(class.status.amis.iter().filter(is_superseded));
    if !superseded.is_empty() {
        let supported =
            ctx.aws.list_supported_images(&Vec::from_iter(superseded.iter().map(|old| old.id.as_str()))).await?;
        for old in superseded.into_iter().filter(|old| supported.contains(&old.id)) {
            let requirements = BTreeSet::from_iter(&old.requirements);
            let replacement = found.iter_mut().find(|new| BTreeSet::from_iter(&new.requirements) == requirements);
            replacement.into_iter().for_each(|new| new.clone_from(old));
        }
    }
    class.status.amis = found;
    class.observed.images_cached_until = Some(if now < expiry { expiry } else { next_expiry });
    Ok(())
}
