//! Single scenarios of overload and outage, which on a real server would each wait out several TTLs.

use std::time::Duration;

use super::faults::LinkFault;
use super::workload::{key, plain_ask};
use super::world::{Pid, World};
use crate::Error;
use crate::protocol::Moment;
use crate::protocol::client::{Id, Input};
use crate::protocol::failure::{Failure, OperationError};
use crate::protocol::messages::{
    Answer, ClaimRequest, Command, Operation, Output, Revoke, WaitReason,
};
use crate::protocol::rules::Mode;
use crate::protocol::step::Kind;

const TTL: Duration = Duration::from_secs(15);
const KINDS: [Kind; 3] = [Kind::Leases, Kind::Rows, Kind::Object];
const BRIEFLY: Duration = Duration::from_millis(100);

/// A process and its one operation.
type Caller = (Pid, Id);

fn on_every_kind(scene: impl Fn(&mut World)) {
    for (kind, seed) in KINDS.into_iter().flat_map(|kind| (0..5).map(move |seed| (kind, seed))) {
        println!("{kind:?}, seed {seed}");
        scene(&mut World::new(kind, seed));
    }
}

fn request() -> ClaimRequest {
    plain_ask("k", TTL)
}

impl World {
    fn pass(&mut self, time: Duration) {
        self.run_until(self.now + time).unwrap();
    }

    fn launch_as(&mut self, pid: Pid, operation: Operation) -> Caller {
        let id = self.start(pid, operation);
        self.drain(pid).unwrap();
        self.pass(BRIEFLY);
        (pid, id)
    }

    fn launch(&mut self, operation: Operation) -> Caller {
        let pid = self.add_process(TTL);
        self.launch_as(pid, operation)
    }

    fn claim(&mut self, request: ClaimRequest) -> Caller {
        self.launch(Operation::Acquire(Box::new(request)))
    }

    fn release(&mut self, (pid, id): Caller) {
        self.give(pid, Input::Command(id, Command::Finish(None))).unwrap();
    }

    fn impair(&mut self, (pid, _): Caller, fault: LinkFault, time: Duration) {
        self.processes[pid].link.fault = Some((fault, self.now + time));
    }

    /// When the caller was first told something that `is_it` picks.
    fn heard(&self, (pid, id): Caller, is_it: impl Fn(&Output) -> bool) -> Option<Moment> {
        let outputs = self.processes[pid].outputs.iter();
        outputs.filter(|(_, of, output)| *of == id && is_it(output)).map(|(at, ..)| *at).next()
    }

    fn granted(&self, caller: Caller) -> Option<Moment> {
        self.heard(caller, |output| matches!(output, Output::Granted(..)))
    }

    fn stopped(&self, caller: Caller) -> Option<Moment> {
        self.heard(
            caller,
            |output| matches!(output, Output::ClaimState(it, _) if it.stop.is_some()),
        )
    }

    fn requests_since(&self, moment: Moment) -> usize {
        self.processes
            .iter()
            .flat_map(|process| &process.requests)
            .filter(|at| **at >= moment)
            .count()
    }
}

#[test]
fn outage_of_a_third_of_the_ttl_disturbs_nobody_whenever_it_starts() {
    on_every_kind(|world| {
        let (holder, waiter) = (world.claim(request()), world.claim(request()));
        for round in 0..60 {
            world.pass(TTL + Duration::from_millis(47));
            let fault = if round % 2 == 0 { LinkFault::Cut } else { LinkFault::RepliesLost };
            // The server's third, which the holder's clock may stretch by a twentieth.
            [holder, waiter]
                .into_iter()
                .for_each(|caller| world.impair(caller, fault, TTL * 19 / 60));
        }
        world.pass(TTL);
        assert_eq!((world.stopped(holder), world.granted(waiter)), (None, None));
    });
}

#[test]
fn slow_replies_do_not_use_up_the_deadline() {
    on_every_kind(|world| {
        let holder = world.claim(request());
        world.impair(holder, LinkFault::RepliesDelayed(TTL / 5), TTL * 10);
        world.pass(TTL * 10);
        assert_eq!(world.stopped(holder), None);
    });
}

