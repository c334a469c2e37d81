//! The gRPC connection to the snapshotter in a guest.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use anyhow::{Context, anyhow};
use bytes::Bytes;
use h2::client::{self, SendRequest};
use http::header::{CONTENT_TYPE, TE};
use http::{Request, StatusCode};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::config::Dialer;
use crate::grpc::{self, Code, Messages, Status};
use crate::messages::Method;
use crate::namespace::{self, Namespace};
use crate::resolver::Address;
use crate::vsock;

pub(crate) struct Connection {
    sender: SendRequest<Bytes>,
    /// Aborted, because a graceful shutdown would wait for ever on a guest that does not read.
    _driver: AbortOnDropHandle<()>,
}

pub(crate) enum CallError {
    /// The guest is known not to have acted, so the call may be made again on a new connection.
    NotSent,
    Failed(Status),
}

impl Connection {
    pub(crate) async fn open(address: &Address, dialer: Dialer) -> anyhow::Result<Arc<Self>> {
        vsock::dial(&address.socket, address.snapshotter_port, dialer, Self::greet)
            .await
            .map(Arc::new)
    }

    async fn greet(stream: vsock::Stream) -> anyhow::Result<Self> {
        const NOT_GRPC: &str = "the guest hung up, or does not speak gRPC there";
        let (sender, mut connection) = client::Builder::new()
            .enable_push(false)
            .initial_max_send_streams(0)
            .max_header_list_size(grpc::LARGEST_HEADERS)
            .initial_window_size(grpc::STREAM_WINDOW)
            .initial_connection_window_size(grpc::CONNECTION_WINDOW)
            .handshake(stream)
            .await
            .context(NOT_GRPC)?;
        // The guest's kernel accepts even if the server is stuck. Its settings, which raise the limit
        // on streams from zero, show that it is not.
        poll_fn(|cx| match Pin::new(&mut connection).poll(cx) {
            Poll::Ready(ended) => Poll::Ready(ended.context(NOT_GRPC).and(Err(anyhow!(NOT_GRPC)))),
            Poll::Pending if connection.max_concurrent_send_streams() > 0 => Poll::Ready(Ok(())),
            Poll::Pending => Poll::Pending,
        })
        .await?;
        // Its error reaches the calls.
        let driver = AbortOnDropHandle::new(tokio::spawn(async { drop(connection.await) }));
        Ok(Self { sender, _driver: driver })
    }

    /// Sends a framed request, and waits for the head of the reply.
    pub(crate) async fn call(
        self: Arc<Self>,
        namespace: &Namespace,
        method: Method,
        framed: Bytes,
        deadline: Option<Instant>,
    ) -> Result<Reply, CallError> {
        let mut head = Request::post(method.url())
            .header(CONTENT_TYPE, grpc::CONTENT_TYPE)
            .header(TE, "trailers")
            .header(namespace::HEADER, namespace.as_str());
        if let Some(deadline) = deadline {
            head = head.header(grpc::TIMEOUT, grpc::format_timeout(deadline - Instant::now()));
        }
        let head =
            head.body(()).map_err(|error| CallError::Failed(Status::new(Code::INTERNAL, error)))?;
        let mut sender = self.sender.clone().ready().await.or(Err(CallError::NotSent))?;
        let (reply, mut body) = sender.send_request(head, false).or(Err(CallError::NotSent))?;
        // If this fails, the reply tells why.
        let _ = body.send_data(framed, true);

        let (head, body) =
            reply.await.map(http::Response::into_parts).map_err(|error| match error.reason() {
                Some(h2::Reason::REFUSED_STREAM) => CallError::NotSent,
                _ => CallError::Failed(error.into()),
            })?;
        if head.status != StatusCode::OK {
            let message = format_args!("the guest answered HTTP {}", head.status);
            return Err(CallError::Failed(Status::new(Code::UNAVAILABLE, message)));
        }
        Ok(Reply {
            status: Status::from_headers(&head.headers),
            messages: Messages::new(body),
            _connection: self,
        })
    }
}

/// A reply that is still arriving. Dropping it cancels the call.
pub(crate) struct Reply {
    /// Present if it came with the head, as it does when there are no messages.
    status: Option<Status>,
    messages: Messages,
    _connection: Arc<Connection>,
}

impl Reply {
    /// The next message, or `None` after the last if the call succeeded.
    pub(crate) async fn next(&mut self) -> Result<Option<Bytes>, Status> {
        let status = match self.status.take() {
            Some(status) => status,
            None => {
                if let Some(message) = self.messages.next().await? {
                    return Ok(Some(message));
                }
                let status =
                    self.messages.stream.trailers().await?.as_ref().and_then(Status::from_headers);
                status
                    .ok_or_else(|| Status::new(Code::INTERNAL, "the guest's reply has no status"))?
            }
        };
        if status.code == Code::OK { Ok(None) } else { Err(status) }
    }

    /// The message of a reply that must have exactly one.
    pub(crate) async fn only(mut self) -> Result<Bytes, Status> {
        let wrong = |count| {
            Status::new(Code::INTERNAL, format_args!("the guest's reply has {count} message"))
        };
        let message = self.next().await?.ok_or_else(|| wrong("no"))?;
        self.next().await?.map_or(Ok(message), |_| Err(wrong("more than one")))
    }
}
