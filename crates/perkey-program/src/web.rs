//! An HTTP/1 server for health and metrics, on which no client can use up the process.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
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
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

/// The content type of a metrics page.
pub const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The limit on a request's head.
pub const LARGEST_HEAD: usize = 64 << 10;

/// To each port. The rest wait in the kernel's backlog.
const MOST_CONNECTIONS: usize = 64;
/// After a failure, which is usually a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);
/// For a request and its reply. A connection serves only one, so this bounds every wait on it.
const EXCHANGE_TIME: Duration = Duration::from_secs(120);

/// A reply, whose body may be streamed.
pub type Reply = Response<BoxBody<Bytes, hyper::Error>>;

/// A whole reply.
pub fn reply(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    let mut reply = Response::new(Full::new(body.into()).map_err(|never| match never {}).boxed());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

/// A reply of one line of text.
pub fn line(status: StatusCode, message: impl std::fmt::Display) -> Reply {
    reply(status, "text/plain; charset=utf-8", format!("{message:#}\n"))
}

/// Listens on `address`, from inside a runtime.
///
/// # Errors
///
/// If the address is taken or is not this machine's.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = std::net::TcpListener::bind(address)?;
    socket.set_nonblocking(true)?;
    TcpListener::from_std(socket)
}

/// Serves until it is dropped, which also ends its connections. So does a client's hanging up.
pub async fn serve<F>(
    listener: TcpListener,
    answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
) where
    F: Future<Output = Reply> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept(), if connections.len() < MOST_CONNECTIONS => accepted,
            Some(_) = connections.join_next() => continue,
        };
        let stream = match accepted {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        stream.set_nodelay(true).ok();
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
        });
    }
}

#[tokio::test(start_paused = true)]
async fn silent_clients_hold_the_port_only_until_their_time_is_up() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpStream;

    let listener = bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = listener.local_addr().unwrap();
    // Connected without yielding, so that the paused clock stands still until all are in the backlog.
    let connect = || std::net::TcpStream::connect(address).unwrap();
    let _silent: Vec<_> = (0..MOST_CONNECTIONS).map(|_| connect()).collect();
    let last = connect();
    last.set_nonblocking(true).unwrap();
    let mut last = TcpStream::from_std(last).unwrap();
    last.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();

    let started = tokio::time::Instant::now();
    tokio::spawn(serve(listener, async |_| line(StatusCode::OK, "ok")));
    let mut reply = String::new();
    last.read_to_string(&mut reply).await.ok();
    assert!(started.elapsed() >= EXCHANGE_TIME && reply.ends_with("ok\n"), "{reply}");
}
