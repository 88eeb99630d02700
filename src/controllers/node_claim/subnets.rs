//! Chooses each launch's subnet, counting the addresses that earlier launches and their pods are about to take.

use std::collections::HashMap;

use jiff::{SignedDuration, Timestamp};

use crate::api::ec2_node_class::Subnet;
use crate::catalog::{InstanceTypeFacts, NodeClass};

/// After this time a node has started its pods, and the class's count of free addresses includes them.
const RESERVATION_TTL: SignedDuration = SignedDuration::from_mins(5);

#[derive(Default)]
pub struct SubnetAllocator {
    /// By subnet id, oldest first.
    reservations: HashMap<String, Vec<Reservation>>,
    /// By subnet id.
    blocked_until: HashMap<String, Timestamp>,
}

struct Reservation {
    claim: String,
    addresses: i64,
    /// The subnet's free address count in the class when this reservation was made.
    observed_free: i64,
    expiry: Timestamp,
}

/// Returns the addresses that a node with `pod_count` pods takes: by default the VPC CNI fills whole interfaces, and
/// keeps a spare one attached.
pub fn count_addresses(facts: &InstanceTypeFacts, pod_count: i64) -> i64 {
    let per_interface = i64::from(facts.ipv4_per_eni).max(2);
    let interface_count = (pod_count + per_interface - 2) / (per_interface - 1) + 1;
    (interface_count.min(facts.enis.into()) * per_interface).max(pod_count + 1)
}

impl SubnetAllocator {
    /// Reserves `addresses` for `claim` in the best subnet of `zone`. The claim keeps a subnet that it already has,
    /// because a repeated CreateFleet call must equal the first.
    pub fn reserve_addresses<'a>(
        &mut self,
        class: &'a NodeClass,
        zone: &str,
        claim: &str,
        addresses: i64,
        now: Timestamp,
    ) -> Option<&'a Subnet> {
        self.retain(|_, reservation| reservation.expiry > now);
        let get_observed_free = |subnet: &Subnet| class.observed.free_addresses.get(&subnet.id).copied().unwrap_or(0);
        let rank = |subnet: &&Subnet| {
            let reservations = self.reservations.get(&subnet.id).map_or(&[][..], Vec::as_slice);
            let reserved: i64 = reservations.iter().map(|reservation| reservation.addresses).sum();
            // The current count may already include some reservations. The oldest one's `observed_free` includes none.
            let predicted_free = reservations.first().map_or(i64::MAX, |oldest| oldest.observed_free - reserved);
            let is_own = reservations.iter().any(|reservation| reservation.claim == claim);
            (is_own, !self.is_blocked(subnet, now), predicted_free.min(get_observed_free(subnet)))
        };
        let subnet = class.status.subnets.iter().filter(|subnet| subnet.zone == zone).rev().max_by_key(rank)?;
        let reservations = self.reservations.entry(subnet.id.clone()).or_default();
        if !reservations.iter().any(|reservation| reservation.claim == claim) {
            let (observed_free, expiry) = (get_observed_free(subnet), now + RESERVATION_TTL);
            reservations.push(Reservation { claim: claim.into(), addresses, observed_free, expiry });
        }
        Some(subnet)
    }

    /// Releases the reservations of `claim`, except that in `used_subnet`.
    pub fn release_addresses(&mut self, claim: &str, used_subnet: Option<&str>) {
        self.retain(|subnet, reservation| reservation.claim != claim || Some(subnet) == used_subnet);
    }

    pub fn block_subnet(&mut self, subnet: &str, until: Timestamp) {
        self.blocked_until.insert(subnet.into(), until);
    }

    pub fn has_unblocked_subnet(&self, class: &NodeClass, zone: &str, now: Timestamp) -> bool {
        class.status.subnets.iter().any(|subnet| subnet.zone == zone && !self.is_blocked(subnet, now))
    }

    fn is_blocked(&self, subnet: &Subnet, now: Timestamp) -> bool {
        self.blocked_until.get(&subnet.id).is_some_and(|until| *until > now)
    }

    fn retain(&mut self, keep: impl Fn(&str, &Reservation) -> bool) {
        for (subnet, reservations) in &mut self.reservations {
            reservations.retain(|reservation| keep(subnet, reservation));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_class(free_addresses: [i64; 2]) -> NodeClass {
        let mut class = NodeClass::default();
        for (id, free) in ["first", "second"].into_iter().zip(free_addresses) {
            class.status.subnets.push(Subnet { id: id.into(), zone: "a".into(), zone_id: String::new() });
            class.observed.free_addresses.insert(id.into(), free);
        }
        class
    }

    #[test]
    fn a_reservation_counts_once_and_a_claim_keeps_its_subnet() {
        let (mut allocator, now) = (SubnetAllocator::default(), Timestamp::UNIX_EPOCH);
        let mut reserve =
            |free, claim| allocator.reserve_addresses(&build_class(free), "a", claim, 400, now).unwrap().id.clone();
        assert_eq!(reserve([1000, 500], "one"), "first");
        assert_eq!(reserve([600, 500], "two"), "first", "the count already shows the first reservation");
        assert_eq!(reserve([600, 500], "three"), "second");
        assert_eq!(reserve([600, 5000], "two"), "first");
    }

    #[test]
    fn a_node_takes_whole_interfaces_and_a_spare_one() {
        let facts = InstanceTypeFacts { enis: 4, ipv4_per_eni: 15, ..InstanceTypeFacts::default() };
        assert_eq!([0, 14, 15, 56, 110].map(|pod_count| count_addresses(&facts, pod_count)), [15, 30, 45, 60, 111]);
    }
}
