//! The reasons why a pod may not run on a node or source, and their messages.

use std::fmt;

use super::Name;
use super::constraints::HostPort;
use super::selector::Selector;
use crate::api::{Requirement, Resources, Taint};

#[derive(Clone, Debug, PartialEq)]
pub enum PredicateFailure {
    // Failures of the pod itself.
    VolumeClaim {
        claim: Name,
        problem: PvcProblem,
    },
    ResourceClaims,
    TooManyTerms,
    InvalidShare {
        key: &'static str,
    },
    Delayed {
        until: jiff::Timestamp,
    },
    // Failures on an existing or planned node.
    NodeRemoved,
    Taint(Box<Taint>),
    Label {
        required: Option<Requirement>,
        found: Option<String>,
        by_volume: bool,
    },
    InsufficientResource {
        resource: String,
        required: i64,
        free: i64,
    },
    Port {
        port: HostPort,
        used_by: String,
    },
    AttachmentLimit {
        driver: Name,
        limit: i64,
    },
    MissingTopologyKey {
        key: String,
    },
    Spread {
        key: String,
        skew: u32,
        max_skew: u32,
    },
    Affinity {
        key: String,
        selector: Selector,
    },
    AntiAffinity {
        key: String,
        selector: Selector,
    },
    ExistingPodAntiAffinity {
        key: String,
    },
    // Failures on a NodePool or a node group.
    SourceUnavailable(String),
    NoMatchingType {
        required: Option<Requirement>,
        origin: RequirementOrigin,
    },
    TooLarge {
        resource: String,
        required: i64,
        largest: String,
        available: i64,
    },
    NoCapacity,
    LaunchBackoff {
        until: jiff::Timestamp,
    },
    PoolLimit {
        resource: String,
        limit: i64,
        remaining: i64,
    },
    ClusterLimit {
        resource: String,
        limit: i64,
        remaining: i64,
    },
    NodeGroupFull {
        max: i64,
    },
    /// Only some of the node group's offerings meet `required`.
    UncertainOffering {
        required: Option<Requirement>,
    },
    Expendable,
    ReservationFull {
        id: String,
    },
    CommitmentExhausted,
    SpotPoolLimit {
        max_pods: u32,
    },
    MinValues {
        key: String,
        required: usize,
        available: usize,
    },
}

/// The object that a requirement comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequirementOrigin {
    Pool,
    Pod,
    Volume,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PvcProblem {
    Missing,
    Deleting,
    Lost,
    NotBoundYet,
    VolumeMissing,
    NoClass,
    InUse,
}

impl PredicateFailure {
    /// Whether raising a limit would be enough.
    pub fn is_limit(&self) -> bool {
        matches!(self, Self::PoolLimit { .. } | Self::ClusterLimit { .. } | Self::NodeGroupFull { .. })
    }
}

