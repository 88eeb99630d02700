//! The flags, environment variables and timeouts of `dovetail run`.

mod ignored_flags;
pub mod node_groups;
pub mod settings;
pub mod timings;
