//! The instance lifecycle, and the actions that describe, tag and terminate instances.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant};

use anyhow::Context;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::CloudState;
use super::listing::{Filters, NO_TAGS, ensure_all_exist, paginate};
use super::policy::AccessRequest;
use super::templates::LaunchTemplate;
use super::wire::{ApiError, ApiResult, Request, build_error, parse_tags, to_strings, to_tag_set, validate_tags};
use crate::sandbox::hardware::InstanceType;
use crate::sandbox::kubelet::{ImageFamily, PowerState, SimulatedMachine, VolumeSizes};
use crate::sandbox::rest::as_array;
use crate::sandbox::world::{ACCOUNT, Tags, VPC, matches_any};

const NOT_FOUND: &str = "InvalidInstanceID.NotFound";
const MAX_PENDING_TIME: Duration = Duration::from_secs(5);
const INTERRUPTION_NOTICE: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum InstanceState {
    #[default]
    Pending = 0,
    Running = 16,
    ShuttingDown = 32,
    Terminated = 48,
    Stopped = 80,
}

impl InstanceState {
    fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::ShuttingDown => "shutting-down",
            Self::Terminated => "terminated",
            Self::Stopped => "stopped",
        }
    }

    fn to_json(self) -> Value {
        json!({"code": self as u8, "name": self.as_str()})
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Instance {
    pub id: String,
    pub state: InstanceState,
    pub instance_type: String,
    /// `on-demand`, `spot` or `reserved`.
    pub capacity_type: String,
    pub price: f64,
    pub zone: String,
    pub subnet: String,
    pub image: String,
    pub node_name: String,
    pub tags: Tags,
    pub template: Arc<LaunchTemplate>,
    pub client_token: String,
    pub group: Option<String>,
    pub reservation: Option<String>,
    pub placement_group: Option<String>,
    pub partition: Option<u64>,
    pub launched: Timestamp,
    pub ended: Option<Timestamp>,
    /// The code and message of `StateReason`.
    pub reason: Option<(&'static str, &'static str)>,
    /// Why it runs but does not join the cluster.
    pub problem: Option<String>,
    pub impaired_since: Option<Timestamp>,
    pub retires: Option<Timestamp>,
    #[serde(skip)]
    pub hardware: Arc<InstanceType>,
    #[serde(skip)]
    pub address: String,
    #[serde(skip)]
    pub next: Option<(Instant, InstanceState)>,
    #[serde(skip)]
    pub power: watch::Sender<PowerState>,
    #[serde(skip)]
    pub pod_count: Arc<AtomicU64>,
}

/// An event that the control API injects into an instance.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum InstanceEvent {
    SpotWarning,
    ReservationWarning,
    Rebalance,
    Retirement,
    Impair,
    /// The kubelet stops; the instance runs on.
    Freeze,
    Stop,
    Terminate,
}

/// An instance that another party launches, such as a node group or another cluster.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ExternalInstance {
    instance_type: String,
    zone: Option<String>,
    #[serde(default)]
    tags: Tags,
    /// As on an image of one's own, anything that is no known bootstrap gives a node without labels or taints.
    #[serde(default)]
    user_data: String,
    /// How much earlier it claims to have been launched.
    #[serde(default)]
    age_seconds: crate::sandbox::world::Seconds,
    #[serde(default)]
    never_join: bool,
}

impl CloudState {
    pub(super) fn list_live_instances(&self) -> impl Iterator<Item = &Instance> {
        self.instances.values().filter(|instance| instance.state != InstanceState::Terminated)
    }

