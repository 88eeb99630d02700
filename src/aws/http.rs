//! The SDK's HTTP client, with the certificates of `AWS_CA_BUNDLE`, which the SDK does not read itself.

use anyhow::Context;
use aws_sdk_ec2::config::SharedHttpClient;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;
use aws_smithy_http_client::tls::{Provider, TlsContext, TrustStore};
use aws_smithy_http_client::{Builder, Connector};

/// Returns `None` if `AWS_CA_BUNDLE` is not set, and the SDK's default client will do.
pub(super) fn build_client() -> anyhow::Result<Option<SharedHttpClient>> {
    let Some(path) = std::env::var_os("AWS_CA_BUNDLE").filter(|path| !path.is_empty()) else { return Ok(None) };
    let bundle = std::fs::read(&path).with_context(|| format!("cannot read AWS_CA_BUNDLE {}", path.display()))?;
    let tls = TlsContext::builder().with_trust_store(TrustStore::default().with_pem_certificate(bundle)).build()?;
    Ok(Some(Builder::new().build_with_connector_fn(move |settings, components| {
        let mut connector =
            Connector::builder().tls_provider(Provider::Rustls(CryptoMode::AwsLc)).tls_context(tls.clone());
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        connector.proxy_config(ProxyConfig::from_env()).build()
    })))
}
