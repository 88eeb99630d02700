//! An Auto Scaling group, and the template of its next node, derived from its tags and its existing nodes.

mod manifests;

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::Node;
use kube::ResourceExt;

use crate::api::ec2_node_class::BlockDeviceMapping;
use crate::api::{Labels, Resources, Taint, duration, labels, node};

const TEMPLATE_TAG: &str = "k8s.io/cluster-autoscaler/node-template/";
const TAINT_EFFECTS: [&str; 3] = ["NoSchedule", "NoExecute", "PreferNoSchedule"];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeGroup {
    pub name: String,
    pub min: i64,
    pub max: i64,
    pub desired: i64,
    /// Excludes standby instances.
    pub instances: Vec<GroupInstance>,
    /// The EKS name, if it is a managed node group.
    pub managed: Option<String>,
    /// Whether EKS is replacing the group's nodes, or the request to EKS failed.
    pub is_updating: bool,
    pub template: NodeTemplate,
    pub launch: LaunchSettings,
    pub options: ScaleDownOptions,
    /// The keys of the node-template tags that could not be parsed.
    pub invalid_tags: Vec<String>,
    /// From the priority expander's ConfigMap.
    pub priority: Option<i64>,
    /// The reason why the group currently must not be scaled up.
    pub scale_up_error: Option<String>,
}

/// A group's own values for some of the scale-down flags.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ScaleDownOptions {
    pub threshold: Option<f64>,
    pub gpu_threshold: Option<f64>,
    pub unneeded_time: Option<Duration>,
    pub unready_time: Option<Duration>,
    pub ignores_daemon_sets: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupInstance {
    pub id: String,
    pub zone: String,
    pub is_terminating: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeTemplate {
    pub zones: Vec<String>,
    pub instance_types: Vec<String>,
    /// The minimum vCPUs and MiB of memory, for a group that specifies instance requirements instead of types.
    pub min_cpu_and_memory: Option<(i64, i64)>,
    pub is_spot: bool,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Overrides what a type is predicted to have.
    pub resources: Resources,
    /// The minimum allocatable observed on the group's nodes, by instance type.
    pub observed_allocatable: BTreeMap<String, Resources>,
}

/// The remaining settings that a NodePool needs to replace the group.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LaunchSettings {
    pub subnets: Vec<String>,
    pub security_groups: Vec<String>,
    pub disks: Vec<BlockDeviceMapping>,
    pub image: Option<String>,
    /// A managed group's, such as `AL2023_x86_64_STANDARD`.
    pub image_type: Option<String>,
    pub role: Option<String>,
    pub instance_profile: Option<String>,
    pub user_data: Option<String>,
}

impl GroupInstance {
    pub fn to_provider_id(&self) -> String {
        format!("aws:///{}/{}", self.zone, self.id)
    }
}

impl NodeGroup {
    /// Returns the number of instances that are not terminating or detaching.
    pub fn count_live_instances(&self) -> i64 {
        self.instances.iter().filter(|instance| !instance.is_terminating).count() as i64
    }

    /// Returns how many instances can be removed without going below `min`.
    pub fn count_removable_instances(&self) -> usize {
        (self.count_live_instances().min(self.desired) - self.min).max(0) as usize
    }

    /// Parses Cluster Autoscaler's tags. As in Cluster Autoscaler, a malformed tag is skipped.
    pub fn read_tags<'a>(&mut self, tags: impl IntoIterator<Item = (&'a String, &'a String)>) {
        for (key, value) in tags {
            if key.strip_prefix(TEMPLATE_TAG).is_some_and(|rest| self.read_tag(rest, value).is_none()) {
                self.invalid_tags.push(key.clone());
            }
        }
        self.invalid_tags.sort_unstable();
    }

    fn read_tag(&mut self, key: &str, value: &str) -> Option<()> {
        let (options, text) = (&mut self.options, value.trim());
        match key.split_once('/')? {
            ("label", key) => drop(self.template.labels.insert(key.into(), value.into())),
            ("taint", key) => {
                let (value, effect) = text.rsplit_once(':').filter(|(_, effect)| TAINT_EFFECTS.contains(effect))?;
                self.template.set_taint(key, value, effect);
            }
            ("resources", name) => {
                self.template
                    .resources
                    .set(name, Resources::parse_amount(name, text).ok().filter(|amount| *amount >= 0)?);
            }
            ("autoscaling-options", name) => match name {
                "scaledownutilizationthreshold" => options.threshold = Some(parse_threshold(text).ok()?),
                "scaledowngpuutilizationthreshold" => options.gpu_threshold = Some(parse_threshold(text).ok()?),
                "scaledownunneededtime" => options.unneeded_time = Some(duration::parse_flag(text).ok()?),
                "scaledownunreadytime" => options.unready_time = Some(duration::parse_flag(text).ok()?),
                "ignoredaemonsetsutilization" => options.ignores_daemon_sets = Some(text.to_lowercase().parse().ok()?),
                _ => return None,
            },
            _ => return None,
        }
        Some(())
    }
}

