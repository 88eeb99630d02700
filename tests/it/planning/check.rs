//! Checks a plan against Kubernetes' scheduling rules and its pools' constraints, and searches for placements that it
//! missed.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde_json::{Value, json};

use super::instance_types::*;
use super::objects;
use super::rules::{
    self, Cluster, Labels, Node, Pod, Predicate, ResourceAmounts, as_array, as_str, matches_requirement,
};

pub type CheckResult = Result<(), String>;

macro_rules! ensure {
    ($condition:expr, $($fault:tt)+) => {
        if !$condition {
            return Err(format!($($fault)+));
        }
    };
}
pub(super) use ensure;

fn get_requirements(pool: &Value) -> &[Value] {
    as_array(&pool["spec"]["template"]["spec"]["requirements"])
}

/// Returns the instance type and labels of every node that `pool` could launch.
pub fn list_offerings(pool: &Value) -> Vec<(&'static InstanceType, Labels)> {
    let mut pool_labels = rules::parse_labels(&pool["spec"]["template"]["metadata"]["labels"]);
    pool_labels.insert(POOL.into(), as_str(&pool["metadata"]["name"]).into());
    let tiers = match get_requirements(pool).iter().find(|requirement| requirement["key"] == "tier") {
        Some(choice) => {
            as_array(&choice["values"]).iter().map(|tier| Some(("tier".into(), as_str(tier).into()))).collect()
        }
        None => vec![None],
    };
    let mut all = Vec::new();
    for instance_type in &INSTANCE_TYPES {
        for (zone, capacity_type) in instance_type.zones.iter().flat_map(|zone| [(zone, "on-demand"), (zone, "spot")]) {
            for tier in &tiers {
                let labels = instance_type
                    .build_labels(zone, capacity_type)
                    .into_iter()
                    .chain(pool_labels.clone())
                    .chain(tier.clone());
                all.push((instance_type, labels.collect()));
            }
        }
    }
    all.retain(|(_, labels)| get_requirements(pool).iter().all(|requirement| matches_requirement(requirement, labels)));
    all
}

/// The pods that the DaemonSets would run on a node.
pub fn build_daemon_pods<'a>(node: &Node, daemon_sets: impl Iterator<Item = &'a Value>) -> Vec<Value> {
    let runs = |pod: &Value| Pod::new(pod).matches_node(node) && Pod::new(pod).tolerates(&node.taints);
    daemon_sets.map(|daemon_set| objects::build_daemon_pod(daemon_set, &node.name)).filter(runs).collect()
}