#[test]
fn cut_off_holder_is_lost_before_its_successor_starts() {
    on_every_kind(|world| {
        let (holder, waiter) = (world.claim(request()), world.claim(request()));
        world.impair(holder, LinkFault::Cut, TTL * 10);
        world.pass(TTL * 3 / 2);
        let lost =
            world.heard(holder, |it| matches!(it, Output::ClaimState(it, Some(_)) if it.lost));
        assert!(lost.unwrap() < world.granted(waiter).unwrap());
    });
}

#[test]
fn slow_waiter_says_so_and_lets_a_healthy_one_pass() {
    on_every_kind(|world| {
        let [holder, slow, healthy] = [(); 3].map(|()| world.claim(request()));
        world.impair(slow, LinkFault::RepliesDelayed(TTL * 2 / 5), TTL * 100);
        world.pass(TTL / 2);
        world.release(holder);
        world.pass(TTL * 2);
        assert!(world.granted(healthy).is_some());
        world.release(healthy);
        world.pass(TTL * 6);
        let is_outage = |it: &Output| matches!(it, Output::Waiting(WaitReason::Outage(_)));
        assert!(world.granted(slow).is_none() && world.heard(slow, is_outage).is_some());
    });
}

#[test]
fn waiter_outlasts_an_outage_longer_than_its_ttl() {
    on_every_kind(|world| {
        let (holder, waiter) = (world.claim(request()), world.claim(request()));
        world.impair(waiter, LinkFault::Cut, TTL * 4);
        world.pass(TTL * 2);
        world.release(holder);
        let other = world.claim(request());
        world.pass(TTL * 4);
        assert!(world.granted(other).is_some() && world.granted(waiter).is_none());
        world.release(other);
        world.pass(TTL);
        assert!(world.granted(waiter).is_some());
    });
}

#[test]
fn ten_dead_waiters_cost_about_one_ttl() {
    on_every_kind(|world| {
        let [holder, dead @ .., last] = [(); 12].map(|()| world.claim(request()));
        dead.into_iter().for_each(|(pid, _)| world.kill(pid));
        world.release(holder);
        world.pass(TTL * 7 / 4);
        assert!(world.granted(last).is_some());
    });
}

#[test]
fn waiters_go_in_order_and_a_hand_over_costs_the_same_in_any_crowd() {
    for kind in KINDS {
        let cost = |(slots, waiters): (u32, usize)| {
            let mut world = World::new(kind, 1);
            let request = ClaimRequest {
                mode: Mode::Slots(slots),
                ..plain_ask("k", Duration::from_secs(36_000))
            };
            let mut claim = || {
                let pid = world.add_process(TTL);
                let id = world.start(pid, Operation::Acquire(Box::new(request.clone())));
                world.drain(pid).unwrap();
                world.pass(BRIEFLY / 5);
                (pid, id)
            };
            let callers: Vec<_> = (0..slots as usize + waiters).map(|_| claim()).collect();
            world.pass(BRIEFLY);
            let start = world.now;
            for (leaving, next) in callers.iter().zip(&callers[slots as usize..]).take(8) {
                assert_eq!(world.granted(*next), None);
                world.release(*leaving);
                world.pass(BRIEFLY);
                assert!(world.granted(*next).is_some());
            }
            world.requests_since(start)
        };
        let costs = [(1, 10), (1, 100), (4, 10), (64, 10)].map(cost);
        assert!(
            costs.iter().max() <= costs.iter().min().map(|least| least * 2).as_ref(),
            "{kind:?}: {costs:?}"
        );
    }
}

#[test]
fn readers_never_stop_a_holder() {
    for ttl in [2, 7].map(Duration::from_secs) {
        let mut world = World::new(Kind::Object, 1);
        let pids = [(); 17].map(|()| world.add_process(ttl));
        world.processes.iter_mut().for_each(|process| process.link.latency = ttl / 25);
        let holder = world.launch_as(pids[0], Operation::Acquire(Box::new(plain_ask("k", ttl))));
        world.pass(ttl / 2);
        let token = world.server.view(&key("k"), world.now).tokens()[0];
        let checks: Vec<_> = (0..600)
            .map(|n| world.launch_as(pids[1 + n % 16], Operation::Check(key("k"), token)))
            .collect();
        world.pass(ttl);
        assert_eq!(world.stopped(holder), None);
        let holds = |it: &Output| matches!(it, Output::Done(Ok(Answer::Found(true))));
        assert!(checks.into_iter().all(|check| world.heard(check, holds).is_some()));
    }
}

