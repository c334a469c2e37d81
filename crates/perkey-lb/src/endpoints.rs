//! `/healthz`, `/readyz` and `/metrics`.

use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use perkey_program::web::{self, OPEN_METRICS};
use prometheus_client::encoding::text::encode;
use reqwest::StatusCode;

use crate::context::Locks;
use crate::metrics::Metrics;

/// Serves until the process ends.
pub(crate) fn start(
    address: SocketAddr,
    metrics: Arc<Metrics>,
    locks: Arc<Locks>,
) -> anyhow::Result<()> {
    let listener = web::bind(address).with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("listening on {}", listener.local_addr()?);
    let registry = Arc::new(metrics.registry());
    tokio::spawn(web::serve(listener, move |request| {
        ready(match request.uri().path() {
            "/readyz" if !metrics.is_ready() => {
                web::line(StatusCode::SERVICE_UNAVAILABLE, "starting")
            }
            "/healthz" | "/readyz" => web::line(StatusCode::OK, "ok"),
            "/metrics" => {
                let waiters: usize = locks.snapshot().iter().map(|key| key.waiters).sum();
                metrics.lock_waiters.set(waiters.try_into().unwrap_or(i64::MAX));
                let mut text = String::new();
                encode(&mut text, &registry).expect("writing to a string cannot fail");
                web::reply(StatusCode::OK, OPEN_METRICS, text)
            }
            _ => web::line(StatusCode::NOT_FOUND, "try /healthz, /readyz or /metrics"),
        })
    }));
    Ok(())
}
