//! Finds the least recently used resource that is not in use.
//!
//! A use only notes the time on its own slot, and the order is corrected lazily, when a slot reaches its front. One
//! that was used since it was ranked moves to where it belongs. One that is in use leaves the order, so that later
//! evictions need not pass it again, and its last user ranks it anew.
//!
//! The order is locked before a shard. A slot's table entry is dropped only after the slot has left the
//! order, so no reference that is dropped here is the last.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::manager::Manager;
use super::slot::{Slot, SlotRef, UseClock};
use super::table::{Entry, Table};
use crate::sync::Mutex;

type Ranks<M> = BTreeMap<u64, SlotRef<M>>;

pub(super) struct Order<M: Manager> {
    capacity: usize,
    pub(super) clock: Arc<UseClock>,
    ranks: Mutex<Ranks<M>>,
}

impl<M: Manager> Order<M> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { capacity, clock: Arc::default(), ranks: Mutex::default() }
    }

    /// Ranks a slot that is not in the order as just used, and returns what exceeds the capacity then.
    pub(super) fn rank(&self, slot: &SlotRef<M>, table: &Table<M>) -> Vec<Entry<M>> {
        let mut ranks = self.ranks.lock();
        if !slot.removed.load(Relaxed) {
            insert(&mut ranks, slot.to_passive(), self.clock.tick());
        }
        let mut evicted = Vec::new();
        while table.len() > self.capacity {
            let Some((rank, oldest)) = ranks.pop_first() else { break };
            oldest.rank.store(0, Relaxed);
            // A new user needs this lock, so a slot that is unused now stays so.
            let mut shard = table.lock(oldest.hash);
            if oldest.watch() {
                continue;
            }
            match oldest.last_use.load(Relaxed) {
                last_use if last_use > rank => insert(&mut ranks, oldest, last_use),
                _ => evicted.extend(shard.remove(&oldest)),
            }
        }
        evicted
    }

    /// Takes a slot that has left the table out of the order.
    pub(super) fn remove(&self, slot: &Slot<M>) {
        let mut ranks = self.ranks.lock();
        ranks.remove(&slot.rank.swap(0, Relaxed));
    }
}

fn insert<M: Manager>(ranks: &mut Ranks<M>, slot: SlotRef<M>, rank: u64) {
    slot.rank.store(rank, Relaxed);
    ranks.insert(rank, slot);
}
