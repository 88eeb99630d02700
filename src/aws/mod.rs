//! The only user of the AWS SDK. Every call outside `inspect` stays within Karpenter's published IAM policy or, for
//! node groups, Cluster Autoscaler's.

mod batch;
mod calls;
mod dry_run;
mod fleet;
mod groups;
mod health;
mod http;
mod images;
mod inspect;
mod instance_types;
mod instances;
mod interruption;
mod network;
mod prices;
mod profiles;
mod queue;
mod settings;
mod templates;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use aws_config::SdkConfig;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_sdk_ec2::config::ProvideCredentials;
use aws_sdk_ec2::types::Filter;
use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use tracing::{info, warn};

use self::batch::Batcher;
use self::calls::ApiCaller;
pub use self::calls::{Error, WriteCheck};
pub use self::fleet::{FleetCandidate, FleetError, FleetParams, FleetResult, PreparedFleet};
pub use self::groups::GroupSelector;
pub use self::health::HealthIssue;
pub use self::images::ImageError;
pub use self::inspect::Permission;
pub use self::instances::Instance;
pub use self::interruption::{InterruptionEvent, InterruptionKind};
pub use self::queue::QueueMessage;
pub use self::settings::Settings;
use crate::api::Labels;
use crate::bootstrap::ClusterConfig;
use crate::catalog::Catalog;

/// Must exceed the wait time of an SQS long poll.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

const CLUSTER_TAG: &str = "eks:eks-cluster-name";

pub struct Aws {
    pub settings: Settings,
    pub account: Account,
    ssm: aws_sdk_ssm::Client,
    sqs: aws_sdk_sqs::Client,

    zonal_shift: aws_sdk_arczonalshift::Client,
    /// `dns` is unset, because the DNS address comes from Kubernetes.
    pub cluster: ClusterConfig,
    cluster_arn: Option<String>,
    serves_auto_mode: bool,
    catalog: Mutex<Arc<Catalog>>,
    shifted_zones: Mutex<Vec<String>>,
    templates: templates::TemplateCache,
    lookup_batcher: Batcher<Option<Instance>>,
    termination_batcher: Batcher<()>,
    /// The time since which each expected instance has been missing from EC2's responses.
    missing_since: Mutex<HashMap<String, Instant>>,
    /// How long an instance must be missing before it is considered terminated.
    visibility_timeout: Duration,
}

/// The AWS clients and calls that do not depend on a cluster.
pub struct Account {
    pub region: String,
    config: SdkConfig,
    caller: ApiCaller,
    ec2: aws_sdk_ec2::Client,
    eks: aws_sdk_eks::Client,
    iam: aws_sdk_iam::Client,
    scaling: aws_sdk_autoscaling::Client,
    prices_failed: AtomicBool,
    groups: groups::GroupCache,
}

impl Account {
    /// Resolves the region and credentials with the SDK's default provider chain. The error names whichever is missing.
    pub async fn from_env(region: Option<String>, may_write: WriteCheck) -> anyhow::Result<Self> {
        // `ApiCaller` does the retries, so that each attempt is rate-limited and checked by the write guard.
        let mut loader = aws_config::from_env()
            .retry_config(RetryConfig::disabled())
            .timeout_config(TimeoutConfig::builder().operation_timeout(CALL_TIMEOUT).build());
        if let Some(region) = region {
            loader = loader.region(aws_config::Region::new(region));
        }
        if let Some(client) = http::build_client()? {
            loader = loader.http_client(client);
        }
        let config = loader.load().await;
        let credentials = async { config.credentials_provider()?.provide_credentials().await.err() }.await;
        let no_credentials = "no AWS credentials: set up Pod Identity or IRSA, or set AWS_PROFILE or AWS_ACCESS_KEY_ID";
        let region = match (config.region(), credentials) {
            (Some(region), None) => region.to_string(),
            (None, None) => bail!("no AWS region: set AWS_REGION"),
            (None, Some(_)) => bail!("no AWS region: set AWS_REGION; and {no_credentials}"),
            (Some(_), Some(cause)) => return Err(cause).context(no_credentials),
        };
        Ok(Self {
            region,
            caller: ApiCaller::new(may_write),
            ec2: aws_sdk_ec2::Client::new(&config),
            eks: aws_sdk_eks::Client::new(&config),
            scaling: aws_sdk_autoscaling::Client::new(&config),
            iam: aws_sdk_iam::Client::new(&config),
            prices_failed: AtomicBool::new(false),
            groups: Default::default(),
            config,
        })
    }
}

