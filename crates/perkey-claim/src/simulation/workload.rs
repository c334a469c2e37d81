//! What the processes do: every kind of claim, on a few keys, with checks and revocations in between.

use std::time::Duration;

use super::checker::{Claimed, Violation};
use super::faults::up_to;
use super::world::{Event, Pid, World};
use crate::protocol::Moment;
use crate::protocol::client::{Id, Input};
use crate::protocol::failure::OperationError;
use crate::protocol::messages::{Answer, ClaimRequest, Command, Operation, Output, Revoke};
use crate::protocol::recording::{Edit, Recording};
use crate::protocol::rules::Mode;
use crate::protocol::step::Kind;
use crate::values::key::Key;
use crate::values::timing::Timing;
use crate::{Error, Holder, Once, RunStatus};

pub(super) const LONGEST_TTL: Duration = Duration::from_secs(12);

/// One of a process's loops.
pub(super) struct Task {
    pub(super) state: State,
    /// Rises with each change of state, so that a move planned before is dropped.
    serial: u64,
    /// Whether it holds a key of its own for good, which keeps its process's lease alive.
    is_leader: bool,
}

pub(super) enum State {
    Idle,
    Acquiring {
        id: Id,
        request: Box<ClaimRequest>,
        since: Moment,
    },
    /// Has `start` once its run is marked as started.
    Holding {
        id: Id,
        start: Option<Box<Edit>>,
    },
    Owning(Box<ClaimRequest>),
    /// Waits for the end of an operation whose result does not matter.
    Ending(Id),
}

impl Task {
    pub(super) fn holds_contended_key(&self) -> bool {
        !self.is_leader && matches!(self.state, State::Holding { .. })
    }
}

pub(super) fn key(name: &str) -> Key {
    Key::new(name).unwrap()
}

pub(super) fn plain_ask(name: &str, ttl: Duration) -> ClaimRequest {
    ClaimRequest {
        key: key(name),
        mode: Mode::EXCLUSIVE,
        timing: Timing { ttl, grace: ttl / 3 },
        holder: Holder::unknown(),
        wait: None,
        recording: Recording::default(),
        latest: false,
        replace: false,
        lasts: None,
    }
}

impl World {
    pub(super) fn with_workload(kind: Kind, seed: u64) -> Self {
        let mut world = Self::new(kind, seed);
        (0..6).for_each(|_| world.add_worker());
        world
    }

    pub(super) fn add_worker(&mut self) {
        let ttl = LONGEST_TTL / [1, 1, 2, 4][self.rng.usize(..4)];
        let pid = self.add_process(ttl);
        self.processes[pid].is_old = self.server.kind != Kind::Rows && self.rng.u8(..6) == 0;
        for number in 0..2 + usize::from(self.rng.bool()) {
            self.processes[pid].tasks.push(Task {
                state: State::Idle,
                serial: 0,
                is_leader: number == 2,
            });
            self.schedule(self.now, Event::Task(pid, number, 0));
        }
    }

    /// Changes a task's state, and has it act again after `pause`.
    fn enter(&mut self, pid: Pid, number: usize, state: State, pause: Option<Duration>) {
        let task = &mut self.processes[pid].tasks[number];
        (task.state, task.serial) = (state, task.serial + 1);
        let serial = task.serial;
        pause
            .into_iter()
            .for_each(|pause| self.schedule(self.now + pause, Event::Task(pid, number, serial)));
    }

    fn rest(&mut self, pid: Pid, number: usize) {
        let pause = up_to((self.work_time * 4).min(Duration::from_secs(6)), &mut self.rng);
        self.enter(pid, number, State::Idle, Some(pause));
    }

    /// Mostly brief, and now and then longer than a TTL.
    fn work_time(&mut self, pid: Pid) -> Duration {
        let is_long = self.rng.f64() < self.work_time.as_secs_f64() / 12.0;
        up_to(if is_long { self.processes[pid].ttl * 3 / 2 } else { self.work_time }, &mut self.rng)
    }

