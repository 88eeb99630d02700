//! What a group launches, from its launch template or configuration, its tags, and EKS.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aws_sdk_autoscaling::types::{AutoScalingGroup, LaunchTemplateSpecification};
use aws_sdk_eks::types::{CapacityTypes, Nodegroup, NodegroupStatus};
use base64::prelude::{BASE64_STANDARD, Engine};
use tracing::warn;

use crate::api::Labels;
use crate::api::ec2_node_class::{BlockDeviceMapping, Ebs};
use crate::aws::{Account, Error, lock_mutex};
use crate::catalog::{LaunchSettings, NodeGroup};

pub const NODEGROUP_NAME_TAG: &str = "eks:nodegroup-name";
const CLUSTER_NAME_TAG: &str = "eks:cluster-name";

/// Keyed by group name.
#[derive(Default)]
pub struct GroupCache {
    launches: ResultCache<LaunchDetails>,
    managed: ResultCache<Nodegroup>,
}

type ResultCache<T> = Mutex<HashMap<String, (Instant, Result<T, Error>)>>;

#[derive(Clone, Default)]
struct LaunchDetails {
    instance_type: Option<String>,
    min_cpu_and_memory: Option<(i64, i64)>,
    is_spot: bool,
    settings: LaunchSettings,
}

/// Caches the result of `read` for `max_age`. If `read` fails, returns the last successful result. If there is none, a
/// permanent error is cached too.
async fn read_cached<T: Clone>(
    cache: &ResultCache<T>,
    group: &str,
    max_age: Duration,
    read: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let last = lock_mutex(cache).get(group).cloned();
    if let Some((read_at, outcome)) = &last
        && read_at.elapsed() < max_age
        && !outcome.as_ref().is_err_and(Error::is_transient)
    {
        return outcome.clone();
    }
    let outcome = read.await.inspect_err(|error| warn!(group, "{error}"));
    let outcome = outcome.or_else(|error| last.and_then(|(_, outcome)| outcome.ok()).ok_or(error));
    lock_mutex(cache).insert(group.into(), (Instant::now(), outcome.clone()));
    outcome
}

impl Account {
    pub(super) async fn add_details(&self, group: &mut NodeGroup, listed: &AutoScalingGroup, max_age: Duration) {
        let launch = read_cached(&self.groups.launches, &group.name, max_age, self.fetch_launch_details(listed)).await;
        group.scale_up_error = launch.as_ref().err().map(|error| format!("what it launches cannot be read: {error}"));
        let launch = launch.unwrap_or_default();
        let subnets = listed.vpc_zone_identifier().unwrap_or_default().split_terminator(',').map(Into::into).collect();
        group.launch = LaunchSettings { subnets, ..launch.settings };

        let policy = listed.mixed_instances_policy();
        let overrides = policy.and_then(|policy| policy.launch_template()).map_or(&[][..], |mix| mix.overrides());
        let requirements = overrides.iter().find_map(|entry| entry.instance_requirements());
        let min_cpu_and_memory = requirements.and_then(|requirements| {
            Some((requirements.v_cpu_count()?.min?.into(), requirements.memory_mib()?.min?.into()))
        });
        let on_demand =
            policy.and_then(|policy| policy.instances_distribution()?.on_demand_percentage_above_base_capacity);
        let template = &mut group.template;
        template.zones = listed.availability_zones().into();
        template.instance_types = overrides.iter().filter_map(|entry| entry.instance_type.clone()).collect();
        if template.instance_types.is_empty() {
            template.instance_types.extend(launch.instance_type);
            template.min_cpu_and_memory = min_cpu_and_memory.or(launch.min_cpu_and_memory);
        }
        // A group that may launch spot instances is treated as spot, because its pods can be interrupted.
        template.is_spot = launch.is_spot || on_demand.is_some_and(|percent| percent < 100);
        if overrides.iter().any(|entry| entry.weighted_capacity().is_some_and(|weight| weight != "1"))
            || listed.desired_capacity_type().is_some_and(|unit| unit != "units")
        {
            group.scale_up_error = Some("its size is not counted in instances".into());
            (group.min, group.max) = (group.desired, group.desired);
        }

        let tags: Labels = listed
            .tags()
            .iter()
            .filter_map(|tag| Some((tag.key.clone()?, tag.value.clone().unwrap_or_default())))
            .collect();
        group.read_tags(&tags);
        if let Some((cluster, name)) = tags.get(CLUSTER_NAME_TAG).zip(tags.get(NODEGROUP_NAME_TAG)) {
            let managed =
                read_cached(&self.groups.managed, &group.name, max_age, self.describe_managed_group(cluster, name))
                    .await;
            (group.managed, group.is_updating) = (Some(name.clone()), true);
            match managed {
                Ok(managed) => add_managed_details(group, &managed),
                Err(error) if error.is_transient() => {
                    group.scale_up_error = Some(format!("its taints cannot be read: {error}"))
                }
                // As Cluster Autoscaler does, a role without this permission relies on the group's tags.
                Err(_) => group.is_updating = false,
            }
        }
    }

