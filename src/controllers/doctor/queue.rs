//! Checks that interruption events reach the queue.

use serde_json::Value;

use super::{Check, Finding, Status, build_check};
use crate::aws::{Aws, Error};

/// The source and detail type of each event that is needed to drain a node before it terminates.
const REQUIRED_EVENTS: [(&str, &str); 3] = [
    ("aws.ec2", "EC2 Spot Instance Interruption Warning"),
    ("aws.ec2", "EC2 Instance State-change Notification"),
    ("aws.health", "AWS Health Event"),
];
const STACK_FIX: &str =
    "Deploy charts/cloudformation.yaml, and set settings.interruptionQueue to its output QueueName.";

pub(super) async fn check_queue(aws: &Aws) -> Vec<Check> {
    let Some(name) = aws.settings.interruption_queue.as_deref().filter(|name| !name.is_empty()) else {
        let message = "no queue is set, so spot interruptions and maintenance end nodes undrained";
        return vec![Finding::new(Status::Warning, message, STACK_FIX).into_check("queue", "none")];
    };
    match async { aws.get_queue_attributes(&aws.get_queue_url(name).await?).await }.await {
        Err(error) if error.is_not_found() => {
            vec![Finding::new(Status::Failed, "it does not exist", STACK_FIX).into_check("queue", name)]
        }
        Err(error) => ["queue", "event-rules"].map(|check| Finding::from(error.clone()).into_check(check, name)).into(),
        Ok(attributes) => vec![
            check_policy(attributes.policy.as_deref()).into_check("queue", name),
            build_check("event-rules", name, check_rules(aws, &attributes.arn).await),
        ],
    }
}

fn check_policy(policy: Option<&str>) -> Finding {
    let policy: Value = policy.and_then(|policy| serde_json::from_str(policy).ok()).unwrap_or_default();
    let allows_events = |statement: &Value| {
        let principal = &statement["Principal"];
        let is_events = list_values(&principal["Service"]).iter().any(|service| service == "events.amazonaws.com");
        let may_send = |action: &Value| {
            ["sqs:sendmessage", "sqs:*", "*"].contains(&&*action.as_str().unwrap_or_default().to_lowercase())
        };
        statement["Effect"] == "Allow"
            && (is_events || principal == "*" || principal["AWS"] == "*")
            && list_values(&statement["Action"]).iter().any(may_send)
    };
    match list_values(&policy["Statement"]).iter().any(allows_events) {
        true => Finding::passed("it exists, and EventBridge may send to it"),
        false => Finding::new(
            Status::Failed,
            "its policy does not let EventBridge send",
            "Allow sqs:SendMessage for the service events.amazonaws.com in the queue's policy.",
        ),
    }
}

async fn check_rules(aws: &Aws, queue_arn: &str) -> Result<Finding, Error> {
    let patterns = aws.account.list_event_patterns(queue_arn).await?;
    let patterns = Vec::from_iter(patterns.iter().filter_map(|pattern| serde_json::from_str::<Value>(pattern).ok()));
    let accepts = |field: &Value, value: &str| {
        let matches =
            |test: &Value| test == value || test["prefix"].as_str().is_some_and(|prefix| value.starts_with(prefix));
        field.is_null() || list_values(field).iter().any(matches)
    };
    let is_unrouted = |(source, detail_type): &(&str, &str)| {
        !patterns
            .iter()
            .any(|pattern| accepts(&pattern["source"], source) && accepts(&pattern["detail-type"], detail_type))
    };
    let unrouted = Vec::from_iter(REQUIRED_EVENTS.into_iter().filter(is_unrouted).map(|(_, detail_type)| detail_type));
    Ok(match unrouted.is_empty() {
        true => Finding::passed("spot warnings, state changes and health events are sent to the queue"),
        false => {
            let message = format!("no enabled rule sends these to the queue: {}", unrouted.join(", "));
            Finding::new(
                Status::Failed,
                message,
                "Create or enable the EventBridge rules of charts/cloudformation.yaml.",
            )
        }
    })
}

/// Returns `value` as a slice: policies and patterns may write a one-element list as a scalar.
fn list_values(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
