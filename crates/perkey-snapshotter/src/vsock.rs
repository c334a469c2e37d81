//! Reaches a port in a guest through Firecracker's Unix socket: `CONNECT <port>`, then `OK <port>`.

use std::io;
use std::os::fd::AsRawFd;
use std::pin::{Pin, pin};
use std::task::{self, Poll, ready};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::{Mode, OFlags};
use tokio::io::{
    AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
    ReadBuf,
};
use tokio::net::UnixStream;
use tokio::task::yield_now;
use tokio::time::{sleep, timeout};

use crate::config::{Dialer, LONGEST_SOCKET_PATH};

/// Firecracker's longest is 14 bytes.
pub(crate) const LONGEST_LINE: usize = 64;
/// After this, a request is taken to be lost and is made again.
const ANSWER_TIME: Duration = Duration::from_secs(2);

/// How much is read from one guest before the other tasks have a turn.
const BYTES_PER_TURN: usize = 8 << 10;

/// A connection to a guest, which cannot keep the thread to itself by sending without a pause.
pub(crate) struct Stream {
    /// The buffer keeps whatever arrived together with the `OK` line.
    socket: BufReader<UnixStream>,
    read_this_turn: usize,
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.read_this_turn >= BYTES_PER_TURN {
            self.read_this_turn = 0;
            // Unlike a plain wake-up, this also lets the runtime look for other sockets' events.
            ready!(pin!(yield_now()).poll(cx));
        }
        let before = buffer.filled().len();
        let poll = Pin::new(&mut self.socket).poll_read(cx, buffer);
        self.read_this_turn += buffer.filled().len() - before;
        poll
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut task::Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

/// Connects to `port` and runs `greet` on the stream, all within the dialer's time-out.
///
/// A missing or refusing socket means that the VM is gone, and fails at once. Any other failure,
/// also that of `greet`, is retried: while a guest starts, nothing listens on the port, or a relay
/// accepts and hangs up.
pub(crate) async fn dial<T, F>(
    socket: &str,
    port: u32,
    dialer: Dialer,
    greet: impl Fn(Stream) -> F,
) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut last_problem = anyhow!("Firecracker did not answer");
    let attempts = async {
        loop {
            let attempt = match connect(socket).await {
                Ok(stream) => timeout(ANSWER_TIME, handshake(stream, port))
                    .await
                    .context("Firecracker did not answer")
                    .flatten(),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    Err(anyhow!("the socket's backlog is full"))
                }
                Err(error) => return Err(error.into()),
            };
            last_problem = match attempt {
                Ok(stream) => {
                    last_problem =
                        anyhow!("the guest accepted the connection and then did not answer");
                    match greet(stream).await {
                        Ok(greeted) => return Ok(greeted),
                        Err(problem) => problem,
                    }
                }
                Err(problem) => problem,
            };
            sleep(dialer.retry_interval).await;
        }
    };
    let outcome = timeout(dialer.timeout, attempts).await;
    outcome
        .unwrap_or_else(
            |_| Err(last_problem.context(format!("gave up after {:?}", dialer.timeout))),
        )
        .with_context(|| format!("cannot reach port {port} through {socket:?}"))
}

async fn connect(socket: &str) -> io::Result<UnixStream> {
    if socket.len() <= LONGEST_SOCKET_PATH {
        return UnixStream::connect(socket).await;
    }
    let file = rustix::fs::open(socket, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd())).await
}

async fn handshake(mut stream: UnixStream, port: u32) -> Result<Stream> {
    stream.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
    let mut socket = BufReader::with_capacity(LONGEST_LINE, stream);
    read_ok_line(&mut socket).await?;
    Ok(Stream { socket, read_this_turn: 0 })
}

pub(crate) async fn read_ok_line(stream: &mut (impl AsyncBufRead + Unpin)) -> Result<()> {
    let mut line = Vec::new();
    stream.take(LONGEST_LINE as u64).read_until(b'\n', &mut line).await?;
    ensure!(!line.is_empty(), "nothing listens on that port in the guest");
    ensure!(
        line.starts_with(b"OK ") && line.ends_with(b"\n"),
        "expected an OK line, got \"{}\"",
        line.escape_ascii()
    );
    Ok(())
}

#[tokio::test]
async fn bytes_that_arrive_with_the_ok_line_are_kept() {
    let (host, mut guest) = UnixStream::pair().unwrap();
    guest.write_all(b"OK 1\nframe").await.unwrap();
    let (mut request, mut rest) = ([0; 10], [0; 5]);
    handshake(host, 7).await.unwrap().read_exact(&mut rest).await.unwrap();
    guest.read_exact(&mut request).await.unwrap();
    assert_eq!((&request, &rest), (b"CONNECT 7\n", b"frame"));
}
