//! Cluster-wide gauges, whose cardinality does not grow with the cluster: cost, utilization, waiting pods and prices.

use std::collections::{BTreeSet, HashMap};

use jiff::Timestamp;

use crate::api::conditions::{CONSOLIDATABLE, DRIFTED};
use crate::api::{HasConditions, Resources, labels};
use crate::catalog::CapacityType;
use crate::cluster::{NodeView, PredicateFailure, Snapshot};
use crate::controllers::State;
use crate::metrics::ScrapeRegistry;
use crate::planner::UnschedulableReason;

pub fn export_waiting_pods(scrape: &mut ScrapeRegistry, state: &State) {
    let waiting_gauge = scrape.register_gauge(
        "dovetail_pods_waiting",
        "Pods that kube-scheduler found no node for, by why",
        &["reason"],
    );
    waiting_gauge.add(&["node_starting"], 0.0);
    let reasons: HashMap<_, _> =
        state.unschedulable.iter().map(|entry| (&entry.pod, to_reason_label(&entry.reason))).collect();
    let mut unschedulable_count = 0.0;
    for pod in state.snapshot.list_pending_pods().filter(|pod| pod.is_real()) {
        let failure = reasons.get(&pod.key).copied();
        let default_reason =
            if state.snapshot.get_assigned_node(&pod.key).is_some() { "node_starting" } else { "not_yet_planned" };
        waiting_gauge.add(&[failure.unwrap_or(default_reason)], 1.0);
        unschedulable_count += f64::from(failure.is_some());
    }
    let help = "Pods for which no node can be launched";
    scrape
        .register_gauge("karpenter_scheduler_unschedulable_pods_count", help, &["controller"])
        .add(&["provisioner"], unschedulable_count);
}

/// A low-cardinality label for the failure of the pod, or of the pool that came closest to fitting it.
fn to_reason_label(reason: &UnschedulableReason) -> &'static str {
    let failure = match reason {
        UnschedulableReason::Pod(failure) => Some(failure),
        UnschedulableReason::Pools(pools) => pools.first().map(|(_, failure)| failure),
        UnschedulableReason::NotForPools => None,
    };
    match failure {
        None => "no_pool",
        Some(PredicateFailure::SourceUnavailable(_)) => "pool_not_ready",
        Some(PredicateFailure::PoolLimit { .. } | PredicateFailure::NodeGroupFull { .. }) => "pool_limit",
        Some(PredicateFailure::ClusterLimit { .. }) => "cluster_limit",
        Some(PredicateFailure::Delayed { .. } | PredicateFailure::Expendable) => "deferred",
        Some(PredicateFailure::NoCapacity | PredicateFailure::ReservationFull { .. }) => "no_capacity",
        Some(PredicateFailure::TooLarge { .. } | PredicateFailure::InsufficientResource { .. }) => "too_large",
        Some(PredicateFailure::Taint(_)) => "taint",
        Some(PredicateFailure::VolumeClaim { .. } | PredicateFailure::AttachmentLimit { .. }) => "volume",
        Some(PredicateFailure::InvalidShare { .. }) => "annotation",
        Some(PredicateFailure::ResourceClaims) => "resource_claim",
        Some(
            PredicateFailure::NoMatchingType { .. }
            | PredicateFailure::TooManyTerms
            | PredicateFailure::UncertainOffering { .. }
            | PredicateFailure::Label { .. }
            | PredicateFailure::MinValues { .. },
        ) => "requirements",
        Some(_) => "other_pods",
    }
}

