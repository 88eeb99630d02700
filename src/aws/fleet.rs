//! One CreateFleet call for one claim.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_sdk_ec2::operation::create_fleet::CreateFleetOutput;
use aws_sdk_ec2::operation::create_fleet::builders::CreateFleetFluentBuilder;
use aws_sdk_ec2::types::{
    FleetLaunchTemplateConfigRequest, FleetLaunchTemplateOverridesRequest, FleetLaunchTemplateSpecificationRequest,
    FleetReservationType, FleetType, LaunchTemplateAndOverridesResponse, OnDemandOptionsRequest,
    ReservedCapacityOptionsRequest, ResourceType, SpotOptionsRequest, TagSpecification,
    TargetCapacitySpecificationRequest,
};
use futures::future::try_join_all;
use kube::ResourceExt;

use super::instances::{CLAIM_TAG, CLAIM_UID_TAG};
use super::templates::{LaunchTemplate, LaunchTemplateSpec};
use super::{Aws, Error, Instance, to_ec2_tags};
use crate::api::{Labels, NodeClaim, Taint, labels};
use crate::bootstrap::{self, ClusterConfig};
use crate::catalog::{CapacityType, InstanceType, NodeClass, Reservation};

const ACTION: &str = "CreateFleet";
/// EC2's limit for one call.
const MAX_TEMPLATES: usize = 50;
/// A claim that asks for this resource gets a Nitro enclave.
const ENCLAVE_SLOTS: &str = "eks.amazonaws.com/nip-slots";

/// One EC2 capacity pool from which the instance may be launched.
#[derive(Clone, Debug)]
pub struct FleetCandidate<'a> {
    pub instance_type: &'a InstanceType,
    pub zone: &'a str,
    pub subnet: &'a str,
    pub capacity_type: CapacityType,

    pub reservation: Option<Arc<Reservation>>,
}

/// The parameters for launching a claim's instance.
pub struct FleetParams<'a> {
    pub claim: &'a NodeClaim,
    pub class: &'a NodeClass,
    pub cluster: &'a ClusterConfig,
    /// In order of preference, all of the same capacity type.
    pub candidates: &'a [FleetCandidate<'a>],
    /// Whether reservations are used only by launches that target them.
    pub manages_reservations: bool,
}

/// Launch parameters with the launch template specs that they need.
pub struct PreparedFleet<'a> {
    pub(super) params: FleetParams<'a>,
    /// Keyed by digest. Each spec has the indexes of its candidates in `params.candidates`.
    pub(super) templates: BTreeMap<String, (LaunchTemplateSpec, Vec<usize>)>,
}

/// The templates created in EC2, in the order of `PreparedFleet::templates`.
pub struct FleetTemplates(pub(super) Vec<LaunchTemplate>);

/// If `instance` is `None`, EC2 has launched nothing for this call, and never will.
pub struct FleetResult {
    pub instance: Option<Instance>,
    pub errors: Vec<FleetError>,
}

/// The error for which EC2 skipped one candidate or, without a `candidate_index`, all of them.
pub struct FleetError {
    pub candidate_index: Option<usize>,
    pub error: Error,
}

impl Aws {
    /// Waits until the rate limiter allows one `launch_instance` call.
    pub async fn wait_for_launch_token(&self) {
        self.account.caller.wait_for_token(ACTION).await;
    }

