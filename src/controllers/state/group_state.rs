//! A node group's existing and planned instances. Each has a slot, whose name is stable from planning until the node is
//! removed.
//!
//! A group has only a size, so a slot serves the purpose that a NodeClaim has in a pool. Slots are rebuilt after a
//! restart.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use super::nodes;
use crate::api::Resources;
use crate::catalog::{GroupInstance, NodeGroup};
use crate::cluster::{Name, NodeGroupInstance, Snapshot, format_group_source};
use crate::controllers::State;
use crate::controllers::options::node_groups::Settings;

/// How long a read of the desired size may lag behind Dovetail's own write.
const MAX_READ_LAG: Duration = Duration::from_secs(10);
/// How many running nodes are sampled to predict a group's next node.
const MAX_SAMPLES: usize = 8;

#[derive(Default)]
pub struct NodeGroupState {
    /// The group as last read from AWS.
    pub group: NodeGroup,
    /// By instance id.
    filled: BTreeMap<String, Slot>,
    /// The first `requested_count` are part of the desired size, and the rest have not been requested yet.
    vacant: Vec<Slot>,
    requested_count: usize,
    /// The part of the desired size that AWS has failed to launch, and that plans exclude.
    abandoned_count: i64,
    last_write: Option<(i64, Timestamp)>,
    backoff: Option<Backoff>,
    /// Retained after the nodes are deleted, for a group that has scaled to zero.
    samples: Vec<Arc<Node>>,
    slot_sequence: u64,
    pub scale_down_after: Timestamp,
    /// Since when AWS's list responses have omitted the group. Its size is then unknown, and is not changed.
    pub unlisted_since: Option<Timestamp>,
}

struct Slot {
    name: Name,
    instance: GroupInstance,
    since: Timestamp,
    is_registered: bool,
    has_started: bool,
}

struct Backoff {
    reason: String,
    since: Timestamp,
    duration: Duration,
}

impl NodeGroupState {
    /// Updates the slots from `group`, as just read from AWS.
    pub fn update_from_aws(&mut self, mut group: NodeGroup, now: Timestamp) {
        self.last_write.take_if(|(_, written_at)| now > *written_at + MAX_READ_LAG);
        group.desired = group.desired.max(self.last_write.map_or(0, |(desired, _)| desired));
        if (&group.template, &group.launch) != (&self.group.template, &self.group.launch) {
            self.samples.clear();
        }
        (self.group, self.unlisted_since) = (group, None);

        let mut previous = std::mem::take(&mut self.filled);
        for instance in self.group.instances.clone() {
            let slot = previous.remove(&instance.id).unwrap_or_else(|| self.fill_slot(&instance, now));
            self.filled.insert(instance.id.clone(), Slot { instance, ..slot });
        }
        let missing_count = (self.group.desired - self.group.count_live_instances()).max(0);
        self.abandoned_count = if self.get_backoff_reason(now).is_some() {
            missing_count
        } else {
            self.abandoned_count.min(missing_count)
        };
        // An increase that Dovetail did not request covers the slots that it was about to request.
        let expected_count = (missing_count - self.abandoned_count) as usize;
        self.vacant.drain(expected_count.min(self.requested_count)..self.requested_count);
        while self.vacant.len() < expected_count {
            self.reserve_slot("", now);
        }
        self.requested_count = expected_count;
    }

    fn fill_slot(&mut self, instance: &GroupInstance, now: Timestamp) -> Slot {
        if instance.is_terminating || self.vacant.is_empty() {
            return self.create_slot(&instance.zone, now);
        }
        let index = self.vacant[..self.requested_count].iter().position(|slot| slot.instance.zone == instance.zone);
        self.requested_count = self.requested_count.saturating_sub(1);
        Slot { since: now, ..self.vacant.remove(index.unwrap_or(0)) }
    }

    fn create_slot(&mut self, zone: &str, now: Timestamp) -> Slot {
        self.slot_sequence += 1;
        let (name, instance) = (
            format!("{}#{}", self.group.name, self.slot_sequence).into(),
            GroupInstance { zone: zone.into(), ..Default::default() },
        );
        Slot { name, instance, since: now, is_registered: false, has_started: false }
    }

