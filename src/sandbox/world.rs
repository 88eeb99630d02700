//! The simulated account and how it behaves. `PATCH /world` changes any of it while the sandbox runs.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::CLUSTER;
use super::hardware::Region;

pub type Tags = BTreeMap<String, String>;

pub const ACCOUNT: &str = "123456789012";
pub const VPC: &str = "vpc-0000000000000001";
pub const NODE_ROLE: &str = "KarpenterNodeRole-sandbox";

/// The configuration of the simulated account. Lists of names contain patterns, in which `*` and `?` are wildcards.
/// Maps are keyed by resource ID.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct World {
    pub subnets: BTreeMap<String, Subnet>,
    pub security_groups: BTreeMap<String, SecurityGroup>,
    pub reservations: BTreeMap<String, Reservation>,
    pub placement_groups: BTreeMap<String, PlacementGroup>,
    /// Auto Scaling groups by name.
    pub groups: BTreeMap<String, AutoScalingGroup>,
    /// From a change of a group's size until it launches or terminates, and between its attempts.
    pub group_seconds: Seconds,
    /// The account's own images.
    pub images: BTreeMap<String, Image>,
    /// The account's own SSM parameters.
    pub parameters: BTreeMap<String, String>,
    /// Releases of the EKS images, oldest first. Adding one moves every `latest` alias.
    pub releases: Vec<String>,
    /// Names of published images that DescribeImages omits, as under the account setting Allowed AMIs.
    pub hidden_images: Vec<String>,
    /// Names of published images that are deprecated.
    pub deprecated_images: Vec<String>,
    /// Node roles by name, and whether each has an access entry. Without one an instance never joins.
    pub roles: BTreeMap<String, bool>,
    /// The cluster also maps roles with the aws-auth ConfigMap.
    pub aws_auth: bool,
    /// EventBridge rules that target the queue, by name.
    pub event_rules: BTreeMap<String, EventRule>,
    /// The queue has no policy, so EventBridge may not send to it.
    pub queue_policy_missing: bool,
    pub kubernetes_version: String,
    pub ipv6: bool,
    pub auto_mode: bool,
    /// Ids of the zones that a zonal shift has left.
    pub shifted_zones: Vec<String>,

    /// Pools in which a launch fails.
    pub no_capacity: Vec<CapacityPool>,
    pub on_demand_vcpu_quota: Option<u64>,
    pub spot_vcpu_quota: Option<u64>,
    pub spot_role_missing: bool,
    /// A spot fleet takes its most expensive pool, as it may when the cheap ones run low.
    pub dearest_spot: bool,
    /// Keys that the caller may not use: an instance with such a volume dies at once.
    pub denied_kms_keys: Vec<String>,
    /// The key of the account's default EBS encryption, for volumes that name none.
    pub default_kms_key: Option<String>,
    /// Actions such as `ec2:CreateFleet`, refused or granted whatever the policy says.
    pub denied_actions: Vec<String>,
    pub granted_actions: Vec<String>,
    /// If not empty, a service control policy denies launches of every other instance type.
    pub allowed_instance_types: Vec<String>,
    /// Turns EC2's token buckets off.
    pub unthrottled: bool,
    /// How long a new instance is unknown to every other call.
    pub visibility_seconds: Seconds,
    /// How long EC2 refuses a new instance profile.
    pub profile_seconds: Seconds,
    /// From `shutting-down` to `terminated`.
    pub shutdown_seconds: Seconds,

    /// From the launch to a Ready node. An instance keeps the values below as they were at its launch.
    pub boot_seconds: Seconds,
    /// How long before it is Ready a node registers.
    pub not_ready_seconds: Seconds,
    pub never_join: bool,
    /// The share of the usual memory capacity that a node lacks.
    pub memory_shortfall: f64,
    /// From Ready until GPUs and other devices are allocatable.
    pub device_plugin_seconds: Seconds,
    /// Further resources that the device plugins advertise on every node.
    pub devices: BTreeMap<String, i64>,
    /// From Ready until the EBS driver is in the CSINode.
    pub csi_driver_seconds: Seconds,
    /// The volumes that the EBS driver can attach, in place of the instance type's limit.
    pub volume_limit: Option<i64>,
    /// Taint keys that an agent on the node removes, and how long after Ready.
    pub startup_taints: BTreeMap<String, Seconds>,
    /// From an instance's end until its Node is deleted, as the cloud controller does it.
    pub node_removal_seconds: Seconds,
    /// From a pod's start until it is Ready.
    pub pod_ready_seconds: Seconds,
    /// Container images, and ids or names of machine images, with which a pod runs but never turns Ready.
    pub unready_images: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Subnet {
    pub zone: String,
    /// Each instance takes those of whole interfaces: enough for its pods, and one spare.
    pub addresses: u64,
    #[serde(default)]
    pub tags: Tags,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SecurityGroup {
    pub name: String,
    pub tags: Tags,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Reservation {
    pub instance_type: String,
    pub zone: String,
    pub count: u64,
    pub open: bool,
    pub capacity_block: bool,
    pub interruptible: bool,
    pub end: Option<Timestamp>,
    pub tags: Tags,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PlacementGroup {
    pub name: String,
    /// `cluster`, `spread` or `partition`.
    pub strategy: String,
    pub partitions: Option<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Image {
    pub name: String,
    pub arm: bool,
    /// `amazon` or an account; this account if absent.
    pub owner: Option<String>,
    pub created: Timestamp,
    pub deprecated: Option<Timestamp>,
    pub tags: Tags,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct AutoScalingGroup {
    pub min: usize,
    pub max: usize,
    pub desired: usize,
    pub zones: Vec<String>,
    /// With more than one, it has a mixed instances policy and launches any.
    pub instance_types: Vec<String>,
    pub spot: bool,
    /// What its nodes register with. Only a managed group's are told of anywhere but in the user data.
    pub labels: Tags,
    /// As `key=value:Effect`.
    pub taints: Vec<String>,
    pub tags: Tags,
    /// The status of the managed node group of the same name, such as `ACTIVE`, if it is one.
    pub managed: Option<String>,
    /// It has a launch configuration in place of a launch template.
    pub launch_configuration: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EventRule {
    pub pattern: serde_json::Value,
    pub disabled: bool,
}

/// A capacity pool in which launches fail. An absent field matches any value.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct CapacityPool {
    pub instance_type: Option<String>,
    pub zone: Option<String>,
    pub capacity_type: Option<String>,
    /// In place of `InsufficientInstanceCapacity`.
    pub code: Option<String>,
}

/// A time span, written as a number.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Seconds(pub Duration);

impl TryFrom<f64> for Seconds {
    type Error = String;

    fn try_from(seconds: f64) -> Result<Self, String> {
        let in_range = (0.0..=1e8).contains(&seconds).then(|| Self(Duration::from_secs_f64(seconds)));
        in_range.ok_or_else(|| format!("{seconds} is not a number of seconds from 0 to 1e8"))
    }
}

impl From<Seconds> for f64 {
    fn from(seconds: Seconds) -> Self {
        seconds.0.as_secs_f64()
    }
}

impl World {
    pub(super) fn new(region: &Region, kubernetes_version: String, boot_delay: Duration) -> Self {
        let build_name_tags = |name: &str| build_tags([("Name", name), ("karpenter.sh/discovery", CLUSTER)]);
        let subnets = region.zones.iter().zip(1..).map(|(zone, n)| {
            let tags = build_name_tags(&format!("{CLUSTER}-private-{}", zone.name));
            (format!("subnet-{n:017x}"), Subnet { zone: zone.name.clone(), addresses: 65_531, tags })
        });
        let name = format!("eks-cluster-sg-{CLUSTER}");
        let millis = |millis| Seconds(Duration::from_millis(millis));
        Self {
            subnets: subnets.collect(),
            security_groups: [(format!("sg-{:017x}", 1), SecurityGroup { tags: build_name_tags(&name), name })].into(),
            releases: vec!["v20260901".into(), "v20261001".into()],
            roles: [(NODE_ROLE.into(), true)].into(),
            event_rules: super::aws::read_event_rules(),
            kubernetes_version,
            visibility_seconds: millis(300),
            group_seconds: millis(500),
            shutdown_seconds: millis(500),
            boot_seconds: Seconds(boot_delay),
            not_ready_seconds: millis(200),
            node_removal_seconds: millis(5000),
            ..Self::default()
        }
    }
}

pub(super) fn build_tags<const N: usize>(pairs: [(&str, &str); N]) -> Tags {
    pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

/// Matches `text` against an EC2 wildcard `pattern`: `*` is any text, `?` is at most one character, and `\` escapes.
pub(super) fn matches_pattern(pattern: &str, text: &str) -> bool {
    if !pattern.contains(['*', '?', '\\']) {
        return pattern == text;
    }
    let text = text.as_bytes();
    // `prefix_matches[n]` is true if the pattern so far matches the first `n` bytes.
    let mut prefix_matches = vec![false; text.len() + 1];
    prefix_matches[0] = true;
    let mut symbols = pattern.bytes();
    while let Some(symbol) = symbols.next() {
        match symbol {
            b'*' => (1..=text.len()).for_each(|n| prefix_matches[n] |= prefix_matches[n - 1]),
            b'?' => (1..=text.len()).rev().for_each(|n| prefix_matches[n] |= prefix_matches[n - 1]),
            _ => {
                let literal = if symbol == b'\\' { symbols.next().unwrap_or(symbol) } else { symbol };
                (1..=text.len())
                    .rev()
                    .for_each(|n| prefix_matches[n] = prefix_matches[n - 1] && text[n - 1] == literal);
                prefix_matches[0] = false;
            }
        }
    }
    prefix_matches[text.len()]
}

pub(super) fn matches_any(patterns: &[String], text: &str) -> bool {
    patterns.iter().any(|pattern| matches_pattern(pattern, text))
}

#[cfg(test)]
mod tests {
    use super::matches_pattern;

    #[test]
    fn wildcards_work_as_in_ec2_filters() {
        assert!(matches_pattern("*private*", "sandbox-private-a"));
        assert!(matches_pattern("*", ""));
        assert!(matches_pattern("m5?.large", "m5.large") && matches_pattern("m5?.large", "m5a.large"));
        assert!(!matches_pattern("m5?.large", "m5ad.large"));
        assert!(matches_pattern(r"a\*", "a*") && !matches_pattern(r"a\*", "ab"));
        assert!(!matches_pattern("Private*", "private"));
    }
}
