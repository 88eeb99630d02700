//! Checks one node class: what its selectors find, whether its nodes may join, and whether EC2 would launch one.

use std::sync::Arc;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use tokio::time::timeout;

use super::permissions::NodeRole;
use super::{Check, Finding, KUBERNETES_TIMEOUT, Status, build_check};
use crate::aws::{Aws, Error, ImageError};
use crate::catalog::NodeClass;
use crate::cluster::{Snapshot, SourceOfferings};
use crate::controllers::actions::fleet_request;
use crate::controllers::node_class::resolve::{ResolveError, classify_dry_run_error};
use crate::controllers::runtime::cluster_info::ClusterInfo;

/// The addresses that the VPC CNI allocates for a small node: two interfaces of ten.
const MIN_FREE_ADDRESSES: i64 = 20;

pub(super) struct ClassReport {
    pub checks: Vec<Check>,
    /// Empty if a selector found nothing.
    pub offerings: Vec<SourceOfferings>,
    pub node_role: Option<NodeRole>,
}

pub(super) async fn check_class(
    client: &Client,
    aws: &Aws,
    cluster_info: &ClusterInfo,
    snapshot: &Snapshot,
    mut class: NodeClass,
) -> ClassReport {
    let name = class.name.clone();
    (class.status.subnets, class.status.security_groups, class.status.amis) = Default::default();
    let mut checks = vec![
        build_check("subnets", &name, resolve_subnets(aws, &mut class).await),
        build_check("security-groups", &name, resolve_security_groups(aws, &mut class).await),
        build_check("images", &name, resolve_images(aws, cluster_info, &mut class).await),
    ];
    let role_arn = match (&class.spec.role, &class.spec.instance_profile) {
        (Some(role), _) => aws.account.get_role_arn(role.rsplit('/').next().unwrap_or(role)).await,
        (None, profile) => aws.get_profile_role_arn(profile.as_deref().unwrap_or_default()).await,
    };
    let access = match &role_arn {
        Ok(Some(arn)) => check_access_entry(client, aws, &class, arn).await,
        Ok(None) => Ok(Finding::new(
            Status::Failed,
            "its role or instance profile does not exist",
            "Correct role or instanceProfile in the class.",
        )),
        Err(error) => Err(error.clone()),
    };
    checks.push(build_check("access-entry", &name, access));
    let node_role = role_arn.ok().flatten().map(|arn| NodeRole { arn, needs_profile: class.spec.role.is_some() });

    let (status, mut sources) = (&class.status, Vec::new());
    let launch = if status.subnets.is_empty() || status.security_groups.is_empty() || status.amis.is_empty() {
        Finding::new(Status::Unknown, "a dry run needs subnets, security groups and images", "Fix those checks first.")
    } else {
        sources = snapshot.list_class_offerings(&Arc::new(class));
        check_launch(aws, cluster_info, &sources).await
    };
    checks.push(launch.into_check("launch", name));
    ClassReport { checks, offerings: sources, node_role }
}

fn report_no_match(field: &str) -> Finding {
    Finding::new(
        Status::Failed,
        format!("{field} match nothing in this account and region"),
        format!("Correct {field}, or tag the resources."),
    )
}

async fn resolve_subnets(aws: &Aws, class: &mut NodeClass) -> Result<Finding, Error> {
    let found = aws.list_subnets(&class.spec.subnet_selector_terms).await?;
    class.status.subnets = found.iter().map(|(subnet, _)| subnet.clone()).collect();
    let required = if aws.cluster.is_ipv6() { 1 } else { MIN_FREE_ADDRESSES };
    let full = Vec::from_iter(
        found.iter().filter(|(_, free)| *free < required).map(|(subnet, free)| format!("{} ({free})", subnet.id)),
    );
    let status = match full.len() {
        _ if found.is_empty() => return Ok(report_no_match("subnetSelectorTerms")),
        0 => return Ok(Finding::passed(format!("{} free addresses", found.iter().map(|(_, free)| free).sum::<i64>()))),
        full_count if full_count < found.len() => Status::Warning,
        _ => Status::Failed,
    };
    Ok(Finding::new(
        status,
        format!("too few free addresses in {}", full.join(", ")),
        "Select further subnets, or free addresses.",
    ))
}

async fn resolve_security_groups(aws: &Aws, class: &mut NodeClass) -> Result<Finding, Error> {
    class.status.security_groups = aws.list_security_groups(&class.spec.security_group_selector_terms).await?;
    let ids = Vec::from_iter(class.status.security_groups.iter().map(|group| group.id.as_str()));
    Ok(if ids.is_empty() { report_no_match("securityGroupSelectorTerms") } else { Finding::passed(ids.join(", ")) })
}

