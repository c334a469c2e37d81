//! A server, some processes and the network between them, moved by one queue of events.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;

use super::checker::{Checker, Violation};
use super::faults::Link;
use super::workload::Task;
use crate::protocol::Moment;
use crate::protocol::client::{Client, Id, Input, Now, Request, STEP_TIMEOUT, WatchRequest};
use crate::protocol::entry::{Liveness, View};
use crate::protocol::failure::Failure;
use crate::protocol::messages::{Operation, Output};
use crate::protocol::rules::Mode;
use crate::protocol::step::{Action, Kind, Profile, Reply, Step};
use crate::stores::memory::model::Model;

/// A process's place in [`World::processes`]. One that dies keeps its place.
pub(super) type Pid = usize;

pub(super) enum Event {
    Input(Pid, Input),
    /// A client's timer, unless it has been set anew since.
    Timer(Pid),
    /// A step reaches the server.
    Step(Pid, Id, Step),
    Watch(Pid, Id, WatchRequest),
    /// A task's next move, unless it has made one since.
    Task(Pid, usize, u64),
}

pub(super) struct Process {
    /// Absent once it has died.
    pub(super) client: Option<Client>,
    /// Its clock's reading when the world began, and how fast it runs.
    clock: (Duration, f64),
    timer: Option<Moment>,
    pub(super) link: Link,
    pub(super) frozen_until: Moment,
    /// When its last fault ends.
    pub(super) healthy_from: Moment,
    /// Whether it acts as version 0.1.0 does.
    pub(super) is_old: bool,
    pub(super) ttl: Duration,
    pub(super) tasks: Vec<Task>,
    /// What it was told, if it has no tasks to act on that.
    pub(super) outputs: Vec<(Moment, Id, Output)>,
    /// When each step and watch was sent.
    pub(super) requests: Vec<Moment>,
}

struct OpenWatch {
    request: WatchRequest,
    /// When its last report arrives. Reports keep their order.
    last: Moment,
}

pub(super) struct World {
    pub(super) now: Moment,
    pub(super) rng: Rng,
    /// How long tasks work and rest, roughly. Slow worlds have more faults for each claim.
    pub(super) work_time: Duration,
    pub(super) server: Model,
    /// What the server answers in place of doing its work, and until when.
    pub(super) refusal: Option<(Failure, Moment)>,
    pub(super) processes: Vec<Process>,
    pub(super) checker: Checker,
    queue: BTreeMap<(Moment, u64), Event>,
    sequence: u64,
    watches: BTreeMap<(Pid, Id), OpenWatch>,
    /// Watches on their way to the server.
    starting: std::collections::BTreeSet<(Pid, Id)>,
}

impl Process {
    pub(super) fn reading(&self, now: Moment) -> Moment {
        self.clock.0 + now.mul_f64(self.clock.1)
    }

    /// A moment at which its clock has reached `reading`.
    pub(super) fn moment_of(&self, reading: Moment) -> Moment {
        reading.saturating_sub(self.clock.0).div_f64(self.clock.1) + Duration::from_micros(1)
    }
}

impl World {
    pub(super) fn new(kind: Kind, seed: u64) -> Self {
        Self {
            now: Moment::ZERO,
            rng: Rng::with_seed(seed),
            work_time: Duration::from_millis([150, 12_000, 2_500][(seed % 3) as usize]),
            server: Model::new(kind),
            refusal: None,
            processes: Vec::new(),
            checker: Checker::default(),
            queue: BTreeMap::new(),
            sequence: 0,
            watches: BTreeMap::new(),
            starting: Default::default(),
        }
    }

    pub(super) fn wall(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + self.now
    }

    /// Any two clocks, the server's among them, run at rates within a tenth of each other.
    pub(super) fn add_process(&mut self, ttl: Duration) -> Pid {
        let clock = (Duration::from_secs(self.rng.u64(100..1000)), 0.95 + self.rng.f64() * 0.1);
        self.processes.push(Process {
            client: Some(Client::new(Profile::new(self.server.kind), self.rng.u64(..))),
            clock,
            timer: None,
            link: Link::default(),
            frozen_until: Moment::ZERO,
            healthy_from: self.now,
            is_old: false,
            ttl,
            tasks: Vec::new(),
            outputs: Vec::new(),
            requests: Vec::new(),
        });
        self.processes.len() - 1
    }

    pub(super) fn kill(&mut self, pid: Pid) {
        self.processes[pid].client = None;
        self.watches.retain(|(owner, _), _| *owner != pid);
    }

    /// Ends the watches that `doomed` picks. Their processes hear of it if `told`.
    pub(super) fn drop_watches(&mut self, told: bool, doomed: impl Fn(Pid) -> bool) {
        for ((pid, id), _) in
            self.watches.extract_if(.., |(pid, _), _| doomed(*pid)).collect::<Vec<_>>()
        {
            if told {
                let ended = Input::WatchEnded(id, Some(Failure::unknown("reset")));
                self.schedule(self.now, Event::Input(pid, ended));
            }
        }
    }

