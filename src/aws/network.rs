//! Resolves a node class's selectors to subnets, security groups, reservations and a placement group. Also tracks zonal
//! shifts.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use aws_sdk_ec2::types::{CapacityReservationType, Filter};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::calls::ignore_not_found;
use super::{Aws, Error, build_filter, lock_mutex, to_timestamp};
use crate::api::Labels;
use crate::api::ec2_node_class::{
    CapacityReservation, PlacementGroupSelector, ReservationState, ReservationTerm, ReservationType, SecurityGroup,
    SecurityGroupTerm, Subnet, SubnetTerm,
};
use crate::catalog::PlacementGroup;

/// EC2 starts to terminate a capacity block's instances 30 minutes before its end.
const BLOCK_EXPIRY_MARGIN: SignedDuration = SignedDuration::from_mins(40);

pub(super) fn build_tag_filters(tags: &Option<Labels>) -> Vec<Filter> {
    let to_filter = |(key, value): (&String, &String)| match value.as_str() {
        "*" => build_filter("tag-key", [key]),
        _ => build_filter(&format!("tag:{key}"), [value]),
    };
    tags.iter().flatten().map(to_filter).collect()
}

/// One set of filters for each call. An empty set would match everything in the account, so it is dropped.
pub(super) fn build_queries(terms: impl Iterator<Item = Vec<Filter>>) -> impl Iterator<Item = Option<Vec<Filter>>> {
    terms.filter(|filters| !filters.is_empty()).map(Some)
}

impl Aws {
    /// Returns the subnets that match `terms` with their free address counts, in descending order of that count.
    pub async fn list_subnets(&self, terms: &[SubnetTerm]) -> Result<Vec<(Subnet, i64)>, Error> {
        let filters = |term: &SubnetTerm| match &term.id {
            Some(id) => vec![build_filter("subnet-id", [id])],
            None => build_tag_filters(&term.tags),
        };
        let mut subnets = BTreeMap::new();
        for filters in build_queries(terms.iter().map(filters)).collect::<Vec<_>>() {
            let request = self.ec2().describe_subnets().set_filters(filters).max_results(1000);
            for listed in self
                .call_api("DescribeSubnets", || request.clone().into_paginator().items().send().try_collect())
                .await?
            {
                let (id, zone) =
                    listed.subnet_id.zip(listed.availability_zone).ok_or(Error::incomplete("DescribeSubnets"))?;
                let subnet = Subnet { id: id.clone(), zone, zone_id: listed.availability_zone_id.unwrap_or_default() };
                subnets.insert(id, (subnet, i64::from(listed.available_ip_address_count.unwrap_or(0))));
            }
        }
        let mut subnets: Vec<_> = subnets.into_values().collect();
        subnets.sort_by_key(|(_, free)| Reverse(*free));
        Ok(subnets)
    }

    pub async fn list_security_groups(&self, terms: &[SecurityGroupTerm]) -> Result<Vec<SecurityGroup>, Error> {
        let filters = |term: &SecurityGroupTerm| match (&term.id, &term.name) {
            (Some(id), _) => vec![build_filter("group-id", [id])],
            (None, Some(name)) => vec![build_filter("group-name", [name])],
            (None, None) => build_tag_filters(&term.tags),
        };
        let mut groups = Vec::new();
        for filters in build_queries(terms.iter().map(filters)).collect::<Vec<_>>() {
            let request = self.ec2().describe_security_groups().set_filters(filters).max_results(1000);
            let list = || request.clone().into_paginator().items().send().try_collect();
            let listed = self.call_api("DescribeSecurityGroups", list).await?.into_iter();
            groups.extend(
                listed.filter_map(|g| Some(SecurityGroup { id: g.group_id?, name: g.group_name.unwrap_or_default() })),
            );
        }
        groups.sort();
        groups.dedup();
        Ok(groups)
    }

    /// Returns the active reservations that match `terms` with their available instance counts.
    pub async fn list_reservations(&self, terms: &[ReservationTerm]) -> Result<Vec<(CapacityReservation, i64)>, Error> {
        let mut reservations = BTreeMap::new();
        for term in terms {
            let mut request = self.ec2().describe_capacity_reservations();
            let mut filters = Vec::new();
            if let Some(id) = &term.id {
                request = request.capacity_reservation_ids(id);
            } else {
                filters = build_tag_filters(&term.tags);
                filters
                    .extend(term.instance_match_criteria.iter().map(|c| build_filter("instance-match-criteria", [c])));
                if filters.is_empty() {
                    continue;
                }
                filters.extend(term.owner_id.iter().map(|owner| build_filter("owner-id", [owner])));
            }
            let request = request.set_filters(Some(filters)).filters(build_filter("state", ["active"]));
            let list = || request.clone().into_paginator().items().send().try_collect();
            let listed =
                ignore_not_found(self.call_api("DescribeCapacityReservations", list).await)?.unwrap_or_default();
            reservations
                .extend(listed.into_iter().filter_map(parse_reservation).map(|found| (found.0.id.clone(), found)));
        }
        Ok(reservations.into_values().collect())
    }

