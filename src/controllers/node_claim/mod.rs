//! The lifecycle of a NodeClaim, from the launch of its instance to its termination.

pub mod deadlines;
pub mod drift;
pub mod garbage_collection;
pub mod interruption;
pub mod launch;
pub mod register;
pub mod repair;
pub mod reservations;
pub mod startup;
pub mod subnets;
pub mod terminate;
