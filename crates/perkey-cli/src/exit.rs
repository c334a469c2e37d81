//! Exit codes, and the failures that lead to them.

use std::fmt::Display;

use perkey_claim::Error;

pub(crate) const OK: u8 = 0;
/// `check`: the token does not hold the key.
pub(crate) const NO: u8 = 1;
pub(crate) const USAGE: u8 = 2;
pub(crate) const UNAVAILABLE: u8 = 69;
pub(crate) const CHECK_FAILED: u8 = 70;
pub(crate) const IO: u8 = 74;
pub(crate) const BUSY: u8 = 75;
pub(crate) const LOST: u8 = 76;
pub(crate) const TIMED_OUT: u8 = 124;
pub(crate) const CANNOT_RUN: u8 = 126;
pub(crate) const NOT_FOUND: u8 = 127;

/// What a shell reports for a process that this signal ended.
pub(crate) fn by_signal(signal: i32) -> u8 {
    128 | signal as u8
}

/// A last message and the code to exit with.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) code: u8,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn new(code: u8, message: impl Display) -> Self {
        Self { code, message: message.to_string() }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid { .. } | Error::SlotsDiffer { .. } => USAGE,
            Error::Busy { .. } => BUSY,
            Error::Lost => LOST,
            _ => UNAVAILABLE,
        };
        Self::new(code, error)
    }
}

/// The system refused a process, descriptor or timer, which is only asked for before a command starts.
impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self::new(UNAVAILABLE, format!("cannot start: {error}; check this user's resource limits"))
    }
}
