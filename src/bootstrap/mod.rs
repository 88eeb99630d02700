//! User data for each image family: the class's `userData`, merged with the settings that join the node to its cluster.
//! No I/O.

mod bottlerocket;
mod flags;
mod linux;
mod mime;
mod windows;

use crate::api::ec2_node_class::{Family, Kubelet};
use crate::api::prune_nulls;
use crate::api::{Labels, Taint};
use crate::catalog::{NodeClass, UnsupportedField};

/// EC2's limit, before base64.
pub const SIZE_LIMIT: usize = 16_384;

/// The settings that a node needs to join the cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterConfig {
    pub name: String,
    pub endpoint: String,
    /// In base64.
    pub ca_bundle: String,
    pub service_cidr: Option<String>,
    pub dns: Option<String>,
}

impl ClusterConfig {
    pub fn is_ipv6(&self) -> bool {
        self.dns.as_ref().or(self.service_cidr.as_ref()).is_some_and(|address| address.contains(':'))
    }
}

/// The parameters that differ between the nodes of one class.
#[derive(Clone, Copy, Debug)]
pub struct NodeParams<'a> {
    pub labels: &'a Labels,
    pub taints: &'a [Taint],
    pub max_pods: i64,
    /// Whether ephemeral storage goes on the instance's own disks.
    pub local_disks: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the user data is {0} bytes with the settings that join the cluster, and EC2 takes {SIZE_LIMIT}")]
    TooLarge(usize),
    #[error("userData is not valid {format_name}: {cause}")]
    Malformed { format_name: &'static str, cause: String },
    #[error("AL2023 needs the cluster's service CIDR: let the controller call eks:DescribeCluster")]
    NoServiceCidr,
}

impl Error {
    fn malformed(format_name: &'static str, cause: impl ToString) -> Self {
        Self::Malformed { format_name, cause: cause.to_string() }
    }
}

pub fn render_user_data(class: &NodeClass, cluster: &ClusterConfig, node: NodeParams) -> Result<String, Error> {
    let user_data = class.spec.user_data.as_deref().unwrap_or_default();
    let mut kubelet = class.spec.kubelet.clone().unwrap_or_default();
    kubelet.max_pods = Some(node.max_pods.try_into().unwrap_or(i32::MAX));
    let dns = kubelet.cluster_dns.take().filter(|addresses| !addresses.is_empty());
    kubelet.cluster_dns = dns.or_else(|| Some(vec![cluster.dns.clone()?]));
    let params = BootstrapParams { user_data: user_data.trim_start_matches('\u{feff}'), cluster, node, kubelet };
    let data = match class.family {
        Family::Al2023 => linux::render_al2023(&params)?,
        Family::Al2 => linux::render_al2(&params)?,
        Family::Bottlerocket => bottlerocket::render_settings(class, &params)?,
        Family::Windows2019 | Family::Windows2022 | Family::Windows2025 => windows::render_script(&params)?,
        Family::Custom => user_data.into(),
    };
    if data.len() > SIZE_LIMIT { Err(Error::TooLarge(data.len())) } else { Ok(data) }
}

/// The fields that a class sets and that have no effect on its nodes.
pub fn list_unsupported_fields(class: &NodeClass) -> Vec<UnsupportedField> {
    let (spec, family) = (&class.spec, class.family);
    let kubelet = spec.kubelet.clone().unwrap_or_default();
    let takes_one_dns = family == Family::Al2 || family.is_windows();
    let cases = [
        (
            "kubelet.podsPerCore",
            family == Family::Bottlerocket && kubelet.pods_per_core.is_some_and(|pods| pods > 0),
            "Bottlerocket has no such setting; use maxPods",
        ),
        (
            "kubelet.clusterDNS",
            takes_one_dns && kubelet.cluster_dns.is_some_and(|addresses| addresses.len() > 1),
            "this family takes only the first address",
        ),
        (
            "kubelet",
            family == Family::Custom && spec.kubelet.is_some(),
            "with the family Custom it only tells plans a node's size; userData must apply it",
        ),
        (
            "instanceStorePolicy",
            family.is_windows() && spec.instance_store_policy.is_some(),
            "Windows images cannot join local disks",
        ),
    ];
    let fields = cases.into_iter().filter(|case| case.1).map(|(field, _, remedy)| (field.to_owned(), remedy));
    let fields = fields.chain(bottlerocket::list_overridden_settings(class));
    let found = fields.map(|(field, remedy)| UnsupportedField { field, remedy, blocks_readiness: false });
    class.auto_mode.iter().flat_map(|auto_mode| auto_mode.unsupported_fields.clone()).chain(found).collect()
}

/// The input for rendering the user data of any image family.
struct BootstrapParams<'a> {
    user_data: &'a str,
    cluster: &'a ClusterConfig,
    node: NodeParams<'a>,
    /// The class's settings, with the pod limit and the DNS address filled in.
    kubelet: Kubelet,
}

impl BootstrapParams<'_> {
    fn get_first_dns(&self) -> Option<&str> {
        self.kubelet.cluster_dns.as_ref()?.first().map(String::as_str)
    }
}
