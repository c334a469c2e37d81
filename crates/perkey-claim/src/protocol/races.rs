//! Orders of events that are too rare for the simulation to meet, each played step by step against a model server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Moment;
use super::client::{Client, Id, Input, Now, Request, WatchRequest};
use super::entry::{Entry, Liveness};
use super::messages::{Answer, ClaimRequest, Command, Operation, Output, Revoke};
use super::recording::{Edit, Recording};
use super::rules::Mode;
use super::step::{Action, KeyStep, Kind, Profile, Step};
use crate::stores::memory::model::Model;
use crate::values::key::Key;
use crate::values::timing::{DEFAULT_TTL, Timing};
use crate::{Holder, RunStatus};

/// Processes and a server between which everything arrives at once, unless a test holds it back.
struct Cluster {
    now: Moment,
    server: Model,
    processes: Vec<Process>,
}

struct Process {
    client: Client,
    is_dead: bool,
    /// Picks the steps that wait in `delayed` until [`Cluster::deliver_delayed`].
    delays: fn(&Step) -> bool,
    delayed: Vec<(Id, Step)>,
    watches: BTreeMap<Id, WatchRequest>,
    outputs: Vec<(Id, Output)>,
}

/// An operation, by its process and its id there.
type Op = (usize, Id);

impl Cluster {
    fn new(kind: Kind) -> Self {
        Self { now: Moment::ZERO, server: Model::new(kind), processes: Vec::new() }
    }

    fn present(&self) -> Now {
        Now { moment: self.now, wall: Timestamp::UNIX_EPOCH + self.now }
    }

    fn spawn(&mut self, operation: Operation) -> Op {
        self.spawn_delaying(|_| false, operation)
    }

    fn spawn_delaying(&mut self, delays: fn(&Step) -> bool, operation: Operation) -> Op {
        let pid = self.processes.len();
        let client = Client::new(Profile::new(self.server.kind), pid as u64);
        let (is_dead, delayed, watches, outputs) = Default::default();
        self.processes.push(Process { client, is_dead, delays, delayed, watches, outputs });
        self.start(pid, operation)
    }

    fn start(&mut self, pid: usize, operation: Operation) -> Op {
        let now = self.present();
        let id = self.processes[pid].client.start(now, operation);
        self.settle();
        (pid, id)
    }

    fn command(&mut self, (pid, id): Op, command: Command) {
        let now = self.present();
        self.processes[pid].client.handle(now, Input::Command(id, command));
        self.settle();
    }

    fn kill(&mut self, (pid, _): Op) {
        self.processes[pid].is_dead = true;
    }

    fn deliver_delayed(&mut self, (pid, _): Op) {
        let (now, process) = (self.present(), &mut self.processes[pid]);
        assert!(!process.delayed.is_empty(), "no step was delayed");
        process.delays = |_| false;
        for (id, step) in process.delayed.drain(..) {
            let reply = self.server.step(step, now.moment, now.wall);
            process.client.handle(now, Input::Reply(id, Ok(reply)));
        }
        self.settle();
    }

    fn advance(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            let live = self.processes.iter().filter(|process| !process.is_dead);
            self.now = live.filter_map(|it| it.client.poll_timeout()).fold(end, Moment::min);
            let now = self.present();
            for process in self.processes.iter_mut().filter(|process| !process.is_dead) {
                process.client.handle(now, Input::Timeout);
            }
            self.settle();
        }
    }

    /// Passes steps, replies and changes on until there are none left.
    fn settle(&mut self) {
        let (now, server) = (self.present(), &mut self.server);
        loop {
            let changes = std::mem::take(&mut server.changes);
            for process in self.processes.iter_mut().filter(|process| !process.is_dead) {
                for (id, watch) in &process.watches {
                    if changes.iter().any(|change| change.concerns(watch)) {
                        let view = server.report(watch).map(Arc::new);
                        process.client.handle(now, Input::Changed(*id, view));
                    }
                }
                while let Some(request) = process.client.poll_request() {
                    process.send(request, server, now);
                }
                process.outputs.extend(std::iter::from_fn(|| process.client.poll_output()));
            }
            if server.changes.is_empty() {
                return;
            }
        }
    }

    fn outputs(&self, (pid, id): Op) -> impl Iterator<Item = &Output> {
        self.processes[pid].outputs.iter().filter(move |(of, _)| *of == id).map(|(_, it)| it)
    }

    /// The holder that the operation's claim was granted to, be it lasting or not.
    fn granted(&self, op: Op) -> Option<Holder> {
        self.outputs(op).find_map(|output| match output {
            Output::Granted(holder, _) | Output::Done(Ok(Answer::Lasting(holder))) => {
                Some((**holder).clone())
            }
            _ => None,
        })
    }

    fn holders(&mut self) -> Vec<Holder> {
        self.server.view(&key(), self.now).holders_except(&[])
    }
}