pub fn export_totals(scrape: &mut ScrapeRegistry, snapshot: &Snapshot, now: Timestamp) {
    let keys = ["nodepool", "capacity_type"];
    let cost = scrape.register_gauge(
        "dovetail_nodes_cost_dollars",
        "What nodes cost an hour, with disks and CPU credits",
        &keys,
    );
    let pool_cost =
        scrape.register_gauge("karpenter_nodepools_cost_total", "What a pool's instances cost an hour", &keys[..1]);
    let count = scrape.register_gauge("karpenter_cluster_state_node_count", "Nodes, running or on their way", &[]);
    let help = "Nodes that may be considered for a voluntary move";
    let eligible = scrape.register_gauge("karpenter_voluntary_disruption_eligible_nodes", help, &["reason"]);
    count.add(&[], snapshot.nodes().filter(|node| !node.is_fargate_or_hybrid()).count() as f64);
    snapshot.pools().keys().for_each(|pool| pool_cost.add(&[pool], 0.0));
    ["empty", "underutilized", "drifted"].iter().for_each(|reason| eligible.add(&[reason], 0.0));

    let (mut used, mut allocatable) = (Resources::default(), Resources::default());
    for node in snapshot.nodes().filter(|node| !node.is_fargate_or_hybrid()) {
        used += &snapshot.get_requested(node);
        allocatable += &node.get_properties(NodeView::Current).allocatable;
        let pool = node.get_pool_name().unwrap_or_default();
        cost.add(&[pool, node.get_capacity_type().as_str()], snapshot.compute_node_cost(node).unwrap_or_default());
        let Some(claim) = node.claim.as_ref().filter(|_| !pool.is_empty()) else { continue };
        pool_cost.add(&[pool], node.price.unwrap_or_default());
        if !snapshot.is_marked_for_deletion(node)
            && snapshot.list_node_pods(node).all(|pod| snapshot.find_disruption_blocker(pod, now).is_none())
        {
            let has_pods = snapshot.list_node_pods(node).any(|pod| pod.is_reschedulable());
            eligible.add(&[if has_pods { "underutilized" } else { "empty" }], claim.is_true(CONSOLIDATABLE).into());
            eligible.add(&["drifted"], claim.is_true(DRIFTED).into());
        }
    }
    let help = "The share of all allocatable room that pods request";
    let utilization = scrape.register_gauge("karpenter_cluster_utilization_percent", help, &["resource_type"]);
    for (name, total) in allocatable.iter() {
        utilization.add(&[&name.replace('-', "_")], used.get(name) as f64 * 100.0 / total as f64);
    }
}

/// Only for the types in use: the whole catalogue would be some 15,000 series.
pub fn export_offerings(scrape: &mut ScrapeRegistry, snapshot: &Snapshot, now: Timestamp) {
    let keys = ["instance_type", "capacity_type", "zone"];
    let mut gauge =
        |name, help, keys| scrape.register_gauge(&format!("karpenter_cloudprovider_instance_type_{name}"), help, keys);
    let cores = gauge("cpu_cores", "An instance type's vCPUs", &keys[..1]);
    let memory = gauge("memory_bytes", "An instance type's memory", &keys[..1]);
    let price = gauge("offering_price_estimate", "An offering's price an hour", &keys);
    let available = gauge("offering_available", "Whether an offering may be launched now", &keys);
    let catalog = snapshot.catalog();
    let unavailable = || {
        snapshot.unavailable_offerings().iter().filter(|entry| entry.expires_at > now && entry.reservation.is_none())
    };
    let running = snapshot.nodes().filter_map(|node| node.get_label(labels::INSTANCE_TYPE));
    let names: BTreeSet<_> = running
        .chain(unavailable().flat_map(|entry| entry.instance_types.iter().flatten().map(String::as_str)))
        .collect();
    for instance_type in names.into_iter().filter_map(|name| catalog.get(name)) {
        cores.add(&[&instance_type.name], instance_type.facts.vcpus.into());
        memory.add(&[&instance_type.name], f64::from(instance_type.facts.memory_mib) * f64::from(1 << 20));
        for (zone_index, zone) in catalog.zones.iter().enumerate() {
            for capacity_type in [CapacityType::OnDemand, CapacityType::Spot] {
                let Some(hourly_price) = instance_type.get_price(zone_index, capacity_type) else { continue };
                let is_unavailable =
                    unavailable().any(|entry| entry.covers_offering(&instance_type.name, &zone.name, capacity_type));
                let values = [&instance_type.name, capacity_type.as_str(), &zone.name];
                price.add(&values, hourly_price);
                available.add(&values, (!is_unavailable).into());
            }
        }
    }
}
