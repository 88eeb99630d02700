//! Dry runs, which test whether EC2 would accept a launch. RunInstances validates more than CreateFleet does.

use aws_sdk_ec2::operation::run_instances::builders::RunInstancesFluentBuilder;
use aws_sdk_ec2::types::{
    BlockDeviceMapping, EbsBlockDevice, IamInstanceProfileSpecification, InstanceMetadataOptionsRequest,
    InstanceNetworkInterfaceSpecification, LaunchTemplateBlockDeviceMappingRequest, LaunchTemplateSpecification,
    Placement, ResourceType,
};

use super::calls::accept_dry_run;
use super::fleet::build_tag_specifications;
use super::templates::{LaunchTemplateSpec, to_disk_request};
use super::{Aws, Error, PreparedFleet};

impl Aws {
    /// Creates the templates of `fleet`, and succeeds if EC2 would accept the fleet and one of its candidates.
    pub async fn dry_run_launch(&self, fleet: &PreparedFleet<'_>) -> Result<(), Error> {
        let templates = self.create_templates(fleet).await?;
        let request = self.build_fleet_request(fleet, &templates).dry_run(true);
        let use_template = |index: usize, _: &LaunchTemplateSpec| {
            let template = &templates.0[index];
            let reference =
                LaunchTemplateSpecification::builder().launch_template_id(&template.id).version(&template.version);
            self.ec2().run_instances().launch_template(reference.build())
        };
        let outcome = match accept_dry_run(self.call_api("CreateFleet:DryRun", || request.clone().send()).await) {
            Ok(()) => self.dry_run_candidates(fleet, use_template).await,
            rejected => rejected,
        };
        outcome.inspect_err(|error| self.invalidate_missing_templates(fleet, error))
    }

    /// Like [`Self::dry_run_launch`], but creates nothing: the parameters that IAM policies check are sent instead of a
    /// template.
    pub async fn dry_run_read_only(&self, fleet: &PreparedFleet<'_>) -> Result<(), Error> {
        let class = fleet.params.class;
        for (digest, (blueprint, _)) in &fleet.templates {
            let request = self.build_template_request(digest, blueprint, class).dry_run(true);
            accept_dry_run(self.call_api("CreateLaunchTemplate:DryRun", || request.clone().send()).await)?;
        }
        let options = &class.spec.metadata_options;
        let metadata = InstanceMetadataOptionsRequest::builder()
            .http_endpoint(options.http_endpoint.as_str().into())
            .http_tokens(options.http_tokens.as_str().into())
            .set_http_put_response_hop_limit(options.http_put_response_hop_limit.try_into().ok());
        let profile = class.spec.instance_profile.as_ref().or(class.status.instance_profile.as_ref());
        let use_parameters = |_, blueprint: &LaunchTemplateSpec| {
            let disks = Vec::from_iter(blueprint.disks.iter().map(to_disk_request).map(convert_disk));
            (self.ec2().run_instances())
                .image_id(&blueprint.image)
                .set_block_device_mappings((!disks.is_empty()).then_some(disks))
                .metadata_options(metadata.clone().build())
                .placement(Placement::builder().tenancy(blueprint.tenancy.as_str().into()).build())
                .set_iam_instance_profile(
                    profile.map(|name| IamInstanceProfileSpecification::builder().name(name).build()),
                )
        };
        self.dry_run_candidates(fleet, use_parameters).await
    }

    /// Succeeds at the first candidate that EC2 accepts, or else returns the first error. `build_request` receives the
    /// index and spec of the candidate's template.
    async fn dry_run_candidates(
        &self,
        fleet: &PreparedFleet<'_>,
        build_request: impl Fn(usize, &LaunchTemplateSpec) -> RunInstancesFluentBuilder,
    ) -> Result<(), Error> {
        let (class, mut first_error) = (fleet.params.class, None);
        for (index, (blueprint, ranks)) in fleet.templates.values().enumerate() {
            for candidate in ranks.iter().map(|rank| &fleet.params.candidates[*rank]) {
                let interface = InstanceNetworkInterfaceSpecification::builder()
                    .device_index(0)
                    .subnet_id(candidate.subnet)
                    .set_groups(Some(class.status.security_groups.iter().map(|group| group.id.clone()).collect()))
                    .set_associate_public_ip_address(class.spec.associate_public_ip_address);
                let resources = [ResourceType::Instance, ResourceType::Volume, ResourceType::NetworkInterface];
                let request = (build_request(index, blueprint).dry_run(true).min_count(1).max_count(1))
                    .instance_type(candidate.instance_type.name.as_str().into())
                    .network_interfaces(interface.build())
                    .set_tag_specifications(Some(build_tag_specifications(resources, &blueprint.tags)));
                match accept_dry_run(self.call_api("RunInstances:DryRun", || request.clone().send()).await) {
                    Err(error) if !error.is_transient() && !error.is_propagation_delay() => {
                        first_error.get_or_insert(error)
                    }
                    outcome => return outcome,
                };
            }
        }
        first_error.map_or(Ok(()), Err)
    }
}

fn convert_disk(mapping: LaunchTemplateBlockDeviceMappingRequest) -> BlockDeviceMapping {
    let ebs = mapping.ebs.map(|ebs| {
        EbsBlockDevice::builder()
            .set_encrypted(ebs.encrypted)
            .set_kms_key_id(ebs.kms_key_id)
            .set_snapshot_id(ebs.snapshot_id)
            .set_iops(ebs.iops)
            .set_throughput(ebs.throughput)
            .set_volume_size(ebs.volume_size)
            .set_volume_type(ebs.volume_type)
            .build()
    });
    BlockDeviceMapping::builder().set_device_name(mapping.device_name).set_ebs(ebs).build()
}
