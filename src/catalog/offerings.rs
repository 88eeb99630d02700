//! The zones, capacity types and prices at which a node class can launch an instance type.

use std::sync::Arc;

use super::{CapacityType, Catalog, InstanceType, NodeClass, ObservedState, Zone};
use crate::api::ec2_node_class::{CapacityReservation, ReservationState, ReservationType};
use crate::api::{Labels, labels};

#[derive(Clone, Debug, PartialEq)]
pub struct ZonalOffering {
    /// An index in `Catalog::zones`.
    pub zone: usize,
    pub capacity_type: CapacityType,
    pub price: f64,
    pub reservation: Option<Arc<Reservation>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Reservation {
    pub id: String,
    /// The available instance count when AWS was last queried.
    pub free: i64,
    pub labels: Labels,
    pub instance_type: String,
    pub zone: String,
    pub is_block: bool,
    pub is_interruptible: bool,
}

impl Reservation {
    pub(super) fn new(reservation_status: &CapacityReservation, observed: &ObservedState) -> Option<Arc<Self>> {
        let is_block = reservation_status.reservation_type == ReservationType::CapacityBlock;
        let labels = [
            (labels::RESERVATION_ID, reservation_status.id.clone()),
            (labels::RESERVATION_TYPE, if is_block { "capacity-block" } else { "default" }.into()),
            (labels::RESERVATION_INTERRUPTIBLE, reservation_status.interruptible.to_string()),
        ];
        let reservation = Self {
            id: reservation_status.id.clone(),
            free: observed.free_instances.get(&reservation_status.id).copied().unwrap_or(0),
            labels: labels.into_iter().map(|(key, value)| (key.into(), value)).collect(),
            instance_type: reservation_status.instance_type.clone(),
            zone: reservation_status.availability_zone.clone(),
            is_block,
            is_interruptible: reservation_status.interruptible,
        };
        (reservation_status.state == ReservationState::Active).then(|| Arc::new(reservation))
    }
}

impl NodeClass {
    /// Returns the offerings of `instance_type` in the zones where the class can launch. Compatibility is checked by
    /// `compute_size`, not here.
    pub fn list_offerings<'a>(
        &'a self,
        catalog: &'a Catalog,
        instance_type: &'a InstanceType,
    ) -> impl Iterator<Item = ZonalOffering> + 'a {
        let zones = catalog.zones.iter().enumerate().filter(|(_, zone)| self.can_launch_in(zone));
        zones.flat_map(move |(index, zone)| {
            let reserved =
                self.reservations.iter().filter(move |r| r.instance_type == instance_type.name && r.zone == zone.name);
            let reserved = reserved.map(|reservation| (CapacityType::Reserved, Some(reservation.clone())));
            let purchase_options = reserved.chain([(CapacityType::Spot, None), (CapacityType::OnDemand, None)]);
            purchase_options.filter_map(move |(capacity_type, reservation)| {
                Some(ZonalOffering {
                    zone: index,
                    capacity_type,
                    price: instance_type.get_price(index, capacity_type)?,
                    reservation,
                })
            })
        })
    }

    fn can_launch_in(&self, zone: &Zone) -> bool {
        let subnets = &self.status.subnets;
        (subnets.is_empty() || subnets.iter().any(|subnet| subnet.zone == zone.name))
            && !self.observed.shifted_zones.contains(&zone.id)
    }

    /// Returns the highest free address count among the class's subnets in `zone`, if known. A node uses one subnet.
    pub fn get_free_addresses(&self, zone: &str) -> Option<i64> {
        let subnets = self.status.subnets.iter().filter(|subnet| subnet.zone == zone);
        subnets.filter_map(|subnet| self.observed.free_addresses.get(&subnet.id).copied()).max()
    }
}
