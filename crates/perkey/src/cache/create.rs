//! Takes a slot from its entry in the table to its resource: wait for the key's turn, create, publish.
//!
//! The caller polls a create once. If it is not ready then, it moves to a task, where it goes on
//! whether that caller waits, gives up or merely stops polling.

use std::borrow::Borrow;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::counted::Counted;
use super::error::Error;
use super::flight::Flight;
use super::health::check_until_removed;
use super::isolate::Isolated;
use super::manager::Manager;
use super::runtime::Runtime;
use super::slot::{Slot, SlotRef, Turn};
use super::spawner::poll_then_spawn;
use super::stats::Cause;
use crate::key::ToKey;
use crate::locks::reservation::Reservation;

pub(super) type BoxedCreate<'a, M> = Pin<
    Box<dyn Future<Output = Result<<M as Manager>::Resource, <M as Manager>::Error>> + Send + 'a>,
>;

/// What to do about an entry that the key has already.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Existing {
    Keep,
    Replace,
}

pub(super) enum NotStarted {
    Occupied,
    ShutDown,
}

pub(super) struct Create<M: Manager> {
    runtime: Arc<Runtime<M>>,
    slot: SlotRef<M>,
    flight: Weak<Flight<M>>,
    /// Absent once the create has ended.
    turn: Option<Turn<M::Key>>,
}

impl<M: Manager> Create<M> {
    /// Gives the key an entry that later callers can join.
    pub(super) fn enter<Q>(
        runtime: Arc<Runtime<M>>,
        key: &Q,
        existing: Existing,
    ) -> Result<(Self, Arc<Flight<M>>), NotStarted>
    where
        M::Key: Borrow<Q>,
        Q: ToKey<M::Key> + ?Sized,
    {
        let shared = &runtime.shared;
        let (hash, flight, owned) = (shared.table.hash(key), Flight::new(), key.to_key());
        let clock = shared.order.as_ref().map(|order| Arc::clone(&order.clock));
        // Declared before the shard, so that after a panic it is dropped with that unlocked.
        let turn;
        let mut shard = shared.table.lock(hash);
        if shared.is_shut_down() {
            return Err(NotStarted::ShutDown);
        }
        if existing == Existing::Keep {
            if shard.contains(hash, key) {
                return Err(NotStarted::Occupied);
            }
            shard.count_miss();
        }
        // Joined under the shard's lock, so that creates take their turns in the order of their entries.
        turn = Isolated::new(Reservation::join(Arc::clone(&shared.turns), key, 1, Waker::noop()));
        let replaced =
            (existing == Existing::Replace).then(|| shard.remove_key(hash, key)).flatten();
        let slot = Counted::new(Slot::new(Arc::clone(&runtime) as _, owned, hash, clock));
        shard.insert(slot.to_passive(), Arc::clone(&flight));
        shared.begin_one();
        drop(shard);
        shared.dispose(replaced, Cause::Invalidated);
        Ok((Self { runtime, slot, flight: Arc::downgrade(&flight), turn: Some(turn) }, flight))
    }

    /// Starts `own`, or else the manager's create.
    pub(super) fn start(self, own: Option<BoxedCreate<'static, M>>) {
        poll_then_spawn(self.run(own.map(Isolated::new)));
    }

    async fn run(mut self, own: Option<Isolated<BoxedCreate<'static, M>>>) {
        let outcome = {
            let Self { runtime, slot, flight, turn } = &mut self;
            let attempt = pin!(attempt(runtime, slot, flight, turn, own));
            let mut attempt = Isolated::new(attempt);
            poll_fn(|cx| match Pin::new(&mut attempt).poll(cx) {
                Poll::Ready(outcome) => {
                    Poll::Ready(outcome.unwrap_or_else(|panic| Some(Err(Error::Panicked(panic)))))
                }
                Poll::Pending => Flight::poll_abandoned(flight, cx).map(|()| None),
            })
            .await
        };
        match outcome {
            Some(Ok(resource)) => drop(self.publish(resource)),
            Some(Err(error)) => {
                self.runtime.shared.counters.create_failures.add();
                self.end_without_resource(Some(error));
            }
            None => self.end_without_resource(Some(Error::ShutDown)),
        }
    }

