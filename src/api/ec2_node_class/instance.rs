//! A class's disks, interfaces and instance options.

use schemars::transform::Transform;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

use crate::api::quantity;
use crate::api::schema::Rule;

/// 1 to 59000Gi, 1 to 64000G, 1 to 58Ti or 1 to 64T. Excludes 18, 19, 28, 29, 38, 39, 48 and 49Ti, which Karpenter
/// rejects, so that a class can be migrated back to it.
pub(in crate::api) const VOLUME_SIZE: &str = "^(([1-9][0-9]{0,3}|[1-4][0-9]{4}|5[0-8][0-9]{3}|59000)Gi|([1-9][0-9]{0,3}|[1-5][0-9]{4}|6[0-3][0-9]{3}|64000)G|([1-9]|[1-4][0-7]|5[0-8])Ti|([1-9]|[1-5][0-9]|6[0-4])T)$";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BlockDeviceMapping {
    /// Such as /dev/xvda.
    pub device_name: Option<String>,
    /// Marks the disk that holds the kubelet's directory, and so the pods' ephemeral storage.
    pub root_volume: Option<bool>,
    pub ebs: Option<Ebs>,
}

/// The volume, in EC2's terms.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(
    transform = Rule("has(self.volumeSize) || has(self.snapshotID)", "a volume needs volumeSize or snapshotID"),
    transform = Rule(
        "!has(self.volumeInitializationRate) || has(self.snapshotID) && self.snapshotID != ''",
        "volumeInitializationRate needs snapshotID"
    )
)]
pub struct Ebs {
    pub delete_on_termination: Option<bool>,
    pub encrypted: Option<bool>,
    pub iops: Option<i64>,
    /// A key id, an alias or the ARN of either. The controller's role must be allowed to use the key.
    #[serde(rename = "kmsKeyID")]
    pub kms_key_id: Option<String>,
    #[serde(rename = "snapshotID")]
    pub snapshot_id: Option<String>,
    /// In MiB/s.
    pub throughput: Option<i64>,
    /// How fast the snapshot is loaded, in MiB/s.
    #[schemars(range(min = 100, max = 300))]
    pub volume_initialization_rate: Option<i32>,
    /// A whole number of Gi, G, Ti or T.
    #[schemars(regex(pattern = VOLUME_SIZE))]
    pub volume_size: Option<String>,
    #[schemars(extend("enum" = ["standard", "io1", "io2", "gp2", "sc1", "st1", "gp3"]))]
    pub volume_type: Option<String>,
}

impl Ebs {
    pub fn get_size_bytes(&self) -> Option<i64> {
        quantity::parse_units(self.volume_size.as_ref()?).ok()
    }

    /// Returns the size to request from EC2, rounded up to whole GiB.
    pub fn get_size_gib(&self) -> Option<i64> {
        self.get_size_bytes().map(|bytes| (bytes + (1 << 30) - 1) >> 30)
    }
}

/// RAID0 joins a type's local disks and uses them for the pods' ephemeral storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum InstanceStorePolicy {
    #[serde(rename = "RAID0")]
    Raid0,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkInterface {
    #[schemars(range(min = 0))]
    pub network_card_index: i32,
    #[schemars(range(min = 0))]
    pub device_index: i32,
    pub interface_type: InterfaceType,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum InterfaceType {
    #[default]
    Interface,
    EfaOnly,
}

impl InterfaceType {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Interface => "interface",
            Self::EfaOnly => "efa-only",
        }
    }
}

pub(in crate::api) fn constrain_network_interfaces(schema: &mut Schema) {
    schema.insert("maxItems".into(), 150.into());
    for mut rule in [
        Rule(
            "self.size() == 0 || self.exists(n, n.networkCardIndex == 0 && n.deviceIndex == 0 && n.interfaceType == 'interface')",
            "device 0 of card 0 must be listed, with the type interface",
        ),
        Rule(
            "self.all(a, self.exists_one(b, a.networkCardIndex == b.networkCardIndex && a.deviceIndex == b.deviceIndex))",
            "two interfaces have the same networkCardIndex and deviceIndex",
        ),
        Rule(
            "self.all(a, a.interfaceType != 'efa-only' || self.exists_one(b, a.networkCardIndex == b.networkCardIndex && b.interfaceType == 'efa-only'))",
            "a card can have only one efa-only interface",
        ),
    ] {
        rule.transform(schema);
    }
}

/// Who can reach the instance metadata service. By default the node can, with a token, and its pods cannot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct MetadataOptions {
    #[schemars(extend("enum" = ["enabled", "disabled"]))]
    pub http_endpoint: String,
    #[serde(rename = "httpProtocolIPv6")]
    #[schemars(extend("enum" = ["enabled", "disabled"]))]
    pub http_protocol_ipv6: String,
    /// 2 lets pods through.
    #[schemars(range(min = 1, max = 64))]
    pub http_put_response_hop_limit: i64,
    #[schemars(extend("enum" = ["required", "optional"]))]
    pub http_tokens: String,
}

impl Default for MetadataOptions {
    fn default() -> Self {
        Self {
            http_endpoint: "enabled".into(),
            http_protocol_ipv6: "disabled".into(),
            http_put_response_hop_limit: 1,
            http_tokens: "required".into(),
        }
    }
}

/// For how many seconds security groups remember an idle connection. Only Nitro types support it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(transform = Rule(
    "has(self.tcpEstablishedTimeout) || has(self.udpStreamTimeout) || has(self.udpTimeout)",
    "set at least one timeout"
))]
pub struct ConnectionTracking {
    #[schemars(range(min = 60, max = 432000))]
    pub tcp_established_timeout: Option<i32>,
    #[schemars(range(min = 60, max = 180))]
    pub udp_stream_timeout: Option<i32>,
    #[schemars(range(min = 30, max = 60))]
    pub udp_timeout: Option<i32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CpuOptions {
    /// Enabling it leaves only the types that support it.
    #[schemars(extend("enum" = ["enabled", "disabled"]))]
    pub nested_virtualization: Option<String>,
}
