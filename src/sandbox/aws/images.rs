//! Machine images: the account's own, and those that AWS publishes with their SSM parameters.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::listing::{Filters, ensure_all_exist, paginate};
use super::policy::AccessRequest;
use super::wire::{ApiResult, Request, build_error, to_strings, to_tag_set};
use super::{CloudState, compute_hash};
use crate::sandbox::kubelet::ImageFamily;
use crate::sandbox::rest::as_str;
use crate::sandbox::world::{ACCOUNT, Image, matches_any};

const AMAZON_ACCOUNT: &str = "602401143452";

pub struct ImageEntry {
    pub id: String,
    pub image: Image,
    /// Known for the published images.
    pub family: Option<ImageFamily>,
    parameters: Vec<String>,
}

impl CloudState {
    pub(super) fn list_images(&self) -> Vec<ImageEntry> {
        let own = self.world.images.iter();
        let mut images: Vec<_> = own
            .map(|(id, image)| ImageEntry { id: id.clone(), image: image.clone(), family: None, parameters: vec![] })
            .collect();
        for release_index in 0..self.world.releases.len() {
            self.add_release_images(release_index, &mut images);
        }
        images
    }

    fn add_release_images(&self, release_index: usize, images: &mut Vec<ImageEntry>) {
        let (k8s, release) = (&self.world.kubernetes_version, &self.world.releases[release_index]);
        let is_newest = release_index + 1 == self.world.releases.len();
        let created = Timestamp::constant(1_780_000_000, 0) + SignedDuration::from_hours(24 * release_index as i64);
        // `path` contains `{}` as the placeholder for the version.
        let mut add = |family, name: String, arm, path: String, version: &str, latest: &str| {
            let parameters = [Some(version), is_newest.then_some(latest)].into_iter().flatten();
            images.push(ImageEntry {
                id: format!("ami-0{:016x}", compute_hash(&name)),
                parameters: parameters
                    .map(|version| format!("/aws/service/{}/image_id", path.replace("{}", version)))
                    .collect(),
                image: Image {
                    deprecated: matches_any(&self.world.deprecated_images, &name).then_some(created),
                    name,
                    arm,
                    owner: Some("amazon".into()),
                    created,
                    ..Image::default()
                },
                family: Some(family),
            });
        };
        for (arch, arm) in [("x86_64", false), ("arm64", true)] {
            for variant in ["standard", "nvidia", "neuron"].into_iter().filter(|variant| !arm || *variant != "neuron") {
                let name = format!("amazon-eks-node-al2023-{arch}-{variant}-{k8s}-{release}");
                let path = format!("eks/optimized-ami/{k8s}/amazon-linux-2023/{arch}/{variant}/{{}}");
                add(ImageFamily::Al2023, name.clone(), arm, path, &name, "recommended");
            }
            for variant in ["", "-nvidia", "-fips"] {
                let version = format!("1.{}.0", 50 + release_index);
                let name =
                    format!("bottlerocket-aws-k8s-{k8s}{variant}-{}-v{version}", if arm { "aarch64" } else { arch });
                let path = format!("bottlerocket/aws-k8s-{k8s}{variant}/{arch}/{{}}");
                add(ImageFamily::Bottlerocket, name, arm, path, &version, "latest");
            }
        }
        if k8s.as_str() < "1.33" {
            for variant in ["", "-arm64", "-gpu"] {
                let name = format!("amazon-eks{variant}-node-{k8s}-{release}");
                let path = format!("eks/optimized-ami/{k8s}/amazon-linux-2{variant}/{{}}");
                add(ImageFamily::Al2, name.clone(), variant == "-arm64", path, &name, "recommended");
            }
        }
        for (year, build) in [(2019, "10.0.17763"), (2022, "10.0.20348"), (2025, "10.0.26100")] {
            let name_prefix = format!("Windows_Server-{year}-English-Core-EKS_Optimized-{k8s}");
            let name = format!("{name_prefix}-{release}");
            add(
                ImageFamily::Windows { build },
                name.clone(),
                false,
                "ami-windows-latest/{}".into(),
                &name,
                &name_prefix,
            );
        }
    }

    pub(super) fn get_parameter(&self, request: &Request) -> ApiResult {
        let name = as_str(&request.input["Name"]);
        let account = if name.starts_with("/aws/") { "" } else { ACCOUNT };
        let arn = format!("arn:aws:ssm:{}:{account}:parameter/{}", self.region.name, name.trim_start_matches('/'));
        self.authorize(AccessRequest::from_request(request, &arn))?;
        let published =
            || self.list_images().into_iter().find(|entry| entry.parameters.iter().any(|parameter| parameter == name));
        match self.world.parameters.get(name).cloned().or_else(|| Some(published()?.id)) {
            Some(value) => {
                Ok(json!({"Parameter": {"Name": name, "ARN": arn, "Type": "String", "Value": value, "Version": 1}}))
            }
            None => build_error("ParameterNotFound", format!("Parameter {name} not found.")),
        }
    }

    pub(super) fn describe_images(&self, request: &Request) -> ApiResult {
        let (images, ids, owners) =
            (self.list_images(), &request.input["ImageId"], to_strings(&request.input["Owner"]));
        ensure_all_exist(ids, "InvalidAMIID.NotFound", |id| images.iter().any(|entry| entry.id == id))?;
        let filters =
            Filters::from_request(request, &["image-id", "name", "state", "architecture"])?.with_list("image-id", ids);
        paginate(request, "imagesSet", 5..=1000, &images, |ImageEntry { id, image, family, .. }| {
            let (alias, account) = match image.owner.as_deref() {
                None | Some("self" | ACCOUNT) => ("self", ACCOUNT),
                Some("amazon") => ("amazon", AMAZON_ACCOUNT),
                Some(account) => (account, account),
            };
            let arch = if image.arm { "arm64" } else { "x86_64" };
            let attributes =
                [("image-id", id.as_str()), ("name", &image.name), ("state", "available"), ("architecture", arch)];
            let hidden = image.deprecated.is_some_and(|since| since < Timestamp::now())
                && request.input["IncludeDeprecated"] != "true"
                && alias != "self"
                && ids.is_null();
            let owned = owners.is_empty() || owners.contains(&alias) || owners.contains(&account);
            let is_allowed = !matches_any(&self.world.hidden_images, &image.name);
            (owned && is_allowed && !hidden && filters.matches(&attributes, &image.tags)).then(|| {
                let windows = matches!(family, Some(ImageFamily::Windows { .. }));
                json!({"imageId": id, "name": image.name, "imageState": "available", "architecture": arch,
                    "imageOwnerId": account, "imageOwnerAlias": (alias == "amazon").then_some(alias),
                    "creationDate": format!("{:.3}", image.created),
                    "deprecationTime": image.deprecated.map(|since| format!("{since:.3}")),
                    "platform": windows.then_some("windows"), "rootDeviceType": "ebs", "virtualizationType": "hvm",
                    "rootDeviceName": if windows { "/dev/sda1" } else { "/dev/xvda" }, "tagSet": to_tag_set(&image.tags)})
            })
        })
    }
}
