//! The node groups' part of the state: their slots, and which of their nodes may be removed.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::group_state::NodeGroupState;
use crate::cluster::{Name, NodeId, Snapshot, StateNode};
use crate::controllers::options::node_groups::Settings;
use crate::controllers::{Kind, State};
use crate::planner::Launch;

/// The state of each node group, by source name.
pub type NodeGroupStates = BTreeMap<Name, NodeGroupState>;

/// Reserves a slot in the node group of `launch` and assigns its pods to it. `scale_up` then requests the instance from
/// AWS.
pub fn reserve_slot(state: &mut State, launch: &Launch) {
    let Some(group_state) = state.groups.get_mut(&launch.node_pool) else { return };
    let node = NodeId::Claim(group_state.reserve_slot(&launch.zone, Timestamp::now()));
    launch.pods.iter().for_each(|pod| state.snapshot.assign_pod(pod, node.clone()));
}

/// Copies the current state of the node groups into the snapshot.
pub fn sync_snapshot(state: &mut State, settings: &Settings) {
    let (mut states, now) = (std::mem::take(&mut state.groups), Timestamp::now());
    let removed =
        Vec::from_iter(state.snapshot.node_groups().keys().filter(|source| !states.contains_key(*source)).cloned());
    let mut has_changed = !removed.is_empty();
    for source in removed {
        state.snapshot.set_group_instances(&source, Vec::new());
        state.snapshot.set_node_group(source, None);
    }
    for (source, group_state) in &mut states {
        group_state.update_from_nodes(state, settings, now);
        has_changed |= state.snapshot.set_node_group(source.clone(), Some(group_state.to_planned_group(settings, now)));
        let instances = group_state.build_instances(source, &state.snapshot, settings, now);
        has_changed |= state.snapshot.set_group_instances(source, instances);
    }
    state.groups = states;
    if has_changed {
        state.trigger_reconcile(Kind::Node, "");
    }
}

/// Whether the groups' unready nodes exceed both `ok_total_unready_count` and `max_total_unready_percentage`.
pub fn is_unhealthy<'a>(nodes: impl Iterator<Item = &'a StateNode>, settings: &Settings) -> bool {
    let started = nodes.filter(|node| node.group_instance.is_some() && node.initialized && !node.is_deleting());
    let (total, unready) =
        started.fold((0, 0), |(total, unready), node| (total + 1, unready + usize::from(!node.is_ready())));
    unready > settings.ok_total_unready_count
        && unready as f64 * 100.0 > total as f64 * settings.max_total_unready_percentage
}

/// Returns the nodes that have been unneeded for long enough, subject to the scale-down delays and parallelism limits.
pub fn list_removable_nodes<'s>(state: &'s State, settings: &Settings, now: Timestamp) -> Vec<&'s StateNode> {
    let snapshot: &Snapshot = &state.snapshot;
    if state.groups.is_empty() || is_unhealthy(snapshot.nodes(), settings) {
        return Vec::new();
    }
    let is_empty = |node: &StateNode| crate::planner::disruption::is_empty(snapshot, node);
    let terminating = snapshot.nodes().filter(|node| {
        snapshot.is_marked_for_deletion(node)
            && node.group_instance.as_ref().is_some_and(|member| !member.is_terminating)
    });
    let (terminating_count, draining) =
        terminating.fold((0, 0), |(total, non_empty), node| (total + 1, non_empty + usize::from(!is_empty(node))));
    let is_due = |node: &&StateNode| {
        let mut delaying = state
            .groups
            .iter()
            .filter(|(source, _)| !settings.scale_down_delay_type_local || node.get_source_name() == Some(source));
        !snapshot.is_marked_for_deletion(node)
            && crate::planner::disruption::get_removable_time(snapshot, node)
                .is_some_and(|removable_at| removable_at <= now)
            && delaying.all(|(_, group_state)| group_state.scale_down_after <= now)
    };
    let (empty, non_empty): (Vec<_>, Vec<_>) = snapshot.nodes().filter(is_due).partition(|node| is_empty(node));
    let non_empty = non_empty.into_iter().take(settings.max_drain_parallelism.saturating_sub(draining));
    empty
        .into_iter()
        .chain(non_empty)
        .take(settings.max_scale_down_parallelism.saturating_sub(terminating_count))
        .collect()
}

