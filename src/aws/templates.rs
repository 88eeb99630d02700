//! Launch templates, created on demand and deleted when idle.
//!
//! Anyone who can create a template could take a predictable name, and anyone who can add a version could change
//! `$Latest`. So each name has a random suffix, no existing template is adopted, and a launch specifies an id and a
//! version.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aws_sdk_ec2::operation::create_launch_template::builders::CreateLaunchTemplateFluentBuilder;
use aws_sdk_ec2::types::{
    CapacityReservationPreference, CapacityReservationTarget, ConnectionTrackingSpecificationRequest,
    LaunchTemplateBlockDeviceMappingRequest, LaunchTemplateCapacityReservationSpecificationRequest,
    LaunchTemplateCpuOptionsRequest, LaunchTemplateEbsBlockDeviceRequest, LaunchTemplateEnclaveOptionsRequest,
    LaunchTemplateIamInstanceProfileSpecificationRequest, LaunchTemplateInstanceMarketOptionsRequest,
    LaunchTemplateInstanceMetadataOptionsRequest,
    LaunchTemplateInstanceNetworkInterfaceSpecificationRequest as Interface, LaunchTemplatePlacementRequest,
    LaunchTemplateTagSpecificationRequest, LaunchTemplatesMonitoringRequest, MarketType, RequestLaunchTemplateData,
    ResourceType, TagSpecification,
};
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use tokio::sync::OnceCell;

use super::calls::ignore_not_found;
use super::{Aws, CLUSTER_TAG, Error, build_filter, lock_mutex, to_ec2_tags, to_timestamp};
use crate::api::ec2_node_class::{BlockDeviceMapping, InterfaceType};
use crate::api::hash::hash_fnv;
use crate::api::{Labels, labels};
use crate::catalog::{NodeClass, Reservation};

const NAME_PREFIX: &str = "karpenter.k8s.aws/";

/// How long after its creation EC2 may still report a template as not found.
const PROPAGATION_TIME: Duration = Duration::from_secs(5);

/// The templates that this process has created and their last use times, keyed by content digest.
pub(super) type TemplateCache = Mutex<HashMap<String, (Arc<OnceCell<LaunchTemplate>>, Instant)>>;

#[derive(Clone)]
pub(super) struct LaunchTemplate {
    pub id: String,
    pub version: String,
    created: Instant,
}

/// The launch template parameters that the node class alone does not determine.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct LaunchTemplateSpec {
    pub image: String,
    pub user_data: String,
    pub disks: Vec<BlockDeviceMapping>,
    pub tags: Labels,
    pub efa_interfaces: u16,
    pub enclave: bool,
    pub ipv6: bool,
    pub is_spot: bool,
    pub tenancy: String,
    pub partition: Option<i32>,
    pub reservation: Option<Arc<Reservation>>,
    /// Prevents an unreserved launch from consuming an open reservation that plans rely on.
    pub avoids_reservations: bool,
}

impl LaunchTemplateSpec {
    pub fn compute_digest(&self, class: &NodeClass) -> String {
        let reservation = self.reservation.as_ref().map(|reservation| &reservation.id);
        let without_reservation = Self { reservation: None, ..self.clone() };
        let (status, group) = (&class.status, &class.observed.placement_group);
        let content =
            (without_reservation, reservation, &class.spec, &status.security_groups, &status.instance_profile, group);
        hash_fnv(format!("{content:?}")).to_string()
    }
}

impl Aws {
    pub(super) async fn ensure_template(
        &self,
        digest: &str,
        template_spec: &LaunchTemplateSpec,
        class: &NodeClass,
    ) -> Result<LaunchTemplate, Error> {
        const ACTION: &str = "CreateLaunchTemplate";
        let cell = {
            let mut templates = lock_mutex(&self.templates);
            let (cell, last_used) = templates.entry(digest.into()).or_insert_with(|| (Arc::default(), Instant::now()));
            *last_used = Instant::now();
            cell.clone()
        };
        let create = || async {
            let request = self.build_template_request(digest, template_spec, class);
            let created = self.call_api(ACTION, || request.clone().send()).await?.launch_template;
            let identity = created.and_then(|created| created.launch_template_id.zip(created.latest_version_number));
            let (id, version) = identity.ok_or(Error::incomplete(ACTION))?;
            Ok(LaunchTemplate { id, version: version.to_string(), created: Instant::now() })
        };
        cell.get_or_try_init(create).await.cloned()
    }

    pub(super) fn build_template_request(
        &self,
        digest: &str,
        template_spec: &LaunchTemplateSpec,
        class: &NodeClass,
    ) -> CreateLaunchTemplateFluentBuilder {
        // The suffix is also the client token, so that a retry after a lost reply creates no second template.
        let suffix = format!("{:032x}", fastrand::u128(..));
        let tags = TagSpecification::builder()
            .resource_type(ResourceType::LaunchTemplate)
            .set_tags(to_ec2_tags(&template_spec.tags));
        (self.ec2().create_launch_template())
            .launch_template_name(format!("{NAME_PREFIX}{digest}-{suffix}"))
            .client_token(suffix)
            .tag_specifications(tags.build())
            .launch_template_data(self.build_template_data(template_spec, class))
    }

