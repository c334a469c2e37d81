//! `Retry-After`. The cloud limits a token and not a request, so one refusal pauses all requests of the process.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

/// One stray reply must not stop the controller for days.
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

/// When requests may be sent again.
#[derive(Default)]
pub(super) struct Throttle(Mutex<Option<Instant>>);

impl Throttle {
    pub(super) fn pause(&self, pause: Duration) {
        let mut until = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *until = (*until).max(Some(Instant::now() + pause));
    }

    pub(super) fn remaining(&self) -> Option<Duration> {
        let until = (*self.0.lock().unwrap_or_else(PoisonError::into_inner))?;
        Some(until.saturating_duration_since(Instant::now())).filter(|pause| !pause.is_zero())
    }
}

/// Reads the header, which holds seconds or a date.
pub(super) fn retry_after(text: &str, now: Timestamp) -> Option<Duration> {
    let text = text.trim();
    let pause = if !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()) {
        text.parse().map_or(LONGEST_PAUSE, Duration::from_secs)
    } else {
        let date = jiff::fmt::rfc2822::parse(text).ok()?.timestamp();
        now.duration_until(date).try_into().unwrap_or_default()
    };
    Some(pause.min(LONGEST_PAUSE))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date_and_at_most_an_hour() {
        let now: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let seconds = rng.i64(-100..5000);
            let expected = Duration::from_secs(seconds.clamp(0, 3600).unsigned_abs());
            let date =
                (now + jiff::SignedDuration::from_secs(seconds)).strftime("%a, %d %b %Y %T GMT");
            assert_eq!(retry_after(&date.to_string(), now), Some(expected));
            assert_eq!(retry_after(&seconds.to_string(), now), (seconds >= 0).then_some(expected));
        }
    }
}
