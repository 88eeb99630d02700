//! A running or in-flight node: a Node, a NodeClaim, or both.

use std::fmt;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Node;

use super::capacity_sources::CapacitySources;
use super::selector::{NO_LABELS, NodeLabels};
use super::{HELD_UNTIL, Name, NodeGroupInstance, NodeView, PredictedNode, REMOVING, UNNEEDED_TAINT};
use crate::api::{HasConditions, Labels, NodeClaim, Operator, Resources, Taint, conditions, labels, node};
use crate::catalog::{BurstPricing, CapacityType};

const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";
const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";

/// A node group instance also uses `Claim`. That id stays valid after the Node joins, although `StateNode::id` is then
/// the Node's.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum NodeId {
    Node(Name),
    Claim(Name),
}

impl NodeId {
    pub fn name(&self) -> &Name {
        let (Self::Node(name) | Self::Claim(name)) = self;
        name
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

impl serde::Serialize for NodeId {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

pub struct StateNode {
    pub id: NodeId,
    pub node: Option<Arc<Node>>,
    pub claim: Option<Arc<NodeClaim>>,
    pub group_instance: Option<Arc<NodeGroupInstance>>,
    /// Whether it has finished starting. Always true for a Node with no claim.
    pub initialized: bool,
    /// What counts against its pool's limits. Until it is launched, the capacity of its largest possible type.
    pub capacity: Resources,
    /// The instance price in dollars per hour, if the catalogue has it.
    pub price: Option<f64>,
    /// Until it is launched: by how much the price of the type that EC2 chooses may exceed `price`.
    pub(super) price_risk: f64,
    pub overhead_cost: f64,
    pub burst: Option<BurstPricing>,
    pub(super) volume_limit: Option<i64>,
    predicted_labels: Labels,
    actual: NodeProperties,
    /// While it starts: its properties once it is initialized.
    predicted: Option<NodeProperties>,
}

#[derive(Clone)]
pub struct NodeProperties {
    pub taints: Vec<Taint>,
    pub allocatable: Resources,
}

/// Whether `taint` is removed from a node during startup.
pub fn is_ephemeral(taint: &Taint) -> bool {
    const STARTUP_TAINT_PREFIXES: [&str; 3] = [
        "readiness.k8s.io/",
        "startup-taint.cluster-autoscaler.kubernetes.io/",
        "ignore-taint.cluster-autoscaler.kubernetes.io/",
    ];
    match taint.key.as_str() {
        NOT_READY_TAINT | "node.cloudprovider.kubernetes.io/uninitialized" => true,
        "node.kubernetes.io/unreachable" => taint.effect == "NoSchedule",
        key => key == labels::UNREGISTERED_TAINT || STARTUP_TAINT_PREFIXES.iter().any(|prefix| key.starts_with(prefix)),
    }
}

impl StateNode {
    pub(super) fn new(
        id: NodeId,
        node: Option<&Arc<Node>>,
        claim: Option<&Arc<NodeClaim>>,
        group_instance: Option<&Arc<NodeGroupInstance>>,
        sources: &CapacitySources,
    ) -> Self {
        let mut state_node = Self {
            id,
            node: node.cloned(),
            claim: claim.cloned(),
            group_instance: group_instance.cloned(),
            initialized: claim.is_none_or(|claim| node.is_some() && claim.is_true(conditions::INITIALIZED)),
            capacity: node.map(|node| node::get_capacity(node)).unwrap_or_default(),
            price: None,
            price_risk: 0.0,
            overhead_cost: 0.0,
            burst: None,
            volume_limit: None,
            predicted_labels: Labels::new(),
            actual: NodeProperties {
                taints: node.map(|node| get_effective_taints(node)).unwrap_or_default(),
                allocatable: node.map(|node| node::get_allocatable(node)).unwrap_or_default(),
            },
            predicted: None,
        };
        if let Some(claim) = claim.filter(|_| !state_node.initialized) {
            state_node.predict_from_claim(claim, sources);
        }
        if let Some(prediction) = group_instance.and_then(|group_instance| group_instance.prediction.as_ref()) {
            state_node.apply_prediction(prediction);
        }
        state_node.ignore_stale_taints();
        let class = claim.and_then(|claim| sources.get_class(&claim.spec.node_class_ref));
        let instance_type = state_node.get_label(labels::INSTANCE_TYPE).and_then(|name| sources.catalog.get(name));
        let zone = state_node.get_label(labels::ZONE).and_then(|name| sources.catalog.find_zone_index(name));
        let list_price =
            instance_type.and_then(|instance_type| instance_type.get_price(zone?, state_node.get_capacity_type()));
        state_node.price = list_price
            .map(|price| sources.overlays.compute_price(|key| state_node.get_label(key), price).unwrap_or(price));
        let get_price = |name| sources.catalog.get(name)?.get_price(zone?, state_node.get_capacity_type());
        let max_price = state_node.list_possible_types().into_iter().filter_map(get_price).reduce(f64::max);
        state_node.price_risk =
            max_price.zip(list_price).map_or(0.0, |(max_price, first_price)| max_price - first_price);
        state_node.burst = instance_type.and_then(|instance_type| instance_type.burst);
        state_node.overhead_cost = sources.compute_overhead_cost(class);
        state_node.volume_limit =
            class.zip(instance_type).and_then(|(c, t)| sources.predict_size(c, t)).map(|size| size.volume_slots);
        state_node
    }

    /// Kubernetes mirrors a cordon and a node's readiness in taints, with a delay. Drops those that are stale from the
    /// predicted view, because a plan that respected them would launch another node.
    fn ignore_stale_taints(&mut self) {
        let is_stale = |taint: &Taint| match taint.key.as_str() {
            CORDON_TAINT => !self.is_cordoned(),
            NOT_READY_TAINT => self.is_ready(),
            _ => false,
        };
        if self.get_properties(NodeView::Predicted).taints.iter().any(is_stale) {
            let mut properties = self.get_properties(NodeView::Predicted).clone();
            properties.taints.retain(|taint| !is_stale(taint));
            self.predicted = Some(properties);
        }
    }

    fn apply_prediction(&mut self, prediction: &PredictedNode) {
        let mut allocatable = prediction.allocatable.clone();
        self.actual.allocatable.iter().for_each(|(name, amount)| allocatable.set(name, amount));
        self.predicted = Some(NodeProperties { taints: prediction.taints.clone(), allocatable });
        self.predicted_labels.clone_from(&prediction.labels);
        self.predicted_labels.insert(labels::HOSTNAME.into(), self.id.to_string());
        self.capacity.raise_to(&prediction.capacity);
        self.initialized = false;
    }

    /// Fills in what the node does not report yet.
    fn predict_from_claim(&mut self, claim: &NodeClaim, sources: &CapacitySources) {
        let listed = claim.spec.requirements.iter().filter(|requirement| requirement.operator == Operator::In);
        // Dovetail lists its first choice first.
        let first_choices = listed.clone().filter_map(|r| Some((r.key.clone(), r.values().first()?.clone())));
        self.predicted_labels = first_choices.collect();
        let class = sources.get_class(&claim.spec.node_class_ref);
        let instance_type = self.get_label(labels::INSTANCE_TYPE).and_then(|name| sources.catalog.get(name));
        let zone = self.get_label(labels::ZONE).and_then(|name| sources.catalog.find_zone_index(name));
        self.predicted_labels.extend(class.map(|class| class.build_labels()).unwrap_or_default());
        self.predicted_labels.extend(instance_type.map(|type_info| type_info.labels.clone()).unwrap_or_default());
        self.predicted_labels.extend(zone.map(|zone| (labels::ZONE_ID.into(), sources.catalog.zones[zone].id.clone())));
        self.predicted_labels.extend(
            [
                (labels::REGION, sources.catalog.region.as_str()),
                (labels::HOSTNAME, self.id.name()),
                (labels::REGISTERED, "true"),
                (labels::INITIALIZED, "true"),
            ]
            .map(|(key, value)| (key.into(), value.into())),
        );

        let predict_size = |name: &str| sources.predict_size(class?, sources.catalog.get(name)?);
        let status = claim.status.as_ref();
        let mut allocatable = match instance_type.and_then(|type_info| predict_size(&type_info.name)) {
            Some(size) => {
                size.with_overlay_capacity(&sources.overlays.compute_capacity(|key| self.get_label(key))).allocatable
            }
            None => claim.get_requests(),
        };
        let claim_allocatable = Resources::from_quantities(status.map(|status| &status.allocatable));
        let unknown_type = claim_allocatable.iter().filter(|_| instance_type.is_none() || class.is_none());
        for (name, amount) in unknown_type.chain(claim_allocatable.extended()).chain(self.actual.allocatable.iter()) {
            allocatable.set(name, amount);
        }
        self.capacity.raise_to(&Resources::from_quantities(status.map(|status| &status.capacity)));
        if self.capacity.cpu == 0 {
            let types = listed.filter(|requirement| requirement.key == labels::INSTANCE_TYPE).flat_map(|r| r.values());
            types.filter_map(|name| predict_size(name)).for_each(|size| self.capacity.raise_to(&size.capacity));
        }

        let permanent =
            self.actual.taints.iter().filter(|taint| !is_ephemeral(taint) && !claim.has_startup_taint(taint));
        let taints = claim.spec.taints.iter().flatten().chain(permanent).cloned().collect();
        self.predicted = Some(NodeProperties { taints, allocatable });
    }

    pub fn get_properties(&self, view: NodeView) -> &NodeProperties {
        self.predicted.as_ref().filter(|_| view == NodeView::Predicted).unwrap_or(&self.actual)
    }

    pub fn get_labels(&self, view: NodeView) -> NodeLabels<'_> {
        let on_node = self.node.as_ref().and_then(|node| node.metadata.labels.as_ref()).unwrap_or(&NO_LABELS);
        let on_claim = self.claim.as_ref().and_then(|claim| claim.metadata.labels.as_ref()).unwrap_or(&NO_LABELS);
        let is_predicted = view == NodeView::Predicted && !self.initialized;
        let layers =
            if is_predicted { [on_claim, on_node, &self.predicted_labels] } else { [on_node, &NO_LABELS, &NO_LABELS] };
        NodeLabels { layers, name: self.get_node_name().map(|name| &**name), predicted: is_predicted }
    }

    /// The claim's labels take precedence over the Node's, which are not trusted.
    pub fn get_label(&self, key: &str) -> Option<&str> {
        self.claim
            .as_ref()
            .and_then(|claim| claim.get_label(key))
            .or_else(|| self.get_labels(NodeView::Predicted).get(key))
    }

    /// Returns its instance type or, until it is launched, all the types that its claim lists.
    pub(super) fn list_possible_types(&self) -> Vec<&str> {
        let unlaunched = self.claim.iter().filter(|claim| claim.get_label(labels::INSTANCE_TYPE).is_none());
        let listed = unlaunched
            .flat_map(|claim| &claim.spec.requirements)
            .rfind(|listed| listed.key == labels::INSTANCE_TYPE && listed.operator == Operator::In);
        listed.map_or_else(
            || Vec::from_iter(self.get_label(labels::INSTANCE_TYPE)),
            |listed| listed.values().iter().map(String::as_str).collect(),
        )
    }

    pub fn get_node_name(&self) -> Option<&Name> {
        self.node.as_ref().map(|_| self.id.name())
    }

    pub fn get_pool_name(&self) -> Option<&str> {
        self.claim.as_ref()?.get_pool_name()
    }

    /// Returns the source name of its pool or node group.
    pub fn get_source_name(&self) -> Option<&str> {
        self.get_pool_name().or_else(|| Some(&self.group_instance.as_ref()?.source))
    }

    /// Returns the id that it had before its Node joined.
    pub fn get_original_id(&self) -> Option<NodeId> {
        let claim = self.claim.as_ref().and_then(|claim| claim.metadata.name.as_deref()).map(Name::from);
        claim.or_else(|| Some(self.group_instance.as_ref()?.name.clone())).map(NodeId::Claim)
    }

    /// Whether it is a Fargate or hybrid node. Those provide no capacity for pods, and do not count against limits.
    pub fn is_fargate_or_hybrid(&self) -> bool {
        self.get_source_name().is_none()
            && matches!(self.get_label("eks.amazonaws.com/compute-type"), Some("fargate" | "hybrid"))
    }

    pub fn get_capacity_type(&self) -> CapacityType {
        let label = self.get_label(labels::CAPACITY_TYPE).and_then(CapacityType::parse);
        let by_eks =
            || (self.get_label("eks.amazonaws.com/capacityType") == Some("SPOT")).then_some(CapacityType::Spot);
        label.or_else(by_eks).unwrap_or(CapacityType::OnDemand)
    }

    pub fn is_ready(&self) -> bool {
        self.node.as_deref().is_some_and(node::is_ready)
    }

    pub fn is_cordoned(&self) -> bool {
        self.node.as_deref().is_some_and(node::is_cordoned)
    }

    pub fn is_deleting(&self) -> bool {
        (self.node.as_ref().is_some_and(|node| node.metadata.deletion_timestamp.is_some()) && !self.has_lost_owner())
            || self.claim.as_ref().is_some_and(|claim| claim.metadata.deletion_timestamp.is_some())
            || self.group_instance.as_ref().is_some_and(|group_instance| group_instance.is_terminating)
            || (self.claim.is_none() && self.node.as_deref().is_some_and(|node| has_annotation(node, REMOVING)))
    }

    /// Whether the claim that owns its Node no longer exists, although a copy may have been restored. Kubernetes marks
    /// such a Node for deletion, which no user requested.
    pub fn has_lost_owner(&self) -> bool {
        let owners = self.node.iter().flat_map(|node| node.metadata.owner_references.iter().flatten());
        let uid = self.claim.as_ref().and_then(|claim| claim.metadata.uid.as_ref());
        let mut claims = owners.filter(|owner| owner.kind == "NodeClaim").peekable();
        claims.peek().is_some() && claims.all(|owner| Some(&owner.uid) != uid)
    }

    pub fn is_cordoned_for_replacement(&self) -> bool {
        self.node.as_deref().is_some_and(|node| has_annotation(node, super::CLOSED))
    }

    /// Whether Dovetail keeps it cordoned for the pods that it was launched for.
    pub fn is_held(&self) -> bool {
        self.node.as_deref().is_some_and(|node| has_annotation(node, HELD_UNTIL))
    }
}

fn has_annotation(node: &Node, key: &str) -> bool {
    node.metadata.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(key))
}

/// Returns the taints of `node`. A cordon counts as `CORDON_TAINT`, unless it is Dovetail's hold.
fn get_effective_taints(node: &Node) -> Vec<Taint> {
    let mut taints = node::get_taints(node).to_vec();
    // It is only a hint to kube-scheduler: a plan that respected it would launch a node while an empty one exists.
    taints.retain(|taint| taint.key != UNNEEDED_TAINT);
    if has_annotation(node, HELD_UNTIL) {
        taints.retain(|taint| taint.key != CORDON_TAINT);
    } else if node::is_cordoned(node) {
        taints.push(Taint { key: CORDON_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() });
    }
    taints
}