    pub fn prepare_fleet<'a>(&self, params: FleetParams<'a>) -> Result<PreparedFleet<'a>, bootstrap::Error> {
        let FleetParams { claim, class, cluster, candidates, .. } = params;
        let (node_labels, taints) = (build_boot_labels(&params), build_boot_taints(claim));
        let requests =
            |resource| claim.spec.resources.as_ref().is_some_and(|resources| resources.requests.contains_key(resource));
        let tags = self.build_tags(class, (labels::NODE_POOL, claim.get_pool_name().unwrap_or_default()));
        let mut templates: BTreeMap<String, (LaunchTemplateSpec, Vec<usize>)> = BTreeMap::new();
        let mut digests = BTreeMap::new();
        for (rank, FleetCandidate { instance_type, reservation, capacity_type, .. }) in candidates.iter().enumerate() {
            let facts = &instance_type.facts;
            let Some(image) = class.find_image(instance_type) else { continue };
            let max_pods = class.compute_max_pods(facts, &self.settings.to_sizing_options());
            let local_disks = class.get_local_storage(facts).is_some();
            let efa_interfaces = facts.efa_interfaces.filter(|_| requests(NodeClass::EFA)).unwrap_or(0);
            let key = (&image.id, max_pods, local_disks, efa_interfaces, reservation.as_ref().map(|r| &r.id));
            if !digests.contains_key(&key) && digests.len() < MAX_TEMPLATES {
                let node = bootstrap::NodeParams { labels: &node_labels, taints: &taints, max_pods, local_disks };
                let template_spec = LaunchTemplateSpec {
                    image: image.id.clone(),
                    user_data: bootstrap::render_user_data(class, cluster, node)?,
                    disks: class.build_disks(instance_type),
                    tags: tags.clone(),
                    enclave: requests(ENCLAVE_SLOTS),
                    ipv6: cluster.is_ipv6(),
                    is_spot: *capacity_type == CapacityType::Spot,
                    tenancy: claim.get_label(labels::TENANCY).unwrap_or("default").into(),
                    partition: claim.get_label(labels::PLACEMENT_PARTITION).and_then(|number| number.parse().ok()),
                    reservation: reservation.clone(),
                    avoids_reservations: params.manages_reservations,
                    efa_interfaces,
                };
                let digest = template_spec.compute_digest(class);
                digests.insert(key, digest.clone());
                templates.entry(digest).or_insert((template_spec, Vec::new()));
            }
            if let Some((_, ranks)) = digests.get(&key).and_then(|digest| templates.get_mut(digest)) {
                ranks.push(rank);
            }
        }
        Ok(PreparedFleet { params, templates })
    }

    pub async fn create_templates(&self, fleet: &PreparedFleet<'_>) -> Result<FleetTemplates, Error> {
        let creations = fleet
            .templates
            .iter()
            .map(|(digest, (template_spec, _))| self.ensure_template(digest, template_spec, fleet.params.class));
        try_join_all(creations.collect::<Vec<_>>()).await.map(FleetTemplates)
    }

    /// Calls with the same `token` launch at most one instance. After a transient error, the instance may or may not
    /// exist. Does not retry, because a rejection of a later attempt would hide that uncertainty from the caller.
    pub async fn launch_instance(
        &self,
        fleet: &PreparedFleet<'_>,
        templates: &FleetTemplates,
        token: &str,
    ) -> Result<FleetResult, Error> {
        let request = self.build_fleet_request(fleet, templates).client_token(token);
        let response = self.account.caller.send_request(ACTION, &|| request.clone().send()).await;
        let launched = parse_fleet_response(
            response.inspect_err(|error| self.invalidate_missing_templates(fleet, error))?,
            &fleet.params,
        )?;
        launched.errors.iter().for_each(|fleet_error| self.invalidate_missing_templates(fleet, &fleet_error.error));
        Ok(launched)
    }

    pub(super) fn invalidate_missing_templates(&self, fleet: &PreparedFleet, error: &Error) {
        if error.is_missing_template() {
            fleet.templates.keys().for_each(|digest| self.invalidate_template(digest));
        }
    }

    pub(super) fn build_fleet_request(
        &self,
        fleet: &PreparedFleet,
        templates: &FleetTemplates,
    ) -> CreateFleetFluentBuilder {
        let FleetParams { claim, class, candidates, .. } = fleet.params;
        let configs = fleet.templates.values().zip(&templates.0).map(|((template_spec, ranks), template)| {
            let overrides = ranks.iter().map(|rank| {
                let candidate = &candidates[*rank];
                FleetLaunchTemplateOverridesRequest::builder()
                    .instance_type(candidate.instance_type.name.as_str().into())
                    .subnet_id(candidate.subnet)
                    .availability_zone(candidate.zone)
                    .image_id(&template_spec.image)
                    .priority(*rank as f64)
                    .build()
            });
            let template = FleetLaunchTemplateSpecificationRequest::builder()
                .launch_template_id(&template.id)
                .version(&template.version);
            let config = FleetLaunchTemplateConfigRequest::builder().launch_template_specification(template.build());
            config.set_overrides(Some(overrides.collect())).build()
        });
        let mut tags = self.build_tags(class, (labels::NODE_POOL, claim.get_pool_name().unwrap_or_default()));
        tags.extend(
            claim
                .uid()
                .map(|uid| [(CLAIM_UID_TAG.into(), uid), (CLAIM_TAG.into(), claim.name_any())])
                .into_iter()
                .flatten(),
        );
        let is_relaxed = claim.get_annotation(labels::MIN_VALUES_RELAXED) == Some("true");
        let request = (self.ec2().create_fleet().r#type(FleetType::Instant))
            .set_launch_template_configs(Some(configs.collect()))
            .set_tag_specifications(Some(build_tag_specifications(
                [ResourceType::Instance, ResourceType::Volume, ResourceType::Fleet],
                &tags,
            )))
            .set_context(class.spec.context.clone().filter(|_| !is_relaxed));
        let best = candidates.first();
        let (target, request) =
            match (best.map(|best| best.capacity_type), best.and_then(|best| best.reservation.as_deref())) {
                (_, Some(Reservation { is_block: true, .. })) => ("capacity-block", request),
                (_, Some(Reservation { is_interruptible: true, .. })) => {
                    let kinds = ReservedCapacityOptionsRequest::builder()
                        .reservation_types(FleetReservationType::InterruptibleCapacityReservation);
                    ("reserved-capacity", request.reserved_capacity_options(kinds.build()))
                }
                (Some(CapacityType::Spot), _) => {
                    let has_price_overlay = claim.get_annotation(labels::PRICE_OVERLAY_APPLIED).is_some();
                    let strategy =
                        if has_price_overlay { "capacity-optimized-prioritized" } else { "price-capacity-optimized" };
                    (
                        "spot",
                        request
                            .spot_options(SpotOptionsRequest::builder().allocation_strategy(strategy.into()).build()),
                    )
                }
                // The candidate order accounts for CPU credits, overlays and free addresses, which `lowest-price` would
                // ignore.
                _ => (
                    "on-demand",
                    request.on_demand_options(
                        OnDemandOptionsRequest::builder().allocation_strategy("prioritized".into()).build(),
                    ),
                ),
            };
        let target = TargetCapacitySpecificationRequest::builder()
            .total_target_capacity(1)
            .default_target_capacity_type(target.into());
        request.target_capacity_specification(target.build())
    }
}

