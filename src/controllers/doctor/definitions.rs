//! Checks that the CRDs exist in a version that Dovetail can use.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, Client, CustomResourceExt, ResourceExt};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Check, Finding, KUBERNETES_TIMEOUT, Status};
use crate::api::{Ec2NodeClass, NodeClaim, NodePool};

const UPGRADE_FIX: &str = "Upgrade the CRD with Karpenter's chart, or with `kubectl apply --server-side -f crds/`.";

pub(super) async fn check_definitions(client: &Client) -> Vec<Check> {
    let mut checks = Vec::new();
    for expected in [NodePool::crd(), NodeClaim::crd(), Ec2NodeClass::crd()] {
        let (api, name) = (Api::<CustomResourceDefinition>::all(client.clone()), expected.name_any());
        let finding = match timeout(KUBERNETES_TIMEOUT, api.get_opt(&name)).await {
            Ok(Ok(Some(actual))) if actual.metadata.deletion_timestamp.is_none() => {
                compare_definitions(&expected, &actual)
            }
            Ok(Ok(_)) => {
                Finding::new(Status::Failed, "it is missing or being deleted", "Run `kubectl apply -f crds/`.")
            }
            Ok(Err(error)) => Finding::new(Status::Unknown, error, "Use a kubeconfig that may read CRDs."),
            Err(error) => Finding::new(Status::Unknown, error, "Check the connection to the API server."),
        };
        checks.push(finding.into_check("crd", name));
    }
    checks
}

fn compare_definitions(expected: &CustomResourceDefinition, actual: &CustomResourceDefinition) -> Finding {
    let Some(served) = actual.spec.versions.iter().find(|version| version.name == "v1" && version.served) else {
        return Finding::new(Status::Failed, "it does not serve v1", UPGRADE_FIX);
    };
    if actual.spec.conversion.as_ref().is_some_and(|conversion| conversion.strategy == "Webhook") {
        return Finding::new(
            Status::Failed,
            "it needs a conversion webhook, which Dovetail does not serve",
            UPGRADE_FIX,
        );
    }
    let [expected, actual] =
        [&expected.spec.versions[0], served].map(|version| json!(version.schema)["openAPIV3Schema"].take());
    let mut missing = Vec::new();
    for part in ["spec", "status"] {
        let [expected, actual] = [&expected, &actual].map(|schema| &schema["properties"][part]);
        let is_pruned = |key: &&String| {
            actual["properties"][*key].is_null() && actual["x-kubernetes-preserve-unknown-fields"] != Value::Bool(true)
        };
        let keys = expected["properties"].as_object().into_iter().flat_map(|properties| properties.keys());
        missing.extend(keys.filter(is_pruned).map(|key| format!("{part}.{key}")));
    }
    match missing.is_empty() {
        true => Finding::passed("it serves v1"),
        false => Finding::new(Status::Warning, format!("it is older, and drops {}", missing.join(", ")), UPGRADE_FIX),
    }
}