    /// Starts `instance` and returns its ID. It does not join if `problem` is set, and shuts down if a KMS key is
    /// denied.
    pub(super) fn start_instance(
        &mut self,
        mut instance: Instance,
        family: Option<ImageFamily>,
        image_name: &str,
    ) -> String {
        let id = self.generate_id("i");
        let [_, b, c, d] = self.id_counter.to_be_bytes();
        let domain = match self.region.name.as_str() {
            "us-east-1" => "ec2.internal".into(),
            region => format!("{region}.compute.internal"),
        };
        instance.id.clone_from(&id);
        instance.address = format!("10.{b}.{c}.{d}");
        instance.node_name = format!("ip-10-{b}-{c}-{d}.{domain}");
        instance.instance_type.clone_from(&instance.hardware.name);
        instance.next =
            Some((Instant::now() + MAX_PENDING_TIME.min(self.world.boot_seconds.0 / 4), InstanceState::Running));

        let data = &instance.template.data;
        let volumes = as_array(&data["BlockDeviceMapping"]);
        let volume_keys = volumes.iter().map(|volume| volume["Ebs"]["KmsKeyId"].as_str());
        let keys = volume_keys.chain(volumes.is_empty().then_some(None));
        let mut keys = keys.filter_map(|key| key.or(self.world.default_kms_key.as_deref()));
        if keys.any(|key| matches_any(&self.world.denied_kms_keys, key)) {
            let message = "Client.InvalidKMSKey.InvalidState: The KMS key provided is in an incorrect state";
            instance.reason = Some(("Client.InvalidKMSKey.InvalidState", message));
            instance.next = Some((Instant::now() + self.world.visibility_seconds.0, InstanceState::ShuttingDown));
        } else if instance.problem.is_none() && !self.world.never_join {
            let interfaces = as_array(&data["NetworkInterface"]).iter();
            let machine = SimulatedMachine {
                name: instance.node_name.clone(),
                address: instance.address.clone(),
                provider_id: format!("aws:///{}/{id}", instance.zone),
                region: self.region.name.clone(),
                zone: instance.zone.clone(),
                zone_id: self.region.get_zone_id(&instance.zone).into(),
                hardware: instance.hardware.clone(),
                disks: VolumeSizes::from_mappings(volumes),
                efa_interfaces: interfaces
                    .filter(|interface| interface["InterfaceType"] == "efa" || interface["InterfaceType"] == "efa-only")
                    .count(),
                has_unready_image: [&instance.image, image_name]
                    .iter()
                    .any(|name| matches_any(&self.world.unready_images, name)),
                world: self.world.clone(),
                power: instance.power.subscribe(),
                pod_count: instance.pod_count.clone(),
                bootstrap: Default::default(),
            };
            match machine.with_user_data(&instance.template.user_data, family) {
                Ok(machine) => _ = self.launch_sender.send(machine),
                Err(problem) => instance.problem = Some(format!("{problem:#}")),
            }
        }
        self.instances.insert(id.clone(), instance);
        id
    }

    pub fn launch_external(&mut self, external: ExternalInstance) -> anyhow::Result<String> {
        let hardware =
            self.region.find_instance_type(&external.instance_type).context("no such instance type")?.clone();
        let mut subnets = self.world.subnets.iter();
        let (id, subnet) = subnets
            .find(|(_, subnet)| external.zone.as_ref().is_none_or(|zone| *zone == subnet.zone))
            .context("no subnet in that zone")?;
        let instance = Instance {
            capacity_type: "on-demand".into(),
            price: hardware.on_demand.unwrap_or_default(),
            zone: subnet.zone.clone(),
            subnet: id.clone(),
            image: format!("ami-{:017x}", 0),
            tags: external.tags,
            template: Arc::new(LaunchTemplate { user_data: external.user_data, ..LaunchTemplate::default() }),
            launched: Timestamp::now() - external.age_seconds.0,
            problem: external.never_join.then(|| "it was launched not to join".into()),
            hardware,
            ..Instance::default()
        };
        Ok(self.start_instance(instance, None, ""))
    }

    pub(super) fn apply_due_transitions(&mut self, now: Instant) {
        self.reconcile_groups(now);
        let due = self.instances.values().filter_map(|instance| {
            instance.next.filter(|(deadline, _)| *deadline <= now).map(|(_, state)| (instance.id.clone(), state))
        });
        for (id, state) in due.collect::<Vec<_>>() {
            self.set_instance_state(&id, state);
        }
    }