#[test]
fn holder_hears_an_ask_that_its_own_process_made_before_it_watched() {
    let mut world = World::new(Kind::Object, 1);
    let pid = world.add_process(TTL);
    world.start(pid, Operation::Acquire(Box::new(plain_ask("k", TTL * 100))));
    world.drain(pid).unwrap();
    world.pass(BRIEFLY / 10);
    let token = world.server.view(&key("k"), world.now).tokens()[0];
    let check = world.launch_as(pid, Operation::Check(key("k"), token));
    assert!(world.heard(check, |it| matches!(it, Output::Done(Ok(Answer::Found(true))))).is_some());
}

#[test]
fn holders_of_slots_do_not_spoil_each_others_renewals() {
    let mut world = World::new(Kind::Object, 1);
    let holders =
        [(); 64].map(|()| world.claim(ClaimRequest { mode: Mode::Slots(64), ..request() }));
    world
        .processes
        .iter_mut()
        .for_each(|process| process.link.latency = Duration::from_millis(100));
    world.pass(TTL * 10);
    assert!(holders.iter().all(|it| world.granted(*it).is_some() && world.stopped(*it).is_none()));
}

#[test]
fn holders_that_finish_together_all_get_their_turn_to_leave() {
    on_every_kind(|world| {
        let holders =
            [(); 64].map(|()| world.claim(ClaimRequest { mode: Mode::Slots(64), ..request() }));
        for holder in holders {
            world.processes[holder.0].link.latency = Duration::from_millis(300);
            world.release(holder);
        }
        world.pass(TTL * 10);
        let is_released = |it: &Output| matches!(it, Output::Done(Ok(Answer::Released)));
        assert_eq!(holders.iter().filter_map(|it| world.heard(*it, is_released)).count(), 64);
    });
}

#[test]
fn waiter_is_not_told_that_its_own_lost_grant_holds_the_key() {
    on_every_kind(|world| {
        // The link breaks at each point of the request in turn.
        for cut in 0..40 {
            let pid = world.add_process(TTL);
            world.processes[pid].link.latency = BRIEFLY;
            let cut = LinkFault::Failing(Duration::ZERO, world.now + BRIEFLY * cut / 5);
            world.impair((pid, 0), cut, TTL * 4 / 3);
            let request = ClaimRequest { wait: Some(TTL * 10), ..request() };
            let caller = world.launch_as(pid, Operation::Acquire(Box::new(request)));
            world.pass(TTL * 5);
            let names_a_holder = |it: &Output| matches!(it, Output::Waiting(WaitReason::Behind(holders)) if !holders.is_empty());
            assert_eq!(world.heard(caller, names_a_holder), None);
            assert!(world.granted(caller).is_some());
            world.release(caller);
            world.pass(TTL * 2);
        }
    });
}

#[test]
fn waiter_that_was_frozen_reads_again_before_it_takes_a_holder_for_dead() {
    on_every_kind(|world| {
        let [first, second, waiter] =
            [(); 3].map(|()| world.claim(ClaimRequest { mode: Mode::Slots(2), ..request() }));
        world.pass(TTL);
        world.processes[waiter.0].frozen_until = world.now + TTL * 2;
        world.pass(TTL * 4);
        assert_eq!([world.stopped(first), world.stopped(second), world.granted(waiter)], [None; 3]);
    });
}

#[test]
fn nothing_is_sent_while_the_server_asks_for_a_pause() {
    on_every_kind(|world| {
        let failure =
            Failure { retry_after: Some(Duration::from_secs(2)), ..Failure::not_sent("429") };
        world.refusal = Some((failure, world.now + Duration::from_secs(9)));
        let caller = world.claim(request());
        world.pass(TTL);
        let sent = &world.processes[caller.0].requests;
        assert!(
            sent[..5].windows(2).all(|pair| pair[1] - pair[0] > Duration::from_millis(1900)),
            "{sent:?}"
        );
        assert!(world.granted(caller).is_some());
    });
}

