//! Tests of the planner against a checker that shares no logic with it.

mod cases;
mod check;
mod feedback;
mod generate;
mod groups;
mod instance_types;
pub mod objects;
mod ordering;
mod policy;
mod prices;
mod properties;
mod removal;
pub mod rules;
#[cfg(feature = "sandbox")]
mod scheduler;

use std::sync::{Arc, LazyLock};

use dovetail::catalog::Catalog;
use dovetail::cluster::{Settings, Snapshot};
use dovetail::manifests::{self, Loader, ManifestOrigin};
use dovetail::planner::{self, Plan};
use jiff::Timestamp;
use serde_json::{Value, json};

static CATALOG: LazyLock<Arc<Catalog>> =
    LazyLock::new(|| Catalog::from_json(&instance_types::build_catalog().to_string()).unwrap().into());

fn with_objects(snapshot: Snapshot, objects: &[Value]) -> Snapshot {
    let mut loader = Loader::new(snapshot, ManifestOrigin::Cluster, "default");
    manifests::read_text("objects", &json!(objects).to_string(), |document| loader.add_document(document)).unwrap();
    loader.snapshot
}

fn build_snapshot(objects: &[Value]) -> Snapshot {
    with_objects(Snapshot::new(CATALOG.clone(), Settings::default()), objects)
}

/// The plan as `dovetail plan` prints it, with the NodeClaim of each launch.
fn run_planner(objects: &[Value], planner: fn(&Snapshot, Timestamp) -> Plan) -> Value {
    let snapshot = build_snapshot(objects);
    let plan = planner(&snapshot, "2025-01-01T00:00:00Z".parse().unwrap());
    let mut output = json!(plan);
    for (index, launch) in plan.launch.iter().enumerate() {
        output["launch"][index]["claim"] =
            json!(launch.build_claim(&snapshot.pools()[&launch.node_pool], &launch.name));
    }
    output
}

fn plan_provisioning(objects: &[Value]) -> Value {
    run_planner(objects, planner::plan_provisioning)
}

fn summarize_plan(plan: &Value) -> Value {
    let mut plan = plan.clone();
    for launch in plan["launch"].as_array_mut().into_iter().flatten() {
        launch.as_object_mut().unwrap().retain(|key, _| key != "claim" && !key.ends_with("Cost"));
    }
    plan
}

fn plan_consolidation(objects: &[Value]) -> Value {
    run_planner(objects, planner::plan_consolidation)
}
