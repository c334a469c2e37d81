//! Signals and news of the wrapper, as they reach the keeper.

use std::io;

use nix::sys::signal::Signal;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::link::{KeeperEnd, Received};
use super::signals::{self, Arrival, Relayed, Signals};
use super::stop::Stop;

pub(super) struct Inbox {
    signals: AsyncFd<Signals>,
    link: AsyncFd<KeeperEnd>,
    wrapper_is_gone: bool,
}

pub(super) enum Event {
    /// Through the wrapper.
    Relayed(Relayed),
    /// To the keeper itself. The wrapper has had it too if it was meant for the command, as with `pkill perkey`.
    Direct(Signal),
    WrapperGone,
    Child,
}

impl Inbox {
    pub(super) fn new(link: KeeperEnd) -> io::Result<Self> {
        #[expect(unsafe_code)]
        // SAFETY: epoll needs descriptors that stay open. Each value owns one and never replaces it.
        let (signals, link) = unsafe {
            (
                AsyncFd::register_with_interest(Signals::open()?, Interest::READABLE)?,
                AsyncFd::register_with_interest(link, Interest::READABLE)?,
            )
        };
        Ok(Self { signals, link, wrapper_is_gone: false })
    }

    pub(super) fn link(&self) -> &KeeperEnd {
        self.link.get_ref()
    }

    pub(super) fn wrapper_is_gone(&self) -> bool {
        self.wrapper_is_gone
    }

    /// Asks the kernel, not the runtime, so the answer is as of now.
    pub(super) fn try_next(&mut self) -> Option<Event> {
        while let Some(arrival) = self.signals.get_ref().next() {
            match arrival {
                Arrival::Relayed(relayed) => return Some(Event::Direct(relayed.signal)),
                Arrival::Child => return Some(Event::Child),
                Arrival::Continued => {}
            }
        }
        match self.link.get_ref().receive() {
            Received::Message(relayed) => Some(Event::Relayed(relayed)),
            Received::Closed if !self.wrapper_is_gone => {
                self.wrapper_is_gone = true;
                Some(Event::WrapperGone)
            }
            Received::Closed | Received::Nothing => None,
        }
    }

    pub(super) async fn next(&mut self) -> Event {
        loop {
            if let Some(event) = self.try_next() {
                return event;
            }
            tokio::select! {
                Ok(mut ready) = self.signals.readable() => ready.clear_ready(),
                Ok(mut ready) = self.link.readable(), if !self.wrapper_is_gone => ready.clear_ready(),
            }
        }
    }

    /// Resolves when the caller calls the run off.
    pub(super) async fn cancellation(&mut self) -> Stop {
        loop {
            if let Some(stop) = self.next().await.cancels() {
                return stop;
            }
        }
    }
}

impl Event {
    /// Until the command has started, a signal does to the run what it would do to any program.
    pub(super) fn cancels(&self) -> Option<Stop> {
        match *self {
            Self::Relayed(Relayed { signal, .. }) | Self::Direct(signal) => {
                (!signals::is_ignored(signal)).then_some(Stop::Signal(signal))
            }
            Self::WrapperGone => Some(Stop::WrapperGone),
            Self::Child => None,
        }
    }
}
