//! A caller's place at a key, from its arrival to its release.
//!
//! One type stands for both a waiter and a holder, so there is no moment between the two at which a
//! cancellation could lose permits: dropping a place gives back whatever it has.

use std::borrow::Borrow;
use std::future::poll_fn;
use std::hash::Hash;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use super::queue::Ticket;
use super::shard::EntryId;
use super::table::HasTable;
use super::trace::Stopwatch;
use crate::shards::Digest;

pub(crate) struct Place<T: HasTable> {
    lock: T,
    id: EntryId,
    permits: usize,
    /// Absent once the caller knows that it holds its permits.
    ticket: Option<Ticket>,
    stopwatch: Stopwatch,
}

impl<T: HasTable> Place<T> {
    #[inline]
    fn new(lock: T, (id, ticket): (EntryId, Option<Ticket>), permits: usize) -> Self {
        let mut place = Self { lock, id, permits, ticket, stopwatch: Stopwatch::default() };
        // The place exists first, so that it is given up if the key's `Debug` panics.
        place.stopwatch.start(place.lock.table(), id);
        if place.is_held() {
            place.stopwatch.acquired();
        }
        place
    }

    /// Takes the permits if that needs no waiting.
    #[inline]
    pub(super) fn try_take<Q>(lock: T, key: &Q, permits: usize) -> Option<Self>
    where
        T::Key: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = T::Key> + ?Sized,
    {
        let table = lock.table();
        let entered = table.enter(table.shards.digest(key), key, permits, None)?;
        Some(Self::new(lock, entered, permits))
    }

    /// Takes the permits or joins the queue for them.
    #[inline(always)]
    pub(crate) fn join<Q>(lock: T, key: &Q, permits: usize, waker: &Waker) -> Self
    where
        T::Key: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = T::Key> + ?Sized,
    {
        let table = lock.table();
        let entered = table.enter(table.shards.digest(key), key, permits, Some(waker));
        Self::new(lock, entered.expect("a caller with a waker is queued"), permits)
    }

    /// Joins the queue of each distinct key. With `waker` absent, takes all at once or none.
    pub(super) fn join_many<Q>(
        lock: &T,
        keys: Vec<&Q>,
        permits: usize,
        waker: Option<&Waker>,
    ) -> Option<Vec<Self>>
    where
        T: Clone,
        T::Key: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = T::Key> + ?Sized,
    {
        let table = lock.table();
        let mut distinct = hashbrown::HashTable::<(Digest, &Q)>::with_capacity(keys.len());
        for key in keys {
            let digest = table.shards.digest(key);
            distinct
                .entry(digest.hash, |seen| seen.1 == key, |seen| seen.0.hash)
                .or_insert((digest, key));
        }
        // Declared first, so that an early return wakes others only after `joining_many` is free.
        let mut places = Vec::with_capacity(distinct.len());
        let _joining = table.joining_many.lock();
        for (digest, key) in distinct {
            places.push(Self::new(
                lock.clone(),
                table.enter(digest, key, permits, waker)?,
                permits,
            ));
        }
        Some(places)
    }

    #[inline]
    pub(crate) fn is_held(&self) -> bool {
        self.ticket.is_none()
    }

    pub(super) fn poll(&mut self, waker: &Waker) -> Poll<()> {
        if let Some(ticket) = self.ticket {
            ready!(self.lock.table().poll(self.id, ticket, waker));
            self.ticket = None;
            self.stopwatch.acquired();
        }
        Poll::Ready(())
    }

    /// Waits until the permits are held.
    pub(crate) fn held(&mut self) -> impl Future<Output = ()> {
        poll_fn(|cx| self.poll(cx.waker()))
    }
}

impl<T: HasTable> Drop for Place<T> {
    #[inline]
    fn drop(&mut self) {
        self.lock.table().leave(self.id, self.permits, self.ticket);
        self.stopwatch.left(self.is_held());
    }
}

/// Joins a key's queue when first polled, and ends when the permits are held.
pub(super) struct Acquire<'k, T: HasTable, Q: ?Sized> {
    key: &'k Q,
    permits: usize,
    /// Moves into `place` at the first poll.
    lock: Option<T>,
    place: Option<Place<T>>,
}

impl<'k, T: HasTable, Q: ?Sized> Acquire<'k, T, Q> {
    #[inline]
    pub(super) fn new(lock: T, key: &'k Q, permits: usize) -> Self {
        Self { key, permits, lock: Some(lock), place: None }
    }
}

impl<T, Q> Future for Acquire<'_, T, Q>
where
    T: HasTable<Key: Borrow<Q>> + Unpin,
    Q: Hash + Eq + ToOwned<Owned = T::Key> + ?Sized,
{
    type Output = Place<T>;

    #[inline(always)]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Place<T>> {
        if let Some(lock) = self.lock.take() {
            let place = Place::join(lock, self.key, self.permits, cx.waker());
            if place.is_held() {
                return Poll::Ready(place);
            }
            self.place = Some(place);
            return Poll::Pending;
        }
        self.place
            .take_if(|place| place.poll(cx.waker()).is_ready())
            .map_or(Poll::Pending, Poll::Ready)
    }
}

/// Joins the queues of all `keys` at once, with nothing yet to wake.
pub(super) fn queue_for_many<T, Q>(lock: &T, keys: Vec<&Q>, permits: usize) -> Vec<Place<T>>
where
    T: HasTable<Key: Borrow<Q>> + Clone,
    Q: Hash + Eq + ToOwned<Owned = T::Key> + ?Sized,
{
    Place::join_many(lock, keys, permits, Some(Waker::noop()))
        .expect("a caller with a waker is queued")
}

pub(super) async fn all_held<T: HasTable>(mut places: Vec<Place<T>>) -> Vec<Place<T>> {
    for place in &mut places {
        place.held().await;
    }
    places
}