fn is_daemon(pod: &Pod) -> bool {
    pod.object["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet"
}

fn get_name(object: &Value) -> &str {
    as_str(&object["metadata"]["name"])
}

/// A pod and the index of its destination node.
type PodAssignment = (Rc<Pod>, usize);

/// A cluster before and after a plan, and the plan's pod assignments.
#[derive(Clone)]
pub struct PlanChecker {
    before: Cluster,
    after: Cluster,
    assignments: Vec<PodAssignment>,
    /// The index of the first node that the plan launches.
    first_new_index: usize,
    evicted: Vec<Rc<Pod>>,
    unschedulable: Vec<Rc<Pod>>,
    plan: Value,
}

impl PlanChecker {
    pub fn new(objects: &[Value], plan: &Value) -> Result<Self, String> {
        let mut before = Cluster::new(objects);
        let in_flight = before.list_objects("NodeClaim").filter(|claim| claim["status"]["nodeName"].is_null());
        let in_flight = in_flight.map(|claim| {
            build_started_node(&before, get_name(claim), rules::parse_labels(&claim["metadata"]["labels"]))
        });
        before.nodes.extend(in_flight.collect::<Vec<_>>());

        let mut after = before.clone();
        let removed: Vec<_> =
            after.nodes.extract_if(.., |node| as_array(&plan["remove"]).contains(&json!(node.name))).collect();
        ensure!(removed.len() == as_array(&plan["remove"]).len(), "removes an unknown node, or one twice");
        let evicted: Vec<_> = removed.into_iter().flat_map(|node| node.pods).filter(|pod| !is_daemon(pod)).collect();
        let pending = before.list_objects("Pod").filter(|pod| pod["spec"]["nodeName"].is_null()).map(Pod::new);
        let mut unassigned: BTreeMap<_, _> = pending.chain(evicted.clone()).map(|pod| (pod.key.clone(), pod)).collect();

        let first_new_index = after.nodes.len();
        for launch in as_array(&plan["launch"]) {
            let allowed = list_offerings(before.get("NodePool", as_str(&launch["nodePool"])));
            let chosen =
                [(TYPE, &launch["instanceType"]), (ZONE, &launch["zone"]), (CAPACITY, &launch["capacityType"])];
            let is_chosen = |labels: &Labels| {
                let tier = &launch["labels"]["tier"];
                chosen.iter().all(|(key, value)| **value == labels[*key]) && (tier.is_null() || *tier == labels["tier"])
            };
            let (_, labels) = allowed
                .into_iter()
                .find(|(_, labels)| is_chosen(labels))
                .ok_or(format!("its pool forbids {launch}"))?;
            ensure!(!as_array(&launch["pods"]).is_empty(), "{} is launched for no pod", launch["name"]);
            after.nodes.push(build_started_node(&before, as_str(&launch["name"]), labels));
        }
        let mut assignments = Vec::new();
        let placed = as_array(&plan["place"]).iter().map(|placement| {
            (placement, after.nodes[..first_new_index].iter().position(|node| placement["node"] == node.name))
        });
        for (entry, node_index) in placed.chain(as_array(&plan["launch"]).iter().zip((first_new_index..).map(Some))) {
            let node_index =
                node_index.ok_or(format!("places pods on {}, which is unknown or removed", entry["node"]))?;
            for key in as_array(&entry["pods"]) {
                assignments.push((
                    unassigned.remove(as_str(key)).ok_or(format!("{key} is placed twice, or needs no node"))?,
                    node_index,
                ));
            }
        }
        let declared: BTreeSet<_> =
            as_array(&plan["unschedulable"]).iter().map(|entry| as_str(&entry["pod"])).collect();
        ensure!(unassigned.keys().eq(&declared), "leaves {:?} waiting, but lists {declared:?}", unassigned.keys());
        Ok(Self {
            before,
            after,
            assignments,
            first_new_index,
            evicted,
            unschedulable: unassigned.into_values().collect(),
            plan: plan.clone(),
        })
    }

    pub fn check_all(&self) -> CheckResult {
        self.check_assignments()?;
        self.check_fallbacks()?;
        self.check_removals()?;
        let without_reason =
            as_array(&self.plan["unschedulable"]).iter().find(|entry| as_str(&entry["reason"]).is_empty());
        ensure!(without_reason.is_none(), "gives no reason for {without_reason:?}");
        Ok(())
    }

    fn check_assignments(&self) -> CheckResult {
        ensure!(self.is_within_limits(), "overshoots a pool's limit");
        let mut failure = String::new();
        ensure!(
            has_valid_order(&mut self.after.clone(), &self.assignments, &mut failure),
            "no order lets every pod in: {failure}"
        );
        Ok(())
    }

    /// EC2 may launch any offering that a NodeClaim allows, so each must fit the assigned pods.
    fn check_fallbacks(&self) -> CheckResult {
        for (launch, node_index) in as_array(&self.plan["launch"]).iter().zip(self.first_new_index..) {
            let (pool, claim) = (self.before.get("NodePool", as_str(&launch["nodePool"])), &launch["claim"]);
            let claim_labels = rules::parse_labels(&claim["metadata"]["labels"]);
            let allows = |labels: &Labels| {
                let labels: Labels = claim_labels.clone().into_iter().chain(labels.clone()).collect();
                claim_labels.iter().all(|(key, value)| labels[key] == *value)
                    && as_array(&claim["spec"]["requirements"])
                        .iter()
                        .all(|requirement| matches_requirement(requirement, &labels))
            };
            let fallbacks: Vec<_> = list_offerings(pool).into_iter().filter(|(_, labels)| allows(labels)).collect();
            let types: BTreeSet<_> = fallbacks.iter().map(|(instance_type, _)| instance_type.name).collect();
            ensure!(types.contains(as_str(&launch["instanceType"])), "{} forbids its own first choice", launch["name"]);
            ensure!(types.len() >= get_min_values(pool), "{} has fewer types than minValues", launch["name"]);
            for (_, labels) in fallbacks {
                let description =
                    format!("{} as {} {} in {}", launch["name"], labels[CAPACITY], labels[TYPE], labels[ZONE]);
                let mut other = self.clone();
                other.after.nodes[node_index] = build_started_node(&self.before, as_str(&launch["name"]), labels);
                other.check_assignments().map_err(|error| format!("with {description}: {error}"))?;
            }
        }
        Ok(())
    }

    fn is_within_limits(&self) -> bool {
        self.after.nodes[self.first_new_index..].iter().all(|new| {
            let pool = &new.labels[POOL];
            let members = self.after.nodes.iter().filter(|node| node.labels.get(POOL) == Some(pool));
            let used = members.fold(ResourceAmounts::new(), |sum, node| {
                rules::add_amounts(
                    rules::add_amounts(sum, &InstanceType::from_name(&node.labels[TYPE]).compute_capacity()),
                    &[("nodes".into(), 1)].into(),
                )
            });
            let limits = rules::parse_amounts(&self.before.get("NodePool", pool)["spec"]["limits"]);
            limits.iter().all(|(name, limit)| used.get(name).is_none_or(|used| used <= limit))
        })
    }

    fn check_removals(&self) -> CheckResult {
        let has_annotation = |object: &Value, key: &str, value: &str| object["metadata"]["annotations"][key] == value;
        for name in as_array(&self.plan["remove"]).iter().map(as_str) {
            ensure!(!self.before.get("NodeClaim", name)["status"]["nodeName"].is_null(), "removes {name}, not its own");
            ensure!(
                !has_annotation(self.before.get("Node", name), "karpenter.sh/do-not-disrupt", "true"),
                "removes {name} despite its veto"
            );
        }
        for pod in &self.evicted {
            let blocks = |budget: &Value| {
                budget["metadata"]["namespace"] == pod.namespace
                    && rules::matches_label_selector(&budget["spec"]["selector"], &pod.labels)
                    && budget["status"]["disruptionsAllowed"] == 0
            };
            let is_blocked = has_annotation(&pod.object, "karpenter.sh/do-not-disrupt", "true")
                || has_annotation(&pod.object, "cluster-autoscaler.kubernetes.io/safe-to-evict", "false")
                || as_array(&pod.object["metadata"]["ownerReferences"]).is_empty()
                || self.before.list_objects("PodDisruptionBudget").any(blocks);
            ensure!(!is_blocked, "evicts {} despite a veto", pod.key);
            ensure!(
                self.unschedulable.iter().all(|other| other.key != pod.key),
                "evicts {} with nowhere to go",
                pod.key
            );
        }
        for launch in as_array(&self.plan["launch"]) {
            let is_same = |node: &&Node| {
                [(TYPE, "instanceType"), (ZONE, "zone"), (CAPACITY, "capacityType"), (POOL, "nodePool")]
                    .iter()
                    .all(|(key, field)| node.labels.get(*key).is_some_and(|value| launch[field] == **value))
            };
            let is_source =
                |node: &&Node| node.pods.iter().any(|pod| as_array(&launch["pods"]).contains(&json!(pod.key)));
            ensure!(
                !self.before.nodes.iter().filter(is_source).any(|node| is_same(&node)),
                "launches what it removes: {}",
                launch["name"]
            );
        }
        let is_consolidation =
            !as_array(&self.plan["remove"]).is_empty() && self.assignments.len() == self.evicted.len();
        let (before, after) = (compute_cost(&self.before), compute_cost(&self.after));
        ensure!(!is_consolidation || after < before, "repacks from ${before} to ${after}");
        Ok(())
    }

    /// Fails if an unschedulable pod fits a node of the plan, or any node that could be added to it.
    pub fn check_unschedulable_pods(&self) -> CheckResult {
        for pod in &self.unschedulable {
            let admits = |checker: &Self, node_index: usize| {
                let mut trial = checker.clone();
                trial.assignments.push((pod.clone(), node_index));
                trial.is_within_limits()
                    && has_valid_order(&mut trial.with_potential_nodes(), &trial.assignments, &mut String::new())
            };
            let feasible = (0..self.after.nodes.len()).find(|&node_index| admits(self, node_index));
            ensure!(
                feasible.is_none(),
                "{} is left waiting, but fits {}",
                pod.key,
                self.after.nodes[feasible.unwrap()].name
            );
            for pool in self.before.list_objects("NodePool") {
                let is_feasible = |(_, labels): &(&InstanceType, Labels)| {
                    let mut extended = self.clone();
                    extended.after.nodes.push(build_started_node(&self.before, "one-more", labels.clone()));
                    admits(&extended, self.after.nodes.len())
                };
                let mut types_by_domain: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
                for (instance_type, labels) in list_offerings(pool).into_iter().filter(is_feasible) {
                    let domain = [ZONE, CAPACITY, "tier"].map(|key| labels.get(key).cloned());
                    types_by_domain.entry(domain).or_default().insert(instance_type.name);
                }
                let found = types_by_domain.iter().find(|(_, types)| types.len() >= get_min_values(pool));
                ensure!(found.is_none(), "{} is left waiting, but {} offers {found:?}", pod.key, get_name(pool));
            }
        }
        Ok(())
    }

    /// Returns the cluster with an empty node for each offering of each pool, because a spread also counts those
    /// domains.
    fn with_potential_nodes(&self) -> Cluster {
        let mut cluster = self.after.clone();
        for (n, (_, labels)) in self.before.list_objects("NodePool").flat_map(list_offerings).enumerate() {
            cluster
                .nodes
                .push(Node { pods: Vec::new(), ..build_started_node(&self.before, &format!("vacant-{n}"), labels) });
        }
        cluster
    }
}

fn get_min_values(pool: &Value) -> usize {
    get_requirements(pool).iter().filter_map(|requirement| requirement["minValues"].as_u64()).max().unwrap_or(1)
        as usize
}

fn compute_cost(cluster: &Cluster) -> f64 {
    cluster
        .nodes
        .iter()
        .map(|Node { labels, .. }| {
            InstanceType::from_name(&labels[TYPE]).compute_price(&labels[ZONE], &labels[CAPACITY])
        })
        .sum()
}

/// A node as it is once it has started, with its DaemonSets' pods and without its startup taints.
fn build_started_node(cluster: &Cluster, name: &str, mut labels: Labels) -> Node {
    labels.insert(HOSTNAME.into(), name.into());
    let mut node = Node {
        name: name.into(),
        taints: as_array(&cluster.get("NodePool", &labels[POOL])["spec"]["template"]["spec"]["taints"]).to_vec(),
        allocatable: InstanceType::from_name(&labels[TYPE]).compute_allocatable(),
        volume_limit: Some(VOLUME_LIMIT),
        labels,
        ..Node::default()
    };
    node.pods = build_daemon_pods(&node, cluster.list_objects("DaemonSet")).iter().map(Pod::new).collect();
    node
}

/// Returns whether kube-scheduler would accept all `assignments` in some order. `failure` describes the last rejection.
fn has_valid_order(cluster: &mut Cluster, assignments: &[PodAssignment], failure: &mut String) -> bool {
    // Only spreads and affinity depend on the order. The other rules can be checked in any.
    let mut filled = cluster.clone();
    for (pod, node_index) in assignments {
        let mut violations = filled.find_violations(pod, *node_index);
        violations.retain(|rule| ![Predicate::Spread, Predicate::PodAffinity].contains(rule));
        if !violations.is_empty() {
            *failure = format!("{} on {} meets {violations:?}", pod.key, cluster.nodes[*node_index].name);
            return false;
        }
        filled.nodes[*node_index].pods.push(pod.clone());
    }
    // Groups of pods that share no such rule are searched independently.
    let involves = |owner: &Pod, other: &Pod| {
        let mut terms = owner.list_required_spreads().chain(owner.get_required_terms("podAffinity"));
        terms.any(|term| rules::matches_label_selector(&term["labelSelector"], &other.labels))
    };
    let mut remaining = assignments.to_vec();
    while let Some(first) = remaining.pop() {
        let (mut group, mut searched) = (vec![first], 0);
        while let Some((member, _)) = group.get(searched).cloned() {
            group.extend(remaining.extract_if(.., |(other, _)| involves(&member, other) || involves(other, &member)));
            searched += 1;
        }
        if !search_order(cluster, &group, 0, &mut BTreeSet::new(), failure) {
            return false;
        }
    }
    true
}

/// Searches depth-first for a valid order. `scheduled_mask` has a bit for each scheduled pod of `group`. On success the
/// pods remain in `cluster`.
fn search_order(
    cluster: &mut Cluster,
    group: &[PodAssignment],
    scheduled_mask: u64,
    visited: &mut BTreeSet<u64>,
    failure: &mut String,
) -> bool {
    if scheduled_mask.count_ones() as usize == group.len() {
        return true;
    }
    if !visited.insert(scheduled_mask) {
        return false;
    }
    for (n, (pod, node_index)) in group.iter().enumerate().filter(|(n, _)| scheduled_mask & 1 << n == 0) {
        let violations = cluster.find_violations(pod, *node_index);
        if !violations.is_empty() {
            *failure = format!("{} on {} meets {violations:?}", pod.key, cluster.nodes[*node_index].name);
            continue;
        }
        cluster.nodes[*node_index].pods.push(pod.clone());
        if search_order(cluster, group, scheduled_mask | 1 << n, visited, failure) {
            return true;
        }
        cluster.nodes[*node_index].pods.pop();
    }
    false
}
