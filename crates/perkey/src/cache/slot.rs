//! One resource, from before its create until the last reference to it is dropped.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::time::Instant;
use tracing::Span;

use super::counted::{Counted, Lifecycle};
use super::expiry::{CoarseTime, Expiry};
use super::isolate::Isolated;
use super::manager::Manager;
use super::short_text::ShortText;
use crate::locks::reservation::Reservation;
use crate::locks::table::Table;
use crate::shards::Padded;
use crate::sync::atomic::{AtomicBool, Ordering::Relaxed};
use crate::sync::{self, Mutex};

/// Handles from `get` are its users. The table, the eviction order, tasks and the handles of a listing
/// have passive references.
///
/// Dropping one may evict or close, so it is never done under a lock unless another is known to exist.
pub(super) type SlotRef<M> = Counted<Slot<M>>;

/// A reservation of the keyed lock by which the creates of one key take turns.
pub(super) type Turn<K> = Isolated<Reservation<K, Arc<Table<K>>>>;

/// Gives each use of a resource a number of its own, from 1.
#[derive(Default)]
pub(super) struct UseClock(Padded<AtomicU64>);

impl UseClock {
    #[inline]
    pub(super) fn tick(&self) -> u64 {
        self.0.0.fetch_add(1, Relaxed) + 1
    }
}

/// What a slot needs of its cache.
pub(super) trait Owner<M: Manager>: Send + Sync {
    /// Takes the slot out of the cache, and says whether it was still there.
    fn invalidate(&self, slot: &Slot<M>) -> bool;

    /// The slot was passed over for eviction because it was in use, and no longer is.
    fn unused(&self, slot: &SlotRef<M>);

    /// The slot has left the cache, so its deadline no longer matters.
    fn forget_deadline(&self, slot: &Slot<M>, deadline: Instant);

    fn close(self: Arc<Self>, unreferenced: Unreferenced<M>);
}

/// What a hit touches comes first, next to the reference count.
#[repr(C)]
pub(super) struct Slot<M: Manager> {
    /// How many sweeps in a row found it unused.
    pub(super) idle_sweeps: AtomicU8,
    /// Whether it has left the table. Set under its shard's lock.
    pub(super) removed: AtomicBool,
    /// Whether it was evicted for capacity.
    pub(super) displaced: AtomicBool,
    pub(super) expiry: Expiry,
    text: ShortText,
    /// Empty until the create has succeeded.
    pub(super) resource: OnceLock<M::Resource>,
    /// Absent if the cache has no capacity.
    pub(super) clock: Option<Arc<UseClock>>,
    /// The reading of `clock` at the last use.
    pub(super) last_use: AtomicU64,
    pub(super) owner: Arc<dyn Owner<M>>,
    pub(super) key: M::Key,
    pub(super) hash: u64,
    /// Its place in the eviction order, or 0. Used only under that order's lock.
    pub(super) rank: AtomicU64,
    extras: Mutex<Option<Box<Extras<M::Key>>>>,
}

/// The fields that most slots never need. They are boxed to keep a slot small.
struct Extras<K> {
    /// The span of whoever invalidated the resource.
    span: Option<Span>,
    /// In an exclusive cache, keeps the key's next create waiting.
    turn: Option<Turn<K>>,
    /// The task that checks the resource.
    checker: Option<Waker>,
    /// When it reaches the maximum age.
    deadline: Option<Instant>,
}

impl<K> Default for Extras<K> {
    fn default() -> Self {
        Self { span: None, turn: None, checker: None, deadline: None }
    }
}

/// A slot that nothing refers to any more. The resource is dropped before the turn.
pub(super) struct Unreferenced<M: Manager> {
    /// Absent if the create did not succeed.
    pub(super) resource: Option<Isolated<M::Resource>>,
    pub(super) key: Isolated<M::Key>,
    pub(super) span: Option<Span>,
    pub(super) displaced: bool,
    _turn: Option<Turn<M::Key>>,
}

impl<M: Manager> Slot<M> {
    pub(super) fn new(
        owner: Arc<dyn Owner<M>>,
        key: M::Key,
        hash: u64,
        clock: Option<Arc<UseClock>>,
    ) -> Self {
        Self {
            idle_sweeps: AtomicU8::new(0),
            removed: AtomicBool::new(false),
            last_use: AtomicU64::new(0),
            text: ShortText::of(&key),
            key,
            displaced: AtomicBool::new(false),
            clock,
            expiry: Expiry::never(),
            resource: OnceLock::new(),
            owner,
            hash,
            rank: AtomicU64::new(0),
            extras: Mutex::default(),
        }
    }

    #[inline(always)]
    pub(super) fn has_key<Q>(&self, key: &Q) -> bool
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.text.matches(&self.key, key) || self.key.borrow() == key
    }

    #[inline]
    pub(super) fn ready(&self) -> &M::Resource {
        self.resource.get().expect("a slot is handed out only after its create")
    }

    /// Lets the resource expire `age` from now, and returns when that is.
    pub(super) fn expire_after(&self, age: Duration) -> Option<Instant> {
        let deadline = self.expiry.start(age);
        self.extras.lock().get_or_insert_default().deadline = deadline;
        deadline
    }

    #[inline]
    pub(super) fn has_expired(&self, now: CoarseTime) -> bool {
        self.expiry.may_have_passed(now) && self.is_past_deadline()
    }

    #[cold]
    fn is_past_deadline(&self) -> bool {
        let deadline = self.extras.lock().as_ref().and_then(|extras| extras.deadline);
        deadline.is_some_and(|deadline| Instant::now() >= deadline)
    }

    /// Keeps `turn` until the resource is closed.
    pub(super) fn keep_turn(&self, turn: Option<Turn<M::Key>>) {
        self.extras.lock().get_or_insert_default().turn = turn;
    }

    /// Ends the timers of a slot that has left the table, and notes the span to close it in.
    pub(super) fn on_removed(&self, span: Span) {
        let mut extras = self.extras.lock();
        if !span.is_none() {
            extras.get_or_insert_default().span = Some(span);
        }
        let checker = extras.as_mut().and_then(|extras| extras.checker.take());
        let deadline = extras.as_ref().and_then(|extras| extras.deadline);
        drop(extras);
        if let Some(deadline) = deadline {
            self.owner.forget_deadline(self, deadline);
        }
        checker.into_iter().for_each(Waker::wake);
    }

    /// Is ready once the slot has left the table. For the task that checks it.
    pub(super) fn poll_removed(&self, cx: &Context<'_>) -> Poll<()> {
        let mut extras = self.extras.lock();
        if self.removed.load(Relaxed) {
            return Poll::Ready(());
        }
        let checker = extras.get_or_insert_default().checker.get_or_insert(Waker::noop().clone());
        let _replaced = sync::refresh(checker, cx.waker());
        drop(extras);
        Poll::Pending
    }
}

impl<M: Manager> Lifecycle for Slot<M> {
    fn unused(this: &SlotRef<M>) {
        this.owner.unused(this);
    }

    fn finish(self) {
        let extras = self.extras.lock().take();
        let Extras { span, turn, .. } = extras.map(|extras| *extras).unwrap_or_default();
        let displaced = self.displaced.load(Relaxed);
        let resource = self.resource.into_inner().map(Isolated::new);
        self.owner.close(Unreferenced {
            resource,
            key: Isolated::new(self.key),
            span,
            displaced,
            _turn: turn,
        });
    }
}
