//! What goes wrong.

use std::time::Duration;

use fastrand::Rng;

use super::checker::{Counts, Violation};
use super::workload::LONGEST_TTL;
use super::world::{Pid, World};
use crate::protocol::Moment;
use crate::protocol::failure::Failure;
use crate::protocol::step::Kind;

/// A message may arrive even after its sender has given it up.
const LATEST: Duration = Duration::from_secs(40);

/// One process's way to the server.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Link {
    /// The time that a message takes on top of about a millisecond, each way.
    pub(super) latency: Duration,
    /// What is wrong with it, and until when.
    pub(super) fault: Option<(LinkFault, Moment)>,
}

#[derive(Debug, Clone, Copy)]
pub(super) enum LinkFault {
    Cut,
    RepliesLost,
    RepliesDelayed(Duration),
    /// Replies are delayed, and from this moment nothing passes.
    Failing(Duration, Moment),
    /// Messages are lost or late, so that the client repeats them and the copies overtake each other.
    Unreliable,
}

pub(super) fn up_to(limit: Duration, rng: &mut Rng) -> Duration {
    limit.mul_f64(rng.f64())
}

impl Link {
    fn fault(&self, now: Moment) -> Option<LinkFault> {
        self.fault.filter(|(_, until)| *until > now).map(|(fault, _)| match fault {
            LinkFault::Failing(delay, cut) if now < cut => LinkFault::RepliesDelayed(delay),
            LinkFault::Failing(..) => LinkFault::Cut,
            other => other,
        })
    }

    /// `None` if the message is lost.
    pub(super) fn delay(&self, now: Moment, rng: &mut Rng) -> Option<Duration> {
        let usual = self.latency + Duration::from_micros(rng.u64(500..1500));
        match (self.fault(now), rng.u8(..10)) {
            (Some(LinkFault::Cut), _) | (Some(LinkFault::Unreliable), 0..2) => None,
            (Some(LinkFault::Unreliable), 2) => Some(up_to(LATEST, rng)),
            (Some(LinkFault::Unreliable), 3) => Some(up_to(Duration::from_secs(2), rng)),
            _ => Some(usual),
        }
    }

    pub(super) fn reply_delay(&self, now: Moment, rng: &mut Rng) -> Option<Duration> {
        match self.fault(now) {
            Some(LinkFault::RepliesLost) => None,
            Some(LinkFault::RepliesDelayed(delay)) => Some(delay + self.delay(now, rng)?),
            _ => self.delay(now, rng),
        }
    }
}

impl World {
    /// Strikes `count` times, at random moments, and then lets everything heal.
    pub(super) fn run_faults(&mut self, count: u64) -> Result<Counts, Violation> {
        for _ in 0..count {
            // Some pauses are long enough to show whether a key is stuck.
            let longest = if self.rng.u8(..10) == 0 { LONGEST_TTL * 14 } else { LONGEST_TTL };
            let end = self.now + up_to(longest, &mut self.rng);
            self.run_and_check_progress(end)?;
            self.strike();
            self.checker.counts.faults += 1;
        }
        self.run_and_check_progress(self.now + LONGEST_TTL * 14)?;
        Ok(self.checker.counts)
    }

    fn run_and_check_progress(&mut self, end: Moment) -> Result<(), Violation> {
        while self.now < end {
            self.run_until(end.min(self.now + LONGEST_TTL))?;
            self.checker.progress(&self.processes, self.now)?;
        }
        Ok(())
    }

    /// Most faults strike a process that holds a key or waits for one.
    fn victim(&mut self) -> Pid {
        let alive = |pid: &Pid| self.processes[*pid].client.is_some();
        let alive: Vec<_> = (0..self.processes.len()).filter(alive).collect();
        let holds =
            |pid: &&Pid| self.processes[**pid].tasks.iter().any(|task| task.holds_contended_key());
        let holders: Vec<_> = alive.iter().filter(holds).copied().collect();
        let pool = if holders.is_empty() || self.rng.bool() { alive } else { holders };
        pool[self.rng.usize(..pool.len())]
    }

    fn strike(&mut self) {
        let pid = self.victim();
        let ttl = self.processes[pid].ttl;
        let mut until = self.now + up_to(ttl * 3, &mut self.rng);
        let fault = match self.rng.u8(..14) {
            0 => {
                self.kill(pid);
                return self.add_worker();
            }
            1 => {
                let process = &mut self.processes[pid];
                process.frozen_until = process.frozen_until.max(until);
                process.healthy_from = process.healthy_from.max(until);
                return;
            }
            2 => return self.strike_server(),
            3 | 4 => LinkFault::Cut,
            5 => LinkFault::RepliesLost,
            6 => {
                // Too slow to get a usable term, and for long.
                until = self.now + up_to(LONGEST_TTL * 20, &mut self.rng);
                LinkFault::RepliesDelayed(ttl.mul_f64(0.35 + self.rng.f64() * 0.3))
            }
            7 => LinkFault::RepliesDelayed(up_to(ttl / 3, &mut self.rng)),
            8 | 9 => {
                until += ttl;
                LinkFault::Failing(ttl * 3 / 10, self.now + up_to(ttl, &mut self.rng))
            }
            _ => LinkFault::Unreliable,
        };
        let process = &mut self.processes[pid];
        process.link.fault = Some((fault, until));
        // What was held back may arrive later still.
        process.healthy_from = process.healthy_from.max(until + LATEST);
    }

    fn strike_server(&mut self) {
        let until = self.now + up_to(LONGEST_TTL, &mut self.rng);
        self.checker.server_is_back(until);
        let failure = match self.rng.u8(..3) {
            0 => Failure { retry_after: Some(Duration::from_secs(1)), ..Failure::not_sent("busy") },
            _ => Failure::not_sent("down"),
        };
        self.refusal = Some((failure, until));
        self.drop_watches(true, |_| true);
        if self.server.kind == Kind::Rows {
            // A failover can be quick, and that is when it is dangerous.
            self.refusal.take_if(|_| self.rng.bool());
            self.server.fail_over(LONGEST_TTL, || self.rng.bool());
        } else {
            self.server.restart(until);
        }
    }
}
