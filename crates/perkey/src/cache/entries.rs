//! The table of what is cached or being created.
//!
//! An entry is made with its keeper, the task that creates, watches and closes the resource. Whoever
//! removes an entry "retires" it by telling that keeper, and the key is free for a new entry at once.
//! A keyed lock makes the keepers of one key take turns.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;
use std::task::Waker;

use hashbrown::HashTable;
use tokio::time::Instant;
use tracing::Span;

use super::builder::Options;
use super::capacity::Order;
use super::handle::Usage;
use super::keeper::Keeper;
use super::latch::Latch;
use super::slot::Slot;
use super::stats::{Cause, Counters, Stats};
use super::{Error, Manager};
use crate::locks::place::Place;
use crate::locks::table::{HasTable, Table};
use crate::shards::{self, Shards};
use crate::sync::MutexGuard;
use crate::sync::atomic::{self, AtomicBool, AtomicUsize, Ordering};
use crate::sync::primitives::Arc as Counted;

/// The outcome of one create, shared by its callers.
pub(super) type Flight<M> = Latch<Result<Counted<Usage<M>>, Error<<M as Manager>::Error>>>;

pub(super) enum Found<M: Manager> {
    Ready(Counted<Usage<M>>),
    Creating(Arc<Flight<M>>),
}

pub(super) struct Entry<M: Manager> {
    /// A copy of the slot's, so that a hit need not fetch the slot from memory.
    key: M::Key,
    slot: Arc<Slot<M>>,
    state: State<M>,
}

enum State<M: Manager> {
    Creating(Arc<Flight<M>>),
    Ready(Ready<M>),
}

pub(super) struct Ready<M: Manager> {
    pub(super) usage: Counted<Usage<M>>,
    /// Whether handles to an earlier `usage` may still exist. See `capacity`.
    pub(super) pinned: bool,
    /// Absent if there is no maximum age.
    pub(super) expires: Option<Instant>,
}

impl<M: Manager> Ready<M> {
    /// Under the shard lock `false` is final, since only the entry could give out another handle.
    pub(super) fn in_use(&self) -> bool {
        let shared = Counted::strong_count(&self.usage) > 1;
        // Makes visible what the last handle noted just before it let go.
        atomic::fence(Ordering::Acquire);
        shared || self.pinned
    }

    /// The keeper's timer can be late, and a caller must not be given an expired resource meanwhile.
    #[inline]
    fn is_fresh(&self) -> bool {
        self.expires.is_none_or(|expires| Instant::now() < expires)
    }
}

impl<M: Manager> Entry<M> {
    /// A share in the resource that does not count as use.
    fn peek(&self) -> Option<Counted<Usage<M>>> {
        match &self.state {
            State::Ready(ready) if ready.is_fresh() => {
                Some(Usage::new(&ready.usage.instance, false))
            }
            _ => None,
        }
    }
}

struct Shard<M: Manager> {
    table: HashTable<Entry<M>>,
    hits: u64,
    misses: u64,
}

impl<M: Manager> Default for Shard<M> {
    fn default() -> Self {
        Self { table: HashTable::new(), hits: 0, misses: 0 }
    }
}

pub(super) struct Entries<M: Manager> {
    pub(super) manager: M,
    pub(super) options: Options,
    pub(super) counters: Counters,
    pub(super) order: Order<M>,
    pub(super) all_closed: Latch<()>,
    shards: Shards<Shard<M>>,
    /// A keeper holds its key while it creates, or until it has closed if the cache is exclusive.
    turns: Table<M::Key>,
    /// How many entries are ready. Changed only under a shard lock.
    ready: AtomicUsize,
    /// Read under a shard lock before an entry is made, so a shutdown misses none.
    shut_down: AtomicBool,
    /// The keepers, plus one until the shutdown has emptied the table.
    unfinished: AtomicUsize,
}

impl<M: Manager> HasTable for Entries<M> {
    type Key = M::Key;
    fn table(&self) -> &Table<M::Key> {
        &self.turns
    }
}

impl<M: Manager> Entries<M> {
    pub(super) fn new(manager: M, options: Options) -> Self {
        Self {
            manager,
            options,
            counters: Counters::default(),
            order: Order::new(),
            all_closed: Latch::new(),
            shards: Shards::new(),
            turns: Table::silent(),
            ready: AtomicUsize::new(0),
            shut_down: AtomicBool::new(false),
            unfinished: AtomicUsize::new(1),
        }
    }

    /// Finds the key's resource or create, or else starts `create`, which defaults to the manager's.
    #[inline]
    pub(super) fn find<Q, F>(
        self: &Arc<Self>,
        key: &Q,
        create: Option<F>,
    ) -> Result<Found<M>, Error<M::Error>>
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = M::Key> + ?Sized,
        F: Future<Output = Result<M::Resource, M::Error>> + Send + 'static,
    {
        let hash = self.shards.digest(key).hash;
        loop {
            let mut shard = self.shards.lock(hash);
            let Some(entry) = shard.table.find(hash, |entry| entry.key.borrow() == key) else {
                return self.start(shard, hash, key.to_owned(), create).map(Found::Creating);
            };
            match &entry.state {
                State::Ready(ready) if ready.is_fresh() => {
                    let usage = Counted::clone(&ready.usage);
                    shard.hits += 1;
                    return Ok(Found::Ready(usage));
                }
                State::Creating(flight) => {
                    let flight = Arc::clone(flight);
                    shard.misses += 1;
                    return Ok(Found::Creating(flight));
                }
                State::Ready(_) => {
                    let expired = Arc::clone(&entry.slot);
                    drop(shard);
                    self.retire(&expired, Cause::Aged);
                }
            }
        }
    }

