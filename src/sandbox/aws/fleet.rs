//! CreateFleet of type `instant`: one attempt, in the highest-ranked pool that has capacity.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::images::ImageEntry;
use super::instances::Instance;
use super::templates::LaunchTemplate;
use super::wire::{
    ApiError, ApiResult, Request, build_error, get_resource_tags, parse_number, to_strings, validate_tags,
};
use super::{CloudState, compute_hash};
use crate::sandbox::kubelet::ImageFamily;
use crate::sandbox::rest::{as_array, as_str};
use crate::sandbox::world::{Tags, matches_any, matches_pattern};

const MAX_REQUEST_BYTES: usize = 145_000;
/// The root snapshot size of the NVIDIA image since Bottlerocket 1.66.
const BOTTLEROCKET_NVIDIA_ROOT_GIB: f64 = 6.0;
const MAX_SPREAD_INSTANCES_PER_ZONE: usize = 7;

/// One override of one template.
struct LaunchOption<'a> {
    template: Arc<LaunchTemplate>,
    overrides: &'a Value,
    instance_type: &'a str,
    zone: String,
    price: f64,
}

impl LaunchOption<'_> {
    fn get_image_id(&self) -> &str {
        self.overrides["ImageId"].as_str().unwrap_or(as_str(&self.template.data["ImageId"]))
    }

    fn to_json(&self) -> Value {
        json!({
            "launchTemplateSpecification":
                {"launchTemplateId": self.template.id, "launchTemplateName": self.template.name, "version": "1"},
            "overrides": {"instanceType": self.instance_type, "subnetId": self.overrides["SubnetId"],
                "availabilityZone": self.zone, "imageId": self.overrides["ImageId"], "priority": self.overrides["Priority"]}})
    }
}

impl CloudState {
    pub(super) fn create_fleet(&mut self, request: &Request) -> ApiResult {
        let (input, token) = (&request.input, as_str(&request.input["ClientToken"]));
        if request.size > MAX_REQUEST_BYTES {
            return build_error("InvalidInput", "The payload for the body of the request is too large.");
        }
        if input["Type"] != "instant" || token.len() > 64 {
            return build_error(
                "InvalidParameterValue",
                "Type must be instant, and ClientToken at most 64 characters.",
            );
        }
        let request_hash = compute_hash(&input.to_string());
        match self.fleets.get(token).filter(|_| !request.is_dry_run()) {
            Some((stored_hash, reply)) if *stored_hash == request_hash => return Ok(reply.clone()),
            Some(_) => {
                return build_error("IdempotentParameterMismatch", "The client token was used with other parameters.");
            }
            None => {}
        }
        let target = &input["TargetCapacitySpecification"];
        let spot = target["DefaultTargetCapacityType"] == "spot";
        let mut options = self.list_launch_options(request, spot)?;
        request.stop_if_dry_run()?;

        let strategy = as_str(&input[if spot { "SpotOptions" } else { "OnDemandOptions" }]["AllocationStrategy"]);
        let rank = |option: &LaunchOption| match strategy {
            _ if spot && self.world.dearest_spot => -option.price,
            "prioritized" | "capacity-optimized-prioritized" => {
                parse_number(&option.overrides["Priority"]).unwrap_or(f64::MAX)
            }
            _ => option.price,
        };
        // EC2 guarantees no order among options of equal rank.
        fastrand::shuffle(&mut options);
        options.sort_by(|a, b| rank(a).total_cmp(&rank(b)));

        let mut remaining = parse_number(&target["TotalTargetCapacity"]).unwrap_or_default().min(10_000.0) as usize;
        let (lifecycle, images) = (if spot { "spot" } else { "on-demand" }, self.list_images());
        let (mut launched, mut errors) = (Vec::new(), Vec::new());
        for option in &options {
            let mut ids = Vec::new();
            while ids.len() < remaining {
                match self.launch_instance(request, option, lifecycle, &images) {
                    Ok(id) => ids.push(id),
                    Err(ApiError { code, message }) => {
                        errors.push(json!({"errorCode": code, "errorMessage": message, "lifecycle": lifecycle,
                            "launchTemplateAndOverrides": option.to_json()}));
                        break;
                    }
                }
            }
            remaining -= ids.len();
            if !ids.is_empty() {
                launched.push(json!({"instanceIds": ids, "instanceType": option.instance_type, "lifecycle": lifecycle,
                    "launchTemplateAndOverrides": option.to_json()}));
            }
        }
        let reply = json!({"fleetId": self.generate_id("fleet"), "fleetInstanceSet": launched, "errorSet": errors});
        if !token.is_empty() {
            self.fleets.insert(token.into(), (request_hash, reply.clone()));
        }
        Ok(reply)
    }

