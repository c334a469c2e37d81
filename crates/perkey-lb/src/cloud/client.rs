//! HTTP to the cloud: the token, time-outs, and what a failure says about the request's effect.

use std::env::{self, VarError};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue, RETRY_AFTER};
use reqwest::{Method, Url, redirect};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::listing::Objects;
use super::throttle::{self, Throttle};
use crate::fence::{Fence, NotLeader};
use crate::metrics::Metrics;
use crate::text::printable;

const DEFAULT_URL: &str = "https://api.cloudscale.ch/";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);
const REPLY_LIMIT: usize = 128 << 20;
/// How often a request that was turned away is sent again.
const RESENDS: usize = 2;
/// A request waits out a `Retry-After` up to this long. Beyond that it fails, and its sync is put off.
const WAIT_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{method} /v1/{path}: {cause}")]
pub(crate) struct Error {
    method: Method,
    path: String,
    pub cause: Cause,
}

#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum Cause {
    #[error(transparent)]
    NotLeader(#[from] NotLeader),
    #[error("not sent, as the cloud has asked for a pause with Retry-After")]
    Throttled,
    #[error("cannot connect: {0}")]
    Connect(String),
    #[error("no usable reply: {0}")]
    NoReply(String),
    /// The API's own 404. That of a gateway in front of it is a `Status`, and proves nothing.
    #[error("not found")]
    NotFound,
    #[error("status {0}: {1}")]
    Status(u16, String),
}

impl Error {
    /// Whether the request is certain to have had no effect.
    pub(crate) fn had_no_effect(&self) -> bool {
        match self.cause {
            Cause::NotLeader(_) | Cause::Throttled | Cause::Connect(_) | Cause::NotFound => true,
            Cause::NoReply(_) => false,
            Cause::Status(status, _) => {
                (400..500).contains(&status) && !matches!(status, 408 | 499)
            }
        }
    }

    /// The API's reason, if it rejected what was asked.
    pub(crate) fn rejection(&self) -> Option<&str> {
        if let Cause::Status(400 | 409 | 422, reason) = &self.cause { Some(reason) } else { None }
    }
}

/// Deliberately not `Debug`: it holds the token.
#[derive(Clone)]
pub(crate) struct Client {
    http: reqwest::Client,
    /// Ends in `/v1/`.
    base: String,
    token: String,
    authorization: HeaderValue,
    metrics: Arc<Metrics>,
    pub(super) throttle: Arc<Throttle>,
}

fn variable(name: &str) -> anyhow::Result<Option<String>> {
    match env::var(name) {
        Ok(value) => Ok(Some(value)),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => bail!("{name} is not UTF-8"),
    }
}

pub(super) fn root_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text)?;
    ensure!(matches!(url.scheme(), "http" | "https"), "it must start with https:// or http://");
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "it must hold no user or password"
    );
    ensure!(url.query().is_none() && url.fragment().is_none(), "it must have no query or fragment");
    ensure!(
        !url.path().trim_end_matches('/').ends_with("/v1"),
        "give the root of the API, without /v1"
    );
    Ok(url)
}

/// Takes a null field for one that is left out.
pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> serde_json::Result<T> {
    fn drop_nulls(value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(drop_nulls),
            Value::Object(fields) => {
                fields.retain(|_, field| !field.is_null());
                fields.values_mut().for_each(drop_nulls);
            }
            _ => {}
        }
    }
    let mut value = if bytes.is_empty() { Value::Null } else { serde_json::from_slice(bytes)? };
    drop_nulls(&mut value);
    serde_json::from_value(value)
}

