//! The scheduling simulation of one plan: existing nodes, nodes to be launched, and the pods assigned to each.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use fixedbitset::FixedBitSet;

use super::selector::NodeLabels;
use super::{
    Name, NodeId, NodeRequirements, NodeView, OfferingIndex, OfferingRef, PodEquivalenceGroup, PodSignature,
    PredicateFailure, RemainingLimits, Shared, Snapshot, StateNode, Topology,
};
use crate::api::{Resources, Taint, labels};

#[derive(Clone)]
pub struct Simulation<'a> {
    pub snapshot: &'a Snapshot,
    pub groups: &'a [PodEquivalenceGroup],
    pub offering_index: &'a OfferingIndex,
    pub view: NodeView,
    /// The existing nodes sorted by id, then the new nodes.
    pub nodes: Vec<SimulatedNode<'a>>,
    pub topology: Topology<'a>,
    pub limits: RemainingLimits<'a>,
    /// By group index: how far its preferences are relaxed.
    pub relaxation_levels: Vec<usize>,
    /// By group index: the indexes of its unassigned pods, in reverse order.
    pub unassigned: Vec<Vec<usize>>,
    /// The indexes of the sources from which nothing is currently launched.
    disabled_sources: Vec<usize>,
    compatible_cache: RefCell<rustc_hash::FxHashMap<NodeRequirements<'a>, Rc<FixedBitSet>>>,
}

#[derive(Clone, Copy)]
pub enum NodeOrigin<'a> {
    Existing(&'a StateNode),
    New(OfferingRef<'a>),
    /// A new node that turned out not to be needed.
    Removed,
}

#[derive(Clone)]
pub struct SimulatedNode<'a> {
    pub origin: NodeOrigin<'a>,
    pub labels: NodeLabels<'a>,
    pub taints: &'a [Taint],
    pub assignments: Vec<PodAssignment>,
    /// The total requests of `assignments`.
    pub requested: Resources,
    /// Computed lazily, only for the nodes that a plan examines.
    initial: OnceCell<InitialState<'a>>,
}

/// The state of a node before any assignment.
#[derive(Clone)]
struct InitialState<'a> {
    available: Resources,
    /// The DaemonSets that should run on it and have no pod there yet.
    daemons: Vec<&'a Shared<PodSignature>>,
}

#[derive(Clone, Copy, Debug)]
pub struct PodAssignment {
    pub group: usize,
    /// An index in the group's pods.
    pub pod: usize,
    pub level: usize,
}

impl<'a> SimulatedNode<'a> {
    fn new(origin: NodeOrigin<'a>, labels: NodeLabels<'a>, taints: &'a [Taint]) -> Self {
        Self {
            origin,
            labels,
            taints,
            assignments: Vec::new(),
            requested: Resources::default(),
            initial: OnceCell::new(),
        }
    }

    pub fn as_existing(&self) -> Option<&'a StateNode> {
        if let NodeOrigin::Existing(node) = self.origin { Some(node) } else { None }
    }

    pub fn as_offering(&self) -> Option<OfferingRef<'a>> {
        if let NodeOrigin::New(offering) = self.origin { Some(offering) } else { None }
    }
}

pub(super) fn find_node_index(nodes: &[SimulatedNode], name: &Name) -> Option<usize> {
    let node_index = nodes.partition_point(|node| {
        node.as_existing().and_then(StateNode::get_node_name).is_some_and(|other| other < name)
    });
    (nodes.get(node_index)?.as_existing()?.get_node_name() == Some(name)).then_some(node_index)
}

