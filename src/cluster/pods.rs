//! All pods, indexed so that no lookup needs a full scan.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pod_info::PodOrigin;
use super::shared::Shared;
use super::{Name, Owner, PodInfo, PodSignature};
use crate::api::Resources;

#[derive(Clone, Default)]
pub struct Pods {
    by_key: HashMap<Name, Arc<PodInfo>>,
    unbound: BTreeMap<Name, Arc<PodInfo>>,
    by_node: HashMap<Name, NodePods>,
    /// Only the pods that occupy a node.
    by_signature: FxHashMap<Shared<PodSignature>, FxHashSet<Shared<PodInfo>>>,
    by_owner: HashMap<Owner, ReplicaCounts>,
    by_claim: HashMap<Name, BTreeSet<Name>>,
    /// The number of each owner's live, unready pods, by the time at which they became unready.
    unready_counts: HashMap<Owner, BTreeMap<Timestamp, u32>>,
    /// The number of pods in `unbound` that are virtual.
    virtual_count: usize,
    /// The number of real pods in `unbound` that kube-scheduler has marked unschedulable.
    unschedulable_count: usize,
    /// The keys of the pods that were detached from their ReplicaSets.
    pub surged: BTreeSet<Name>,
}

/// The pods that are bound to a node or nominated for it, sorted by key.
#[derive(Clone, Default)]
pub struct NodePods {
    pub pods: Vec<Arc<PodInfo>>,
    pub used: Resources,
}

/// The pod counts of one owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ReplicaCounts {
    pub live: u32,
    pub bound: u32,
    pub ready: u32,
    pub unschedulable: u32,
    /// Included in `live`.
    pub placeholders: u32,
    /// Not included in `live`.
    pub terminating: u32,
}

impl Pods {
    pub fn insert(&mut self, pod: PodInfo) {
        self.remove(&pod.key);
        let pod = Arc::new(pod);
        if pod.node.is_none() && pod.is_live() {
            self.unbound.insert(pod.key.clone(), pod.clone());
            self.unschedulable_count += usize::from(pod.unschedulable && pod.is_real());
            self.virtual_count += usize::from(!pod.is_real());
        }
        if let Some(node) = pod.node.as_ref().or(pod.get_occupied_node()) {
            let node_pods = self.by_node.entry(node.clone()).or_default();
            node_pods.pods.insert(node_pods.pods.partition_point(|other| other.key < pod.key), pod.clone());
            if pod.get_occupied_node().is_some() {
                node_pods.used += &pod.constraints().requests;
                self.by_signature.entry(pod.signature.clone()).or_default().insert(Shared(pod.clone()));
            }
        }
        for claim in pod.claims.iter().filter(|_| !pod.is_finished()) {
            self.by_claim.entry(claim.key.clone()).or_default().insert(pod.key.clone());
        }
        self.adjust_replica_counts(&pod, 1);
        self.surged.extend(pod.surged_from.as_ref().map(|_| pod.key.clone()));
        self.by_key.insert(pod.key.clone(), pod);
    }

    pub fn remove(&mut self, key: &str) {
        let Some(pod) = self.by_key.remove(key) else { return };
        if self.unbound.remove(key).is_some() {
            self.unschedulable_count -= usize::from(pod.unschedulable && pod.is_real());
            self.virtual_count -= usize::from(!pod.is_real());
        }
        if let Some(node) = pod.node.as_ref().or(pod.get_occupied_node()) {
            update_and_prune(&mut self.by_node, node, |node_pods| {
                node_pods.pods.retain(|other| !Arc::ptr_eq(other, &pod));
                if pod.get_occupied_node().is_some() {
                    node_pods.used -= &pod.constraints().requests;
                }
                node_pods.pods.is_empty()
            });
            update_and_prune(&mut self.by_signature, &pod.signature, |pods| {
                pods.remove(&Shared(pod.clone())) && pods.is_empty()
            });
        }
        for claim in &pod.claims {
            update_and_prune(&mut self.by_claim, &claim.key, |users| users.remove(key) && users.is_empty());
        }
        self.adjust_replica_counts(&pod, -1);
        self.surged.remove(key);
    }

