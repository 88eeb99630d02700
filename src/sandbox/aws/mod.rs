//! Simulated AWS: one account in one region, behind the services' real wire protocols.

mod events;
mod faults;
mod fleet;
mod groups;
mod iam;
mod images;
mod instances;
mod listing;
mod network;
mod policy;
mod queue;
mod services;
mod templates;
mod throttle;
mod types;
mod wire;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::Bytes;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::events::read_event_rules;
pub use self::faults::Fault;
use self::faults::{CallRecord, StallPhase};
pub use self::instances::{ExternalInstance, InstanceEvent};
use self::policy::{AccessRequest, Policy};
use self::wire::{ApiResult, Request, build_error, parse_number};
use super::hardware::Region;
use super::kubelet::SimulatedMachine;
use super::world::World;

/// The interval at which instance state transitions and long polls are checked.
const POLL_INTERVAL: Duration = Duration::from_millis(25);

/// The endpoints of the cluster and the simulator.
pub struct Endpoints {
    pub aws: String,
    pub cluster: String,
    pub cluster_authority: String,
}

pub struct CloudState {
    pub world: World,
    pub faults: Vec<Fault>,
    pub calls: Vec<CallRecord>,
    pub instances: BTreeMap<String, instances::Instance>,
    pub templates: BTreeMap<String, Arc<templates::LaunchTemplate>>,
    pub profiles: BTreeMap<String, iam::InstanceProfile>,
    pub queue: queue::Queue,
    region: Arc<Region>,
    endpoints: Endpoints,
    policy: Policy,
    buckets: throttle::TokenBuckets,
    activities: HashMap<String, groups::ScalingActivity>,
    /// By client token: the hash of the request, and its response.
    fleets: HashMap<String, (u64, Value)>,
    /// Cancelled to resume stalled calls.
    stall_token: CancellationToken,
    launch_sender: UnboundedSender<SimulatedMachine>,
    id_counter: u32,
}

#[derive(Clone)]
pub struct Aws(Arc<Mutex<CloudState>>);

impl Aws {
    /// Each launched instance is sent to `launch_sender`.
    pub fn new(
        region: Region,
        world: World,
        endpoints: Endpoints,
        launch_sender: UnboundedSender<SimulatedMachine>,
    ) -> anyhow::Result<Self> {
        Ok(Self(Arc::new(Mutex::new(CloudState {
            policy: Policy::from_template(&region.name)?,
            profiles: iam::build_initial_profiles(),
            region: Arc::new(region),
            world,
            endpoints,
            launch_sender,
            faults: Vec::new(),
            calls: Vec::new(),
            instances: BTreeMap::new(),
            templates: BTreeMap::new(),
            queue: queue::Queue::default(),
            buckets: throttle::TokenBuckets::default(),
            fleets: HashMap::new(),
            activities: HashMap::new(),
            stall_token: CancellationToken::new(),
            id_counter: 0,
        }))))
    }

    pub fn lock(&self) -> MutexGuard<'_, CloudState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn build_router(&self) -> axum::Router {
        axum::Router::new().fallback(serve_request).with_state(self.clone())
    }

    /// Applies the instance state transitions that are due, every `POLL_INTERVAL`.
    pub async fn run_timers(self) {
        loop {
            sleep(POLL_INTERVAL).await;
            self.lock().apply_due_transitions(Instant::now());
        }
    }

    async fn handle_call(&self, request: &Request) -> ApiResult {
        let name = format!("{}{}", request.action, if request.is_dry_run() { ":DryRun" } else { "" });
        let call = CallRecord::new(name, &request.input);
        let (fault, index, stall_token) = {
            let mut cloud = self.lock();
            let fault = faults::consume_fault(&mut cloud.faults, &call.action);
            cloud.calls.push(call);
            (fault, cloud.calls.len() - 1, cloud.stall_token.clone())
        };
        let stall = async |phase| {
            if fault.stall == Some(phase) {
                self.lock().calls[index].outcome = "stalled".into();
                stall_token.cancelled().await;
            }
        };
        if !fault.delay_seconds.0.is_zero() {
            sleep(fault.delay_seconds.0).await;
        }
        stall(StallPhase::Before).await;
        let skipped = fault.empty || (fault.error.is_some() && !fault.takes_effect);
        let mut reply = if skipped { Ok(json!({})) } else { self.execute_request(request).await };
        if let Some(code) = &fault.error {
            reply = build_error(code, "The sandbox injected this failure.");
        }
        stall(StallPhase::After).await;
        let call = &mut self.lock().calls[index];
        (call.outcome, call.message) = match &reply {
            Ok(_) => ("ok".into(), String::new()),
            Err(failure) => (failure.code.clone(), failure.message.clone()),
        };
        reply
    }

    async fn execute_request(&self, request: &Request) -> ApiResult {
        if request.action == "ReceiveMessage" {
            let wait = parse_number(&request.input["WaitTimeSeconds"]).unwrap_or_default().clamp(0.0, 20.0);
            let deadline = Instant::now() + Duration::from_secs_f64(wait);
            while Instant::now() < deadline && !self.lock().queue.has_visible_message() {
                sleep(POLL_INTERVAL).await;
            }
        }
        self.lock().dispatch_request(request)
    }
}

