//! EC2NodeClass: the configuration of a pool's instances.

mod instance;
mod kubelet;
mod selectors;
mod status;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::{instance::*, kubelet::*, selectors::*, status::*};
use super::schema::Rule;
use super::{Condition, HasConditions, Labels};

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "karpenter.k8s.aws", version = "v1", kind = "EC2NodeClass", root = "Ec2NodeClass")]
#[kube(plural = "ec2nodeclasses", shortname = "ec2nc", shortname = "ec2ncs", category = "karpenter")]
#[kube(status = "NodeClassStatus", derive = "PartialEq", doc = "The image, network, disks and role of EC2 nodes.")]
#[kube(
    printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Role", type_ = "string", priority = 1, json_path = ".spec.role")
)]
#[serde(rename_all = "camelCase")]
#[schemars(
    transform = require_role_or_profile(),
    transform = Rule(
        "has(self.amiFamily) || self.amiSelectorTerms.exists(t, has(t.alias))",
        "amiFamily is needed when amiSelectorTerms has no alias"
    ),
    transform = Rule(
        "!has(self.amiFamily) || self.amiFamily == 'Custom' || self.amiSelectorTerms.all(t, !has(t.alias) || t.alias.find('^[^@]+') == {'AL2': 'al2', 'AL2023': 'al2023', 'Bottlerocket': 'bottlerocket', 'Windows2019': 'windows2019', 'Windows2022': 'windows2022', 'Windows2025': 'windows2025'}[self.amiFamily])",
        "amiFamily must be the alias's family, or Custom"
    )
)]
pub struct Ec2NodeClassSpec {
    /// The subnets that nodes may use. A subnet is chosen if any term matches it.
    #[serde(default)]
    #[schemars(!default, transform = constrain_subnet_terms)]
    pub subnet_selector_terms: Vec<SubnetTerm>,
    /// The security groups that every node gets.
    #[serde(default)]
    #[schemars(!default, transform = constrain_security_group_terms)]
    pub security_group_selector_terms: Vec<SecurityGroupTerm>,
    /// The images. Each instance type gets the newest that suits it.
    #[serde(default)]
    #[schemars(!default, transform = constrain_image_terms)]
    pub ami_selector_terms: Vec<ImageTerm>,
    pub ami_family: Option<Family>,
    /// Capacity reservations that pools may use under the capacity type `reserved`.
    #[schemars(transform = constrain_reservation_terms)]
    pub capacity_reservation_selector_terms: Option<Vec<ReservationTerm>>,
    pub placement_group_selector: Option<PlacementGroupSelector>,
    /// The nodes' IAM role. An instance profile is made for it.
    #[schemars(length(min = 1))]
    pub role: Option<String>,
    /// An existing instance profile, in place of role.
    #[schemars(length(min = 1))]
    pub instance_profile: Option<String>,
    /// Merged with the settings that join the node to the cluster. For the family Custom, passed on as it is.
    pub user_data: Option<String>,
    /// Tags for instances, volumes, interfaces and launch templates.
    #[schemars(transform = Rule(
        "self.all(key, key != '' && !key.startsWith('kubernetes.io/cluster') && !(key in ['eks:eks-cluster-name', 'karpenter.sh/nodepool', 'karpenter.sh/nodeclaim', 'karpenter.k8s.aws/ec2nodeclass']))",
        "a tag's key cannot be empty, start with kubernetes.io/cluster, or be eks:eks-cluster-name, karpenter.sh/nodepool, karpenter.sh/nodeclaim or karpenter.k8s.aws/ec2nodeclass"
    ))]
    pub tags: Option<Labels>,
    pub kubelet: Option<Kubelet>,
    /// The disks. Any entry replaces all of the family's defaults.
    #[schemars(
        length(max = 50),
        transform = Rule("self.filter(m, has(m.rootVolume) && m.rootVolume).size() <= 1", "only one disk can be the rootVolume")
    )]
    pub block_device_mappings: Option<Vec<BlockDeviceMapping>>,
    pub instance_store_policy: Option<InstanceStorePolicy>,
    /// The interfaces to attach at launch.
    #[schemars(transform = constrain_network_interfaces)]
    pub network_interfaces: Option<Vec<NetworkInterface>>,
    #[serde(default)]
    pub metadata_options: MetadataOptions,
    pub connection_tracking: Option<ConnectionTracking>,
    pub cpu_options: Option<CpuOptions>,
    /// Whether nodes get a public IPv4 address. Without it the subnet decides.
    #[serde(rename = "associatePublicIPAddress")]
    pub associate_public_ip_address: Option<bool>,
    /// Whether CloudWatch gets the instances' metrics every minute.
    pub detailed_monitoring: Option<bool>,
    /// How many address prefixes the primary interface gets at launch.
    #[schemars(range(min = 0))]
    pub ip_prefix_count: Option<i32>,
    /// Passed to CreateFleet as its Context.
    pub context: Option<String>,
}

pub(super) fn require_role_or_profile() -> Rule<'static> {
    Rule("has(self.role) != has(self.instanceProfile)", "set exactly one of role and instanceProfile")
}

/// The images' operating system, which decides the form of the user data and the default disks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub enum Family {
    #[serde(rename = "AL2")]
    Al2,
    #[default]
    #[serde(rename = "AL2023")]
    Al2023,
    Bottlerocket,
    Custom,
    Windows2019,
    Windows2022,
    Windows2025,
}

impl Family {
    const ALIASED: [Self; 6] =
        [Self::Al2, Self::Al2023, Self::Bottlerocket, Self::Windows2019, Self::Windows2022, Self::Windows2025];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Al2 => "AL2",
            Self::Al2023 => "AL2023",
            Self::Bottlerocket => "Bottlerocket",
            Self::Custom => "Custom",
            Self::Windows2019 => "Windows2019",
            Self::Windows2022 => "Windows2022",
            Self::Windows2025 => "Windows2025",
        }
    }

    pub fn get_windows_build(self) -> Option<&'static str> {
        match self {
            Self::Windows2019 => Some("10.0.17763"),
            Self::Windows2022 => Some("10.0.20348"),
            Self::Windows2025 => Some("10.0.26100"),
            _ => None,
        }
    }

    pub fn is_windows(self) -> bool {
        self.get_windows_build().is_some()
    }
}

impl Ec2NodeClassSpec {
    /// The family and version that the image alias names, if there is one.
    pub fn parse_alias(&self) -> Option<(Family, &str)> {
        let (name, version) = self.ami_selector_terms.iter().find_map(|term| term.alias.as_ref())?.split_once('@')?;
        Some((Family::ALIASED.into_iter().find(|family| family.as_str().eq_ignore_ascii_case(name))?, version))
    }

    pub fn get_family(&self) -> Family {
        self.ami_family.or(self.parse_alias().map(|(family, _)| family)).unwrap_or_default()
    }
}

impl HasConditions for Ec2NodeClass {
    const READY_DEPENDENCIES: &[&str] = NodeClassStatus::READY_DEPENDENCIES;

    fn conditions(&self) -> &[Condition] {
        self.status.as_ref().map_or(&[], |status| &status.conditions)
    }

    fn conditions_mut(&mut self) -> &mut Vec<Condition> {
        &mut self.status.get_or_insert_default().conditions
    }
}
