//! EC2's token buckets: one for each action, and one for the instances launched or terminated.

use std::collections::HashMap;
use std::time::Instant;

use super::wire::{ApiError, Request, build_error};

#[derive(Default)]
pub struct TokenBuckets(HashMap<String, (f64, Instant)>);

impl TokenBuckets {
    pub fn admit_request(&mut self, request: &Request, now: Instant) -> Result<(), ApiError> {
        let action = request.action.as_str();
        let is_filtered =
            ["Filter", "MaxResults", "InstanceId", "GroupId"].iter().any(|key| !request.input[key].is_null());
        let (capacity, refill_rate) = match action {
            "DescribeInstances" | "DescribeInstanceStatus" | "DescribeSecurityGroups" if !is_filtered => (50.0, 10.0),
            "RunInstances" => (5.0, 2.0),
            "TerminateInstances" => (100.0, 5.0),
            "CreateTags" => (100.0, 10.0),
            _ if action.starts_with("Describe") => (100.0, 20.0),
            _ => (50.0, 5.0),
        };
        self.take_tokens(action, capacity, refill_rate, 1, now)
    }

    pub fn admit_launch(&mut self, now: Instant) -> Result<(), ApiError> {
        self.take_tokens("launched", 1000.0, 2.0, 1, now)
    }

    pub fn admit_terminations(&mut self, instance_count: usize, now: Instant) -> Result<(), ApiError> {
        self.take_tokens("terminated", 1000.0, 20.0, instance_count, now)
    }

    fn take_tokens(
        &mut self,
        name: &str,
        capacity: f64,
        refill_rate: f64,
        count: usize,
        now: Instant,
    ) -> Result<(), ApiError> {
        let (tokens, last_refill) = self.0.entry(name.into()).or_insert((capacity, now));
        *tokens = capacity.min(*tokens + now.duration_since(*last_refill).as_secs_f64() * refill_rate);
        *last_refill = now;
        if *tokens < count as f64 {
            return build_error("RequestLimitExceeded", "Request limit exceeded.");
        }
        *tokens -= count as f64;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn create_fleet_has_a_burst_of_fifty_and_a_rate_of_five_per_second() {
        let request = Request::parse(&http::Request::new(()).into_parts().0, b"Action=CreateFleet");
        let (mut buckets, start) = (TokenBuckets::default(), Instant::now());
        let mut count_accepted = |now| (0..100).filter(|_| buckets.admit_request(&request, now).is_ok()).count();
        assert_eq!(count_accepted(start), 50);
        assert_eq!(count_accepted(start + Duration::from_secs(2)), 10);
    }
}