async fn serve_request(State(aws): State<Aws>, head: http::request::Parts, body: Bytes) -> Response {
    let request = Request::parse(&head, &body);
    // A long poll is cancelled with its connection. Any other call completes even if the caller disconnects.
    let is_poll = request.action == "ReceiveMessage";
    let call = async move { request.build_response(aws.handle_call(&request).await) };
    if is_poll {
        return call.await;
    }
    tokio::spawn(call).await.unwrap_or_else(|_| http::StatusCode::INTERNAL_SERVER_ERROR.into_response())
}

impl CloudState {
    /// Removes all faults and resumes stalled calls.
    pub fn clear_faults(&mut self) {
        self.faults.clear();
        std::mem::take(&mut self.stall_token).cancel();
    }

    fn dispatch_request(&mut self, request: &Request) -> ApiResult {
        match (request.service.as_str(), request.action.as_str()) {
            ("ec2", _) => self.handle_ec2_call(request),
            ("autoscaling", _) => self.handle_auto_scaling_call(request),
            ("eks", "DescribeNodegroup") => self.describe_nodegroup(request),
            ("iam", _) => self.handle_iam_call(request),
            ("sqs", _) => self.handle_sqs_call(request),
            ("sts", _) => services::handle_sts_call(request),
            ("ssm", "GetParameter") => self.get_parameter(request),
            ("pricing", "GetProducts") => self.get_products(request),
            ("eks", "DescribeCluster") => self.describe_cluster(request),
            ("eks", "DescribeAccessEntry") => self.describe_access_entry(request),
            ("events", _) => self.handle_events_call(request),
            ("servicequotas", "GetServiceQuota") => self.get_service_quota(request),
            ("arc-zonal-shift", "GetManagedResource") => self.get_managed_resource(request),
            ("", _) => build_error("MissingAuthenticationToken", "The request is not signed."),
            _ => self.reject_unsimulated(request),
        }
    }

    fn handle_ec2_call(&mut self, request: &Request) -> ApiResult {
        if !self.world.unthrottled {
            self.buckets.admit_request(request, Instant::now())?;
        }
        if request.action.starts_with("Describe") {
            self.authorize(AccessRequest::from_request(request, "*"))?;
            request.stop_if_dry_run()?;
        }
        match request.action.as_str() {
            "CreateFleet" => self.create_fleet(request),
            "CreateLaunchTemplate" => self.create_launch_template(request),
            "CreateTags" => self.create_tags(request),
            "DeleteLaunchTemplate" => self.delete_launch_template(request),
            "DescribeAvailabilityZones" => self.describe_availability_zones(),
            "DescribeCapacityReservations" => self.describe_capacity_reservations(request),
            "DescribeImages" => self.describe_images(request),
            "DescribeInstances" => self.describe_instances(request),
            "DescribeInstanceStatus" => self.describe_instance_status(request),
            "DescribeInstanceTypeOfferings" => self.describe_instance_type_offerings(request),
            "DescribeInstanceTypes" => self.describe_instance_types(request),
            "DescribeLaunchTemplates" => self.describe_launch_templates(request),
            "DescribeLaunchTemplateVersions" => self.describe_launch_template_versions(request),
            "DescribePlacementGroups" => self.describe_placement_groups(request),
            "DescribeSecurityGroups" => self.describe_security_groups(request),
            "DescribeSpotPriceHistory" => self.describe_spot_price_history(request),
            "DescribeSubnets" => self.describe_subnets(request),
            "RunInstances" if request.is_dry_run() => self.dry_run_instances(request),
            "TerminateInstances" => self.terminate_instances(request),
            _ => self.reject_unsimulated(request),
        }
    }

    fn reject_unsimulated(&self, request: &Request) -> ApiResult {
        self.authorize(AccessRequest::from_request(request, "*"))?;
        build_error("InvalidAction", format!("The sandbox does not simulate {}:{}.", request.service, request.action))
    }

    /// Returns a unique ID with `prefix`. IDs sort in creation order.
    fn generate_id(&mut self, prefix: &str) -> String {
        self.id_counter += 1;
        format!("{prefix}-0{:06x}{:010x}", self.id_counter, fastrand::u64(..1 << 40))
    }
}

/// Returns a hash of `value` that is stable within one build.
fn compute_hash(value: &impl std::hash::Hash) -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default(), value)
}
