//! The entries behind one shard lock. Nothing here locks, wakes or waits.

use std::borrow::Borrow;
use std::task::Waker;

use hashbrown::HashTable;

use super::queue::{Queue, Ticket, Wakers};
use crate::key::ToKey;
use crate::shards;

/// Finds an entry again without running the key's `Hash` or `Eq`, so that a release cannot panic.
#[derive(Clone, Copy)]
pub(super) struct EntryId {
    pub(super) hash: u64,
    /// Unique within the shard.
    pub(super) serial: u64,
}

/// What an uncontended lock writes comes first, to share a cache line with the shard's mutex.
#[repr(C)]
pub(super) struct Entry<K> {
    id: EntryId,
    /// | Holders | Waiters | State |
    /// |---|---|---|
    /// | none | none | vacant; only `Shard::newest` can be |
    /// | some | none | held; a newcomer takes its permits if enough are left |
    /// | some | some | held, and the first waiter needs more than are left; a newcomer queues |
    pub(super) holders: usize,
    /// The permits that the holders have between them.
    pub(super) taken: usize,
    pub(super) key: K,
    /// Absent while nobody has a ticket.
    queue: Option<Box<Queue>>,
}

impl<K> Entry<K> {
    #[inline]
    pub(super) fn id(&self) -> EntryId {
        self.id
    }

    #[inline]
    pub(super) fn waiters(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.waiting())
    }

    /// Whether a newcomer can have `permits` of `limit` without waiting.
    #[inline]
    pub(super) fn admits(&self, permits: usize, limit: usize) -> bool {
        permits <= limit - self.taken && self.waiters() == 0
    }

    #[inline]
    pub(super) fn add_holder(&mut self, permits: usize) {
        self.holders += 1;
        self.taken += permits;
    }

    #[inline]
    pub(super) fn remove_holder(&mut self, permits: usize) {
        self.holders -= 1;
        self.taken -= permits;
    }

    pub(super) fn enqueue(&mut self, permits: usize, waker: &Waker) -> Ticket {
        let waker = waker.clone();
        self.queue.get_or_insert_default().push(permits, waker)
    }

    /// The ticket's waker, or `None` if it has been granted its permits.
    pub(super) fn waker(&mut self, ticket: Ticket) -> Option<&mut Waker> {
        self.queue.as_mut()?.waker(ticket)
    }

    /// Ends a ticket. Returns its waker if it was still waiting, and `None` if it has its permits.
    pub(super) fn dequeue(&mut self, ticket: Ticket) -> Option<Waker> {
        let waker = self.queue.as_mut()?.remove(ticket);
        self.queue.take_if(|queue| queue.is_unused());
        waker
    }

    /// Hands whatever is left of `limit` to the front of the queue.
    pub(super) fn hand_over(&mut self, limit: usize, wakers: &mut Wakers) {
        if let Some(queue) = &mut self.queue {
            let waiting = queue.waiting();
            self.taken += queue.grant(limit - self.taken, wakers);
            self.holders += waiting - queue.waiting();
        }
    }
}

#[repr(C)]
pub(super) struct Shard<K> {
    /// The entry made last. Most keys are released before the shard sees another, so they never
    /// touch the hash table, and the next key is copied into the same buffer.
    newest: Option<Entry<K>>,
    /// Whether `newest` stays, vacant, after its release.
    reusable: bool,
    /// The last serial given out, while there is no `newest` to tell it.
    serial: u64,
    older: HashTable<Entry<K>>,
}

impl<K> Default for Shard<K> {
    fn default() -> Self {
        Self { newest: None, reusable: false, serial: 0, older: HashTable::new() }
    }
}

impl<K> Shard<K> {
    #[inline]
    pub(super) fn find<Q>(&mut self, hash: u64, key: &Q) -> Option<&mut Entry<K>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let matches = |entry: &Entry<K>| entry.id.hash == hash && entry.key.borrow() == key;
        match &mut self.newest {
            Some(newest) if newest.holders > 0 && matches(newest) => Some(newest),
            _ if self.older.is_empty() => None,
            _ => self.older.find_mut(hash, matches),
        }
    }

    /// Makes the entry of a key that has none, with one holder of `permits`.
    #[inline]
    pub(super) fn insert<Q>(
        &mut self,
        hash: u64,
        key: &Q,
        permits: usize,
        reusable: bool,
    ) -> EntryId
    where
        Q: ToKey<K> + ?Sized,
    {
        let last = self.newest.as_ref().map_or(self.serial, |newest| newest.id.serial);
        let id = EntryId { hash, serial: last + 1 };
        match &mut self.newest {
            Some(vacant) if vacant.holders == 0 => {
                // This comes first so that the entry stays vacant if it panics.
                key.overwrite(&mut vacant.key);
                (vacant.id, vacant.holders, vacant.taken) = (id, 1, permits);
            }
            _ => self.displace_newest(Entry {
                id,
                holders: 1,
                taken: permits,
                queue: None,
                key: key.to_key(),
            }),
        }
        // `reusable` is on a second cache line, so it is written only when it changes.
        if self.reusable != reusable {
            self.reusable = reusable;
        }
        id
    }

    #[inline(never)]
    fn displace_newest(&mut self, entry: Entry<K>) {
        if let Some(older) = self.newest.replace(entry) {
            self.older.insert_unique(older.id.hash, older, |entry| entry.id.hash);
        }
    }

    /// The entry of a caller that holds or awaits it.
    pub(super) fn get(&mut self, id: EntryId) -> &mut Entry<K> {
        match &mut self.newest {
            Some(newest) if newest.id.serial == id.serial => newest,
            _ => self
                .older
                .find_mut(id.hash, |entry| entry.id.serial == id.serial)
                .expect("an entry stays for as long as its key is held or awaited"),
        }
    }

    /// Gives permits back if there is nobody to wake and nothing to free, and says whether it did.
    #[inline]
    pub(super) fn release_quietly(&mut self, id: EntryId, permits: usize) -> bool {
        match &mut self.newest {
            Some(newest)
                if newest.id.serial == id.serial && newest.queue.is_none() && self.reusable =>
            {
                newest.remove_holder(permits);
                true
            }
            _ => false,
        }
    }

    /// Takes out an entry that has no holder, for the caller to drop once the shard is unlocked.
    pub(super) fn remove(&mut self, id: EntryId) -> Option<Entry<K>> {
        if self.newest.as_ref().is_some_and(|newest| newest.id.serial == id.serial) {
            self.serial = id.serial;
            return self.newest.take_if(|_| !self.reusable);
        }
        let (entry, _) =
            self.older.find_entry(id.hash, |entry| entry.id.serial == id.serial).ok()?.remove();
        shards::shrink(&mut self.older, |entry| entry.id.hash);
        Some(entry)
    }

    pub(super) fn len(&self) -> usize {
        self.older.len()
            + usize::from(self.newest.as_ref().is_some_and(|newest| newest.holders > 0))
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry<K>> {
        self.newest.iter().filter(|newest| newest.holders > 0).chain(&self.older)
    }
}
