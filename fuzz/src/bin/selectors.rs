//! A pod's selectors and annotations, and the cluster's, from the text to the plan.

#![no_main]

use std::sync::{Arc, LazyLock};

use dovetail::catalog::Catalog;
use dovetail::cluster::Snapshot;
use dovetail::manifests::{self, Loader, ManifestOrigin};
use serde_json::{Value, json};

static CATALOG: LazyLock<Arc<Catalog>> = LazyLock::new(|| {
    let mut catalog = Catalog::from_builtin();
    catalog.instance_types.retain(|known| known.name == "m5.large" || known.name == "c6i.xlarge");
    catalog.into()
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let [key, operator, value, policy] = [0, 1, 2, 3].map(|index| text.split('\n').nth(index).unwrap_or_default());
    let expressions = json!({"matchExpressions": [{"key": key, "operator": operator, "values": [value]}]});
    let term = json!({"topologyKey": key, "labelSelector": expressions, "namespaceSelector": expressions});
    let required = "requiredDuringSchedulingIgnoredDuringExecution";
    let annotations = ["on-demand-share", "spot-pool-share", "limits", "commitments", "pods-per-node"];
    let annotations = Value::from_iter(
        annotations.map(|name| (format!("dovetail.sh/{name}"), policy)).into_iter().skip(text.len() % 6).take(1),
    );
    let objects = json!([
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "kube-system", "annotations": annotations}},
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "labels": {key: value}, "annotations": annotations},
            "spec": {"affinity": {"nodeAffinity": {required: {"nodeSelectorTerms": [expressions]}},
                "podAntiAffinity": {required: [term]}}}}]);
    let mut loader = Loader::new(Snapshot::new(CATALOG.clone(), Default::default()), ManifestOrigin::Files, "default");
    if manifests::read_text("", &objects.to_string(), |document| loader.add_document(document)).is_ok()
        && loader.finish_loading().is_ok()
    {
        let plan = dovetail::planner::plan_provisioning(&loader.snapshot, Default::default());
        assert_eq!(plan.launch.len() + plan.unschedulable.len(), 1);
    }
});
