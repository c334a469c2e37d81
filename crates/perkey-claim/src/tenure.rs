//! The life of a granted claim: renewals, deadlines and notice of its end.
//!
//! The store starts a claim's TTL no earlier than the renewal was sent, so the holder counts from there and gives up a
//! tenth early. Whoever reads the state first applies the clock to it. A process that was frozen therefore learns of a
//! missed deadline at its first look, whether or not the renewing task has run, and no late reply can undo it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::backend::{Hold, Renewal, Standing, Term};
use crate::clock::{Clock, Moment};

/// Why a holder must stop acting.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum StopReason {
    /// Someone revoked the claim. It stands until it is released.
    Revoked,
    /// The store has not confirmed a renewal in time. The claim may end after the grace.
    Unconfirmed,
    /// The store no longer has the claim: it expired, or someone removed it.
    Gone,
    /// The claim was released or dropped.
    Released,
}

impl fmt::Display for StopReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Revoked => "the claim was revoked",
            Self::Unconfirmed => "the claim could not be renewed in time",
            Self::Gone => "the claim was lost: it is no longer in the store",
            Self::Released => "the claim was released",
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct State {
    /// The first reason given. It is never taken back.
    pub(crate) stop: Option<StopReason>,
    pub(crate) lost: bool,
    /// When the claim counts as lost. Absent where claims do not expire.
    pub(crate) deadline: Option<Moment>,
}

#[derive(Debug)]
pub(crate) struct Tenure {
    state: watch::Sender<State>,
    pub(crate) clock: Clock,
    pub(crate) grace: Duration,
}

impl Tenure {
    pub(crate) fn new(clock: Clock, grace: Duration, term: Option<Term>) -> Self {
        let state = State { stop: None, lost: false, deadline: term.map(deadline) };
        Self { state: watch::Sender::new(state), clock, grace }
    }

    /// Applies the clock, then `change`, and returns the result.
    fn update(&self, change: impl FnOnce(&mut State)) -> State {
        self.state.send_if_modified(|state| {
            let before = *state;
            if let Some(deadline) = state.deadline {
                let now = self.clock.now();
                if now + self.grace >= deadline {
                    state.stop.get_or_insert(StopReason::Unconfirmed);
                }
                state.lost |= now >= deadline;
            }
            change(state);
            *state != before
        });
        *self.state.borrow()
    }

    pub(crate) fn state(&self) -> State {
        self.update(|_| {})
    }

    pub(crate) fn end(&self, reason: StopReason) {
        self.update(|state| {
            state.stop.get_or_insert(reason);
            state.lost = true;
        });
    }

    fn observe(&self, standing: Standing) {
        match standing {
            Standing::Held => {}
            Standing::Revoked => {
                self.update(|state| state.stop = state.stop.or(Some(StopReason::Revoked)));
            }
            Standing::Gone => self.end(StopReason::Gone),
        }
    }

    /// Waits until `pick` finds what it wants in the state.
    pub(crate) async fn until<T>(&self, pick: impl Fn(State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            let state = self.state();
            if let Some(found) = pick(state) {
                return found;
            }
            let lead = if state.stop.is_none() { self.grace } else { Duration::ZERO };
            let next = state.deadline.filter(|_| !state.lost).map(|at| at.saturating_sub(lead));
            tokio::select! {
                _ = changes.changed() => {}
                () = self.clock.sleep_until(next.unwrap_or_default()), if next.is_some() => {}
            }
        }
    }

    /// Keeps the claim standing and listens for its end. It goes on after a stop, so that a successor waits for a
    /// holder that is still draining.
    pub(crate) async fn keep(self: Arc<Self>, hold: Arc<dyn Hold>, term: Option<Term>) {
        let listen = async {
            let mut standing = Standing::Held;
            while standing != Standing::Gone {
                standing = hold.changed(standing).await;
                self.observe(standing);
            }
        };
        tokio::select! {
            biased;
            () = self.until(|state| state.lost.then_some(())) => {}
            () = listen => {}
            () = self.renew(&*hold, term) => {}
        }
        if let (Some(term), State { deadline: Some(deadline), .. }) = (term, self.state())
            && self.clock.now() >= deadline
        {
            self.clock.sleep_until(deadline + term.ttl / 10).await;
            hold.lapse();
        }
    }

    /// Renews every TTL/6. While that is overdue it tries again every TTL/24, leaving earlier tries in flight: so a
    /// slow store is waited for, and an outage of TTL/3 still ends before the earliest possible stop.
    async fn renew(&self, hold: &dyn Hold, term: Option<Term>) {
        let Some(Term { ttl, sent: mut last }) = term else { return std::future::pending().await };
        let mut due = last + ttl / 6;
        let mut tries = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(reply) = tries.next() => {
                    let Ok(Ok(Renewal { standing, sent })) = reply else { continue };
                    last = last.max(sent);
                    self.observe(standing);
                    self.update(|state| {
                        if !state.lost {
                            state.deadline = state.deadline.max(Some(deadline(Term { ttl, sent })));
                        }
                    });
                    due = due.max(sent + ttl / 6);
                }
                () = self.clock.sleep_until(due) => {
                    due = self.clock.now() + ttl / 24;
                    tries.push(timeout(ttl / 3, hold.renew(last)));
                }
            }
        }
    }
}

fn deadline(term: Term) -> Moment {
    term.sent + term.ttl * 9 / 10
}
