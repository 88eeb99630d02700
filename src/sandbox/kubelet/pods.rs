//! The lifecycle of pods on simulated nodes: admission, start, readiness and termination.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::api::{Api, ObjectMeta};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::capacity::{ResourceAmounts, parse_quantity};
use super::{Kubelets, PowerState, SimulatedMachine, format_now, retry_transient};
use crate::sandbox::world::{Seconds, matches_any};

/// Annotations that control a pod's simulated behaviour.
const RUN_SECONDS: &str = "sandbox.dovetail.sh/run-seconds";
const STOP_SECONDS: &str = "sandbox.dovetail.sh/stop-seconds";
const UNREADY: &str = "sandbox.dovetail.sh/unready";

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
struct Pod {
    metadata: ObjectMeta,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    resources: Requests,
    overhead: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    image: String,
    resources: Requests,
    ports: Vec<core::ContainerPort>,
    restart_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Requests {
    requests: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Deserialize)]
struct Condition {
    r#type: String,
    status: String,
}

/// The state of one simulated kubelet.
pub struct KubeletState {
    machine: Arc<SimulatedMachine>,
    pub allocatable: ResourceAmounts,
    /// By uid.
    pods: HashMap<String, TrackedPod>,
}

struct TrackedPod {
    path: String,
    /// Both are empty once the pod has ended or been rejected.
    requests: ResourceAmounts,
    ports: Vec<core::ContainerPort>,
    ready_from: Instant,
    stopping: bool,
}

/// A write about a pod that a kubelet sends to the API server.
enum PodUpdate {
    Status(Value),
    Delete,
}

type PodUpdates = Vec<(Duration, PodUpdate)>;

impl Kubelets {
    pub(super) async fn watch_pods(self: &Arc<Self>) {
        let bound = watcher::Config::default().fields("spec.nodeName!=");
        let mut events = watcher(Api::<Pod>::all(self.api.0.clone()), bound).default_backoff().boxed();
        let mut listed = HashSet::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(pod)) => {
                    listed.insert(pod.uid().to_owned());
                    self.handle_pod_event(&pod);
                }
                Ok(watcher::Event::InitDone) => {
                    self.lock_nodes().values_mut().for_each(|node| node.pods.retain(|uid, _| listed.contains(uid)));
                }
                Ok(watcher::Event::Apply(pod)) => self.handle_pod_event(&pod),
                Ok(watcher::Event::Delete(pod)) => {
                    if let Some(node) = self.lock_nodes().get_mut(&pod.spec.node_name) {
                        node.pods.remove(pod.uid());
                        node.publish_pod_count();
                    }
                }
                // The watcher tries again by itself.
                Err(_) => {}
            }
        }
    }

    /// Deletes the pods of the deleted Node `node_name`. Kubernetes' pod garbage collector would wait a minute first.
    pub(super) fn delete_orphaned_pods(self: &Arc<Self>, node_name: &str) {
        let node = self.lock_nodes().remove(node_name);
        for (uid, tracked) in node.into_iter().flat_map(|node| node.pods) {
            let failed = PodUpdate::Status(json!({"phase": "Failed"}));
            self.spawn_updates(tracked.path, uid, vec![(Duration::ZERO, failed), (Duration::ZERO, PodUpdate::Delete)]);
        }
    }

    fn handle_pod_event(self: &Arc<Self>, pod: &Pod) {
        let sync_pod = |node: &mut KubeletState| {
            let updates = node.sync_pod(pod);
            node.publish_pod_count();
            updates
        };
        let updates = self.lock_nodes().get_mut(&pod.spec.node_name).map(sync_pod).unwrap_or_default();
        if !updates.is_empty() {
            self.spawn_updates(pod.format_path(), pod.uid().into(), updates);
        }
    }

    fn spawn_updates(self: &Arc<Self>, path: String, uid: String, updates: PodUpdates) {
        let kubelets = self.clone();
        tokio::spawn(async move {
            let (api, status_path) = (&kubelets.api, format!("{path}/status"));
            for (delay, update) in updates {
                sleep(delay).await;
                let _permit = kubelets.pod_writes.acquire().await;
                // The uid keeps a late write from affecting a replacement pod of the same name.
                match update {
                    PodUpdate::Status(status) => {
                        let patch = json!({"metadata": {"uid": uid}, "status": status});
                        retry_transient(|| api.strategic_merge_patch(&status_path, &patch)).await
                    }
                    PodUpdate::Delete => {
                        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
                        retry_transient(|| api.delete(&path, &options)).await
                    }
                };
            }
        });
    }
}