impl Aws {
    /// Retries transient errors indefinitely, and fails on any error that an operator has to fix.
    pub async fn connect(
        settings: &Settings,
        kube_ca: Option<Vec<u8>>,
        may_write: WriteCheck,
        visibility_timeout: Duration,
    ) -> anyhow::Result<Self> {
        Self::connect_account(Account::from_env(None, may_write).await?, settings, kube_ca, visibility_timeout).await
    }

    pub async fn connect_account(
        account: Account,
        settings: &Settings,
        kube_ca: Option<Vec<u8>>,
        visibility_timeout: Duration,
    ) -> anyhow::Result<Self> {
        let Some(name) = settings.cluster_name.clone().filter(|name| !name.is_empty()) else {
            let catalog = retry_transient(|| account.fetch_group_catalog(settings.isolated_vpc)).await;
            return Ok(Self::new(
                settings,
                account,
                catalog.context("cannot list EC2's instance types")?,
                visibility_timeout,
            ));
        };
        let builtin = Catalog::from_builtin_for_region(&account.region);
        let describe =
            || account.caller.call_api("DescribeCluster", || account.eks.describe_cluster().name(&name).send());
        let non_empty = |value: &Option<String>| value.clone().filter(|value| !value.is_empty());
        let endpoint = non_empty(&settings.cluster_endpoint);
        let (catalog, described) =
            tokio::join!(retry_transient(|| account.fetch_catalog(&builtin, settings.isolated_vpc)), async {
                if endpoint.is_some() && settings.isolated_vpc {
                    describe().await
                } else {
                    retry_transient(describe).await
                }
            });
        let catalog = catalog.context("cannot list EC2's instance types")?;
        info!(types = catalog.instance_types.len(), source = catalog.source, "read the instance types and prices");
        let described = match described {
            Err(error) if endpoint.is_none() => {
                return Err(error).with_context(|| {
                    format!("cannot find the cluster {name}; check CLUSTER_NAME, or set CLUSTER_ENDPOINT")
                });
            }
            outcome => outcome.inspect_err(|error| warn!("{error}")).ok().and_then(|response| response.cluster),
        };
        let described = described.as_ref();
        let controller_ca = || Some(BASE64_STANDARD.encode(kube_ca?));
        let described_ca = || described?.certificate_authority()?.data.clone();
        let cluster = ClusterConfig {
            endpoint: endpoint
                .or_else(|| described?.endpoint.clone())
                .context("no cluster endpoint: set CLUSTER_ENDPOINT")?,
            ca_bundle: non_empty(&settings.cluster_ca_bundle)
                .or_else(controller_ca)
                .or_else(described_ca)
                .unwrap_or_default(),
            service_cidr: described.and_then(get_service_cidr),
            dns: None,
            name,
        };
        Ok(Self {
            cluster_arn: described.and_then(|cluster| cluster.arn.clone()),
            // Without a DescribeCluster response, Auto Mode may be enabled, and then EKS manages its classes.
            serves_auto_mode: described.is_some_and(|c| c.compute_config().and_then(|c| c.enabled) != Some(true)),
            cluster,
            ..Self::new(settings, account, catalog, visibility_timeout)
        })
    }

    fn new(settings: &Settings, account: Account, catalog: Catalog, visibility_timeout: Duration) -> Self {
        Self {
            settings: settings.clone(),
            ssm: aws_sdk_ssm::Client::new(&account.config),
            sqs: aws_sdk_sqs::Client::new(&account.config),
            zonal_shift: aws_sdk_arczonalshift::Client::new(&account.config),
            cluster: ClusterConfig::default(),
            cluster_arn: None,
            serves_auto_mode: false,
            catalog: Mutex::new(Arc::new(catalog)),
            shifted_zones: Mutex::default(),
            templates: Default::default(),
            lookup_batcher: Batcher::default(),
            termination_batcher: Batcher::default(),
            missing_since: Mutex::default(),
            account,
            visibility_timeout,
        }
    }

