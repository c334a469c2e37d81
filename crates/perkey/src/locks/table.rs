//! The table of permit queues. Each operation is one visit to one shard; tasks are woken, and wakers
//! and removed keys dropped, after that shard is unlocked.

use std::borrow::Borrow;
use std::sync::Arc;
use std::task::{Poll, Waker};

use super::KeyState;
use super::queue::{Ticket, Wakers};
use super::shard::{EntryId, Shard};
use super::trace::Label;
use crate::shards::{Digest, Shards};
use crate::sync::{self, Mutex};

/// As a table's limit, this many permits make a read-write lock: a writer takes them all.
pub(super) const ALL: usize = usize::MAX;

pub(crate) struct Table<K> {
    pub(super) shards: Shards<Shard<K>>,
    /// The permits of each key.
    limit: usize,
    /// Held while a caller joins the queues of several keys. Any two such callers are then in the
    /// same order in every queue, so neither can wait for a key that the other got by coming later.
    pub(super) joining_many: Mutex<()>,
    pub(super) label: Label<K>,
}

/// A way to reach a table, borrowed or owned.
pub(crate) trait HasTable {
    type Key;
    fn table(&self) -> &Table<Self::Key>;
}

impl<T: HasTable> HasTable for &T {
    type Key = T::Key;
    #[inline]
    fn table(&self) -> &Table<T::Key> {
        T::table(self)
    }
}

impl<T: HasTable> HasTable for Arc<T> {
    type Key = T::Key;
    #[inline]
    fn table(&self) -> &Table<T::Key> {
        T::table(self)
    }
}

impl<K> Table<K> {
    pub(crate) fn new(limit: usize) -> Self {
        Self {
            shards: Shards::new(),
            limit,
            joining_many: Mutex::default(),
            label: Label::new(false),
        }
    }

    /// A mutex for the crate's own use, which users should not hear from.
    #[cfg(feature = "cache")]
    pub(crate) fn silent() -> Self {
        Self { label: Label::new(true), ..Self::new(1) }
    }

    /// Takes `permits` of `key`, or else a ticket for them. Without a waker it does not queue.
    #[inline(always)]
    pub(super) fn enter<Q>(
        &self,
        digest: Digest,
        key: &Q,
        permits: usize,
        waker: Option<&Waker>,
    ) -> Option<(EntryId, Option<Ticket>)>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let mut shard = self.shards.lock(digest.hash);
        let Some(entry) = shard.find(digest.hash, key) else {
            return Some((shard.insert(digest, key, permits), None));
        };
        if permits <= self.limit - entry.taken && entry.waiters() == 0 {
            entry.taken += permits;
            return Some((entry.id(), None));
        }
        Some((entry.id(), Some(entry.enqueue(permits, waker?))))
    }

    /// Ends the ticket if its permits have been granted.
    pub(super) fn poll(&self, id: EntryId, ticket: Ticket, waker: &Waker) -> Poll<()> {
        let mut shard = self.shards.lock(id.hash);
        let entry = shard.get(id);
        let Some(stored) = entry.waker(ticket) else {
            entry.dequeue(ticket);
            return Poll::Ready(());
        };
        let _replaced = sync::refresh(stored, waker);
        drop(shard);
        Poll::Pending
    }

    /// Gives back permits, or the ticket for them.
    #[inline]
    pub(super) fn leave(&self, id: EntryId, permits: usize, ticket: Option<Ticket>) {
        let mut shard = self.shards.lock(id.hash);
        if !shard.release_quietly(id, permits) {
            self.leave_and_hand_over(shard, id, permits, ticket);
        }
    }

    #[inline(never)]
    fn leave_and_hand_over(
        &self,
        mut shard: sync::MutexGuard<'_, Shard<K>>,
        id: EntryId,
        permits: usize,
        ticket: Option<Ticket>,
    ) {
        let entry = shard.get(id);
        // A waiter that is cancelled after the hand-over has permits that it never saw.
        let still_waiting = ticket.and_then(|ticket| entry.dequeue(ticket));
        if still_waiting.is_none() {
            entry.taken -= permits;
        }
        // Even a waiter with no permits may have been holding up those behind it.
        let mut wakers = Wakers::default();
        entry.hand_over(self.limit, &mut wakers);
        let _removed = if entry.taken == 0 { shard.remove(id) } else { None };
        drop(shard);
        wakers.wake();
    }

    pub(super) fn len(&self) -> usize {
        self.shards.each().map(|shard| shard.len()).sum()
    }

    pub(super) fn snapshot(&self) -> Vec<KeyState<K>>
    where
        K: Clone,
    {
        let mut states = Vec::new();
        for shard in self.shards.each() {
            states.extend(shard.entries().map(|entry| {
                let holders = if entry.taken == ALL { 1 } else { entry.taken };
                let exclusive = holders == 1 && entry.taken == self.limit;
                KeyState { key: entry.key.clone(), holders, waiters: entry.waiters(), exclusive }
            }));
        }
        states
    }
}
