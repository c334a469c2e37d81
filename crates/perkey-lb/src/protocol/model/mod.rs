//! Runs the shipped protocol and rules of ownership through every order of events, up to a number of faults and edits.
//!
//! `PERKEY_TEST_DEPTH` adds that many faults to each search. `PERKEY_TEST_FAULTS` and `PERKEY_TEST_SEED` set the
//! random run.

mod world;

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use perkey_testing::setting;

use super::{Awaited, Outcome, Reply, Request};
use crate::service::{Attempt, Duty};
use world::{Leader, Service, Stage, World};

/// A part of the rule that is taken away, to show that the search would notice.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    /// A leader takes no notice of an intent that another has left.
    IgnoresIntent,
    /// Writes to the Service apply whatever has changed since it was read.
    WritesUnconditionally,
    /// An order with no reply is taken to have had no effect.
    TakesSilenceForRefusal,
    /// A balancer that a list lacks is taken to be absent.
    TrustsLists,
}

#[derive(Clone, Copy, Debug, Default)]
struct Rules {
    /// Orders may outlast the time-out, and users may wipe annotations and strip finalizers. Twins and orphans can
    /// then arise, and must be cleared away.
    is_hostile: bool,
    /// An admission policy forbids the `uuid` annotation.
    forbids_uuid: bool,
    bug: Option<Bug>,
}

