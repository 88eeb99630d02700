//! Computes a plan from a snapshot: which nodes to launch and remove, where pods go, and why.
//!
//! Everything here is synchronous and deterministic: work is bounded by counts, and time is an argument. The bin packer
//! only proposes; a pod is assigned once it passes the scheduling predicates of `cluster`.

mod binding;
mod consolidation;
pub mod disruption;
mod expander;
mod explain;
mod first_fit;
mod launch;
mod offering_selection;
mod pack;
mod plan;
mod provision;
mod rejection;
mod retirement;
pub mod shares;
mod spot;

pub use binding::{BindingPlan, check_binding, plan_bindings};
pub use consolidation::{add_consolidation, plan_consolidation, plan_consolidation_commands, plan_empty_node_removals};
pub use explain::{PodExplanation, PodOutcome, UnschedulableReason, explain_pod};
pub use launch::{Launch, build_template_claim};
pub use offering_selection::select_launch_offerings;
pub use plan::{HourlyCost, Placement, Plan, UnschedulablePod};
pub use provision::{plan_provisioning, plan_provisioning_without};
pub use rejection::{find_overdue_pods, find_rejections};
pub use retirement::{UnprotectedPod, plan_retirement};
