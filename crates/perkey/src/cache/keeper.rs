//! The task that sees one resource through its life: take the key's turn, create, watch, wait for the
//! handles, close. That this is straight-line code in one task is why a resource is closed only once.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;

use tokio::time::{Instant, timeout};
use tracing::{Instrument, Span};

use super::entries::{Entries, Flight, Ready};
use super::handle::{Instance, Usage};
use super::slot::{Mail, News, Slot};
use super::stats::Cause;
use super::upkeep::Upkeep;
use super::{Error, Manager};
use crate::locks::place::Place;
use crate::sync::primitives::Arc as Counted;

pub(super) struct Keeper<M: Manager> {
    slot: Arc<Slot<M>>,
    /// Absent once the callers have their answer. Keeping it would keep the resource in use.
    flight: Option<Arc<Flight<M>>>,
    /// Absent once the key's next create may start.
    turn: Option<Place<Arc<Entries<M>>>>,
    /// Whether the entry is known to be out of the table and of the eviction order.
    retired: bool,
}

impl<M: Manager> Keeper<M> {
    pub(super) fn spawn<F>(
        slot: Arc<Slot<M>>,
        flight: Arc<Flight<M>>,
        turn: Place<Arc<Entries<M>>>,
        create: Option<F>,
    ) where
        F: Future<Output = Result<M::Resource, M::Error>> + Send + 'static,
    {
        let keeper = Self { slot, flight: Some(flight), turn: Some(turn), retired: false };
        let task = keeper.run(create, Span::current());
        #[cfg(all(test, loom))]
        loom::thread::spawn(|| loom::future::block_on(task));
        #[cfg(not(all(test, loom)))]
        tokio::spawn(task);
    }

    async fn run(
        mut self,
        create: Option<impl Future<Output = Result<M::Resource, M::Error>>>,
        span: Span,
    ) {
        if !self.take_turn().await {
            return;
        }
        let created = catch_panic(pin!(Self::create(&self.slot, create).instrument(span))).await;
        let (instance, expires) = match created.map_err(Error::Panicked).flatten() {
            Ok(resource) => self.publish(resource),
            Err(error) => return self.fail(error),
        };
        let span = self.watch(&instance, expires).await;
        drop(instance);
        self.close(span).await;
    }

    /// Waits for the key's earlier keepers, and says whether the create is still worth starting.
    async fn take_turn(&mut self) -> bool {
        let Some(turn) = self.turn.as_mut().filter(|turn| !turn.is_held()) else { return true };
        turn.held().await;
        // Only a retired entry's flight can have no other owner. Without this, invalidations during
        // one slow create would line up a create each, for nobody.
        let unwanted = self.flight.as_ref().is_some_and(|flight| Arc::strong_count(flight) == 1);
        !unwanted && !self.slot.entries.is_shut_down()
    }

    async fn create(
        slot: &Slot<M>,
        own: Option<impl Future<Output = Result<M::Resource, M::Error>>>,
    ) -> Result<M::Resource, Error<M::Error>> {
        let create = pin!(async {
            match own {
                Some(create) => create.await,
                None => slot.entries.manager.create(&slot.key).await,
            }
        });
        let outcome = match slot.entries.options.create_timeout {
            Some(limit) => timeout(limit, create).await.map_err(|_| Error::TimedOut(limit))?,
            None => create.await,
        };
        outcome.map_err(|error| Error::Create(Arc::new(error)))
    }

    fn fail(&mut self, error: Error<M::Error>) {
        self.slot.entries.counters.create_failures.add();
        // Retired first, so that a caller who sees the error and asks again starts a new create.
        self.slot.entries.retire(&self.slot, Cause::CreateFailed);
        self.retired = true;
        self.turn = None;
        self.answer(Err(error));
    }

    fn publish(&mut self, resource: M::Resource) -> (Counted<Instance<M>>, Option<Instant>) {
        let entries = &self.slot.entries;
        entries.counters.created.add();
        let instance = Instance::new(Arc::clone(&self.slot), resource);
        let usage = Usage::new(&instance, entries.options.capacity.is_some());
        let expires = entries.options.max_age.and_then(|age| Instant::now().checked_add(age));
        let cached = entries
            .publish(&self.slot, Ready { usage: Counted::clone(&usage), pinned: false, expires });
        if cached {
            entries.rank(&self.slot);
        }
        if !entries.options.exclusive {
            self.turn = None;
        }
        self.answer(if cached || !entries.is_shut_down() {
            Ok(usage)
        } else {
            Err(Error::ShutDown)
        });
        (instance, expires)
    }

    fn answer(&mut self, outcome: Result<Counted<Usage<M>>, Error<M::Error>>) {
        if let Some(flight) = self.flight.take() {
            flight.set(outcome);
        }
    }

    /// Looks after the resource until its entry is retired, and returns the span to close in.
    async fn watch(&mut self, instance: &Instance<M>, expires: Option<Instant>) -> Span {
        let slot = &self.slot;
        let mut upkeep = catch_panic(Upkeep::new(instance, expires));
        let mut evicted = false;
        let span = poll_fn(|cx| {
            // Mail comes first: a resource that is already retired needs no timer.
            while let Poll::Ready(news) = slot.poll(cx, Mail::news) {
                match news {
                    News::Retired(span) => return Poll::Ready(span),
                    News::Released => slot.entries.unpin(slot),
                }
            }
            if !evicted && let Poll::Ready(cause) = Pin::new(&mut upkeep).poll(cx) {
                evicted = true;
                let cause = cause.unwrap_or_else(|message| {
                    tracing::error!(panic = message, "checking a resource panicked; evicting it");
                    Cause::Unhealthy
                });
                slot.entries.retire(slot, cause);
            }
            Poll::Pending
        })
        .await;
        // A check that is cut short may panic as it is dropped, and the close must still follow.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(upkeep)));
        slot.entries.unrank(slot);
        self.retired = true;
        span
    }

    async fn close(&self, span: Span) {
        let Slot { entries, key, .. } = &*self.slot;
        let resource = poll_fn(|cx| self.slot.poll(cx, |mail| mail.returned.take())).await;
        let close = async { entries.manager.close(key, resource).await };
        if let Err(message) = catch_panic(pin!(close.instrument(span))).await {
            tracing::error!(panic = message, "closing a resource panicked");
        }
        entries.counters.closed.add();
    }
}

/// Also runs if the runtime ends first, so that nobody waits for a keeper that is gone.
impl<M: Manager> Drop for Keeper<M> {
    fn drop(&mut self) {
        if !self.retired {
            self.slot.entries.retire(&self.slot, Cause::ShutDown);
            self.slot.entries.unrank(&self.slot);
        }
        self.answer(Err(Error::ShutDown));
        self.turn = None;
        self.slot.entries.finish_one();
    }
}

/// Turns a panic in `future` into its message.
fn catch_panic<F: Future + Unpin>(
    mut future: F,
) -> impl Future<Output = Result<F::Output, String>> + Unpin {
    poll_fn(move |cx| match catch_unwind(AssertUnwindSafe(|| Pin::new(&mut future).poll(cx))) {
        Ok(poll) => poll.map(Ok),
        Err(panic) => {
            let message = panic
                .downcast_ref::<&str>()
                .copied()
                .or(panic.downcast_ref::<String>().map(String::as_str));
            Poll::Ready(Err(message.unwrap_or("no message").to_owned()))
        }
    })
}