impl KubeletState {
    pub fn new(machine: Arc<SimulatedMachine>) -> Self {
        Self { allocatable: machine.compute_allocatable(), machine, pods: HashMap::new() }
    }

    fn publish_pod_count(&self) {
        let running = self.pods.values().filter(|tracked| !tracked.requests.is_empty());
        self.machine.pod_count.store(running.count() as u64, Ordering::Relaxed);
    }

    fn sync_pod(&mut self, pod: &Pod) -> PodUpdates {
        let ended = ["Succeeded", "Failed"].contains(&pod.status.phase.as_str());
        let is_new = !self.pods.contains_key(pod.uid());
        let rejection = is_new.then(|| self.find_rejection(pod)).flatten();
        let world = &self.machine.world;
        let tracked = self.pods.entry(pod.uid().into()).or_insert_with(|| TrackedPod {
            path: pod.format_path(),
            requests: pod.compute_requests(),
            ports: pod.list_host_ports().cloned().collect(),
            ready_from: Instant::now() + world.pod_ready_seconds.0,
            stopping: false,
        });
        if ended || rejection.is_some() {
            (tracked.requests, tracked.ports) = Default::default();
        }
        if *self.machine.power.borrow() != PowerState::On || tracked.stopping {
            return Vec::new();
        }
        if pod.metadata.deletion_timestamp.is_some() {
            tracked.stopping = true;
            return pod.plan_stop(ended);
        }
        let healthy = !self.machine.has_unready_image
            && !pod.annotations().contains_key(UNREADY)
            && !pod.spec.containers.iter().any(|container| matches_any(&world.unready_images, &container.image));
        match rejection {
            _ if ended => Vec::new(),
            Some((reason, message)) => {
                let status =
                    json!({"phase": "Failed", "reason": reason, "message": format!("Pod was rejected: {message}")});
                vec![(Duration::ZERO, PodUpdate::Status(status))]
            }
            None if is_new => pod.plan_start(&self.machine, healthy),
            // Also restores the readiness of pods that the node controller marks unready while a node is new.
            None if pod.status.phase == "Running" && pod.is_ready() != healthy => {
                let delay =
                    tracked.ready_from.saturating_duration_since(Instant::now()).max(Duration::from_millis(100));
                vec![(delay, PodUpdate::Status(pod.build_readiness_status(healthy)))]
            }
            None => Vec::new(),
        }
    }

    /// The reason and the message with which a kubelet would reject the pod.
    fn find_rejection(&self, pod: &Pod) -> Option<(String, String)> {
        for (resource, requested) in pod.compute_requests().into_iter().filter(|(_, requested)| *requested > 0) {
            let used: i64 = self.pods.values().filter_map(|tracked| tracked.requests.get(&resource)).sum();
            let capacity = self.allocatable.get(&resource).copied().unwrap_or_default();
            if requested > capacity - used {
                let numbers = format!("requested: {requested}, used: {used}, capacity: {capacity}");
                return Some((
                    format!("OutOf{resource}"),
                    format!("Node didn't have enough resource: {resource}, {numbers}"),
                ));
            }
        }
        let is_wildcard = |port: &core::ContainerPort| matches!(port.host_ip.as_deref(), None | Some("0.0.0.0"));
        let is_in_use = |requested_port: &core::ContainerPort| {
            self.pods.values().flat_map(|tracked| &tracked.ports).any(|used_port| {
                (used_port.host_port, &used_port.protocol) == (requested_port.host_port, &requested_port.protocol)
                    && (is_wildcard(used_port)
                        || is_wildcard(requested_port)
                        || used_port.host_ip == requested_port.host_ip)
            })
        };
        pod.list_host_ports()
            .any(is_in_use)
            .then(|| ("NodePorts".into(), "Node didn't have free ports for the pod".into()))
    }
}