    fn set_instance_state(&mut self, id: &str, state: InstanceState) {
        let Some(instance) = self.instances.get_mut(id) else { return };
        (instance.state, instance.next) = (state, None);
        match state {
            InstanceState::Pending | InstanceState::Running => {}
            InstanceState::Stopped => _ = instance.power.send_replace(PowerState::Off),
            InstanceState::ShuttingDown => {
                instance.power.send_replace(PowerState::Off);
                instance.ended = Some(Timestamp::now());
                instance.next = Some((Instant::now() + self.world.shutdown_seconds.0, InstanceState::Terminated));
            }
            InstanceState::Terminated => _ = instance.power.send_replace(PowerState::Terminated),
        }
        let detail = json!({"instance-id": id, "state": state.as_str()});
        self.publish_event("aws.ec2", "EC2 Instance State-change Notification", id, detail);
    }

    pub(super) fn shut_down_instance(&mut self, id: &str) {
        if let Some(instance) = self.instances.get_mut(id).filter(|instance| instance.ended.is_none()) {
            instance.reason =
                Some(("Client.UserInitiatedShutdown", "Client.UserInitiatedShutdown: User initiated shutdown"));
            self.set_instance_state(id, InstanceState::ShuttingDown);
        }
    }

    pub fn inject_event(&mut self, id: &str, event: InstanceEvent) -> anyhow::Result<()> {
        let instance = self.instances.get_mut(id).filter(|instance| instance.ended.is_none());
        let instance = instance.context("no such instance is alive")?;
        let now = Timestamp::now();
        match event {
            InstanceEvent::SpotWarning | InstanceEvent::ReservationWarning => {
                instance.state = InstanceState::Running;
                instance.next = Some((Instant::now() + INTERRUPTION_NOTICE, InstanceState::ShuttingDown));
                instance.reason = Some(("Server.SpotInstanceTermination", "Server.SpotInstanceTermination"));
                let kind = if matches!(event, InstanceEvent::SpotWarning) { "Spot" } else { "Capacity Reservation" };
                let detail = json!({"instance-id": id, "instance-action": "terminate"});
                self.publish_event("aws.ec2", &format!("EC2 {kind} Instance Interruption Warning"), id, detail);
            }
            InstanceEvent::Rebalance => {
                self.publish_event("aws.ec2", "EC2 Instance Rebalance Recommendation", id, json!({"instance-id": id}))
            }
            InstanceEvent::Retirement => {
                let start = now + Duration::from_secs(14 * 24 * 3600);
                instance.retires = Some(start);
                let detail = json!({"service": "EC2", "eventTypeCategory": "scheduledChange", "statusCode": "upcoming",
                    "eventTypeCode": "AWS_EC2_INSTANCE_RETIREMENT_SCHEDULED", "affectedEntities": [{"entityValue": id}],
                    "startTime": start.strftime("%a, %d %b %Y %T GMT").to_string()});
                self.publish_event("aws.health", "AWS Health Event", id, detail);
            }
            // Backdated by five minutes, so that it is not treated as transient.
            InstanceEvent::Impair => instance.impaired_since = Some(now - Duration::from_secs(300)),
            InstanceEvent::Freeze => _ = instance.power.send_replace(PowerState::Off),
            InstanceEvent::Stop => self.set_instance_state(id, InstanceState::Stopped),
            InstanceEvent::Terminate => self.shut_down_instance(id),
        }
        Ok(())
    }

    /// Eventual consistency: an instance is visible from `visibility_seconds` after its launch until an hour after its
    /// shutdown.
    fn is_visible(&self, instance: &Instance) -> bool {
        let now = Timestamp::now();
        instance.launched + self.world.visibility_seconds.0 <= now
            && instance.ended.is_none_or(|ended| ended + Duration::from_secs(3600) > now)
    }

