//! Checks the credentials, and runs IAM's policy simulator on each action that the controller needs.

use std::collections::BTreeSet;

use super::{Check, Finding, Status};
use crate::api::labels;
use crate::aws::{Account, Error, Permission, Settings};

pub(super) const CREDENTIALS_FIX: &str = "For Pod Identity, install the add-on eks-pod-identity-agent and associate \
    the role with the ServiceAccount. For IRSA, annotate the ServiceAccount with eks.amazonaws.com/role-arn. Then \
    restart the pod.";

const EC2_READ_ACTIONS: [&str; 11] = [
    "ec2:DescribeCapacityReservations",
    "ec2:DescribeImages",
    "ec2:DescribeInstances",
    "ec2:DescribeInstanceStatus",
    "ec2:DescribeInstanceTypeOfferings",
    "ec2:DescribeInstanceTypes",
    "ec2:DescribeLaunchTemplates",
    "ec2:DescribePlacementGroups",
    "ec2:DescribeSecurityGroups",
    "ec2:DescribeSpotPriceHistory",
    "ec2:DescribeSubnets",
];
/// The controller can launch nodes without these actions.
const OPTIONAL_ACTIONS: [&str; 5] = [
    "ec2:DescribeCapacityReservations",
    "ec2:DescribePlacementGroups",
    "ec2:DescribeSpotPriceHistory",
    "iam:ListInstanceProfiles",
    "pricing:GetProducts",
];

/// The role of a class's nodes.
pub(super) struct NodeRole {
    pub arn: String,
    /// Whether Dovetail creates the instance profile.
    pub needs_profile: bool,
}

pub(super) async fn check_permissions(
    account: &Account,
    settings: &Settings,
    role_arn: Option<&str>,
    node_roles: &[NodeRole],
) -> Vec<Check> {
    let caller_arn = match account.get_caller_arn().await {
        Ok(arn) => arn,
        Err(error) => {
            let finding =
                if error.is_transient() { error.into() } else { Finding::new(Status::Failed, error, CREDENTIALS_FIX) };
            return vec![finding.into_check("credentials", &account.region)];
        }
    };
    let mut checks = vec![Finding::passed(&caller_arn).into_check("credentials", &account.region)];
    let principal_arn = match role_arn {
        Some(arn) => arn.into(),
        None => resolve_principal(account, &caller_arn).await,
    };
    let permissions = list_permissions(&principal_arn, &account.region, settings, node_roles);
    match list_denied_permissions(account, &principal_arn, &permissions).await {
        Err(error) => checks.push(Finding::from(error).into_check("permission", "all")),
        Ok(denied) if denied.is_empty() => {
            let message = format!("{principal_arn} has the {} permissions that the controller uses", permissions.len());
            checks.push(Finding::passed(message).into_check("permission", "all"));
        }
        Ok(denied) => checks.extend(denied.into_iter().map(|Permission { action, resource, .. }| {
            let status = if OPTIONAL_ACTIONS.contains(action) { Status::Warning } else { Status::Failed };
            let fix = format!(
                "Allow {action}, as charts/cloudformation.yaml does, also in any permissions boundary and service \
                 control policy."
            );
            Finding::new(status, format!("{principal_arn} is denied it on {resource}"), fix)
                .into_check("permission", action)
        })),
    }
    checks
}

async fn list_denied_permissions<'a>(
    account: &Account,
    principal_arn: &str,
    permissions: &'a [Permission],
) -> Result<Vec<&'a Permission>, Error> {
    let mut denied = Vec::new();
    for permission in permissions {
        if !account.has_permission(principal_arn, permission).await? {
            denied.push(permission);
        }
    }
    Ok(denied)
}

/// Returns the role behind a session. A session's ARN lacks the role's path, which only IAM knows.
async fn resolve_principal(account: &Account, caller_arn: &str) -> String {
    let Some((prefix, session)) = caller_arn.split_once(":assumed-role/") else { return caller_arn.into() };
    let role_name = session.split('/').next().unwrap_or_default();
    let without_path = || format!("{}:role/{role_name}", prefix.replace(":sts:", ":iam:"));
    account.get_role_arn(role_name).await.ok().flatten().unwrap_or_else(without_path)
}