    pub fn reserve_slot(&mut self, zone: &str, now: Timestamp) -> Name {
        let slot = self.create_slot(zone, now);
        let name = slot.name.clone();
        self.vacant.push(slot);
        name
    }

    pub fn count_unrequested(&self) -> usize {
        self.vacant.len() - self.requested_count
    }

    /// Returns an idempotency token for the pending scale-up, derived from its first slot, so that a retry does not
    /// scale up twice.
    pub fn get_scale_up_token(&self) -> Option<String> {
        self.vacant.get(self.requested_count).map(|slot| format!("{}{}", slot.name, slot.since))
    }

    /// Returns the desired size that covers every slot.
    pub fn compute_target_size(&self) -> i64 {
        let desired = self.group.desired;
        (desired + (self.count_unrequested() as i64 - self.abandoned_count).max(0)).min(self.group.max).max(desired)
    }

    /// Records that the size `desired` covers `slot_count` more slots.
    pub fn record_scale_up(&mut self, slot_count: usize, desired: i64, now: Timestamp) {
        self.abandoned_count = (self.abandoned_count - slot_count as i64).max(0);
        self.requested_count = (self.requested_count + slot_count).min(self.vacant.len());
        (self.group.desired, self.last_write) = (desired, Some((desired, now)));
    }

    /// Records a call that has decreased the desired size, or may have.
    pub fn record_size_decrease(&mut self) {
        self.last_write = None;
    }

    /// Records the removal of the instance `id` before the next read shows it.
    pub fn record_removal(&mut self, id: &str) {
        let instances = self.group.instances.iter_mut().chain(self.filled.values_mut().map(|slot| &mut slot.instance));
        instances.filter(|instance| instance.id == id).for_each(|instance| instance.is_terminating = true);
        self.group.desired -= 1;
    }

    /// Restarts the registration timeout of the instance `id`, so that the next read does not request its removal
    /// again.
    pub fn reset_registration_timeout(&mut self, id: &str, now: Timestamp) -> bool {
        self.filled.get_mut(id).map(|slot| (slot.since, slot.has_started) = (now, true)).is_some()
    }

    pub fn delay_scale_down(&mut self, delay: Duration) {
        self.scale_down_after = self.scale_down_after.max(Timestamp::now() + delay);
    }

    /// Returns the time of the oldest slot that has been requested but has no instance.
    pub fn get_oldest_request_time(&self) -> Option<Timestamp> {
        self.vacant[..self.requested_count].iter().map(|slot| slot.since).min()
    }

    pub fn has_vacant_slots(&self) -> bool {
        !self.vacant.is_empty()
    }

    /// Whether a slot is vacant or an instance is still starting.
    pub fn is_changing(&self) -> bool {
        self.has_vacant_slots() || self.filled.values().any(|slot| !slot.has_started && !slot.instance.is_terminating)
    }

    /// Returns the instances that have no Node, each with the time at which it was first seen.
    pub fn list_unregistered(&self) -> impl Iterator<Item = (&GroupInstance, Timestamp)> {
        let slots = self.filled.values().filter(|slot| !slot.is_registered && !slot.instance.is_terminating);
        slots.map(|slot| (&slot.instance, slot.since))
    }

    /// Backs the group off, so that its pending pods are planned elsewhere.
    pub fn start_backoff(&mut self, reason: String, settings: &Settings, now: Timestamp) {
        let last = self.backoff.take().filter(|last| now < last.since + settings.node_group_backoff_reset_timeout);
        let duration = last.map_or(settings.initial_node_group_backoff_duration, |last| last.duration * 2);
        self.backoff =
            Some(Backoff { reason, since: now, duration: duration.min(settings.max_node_group_backoff_duration) });
        self.abandoned_count += std::mem::take(&mut self.requested_count) as i64;
        self.vacant.clear();
    }

    pub fn get_backoff_reason(&self, now: Timestamp) -> Option<&str> {
        self.backoff.as_ref().filter(|backoff| now < backoff.since + backoff.duration).map(|backoff| &*backoff.reason)
    }

