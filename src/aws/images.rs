//! Resolves a node class's images. The result must match Karpenter's exactly, or migrating from it would replace nodes.

use std::cmp::Reverse;

use aws_sdk_ec2::types::Filter;
use futures::future::{join_all, try_join_all};
use jiff::Timestamp;

use super::calls::ignore_not_found;
use super::network::build_tag_filters;
use super::{Aws, Error, build_filter};
use crate::api::ec2_node_class::{Family, Image, ImageTerm};
use crate::api::{Operator, Requirement, labels};
use crate::catalog::NodeClass;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("AWS publishes no {family} image for Kubernetes {version}")]
    UnsupportedAlias { family: &'static str, version: String },
    #[error(transparent)]
    Aws(Error),
}

/// The kind of instance that a published image supports.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ImageVariant {
    Standard,
    Nvidia,
    Neuron,
    Windows(&'static str),
}

impl ImageVariant {
    fn to_requirements(self) -> Vec<Requirement> {
        let build_requirement = |key, operator| Requirement::new(key, operator, None::<String>);
        match self {
            Self::Standard => {
                vec![
                    build_requirement(labels::GPU_COUNT, Operator::DoesNotExist),
                    build_requirement(labels::ACCELERATOR_COUNT, Operator::DoesNotExist),
                ]
            }
            Self::Nvidia => vec![build_requirement(labels::GPU_COUNT, Operator::Exists)],
            Self::Neuron => vec![build_requirement(labels::ACCELERATOR_COUNT, Operator::Exists)],
            Self::Windows(build) => vec![
                Requirement::new(labels::OS, Operator::In, ["windows"]),
                Requirement::new(labels::WINDOWS_BUILD, Operator::In, [build]),
            ],
        }
    }
}

/// An image and its creation time.
type DatedImage = (Image, Timestamp);

impl Aws {
    /// Returns the best image for each set of requirements, newest first. An alias resolves to the variants that the
    /// account can use. Any other failed lookup fails the call, because a list that lacks an image could drift that
    /// image's nodes.
    pub async fn resolve_images(&self, class: &NodeClass, kubernetes_version: &str) -> Result<Vec<Image>, ImageError> {
        let found = match class.spec.parse_alias() {
            Some((family, version)) => {
                let fips = class.auto_mode.as_ref().is_some_and(|auto_mode| auto_mode.fips);
                let parameters = list_alias_parameters(family, version, kubernetes_version, fips)?;
                filter_usable_lookups(
                    join_all(parameters.iter().map(|(name, variants)| self.resolve_alias_images(name, variants))).await,
                )
            }
            None => try_join_all(class.spec.ami_selector_terms.iter().map(|term| self.resolve_term_images(term))).await,
        };
        Ok(select_best_images(found.map_err(ImageError::Aws)?.concat()))
    }

    /// Returns those of `ids` that are available and not deprecated.
    pub async fn list_supported_images(&self, ids: &[&str]) -> Result<Vec<String>, Error> {
        let listed = self.describe_images(vec![build_filter("image-id", ids.iter().copied())], None).await?;
        Ok(listed.into_iter().filter(|(image, _)| !image.deprecated).map(|(image, _)| image.id).collect())
    }

    async fn resolve_alias_images(&self, parameter: &str, variants: &[ImageVariant]) -> Result<Vec<DatedImage>, Error> {
        let Some(id) = self.get_ssm_parameter(parameter).await? else { return Ok(Vec::new()) };
        let listed = self.describe_images(vec![build_filter("image-id", [&id])], None).await?.pop();
        let not_found =
            || Error::new("DescribeImages", "InvalidAMIID.NotFound", format!("{id} is not available to this account"));
        let (image, created) = listed.ok_or_else(not_found)?;
        let for_variant = |variant: &ImageVariant| {
            let mut requirements = [image.requirements.clone(), variant.to_requirements()].concat();
            requirements.sort();
            (Image { requirements, ..image.clone() }, created)
        };
        Ok(variants.iter().map(for_variant).collect())
    }