#[test]
fn outage_makes_waiters_quieter() {
    on_every_kind(|world| {
        for _ in 0..20 {
            world.claim(request());
        }
        world.refusal = Some((Failure::not_sent("down"), Moment::MAX));
        world.drop_watches(true, |_| true);
        world.pass(TTL * 8);
        let start = world.now;
        world.pass(Duration::from_secs(60));
        assert!(world.requests_since(start) <= 20 * 70, "{}", world.requests_since(start));
    });
}

#[test]
fn lasting_refusal_ends_a_waiter_and_is_named_to_the_holder() {
    on_every_kind(|world| {
        let (holder, waiter) = (world.claim(request()), world.claim(request()));
        world.refusal = Some((Failure::refused("wrong password"), world.now + TTL * 2));
        world.drop_watches(true, |_| true);
        world.pass(TTL);
        let ends = |it: &Output| matches!(it, Output::Done(Err(OperationError::Store(it))) if !it.is_transient());
        assert!(world.heard(waiter, ends).is_some());
        let names = |it: &Output| matches!(it, Output::ClaimState(it, Some(why)) if it.stop.is_some() && why.cause == "wrong password");
        assert!(world.heard(holder, names).is_some());
    });
}

#[test]
fn store_that_is_down_is_tried_for_as_long_as_the_wait_allows() {
    on_every_kind(|world| {
        world.refusal = Some((Failure::not_sent("down"), world.now + Duration::from_secs(30)));
        let waits = [None, Some(0), Some(20), Some(60)].map(|wait| wait.map(Duration::from_secs));
        let callers = waits.map(|wait| world.claim(ClaimRequest { wait, ..request() }));
        world.pass(Duration::from_secs(40));
        let ended =
            callers.map(|caller| world.heard(caller, |it| matches!(it, Output::Done(Err(_)))));
        let seconds = ended.map(|at| at.map(|at| at.as_secs()));
        assert!(matches!(seconds, [Some(6..=7), Some(6..=7), Some(19..=21), None]), "{seconds:?}");
        assert!(world.granted(callers[3]).is_some());
    });
}

#[test]
fn dead_holder_is_cleared_by_a_short_revoke_which_says_that_it_must_watch() {
    for kind in [Kind::Rows, Kind::Object] {
        let mut world = World::new(kind, 1);
        let (holder, _) = world.claim(request());
        world.kill(holder);
        world.pass(TTL);
        let revoke = Revoke { token: None, waiters: false, wait: TTL / 4 };
        let revoker = world.launch(Operation::Revoke(key("k"), revoke));
        world.pass(TTL * 5 / 4);
        assert!(
            world
                .heard(revoker, |it| matches!(it, Output::Waiting(WaitReason::Watching(..))))
                .is_some()
        );
        assert!(world.heard(revoker, |it| matches!(it, Output::Done(Ok(_)))).is_some());
        let next = world.claim(ClaimRequest { wait: Some(Duration::ZERO), ..request() });
        assert!(world.granted(next).is_some());
    }
}

#[test]
fn caller_that_will_not_wait_is_answered_at_once_by_a_live_holder_and_outwaits_a_dead_one() {
    for kind in [Kind::Rows, Kind::Object] {
        let mut world = World::new(kind, 1);
        let no_wait = ClaimRequest { wait: Some(Duration::ZERO), ..request() };
        let (holder, _) = world.claim(request());
        let refused = world.claim(no_wait.clone());
        let is_busy = |it: &Output| {
            matches!(it, Output::Done(Err(OperationError::Other(Error::Busy { .. }))))
        };
        assert!(world.heard(refused, is_busy).is_some());

        world.kill(holder);
        world.pass(TTL);
        let patient = world.claim(no_wait);
        world.pass(TTL * 5 / 4);
        let told =
            world.heard(patient, |it| matches!(it, Output::Waiting(WaitReason::Watching(..))));
        assert!(told.unwrap() + TTL / 2 < world.granted(patient).unwrap());
    }
}

#[test]
fn finished_claim_leaves_no_lease() {
    let mut world = World::new(Kind::Leases, 1);
    let holder = world.claim(plain_ask("k", Duration::from_secs(3600)));
    world.release(holder);
    world.pass(BRIEFLY);
    assert_eq!(world.server.lease_count(), 1);
    world.give(holder.0, Input::Flush).unwrap();
    world.pass(BRIEFLY);
    assert_eq!(world.server.lease_count(), 0);
}
