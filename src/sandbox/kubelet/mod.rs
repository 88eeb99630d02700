//! Simulated kubelets. They register a Node for each instance that boots, and run its pods without any container.

mod capacity;
mod node;
mod pods;
mod user_data;

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use serde_json::Value;
use tokio::sync::{Semaphore, mpsc, watch};

pub use self::capacity::VolumeSizes;
use self::user_data::BootstrapConfig;
pub use self::user_data::{ImageFamily, parse_taint};
use super::hardware::InstanceType;
use super::rest::RestClient;
use super::world::World;

/// More concurrent pod writes would only queue in the API server, ahead of the controller's requests.
const MAX_CONCURRENT_POD_WRITES: usize = 16;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum PowerState {
    #[default]
    On,
    /// The kubelet has stopped reporting.
    Off,
    /// The instance is terminated.
    Terminated,
}

/// The properties of an instance that its kubelet sees.
pub struct SimulatedMachine {
    pub name: String,
    pub address: String,
    pub provider_id: String,
    pub region: String,
    pub zone: String,
    pub zone_id: String,
    pub hardware: Arc<InstanceType>,
    pub disks: VolumeSizes,
    pub efa_interfaces: usize,
    /// Pods on this machine image never become Ready.
    pub has_unready_image: bool,
    /// A copy taken at launch.
    pub world: World,
    pub power: watch::Receiver<PowerState>,
    /// The pods that it runs, for which the VPC CNI takes addresses from the subnet.
    pub pod_count: Arc<AtomicU64>,
    pub bootstrap: BootstrapConfig,
}

impl SimulatedMachine {
    /// Fails with the reason if this user data would not make the machine join.
    pub fn with_user_data(self, user_data: &str, image: Option<ImageFamily>) -> anyhow::Result<Self> {
        Ok(Self { bootstrap: BootstrapConfig::from_user_data(user_data, image)?, ..self })
    }
}

struct Kubelets {
    api: RestClient,
    nodes: Mutex<HashMap<String, pods::KubeletState>>,
    pod_writes: Semaphore,
}

/// Runs a kubelet for each machine received from `machines`.
pub async fn run(api: RestClient, mut machines: mpsc::UnboundedReceiver<SimulatedMachine>) {
    let kubelets =
        Arc::new(Kubelets { api, nodes: Mutex::default(), pod_writes: Semaphore::new(MAX_CONCURRENT_POD_WRITES) });
    let boot = async {
        while let Some(machine) = machines.recv().await {
            tokio::spawn(kubelets.clone().run_node_lifecycle(Arc::new(machine)));
        }
    };
    tokio::join!(boot, kubelets.watch_pods());
}

impl Kubelets {
    fn lock_nodes(&self) -> MutexGuard<'_, HashMap<String, pods::KubeletState>> {
        self.nodes.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Retries `request` until the API server accepts or permanently rejects it. Returns `None` for a rejection, such as
/// 404.
async fn retry_transient<F: Future<Output = kube::Result<Value>>>(request: impl Fn() -> F) -> Option<Value> {
    loop {
        match request().await {
            Ok(reply) => return Some(reply),
            Err(kube::Error::Api(status)) if status.code < 500 && status.code != 429 => {
                if !status.is_not_found() && status.code != 409 {
                    eprintln!("sandbox: the API server refused a kubelet: {}", status.message);
                }
                return None;
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(500)).await,
        }
    }
}

fn format_now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
