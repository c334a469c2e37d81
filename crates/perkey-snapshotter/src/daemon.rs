//! Starts the parts, and stops them in order.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use perkey_program::signals::Shutdown;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::select;
use tokio::signal::unix::SignalKind;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use tracing::{debug, info, warn};

use crate::config::Config;
use crate::listener::Listener;
use crate::locks::Breaker;
use crate::metrics::{DaemonMetrics, Ports};
use crate::resolver::Resolver;
use crate::service::Service;
use crate::vm::{Cache, VmManager};
use crate::{discovery, server};

const MOST_CONNECTIONS: usize = 1024;
const DRAIN_TIME: Duration = Duration::from_secs(30);

pub(crate) fn run(config: Config) -> Result<()> {
    // Each VM takes two descriptors, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }) {
        warn!("cannot raise the limit on open files: {error}");
    }
    // A call is so little work that handing it between threads would take longer than doing it.
    perkey_program::block_on(serve(config)).context("cannot start the runtime")?
}

async fn serve(config: Config) -> Result<()> {
    let mut shutdown = Shutdown::catch(&[SignalKind::hangup(), SignalKind::quit()])
        .context("cannot catch signals")?;
    let listener =
        Listener::bind(config.network, &config.address, MOST_CONNECTIONS).await.with_context(
            || format!("snapshotter.listener.address: cannot listen on {:?}", config.address),
        )?;
    let ports = match &config.metrics {
        Some(metrics) => Some(Arc::new(Ports::new(metrics).await?)),
        None => None,
    };
    let resolver = Resolver::new(config.resolver, config.dialer.timeout)?;
    let builder = Cache::builder(VmManager {
        resolver,
        dialer: config.dialer,
        ports: ports.clone(),
        lock_timeout: config.lock_timeout,
        evicts: config.check_interval.is_some(),
        breaker: Breaker::new(config.lock_timeout),
    });
    let cache = config
        .check_interval
        .into_iter()
        .fold(builder, |builder, every| builder.check_interval(every))
        .build();
    let service = Arc::new(Service {
        cache,
        metrics: DaemonMetrics::new(),
        call_timeout: config.call_timeout,
        gc_timeout: config.gc_timeout,
    });
    let discovery = match ports.zip(config.metrics.and_then(|metrics| metrics.discovery_port)) {
        Some((ports, port)) => {
            Some(AbortOnDropHandle::new(discovery::start(ports, port, Arc::clone(&service))?))
        }
        None => None,
    };
    info!(address = %config.address, port = listener.port(), version = %env!("CARGO_PKG_VERSION"), "listening");
    if let Err(error) = tell_systemd("READY=1") {
        warn!("cannot tell systemd that the service is ready: {error}");
    }

    let (connections, stopping) = (TaskTracker::new(), CancellationToken::new());
    loop {
        let (stream, permit) = select! {
            accepted = listener.accept() => accepted,
            () = shutdown.requested() => break,
        };
        let served = server::serve(stream, Arc::clone(&service), stopping.clone());
        connections.spawn(async move {
            served.await.unwrap_or_else(|error| debug!("a client's connection failed: {error}"));
            drop(permit);
        });
    }

    drop((listener, discovery));
    stopping.cancel();
    connections.close();
    info!("stopping once the open calls have ended");
    select! {
        () = async { connections.wait().await; service.cache.shutdown().await } => info!("stopped"),
        () = tokio::time::sleep(DRAIN_TIME) => warn!("cutting off what is still open after {DRAIN_TIME:?}"),
        () = shutdown.requested() => warn!("cutting off what is still open, on a second signal"),
    }
    Ok(())
}

fn tell_systemd(state: &str) -> std::io::Result<()> {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    let sender = UnixDatagram::unbound()?;
    sender.set_write_timeout(Some(Duration::from_secs(5)))?;
    sender.send_to_addr(state.as_bytes(), &address).map(drop)
}
