//! A Node's lifecycle: it registers, becomes Ready, renews its Lease, and is deleted after its instance terminates.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::capacity::format_quantities;
use super::pods::KubeletState;
use super::{ImageFamily, Kubelets, PowerState, SimulatedMachine, format_now, retry_transient};
use crate::sandbox::rest::as_array;
use crate::sandbox::world::build_tags;

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
/// Twice a real kubelet's interval, to reduce API server load, and well below the node monitor grace period of 50 s.
const LEASE_RENEW_INTERVAL: Duration = Duration::from_secs(20);
const LOST_AFTER: Duration = Duration::from_secs(40);

impl SimulatedMachine {
    fn format_node_path(&self) -> String {
        format!("/api/v1/nodes/{}", self.name)
    }

    /// Builds the Node, including the labels that the cloud controller and the EBS driver add.
    fn build_node(&self) -> Value {
        let (os, arch) = (if self.is_windows() { "windows" } else { "linux" }, &self.hardware.arch);
        let mut labels = self.bootstrap.labels.clone();
        labels.extend(build_tags([
            ("kubernetes.io/hostname", &self.name),
            ("kubernetes.io/arch", arch),
            ("kubernetes.io/os", os),
            ("node.kubernetes.io/instance-type", &self.hardware.name),
            ("topology.kubernetes.io/region", &self.region),
            ("topology.kubernetes.io/zone", &self.zone),
            ("topology.k8s.aws/zone-id", &self.zone_id),
            ("topology.ebs.csi.aws.com/zone", &self.zone),
        ]));
        if let Some(ImageFamily::Windows { build }) = self.bootstrap.family {
            labels.insert("node.kubernetes.io/windows-build".into(), build.into());
        }
        json!({"metadata": {"name": self.name, "labels": labels},
            "spec": {"providerID": self.provider_id, "taints": self.bootstrap.taints},
            "status": {"capacity": format_quantities(&self.compute_capacity()), "allocatable": format_quantities(&self.compute_allocatable()),
                "conditions": [build_ready_condition("False", "KubeletNotReady")],
                "addresses": [{"type": "InternalIP", "address": self.address}, {"type": "Hostname", "address": self.name}],
                "nodeInfo": {"architecture": arch, "operatingSystem": os, "osImage": "Dovetail sandbox",
                    "kubeletVersion": format!("v{}.0", self.world.kubernetes_version)}}})
    }
}

fn build_ready_condition(status: &str, reason: &str) -> Value {
    json!({"type": "Ready", "status": status, "reason": reason, "lastHeartbeatTime": format_now(), "lastTransitionTime": format_now()})
}

impl Kubelets {
    pub(super) async fn run_node_lifecycle(self: Arc<Self>, machine: Arc<SimulatedMachine>) {
        let mut power = machine.power.clone();
        tokio::select! {
            () = self.run_kubelet(&machine) => {}
            _ = power.wait_for(|power| *power != PowerState::On) => {}
        }
        power.wait_for(|power| *power != PowerState::On).await.ok();
        // A real control plane takes most of a minute to detect the missing heartbeats.
        sleep(Duration::from_secs(1)).await;
        self.set_status(&machine, json!({"conditions": [build_ready_condition("Unknown", "NodeStatusUnknown")]})).await;
        power.wait_for(|power| *power == PowerState::Terminated).await.ok();

        let path = machine.format_node_path();
        let removal_time = Instant::now() + machine.world.node_removal_seconds.0;
        while let Some(node) = retry_transient(|| self.api.get(&path)).await {
            if Instant::now() >= removal_time && node["metadata"]["deletionTimestamp"].is_null() {
                retry_transient(|| self.api.delete(&path, &Value::Null)).await;
            }
            sleep(Duration::from_secs(1)).await;
        }
        self.delete_orphaned_pods(&machine.name);
    }

