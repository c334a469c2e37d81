//! A cluster claim's deadlines, as two kernel timers that both processes have open.
//!
//! The keeper pushes them back at each renewal, and the wrapper acts only if one rings. Unlike messages, they cannot
//! pile up or go stale while the wrapper is stopped by Ctrl-Z.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use perkey_claim::Claim;
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};

/// How long the wrapper leaves it to the keeper to send TERM, so that the command gets only one.
const HEAD_START: Duration = Duration::from_millis(250);

const TIMER_LAG: Duration = Duration::from_millis(1);

/// The keeper's side.
pub(super) struct Alarms {
    term: OwnedFd,
    kill: OwnedFd,
    /// When `term` rings. Absent once it has been called off.
    term_at: Option<Duration>,
    has_rung: bool,
    /// The wrapper has taken the ring of `term`, and so has sent TERM.
    wrapper_sent_term: bool,
}

impl Alarms {
    /// `None` if the claim has no deadline.
    pub(super) fn new(claim: &Claim) -> io::Result<Option<Self>> {
        if claim.time_left().is_none() {
            return Ok(None);
        }
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = || timerfd_create(TimerfdClockId::Boottime, flags);
        let term_at = Some(Duration::MAX);
        let mut alarms = Self {
            term: timer()?,
            kill: timer()?,
            term_at,
            has_rung: false,
            wrapper_sent_term: false,
        };
        alarms.push_back(claim);
        Ok(Some(alarms))
    }

    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.term.as_fd(), self.kill.as_fd()]
    }

    pub(super) fn push_back(&mut self, claim: &Claim) {
        // The clock first, so that a freeze between the two readings makes the deadline early, not late.
        let kill_at = now() + claim.time_left().unwrap_or_default();
        set(&self.kill, kill_at);
        if self.term_at.is_some() {
            let lead = claim.grace() - HEAD_START.min(claim.grace() / 2);
            self.set_term(Some(kill_at.saturating_sub(lead)));
        }
    }

    /// Whether the wrapper may have signalled the tree, even if the claim has been renewed since.
    pub(super) fn has_rung(&self) -> bool {
        self.has_rung || self.term_at.is_some_and(|at| now() >= at)
    }

    /// The keeper is about to send TERM itself. False if the wrapper already has.
    pub(super) fn take_over_term(&mut self) -> bool {
        self.set_term(None);
        !self.wrapper_sent_term
    }

    fn set_term(&mut self, at: Option<Duration>) {
        // Only one process can read a ring. A timer that has only just come due may not have rung yet.
        let overdue = self.term_at.is_some_and(|due| now().saturating_sub(due) > TIMER_LAG);
        self.wrapper_sent_term |= overdue && !rang(&self.term);
        set(&self.term, at.unwrap_or_default());
        self.has_rung = self.has_rung();
        self.term_at = at;
    }
}

impl Drop for Alarms {
    fn drop(&mut self) {
        set(&self.term, Duration::ZERO);
        set(&self.kill, Duration::ZERO);
    }
}

/// The wrapper's side: whether `alarm` has rung since the last call.
pub(super) fn rang(alarm: &OwnedFd) -> bool {
    rustix::io::read(alarm, &mut [0; 8]).is_ok()
}

fn now() -> Duration {
    clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
}

/// Zero disarms.
fn set(timer: &OwnedFd, at: Duration) {
    let it_value = Timespec::try_from(at).unwrap_or_default();
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    // It fails only for a bad descriptor or time.
    timerfd_settime(timer, TimerfdTimerFlags::ABSTIME, &once).ok();
}
