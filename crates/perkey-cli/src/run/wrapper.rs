//! The process that the caller started. It relays, and takes over if the keeper fails.

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::alarms::rang;
use super::link::{Granted, Received, WrapperEnd};
use super::signals::{self, Arrival, Signals};
use super::tree::{Killer, Status, Tree};
use crate::exit::{self, Failure};
use crate::voice;

pub(super) fn watch(keeper: Pid, link: &WrapperEnd, tree: &Tree) -> Result<u8, Failure> {
    let mut wrapper = Wrapper {
        keeper: Some(keeper),
        link: Some(link),
        tree,
        signals: Signals::open()?,
        granted: None,
        has_sent_term: false,
        killer: None,
        interrupted: false,
    };
    let code = loop {
        wrapper.sleep();
        wrapper.relay_signals();
        // Reaping comes before reading, so a dead keeper's last message is not missed.
        let status = tree.reap(wrapper.keeper);
        wrapper.keeper.take_if(|_| status.is_some());
        wrapper.read_link();
        match (status, &wrapper.granted) {
            (Some(Status::Exited(code)), _) if wrapper.killer.is_none() => break code,
            (Some(Status::Killed(signal)), None) => {
                let message = format!("signal {signal} ended the keeper; nothing was started");
                return Err(Failure::new(exit::by_signal(signal), message));
            }
            (Some(Status::Killed(signal)), Some(_)) => wrapper.take_over(signal),
            _ => {}
        }
        wrapper.heed_alarms();
        if let Some(killer) = &mut wrapper.killer {
            if tree.is_gone() {
                break exit::LOST;
            }
            killer.kill_if_due(tree, wrapper.keeper);
        }
    };
    // A shell stops its script after Ctrl-C only if its child died of the signal.
    if wrapper.interrupted && code == exit::by_signal(Signal::SIGINT as i32) {
        signals::die_by(Signal::SIGINT);
    }
    Ok(code)
}

struct Wrapper<'a> {
    /// Absent once it has been reaped.
    keeper: Option<Pid>,
    /// Absent once nothing more can come from it.
    link: Option<&'a WrapperEnd>,
    tree: &'a Tree,
    signals: Signals,
    /// Absent until the keeper holds the claim. On a folder, keeping it keeps the claim.
    granted: Option<Granted>,
    has_sent_term: bool,
    /// Present once it falls to this process to end the tree.
    killer: Option<Killer>,
    /// The terminal has sent INT.
    interrupted: bool,
}

impl Wrapper<'_> {
    fn alarms(&self) -> Option<&[std::os::fd::OwnedFd; 2]> {
        self.granted.as_ref()?.descriptors.as_array()
    }

    fn sleep(&self) {
        let mut sources = vec![PollFd::new(&self.signals, PollFlags::IN)];
        sources.extend(self.link.map(|link| PollFd::new(link, PollFlags::IN)));
        sources
            .extend(self.alarms().into_iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)));
        let limit = self.killer.as_ref().and_then(|k| Timespec::try_from(k.due_in()).ok());
        poll(&mut sources, limit.as_ref()).ok();
    }

    fn relay_signals(&mut self) {
        while let Some(arrival) = self.signals.next() {
            match (arrival, self.link, self.keeper) {
                (Arrival::Relayed(relayed), Some(link), _) => {
                    self.interrupted |= relayed.to_group && relayed.signal == Signal::SIGINT;
                    link.relay(relayed);
                }
                // Ctrl-Z may have caught the keeper just as it left the group, where `fg` misses it.
                (Arrival::Continued, _, Some(keeper)) => drop(kill(keeper, Signal::SIGCONT)),
                _ => {}
            }
        }
    }

    fn read_link(&mut self) {
        match self.link.map(WrapperEnd::receive) {
            Some(Received::Message(granted)) => self.granted = Some(granted),
            Some(Received::Closed) => self.link = None,
            Some(Received::Nothing) | None => {}
        }
    }

    fn terminate(&mut self) {
        if !std::mem::replace(&mut self.has_sent_term, true) {
            self.tree.terminate(None);
        }
    }

    fn take_over(&mut self, signal: i32) {
        if let Some(granted) = self.granted.as_ref().filter(|_| self.killer.is_none()) {
            self.killer = Some(Killer::after(granted.grace));
            self.terminate();
            voice::say(format_args!("signal {signal} ended the keeper; stopping the command"));
        }
    }

    fn heed_alarms(&mut self) {
        let Some([term, kill]) = self.alarms().map(|alarms| alarms.each_ref().map(rang)) else {
            return;
        };
        if term && !self.has_sent_term {
            // This continues a stopped keeper too, which then finds its deadline missed.
            self.terminate();
            voice::say("the keeper has not renewed the claim in time; stopping the command");
        }
        if kill {
            self.killer = Some(Killer::after(std::time::Duration::ZERO));
            voice::say("the claim has run out; killing the command");
        }
    }
}
