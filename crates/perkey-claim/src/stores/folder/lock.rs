//! Locks on ranges of bytes that belong to an open file description.
//!
//! Unlike `flock`, one file can carry many and they can be looked at without being taken. Unlike classic POSIX locks,
//! they work between the tasks of one process and travel with a descriptor to another.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;

use libc::c_int;
// These locks take 64-bit offsets everywhere, and on 32-bit systems only through a call of their own.
#[cfg(any(target_pointer_width = "64", target_arch = "x86_64"))]
use libc::{SYS_fcntl as FCNTL, flock as Flock};
#[cfg(not(any(target_pointer_width = "64", target_arch = "x86_64")))]
use libc::{SYS_fcntl64 as FCNTL, flock64 as Flock};

pub(super) type Bytes = Range<i64>;

pub(super) const EVERY_BYTE: Bytes = 0..i64::MAX;

#[derive(Debug, Clone, Copy)]
pub(super) enum Mode {
    Shared,
    Exclusive,
}

pub(super) fn byte(at: i64) -> Bytes {
    at..at + 1
}

#[expect(unsafe_code, reason = "rustix has no locks of this kind")]
fn fcntl(file: &File, command: c_int, kind: c_int, bytes: Bytes) -> io::Result<Flock> {
    // A length of zero would mean "to the end".
    debug_assert!(!bytes.is_empty());
    // SAFETY: the structure holds only integers. Some systems give it private padding.
    let mut lock: Flock = unsafe { std::mem::zeroed() };
    lock.l_type = kind as libc::c_short;
    (lock.l_start, lock.l_len) = (bytes.start, bytes.end - bytes.start);
    // SAFETY: the descriptor is open, and each of the lock commands reads and writes only this structure.
    match unsafe { libc::syscall(FCNTL, file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

impl Mode {
    fn kind(self) -> c_int {
        match self {
            Self::Shared => libc::F_RDLCK,
            Self::Exclusive => libc::F_WRLCK,
        }
    }
}

/// Says whether the lock was free to take.
pub(super) fn try_lock(file: &File, mode: Mode, bytes: Bytes) -> io::Result<bool> {
    match fcntl(file, libc::F_OFD_SETLK, mode.kind(), bytes) {
        Err(e) if matches!(e.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => Ok(false),
        result => result.map(|_| true),
    }
}

/// Blocks the thread until it has the lock.
pub(super) fn wait_for(file: &File, mode: Mode, bytes: Bytes) -> io::Result<()> {
    loop {
        match fcntl(file, libc::F_OFD_SETLKW, mode.kind(), bytes.clone()) {
            Err(e) if e.kind() == ErrorKind::Interrupted => {}
            result => return result.map(drop),
        }
    }
}

pub(super) fn unlock(file: &File, bytes: Bytes) -> io::Result<()> {
    fcntl(file, libc::F_OFD_SETLK, libc::F_UNLCK, bytes).map(drop)
}

/// Whether another description has a shared lock on `byte`.
pub(super) fn is_shared(file: &File, byte: Bytes) -> io::Result<bool> {
    Ok(c_int::from(fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte)?.l_type) == libc::F_RDLCK)
}

/// The part within `bytes` of some lock of another description, if there is one.
pub(super) fn find_other(file: &File, bytes: Bytes) -> io::Result<Option<Bytes>> {
    if bytes.is_empty() {
        return Ok(None);
    }
    let found = fcntl(file, libc::F_OFD_GETLK, libc::F_WRLCK, bytes.clone())?;
    if c_int::from(found.l_type) == libc::F_UNLCK {
        return Ok(None);
    }
    let end = if found.l_len > 0 { found.l_start.saturating_add(found.l_len) } else { i64::MAX };
    let start = found.l_start.clamp(bytes.start, bytes.end - 1);
    Ok(Some(start..end.clamp(start + 1, bytes.end)))
}

/// The lowest such lock. Linux answers with the oldest, so in a queue this takes two calls.
pub(super) fn first_other(file: &File, bytes: Bytes) -> io::Result<Option<Bytes>> {
    let Some(mut first) = find_other(file, bytes.clone())? else { return Ok(None) };
    while let Some(lower) = find_other(file, bytes.start..first.start)? {
        first = lower;
    }
    Ok(Some(first))
}

/// Every such lock, from the lowest up.
pub(super) fn others(file: &File, mut bytes: Bytes) -> impl Iterator<Item = io::Result<Bytes>> {
    std::iter::from_fn(move || {
        let next = first_other(file, bytes.clone()).transpose()?;
        bytes.start = next.as_ref().map_or(bytes.end, |found| found.end);
        Some(next)
    })
}

/// The byte after the highest such lock, or the start of `bytes` if there is none. It gallops.
pub(super) fn end_of_others(file: &File, bytes: Bytes) -> io::Result<i64> {
    let (mut end, mut skip) = (bytes.start, 0_i64);
    loop {
        match find_other(file, end.saturating_add(skip)..bytes.end)? {
            Some(found) => (end, skip) = (found.end, skip.saturating_mul(2).saturating_add(1)),
            None if skip == 0 => return Ok(end),
            None => skip /= 4,
        }
    }
}