    /// Removes a template that EC2 reported as missing from the cache, unless it is newer than `PROPAGATION_TIME`.
    pub(super) fn invalidate_template(&self, digest: &str) {
        let is_propagated = |template: &LaunchTemplate| template.created.elapsed() > PROPAGATION_TIME;
        lock_mutex(&self.templates).retain(|key, (cell, _)| key != digest || !cell.get().is_some_and(is_propagated));
    }

    /// Deletes the templates of the cluster, or only of `class`, that have been unused for `idle_timeout`. Includes
    /// Karpenter's.
    pub async fn delete_templates(&self, class: Option<&str>, idle_timeout: Duration) -> Result<(), Error> {
        let mut filters = vec![build_filter(&format!("tag:{CLUSTER_TAG}"), [&self.cluster.name])];
        filters.extend(class.map(|class| build_filter(&format!("tag:{}", labels::EC2_NODE_CLASS), [class])));
        let request = self.ec2().describe_launch_templates().set_filters(Some(filters)).max_results(200);
        let list = || request.clone().into_paginator().items().send().try_collect();
        let listed = self.call_api("DescribeLaunchTemplates", list).await?;
        for template in listed
            .iter()
            .filter(|listed| listed.launch_template_name().is_some_and(|name| name.starts_with(NAME_PREFIX)))
        {
            let Some(id) = template.launch_template_id() else { continue };
            let age = template.create_time().map(|created| Timestamp::now().duration_since(to_timestamp(created)));
            if self.evict_if_idle(id, age.map(|age| age.try_into().unwrap_or_default()), idle_timeout) {
                let delete = || self.ec2().delete_launch_template().launch_template_id(id).send();
                ignore_not_found(self.call_api("DeleteLaunchTemplate", delete).await)?;
            }
        }
        Ok(())
    }

    /// Returns whether the template has been unused for `idle_timeout`. For an uncached template, `age` is compared
    /// instead.
    fn evict_if_idle(&self, id: &str, age: Option<Duration>, idle_timeout: Duration) -> bool {
        let mut templates = lock_mutex(&self.templates);
        let has_id = |cell: &OnceCell<LaunchTemplate>| cell.get().is_some_and(|template| template.id == id);
        let unused_for = templates.values().find(|(cell, _)| has_id(cell)).map(|(_, last_used)| last_used.elapsed());
        let is_idle = unused_for.or(age).is_none_or(|unused_for| unused_for >= idle_timeout);
        templates.retain(|_, (cell, _)| !(is_idle && has_id(cell)));
        is_idle
    }

    fn build_template_data(&self, template_spec: &LaunchTemplateSpec, class: &NodeClass) -> RequestLaunchTemplateData {
        let (spec, options) = (&class.spec, &class.spec.metadata_options);
        let has_ipv6_metadata = !self.account.region.starts_with("us-iso");
        let metadata = LaunchTemplateInstanceMetadataOptionsRequest::builder()
            .http_endpoint(options.http_endpoint.as_str().into())
            .set_http_protocol_ipv6(has_ipv6_metadata.then(|| options.http_protocol_ipv6.as_str().into()))
            .set_http_put_response_hop_limit(options.http_put_response_hop_limit.try_into().ok())
            .http_tokens(options.http_tokens.as_str().into())
            // Tags with a slash in their key, as ours have, cannot be shown in the metadata.
            .instance_metadata_tags("disabled".into());
        let placement = LaunchTemplatePlacementRequest::builder()
            .tenancy(template_spec.tenancy.as_str().into())
            .set_group_id(class.observed.placement_group.as_ref().map(|group| group.id.clone()))
            .set_partition_number(template_spec.partition);
        let nested = spec.cpu_options.as_ref().and_then(|options| options.nested_virtualization.as_deref());
        let cpu = nested
            .map(|nested| LaunchTemplateCpuOptionsRequest::builder().nested_virtualization(nested.into()).build());
        let profile = LaunchTemplateIamInstanceProfileSpecificationRequest::builder()
            .set_name(class.status.instance_profile.clone());
        // EC2 rejects spot request tags on a launch that creates no spot request.
        let spot_request = template_spec.is_spot.then_some(ResourceType::SpotInstancesRequest);
        let tags = [ResourceType::NetworkInterface].into_iter().chain(spot_request).map(|resource| {
            LaunchTemplateTagSpecificationRequest::builder()
                .resource_type(resource)
                .set_tags(to_ec2_tags(&template_spec.tags))
                .build()
        });
        let offering_index = template_spec.reservation.as_ref().and_then(|reservation| match **reservation {
            Reservation { is_block: true, .. } => Some(MarketType::CapacityBlock),
            Reservation { is_interruptible: true, .. } => Some(MarketType::InterruptibleCapacityReservation),
            _ => None,
        });
        RequestLaunchTemplateData::builder()
            .image_id(&template_spec.image)
            .set_user_data(
                (!template_spec.user_data.is_empty()).then(|| BASE64_STANDARD.encode(&template_spec.user_data)),
            )
            .iam_instance_profile(profile.build())
            .set_block_device_mappings(
                (!template_spec.disks.is_empty()).then(|| template_spec.disks.iter().map(to_disk_request).collect()),
            )
            .set_network_interfaces(Some(build_interfaces(template_spec, class)))
            .monitoring(
                LaunchTemplatesMonitoringRequest::builder().enabled(spec.detailed_monitoring == Some(true)).build(),
            )
            .metadata_options(metadata.build())
            .placement(placement.build())
            .set_cpu_options(cpu)
            .set_enclave_options(
                template_spec.enclave.then(|| LaunchTemplateEnclaveOptionsRequest::builder().enabled(true).build()),
            )
            .set_capacity_reservation_specification(build_reservation_spec(template_spec))
            .set_instance_market_options(
                offering_index.map(|m| LaunchTemplateInstanceMarketOptionsRequest::builder().market_type(m).build()),
            )
            .set_tag_specifications(Some(tags.collect()))
            .build()
    }
}

