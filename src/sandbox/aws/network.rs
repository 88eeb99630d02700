//! The EC2 actions for zones, subnets, security groups, capacity reservations and placement groups.

use std::sync::atomic::Ordering;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::CloudState;
use super::instances::Instance;
use super::listing::{Filters, NO_TAGS, ensure_all_exist, paginate};
use super::wire::{ApiResult, Request, to_tag_set};
use crate::sandbox::world::{ACCOUNT, Reservation, VPC};

impl Reservation {
    pub(super) fn is_active(&self) -> bool {
        self.end.is_none_or(|end| end > Timestamp::now())
    }
}

impl CloudState {
    pub(super) fn count_free_addresses(&self, subnet: &str) -> u64 {
        // By default the VPC CNI fills whole interfaces, and keeps a spare one attached.
        let count_addresses = |instance: &Instance| {
            let (per_interface, pod_count) =
                (instance.hardware.ipv4_per_eni, instance.pod_count.load(Ordering::Relaxed));
            let interfaces = pod_count.div_ceil(per_interface.max(2) - 1) + 1;
            if self.world.ipv6 { 1 } else { interfaces.min(instance.hardware.enis.into()) * per_interface }
        };
        let used = self.list_live_instances().filter(|instance| instance.subnet == subnet).map(count_addresses);
        self.world.subnets.get(subnet).map_or(0, |subnet| subnet.addresses.saturating_sub(used.sum()))
    }

    pub(super) fn count_free_reserved(&self, id: &str) -> u64 {
        let used = self.list_live_instances().filter(|instance| instance.reservation.as_deref() == Some(id)).count();
        let reservation = self.world.reservations.get(id).filter(|reservation| reservation.is_active());
        reservation.map_or(0, |reservation| reservation.count.saturating_sub(used as u64))
    }

    pub(super) fn describe_availability_zones(&self) -> ApiResult {
        let zones = self.region.zones.iter().map(|zone| {
            json!({"zoneName": zone.name, "zoneId": zone.id, "regionName": self.region.name,
                "zoneState": "available", "zoneType": "availability-zone"})
        });
        Ok(json!({"availabilityZoneInfo": Value::from_iter(zones)}))
    }

    pub(super) fn describe_subnets(&self, request: &Request) -> ApiResult {
        let (subnets, ids) = (&self.world.subnets, &request.input["SubnetId"]);
        ensure_all_exist(ids, "InvalidSubnetID.NotFound", |id| subnets.contains_key(id))?;
        let filters =
            Filters::from_request(request, &["subnet-id", "vpc-id", "availability-zone"])?.with_list("subnet-id", ids);
        paginate(request, "subnetSet", 5..=1000, subnets.iter().zip(1..), |((id, subnet), n)| {
            let attributes = [("subnet-id", id.as_str()), ("vpc-id", VPC), ("availability-zone", &subnet.zone)];
            filters.matches(&attributes, &subnet.tags).then(|| {
                json!({"subnetId": id, "vpcId": VPC, "state": "available", "cidrBlock": format!("10.{n}.0.0/16"),
                    "availabilityZone": subnet.zone, "availabilityZoneId": self.region.get_zone_id(&subnet.zone),
                    "availableIpAddressCount": self.count_free_addresses(id), "mapPublicIpOnLaunch": false,
                    "ownerId": ACCOUNT, "tagSet": to_tag_set(&subnet.tags)})
            })
        })
    }

    pub(super) fn describe_security_groups(&self, request: &Request) -> ApiResult {
        let (groups, ids) = (&self.world.security_groups, &request.input["GroupId"]);
        ensure_all_exist(ids, "InvalidGroup.NotFound", |id| groups.contains_key(id))?;
        let filters = Filters::from_request(request, &["group-id", "group-name", "vpc-id"])?.with_list("group-id", ids);
        paginate(request, "securityGroupInfo", 5..=1000, groups, |(id, group)| {
            filters.matches(&[("group-id", id), ("group-name", &group.name), ("vpc-id", VPC)], &group.tags).then(|| {
                json!({"groupId": id, "groupName": group.name, "vpcId": VPC, "ownerId": ACCOUNT,
                    "tagSet": to_tag_set(&group.tags)})
            })
        })
    }

    pub(super) fn describe_capacity_reservations(&self, request: &Request) -> ApiResult {
        let (reservations, ids) = (&self.world.reservations, &request.input["CapacityReservationId"]);
        ensure_all_exist(ids, "InvalidCapacityReservationId.NotFound", |id| reservations.contains_key(id))?;
        let filter_names = ["state", "owner-id", "instance-match-criteria", "instance-type", "availability-zone"];
        let filters = Filters::from_request(request, &filter_names)?.with_list("id", ids);
        paginate(request, "capacityReservationSet", 1..=1000, reservations, |(id, reservation)| {
            let Reservation { instance_type, zone, tags, .. } = reservation;
            let state = if reservation.is_active() { "active" } else { "expired" };
            let criteria = if reservation.open { "open" } else { "targeted" };
            let values = [state, ACCOUNT, criteria, instance_type, zone];
            let attributes: Vec<_> = filter_names.into_iter().zip(values).chain([("id", id.as_str())]).collect();
            filters.matches(&attributes, tags).then(|| {
                json!({"capacityReservationId": id, "ownerId": ACCOUNT, "state": state, "instanceType": instance_type,
                    "availabilityZone": zone, "availabilityZoneId": self.region.get_zone_id(zone), "tenancy": "default",
                    "instancePlatform": "Linux/UNIX", "instanceMatchCriteria": criteria, "endDate": reservation.end,
                    "totalInstanceCount": reservation.count, "availableInstanceCount": self.count_free_reserved(id),
                    "reservationType": if reservation.capacity_block { "capacity-block" } else { "default" },
                    "interruptible": reservation.interruptible, "tagSet": to_tag_set(tags)})
            })
        })
    }

    pub(super) fn describe_placement_groups(&self, request: &Request) -> ApiResult {
        let (groups, ids, names) =
            (&self.world.placement_groups, &request.input["GroupId"], &request.input["GroupName"]);
        ensure_all_exist(ids, "InvalidPlacementGroup.Unknown", |id| groups.contains_key(id))?;
        ensure_all_exist(names, "InvalidPlacementGroup.Unknown", |name| {
            groups.values().any(|group| group.name == name)
        })?;
        let filters = Filters::from_request(request, &["group-name", "state", "strategy"])?
            .with_list("id", ids)
            .with_list("group-name", names);
        paginate(request, "placementGroupSet", 1..=1000, groups, |(id, group)| {
            let attributes = [
                ("id", id.as_str()),
                ("group-name", &group.name),
                ("state", "available"),
                ("strategy", &group.strategy),
            ];
            filters.matches(&attributes, NO_TAGS).then(|| {
                json!({"groupId": id, "groupName": group.name, "state": "available", "strategy": group.strategy,
                    "partitionCount": group.partitions, "spreadLevel": (group.strategy == "spread").then_some("rack"),
                    "groupArn": self.format_ec2_arn("placement-group", &group.name)})
            })
        })
    }
}
