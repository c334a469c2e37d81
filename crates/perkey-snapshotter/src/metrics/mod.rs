//! What Prometheus talks to: a proxy for each VM, their discovery, and this program's own figures.

mod discovery;
mod own;
mod ports;
mod proxy;

pub(crate) use discovery::start as start_discovery;
pub(crate) use own::Own;
pub(crate) use ports::Ports;
pub(crate) use proxy::Proxy;
