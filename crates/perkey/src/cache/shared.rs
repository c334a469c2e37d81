//! The state that a cache's clones, handles and tasks share, and the ways in which an entry leaves it.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;

use tracing::Span;

use super::capacity::Order;
use super::error::Error;
use super::expiry::CoarseTime;
use super::isolate::catch_panic;
use super::latch::Latch;
use super::manager::Manager;
use super::options::Options;
use super::slot::{Slot, SlotRef};
use super::stats::{Cause, Counters};
use super::table::{Entry, Table};
use crate::locks;
use crate::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

pub(super) struct Shared<M: Manager> {
    pub(super) manager: M,
    pub(super) options: Options,
    pub(super) counters: Counters,
    pub(super) table: Table<M>,
    /// Absent if there is no capacity.
    pub(super) order: Option<Order<M>>,
    /// A key is held during its create, or until the close if the cache is exclusive.
    pub(super) turns: Arc<locks::table::Table<M::Key>>,
    /// Read under a shard's lock before an entry is made or marked ready, so a shutdown misses none.
    shut_down: AtomicBool,
    pub(super) shutdown_began: Latch<()>,
    pub(super) all_closed: Latch<()>,
    /// The slots that are not yet closed, plus one until the shutdown has been through the table.
    unfinished: AtomicUsize,
}

impl<M: Manager> Shared<M> {
    pub(super) fn new(manager: M, options: Options) -> Self {
        Self {
            manager,
            order: options.capacity.map(Order::new),
            options,
            counters: Counters::default(),
            table: Table::new(),
            turns: Arc::new(locks::table::Table::internal()),
            shut_down: AtomicBool::new(false),
            shutdown_began: Latch::new(),
            all_closed: Latch::new(),
            unfinished: AtomicUsize::new(1),
        }
    }

    #[inline]
    pub(super) fn now(&self) -> CoarseTime {
        CoarseTime::now(self.options.max_age)
    }

    /// Why a ready resource must not be handed out. Its timers can be late, so callers ask this too.
    #[inline]
    pub(super) fn eviction_cause(&self, slot: &Slot<M>, now: CoarseTime) -> Option<Cause> {
        if slot.has_expired(now) {
            return Some(Cause::Aged);
        }
        let resource = slot.ready();
        let broken = catch_panic(|| self.manager.is_broken(&slot.key, resource));
        broken.unwrap_or_else(report_panicked_check).then_some(Cause::Unhealthy)
    }

    /// Evicts a resource that a caller found, and that has aged or is broken.
    #[cold]
    pub(super) fn reject(&self, slot: SlotRef<M>, cause: Cause) {
        self.counters.rejected_hits.add();
        self.remove(&slot, cause);
    }

    /// Takes this slot out of the cache, and says whether it was still there.
    pub(super) fn remove(&self, slot: &Slot<M>, cause: Cause) -> bool {
        let removed = self.table.lock(slot.hash).remove(slot);
        removed.map(|entry| self.dispose([entry], cause)).is_some()
    }

    pub(super) fn invalidate<Q>(&self, key: &Q) -> bool
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.table.hash(key);
        let removed = self.table.lock(hash).remove_key(hash, key);
        removed.map(|entry| self.dispose([entry], Cause::Invalidated)).is_some()
    }

    pub(super) fn invalidate_all(&self) {
        for shard in self.table.each() {
            self.dispose(shard.remove_all(), Cause::Invalidated);
        }
    }

    /// Ranks a slot as just used, and evicts down to the capacity.
    pub(super) fn rank(&self, slot: &SlotRef<M>) {
        if let Some(order) = &self.order {
            self.dispose(order.rank(slot, &self.table), Cause::Capacity);
        }
    }

    /// Lets go of entries that have left the table. No lock may be held.
    pub(super) fn dispose(&self, entries: impl IntoIterator<Item = Entry<M>>, cause: Cause) {
        for entry in entries {
            self.counters.left(cause).add();
            match &self.order {
                Some(_) if cause == Cause::Capacity => {
                    entry.slot.displaced.store(true, Ordering::Relaxed)
                }
                Some(order) => order.remove(&entry.slot),
                None => {}
            }
            let by_a_caller = matches!(cause, Cause::Invalidated | Cause::ShutDown);
            entry.slot.on_removed(if by_a_caller { Span::current() } else { Span::none() });
        }
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.shut_down.load(Ordering::Acquire)
    }

    pub(super) fn begin_shutdown(&self) {
        if self.shut_down.swap(true, Ordering::AcqRel) {
            return;
        }
        for shard in self.table.each() {
            // A create keeps its entry, so it runs to its end unless it is invalidated.
            let flights = Vec::from_iter(shard.creating().map(|(_, flight)| Arc::clone(flight)));
            self.dispose(shard.remove_ready(|_| true), Cause::ShutDown);
            flights.iter().for_each(|flight| flight.outcome.set(Some(Err(Error::ShutDown))));
        }
        self.shutdown_began.set(());
        self.finish_one();
    }

    pub(super) fn begin_one(&self) {
        self.unfinished.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn finish_one(&self) {
        if self.unfinished.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.all_closed.set(());
        }
    }
}

/// Logs the panic, and says that the resource is broken.
#[cold]
pub(super) fn report_panicked_check(message: String) -> bool {
    tracing::error!(panic = message, "checking a resource panicked; evicting it");
    true
}
