//! The pods and volume claims that a workload's controller would create.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use serde::Deserialize;

use crate::cluster::{ClaimSource, Object, Owner, Pod, PodInfo, Snapshot, Volume};

/// The fields of a Deployment, ReplicaSet, StatefulSet or Job that describe its pods.
#[derive(Deserialize)]
pub struct WorkloadTemplate {
    spec: Spec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    template: Pod,
    #[serde(default)]
    volume_claim_templates: Vec<PersistentVolumeClaim>,
    #[serde(default)]
    ordinals: Ordinals,
}

#[derive(Default, Deserialize)]
struct Ordinals {
    #[serde(default)]
    start: u32,
}

impl WorkloadTemplate {
    /// What one replica adds to a cluster: the pod and its claims.
    pub fn count_objects_per_replica(&self) -> u64 {
        1 + self.spec.volume_claim_templates.len() as u64
    }

    pub fn generate_pod_names<'a>(&self, owner: &'a Owner) -> impl Iterator<Item = String> + use<'a> {
        (u64::from(self.spec.ordinals.start)..).map(|ordinal| format!("{}-{ordinal}", owner.name))
    }

    pub fn build_replica(&self, owner: &Owner, name: &str) -> (Object, Vec<PersistentVolumeClaim>) {
        let build_metadata = |name: String| ObjectMeta {
            name: Some(name),
            namespace: Some(owner.namespace.to_string()),
            ..ObjectMeta::default()
        };
        let Pod { metadata: template, spec, .. } = &self.spec.template;
        let mut labels = template.labels.clone().unwrap_or_default();
        if &*owner.kind == "Job" {
            labels.extend(["job-name", "batch.kubernetes.io/job-name"].map(|key| (key.into(), owner.name.to_string())));
        }
        let controller = OwnerReference {
            kind: owner.kind.to_string(),
            name: owner.name.to_string(),
            controller: Some(true),
            ..OwnerReference::default()
        };
        let metadata = ObjectMeta {
            labels: Some(labels),
            annotations: template.annotations.clone(),
            owner_references: Some(vec![controller]),
            ..build_metadata(name.into())
        };
        let (mut pod, mut claims) = (Pod { metadata, spec: spec.clone(), ..Pod::default() }, Vec::new());
        for claim in &self.spec.volume_claim_templates {
            let volume = claim.metadata.name.clone().unwrap_or_default();
            let claim_name = format!("{volume}-{name}");
            claims.push(PersistentVolumeClaim {
                metadata: build_metadata(claim_name.clone()),
                spec: claim.spec.clone(),
                status: None,
            });
            let volumes = &mut std::sync::Arc::make_mut(&mut pod.spec).volumes;
            volumes.retain(|other| other.name != volume);
            volumes.push(Volume {
                name: volume,
                persistent_volume_claim: Some(ClaimSource { claim_name }),
                ..Volume::default()
            });
        }
        (Object::Pod(pod), claims)
    }
}

/// The controller of `pod` and, if that is a ReplicaSet, the Deployment derived from its name.
pub fn list_pod_workloads(pod: &PodInfo) -> impl Iterator<Item = Owner> {
    let deployment = pod.owner().zip(pod.signature.labels.get("pod-template-hash")).and_then(|(owner, hash)| {
        let name = owner.name.strip_suffix(hash.as_str())?.strip_suffix('-')?;
        Some(Owner { kind: "Deployment".into(), name: name.into(), ..owner.clone() })
    });
    pod.owner().cloned().into_iter().chain(deployment)
}

pub fn count_live_pods(snapshot: &Snapshot) -> HashMap<Owner, u32> {
    let mut counts = HashMap::new();
    for owner in snapshot.pods().filter(|pod| pod.is_live()).flat_map(|pod| list_pod_workloads(pod)) {
        *counts.entry(owner).or_default() += 1;
    }
    counts
}