    /// Caches the resource, unless its entry was removed meanwhile, and gives it to the callers.
    pub(super) fn publish(mut self, resource: M::Resource) -> SlotRef<M> {
        let (runtime, slot) = (&self.runtime, self.slot.to_user());
        let (shared, options) = (&runtime.shared, &runtime.shared.options);
        shared.counters.created.add();
        slot.resource.get_or_init(|| resource);
        let deadline = options.max_age.and_then(|age| slot.expire_after(age));
        if options.exclusive {
            slot.keep_turn(self.turn.take());
        }

        let mut shard = shared.table.lock(slot.hash);
        let (shut_down, ended) = (shared.is_shut_down(), runtime.has_ended());
        let flight = (!shut_down && !ended).then(|| shard.mark_ready(&slot)).flatten();
        drop(shard);
        if flight.is_some() {
            shared.rank(&slot);
            if options.idle_time.is_some() {
                runtime.added.notify_one();
            }
            if let Some(deadline) = deadline {
                runtime.deadlines.add(&slot, deadline);
            }
            if options.check_interval.is_some() {
                runtime.spawner.spawn(check_until_removed(Arc::clone(shared), slot.to_passive()));
            }
        }
        if shut_down || ended {
            self.end_without_resource(shut_down.then_some(Error::ShutDown));
        } else {
            self.turn = None;
            Flight::answer(&self.flight, Some(Ok(slot.clone())));
        }
        slot
    }

    /// Without an error, the callers are told to ask again.
    fn end_without_resource(&mut self, error: Option<Error<M::Error>>) {
        // Removed first, so that a caller who asks again starts a new create.
        self.runtime.shared.remove(&self.slot, Cause::CreateFailed);
        self.turn = None;
        Flight::answer(&self.flight, error.map(Err));
    }
}

impl<M: Manager> Drop for Create<M> {
    fn drop(&mut self) {
        // The user's panics are caught, so only the end of its runtime drops a create half way.
        if self.turn.is_some() {
            self.runtime.mark_ended();
            self.end_without_resource(None);
        }
    }
}

/// Returns `None` if nobody wants the resource by the time that the key's turn comes.
async fn attempt<M: Manager>(
    runtime: &Runtime<M>,
    slot: &Slot<M>,
    flight: &Weak<Flight<M>>,
    turn: &mut Option<Turn<M::Key>>,
    own: Option<Isolated<BoxedCreate<'static, M>>>,
) -> Option<Result<M::Resource, Error<M::Error>>> {
    let (shared, options) = (&runtime.shared, &runtime.shared.options);
    if let Some(turn) = turn.as_mut().map(Isolated::get).filter(|turn| !turn.is_held()) {
        // An earlier create has its own time-out, but a handle to an earlier resource has none.
        let limit = options.create_timeout.filter(|_| options.exclusive);
        if let Err(limit) = within(limit, turn.held()).await {
            return Some(Err(Error::NotClosed(limit)));
        }
        if flight.strong_count() == 0 || shared.is_shut_down() {
            return None;
        }
    }
    let create: Isolated<BoxedCreate<'_, M>> = match own {
        Some(own) => Isolated::new(own.into_inner()),
        None => Isolated::new(Box::pin(shared.manager.create(&slot.key))),
    };
    Some(match within(options.create_timeout, create).await {
        Ok(Ok(Ok(resource))) => Ok(resource),
        Ok(Ok(Err(error))) => Err(Error::Create(Arc::new(error))),
        Ok(Err(panic)) => Err(Error::Panicked(panic)),
        Err(limit) => Err(Error::TimedOut(limit)),
    })
}

/// Fails with the limit once that has passed.
async fn within<F: Future>(limit: Option<Duration>, future: F) -> Result<F::Output, Duration> {
    match limit {
        Some(limit) => tokio::time::timeout(limit, future).await.map_err(|_| limit),
        None => Ok(future.await),
    }
}
