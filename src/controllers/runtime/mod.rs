//! What every reconciler runs on: watches, writes, the work queue, events, leader election and probes.

pub mod cluster_info;
pub mod connection;
pub mod context;
pub mod crds;
pub mod events;
pub mod leader;
pub mod logs;
pub mod reflector;
pub mod watch;
pub mod work_queue;
pub mod write_guard;
pub mod writes;
