//! Scales Auto Scaling groups as a replacement for Cluster Autoscaler. See `docs/node-groups.md`.

mod priorities;
pub mod scale_down;
pub mod scale_up;
pub mod status;
pub mod unneeded;
