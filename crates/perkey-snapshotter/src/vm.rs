//! One cache entry per VM, which owns its connection and its metrics proxy.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Context;
use bytes::Bytes;
use perkey::cache::{Handle, Manager, ResourceCache};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use crate::collection::Ledger;
use crate::config::Dialer;
use crate::grpc::{self, Code, Status};
use crate::guest::{CallError, Connection, Reply};
use crate::messages::{self, Method};
use crate::metrics::{Ports, Proxy};
use crate::namespace::Namespace;
use crate::resolver::{Address, LookupError, Resolver};
use crate::vsock;

pub(crate) type Cache = ResourceCache<Vms>;

pub(crate) struct Vms {
    pub(crate) resolver: Resolver,
    pub(crate) dialer: Dialer,
    /// Absent if metrics are off.
    pub(crate) ports: Option<Arc<Ports>>,
}

pub(crate) struct Vm {
    pub(crate) address: Address,
    pub(crate) ledger: Ledger,
    /// Locked while it is being replaced, so that callers share one dial.
    connection: tokio::sync::Mutex<Arc<Connection>>,
    /// Absent while the VM has no metrics port here.
    proxy: Mutex<Option<Proxy>>,
}

/// A request on its way to a guest.
#[derive(Clone)]
pub(crate) struct Call {
    pub(crate) method: Method,
    pub(crate) request: Bytes,
    /// The caller's own, to be passed on.
    pub(crate) deadline: Option<Instant>,
}

impl Manager for Vms {
    type Key = Namespace;
    type Resource = Vm;
    type Error = anyhow::Error;

    async fn create(&self, namespace: &Namespace) -> anyhow::Result<Vm> {
        let vm =
            self.connect(namespace).await.inspect_err(|error| warn!(%namespace, "{error:#}"))?;
        let metrics_port = self.metrics_port(&vm);
        if self.ports.is_some() && metrics_port.is_none() {
            match vm.address.metrics_port {
                Some(_) => {
                    warn!(%namespace, "no port in snapshotter.metrics.port_range is free; this VM's metrics wait for one")
                }
                None => {
                    warn!(%namespace, "the resolver gave no usable metrics_port; this VM's metrics are not served")
                }
            }
        }
        info!(%namespace, socket = %vm.address.socket, metrics_port, "connected");
        Ok(vm)
    }

    async fn close(&self, namespace: &Namespace, vm: Vm) {
        if let Some(proxy) = vm.proxy.into_inner().unwrap_or_else(PoisonError::into_inner) {
            proxy.stop().await;
        }
        tracing::debug!(%namespace, "closed");
    }

    async fn check(&self, namespace: &Namespace, vm: &Vm) -> bool {
        if self.has_left(namespace, vm).await {
            return false;
        }
        let probe =
            vsock::dial(&vm.address.socket, vm.address.snapshotter_port, self.dialer, async |_| {
                Ok(())
            });
        probe.await.inspect_err(|error| info!(%namespace, "evicting the VM: {error:#}")).is_ok()
    }
}

impl Vms {
    async fn connect(&self, namespace: &Namespace) -> anyhow::Result<Vm> {
        let address = self.resolver.lookup(namespace).await?;
        let connection = Connection::open(&address, self.dialer).await?.into();
        Ok(Vm { address, connection, ledger: Ledger::default(), proxy: Mutex::default() })
    }

    /// The port of the VM's metrics proxy, which is started if it has none and one is free.
    pub(crate) fn metrics_port(&self, vm: &Vm) -> Option<u16> {
        let mut proxy = vm.proxy.lock().unwrap_or_else(PoisonError::into_inner);
        if proxy.is_none() {
            *proxy = Proxy::start(self.ports.as_ref()?, &vm.address, self.dialer);
        }
        proxy.as_ref().map(Proxy::port)
    }

