//! The table of what is cached or being created. Each operation is one visit to a shard. An entry that
//! is removed is returned, to be dropped once the shard is unlocked.

use std::borrow::Borrow;
use std::hash::Hash;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use hashbrown::HashTable;

use super::flight::Flight;
use super::manager::Manager;
use super::slot::{Slot, SlotRef};
use super::striped::{Striped, WriteGuard};
use crate::shards::{self, Digest, Padded};
use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::sync::{HashState, MODELLED};

/// More would speed up hits on large machines, and slow down every miss. Stripes have a model of their own.
const STRIPES: usize = if MODELLED { 1 } else { 4 };

/// What the table had of a slot that has left it.
pub(super) struct Entry<M: Manager> {
    pub(super) slot: SlotRef<M>,
    /// Absent if the resource was ready.
    _flight: Option<Arc<Flight<M>>>,
}

pub(super) enum Found<M: Manager> {
    Ready(SlotRef<M>),
    Creating(Arc<Flight<M>>),
    Absent,
}

/// A key is in at most one of the two tables.
struct Shard<M: Manager> {
    /// One pointer for each, so that a hit mostly finds this table in the processor's cache.
    ready: HashTable<SlotRef<M>>,
    /// Callers that join a create count this while they only read the shard.
    misses: AtomicU64,
    creating: HashTable<(SlotRef<M>, Arc<Flight<M>>)>,
}

impl<M: Manager> Default for Shard<M> {
    fn default() -> Self {
        Self { ready: HashTable::new(), misses: AtomicU64::new(0), creating: HashTable::new() }
    }
}

pub(super) struct Table<M: Manager> {
    /// Their counters count hits.
    shards: Striped<Shard<M>, STRIPES>,
    hasher: HashState,
    /// How many entries are ready. Changed only under a shard's lock.
    ready: Padded<AtomicUsize>,
}

/// One shard, locked.
pub(super) struct Locked<'a, M: Manager> {
    shard: WriteGuard<'a, Shard<M>, STRIPES>,
    ready: &'a AtomicUsize,
}

impl<M: Manager> Table<M> {
    pub(super) fn new() -> Self {
        Self { shards: Striped::new(), hasher: HashState::default(), ready: Padded::default() }
    }

    #[inline(always)]
    pub(super) fn hash<Q: Hash + ?Sized>(&self, key: &Q) -> u64 {
        Digest::of(key, &self.hasher).hash
    }

    #[inline]
    pub(super) fn lock(&self, hash: u64) -> Locked<'_, M> {
        Locked { shard: self.shards.write(hash), ready: &self.ready.0 }
    }

    /// Locks each shard in turn.
    pub(super) fn each(&self) -> impl Iterator<Item = Locked<'_, M>> {
        self.shards.each().map(|shard| Locked { shard, ready: &self.ready.0 })
    }

    /// Looks a key up for a caller, and counts a hit or a joined create.
    #[inline(always)]
    pub(super) fn get<Q>(&self, key: &Q) -> Found<M>
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.hash(key);
        let mut shard = self.shards.read(hash);
        let (Shard { ready, misses, creating }, hits) = shard.get();
        let has_key = |slot: &SlotRef<M>| {
            slot.prefetch();
            slot.has_key(key)
        };
        if let Some(slot) = ready.find(hash, has_key) {
            *hits += 1;
            let user = slot.to_user();
            user.idle_sweeps.store(0, Relaxed);
            return Found::Ready(user);
        }
        match creating.find(hash, |(slot, _)| slot.has_key(key)) {
            Some((_, flight)) => {
                misses.fetch_add(1, Relaxed);
                Found::Creating(Arc::clone(flight))
            }
            None => Found::Absent,
        }
    }

    /// A passive reference to the key's slot, if that is ready.
    pub(super) fn peek<Q>(&self, key: &Q) -> Option<SlotRef<M>>
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.hash(key);
        let mut shard = self.shards.read(hash);
        shard.get().0.ready.find(hash, |slot| slot.has_key(key)).map(SlotRef::to_passive)
    }

    /// The lookups that found a resource, usable or not, and those that started or joined a create.
    pub(super) fn hits_and_misses(&self) -> (u64, u64) {
        self.shards.each().fold((0, 0), |(hits, misses), shard| {
            (hits + shard.count(), misses + shard.misses.load(Relaxed))
        })
    }

    pub(super) fn len(&self) -> usize {
        self.ready.0.load(Relaxed)
    }
}