/// Parses a utilization fraction. Rejects values such as `50` or `NaN`, which would make every node a candidate for
/// removal.
pub fn parse_threshold(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|fraction| *fraction < 2.0).ok_or("expected a share of a node, such as 0.5")
}

impl NodeTemplate {
    pub fn set_taint(&mut self, key: &str, value: &str, effect: &str) {
        if TAINT_EFFECTS.contains(&effect) {
            self.taints.retain(|old| old.key != key || old.effect != effect);
            let value = Some(value.to_owned()).filter(|value| !value.is_empty());
            self.taints.push(Taint { key: key.into(), value, effect: effect.into(), ..Taint::default() });
        }
    }

    /// Adds the labels and taints that all of `nodes` have in common. Omits taints for which `is_transient` is true.
    pub fn update_from_nodes(&mut self, nodes: &[&Node], is_transient: impl Fn(&Taint) -> bool) {
        if let Some(first) = nodes.first() {
            // Keeping a tag's label that the nodes lack would scale the group up indefinitely for a pod that fits none
            // of them.
            self.labels.retain(|key, value| nodes.iter().any(|node| node.labels().get(key) == Some(value)));
            let is_common = |key: &String, value| nodes.iter().all(|node| node.labels().get(key) == Some(value));
            let common =
                first.labels().iter().filter(|(key, value)| !is_instance_specific(key) && is_common(key, value));
            self.labels.extend(common.map(|(key, value)| (key.clone(), value.clone())));
            let is_common =
                |taint: &&Taint| nodes.iter().all(|node| node::get_taints(node).iter().any(|other| other == *taint));
            for taint in node::get_taints(first).iter().filter(is_common) {
                self.set_taint(&taint.key, taint.value.as_deref().unwrap_or_default(), &taint.effect);
            }
        }
        self.taints.retain(|taint| !is_transient(taint));
        for node in nodes {
            let allocatable = Some(node::get_allocatable(node)).filter(|allocatable| allocatable.cpu > 0);
            if let Some((name, allocatable)) = node.labels().get(labels::INSTANCE_TYPE).zip(allocatable) {
                self.observed_allocatable
                    .entry(name.clone())
                    .and_modify(|minimum| minimum.lower_to(&allocatable))
                    .or_insert(allocatable);
            }
        }
    }
}

/// Whether the label `key` is specific to one instance, and so does not predict the group's next node.
fn is_instance_specific(key: &str) -> bool {
    let keys = [labels::HOSTNAME, labels::ZONE, labels::ZONE_ID, labels::INSTANCE_TYPE, "alpha.eksctl.io/instance-id"];
    keys.contains(&labels::canonicalize_key(key)) || key == labels::EXCLUDE_FROM_LOAD_BALANCERS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tags_set_labels_taints_resources_and_options_and_invalid_tags_are_reported() {
        let tags = [
            ("label/example.com/team", "ml"),
            ("taint/gpu", "yes:NoSchedule"),
            ("taint/bare", ":NoExecute"),
            ("taint/no-colon", "NoSchedule"),
            ("resources/nvidia.com/gpu", "4"),
            ("resources/pods", "many"),
            ("autoscaling-options/scaledownunneededtime", "1m"),
            ("autoscaling-options/scaledownunreadytime", "1 hour"),
            ("autoscaling-options/scaledownutilizationthreshold", "50"),
            ("autoscaling-options/scaledowngpuutilizationthreshold", "NaN"),
            ("autoscaling-options/ignoredaemonsetsutilization", "True"),
        ];
        let tags = Labels::from(tags.map(|(key, value)| (format!("{TEMPLATE_TAG}{key}"), value.into())));
        let mut group = NodeGroup::default();
        group.read_tags(&tags);
        let taints = group.template.taints.iter().map(|taint| (&*taint.key, taint.value.as_deref(), &*taint.effect));
        assert!(taints.eq([("bare", None, "NoExecute"), ("gpu", Some("yes"), "NoSchedule")]));
        assert!(group.template.resources.iter().eq([("nvidia.com/gpu", 4)]));
        assert_eq!(group.template.labels["example.com/team"], "ml");
        let (unneeded_time, ignores_daemon_sets) = (Some(Duration::from_mins(1)), Some(true));
        assert_eq!(group.options, ScaleDownOptions { unneeded_time, ignores_daemon_sets, ..Default::default() });
        assert!(group.invalid_tags.iter().map(|key| key.rsplit('/').next().unwrap()).eq([
            "scaledowngpuutilizationthreshold",
            "scaledownunreadytime",
            "scaledownutilizationthreshold",
            "pods",
            "no-colon",
        ]));
    }
}
