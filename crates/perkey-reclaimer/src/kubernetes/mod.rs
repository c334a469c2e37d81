//! The Kubernetes API, as far as the stock DaemonSet's RBAC allows it.

mod config_map;
mod node_watch;
mod nodes;

use std::time::Duration;

use anyhow::{Context, Result};
use http::{Method, Request, StatusCode, header};
use kube::client::Body;
use perkey_access::kubernetes::{Connection, Source};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tracing::trace;

pub(crate) use self::node_watch::Change;
pub(crate) use self::nodes::{Node, NodeIp, peer_addresses};
use crate::body;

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

    fn request(&self) -> http::Result<Request<Vec<u8>>> {
        let content_type = match self.method {
            Method::PATCH => "application/strategic-merge-patch+json",
            _ => "application/json",
        };
        Request::builder()
            .method(&self.method)
            .uri(self.path)
            .header(header::ACCEPT, self.accept)
            .header(header::CONTENT_TYPE, content_type)
            .header(
                header::USER_AGENT,
                concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")),
            )
            .body(self.body.map(Value::to_string).unwrap_or_default().into_bytes())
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
        let Connection { client, server } = Connection::open(&Source::VariableOrPod)
            .await
            .context("cannot use KUBECONFIG or the pod's service account")?;
        Ok(Self { client, server })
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
        let mut retries = 0..RETRIES_WHEN_BUSY;
        loop {
            let request = call.request()?.map(Body::from);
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