impl Process {
    fn send(&mut self, request: Request, server: &mut Model, now: Now) {
        match request {
            Request::Step(id, step, _) if (self.delays)(&step) => self.delayed.push((id, step)),
            Request::Step(id, step, _) => {
                let reply = server.step(step, now.moment, now.wall);
                self.client.handle(now, Input::Reply(id, Ok(reply)));
            }
            Request::Watch(id, watch) => {
                self.client.handle(now, Input::Changed(id, server.report(&watch).map(Arc::new)));
                self.watches.insert(id, watch);
            }
            Request::Cancel(id) => drop(self.watches.remove(&id)),
        }
    }
}

fn key() -> Key {
    Key::new("k").unwrap()
}

fn acquire(options: impl FnOnce(&mut ClaimRequest)) -> Operation {
    let mut request = ClaimRequest {
        key: key(),
        mode: Mode::EXCLUSIVE,
        timing: Timing::resolve(None, None, true).unwrap(),
        holder: Holder::unknown(),
        wait: None,
        recording: Recording::default(),
        latest: false,
        replace: false,
        lasts: None,
    };
    options(&mut request);
    Operation::Acquire(Box::new(request))
}

fn plain(_: &mut ClaimRequest) {}

fn lasting(request: &mut ClaimRequest) {
    request.holder.owner = Some("node-1".into());
}

fn is_grant(step: &Step) -> bool {
    matches!(step, Step::Key(KeyStep { action: Action::Grant { .. }, .. }))
}

#[test]
fn dismissed_waiter_whose_grant_lands_keeps_its_whole_ttl() {
    let mut cluster = Cluster::new(Kind::Object);
    let first = cluster.spawn(acquire(plain));
    let waiter = cluster.spawn(acquire(plain));
    cluster.processes[waiter.0].delays = is_grant;
    cluster.command(first, Command::Finish(None));
    let everyone = Revoke { token: None, waiters: true, wait: DEFAULT_TTL * 2 };
    cluster.spawn(Operation::Revoke(key(), everyone));
    cluster.deliver_delayed(waiter);
    assert!(cluster.granted(waiter).is_some());
    cluster.kill(waiter);

    cluster.advance(DEFAULT_TTL - Duration::from_secs(1));
    assert_eq!(cluster.holders().len(), 1, "it was evicted before its TTL had passed");
    cluster.advance(Duration::from_secs(2));
    assert_eq!(cluster.holders(), []);
}

#[test]
fn owner_gets_past_the_ticket_of_its_own_dead_request() {
    for wait in [None, Some(Duration::ZERO)] {
        let mut cluster = Cluster::new(Kind::Object);
        let first = cluster.spawn(acquire(plain));
        let dead = cluster.spawn(acquire(lasting));
        cluster.kill(dead);
        cluster.command(first, Command::Finish(None));
        let again = cluster.spawn(acquire(|request| {
            lasting(request);
            request.wait = wait;
        }));
        cluster.advance(DEFAULT_TTL);
        assert!(cluster.granted(again).is_some(), "{wait:?}");
    }
}

#[test]
fn second_request_of_an_owner_gets_the_same_token_as_soon_as_the_first_is_lasting() {
    let is_update = |step: &Step| {
        matches!(step, Step::Key(KeyStep { action: Action::UpdateHolder { .. }, .. }))
    };
    let one_of_two = |request: &mut ClaimRequest| {
        lasting(request);
        request.mode = Mode::Slots(2);
    };
    for kind in [Kind::Leases, Kind::Rows, Kind::Object] {
        let mut cluster = Cluster::new(kind);
        let first = cluster.spawn_delaying(is_update, acquire(one_of_two));
        let second = cluster.spawn(acquire(one_of_two));
        cluster.deliver_delayed(first);
        let [first, second] = [first, second].map(|op| cluster.granted(op)?.token());
        assert!(first.is_some() && first == second, "{kind:?}: {first:?}, {second:?}");
        assert_eq!(cluster.holders().len(), 1, "{kind:?}");
    }
}

