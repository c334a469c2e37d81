//! A VM: a relay that answers Firecracker's handshake on a Unix socket, and a guest behind it.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, copy_bidirectional};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::grpc::{self, Call, Handler, Replies, replies};

pub(crate) const SNAPSHOTTER_PORT: u32 = 10_000;
pub(crate) const METRICS_PORT: u32 = 10_002;
pub(crate) const OK: &[u8] = b"OK 1073741824\n";

/// Takes over a connection after its `CONNECT` line.
type Script = Arc<dyn Fn(UnixStream) -> BoxFuture<'static, io::Result<()>> + Send + Sync>;

#[derive(Default)]
struct State {
    scripts: Mutex<HashMap<u32, Script>>,
    handlers: Mutex<HashMap<String, Handler>>,
    calls: Mutex<Vec<Call>>,
    accepted: AtomicUsize,
    open: AtomicUsize,
    cut: Mutex<CancellationToken>,
}

/// Dropping it closes its connections and removes its socket. Unless told otherwise, its guest
/// answers every call with one empty message.
pub(crate) struct Vm {
    pub(crate) socket: PathBuf,
    state: Arc<State>,
    _relay: AbortOnDropHandle<()>,
}

impl Vm {
    pub(crate) fn start(folder: &Path, name: &str) -> Self {
        static STARTED: AtomicUsize = AtomicUsize::new(0);
        let socket = folder.join(format!("{name}#{}.vsock", STARTED.fetch_add(1, SeqCst)));
        let (listener, state) = (UnixListener::bind(&socket).unwrap(), Arc::<State>::default());
        let shared = Arc::clone(&state);
        let relay = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (stream, state) = (listener.accept().await.unwrap().0, Arc::clone(&shared));
                state.accepted.fetch_add(1, SeqCst);
                state.open.fetch_add(1, SeqCst);
                let cut = state.cut.lock().unwrap().clone();
                connections.spawn(async move {
                    cut.run_until_cancelled(connect(stream, &state)).await;
                    state.open.fetch_sub(1, SeqCst);
                });
            }
        });
        Self { socket, state, _relay: AbortOnDropHandle::new(relay) }
    }

    /// Answers `method`, or with `"*"` every method that has no handler of its own.
    pub(crate) fn on<F>(&self, method: &str, handler: impl Fn(Call) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Replies, Status>> + Send + 'static,
    {
        self.state
            .handlers
            .lock()
            .unwrap()
            .insert(method.into(), Arc::new(move |call| handler(call).boxed()));
    }

    pub(crate) fn answer(&self, method: &str, outcome: Result<Vec<Vec<u8>>, Status>) {
        self.on(method, move |_| std::future::ready(outcome.clone().map(replies)));
    }

    pub(crate) fn hang(&self, method: &str) {
        self.on(method, |_| std::future::pending());
    }

    /// Replaces the relay and the guest on one port.
    pub(crate) fn script<F>(
        &self,
        port: u32,
        script: impl Fn(UnixStream) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        self.state
            .scripts
            .lock()
            .unwrap()
            .insert(port, Arc::new(move |stream| script(stream).boxed()));
    }

    pub(crate) fn unscript(&self) {
        self.state.scripts.lock().unwrap().clear();
    }

    /// Serves an HTTP reply on the metrics port, to a request for `/metrics` on `localhost`.
    pub(crate) fn serve_metrics(&self, reply: String) {
        self.script(METRICS_PORT, move |mut stream| {
            let reply = reply.clone();
            async move {
                stream.write_all(OK).await?;
                let request = read_until(&mut stream, "\r\n\r\n").await?;
                assert!(
                    request.starts_with("GET /metrics ") && request.contains("host: localhost\r\n")
                );
                stream.write_all(reply.as_bytes()).await
            }
        });
    }

    /// Closes the open connections, as a restart of the guest's snapshotter does.
    pub(crate) fn cut(&self) {
        std::mem::take(&mut *self.state.cut.lock().unwrap()).cancel();
    }

    pub(crate) fn calls(&self, method: &str) -> Vec<Call> {
        self.state
            .calls
            .lock()
            .unwrap()
            .iter()
            .filter(|call| call.method == method)
            .cloned()
            .collect()
    }

    pub(crate) fn accepted(&self) -> usize {
        self.state.accepted.load(SeqCst)
    }

    pub(crate) fn open(&self) -> usize {
        self.state.open.load(SeqCst)
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.socket);
    }
}

async fn connect(mut stream: UnixStream, state: &Arc<State>) -> io::Result<()> {
    let line = read_until(&mut stream, "\n").await?;
    let port: u32 = line.strip_prefix("CONNECT ").unwrap().trim_end().parse().unwrap();
    let script = state.scripts.lock().unwrap().get(&port).cloned();
    match script {
        Some(script) => script(stream).await,
        None if port == SNAPSHOTTER_PORT => {
            let state = Arc::clone(state);
            let handler: Handler = Arc::new(move |call| {
                state.calls.lock().unwrap().push(call.clone());
                let handlers = state.handlers.lock().unwrap();
                let handler = handlers.get(&call.method).or(handlers.get("*"));
                handler.map_or_else(
                    || async { Ok(replies(vec![vec![]])) }.boxed(),
                    |handler| handler(call),
                )
            });
            let (mut host_side, guest_side) = UnixStream::pair()?;
            let _guest = AbortOnDropHandle::new(tokio::spawn(grpc::serve(guest_side, handler)));
            stream.write_all(OK).await?;
            copy_bidirectional(&mut stream, &mut host_side).await.map(drop)
        }
        None => Ok(()),
    }
}

pub(crate) async fn read_until(stream: &mut UnixStream, end: &str) -> io::Result<String> {
    let mut text = String::new();
    while !text.ends_with(end) {
        text.push(stream.read_u8().await?.into());
    }
    Ok(text)
}

/// Sends `bytes`, and then nothing until the other side hangs up.
pub(crate) async fn say(mut stream: UnixStream, bytes: impl AsRef<[u8]>) -> io::Result<()> {
    stream.write_all(bytes.as_ref()).await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}

/// Sends `first`, and then `repeated` until the other side hangs up.
pub(crate) async fn flood(
    mut stream: impl AsyncWrite + Unpin,
    first: &[u8],
    repeated: &[u8],
) -> io::Result<()> {
    stream.write_all(first).await?;
    let block = repeated.repeat(1 + 65_536 / repeated.len());
    loop {
        stream.write_all(&block).await?;
    }
}
