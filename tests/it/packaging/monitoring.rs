//! A real Prometheus scrapes the controller and evaluates the queries of the dashboards and alerts.

use std::path::{Path, PathBuf};
use std::process::Command;

use dovetail::sandbox::process::{Port, Process};
use dovetail::sandbox::rest::RestClient;
use dovetail::sandbox::tools;
use serde_json::{Value, json};

use crate::harness::{ROOT, Sandbox, as_array, as_str, get_name};

struct Prometheus<'a> {
    s: &'a Sandbox,
    api: RestClient,
    _process: Process,
    _port: Port,
}

impl<'a> Prometheus<'a> {
    fn start(s: &'a Sandbox, target: &Port) -> Self {
        let targets = [format!("127.0.0.1:{}", target.number)];
        let config = json!({"global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
            "rule_files": [Path::new(ROOT).join("monitoring/alerts.yaml")],
            "scrape_configs": [{"job_name": "karpenter", "static_configs": [{"targets": targets}]}]});
        std::fs::write(s.dir().join("prometheus.yml"), config.to_string()).unwrap();
        let bin_dir = tools::install_from_conda_forge("prometheus-2.34.0", &["prometheus=2.34.0"]).unwrap();
        let (mut command, port) = (Command::new(bin_dir.join("prometheus")), Port::reserve().unwrap());
        command.arg(format!("--web.listen-address=127.0.0.1:{}", port.number)).current_dir(s.dir()).env_clear();
        let mut process = Process::spawn(&mut command, &s.dir().join("prometheus.log")).unwrap();
        let api = s.block_on(async { RestClient::from_url(&format!("http://127.0.0.1:{}", port.number)) }).unwrap();
        s.wait_until("Prometheus to accept the rules", || {
            process.ensure_running().unwrap();
            s.block_on(api.get("/api/v1/rules")).is_ok()
        });
        Self { s, api, _process: process, _port: port }
    }

    fn get(&self, path: &str) -> Value {
        self.s.block_on(self.api.get(&format!("/api/v1/{path}"))).expect(path)["data"].take()
    }

    /// Returns the value of each series in the result of `query`.
    fn run_query(&self, query: &str) -> Vec<f64> {
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("query", query).finish();
        let response = self.get(&format!("query?{query}"));
        as_array(&response["result"]).iter().map(|series| as_str(&series["value"][1]).parse().unwrap()).collect()
    }

    #[track_caller]
    fn wait_for_series(&self, query: &str) {
        self.s.wait_until(query, || self.run_query(query).iter().any(|value| !value.is_nan()));
    }
}

/// Each query of a Grafana dashboard, with its variables set as Grafana would set them for "All".
fn extract_queries(dashboard: &Value) -> Vec<String> {
    let values =
        [("$__rate_interval", "5m"), ("$distribution_filter", "nodepool"), ("$controller", "register")].into_iter();
    let wildcards =
        ["$nodepool", "$zone", "$arch", "$capacity_type", "$instance_type"].map(|variable| (variable, ".+"));
    let substitute = |query: &str| {
        values.clone().chain(wildcards).fold(query.to_owned(), |query, (from, to)| query.replace(from, to))
    };
    let own_queries = as_array(&dashboard["targets"]).iter().map(|target| substitute(as_str(&target["expr"])));
    // Uptime comes from node_exporter.
    let own_queries = own_queries.filter(|query| !query.is_empty() && !query.contains("node_boot_time_seconds"));
    own_queries.chain(as_array(&dashboard["panels"]).iter().flat_map(extract_queries)).collect()
}

/// `DOVETAIL_TEST_DASHBOARDS` lists additional dashboards, such as Karpenter's, in the format of `PATH`.
fn list_dashboards() -> Vec<PathBuf> {
    let extra_paths = std::env::var_os("DOVETAIL_TEST_DASHBOARDS");
    let extra_paths = extra_paths.iter().flat_map(std::env::split_paths);
    extra_paths.chain([Path::new(ROOT).join("monitoring/dashboard.json")]).collect()
}

#[test]
fn dashboards_and_alerts_find_their_series_and_a_deleted_object_leaves_none() {
    let (s, port) = (Sandbox::start(), Port::reserve().unwrap());
    let _controller = s.start_controller(&[("METRICS_PORT", &port.number.to_string())]);
    let prometheus = Prometheus::start(&s, &port);
    s.apply_default_pool();
    s.patch_object("nodepools", "default", json!({"spec": {"limits": {"memory": "1Ti"}}}));
    s.create_deployment("web", 2, "1", "1Gi");
    s.create_deployment("huge", 1, "900", "1Gi");
    s.wait_for_ready_pods("web", 2);
    s.create_deployment("batch", 1, "12", "1Gi");
    let pod = s.wait_for_ready_pods("batch", 1).remove(0);
    let (node, claims) = (as_str(&pod["spec"]["nodeName"]), s.list_objects("nodeclaims"));
    let claim = get_name(claims.iter().find(|claim| claim["status"]["nodeName"] == node).unwrap());

    prometheus.wait_for_series(&format!("sum(karpenter_nodes_created_total) == {}", claims.len()));
    prometheus.wait_for_series("sum(karpenter_nodes_total_pod_requests{resource_type='cpu'}) == 14");
    prometheus.wait_for_series("karpenter_pods_startup_duration_seconds_count == 3");
    prometheus.wait_for_series("dovetail_pods_waiting{reason='too_large'} == 1");
    prometheus.wait_for_series("ALERTS{alertname='DovetailPodsAreWaiting'}");
    let hourly_cost: f64 = s.list_instances().iter().map(|instance| instance["price"].as_f64().unwrap()).sum();
    prometheus.wait_for_series(&format!("abs(karpenter_nodepools_cost_total - {hourly_cost}) < 1e-6"));
    let node_queries = [("node_name", node), ("name", claim), ("name", get_name(&pod))]
        .map(|(label, value)| format!("count({{{label}='{value}'}})"));
    node_queries.iter().for_each(|query| prometheus.wait_for_series(query));

    // The empty node is removed by a disruption decision, and the deleted one through evictions.
    s.delete_object("deployments", "batch");
    for query in &node_queries {
        s.wait_until(&format!("no {query}"), || prometheus.run_query(query).is_empty());
    }
    s.delete_object("nodes", as_str(&s.wait_for_ready_pods("web", 2)[0]["spec"]["nodeName"]));
    prometheus.wait_for_series("sum(karpenter_nodes_terminated_total) >= 2");
    s.wait_for_ready_pods("web", 2);
    for path in list_dashboards() {
        let queries = extract_queries(&serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap());
        assert!(queries.len() >= 10);
        queries.iter().for_each(|query| prometheus.wait_for_series(query));
        println!("{} queries of {} return data", queries.len(), path.display());
    }
    let rules = prometheus.get("rules");
    assert!(as_array(&rules["groups"][0]["rules"]).iter().all(|rule| rule["health"] == "ok"), "{rules}");
    assert_eq!(prometheus.run_query("ALERTS{alertname=~'DovetailHasNoLeader|DovetailIsNotSynced'}"), [0.0; 0]);
}
