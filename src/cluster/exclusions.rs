//! Nodes and sources that a plan must not use for a pod although the predicates allow it, because an earlier attempt
//! failed.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::selector::NODE_NAME;
use super::{Name, NodeTerms, Owner, PodEquivalenceGroup, PodInfo, Snapshot};
use crate::api::{Operator, Requirement};

/// By pod key: the nodes that fit the pod, but to which kube-scheduler does not bind it.
pub type Rejections = HashMap<Name, Vec<Name>>;

/// Keyed by [`PodInfo::get_backoff_key`].
pub type LaunchBackoffs = HashMap<Owner, Vec<LaunchBackoff>>;

/// A pool or node group that launches nothing for a workload until `expires_at`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaunchBackoff {
    pub source: Name,
    pub expires_at: Timestamp,
}

/// The nodes and sources that one pod equivalence group must not use.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Exclusions {
    /// Accepts every node but the excluded ones.
    pub(super) nodes: Option<NodeTerms>,
    backoffs: Vec<LaunchBackoff>,
}

impl Exclusions {
    pub fn exclude_nodes<'a>(&mut self, names: impl Iterator<Item = &'a Name>) {
        let requirement = Requirement::new(NODE_NAME, Operator::NotIn, names.map(|name| &**name));
        self.nodes = (!requirement.values().is_empty()).then(|| NodeTerms::from_requirements([requirement]));
    }

    /// When the pool or node group `source` may launch for these pods again, if it may not now.
    pub fn get_backoff_end(&self, source: &str) -> Option<Timestamp> {
        self.backoffs.iter().find(|backoff| *backoff.source == *source).map(|backoff| backoff.expires_at)
    }
}

impl PodInfo {
    /// Returns its controller, whose pods are interchangeable. A StatefulSet's pod has its own volumes, so it is its
    /// own key.
    pub fn get_backoff_key(&self) -> Owner {
        let owner = self.owner().filter(|owner| &*owner.kind != "StatefulSet").cloned();
        owner.unwrap_or_else(|| Owner {
            namespace: self.signature.namespace.clone(),
            kind: "Pod".into(),
            name: self.name().into(),
        })
    }
}

impl Snapshot {
    /// `None` unless a controller tracks rejections over time. With `None`, a plan uses the objects' timestamps.
    pub fn rejections(&self) -> Option<&Rejections> {
        self.rejections.as_ref()
    }

    pub fn set_rejections(&mut self, rejections: Rejections) {
        self.rejections = Some(rejections);
    }

    pub fn set_launch_backoffs(&mut self, backoffs: LaunchBackoffs) {
        self.launch_backoffs = backoffs;
    }

    /// Splits `groups` so that the pods of each are under the same back-offs at `now`.
    pub fn apply_launch_backoffs(&self, groups: Vec<PodEquivalenceGroup>, now: Timestamp) -> Vec<PodEquivalenceGroup> {
        if self.launch_backoffs.is_empty() {
            return groups;
        }
        let split = groups.iter().flat_map(|group| {
            let mut parts = BTreeMap::<Vec<LaunchBackoff>, Vec<_>>::new();
            for pod in &group.pods {
                let backoffs = self.launch_backoffs.get(&pod.get_backoff_key()).into_iter().flatten();
                let active = backoffs.filter(|backoff| backoff.expires_at > now).cloned().collect();
                parts.entry(active).or_default().push(pod.clone());
            }
            parts.into_iter().map(|(backoffs, pods)| PodEquivalenceGroup {
                exclusions: Exclusions { backoffs, ..group.exclusions.clone() },
                ..group.with_pods(pods)
            })
        });
        split.collect()
    }
}
