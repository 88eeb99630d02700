//! Enforces a pool's on-demand share, and the caps of a launch's pods on spot pools.

use super::launch::TARGET_SPOT_TYPE_COUNT;
use crate::catalog::CapacityType;
use crate::cluster::{
    AlternativeScope, Name, OfferingRef, ShareDeficit, SimulatedNode, Simulation, Snapshot, StateNode,
    get_on_demand_share,
};

/// Millicores of pods, and whether they are on spot.
type CpuLoad = (i64, bool);

fn list_on_demand_shares(snapshot: &Snapshot) -> impl Iterator<Item = (&Name, i64)> {
    snapshot.pools().iter().filter_map(|(name, pool)| Some((name, get_on_demand_share(pool).ok()??.into())))
}

fn compute_running_load(snapshot: &Snapshot, node: &StateNode) -> CpuLoad {
    let pods = snapshot.list_node_pods(node).filter(|pod| pod.is_reschedulable());
    (pods.map(|pod| pod.constraints().requests.cpu.max(1)).sum(), node.get_capacity_type() == CapacityType::Spot)
}

fn compute_planned_load(simulation: &Simulation, node: &SimulatedNode, pool: &str) -> Option<CpuLoad> {
    let assigned_cpu: i64 =
        node.assignments.iter().map(|pod| simulation.groups[pod.group].signature.constraints.requests.cpu.max(1)).sum();
    let (running_cpu, is_spot) = match node.as_offering() {
        Some(offering_ref) => (*offering_ref.source.name == *pool)
            .then_some((0, offering_ref.get_purchase_option().capacity_type == CapacityType::Spot))?,
        None => compute_running_load(
            simulation.snapshot,
            node.as_existing().filter(|state_node| state_node.get_pool_name() == Some(pool))?,
        ),
    };
    Some((running_cpu + assigned_cpu, is_spot))
}

/// The CPU that must move off spot to reach `percent` on-demand, in hundredths of a millicore.
fn compute_shortfall(loads: impl Iterator<Item = CpuLoad>, percent: i64) -> i64 {
    loads.map(|(load, is_spot)| load * if is_spot { percent } else { percent - 100 }).sum()
}

/// The pools that are below their on-demand share, each with a name for the share.
pub fn find_pool_deficits(snapshot: &Snapshot) -> impl Iterator<Item = (String, ShareDeficit)> {
    list_on_demand_shares(snapshot).filter_map(|(pool, percent)| {
        let nodes = snapshot
            .nodes()
            .filter(|node| node.get_pool_name() == Some(pool) && !snapshot.is_marked_for_deletion(node));
        let loads = Vec::from_iter(nodes.map(|node| (node, compute_running_load(snapshot, node))));
        let amount = compute_shortfall(loads.iter().map(|(_, load)| *load), percent);
        let on_spot = loads.iter().filter(|(_, (load, is_spot))| *is_spot && *load > 0);
        let nodes = on_spot.map(|(node, _)| node.id.clone()).collect();
        (amount > 0).then(|| (format!("the share of the pool {pool}"), ShareDeficit { amount, nodes }))
    })
}

/// Turns new spot nodes into on-demand ones until each pool has its share.
pub fn enforce_on_demand_shares(simulation: &mut Simulation) {
    for (pool, percent) in list_on_demand_shares(simulation.snapshot) {
        let mut shortfall = compute_shortfall(
            simulation.nodes.iter().filter_map(|node| compute_planned_load(simulation, node, pool)),
            percent,
        );
        let new = simulation.nodes.iter().enumerate().filter(|(_, node)| node.as_offering().is_some());
        let spot = new.filter_map(|(node_index, node)| {
            compute_planned_load(simulation, node, pool).filter(|load| load.1).map(|load| (load.0 * 100, node_index))
        });
        let mut spot = Vec::from_iter(spot);
        spot.sort_unstable();
        // Pick the smallest node that covers `shortfall`, or else the largest.
        while shortfall > 0 && !spot.is_empty() {
            let (load, node_index) =
                spot.remove(spot.partition_point(|(load, _)| *load < shortfall).min(spot.len() - 1));
            let group = &simulation.groups[simulation.nodes[node_index].assignments[0].group];
            let others = simulation.find_alternatives(node_index, None, AlternativeScope::Source).into_iter();
            let off_spot = others.filter(|other| other.get_purchase_option().capacity_type != CapacityType::Spot);
            if let Some(offering_ref) =
                off_spot.min_by_key(|offering_ref| super::first_fit::rank_offering(offering_ref, group))
            {
                simulation.replace_offering(node_index, offering_ref);
                shortfall -= load;
            }
        }
    }
}

/// Whether the simulated command would leave a pool below its on-demand share, with a larger deficit than before.
pub fn worsens_share_deficit(simulation: &Simulation) -> bool {
    let snapshot = simulation.snapshot;
    list_on_demand_shares(snapshot).any(|(pool, percent)| {
        let nodes = snapshot.nodes().filter(|state_node| {
            state_node.get_pool_name() == Some(pool) && !snapshot.is_marked_for_deletion(state_node)
        });
        let before = compute_shortfall(nodes.map(|state_node| compute_running_load(snapshot, state_node)), percent);
        compute_shortfall(
            simulation.nodes.iter().filter_map(|node| compute_planned_load(simulation, node, pool)),
            percent,
        ) > before.max(0)
    })
}

/// Distributes fallback instance types round-robin among `nodes`, so that the spot pool caps are met whichever type EC2
/// picks for each.
pub fn distribute_fallback_types<'a>(simulation: &Simulation<'a>, nodes: &mut [(usize, Vec<OfferingRef<'a>>)]) {
    let headrooms =
        nodes.iter_mut().filter(|(_, types)| types[0].get_purchase_option().capacity_type == CapacityType::Spot);
    let headrooms = headrooms
        .map(|(node_index, types)| (simulation.compute_spot_pool_limits(*node_index, None), types))
        .filter(|(headroom, _)| !headroom.is_unlimited());
    let mut capped = std::collections::VecDeque::from_iter(
        headrooms.map(|(headroom, types)| (headroom, types.split_off(1).into_iter(), types)),
    );
    for _ in 0..capped.len() * (TARGET_SPOT_TYPE_COUNT - 1) {
        let Some((headroom, mut others, types)) = capped.pop_front() else { return };
        if let Some(offering_ref) = others.find(|offering_ref| headroom.allows_offering(offering_ref)) {
            capped.iter_mut().for_each(|(theirs, ..)| theirs.add_node_counts(&headroom, &offering_ref));
            types.push(offering_ref);
        }
        capped.push_back((headroom, others, types));
    }
}
