//! Random clusters that mix every scheduling rule. The same seed always gives the same cluster.

use serde_json::{Value, json};

use super::instance_types::*;
use super::objects::*;
use super::rules::{self, Cluster, Pod, as_array, as_str};

const APPS: [&str; 6] = ["api", "web", "db", "queue", "cache", "batch"];
const NAMESPACES: [&str; 2] = ["default", "other"];
const SMALL_TYPES: [&str; 7] =
    ["m5.large", "c5.xlarge", "m5.xlarge", "m6g.xlarge", "g4dn.xlarge", "m5.2xlarge", "r5.2xlarge"];
const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";

/// The maximum count of each kind of object in a generated cluster.
#[derive(Clone, Copy)]
pub struct ClusterSize {
    pub pools: usize,
    pub types: usize,
    pub nodes: usize,
    pub apps: usize,
    pub replicas: usize,
    /// The percentage of pods that are pending. The others run, if they fit a node.
    pub pending_percent: u32,
}

pub struct Generator {
    pub rng: fastrand::Rng,
    pub apps: Vec<&'static str>,
    pub namespaces: [String; 2],
    /// Selects this cluster's namespaces and no others.
    pub namespace_selector: Value,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            apps: APPS.into(),
            namespaces: NAMESPACES.map(Into::into),
            namespace_selector: json!({}),
        }
    }

    pub fn sample_bool(&mut self, percent: u32) -> bool {
        self.rng.u32(0..100) < percent
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.rng.usize(..options.len())].clone()
    }

    /// Returns from 1 to `max_count` of `options`.
    pub fn pick_subset<T: Clone>(&mut self, options: &[T], max_count: usize) -> Vec<T> {
        let count = self.rng.usize(1..=max_count.min(options.len()));
        self.rng.choose_multiple(options.iter().cloned(), count)
    }

    /// Returns the result of `make` with a probability of `percent`, or else null, which merges as a no-op.
    pub fn generate_optional(&mut self, percent: u32, make: impl FnOnce(&mut Self) -> Value) -> Value {
        if self.sample_bool(percent) { make(self) } else { Value::Null }
    }

    pub fn generate_taint(&mut self) -> Value {
        let effect = self.pick(&["NoSchedule", "NoSchedule", "NoExecute", "PreferNoSchedule"]);
        json!({"key": "team", "value": self.pick(&["red", "blue"]), "effect": effect})
    }

    fn generate_toleration(&mut self) -> Value {
        match self.rng.u8(0..5) {
            0 => json!({"operator": "Exists"}),
            1 => json!({"key": "team", "operator": "Exists"}),
            2 => json!({"key": "team", "value": self.pick(&["red", "blue"])}),
            3 => json!({"operator": "Exists", "effect": "NoSchedule"}),
            _ => self.generate_taint(),
        }
    }

    fn generate_requirement(&mut self) -> Value {
        let (key, values): (&str, &[&str]) = self.pick(&[
            (ZONE, &ZONES[..]),
            (ZONE, &ZONES),
            (TYPE, &SMALL_TYPES),
            (ARCH, &["amd64", "arm64"]),
            (CAPACITY, &["spot", "on-demand"]),
            (FAMILY, &["m5", "c5", "r5"]),
            (CPUS, &["2", "4", "8"]),
            (GPU_COUNT, &["1"]),
            ("tier", &["gold", "silver"]),
        ]);
        match self.rng.u8(0..10) {
            ..6 if key == CPUS => {
                json!({"key": key, "operator": self.pick(&["Gt", "Lt"]), "values": [self.pick(values)]})
            }
            ..3 if key == GPU_COUNT || key == "tier" => json!({"key": key, "operator": "DoesNotExist"}),
            3 => json!({"key": key, "operator": "Exists"}),
            4..7 => json!({"key": key, "operator": "NotIn", "values": self.pick_subset(values, 1)}),
            _ => require_in(key, &self.pick_subset(values, 3)),
        }
    }

    fn generate_node_constraints(&mut self) -> Value {
        let term = |generator: &mut Self| {
            with_node_affinity(
                &(0..generator.rng.usize(1..=2)).map(|_| generator.generate_requirement()).collect::<Vec<_>>(),
            )
        };
        let selector = self.generate_optional(12, |generator| {
            let zone = generator.pick(&ZONES);
            let (key, value) =
                generator.pick(&[(ZONE, zone), (ARCH, "amd64"), (CAPACITY, "on-demand"), ("tier", "gold")]);
            json!({"nodeSelector": {key: value}})
        });
        let affinity =
            self.generate_optional(22, |generator| term(generator).with(generator.generate_optional(35, term)));
        selector
            .with(affinity)
            .with(self.generate_optional(45, |generator| json!({"tolerations": [generator.generate_toleration()]})))
    }

    fn generate_container(&mut self, name: &str) -> Value {
        build_container(
            name,
            self.pick(&[0, 100, 250, 500, 500, 900, 1500, 3000]),
            self.pick(&[64, 256, 1024, 1024, 3000, 6000]),
        )
    }

    fn generate_port(&mut self) -> Value {
        let number = self.pick(&[8080, 8080, 9100]);
        let port = json!({"containerPort": number, "hostPort": number})
            .with(self.generate_optional(20, |_| json!({"protocol": "UDP"})))
            .with(self.generate_optional(
                30,
                |generator| json!({"hostIP": generator.pick(&["10.0.0.1", "10.0.0.2", "0.0.0.0"])}),
            ));
        json!({"ports": [port]})
    }

    fn generate_resources(&mut self) -> Value {
        if self.sample_bool(6) {
            let pod_resources = self.generate_container("pod")["resources"].take();
            return json!({"resources": pod_resources, "containers": [build_container("main", 0, 64), {"name": "aide", "image": "app"}]});
        }
        let main = self
            .generate_container("main")
            .with(self.generate_optional(8, |_| json!({"resources": {"limits": {GPU: "1"}}})))
            .with(self.generate_optional(8, |_| json!({"resources": {"requests": {"ephemeral-storage": "7Gi"}}})))
            .with(self.generate_optional(15, Self::generate_port));
        let listener = json!({"name": "listener", "image": "app", "ports": [{"containerPort": 7000}]});
        let on_host_network = self.generate_optional(4, |_| json!({"hostNetwork": true, "containers": [listener]}));
        let mut spec = json!({"containers": [main]}).with(on_host_network);
        for name in ["first", "second", "third"] {
            spec = spec.with(self.generate_optional(10, |generator| {
                let sidecar = generator.generate_optional(50, |generator| {
                    json!({"restartPolicy": "Always"}).with(generator.generate_optional(15, Self::generate_port))
                });
                json!({"initContainers": [generator.generate_container(name).with(sidecar)]})
            }));
        }
        spec.with(self.generate_optional(
            6,
            |_| json!({"runtimeClassName": "boxed", "overhead": {"cpu": "250m", "memory": "128Mi"}}),
        ))
    }

    /// Returns a topology key and a selector, which selects `app` with a probability of at least `own_app_percent`.
    fn generate_term(&mut self, app: &str, own_app_percent: u32) -> Value {
        let key = self.pick(&[ZONE, ZONE, ZONE, HOSTNAME, HOSTNAME, HOSTNAME, CAPACITY, "tier"]);
        let apps = self.apps.clone();
        let term = match self.sample_bool(own_app_percent) {
            true => select_app(app, key),
            false if self.sample_bool(60) => select_app(self.pick(&apps), key),
            false => {
                json!({"topologyKey": key, "labelSelector": {"matchExpressions": [require_in("app", &self.pick_subset(&apps, 3))]}})
            }
        };
        term.with(self.generate_optional(12, |_| json!({"matchLabelKeys": ["release"]})))
    }

    fn generate_affinity_term(&mut self, app: &str) -> Value {
        let [near, far] = self.namespaces.clone();
        let scopes = [
            json!({"namespaces": [far]}),
            json!({"namespaces": [near, far]}),
            json!({"namespaceSelector": self.namespace_selector}),
            json!({"namespaceSelector": self.namespace_selector.clone().with(json!({"matchLabels": {"side": "far"}}))}),
        ];
        let term = self.generate_term(app, 60).with(self.generate_optional(25, |generator| generator.pick(&scopes)));
        let others = self.generate_optional(
            if term["matchLabelKeys"].is_null() { 8 } else { 0 },
            |_| json!({"mismatchLabelKeys": ["release"]}),
        );
        term.with(others)
    }

    fn generate_spread_term(&mut self, app: &str) -> Value {
        self.generate_term(app, 85)
            .with(json!({"maxSkew": self.pick(&[1, 1, 2])}))
            .with(self.generate_optional(15, |generator| json!({"minDomains": generator.pick(&[2, 3, 4])})))
            .with(self.generate_optional(15, |_| json!({"nodeAffinityPolicy": "Ignore"})))
            .with(self.generate_optional(20, |_| json!({"nodeTaintsPolicy": "Honor"})))
    }

    fn generate_topology_constraints(&mut self, app: &str) -> Value {
        let spreads = self.generate_optional(30, |generator| {
            let (first, second) = (generator.generate_spread_term(app), generator.generate_spread_term(app));
            let differs = first["topologyKey"] != second["topologyKey"];
            with_spread(first).with(generator.generate_optional(if differs { 30 } else { 0 }, |_| with_spread(second)))
        });
        let generate_affinity =
            |generator: &mut Self| with_affinity("podAffinity", generator.generate_affinity_term(app));
        let pod_affinity = self.generate_optional(13, |generator| {
            generate_affinity(generator).with(generator.generate_optional(15, generate_affinity))
        });
        spreads.with(pod_affinity).with(
            self.generate_optional(18, |generator| {
                with_affinity("podAntiAffinity", generator.generate_affinity_term(app))
            }),
        )
    }

    fn generate_preference(&mut self, app: &str) -> Value {
        let weight = self.rng.u8(1..=100);
        match self.pick(&["nodeAffinity", "podAffinity", "podAntiAffinity", "spread"]) {
            "spread" => with_spread(
                select_app(app, self.pick(&[ZONE, HOSTNAME])).with(json!({"whenUnsatisfiable": "ScheduleAnyway"})),
            ),
            "nodeAffinity" => json!({"affinity": {"nodeAffinity": {PREFERRED: [
                {"weight": weight, "preference": {"matchExpressions": [self.generate_requirement()]}}]}}}),
            kind => {
                json!({"affinity": {kind: {PREFERRED: [{"weight": weight, "podAffinityTerm": self.generate_affinity_term(app)}]}}})
            }
        }
    }

    /// Returns a pod spec without volumes.
    pub fn generate_pod_spec(&mut self, app: &str) -> Value {
        let hard = self
            .generate_resources()
            .with(self.generate_node_constraints())
            .with(self.generate_topology_constraints(app));
        hard.with(self.generate_optional(25, |generator| generator.generate_preference(app)))
    }

    pub fn generate_pod(&mut self, name: &str, app: &str, namespace: &str, spec: &Value) -> Value {
        let release = self.pick(&["1", "1", "1", "2"]);
        build_pod(name, app, spec).with(json!({"metadata": {"namespace": namespace, "labels": {"release": release}}}))
    }

    fn generate_pool(&mut self, name: &str, size: ClusterSize) -> Value {
        let types = self.pick_subset(&SMALL_TYPES, size.types);
        let min_values = self.generate_optional(if types.len() > 1 { 12 } else { 0 }, |_| json!({"minValues": 2}));
        let tier = match self.rng.u8(0..10) {
            0..3 => with_template(json!({"metadata": {"labels": {"tier": self.pick(&["gold", "silver"])}}})),
            3 => with_requirement(require_in("tier", &["gold", "silver"])),
            _ => Value::Null,
        };
        let limits = [json!({"cpu": "8"}), json!({"cpu": "20"}), json!({"nodes": "2"}), json!({"memory": "40Gi"})];
        build_unrestricted_pool(name)
            .with(with_requirement(require_in(TYPE, &types).with(min_values)))
            .with(with_requirement(require_in(
                CAPACITY,
                self.pick(&[&["on-demand"][..], &["on-demand"], &["spot"], &["spot", "on-demand"]]),
            )))
            .with(self.generate_optional(30, |generator| {
                with_requirement(require_in(ZONE, &generator.pick_subset(&ZONES, 2)))
            }))
            .with(
                self.generate_optional(10, |_| {
                    with_requirement(json!({"key": CPUS, "operator": "Gte", "values": ["4"]}))
                }),
            )
            .with(tier)
            .with(self.generate_optional(25, |generator| {
                with_template(json!({"spec": {"taints": [generator.generate_taint()]}}))
            }))
            .with(self.generate_optional(15, |_| {
                with_template(json!({"spec": {"startupTaints": [{"key": "booting", "effect": "NoSchedule"}]}}))
            }))
            .with(self.generate_optional(30, |generator| json!({"spec": {"weight": generator.pick(&[10, 50])}})))
            .with(self.generate_optional(20, |generator| json!({"spec": {"limits": generator.pick(&limits)}})))
    }

    fn generate_daemon_set(&mut self, name: &str) -> Value {
        let main = build_container("main", self.pick(&[50, 200, 600]), self.pick(&[64, 512]))
            .with(self.generate_optional(15, Self::generate_port));
        build_daemon_set(name, &json!({"containers": [main]}).with(self.generate_node_constraints()))
    }

    /// Returns a NodeClaim that `pool` allows, usually with its Node.
    fn generate_node(&mut self, name: &str, pool: &Value, size: ClusterSize) -> Vec<Value> {
        let offerings = super::check::list_offerings(pool);
        if offerings.is_empty() {
            return Vec::new();
        }
        let (instance_type, labels) = self.pick(&offerings);
        let claim = build_launched_claim(name, pool, instance_type, &labels[ZONE], &labels[CAPACITY])
            .with(json!({"metadata": {"labels": labels}}));
        if self.sample_bool(size.pending_percent / 5) {
            return vec![claim];
        }
        let [claim, mut node] = initialize_claim(claim);
        node = node.with(self.generate_optional(8, |_| json!({"spec": {"unschedulable": true}})));
        node =
            node.with(self.generate_optional(
                6,
                |_| json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}),
            ));
        let csi_node = build_csi_node(name, self.pick(&[1, 2, VOLUME_LIMIT]));
        if self.sample_bool(12) {
            let labels = node["metadata"]["labels"].as_object_mut().unwrap();
            labels.retain(|key, _| key != POOL && !key.ends_with("/ec2nodeclass"));
            return vec![node, csi_node];
        }
        vec![claim, node, csi_node]
    }

    pub fn generate_cluster(mut self, size: ClusterSize) -> Vec<Value> {
        self.apps.truncate(self.rng.usize(1..=size.apps));
        let pools: Vec<_> =
            (0..self.rng.usize(1..=size.pools)).map(|n| self.generate_pool(&format!("pool-{n}"), size)).collect();
        let daemons: Vec<_> =
            (0..self.rng.usize(0..=2)).map(|n| self.generate_daemon_set(&format!("agent-{n}"))).collect();
        let mut objects = vec![
            build_node_class(),
            build_namespace("default", json!({})),
            build_namespace("other", json!({"side": "far"})),
            build_namespace("system", json!({})),
            build_storage_class("anywhere", &[]),
            build_storage_class("zonal", &self.pick_subset(&ZONES, 2)),
        ];
        for n in 0..self.rng.usize(size.nodes * (100 - size.pending_percent as usize) / 200..=size.nodes) {
            let pool = self.pick(&pools);
            objects.extend(self.generate_node(&format!("node-{n}"), &pool, size));
        }
        objects.extend(pools.into_iter().chain(daemons.clone()));
        for node in Cluster::new(&objects).nodes {
            objects.extend(super::check::build_daemon_pods(&node, daemons.iter()));
        }
        for app in self.apps.clone() {
            self.add_workload(&mut objects, app, size);
        }
        objects
    }

    fn add_workload(&mut self, objects: &mut Vec<Value>, app: &str, size: ClusterSize) {
        let namespace = self.pick(&["default", "default", "default", "other"]);
        let (spec, has_volumes) = (self.generate_pod_spec(app), self.sample_bool(20));
        let mut pods = Vec::new();
        for n in 0..self.rng.usize(1..=size.replicas) {
            let (name, is_pending) = (format!("{app}-{n}"), self.sample_bool(size.pending_percent));
            let volume = if has_volumes { with_pvc(&name) } else { Value::Null };
            if has_volumes && is_pending && self.sample_bool(60) {
                objects.push(build_unbound_pvc(namespace, &name, self.pick(&["anywhere", "zonal"])));
            } else if has_volumes {
                objects.extend(build_bound_pvc(namespace, &name, &self.pick_subset(&ZONES, 2)));
            }
            pods.push((self.generate_pod(&name, app, namespace, &spec.clone().with(volume)), is_pending));
        }
        objects.extend(self.sample_bool(15).then(|| build_pdb(namespace, app, self.pick(&[0, 1]))));
        let mut cluster = Cluster::new(objects);
        for (mut pod, is_pending) in pods {
            let parsed = Pod::new(&pod);
            let feasible: Vec<_> =
                (0..cluster.nodes.len()).filter(|&index| cluster.find_violations(&parsed, index).is_empty()).collect();
            if !is_pending && !feasible.is_empty() {
                let node = &mut cluster.nodes[self.pick(&feasible)];
                node.pods.push(parsed);
                pod = self.maybe_block_eviction(pod.with(with_running_node(&node.name)));
            } else if size.pending_percent == 0 {
                continue;
            }
            objects.push(pod);
        }
    }

    fn maybe_block_eviction(&mut self, mut pod: Value) -> Value {
        match self.rng.u8(0..80) {
            0 => pod["metadata"]["annotations"] = json!({"karpenter.sh/do-not-disrupt": "true"}),
            1 => pod["metadata"]["annotations"] = json!({"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}),
            2 => pod["metadata"]["ownerReferences"] = json!([]),
            _ => {}
        }
        pod
    }
}

/// Minimizes `objects` while `fails` remains true, removing whole objects first and then single fields.
pub fn shrink_objects(mut objects: Vec<Value>, fails: impl Fn(&[Value]) -> bool) -> Vec<Value> {
    const OPTIONAL_FIELDS: [&str; 16] = [
        "affinity/nodeAffinity",
        "affinity/podAffinity",
        "affinity/podAntiAffinity",
        "topologySpreadConstraints",
        "nodeSelector",
        "tolerations",
        "initContainers",
        "overhead",
        "volumes",
        "containers/0/ports",
        "limits",
        "weight",
        "template/spec/taints",
        "template/spec/startupTaints",
        "template/spec/affinity",
        "unschedulable",
    ];
    let get_name = |object: &Value| as_str(&object["metadata"]["name"]).to_string();
    for kind in ["Pod", "DaemonSet", "Node", "NodeClaim", "NodePool", "PodDisruptionBudget", "Pod"] {
        for name in objects.iter().filter(|object| object["kind"] == kind).map(get_name).collect::<Vec<_>>() {
            let belongs = |object: &Value| {
                let owners = as_array(&object["metadata"]["ownerReferences"]);
                get_name(object) == name
                    || object["spec"]["nodeName"] == *name
                    || owners.iter().any(|owner| owner["name"] == *name)
                    || rules::parse_labels(&object["metadata"]["labels"]).get(POOL) == Some(&name)
            };
            let reduced: Vec<_> = objects.iter().filter(|object| !belongs(object)).cloned().collect();
            objects = if fails(&reduced) { reduced } else { objects };
        }
    }
    for (index, field) in
        (0..objects.len()).flat_map(|index| OPTIONAL_FIELDS.map(|field| (index, format!("/spec/{field}"))))
    {
        let (parent, key) = field.rsplit_once('/').unwrap();
        let mut simplified = objects.clone();
        let removed = simplified[index].pointer_mut(parent).and_then(|parent| parent.as_object_mut()?.remove(key));
        objects = if removed.is_some() && fails(&simplified) { simplified } else { objects };
    }
    objects
}
