//! Auto Scaling groups and EKS managed node groups. Where AWS's behaviour is undocumented, the worst case is simulated.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::CloudState;
use super::instances::{Instance, InstanceState};
use super::policy::{AccessRequest, format_role_arn};
use super::templates::LaunchTemplate;
use super::wire::{ApiError, ApiResult, Request, build_error, parse_number, to_strings};
use crate::sandbox::CLUSTER;
use crate::sandbox::rest::{as_array, as_str};
use crate::sandbox::world::{ACCOUNT, AutoScalingGroup, NODE_ROLE, Tags, build_tags};

const IMAGE: &str = "ami-00000000000000000";
const PROFILE: &str = "KarpenterNodeInstanceProfile-sandbox";
const DISK_GIB: u32 = 20;

/// The scaling state of one Auto Scaling group.
#[derive(Default)]
pub struct ScalingActivity {
    deadline: Option<Instant>,
    /// The time and message of each failed launch.
    failures: Vec<(Timestamp, String)>,
    /// The capacity that each client token of LaunchInstances has asked for.
    launch_tokens: HashMap<String, i64>,
}

impl AutoScalingGroup {
    fn collect_tags(&self, name: &str) -> Tags {
        let (enabled, cluster_tag) =
            ("k8s.io/cluster-autoscaler/enabled", format!("k8s.io/cluster-autoscaler/{CLUSTER}"));
        let eks_tags = build_tags([
            ("eks:cluster-name", CLUSTER),
            ("eks:nodegroup-name", name),
            (enabled, "true"),
            (&cluster_tag, "owned"),
        ]);
        eks_tags.into_iter().filter(|_| self.managed.is_some()).chain(self.tags.clone()).collect()
    }

    fn get_capacity_type(&self) -> &str {
        if self.spot { "SPOT" } else { "ON_DEMAND" }
    }

    fn render_user_data(&self, name: &str) -> String {
        let eks_labels = build_tags([
            ("eks.amazonaws.com/nodegroup", name),
            ("eks.amazonaws.com/capacityType", self.get_capacity_type()),
        ]);
        let labels = eks_labels.iter().filter(|_| self.managed.is_some()).chain(&self.labels);
        let labels = Vec::from_iter(labels.map(|(key, value)| format!("{key}={value}"))).join(",");
        let flags = format!("--node-labels={labels} --register-with-taints={}", self.taints.join(","));
        format!("#!/bin/bash\n/etc/eks/bootstrap.sh {CLUSTER} --kubelet-extra-args '{flags}'\n")
    }
}

impl CloudState {
    pub(super) fn handle_auto_scaling_call(&mut self, request: &Request) -> ApiResult {
        if request.action.starts_with("Describe") {
            self.authorize(AccessRequest::from_request(request, "*"))?;
        }
        let name = as_str(&request.input["AutoScalingGroupName"]);
        match request.action.as_str() {
            "DescribeAutoScalingGroups" => Ok(self.describe_auto_scaling_groups(request)),
            "DescribeLaunchConfigurations" => {
                let output = to_strings(&request.input["LaunchConfigurationNames"]).into_iter().filter_map(|name| {
                    let group = self.world.groups.get(name)?;
                    Some(json!({"LaunchConfigurationName": name, "InstanceType": group.instance_types.first(), "ImageId": IMAGE,
                        "SpotPrice": group.spot.then_some("1"), "IamInstanceProfile": PROFILE,
                        "SecurityGroups": Vec::from_iter(self.world.security_groups.keys()),
                        "UserData": BASE64_STANDARD.encode(group.render_user_data(name)),
                        "BlockDeviceMappings": [{"DeviceName": "/dev/xvda", "Ebs": {"VolumeSize": DISK_GIB}}]}))
                });
                Ok(json!({"LaunchConfigurations": Value::from_iter(output)}))
            }
            "DescribeScalingActivities" => {
                let failures =
                    self.activities.get(name).into_iter().flat_map(|activity| activity.failures.iter().rev());
                let output = failures.take(20).map(|(start_time, message)| {
                    json!({"AutoScalingGroupName": name, "StartTime": start_time, "StatusCode": "Failed", "StatusMessage": message})
                });
                Ok(json!({"Activities": Value::from_iter(output)}))
            }
            "LaunchInstances" => self.launch_instances(request, name),
            "SetDesiredCapacity" => {
                let desired = parse_number(&request.input["DesiredCapacity"]).unwrap_or(-1.0);
                self.resize_group(request, name, |_| desired as i64).map(|()| json!({}))
            }
            "TerminateInstanceInAutoScalingGroup" => {
                let id = as_str(&request.input["InstanceId"]);
                let group_name = self
                    .list_live_instances()
                    .find(|instance| instance.id == id)
                    .and_then(|instance| instance.group.clone());
                let Some(name) = group_name else { return build_error("ValidationError", "Instance Id not found") };
                let decrement = i64::from(request.input["ShouldDecrementDesiredCapacity"] == "true");
                self.resize_group(request, &name, |desired| desired - decrement)?;
                self.shut_down_instance(id);
                Ok(json!({"Activity": {"AutoScalingGroupName": name, "StatusCode": "InProgress", "Description": id}}))
            }
            _ => self.reject_unsimulated(request),
        }
    }

