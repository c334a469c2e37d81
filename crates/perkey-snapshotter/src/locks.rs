//! What containerd keeps locked while it waits for a call, and so how long the call may take.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::messages::{self, Method};
use crate::namespace::Namespace;
use crate::wire::Malformed;

/// A call that fails sooner than this has not stalled containerd, so it does not trip the breaker.
const SHORTEST_STALL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum HeldLock {
    Nothing,
    /// The write transaction of its database, which every change in every namespace needs.
    Database,
    /// The snapshotter's lock, for reading. Garbage collection waits for it, and from then on so
    /// does every change to a snapshot.
    Snapshotter,
    /// The same, while the guest pulls a layer, which may rightly take minutes.
    SnapshotterForPull,
}

impl HeldLock {
    /// For a call that goes to one VM, and so is no part of garbage collection.
    pub(crate) fn during(method: Method, request: &[u8]) -> Result<Self, Malformed> {
        Ok(match method {
            Method::Commit | Method::Update => Self::Database,
            Method::Prepare if messages::prepares_a_layer(request)? => Self::SnapshotterForPull,
            Method::Prepare | Method::View | Method::Remove => Self::Snapshotter,
            Method::List if messages::looks_for_a_layer(request)? => Self::Snapshotter,
            Method::List | Method::Mounts | Method::Stat | Method::Usage | Method::Cleanup => {
                Self::Nothing
            }
        })
    }

    pub(crate) fn is_limited(self) -> bool {
        matches!(self, Self::Database | Self::Snapshotter)
    }
}

/// A circuit breaker for the calls that hold the database.
///
/// containerd makes those one at a time. Without this, ten Commits that are queued for a hung guest
/// would stall everybody for ten time limits.
pub(crate) struct Breaker {
    pause: Duration,
    /// Until when each namespace is refused.
    tripped: Mutex<HashMap<Namespace, Instant>>,
}

/// A call in progress. Dropped late and unanswered, it trips the breaker.
pub(crate) struct Attempt<'a> {
    breaker: &'a Breaker,
    namespace: &'a Namespace,
    start: Instant,
    pub(crate) answered: bool,
}

impl Breaker {
    pub(crate) fn new(pause: Duration) -> Self {
        Self { pause, tripped: Mutex::default() }
    }

    fn tripped(&self) -> MutexGuard<'_, HashMap<Namespace, Instant>> {
        self.tripped.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` while the namespace is refused.
    pub(crate) fn attempt<'a>(&'a self, namespace: &'a Namespace) -> Option<Attempt<'a>> {
        let start = Instant::now();
        let is_refused = self.tripped().get(namespace).is_some_and(|&until| start < until);
        (!is_refused).then(|| Attempt { breaker: self, namespace, start, answered: false })
    }

    pub(crate) fn reset(&self, namespace: &Namespace) {
        self.tripped().remove(namespace);
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        let (now, pause) = (Instant::now(), self.breaker.pause);
        if !self.answered && now - self.start >= SHORTEST_STALL.min(pause / 2) {
            let mut tripped = self.breaker.tripped();
            tripped.retain(|_, until| now < *until);
            tripped.insert(self.namespace.clone(), now + pause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slow_call_without_an_answer_trips_the_breaker_and_only_for_a_while() {
        let [a, b] = ["a", "b"].map(|name| Namespace::parse(name).unwrap());
        let breaker = Breaker::new(Duration::from_secs(3600));
        let call = |seconds, answered| {
            let mut attempt = breaker.attempt(&a).unwrap();
            attempt.start -= Duration::from_secs(seconds);
            attempt.answered = answered;
        };
        call(5, true);
        call(0, false);
        call(5, false);
        assert!(breaker.attempt(&a).is_none() && breaker.attempt(&b).is_some());
        breaker.reset(&a);
        call(5, false);
        *breaker.tripped().get_mut(&a).unwrap() -= breaker.pause;
        assert!(breaker.attempt(&a).is_some());
    }
}
