//! The effective resource requests of a pod, computed as kube-scheduler does.

use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::pod::{Container, PodSpec, PodStatus, or_default};
use crate::api::Resources;

/// A resource list that distinguishes an explicit zero from an absent entry.
#[derive(Clone, Debug, Default)]
pub struct ResourceList(Vec<(String, i64)>);

impl ResourceList {
    fn overwrite_resources(&self, resources: &mut Resources) {
        for (name, amount) in &self.0 {
            resources.set(name, *amount);
        }
    }

    fn to_resources(&self) -> Resources {
        let mut resources = Resources::default();
        self.overwrite_resources(&mut resources);
        resources
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ContainerResources {
    #[serde(default, deserialize_with = "or_default")]
    requests: ResourceList,
    #[serde(default, deserialize_with = "or_default")]
    limits: ResourceList,
}

impl ContainerResources {
    /// A missing request defaults to the limit, as in the API server.
    fn compute_requests(&self) -> Resources {
        let mut resources = self.limits.to_resources();
        self.requests.overwrite_resources(&mut resources);
        resources
    }
}

pub fn compute_pod_requests(spec: &PodSpec, status: &PodStatus) -> Resources {
    let (mut total, mut peak) = (Resources::default(), Resources::default());
    for container in &spec.init_containers {
        if container.is_sidecar() {
            total += &compute_running_requests(container, status);
        } else {
            let mut init_requests = container.resources.compute_requests();
            init_requests += &total;
            peak.raise_to(&init_requests);
        }
    }
    for container in &spec.containers {
        total += &compute_running_requests(container, status);
    }
    total.raise_to(&peak);
    if let Some(pod_level) = &spec.resources {
        for (name, limit) in &pod_level.limits.0 {
            if total.get(name) == 0 {
                total.set(name, *limit);
            }
        }
        pod_level.requests.overwrite_resources(&mut total);
    }
    if let Some(overhead) = &spec.overhead {
        total += &overhead.to_resources();
    }
    total.pods = 1;
    total
}

/// Returns the requests of `container`. During a resize, they are the larger of the old and new values.
fn compute_running_requests(container: &Container, status: &PodStatus) -> Resources {
    let mut requested = container.resources.compute_requests();
    let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses);
    if let Some(reported) = statuses.find(|reported| reported.name == container.name)
        && let Some(actual) = &reported.resources
    {
        if status.has_reason("PodResizePending", "Infeasible") {
            requested = Resources::default();
        }
        requested.raise_to(&actual.requests.to_resources());
        if let Some(allocated) = &reported.allocated_resources {
            requested.raise_to(&allocated.to_resources());
        }
    }
    requested
}

impl<'de> Deserialize<'de> for ResourceList {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for ResourceList {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map of resource names to quantities")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            let amount = map.next_value_seed(QuantitySeed(&name))?;
            self.0.push((name, amount));
        }
        Ok(self)
    }
}

struct QuantitySeed<'a>(&'a str);

impl<'de> DeserializeSeed<'de> for QuantitySeed<'_> {
    type Value = i64;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<i64, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl Visitor<'_> for QuantitySeed<'_> {
    type Value = i64;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a quantity, such as 500m, 2 or 1.5Gi")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<i64, E> {
        match Resources::parse_amount(self.0, text.trim()).map_err(E::custom)? {
            ..0 => Err(E::custom(format!("{text:?} is a negative amount of {:?}", self.0))),
            amount => Ok(amount),
        }
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<i64, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<i64, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<i64, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_unit<E: de::Error>(self) -> Result<i64, E> {
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::cluster::Pod;

    fn compute_cpu_request(pod: Value) -> i64 {
        let pod: Pod = serde_json::from_value(pod).unwrap();
        super::compute_pod_requests(&pod.spec, &pod.status).cpu
    }

    fn build_container(cpu: f64) -> Value {
        json!({"name": "app", "resources": {"requests": {"cpu": cpu}}})
    }

    #[test]
    fn an_init_container_runs_beside_the_sidecars_before_it() {
        let sidecar = json!({"restartPolicy": "Always", "resources": {"limits": {"cpu": "500m"}}});
        let spec = |init: Value| json!({"spec": {"containers": [build_container(1.0)], "initContainers": init}});
        assert_eq!(compute_cpu_request(spec(json!([sidecar, build_container(2.0)]))), 2500);
        assert_eq!(compute_cpu_request(spec(json!([build_container(2.0), sidecar]))), 2000);
    }

    #[test]
    fn a_request_of_zero_is_not_filled_from_the_limit() {
        let resources = json!({"requests": {"cpu": "0"}, "limits": {"cpu": "2"}});
        assert_eq!(compute_cpu_request(json!({"spec": {"containers": [{"resources": resources}]}})), 0);
    }

    #[test]
    fn pod_level_requests_replace_the_sum_and_overhead_adds_to_them() {
        let spec = json!({"containers": [build_container(1.0)], "resources": {"requests": {"cpu": 3}}, "overhead": {"cpu": 0.25}});
        assert_eq!(compute_cpu_request(json!({"spec": spec})), 3250);
    }

    #[test]
    fn a_shrinking_container_keeps_its_old_size_until_the_kubelet_acts() {
        let status = json!({"containerStatuses": [build_container(2.0)]});
        assert_eq!(
            compute_cpu_request(json!({"spec": {"containers": [build_container(1.0)]}, "status": status})),
            2000
        );
    }
}