    /// The real action also waits for the instances. Here they launch as after any other change of the desired
    /// capacity.
    fn launch_instances(&mut self, request: &Request, name: &str) -> ApiResult {
        let (input, token) = (&request.input, as_str(&request.input["ClientToken"]));
        let count = parse_number(&input["RequestedCapacity"]).unwrap_or_default() as i64;
        let is_supported = |group: &AutoScalingGroup| {
            !group.launch_configuration && (group.zones.len() == 1 || !input["AvailabilityZones"].is_null())
        };
        if !self.world.groups.get(name).is_some_and(is_supported) || !(1..=100).contains(&count) {
            return build_error(
                "ValidationError",
                "A launch needs a launch template, a zone, and a capacity from 1 to 100.",
            );
        }
        match self.activities.entry(name.into()).or_default().launch_tokens.get(token) {
            Some(first_count) if *first_count != count => {
                return build_error("IdempotentParameterMismatch", "The token was used with other parameters.");
            }
            Some(_) => {}
            None => self.resize_group(request, name, |desired| desired + count)?,
        }
        self.activities.entry(name.into()).or_default().launch_tokens.insert(token.into(), count);
        Ok(json!({"AutoScalingGroupName": name, "ClientToken": token}))
    }

    fn resize_group(
        &mut self,
        request: &Request,
        name: &str,
        compute_size: impl Fn(i64) -> i64,
    ) -> Result<(), ApiError> {
        let Some(group) = self.world.groups.get(name) else {
            return build_error("ValidationError", format!("Group {name} not found"));
        };
        let arn = format!(
            "arn:aws:autoscaling:{}:{ACCOUNT}:autoScalingGroup:0:autoScalingGroupName/{name}",
            self.region.name
        );
        self.authorize(AccessRequest::from_request(request, arn).with_resource_tags(&group.collect_tags(name)))?;
        let desired = usize::try_from(compute_size(group.desired as i64))
            .ok()
            .filter(|size| (group.min..=group.max).contains(size));
        let Some(desired) = desired else {
            return build_error("ValidationError", "The desired capacity is outside the group's bounds");
        };
        self.world.groups.entry(name.into()).and_modify(|group| group.desired = desired);
        Ok(())
    }

    fn describe_auto_scaling_groups(&self, request: &Request) -> Value {
        let names = to_strings(&request.input["AutoScalingGroupNames"]);
        let is_selected = |(name, group): &(&String, &AutoScalingGroup)| {
            let tags = group.collect_tags(name);
            let matches_filter = |filter: &Value| {
                let values = to_strings(&filter["Values"]);
                match as_str(&filter["Name"]).strip_prefix("tag:") {
                    Some(key) => tags.get(key).is_some_and(|value| values.contains(&value.as_str())),
                    None => values.iter().any(|key| tags.contains_key(*key)),
                }
            };
            (names.is_empty() || names.contains(&name.as_str()))
                && as_array(&request.input["Filters"]).iter().all(matches_filter)
        };
        let output = self.world.groups.iter().filter(is_selected).map(|(name, group)| self.format_group(name, group));
        json!({"AutoScalingGroups": Value::from_iter(output)})
    }

    fn format_group(&self, name: &str, group: &AutoScalingGroup) -> Value {
        let instances = self.list_live_instances().filter(|instance| instance.group.as_deref() == Some(name)).map(|instance| {
            let state = match instance.state {
                InstanceState::Pending => "Pending",
                InstanceState::Running | InstanceState::Stopped => "InService",
                InstanceState::ShuttingDown | InstanceState::Terminated => "Terminating",
            };
            json!({"InstanceId": instance.id, "InstanceType": instance.instance_type, "AvailabilityZone": instance.zone,
                "LifecycleState": state, "HealthStatus": "Healthy"})
        });
        let subnets = self.world.subnets.iter().filter(|(_, subnet)| group.zones.contains(&subnet.zone));
        let tags = group.collect_tags(name).into_iter().map(|(key, value)| json!({"Key": key, "Value": value}));
        let mut output = json!({"AutoScalingGroupName": name, "MinSize": group.min, "MaxSize": group.max,
            "DesiredCapacity": group.desired, "AvailabilityZones": group.zones, "Tags": Value::from_iter(tags),
            "VPCZoneIdentifier": Vec::from_iter(subnets.map(|(id, _)| id.as_str())).join(","),
            "Instances": Value::from_iter(instances)});
        let template = json!({"LaunchTemplateName": name, "Version": "1"});
        if group.launch_configuration {
            output["LaunchConfigurationName"] = name.into();
        } else if group.instance_types.len() > 1 {
            let overrides = Value::from_iter(group.instance_types.iter().map(|name| json!({"InstanceType": name})));
            output["MixedInstancesPolicy"] = json!({"LaunchTemplate": {"LaunchTemplateSpecification": template, "Overrides": overrides},
                "InstancesDistribution": {"OnDemandPercentageAboveBaseCapacity": if group.spot { 0 } else { 100 }}});
        } else {
            output["LaunchTemplate"] = template;
        }
        output
    }

