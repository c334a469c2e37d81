//! The keyed locks: three faces on one table of permit queues.
//!
//! Every key has the same number of permits. A mutex has one. A reader takes one of very many, and a
//! writer takes them all. A caller that cannot have its permits, or finds others waiting, joins the
//! key's queue. Whoever gives permits back hands them straight to the front of that queue, so a
//! newcomer never overtakes a waiter.
//!
//! A key has an entry exactly while some of its permits are out. The entry is made and removed under
//! the same shard lock that guards its permits and its queue, so nobody can wait on an entry that has
//! left the table (a second holder), and the last to leave always knows that it is last (no leak).

mod blocking;
mod face;
pub(crate) mod mutex;
pub(crate) mod place;
mod queue;
pub(crate) mod rwlock;
pub(crate) mod semaphore;
mod shard;
pub(crate) mod table;
mod trace;

/// The guards of several keys, one for each distinct key. Dropping it releases them all.
///
/// ```
/// let locks = perkey::KeyedMutex::<u32>::new();
/// let both = locks.blocking_lock_many(&[1, 2, 1]);
/// assert_eq!(locks.len(), 2);
/// drop(both);
/// assert!(locks.is_empty());
/// ```
#[derive(Debug)]
#[must_use = "the keys are released as soon as this is dropped"]
pub struct Guards<G> {
    _guards: Vec<G>,
}

impl<G> Guards<G> {
    fn new<P>(places: Vec<P>, guard: impl FnMut(P) -> G) -> Self {
        Self { _guards: places.into_iter().map(guard).collect() }
    }
}

/// One key in a lock's snapshot.
///
/// ```
/// let locks = perkey::KeyedRwLock::<u32>::new();
/// let _readers = (locks.blocking_read(&7), locks.blocking_read(&7));
/// let state = &locks.snapshot()[0];
/// assert_eq!((state.key, state.holders, state.waiters, state.exclusive), (7, 2, 0, false));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyState<K> {
    /// The key.
    pub key: K,
    /// How many callers hold it, counting those that were handed it and have yet to wake.
    pub holders: usize,
    /// How many callers are queued for it.
    pub waiters: usize,
    /// Whether one holder has it all: a mutex's holder, a writer, or the holder of the only permit.
    pub exclusive: bool,
}
