//! `dovetail catalog`: a region's instance types and prices, as a file for `plan` and `sandbox`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use crate::catalog::Catalog;

#[derive(clap::Args)]
pub struct Args {
    /// The region to ask [default: from the AWS configuration]
    #[arg(long, conflicts_with = "builtin")]
    region: Option<String>,
    /// Write the built-in catalogue, without asking AWS
    #[arg(long)]
    builtin: bool,
    /// The file to write [default: standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let catalog = if args.builtin { Catalog::from_builtin() } else { from_aws(args.region)? };
    let json = catalog.to_json()?;
    match &args.output {
        Some(path) => std::fs::write(path, json).with_context(|| format!("cannot write {}", path.display()))?,
        None => std::io::stdout().write_all(json.as_bytes())?,
    }
    let (types, zones) = (catalog.instance_types.len(), catalog.zones.len());
    eprintln!("{types} instance types in {zones} zones of {}. {}", catalog.region, catalog.source.unwrap_or_default());
    Ok(())
}

#[cfg(feature = "controller")]
fn from_aws(region: Option<String>) -> anyhow::Result<Catalog> {
    tokio::runtime::Runtime::new()?.block_on(async {
        let account = crate::aws::Account::from_env(region, std::sync::Arc::new(|| false)).await?;
        Ok(account.fetch_catalog(&Catalog::from_builtin_for_region(&account.region), false).await?)
    })
}

#[cfg(not(feature = "controller"))]
fn from_aws(_: Option<String>) -> anyhow::Result<Catalog> {
    anyhow::bail!("this build has no AWS client: use --builtin")
}
