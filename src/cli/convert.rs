//! `dovetail convert`: v1beta1 manifests as v1, on standard output. What changes in meaning goes to standard error.

use std::path::PathBuf;

use serde_json::json;

use super::input::ClusterArgs;
use super::terminal::{self, Format, escape_control_chars};
use crate::manifests::{self, Converter};

#[derive(clap::Args)]
pub struct Args {
    /// A file or directory of manifests, or - for standard input. Without one, the current cluster is read
    #[arg(short = 'f', long = "filename", value_name = "PATH", conflicts_with_all = ["kubeconfig", "context"])]
    files: Vec<PathBuf>,
    /// Write the NodePool and EC2NodeClass that launch what this Auto Scaling group or managed node group does
    #[arg(long = "node-group", value_name = "NAME", conflicts_with = "files")]
    node_groups: Vec<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
    #[arg(short, long, value_name = "FORMAT", value_parser = ["yaml", "json"], default_value = "yaml")]
    output: String,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut converter = Converter::default();
    if args.files.is_empty() && args.node_groups.is_empty() {
        read_cluster(&args.cluster, &mut converter)?;
    }
    manifests::read_paths(&args.files, |document| converter.add_document(document))?;
    let mut converted = converter.finish();
    for equivalent in super::groups::read_node_groups(&args.node_groups)?.iter().map(|group| group.to_manifests()) {
        converted.objects.extend(equivalent.objects);
        converted.notes.extend(equivalent.notes);
    }
    converted.notes.iter().for_each(|note| eprintln!("{}", escape_control_chars(note)));
    let output = if args.output == "json" {
        Format::Json.render(&json!({"apiVersion": "v1", "kind": "List", "items": converted.objects}), String::new)?
    } else {
        let documents = converted.objects.iter().map(|object| Format::Yaml.render(object, String::new));
        documents.collect::<Result<Vec<_>, _>>()?.join("---\n")
    };
    Ok(terminal::print_output(&output)?)
}

#[cfg(feature = "controller")]
fn read_cluster(cluster: &ClusterArgs, converter: &mut Converter) -> anyhow::Result<()> {
    use anyhow::Context as _;

    super::live::block_on(async {
        let client = super::live::connect_client(cluster).await.context("no manifests were named with -f")?;
        for path in ["karpenter.k8s.aws/v1beta1/ec2nodeclasses", "karpenter.sh/v1beta1/nodepools"] {
            let list = client.request_text(http::Request::get(format!("/apis/{path}")).body(Vec::new())?).await;
            if matches!(&list, Err(kube::Error::Api(status)) if status.code == 404) {
                anyhow::bail!("the cluster does not serve {path}, so it needs no conversion; name files with -f");
            }
            let list = list.with_context(|| format!("cannot list {path}"))?;
            manifests::read_text(path, &list, |document| converter.add_document(document))?;
        }
        Ok(())
    })
}

#[cfg(not(feature = "controller"))]
fn read_cluster(_: &ClusterArgs, _: &mut Converter) -> anyhow::Result<()> {
    anyhow::bail!("this build reads only files: name one with -f")
}