    /// Simulates RunInstances only as the dry run with which a controller validates its permissions and parameters.
    pub(super) fn dry_run_instances(&self, request: &Request) -> ApiResult {
        let input = &request.input;
        let template = match &input["LaunchTemplate"] {
            Value::Null => Arc::new(LaunchTemplate { data: input.clone(), ..LaunchTemplate::default() }),
            reference => self.find_launch_template(reference)?,
        };
        if !template.id.is_empty() {
            self.authorize_template(request, &template)?;
        }
        self.authorize_launch(request, &template, &["instance", "volume", "network-interface"])?;
        let (image_id, instance_type) = (as_str(&template.data["ImageId"]), as_str(&input["InstanceType"]));
        self.validate_launch(&template.data, image_id, instance_type, false, &self.list_images())?;
        request.stop_if_dry_run().map(|()| Value::Null)
    }

    /// Validates the parameters that EC2 checks before it looks for capacity, and returns the image.
    fn validate_launch<'a>(
        &self,
        data: &Value,
        image_id: &str,
        instance_type: &str,
        is_spot: bool,
        images: &'a [ImageEntry],
    ) -> Result<&'a ImageEntry, ApiError> {
        let allowed_types = &self.world.allowed_instance_types;
        if !allowed_types.is_empty() && !matches_any(allowed_types, instance_type) {
            let message =
                "You are not authorized to perform: ec2:RunInstances with an explicit deny in a service control policy";
            return build_error("UnauthorizedOperation", message);
        }
        if !is_spot && !get_resource_tags(data, "spot-instances-request").is_empty() {
            let message = "Tag specification resource type spot-instances-request needs a spot request.";
            return build_error("InvalidParameterValue", message);
        }
        let has_both =
            |interface: &Value| ["Ipv6AddressCount", "Ipv6PrefixCount"].iter().all(|key| !interface[key].is_null());
        if as_array(&data["NetworkInterface"]).iter().any(has_both) {
            let message =
                "You can specify one and only one of ipv6AddressCount or ipv6PrefixCount in interfaces to create.";
            return build_error("InvalidParameterValue", message);
        }
        let Some(entry) = images.iter().find(|entry| entry.id == image_id) else {
            return build_error("InvalidAMIID.NotFound", format!("The image id '[{image_id}]' does not exist"));
        };
        if self
            .region
            .find_instance_type(instance_type)
            .is_some_and(|hardware| entry.image.arm != (hardware.arch == "arm64"))
        {
            let message = "The architecture of the instance type does not match that of the AMI.";
            return build_error("InvalidParameterValue", message);
        }
        let root = as_array(&data["BlockDeviceMapping"]).iter().find(|disk| disk["DeviceName"] == "/dev/xvda");
        let root_gib = root.and_then(|disk| parse_number(&disk["Ebs"]["VolumeSize"]));
        let is_bottlerocket_nvidia =
            entry.family == Some(ImageFamily::Bottlerocket) && entry.image.name.contains("-nvidia");
        if is_bottlerocket_nvidia && root_gib.is_some_and(|size| size < BOTTLEROCKET_NVIDIA_ROOT_GIB) {
            return build_error("InvalidBlockDeviceMapping", "The volume /dev/xvda is smaller than its snapshot.");
        }
        if let Some(id) = get_security_groups(data).into_iter().find(|id| !self.world.security_groups.contains_key(*id))
        {
            return build_error("InvalidGroup.NotFound", format!("The security group '{id}' does not exist"));
        }
        self.resolve_role(data).map(|_| entry)
    }

    fn list_launch_options<'a>(&self, request: &'a Request, spot: bool) -> Result<Vec<LaunchOption<'a>>, ApiError> {
        let configs = as_array(&request.input["LaunchTemplateConfigs"]);
        if !(1..=50).contains(&configs.len()) {
            return build_error("InvalidParameterValue", "A fleet has from 1 to 50 launch template configurations.");
        }
        let resource_types = ["fleet", "instance", "volume", "network-interface", "spot-instances-request"];
        let (mut options, mut pools) = (Vec::new(), HashSet::new());
        for config in configs {
            let template = self.find_launch_template(&config["LaunchTemplateSpecification"])?;
            self.authorize_template(request, &template)?;
            self.authorize_launch(request, &template, &resource_types[..if spot { 5 } else { 4 }])?;
            for overrides in as_array(&config["Overrides"]) {
                let (instance_type, subnet) = (as_str(&overrides["InstanceType"]), as_str(&overrides["SubnetId"]));
                let Some(zone) = self.world.subnets.get(subnet).map(|subnet| subnet.zone.clone()) else {
                    return build_error("InvalidSubnetID.NotFound", format!("The subnet ID '{subnet}' does not exist"));
                };
                if !pools.insert((instance_type, zone.clone())) {
                    return build_error(
                        "InvalidFleetConfig",
                        "The fleet configuration contains duplicate instance pools.",
                    );
                }
                let price =
                    self.region.find_instance_type(instance_type).and_then(|hardware| hardware.get_price(&zone, spot));
                let price = price.unwrap_or(f64::INFINITY);
                options.push(LaunchOption { template: template.clone(), overrides, instance_type, zone, price });
            }
        }
        Ok(options)
    }

    fn authorize_launch(
        &self,
        request: &Request,
        template: &LaunchTemplate,
        resource_types: &[&str],
    ) -> Result<(), ApiError> {
        for resource_type in resource_types {
            let tags = collect_launch_tags(request, template, resource_type);
            self.authorize_creation(request, resource_type, &tags)?;
            validate_tags(&tags)?;
        }
        let role = get_profile_name(&template.data).and_then(|name| self.profiles.get(name)?.role.as_deref());
        let result = role.map_or(Ok(()), |role| self.authorize_pass_role(role));
        result.map_err(|failure| ApiError::new("UnauthorizedOperation", failure.message))
    }

    fn launch_instance(
        &mut self,
        request: &Request,
        option: &LaunchOption,
        lifecycle: &str,
        images: &[ImageEntry],
    ) -> Result<String, ApiError> {
        let LaunchOption { template, instance_type, zone, .. } = option;
        let Some(hardware) =
            self.region.find_instance_type(instance_type).filter(|_| option.price.is_finite()).cloned()
        else {
            return build_error("Unsupported", format!("{instance_type} is not supported in {zone}."));
        };
        let entry =
            self.validate_launch(&template.data, option.get_image_id(), instance_type, lifecycle == "spot", images)?;
        let can_join = self.resolve_role(&template.data)?.is_some_and(|role| self.world.roles.get(role) == Some(&true));
        let reservation = self.resolve_reservation(option, lifecycle)?;
        let (placement_group, partition) = self.resolve_placement(option)?.unzip();
        let instance = Instance {
            capacity_type: if reservation.is_some() { "reserved" } else { lifecycle }.into(),
            price: option.price,
            zone: zone.clone(),
            subnet: as_str(&option.overrides["SubnetId"]).into(),
            image: entry.id.clone(),
            tags: collect_launch_tags(request, template, "instance"),
            template: template.clone(),
            client_token: as_str(&request.input["ClientToken"]).into(),
            launched: Timestamp::now(),
            problem: (!can_join).then(|| "its role has no access entry".into()),
            partition: partition.flatten(),
            reservation,
            placement_group,
            hardware,
            ..Instance::default()
        };
        self.check_capacity(&instance)?;
        if !self.world.unthrottled {
            self.buckets.admit_launch(Instant::now())?;
        }
        Ok(self.start_instance(instance, entry.family, &entry.image.name))
    }

    fn resolve_role(&self, data: &Value) -> Result<Option<&str>, ApiError> {
        let Some(name) = get_profile_name(data) else { return Ok(None) };
        match self
            .profiles
            .get(name)
            .filter(|profile| profile.created + self.world.profile_seconds.0 <= Timestamp::now())
        {
            Some(profile) => Ok(profile.role.as_deref()),
            None => build_error(
                "InvalidParameterValue",
                format!(
                    "Value ({name}) for parameter iamInstanceProfile.name is invalid. Invalid IAM Instance Profile name"
                ),
            ),
        }
    }

    /// Returns the ID of the reservation that `option` targets, or of an open reservation that it matches.
    fn resolve_reservation(&self, option: &LaunchOption, lifecycle: &str) -> Result<Option<String>, ApiError> {
        let spec = &option.template.data["CapacityReservationSpecification"];
        let mut usable = self.world.reservations.iter().filter(|(id, reservation)| {
            reservation.instance_type == option.instance_type
                && reservation.zone == option.zone
                && self.count_free_reserved(id) > 0
        });
        match spec["CapacityReservationTarget"]["CapacityReservationId"].as_str() {
            Some(target) if usable.any(|(id, _)| id == target) => Ok(Some(target.into())),
            Some(target) => build_error(
                "ReservationCapacityExceeded",
                format!("The reservation {target} has no capacity for this request."),
            ),
            None if lifecycle == "spot" || spec["CapacityReservationPreference"] == "none" => Ok(None),
            None => Ok(usable.find(|(_, reservation)| reservation.open).map(|(id, _)| id.clone())),
        }
    }

    /// Returns the placement group ID and the partition number for `option`.
    fn resolve_placement(&self, option: &LaunchOption) -> Result<Option<(String, Option<u64>)>, ApiError> {
        let placements = [&option.overrides["Placement"], &option.template.data["Placement"]];
        let field = |name: &str| placements.iter().find_map(|placement| placement[name].as_str());
        let Some(id_or_name) = field("GroupId").or(field("GroupName")) else { return Ok(None) };
        let Some((id, group)) =
            self.world.placement_groups.iter().find(|(id, group)| *id == id_or_name || group.name == id_or_name)
        else {
            return build_error(
                "InvalidPlacementGroup.Unknown",
                format!("The placement group '{id_or_name}' is unknown."),
            );
        };
        let members = self.list_live_instances().filter(|instance| instance.placement_group.as_ref() == Some(id));
        let (in_zone, in_other_zones): (Vec<_>, Vec<_>) = members.partition(|instance| instance.zone == option.zone);
        match group.strategy.as_str() {
            "spread" if in_zone.len() >= MAX_SPREAD_INSTANCES_PER_ZONE => build_error(
                "InsufficientInstanceCapacity",
                "You've reached the limit of instances in this spread placement group. A spread placement group can \
                 have up to seven instances per Availability Zone.",
            ),
            "cluster" if !in_other_zones.is_empty() => {
                build_error("InvalidParameterValue", "A cluster placement group lies in one zone.")
            }
            _ => {
                let requested_partition = field("PartitionNumber").and_then(|number| number.parse().ok());
                let partition = group
                    .partitions
                    .map(|count| requested_partition.unwrap_or(in_zone.len() as u64 % count.max(1) + 1));
                Ok(Some((id.clone(), partition)))
            }
        }
    }

    pub(super) fn check_capacity(&self, new: &Instance) -> Result<(), ApiError> {
        let Instance { hardware, zone, capacity_type, subnet, .. } = new;
        let (quota, code) = match capacity_type.as_str() {
            "spot" if self.world.spot_role_missing => {
                let message = "The provided credentials do not have permission to create the service-linked role for EC2 Spot Instances.";
                return build_error("AuthFailure.ServiceLinkedRoleCreationNotPermitted", message);
            }
            "spot" => (self.world.spot_vcpu_quota, "MaxSpotInstanceCountExceeded"),
            "on-demand" => (self.world.on_demand_vcpu_quota, "VcpuLimitExceeded"),
            _ => (None, ""),
        };
        let used = || {
            self.list_live_instances()
                .filter(|other| other.capacity_type == *capacity_type)
                .map(|other| other.hardware.vcpus)
        };
        if let Some(quota) = quota.filter(|quota| used().sum::<u64>() + hardware.vcpus > *quota) {
            return build_error(
                code,
                format!("You have requested more vCPU capacity than your current vCPU limit of {quota} allows."),
            );
        }
        let is_match = |pattern: &Option<String>, name: &str| {
            pattern.as_ref().is_none_or(|pattern| matches_pattern(pattern, name))
        };
        let exhausted_pool = self.world.no_capacity.iter().find(|pool| {
            is_match(&pool.instance_type, &hardware.name)
                && is_match(&pool.zone, zone)
                && is_match(&pool.capacity_type, capacity_type)
        });
        if let Some(pool) = exhausted_pool {
            let message = format!("We currently do not have sufficient {} capacity in {zone}.", hardware.name);
            return build_error(pool.code.as_deref().unwrap_or("InsufficientInstanceCapacity"), message);
        }
        if self.count_free_addresses(subnet) < hardware.ipv4_per_eni {
            return build_error(
                "InsufficientFreeAddressesInSubnet",
                format!("There are not enough free addresses in subnet '{subnet}'."),
            );
        }
        Ok(())
    }
}

fn collect_launch_tags(request: &Request, template: &LaunchTemplate, resource_type: &str) -> Tags {
    [&template.data, &request.input].into_iter().flat_map(|source| get_resource_tags(source, resource_type)).collect()
}

pub fn get_security_groups(data: &Value) -> Vec<&str> {
    [to_strings(&data["SecurityGroupId"]), to_strings(&data["NetworkInterface"][0]["SecurityGroupId"])].concat()
}

pub fn get_profile_name(data: &Value) -> Option<&str> {
    let profile = &data["IamInstanceProfile"];
    profile["Name"].as_str().or_else(|| profile["Arn"].as_str()?.rsplit('/').next())
}
