//! Serves one guest's `/metrics` on a port of the host.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_TYPE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use perkey_program::web::{self, Reply};
use tokio_util::task::AbortOnDropHandle;

use super::ports::{Ports, Reservation};
use crate::config::Dialer;
use crate::resolver::Address;
use crate::vsock;

pub(crate) struct Proxy {
    server: AbortOnDropHandle<()>,
    reservation: Reservation,
}

impl Proxy {
    /// Returns `None` if the guest serves no metrics or no port is free.
    pub(crate) fn start(ports: &Arc<Ports>, address: &Address, dialer: Dialer) -> Option<Self> {
        let (socket, guest_port) =
            (Arc::<str>::from(address.socket.as_str()), address.metrics_port?);
        let (listener, reservation) = ports.bind()?;
        let server = tokio::spawn(web::serve(listener, move |request| {
            let socket = Arc::clone(&socket);
            async move {
                if request.uri().path() != "/metrics" {
                    return web::line(StatusCode::NOT_FOUND, "only /metrics is served here");
                }
                let scraped = scrape(&socket, guest_port, dialer, request.headers()).await;
                scraped.unwrap_or_else(|error| web::line(StatusCode::BAD_GATEWAY, error))
            }
        }));
        Some(Self { server: AbortOnDropHandle::new(server), reservation })
    }

    pub(crate) fn port(&self) -> u16 {
        self.reservation.port
    }

    /// Closes the port before giving it back, so that the next VM finds it free.
    pub(crate) async fn stop(self) {
        self.server.abort();
        let _ = self.server.await;
    }
}

fn only(headers: &HeaderMap, names: [HeaderName; 2]) -> HeaderMap {
    headers
        .iter()
        .filter(|(name, _)| names.contains(name))
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect()
}

/// The connection to the guest belongs to this future and then to the reply, and ends with them.
async fn scrape(socket: &str, port: u32, dialer: Dialer, headers: &HeaderMap) -> Result<Reply> {
    let (mut sender, connection) = vsock::dial(socket, port, dialer, async |stream| {
        Ok(http1::Builder::new()
            .max_buf_size(web::LARGEST_HEAD)
            .handshake(TokioIo::new(stream))
            .await?)
    })
    .await?;
    let driver = AbortOnDropHandle::new(tokio::spawn(connection));

    let mut request = Request::get("/metrics").body(Empty::<Bytes>::new())?;
    *request.headers_mut() = only(headers, [ACCEPT, ACCEPT_ENCODING]);
    request.headers_mut().insert(HOST, HeaderValue::from_static("localhost"));
    let (head, body) = sender
        .send_request(request)
        .await
        .context("the guest's metrics server failed")?
        .into_parts();
    ensure!(
        !head.status.is_informational(),
        "the guest's metrics server answered HTTP {}",
        head.status
    );

    let body = body.map_err(move |error| {
        let _lives_as_long_as_the_body = &driver;
        error
    });
    let mut reply = Response::new(body.boxed());
    *reply.status_mut() = head.status;
    *reply.headers_mut() = only(&head.headers, [CONTENT_TYPE, CONTENT_ENCODING]);
    Ok(reply)
}
