//! Reads each image family's user data the way its bootstrap program does.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::sandbox::CLUSTER;
use crate::sandbox::rest::{apply_merge_patch, as_array, as_str};
use crate::sandbox::world::Tags;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ImageFamily {
    Al2023,
    Al2,
    Bottlerocket,
    Windows { build: &'static str },
}

/// What the user data tells the kubelet.
#[derive(Debug, Default)]
pub struct BootstrapConfig {
    pub family: Option<ImageFamily>,
    cluster: String,
    pub labels: Tags,
    pub taints: Vec<Value>,
    pub max_pods: Option<i64>,
    pub pods_per_core: Option<i64>,
    pub kube_reserved: Tags,
    pub system_reserved: Tags,
    pub eviction_hard: Tags,
    pub local_raid: bool,
}

impl BootstrapConfig {
    /// `image` is the family of a published image. For any other image, the family is detected from `user_data`; user
    /// data of no known family is assumed to join the cluster by its own method.
    pub fn from_user_data(user_data: &str, image: Option<ImageFamily>) -> Result<Self> {
        let family = image.or_else(|| detect_family(user_data));
        let mut bootstrap = Self { family, ..Self::default() };
        match family {
            Some(ImageFamily::Al2023) => bootstrap.read_node_config(user_data)?,
            Some(ImageFamily::Al2) => bootstrap.read_bootstrap_script(user_data)?,
            Some(ImageFamily::Bottlerocket) => bootstrap.read_toml(user_data)?,
            Some(ImageFamily::Windows { .. }) => bootstrap.read_powershell(user_data)?,
            None => return Ok(bootstrap),
        }
        ensure!(bootstrap.cluster == CLUSTER, "the user data names the cluster {:?}", bootstrap.cluster);
        match bootstrap.labels.keys().find(|key| is_restricted(key)) {
            Some(key) => bail!("the kubelet refuses to start with the label {key}"),
            None => Ok(bootstrap),
        }
    }

    fn read_node_config(&mut self, user_data: &str) -> Result<()> {
        let (mut spec, mut flags) = (json!({}), Vec::new());
        for part in extract_mime_parts(user_data, "application/node.eks.aws")? {
            let document: Value = serde_saphyr::from_str(&part).context("a NodeConfig is not YAML")?;
            flags.extend(as_array(&document["spec"]["kubelet"]["flags"]).iter().map(|flag| as_str(flag).to_owned()));
            if document["spec"].is_object() {
                apply_merge_patch(&mut spec, &document["spec"]);
            }
        }
        for field in ["name", "apiServerEndpoint", "certificateAuthority", "cidr"] {
            ensure!(!as_str(&spec["cluster"][field]).is_empty(), "no NodeConfig gives cluster.{field}");
        }
        let config = &spec["kubelet"]["config"];
        self.cluster = as_str(&spec["cluster"]["name"]).into();
        self.taints = as_array(&config["registerWithTaints"]).to_vec();
        (self.max_pods, self.pods_per_core) = (config["maxPods"].as_i64(), config["podsPerCore"].as_i64());
        (self.kube_reserved, self.system_reserved) =
            (to_string_map(&config["kubeReserved"]), to_string_map(&config["systemReserved"]));
        self.eviction_hard = to_string_map(&config["evictionHard"]);
        self.local_raid = spec["instance"]["localStorage"]["strategy"] == "RAID0";
        self.read_flags(&flags.join(" "))
    }

    fn read_bootstrap_script(&mut self, user_data: &str) -> Result<()> {
        let script = extract_mime_parts(user_data, "text/x-shellscript")?.join("\n");
        let (_, call) = script.rsplit_once("/etc/eks/bootstrap.sh").context("no script runs bootstrap.sh")?;
        let call = call.replace("\\\n", " ");
        let args =
            shlex::split(call.lines().next().unwrap_or_default()).context("bootstrap.sh's arguments do not parse")?;
        self.cluster = args.first().cloned().unwrap_or_default();
        self.local_raid = get_flag_value(&args, "--local-disks") == "raid0";
        self.read_flags(get_flag_value(&args, "--kubelet-extra-args"))
    }

    fn read_powershell(&mut self, user_data: &str) -> Result<()> {
        let mut lines = user_data.lines();
        let call =
            lines.rfind(|line| line.contains("-EKSClusterName")).context("nothing runs Start-EKSBootstrap.ps1")?;
        let (_, arguments) = call.split_once("-EKSClusterName").unwrap_or_default();
        let args = shlex::split(arguments).context("Start-EKSBootstrap.ps1's arguments do not parse")?;
        self.cluster = args.first().cloned().unwrap_or_default();
        self.read_flags(get_flag_value(&args, "-KubeletExtraArgs"))
    }

    fn read_toml(&mut self, user_data: &str) -> Result<()> {
        let document: Value = toml::from_str(user_data).context("the user data is not TOML")?;
        let settings = &document["settings"]["kubernetes"];
        self.cluster = as_str(&settings["cluster-name"]).into();
        self.labels = to_string_map(&settings["node-labels"]);
        for (key, entries) in settings["node-taints"].as_object().into_iter().flatten() {
            let entries = entries.as_array().map_or(std::slice::from_ref(entries), Vec::as_slice);
            self.taints.extend(entries.iter().map(|entry| parse_taint(&format!("{key}={}", as_str(entry)))));
        }
        self.max_pods = settings["max-pods"].as_i64();
        (self.kube_reserved, self.system_reserved) =
            (to_string_map(&settings["kube-reserved"]), to_string_map(&settings["system-reserved"]));
        self.eviction_hard = to_string_map(&settings["eviction-hard"]);
        self.local_raid = document["settings"]["bootstrap-commands"].to_string().contains("ephemeral-storage");
        Ok(())
    }

    /// Parses the kubelet's flags, which override its configuration file.
    fn read_flags(&mut self, flags: &str) -> Result<()> {
        let mut args = shlex::split(flags).context("the kubelet's flags do not parse")?.into_iter().peekable();
        while let Some(arg) = args.next() {
            let (flag, value) = match arg.split_once('=') {
                Some((flag, value)) => (flag, value.to_owned()),
                None => (arg.as_str(), args.next_if(|next| !next.starts_with('-')).unwrap_or_default()),
            };
            let entries = value.split(',').filter(|entry| !entry.is_empty());
            let pairs = |separator| {
                let pairs = entries.clone().map(move |entry| entry.split_once(separator).unwrap_or((entry, "")));
                pairs.map(|(key, value)| (key.to_owned(), value.to_owned()))
            };
            match flag {
                "--node-labels" => self.labels.extend(pairs('=')),
                "--register-with-taints" => self.taints.extend(entries.clone().map(parse_taint)),
                "--max-pods" => self.max_pods = Some(value.parse().context("--max-pods")?),
                "--pods-per-core" => self.pods_per_core = Some(value.parse().context("--pods-per-core")?),
                "--kube-reserved" => self.kube_reserved.extend(pairs('=')),
                "--system-reserved" => self.system_reserved.extend(pairs('=')),
                "--eviction-hard" => self.eviction_hard.extend(pairs('<')),
                _ => {}
            }
        }
        Ok(())
    }
}

fn detect_family(user_data: &str) -> Option<ImageFamily> {
    let markers = [
        ("node.eks.aws", ImageFamily::Al2023),
        ("/etc/eks/bootstrap.sh", ImageFamily::Al2),
        ("settings.kubernetes", ImageFamily::Bottlerocket),
        ("-EKSClusterName", ImageFamily::Windows { build: "10.0.20348" }),
    ];
    markers.into_iter().find(|(marker, _)| user_data.contains(marker)).map(|(_, family)| family)
}

/// Returns the parts of `content_type` in a MIME document. Other text is returned as a single part.
fn extract_mime_parts(user_data: &str, content_type: &str) -> Result<Vec<String>> {
    if !["MIME-Version:", "Content-Type:"].iter().any(|header| user_data.starts_with(header)) {
        return Ok(vec![user_data.into()]);
    }
    let document = mailparse::parse_mail(user_data.as_bytes()).context("the user data is not MIME")?;
    let matching = document.parts().filter(|part| part.ctype.mimetype == content_type);
    matching.map(|part| Ok(String::from_utf8(part.get_body_raw()?)?.replace('\r', ""))).collect()
}

fn get_flag_value<'a>(args: &'a [String], flag: &str) -> &'a str {
    args.iter().skip_while(|arg| *arg != flag).nth(1).map_or("", String::as_str)
}