    #[inline(never)]
    fn start<F>(
        self: &Arc<Self>,
        mut shard: MutexGuard<'_, Shard<M>>,
        hash: u64,
        key: M::Key,
        create: Option<F>,
    ) -> Result<Arc<Flight<M>>, Error<M::Error>>
    where
        F: Future<Output = Result<M::Resource, M::Error>> + Send + 'static,
    {
        if self.is_shut_down() {
            return Err(Error::ShutDown);
        }
        let copy = key.clone();
        // Joined under the shard lock, so that keepers take their turns in the order of their entries.
        let turn = Place::join(Arc::clone(self), &key, 1, Waker::noop());
        let slot = Arc::new(Slot::new(Arc::clone(self), copy, hash));
        let flight = Arc::new(Latch::new());
        let entry =
            Entry { key, slot: Arc::clone(&slot), state: State::Creating(Arc::clone(&flight)) };
        shard.table.insert_unique(hash, entry, |entry| entry.slot.hash);
        shard.misses += 1;
        self.unfinished.fetch_add(1, Ordering::Relaxed);
        drop(shard);
        Keeper::spawn(slot, Arc::clone(&flight), turn, create);
        Ok(flight)
    }

    /// Caches a new resource, unless its entry was retired meanwhile, and says whether it did.
    pub(super) fn publish(&self, slot: &Arc<Slot<M>>, ready: Ready<M>) -> bool {
        let mut shard = self.shards.lock(slot.hash);
        let Some(entry) = shard.table.find_mut(slot.hash, |entry| Arc::ptr_eq(&entry.slot, slot))
        else {
            return false;
        };
        entry.state = State::Ready(ready);
        self.ready.fetch_add(1, Ordering::Relaxed);
        true
    }

    /// Lets `judge` look at a resource that is still cached, and retires it if `judge` gives a cause.
    pub(super) fn review(
        &self,
        slot: &Arc<Slot<M>>,
        judge: impl FnOnce(&mut Ready<M>) -> Option<Cause>,
    ) {
        self.retire_if(
            slot.hash,
            |entry| Arc::ptr_eq(&entry.slot, slot),
            |state| match state {
                State::Ready(ready) => judge(ready),
                State::Creating(_) => None,
            },
        );
    }

    /// Retires this slot's entry, and says whether it still had one.
    pub(super) fn retire(&self, slot: &Arc<Slot<M>>, cause: Cause) -> bool {
        self.retire_if(slot.hash, |entry| Arc::ptr_eq(&entry.slot, slot), |_| Some(cause))
    }

    pub(super) fn invalidate<Q>(&self, key: &Q) -> bool
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.retire_if(
            self.shards.digest(key).hash,
            |entry| entry.key.borrow() == key,
            |_| Some(Cause::Invalidated),
        )
    }

    fn retire_if(
        &self,
        hash: u64,
        matches: impl Fn(&Entry<M>) -> bool,
        judge: impl FnOnce(&mut State<M>) -> Option<Cause>,
    ) -> bool {
        let mut shard = self.shards.lock(hash);
        let Ok(mut found) = shard.table.find_entry(hash, matches) else { return false };
        let Some(cause) = judge(&mut found.get_mut().state) else { return false };
        let (entry, _) = found.remove();
        shards::shrink(&mut shard.table, |entry| entry.slot.hash);
        self.count_out(&entry, cause);
        drop(shard);
        Self::tell_keeper(entry, cause);
        true
    }

    pub(super) fn retire_all(&self, cause: Cause) {
        for mut shard in self.shards.each() {
            let table = std::mem::take(&mut shard.table);
            table.iter().for_each(|entry| self.count_out(entry, cause));
            drop(shard);
            table.into_iter().for_each(|entry| Self::tell_keeper(entry, cause));
        }
    }

    fn count_out(&self, entry: &Entry<M>, cause: Cause) {
        self.counters.left(cause).add();
        if let State::Ready(_) = entry.state {
            self.ready.fetch_sub(1, Ordering::Relaxed);
        }
    }

    fn tell_keeper(Entry { slot, state, .. }: Entry<M>, cause: Cause) {
        if let (State::Creating(flight), Cause::ShutDown) = (state, cause) {
            flight.set(Err(Error::ShutDown));
        }
        let span = if matches!(cause, Cause::Invalidated | Cause::ShutDown) {
            Span::current()
        } else {
            Span::none()
        };
        slot.post(|mail| mail.retired = Some(span));
    }

    pub(super) fn peek<Q>(&self, key: &Q) -> Option<Counted<Usage<M>>>
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let hash = self.shards.digest(key).hash;
        self.shards.lock(hash).table.find(hash, |entry| entry.key.borrow() == key)?.peek()
    }

    pub(super) fn list(&self) -> Vec<Counted<Usage<M>>> {
        let mut listed = Vec::new();
        self.shards
            .each()
            .for_each(|shard| listed.extend(shard.table.iter().filter_map(Entry::peek)));
        listed
    }

    pub(super) fn len(&self) -> usize {
        self.ready.load(Ordering::Relaxed)
    }

    pub(super) fn stats(&self) -> Stats {
        let (hits, misses) = self
            .shards
            .each()
            .fold((0, 0), |sum, shard| (sum.0 + shard.hits, sum.1 + shard.misses));
        self.counters.read(hits, misses)
    }

    pub(super) fn is_shut_down(&self) -> bool {
        self.shut_down.load(Ordering::Acquire)
    }

    pub(super) fn begin_shutdown(&self) {
        if !self.shut_down.swap(true, Ordering::AcqRel) {
            self.retire_all(Cause::ShutDown);
            self.finish_one();
        }
    }

    pub(super) fn finish_one(&self) {
        if self.unfinished.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.all_closed.set(());
        }
    }
}