async fn resolve_images(aws: &Aws, cluster_info: &ClusterInfo, class: &mut NodeClass) -> Result<Finding, Error> {
    class.status.amis = match aws.resolve_images(class, &cluster_info.version).await {
        Ok(images) => images,
        Err(ImageError::Aws(error)) if !error.is_not_found() => return Err(error),
        Err(error) => {
            return Ok(Finding::new(Status::Failed, error, "Correct amiSelectorTerms, or the account's Allowed AMIs."));
        }
    };
    Ok(match class.status.amis.len() {
        0 => report_no_match("amiSelectorTerms"),
        count => Finding::passed(format!("{count} found for Kubernetes {}", cluster_info.version)),
    })
}

async fn check_access_entry(client: &Client, aws: &Aws, class: &NodeClass, role_arn: &str) -> Result<Finding, Error> {
    let (mode, cluster) = (aws.get_authentication_mode().await?, &aws.cluster.name);
    let expected = if class.family.is_windows() { "EC2_WINDOWS" } else { "EC2_LINUX" };
    let create =
        format!("`aws eks create-access-entry --cluster-name {cluster} --principal-arn {role_arn} --type {expected}`");
    let actual = if mode.starts_with("API") { aws.get_access_entry_type(role_arn).await? } else { None };
    match actual {
        // A Windows entry has the groups of a Linux one too.
        Some(actual) if [expected, "EC2_WINDOWS"].contains(&actual.as_str()) => {
            return Ok(Finding::passed(format!("{role_arn} has an {actual} entry")));
        }
        Some(actual) => {
            let fix = format!("Use another role, or delete the entry and run {create}.");
            return Ok(Finding::new(
                Status::Failed,
                format!("{role_arn} has an entry of type {actual}, not {expected}"),
                fix,
            ));
        }
        None if mode == "API" => {
            return Ok(Finding::new(
                Status::Failed,
                format!("{role_arn} has no access entry"),
                format!("Run {create}."),
            ));
        }
        None => {}
    }
    let config_maps = Api::<ConfigMap>::namespaced(client.clone(), "kube-system");
    let Ok(Ok(aws_auth)) = timeout(KUBERNETES_TIMEOUT, config_maps.get_opt("aws-auth")).await else {
        let message = format!("{role_arn} has no access entry, and the ConfigMap aws-auth cannot be read");
        return Ok(Finding::new(Status::Unknown, message, "Use a kubeconfig that may read kube-system/aws-auth."));
    };
    let rows =
        aws_auth.and_then(|map| serde_saphyr::from_str::<Vec<serde_json::Value>>(map.data?.get("mapRoles")?).ok());
    // aws-auth names a role without its path.
    let role_suffix = format!("/{}", role_arn.rsplit('/').next().unwrap_or_default());
    let maps_nodes = |row: &serde_json::Value| {
        row["rolearn"].as_str().is_some_and(|arn| arn.ends_with(&role_suffix))
            && row["groups"].as_array().is_some_and(|groups| groups.iter().any(|group| group == "system:nodes"))
    };
    Ok(match rows.iter().flatten().any(maps_nodes) {
        true => Finding::passed(format!("aws-auth maps {role_arn}")),
        false => {
            let fix = format!("Map it to system:bootstrappers and system:nodes in aws-auth, or run {create}.");
            Finding::new(Status::Failed, format!("{role_arn} has no access entry and no row in aws-auth"), fix)
        }
    })
}

/// Passes if EC2 would launch a node of each pool.
async fn check_launch(aws: &Aws, cluster_info: &ClusterInfo, sources: &[SourceOfferings]) -> Finding {
    for offerings in sources {
        let (claim, choices) = fleet_request::build_sample_launch(offerings);
        if choices.is_empty() {
            return Finding::new(Status::Failed, "no instance type suits the class", "Check its images and settings.");
        }
        let outcome = match fleet_request::build_fleet(aws, true, cluster_info, &claim, &offerings.class, &choices) {
            Ok(fleet) => {
                aws.dry_run_read_only(&fleet).await.or_else(|error| classify_dry_run_error(&offerings.class, error))
            }
            Err(cause) => Err(ResolveError::Invalid(cause)),
        };
        match outcome {
            Ok(()) => {}
            Err(ResolveError::LookupFailed(message)) => {
                return Finding::new(Status::Unknown, message, "Run the check again.");
            }
            Err(ResolveError::Invalid(cause)) => {
                let message = format!("a dry run of {} failed: {}", choices[0].instance_type.name, cause.reason);
                return Finding::new(Status::Failed, message, cause.message);
            }
        }
    }
    Finding::passed("EC2 accepts a dry run")
}