    async fn resolve_term_images(&self, term: &ImageTerm) -> Result<Vec<DatedImage>, Error> {
        let id = match (&term.id, &term.ssm_parameter) {
            (None, Some(parameter)) => match self.get_ssm_parameter(parameter).await? {
                Some(id) if id.starts_with("ami-") => Some(id),
                _ => return Ok(Vec::new()),
            },
            (id, _) => id.clone(),
        };
        if let Some(id) = id {
            return self.describe_images(vec![build_filter("image-id", [id])], None).await;
        }
        let mut filters = build_tag_filters(&term.tags);
        filters.extend(term.name.iter().map(|name| build_filter("name", [name])));
        // Anyone can publish an image under any name.
        let trusted_owners = || term.name.as_ref().map(|_| vec!["self".into(), "amazon".into()]);
        let owners =
            term.owner.clone().filter(|owner| !owner.is_empty()).map(|owner| vec![owner]).or_else(trusted_owners);
        if filters.is_empty() { Ok(Vec::new()) } else { self.describe_images(filters, owners).await }
    }

    async fn get_ssm_parameter(&self, name: &str) -> Result<Option<String>, Error> {
        let response =
            ignore_not_found(self.call_api("GetParameter", || self.ssm.get_parameter().name(name).send()).await)?;
        let value = |response: aws_sdk_ssm::operation::get_parameter::GetParameterOutput| response.parameter?.value;
        response.map(|response| value(response).ok_or(Error::incomplete("GetParameter"))).transpose()
    }

    async fn describe_images(
        &self,
        filters: Vec<Filter>,
        owners: Option<Vec<String>>,
    ) -> Result<Vec<DatedImage>, Error> {
        let request =
            self.ec2().describe_images().set_filters(Some(filters)).filters(build_filter("state", ["available"]));
        let request = request.set_owners(owners).include_deprecated(true).max_results(1000);
        let listed =
            self.call_api("DescribeImages", || request.clone().into_paginator().items().send().try_collect()).await?;
        let time = |text: Option<String>| text?.parse::<Timestamp>().ok();
        let dated = listed.into_iter().filter_map(|listed| {
            let image = Image {
                requirements: vec![Requirement::new(
                    labels::ARCH,
                    Operator::In,
                    [to_kubernetes_arch(listed.architecture?.as_str())?],
                )],
                id: listed.image_id?,
                name: listed.name.unwrap_or_default(),
                deprecated: time(listed.deprecation_time).is_some_and(|since| since <= Timestamp::now()),
            };
            Some((image, time(listed.creation_date).unwrap_or_default()))
        });
        Ok(dated.collect())
    }
}

/// Drops the variants that failed with a permanent error, unless no variant has an image.
fn filter_usable_lookups(lookups: Vec<Result<Vec<DatedImage>, Error>>) -> Result<Vec<Vec<DatedImage>>, Error> {
    let has_image = lookups.iter().flatten().any(|images| !images.is_empty());
    lookups.into_iter().filter(|lookup| !has_image || lookup.as_ref().err().is_none_or(Error::is_transient)).collect()
}

/// Kubernetes' name for one of EC2's architectures.
pub(super) fn to_kubernetes_arch(name: &str) -> Option<&'static str> {
    match name {
        "x86_64" => Some("amd64"),
        "arm64" => Some("arm64"),
        _ => None,
    }
}

fn select_best_images(mut images: Vec<DatedImage>) -> Vec<Image> {
    images.sort_by_key(|(image, created)| (image.deprecated, Reverse((*created, image.name.clone()))));
    let mut best: Vec<DatedImage> = Vec::new();
    for dated in images {
        if !best.iter().any(|(kept, _)| kept.requirements == dated.0.requirements) {
            best.push(dated);
        }
    }
    best.sort_by_key(|(image, created)| (Reverse(*created), image.id.clone()));
    best.into_iter().map(|(image, _)| image).collect()
}