    async fn fetch_launch_details(&self, listed: &AutoScalingGroup) -> Result<LaunchDetails, Error> {
        let mixed = listed
            .mixed_instances_policy()
            .and_then(|policy| policy.launch_template()?.launch_template_specification());
        match mixed.or(listed.launch_template()) {
            Some(template) => self.read_launch_template(template).await,
            None => self.read_launch_configuration(listed.launch_configuration_name().unwrap_or_default()).await,
        }
    }

    async fn read_launch_template(&self, reference: &LaunchTemplateSpecification) -> Result<LaunchDetails, Error> {
        const ACTION: &str = "DescribeLaunchTemplateVersions";
        let request = self.ec2.describe_launch_template_versions().versions(reference.version().unwrap_or("$Default"));
        let request = match reference.launch_template_id() {
            Some(id) => request.launch_template_id(id),
            None => request.set_launch_template_name(reference.launch_template_name.clone()),
        };
        let response = self.caller.call_api(ACTION, || request.clone().send()).await?;
        let data = response.launch_template_versions().first().and_then(|version| version.launch_template_data());
        let data = data.ok_or(Error::incomplete(ACTION))?;
        let disks = data.block_device_mappings().iter().filter_map(|mapping| {
            let ebs = mapping.ebs()?;
            let volume = Ebs {
                encrypted: ebs.encrypted,
                kms_key_id: ebs.kms_key_id.clone(),
                snapshot_id: ebs.snapshot_id.clone(),
                delete_on_termination: ebs.delete_on_termination,
                ..build_volume(ebs.volume_size, ebs.volume_type().map(|kind| kind.as_str()), ebs.iops, ebs.throughput)
            };
            Some(build_disk(mapping.device_name()?, volume))
        });
        let interface_groups = data.network_interfaces().iter().take(1).flat_map(|interface| interface.groups());
        let (requirements, profile) = (data.instance_requirements(), data.iam_instance_profile());
        Ok(LaunchDetails {
            instance_type: data.instance_type().map(|name| name.as_str().into()),
            min_cpu_and_memory: requirements.and_then(|requirements| {
                Some((requirements.v_cpu_count()?.min?.into(), requirements.memory_mib()?.min?.into()))
            }),
            is_spot: data
                .instance_market_options()
                .and_then(|options| options.market_type())
                .is_some_and(|offering_index| offering_index.as_str() == "spot"),
            settings: LaunchSettings {
                security_groups: data.security_group_ids().iter().chain(interface_groups).cloned().collect(),
                disks: disks.collect(),
                image: data.image_id.clone(),
                instance_profile: profile.and_then(|profile| profile.name().or(profile.arn())).map(get_arn_name),
                user_data: decode_user_data(data.user_data()),
                ..LaunchSettings::default()
            },
        })
    }

