//! Evicts the least recently used resources that are not in use.
//!
//! A use only notes the time on its own `Usage`. The order is mended when a resource reaches its
//! front: one that was used since it was ranked goes back to where it belongs.
//!
//! One that is in use leaves the order, so that later evictions need not pass it again. Its entry is
//! "pinned" and given a fresh `Usage`. When the old one drops with its last handle, the keeper ranks
//! the resource anew. Locks are taken in this sequence: the order, a shard, a mailbox.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Manager;
use super::entries::{Entries, Ready};
use super::handle::Usage;
use super::slot::Slot;
use super::stats::Cause;
use crate::sync::Mutex;

pub(super) struct Order<M: Manager> {
    /// Gives each use a number of its own, from 1.
    clock: AtomicU64,
    ranks: Mutex<BTreeMap<u64, Arc<Slot<M>>>>,
}

impl<M: Manager> Order<M> {
    pub(super) fn new() -> Self {
        Self { clock: AtomicU64::new(1), ranks: Mutex::default() }
    }

    #[inline]
    pub(super) fn tick(&self) -> u64 {
        self.clock.fetch_add(1, Relaxed)
    }
}

impl<M: Manager> Entries<M> {
    /// Ranks a resource that is not in the order as just used, then evicts down to the capacity.
    pub(super) fn rank(&self, slot: &Arc<Slot<M>>) {
        let Some(capacity) = self.options.capacity else { return };
        let mut ranks = self.order.ranks.lock();
        let insert = |ranks: &mut BTreeMap<_, _>, slot: Arc<Slot<M>>, rank| {
            slot.rank.store(rank, Relaxed);
            ranks.insert(rank, slot);
        };
        insert(&mut ranks, Arc::clone(slot), self.order.tick());

        while self.len() > capacity {
            let Some((rank, oldest)) = ranks.pop_first() else { return };
            oldest.rank.store(0, Relaxed);
            let mut used_since = None;
            self.review(&oldest, |ready| {
                let in_use = ready.in_use();
                used_since = ready
                    .usage
                    .last_use
                    .as_ref()
                    .map(|at| at.load(Relaxed))
                    .filter(|&at| at > rank);
                match (used_since, in_use) {
                    (Some(_), _) => {}
                    (None, true) => pin(ready),
                    (None, false) => return Some(Cause::Capacity),
                }
                None
            });
            if let Some(rank) = used_since {
                insert(&mut ranks, oldest, rank);
            }
        }
    }

    /// Puts a pinned resource back in the order.
    pub(super) fn unpin(&self, slot: &Arc<Slot<M>>) {
        self.review(slot, |ready| {
            ready.pinned = false;
            ready.usage.used.store(true, Relaxed);
            None
        });
        self.rank(slot);
    }

    /// Takes a retired resource out of the order.
    pub(super) fn unrank(&self, slot: &Slot<M>) {
        if self.options.capacity.is_some() {
            let mut ranks = self.order.ranks.lock();
            ranks.remove(&slot.rank.swap(0, Relaxed));
        }
    }
}

fn pin<M: Manager>(ready: &mut Ready<M>) {
    ready.pinned = true;
    ready.usage.watched.store(true, Relaxed);
    ready.usage = Usage::new(&ready.usage.instance, true);
}