#[test]
fn late_renewal_of_an_abandoned_entry_does_not_end_the_next_one() {
    let mut cluster = Cluster::new(Kind::Rows);
    let first = cluster.spawn(acquire(plain));
    let is_renewal = |step: &Step| matches!(step, Step::Renew { .. });
    let waiter = cluster.spawn_delaying(is_renewal, acquire(plain));
    // A second claim keeps the waiter's session, and its renewal, going.
    cluster.start(waiter.0, acquire(|request| request.key = Key::new("other").unwrap()));
    cluster.advance(DEFAULT_TTL / 5);
    // This sends the waiter to the back, with a new entry.
    let replacer = cluster.spawn(acquire(|request| request.replace = true));
    cluster.command(first, Command::Finish(None));
    cluster.command(replacer, Command::Finish(None));
    assert!(cluster.granted(waiter).is_some());

    cluster.deliver_delayed(waiter);
    let is_stop =
        |output: &Output| matches!(output, Output::ClaimState(it, _) if it.stop.is_some());
    assert!(!cluster.outputs(waiter).any(is_stop));
}

#[test]
fn forget_that_races_with_the_start_of_a_run_still_drops_the_failures() {
    let is_record =
        |step: &Step| matches!(step, Step::Key(KeyStep { action: Action::Record { .. }, .. }));
    let recording = Recording { history: true, ..Recording::default() };
    let begin = |cluster: &mut Cluster| {
        let run = cluster.spawn(acquire(|request| request.recording = recording.clone()));
        let (holder, now) = (cluster.granted(run).unwrap(), cluster.present().wall);
        let start = Edit::start(key(), recording.clone(), holder, now);
        cluster.command(run, Command::Record(Box::new(start.clone())));
        (run, start)
    };
    for kind in [Kind::Leases, Kind::Rows, Kind::Object] {
        let mut cluster = Cluster::new(kind);
        let (run, start) = begin(&mut cluster);
        let end = start.end(RunStatus::Failed, None, cluster.present().wall);
        cluster.command(run, Command::Finish(end.map(Box::new)));

        let forget = cluster.spawn_delaying(is_record, Operation::Forget(key()));
        begin(&mut cluster);
        cluster.deliver_delayed(forget);
        assert!(matches!(cluster.outputs(forget).last(), Some(Output::Done(Ok(_)))));
        let history = cluster.server.view(&key(), cluster.now).records.history().unwrap();
        assert_eq!(history.unwrap_or_default().failures_in_a_row, 0, "{kind:?}");
    }
}

#[test]
fn dead_waiter_does_not_supersede_a_request_whose_first_turn_was_taken_from_it() {
    let latest = || acquire(|request| request.latest = true);
    let mut cluster = Cluster::new(Kind::Object);
    let first = cluster.spawn(acquire(plain));
    let waiter = cluster.spawn(latest());
    let dead = cluster.spawn(latest());
    cluster.kill(dead);
    cluster.command(first, Command::Finish(None));

    // While the waiter gives the dead one time to answer, version 0.1.0 jumps the queue.
    let liveness = Liveness::Renewed { ttl: DEFAULT_TTL, age: None };
    let entry = Entry::new("old".into(), Holder::unknown(), Mode::EXCLUSIVE, liveness);
    let (now, seen) = (cluster.present(), Arc::new(cluster.server.view(&key(), cluster.now)));
    let grant = KeyStep { key: key(), seen, records: false, action: Action::Grant { entry } };
    cluster.server.step(Step::Key(grant), now.moment, now.wall);
    let dead = cluster.spawn(latest());
    cluster.kill(dead);
    cluster.server.remove_holders(&key());
    cluster.settle();

    cluster.advance(DEFAULT_TTL / 5);
    assert!(cluster.granted(waiter).is_some(), "{:?}", cluster.outputs(waiter).last());
}