/// Parses `key=value:Effect` or `key:Effect`.
pub fn parse_taint(spec: &str) -> Value {
    let (pair, effect) = spec.rsplit_once(':').unwrap_or((spec, ""));
    let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
    json!({"key": key, "value": value, "effect": effect})
}

fn to_string_map(object: &Value) -> Tags {
    let fields = object.as_object().into_iter().flatten();
    fields.map(|(key, value)| (key.clone(), value.as_str().map_or_else(|| value.to_string(), str::to_owned))).collect()
}

/// A kubelet may give itself only a few of the labels in Kubernetes' own domains.
fn is_restricted(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    let within = |parent: &str| domain == parent || domain.ends_with(&format!(".{parent}"));
    let allowed = within("node.kubernetes.io")
        || within("kubelet.kubernetes.io")
        || ["/hostname", "/arch", "/os", "/zone", "/region", "/instance-type"].iter().any(|name| key.ends_with(name));
    (within("kubernetes.io") || within("k8s.io")) && !allowed
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLAGS: &str = r#"--node-labels="team=a" --register-with-taints="gpu=yes:NoSchedule" --max-pods=9"#;

    #[test]
    fn every_family_gives_the_same_node() {
        let node_config = "MIME-Version: 1.0\nContent-Type: multipart/mixed; boundary=\"//\"\n\n\
            --//\nContent-Type: application/node.eks.aws\n\nspec: {kubelet: {config: {maxPods: 1}}}\n\
            --//\nContent-Type: application/node.eks.aws\n\nspec:\n  \
            cluster: {name: sandbox, apiServerEndpoint: e, certificateAuthority: c, cidr: c}\n  \
            kubelet: {flags: ['--node-labels=\"team=a\"'], config: {maxPods: 9, \
            registerWithTaints: [{key: gpu, value: 'yes', effect: NoSchedule}]}}\n--//--\n";
        let script = format!("#!/bin/bash\n/etc/eks/bootstrap.sh 'sandbox' \\\n--kubelet-extra-args '{FLAGS}'\n");
        let toml = "[settings.kubernetes]\ncluster-name = 'sandbox'\nmax-pods = 9\n\
            node-labels = {team = 'a'}\nnode-taints = {gpu = ['yes:NoSchedule']}";
        let powershell =
            format!("<powershell>\n& $s -EKSClusterName 'sandbox' -KubeletExtraArgs '{FLAGS}'\n</powershell>");
        for user_data in [node_config, &script, toml, &powershell] {
            let config = BootstrapConfig::from_user_data(user_data, None).unwrap();
            assert_eq!((config.labels["team"].as_str(), config.max_pods), ("a", Some(9)), "{user_data}");
            assert_eq!(config.taints, [json!({"key": "gpu", "value": "yes", "effect": "NoSchedule"})]);
        }
    }

    #[test]
    fn user_data_that_would_fail_on_a_real_machine_fails_here() {
        let get_error =
            |user_data: &str, image| BootstrapConfig::from_user_data(user_data, image).unwrap_err().to_string();
        assert!(get_error("#!/bin/bash", Some(ImageFamily::Bottlerocket)).contains("cluster"));
        assert!(get_error("/etc/eks/bootstrap.sh other", None).contains("other"));
        let role = "/etc/eks/bootstrap.sh sandbox --kubelet-extra-args --node-labels=node-role.kubernetes.io/a=";
        assert!(get_error(role, None).contains("node-role.kubernetes.io/a"));
    }
}