    /// Records which nodes have started, and samples up to `MAX_SAMPLES` of them.
    pub fn update_from_nodes(&mut self, state: &State, settings: &Settings, now: Timestamp) {
        let predicted = state.snapshot.predict_node(&format_group_source(&self.group.name), "");
        let mut samples = Vec::new();
        for slot in self.filled.values_mut().filter(|slot| !slot.instance.is_terminating) {
            let Some(node) = state.list_nodes_by_provider_id(&slot.instance.to_provider_id()).next() else { continue };
            let has_devices = |required: &Resources| {
                let allocatable = nodes::get_allocatable(node);
                // The network plugin's resources exist only where it is set up for them.
                required.extended().all(|(name, _)| name.starts_with("vpc.amazonaws.com/") || allocatable.get(name) > 0)
            };
            let is_up =
                nodes::is_ready(node) && !nodes::get_taints(node).iter().any(|taint| settings.is_startup_taint(taint));
            slot.is_registered = true;
            slot.has_started = slot.has_started
                || node.creation_timestamp().is_some_and(|created| now > created.0 + settings.max_node_provision_time)
                || (is_up && predicted.as_ref().is_some_and(|predicted| has_devices(&predicted.allocatable)));
            if slot.has_started && is_up && samples.len() < MAX_SAMPLES {
                samples.push(node.clone());
            }
        }
        if !samples.is_empty() {
            self.samples = samples;
        }
    }

    /// Returns the group as the planner should see it.
    pub fn to_planned_group(&self, settings: &Settings, now: Timestamp) -> NodeGroup {
        let mut group = self.group.clone();
        group.desired += self.count_unrequested() as i64 - self.abandoned_count;
        group.scale_up_error =
            group.scale_up_error.or_else(|| Some(format!("it is backed off: {}", self.get_backoff_reason(now)?)));
        group.template.update_from_nodes(&Vec::from_iter(self.samples.iter().map(|node| &**node)), |taint| {
            settings.is_transient_taint(taint)
        });
        group
    }

    pub fn build_instances(
        &self,
        source: &Name,
        snapshot: &Snapshot,
        settings: &Settings,
        now: Timestamp,
    ) -> Vec<NodeGroupInstance> {
        let mut by_zone = HashMap::new();
        let build_instance = |Slot { name, instance, since, has_started, .. }: &Slot| {
            let is_starting =
                !has_started && !instance.is_terminating && now <= *since + settings.max_node_provision_time;
            let predict = || {
                by_zone
                    .entry(instance.zone.clone())
                    .or_insert_with(|| snapshot.predict_node(source, &instance.zone))
                    .clone()
            };
            NodeGroupInstance {
                name: name.clone(),
                source: source.clone(),
                provider_id: (!instance.id.is_empty()).then(|| instance.to_provider_id()),
                is_terminating: instance.is_terminating,
                prediction: is_starting.then(predict).flatten(),
            }
        };
        self.filled.values().chain(&self.vacant).map(build_instance).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_group(desired: i64, instance_count: usize) -> NodeGroup {
        let instance = |n| GroupInstance { id: format!("i-{n}"), ..GroupInstance::default() };
        NodeGroup { max: 5, desired, instances: (0..instance_count).map(instance).collect(), ..NodeGroup::default() }
    }

    #[test]
    fn a_slot_is_requested_once_and_keeps_its_name_despite_lost_or_stale_responses() {
        let (mut state, now) = (NodeGroupState::default(), Timestamp::UNIX_EPOCH);
        state.update_from_aws(build_group(1, 1), now);
        let name = state.reserve_slot("a", now);
        assert_eq!(state.compute_target_size(), 2);
        state.update_from_aws(build_group(2, 1), now);
        assert_eq!((state.count_unrequested(), state.compute_target_size()), (0, 2), "the answer was lost");
        state.reserve_slot("a", now);
        state.record_scale_up(1, 3, now);
        state.update_from_aws(build_group(2, 2), now);
        assert_eq!((state.vacant.len(), state.compute_target_size()), (1, 3), "the read lags");
        assert_eq!(state.filled["i-1"].name, name);
        (0..9).for_each(|_| drop(state.reserve_slot("a", now)));
        assert_eq!(state.compute_target_size(), 5);
    }
}