impl Client {
    pub(crate) fn from_environment(metrics: Arc<Metrics>) -> anyhow::Result<Self> {
        let token = variable("CLOUDSCALE_ACCESS_TOKEN")?.unwrap_or_default().trim().to_owned();
        ensure!(
            !token.is_empty(),
            "set CLOUDSCALE_ACCESS_TOKEN to an API token of the cluster's project"
        );
        let mut authorization = HeaderValue::try_from(format!("Bearer {token}"))
            .context("CLOUDSCALE_ACCESS_TOKEN holds characters that no token has")?;
        authorization.set_sensitive(true);
        let url = root_url(variable("CLOUDSCALE_API_URL")?.as_deref().unwrap_or(DEFAULT_URL))
            .context("CLOUDSCALE_API_URL is not valid")?;
        let timeout = variable("CLOUDSCALE_API_TIMEOUT")?.map_or(DEFAULT_TIMEOUT, |text| {
            perkey_program::duration::timer(&text).unwrap_or_else(|why| {
                tracing::warn!("CLOUDSCALE_API_TIMEOUT: {why}; using {DEFAULT_TIMEOUT:?}");
                DEFAULT_TIMEOUT
            })
        });
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("perkey-lb/", env!("CARGO_PKG_VERSION")))
            .timeout(timeout)
            // Shorter than the whole, so that a host that is down is known not to have seen the request.
            .connect_timeout(timeout / 2)
            .retry(reqwest::retry::never())
            .redirect(redirect::Policy::none());
        if url.scheme() == "http" {
            // A proxy would see the token. Through TLS it only tunnels.
            builder = builder.no_proxy().tls_certs_only([]);
            let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
            if host != "localhost" && !host.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback()) {
                tracing::warn!(
                    "CLOUDSCALE_API_URL is not https, so the token travels in the clear"
                );
            }
        }
        let http = builder.build().context("cannot set up TLS for the cloud's API")?;
        let base = format!("{}/v1/", url.as_str().trim_end_matches('/'));
        Ok(Self { http, base, token, authorization, metrics, throttle: Arc::default() })
    }

    pub(super) async fn send<T: DeserializeOwned>(
        &self,
        fence: &Fence,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<T, Error> {
        let reply = self.exchange(fence, &method, path, body).await.and_then(|bytes| {
            decode(&bytes).map_err(|error| Cause::NoReply(self.redact(&error.to_string())))
        });
        reply.map_err(|cause| Error { method, path: path.to_owned(), cause })
    }

    pub(super) async fn list<T: DeserializeOwned>(
        &self,
        fence: &Fence,
        path: &str,
    ) -> Result<Objects<T>, Error> {
        let mut objects = Objects { readable: Vec::new(), unreadable: Vec::new() };
        for object in self.send::<Vec<Value>>(fence, Method::GET, path, None).await? {
            match T::deserialize(&object) {
                Ok(object) => objects.readable.push(object),
                Err(error) => {
                    let id = object["uuid"].as_str().or(object["network"].as_str());
                    let why = format!("cannot read {}: {error}", id.unwrap_or("an entry"));
                    let cause = Cause::NoReply(self.redact(&why));
                    let error = Error { method: Method::GET, path: path.to_owned(), cause };
                    // With no id it is none of the API's objects, and the whole reply is suspect.
                    if id.is_none() {
                        return Err(error);
                    }
                    tracing::debug!("{error}");
                    objects.unreadable.push((object, error));
                }
            }
        }
        Ok(objects)
    }

    async fn exchange(
        &self,
        fence: &Fence,
        method: &Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Vec<u8>, Cause> {
        let mut resends = 0..RESENDS;
        loop {
            while let Some(pause) = self.throttle.remaining() {
                if pause > WAIT_LIMIT {
                    return Err(Cause::Throttled);
                }
                tokio::time::sleep(pause).await;
            }
            let mut request = self.http.request(method.clone(), format!("{}{path}", self.base));
            request = request.header(AUTHORIZATION, &self.authorization);
            if let Some(body) = body {
                request = request.header(CONTENT_TYPE, "application/json").body(body.to_string());
            }
            if method != Method::GET {
                fence.check()?;
            }
            let response = request.send().await;
            self.metrics.count_request(
                method,
                response.as_ref().ok().map(|response| response.status().as_u16()),
            );
            let response = response.map_err(|error| self.failure(error))?;
            let status = response.status().as_u16();
            tracing::debug!(%method, path, status, "cloud request");
            let header = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
            let asked = header.and_then(|text| throttle::retry_after(text, jiff::Timestamp::now()));
            if status == 429 || (status == 503 && asked.is_some()) {
                let pause = asked.unwrap_or(Duration::from_secs(1));
                self.throttle.pause(pause);
                // A 503 may come from a gateway that has passed a write on.
                let may_resend = status == 429 || method == Method::GET;
                if may_resend && pause <= WAIT_LIMIT && resends.next().is_some() {
                    continue;
                }
            }
            let bytes = self.read(response).await?;
            return if (200..300).contains(&status) {
                Ok(bytes)
            } else {
                Err(self.refusal(status, &bytes))
            };
        }
    }

    async fn read(&self, mut response: reqwest::Response) -> Result<Vec<u8>, Cause> {
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.failure(error))? {
            if bytes.len() + chunk.len() > REPLY_LIMIT {
                return Err(Cause::NoReply(format!("it is larger than {} MiB", REPLY_LIMIT >> 20)));
            }
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }

    fn failure(&self, error: reqwest::Error) -> Cause {
        let cause = if error.is_connect() { Cause::Connect } else { Cause::NoReply };
        cause(self.redact(&perkey_access::describe(&error.without_url())))
    }

    fn refusal(&self, status: u16, body: &[u8]) -> Cause {
        let json: Value = serde_json::from_slice(body).unwrap_or_default();
        let reason =
            json["detail"].as_str().map_or_else(|| String::from_utf8_lossy(body), Into::into);
        let reason = self.redact(&reason);
        match status {
            404 if json["detail"].is_string() => Cause::NotFound,
            401 | 403 => Cause::Status(
                status,
                format!("{reason} (is CLOUDSCALE_ACCESS_TOKEN a read/write token?)"),
            ),
            _ => Cause::Status(status, reason),
        }
    }

    /// An error page may quote the request's headers.
    fn redact(&self, text: &str) -> String {
        printable(text.replace(&self.token, "[token]"))
    }
}

#[test]
fn null_fields_count_as_left_out() {
    let monitor =
        br#"{"type": "tcp", "delay_s": 2, "timeout_s": 1, "up_threshold": 2, "down_threshold": 3,
                       "http": {"expected_codes": null, "version": null}}"#;
    assert_eq!(
        decode::<super::MonitorSpec>(monitor).unwrap().http,
        Some(super::HttpCheck::default())
    );
    assert!(decode::<Vec<super::Balancer>>(b"").is_err(), "an empty reply is no empty list");
}