    fn ensure_visible(&self, ids: &Value) -> Result<(), ApiError> {
        ensure_all_exist(ids, NOT_FOUND, |id| self.instances.get(id).is_some_and(|instance| self.is_visible(instance)))
    }

    /// Parses the filters of a call that accepts `InstanceId`, which cannot be combined with `MaxResults`.
    fn parse_instance_filters<'a>(&self, request: &'a Request, filter_names: &[&str]) -> Result<Filters<'a>, ApiError> {
        let ids = &request.input["InstanceId"];
        if !ids.is_null() && !request.input["MaxResults"].is_null() {
            return build_error(
                "InvalidParameterCombination",
                "The parameter instancesSet cannot be used with maxResults",
            );
        }
        self.ensure_visible(ids)?;
        Ok(Filters::from_request(request, filter_names)?.with_list("instance-id", ids))
    }

    pub(super) fn describe_instances(&self, request: &Request) -> ApiResult {
        let filter_names = ["instance-id", "instance-state-name", "instance-type", "availability-zone", "client-token"];
        let filters = self.parse_instance_filters(request, &filter_names)?;
        paginate(request, "reservationSet", 5..=1000, self.instances.values(), |instance| {
            let Instance { id, state, instance_type, zone, client_token, tags, .. } = instance;
            let values = [id, state.as_str(), instance_type, zone, client_token];
            let attributes: Vec<_> = filter_names.into_iter().zip(values).collect();
            (filters.matches(&attributes, tags) && self.is_visible(instance)).then(|| {
                json!({"reservationId": id.replace("i-", "r-"), "ownerId": ACCOUNT, "instancesSet": [self.format_instance(instance)]})
            })
        })
    }

    fn format_instance(&self, instance: &Instance) -> Value {
        let data = &instance.template.data;
        let groups = super::fleet::get_security_groups(data).into_iter().map(|id| json!({"groupId": id}));
        let interfaces = as_array(&data["NetworkInterface"]).iter();
        let interfaces = interfaces
            .map(|interface| json!({"interfaceType": interface["InterfaceType"].as_str().unwrap_or("interface")}));
        // An instance whose reservation has ended continues as an on-demand instance.
        let reservation = instance.reservation.as_ref().and_then(|id| self.world.reservations.get_key_value(id));
        let reservation = reservation.filter(|(_, reservation)| reservation.is_active());
        let lifecycle = match reservation {
            Some((_, reservation)) if reservation.capacity_block => Some("capacity-block"),
            Some((_, reservation)) if reservation.interruptible => Some("interruptible-capacity-reservation"),
            _ => (instance.capacity_type == "spot").then_some("spot"),
        };
        let group = instance.placement_group.as_ref().and_then(|id| self.world.placement_groups.get(id));
        let profile =
            super::fleet::get_profile_name(data).and_then(|name| Some(self.profiles.get(name)?.format_arn(name)));
        let reason = instance.reason.filter(|_| instance.ended.is_some());
        json!({"instanceId": instance.id, "instanceType": instance.instance_type, "imageId": instance.image,
            "instanceState": instance.state.to_json(), "launchTime": instance.launched, "clientToken": instance.client_token,
            "stateReason": reason.map(|(code, message)| json!({"code": code, "message": message})),
            "privateDnsName": if instance.state == InstanceState::Running { instance.node_name.as_str() } else { "" },
            "privateIpAddress": instance.address, "subnetId": instance.subnet, "vpcId": VPC,
            "architecture": instance.hardware.to_ec2_arch(), "instanceLifecycle": lifecycle,
            "spotInstanceRequestId": (lifecycle == Some("spot")).then(|| instance.id.replace("i-", "sir-")),
            "capacityReservationId": reservation.map(|(id, _)| id),
            "capacityReservationSpecification": {"capacityReservationPreference":
                data["CapacityReservationSpecification"]["CapacityReservationPreference"].as_str().unwrap_or("open")},
            "placement": {"availabilityZone": instance.zone, "availabilityZoneId": self.region.get_zone_id(&instance.zone),
                "tenancy": data["Placement"]["Tenancy"].as_str().unwrap_or("default"), "partitionNumber": instance.partition,
                "groupId": instance.placement_group, "groupName": group.map(|group| &group.name)},
            "iamInstanceProfile": profile.map(|arn| json!({"arn": arn})), "groupSet": Value::from_iter(groups),
            "networkInterfaceSet": Value::from_iter(interfaces), "tagSet": to_tag_set(&instance.tags)})
    }

    pub(super) fn describe_instance_status(&self, request: &Request) -> ApiResult {
        if as_array(&request.input["InstanceId"]).len() > 100 {
            return build_error("InvalidParameterValue", "At most 100 instance ids can be named.");
        }
        let filter_names = ["instance-status.status", "system-status.status", "event.code", "instance-state-name"];
        let filters = self.parse_instance_filters(request, &filter_names)?;
        paginate(request, "instanceStatusSet", 5..=1000, self.instances.values(), |instance| {
            let (status, check) =
                if instance.impaired_since.is_some() { ("impaired", "failed") } else { ("ok", "passed") };
            let event = if instance.retires.is_some() { "instance-retirement" } else { "" };
            let values = [status, "ok", event, instance.state.as_str()];
            let attributes: Vec<_> =
                filter_names.into_iter().zip(values).chain([("instance-id", instance.id.as_str())]).collect();
            let is_included =
                instance.state == InstanceState::Running || request.input["IncludeAllInstances"] == "true";
            (is_included && self.is_visible(instance) && filters.matches(&attributes, NO_TAGS)).then(|| {
                json!({"instanceId": instance.id, "availabilityZone": instance.zone, "instanceState": instance.state.to_json(),
                    "instanceStatus": {"status": status,
                        "details": [{"name": "reachability", "status": check, "impairedSince": instance.impaired_since}]},
                    "systemStatus": {"status": "ok", "details": [{"name": "reachability", "status": "passed"}]},
                    "eventsSet": instance.retires.map(|start| json!([{"code": event, "notBefore": start}]))})
            })
        })
    }

    /// Returns the instance IDs in the parameter `key`, if the request is authorized to modify all of them.
    fn authorize_targets<'a>(&self, request: &'a Request, key: &str, tags: &Tags) -> Result<Vec<&'a str>, ApiError> {
        let ids = to_strings(&request.input[key]);
        if !(1..=1000).contains(&ids.len()) {
            return build_error("InvalidParameterValue", "From 1 to 1000 ids can be named.");
        }
        self.ensure_visible(&request.input[key])?;
        for id in &ids {
            let access = AccessRequest::from_request(request, self.format_ec2_arn("instance", id))
                .with_resource_tags(&self.instances[*id].tags);
            self.authorize(access.with_request_tags(tags))?;
        }
        request.stop_if_dry_run()?;
        Ok(ids)
    }

    pub(super) fn create_tags(&mut self, request: &Request) -> ApiResult {
        let added = parse_tags(&request.input["Tag"]);
        for id in self.authorize_targets(request, "ResourceId", &added)? {
            let mut tags = self.instances[id].tags.clone();
            tags.extend(added.clone());
            validate_tags(&tags)?;
            self.instances.entry(id.into()).and_modify(|instance| instance.tags = tags);
        }
        Ok(json!({"return": true}))
    }

    pub(super) fn terminate_instances(&mut self, request: &Request) -> ApiResult {
        let ids = self.authorize_targets(request, "InstanceId", NO_TAGS)?;
        if !self.world.unthrottled {
            self.buckets.admit_terminations(ids.len(), Instant::now())?;
        }
        let changes = ids.into_iter().map(|id| {
            let previous = self.instances[id].state;
            self.shut_down_instance(id);
            json!({"instanceId": id, "previousState": previous.to_json(), "currentState": self.instances[id].state.to_json()})
        });
        Ok(json!({"instancesSet": Value::from_iter(changes)}))
    }
}
