//! Closes a resource. Only the drop of a slot's last reference leads here, so it happens once.

use std::pin::pin;
use std::sync::Arc;

use tracing::{Instrument, Span};

use super::isolate::Isolated;
use super::manager::Manager;
use super::shared::Shared;
use super::slot::Unreferenced;
use super::spawner::{Spawner, poll_then_spawn};
use crate::sync::Mutex;

/// Dropping this, run or not, counts the slot as finished. Fields drop in order, so the resource and the key are gone
/// by then.
pub(super) struct Close<M: Manager> {
    unreferenced: Unreferenced<M>,
    finish: FinishOnDrop<M>,
}

struct FinishOnDrop<M: Manager>(Arc<Shared<M>>);

impl<M: Manager> Drop for FinishOnDrop<M> {
    fn drop(&mut self) {
        self.0.finish_one();
    }
}

impl<M: Manager> Close<M> {
    pub(super) fn new(shared: Arc<Shared<M>>, unreferenced: Unreferenced<M>) -> Self {
        Self { unreferenced, finish: FinishOnDrop(shared) }
    }

    pub(super) async fn run(mut self) {
        let (Unreferenced { resource, key, span, .. }, shared) =
            (&mut self.unreferenced, &self.finish.0);
        let Some(resource) = resource.take() else { return };
        let close = async { shared.manager.close(key.get(), resource.into_inner()).await };
        let close = pin!(close.instrument(span.take().unwrap_or_else(Span::none)));
        if let Err(message) = Isolated::new(close).await {
            tracing::error!(panic = message, "closing a resource panicked");
        }
        shared.counters.closed.add();
    }
}

/// Closes that one task will start together. A full cache evicts on every miss, and a task for each
/// close would wake another thread each time. A close that has to wait still gets a task of its own.
pub(super) struct Batch<M: Manager>(Mutex<Vec<Close<M>>>);

impl<M: Manager> Batch<M> {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::default()))
    }

    pub(super) fn push(self: &Arc<Self>, close: Close<M>, spawner: &Spawner) {
        let mut closes = self.0.lock();
        closes.push(close);
        if closes.len() == 1 {
            drop(closes);
            let mut drain = DrainOnDrop(Some(Arc::clone(self)));
            spawner.spawn(async move {
                drain.take().into_iter().for_each(|close| poll_then_spawn(close.run()))
            });
        }
    }
}

/// Empties a batch once, even if its task is dropped before it has run.
struct DrainOnDrop<M: Manager>(Option<Arc<Batch<M>>>);

impl<M: Manager> DrainOnDrop<M> {
    fn take(&mut self) -> Vec<Close<M>> {
        self.0.take().map(|batch| std::mem::take(&mut *batch.0.lock())).unwrap_or_default()
    }
}

impl<M: Manager> Drop for DrainOnDrop<M> {
    fn drop(&mut self) {
        self.take();
    }
}
