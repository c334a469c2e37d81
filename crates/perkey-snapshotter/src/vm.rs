//! One cache entry per VM, which owns its connection and its metrics proxy.

use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Context;
use bytes::Bytes;
use perkey::cache::{Handle, Manager, ResourceCache};
use tokio::select;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{info, warn};

use crate::collection::GcState;
use crate::config::Dialer;
use crate::grpc::{self, Code, Status};
use crate::guest::{CallError, Connection, Reply};
use crate::locks::Breaker;
use crate::messages::{self, Method};
use crate::metrics::{Ports, Proxy};
use crate::namespace::Namespace;
use crate::resolver::{Address, LookupError, Resolver};

pub(crate) type Cache = ResourceCache<VmManager>;

pub(crate) struct VmManager {
    pub(crate) resolver: Resolver,
    pub(crate) dialer: Dialer,
    /// Absent if metrics are off.
    pub(crate) ports: Option<Arc<Ports>>,
    pub(crate) lock_timeout: Duration,
    /// Whether a VM that fails a health check leaves the cache. Its open calls end either way.
    pub(crate) evicts: bool,
    pub(crate) breaker: Breaker,
}

pub(crate) struct Vm {
    pub(crate) address: Address,
    gc_state: Mutex<GcState>,
    /// When slow calls may next cause a health check. The call that holds this lock makes the checks
    /// for all of them.
    next_check: tokio::sync::Mutex<Instant>,
    failed_check: Notify,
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

impl Manager for VmManager {
    type Key = Namespace;
    type Resource = Vm;
    type Error = anyhow::Error;

    async fn create(&self, namespace: &Namespace) -> anyhow::Result<Vm> {
        let vm =
            self.connect(namespace).await.inspect_err(|error| warn!(%namespace, "{error:#}"))?;
        self.breaker.reset(namespace);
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
        if !self.answers(namespace, vm, self.dialer).await {
            return false;
        }
        match self.resolver.lookup(namespace).await {
            Ok(address) if address != vm.address => {
                info!(%namespace, "evicting the VM: the resolver gives a new address or new labels");
                return false;
            }
            Ok(_) => {}
            // firecracker-containerd's resolver answers 404 for any failure of its own.
            Err(error) => {
                warn!(%namespace, "keeping the VM, which still answers: {:#}", anyhow::Error::from(error));
            }
        }
        true
    }
}

impl VmManager {
    async fn connect(&self, namespace: &Namespace) -> anyhow::Result<Vm> {
        let address = self.resolver.lookup(namespace).await?;
        let connection = Connection::open(&address, self.dialer).await?.into();
        Ok(Vm {
            address,
            connection,
            gc_state: Mutex::default(),
            next_check: Instant::now().into(),
            failed_check: Notify::new(),
            proxy: Mutex::default(),
        })
    }

    /// The port of the VM's metrics proxy, which is started if it has none and one is free.
    pub(crate) fn metrics_port(&self, vm: &Vm) -> Option<u16> {
        let mut proxy = vm.proxy.lock().unwrap_or_else(PoisonError::into_inner);
        if proxy.is_none() {
            *proxy = Proxy::start(self.ports.as_ref()?, &vm.address, self.dialer);
        }
        proxy.as_ref().map(Proxy::port)
    }

    /// Whether the guest's snapshotter answers on a new connection. If not, its open calls end.
    ///
    /// A ping on the old connection would not do, since Go's gRPC servers hang up on repeated ones.
    async fn answers(&self, namespace: &Namespace, vm: &Vm, dialer: Dialer) -> bool {
        let Err(error) = Connection::open(&vm.address, dialer).await else { return true };
        info!(%namespace, evicted = self.evicts, "the VM failed its health check: {error:#}");
        vm.failed_check.notify_waiters();
        false
    }

    /// Repeats the health check until one fails. Checks are a quarter of `lock_timeout` apart and
    /// may take the other three quarters, so a frozen VM is found within `lock_timeout`.
    async fn check_until_failure(&self, namespace: &Namespace, vm: &Vm) {
        let pause = self.lock_timeout / 4;
        let dialer = Dialer { timeout: self.dialer.timeout.min(pause * 3), ..self.dialer };
        sleep(pause).await;
        let mut next_check = vm.next_check.lock().await;
        loop {
            sleep_until(*next_check).await;
            if !Box::pin(self.answers(namespace, vm, dialer)).await {
                return;
            }
            *next_check = Instant::now() + pause;
        }
    }

