//! The input of `plan`, `explain` and `status`: manifest files or a live cluster.

use std::path::PathBuf;

use anyhow::Context as _;

use super::terminal::{Format, escape_control_chars};
use crate::catalog::{Catalog, SizingOptions};
use crate::cluster::{Settings, Snapshot};
use crate::manifests::{self, Loader, ManifestOrigin};

/// Which cluster, as kubectl is told.
#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The kubeconfig file [default: $KUBECONFIG, else ~/.kube/config]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

/// The flags of every command that looks at a cluster.
#[derive(clap::Args)]
pub struct CommonArgs {
    #[command(flatten)]
    pub cluster: ClusterArgs,
    /// In files, the namespace of objects that name none. In a cluster, the one whose waiting pods are shown
    #[arg(short, long, value_name = "NAME")]
    pub namespace: Option<String>,
    #[arg(short, long, value_name = "FORMAT", value_enum, default_value_t)]
    pub output: Format,
    /// Instance types and prices, as `dovetail catalog` writes them [default: a built-in list for us-east-1]
    #[arg(long, value_name = "FILE")]
    catalog: Option<PathBuf>,
    #[command(flatten)]
    tuning: PlannerArgs,
}

/// The controller's settings that change a plan.
#[derive(clap::Args)]
#[command(next_help_heading = "To plan as a controller with other settings would")]
struct PlannerArgs {
    /// Whether preferred affinities and ScheduleAnyway spreads count
    #[arg(long, value_name = "POLICY", value_parser = ["Respect", "Ignore"], default_value = "Respect")]
    preference_policy: String,
    /// Whether minValues gives way where it cannot be met
    #[arg(long, value_name = "POLICY", value_parser = ["Strict", "BestEffort"], default_value = "Strict")]
    min_values_policy: String,
    /// Replace spot nodes with cheaper spot nodes, as the gate SpotToSpotConsolidation does
    #[arg(long)]
    spot_to_spot: bool,
    /// Take Deployments that opt in to get a replacement pod before their only pod is evicted
    #[arg(long)]
    surge: bool,
    /// What each node costs an hour beside its instance and disks, such as a licence
    #[arg(long, value_name = "DOLLARS", value_parser = |text: &str| parse_bounded_number(text, 1000.0), default_value_t = 0.0)]
    node_cost: f64,
    /// The share of an instance's memory that its node does not get
    #[arg(long, value_name = "FRACTION", value_parser = |text: &str| parse_bounded_number(text, 1.0), default_value_t = SizingOptions::default().vm_memory_overhead)]
    vm_memory_overhead_percent: f64,
    /// Network interfaces that give no addresses to pods
    #[arg(long, value_name = "COUNT", default_value_t = 0)]
    reserved_enis: u16,
}

fn parse_bounded_number(text: &str, limit: f64) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|number| (0.0..limit).contains(number))
        .ok_or(format!("expected a number from 0 to under {limit}"))
}

impl CommonArgs {
    pub fn create_loader(&self, origin: ManifestOrigin) -> anyhow::Result<Loader> {
        let read = |path: &PathBuf| {
            anyhow::Ok(
                Catalog::from_json(&manifests::read_file_text(path)?).with_context(|| path.display().to_string())?,
            )
        };
        let catalog = self.catalog.as_ref().map(read).transpose()?.unwrap_or_else(Catalog::from_builtin);
        let tuning = &self.tuning;
        let settings = Settings {
            sizing: SizingOptions {
                vm_memory_overhead: tuning.vm_memory_overhead_percent,
                reserved_enis: tuning.reserved_enis.into(),
            },
            ignore_preferences: tuning.preference_policy == "Ignore",
            relax_min_values: tuning.min_values_policy == "BestEffort",
            spot_to_spot: tuning.spot_to_spot,
            node_cost: tuning.node_cost,
            surge: tuning.surge,
            ..Settings::default()
        };
        Ok(Loader::new(Snapshot::new(catalog.into(), settings), origin, self.namespace.as_deref().unwrap_or("default")))
    }

    pub fn relocate_builtin_catalog(&self, loader: &mut Loader) {
        if self.catalog.is_none() {
            loader.relocate_catalog();
        }
    }

    /// Whether the pod key `pod` passes the `-n` filter.
    pub fn matches_namespace(&self, pod: &str) -> bool {
        self.namespace.as_deref().is_none_or(|namespace| pod.split('/').next() == Some(namespace))
    }
}

/// Files, or else the current cluster.
#[derive(clap::Args)]
pub struct InputArgs {
    /// A file or directory of manifests, or - for standard input. Without one, the current cluster is read
    #[arg(short = 'f', long = "filename", value_name = "PATH", conflicts_with_all = ["kubeconfig", "context"])]
    pub files: Vec<PathBuf>,
    /// An Auto Scaling group or managed node group to count beside the pools, as AWS shows it now
    #[arg(long = "node-group", value_name = "NAME")]
    node_groups: Vec<String>,
    #[command(flatten)]
    pub common: CommonArgs,
}

impl InputArgs {
    /// Also returns the namespace for unqualified names. `assume_pool` adds a default pool to a cluster that has none.
    pub fn load_snapshot(&self, assume_pool: bool) -> anyhow::Result<(Loader, String)> {
        let (mut loader, namespace) = if self.files.is_empty() { self.read_cluster()? } else { self.read_files()? };
        if !self.files.is_empty() || (assume_pool && self.node_groups.is_empty() && loader.snapshot.pools().is_empty())
        {
            loader.finish_loading()?;
        }
        self.common.relocate_builtin_catalog(&mut loader);
        super::groups::read_node_groups(&self.node_groups)?
            .into_iter()
            .for_each(|group| super::groups::add_node_group(&mut loader.snapshot, group));
        loader.notes.iter().for_each(|note| eprintln!("{}", escape_control_chars(note)));
        Ok((loader, self.common.namespace.clone().unwrap_or(namespace)))
    }

    fn read_files(&self) -> anyhow::Result<(Loader, String)> {
        let mut loader = self.common.create_loader(ManifestOrigin::Files)?;
        manifests::read_paths(&self.files, |document| loader.add_document(document))?;
        Ok((loader, "default".into()))
    }

    #[cfg(feature = "controller")]
    fn read_cluster(&self) -> anyhow::Result<(Loader, String)> {
        use super::live::{self, LiveCluster};

        live::block_on(async {
            let client = live::connect_client(&self.common.cluster).await.context("no manifests were named with -f")?;
            Ok((LiveCluster::from_client(&client, &self.common).await?.loader, client.default_namespace().into()))
        })
    }

    #[cfg(not(feature = "controller"))]
    fn read_cluster(&self) -> anyhow::Result<(Loader, String)> {
        anyhow::bail!("this build reads only files: name one with -f")
    }
}
