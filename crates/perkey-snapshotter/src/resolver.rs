//! The HTTP service that says where a namespace's VM is.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use reqwest::{Client, StatusCode, Url, redirect};
use serde::Deserialize;
use serde_json::Value;

use crate::namespace::Namespace;

const LARGEST_REPLY: usize = 256 << 10;

/// Where a VM is.
#[derive(Debug, PartialEq)]
pub(crate) struct Address {
    /// Firecracker's vsock socket. A path, which may contain `#`.
    pub(crate) socket: String,
    pub(crate) snapshotter_port: u32,
    /// Absent if the resolver gave none that can be used.
    pub(crate) metrics_port: Option<u32>,
    pub(crate) labels: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum LookupError {
    #[error("the resolver knows no such VM (HTTP 404)")]
    Gone,
    /// This says nothing about the VM.
    #[error("the resolver failed")]
    Outage(#[from] anyhow::Error),
}

pub(crate) struct Resolver {
    client: Client,
    url: Url,
}

impl Resolver {
    pub(crate) fn new(mut url: Url, timeout: Duration) -> anyhow::Result<Self> {
        perkey_program::prepare_tls();
        let builder = Client::builder()
            .timeout(timeout)
            .no_proxy()
            .redirect(redirect::Policy::none())
            .pool_max_idle_per_host(1);
        // Plain HTTP must work on a machine that has no certificates.
        let builder = if url.scheme() == "https" {
            perkey_access::file::check_system_certificates()?;
            builder
        } else {
            builder.tls_certs_only([])
        };
        url.set_path(&format!("{}/address", url.path().trim_end_matches('/')));
        Ok(Self { client: builder.build().context("cannot make the resolver's HTTP client")?, url })
    }

    pub(crate) async fn lookup(&self, namespace: &Namespace) -> Result<Address, LookupError> {
        let mut url = self.url.clone();
        url.query_pairs_mut().append_pair("namespace", namespace.as_str());
        // The URL may hold a secret.
        let failed = |error: reqwest::Error| anyhow::Error::from(error.without_url());
        let mut reply = self.client.get(url).send().await.map_err(failed)?;
        match reply.status() {
            StatusCode::OK => {}
            StatusCode::NOT_FOUND => return Err(LookupError::Gone),
            status => return Err(anyhow!("it answered HTTP {status}").into()),
        }
        let mut body = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(failed)? {
            body.extend_from_slice(&chunk);
            if body.len() > LARGEST_REPLY {
                return Err(anyhow!("its reply is over the limit of 256 KiB").into());
            }
        }
        Ok(parse(&body).context("its reply cannot be used")?)
    }
}

pub(crate) fn parse(body: &[u8]) -> anyhow::Result<Address> {
    #[derive(Deserialize)]
    struct Reply {
        address: String,
        snapshotter_port: Value,
        #[serde(default)]
        metrics_port: Value,
        labels: Option<BTreeMap<String, String>>,
    }
    let port =
        |value: &Value| value.as_u64().or_else(|| value.as_str()?.parse().ok())?.try_into().ok();

    let reply: Reply = serde_json::from_slice(body)?;
    ensure!(!reply.address.is_empty() && !reply.address.contains('\0'), "`address` is not a path");
    Ok(Address {
        socket: reply.address,
        snapshotter_port: port(&reply.snapshotter_port)
            .context("`snapshotter_port` is not a port")?,
        metrics_port: port(&reply.metrics_port),
        labels: reply.labels.unwrap_or_default(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_strings_or_numbers_and_the_rest_is_optional() {
        for (rest, metrics_port) in [
            (
                r#""snapshotter_port": "4294967295", "metrics_port": "7", "network": "unix", "labels": null"#,
                Some(7),
            ),
            (r#""snapshotter_port": 4294967295, "metrics_port": """#, None),
            (r#""snapshotter_port": 4294967295"#, None),
        ] {
            let address = parse(format!(r#"{{"address": "/a#b", {rest}}}"#).as_bytes()).unwrap();
            assert_eq!(
                address,
                Address {
                    socket: "/a#b".into(),
                    snapshotter_port: u32::MAX,
                    metrics_port,
                    labels: [].into()
                }
            );
        }
    }

    #[test]
    fn unusable_field_is_named() {
        for (reply, field) in [
            (r#"{"address": "", "snapshotter_port": "1"}"#, "address"),
            (r#"{"snapshotter_port": "1"}"#, "address"),
            (r#"{"address": "/a", "snapshotter_port": "1\nCONNECT 2"}"#, "snapshotter_port"),
            (r#"{"address": "/a", "snapshotter_port": 4294967296}"#, "snapshotter_port"),
        ] {
            assert!(parse(reply.as_bytes()).unwrap_err().to_string().contains(field), "{reply}");
        }
    }
}