    /// Whether the resolver says that a VM which cannot be reached is gone or elsewhere.
    async fn has_left(&self, namespace: &Namespace, vm: &Vm) -> bool {
        let left = match self.resolver.lookup(namespace).await {
            Ok(address) => address != vm.address,
            Err(error) => matches!(error, LookupError::Gone),
        };
        if left {
            info!(%namespace, "evicting the VM: it cannot be reached, and is gone or has moved");
        }
        left
    }
}

pub(crate) fn unavailable(namespace: &Namespace, error: impl std::fmt::Display) -> Status {
    Status::new(
        Code::UNAVAILABLE,
        format_args!("the VM of namespace {namespace} is unavailable: {error:#}"),
    )
}

/// Why a VM did not take a call.
enum SendError {
    /// Its connection is broken, and a new one cannot be made.
    Unreachable(anyhow::Error),
    Failed(Status),
}

impl SendError {
    fn into_status(self, namespace: &Namespace) -> Status {
        match self {
            Self::Unreachable(error) => unavailable(namespace, error),
            Self::Failed(status) => status,
        }
    }
}

impl Vm {
    pub(crate) fn gc_state(&self) -> MutexGuard<'_, GcState> {
        self.gc_state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends a call, on a new connection if the guest has closed the old one.
    async fn send(
        &self,
        namespace: &Namespace,
        call: &Call,
        dialer: Dialer,
    ) -> Result<Reply, SendError> {
        let request = messages::with_snapshotter(&call.request, &self.address.socket);
        let framed = grpc::frame(&request.map_err(|error| SendError::Failed(error.into()))?);
        let mut broken = None;
        for _ in 0..2 {
            let connection =
                self.connection(broken.as_ref(), dialer).await.map_err(SendError::Unreachable)?;
            match Arc::clone(&connection)
                .call(namespace, call.method, framed.clone(), call.deadline)
                .await
            {
                Ok(reply) => return Ok(reply),
                Err(CallError::Failed(status)) => return Err(SendError::Failed(status)),
                Err(CallError::NotSent) => broken = Some(connection),
            }
        }
        Err(SendError::Unreachable(anyhow::anyhow!("the guest accepts connections but no calls")))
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
            // Boxed, as is the lookup below, to keep this rare future out of every call's task.
            *current = Box::pin(Connection::open(&self.address, dialer)).await?;
        }
        Ok(Arc::clone(&current))
    }
}

/// Waits for `work`, unless the VM fails a health check first. While `work` is slow, the VM is
/// checked every few seconds.
///
/// The caller pins `work`, since taking it by value would double the size of each call's task.
pub(crate) async fn while_healthy<T>(
    cache: &Cache,
    vm: &Handle<VmManager>,
    work: impl Future<Output = Result<T, Status>> + Unpin,
) -> Result<T, Status> {
    let (manager, namespace) = (cache.manager(), Handle::key(vm));
    select! {
        biased;
        outcome = work => return outcome,
        () = vm.failed_check.notified() => {}
        () = manager.check_until_failure(namespace, vm) => {}
    }
    if manager.evicts {
        Handle::invalidate(vm);
    }
    Err(unavailable(namespace, "it failed its health check"))
}

/// Sends a call to this VM, even if its namespace has moved to another.
pub(crate) async fn send(
    cache: &Cache,
    vm: &Handle<VmManager>,
    call: &Call,
) -> Result<Reply, Status> {
    try_send(cache, vm, call).await.map_err(|error| error.into_status(Handle::key(vm)))
}

async fn try_send(cache: &Cache, vm: &Handle<VmManager>, call: &Call) -> Result<Reply, SendError> {
    let sent = async { Ok(vm.send(Handle::key(vm), call, cache.manager().dialer).await) };
    while_healthy(cache, vm, pin!(sent)).await.map_err(SendError::Failed)?
}

/// Sends a call to a namespace's VM, connecting first if need be. Keep the handle while reading the reply.
pub(crate) async fn send_to(
    cache: &Cache,
    namespace: &Namespace,
    call: &Call,
) -> Result<(Reply, Handle<VmManager>), Status> {
    let manager = cache.manager();
    let get = async || cache.get(namespace).await.map_err(|error| unavailable(namespace, error));
    let vm = get().await?;
    match try_send(cache, &vm, call).await {
        Ok(reply) => Ok((reply, vm)),
        // A namespace whose VM was replaced need not wait for the next health check.
        Err(SendError::Unreachable(_)) if Box::pin(manager.has_left(namespace, &vm)).await => {
            Handle::invalidate(&vm);
            drop(vm);
            let vm = get().await?;
            Ok((send(cache, &vm, call).await?, vm))
        }
        Err(error) => Err(error.into_status(namespace)),
    }
}