impl Pod {
    fn uid(&self) -> &str {
        self.metadata.uid.as_deref().unwrap_or_default()
    }

    fn format_path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace().unwrap_or_default(), self.name_any())
    }

    fn parse_seconds(&self, annotation: &str) -> Option<Duration> {
        Some(Seconds::try_from(self.annotations().get(annotation)?.parse::<f64>().ok()?).ok()?.0)
    }

    fn is_ready(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.r#type == "Ready" && condition.status == "True")
    }

    fn list_host_ports(&self) -> impl Iterator<Item = &core::ContainerPort> {
        let sidecars = self.spec.init_containers.iter().filter(|container| container.restart_policy == "Always");
        let ports = self.spec.containers.iter().chain(sidecars).flat_map(|container| &container.ports);
        ports.filter(|port| port.host_port.is_some_and(|number| number > 0))
    }

    fn compute_requests(&self) -> ResourceAmounts {
        fn add_requests(mut sum: ResourceAmounts, addend: &BTreeMap<String, String>) -> ResourceAmounts {
            for (resource, quantity) in addend {
                let total = sum.entry(resource.clone()).or_default();
                *total = total.saturating_add(parse_quantity(resource, quantity));
            }
            sum
        }

        let (mut running, mut peaks) = (ResourceAmounts::new(), Vec::new());
        for container in &self.spec.init_containers {
            let with_container = add_requests(running.clone(), &container.resources.requests);
            if container.restart_policy == "Always" { running = with_container } else { peaks.extend(with_container) }
        }
        let mut total = self
            .spec
            .containers
            .iter()
            .fold(running, |sum, container| add_requests(sum, &container.resources.requests));
        for (resource, peak) in peaks {
            total.entry(resource).and_modify(|total| *total = peak.max(*total)).or_insert(peak);
        }
        total.extend(add_requests([("pods".into(), 1)].into(), &self.spec.resources.requests));
        add_requests(total, &self.spec.overhead)
    }

    fn build_readiness_status(&self, ready: bool) -> Value {
        let (now, status) = (format_now(), if ready { "True" } else { "False" });
        let conditions = [("Initialized", "True"), ("ContainersReady", status), ("Ready", status)];
        let conditions =
            conditions.map(|(kind, status)| json!({"type": kind, "status": status, "lastTransitionTime": now}));
        let containers = self.spec.containers.iter().map(|container| {
            json!({"name": container.name, "image": container.image, "imageID": "", "ready": ready, "restartCount": 0,
                "state": {"running": {"startedAt": now}}})
        });
        json!({"conditions": conditions, "containerStatuses": Value::from_iter(containers)})
    }

    fn plan_start(&self, machine: &SimulatedMachine, healthy: bool) -> PodUpdates {
        let mut status = self.build_readiness_status(healthy && machine.world.pod_ready_seconds.0.is_zero());
        (status["phase"], status["startTime"]) = ("Running".into(), format_now().into());
        let finish = self.parse_seconds(RUN_SECONDS).map(|run| (run, build_terminal_update("Succeeded")));
        [(Duration::ZERO, PodUpdate::Status(status))].into_iter().chain(finish).collect()
    }

    fn plan_stop(&self, ended: bool) -> PodUpdates {
        let grace = Duration::from_secs(self.metadata.deletion_grace_period_seconds.unwrap_or(0).unsigned_abs());
        let delay = self.parse_seconds(STOP_SECONDS).filter(|_| !ended).unwrap_or_default().min(grace);
        // The terminal phase is observable only if the pod has a finalizer, such as a Job's.
        match ended || self.finalizers().is_empty() {
            true => vec![(delay, PodUpdate::Delete)],
            false => vec![(delay, build_terminal_update("Failed")), (Duration::ZERO, PodUpdate::Delete)],
        }
    }
}

fn build_terminal_update(phase: &str) -> PodUpdate {
    PodUpdate::Status(
        json!({"phase": phase, "conditions": [{"type": "Ready", "status": "False", "reason": "PodCompleted"}]}),
    )
}
