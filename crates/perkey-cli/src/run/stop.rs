use std::time::Duration;

use nix::sys::signal::Signal;
use perkey_claim::StopReason;

use super::job::Job;
use crate::{exit, text, voice};

/// Why a run ends before its command does.
#[derive(Debug, Clone, Copy)]
pub(super) enum Stop {
    Signal(Signal),
    WrapperGone,
    Claim(StopReason),
    Timeout(Duration),
}

impl Stop {
    pub(super) fn code(self) -> u8 {
        match self {
            Self::Signal(signal) => exit::by_signal(signal as i32),
            Self::WrapperGone | Self::Claim(_) => exit::LOST,
            Self::Timeout(_) => exit::TIMED_OUT,
        }
    }

    pub(super) fn report(self, job: &Job, consequence: std::fmt::Arguments<'_>) {
        let reason = match self {
            Self::Signal(_) => return,
            Self::WrapperGone => "the perkey process that was started has died".to_owned(),
            Self::Claim(reason) => reason.to_string(),
            Self::Timeout(limit) => format!("the time limit of {} is over", text::duration(limit)),
        };
        voice::say(format_args!("{:?}: {reason}; {consequence}", job.key));
    }
}
