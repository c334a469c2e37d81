//! The socket between wrapper and keeper. Its closing tells each of the other's death.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::sys::signal::Signal;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

use super::signals::Relayed;

const MAX_DESCRIPTORS: usize = 2;

pub(super) fn pair() -> io::Result<(WrapperEnd, KeeperEnd)> {
    // Neither may ever block on the other, which can be stopped.
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let (a, b) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    Ok((WrapperEnd(a), KeeperEnd(b)))
}

pub(super) enum Received<T> {
    Message(T),
    Nothing,
    Closed,
}

/// The keeper's one message: it holds the claim, and is about to start something.
pub(super) struct Granted {
    pub(super) grace: Duration,
    /// The folder's lock, or the two alarms.
    pub(super) descriptors: Vec<OwnedFd>,
}

pub(super) struct WrapperEnd(OwnedFd);

impl WrapperEnd {
    /// A keeper that is dead, or has been stopped for hundreds of signals, misses it.
    pub(super) fn relay(&self, relayed: Relayed) {
        net::send(&self.0, &[relayed.signal as u8, relayed.to_group.into()], SendFlags::NOSIGNAL)
            .ok();
    }

    pub(super) fn receive(&self) -> Received<Granted> {
        let mut millis = [0; 8];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let data = &mut [IoSliceMut::new(&mut millis)];
        match net::recvmsg(&self.0, data, &mut control, RecvFlags::CMSG_CLOEXEC) {
            Ok(message) if message.bytes > 0 => {
                let descriptors = match control.drain().next() {
                    Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
                    _ => vec![],
                };
                let grace = Duration::from_millis(u64::from_ne_bytes(millis));
                Received::Message(Granted { grace, descriptors })
            }
            Err(Errno::AGAIN | Errno::INTR) => Received::Nothing,
            // The keeper died with a signal unread. That is reported once, ahead of what it had sent.
            Err(Errno::CONNRESET) => self.receive(),
            _ => Received::Closed,
        }
    }
}

impl AsFd for WrapperEnd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) struct KeeperEnd(OwnedFd);

impl KeeperEnd {
    /// It needs no answer: a descriptor in flight keeps its lock as well as one that has been received.
    pub(super) fn grant(&self, grace: Duration, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(descriptors));
        let millis = u64::try_from(grace.as_millis()).unwrap_or(u64::MAX).to_ne_bytes();
        net::sendmsg(&self.0, &[IoSlice::new(&millis)], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    pub(super) fn receive(&self) -> Received<Relayed> {
        let mut bytes = [0; 2];
        match net::recv(&self.0, &mut bytes, RecvFlags::empty()) {
            Ok((2, _)) => Signal::try_from(i32::from(bytes[0]))
                .map_or(Received::Nothing, |signal| {
                    Received::Message(Relayed { signal, to_group: bytes[1] != 0 })
                }),
            Err(Errno::AGAIN | Errno::INTR) => Received::Nothing,
            _ => Received::Closed,
        }
    }
}

impl AsRawFd for KeeperEnd {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
