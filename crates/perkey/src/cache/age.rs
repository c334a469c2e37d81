//! Evicts resources at their maximum age, with one timer for all of a runtime's.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Wake, Waker};

use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::manager::Manager;
use super::shared::Shared;
use super::slot::{Slot, SlotRef};
use super::stats::Cause;
use crate::sync::Mutex;

pub(super) struct Deadlines<M: Manager> {
    /// By deadline and address. A slot is taken out before its table entry is dropped.
    slots: Mutex<BTreeMap<(Instant, usize), SlotRef<M>>>,
    /// All resources have the same maximum age, so only the first can bring the timer forward.
    first_added: Notify,
}

impl<M: Manager> Deadlines<M> {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { slots: Mutex::default(), first_added: Notify::new() })
    }

    pub(super) fn add(&self, slot: &SlotRef<M>, deadline: Instant) {
        let mut slots = self.slots.lock();
        let first = slots.is_empty();
        if !slot.removed.load(Relaxed) {
            slots.insert((deadline, ptr::from_ref::<Slot<M>>(slot).addr()), slot.to_passive());
        }
        drop(slots);
        if first {
            self.first_added.notify_one();
        }
    }

    pub(super) fn remove(&self, slot: &Slot<M>, deadline: Instant) {
        self.slots.lock().remove(&(deadline, ptr::from_ref(slot).addr()));
    }

    /// Runs for ever.
    pub(super) async fn evict_aged(self: &Arc<Self>, shared: &Shared<M>) {
        loop {
            let next = self.slots.lock().first_key_value().map(|((deadline, _), _)| *deadline);
            match next {
                None => self.first_added.notified().await,
                Some(deadline) if deadline > Instant::now() => self.sleep_until(deadline).await,
                Some(deadline) => {
                    let due = self
                        .slots
                        .lock()
                        .first_entry()
                        .filter(|first| first.key().0 <= deadline)
                        .map(|first| first.remove());
                    if let Some(slot) = due {
                        shared.remove(&slot, Cause::Aged);
                    }
                    tokio::task::coop::consume_budget().await;
                }
            }
        }
    }

    async fn sleep_until(self: &Arc<Self>, deadline: Instant) {
        let mut timer = pin!(sleep_until(deadline));
        poll_fn(|cx| {
            let waker =
                Arc::new(TimerWaker { deadlines: Arc::clone(self), task: cx.waker().clone() });
            timer.as_mut().poll(&mut Context::from_waker(&waker.into()))
        })
        .await;
    }
}

/// The timer's waker. It makes hits on the slots that are due read tokio's clock, since a caller may run before the
/// task that evicts them. The coarse clock is no guide if a test paused and advanced tokio's after the create.
struct TimerWaker<M: Manager> {
    deadlines: Arc<Deadlines<M>>,
    task: Waker,
}

impl<M: Manager> Wake for TimerWaker<M> {
    fn wake(self: Arc<Self>) {
        let now = Instant::now();
        for (_, slot) in self.deadlines.slots.lock().range(..=(now, usize::MAX)) {
            slot.expiry.distrust_coarse_clock();
        }
        self.task.wake_by_ref();
    }
}