    /// Only the templates of groups have versions.
    pub(super) fn describe_launch_template_versions(&self, request: &Request) -> ApiResult {
        let name = as_str(&request.input["LaunchTemplateName"]);
        let Some(group) = self.world.groups.get(name) else {
            return build_error("InvalidLaunchTemplateName.NotFoundException", name);
        };
        let data = json!({"instanceType": group.instance_types.first(), "imageId": IMAGE, "iamInstanceProfile": {"name": PROFILE},
            "instanceMarketOptions": group.spot.then(|| json!({"marketType": "spot"})),
            "securityGroupIdSet": Vec::from_iter(self.world.security_groups.keys()),
            "userData": BASE64_STANDARD.encode(group.render_user_data(name)),
            "blockDeviceMappingSet": [{"deviceName": "/dev/xvda", "ebs": {"volumeSize": DISK_GIB, "volumeType": "gp3"}}]});
        Ok(
            json!({"launchTemplateVersionSet": [{"launchTemplateName": name, "versionNumber": 1, "launchTemplateData": data}]}),
        )
    }

    pub(super) fn describe_nodegroup(&self, request: &Request) -> ApiResult {
        let name = as_str(&request.input["name"]);
        self.authorize(AccessRequest::from_request(
            request,
            format!("arn:aws:eks:{}:{ACCOUNT}:nodegroup/{CLUSTER}/{name}/0", self.region.name),
        ))?;
        let managed = self.world.groups.get(name).filter(|group| group.managed.is_some());
        let Some(group) = managed else {
            return build_error("ResourceNotFoundException", format!("No node group found for name: {name}."));
        };
        let taints = group.taints.iter().map(|spec| crate::sandbox::kubelet::parse_taint(spec)).map(|mut taint| {
            taint["effect"] =
                as_str(&taint["effect"]).replace("No", "No_").replace("Prefer", "Prefer_").to_uppercase().into();
            taint
        });
        Ok(json!({"nodegroup": {"nodegroupName": name, "clusterName": CLUSTER, "status": group.managed,
            "capacityType": group.get_capacity_type(), "instanceTypes": group.instance_types, "amiType": "AL2023_x86_64_STANDARD",
            "nodeRole": format_role_arn(NODE_ROLE), "labels": group.labels, "taints": Value::from_iter(taints)}}))
    }

    /// Scales each group to its desired capacity. Scaling in terminates the oldest instances without draining them.
    pub(super) fn reconcile_groups(&mut self, now: Instant) {
        for name in Vec::from_iter(self.world.groups.keys().cloned()) {
            let instances = self
                .instances
                .values()
                .filter(|instance| instance.ended.is_none() && instance.group.as_ref() == Some(&name));
            let (instances, desired) =
                (Vec::from_iter(instances.map(|instance| instance.id.clone())), self.world.groups[&name].desired);
            let deadline = &mut self.activities.entry(name.clone()).or_default().deadline;
            *deadline = (instances.len() != desired).then(|| deadline.unwrap_or(now + self.world.group_seconds.0));
            if deadline.take_if(|deadline| *deadline <= now).is_none() {
                continue;
            }
            instances
                .iter()
                .take(instances.len().saturating_sub(desired))
                .for_each(|instance_id| self.shut_down_instance(instance_id));
            if let Err(failure) =
                (instances.len()..desired).try_for_each(|size| self.launch_group_instance(&name, size))
            {
                let message = format!("{} Launching EC2 instance failed.", failure.message);
                self.activities.entry(name).or_default().failures.push((Timestamp::now(), message));
            }
        }
    }

    fn launch_group_instance(&mut self, name: &str, size: usize) -> Result<(), ApiError> {
        let group = &self.world.groups[name];
        let hardware = fastrand::choice(&group.instance_types).and_then(|name| self.region.find_instance_type(name));
        let zone = group.zones.iter().cycle().nth(size);
        let subnet = self.world.subnets.iter().find(|(_, subnet)| Some(&subnet.zone) == zone);
        let Some((hardware, (id, subnet))) = hardware.zip(subnet) else {
            return build_error("ValidationError", "No such type or zone.");
        };
        let instance = Instance {
            capacity_type: if group.spot { "spot" } else { "on-demand" }.into(),
            price: hardware.get_price(&subnet.zone, group.spot).unwrap_or_default(),
            zone: subnet.zone.clone(),
            subnet: id.clone(),
            image: IMAGE.into(),
            template: Arc::new(LaunchTemplate { user_data: group.render_user_data(name), ..LaunchTemplate::default() }),
            launched: Timestamp::now(),
            group: Some(name.into()),
            hardware: hardware.clone(),
            ..Instance::default()
        };
        self.check_capacity(&instance)?;
        self.start_instance(instance, None, "");
        Ok(())
    }
}