fn list_permissions(
    principal_arn: &str,
    region: &str,
    settings: &Settings,
    node_roles: &[NodeRole],
) -> Vec<Permission> {
    let get_part = |index| principal_arn.split(':').nth(index).unwrap_or_default();
    let (partition, account, cluster) =
        (get_part(1), get_part(4), settings.cluster_name.as_deref().unwrap_or_default());
    let build_arn = |service: &str, resource: &str| format!("arn:{partition}:{service}:{region}:{account}:{resource}");
    let ec2_arn = |resource_type: &str| build_arn("ec2", &format!("{resource_type}/example"));
    let ownership_tag = format!("kubernetes.io/cluster/{cluster}");
    let tags = [
        (ownership_tag.as_str(), "owned"),
        ("eks:eks-cluster-name", cluster),
        (labels::NODE_POOL, "example"),
        (labels::EC2_NODE_CLASS, "example"),
        (labels::REGION, region),
    ];
    let with_prefix = |prefix: &str| Vec::from(tags.map(|(key, value)| (format!("{prefix}/{key}"), value.to_owned())));
    let entry = |key: &str, value: &str| vec![(key.to_owned(), value.to_owned())];
    let (resource_tags, request_tags) = (with_prefix("aws:ResourceTag"), with_prefix("aws:RequestTag"));

    let mut permissions = Vec::new();
    let mut add = |actions: &[&'static str], resource: String, context: &[(String, String)]| {
        let context = [context, &entry("aws:RequestedRegion", region)].concat();
        permissions.extend(actions.iter().map(|action| Permission {
            action,
            resource: resource.clone(),
            context: context.clone(),
        }));
    };
    add(&EC2_READ_ACTIONS, "*".into(), &[]);
    add(&["eks:DescribeCluster"], build_arn("eks", &format!("cluster/{cluster}")), &[]);
    add(&["ssm:GetParameter"], format!("arn:{partition}:ssm:{region}::parameter/aws/service/eks/example"), &[]);
    add(&["ec2:CreateLaunchTemplate"], ec2_arn("launch-template"), &request_tags);
    add(&["ec2:DeleteLaunchTemplate"], ec2_arn("launch-template"), &resource_tags);
    add(&["ec2:CreateFleet"], ec2_arn("fleet"), &request_tags);
    add(&["ec2:RunInstances"], ec2_arn("instance"), &request_tags);
    add(
        &["ec2:CreateTags"],
        ec2_arn("instance"),
        &[request_tags.clone(), entry("ec2:CreateAction", "CreateFleet")].concat(),
    );
    add(&["ec2:TerminateInstances"], ec2_arn("instance"), &resource_tags);
    if !settings.isolated_vpc {
        add(&["pricing:GetProducts", "iam:ListInstanceProfiles"], "*".into(), &[]);
    }
    if let Some(queue) = settings.interruption_queue.as_deref().filter(|queue| !queue.is_empty()) {
        add(&["sqs:GetQueueUrl", "sqs:ReceiveMessage", "sqs:DeleteMessage"], build_arn("sqs", queue), &[]);
    }
    if settings.enable_zonal_shift {
        let cluster_arn = build_arn("eks", &format!("cluster/{cluster}"));
        add(
            &["arc-zonal-shift:GetManagedResource"],
            "*".into(),
            &entry("arc-zonal-shift:ResourceIdentifier", &cluster_arn),
        );
    }
    for arn in BTreeSet::from_iter(node_roles.iter().map(|role| role.arn.clone())) {
        let service = if partition == "aws-cn" { "ec2.amazonaws.com.cn" } else { "ec2.amazonaws.com" };
        add(&["iam:PassRole"], arn, &entry("iam:PassedToService", service));
    }
    if node_roles.iter().any(|role| role.needs_profile) {
        let profile_arn =
            format!("arn:{partition}:iam::{account}:instance-profile/karpenter/{region}/{cluster}/example");
        let actions = [
            "iam:GetInstanceProfile",
            "iam:CreateInstanceProfile",
            "iam:TagInstanceProfile",
            "iam:AddRoleToInstanceProfile",
            "iam:RemoveRoleFromInstanceProfile",
            "iam:DeleteInstanceProfile",
        ];
        add(&actions, profile_arn, &[resource_tags, request_tags].concat());
    }
    permissions
}