impl Rules {
    fn has(self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    StartPass,
    /// This leader's request takes effect, or its reply arrives.
    Proceed(usize),
    ReadOldList(usize),
    LandWrite(usize),
    AdvanceBalancer(usize),
    TimeOut,
    Fault(Fault),
    Edit(Edit),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    Refuse,
    LoseRequest,
    /// The request fails for its sender, and takes effect at any later time. At once, that is a lost reply.
    Delay,
    Crash,
    /// The leader dies with its request on the way.
    CrashWhileWriting,
    /// Another replica leads, and the old leader goes on with its pass, as if it had no fence.
    Depose,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Edit {
    Retype,
    Delete,
    /// Under the same name. A copy has the annotation `uuid` of the last balancer.
    Recreate {
        is_copy: bool,
    },
    WipeAnnotations,
    StripFinalizer,
}

#[derive(Clone, Debug, Hash)]
struct State {
    world: World,
    faults_left: u32,
    edits_left: u32,
    time_outs_left: u32,
}

#[derive(Debug, PartialEq)]
enum Violation {
    Duplicate,
    Orphan,
    DeletedInUse,
    /// With no more faults, the Service does not end with exactly what it should have.
    NeverSettles,
}

impl State {
    fn request(&self, who: usize) -> Option<Request> {
        self.world.leaders[who].running.as_ref().map(|running| running.pass.request())
    }

    fn events(&self, rules: Rules) -> Vec<Event> {
        let (world, mut events) = (&self.world, Vec::new());
        let is_unsent =
            |who: usize| world.leaders[who].running.as_ref().is_some_and(|it| it.reply.is_none());
        for who in 0..2 {
            events.extend(self.request(who).map(|_| Event::Proceed(who)));
            if is_unsent(who) && self.request(who) == Some(Request::LookUp { is_fresh: false }) {
                events.push(Event::ReadOldList(who));
            }
        }
        if self.request(0).is_none() && world.service.is_some_and(|it| it.duty() != Duty::None) {
            events.push(Event::StartPass);
        }
        events.extend((0..world.in_flight.len()).map(Event::LandWrite));
        let unfinished =
            (0..world.balancers.len()).filter(|&i| world.balancers[i].stage != Stage::Running);
        events.extend(unfinished.map(Event::AdvanceBalancer));

        // The promise rests on this: an order shows in lists within the time-out of its intent, or never.
        let is_order_open = world.in_flight.iter().any(|(request, _)| *request == Request::Create)
            || (0..2).any(|who| self.request(who) == Some(Request::Create))
            || world.balancers.iter().any(|it| it.stage == Stage::Unlisted);
        if self.time_outs_left > 0 && (rules.is_hostile || !is_order_open) {
            events.push(Event::TimeOut);
        }
        if self.faults_left > 0 {
            let is_write = is_unsent(0) && !matches!(self.request(0), Some(Request::LookUp { .. }));
            let faults = [
                (Fault::Refuse, is_write),
                (Fault::LoseRequest, is_unsent(0)),
                (Fault::Delay, is_write),
                (Fault::Crash, world.leaders[0] != Leader::default()),
                (Fault::CrashWhileWriting, is_write),
                (Fault::Depose, self.request(0).is_some() && self.request(1).is_none()),
            ];
            events.extend(
                faults.iter().filter(|(_, can)| *can).map(|&(fault, _)| Event::Fault(fault)),
            );
        }
        if self.edits_left > 0 {
            let lives = world.service.is_some_and(|it| !it.is_deleted);
            let edits = [
                (Edit::Retype, lives),
                (Edit::Delete, lives),
                (Edit::Recreate { is_copy: false }, world.service.is_none()),
                (
                    Edit::Recreate { is_copy: true },
                    world.service.is_none() && world.last_balancer > 0,
                ),
                (Edit::WipeAnnotations, rules.is_hostile && world.service.is_some()),
                (
                    Edit::StripFinalizer,
                    rules.is_hostile && world.service.is_some_and(|it| it.is_deleted),
                ),
            ];
            events.extend(edits.iter().filter(|(_, can)| *can).map(|&(edit, _)| Event::Edit(edit)));
        }
        events
    }

    /// No two that can be written are the same: a second pass at one version follows a fault.
    fn attempt(&self) -> Attempt {
        Attempt(self.world.service.map_or(0, |it| it.version) << 32 | u64::from(self.faults_left))
    }

    fn apply(&mut self, event: Event, rules: Rules) {
        let attempt = self.attempt();
        let world = &mut self.world;
        match event {
            Event::StartPass => world.start_pass(attempt, rules),
            Event::Proceed(who) | Event::ReadOldList(who) => {
                if let Some(reply) = world.leaders[who].running.as_mut().unwrap().reply.take() {
                    world.deliver(who, reply);
                    return;
                }
                match world.perform(who, event != Event::Proceed(who), rules) {
                    // What the pass does with these depends on the time, so they can be late.
                    reply @ (Reply::Found(_) | Reply::Created(_)) if self.time_outs_left > 0 => {
                        world.leaders[who].running.as_mut().unwrap().reply = Some(reply);
                    }
                    reply => _ = world.deliver(who, reply),
                }
            }
            Event::LandWrite(index) => {
                let (request, mut view) = world.in_flight.remove(index);
                world.write(request, &mut view, rules);
            }
            Event::AdvanceBalancer(index) => world.advance(index),
            Event::TimeOut => {
                (world.clock, self.time_outs_left) = (world.clock + 1, self.time_outs_left - 1)
            }
            Event::Fault(fault) => {
                self.faults_left -= 1;
                strike(world, fault, rules);
            }
            Event::Edit(edit) => {
                self.edits_left -= 1;
                make_edit(world, edit);
            }
        }
    }

    fn check(&self, rules: Rules) -> Result<(), Violation> {
        let world = &self.world;
        if world.has_deleted_one_in_use {
            return Err(Violation::DeletedInUse);
        }
        if rules.is_hostile {
            return Ok(());
        }
        let owner = world.service.filter(|it| it.has_finalizer || it.duty() == Duty::Provide);
        if world.balancers.iter().any(|it| owner.is_none_or(|owner| owner.uid != it.uid)) {
            return Err(Violation::Orphan);
        }
        match world.balancers.iter().filter(|it| it.stage != Stage::Going).count() {
            0 | 1 => Ok(()),
            _ => Err(Violation::Duplicate),
        }
    }

    /// Lets all that is under way happen, and then the leader work undisturbed.
    fn settle(mut self, rules: Rules) -> Result<(), Violation> {
        (self.faults_left, self.edits_left, self.time_outs_left) = (u32::MAX, 0, 0);
        for _ in 0..12 {
            let is_under_way = |event: &Event| !matches!(event, Event::StartPass | Event::Fault(_));
            while let Some(event) = self.events(rules).into_iter().find(is_under_way) {
                self.apply(event, rules);
                self.check(rules)?;
            }
            if rules.is_hostile {
                self.world.sweep();
            }
            if is_settled(&self.world, rules) {
                return Ok(());
            }
            let awaits_order = |request| matches!(request, Request::Stop(Outcome::Wait(wait)) if wait.awaited == Awaited::Arrival);
            self.world.start_pass(self.attempt(), rules);
            while self.request(0).is_some() {
                let reply = self.world.perform(0, false, rules);
                let next = self.world.deliver(0, reply);
                self.world.clock += u32::from(awaits_order(next));
                self.check(rules)?;
            }
        }
        Err(Violation::NeverSettles)
    }
}

fn strike(world: &mut World, fault: Fault, rules: Rules) {
    if let (Fault::Delay | Fault::CrashWhileWriting, Some(running)) =
        (fault, &world.leaders[0].running)
    {
        world.in_flight.push((running.pass.request(), running.view));
    }
    match fault {
        Fault::Refuse => _ = world.deliver(0, Reply::Refused),
        Fault::Delay if rules.has(Bug::TakesSilenceForRefusal) => {
            _ = world.deliver(0, Reply::Refused)
        }
        Fault::LoseRequest | Fault::Delay => _ = world.deliver(0, Reply::Failed),
        Fault::Crash | Fault::CrashWhileWriting => world.leaders[0] = Leader::default(),
        Fault::Depose => world.leaders.swap(0, 1),
    }
}

fn make_edit(world: &mut World, edit: Edit) {
    match edit {
        Edit::Retype => world.edit(|it| it.is_retyped = !it.is_retyped),
        Edit::Delete => world.edit(|it| it.is_deleted = true),
        Edit::WipeAnnotations => world.edit(|it| (it.intent, it.recorded) = (None, None)),
        Edit::StripFinalizer => world.edit(|it| it.has_finalizer = false),
        Edit::Recreate { is_copy } => {
            world.last_uid += 1;
            let recorded = is_copy.then(|| uuid::Uuid::from_u128(world.last_balancer.into()));
            world.service = Some(Service { uid: world.last_uid, recorded, ..Service::default() });
        }
    }
}

fn is_settled(world: &World, rules: Rules) -> bool {
    // With its Service's finalizer stripped, nothing marks an adopted balancer as the cluster's.
    let is_lost = |uid| {
        rules.is_hostile && world.service.is_none_or(|it| it.uid != uid || it.duty() == Duty::None)
    };
    let named = world.service.and_then(|it| it.recorded);
    let mut balancers = world
        .balancers
        .iter()
        .filter(|it| !is_lost(it.uid) || (it.is_tagged && named != Some(it.uuid)));
    match (world.service, balancers.next(), balancers.next()) {
        (Some(service), Some(only), None) if service.duty() == Duty::Provide => {
            let is_recorded = service.recorded == Some(only.uuid) && service.intent.is_none();
            service.has_finalizer
                && service.shown == Some(only.uuid)
                && (is_recorded || rules.forbids_uuid)
        }
        (service, None, _) => service.is_none_or(|it| it.duty() == Duty::None),
        _ => false,
    }
}

/// How many states there are, or a violation with the events that lead to it.
fn search(start: State, rules: Rules) -> Result<usize, (Violation, Vec<Event>)> {
    let mut seen = HashSet::new();
    let (mut path, mut stack) = (Vec::new(), vec![(start.events(rules), start)]);
    while let Some((events, state)) = stack.last_mut() {
        let Some(event) = events.pop() else {
            stack.pop();
            path.pop();
            continue;
        };
        let mut next = state.clone();
        next.apply(event, rules);
        let mut hasher = DefaultHasher::new();
        next.hash(&mut hasher);
        if seen.insert(hasher.finish()) {
            path.push(event);
            let events = next.events(rules);
            // From any other state, events that cost nothing lead to such a one.
            let is_at_rest = events.iter().all(|event| {
                matches!(
                    event,
                    Event::StartPass | Event::TimeOut | Event::Fault(_) | Event::Edit(_)
                )
            });
            next.check(rules)
                .and_then(|()| if is_at_rest { next.clone().settle(rules) } else { Ok(()) })
                .map_err(|violation| (violation, path.clone()))?;
            stack.push((events, next));
        }
    }
    Ok(seen.len())
}

/// A Service that has just been made.
fn new_service(faults: u32, edits: u32) -> State {
    let world = World { service: Some(Service::default()), ..World::default() };
    State { world, faults_left: faults + setting("DEPTH", 0), edits_left: edits, time_outs_left: 1 }
}

fn assert_holds(start: State, rules: Rules) {
    let (faults, edits) = (start.faults_left, start.edits_left);
    let states = search(start, rules).unwrap_or_else(|found| panic!("{found:?}"));
    println!("{states} states with {faults} faults and {edits} edits under {rules:?}");
}

#[test]
fn no_order_of_faults_makes_a_duplicate_or_an_orphan() {
    assert_holds(new_service(2, 0), Rules::default());
}

#[test]
fn service_that_is_deleted_and_made_again_gets_no_duplicate_and_leaves_no_orphan() {
    assert_holds(new_service(1, 2), Rules::default());
}

#[test]
fn balancer_that_upstream_has_not_recorded_is_adopted_and_deleted() {
    let mut start = new_service(1, 1);
    start.world.edit(|service| service.has_finalizer = true);
    start.world.add_balancer(0, false, Stage::Changing);
    assert_holds(start, Rules::default());
}

#[test]
fn policy_that_forbids_the_uuid_annotation_makes_no_duplicate_and_no_orphan() {
    assert_holds(new_service(1, 1), Rules { forbids_uuid: true, ..Rules::default() });
}

#[test]
fn twins_and_orphans_of_late_orders_and_careless_edits_are_cleared_away() {
    assert_holds(new_service(1, 1), Rules { is_hostile: true, ..Rules::default() });
}

#[test]
fn restored_service_inherits_its_balancer_and_never_loses_it() {
    let mut start = new_service(1, 1);
    start.world.add_balancer(0, true, Stage::Running);
    make_edit(&mut start.world, Edit::Recreate { is_copy: true });
    assert_holds(start, Rules { is_hostile: true, ..Rules::default() });
}

#[test]
fn search_finds_a_duplicate_or_an_orphan_when_the_rule_is_weakened() {
    for (bug, edits, violation) in [
        (Bug::IgnoresIntent, 0, Violation::Duplicate),
        (Bug::IgnoresIntent, 1, Violation::Orphan),
        (Bug::WritesUnconditionally, 0, Violation::Duplicate),
        (Bug::TakesSilenceForRefusal, 0, Violation::Duplicate),
        (Bug::TrustsLists, 0, Violation::Duplicate),
    ] {
        let found = search(
            State { faults_left: 1, ..new_service(1, edits) },
            Rules { bug: Some(bug), ..Rules::default() },
        );
        assert_eq!(found.map_err(|(violation, _)| violation), Err(violation), "{bug:?}");
    }
}

#[test]
fn ten_thousand_random_faults_make_no_duplicate_and_no_orphan() {
    let (faults, seed) = (setting("FAULTS", 10_000), setting("SEED", 1));
    let (mut rng, rules) = (fastrand::Rng::with_seed(seed), Rules::default());
    let mut state = State {
        faults_left: faults,
        edits_left: u32::MAX,
        time_outs_left: u32::MAX,
        ..new_service(0, 0)
    };
    while state.faults_left > 0 {
        let events = state.events(rules);
        let event = events[rng.usize(..events.len())];
        // Mostly the leader gets on with its work, or it would never reach the later stages.
        if matches!(event, Event::Fault(_) | Event::Edit(_) | Event::TimeOut) && rng.u8(..8) > 0 {
            continue;
        }
        state.apply(event, rules);
        let mut result = state.check(rules);
        if matches!(event, Event::Fault(_)) {
            result = result.and_then(|()| state.clone().settle(rules));
        }
        assert_eq!(result, Ok(()), "seed {seed}, after {event:?}: {state:#?}");
    }
    let World { last_balancer, last_uid, .. } = state.world;
    println!("seed {seed}: {faults} faults, {last_uid} Services, {last_balancer} balancers");
    assert!(last_balancer >= faults / 50, "the run must reach the orders");
}
