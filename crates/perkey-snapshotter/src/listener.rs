//! The socket that containerd connects to.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream, lookup_host};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;

use crate::config::Network;

const LOOKUP_TIME: Duration = Duration::from_secs(30);
/// After a failure, which is usually a lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(250);

pub(crate) type Stream = Either<UnixStream, TcpStream>;

/// Accepts a limited number of connections at a time. The rest wait in the kernel's backlog.
pub(crate) struct Listener {
    /// Absent unless the socket has a file. First, so that it is removed while the socket still answers.
    _file: Option<SocketFile>,
    socket: Either<UnixListener, TcpListener>,
    permits: Arc<Semaphore>,
}

impl Listener {
    pub(crate) async fn bind(network: Network, address: &str, limit: usize) -> Result<Self> {
        let (socket, _file) = match (network, address.strip_prefix('@')) {
            (Network::Unix, Some(name)) => {
                (Either::Left(UnixListener::bind(format!("\0{name}"))?), None)
            }
            (Network::Unix, None) => {
                let (socket, file) = bind_file(Path::new(address)).await?;
                (Either::Left(socket), Some(file))
            }
            _ => (Either::Right(TcpListener::bind(resolve(network, address).await?).await?), None),
        };
        Ok(Self { _file, socket, permits: Arc::new(Semaphore::new(limit)) })
    }

    /// The port, if this is TCP.
    pub(crate) fn port(&self) -> Option<u16> {
        let Either::Right(socket) = &self.socket else { return None };
        socket.local_addr().ok().map(|address| address.port())
    }

    /// The next connection, which counts against the limit until its permit is dropped.
    pub(crate) async fn accept(&self) -> (Stream, OwnedSemaphorePermit) {
        let permit =
            Arc::clone(&self.permits).acquire_owned().await.expect("the semaphore is never closed");
        loop {
            let accepted = match &self.socket {
                Either::Left(socket) => {
                    socket.accept().await.map(|(stream, _)| Either::Left(stream))
                }
                Either::Right(socket) => socket.accept().await.and_then(|(stream, _)| {
                    stream.set_nodelay(true).map(|()| Either::Right(stream))
                }),
            };
            match accepted {
                Ok(stream) => return (stream, permit),
                Err(error) => tracing::warn!("cannot accept a connection: {error}"),
            }
            sleep(ACCEPT_PAUSE).await;
        }
    }
}

/// Finds `HOST:PORT`, in IPv4 if there is a choice. An empty host is every interface.
pub(crate) async fn resolve(network: Network, address: &str) -> Result<SocketAddr> {
    let address = match address.strip_prefix(':').filter(|port| !port.contains(':')) {
        Some(port) if network == Network::Tcp6 => &format!("[::]:{port}"),
        Some(port) => &format!("0.0.0.0:{port}"),
        None => address,
    };
    let found = timeout(LOOKUP_TIME, lookup_host(address))
        .await
        .context("the name server did not answer")??;
    let unwanted =
        |found: &SocketAddr| network == if found.is_ipv4() { Network::Tcp6 } else { Network::Tcp4 };
    found
        .filter(|found| !unwanted(found))
        .min_by_key(SocketAddr::is_ipv6)
        .context("the host has no address of that kind")
}

async fn bind_file(path: &Path) -> Result<(UnixListener, SocketFile)> {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder).context("cannot make its folder")?;
    // Two starts at once could both find a dead socket, and the second remove the first's new one.
    // Where the folder cannot be locked, that small risk is better than not starting.
    let lock = File::open(folder).ok();
    for _ in 0..100 {
        match lock.as_ref().map(File::try_lock) {
            Some(Err(fs::TryLockError::WouldBlock)) => sleep(Duration::from_millis(20)).await,
            _ => break,
        }
    }

    if let Ok(existing) = fs::symlink_metadata(path) {
        ensure!(
            existing.file_type().is_socket(),
            "something other than a socket is there; move it or choose another path"
        );
        match UnixStream::connect(path).await.map_err(|error| (error.kind(), error)) {
            Err((ErrorKind::ConnectionRefused, _)) => {
                fs::remove_file(path).context("cannot remove the dead socket that is there")?;
                tracing::info!("replacing a socket on which nothing listens");
            }
            Ok(_) | Err((ErrorKind::WouldBlock, _)) => {
                bail!("another program is listening there; stop it first")
            }
            Err((ErrorKind::NotFound, _)) => {}
            Err((_, error)) => {
                return Err(error)
                    .context("cannot tell whether the socket that is there is in use");
            }
        }
    }
    let socket = UnixListener::bind(path)?;
    Ok((socket, SocketFile { path: path.to_owned(), inode: fs::symlink_metadata(path)?.ino() }))
}

/// Removes the socket's file on drop, unless another has taken its place.
struct SocketFile {
    path: PathBuf,
    inode: u64,
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|now| now.ino() == self.inode) {
            // The next start replaces a file that stays.
            let _ = fs::remove_file(&self.path);
        }
    }
}
