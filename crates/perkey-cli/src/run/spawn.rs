//! Starting the check or the command from the keeper, as if the caller had started it.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;

use nix::errno::Errno;
use nix::libc::{STDERR_FILENO, STDIN_FILENO, STDOUT_FILENO};
use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawnp};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;
use nix::{fcntl::OFlag, sys::stat::Mode};
use perkey_claim::Claim;

use super::signals::Mask;

pub(super) const SHELL: &str = "/bin/sh";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// Reads nothing and prints to stderr, so the command's input and output stay its own.
    Check,
    Command,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Check => "the check",
            Self::Command => "the command",
        }
    }
}

/// What the caller's own child would have inherited.
pub(super) struct Caller {
    pub(super) mask: Mask,
    /// Absent if its leader is outside our pid namespace. It cannot be named then, so the keeper never leaves it.
    pub(super) group: Option<Pid>,
}

impl Caller {
    pub(super) fn spawn(&self, role: Role, words: &[&OsStr], claim: &Claim) -> nix::Result<Pid> {
        let mut attributes = PosixSpawnAttr::init()?;
        let mut flags =
            PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF;
        attributes.set_sigmask(&self.mask.0)?;
        // Rust's start-up code ignored it.
        attributes.set_sigdefault(&SigSet::from(Signal::SIGPIPE))?;
        if let Some(group) = self.group {
            flags |= PosixSpawnFlags::POSIX_SPAWN_SETPGROUP;
            attributes.set_pgroup(group)?;
        }
        attributes.set_flags(flags)?;

        let mut files = PosixSpawnFileActions::init()?;
        if role == Role::Check {
            files.add_open(STDIN_FILENO, "/dev/null", OFlag::O_RDONLY, Mode::empty())?;
            files.add_dup2(STDERR_FILENO, STDOUT_FILENO)?;
        }

        let ours =
            [("PERKEY_KEY", claim.key().to_owned()), ("PERKEY_TOKEN", claim.token().to_string())];
        let variables = std::env::vars_os()
            .filter(|(name, _)| ours.iter().all(|(our, _)| name != our))
            .chain(ours.iter().map(|(name, value)| (name.into(), value.into())))
            .map(|(name, value)| c_string([name.as_bytes(), b"=", value.as_bytes()].concat()))
            .collect::<nix::Result<Vec<_>>>()?;
        let start = |words: &[&OsStr]| {
            let words =
                words.iter().map(|w| c_string(w.as_bytes())).collect::<nix::Result<Vec<_>>>()?;
            posix_spawnp(
                words.first().ok_or(Errno::ENOENT)?,
                &files,
                &attributes,
                &words,
                &variables,
            )
        };
        match start(words) {
            // A script without a `#!` line, which shells, cron and flock all run.
            Err(Errno::ENOEXEC) => {
                start(&[&[SHELL, "-c", r#"exec "$0" "$@""#].map(OsStr::new), words].concat())
            }
            result => result,
        }
    }
}

fn c_string(bytes: impl Into<Vec<u8>>) -> nix::Result<CString> {
    CString::new(bytes).map_err(|_| Errno::EINVAL)
}