/// Returns the SSM parameter names that an alias resolves to, each with its variants.
fn list_alias_parameters(
    family: Family,
    version: &str,
    k8s: &str,
    fips: bool,
) -> Result<Vec<(String, Vec<ImageVariant>)>, ImageError> {
    use ImageVariant::{Neuron, Nvidia, Standard};
    let minor: u32 = k8s.split('.').nth(1).and_then(|minor| minor.parse().ok()).unwrap_or(0);
    if (family == Family::Al2 && minor >= 33) || (family == Family::Windows2025 && minor < 35) {
        return Err(ImageError::UnsupportedAlias { family: family.as_str(), version: k8s.into() });
    }
    let eks = |line: String, name: String| {
        let release = if version == "latest" { "recommended".into() } else { format!("{name}-{k8s}-{version}") };
        format!("/aws/service/eks/optimized-ami/{k8s}/{line}/{release}/image_id")
    };
    let al2023 = |(arch, name, variant)| {
        (
            eks(format!("amazon-linux-2023/{arch}/{name}"), format!("amazon-eks-node-al2023-{arch}-{name}")),
            vec![variant],
        )
    };
    let al2 =
        |(suffix, variants)| (eks(format!("amazon-linux-2{suffix}"), format!("amazon-eks{suffix}-node")), variants);
    let bottlerocket = |(flavour, arch, variants)| {
        let (fips, version) = (if fips { "-fips" } else { "" }, version.trim_start_matches('v'));
        (format!("/aws/service/bottlerocket/aws-k8s-{k8s}{flavour}{fips}/{arch}/{version}/image_id"), variants)
    };
    Ok(match (family, family.get_windows_build()) {
        (_, Some(build)) => {
            let year = family.as_str().trim_start_matches("Windows");
            let name = format!(
                "/aws/service/ami-windows-latest/Windows_Server-{year}-English-Core-EKS_Optimized-{k8s}/image_id"
            );
            vec![(name, vec![ImageVariant::Windows(build)])]
        }
        (Family::Al2, _) => {
            [("", vec![Standard]), ("-arm64", vec![Standard]), ("-gpu", vec![Nvidia, Neuron])].map(al2).into()
        }
        (Family::Bottlerocket, _) => [
            ("", "x86_64", vec![Standard, Neuron]),
            ("", "arm64", vec![Standard]),
            ("-nvidia", "x86_64", vec![Nvidia]),
            ("-nvidia", "arm64", vec![Nvidia]),
        ]
        .map(bottlerocket)
        .into(),
        _ => [
            ("x86_64", "standard", Standard),
            ("x86_64", "nvidia", Nvidia),
            ("x86_64", "neuron", Neuron),
            ("arm64", "standard", Standard),
            ("arm64", "nvidia", Nvidia),
        ]
        .map(al2023)
        .into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn non_deprecated_images_are_preferred_and_then_the_newest() {
        let image = |id: &str, deprecated, second| {
            (Image { id: id.into(), deprecated, ..Image::default() }, Timestamp::from_second(second).unwrap())
        };
        let chosen =
            select_best_images(vec![image("old", false, 1), image("deprecated", true, 3), image("new", false, 2)]);
        assert_eq!(chosen, [image("new", false, 2).0]);
    }

    #[test]
    fn a_pinned_alias_names_its_release() {
        let first = |family, version| list_alias_parameters(family, version, "1.32", false).unwrap().remove(0).0;
        let eks = "/aws/service/eks/optimized-ami/1.32";
        assert_eq!(
            first(Family::Al2, "v20250101"),
            format!("{eks}/amazon-linux-2/amazon-eks-node-1.32-v20250101/image_id")
        );
        assert_eq!(
            first(Family::Bottlerocket, "v1.40.0"),
            "/aws/service/bottlerocket/aws-k8s-1.32/x86_64/1.40.0/image_id"
        );
        assert!(list_alias_parameters(Family::Al2, "latest", "1.33", false).is_err());
    }
}
