//! The demo scenario: a Deployment scales up and nodes are launched; it scales to zero and they are removed.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::Sandbox;
use super::rest::{RestClient, as_array, as_str};

const POOL: &str = include_str!("../../examples/default.yaml");
const DEPLOYMENT: &str = include_str!("../../examples/deployment.yaml");
const DEPLOYMENT_PATH: &str = "/apis/apps/v1/namespaces/default/deployments/web";
const PEAK_REPLICAS: usize = 40;
const STEP_TIMEOUT: Duration = Duration::from_secs(180);

pub struct Demo {
    api: RestClient,
    control: RestClient,
    started: Instant,
    /// The last line printed about each NodeClaim.
    claims: BTreeMap<String, String>,
    summary: String,
}

#[derive(Default)]
struct ClusterCounts {
    pending: usize,
    running: usize,
    nodes: usize,
    /// Claims that are not yet Ready, or are being deleted.
    transitioning: usize,
    hourly_cost: f64,
}

impl Demo {
    pub fn new(sandbox: &Sandbox) -> Result<Self> {
        let (api, control) =
            (sandbox.control_plane.api.clone(), RestClient::from_url(sandbox.get_env_var("DOVETAIL_SANDBOX"))?);
        Ok(Self { api, control, started: Instant::now(), claims: BTreeMap::new(), summary: String::new() })
    }

    pub async fn run(mut self) -> Result<()> {
        print_heading("kubectl apply -f examples/default.yaml -f examples/deployment.yaml")?;
        self.apply_yaml(POOL).await?;
        self.apply_yaml(DEPLOYMENT).await?;
        let replicas = self.api.get(DEPLOYMENT_PATH).await?["spec"]["replicas"].as_u64().unwrap_or_default();
        self.wait_for_replicas(replicas as usize).await?;
        for replicas in [PEAK_REPLICAS, 0] {
            print_heading(&format!("kubectl scale deployment web --replicas {replicas}"))?;
            self.api.patch(DEPLOYMENT_PATH, &json!({"spec": {"replicas": replicas}})).await?;
            self.wait_for_replicas(replicas).await?;
        }
        let final_message = "Every node is gone. To try your own manifests, run `dovetail sandbox` without --demo.";
        Ok(writeln!(std::io::stdout(), "\n{final_message}")?)
    }

    async fn apply_yaml(&self, yaml: &str) -> Result<()> {
        for object in serde_saphyr::from_multiple::<Value>(yaml)? {
            self.api.apply(&object).await?;
        }
        Ok(())
    }

    /// Prints changes until `replicas` pods run and every NodeClaim is Ready or, if `replicas` is 0, until no node
    /// remains.
    async fn wait_for_replicas(&mut self, replicas: usize) -> Result<()> {
        let start_time = Instant::now();
        loop {
            let ClusterCounts { pending, running, nodes, transitioning, hourly_cost } = self.poll_cluster().await?;
            let summary = format!("{pending} Pending, {running} Running; nodes: {nodes}, ${hourly_cost:.3} an hour");
            if summary != self.summary {
                self.print_event("pods", &summary)?;
                self.summary = summary;
            }
            if (pending, running, transitioning) == (0, replicas, 0) && (replicas > 0 || nodes == 0) {
                return Ok(());
            }
            ensure!(start_time.elapsed() < STEP_TIMEOUT, "the demo is stuck; run it with --dir to keep the logs");
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    async fn poll_cluster(&mut self) -> Result<ClusterCounts> {
        let (pods, claims, nodes, instances) = tokio::try_join!(
            self.api.get("/api/v1/namespaces/default/pods"),
            self.api.get("/apis/karpenter.sh/v1/nodeclaims"),
            self.api.get("/api/v1/nodes"),
            self.control.get("/instances"),
        )?;
        let count_in_phase =
            |phase: &str| as_array(&pods["items"]).iter().filter(|pod| pod["status"]["phase"] == phase).count();
        let instances: HashMap<_, _> = as_array(&instances).iter().map(|item| (as_str(&item["id"]), item)).collect();
        let price = |instance: &Value| instance["price"].as_f64().unwrap_or_default();
        let billed = instances.values().filter(|instance| instance["state"] != "terminated");
        let mut counts = ClusterCounts {
            pending: count_in_phase("Pending"),
            running: count_in_phase("Running"),
            nodes: as_array(&nodes["items"]).len(),
            hourly_cost: billed.fold(0.0, |sum, instance| sum + price(instance)),
            transitioning: 0,
        };
        let mut previous_claims = std::mem::take(&mut self.claims);
        for claim in as_array(&claims["items"]) {
            let (name, claim_phase) = (as_str(&claim["metadata"]["name"]), get_claim_phase(claim));
            counts.transitioning += usize::from(claim_phase != "Ready");
            let id = as_str(&claim["status"]["providerID"]).rsplit('/').next().unwrap_or_default();
            let details = instances.get(id).map(|instance| {
                let [instance_type, capacity, zone] =
                    ["instanceType", "capacityType", "zone"].map(|key| as_str(&instance[key]));
                format!("{instance_type:<14} {capacity}  {zone}  ${:.3} an hour", price(instance))
            });
            let line = format!("{claim_phase:<12} {}", details.unwrap_or_default());
            if previous_claims.remove(name).as_ref() != Some(&line) {
                self.print_event(&format!("nodeclaim/{name}"), &line)?;
            }
            self.claims.insert(name.into(), line);
        }
        previous_claims.keys().try_for_each(|name| self.print_event(&format!("nodeclaim/{name}"), "Gone"))?;
        Ok(counts)
    }

    fn print_event(&self, subject: &str, message: &str) -> Result<()> {
        let seconds = self.started.elapsed().as_secs_f64();
        Ok(writeln!(std::io::stdout(), "{seconds:5.1}s  {subject:<24} {}", message.trim_end())?)
    }
}

fn print_heading(command: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "\n$ {command}")?)
}

fn get_claim_phase(claim: &Value) -> &'static str {
    if !claim["metadata"]["deletionTimestamp"].is_null() {
        return "Terminating";
    }
    let conditions = as_array(&claim["status"]["conditions"]);
    let reached = |condition_type: &&str| {
        conditions.iter().any(|item| item["type"] == *condition_type && item["status"] == "True")
    };
    ["Ready", "Registered", "Launched"].into_iter().find(reached).unwrap_or("Created")
}