impl fmt::Display for PredicateFailure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let format_requirement =
            |required: &Option<Requirement>| required.as_ref().map_or("an empty term".into(), |r| r.to_string());
        match self {
            Self::VolumeClaim { claim, problem } => write!(f, "its PersistentVolumeClaim {claim} {problem}"),
            Self::ResourceClaims => write!(f, "it has resource claims, for which Dovetail launches no nodes"),
            Self::TooManyTerms => {
                write!(
                    f,
                    "its selectors, affinities and spreads have over {} terms",
                    super::SchedulingConstraints::MAX_TERMS
                )
            }
            Self::NodeRemoved => write!(f, "the node is gone or going"),
            Self::Taint(taint) => {
                let value = taint.value.as_deref().filter(|value| !value.is_empty()).map(|value| format!("={value}"));
                write!(f, "does not tolerate the taint {}{}:{}", taint.key, value.unwrap_or_default(), taint.effect)
            }
            Self::Label { required, found, by_volume } => {
                write!(f, "{}needs {}; ", if *by_volume { "its volume " } else { "" }, format_requirement(required))?;
                write!(f, "the node has {}", found.as_deref().unwrap_or("no such label"))
            }
            Self::InsufficientResource { resource, required: needs, free } => {
                write!(
                    f,
                    "needs {}; the node has {} free",
                    format_resource_amount(resource, *needs),
                    format_quantity(resource, *free)
                )
            }
            Self::Port { port, used_by } => {
                write!(f, "host port {}/{} is taken by {used_by}", port.port, port.protocol)
            }
            Self::AttachmentLimit { driver, limit } => {
                write!(f, "the node can attach only {limit} volumes of {driver}")
            }
            Self::MissingTopologyKey { key } => write!(f, "the node lacks the topology label {key}"),
            Self::Spread { key, skew, max_skew } => {
                write!(f, "its spread over {key} would have a skew of {skew}, above maxSkew {max_skew}")
            }
            Self::Affinity { key, selector } => write!(f, "must share its {key} with a pod that has {selector}"),
            Self::AntiAffinity { key, selector } => write!(f, "may not share its {key} with a pod that has {selector}"),
            Self::ExistingPodAntiAffinity { key } => {
                write!(f, "the anti-affinity of a pod with the same {key} keeps it away")
            }
            Self::SourceUnavailable(reason) => write!(f, "{reason}"),
            Self::NoMatchingType { required: None, origin: RequirementOrigin::Pool } => {
                write!(f, "its node class suits none of its instance types, or has no subnet where they are offered")
            }
            Self::NoMatchingType { required, origin } => match origin {
                RequirementOrigin::Pool => {
                    write!(f, "its requirement {} leaves no instance type", format_requirement(required))
                }
                RequirementOrigin::Pod => {
                    write!(f, "needs {}, which the pool does not offer", format_requirement(required))
                }
                RequirementOrigin::Volume => {
                    write!(f, "its volume needs {}, which the pool does not offer", format_requirement(required))
                }
            },
            Self::TooLarge { resource, required: needs, largest, available } => {
                write!(f, "needs {}; the largest type allowed, {largest}, ", format_resource_amount(resource, *needs))?;
                write!(f, "has {} after DaemonSets", format_quantity(resource, *available))
            }
            Self::NoCapacity => write!(f, "EC2 has no capacity just now for any type that would hold it"),
            Self::LaunchBackoff { until } => {
                write!(f, "its last launches did not get this workload running, so the next waits until {until:.0}")
            }
            Self::PoolLimit { resource, limit, remaining } => {
                write!(f, "a node for it would pass the pool's limit of {}", format_resource_amount(resource, *limit))?;
                write!(f, " ({} left)", format_quantity(resource, *remaining))
            }
            Self::ClusterLimit { resource, limit, remaining } => {
                write!(
                    f,
                    "a node for it would pass the cluster's limit of {}",
                    format_resource_amount(resource, *limit)
                )?;
                write!(f, " ({} left)", format_quantity(resource, *remaining))
            }
            Self::NodeGroupFull { max } => write!(f, "it is at its maximum size of {max}"),
            Self::UncertainOffering { required } => {
                write!(f, "needs {}, and AWS may launch another type or in another zone", format_requirement(required))
            }
            Self::Expendable => write!(f, "its priority is below --expendable-pods-priority-cutoff"),
            Self::Delayed { until } => write!(f, "its scale-up delay lasts until {until:.0}"),
            Self::CommitmentExhausted => write!(f, "the commitment is used up"),
            Self::SpotPoolLimit { max_pods } => {
                write!(f, "its workload may have only {max_pods} pods on one spot type in one zone")
            }
            Self::InvalidShare { key } => write!(f, "its annotation {key} is not a percentage, such as 30%"),
            Self::ReservationFull { id } => write!(f, "the capacity reservation {id} is full"),
            Self::MinValues { key, required: needs, available } => {
                write!(f, "minValues asks for {needs} values of {key}; the types that would hold it have {available}")
            }
        }
    }
}

fn format_resource_amount(resource: &str, amount: i64) -> String {
    match resource {
        Resources::PODS | super::NODES => format!("{amount} {resource}"),
        super::DOLLARS => format!("{} an hour", format_quantity(resource, amount)),
        _ => format!("{} of {resource}", format_quantity(resource, amount)),
    }
}

/// Byte amounts are rounded down to three significant figures, so that a message never overstates what is available.
fn format_quantity(resource: &str, amount: i64) -> String {
    let amount = amount.max(0);
    if resource == super::DOLLARS {
        return format!("${:.2}", (amount / 10_000) as f64 / 100.0);
    }
    if resource != Resources::MEMORY && resource != Resources::STORAGE {
        return Resources::format_amount(resource, amount);
    }
    let tenths_of_gib = (amount * 10) >> 30;
    if amount >= 10 << 30 {
        format!("{}Gi", tenths_of_gib as f64 / 10.0)
    } else {
        Resources::format_amount(resource, amount >> 20 << 20)
    }
}

impl fmt::Display for PvcProblem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Missing => "does not exist",
            Self::Deleting => "is being deleted",
            Self::Lost => "has lost its volume",
            Self::NotBoundYet => "is not bound yet, and does not wait for a node",
            Self::VolumeMissing => "names a PersistentVolume that is missing or being deleted",
            Self::NoClass => "is not bound, and has no StorageClass that exists",
            Self::InUse => "is ReadWriteOncePod, and another pod uses it",
        })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            None => write!(f, "labels that an absent selector selects, which is none"),
            Some(all) if all.is_empty() => write!(f, "any labels"),
            Some(all) => write!(f, "{}", all.iter().map(Requirement::to_string).collect::<Vec<_>>().join(" and ")),
        }
    }
}