    fn adjust_replica_counts(&mut self, pod: &PodInfo, delta: i32) {
        let Some(owner) = pod.owner().filter(|_| !pod.is_finished()) else { return };
        let replica_counts = self.by_owner.entry(owner.clone()).or_default();
        let add =
            |total: &mut u32, is_counted: bool| *total = total.saturating_add_signed(delta * i32::from(is_counted));
        add(&mut replica_counts.terminating, !pod.is_live());
        if pod.is_live() {
            add(&mut replica_counts.live, true);
            add(&mut replica_counts.bound, pod.node.is_some());
            add(&mut replica_counts.ready, pod.ready);
            add(&mut replica_counts.unschedulable, pod.node.is_none() && pod.unschedulable);
            add(&mut replica_counts.placeholders, pod.origin == PodOrigin::Placeholder);
        }
        if replica_counts.live + replica_counts.terminating == 0 {
            self.by_owner.remove(owner);
        }
        if pod.is_live() && pod.is_real() && !pod.ready {
            let counts = self.unready_counts.entry(owner.clone()).or_default();
            add(counts.entry(pod.readiness_changed).or_default(), true);
            if counts[&pod.readiness_changed] == 0 {
                update_and_prune(&mut self.unready_counts, owner, |counts| {
                    counts.remove(&pod.readiness_changed);
                    counts.is_empty()
                });
            }
        }
    }

    pub fn get(&self, key: &str) -> Option<&Arc<PodInfo>> {
        self.by_key.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.by_key.values()
    }

    pub fn list_unbound(&self) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.unbound.values()
    }

    /// Whether kube-scheduler has marked a pod unschedulable while at least `BACKLOG` real pods are unbound.
    pub fn is_backlogged(&self) -> bool {
        /// kube-scheduler takes a second or more to process this many pods.
        const BACKLOG: usize = 200;
        self.unschedulable_count > 0 && self.unbound.len() - self.virtual_count >= BACKLOG
    }

    pub fn get_node_pods(&self, node: &str) -> Option<&NodePods> {
        self.by_node.get(node)
    }

    /// Returns the pods that occupy a node, by signature, in unspecified order.
    pub fn list_by_signature(&self) -> impl Iterator<Item = (&Shared<PodSignature>, &FxHashSet<Shared<PodInfo>>)> {
        self.by_signature.iter()
    }

    pub fn list_with_signature(&self, signature: &Shared<PodSignature>) -> impl Iterator<Item = &Shared<PodInfo>> {
        self.by_signature.get(signature).into_iter().flatten()
    }

    /// Returns the live pods of `owner` that occupy a node, in unspecified order.
    pub fn list_placed_by_owner<'a>(&'a self, owner: &'a Owner) -> impl Iterator<Item = &'a PodInfo> {
        let signatures = self.list_by_signature().filter(move |(signature, _)| signature.owner.as_ref() == Some(owner));
        signatures.flat_map(|(_, pods)| pods).map(|pod| &**pod).filter(|pod| pod.is_live())
    }

    pub fn get_replica_counts(&self, owner: &Owner) -> ReplicaCounts {
        self.by_owner.get(owner).copied().unwrap_or_default()
    }

    /// The number of `owner`'s live pods that have been unready since before `cutoff`.
    pub fn count_unready_before(&self, owner: &Owner, cutoff: Timestamp) -> u32 {
        self.unready_counts.get(owner).map_or(0, |counts| counts.range(..cutoff).map(|(_, count)| count).sum())
    }

    pub fn list_pvc_users(&self, claim: &str) -> impl Iterator<Item = &Arc<PodInfo>> {
        self.by_claim.get(claim).into_iter().flatten().filter_map(|key| self.get(key))
    }
}

/// Applies `update` to the value of `key`, and removes the entry if `update` returns true, meaning that it is empty.
pub(super) fn update_and_prune<K: Eq + std::hash::Hash, V, S: std::hash::BuildHasher>(
    map: &mut std::collections::HashMap<K, V, S>,
    key: &K,
    update: impl FnOnce(&mut V) -> bool,
) {
    if map.get_mut(key).is_some_and(update) {
        map.remove(key);
    }
}