    async fn read_launch_configuration(&self, name: &str) -> Result<LaunchDetails, Error> {
        const ACTION: &str = "DescribeLaunchConfigurations";
        let request = self.scaling.describe_launch_configurations().launch_configuration_names(name);
        let response = self.caller.call_api(ACTION, || request.clone().send()).await?;
        let configuration = response.launch_configurations().first().ok_or(Error::incomplete(ACTION))?;
        let disks = configuration.block_device_mappings().iter().filter_map(|mapping| {
            let ebs = mapping.ebs()?;
            let volume = Ebs {
                encrypted: ebs.encrypted,
                snapshot_id: ebs.snapshot_id.clone(),
                delete_on_termination: ebs.delete_on_termination,
                ..build_volume(ebs.volume_size, ebs.volume_type(), ebs.iops, ebs.throughput)
            };
            Some(build_disk(mapping.device_name()?, volume))
        });
        Ok(LaunchDetails {
            instance_type: configuration.instance_type.clone(),
            min_cpu_and_memory: None,
            is_spot: configuration.spot_price().is_some_and(|price| !price.is_empty()),
            settings: LaunchSettings {
                security_groups: configuration.security_groups().into(),
                disks: disks.collect(),
                image: configuration.image_id.clone(),
                instance_profile: configuration.iam_instance_profile().map(get_arn_name),
                user_data: decode_user_data(configuration.user_data()),
                ..LaunchSettings::default()
            },
        })
    }

    async fn describe_managed_group(&self, cluster: &str, name: &str) -> Result<Nodegroup, Error> {
        let request = self.eks.describe_nodegroup().cluster_name(cluster).nodegroup_name(name);
        let response = self.caller.call_api("DescribeNodegroup", || request.clone().send()).await?;
        response.nodegroup.ok_or(Error::incomplete("DescribeNodegroup"))
    }
}

fn add_managed_details(group: &mut NodeGroup, managed: &Nodegroup) {
    group.is_updating = !matches!(managed.status(), Some(NodegroupStatus::Active | NodegroupStatus::Degraded));
    group.launch.image_type = managed.ami_type().map(|kind| kind.as_str().into());
    group.launch.role = managed.node_role().map(get_arn_name);
    group.read_tags(managed.tags().into_iter().flatten());
    let template = &mut group.template;
    template.is_spot |= managed.capacity_type() == Some(&CapacityTypes::Spot);
    template.labels.extend(managed.labels.clone().unwrap_or_default());
    let eks_labels =
        [("nodegroup", managed.nodegroup_name()), ("capacityType", managed.capacity_type().map(|kind| kind.as_str()))];
    template.labels.extend(
        eks_labels.into_iter().filter_map(|(key, value)| Some((format!("eks.amazonaws.com/{key}"), value?.into()))),
    );
    if group.launch.image_type.as_ref().is_some_and(|kind| kind.starts_with("WINDOWS")) {
        template.labels.insert(crate::api::labels::OS.into(), "windows".into());
    }
    for taint in managed.taints() {
        let effect = match taint.effect().map(|effect| effect.as_str()) {
            Some("NO_EXECUTE") => "NoExecute",
            Some("PREFER_NO_SCHEDULE") => "PreferNoSchedule",
            _ => "NoSchedule",
        };
        template.set_taint(taint.key().unwrap_or_default(), taint.value().unwrap_or_default(), effect);
    }
}

fn build_volume(gibibytes: Option<i32>, kind: Option<&str>, iops: Option<i32>, throughput: Option<i32>) -> Ebs {
    Ebs {
        volume_size: gibibytes.map(|size| format!("{size}Gi")),
        volume_type: kind.map(Into::into),
        iops: iops.map(Into::into),
        throughput: throughput.map(Into::into),
        ..Ebs::default()
    }
}

fn build_disk(device: &str, ebs: Ebs) -> BlockDeviceMapping {
    BlockDeviceMapping { device_name: Some(device.into()), root_volume: None, ebs: Some(ebs) }
}

/// Returns the resource name: the part of `arn` after the last slash.
fn get_arn_name(arn: &str) -> String {
    arn.rsplit('/').next().unwrap_or(arn).into()
}

fn decode_user_data(user_data: Option<&str>) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(user_data?).ok()?).ok().filter(|text| !text.is_empty())
}