    /// Whether the resolver says that the VM is gone or elsewhere. Its own failure says neither.
    async fn has_left(&self, namespace: &Namespace, vm: &Vm) -> bool {
        match self.resolver.lookup(namespace).await {
            Ok(address) if address == vm.address => return false,
            Err(LookupError::Outage(error)) => {
                warn!(%namespace, "the resolver failed, which is no reason to evict the VM: {error:#}");
                return false;
            }
            Ok(_) => {
                info!(%namespace, "evicting the VM: the resolver gives a new address or new labels")
            }
            Err(gone @ LookupError::Gone) => info!(%namespace, "evicting the VM: {gone}"),
        }
        true
    }
}

fn unavailable(namespace: &Namespace, error: impl std::fmt::Display) -> Status {
    Status::new(
        Code::UNAVAILABLE,
        format_args!("the VM of namespace {namespace} is unavailable: {error:#}"),
    )
}

/// Why a VM did not take a call.
enum Refusal {
    /// Its connection is broken, and a new one cannot be made.
    Unreachable(anyhow::Error),
    Failed(Status),
}

impl Refusal {
    fn into_status(self, namespace: &Namespace) -> Status {
        match self {
            Self::Unreachable(error) => unavailable(namespace, error),
            Self::Failed(status) => status,
        }
    }
}

impl Vm {
    /// Sends a call, on a new connection if the guest has closed the old one.
    async fn send(&self, call: &Call, dialer: Dialer) -> Result<Reply, Refusal> {
        let request = messages::with_snapshotter(&call.request, &self.address.socket);
        let framed = grpc::frame(&request.map_err(|error| Refusal::Failed(error.into()))?);
        let mut broken = None;
        for _ in 0..2 {
            let connection =
                self.connection(broken.as_ref(), dialer).await.map_err(Refusal::Unreachable)?;
            match Arc::clone(&connection).call(call.method, framed.clone(), call.deadline).await {
                Ok(reply) => return Ok(reply),
                Err(CallError::Failed(status)) => return Err(Refusal::Failed(status)),
                Err(CallError::NotSent) => broken = Some(connection),
            }
        }
        Err(Refusal::Unreachable(anyhow::anyhow!("the guest accepts connections but no calls")))
    }

    /// The current connection, or a new one if that is the `broken` one.
    async fn connection(
        &self,
        broken: Option<&Arc<Connection>>,
        dialer: Dialer,
    ) -> anyhow::Result<Arc<Connection>> {
        let mut current = timeout(dialer.timeout, self.connection.lock())
            .await
            .context("cannot reconnect to the guest")?;
        if broken.is_some_and(|broken| Arc::ptr_eq(broken, &current)) {
            // Boxed, as is the lookup below, so that every call need not carry the room for it.
            *current = Box::pin(Connection::open(&self.address, dialer)).await?;
        }
        Ok(Arc::clone(&current))
    }
}

/// Sends a call to this very VM.
pub(crate) async fn send(cache: &Cache, vm: &Handle<Vms>, call: &Call) -> Result<Reply, Status> {
    vm.send(call, cache.manager().dialer)
        .await
        .map_err(|refusal| refusal.into_status(Handle::key(vm)))
}

/// Sends a call to a namespace's VM, connecting first if need be. Keep the handle while reading the reply.
pub(crate) async fn send_to(
    cache: &Cache,
    namespace: &Namespace,
    call: &Call,
) -> Result<(Reply, Handle<Vms>), Status> {
    let vms = cache.manager();
    let get = async || cache.get(namespace).await.map_err(|error| unavailable(namespace, error));
    let vm = get().await?;
    match vm.send(call, vms.dialer).await {
        Ok(reply) => Ok((reply, vm)),
        // A namespace whose VM was replaced need not wait for the next health check.
        Err(Refusal::Unreachable(_)) if Box::pin(vms.has_left(namespace, &vm)).await => {
            Handle::invalidate(&vm);
            drop(vm);
            let vm = get().await?;
            Ok((send(cache, &vm, call).await?, vm))
        }
        Err(refusal) => Err(refusal.into_status(namespace)),
    }
}