    fn next_ask(&mut self, pid: Pid, number: usize) -> ClaimRequest {
        let (ttl, is_new) = (self.processes[pid].ttl, !self.processes[pid].is_old);
        let mut request = plain_ask(["once", "slots", "mixed"][self.rng.usize(..3)], ttl);
        let mut one_in = |count: u8| is_new && self.rng.u8(..count) == 0;
        match request.key.as_str() {
            "once" => {
                request.recording.once = Some(Once::for_value(
                    (self.now.as_millis() / (self.work_time * 8).as_millis()).to_string(),
                ));
                (request.recording.history, request.latest) = (one_in(2), one_in(4));
            }
            "slots" => (request.mode, request.recording.history) = (Mode::Slots(3), one_in(3)),
            _ if one_in(2) => request.mode = Mode::Shared,
            _ => request.replace = one_in(20),
        }
        if request.mode != Mode::Shared
            && !request.recording.writes()
            && !request.replace
            && one_in(12)
        {
            // No two tasks share an owner, since either could rightly release what the other believes it has.
            (request.holder.owner, request.lasts) =
                (Some(format!("{pid}-{number}-{}", self.rng.u8(..))), Some(LONGEST_TTL));
        }
        request.wait = match self.rng.u8(..8) {
            0 if !request.replace => Some(Duration::ZERO),
            1 => Some(up_to(ttl * 2, &mut self.rng)),
            _ => None,
        };
        request
    }

    fn begin(&mut self, pid: Pid, number: usize) -> Result<(), Violation> {
        let process = &self.processes[pid];
        let (is_leader, is_old, ttl) =
            (process.tasks[number].is_leader, process.is_old, process.ttl);
        let request = if is_leader {
            plain_ask(&format!("leader-{pid}"), ttl)
        } else {
            self.next_ask(pid, number)
        };
        let other = match self.rng.u8(..100) {
            _ if is_leader || is_old => None,
            0 => Some(Operation::Revoke(
                request.key.clone(),
                Revoke { token: None, waiters: self.rng.bool(), wait: ttl },
            )),
            1..4 => self
                .checker
                .highest_token(&request.key)
                .map(|token| Operation::Check(request.key.clone(), token)),
            _ => None,
        };
        if let Some(operation) = other {
            let id = self.start(pid, operation);
            self.enter(pid, number, State::Ending(id), None);
        } else {
            let id = self.start(pid, Operation::Acquire(Box::new(request.clone())));
            // Some callers go away while they wait.
            let patience = (self.rng.u8(..20) == 0).then(|| self.work_time(pid) / 10);
            self.enter(
                pid,
                number,
                State::Acquiring { id, request: Box::new(request), since: self.now },
                patience,
            );
        }
        self.drain(pid)
    }

    /// A task's planned move.
    pub(super) fn act(&mut self, pid: Pid, number: usize, serial: u64) -> Result<(), Violation> {
        let task = &mut self.processes[pid].tasks[number];
        if task.serial != serial {
            return Ok(());
        }
        match std::mem::replace(&mut task.state, State::Idle) {
            State::Idle | State::Ending(_) => self.begin(pid, number),
            State::Acquiring { id, .. } => {
                self.rest(pid, number);
                self.give(pid, Input::Command(id, Command::Cancel))
            }
            State::Holding { id, start, .. } => {
                self.checker.let_go(pid, number);
                let status =
                    if self.rng.u8(..5) == 0 { RunStatus::Failed } else { RunStatus::Succeeded };
                let end = start.and_then(|start| start.end(status, None, self.wall()));
                self.checker.counts.successes +=
                    u64::from(end.is_some() && status == RunStatus::Succeeded);
                self.enter(pid, number, State::Ending(id), None);
                self.give(pid, Input::Command(id, Command::Finish(end.map(Box::new))))
            }
            State::Owning(request) => {
                self.checker.let_go(pid, number);
                let id = self.start(
                    pid,
                    Operation::Release(request.key, request.holder.owner.unwrap_or_default()),
                );
                self.enter(pid, number, State::Ending(id), None);
                self.drain(pid)
            }
        }
    }

