//! Auto Scaling groups: finding and resizing them. Every call but LaunchInstances, which has a
//! fallback, stays within Cluster Autoscaler's IAM policy.

mod details;

use std::collections::{BTreeMap, HashMap};
use std::str::FromStr;
use std::time::Duration;

use aws_sdk_autoscaling::types::{AutoScalingGroup, Filter, RetryStrategy, ScalingActivityStatusCode};
use futures::future::join_all;
use jiff::Timestamp;

pub(super) use self::details::GroupCache;
use super::{Account, Error, to_timestamp};
use crate::api::hash::hash_fnv;
use crate::catalog::{GroupInstance, NodeGroup};

/// The limit of DescribeAutoScalingGroups.
const MAX_NAMES_PER_CALL: usize = 50;

/// Which groups are Dovetail's to scale.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct GroupSelector {
    /// An Auto Scaling group to scale, within bounds that its own also limit
    #[arg(long, value_name = "MIN:MAX:NAME")]
    pub nodes: Vec<GroupBounds>,
    /// Scale the groups that have all of these tags
    #[arg(long, value_name = "asg:tag=KEY[=VALUE],...")]
    pub node_group_auto_discovery: Vec<DiscoveryTags>,
}

#[derive(Clone, Debug)]
pub struct GroupBounds {
    min: i64,
    max: i64,
    name: String,
}

/// Tag keys, each with its required value, if any.
#[derive(Clone, Debug)]
pub struct DiscoveryTags(Vec<(String, Option<String>)>);

impl FromStr for GroupBounds {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let ((min, rest), number) = (text.split_once(':')?, |text: &str| text.parse::<u32>().ok().map(i64::from));
            let (max, name) = rest.split_once(':')?;
            Some(Self { min: number(min)?, max: number(max)?, name: name.into() })
        };
        read()
            .filter(|group| group.min <= group.max && !group.name.is_empty())
            .ok_or("expected MIN:MAX:NAME, such as 1:10:workers")
    }
}

impl FromStr for DiscoveryTags {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let tag = |item: &str| match item.split_once('=') {
            Some((key, value)) => (key.into(), Some(value.into())),
            None => (item.into(), None),
        };
        let tags = text.strip_prefix("asg:tag=").map(|list| Self(list.split(',').map(str::trim).map(tag).collect()));
        tags.filter(|tags| tags.0.iter().all(|(key, _)| !key.is_empty())).ok_or("expected asg:tag=KEY,KEY=VALUE")
    }
}

impl GroupSelector {
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty() && self.node_group_auto_discovery.is_empty()
    }

    fn apply_bounds(&self, mut group: NodeGroup) -> NodeGroup {
        if let Some(bounds) = self.nodes.iter().find(|bounds| bounds.name == group.name) {
            (group.min, group.max) = (group.min.max(bounds.min), group.max.min(bounds.max));
        }
        group
    }
}

impl Account {
    /// Returns the groups sorted by name. Sizes and instances are always fetched; launch templates and EKS data are
    /// cached for `max_age`.
    pub async fn list_node_groups(&self, selector: &GroupSelector, max_age: Duration) -> Result<Vec<NodeGroup>, Error> {
        let names: Vec<_> = selector.nodes.iter().map(|group| group.name.clone()).collect();
        let mut listed = Vec::new();
        for names in names.chunks(MAX_NAMES_PER_CALL) {
            listed.extend(self.list_groups(Some(names.into()), None).await?);
        }
        let tags = selector.node_group_auto_discovery.iter().flat_map(|tags| &tags.0);
        let filters: Vec<_> = tags.map(|(key, value)| build_tag_filter(key, value.as_deref())).collect();
        if !filters.is_empty() {
            listed.extend(self.list_groups(None, Some(filters)).await?);
        }
        let unique: HashMap<_, _> = listed.iter().map(|group| (group.auto_scaling_group_name(), group)).collect();
        let read = join_all(Vec::from_iter(unique.into_values().map(|group| self.read_group(group, max_age)))).await;
        let mut groups =
            read.into_iter().map(|group| Ok(selector.apply_bounds(group?))).collect::<Result<Vec<_>, _>>()?;
        groups.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(groups)
    }

    /// Returns the group called `name` or, if there is none, the managed node groups with that EKS name. Bypasses all
    /// caches.
    pub async fn find_node_groups(&self, name: &str, selector: &GroupSelector) -> Result<Vec<NodeGroup>, Error> {
        let mut listed = self.list_groups(Some(vec![name.into()]), None).await?;
        if listed.is_empty() {
            listed =
                self.list_groups(None, Some(vec![build_tag_filter(details::NODEGROUP_NAME_TAG, Some(name))])).await?;
        }
        let read = join_all(Vec::from_iter(listed.iter().map(|group| self.read_group(group, Duration::ZERO)))).await;
        read.into_iter().map(|group| Ok(selector.apply_bounds(group?))).collect()
    }

    async fn list_groups(
        &self,
        names: Option<Vec<String>>,
        filters: Option<Vec<Filter>>,
    ) -> Result<Vec<AutoScalingGroup>, Error> {
        let request =
            self.scaling.describe_auto_scaling_groups().set_auto_scaling_group_names(names).set_filters(filters);
        let list = || request.clone().max_records(100).into_paginator().items().send().try_collect();
        self.caller.call_api("DescribeAutoScalingGroups", list).await
    }