    pub async fn find_placement_group(
        &self,
        selector: &PlacementGroupSelector,
    ) -> Result<Option<PlacementGroup>, Error> {
        let request = self.ec2().describe_placement_groups().filters(build_filter("state", ["available"]));
        let request = match (&selector.id, &selector.name) {
            (Some(id), _) => request.group_ids(id),
            (None, Some(name)) => request.group_names(name),
            (None, None) => return Ok(None),
        };
        let response = ignore_not_found(self.call_api("DescribePlacementGroups", || request.clone().send()).await)?;
        Ok(response.and_then(|response| {
            let group = response.placement_groups?.pop()?;
            let (strategy, partitions) = (group.strategy?.as_str().into(), group.partition_count.unwrap_or(0));
            Some(PlacementGroup { id: group.group_id?, strategy, partitions })
        }))
    }

    /// The ids of the zones under a zonal shift, as of the last successful `refresh_zonal_shifts`.
    pub fn shifted_zones(&self) -> Vec<String> {
        lock_mutex(&self.shifted_zones).clone()
    }

    pub async fn refresh_zonal_shifts(&self) -> Result<(), Error> {
        let arn = self.cluster_arn.as_ref().ok_or(Error::incomplete("DescribeCluster"))?;
        let request = self.zonal_shift.get_managed_resource().resource_identifier(arn);
        let cluster = self.call_api("GetManagedResource", || request.clone().send()).await?;
        let manual = cluster.zonal_shifts().iter().filter(|shift| to_timestamp(&shift.expiry_time) > Timestamp::now());
        let manual = manual.map(|shift| (shift.applied_status.as_str(), &shift.away_from));
        let automatic = cluster.autoshifts().iter().map(|shift| (shift.applied_status.as_str(), &shift.away_from));
        let applied = manual.chain(automatic).filter(|(status, _)| *status == "APPLIED");
        let mut zones: Vec<_> = applied.map(|(_, zone)| zone.clone()).collect();
        zones.sort();
        zones.dedup();
        *lock_mutex(&self.shifted_zones) = zones;
        Ok(())
    }

    /// Fails if the zone of `provider_id` is under a zonal shift. Calls about an instance in an impaired zone fail or
    /// hang, and its pods may not be schedulable elsewhere.
    pub(super) fn check_zone_not_shifted(&self, action: &'static str, provider_id: &str) -> Result<(), Error> {
        let (catalog, shifted) = (self.catalog(), self.shifted_zones());
        let mut zones = catalog.zones.iter().filter(|zone| shifted.contains(&zone.id));
        match zones.find(|zone| provider_id.split('/').any(|part| part == zone.name)) {
            Some(zone) => {
                Err(Error::new(action, "ZonalShift", format!("waiting until the shift away from {} ends", zone.name)))
            }
            None => Ok(()),
        }
    }
}

fn parse_reservation(listed: aws_sdk_ec2::types::CapacityReservation) -> Option<(CapacityReservation, i64)> {
    let is_block = listed.reservation_type == Some(CapacityReservationType::CapacityBlock);
    let end = listed.end_date.as_ref().map(to_timestamp);
    let is_expiring = is_block && end.is_some_and(|end| Timestamp::now().duration_until(end) < BLOCK_EXPIRY_MARGIN);
    let reservation = CapacityReservation {
        id: listed.capacity_reservation_id?,
        availability_zone: listed.availability_zone?,
        instance_type: listed.instance_type?,
        owner_id: listed.owner_id?,
        instance_match_criteria: listed.instance_match_criteria?.as_str().into(),
        end_time: end.and_then(|end| Timestamp::from_second(end.as_second()).ok()).map(Time),
        interruptible: listed.interruptible.unwrap_or(false),
        reservation_type: if is_block { ReservationType::CapacityBlock } else { ReservationType::Default },
        state: if is_expiring { ReservationState::Expiring } else { ReservationState::Active },
    };
    Some((reservation, listed.available_instance_count.unwrap_or(0).into()))
}
