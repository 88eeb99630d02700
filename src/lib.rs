//! Dovetail, a Kubernetes node autoscaler for AWS. `docs/architecture.md` maps the modules.

pub mod api;
#[cfg(feature = "controller")]
pub mod aws;
pub mod bootstrap;
pub mod catalog;
pub mod cli;
pub mod cluster;
#[cfg(feature = "controller")]
pub mod controllers;
pub mod manifests;
#[cfg(feature = "controller")]
pub mod metrics;
pub mod planner;
#[cfg(feature = "sandbox")]
pub mod sandbox;