    pub(super) fn schedule(&mut self, at: Moment, event: Event) {
        self.sequence += 1;
        self.queue.insert((at, self.sequence), event);
    }

    pub(super) fn run_until(&mut self, end: Moment) -> Result<(), Violation> {
        loop {
            let next = self.queue.first_key_value().map_or(Moment::MAX, |((at, _), _)| *at);
            let expiry = self.server.next_expiry().unwrap_or(Moment::MAX);
            self.now = self.now.max(next.min(expiry).min(end));
            if next.min(expiry) > end {
                return Ok(());
            } else if expiry < next {
                self.server.expire(self.now);
            } else if let Some((_, event)) = self.queue.pop_first() {
                self.handle(event)?;
            }
            self.report_changes();
        }
    }

    fn handle(&mut self, event: Event) -> Result<(), Violation> {
        if let Event::Input(pid, _) | Event::Timer(pid) | Event::Task(pid, ..) = event {
            let process = &self.processes[pid];
            if process.client.is_none() {
                return Ok(());
            } else if process.frozen_until > self.now {
                self.schedule(process.frozen_until, event);
                return Ok(());
            }
        }
        match event {
            Event::Input(pid, input) => self.give(pid, input),
            Event::Timer(pid)
                if self.processes[pid].timer.take_if(|at| *at <= self.now).is_some() =>
            {
                self.give(pid, Input::Timeout)
            }
            Event::Timer(_) => Ok(()),
            Event::Step(pid, id, step) => self.serve(pid, id, step),
            Event::Watch(pid, id, request) => {
                self.open_watch(pid, id, request);
                Ok(())
            }
            Event::Task(pid, task, serial) => self.act(pid, task, serial),
        }
    }

    fn present(&self, pid: Pid) -> Now {
        Now { moment: self.processes[pid].reading(self.now), wall: self.wall() }
    }

    /// The caller must [`drain`](Self::drain) the process once it has noted the id.
    pub(super) fn start(&mut self, pid: Pid, operation: Operation) -> Id {
        let now = self.present(pid);
        self.processes[pid].client.as_mut().map_or(0, |client| client.start(now, operation))
    }

    pub(super) fn give(&mut self, pid: Pid, input: Input) -> Result<(), Violation> {
        let now = self.present(pid);
        if let Some(client) = &mut self.processes[pid].client {
            client.handle(now, input);
        }
        self.drain(pid)
    }

    pub(super) fn drain(&mut self, pid: Pid) -> Result<(), Violation> {
        while let Some(request) = self.processes[pid].client.as_mut().and_then(Client::poll_request)
        {
            self.send(pid, request);
        }
        let process = &mut self.processes[pid];
        let due = process.client.as_ref().and_then(Client::poll_timeout);
        let due = due.map(|due| process.moment_of(due).max(self.now));
        if let Some(due) = due.filter(|due| process.timer.is_none_or(|timer| *due < timer)) {
            process.timer = Some(due);
            self.schedule(due, Event::Timer(pid));
        }
        while let Some((id, output)) =
            self.processes[pid].client.as_mut().and_then(Client::poll_output)
        {
            self.hear(pid, id, output)?;
        }
        Ok(())
    }

    fn send(&mut self, pid: Pid, request: Request) {
        let process = &mut self.processes[pid];
        if process.tasks.is_empty() && !matches!(request, Request::Cancel(_)) {
            process.requests.push(self.now);
        }
        let delay = process.link.delay(self.now, &mut self.rng);
        match (request, delay) {
            (Request::Step(id, step, _), Some(delay)) => {
                self.schedule(self.now + delay, Event::Step(pid, id, step));
            }
            (Request::Step(id, ..), None) => {
                self.lose(pid, Input::Reply(id, Err(Failure::unknown("lost"))))
            }
            (Request::Watch(id, request), Some(delay)) => {
                self.starting.insert((pid, id));
                self.schedule(self.now + delay, Event::Watch(pid, id, request));
            }
            (Request::Watch(id, _), None) => {
                self.lose(pid, Input::WatchEnded(id, Some(Failure::unknown("lost"))));
            }
            (Request::Cancel(id), _) => {
                self.starting.remove(&(pid, id));
                self.watches.remove(&(pid, id));
            }
        }
    }

    /// The loss shows either as a broken connection or as silence.
    fn lose(&mut self, pid: Pid, failure: Input) {
        let delay = if self.rng.bool() { Duration::from_millis(2) } else { STEP_TIMEOUT };
        self.schedule(self.now + delay, Event::Input(pid, failure));
    }

