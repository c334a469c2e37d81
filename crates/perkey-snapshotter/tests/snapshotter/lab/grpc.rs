//! gRPC by tonic, which shares none of the program's framing, with messages as plain bytes.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http::HeaderMap;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::UnixStream;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status, Streaming};

const SERVICE: &str = "/containerd.services.snapshots.v1.Snapshots/";

/// A protobuf field of text, bytes or a message.
pub(crate) fn field(number: u32, contents: impl AsRef<[u8]>) -> Vec<u8> {
    let mut out = Vec::new();
    prost::encoding::bytes::encode(number, &contents.as_ref().to_vec(), &mut out);
    out
}

#[derive(Clone, Copy)]
struct Raw;

impl Codec for Raw {
    type Encode = Vec<u8>;
    type Decode = Vec<u8>;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, out: &mut EncodeBuf<'_>) -> Result<(), Status> {
        out.put_slice(&message);
        Ok(())
    }
}

impl Decoder for Raw {
    type Item = Vec<u8>;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Vec<u8>>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining()).into()))
    }
}

/// Makes all its calls on one connection, as containerd does.
#[derive(Clone)]
pub(crate) struct Client(Channel);

impl Client {
    pub(crate) fn new(socket: &Path) -> Self {
        let socket = socket.to_owned();
        Self::through(move || Box::pin(UnixStream::connect(socket.clone())))
    }

    pub(crate) fn through(
        connect: impl Fn() -> BoxFuture<'static, std::io::Result<UnixStream>> + Send + 'static,
    ) -> Self {
        let connector = tower::service_fn(move |_| {
            let stream = connect();
            async { stream.await.map(TokioIo::new) }
        });
        Self(Endpoint::from_static("http://localhost").connect_with_connector_lazy(connector))
    }

    pub(crate) async fn open(
        &self,
        method: &str,
        headers: &[(&'static str, &str)],
        message: Vec<u8>,
    ) -> Result<Streaming<Vec<u8>>, Status> {
        let mut request = Request::new(message);
        for (name, value) in headers {
            request.metadata_mut().append(*name, value.parse().unwrap());
        }
        let mut grpc =
            tonic::client::Grpc::new(self.0.clone()).max_decoding_message_size(usize::MAX);
        grpc.ready().await.unwrap();
        let reply =
            grpc.server_streaming(request, format!("{SERVICE}{method}").parse().unwrap(), Raw);
        Ok(tokio::time::timeout(perkey_testing::PATIENCE, reply)
            .await
            .expect("the call hangs")?
            .into_inner())
    }

    /// Makes a call, with no namespace header if `namespace` is empty, and returns all its messages.
    pub(crate) async fn call(
        &self,
        method: &str,
        namespace: &str,
        message: Vec<u8>,
    ) -> Result<Vec<Vec<u8>>, Status> {
        let header = [("containerd-namespace", namespace)];
        self.open(method, &header[..usize::from(!namespace.is_empty())], message)
            .await?
            .try_collect()
            .await
    }

    pub(crate) async fn stat(&self, namespace: &str) -> Result<(), Status> {
        self.call("Stat", namespace, field(2, "key")).await.map(drop)
    }

    /// Makes a call in the background.
    pub(crate) fn start(
        &self,
        method: &'static str,
        namespace: &str,
    ) -> tokio::task::JoinHandle<Result<Vec<Vec<u8>>, Status>> {
        let (client, namespace) = (self.clone(), namespace.to_owned());
        tokio::spawn(async move { client.call(method, &namespace, Vec::new()).await })
    }
}

/// A call as a guest received it.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub(crate) method: String,
    pub(crate) headers: HeaderMap,
    pub(crate) message: Vec<u8>,
}

pub(crate) type Replies = BoxStream<'static, Result<Vec<u8>, Status>>;
pub(crate) type Handler =
    Arc<dyn Fn(Call) -> BoxFuture<'static, Result<Replies, Status>> + Send + Sync>;

pub(crate) fn replies(messages: Vec<Vec<u8>>) -> Replies {
    stream::iter(messages).map(Ok).boxed()
}

/// Serves one connection. On the wire, a unary reply is a stream of one message.
pub(crate) async fn serve(stream: UnixStream, handler: Handler) {
    let service = hyper::service::service_fn(move |request: http::Request<_>| {
        let method = request.uri().path().strip_prefix(SERVICE).unwrap().to_owned();
        let (handler, headers) = (Arc::clone(&handler), request.headers().clone());
        let answer = tower::service_fn(move |request: Request<Vec<u8>>| {
            let replies = handler(Call {
                method: method.clone(),
                headers: headers.clone(),
                message: request.into_inner(),
            });
            async { replies.await.map(Response::new) }
        });
        async move {
            let mut grpc = tonic::server::Grpc::new(Raw).max_decoding_message_size(usize::MAX);
            Ok::<_, Infallible>(grpc.server_streaming(answer, request).await)
        }
    });
    let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    let _ = server.serve_connection(TokioIo::new(stream), service).await;
}
