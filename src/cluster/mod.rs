//! The in-memory model of a cluster, and the scheduling predicates.
//!
//! A [`Snapshot`] holds the observed state. For one plan, the pods that need a node become [`PodEquivalenceGroup`]s,
//! the pools become an [`OfferingIndex`], and a [`Simulation`] checks whether a pod may run on a node and records each
//! assignment.

mod capacity_sources;
mod commitment;
mod constraints;
mod equivalence_group;
mod eviction;
mod exclusions;
mod ingest;
mod late_labels;
mod node_groups;
mod offering_index;
mod offerings;
mod pending;
mod pod;
mod pod_info;
mod pods;
mod policy;
mod predicate_failure;
mod predicates;
mod remaining_limits;
mod requests;
mod samples;
mod selector;
mod shared;
mod shares;
mod simulation;
mod snapshot;
mod state_node;
mod state_nodes;
mod storage;
mod surge;
mod topology;
mod workload;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub use capacity_sources::{DiscoveredAllocatable, UnavailableOfferings};
pub use commitment::Commitment;
pub use constraints::{HostPort, Owner, PodSignature, SchedulingConstraints};
pub use equivalence_group::{NodeRequirements, PodEquivalenceGroup};
pub use eviction::{BlockingPodReason, build_disrupted_taint};
pub use exclusions::{Exclusions, LaunchBackoff, LaunchBackoffs, Rejections};
pub use ingest::{InvalidObject, Object, ObjectKind};
pub use node_groups::{
    Expander, GroupRules, NodeGroupInstance, PredictedNode, REMOVING, UNNEEDED_TAINT, format_group_source,
    format_source_title, parse_group_name,
};
pub use offering_index::{OfferingIndex, OfferingRef, get_default_custom_labels};
pub use offerings::{NodeCapacity, SourceOfferings};
pub use pod::{ClaimSource, Pod, PodSpec, PodStatus, Volume};
pub use pod_info::{Phase, PodInfo, Protection};
pub use pods::ReplicaCounts;
pub use policy::{DOLLARS, NODES, PAUSED, POLICY_NAMESPACE, Policy};
pub use predicate_failure::{PredicateFailure, PvcProblem, RequirementOrigin};
pub use predicates::AlternativeScope;
pub use remaining_limits::RemainingLimits;
pub use selector::{NodeLabels, NodeTerms};
pub use shared::Shared;
pub use shares::{ShareDeficit, ShareGoal, get_on_demand_share};
pub use simulation::{NodeOrigin, PodAssignment, SimulatedNode, Simulation};
pub use snapshot::Snapshot;
pub use state_node::{NodeId, StateNode, is_ephemeral};
pub use storage::{EBS_DRIVER, PvcReference};
pub use surge::SURGED_FROM;
pub use topology::{Domain, Topology, TopologyCheck, TopologyConstraint};
pub use workload::Workload;

use crate::catalog::SizingOptions;

/// Annotation on a Node that Dovetail has cordoned for the pods that it was launched for: the deadline of the hold.
pub const HELD_UNTIL: &str = "dovetail.sh/held-until";

/// Annotation on a Node that Dovetail has cordoned for replacement: the reason.
pub const CLOSED: &str = "dovetail.sh/closed";

pub type Name = Arc<str>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeView {
    /// The cluster as kube-scheduler currently sees it.
    Current,
    /// The cluster once starting nodes are initialized and nodes marked for deletion are gone.
    Predicted,
}

/// The settings that plans depend on.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub sizing: SizingOptions,
    /// Whether preferred affinities and `ScheduleAnyway` spreads are ignored.
    pub ignore_preferences: bool,
    /// Whether a pool's `minValues` is relaxed when it cannot be met.
    pub relax_min_values: bool,
    /// Whether Dovetail binds pods to the nodes launched for them. If not, plans leave headroom for kube-scheduler.
    pub placement: bool,
    /// Whether consolidation may replace spot nodes with spot nodes.
    pub spot_to_spot: bool,
    /// The cost of each node in addition to its instance and disks, such as a licence, in dollars per hour.
    pub node_cost: f64,
    /// Whether Dovetail may patch pods, which lets it start a replacement pod before an eviction.
    pub surge: bool,
    pub groups: GroupRules,
    /// Cluster-wide limits by resource, in addition to those of the [`Policy`].
    pub limits: Vec<(String, i64)>,
    /// How long kube-scheduler may leave a pod unschedulable although a node fits it, before plans exclude that node.
    pub scheduler_timeout: Duration,
    /// How long after its registration plans count the capacity of a node that is not initialized.
    pub initialization_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            sizing: SizingOptions::default(),
            ignore_preferences: false,
            relax_min_values: false,
            placement: true,
            spot_to_spot: false,
            node_cost: 0.0,
            surge: false,
            groups: GroupRules::default(),
            limits: Vec::new(),
            scheduler_timeout: Duration::from_mins(1),
            initialization_timeout: Duration::from_mins(15),
        }
    }
}

fn get_namespace(metadata: &ObjectMeta) -> &str {
    metadata.namespace.as_deref().filter(|namespace| !namespace.is_empty()).unwrap_or("default")
}

/// Returns `namespace/name`.
pub fn get_object_key(metadata: &ObjectMeta) -> Name {
    let name = metadata.name.as_ref().or(metadata.generate_name.as_ref());
    [get_namespace(metadata), "/", name.map_or("", |name| name)].concat().into()
}
