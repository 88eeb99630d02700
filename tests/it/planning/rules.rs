//! A direct implementation of kube-scheduler's filters over JSON. It shares no code with the product, and
//! `scheduler.rs` tests it against the real scheduler.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use serde_json::Value;

pub type Labels = BTreeMap<String, String>;
pub type ResourceAmounts = BTreeMap<String, i64>;

pub const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Predicate {
    Cordon,
    Taint,
    NodeSelector,
    NodeAffinity,
    Cpu,
    Memory,
    PodCount,
    OtherResource,
    HostPort,
    Spread,
    PodAffinity,
    AntiAffinity,
    OthersAntiAffinity,
    VolumeZone,
    VolumeLimit,
}

impl Predicate {
    #[cfg(feature = "sandbox")]
    pub const ALL: [Self; 15] = {
        use Predicate::*;
        [
            Cordon,
            Taint,
            NodeSelector,
            NodeAffinity,
            Cpu,
            Memory,
            PodCount,
            OtherResource,
            HostPort,
            Spread,
            PodAffinity,
            AntiAffinity,
            OthersAntiAffinity,
            VolumeZone,
            VolumeLimit,
        ]
    };
}

pub fn as_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn as_str(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn parse_labels(map: &Value) -> Labels {
    map.as_object().into_iter().flatten().map(|(key, value)| (key.clone(), as_str(value).into())).collect()
}

/// Millicores for CPU, and whole units for the rest.
pub fn parse_amounts(map: &Value) -> ResourceAmounts {
    let read = |(name, quantity): (String, String)| {
        let digits = quantity.trim_end_matches(char::is_alphabetic);
        let thousandths = match &quantity[digits.len()..] {
            "m" => 1,
            "" => 1000,
            "k" => 1_000_000,
            "Mi" => 1000 << 20,
            "Gi" => 1000 << 30,
            other => panic!("unknown suffix {other}"),
        } * digits.parse::<i64>().unwrap();
        let amount = if name == "cpu" { thousandths } else { thousandths / 1000 };
        (name, amount)
    };
    parse_labels(map).into_iter().map(read).collect()
}

pub fn add_amounts(mut sum: ResourceAmounts, addend: &ResourceAmounts) -> ResourceAmounts {
    addend.iter().for_each(|(name, amount)| *sum.entry(name.clone()).or_default() += amount);
    sum
}

pub fn matches_requirement(requirement: &Value, labels: &Labels) -> bool {
    let (value, values) = (labels.get(as_str(&requirement["key"])), as_array(&requirement["values"]));
    let listed = || value.is_some_and(|value| values.iter().any(|listed| listed == value));
    let difference = || Some(value?.parse::<i64>().ok()? - as_str(&values[0]).parse::<i64>().ok()?);
    match as_str(&requirement["operator"]) {
        "In" => listed(),
        "NotIn" => !listed(),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => difference().is_some_and(|difference| difference > 0),
        "Gte" => difference().is_some_and(|difference| difference >= 0),
        "Lt" => difference().is_some_and(|difference| difference < 0),
        "Lte" => difference().is_some_and(|difference| difference <= 0),
        other => panic!("unknown operator {other}"),
    }
}

fn has_labels(required: &Value, labels: &Labels) -> bool {
    required.as_object().into_iter().flatten().all(|(key, value)| labels.get(key).is_some_and(|actual| actual == value))
}

pub fn matches_label_selector(selector: &Value, labels: &Labels) -> bool {
    !selector.is_null()
        && has_labels(&selector["matchLabels"], labels)
        && as_array(&selector["matchExpressions"]).iter().all(|requirement| matches_requirement(requirement, labels))
}

fn matches_node_selector(node_selector: &Value, labels: &Labels) -> bool {
    let matches_term = |term: &Value| {
        let requirements = as_array(&term["matchExpressions"]);
        !requirements.is_empty() && requirements.iter().all(|requirement| matches_requirement(requirement, labels))
    };
    node_selector.is_null() || as_array(&node_selector["nodeSelectorTerms"]).iter().any(matches_term)
}

pub struct Pod {
    pub key: String,
    pub namespace: String,
    pub labels: Labels,
    pub object: Value,
    pub requests: ResourceAmounts,
    /// Port, protocol and address.
    ports: Vec<(i64, String, String)>,
}

fn is_sidecar(container: &Value) -> bool {
    container["restartPolicy"] == "Always"
}

fn compute_requests(spec: &Value) -> ResourceAmounts {
    let get_requests = |holder: &Value| -> ResourceAmounts {
        parse_amounts(&holder["resources"]["limits"])
            .into_iter()
            .chain(parse_amounts(&holder["resources"]["requests"]))
            .collect()
    };
    let (mut running, mut peaks) = (ResourceAmounts::new(), Vec::new());
    for container in as_array(&spec["initContainers"]) {
        let with_container = add_amounts(running.clone(), &get_requests(container));
        if is_sidecar(container) { running = with_container } else { peaks.push(with_container) }
    }
    let mut total =
        as_array(&spec["containers"]).iter().fold(running, |sum, container| add_amounts(sum, &get_requests(container)));
    for (name, peak) in peaks.into_iter().flatten() {
        let max_amount = total.entry(name).or_default();
        *max_amount = peak.max(*max_amount);
    }
    total.extend(parse_amounts(&spec["resources"]["requests"]));
    total.insert("pods".into(), 1);
    add_amounts(total, &parse_amounts(&spec["overhead"]))
}

impl Pod {
    pub fn new(object: &Value) -> Rc<Self> {
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let sidecars = as_array(&spec["initContainers"]).iter().filter(|container| is_sidecar(container));
        let ports = sidecars.chain(as_array(&spec["containers"])).flat_map(|container| as_array(&container["ports"]));
        let on_host = |port: &Value| {
            let number =
                port["hostPort"].as_i64().or(port["containerPort"].as_i64().filter(|_| spec["hostNetwork"] == true))?;
            let get_or_default = |field: &str, default: &str| port[field].as_str().unwrap_or(default).to_string();
            Some((number, get_or_default("protocol", "TCP"), get_or_default("hostIP", "0.0.0.0")))
        };
        Rc::new(Self {
            key: format!("{}/{}", as_str(&metadata["namespace"]), as_str(&metadata["name"])),
            namespace: as_str(&metadata["namespace"]).into(),
            labels: parse_labels(&metadata["labels"]),
            object: object.clone(),
            requests: compute_requests(spec),
            ports: ports.filter_map(on_host).collect(),
        })
    }

    pub fn spec(&self) -> &Value {
        &self.object["spec"]
    }

    pub fn get_required_terms(&self, kind: &str) -> &[Value] {
        as_array(&self.spec()["affinity"][kind][REQUIRED])
    }

    pub fn list_required_spreads(&self) -> impl Iterator<Item = &Value> {
        let all = as_array(&self.spec()["topologySpreadConstraints"]).iter();
        all.filter(|spread| spread["whenUnsatisfiable"] == "DoNotSchedule")
    }

    pub fn matches_node(&self, node: &Node) -> bool {
        has_labels(&self.spec()["nodeSelector"], &node.labels) && self.has_affinity_for(node)
    }

    fn has_affinity_for(&self, node: &Node) -> bool {
        matches_node_selector(&self.spec()["affinity"]["nodeAffinity"][REQUIRED], &node.labels)
    }

    pub fn tolerates(&self, taints: &[Value]) -> bool {
        let covers = |toleration: &Value, taint: &Value| {
            let matches_field =
                |field: &str| as_str(&toleration[field]).is_empty() || toleration[field] == taint[field];
            let any_value = toleration["operator"] == "Exists";
            matches_field("key")
                && matches_field("effect")
                && (any_value || as_str(&toleration["value"]) == as_str(&taint["value"]))
        };
        let tolerated =
            |taint| as_array(&self.spec()["tolerations"]).iter().any(|toleration| covers(toleration, taint));
        taints.iter().all(|taint| taint["effect"] == "PreferNoSchedule" || tolerated(taint))
    }

    fn has_port_conflict(&self, other: &Self) -> bool {
        self.ports.iter().any(|(port, protocol, ip)| {
            let overlaps = |other_ip: &String| ip == other_ip || ip == "0.0.0.0" || other_ip == "0.0.0.0";
            other.ports.iter().any(|other| (port, protocol) == (&other.0, &other.1) && overlaps(&other.2))
        })
    }

    /// Returns whether `other` matches the selector of `term`, with `matchLabelKeys` and `mismatchLabelKeys` resolved
    /// from this pod.
    fn matches_term_labels(&self, term: &Value, other: &Self) -> bool {
        let same = |key: &Value| self.labels.get(as_str(key)).map(|value| other.labels.get(as_str(key)) == Some(value));
        matches_label_selector(&term["labelSelector"], &other.labels)
            && as_array(&term["matchLabelKeys"]).iter().all(|key| same(key) != Some(false))
            && as_array(&term["mismatchLabelKeys"]).iter().all(|key| same(key) != Some(true))
    }
}

#[derive(Clone, Default)]
pub struct Node {
    pub name: String,
    pub labels: Labels,
    pub taints: Vec<Value>,
    pub cordoned: bool,
    pub allocatable: ResourceAmounts,
    pub volume_limit: Option<usize>,
    pub pods: Vec<Rc<Pod>>,
}

#[derive(Clone, Default)]
pub struct Cluster {
    pub nodes: Vec<Node>,
    /// Every object, by kind and then by `name` or `namespace/name`.
    objects: Rc<BTreeMap<String, BTreeMap<String, Value>>>,
}

impl Cluster {
    pub fn new(objects: &[Value]) -> Self {
        let mut index: BTreeMap<String, BTreeMap<String, Value>> = BTreeMap::new();
        for object in objects {
            let (name, namespace) = (as_str(&object["metadata"]["name"]), object["metadata"]["namespace"].as_str());
            let key = namespace.map_or(name.into(), |namespace| format!("{namespace}/{name}"));
            index.entry(as_str(&object["kind"]).into()).or_default().insert(key, object.clone());
        }
        let mut cluster = Self { nodes: Vec::new(), objects: Rc::new(index) };
        cluster.nodes = cluster.list_objects("Node").map(|node| cluster.parse_node(node)).collect();
        cluster
    }

    fn parse_node(&self, node: &Value) -> Node {
        let name = as_str(&node["metadata"]["name"]);
        let finished = |pod: &Value| ["Succeeded", "Failed"].contains(&as_str(&pod["status"]["phase"]));
        Node {
            name: name.into(),
            labels: parse_labels(&node["metadata"]["labels"]),
            taints: as_array(&node["spec"]["taints"]).to_vec(),
            cordoned: node["spec"]["unschedulable"] == true,
            allocatable: parse_amounts(&node["status"]["allocatable"]),
            volume_limit: self.get("CSINode", name)["spec"]["drivers"][0]["allocatable"]["count"]
                .as_u64()
                .map(|n| n as _),
            pods: self
                .list_objects("Pod")
                .filter(|pod| pod["spec"]["nodeName"] == name && !finished(pod))
                .map(Pod::new)
                .collect(),
        }
    }

    pub fn list_objects(&self, kind: &str) -> impl Iterator<Item = &Value> + use<'_> {
        self.objects.get(kind).into_iter().flat_map(BTreeMap::values)
    }

    pub fn get(&self, kind: &str, key: &str) -> &Value {
        self.objects.get(kind).and_then(|named| named.get(key)).unwrap_or(&Value::Null)
    }

    /// Returns every predicate that `pod` violates on the node at `node_index`.
    pub fn find_violations(&self, pod: &Pod, node_index: usize) -> Vec<Predicate> {
        let node = &self.nodes[node_index];
        let cordon = serde_json::json!({"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"});
        let is_insufficient = |name: &str| {
            let used: i64 = node.pods.iter().filter_map(|other| other.requests.get(name)).sum();
            let free = node.allocatable.get(name).unwrap_or(&0) - used;
            pod.requests.get(name).is_some_and(|&requested| requested > 0 && requested > free)
        };
        let mut others = pod.requests.keys().filter(|name| !["cpu", "memory", "pods"].contains(&name.as_str()));
        let has_anti_affinity = |first: &Pod, other: &Pod, other_node: &Node| {
            let is_violated =
                |term: &Value| is_same_domain(term, node, other_node) && self.matches_affinity_term(first, term, other);
            first.get_required_terms("podAntiAffinity").iter().any(is_violated)
        };
        [
            (Predicate::Cordon, node.cordoned && !pod.tolerates(&[cordon])),
            (Predicate::Taint, !pod.tolerates(&node.taints)),
            (Predicate::NodeSelector, !has_labels(&pod.spec()["nodeSelector"], &node.labels)),
            (Predicate::NodeAffinity, !pod.has_affinity_for(node)),
            (Predicate::Cpu, is_insufficient("cpu")),
            (Predicate::Memory, is_insufficient("memory")),
            (Predicate::PodCount, is_insufficient("pods")),
            (Predicate::OtherResource, others.any(|name| is_insufficient(name))),
            (Predicate::HostPort, node.pods.iter().any(|other| pod.has_port_conflict(other))),
            (Predicate::Spread, !pod.list_required_spreads().all(|spread| self.satisfies_spread(pod, spread, node))),
            (Predicate::PodAffinity, !self.satisfies_pod_affinity(pod, node)),
            (
                Predicate::AntiAffinity,
                self.list_running_pods().any(|(other, other_node)| has_anti_affinity(pod, other, other_node)),
            ),
            (
                Predicate::OthersAntiAffinity,
                self.list_running_pods().any(|(other, other_node)| has_anti_affinity(other, pod, other_node)),
            ),
            (Predicate::VolumeZone, !self.list_pvcs(pod).all(|claim| self.is_volume_accessible(claim, node))),
            (Predicate::VolumeLimit, !self.is_within_volume_limit(pod, node)),
        ]
        .into_iter()
        .filter_map(|(rule, broken)| broken.then_some(rule))
        .collect()
    }

    fn list_running_pods(&self) -> impl Iterator<Item = (&Pod, &Node)> {
        self.nodes.iter().flat_map(|node| node.pods.iter().map(move |pod| (&**pod, node)))
    }

    /// Returns whether the affinity `term` of `owner` selects `other`.
    fn matches_affinity_term(&self, owner: &Pod, term: &Value, other: &Pod) -> bool {
        let (named, selector) = (as_array(&term["namespaces"]), &term["namespaceSelector"]);
        let in_scope = if named.is_empty() && selector.is_null() {
            other.namespace == owner.namespace
        } else {
            named.iter().any(|name| *name == other.namespace)
                || matches_label_selector(
                    selector,
                    &parse_labels(&self.get("Namespace", &other.namespace)["metadata"]["labels"]),
                )
        };
        in_scope && owner.matches_term_labels(term, other)
    }

    fn satisfies_pod_affinity(&self, pod: &Pod, node: &Node) -> bool {
        let terms = pod.get_required_terms("podAffinity");
        let matches_all_terms = |other: &Pod| terms.iter().all(|term| self.matches_affinity_term(pod, term, other));
        let list_peer_nodes =
            || self.list_running_pods().filter(|(other, _)| matches_all_terms(other)).map(|(_, peer_node)| peer_node);
        let is_first = || {
            matches_all_terms(pod)
                && !list_peer_nodes().any(|peer_node| terms.iter().any(|term| get_domain(term, peer_node).is_some()))
        };
        terms.iter().all(|term| get_domain(term, node).is_some())
            && (terms.iter().all(|term| list_peer_nodes().any(|peer_node| is_same_domain(term, node, peer_node)))
                || is_first())
    }

    fn satisfies_spread(&self, pod: &Pod, spread: &Value, node: &Node) -> bool {
        let Some(node_domain) = get_domain(spread, node) else { return false };
        let is_eligible = |other: &&Node| {
            pod.list_required_spreads().all(|spread| get_domain(spread, other).is_some())
                && (spread["nodeAffinityPolicy"] == "Ignore" || pod.matches_node(other))
                && (spread["nodeTaintsPolicy"] != "Honor" || pod.tolerates(&other.taints))
        };
        let counted = |other: &&Rc<Pod>| {
            let is_terminating = !other.object["metadata"]["deletionTimestamp"].is_null();
            other.namespace == pod.namespace && !is_terminating && pod.matches_term_labels(spread, other)
        };
        let mut counts: BTreeMap<&str, i64> = BTreeMap::new();
        for other in self.nodes.iter().filter(is_eligible) {
            *counts.entry(get_domain(spread, other).unwrap()).or_default() +=
                other.pods.iter().filter(counted).count() as i64;
        }
        let has_min_domains = counts.len() as i64 >= spread["minDomains"].as_i64().unwrap_or(1);
        let min_count = counts.values().min().filter(|_| has_min_domains).unwrap_or(&0);
        counts.get(node_domain).unwrap_or(&0) + i64::from(pod.matches_term_labels(spread, pod)) - min_count
            <= spread["maxSkew"].as_i64().unwrap()
    }

    fn list_pvcs<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Value> {
        let names = as_array(&pod.spec()["volumes"])
            .iter()
            .filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str());
        names.map(|name| self.get("PersistentVolumeClaim", &format!("{}/{name}", pod.namespace)))
    }

    fn is_volume_accessible(&self, claim: &Value, node: &Node) -> bool {
        if let Some(volume) = claim["spec"]["volumeName"].as_str() {
            return matches_node_selector(
                &self.get("PersistentVolume", volume)["spec"]["nodeAffinity"]["required"],
                &node.labels,
            );
        }
        let class = self.get("StorageClass", as_str(&claim["spec"]["storageClassName"]));
        let listed = |rule: &Value| {
            as_array(&rule["values"])
                .iter()
                .any(|v| node.labels.get(as_str(&rule["key"])).is_some_and(|actual| actual == v))
        };
        let terms = as_array(&class["allowedTopologies"]);
        class["volumeBindingMode"] == "WaitForFirstConsumer"
            && (terms.is_empty()
                || terms.iter().any(|term| as_array(&term["matchLabelExpressions"]).iter().all(listed)))
    }

    fn is_within_volume_limit(&self, pod: &Pod, node: &Node) -> bool {
        let identity = |claim: &Value| std::ptr::from_ref(claim);
        let mut attached: BTreeSet<_> =
            node.pods.iter().flat_map(|other| self.list_pvcs(other)).map(identity).collect();
        let before = attached.len();
        attached.extend(self.list_pvcs(pod).map(identity));
        attached.len() == before || node.volume_limit.is_none_or(|limit| attached.len() <= limit)
    }
}

fn get_domain<'a>(term: &Value, node: &'a Node) -> Option<&'a str> {
    node.labels.get(as_str(&term["topologyKey"])).map(String::as_str)
}

fn is_same_domain(term: &Value, first: &Node, other: &Node) -> bool {
    get_domain(term, first).is_some() && get_domain(term, first) == get_domain(term, other)
}
