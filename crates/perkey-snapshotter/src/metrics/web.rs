//! The HTTP/1 server behind the proxies and discovery.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::listener::Listener;

/// To each port.
pub(super) const MOST_CONNECTIONS: usize = 64;
pub(super) const LARGEST_HEAD: usize = 64 << 10;
/// For a request and its reply. A connection serves only one, so this bounds every wait on it.
const EXCHANGE_TIME: Duration = Duration::from_secs(120);

pub(super) type Reply = Response<BoxBody<Bytes, hyper::Error>>;

pub(super) fn reply(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Reply {
    let mut reply = Response::new(Full::new(body.into()).map_err(|never| match never {}).boxed());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

pub(super) fn problem(status: StatusCode, message: impl std::fmt::Display) -> Reply {
    reply(status, "text/plain; charset=utf-8", format!("{message:#}\n"))
}

/// Serves until it is dropped, which also ends its connections. So does a client's hanging up.
pub(super) async fn serve<F>(
    listener: Listener,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) where
    F: Future<Output = Reply> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        let (stream, place) = tokio::select! {
            accepted = listener.accept() => accepted,
            Some(_) = connections.join_next() => continue,
        };
        let answer = answer.clone();
        let service = service_fn(move |request| {
            let reply = answer(request);
            async { Ok::<_, Infallible>(reply.await) }
        });
        connections.spawn(async move {
            let exchange = http1::Builder::new()
                .keep_alive(false)
                .header_read_timeout(None)
                .max_buf_size(LARGEST_HEAD)
                .serve_connection(TokioIo::new(stream), service);
            // The client sees a failure for itself.
            let _ = timeout(EXCHANGE_TIME, exchange).await;
            drop(place);
        });
    }
}
