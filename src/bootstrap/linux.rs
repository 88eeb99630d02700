//! Amazon Linux: the user's MIME parts come first and the generated part last, so that it takes precedence.

use serde_json::{Map, Value, json};

use super::mime::{self, MimePart};
use super::{BootstrapParams, Error, flags, prune_nulls};

const NODE_CONFIG: &str = "application/node.eks.aws";

pub(super) fn render_al2023(params: &BootstrapParams) -> Result<String, Error> {
    let cluster = params.cluster;
    let mut config = json!(params.kubelet);
    config["registerWithTaints"] = json!(params.node.taints);
    let node_config = json!({
        "apiVersion": "node.eks.aws/v1alpha1",
        "kind": "NodeConfig",
        "spec": {
            "cluster": {
                "name": cluster.name,
                "apiServerEndpoint": cluster.endpoint,
                "certificateAuthority": cluster.ca_bundle,
                "cidr": cluster.service_cidr.as_ref().ok_or(Error::NoServiceCidr)?,
            },
            "instance": {"localStorage": {"strategy": params.node.local_disks.then_some("RAID0")}},
            "kubelet": {"config": config, "flags": [flags::format_node_labels(params)]},
        },
    });
    let yaml = serde_saphyr::to_string(&prune_nulls(node_config)).map_err(|cause| Error::malformed("YAML", cause))?;
    let is_config = |text: &str| serde_saphyr::from_str::<Map<String, Value>>(text).is_ok();
    let mut parts = parse_user_parts(params.user_data, is_config)?;
    parts.push(MimePart::from_text(NODE_CONFIG, yaml));
    Ok(mime::format_message(&parts))
}

pub(super) fn render_al2(params: &BootstrapParams) -> Result<String, Error> {
    let cluster = params.cluster;
    let kubelet_flags = flags::format_kubelet_flags(params);
    let options = [
        ("--apiserver-endpoint", Some(cluster.endpoint.as_str())),
        ("--b64-cluster-ca", Some(&cluster.ca_bundle)),
        ("--ip-family", cluster.is_ipv6().then_some("ipv6")),
        ("--dns-cluster-ip", params.get_first_dns()),
        ("--use-max-pods", Some("false")),
        ("--kubelet-extra-args", Some(&kubelet_flags)),
        ("--local-disks", params.node.local_disks.then_some("raid0")),
    ];
    let options = options.into_iter().filter_map(|(name, value)| Some([name, value?])).flatten();
    let command = shlex::try_join(["/etc/eks/bootstrap.sh", &cluster.name].into_iter().chain(options));
    let command = command.map_err(|cause| Error::malformed("shell", cause))?;
    let log = "exec > >(tee /var/log/user-data.log | logger -t user-data -s 2>/dev/console) 2>&1";
    let mut parts = parse_user_parts(params.user_data, |_| false)?;
    parts.push(MimePart::from_script(format!("#!/bin/bash -xe\n{log}\n{command}\n")));
    Ok(mime::format_message(&parts))
}

fn parse_user_parts(user_data: &str, is_node_config: impl Fn(&str) -> bool) -> Result<Vec<MimePart>, Error> {
    let user_data = user_data.replace("\r\n", "\n");
    let start = user_data.trim_start();
    Ok(if start.is_empty() {
        Vec::new()
    } else if mime::is_message(start) {
        mime::parse_parts(start)?
    } else if start.starts_with("#cloud-config") {
        vec![MimePart::from_text("text/cloud-config", start.into())]
    } else if !start.starts_with("#!") && is_node_config(&user_data) {
        vec![MimePart::from_text(NODE_CONFIG, user_data)]
    } else {
        vec![MimePart::from_script(start.into())]
    })
}