    pub fn catalog(&self) -> Arc<Catalog> {
        lock_mutex(&self.catalog).clone()
    }

    /// Returns the new catalogue. On failure, the previous catalogue stays in use.
    pub async fn refresh_catalog(&self) -> Result<Arc<Catalog>, Error> {
        let old = self.catalog();
        let new = Arc::new(self.account.fetch_catalog(&old, self.settings.isolated_vpc).await?);
        let count_offerings =
            |catalog: &Catalog| catalog.instance_types.iter().map(|t| t.facts.zones.len()).sum::<usize>();
        // Removing a type from the catalogue drifts its nodes. EC2 retires only a few types at a time, so losing over
        // 10% of the offerings indicates an incomplete response.
        if count_offerings(&new) * 10 < count_offerings(&old) * 9 {
            return Err(Error::incomplete("DescribeInstanceTypeOfferings"));
        }
        *lock_mutex(&self.catalog) = new.clone();
        Ok(new)
    }

    /// Whether Dovetail manages Auto Mode's NodeClasses, which it does only if Auto Mode is disabled.
    pub fn serves_auto_mode(&self) -> bool {
        self.serves_auto_mode
    }

    /// Returns the Kubernetes version, such as `1.34`, and the service CIDR.
    pub async fn describe_cluster(&self) -> Result<(String, Option<String>), Error> {
        let request = self.account.eks.describe_cluster().name(&self.cluster.name);
        let cluster = self.call_api("DescribeCluster", || request.clone().send()).await?.cluster;
        let facts = cluster.and_then(|cluster| Some((cluster.version.clone()?, get_service_cidr(&cluster))));
        facts.ok_or(Error::incomplete("DescribeCluster"))
    }

    async fn call_api<T, E, F>(&self, action: &'static str, send: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, aws_sdk_ec2::error::SdkError<E>>>,
        E: aws_sdk_ec2::error::ProvideErrorMetadata + std::error::Error + 'static,
    {
        self.account.caller.call_api(action, send).await
    }

    fn ec2(&self) -> &aws_sdk_ec2::Client {
        &self.account.ec2
    }

    fn format_ownership_tag(&self) -> String {
        format!("kubernetes.io/cluster/{}", self.cluster.name)
    }

    /// Returns the tags of `class`, `extra_tag`, and the ownership tags that the IAM policy and garbage collection rely
    /// on.
    fn build_tags(&self, class: &crate::catalog::NodeClass, extra_tag: (&str, &str)) -> Labels {
        let mut tags = class.spec.tags.clone().unwrap_or_default();
        tags.extend([
            (self.format_ownership_tag(), "owned".into()),
            (CLUSTER_TAG.into(), self.cluster.name.clone()),
            (crate::api::labels::EC2_NODE_CLASS.into(), class.name.clone()),
            (extra_tag.0.into(), extra_tag.1.into()),
        ]);
        tags
    }
}

pub async fn retry_transient<T, F: Future<Output = Result<T, Error>>>(attempt: impl Fn() -> F) -> Result<T, Error> {
    loop {
        match attempt().await {
            Err(error) if error.is_transient() => warn!("waiting for AWS: {error}"),
            outcome => return outcome,
        }
        tokio::time::sleep(RETRY_INTERVAL).await;
    }
}

fn get_service_cidr(cluster: &aws_sdk_eks::types::Cluster) -> Option<String> {
    let network = cluster.kubernetes_network_config()?;
    network.service_ipv4_cidr.clone().or(network.service_ipv6_cidr.clone())
}

fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn build_filter(name: &str, values: impl IntoIterator<Item = impl Into<String>>) -> Filter {
    Filter::builder().name(name).set_values(Some(values.into_iter().map(Into::into).collect())).build()
}

fn to_ec2_tags(tags: &Labels) -> Option<Vec<aws_sdk_ec2::types::Tag>> {
    Some(tags.iter().map(|(key, value)| aws_sdk_ec2::types::Tag::builder().key(key).value(value).build()).collect())
}

fn to_timestamp(time: &aws_sdk_ec2::primitives::DateTime) -> Timestamp {
    Timestamp::from_nanosecond(time.as_nanos()).unwrap_or_default()
}
