//! Starts tasks: on a tokio runtime or, in a model, each on a loom thread.

use std::task::{Context, Waker};

use tracing::Instrument;

/// Polls `task` once, and spawns it on the current runtime only if it has to wait.
pub(super) fn poll_then_spawn(task: impl Future<Output = ()> + Send + 'static) {
    let mut task = Box::pin(task);
    if task.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
        Spawner::current().spawn(task.in_current_span());
    }
}

#[cfg(not(all(test, loom)))]
pub(super) struct Spawner(tokio::runtime::Handle);

#[cfg(not(all(test, loom)))]
impl Spawner {
    /// Panics outside a runtime.
    pub(super) fn current() -> Self {
        Self(tokio::runtime::Handle::current())
    }

    pub(super) fn is_available() -> bool {
        tokio::runtime::Handle::try_current().is_ok()
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        self.0.id() == other.0.id()
    }

    /// A runtime that has ended drops the task at once.
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.0.spawn(task);
    }
}

#[cfg(all(test, loom))]
pub(super) struct Spawner;

#[cfg(all(test, loom))]
impl Spawner {
    pub(super) fn current() -> Self {
        Self
    }

    pub(super) fn is_available() -> bool {
        true
    }

    pub(super) fn is(&self, _: &Self) -> bool {
        true
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        loom::thread::spawn(|| loom::future::block_on(task));
    }
}
