//! The simulated AWS, through the sandbox's control API. `docs/sandbox.md` describes it.

use serde_json::{Value, json};

use super::{Sandbox, as_array, as_str};

impl Sandbox {
    /// Merges `patch` into the simulator's `/world` configuration: capacity, quotas, subnets, delays and kubelet
    /// behaviour.
    #[track_caller]
    pub fn patch_world(&self, patch: Value) {
        self.block_on(self.control.patch("/world", &patch)).unwrap();
    }

    #[track_caller]
    pub fn inject_fault(&self, fault: Value) {
        self.block_on(self.control.post("/faults", &fault)).unwrap();
    }

    /// Removes all injected faults and resumes stalled calls.
    pub fn clear_faults(&self) {
        self.block_on(self.control.delete("/faults", &Value::Null)).unwrap();
    }

    /// Lists the AWS calls whose name matches the pattern `action`. Dry runs are named like `CreateFleet:DryRun`.
    pub fn list_calls(&self, action: &str) -> Vec<Value> {
        as_array(&self.get_cloud_state(&format!("/calls?action={action}"))).to_vec()
    }

    /// The names of the calls that were neither reads nor dry runs.
    pub fn list_aws_writes(&self) -> Vec<String> {
        let is_read = |action: &str| {
            ["Describe", "Get", "List", "Simulate"].iter().any(|verb| action.starts_with(verb))
                || action.ends_with(":DryRun")
        };
        self.list_calls("*")
            .iter()
            .map(|call| as_str(&call["action"]))
            .filter(|action| !is_read(action))
            .map(Into::into)
            .collect()
    }

    #[track_caller]
    pub fn wait_until_stalled(&self, action: &str) {
        self.wait_until(&format!("{action} to stall"), || {
            self.list_calls(action).iter().any(|call| call["outcome"] == "stalled")
        });
    }

    /// Lists the instances that are not shutting down or terminated.
    pub fn list_instances(&self) -> Vec<Value> {
        self.list_all_instances().into_iter().filter(|instance| instance["ended"].is_null()).collect()
    }

    pub fn list_all_instances(&self) -> Vec<Value> {
        as_array(&self.get_cloud_state("/instances")).to_vec()
    }

    /// Launches an instance without the controller, and returns its id.
    #[track_caller]
    pub fn launch_instance(&self, instance: Value) -> String {
        as_str(&self.block_on(self.control.post("/instances", &instance)).unwrap()).into()
    }

    /// `event` is `spot-warning`, `reservation-warning`, `rebalance`, `retirement`, `impair`, `freeze`, `stop` or
    /// `terminate`.
    #[track_caller]
    pub fn send_instance_event(&self, id: &str, event: &str) {
        self.block_on(self.control.post(&format!("/instances/{id}/{event}"), &json!({}))).unwrap();
    }

    /// Like `send_instance_event`, but ignores errors, such as an already terminated instance.
    pub fn try_send_instance_event(&self, id: &str, event: &str) {
        self.block_on(self.control.post(&format!("/instances/{id}/{event}"), &json!({}))).ok();
    }

    /// Sends `body`, JSON or any text, to the interruption queue.
    pub fn enqueue_message(&self, body: impl Into<Value>) {
        self.block_on(self.control.post("/queue", &body.into())).unwrap();
    }

    /// Reads `/world`, `/templates`, `/profiles`, `/queue` or another path.
    #[track_caller]
    pub fn get_cloud_state(&self, path: &str) -> Value {
        self.block_on(self.control.get(path)).unwrap()
    }
}
