//! Getting one answer from a server that may be slow, silent or gone.
//!
//! A silent network looks like a slow server, so an attempt is never given up for the next: a new one starts beside
//! it, and the first answer counts. Every request must therefore be safe to repeat, even late.

use std::sync::Mutex;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};

use super::lock;
use crate::Error;

/// Why a request got no useful answer. The text names the cause and holds no secret.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Failure {
    /// Trying again may help.
    Passing(String),
    /// Somebody has to mend something first: a certificate, a password, a permission.
    Lasting(String),
}

impl Failure {
    pub(crate) fn at(&self, place: &str) -> Error {
        // Parts of a cause come from the server.
        let plain =
            |cause: &str| cause[..cause.floor_char_boundary(1000)].replace(char::is_control, " ");
        match self {
            Self::Passing(cause) => Error::unavailable(place, plain(cause)),
            Self::Lasting(cause) => Error::unusable(place, plain(cause)),
        }
    }
}

/// The text of an error and of its sources, without repeats.
pub(crate) fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(error.source(), |error| error.source()).fold(
        error.to_string(),
        |text, source| {
            let source = source.to_string();
            if text.contains(&source) { text } else { format!("{text}: {source}") }
        },
    )
}

/// When a server last served a request; at first, when that began to matter.
#[derive(Debug)]
pub(crate) struct Pulse(Mutex<Instant>);

impl Pulse {
    pub(crate) fn new() -> Self {
        Self(Mutex::new(Instant::now()))
    }

    pub(crate) fn beat(&self) {
        *lock(&self.0) = Instant::now();
    }

    pub(crate) fn last(&self) -> Instant {
        *lock(&self.0)
    }
}

/// How often to start an attempt, and for how long.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pace {
    pub(crate) every: Duration,
    pub(crate) limit: Duration,
}

impl Pace {
    /// Long enough to ride out an election, short enough for a person at a terminal.
    pub(crate) const ORDINARY: Self =
        Self { every: Duration::from_secs(1), limit: Duration::from_secs(7) };

    /// Runs `attempt(0)`, `attempt(1)` and so on until one succeeds, one fails for good or the time is up.
    ///
    /// A server that has a `pulse` is busy rather than gone. It is given longer, and sent fewer copies.
    pub(crate) async fn run<T, F>(
        self,
        pulse: &Pulse,
        mut attempt: impl FnMut(usize) -> F,
    ) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let start = Instant::now();
        let (mut next, mut newest) = (start, start);
        let mut attempts = FuturesUnordered::new();
        let mut started = 0;
        let mut pause = Duration::from_millis(2);
        let mut last = None;
        loop {
            let (now, heard) = (Instant::now(), pulse.last());
            let end = heard.clamp(start, start + self.limit * 4) + self.limit;
            if now >= end {
                return Err(last.unwrap_or_else(|| {
                    Failure::Passing(format!("no answer within {:.0?}", end - start))
                }));
            }
            if now >= next {
                let busy = heard + self.every > now && newest + self.every * 3 > now;
                if attempts.is_empty() || !busy {
                    attempts.push(attempt(started));
                    (started, newest) = (started + 1, now);
                }
                next = now + self.every;
            }
            tokio::select! {
                biased;
                Some(result) = attempts.next() => match result {
                    Err(failure @ Failure::Passing(_)) => {
                        last = Some(failure);
                        next = next.min(Instant::now() + pause);
                        pause = (pause * 2).min(self.every);
                    }
                    settled => return settled,
                },
                () = sleep_until(next.min(end)) => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silent_attempt_is_overtaken() {
        let started = Instant::now();
        let answer = Pace::ORDINARY
            .run(
                &Pulse::new(),
                async |number| if number < 2 { pending().await } else { Ok(number) },
            )
            .await;
        assert_eq!((answer, started.elapsed()), (Ok(2), 2 * Pace::ORDINARY.every));
    }

    #[tokio::test(start_paused = true)]
    async fn slow_attempt_still_counts() {
        let slow = async |number| {
            sleep(3 * Pace::ORDINARY.every).await;
            Ok(number)
        };
        assert_eq!(Pace::ORDINARY.run(&Pulse::new(), slow).await, Ok(0));
    }

    #[tokio::test(start_paused = true)]
    async fn busy_server_gets_more_time_and_fewer_copies() {
        let (started, pulse, mut copies) = (Instant::now(), Pulse::new(), 0);
        let others = async {
            loop {
                sleep(Duration::from_millis(300)).await;
                pulse.beat();
            }
        };
        let attempt = |_| {
            copies += 1;
            pending::<Result<(), _>>()
        };
        tokio::select! {
            answer = Pace::ORDINARY.run(&pulse, attempt) => assert!(answer.is_err()),
            () = others => {}
        }
        assert_eq!((started.elapsed(), copies), (Pace::ORDINARY.limit * 5, 12));
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_passing_failure_is_retried() {
        for (failure, time) in [
            (Failure::Passing("down".into()), Pace::ORDINARY.limit),
            (Failure::Lasting("no".into()), Duration::ZERO),
        ] {
            let started = Instant::now();
            let answer = Pace::ORDINARY
                .run(&Pulse::new(), |_| async { Err::<(), _>(failure.clone()) })
                .await;
            assert_eq!((answer, started.elapsed()), (Err(failure), time));
        }
    }
}