impl<M: Manager> Locked<'_, M> {
    pub(super) fn ready(&self) -> impl Iterator<Item = &SlotRef<M>> {
        self.shard.ready.iter()
    }

    pub(super) fn creating(&self) -> impl Iterator<Item = &(SlotRef<M>, Arc<Flight<M>>)> {
        self.shard.creating.iter()
    }

    pub(super) fn contains<Q>(&self, hash: u64, key: &Q) -> bool
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.shard.ready.find(hash, |slot| slot.has_key(key)).is_some()
            || self.shard.creating.find(hash, |(slot, _)| slot.has_key(key)).is_some()
    }

    pub(super) fn count_miss(&mut self) {
        *self.shard.misses.get_mut() += 1;
    }

    /// Enters the create of a key that has no entry.
    pub(super) fn insert(&mut self, slot: SlotRef<M>, flight: Arc<Flight<M>>) {
        self.shard.creating.insert_unique(slot.hash, (slot, flight), |(slot, _)| slot.hash);
    }

    /// Marks the slot as ready and returns its flight, if it is still in the table.
    pub(super) fn mark_ready(&mut self, slot: &Slot<M>) -> Option<Arc<Flight<M>>> {
        let (slot, flight) = self.take_creating(slot.hash, |other| ptr::eq(other, slot))?;
        self.shard.ready.insert_unique(slot.hash, slot, |slot| slot.hash);
        self.ready.fetch_add(1, Relaxed);
        Some(flight)
    }

    pub(super) fn remove(&mut self, slot: &Slot<M>) -> Option<Entry<M>> {
        self.remove_first(slot.hash, |other| ptr::eq(other, slot))
    }

    pub(super) fn remove_key<Q>(&mut self, hash: u64, key: &Q) -> Option<Entry<M>>
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.remove_first(hash, |slot| slot.has_key(key))
    }

    fn remove_first(&mut self, hash: u64, matches: impl Fn(&Slot<M>) -> bool) -> Option<Entry<M>> {
        if let Ok(found) = self.shard.ready.find_entry(hash, |slot| matches(slot)) {
            let (slot, _) = found.remove();
            shards::shrink(&mut self.shard.ready, |slot| slot.hash);
            self.ready.fetch_sub(1, Relaxed);
            return Some(Entry::removed(slot, None));
        }
        self.take_creating(hash, matches).map(|(slot, flight)| Entry::removed(slot, Some(flight)))
    }

    fn take_creating(
        &mut self,
        hash: u64,
        matches: impl Fn(&Slot<M>) -> bool,
    ) -> Option<(SlotRef<M>, Arc<Flight<M>>)> {
        let (taken, _) =
            self.shard.creating.find_entry(hash, |(slot, _)| matches(slot)).ok()?.remove();
        shards::shrink(&mut self.shard.creating, |(slot, _)| slot.hash);
        Some(taken)
    }

    /// Removes the ready slots that `matches` picks, and unlocks the shard.
    pub(super) fn remove_ready(
        mut self,
        mut matches: impl FnMut(&SlotRef<M>) -> bool,
    ) -> Vec<Entry<M>> {
        let removed = self.shard.ready.extract_if(|slot| matches(slot));
        let removed = Vec::from_iter(removed.map(|slot| Entry::removed(slot, None)));
        shards::shrink(&mut self.shard.ready, |slot| slot.hash);
        self.ready.fetch_sub(removed.len(), Relaxed);
        removed
    }

    /// Removes everything, and unlocks the shard.
    pub(super) fn remove_all(mut self) -> Vec<Entry<M>> {
        let creating = std::mem::take(&mut self.shard.creating).into_iter();
        let mut removed =
            Vec::from_iter(creating.map(|(slot, flight)| Entry::removed(slot, Some(flight))));
        removed.extend(self.remove_ready(|_| true));
        removed
    }
}

impl<M: Manager> Entry<M> {
    fn removed(slot: SlotRef<M>, flight: Option<Arc<Flight<M>>>) -> Self {
        slot.removed.store(true, Relaxed);
        Self { slot, _flight: flight }
    }
}
