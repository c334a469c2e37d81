//! The Kubernetes API, as far as the stock DaemonSet's RBAC allows it.

mod config_map;
mod nodes;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{Method, Request, StatusCode, header};
use kube::client::Body;
use kube::config::{Config, KubeConfigOptions};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tracing::trace;

pub(crate) use self::nodes::{Change, Node, Reach, peer_addresses};
use crate::{body, proxy};

const TIMEOUT: Duration = Duration::from_secs(30);
/// How often a request is sent again, a second later, when the server asks for that with 429.
const RETRIES_WHEN_BUSY: usize = 10;

pub(crate) struct Api {
    client: kube::Client,
    /// The host, for messages.
    server: String,
}

struct Call<'a> {
    method: Method,
    path: &'a str,
    accept: &'a str,
    body: Option<&'a Value>,
}

impl<'a> Call<'a> {
    fn get(path: &'a str) -> Self {
        Self { method: Method::GET, path, accept: "application/json", body: None }
    }

    fn write(method: Method, path: &'a str, body: &'a Value) -> Self {
        Self { method, body: Some(body), ..Self::get(path) }
    }
}

/// The API server's answer to a request that it did not carry out.
#[derive(Debug, thiserror::Error)]
#[error("{status}: {message:.500}")]
struct Refusal {
    status: StatusCode,
    message: String,
}

fn is_refusal(error: &anyhow::Error, status: StatusCode) -> bool {
    error.downcast_ref::<Refusal>().is_some_and(|refusal| refusal.status == status)
}

impl Api {
    pub(crate) async fn from_environment() -> Result<Self> {
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
        let mut config = if is_set("KUBECONFIG") {
            // The first line says what is wrong. The rest may quote the file, and so a token.
            let brief = |error: kube::config::KubeconfigError| {
                anyhow!(
                    "cannot use KUBECONFIG: {}",
                    error.to_string().lines().next().unwrap_or_default()
                )
            };
            Config::from_kubeconfig(&KubeConfigOptions::default()).await.map_err(brief)?
        } else {
            ensure!(
                is_set("KUBERNETES_SERVICE_HOST") && is_set("KUBERNETES_SERVICE_PORT"),
                "KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set; \
                 outside a pod, set KUBECONFIG"
            );
            let mut config = Config::incluster().context("cannot use the pod's service account")?;
            config.proxy_url = proxy::for_target(&config.cluster_url)?.map(|proxy| proxy.url);
            config
        };
        if proxy::is_local(&config.cluster_url) {
            config.proxy_url = None;
        }
        match config.proxy_url.as_ref().map(http::Uri::scheme_str) {
            None | Some(Some("http" | "https")) => {}
            Some(None) => {
                config.proxy_url = proxy::for_target(&config.cluster_url)?.map(|proxy| proxy.url)
            }
            // The client's own message would quote the URL, and so a password.
            Some(Some(scheme)) => {
                bail!("a {scheme} proxy is not supported; use an HTTP one or NO_PROXY")
            }
        }
        // Its retries would outlast the time-out, and so hide the server's own account of what is
        // wrong.
        config.default_retry = false;
        let url = &config.cluster_url;
        let server =
            format!("{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(443));
        Ok(Self { client: config.try_into().context("cannot make a Kubernetes client")?, server })
    }

    pub(crate) async fn version(&self) -> Result<String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Version {
            git_version: String,
        }
        Ok(self.call::<Version>(Call::get("/version")).await?.git_version)
    }

    async fn call<T: DeserializeOwned + Send + 'static>(&self, call: Call<'_>) -> Result<T> {
        let exchange = async { body::json(self.send(&call).await?).await };
        body::within(TIMEOUT, exchange).await.with_context(|| self.describe(&call))
    }

    fn describe(&self, call: &Call<'_>) -> String {
        let path = call.path.split('?').next().unwrap_or_default();
        format!("{} {path} at the API server {}", call.method, self.server)
    }

    /// Has no time-out of its own.
    async fn send(&self, call: &Call<'_>) -> Result<Body> {
        let content_type = match call.method {
            Method::PATCH => "application/strategic-merge-patch+json",
            _ => "application/json",
        };
        let mut retries = 0..RETRIES_WHEN_BUSY;
        loop {
            let request = Request::builder()
                .method(&call.method)
                .uri(call.path)
                .header(header::ACCEPT, call.accept)
                .header(header::CONTENT_TYPE, content_type)
                .header(
                    header::USER_AGENT,
                    concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")),
                )
                .body(
                    call.body.map_or_else(Body::empty, |body| body.to_string().into_bytes().into()),
                )?;
            let (head, reply) = self.client.send(request).await?.into_parts();
            trace!("{} {}: {}", call.method, call.path, head.status);
            if head.status.is_success() {
                return Ok(reply);
            }
            let text = body::text(reply).await.unwrap_or_default();
            if head.status != StatusCode::TOO_MANY_REQUESTS || retries.next().is_none() {
                let status: Value = serde_json::from_str(&text).unwrap_or_default();
                let message = status["message"].as_str().unwrap_or(&text).to_owned();
                return Err(Refusal { status: head.status, message }.into());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}
