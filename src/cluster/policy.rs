//! Cluster-wide policy. It is stored as annotations on one namespace: every cluster has that, no GitOps tool owns the
//! annotations, and `dovetail plan` reads them as the controller does.

use std::collections::BTreeSet;
use std::num::NonZeroU32;

use super::Commitment;
use crate::api::{Labels, Resources};
use crate::catalog::Catalog;

pub const POLICY_NAMESPACE: &str = "kube-system";
pub const PAUSED: &str = "dovetail.sh/paused";
const RETIRE_GROUPS: &str = "dovetail.sh/retire-groups";
const LIMITS: &str = "dovetail.sh/limits";
const COMMITMENTS: &str = "dovetail.sh/commitments";
const PODS_PER_NODE: &str = "dovetail.sh/pods-per-node";

/// The resource name under which limits count nodes.
pub const NODES: &str = "nodes";
/// The resource name under which limits count cost, in microdollars per hour.
pub const DOLLARS: &str = "dollars";

pub fn to_microdollars(dollars: f64) -> i64 {
    (dollars * 1e6).round() as i64
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Policy {
    /// Who paused all voluntary disruption, and why.
    pub pause_reason: Option<String>,
    /// The node groups whose pods are being migrated to pools.
    pub retiring_groups: BTreeSet<String>,
    /// By resource, across all pools and node groups.
    pub limits: Vec<(String, i64)>,
    pub commitments: Vec<Commitment>,
    /// The maximum number of pods per node, excluding DaemonSet pods.
    pub pods_per_node: Option<NonZeroU32>,
    /// Set if a limit cannot be parsed, in which case nothing is launched.
    pub launch_error: Option<String>,
    /// Whether savings cannot be computed, because the commitments or the pods per node cannot be parsed.
    pub has_savings_error: bool,
}

impl Policy {
    /// An annotation that cannot be parsed disables what it would have restricted. The error names the first such
    /// annotation.
    pub(super) fn parse_annotations(&mut self, annotations: &Labels, catalog: &Catalog) -> Result<(), String> {
        let text = |key: &str| annotations.get(key).map_or("", |text| text.trim());
        *self = Self { pause_reason: annotations.get(PAUSED).cloned(), ..Self::default() };
        self.retiring_groups = split_entries(text(RETIRE_GROUPS)).map(Into::into).collect();
        let parse_commitment = |entry: &str| match entry.parse::<Commitment>()? {
            parsed if parsed.is_unmatched(catalog) => {
                Err(format!("{entry:?} names no instance type that is sold here"))
            }
            parsed => Ok(parsed),
        };
        let commitments =
            split_entries(text(COMMITMENTS)).map(parse_commitment).collect::<Result<Vec<_>, _>>().map(|mut all| {
                all.sort_by(|a, b| a.partial_cmp(b).unwrap_or(std::cmp::Ordering::Equal));
                self.commitments = all;
            });
        let max_pods = Some(text(PODS_PER_NODE)).filter(|text| !text.is_empty());
        let max_pods =
            max_pods.map(|text| text.parse().map_err(|_| format!("{text:?} is not a number from 1 up"))).transpose();
        let results = [
            (
                LIMITS,
                split_entries(text(LIMITS)).map(parse_limit).collect::<Result<_, _>>().map(|all| self.limits = all),
            ),
            (COMMITMENTS, commitments),
            (PODS_PER_NODE, max_pods.map(|max| self.pods_per_node = max)),
        ];
        let errors = results.map(|(key, result)| result.err().map(|cause| format!("in {key}, {cause}")));
        let [limits_error, commitments_error, pods_error] = &errors;
        self.launch_error = limits_error.clone().or(pods_error.clone());
        self.has_savings_error = commitments_error.is_some() || pods_error.is_some();
        errors.into_iter().flatten().next().map_or(Ok(()), Err)
    }
}

fn split_entries(list: &str) -> impl Iterator<Item = &str> {
    list.split([',', '\n']).map(str::trim).filter(|entry| !entry.is_empty())
}

fn parse_limit(entry: &str) -> Result<(String, i64), String> {
    let (name, amount) = entry.split_once('=').map(|(name, amount)| (name.trim(), amount.trim())).unwrap_or_default();
    let amount = match name {
        DOLLARS => parse_dollars(amount).map(to_microdollars),
        NODES | Resources::CPU | Resources::MEMORY => Resources::parse_amount(name, amount).ok(),
        _ => Resources::parse_amount(name, amount).ok().filter(|_| name.contains('/')),
    };
    let amount = amount.filter(|amount| *amount >= 0);
    Ok((name.into(), amount.ok_or(format!("{entry:?} is not a limit, such as cpu=1000, nodes=50 or dollars=12.5"))?))
}

pub(super) fn parse_dollars(text: &str) -> Option<f64> {
    text.trim_start_matches('$').parse().ok().filter(|sum| (0.0..1e6).contains(sum))
}
