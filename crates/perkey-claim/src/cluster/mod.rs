//! What the two cluster stores share.

pub(crate) mod retry;
pub(crate) mod wait;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::Instant;

use self::retry::{Failure, Pace};
use crate::Error;

/// The rest after a failure that is to be outlasted.
pub(crate) const REST: Duration = Duration::from_millis(250);

/// A holder starts to watch its claim only after this long, so that a short claim costs no watch.
pub(crate) const SHORT_CLAIM: Duration = Duration::from_millis(50);

/// Why a step did not complete.
#[derive(Debug)]
pub(crate) enum Setback {
    /// The store gave no answer, or refused. A server that has just started may wrongly do even that.
    Store(Failure),
    /// The store answered, and this is the result.
    Final(Error),
}

impl Setback {
    pub(crate) fn at(self, place: &str) -> Error {
        match self {
            Self::Store(failure) => failure.at(place),
            Self::Final(error) => error,
        }
    }
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Store(failure)
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

/// Repeats the last write of a claim that would stand for `left` more. A record is always given a fair try.
pub(crate) async fn persist<F>(
    left: Duration,
    records: bool,
    attempt: impl Fn() -> F,
) -> Result<(), Setback>
where
    F: Future<Output = Result<(), Setback>>,
{
    let least = if records { Pace::ORDINARY.limit } else { Duration::from_secs(2) };
    let end = Instant::now() + left.clamp(least, Duration::from_secs(300));
    let mut last = Failure::Passing("no answer in time".into());
    while let Ok(result) = tokio::time::timeout_at(end, attempt()).await {
        match result {
            Err(Setback::Store(failure)) => last = failure,
            settled => return settled,
        }
        if Instant::now() + REST >= end {
            break;
        }
        tokio::time::sleep(REST).await;
    }
    Err(last.into())
}

/// Tasks that tidy up after what was dropped.
#[derive(Debug)]
pub(crate) struct Chores {
    runtime: Handle,
    /// Each task keeps a receiver.
    running: watch::Sender<()>,
}

impl Chores {
    pub(crate) fn new() -> Self {
        Self { runtime: Handle::current(), running: watch::Sender::new(()) }
    }

    pub(crate) fn spawn(&self, chore: impl Future<Output = ()> + Send + 'static) {
        let running = self.running.subscribe();
        self.runtime.spawn(async move {
            chore.await;
            drop(running);
        });
    }

    pub(crate) async fn done(&self) {
        self.running.closed().await;
    }
}

/// A name for one request, unique among all machines. It does not come from a generator that a program can seed.
pub(crate) fn unique_id() -> String {
    use std::hash::{BuildHasher, RandomState};
    format!(
        "{:016x}",
        RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()))
    )
}

/// No critical section here can be left half done, so poison means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
