//! The shipped protocol, run against a model of each kind of store on virtual clocks.
//!
//! Each seed makes one [`World`] of processes that claim keys while faults strike, and a [`checker`] watches them. The
//! same seed gives the same run, so a failure replays with `PERKEY_TEST_SEED`.

mod checker;
mod faults;
mod overload;
mod workload;
mod world;

use perkey_testing::setting;

use self::checker::Counts;
use self::world::World;
use crate::protocol::planted::{Bug, PLANTED};
use crate::protocol::step::Kind;

/// How many faults one world goes through.
const FAULTS_PER_WORLD: u64 = 40;

fn run(kind: Kind, seed: u64) -> Result<Counts, String> {
    let mut world = World::with_workload(kind, seed);
    world.run_faults(FAULTS_PER_WORLD).map_err(|violation| {
        format!("{violation}, at {:?}. Replay {kind:?} with PERKEY_TEST_SEED={seed}", world.now)
    })
}

fn keeps_its_promises(kind: Kind) {
    let (claims, faults) = (setting("CLAIMS", 5_000), setting("FAULTS", 120));
    let mut total = Counts::default();
    for seed in setting("SEED", 1).. {
        total += run(kind, seed).unwrap_or_else(|violation| panic!("{violation}"));
        if total.claims >= claims && total.faults >= faults {
            break;
        }
    }
    println!("{kind:?}: {total:?}");
    let Counts { successes, skips, shared, lasting, stopped, .. } = total;
    assert!([successes, skips, shared, lasting, stopped].iter().all(|count| *count > 0));
}

#[test]
fn leases_keep_every_promise() {
    keeps_its_promises(Kind::Leases);
}

#[test]
fn rows_keep_every_promise() {
    keeps_its_promises(Kind::Rows);
}

#[test]
fn objects_keep_every_promise() {
    keeps_its_promises(Kind::Object);
}

#[test]
fn seed_replays_exactly() {
    assert_eq!(run(Kind::Object, 7), run(Kind::Object, 7));
}

/// Each is a test that `$bug` is found on `$kind`, as a violation that contains one of the phrases in `$words`.
macro_rules! finds {
    ($($name:ident: $bug:ident, $kind:ident, $words:literal;)*) => {$(
        #[test]
        fn $name() {
            PLANTED.set(Some(Bug::$bug));
            // Slow worlds have the most faults for the time that they take.
let found = (1..600).filter(|seed| seed % 3 != 0).find_map(|seed| run(Kind::$kind, seed).err());
            let violation = found.expect("no seed shows the bug");
            println!("{violation}");
            assert!($words.split('|').any(|words| violation.contains(words)), "{violation}");
        }
    )*};
}

finds! {
    finds_no_second_read: NoSecondRead, Leases, "already done";
    finds_a_deadline_counted_from_the_reply: DeadlineFromReply, Leases, "too many holders|fell";
    finds_a_late_join_that_stands: LateJoinStands, Leases, "no progress";
    finds_an_extra_slot: ExtraSlot, Rows, "too many holders";
    finds_a_reader_beside_a_writer: SharedIgnoresExclusive, Rows, "too many holders";
    finds_an_early_eviction: EarlyEviction, Object, "too many holders";
    finds_a_slow_caller_that_stays: SlowCallerStays, Leases, "no progress";
    finds_a_dead_waiter_that_is_not_passed: NoPassingOver, Object, "no progress";
    finds_a_grant_right_after_a_failover: NoWaitAfterFailover, Rows, "too many holders";
    finds_a_record_by_a_former_holder: UnconditionalRecord, Leases, "without its entry";
}