pub(super) fn to_disk_request(disk: &BlockDeviceMapping) -> LaunchTemplateBlockDeviceMappingRequest {
    let to_i32 = |number: Option<i64>| number.map(|number| number.try_into().unwrap_or(i32::MAX));
    let ebs = disk.ebs.as_ref().map(|ebs| {
        LaunchTemplateEbsBlockDeviceRequest::builder()
            .set_delete_on_termination(ebs.delete_on_termination)
            .set_encrypted(ebs.encrypted)
            .set_iops(to_i32(ebs.iops))
            .set_kms_key_id(ebs.kms_key_id.clone())
            .set_snapshot_id(ebs.snapshot_id.clone())
            .set_throughput(to_i32(ebs.throughput))
            .set_volume_initialization_rate(ebs.volume_initialization_rate)
            .set_volume_size(to_i32(ebs.get_size_gib()))
            .set_volume_type(ebs.volume_type.as_deref().map(Into::into))
            .build()
    });
    LaunchTemplateBlockDeviceMappingRequest::builder().set_device_name(disk.device_name.clone()).set_ebs(ebs).build()
}

fn build_reservation_spec(
    template_spec: &LaunchTemplateSpec,
) -> Option<LaunchTemplateCapacityReservationSpecificationRequest> {
    let builder = LaunchTemplateCapacityReservationSpecificationRequest::builder();
    let builder = match &template_spec.reservation {
        Some(reservation) => builder
            .capacity_reservation_preference(CapacityReservationPreference::CapacityReservationsOnly)
            .capacity_reservation_target(
                CapacityReservationTarget::builder().capacity_reservation_id(&reservation.id).build(),
            ),
        None if template_spec.avoids_reservations => {
            builder.capacity_reservation_preference(CapacityReservationPreference::None)
        }
        None => return None,
    };
    Some(builder.build())
}

/// The primary interface comes first.
fn build_interfaces(template_spec: &LaunchTemplateSpec, class: &NodeClass) -> Vec<Interface> {
    let spec = &class.spec;
    let listed =
        class.interfaces().iter().map(|i| (i.network_card_index, i.device_index, Some(i.interface_type.as_str())));
    let efa = (0..i32::from(template_spec.efa_interfaces)).map(|card| (card, card.min(1), Some("efa")));
    let mut slots: Vec<_> = listed.collect();
    if slots.is_empty() {
        slots = if template_spec.efa_interfaces > 0 { efa.collect() } else { vec![(0, 0, None)] };
    }
    slots.sort();
    let tracking = spec.connection_tracking.as_ref().map(|timeouts| {
        ConnectionTrackingSpecificationRequest::builder()
            .set_tcp_established_timeout(timeouts.tcp_established_timeout)
            .set_udp_stream_timeout(timeouts.udp_stream_timeout)
            .set_udp_timeout(timeouts.udp_timeout)
            .build()
    });
    let interface = |(card, device, kind): (i32, i32, Option<&str>)| {
        let interface = Interface::builder()
            .set_network_card_index(kind.map(|_| card))
            .device_index(device)
            .set_interface_type(kind.map(Into::into))
            .set_groups(Some(class.status.security_groups.iter().map(|group| group.id.clone()).collect()));
        let interface = match (template_spec.ipv6, spec.ip_prefix_count) {
            _ if kind == Some(InterfaceType::EfaOnly.as_str()) => return interface.build(),
            (false, prefix_count) => interface.set_ipv4_prefix_count(prefix_count),
            // EC2 rejects an IPv6 address count combined with a prefix count.
            (true, Some(prefix_count)) => interface.primary_ipv6(true).ipv6_prefix_count(prefix_count),
            (true, None) => interface.primary_ipv6(true).ipv6_address_count(1),
        };
        let interface = interface.set_connection_tracking_specification(tracking.clone());
        interface.set_associate_public_ip_address(spec.associate_public_ip_address).build()
    };
    slots.into_iter().map(interface).collect()
}
