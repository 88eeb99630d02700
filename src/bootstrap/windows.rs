//! Windows: one PowerShell block, with the user's commands before the one that joins the cluster.

use super::{BootstrapParams, Error, flags};

pub(super) fn render_script(params: &BootstrapParams) -> Result<String, Error> {
    let user_script = params.user_data.trim();
    let user_script = user_script
        .strip_prefix("<powershell>")
        .and_then(|user_script| user_script.strip_suffix("</powershell>"))
        .unwrap_or(user_script);
    let (cluster, kubelet_flags) = (params.cluster, flags::format_kubelet_flags(params));
    let options = [
        ("EKSClusterName", Some(cluster.name.as_str())),
        ("APIServerEndpoint", Some(&cluster.endpoint)),
        ("Base64ClusterCA", Some(&cluster.ca_bundle)),
        ("KubeletExtraArgs", Some(&kubelet_flags)),
        ("DNSClusterIP", params.get_first_dns()),
    ];
    let options: String =
        options.iter().filter_map(|(name, value)| Some(format!(" -{name} {}", quote_literal((*value)?)))).collect();
    let body = format!("{user_script}\n& \"$env:ProgramFiles\\Amazon\\EKS\\Start-EKSBootstrap.ps1\"{options}\n");
    if body.to_lowercase().contains("</powershell") {
        return Err(Error::malformed("PowerShell", "</powershell> in the middle would end the script there"));
    }
    Ok(format!("<powershell>\n{body}</powershell>\n"))
}

/// PowerShell ends a literal at a typographic single quote too.
fn quote_literal(text: &str) -> String {
    let repeat_count = |c| if matches!(c, '\'' | '\u{2018}'..='\u{201b}') { 2 } else { 1 };
    format!("'{}'", text.chars().flat_map(|c| std::iter::repeat_n(c, repeat_count(c))).collect::<String>())
}
