//! The keeper's watch over the check and the command, under the claim.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;

use nix::sys::signal::kill;
use nix::unistd::{Pid, getpgid, getpgrp};
use perkey_claim::{Claim, StopReason};
use tokio::time::{Instant, sleep, sleep_until};

use super::alarms::Alarms;
use super::inbox::{Event, Inbox};
use super::job::Job;
use super::signals::Relayed;
use super::spawn::{Caller, Role};
use super::stop::Stop;
use super::tree::{Killer, Status, Tree};
use crate::exit::Failure;
use crate::voice;

pub(super) enum Ending {
    /// By itself, or by a signal that was relayed.
    Ended(Status),
    NotStarted(nix::Error),
    /// It has been reported.
    Stopped(Stop),
}

pub(super) struct Supervisor<'a> {
    job: &'a Job,
    claim: &'a Claim,
    caller: Caller,
    inbox: Inbox,
    tree: Tree,
    /// Absent where claims do not expire.
    alarms: Option<Alarms>,
    granted: Instant,
    command_has_started: bool,
    /// Present if the caller called the run off while a check was running.
    cancelled: Option<Stop>,
}

impl<'a> Supervisor<'a> {
    /// Gives the wrapper what it needs to take over.
    pub(super) fn new(
        job: &'a Job,
        claim: &'a Claim,
        caller: Caller,
        inbox: Inbox,
        tree: Tree,
    ) -> Result<Self, Failure> {
        let (alarms, lock) = (Alarms::new(claim)?, claim.lend()?);
        let descriptors = match &alarms {
            Some(alarms) => alarms.descriptors().to_vec(),
            None => lock.iter().map(AsFd::as_fd).collect(),
        };
        match inbox.link().grant(claim.grace(), &descriptors) {
            // A wrapper that has died is noticed before anything starts.
            Err(e)
                if matches!(
                    e.kind(),
                    io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset
                ) => {}
            result => result?,
        }
        Ok(Self {
            job,
            claim,
            caller,
            inbox,
            tree,
            alarms,
            granted: Instant::now(),
            command_has_started: false,
            cancelled: None,
        })
    }

    /// Runs `words`, and returns only when everything that it started is gone or may be left running.
    pub(super) async fn run(&mut self, role: Role, words: &[&OsStr]) -> Ending {
        if let Some(stop) = self.cancellation().or_else(|| self.reason_to_stop()) {
            stop.report(self.job, format_args!("{} was not started", role.name()));
            return self.stop(stop, None).await;
        }
        let child = match self.caller.spawn(role, words, self.claim) {
            Ok(child) => child,
            Err(errno) => return Ending::NotStarted(errno),
        };
        self.command_has_started = role == Role::Command;

        let limit = self.job.args.timeout.map(|limit| self.granted + limit);
        let status = loop {
            let stopping = self.claim.stopping();
            let trouble = async {
                tokio::select! {
                    _ = stopping => {}
                    () = sleep_until(limit.unwrap_or_else(Instant::now)), if limit.is_some() => {}
                }
            };
            self.attend(Some(child), trouble).await;
            if let Some(status) = self.tree.reap(Some(child)) {
                break status;
            }
            if let Some(stop) = self.reason_to_stop() {
                stop.report(self.job, format_args!("stopping {}", role.name()));
                return self.stop(stop, Some(child)).await;
            }
        };

        // Past a missed deadline the wrapper may have signalled it, so its status proves nothing.
        let doubt = self.claim_stop().filter(|reason| *reason != StopReason::Revoked);
        if let Some(stop) = doubt.map(Stop::Claim).or_else(|| self.cancellation()) {
            stop.report(self.job, format_args!("{} has ended", role.name()));
            return self.stop(stop, None).await;
        }
        self.clear_leftovers(role).await;
        Ending::Ended(status)
    }

    async fn stop(&mut self, stop: Stop, child: Option<Pid>) -> Ending {
        self.stop_tree(child).await;
        Ending::Stopped(stop)
    }

    /// Whether the caller has called the run off, up to this moment, before the command started.
    fn cancellation(&mut self) -> Option<Stop> {
        while !self.command_has_started
            && let Some(event) = self.inbox.try_next()
        {
            self.cancelled = self.cancelled.or_else(|| event.cancels());
        }
        self.cancelled
    }

    fn claim_stop(&self) -> Option<StopReason> {
        let has_rung = self.alarms.as_ref().is_some_and(Alarms::has_rung);
        self.claim.stop_reason().or(has_rung.then_some(StopReason::Unconfirmed))
    }

    fn reason_to_stop(&self) -> Option<Stop> {
        let limit = self.job.args.timeout.filter(|limit| self.granted.elapsed() >= *limit);
        (self.claim_stop().map(Stop::Claim))
            .or(self.inbox.wrapper_is_gone().then_some(Stop::WrapperGone))
            .or(limit.map(Stop::Timeout))
    }

    /// Waits for a renewal, an event or `other`, and relays a signal to `child`.
    async fn attend(&mut self, child: Option<Pid>, other: impl Future<Output = ()>) {
        let renewed = self.claim.renewed();
        if let Some(alarms) = &mut self.alarms {
            alarms.push_back(self.claim);
        }
        let event = tokio::select! {
            event = self.inbox.next() => event,
            () = renewed => return,
            () = other => return,
        };
        if !self.command_has_started {
            self.cancelled = self.cancelled.or_else(|| event.cancels());
        }
        if let (Event::Relayed(relayed), Some(child)) = (event, child) {
            self.relay(relayed, child);
        }
    }

    /// `child` must not have been reaped, or its id could be another's.
    fn relay(&self, relayed: Relayed, child: Pid) {
        let callers_group = self.caller.group.unwrap_or_else(getpgrp);
        let has_had_it = relayed.to_group && getpgid(Some(child)) == Ok(callers_group);
        if !has_had_it && let Err(errno) = kill(child, relayed.signal) {
            voice::say(format_args!(
                "cannot pass {} on to pid {child}: {}",
                relayed.signal,
                errno.desc()
            ));
        }
    }

    async fn clear_leftovers(&mut self, role: Role) {
        if !self.job.args.leave_running && !self.tree.is_gone() {
            if let Some(names) = self.tree.names() {
                voice::say(format_args!(
                    "{:?}: stopping what {} left behind: {names}; --leave-running would let it live on",
                    self.job.key,
                    role.name()
                ));
            }
            self.stop_tree(None).await;
        }
    }

    async fn stop_tree(&mut self, mut child: Option<Pid>) {
        if self.tree.is_gone() {
            return;
        }
        let claim_ends = self.claim_stop().is_some();
        if self.alarms.as_mut().filter(|_| claim_ends).is_none_or(Alarms::take_over_term) {
            self.tree.terminate(child);
        }
        let mut killer = Killer::after(self.claim.grace());
        loop {
            if self.tree.reap(child).is_some() {
                child = None;
            }
            if self.tree.is_gone() {
                return;
            }
            if let Some(left) = self.claim.time_left() {
                killer.hurry(left);
            }
            killer.kill_if_due(&self.tree, child);
            self.attend(child, sleep(killer.due_in())).await;
        }
    }
}
