//! Signals, which both processes block and read from a descriptor. Dispositions stay as the caller set them, so the
//! command inherits what `nohup` or a shell chose to ignore.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use nix::libc;
use nix::sys::signal::{self, SigHandler, SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

const RELAYED: [Signal; 6] = [
    Signal::SIGTERM,
    Signal::SIGINT,
    Signal::SIGHUP,
    Signal::SIGQUIT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

fn watched() -> SigSet {
    RELAYED.into_iter().chain([Signal::SIGCHLD, Signal::SIGCONT]).collect()
}

/// The signals that the caller had blocked, to be restored for the command.
#[derive(Clone, Copy)]
pub(super) struct Mask(pub(super) SigSet);

impl Mask {
    pub(super) fn take_over() -> io::Result<Self> {
        // If the caller ignores SIGCHLD, the kernel throws exit codes away.
        #[expect(unsafe_code)]
        // SAFETY: the default disposition runs no code of ours.
        unsafe { signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        Ok(Self(watched().thread_swap_mask(SigmaskHow::SIG_BLOCK)?))
    }
}

/// A signal meant for the command.
#[derive(Debug, Clone, Copy)]
pub(super) struct Relayed {
    pub(super) signal: Signal,
    /// The terminal sent it to the whole of the caller's group.
    pub(super) to_group: bool,
}

pub(super) enum Arrival {
    Relayed(Relayed),
    Child,
    Continued,
}

pub(super) struct Signals(SignalFd);

impl Signals {
    pub(super) fn open() -> io::Result<Self> {
        Ok(Self(SignalFd::with_flags(&watched(), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    pub(super) fn next(&self) -> Option<Arrival> {
        let info = self.0.read_signal().ok()??;
        Some(match Signal::try_from(info.ssi_signo.cast_signed()).ok()? {
            Signal::SIGCHLD => Arrival::Child,
            Signal::SIGCONT => Arrival::Continued,
            signal => {
                // A hang-up goes to the session's leader alone.
                let leads = || nix::unistd::getsid(None) == Ok(nix::unistd::getpid());
                let to_group =
                    info.ssi_code == libc::SI_KERNEL && !(signal == Signal::SIGHUP && leads());
                Arrival::Relayed(Relayed { signal, to_group })
            }
        })
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Signals {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Whether the caller told us to ignore `signal`. Blocking a signal queues it all the same.
pub(super) fn is_ignored(signal: Signal) -> bool {
    let status = procfs::process::Process::myself().and_then(|me| me.status());
    status.is_ok_and(|status| status.sigign & (1 << (signal as i32 - 1)) != 0)
}

/// Ends this process by `signal`, unless that is ignored or this is process 1.
pub(super) fn die_by(signal: Signal) {
    signal::raise(signal).ok();
    SigSet::from(signal).thread_unblock().ok();
}
