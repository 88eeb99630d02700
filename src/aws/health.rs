//! EC2's status checks and scheduled events.

use aws_sdk_ec2::types::{InstanceStatus, InstanceStatusSummary, StatusType};
use jiff::Timestamp;

use super::{Aws, Error, build_filter, to_timestamp};

const EVENT_CODES: [&str; 5] =
    ["instance-reboot", "system-reboot", "system-maintenance", "instance-retirement", "instance-stop"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HealthIssue {
    InstanceCheck { since: Timestamp },
    SystemCheck { since: Timestamp },
    ScheduledEvent,
}

impl Aws {
    /// Returns the id and health issue of each affected instance in the account.
    pub async fn list_health_issues(&self) -> Result<Vec<(String, HealthIssue)>, Error> {
        let mut issues = Vec::new();
        let impaired = |check| build_filter(check, ["impaired"]);
        for status_filter in [
            impaired("instance-status.status"),
            impaired("system-status.status"),
            build_filter("event.code", EVENT_CODES),
        ] {
            let request = self.ec2().describe_instance_status().filters(status_filter).max_results(1000);
            let list = || request.clone().into_paginator().items().send().try_collect();
            let listed = self.call_api("DescribeInstanceStatus", list).await?;
            issues.extend(listed.iter().filter_map(|status| status.instance_id.clone().zip(find_health_issue(status))));
        }
        Ok(issues)
    }
}

fn find_health_issue(status: &InstanceStatus) -> Option<HealthIssue> {
    let failing_since = |check: Option<&InstanceStatusSummary>| {
        let failed = check?.details().iter().filter(|detail| detail.status == Some(StatusType::Failed));
        failed.filter_map(|detail| detail.impaired_since.as_ref().map(to_timestamp)).min()
    };
    // An event stays listed for days after it is over, marked only in its description.
    let has_pending_event = status.events().iter().any(|event| {
        let is_over = ["[Completed]", "[Canceled]"]
            .iter()
            .any(|prefix| event.description().is_some_and(|text| text.starts_with(prefix)));
        !is_over && event.code().is_some_and(|code| EVENT_CODES.contains(&code.as_str()))
    });
    (failing_since(status.system_status()).map(|since| HealthIssue::SystemCheck { since }))
        .or(failing_since(status.instance_status()).map(|since| HealthIssue::InstanceCheck { since }))
        .or(has_pending_event.then_some(HealthIssue::ScheduledEvent))
}