    fn refuses(&self) -> Option<Failure> {
        self.refusal.clone().filter(|(_, until)| *until > self.now).map(|(failure, _)| failure)
    }

    fn serve(&mut self, pid: Pid, id: Id, step: Step) -> Result<(), Violation> {
        let result = match self.refuses() {
            Some(failure) => Err(failure),
            None if self.processes[pid].is_old => self.serve_old(step)?,
            None => Ok(self.apply(step)?),
        };
        match self.processes[pid].link.reply_delay(self.now, &mut self.rng) {
            Some(delay) => {
                self.schedule(self.now + delay, Event::Input(pid, Input::Reply(id, result)))
            }
            None => self.lose(pid, Input::Reply(id, Err(Failure::unknown("lost")))),
        }
        Ok(())
    }

    fn apply(&mut self, step: Step) -> Result<Reply, Violation> {
        let (now, wall) = (self.now, self.wall());
        let writer = match &step {
            Step::Key(step) => match &step.action {
                Action::Record { by: Some(id), .. } => Some((step.key.clone(), id.clone())),
                Action::Leave { own, records: Some(_) } => Some((step.key.clone(), own.id.clone())),
                _ => None,
            },
            _ => None,
        };
        let Some((key, id)) = writer else { return Ok(self.server.step(step, now, wall)) };
        let before = self.server.view(&key, now);
        let reply = self.server.step(step, now, wall);
        Checker::records_changed(&before, &self.server.view(&key, now), &id)?;
        Ok(reply)
    }

    /// Version 0.1.0 has no tickets, and erases what it does not know.
    fn serve_old(&mut self, step: Step) -> Result<Result<Reply, Failure>, Violation> {
        let (Step::Key(mut step), Kind::Object) = (step.clone(), self.server.kind) else {
            return Ok(Ok(self.apply(step)?));
        };
        let key = step.key.clone();
        if self
            .server
            .view(&key, self.now)
            .entries
            .iter()
            .any(|it| it.liveness == Liveness::Lasting)
        {
            return Ok(Err(Failure::damaged("the Lease", "it has format 2")));
        } else if matches!(step.action, Action::Join { .. }) {
            step.action = Action::Read(crate::protocol::step::Scope::Holders);
        }
        let writes = !matches!(step.action, Action::Read(_));
        let mut reply = self.apply(Step::Key(step))?;
        if let Reply::Applied(view) | Reply::Conflict(view) | Reply::Missing(view) = &mut reply {
            as_old_release_sees(view);
        }
        if writes {
            self.server.erase_unknown_fields(&key);
        }
        Ok(Ok(reply))
    }

    fn open_watch(&mut self, pid: Pid, id: Id, request: WatchRequest) {
        if !self.starting.remove(&(pid, id)) || self.processes[pid].client.is_none() {
            return;
        } else if let Some(failure) = self.refuses() {
            let ended = Input::WatchEnded(id, Some(failure));
            return self.schedule(self.now + Duration::from_millis(1), Event::Input(pid, ended));
        }
        self.watches.insert((pid, id), OpenWatch { request, last: self.now });
        self.report(pid, id);
    }

    fn report_changes(&mut self) {
        let changes = std::mem::take(&mut self.server.changes);
        if changes.is_empty() {
            return;
        }
        let concerned = |watch: &OpenWatch| changes.iter().any(|it| it.concerns(&watch.request));
        let watches = self.watches.iter().filter(|(_, watch)| concerned(watch));
        for (pid, id) in watches.map(|(name, _)| *name).collect::<Vec<_>>() {
            self.report(pid, id);
        }
    }

    fn report(&mut self, pid: Pid, id: Id) {
        let Some(watch) = self.watches.get_mut(&(pid, id)) else { return };
        let process = &self.processes[pid];
        let Some(delay) = process.link.reply_delay(self.now, &mut self.rng) else {
            self.watches.remove(&(pid, id));
            // Now and then it goes deaf without a word.
            if self.rng.u8(..4) > 0 {
                self.lose(pid, Input::WatchEnded(id, Some(Failure::unknown("lost"))));
            }
            return;
        };
        let mut view = self.server.report(&watch.request);
        view.iter_mut().filter(|_| process.is_old).for_each(as_old_release_sees);
        watch.last = watch.last.max(self.now + delay);
        let at = watch.last;
        self.schedule(at, Event::Input(pid, Input::Changed(id, view.map(Arc::new))));
    }
}

fn as_old_release_sees(view: &mut View) {
    view.has_unread_waiters = false;
    for entry in &mut view.entries {
        if let (Liveness::Renewed { ttl, .. }, false) =
            (&mut entry.liveness, entry.mode == Mode::EXCLUSIVE)
        {
            *ttl *= 100;
        }
        entry.mode = Mode::Slots(entry.mode.slots());
    }
}
