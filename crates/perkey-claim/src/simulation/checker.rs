//! The promises, checked against what the processes believe and what the server has.

use std::collections::BTreeMap;

use super::workload::{LONGEST_TTL, State};
use super::world::{Pid, Process};
use crate::protocol::Moment;
use crate::protocol::entry::View;
use crate::protocol::messages::ClaimRequest;
use crate::protocol::rules::Mode;
use crate::values::history::KEPT_RUNS;
use crate::values::key::Key;
use crate::{Holder, RunStatus, Token};

pub(super) type Violation = String;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Counts {
    pub(super) claims: u64,
    pub(super) faults: u64,
    pub(super) successes: u64,
    pub(super) skips: u64,
    pub(super) shared: u64,
    pub(super) lasting: u64,
    pub(super) stopped: u64,
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.claims += other.claims;
        self.faults += other.faults;
        self.successes += other.successes;
        self.skips += other.skips;
        self.shared += other.shared;
        self.lasting += other.lasting;
        self.stopped += other.stopped;
    }
}

/// A claim that a task believes it has.
#[derive(Debug)]
pub(super) struct Claimed {
    pub(super) by: (Pid, usize),
    pub(super) mode: Mode,
    pub(super) holder: Holder,
    /// When it would find the claim lost, if it looked. Until then it may act, even if it is frozen or dead now.
    pub(super) ends: Moment,
}

#[derive(Default)]
struct KeyHistory {
    claims: Vec<Claimed>,
    /// When the highest token rose, and to what.
    highest: Vec<(Moment, Token)>,
    last_grant: Moment,
}

#[derive(Default)]
pub(super) struct Checker {
    pub(super) counts: Counts,
    keys: BTreeMap<Key, KeyHistory>,
    server_is_back: Moment,
}

impl Checker {
    pub(super) fn highest_token(&self, key: &Key) -> Option<Token> {
        Some(self.keys.get(key)?.highest.last()?.1)
    }

    pub(super) fn server_is_back(&mut self, at: Moment) {
        self.server_is_back = self.server_is_back.max(at);
    }

    /// `server` is the key as the server has it now.
    pub(super) fn granted(
        &mut self,
        request: &ClaimRequest,
        asked: Moment,
        claim: Claimed,
        server: &View,
        now: Moment,
    ) -> Result<(), Violation> {
        let (name, key) = (request.key.as_str(), self.keys.entry(request.key.clone()).or_default());
        key.last_grant = now;
        self.counts.claims += 1;
        self.counts.shared += u64::from(claim.mode == Mode::Shared);
        self.counts.lasting += u64::from(claim.holder.owner.is_some());
        if claim.ends <= now {
            return Ok(());
        }
        let token = claim.holder.token().ok_or("a grant without a token")?;
        // An owner that asks again is given the claim that it has.
        let is_adopted =
            claim.holder.owner.is_some() && claim.holder.since() < std::time::UNIX_EPOCH + asked;
        key.claims.retain(|other| {
            other.ends > now && !(is_adopted && other.holder.token() == Some(token))
        });

        // Not by the protocol's own rule, in which a bug may have been planted.
        let room = if let Mode::Slots(slots) = claim.mode { slots as usize } else { usize::MAX };
        if key.claims.len() >= room || key.claims.iter().any(|other| other.mode != claim.mode) {
            return Err(format!("too many holders of {name}: {claim:?} beside {:?}", key.claims));
        }
        // Claims that may overlap are ordered only if one was granted before the other was asked for.
        let ordered_until = if claim.mode == Mode::EXCLUSIVE { Moment::MAX } else { asked };
        let earlier = key.highest.iter().rfind(|(at, _)| *at < ordered_until);
        if !is_adopted && earlier.is_some_and(|(_, earlier)| token <= *earlier) {
            return Err(format!("the token of {name} fell to {token} from {earlier:?}"));
        }
        if let Some(value) = request.recording.once.as_ref().and_then(|once| once.value())
            && server.records.successes().unwrap().iter().any(|it| it.value() == Some(value))
        {
            return Err(format!("{name} was granted for {value}, which is already done"));
        }
        if key.highest.last().is_none_or(|(_, highest)| token > *highest) {
            key.highest.push((now, token));
        }
        key.claims.push(claim);
        Ok(())
    }

    pub(super) fn holds_until(&mut self, pid: Pid, task: usize, ends: Moment) {
        let claims = self.keys.values_mut().flat_map(|key| &mut key.claims);
        claims.filter(|claim| claim.by == (pid, task)).for_each(|claim| claim.ends = ends);
    }

    pub(super) fn let_go(&mut self, pid: Pid, task: usize) {
        self.keys.values_mut().for_each(|key| key.claims.retain(|claim| claim.by != (pid, task)));
    }

    /// The server has taken a step of the entry `id` that may have changed the records.
    pub(super) fn records_changed(before: &View, after: &View, id: &str) -> Result<(), Violation> {
        if before.records == after.records {
            return Ok(());
        } else if before.entry(id).is_none_or(|entry| !entry.held) {
            return Err("a holder changed the records without its entry".into());
        }
        let [was, is] =
            [before, after].map(|view| view.records.history().unwrap().unwrap_or_default());
        let is_full =
            is.runs.iter().filter(|run| run.status() != RunStatus::Running).count() == KEPT_RUNS;
        for run in &was.runs {
            let holds = run.holder().token().is_some_and(|token| after.tokens().contains(&token));
            let is_kept = match (run.status(), is.run(run.holder())) {
                (RunStatus::Running, Some(now)) => !holds || now.status() == RunStatus::Running,
                (_, Some(now)) => now == run,
                (_, None) => is_full && !holds,
            };
            if !is_kept {
                return Err(format!("the history lost {run:?}"));
            }
        }
        Ok(())
    }

    /// Whatever others suffer, a key that a healthy caller waits for is granted again, and in the end to that caller.
    pub(super) fn progress(&self, processes: &[Process], now: Moment) -> Result<(), Violation> {
        for process in processes.iter().filter(|process| process.client.is_some()) {
            for task in &process.tasks {
                let State::Acquiring { request, since, .. } = &task.state else { continue };
                let healthy = (*since).max(process.healthy_from).max(self.server_is_back);
                let last_grant = self.keys.get(&request.key).map_or(healthy, |key| key.last_grant);
                let is_starved = !process.is_old && now > healthy + LONGEST_TTL * 30;
                if is_starved || now > healthy.max(last_grant) + LONGEST_TTL * 12 {
                    return Err(format!("no progress on {} since {since:?}", request.key.as_str()));
                }
            }
        }
        Ok(())
    }
}
