//! The deadlines of a cached resource, on one timer: idle time, maximum age and health checks.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use super::Manager;
use super::handle::Instance;
use super::stats::Cause;

/// How often a resource is looked at during one idle time.
const IDLE_LOOKS: u32 = 4;

/// A period of zero would spin.
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

/// Ends when the resource is too old or unhealthy, or has been retired for being idle.
///
/// An absent deadline never comes.
pub(super) struct Upkeep<'a, M: Manager> {
    instance: &'a Instance<M>,
    expires: Option<Instant>,
    next_look: Option<Instant>,
    quiet_looks: u32,
    /// When the next check starts or, while one runs, when it times out.
    check_due: Option<Instant>,
    check: Option<Pin<Box<dyn Future<Output = bool> + Send + 'a>>>,
    /// Absent until there is a deadline, so that a cache without any needs no timer.
    timer: Option<Pin<Box<Sleep>>>,
}

fn after(period: Option<Duration>) -> Option<Instant> {
    period.and_then(|period| Instant::now().checked_add(period.max(SHORTEST_PERIOD)))
}

impl<'a, M: Manager> Upkeep<'a, M> {
    pub(super) fn new(instance: &'a Instance<M>, expires: Option<Instant>) -> Self {
        let check_due = after(instance.slot.entries.options.check_interval);
        let next_look = Self::next_look(instance);
        Self { instance, expires, next_look, quiet_looks: 0, check_due, check: None, timer: None }
    }

    fn next_look(instance: &Instance<M>) -> Option<Instant> {
        after(instance.slot.entries.options.idle_time.map(|time| time / IDLE_LOOKS))
    }

    /// Retires the resource if it has been unused for the whole idle time, and says whether it was.
    fn look(&mut self) -> bool {
        let slot = &self.instance.slot;
        // Judged under the shard lock, so that no caller slips in between the look and the eviction.
        slot.entries.review(slot, |ready| {
            let busy = ready.in_use() || ready.usage.used.swap(false, Relaxed);
            self.quiet_looks = if busy { 0 } else { self.quiet_looks + 1 };
            (self.quiet_looks == IDLE_LOOKS).then_some(Cause::Idle)
        });
        self.next_look = Self::next_look(self.instance);
        self.quiet_looks == IDLE_LOOKS
    }

    /// Is ready with the earliest deadline once that has come.
    fn poll_deadline(&mut self, cx: &mut Context<'_>) -> Poll<Instant> {
        let Some(deadline) =
            [self.expires, self.next_look, self.check_due].into_iter().flatten().min()
        else {
            return Poll::Pending;
        };
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep_until(deadline)));
        if timer.deadline() != deadline {
            timer.as_mut().reset(deadline);
        }
        timer.as_mut().poll(cx).map(|()| deadline)
    }
}

impl<M: Manager> Future for Upkeep<'_, M> {
    type Output = Cause;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Cause> {
        let instance = self.instance;
        let entries = &instance.slot.entries;
        loop {
            match self.check.as_mut().map(|check| check.as_mut().poll(cx)) {
                Some(Poll::Ready(false)) => return Poll::Ready(Cause::Unhealthy),
                Some(Poll::Ready(true)) => {
                    (self.check, self.check_due) = (None, after(entries.options.check_interval))
                }
                Some(Poll::Pending) | None => {}
            }
            let due = Some(ready!(self.poll_deadline(cx)));
            if due == self.expires {
                return Poll::Ready(Cause::Aged);
            }
            if due == self.next_look && self.look() {
                return Poll::Ready(Cause::Idle);
            }
            if due == self.check_due {
                if self.check.is_some() {
                    return Poll::Ready(Cause::Unhealthy);
                }
                self.check =
                    Some(Box::pin(entries.manager.check(&instance.slot.key, instance.resource())));
                self.check_due = after(entries.options.check_timeout);
            }
        }
    }
}