    /// Ends only if the Node cannot be registered.
    async fn run_kubelet(self: &Arc<Self>, machine: &Arc<SimulatedMachine>) {
        let world = &machine.world;
        let ready_time = Instant::now() + world.boot_seconds.0;
        sleep(world.boot_seconds.0.saturating_sub(world.not_ready_seconds.0)).await;
        self.lock_nodes().insert(machine.name.clone(), KubeletState::new(machine.clone()));
        let node = machine.build_node();
        let Some(node) = retry_transient(|| self.api.post("/api/v1/nodes", &node)).await else { return };
        let metadata = json!({"name": machine.name,
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": machine.name, "uid": node["metadata"]["uid"]}]});
        // A component with a `delay` of zero starts before the node is Ready.
        let sleep_after_ready =
            |delay: Duration| sleep_until(if delay.is_zero() { Instant::now() } else { ready_time + delay });

        let turn_ready = async {
            sleep_until(ready_time).await;
            self.set_status(machine, json!({"conditions": [build_ready_condition("True", "KubeletReady")]})).await;
        };
        let advertise_devices = async {
            let devices = machine.list_devices();
            if !devices.is_empty() {
                sleep_after_ready(world.device_plugin_seconds.0).await;
                self.lock_nodes()
                    .entry(machine.name.clone())
                    .and_modify(|state_node| state_node.allocatable.extend(devices.clone()));
                self.set_status(
                    machine,
                    json!({"capacity": format_quantities(&devices), "allocatable": format_quantities(&devices)}),
                )
                .await;
            }
        };
        let register_driver = async {
            sleep_after_ready(world.csi_driver_seconds.0).await;
            let drivers = json!({"metadata": metadata, "spec": {"drivers": [{"name": "ebs.csi.aws.com",
                "nodeID": machine.provider_id.rsplit('/').next(), "allocatable": {"count": machine.compute_volume_limit()},
                "topologyKeys": ["topology.ebs.csi.aws.com/zone", "topology.kubernetes.io/zone"]}]}});
            retry_transient(|| self.api.post("/apis/storage.k8s.io/v1/csinodes", &drivers)).await;
        };
        let remove_taints = futures::future::join_all(world.startup_taints.iter().map(|(key, delay)| async move {
            sleep_until(ready_time + delay.0).await;
            self.remove_taint(machine, key).await;
        }));
        tokio::join!(
            turn_ready,
            advertise_devices,
            register_driver,
            remove_taints,
            self.renew_lease(machine, &metadata)
        );
    }

    async fn renew_lease(&self, machine: &SimulatedMachine, metadata: &Value) {
        let lease = || {
            json!({"metadata": metadata, "spec": {"holderIdentity": machine.name, "leaseDurationSeconds": 40,
                "renewTime": format!("{:.6}", Timestamp::now())}})
        };
        let (path, first) = (format!("{LEASES}/{}", machine.name), lease());
        retry_transient(|| self.api.post(LEASES, &first)).await;
        loop {
            let last_renewal = Timestamp::now();
            // Jitter keeps nodes that booted together from renewing at the same time.
            sleep(LEASE_RENEW_INTERVAL.mul_f64(0.75 + fastrand::f64() / 4.0)).await;
            let renewed = lease();
            retry_transient(|| self.api.patch(&path, &renewed)).await;
            if Timestamp::now() > last_renewal + LOST_AFTER {
                self.set_status(machine, json!({"conditions": [build_ready_condition("True", "KubeletReady")]})).await;
            }
        }
    }

    async fn set_status(&self, machine: &SimulatedMachine, status: Value) {
        let (path, patch) = (format!("{}/status", machine.format_node_path()), json!({"status": status}));
        retry_transient(|| self.api.strategic_merge_patch(&path, &patch)).await;
    }

    async fn remove_taint(&self, machine: &SimulatedMachine, key: &str) {
        let path = machine.format_node_path();
        while let Some(node) = retry_transient(|| self.api.get(&path)).await {
            let kept: Vec<_> = as_array(&node["spec"]["taints"]).iter().filter(|taint| taint["key"] != key).collect();
            let patch =
                json!({"metadata": {"resourceVersion": node["metadata"]["resourceVersion"]}, "spec": {"taints": kept}});
            if retry_transient(|| self.api.patch(&path, &patch)).await.is_some() {
                return;
            }
            sleep(Duration::from_millis(50)).await;
        }
    }
}
