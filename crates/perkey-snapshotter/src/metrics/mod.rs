//! What Prometheus talks to: a proxy for each VM, and this program's own figures.

mod daemon;
mod ports;
mod proxy;

pub(crate) use daemon::DaemonMetrics;
pub(crate) use ports::Ports;
pub(crate) use proxy::Proxy;
