//! Operations on nodes, pods and stored objects that several reconcilers share.

pub mod claims;
pub mod class_health;
pub mod drain;
pub mod fleet_request;
pub mod group_removal;
pub mod hold;
pub mod pods;
pub mod unknown_fields;
