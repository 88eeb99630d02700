//! The EventBridge rules that send events to the queue.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::CloudState;
use super::policy::{AccessRequest, format_queue_arn, list_resources, read_template};
use super::wire::{ApiResult, Request, build_error};
use crate::sandbox::rest::as_str;
use crate::sandbox::world::{ACCOUNT, EventRule};

/// Returns the rules of the CloudFormation template, by name.
pub fn read_event_rules() -> BTreeMap<String, EventRule> {
    let template = read_template().unwrap_or_default();
    let rules = list_resources(&template, "AWS::Events::Rule");
    rules
        .map(|(name, rule)| (name.clone(), EventRule { pattern: rule["EventPattern"].clone(), disabled: false }))
        .collect()
}

impl CloudState {
    pub(super) fn handle_events_call(&self, request: &Request) -> ApiResult {
        let name = request.input["Name"].as_str().unwrap_or("*");
        self.authorize(AccessRequest::from_request(
            request,
            format!("arn:aws:events:{}:{ACCOUNT}:rule/{name}", self.region.name),
        ))?;
        match (request.action.as_str(), self.world.event_rules.get(name)) {
            ("ListRuleNamesByTarget", _) => {
                let is_queue = as_str(&request.input["TargetArn"]) == format_queue_arn(&self.region.name);
                Ok(json!({"RuleNames": Value::from_iter(self.world.event_rules.keys().filter(|_| is_queue).cloned())}))
            }
            ("DescribeRule", Some(rule)) => Ok(json!({"Name": name, "EventPattern": rule.pattern.to_string(),
                "State": if rule.disabled { "DISABLED" } else { "ENABLED" }})),
            ("DescribeRule", None) => build_error("ResourceNotFoundException", format!("Rule {name} does not exist.")),
            _ => self.reject_unsimulated(request),
        }
    }
}
