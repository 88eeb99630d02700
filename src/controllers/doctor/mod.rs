//! Read-only checks of whether launches will work in an account, for `dovetail doctor` and shadow mode.

mod classes;
mod definitions;
mod launch_test;
mod permissions;
mod queue;
mod quotas;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use kube::{Api, Client};
use serde::Serialize;
use tokio::time::timeout;

pub use self::launch_test::test_launch;
use super::runtime::cluster_info::read_cluster;
use super::runtime::writes::ignore_not_found;
use crate::api::{AutoNodeClass, Ec2NodeClass, NodePool};
use crate::aws::{self, Account, Aws};
use crate::catalog::NodeClass;
use crate::cluster::{self, Object, Snapshot, SourceOfferings};

const KUBERNETES_TIMEOUT: Duration = Duration::from_secs(30);
/// `Aws::connect_account` retries an outage for ever.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Failed,
    /// Launches work, with a limitation.
    Warning,
    /// The check could not be completed.
    Unknown,
    Passed,
}

impl Status {
    pub const ALL: [Self; 4] = [Self::Failed, Self::Warning, Self::Unknown, Self::Passed];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Failed => "failed",
            Self::Warning => "warning",
            Self::Unknown => "unknown",
            Self::Passed => "passed",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Check {
    pub name: &'static str,
    /// What was checked, such as a class or an IAM action.
    pub subject: String,
    #[serde(flatten)]
    pub finding: Finding,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Finding {
    pub status: Status,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Finding {
    fn passed(message: impl ToString) -> Self {
        Self { status: Status::Passed, message: message.to_string(), fix: None }
    }

    fn new(status: Status, message: impl ToString, fix: impl ToString) -> Self {
        Self { status, message: message.to_string(), fix: Some(fix.to_string()) }
    }

    fn into_check(self, name: &'static str, subject: impl ToString) -> Check {
        Check { name, subject: subject.to_string(), finding: self }
    }
}

/// A failed AWS call makes the check's status `Unknown`.
impl From<aws::Error> for Finding {
    fn from(error: aws::Error) -> Self {
        let fix = match error.is_access_denied() {
            true => format!("Allow {} for these credentials, as charts/cloudformation.yaml does.", error.action),
            false => "Run the check again.".into(),
        };
        Self::new(Status::Unknown, error, fix)
    }
}

fn build_check(name: &'static str, subject: impl ToString, outcome: Result<Finding, aws::Error>) -> Check {
    outcome.unwrap_or_else(Finding::from).into_check(name, subject)
}

/// The results of the checks that a launch test needs.
#[derive(Default)]
pub struct Inventory {
    /// The offerings of each pool.
    offerings: Vec<SourceOfferings>,
}

/// Connects to AWS with all writes denied, and runs all checks. Simulates the IAM policies of `role_arn`, or of the
/// caller if it is `None`.
pub async fn run_checks(client: &Client, settings: &aws::Settings, role_arn: Option<&str>) -> (Vec<Check>, Inventory) {
    let open_account = || Account::from_env(None, Arc::new(|| false));
    let connect = async { Aws::connect_account(open_account().await?, settings, None, Duration::ZERO).await };
    let error = match timeout(CONNECT_TIMEOUT, connect).await.context("AWS does not answer").flatten() {
        Ok(aws) => return check_account(client, &aws, role_arn).await,
        Err(error) => format!("{error:#}"),
    };
    let (mut checks, subject) =
        (definitions::check_definitions(client).await, settings.cluster_name.clone().unwrap_or_default());
    match open_account().await {
        Ok(account) => {
            checks.extend(permissions::check_permissions(&account, settings, role_arn, &[]).await);
            let fix = "Check the cluster's name, the region, the permissions and the network route to AWS.";
            checks.push(Finding::new(Status::Failed, error, fix).into_check("cluster", subject));
        }
        Err(_) => checks
            .push(Finding::new(Status::Failed, error, permissions::CREDENTIALS_FIX).into_check("credentials", subject)),
    }
    (checks, Inventory::default())
}

pub async fn check_account(client: &Client, aws: &Aws, role_arn: Option<&str>) -> (Vec<Check>, Inventory) {
    let (mut checks, mut inventory, mut node_roles) =
        (definitions::check_definitions(client).await, Inventory::default(), Vec::new());
    let read =
        async { anyhow::Ok((read_objects(client, aws).await?, read_cluster(client, aws, KUBERNETES_TIMEOUT).await?)) };
    match timeout(KUBERNETES_TIMEOUT, read).await.context("timed out").flatten() {
        Err(error) => {
            let fix = "Use a kubeconfig that may list NodePools and node classes.";
            checks.push(Finding::new(Status::Unknown, format!("{error:#}"), fix).into_check("classes", "all"));
        }
        Ok(((_, classes), _)) if classes.is_empty() => {
            let message = "there is no node class, so images, subnets, the node role and quotas were not checked";
            checks.push(
                Finding::new(Status::Unknown, message, "Apply your NodePools and classes first.")
                    .into_check("classes", "all"),
            );
        }
        Ok(((snapshot, classes), cluster_info)) => {
            for class in classes {
                let report = classes::check_class(client, aws, &cluster_info, &snapshot, class).await;
                checks.extend(report.checks);
                inventory.offerings.extend(report.offerings);
                node_roles.extend(report.node_role);
            }
            checks.extend(quotas::check_quotas(aws, &inventory.offerings).await);
        }
    }
    checks.extend(permissions::check_permissions(&aws.account, &aws.settings, role_arn, &node_roles).await);
    checks.extend(queue::check_queue(aws).await);
    (checks, inventory)
}

/// Returns a snapshot that contains only the pools, and the classes that Dovetail manages.
async fn read_objects(client: &Client, aws: &Aws) -> anyhow::Result<(Snapshot, Vec<NodeClass>)> {
    let settings = cluster::Settings { sizing: aws.settings.to_sizing_options(), ..Default::default() };
    let mut snapshot = Snapshot::new(aws.catalog(), settings);
    for pool in Api::<NodePool>::all(client.clone()).list(&Default::default()).await? {
        // The pool's own conditions report why it is invalid.
        snapshot.apply_object(Object::NodePool(pool.into())).ok();
    }
    let listed = Api::<Ec2NodeClass>::all(client.clone()).list(&Default::default()).await?;
    let mut classes = Vec::from_iter(listed.iter().map(NodeClass::from));
    if aws.serves_auto_mode() {
        let listed = ignore_not_found(
            Api::<AutoNodeClass>::all(client.clone()).list(&Default::default()).await.map_err(Into::into),
        )?;
        classes.extend(listed.iter().flatten().map(NodeClass::from));
    }
    Ok((snapshot, classes))
}
