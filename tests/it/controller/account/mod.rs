//! The rules of a real AWS account: the requests that EC2 accepts, the errors that it returns, and what `doctor`
//! reports.

mod doctor;
mod launch_errors;
mod lookups;
mod requests;

use serde_json::{Value, json};

use super::{apply_dedicated_pool, build_pool_workload};
use crate::harness::Sandbox;
use crate::planning::objects::JsonMerge;

/// Creates a class, a pool and a Deployment of one pod, all called `name`. `class_spec` amends the default class.
fn apply_case(s: &Sandbox, name: &str, class_spec: Value, requirements: Value, pod_limits: Value) {
    let spec = s.get("ec2nodeclasses", "default").unwrap()["spec"].clone();
    let mut class =
        json!({"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": name}, "spec": spec});
    class["spec"].as_object_mut().unwrap().extend(class_spec.as_object().unwrap().clone());
    class["spec"].as_object_mut().unwrap().retain(|_, value| !value.is_null());
    s.create_object(class);
    let reference = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": name});
    apply_dedicated_pool(s, name, json!({"nodeClassRef": reference, "requirements": requirements}));
    let mut workload = build_pool_workload(name, 1);
    let resources = &mut workload["spec"]["template"]["spec"]["containers"][0]["resources"];
    *resources = resources.take().with(json!({"limits": pod_limits}));
    s.create_object(workload);
}

fn list_pool_instances(s: &Sandbox, pool: &str) -> Vec<Value> {
    s.list_instances().into_iter().filter(|instance| instance["tags"]["karpenter.sh/nodepool"] == pool).collect()
}

fn wait_for_instance(s: &Sandbox, pool: &str) -> Value {
    s.wait_for_value(&format!("an instance of {pool}"), || list_pool_instances(s, pool).pop())
}
