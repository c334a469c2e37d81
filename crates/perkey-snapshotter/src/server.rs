//! The gRPC server that containerd talks to.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::server::SendResponse;
use h2::{RecvStream, SendStream};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Request, Response};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::select;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::grpc::{self, Code, Messages, Status};
use crate::messages::Method;
use crate::namespace;
use crate::service::{Answer, Service};
use crate::vm::Call;

/// containerd makes the calls for all VMs on one connection, and those for hung VMs stay open.
const MOST_CALLS: u32 = 10_000;
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

/// Serves a connection until it closes, or until `stopping` is cancelled and its calls have ended.
pub(crate) async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    service: Arc<Service>,
    stopping: CancellationToken,
) -> Result<(), h2::Error> {
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(MOST_CALLS)
        // Callers may give up together, which is no reason to drop the connection.
        .max_pending_accept_reset_streams(MOST_CALLS as usize)
        .max_header_list_size(grpc::LARGEST_HEADERS)
        .initial_window_size(grpc::STREAM_WINDOW)
        .initial_connection_window_size(grpc::CONNECTION_WINDOW)
        .handshake(stream);
    let Some(Ok(connection)) =
        stopping.run_until_cancelled(timeout(HANDSHAKE_TIME, handshake)).await
    else {
        return Ok(());
    };
    let (mut connection, mut stop, mut draining) = (connection?, pin!(stopping.cancelled()), false);
    loop {
        select! {
            accepted = connection.accept() => {
                let Some((request, respond)) = accepted.transpose()? else { return Ok(()) };
                tokio::spawn(serve_call(Arc::clone(&service), request, respond));
            }
            () = &mut stop, if !draining => {
                draining = true;
                connection.graceful_shutdown();
            }
        }
    }
}

async fn serve_call(
    service: Arc<Service>,
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
) {
    let mut caller = Caller { respond, body: None };
    let Some(method) = Method::from_path(request.uri().path()) else {
        return caller.finish(Status::new(
            Code::UNIMPLEMENTED,
            format_args!("unknown method {}", request.uri().path()),
        ));
    };
    let start = Instant::now();
    let own_timeout = request.headers().get(grpc::TIMEOUT).and_then(grpc::parse_timeout);
    let deadline = own_timeout.and_then(|timeout| start.checked_add(timeout));
    let status = select! {
        biased;
        outcome = caller.answer(&service, method, request, deadline) => outcome.err().unwrap_or(Status::OK),
        () = sleep_until(deadline.unwrap_or(start + service.call_timeout)) => {
            let limit = if deadline.is_some() { "the call's deadline" } else { "snapshotter.call_timeout" };
            Status::new(Code::DEADLINE_EXCEEDED, format_args!("the VM did not answer within {limit}"))
        }
    };
    tracing::debug!(method = %method.name(), time = ?start.elapsed(), "{status}");
    service.metrics.count_call(method, status.code, start.elapsed());
    caller.finish(status);
}

async fn read_request(stream: RecvStream) -> Result<Bytes, Status> {
    let mut messages = Messages::new(stream);
    match (messages.next().await?, messages.next().await?) {
        (Some(request), None) => Ok(request),
        _ => Err(Status::new(Code::INVALID_ARGUMENT, "a call must have exactly one request")),
    }
}

/// The sending half of a call from containerd.
struct Caller {
    respond: SendResponse<Bytes>,
    /// Absent until the head of the reply has been sent.
    body: Option<SendStream<Bytes>>,
}

impl Caller {
    async fn answer(
        &mut self,
        service: &Service,
        method: Method,
        request: Request<RecvStream>,
        deadline: Option<Instant>,
    ) -> Result<(), Status> {
        let (head, body) = request.into_parts();
        let namespace = head.headers.get(namespace::HEADER).map(|value| value.as_bytes());
        let call = Call { method, request: read_request(body).await?, deadline };
        let mut answer: Answer = self.unless_gone(pin!(service.answer(namespace, &call))).await?;
        while let Some(message) = self.unless_gone(pin!(answer.next(service))).await? {
            self.send(&message).await?;
        }
        Ok(())
    }

    /// Drops `work`, and with it any call to a guest, if the caller cancels or hangs up.
    async fn unless_gone<T>(
        &mut self,
        work: impl Future<Output = Result<T, Status>>,
    ) -> Result<T, Status> {
        let gone = poll_fn(|cx| match &mut self.body {
            Some(body) => body.poll_reset(cx),
            None => self.respond.poll_reset(cx),
        });
        select! {
            biased;
            outcome = work => outcome,
            _ = gone => Err(cancelled()),
        }
    }

    async fn send(&mut self, message: &[u8]) -> Result<(), Status> {
        let body = match &mut self.body {
            Some(body) => {
                // h2 would buffer without limit. It grants capacity once the earlier messages can go.
                body.reserve_capacity(1);
                while body.capacity() == 0 {
                    poll_fn(|cx| body.poll_capacity(cx))
                        .await
                        .and_then(Result::ok)
                        .ok_or_else(cancelled)?;
                }
                body
            }
            body => body.insert(
                self.respond
                    .send_response(head(HeaderMap::new()), false)
                    .map_err(|_| cancelled())?,
            ),
        };
        body.send_data(grpc::frame(message), false).map_err(|_| cancelled())
    }

    /// Sends the status, unless the caller is gone.
    fn finish(mut self, status: Status) {
        let _ = match &mut self.body {
            Some(body) => body.send_trailers(status.into_headers()),
            None => self.respond.send_response(head(status.into_headers()), true).map(drop),
        };
    }
}

fn head(mut headers: HeaderMap) -> Response<()> {
    headers.insert(CONTENT_TYPE, grpc::CONTENT_TYPE);
    let mut head = Response::new(());
    *head.headers_mut() = headers;
    head
}

fn cancelled() -> Status {
    Status::new(Code::CANCELED, "the caller gave up")
}