    /// Gives a client's output to the task that waits for it.
    pub(super) fn hear(&mut self, pid: Pid, of: Id, output: Output) -> Result<(), Violation> {
        let process = &mut self.processes[pid];
        let waits = |task: &Task| match task.state {
            State::Acquiring { id, .. } | State::Holding { id, .. } | State::Ending(id) => id == of,
            State::Idle | State::Owning(_) => false,
        };
        let Some(number) = process.tasks.iter().position(waits) else {
            process.outputs.extend(process.tasks.is_empty().then_some((self.now, of, output)));
            return Ok(());
        };
        let Task { serial, is_leader, .. } = &process.tasks[number];
        let (serial, is_leader, wall) = (*serial, *is_leader, self.wall());
        let process = &self.processes[pid];
        match (output, &process.tasks[number].state) {
            (Output::Granted(holder, claim_state), State::Acquiring { request, since, .. }) => {
                let (request, ends) =
                    (request.clone(), process.moment_of(claim_state.deadline.unwrap_or_default()));
                let claimed = Claimed {
                    by: (pid, number),
                    mode: request.mode,
                    holder: (*holder).clone(),
                    ends,
                };
                self.checker.granted(
                    &request,
                    *since,
                    claimed,
                    &self.server.view(&request.key, self.now),
                    self.now,
                )?;
                let start = request.recording.writes().then(|| {
                    Box::new(Edit::start(
                        request.key.clone(),
                        request.recording.clone(),
                        *holder,
                        wall,
                    ))
                });
                let work = (!is_leader && start.is_none()).then(|| self.work_time(pid));
                self.enter(pid, number, State::Holding { id: of, start: start.clone() }, work);
                return start.map_or(Ok(()), |start| {
                    self.give(pid, Input::Command(of, Command::Record(start)))
                });
            }
            (
                Output::Done(Ok(Answer::Lasting(holder))),
                State::Acquiring { request, since, .. },
            ) => {
                let until = holder.until.map(|until| until.as_duration().unsigned_abs());
                let claimed = Claimed {
                    by: (pid, number),
                    mode: request.mode,
                    holder: *holder,
                    ends: until.unwrap_or_default(),
                };
                let request = request.clone();
                self.checker.granted(&request, *since, claimed, &Default::default(), self.now)?;
                let work = self.work_time(pid);
                self.enter(pid, number, State::Owning(request), Some(work));
            }
            (Output::Recorded(result), State::Holding { .. }) => {
                let work = if result.is_ok() { self.work_time(pid) } else { Duration::ZERO };
                if let State::Holding { start, .. } = &mut self.processes[pid].tasks[number].state {
                    start.take_if(|_| result.is_err());
                }
                self.schedule(self.now + work, Event::Task(pid, number, serial));
            }
            (Output::ClaimState(claim_state, _), State::Holding { .. }) => {
                let ends = process.moment_of(
                    claim_state.deadline.filter(|_| !claim_state.lost).unwrap_or_default(),
                );
                self.checker.holds_until(pid, number, ends);
                // It uses its grace, and sometimes overruns it without acting.
                if claim_state.stop.is_some() {
                    self.checker.counts.stopped += 1;
                    let delay = up_to(claim_state.grace * 3, &mut self.rng);
                    self.schedule(self.now + delay, Event::Task(pid, number, serial));
                }
            }
            (Output::Done(result), _) => {
                let skipped = matches!(result, Err(OperationError::Other(Error::AlreadyDone(_))));
                self.checker.counts.skips += u64::from(skipped);
                if let Err(OperationError::Other(error @ Error::SlotsDiffer { .. })) = result {
                    return Err(format!("a wrong refusal: {error}"));
                }
                self.rest(pid, number);
            }
            _ => {}
        }
        Ok(())
    }
}
