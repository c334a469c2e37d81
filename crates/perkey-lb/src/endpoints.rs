//! `/healthz`, `/readyz` and `/metrics`.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::Context;
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::context::Locks;
use crate::metrics::Metrics;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves until the process ends.
pub(crate) async fn start(
    address: SocketAddr,
    metrics: &Arc<Metrics>,
    locks: Arc<Locks>,
) -> anyhow::Result<()> {
    let listener =
        TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("listening on {}", listener.local_addr()?);
    let (registry, waiters, metrics) =
        (Arc::new(metrics.registry()), metrics.lock_waiters.clone(), Arc::clone(metrics));
    let ready = move || async move {
        match metrics.is_ready() {
            true => (StatusCode::OK, "ok\n"),
            false => (StatusCode::SERVICE_UNAVAILABLE, "starting\n"),
        }
    };
    let scrape = move || async move {
        waiters.set(
            locks
                .snapshot()
                .iter()
                .map(|key| key.waiters)
                .sum::<usize>()
                .try_into()
                .unwrap_or(i64::MAX),
        );
        let mut text = String::new();
        let encoded = prometheus_client::encoding::text::encode(&mut text, &registry);
        encoded
            .map(|()| ([(CONTENT_TYPE, OPEN_METRICS)], text))
            .map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let routes = Router::new()
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}
