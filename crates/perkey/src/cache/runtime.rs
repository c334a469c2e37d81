//! A cache's tie to each tokio runtime that it is used on.
//!
//! A resource belongs to the runtime on which it was first asked for: its sockets and timers are there,
//! and so are the tasks that create, check and close it. One task per runtime evicts what is idle or old.
//! That task is dropped when the runtime ends, which takes all its resources out of the cache.

use std::future::poll_fn;
use std::pin::pin;
use std::ptr;
use std::sync::{Arc, Weak};

use tokio::sync::Notify;
use tokio::time::Instant;

use super::age::Deadlines;
use super::close::{Batch, Close};
use super::idle::evict_idle;
use super::isolate::Isolated;
use super::manager::Manager;
use super::shared::Shared;
use super::slot::{Owner, Slot, SlotRef, Unreferenced};
use super::spawner::Spawner;
use super::stats::Cause;
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{MODELLED, Mutex};

pub(super) struct Runtime<M: Manager> {
    pub(super) shared: Arc<Shared<M>>,
    pub(super) spawner: Spawner,
    /// Read under a shard's lock before an entry is marked ready, so the end misses none.
    ended: AtomicBool,
    /// Tells the sweeps that a resource was cached.
    pub(super) added: Notify,
    pub(super) deadlines: Arc<Deadlines<M>>,
    /// The closes of resources that were evicted for capacity.
    displaced: Arc<Batch<M>>,
}

pub(super) struct Runtimes<M: Manager>(Mutex<Vec<Weak<Runtime<M>>>>);

impl<M: Manager> Runtimes<M> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    /// The caller's runtime, or `None` if it is ending.
    pub(super) fn current(&self, shared: &Arc<Shared<M>>) -> Option<Arc<Runtime<M>>> {
        let spawner = Spawner::current();
        let mut known = self.0.lock();
        let is_current = |runtime: &Arc<Runtime<M>>| runtime.spawner.is(&spawner);
        if let Some(runtime) = known.iter().filter_map(Weak::upgrade).find(is_current) {
            return (!runtime.has_ended()).then_some(runtime);
        }
        let (shared, ended) = (Arc::clone(shared), AtomicBool::new(false));
        let runtime = Arc::new(Runtime {
            shared,
            spawner,
            ended,
            added: Notify::new(),
            deadlines: Deadlines::new(),
            displaced: Batch::new(),
        });
        known.retain(|runtime| runtime.strong_count() > 0);
        known.push(Arc::downgrade(&runtime));
        drop(known);
        // loom allows few threads, and its models have no idle time and no runtime that ends, so they do without this
        // task.
        if !MODELLED {
            runtime.spawner.spawn(EndOnDrop(Arc::clone(&runtime)).run());
        }
        (!runtime.has_ended()).then_some(runtime)
    }
}

impl<M: Manager> Runtime<M> {
    pub(super) fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }

    /// Called by a task that finds itself dropped unfinished, which only the end of its runtime does.
    pub(super) fn mark_ended(&self) {
        self.ended.store(true, Ordering::Release);
    }

    fn owns(&self, slot: &Slot<M>) -> bool {
        ptr::addr_eq(Arc::as_ptr(&slot.owner), self)
    }
}

struct EndOnDrop<M: Manager>(Arc<Runtime<M>>);

impl<M: Manager> EndOnDrop<M> {
    /// Ends when the cache shuts down.
    async fn run(self) {
        let Runtime { shared, added, deadlines, .. } = &*self.0;
        let mut idle = pin!(never_ending(async {
            if let Some(time) = shared.options.idle_time {
                evict_idle(shared, time, added, |slot| self.0.owns(slot)).await;
            }
        }));
        let mut aged = pin!(never_ending(deadlines.evict_aged(shared)));
        let mut shutdown = pin!(shared.shutdown_began.wait());
        poll_fn(|cx| {
            let _never_ready = (idle.as_mut().poll(cx), aged.as_mut().poll(cx));
            shutdown.as_mut().poll(cx)
        })
        .await;
    }
}

/// Runs `evictions`, which panic on a runtime that has no timer, and never ends.
async fn never_ending(evictions: impl Future<Output = ()>) {
    let evictions = pin!(evictions);
    if let Err(message) = Isolated::new(evictions).await {
        tracing::error!(panic = message, "idle or old resources are not being evicted");
    }
    std::future::pending().await
}

impl<M: Manager> Drop for EndOnDrop<M> {
    fn drop(&mut self) {
        let runtime = &self.0;
        if !runtime.shared.is_shut_down() {
            runtime.mark_ended();
            for shard in runtime.shared.table.each() {
                runtime
                    .shared
                    .dispose(shard.remove_ready(|slot| runtime.owns(slot)), Cause::ShutDown);
            }
        }
    }
}

impl<M: Manager> Owner<M> for Runtime<M> {
    fn invalidate(&self, slot: &Slot<M>) -> bool {
        self.shared.remove(slot, Cause::Invalidated)
    }

    fn unused(&self, slot: &SlotRef<M>) {
        self.shared.rank(slot);
    }

    fn forget_deadline(&self, slot: &Slot<M>, deadline: Instant) {
        self.deadlines.remove(slot, deadline);
    }

    fn close(self: Arc<Self>, unreferenced: Unreferenced<M>) {
        let (closable, displaced) =
            (unreferenced.resource.is_some() && !self.has_ended(), unreferenced.displaced);
        let close = Close::new(Arc::clone(&self.shared), unreferenced);
        match (closable, displaced) {
            (true, true) => self.displaced.push(close, &self.spawner),
            (true, false) => self.spawner.spawn(close.run()),
            (false, _) => drop(close),
        }
    }
}