impl<'a> Simulation<'a> {
    /// Creates a simulation of the nodes that `is_included` accepts, with every pod of `groups` unassigned.
    pub fn new(
        snapshot: &'a Snapshot,
        groups: &'a [PodEquivalenceGroup],
        offering_index: &'a OfferingIndex,
        view: NodeView,
        is_included: impl Fn(&StateNode) -> bool,
    ) -> Self {
        let state_nodes: Vec<_> = snapshot.nodes().filter(|state_node| is_included(state_node)).collect();
        let to_simulated = |state_node: &&'a StateNode| {
            SimulatedNode::new(
                NodeOrigin::Existing(state_node),
                state_node.get_labels(view),
                &state_node.get_properties(view).taints,
            )
        };
        let nodes: Vec<_> = state_nodes.iter().map(to_simulated).collect();
        let mut simulation = Self {
            snapshot,
            groups,
            offering_index,
            view,
            topology: Topology::new(snapshot, groups, offering_index, &nodes, view),
            limits: RemainingLimits::new(snapshot, offering_index, &state_nodes),
            nodes,
            relaxation_levels: groups
                .iter()
                .map(|group| if view == NodeView::Current { group.get_max_relaxation_level() } else { 0 })
                .collect(),
            unassigned: groups.iter().map(|group| (0..group.pods.len()).rev().collect()).collect(),
            disabled_sources: Vec::new(),
            compatible_cache: RefCell::default(),
        };
        for (node_index, _) in state_nodes
            .iter()
            .enumerate()
            .filter(|(_, state_node)| !state_node.initialized && view == NodeView::Predicted)
        {
            simulation.adjust_daemon_counts(node_index, 1);
        }
        simulation
    }

    pub fn get_node_index(&self, id: &NodeId) -> Option<usize> {
        let id = &self.snapshot.get_node(id)?.id;
        let node_index =
            self.nodes.partition_point(|node| node.as_existing().is_some_and(|state_node| state_node.id < *id));
        (self.nodes.get(node_index)?.as_existing()?.id == *id).then_some(node_index)
    }

    fn get_initial_state(&self, node_index: usize) -> &InitialState<'a> {
        let node = &self.nodes[node_index];
        node.initial.get_or_init(|| match node.origin {
            NodeOrigin::Removed => InitialState { available: Resources::default(), daemons: Vec::new() },
            NodeOrigin::New(offering) => {
                let capacity = &offering.offering.node_capacity;
                InitialState { available: capacity.available.clone(), daemons: capacity.daemons.iter().collect() }
            }
            NodeOrigin::Existing(state_node)
                if self.snapshot.excluded_destinations.contains(&state_node.id)
                    || (self.view == NodeView::Predicted && state_node.is_fargate_or_hybrid()) =>
            {
                InitialState { available: Resources::default(), daemons: Vec::new() }
            }
            NodeOrigin::Existing(state_node) => {
                let daemons = self.snapshot.list_missing_daemons(state_node);
                let mut available = state_node.get_properties(self.view).allocatable.clone();
                available -= &self.snapshot.get_requested(state_node);
                daemons.iter().for_each(|daemon| available -= &daemon.constraints.requests);
                if let Some(max_pods) =
                    self.snapshot.policy().pods_per_node.filter(|_| self.view == NodeView::Predicted)
                {
                    let pod_count =
                        self.snapshot.list_node_pods(state_node).filter(|pod| pod.is_reschedulable()).count();
                    available.pods = available.pods.min(i64::from(max_pods.get()) - pod_count as i64);
                }
                InitialState { available, daemons }
            }
        })
    }

    /// Returns the pods that already use resources on the node `node_index`.
    pub fn list_existing_pods(&self, node_index: usize) -> impl Iterator<Item = &'a super::PodInfo> + use<'a> {
        let node_pods = self.nodes[node_index]
            .as_existing()
            .and_then(|node| self.snapshot.pods.get_node_pods(node.get_node_name()?));
        node_pods.into_iter().flat_map(|node_pods| &node_pods.pods).map(|pod| &**pod).filter(|pod| !pod.is_finished())
    }

    /// Returns the signature of every existing pod, missing DaemonSet pod and assigned pod of the node `node_index`.
    pub fn list_pod_signatures(&self, node_index: usize) -> impl Iterator<Item = &'a Shared<PodSignature>> {
        let assignments =
            self.nodes[node_index].assignments.iter().map(|assignment| &self.groups[assignment.group].signature);
        self.list_existing_pods(node_index)
            .map(|pod| &pod.signature)
            .chain(self.get_missing_daemons(node_index).iter().copied())
            .chain(assignments)
    }

    /// Returns the owner of `group` and its replica count, if it has several replicas that should not fail together.
    pub fn get_replicated_workload(&self, group: usize) -> Option<(&'a super::Owner, u32)> {
        let group = &self.groups[group];
        let owner = group.signature.owner.as_ref().filter(|owner| &*owner.kind != "Job")?;
        Some((owner, self.snapshot.get_desired_replicas(owner).max(group.pods.len() as u32)))
            .filter(|(_, replicas)| *replicas > 1)
    }

    /// Returns the node index of each live pod with the signature of `group`, in unspecified order.
    pub fn list_sibling_nodes(&self, group: usize) -> impl Iterator<Item = usize> {
        let running = self.snapshot.pods.list_with_signature(&self.groups[group].signature).filter(|pod| pod.is_live());
        running.filter_map(|pod| find_node_index(&self.nodes, pod.get_occupied_node()?))
    }

    fn get_missing_daemons(&self, node_index: usize) -> &[&'a Shared<PodSignature>] {
        &self.get_initial_state(node_index).daemons
    }

    /// Returns the resources available on the node `node_index` before any assignment.
    pub fn get_initial_available(&self, node_index: usize) -> &Resources {
        &self.get_initial_state(node_index).available
    }

    pub fn compute_available(&self, node_index: usize) -> Resources {
        let mut available = self.get_initial_available(node_index).clone();
        available -= &self.nodes[node_index].requested;
        available
    }

    /// A fast pre-check that rejects most full nodes without computing their `InitialState`.
    pub fn may_fit_requests(&self, node_index: usize, requests: &Resources) -> bool {
        let SimulatedNode { origin: NodeOrigin::Existing(node), requested, .. } = &self.nodes[node_index] else {
            return self.nodes[node_index].as_offering().is_some();
        };
        let (allocatable, used) = (&node.get_properties(self.view).allocatable, self.snapshot.get_requested(node));
        let fits = |request: i64, allocatable: i64, consumed: i64| request == 0 || request <= allocatable - consumed;
        fits(requests.cpu, allocatable.cpu, used.cpu + requested.cpu)
            && fits(requests.memory, allocatable.memory, used.memory + requested.memory)
    }

    pub fn get_node_requirements(&self, group: usize, level: usize) -> NodeRequirements<'a> {
        self.groups[group].get_node_requirements(level, self.snapshot.settings())
    }

    /// Returns the offerings whose labels and taints are compatible with `group`, and that are not marked unavailable.
    pub fn get_compatible_offerings(&self, group: usize, level: usize) -> Rc<FixedBitSet> {
        let find = |requirements: &NodeRequirements| {
            let mut compatible = self.offering_index.new_offering_set();
            for (source_index, offerings) in self
                .offering_index
                .sources
                .iter()
                .enumerate()
                .filter(|(source_index, _)| !self.disabled_sources.contains(source_index))
            {
                if requirements.exclusions.get_backoff_end(&offerings.name).is_none()
                    && requirements.find_untolerated_taint(offerings.taints()).is_none()
                    && !requirements.list_terms().any(|terms| offerings.fails_terms(terms))
                {
                    let is_compatible =
                        |offering: &OfferingRef| requirements.find_unmet_terms(&offering.get_labels()).is_none();
                    if offerings.is_node_group {
                        // AWS chooses a node group's type and zone, so every offering must be compatible.
                        let all_compatible = !requirements.is_expendable
                            && self
                                .offering_index
                                .list_source_offerings(source_index)
                                .all(|offering| is_compatible(&offering));
                        compatible.set_range(self.offering_index.get_id_range(source_index), all_compatible);
                    } else if !requirements.list_terms().all(super::SourceOfferings::uses_only_shared_labels) {
                        compatible.extend(
                            self.offering_index
                                .list_source_offerings(source_index)
                                .filter(is_compatible)
                                .map(|offering| offering.id),
                        );
                    } else if self
                        .offering_index
                        .list_source_offerings(source_index)
                        .next()
                        .is_some_and(|first| is_compatible(&first))
                    {
                        compatible.insert_range(self.offering_index.get_id_range(source_index));
                    }
                }
            }
            compatible.difference_with(&self.offering_index.unavailable);
            compatible.difference_with(&self.offering_index.excluded);
            Rc::new(compatible)
        };
        self.compatible_cache
            .borrow_mut()
            .entry(self.get_node_requirements(group, level))
            .or_insert_with_key(find)
            .clone()
    }

    /// Restricts later launches to the source indexes that `is_enabled` accepts.
    pub fn restrict_sources(&mut self, is_enabled: impl Fn(usize) -> bool) {
        self.disabled_sources =
            (0..self.offering_index.sources.len()).filter(|&source_index| !is_enabled(source_index)).collect();
        self.compatible_cache.get_mut().clear();
    }

    /// Assigns the next unassigned pod of `group` to the node `node_index`, if the predicates pass.
    pub fn try_assign_pod(&mut self, group: usize, node_index: usize) -> Result<(), PredicateFailure> {
        self.check_predicates(group, node_index)?;
        if let Some(pod) = self.unassigned[group].pop() {
            self.assign_pod(group, pod, node_index);
        }
        Ok(())
    }

    fn assign_pod(&mut self, group: usize, pod: usize, node_index: usize) {
        let (signature, node) = (&self.groups[group].signature, &mut self.nodes[node_index]);
        if node.assignments.is_empty() && node.as_offering().is_some() {
            self.topology.register_node(node_index, node);
        }
        node.assignments.push(PodAssignment { group, pod, level: self.relaxation_levels[group] });
        node.requested += &signature.constraints.requests;
        self.topology.adjust_pod_counts(signature, node_index, node, 1);
    }

    /// Applies `proposals` in an order in which each passes the predicates, and returns them in that order. Pods whose
    /// proposals never pass stay unassigned.
    pub fn apply_assignments(&mut self, proposals: Vec<(PodAssignment, usize)>) -> Vec<(PodAssignment, usize)> {
        // A spread admits pods only if its domains are filled alternately, so each group has one queue per domain.
        let mut queues = BTreeMap::<_, VecDeque<_>>::new();
        for (assignment, node_index) in proposals {
            let keys = self
                .topology
                .list_checks(assignment.group, assignment.level)
                .map(|check| self.topology.get_key(check.counter));
            let domains = keys.filter(|key| *key != labels::HOSTNAME).map(|key| self.nodes[node_index].labels.get(key));
            queues
                .entry((assignment.group, domains.collect::<Vec<_>>()))
                .or_default()
                .push_back((assignment, node_index));
        }
        let mut queues: Vec<_> = queues.into_values().collect();
        let mut applied = Vec::new();
        // A failure on one node implies nothing about the next entry in the queue, but checking every entry is slow.
        let mut skip_failures = false;
        while !queues.is_empty() {
            let before = applied.len();
            for queue in &mut queues {
                for _ in 0..queue.len() {
                    let (assignment, node_index) = queue[0];
                    let level = std::mem::replace(&mut self.relaxation_levels[assignment.group], assignment.level);
                    let passes = self.check_predicates(assignment.group, node_index).is_ok();
                    if passes {
                        self.assign_pod(assignment.group, assignment.pod, node_index);
                        applied.extend(queue.pop_front());
                    }
                    self.relaxation_levels[assignment.group] = level;
                    match (passes, skip_failures) {
                        (true, _) => {}
                        (false, true) => queue.rotate_left(1),
                        (false, false) => break,
                    }
                }
            }
            queues.retain(|queue| !queue.is_empty());
            if applied.len() == before && skip_failures {
                break;
            }
            skip_failures = applied.len() == before;
        }
        let mut assigned: Vec<_> = applied.iter().map(|(assignment, _)| (assignment.group, assignment.pod)).collect();
        assigned.sort_unstable();
        for group_pods in assigned.chunk_by(|a, b| a.0 == b.0) {
            self.unassigned[group_pods[0].0]
                .retain(|pod| group_pods.binary_search_by_key(pod, |assigned| assigned.1).is_err());
        }
        applied
    }

    /// Adds `delta` to the topology counts of the node on which `pod` runs.
    pub fn adjust_topology_counts(&mut self, group: usize, pod: usize, delta: i32) {
        let group = &self.groups[group];
        if let Some(node_index) = group.pods[pod]
            .node
            .as_ref()
            .filter(|_| group.pods[pod].is_live())
            .and_then(|node| find_node_index(&self.nodes, node))
        {
            self.topology.adjust_pod_counts(&group.signature, node_index, &self.nodes[node_index], delta);
        }
    }

    /// Moves the running `pod` to the node `node_index`, if its topology constraints allow that.
    pub fn try_move_pod(&mut self, group: usize, pod: usize, node_index: usize) -> Result<(), PredicateFailure> {
        self.adjust_topology_counts(group, pod, -1);
        self.check_topology(group, node_index).inspect_err(|_| self.adjust_topology_counts(group, pod, 1))?;
        self.assign_pod(group, pod, node_index);
        Ok(())
    }

    /// Adds an empty node of `offering` and returns its index, if the limits allow it.
    pub fn add_node(&mut self, offering: OfferingRef<'a>) -> Result<usize, PredicateFailure> {
        self.limits.check_offering(offering, None)?;
        self.limits.consume_offering(offering, 1);
        self.nodes.push(SimulatedNode::new(NodeOrigin::New(offering), offering.get_labels(), offering.source.taints()));
        self.adjust_daemon_counts(self.nodes.len() - 1, 1);
        Ok(self.nodes.len() - 1)
    }

    /// Removes the new node `node_index` if it has no assignments.
    pub fn remove_node_if_empty(&mut self, node_index: usize) {
        let Some(offering) =
            self.nodes[node_index].as_offering().filter(|_| self.nodes[node_index].assignments.is_empty())
        else {
            return;
        };
        self.limits.consume_offering(offering, -1);
        self.adjust_daemon_counts(node_index, -1);
        self.nodes[node_index] = SimulatedNode::new(NodeOrigin::Removed, offering.get_labels(), &[]);
        self.nodes.pop_if(|node| matches!(node.origin, NodeOrigin::Removed));
    }

    /// Removes the new node `node_index`, and returns its pods to `unassigned`.
    pub fn remove_node(&mut self, node_index: usize) {
        for PodAssignment { group, pod, .. } in std::mem::take(&mut self.nodes[node_index].assignments) {
            self.topology.adjust_pod_counts(&self.groups[group].signature, node_index, &self.nodes[node_index], -1);
            self.unassigned[group].push(pod);
        }
        self.remove_node_if_empty(node_index);
    }

    /// Changes the offering of the new node `node_index` to `offering`, which must come from `find_alternatives`.
    pub fn replace_offering(&mut self, node_index: usize, offering: OfferingRef<'a>) {
        let node = &mut self.nodes[node_index];
        let Some(old) = node.as_offering() else { return };
        self.limits.consume_offering(old, -1);
        self.limits.consume_offering(offering, 1);
        (node.origin, node.labels, node.initial) = (NodeOrigin::New(offering), offering.get_labels(), OnceCell::new());
        node.taints = offering.source.taints();
    }

    fn adjust_daemon_counts(&mut self, node_index: usize, delta: i32) {
        for daemon in self.get_missing_daemons(node_index).to_vec() {
            self.topology.adjust_pod_counts(daemon, node_index, &self.nodes[node_index], delta);
        }
    }
}
