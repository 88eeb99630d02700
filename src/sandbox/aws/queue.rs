//! The SQS queue into which EventBridge puts the account's events.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::CloudState;
use super::policy::{AccessRequest, format_queue_arn};
use super::wire::{ApiResult, Request, build_error, parse_number};
use crate::sandbox::CLUSTER;
use crate::sandbox::rest::{as_array, as_str};
use crate::sandbox::world::ACCOUNT;

const RETENTION: Duration = Duration::from_secs(300);

#[derive(Default, Serialize)]
pub struct Queue(Vec<Message>);

#[derive(Serialize)]
struct Message {
    id: String,
    body: String,
    sent: Timestamp,
    receives: u32,
    #[serde(skip)]
    visible_from: Instant,
}

impl Message {
    /// Only the most recent receipt handle can delete the message.
    fn format_receipt_handle(&self) -> String {
        format!("{}/{}", self.id, self.receives)
    }
}

impl Queue {
    pub fn send_message(&mut self, body: String) {
        let (id, sent) = (format!("{:032x}", fastrand::u128(..)), Timestamp::now());
        self.0.push(Message { id, body, sent, receives: 0, visible_from: Instant::now() });
    }

    pub(super) fn has_visible_message(&self) -> bool {
        let now = Instant::now();
        self.0.iter().any(|message| message.visible_from <= now)
    }

    fn receive_message(&mut self, input: &Value) -> ApiResult {
        let max_messages = parse_number(&input["MaxNumberOfMessages"]).unwrap_or(1.0);
        let visibility_timeout = parse_number(&input["VisibilityTimeout"]).unwrap_or(30.0);
        if !(1.0..=10.0).contains(&max_messages) || !(0.0..=43_200.0).contains(&visibility_timeout) {
            return build_error("InvalidParameterValue", "MaxNumberOfMessages or VisibilityTimeout is out of range.");
        }
        self.0.retain(|message| message.sent + RETENTION > Timestamp::now());
        let now = Instant::now();
        let visible = self.0.iter_mut().filter(|message| message.visible_from <= now).take(max_messages as usize);
        let received = visible.map(|message| {
            message.receives += 1;
            message.visible_from = now + Duration::from_secs_f64(visibility_timeout);
            json!({"MessageId": message.id, "ReceiptHandle": message.format_receipt_handle(), "Body": message.body,
                "Attributes": {"SentTimestamp": message.sent.as_millisecond().to_string()}})
        });
        let received: Vec<_> = received.collect();
        Ok(if received.is_empty() { json!({}) } else { json!({"Messages": received}) })
    }

    fn delete_message(&mut self, entry: &Value) {
        self.0.retain(|message| entry["ReceiptHandle"] != message.format_receipt_handle());
    }
}

impl CloudState {
    /// Sends an event in EventBridge's envelope.
    pub(super) fn publish_event(&mut self, source: &str, detail_type: &str, instance: &str, detail: Value) {
        let event = json!({"version": "0", "id": format!("{:032x}", fastrand::u128(..)), "source": source,
            "detail-type": detail_type, "account": ACCOUNT, "region": self.region.name,
            "time": format!("{:.0}", Timestamp::now()), "resources": [self.format_ec2_arn("instance", instance)],
            "detail": detail});
        self.queue.send_message(event.to_string());
    }

    pub(super) fn handle_sqs_call(&mut self, request: &Request) -> ApiResult {
        let (input, url) = (&request.input, format!("{}/{ACCOUNT}/{CLUSTER}", self.endpoints.aws));
        if input["QueueName"] != CLUSTER && input["QueueUrl"] != url {
            return build_error("QueueDoesNotExist", "The specified queue does not exist.");
        }
        // A batch action requires the same IAM permission as the single action.
        let action = format!("sqs:{}", request.action.trim_end_matches("Batch"));
        self.authorize(AccessRequest::new(action, format_queue_arn(&self.region.name)))?;
        match request.action.as_str() {
            "GetQueueUrl" => Ok(json!({"QueueUrl": url})),
            "GetQueueAttributes" => {
                let statement = json!({"Effect": "Allow", "Action": "sqs:SendMessage",
                    "Principal": {"Service": "events.amazonaws.com"}});
                let mut attributes = json!({"QueueArn": format_queue_arn(&self.region.name)});
                if !self.world.queue_policy_missing {
                    attributes["Policy"] = json!({"Statement": [statement]}).to_string().into();
                }
                Ok(json!({"Attributes": attributes}))
            }
            "ReceiveMessage" => self.queue.receive_message(input),
            "DeleteMessage" => {
                self.queue.delete_message(input);
                Ok(json!({}))
            }
            "DeleteMessageBatch" => match as_array(&input["Entries"]) {
                [] => build_error("EmptyBatchRequest", "A batch needs an entry."),
                entries if entries.len() > 10 => {
                    build_error("TooManyEntriesInBatchRequest", "A batch holds 10 entries.")
                }
                entries => {
                    entries.iter().for_each(|entry| self.queue.delete_message(entry));
                    let deleted: Value = entries.iter().map(|entry| json!({"Id": as_str(&entry["Id"])})).collect();
                    Ok(json!({"Successful": deleted, "Failed": []}))
                }
            },
            _ => self.reject_unsimulated(request),
        }
    }
}
