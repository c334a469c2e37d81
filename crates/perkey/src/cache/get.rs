//! The future of `get` and `get_with`.

use std::borrow::Borrow;
use std::cell::Cell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::create::{BoxedCreate, Existing, NotStarted};
use super::error::Error;
use super::flight::Waiter;
use super::handle::Handle;
use super::inner::Inner;
use super::manager::Manager;
use super::send_sync::SendSync;
use super::slot::SlotRef;
use super::spawner::Spawner;
use super::table::Found;
use crate::coop::Budget;
use crate::key::ToKey;

/// This many hits spend one unit of the task's budget. Asking tokio every time would add an eighth to the time of a
/// hit.
const HITS_PER_UNIT: u8 = 4;

/// Where a call's create comes from.
pub(super) trait Source<M: Manager> {
    /// The call's own create, or `None` for the manager's.
    fn take(&mut self) -> Option<BoxedCreate<'static, M>>;

    /// Whether the call's own create has been taken.
    fn is_spent(&self) -> bool;
}

pub(super) struct FromManager;

impl<M: Manager> Source<M> for FromManager {
    fn take(&mut self) -> Option<BoxedCreate<'static, M>> {
        None
    }

    fn is_spent(&self) -> bool {
        false
    }
}

impl<M, F> Source<M> for Option<F>
where
    M: Manager,
    F: Future<Output = Result<M::Resource, M::Error>> + Send + 'static,
{
    fn take(&mut self) -> Option<BoxedCreate<'static, M>> {
        Some(Box::pin(Option::take(self)?))
    }

    fn is_spent(&self) -> bool {
        self.is_none()
    }
}

pub(super) struct Get<'a, 'k, M: Manager, Q: ?Sized, S> {
    cache: &'a SendSync<Arc<Inner<M>>>,
    key: &'k Q,
    /// Kept while the call waits for another's create, in case that one's runtime ends. Absent at the end.
    source: Option<S>,
    /// Absent while the call is not waiting for a create.
    waiter: Option<Waiter<M>>,
}

/// The call's own create is moved into a box before it is first polled.
impl<M: Manager, Q: ?Sized, S> Unpin for Get<'_, '_, M, Q, S> {}

impl<'a, 'k, M, Q, S> Get<'a, 'k, M, Q, S>
where
    M: Manager<Key: Borrow<Q>>,
    Q: ToKey<M::Key> + ?Sized,
    S: Source<M>,
{
    #[inline]
    pub(super) fn new(cache: &'a SendSync<Arc<Inner<M>>>, key: &'k Q, source: S) -> Self {
        Self { cache, key, source: Some(source), waiter: None }
    }

    /// Finds a resource that is ready, and neither aged nor broken. If the key is being created, this joins that create.
    #[inline(always)]
    fn hit(&mut self) -> Option<SlotRef<M>> {
        let shared = &self.cache.shared;
        // Read first, so that the processor can do it while it hashes the key.
        let now = shared.now();
        match shared.table.get(self.key) {
            Found::Ready(slot) => match shared.eviction_cause(&slot, now) {
                None => return Some(slot),
                Some(cause) => shared.reject(slot, cause),
            },
            Found::Creating(flight) => self.waiter = Some(Waiter::new(flight)),
            Found::Absent => {}
        }
        None
    }

    #[inline(always)]
    fn poll_hit(&mut self, cx: &mut Context<'_>) -> Poll<Option<SlotRef<M>>> {
        thread_local! {
            static PREPAID_HITS: Cell<u8> = const { Cell::new(0) };
        }
        let prepaid = PREPAID_HITS.get();
        let budget = if prepaid == 0 { Some(ready!(Budget::poll(cx))) } else { None };
        let Some(slot) = self.hit() else { return Poll::Ready(None) };
        if let Some(budget) = budget {
            budget.spend();
        }
        PREPAID_HITS.set(prepaid.checked_sub(1).unwrap_or(HITS_PER_UNIT - 1));
        Poll::Ready(Some(slot))
    }

    #[inline(never)]
    fn poll_miss(&mut self, cx: &mut Context<'_>) -> Poll<Result<SlotRef<M>, Error<M::Error>>> {
        let budget = ready!(Budget::poll(cx));
        let outcome = ready!(self.poll_create(cx));
        budget.spend();
        Poll::Ready(outcome)
    }

    fn poll_create(&mut self, cx: &Context<'_>) -> Poll<Result<SlotRef<M>, Error<M::Error>>> {
        loop {
            let source = self.source.as_mut().expect("`get` was polled after it had ended");
            if let Some(waiter) = &mut self.waiter {
                let outcome = ready!(waiter.poll(cx));
                self.waiter = None;
                match outcome {
                    Some(outcome) => return Poll::Ready(outcome),
                    None if source.is_spent() || !Spawner::is_available() => {
                        return Poll::Ready(Err(Error::ShutDown));
                    }
                    None => continue,
                }
            }
            match self.cache.enter(self.key, Existing::Keep) {
                Ok((create, flight)) => {
                    self.waiter = Some(Waiter::new(flight));
                    create.start(source.take());
                }
                Err(NotStarted::Occupied) => {
                    if let Some(slot) = self.hit() {
                        return Poll::Ready(Ok(slot));
                    }
                }
                Err(NotStarted::ShutDown) => return Poll::Ready(Err(Error::ShutDown)),
            }
        }
    }
}

impl<M, Q, S> Future for Get<'_, '_, M, Q, S>
where
    M: Manager<Key: Borrow<Q>>,
    Q: ToKey<M::Key> + ?Sized,
    S: Source<M>,
{
    type Output = Result<Handle<M>, Error<M::Error>>;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let hit = if this.waiter.is_none() { ready!(this.poll_hit(cx)) } else { None };
        let outcome = match hit {
            Some(slot) => Ok(Handle::new(slot)),
            None => ready!(this.poll_miss(cx)).map(Handle::new),
        };
        this.source = None;
        Poll::Ready(outcome)
    }
}
