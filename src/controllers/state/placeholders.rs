//! From a pod's eviction until its workload creates the replacement pod, a placeholder pod keeps its assignment. Plans
//! then count its resources and its topology spread.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use crate::cluster::{Name, ObjectKind, Owner, PodInfo, Snapshot};

/// A replacement pod that appears later than this is planned like any other pod.
const PLACEHOLDER_TIMEOUT: Duration = Duration::from_secs(30);
/// The timeout for an unknown controller, counted from the end of the pod's grace period. Such a controller may
/// recreate a pod only once it is deleted, and until then the placeholder is the only record that a replica is missing.
const UNKNOWN_CONTROLLER_TIMEOUT: Duration = Duration::from_mins(5);

/// The keys and expiry times of each workload's placeholder pods, oldest first.
#[derive(Default)]
pub struct PlaceholderPods(HashMap<Owner, VecDeque<(Name, Instant)>>);

/// The key contains a space, so it cannot collide with a real pod's.
fn build_placeholder_key(pod: &PodInfo) -> Name {
    format!("{} (successor)", pod.key).into()
}

impl PlaceholderPods {
    /// Adds a placeholder for `pod`, which is about to be evicted. A StatefulSet's pod keeps its own assignment until
    /// it is deleted.
    pub fn add_placeholder(&mut self, snapshot: &mut Snapshot, pod: &PodInfo) {
        let owner = pod.owner().filter(|owner| &*owner.kind != "StatefulSet");
        let Some((owner, assignment)) = owner.zip(snapshot.assignments().get(&pod.key).cloned()) else { return };
        let key = build_placeholder_key(pod);
        snapshot.insert_pod(pod.to_placeholder(key.clone()));
        snapshot.assign_pod(&key, assignment);
        let timeout = match snapshot.is_known_controller(owner) {
            true => PLACEHOLDER_TIMEOUT,
            false => pod.grace_period.unsigned_abs() + UNKNOWN_CONTROLLER_TIMEOUT,
        };
        self.0.entry(owner.clone()).or_default().push_back((key, Instant::now() + timeout));
    }

    /// Returns the assignment to `pod`, which was not evicted. If a sibling's replacement pod has taken it, `pod` gets
    /// the sibling's.
    pub fn cancel_placeholder(&mut self, snapshot: &mut Snapshot, pod: &PodInfo) {
        let Some(queue) = pod.owner().and_then(|owner| self.0.get_mut(owner)) else { return };
        let own_index = queue.iter().position(|(key, _)| *key == build_placeholder_key(pod));
        if let Some((key, _)) = queue.remove(own_index.unwrap_or(0)) {
            transfer_assignment(snapshot, &key, Some(&pod.key));
        }
    }

    /// Transfers the assignment of the workload's oldest placeholder to the newly created `pod`.
    pub fn inherit_assignment(&mut self, snapshot: &mut Snapshot, pod: &str) {
        let Some(pod) = snapshot.get_pod(pod).cloned() else { return };
        if let Some((key, _)) = pod.owner().and_then(|owner| self.0.get_mut(owner)?.pop_front()) {
            transfer_assignment(snapshot, &key, pod.node.is_none().then_some(&pod.key));
        }
    }

    pub fn expire_placeholders(&mut self, snapshot: &mut Snapshot) {
        self.0.retain(|_, queue| {
            while let Some((key, _)) = queue.pop_front_if(|(_, expiry)| *expiry < Instant::now()) {
                transfer_assignment(snapshot, &key, None);
            }
            !queue.is_empty()
        });
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn transfer_assignment(snapshot: &mut Snapshot, placeholder_key: &str, recipient: Option<&Name>) {
    if let Some((recipient, assignment)) = recipient.zip(snapshot.assignments().get(placeholder_key).cloned()) {
        snapshot.assign_pod(recipient, assignment);
    }
    snapshot.remove_object(ObjectKind::Pod, placeholder_key);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::cluster::{NodeId, Object};

    #[test]
    fn no_assignment_is_lost_when_a_replacement_pod_appears_during_a_rejected_eviction() {
        let (mut snapshot, mut placeholders) =
            (Snapshot::new(Default::default(), Default::default()), PlaceholderPods::default());
        let add = |snapshot: &mut Snapshot, name: &str, node: Option<&str>| {
            let owner =
                json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1", "controller": true});
            let pod = json!({"metadata": {"name": name, "ownerReferences": [owner]}, "spec": {"nodeName": node}});
            snapshot.apply_object(Object::Pod(serde_json::from_value(pod).unwrap())).unwrap();
            snapshot.get_pod(&format!("default/{name}")).unwrap().clone()
        };
        let [rejected, _] = ["refused", "evicted"].map(|name| {
            let pod = add(&mut snapshot, name, Some("old"));
            snapshot.assign_pod(&pod.key, NodeId::Claim(name.into()));
            placeholders.add_placeholder(&mut snapshot, &pod);
            snapshot.unassign_pod(&pod.key);
            pod
        });
        let replacement = add(&mut snapshot, "successor", None);
        placeholders.inherit_assignment(&mut snapshot, &replacement.key);
        placeholders.cancel_placeholder(&mut snapshot, &rejected);
        assert!(snapshot.assignments().keys().eq([&rejected.key, &replacement.key]));
    }
}