#[cfg(test)]
mod tests {
    use clap::Parser;
    use serde_json::json;

    use super::*;
    use crate::catalog::NodeGroup;
    use crate::cluster::{NodeGroupInstance, UNNEEDED_TAINT, format_group_source};

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        settings: Settings,
    }

    /// Counts the removable nodes of a group whose nodes have all long been unneeded. Each letter of `nodes` is one
    /// node: `e`mpty, `b`usy, `u`nready, or busy and `d`raining. `delayed` names a group that is in a scale-down delay.
    fn count_removable(flags: &str, nodes: &str, delayed: &str) -> usize {
        let (mut state, now) =
            (crate::controllers::state::tests::create_empty_state(), Timestamp::from_second(9999).unwrap());
        let mut instances = Vec::new();
        for (index, kind) in nodes.char_indices() {
            let (name, id) = (index.to_string(), format!("aws:///a/i-{index}"));
            let node = json!({"metadata": {"name": name},
                "spec": {"providerID": id, "taints": [{"key": UNNEEDED_TAINT, "value": "0", "effect": "PreferNoSchedule"}]},
                "status": {"conditions": [{"type": "Ready", "status": if kind == 'u' { "Unknown" } else { "True" }}]}});
            state.store_object(Kind::Node, &name, &node.to_string()).unwrap();
            if "bd".contains(kind) {
                let pod = json!({"metadata": {"name": name}, "spec": {"nodeName": name}});
                state.store_object(Kind::Pod, &format!("default/{name}"), &pod.to_string()).unwrap();
            }
            state.snapshot.mark_for_deletion(&NodeId::Node(name.as_str().into()), kind == 'd');
            instances.push(NodeGroupInstance {
                name: name.into(),
                source: format_group_source("own"),
                provider_id: Some(id),
                ..NodeGroupInstance::default()
            });
        }
        state.snapshot.set_group_instances(&format_group_source("own"), instances);
        state.snapshot.set_node_group(format_group_source("own"), Some(NodeGroup::default()));
        for group in ["own", "other"] {
            let group_state = state.groups.entry(format_group_source(group)).or_default();
            group_state.scale_down_after = if group == delayed { Timestamp::MAX } else { now };
        }
        let Flags { settings } = Flags::parse_from(["run"].into_iter().chain(flags.split_whitespace()));
        list_removable_nodes(&state, &settings, now).len()
    }

    #[test]
    fn scale_down_respects_delays_parallelism_limits_and_the_unready_threshold() {
        for (expected, flags, nodes, delayed) in [
            (3, "", "eebb", ""),
            (0, "", "eebb", "own"),
            (0, "", "eebb", "other"),
            (0, "--scale-down-delay-type-local", "eebb", "own"),
            (3, "--scale-down-delay-type-local", "eebb", "other"),
            (4, "--max-drain-parallelism=2", "eebbb", ""),
            (2, "", "eebd", ""),
            (10, "", "eeeeeeeeeeee", ""),
            (1, "--max-scale-down-parallelism=2", "eed", ""),
            (3, "", "uuu", ""),
            (0, "", "uuuueeee", ""),
            (9, "", "uuuueeeee", ""),
            (8, "--ok-total-unready-count=4", "uuuueeee", ""),
            (8, "--max-total-unready-percentage=50", "uuuueeee", ""),
        ] {
            assert_eq!(count_removable(flags, nodes, delayed), expected, "{flags} {nodes} {delayed}");
        }
    }
}