    async fn read_group(&self, listed: &AutoScalingGroup, max_age: Duration) -> Result<NodeGroup, Error> {
        let instance = |listed: &aws_sdk_autoscaling::types::Instance| {
            let state = listed.lifecycle_state()?.as_str();
            let is_ending = ["Terminat", "Detach"].iter().any(|end| state.starts_with(end));
            let (id, zone) = (listed.instance_id()?.into(), listed.availability_zone()?.into());
            (!state.contains("Standby") && !state.starts_with("Warmed")).then_some(GroupInstance {
                id,
                zone,
                is_terminating: is_ending,
            })
        };
        let size = |size: Option<i32>| size.map(i64::from).ok_or(Error::incomplete("DescribeAutoScalingGroups"));
        let mut group = NodeGroup {
            name: listed.auto_scaling_group_name().unwrap_or_default().into(),
            min: size(listed.min_size)?,
            max: size(listed.max_size)?,
            desired: size(listed.desired_capacity)?,
            instances: listed.instances().iter().filter_map(instance).collect(),
            ..NodeGroup::default()
        };
        self.add_details(&mut group, listed, max_age).await;
        Ok(group)
    }

    /// Adds `count` to the group's current desired size. Calls with the same `token` add it only once.
    pub async fn add_to_group(&self, group: &NodeGroup, count: i64, token: &str) -> Result<(), Error> {
        for (zone, zone_count) in distribute_over_zones(group, count) {
            // With this strategy the size grows even if no capacity is available, as with SetDesiredCapacity.
            let request = (self.scaling.launch_instances().auto_scaling_group_name(&group.name))
                .availability_zones(zone)
                .requested_capacity(zone_count)
                .client_token(hash_fnv(format!("{token}{zone}")).to_string())
                .retry_strategy(RetryStrategy::RetryWithGroupConfiguration);
            self.caller.call_api("LaunchInstances", || request.clone().send()).await?;
        }
        Ok(())
    }

    pub async fn get_desired_size(&self, name: &str) -> Result<Option<i64>, Error> {
        let listed = self.list_groups(Some(vec![name.into()]), None).await?;
        Ok(listed.first().and_then(|group| group.desired_capacity).map(i64::from))
    }

    /// Does not retry, because the size from which `desired` was computed could be stale by then.
    pub async fn resize_group(&self, name: &str, desired: i64) -> Result<(), Error> {
        let request = self.scaling.set_desired_capacity().auto_scaling_group_name(name).honor_cooldown(false);
        let request = request.set_desired_capacity(desired.try_into().ok());
        self.caller.call_once("SetDesiredCapacity", || request.clone().send()).await.map(drop)
    }

    /// Terminates `instance` and decrements its group's size. Does not retry, because that could decrement the size
    /// twice.
    pub async fn remove_from_group(&self, instance: &str) -> Result<(), Error> {
        let request = self.scaling.terminate_instance_in_auto_scaling_group().instance_id(instance);
        let request = request.should_decrement_desired_capacity(true);
        self.caller.call_once("TerminateInstanceInAutoScalingGroup", || request.clone().send()).await.map(drop)
    }

    /// Returns the status message of a failed scaling activity that started at or after `since`, if there is one.
    pub async fn find_launch_failure(&self, name: &str, since: Timestamp) -> Result<Option<String>, Error> {
        let request = self.scaling.describe_scaling_activities().auto_scaling_group_name(name).max_records(20);
        let response = self.caller.call_api("DescribeScalingActivities", || request.clone().send()).await?;
        let mut recent =
            response.activities().iter().filter(|activity| activity.start_time().map(to_timestamp) >= Some(since));
        let failed = recent.find(|activity| activity.status_code() == Some(&ScalingActivityStatusCode::Failed));
        Ok(failed.map(|activity| activity.status_message().unwrap_or("no reason was given").into()))
    }
}

/// Puts each new instance into the zone with the fewest, as Auto Scaling would. It terminates instances, undrained, to
/// rebalance a group that is uneven.
fn distribute_over_zones(group: &NodeGroup, count: i64) -> BTreeMap<&str, i32> {
    let count_running = |zone: &str| {
        group.instances.iter().filter(|instance| !instance.is_terminating && instance.zone == zone).count()
    };
    let mut sizes = Vec::from_iter(group.template.zones.iter().map(|zone| (count_running(zone), zone.as_str())));
    let mut additions = BTreeMap::new();
    for _ in 0..count {
        if let Some((size, zone)) = sizes.iter_mut().min() {
            *size += 1;
            *additions.entry(*zone).or_default() += 1;
        }
    }
    additions
}

fn build_tag_filter(key: &str, value: Option<&str>) -> Filter {
    match value {
        Some(value) => Filter::builder().name(format!("tag:{key}")).values(value).build(),
        None => Filter::builder().name("tag-key").values(key).build(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_instances_go_to_the_zones_with_the_fewest_instances() {
        let instance = GroupInstance { zone: "a".into(), ..GroupInstance::default() };
        let mut group = NodeGroup { instances: vec![instance; 2], ..NodeGroup::default() };
        group.template.zones = ["a", "b", "c"].map(Into::into).into();
        assert_eq!(distribute_over_zones(&group, 5), [("a", 1), ("b", 2), ("c", 2)].into());
    }
}
