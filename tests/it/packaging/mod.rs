//! The user-facing deliverables: the demo, the chart, the commands that read a cluster, and monitoring.

mod chart;
mod cloudformation;
mod commands;
mod demo;
mod migration;
mod monitoring;
