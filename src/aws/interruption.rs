//! Parses the EventBridge instance events in the interruption queue.

use jiff::Timestamp;
use serde_json::Value;

#[derive(Debug, PartialEq)]
pub struct InterruptionEvent {
    pub kind: InterruptionKind,
    pub instances: Vec<String>,
    pub time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InterruptionKind {
    SpotInterrupted,
    Rebalance,
    Stopped,
    Terminated,
    ReservationInterrupted,
    ScheduledChange,
}

impl InterruptionKind {
    /// Returns the metric label value.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::SpotInterrupted => "spot_interrupted",
            Self::Rebalance => "rebalance_recommendation",
            Self::Stopped => "instance_stopped",
            Self::Terminated => "instance_terminated",
            Self::ReservationInterrupted => "capacity_reservation_interrupted",
            Self::ScheduledChange => "scheduled_change",
        }
    }
}

pub fn parse_event(body: &str) -> Option<InterruptionEvent> {
    let event: Value = serde_json::from_str(body).ok()?;
    let detail = &event["detail"];
    let kind = match (event["source"].as_str()?, event["detail-type"].as_str()?) {
        ("aws.ec2", "EC2 Spot Instance Interruption Warning") => InterruptionKind::SpotInterrupted,
        ("aws.ec2", "EC2 Instance Rebalance Recommendation") => InterruptionKind::Rebalance,
        ("aws.ec2", "EC2 Capacity Reservation Instance Interruption Warning") => {
            InterruptionKind::ReservationInterrupted
        }
        ("aws.ec2", "EC2 Instance State-change Notification") => match detail["state"].as_str()? {
            "stopping" | "stopped" => InterruptionKind::Stopped,
            "shutting-down" | "terminated" => InterruptionKind::Terminated,
            _ => return None,
        },
        ("aws.health", "AWS Health Event")
            if detail["service"] == "EC2"
                && detail["eventTypeCategory"] == "scheduledChange"
                && detail["statusCode"] != "closed" =>
        {
            InterruptionKind::ScheduledChange
        }
        _ => return None,
    };
    let entities = detail["affectedEntities"].as_array().into_iter().flatten().map(|entity| &entity["entityValue"]);
    // An entity is an id or an ARN.
    let instances = entities.chain([&detail["instance-id"]]).filter_map(|name| name.as_str()?.rsplit('/').next());
    let time = event["time"].as_str().and_then(|time| time.parse().ok());
    Some(InterruptionEvent { kind, instances: instances.map(Into::into).collect(), time })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_health_event_names_instances_by_id_or_arn() {
        let entities = json!([{"entityValue": "i-1"}, {"entityValue": "arn:aws:ec2:us-east-1:1:instance/i-2"}]);
        let detail = json!({"service": "EC2", "eventTypeCategory": "scheduledChange", "affectedEntities": entities});
        let event = json!({"source": "aws.health", "detail-type": "AWS Health Event", "detail": detail});
        assert_eq!(parse_event(&event.to_string()).unwrap().instances, ["i-1", "i-2"]);
    }

    #[test]
    fn other_messages_are_ignored() {
        let running = r#"{"source": "aws.ec2", "detail-type": "EC2 Instance State-change Notification",
            "detail": {"instance-id": "i-1", "state": "running"}}"#;
        let wrong_source = r#"{"source": "mine", "detail-type": "EC2 Spot Instance Interruption Warning"}"#;
        for body in ["", "[]", "null", "{\"source\": 1}", running, wrong_source] {
            assert_eq!(parse_event(body), None, "{body}");
        }
    }
}
