//! The interruption queue: EventBridge events about any instance in the account, at least once and in any order.

use super::interruption::{InterruptionEvent, parse_event};
use super::{Aws, Error};

#[derive(Debug)]
pub struct QueueMessage {
    receipt: String,
    /// `None` if the message is malformed or requires no action.
    pub event: Option<InterruptionEvent>,
}

impl Aws {
    pub async fn get_queue_url(&self, name: &str) -> Result<String, Error> {
        let response = self.call_api("GetQueueUrl", || self.sqs.get_queue_url().queue_name(name).send()).await?;
        response.queue_url.ok_or(Error::incomplete("GetQueueUrl"))
    }

    /// Long-polls for up to 20 seconds. An unacknowledged message is redelivered.
    pub async fn receive_messages(&self, url: &str) -> Result<Vec<QueueMessage>, Error> {
        let request = self.sqs.receive_message().queue_url(url).max_number_of_messages(10);
        let request = request.wait_time_seconds(20).visibility_timeout(20);
        let messages = self.call_api("ReceiveMessage", || request.clone().send()).await?.messages.unwrap_or_default();
        let parse_message = |message: aws_sdk_sqs::types::Message| {
            Some(QueueMessage { event: message.body().and_then(parse_event), receipt: message.receipt_handle? })
        };
        Ok(messages.into_iter().filter_map(parse_message).collect())
    }

    pub async fn acknowledge_message(&self, url: &str, message: &QueueMessage) -> Result<(), Error> {
        let request = self.sqs.delete_message().queue_url(url).receipt_handle(&message.receipt);
        self.call_api("DeleteMessage", || request.clone().send()).await.map(drop)
    }
}
