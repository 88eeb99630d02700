//! The scheduling predicates: whether a pod may run on a node, and if not, why. Provisioning, consolidation, placement
//! and explanations all use them.

use std::collections::BTreeSet;

use super::storage::{Attachment, EBS_DRIVER};
use super::{NodeOrigin, NodeView, OfferingRef, PodSignature, PredicateFailure, Shared, Simulation};
use crate::api::labels;

/// The scope in which alternative offerings for a new node are searched.
#[derive(Clone, Copy)]
pub enum AlternativeScope {
    /// The same zone, capacity type, reservation and commitment.
    PurchaseOption,
    Source,
    /// Any node group.
    NodeGroups,
}

impl<'a> Simulation<'a> {
    /// Checks whether one more pod of `group` may run on the node `node_index`, at the group's current relaxation
    /// level.
    pub fn check_predicates(&self, group: usize, node_index: usize) -> Result<(), PredicateFailure> {
        let node = &self.nodes[node_index];
        if matches!(node.origin, NodeOrigin::Removed) {
            return Err(PredicateFailure::NodeRemoved);
        }
        let requirements = self.get_node_requirements(group, self.relaxation_levels[group]);
        if let Some(taint) = requirements.find_untolerated_taint(node.taints) {
            return Err(PredicateFailure::Taint(Box::new(taint.clone())));
        }
        if let Some(terms) = requirements.find_unmet_terms(&node.labels) {
            let required = terms.find_closest_mismatch(&node.labels).cloned();
            let found = required.as_ref().and_then(|required| node.labels.get(&required.key)).map(String::from);
            return Err(PredicateFailure::Label { required, found, by_volume: requirements.is_for_volume(terms) });
        }
        let (requests, available) =
            (&self.groups[group].signature.constraints.requests, self.compute_available(node_index));
        if let Some(name) = requests.find_exceeded(&available) {
            return Err(PredicateFailure::InsufficientResource {
                resource: name.into(),
                required: requests.get(name),
                free: available.get(name),
            });
        }
        if !self.groups[group].signature.constraints.ports.is_empty() {
            check_ports(&self.groups[group].signature, self.list_pod_signatures(node_index))?;
        }
        self.check_attachments(group, node_index)?;
        self.check_topology(group, node_index)?;
        self.check_spot_pool(group, node_index)?;
        match node.as_offering().filter(|offering| offering.source.list_min_values().next().is_some()) {
            Some(offering) if !self.snapshot.settings().relax_min_values => {
                let types = self.find_alternatives(node_index, Some(group), AlternativeScope::PurchaseOption);
                offering.source.count_for_min_values(types.iter().map(|other| other.offering)).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// Checks the topology constraints, which do not depend on the node's size.
    pub fn check_topology(&self, group: usize, node_index: usize) -> Result<(), PredicateFailure> {
        self.topology.check_node(group, self.relaxation_levels[group], node_index, &self.nodes[node_index])
    }

    fn check_attachments(&self, group: usize, node_index: usize) -> Result<(), PredicateFailure> {
        for Attachment { driver, .. } in &self.groups[group].storage.attachments {
            let Some(limit) = self.get_attachment_limit(node_index, driver) else { continue };
            let after = self.count_attachments(node_index, driver, Some(group));
            if after > limit && after > self.count_attachments(node_index, driver, None) {
                return Err(PredicateFailure::AttachmentLimit { driver: driver.clone(), limit });
            }
        }
        Ok(())
    }

    /// Returns the limit that `driver` reports on the node or, for EBS, the predicted limit.
    pub fn get_attachment_limit(&self, node_index: usize, driver: &str) -> Option<i64> {
        let predicted = match self.nodes[node_index].origin {
            NodeOrigin::Existing(node) => match self.get_reported_limit(node_index, driver) {
                Some(reported) => return reported,
                None => node.volume_limit.filter(|_| self.view == NodeView::Predicted),
            },
            NodeOrigin::New(offering) => Some(offering.offering.node_capacity.size.volume_slots),
            NodeOrigin::Removed => None,
        };
        predicted.filter(|_| driver == EBS_DRIVER)
    }

    /// Returns the limit of `driver` on an existing node, or `None` if the driver has not registered there.
    pub fn get_reported_limit(&self, node_index: usize, driver: &str) -> Option<Option<i64>> {
        self.snapshot.volumes.nodes.get(self.nodes[node_index].as_existing()?.get_node_name()?)?.get(driver).copied()
    }

    /// Returns the number of volumes of `driver` on the node, including one more pod of `added_group` if that is given.
    pub fn count_attachments(&self, node_index: usize, driver: &str, added_group: Option<usize>) -> i64 {
        let claims = self.list_existing_pods(node_index).flat_map(|pod| &pod.claims);
        let claims = claims.filter(|claim| self.snapshot.volumes.get_driver(claim) == Some(driver));
        let mut claim_keys: BTreeSet<_> = claims.map(|claim| &claim.key).collect();
        let groups = self.nodes[node_index].assignments.iter().map(|assignment| assignment.group).chain(added_group);
        let attachments = groups.flat_map(|group| &self.groups[group].storage.attachments);
        let new = attachments.filter(|attachment| &*attachment.driver == driver);
        let unshared_count =
            new.filter(|new| new.shared_claim.as_ref().map(|claim| claim_keys.insert(claim)).is_none()).count();
        (claim_keys.len() + unshared_count) as i64
    }

    /// Returns the offerings that the new node `node_index` could use without failing a predicate, cheapest first. With
    /// `added_group`, only those whose labels and resources also fit one more pod of that group.
    pub fn find_alternatives(
        &self,
        node_index: usize,
        added_group: Option<usize>,
        scope: AlternativeScope,
    ) -> Vec<OfferingRef<'a>> {
        let node = &self.nodes[node_index];
        let Some(current) = node.as_offering() else { return Vec::new() };
        let mut requested = node.requested.clone();
        let mut assigned: Vec<_> =
            node.assignments.iter().map(|assignment| (assignment.group, assignment.level)).collect();
        if let Some(group) = added_group {
            requested += &self.groups[group].signature.constraints.requests;
            assigned.push((group, self.relaxation_levels[group]));
        }
        assigned.sort_unstable();
        assigned.dedup();

        let mut compatible: Vec<_> =
            assigned.iter().map(|&(group, level)| self.get_compatible_offerings(group, level)).collect();
        compatible.sort_unstable_by_key(std::rc::Rc::as_ptr);
        compatible.dedup_by(|a, b| std::rc::Rc::ptr_eq(a, b));
        let signatures = || assigned.iter().map(|&(group, _)| &self.groups[group].signature);
        let checked =
            assigned.iter().flat_map(|&(group, level)| self.topology.list_checks(group, level)).map(|c| c.counter);
        let counted =
            signatures().chain(&current.offering.node_capacity.daemons).flat_map(|c| self.topology.get_counters(c));
        let counters: Vec<_> = checked.chain(counted.copied()).collect();
        let keeps_zone = counters.iter().any(|&counter| self.topology.get_key(counter) == labels::ZONE);
        let is_same_location = |other: &OfferingRef| match scope {
            AlternativeScope::PurchaseOption => other.offering.option_index == current.offering.option_index,
            AlternativeScope::Source | AlternativeScope::NodeGroups => {
                !keeps_zone || other.get_purchase_option().zone == current.get_purchase_option().zone
            }
        };
        let counters = self
            .topology
            .find_distinguishing_counters(counters.into_iter(), !matches!(scope, AlternativeScope::NodeGroups));
        let volumes = self.count_attachments(node_index, EBS_DRIVER, added_group);

        let same_daemons = |other: &OfferingRef<'a>| {
            let (current_daemons, other_daemons) =
                (&current.offering.node_capacity.daemons, &other.offering.node_capacity.daemons);
            let is_counted = |daemon: &&'a Shared<PodSignature>| !self.topology.get_counters(daemon).is_empty();
            current_daemons == other_daemons
                || (current_daemons.iter().filter(is_counted).eq(other_daemons.iter().filter(is_counted))
                    && signatures().all(|signature| check_ports(signature, other_daemons.iter()).is_ok()))
        };
        let is_within_limits = |other: &OfferingRef| match self.limits.check_offering(*other, Some(current)) {
            Err(PredicateFailure::CommitmentExhausted) => matches!(scope, AlternativeScope::PurchaseOption),
            result => result.is_ok(),
        };
        let spot_limits = self.compute_spot_pool_limits(node_index, added_group);
        let is_in_scope = |source_index: &usize| match scope {
            AlternativeScope::NodeGroups => self.offering_index.sources[*source_index].is_node_group,
            AlternativeScope::PurchaseOption | AlternativeScope::Source => *source_index == current.source_index,
        };
        let mut found: Vec<_> = (0..self.offering_index.sources.len())
            .filter(is_in_scope)
            .flat_map(|source_index| self.offering_index.list_source_offerings(source_index))
            .filter(is_same_location)
            .filter(|other| {
                other.offering.node_capacity.fits_requests(&requested, volumes)
                    && compatible.iter().all(|set| set.contains(other.id))
            })
            .filter(|other| {
                counters.iter().all(|&c| self.topology.is_counted_equally(c, &node.labels, &other.get_labels()))
            })
            .filter(|other: &OfferingRef<'a>| {
                same_daemons(other) && is_within_limits(other) && spot_limits.allows_offering(other)
            })
            .collect();
        found.sort_by(|a, b| a.compute_cost(requested.cpu).total_cmp(&b.compute_cost(requested.cpu)));
        found
    }
}

fn check_ports<'c>(
    signature: &PodSignature,
    others: impl Iterator<Item = &'c Shared<PodSignature>>,
) -> Result<(), PredicateFailure> {
    let ports = &signature.constraints.ports;

    for other in others {
        if let Some(port) =
            ports.iter().find(|port| other.constraints.ports.iter().any(|taken| taken.conflicts_with(port)))
        {
            let used_by =
                other.owner.as_ref().map(|owner| format!("{} {}/{}", owner.kind, owner.namespace, owner.name));
            return Err(PredicateFailure::Port {
                port: port.clone(),
                used_by: used_by.unwrap_or("another pod".into()),
            });
        }
    }
    Ok(())
}