pub(super) fn build_tag_specifications(resources: [ResourceType; 3], tags: &Labels) -> Vec<TagSpecification> {
    resources
        .map(|resource| TagSpecification::builder().resource_type(resource).set_tags(to_ec2_tags(tags)).build())
        .into()
}

/// Returns the labels that the kubelet registers with. It may not set labels in Kubernetes' own domains, and those that
/// depend on the candidate that EC2 selects are not known yet. Both kinds are added at registration.
fn build_boot_labels(params: &FleetParams) -> Labels {
    let mut labels = params.claim.labels().clone();
    labels.retain(|key, _| {
        let is_reserved = labels::is_in_domain(key, "kubernetes.io") || labels::is_in_domain(key, "k8s.io");
        key == labels::NODE_POOL || !(is_reserved || labels::is_well_known(key))
    });
    labels.extend(params.candidates.first().map(|best| (labels::CAPACITY_TYPE.into(), best.capacity_type.to_string())));
    labels.insert(labels::DO_NOT_SYNC_TAINTS.into(), "true".into());
    labels
}

fn build_boot_taints(claim: &NodeClaim) -> Vec<Taint> {
    // With NoExecute, a lagging controller manager or kubelet would evict pods bound just after its removal.
    let unregistered =
        Taint { key: labels::UNREGISTERED_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() };
    let claim_taints = claim.spec.taints.iter().chain(&claim.spec.startup_taints).flatten();
    let claim_taints = claim_taints
        .filter(|taint| taint.key != unregistered.key)
        .map(|taint| Taint { time_added: None, ..taint.clone() });
    claim_taints.chain([unregistered.clone()]).collect()
}

fn parse_fleet_response(response: CreateFleetOutput, params: &FleetParams) -> Result<FleetResult, Error> {
    let find_rank = |used: Option<&LaunchTemplateAndOverridesResponse>| {
        let used = used?.overrides()?;
        params.candidates.iter().position(|candidate| {
            used.instance_type().is_some_and(|name| name.as_str() == candidate.instance_type.name)
                && (used.subnet_id() == Some(candidate.subnet) || used.availability_zone() == Some(candidate.zone))
        })
    };
    let errors = response.errors().iter().map(|fleet_error| FleetError {
        candidate_index: find_rank(fleet_error.launch_template_and_overrides()),
        error: Error::new(
            ACTION,
            fleet_error.error_code().unwrap_or_default(),
            fleet_error.error_message().unwrap_or_default(),
        ),
    });
    let errors: Vec<_> = errors.collect();
    let Some((id, launched)) =
        response.instances().iter().find_map(|launched| Some((launched.instance_ids().first()?, launched)))
    else {
        return if errors.is_empty() {
            Err(Error::incomplete(ACTION))
        } else {
            Ok(FleetResult { instance: None, errors })
        };
    };
    // An instance that matches no candidate is found by its tag on the next attempt.
    let candidate =
        &params.candidates[find_rank(launched.launch_template_and_overrides()).ok_or(Error::incomplete(ACTION))?];
    let instance = Instance {
        subnet: Some(candidate.subnet.into()),
        image: params.class.find_image(candidate.instance_type).map(|image| image.id.clone()),
        reservation: candidate.reservation.as_ref().map(|reservation| reservation.id.clone()),
        ..Instance::new_pending(
            id.clone(),
            candidate.instance_type.name.clone(),
            candidate.zone.into(),
            candidate.capacity_type,
        )
    };
    Ok(FleetResult { instance: Some(instance), errors })
}
