//! Exclusive, shared, slot and lasting claims contend for two keys while faults are injected.
//!
//! Each holder appends lines to one file for as long as it acts. Two overlapped if their lines interleave.
//! `PERKEY_TEST_SEED` and `PERKEY_TEST_FAULTS` work as in the [plain fault run](super::fault_run).

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use perkey_testing::{ApiServer, Etcd, Proxy, Signal, setting, wait_until};

use super::SetOnDrop;
use super::server::{Route, Server};
use crate::sandbox::Sandbox;

const CONTENDERS: usize = 5;

/// Each line is `RUN MODE KEY`. The key `one` has one slot, and `two` has two.
const ACT: &str = r#"run=$1; shift
for _ in 1 2 3 4; do for held; do echo "$run $held" >>history; done; sleep 0.03; done"#;

/// How each kind of claim is asked for, and what it then holds.
const KINDS: [(&str, &str); 7] = [
    ("run one", "'exclusive one'"),
    ("run -s one", "'shared one'"),
    ("run -s --record one", "'shared one'"),
    ("run --slots 2 two", "'slot two'"),
    ("run --slots 2 two --also one", "'slot two' 'exclusive one'"),
    ("acquire one", "'lasting one'"),
    ("acquire --slots 2 two", "'lasting two'"),
];

/// The modes that held a key at the same time, for each moment of the history.
fn concurrent_modes(history: &[String]) -> BTreeSet<(&str, Vec<&str>)> {
    let last: BTreeMap<_, _> = history.iter().zip(0..).collect();
    let (mut acting, mut found) = (BTreeSet::<&String>::new(), BTreeSet::new());
    for (line, number) in history.iter().zip(0..) {
        acting.insert(line);
        let key = line.rsplit(' ').next().unwrap();
        let on_key = acting.iter().filter(|other| other.ends_with(key));
        let mut modes: Vec<_> = on_key.map(|other| other.split(' ').nth(1).unwrap()).collect();
        modes.sort_unstable();
        found.insert((key, modes));
        acting.retain(|other| last[other] > number);
    }
    found
}

fn is_allowed((key, modes): &(&str, Vec<&str>)) -> bool {
    modes.len() <= if *key == "two" { 2 } else { 1 } || modes.iter().all(|mode| *mode == "shared")
}

#[test]
fn checker_fails_each_kind_of_overlap() {
    let passes = |history: &str| {
        concurrent_modes(&history.split(", ").map(String::from).collect::<Vec<_>>())
            .iter()
            .all(is_allowed)
    };
    assert!(passes(
        "a shared one, b shared one, c slot two, d lasting two, a shared one, c slot two, e lasting one"
    ));
    assert!(!passes("a shared one, b exclusive one, a shared one"));
    assert!(!passes("a lasting one, b shared one, a lasting one"));
    assert!(!passes("a slot two, b lasting two, c slot two, a slot two, b lasting two"));
}

fn contend(sandbox: &Sandbox, route: &Route, number: usize, seed: u64, over: &AtomicBool) {
    let mut random = fastrand::Rng::with_seed(seed * 100 + number as u64);
    for count in (0..).take_while(|_| !over.load(Relaxed)) {
        let (ask, held) = KINDS[random.usize(..KINDS.len())];
        let (perkey, act) =
            (format!("perkey {ask} -q --ttl 6 -w 20"), format!("sh act {number}-{count} {held}"));
        if ask.starts_with("run") {
            let mut run = sandbox.start(&route.line(&format!("{perkey} -- {act}")));
            if random.u8(..10) == 0 {
                sleep(Duration::from_millis(random.u64(..200)));
                run.process.signal(Signal::KILL);
            }
            let code = run.process.wait().code();
            assert!(
                matches!(code, None | Some(0 | 69 | 74 | 75 | 76)),
                "{code:?}: {}",
                run.stderr()
            );
            continue;
        }
        let ended = sandbox.run(&route.line(&format!("{perkey} --owner {number}")));
        assert!(matches!(ended.code, 0 | 69 | 75 | 76), "{ended:?}");
        if ended.code == 0 {
            sandbox.run(&act).is(0, "");
        }
        // Also after a failure, which leaves it open whether the claim was granted.
        let release =
            format!("perkey release -q {} --owner {number}", ask.rsplit(' ').next().unwrap());
        wait_until("the release", || sandbox.run(&route.line(&release)).code == 0);
    }
}

fn run(routes: &[Route; CONTENDERS], mut restart_server: impl FnMut()) {
    let (sandbox, over, seed) = (&Sandbox::new(), &AtomicBool::new(false), setting("SEED", 1));
    std::fs::write(sandbox.path("act"), ACT).unwrap();
    let mut random = fastrand::Rng::with_seed(seed);
    std::thread::scope(|threads| {
        let _ends_the_threads = SetOnDrop(over);
        for (number, route) in routes.iter().enumerate() {
            threads.spawn(move || contend(sandbox, route, number, seed, over));
        }
        for fault in 0..setting("FAULTS", 6) {
            let one = &routes[random.usize(..CONTENDERS)];
            let revoke = |key| drop(sandbox.run(&one.line(&format!("perkey revoke -w 0 {key}"))));
            match fault % 6 {
                0 => routes.iter().for_each(|route| route.apply(Proxy::lose_replies)),
                1 => one.apply(Proxy::drop_traffic),
                2 => revoke("one"),
                3 => restart_server(),
                4 => one.apply(Proxy::refuse),
                _ => revoke("two"),
            }
            // The fault that silences one link outlasts the TTL.
            let has_link = !one.address.starts_with("./");
            sleep(Duration::from_millis(if fault % 6 == 1 && has_link {
                7000
            } else {
                random.u64(50..500)
            }));
            routes.iter().for_each(|route| route.apply(Proxy::heal));
            let before = sandbox.lines("history").len();
            wait_until("progress after the heal", || sandbox.lines("history").len() > before + 24);
        }
        let wanted = [
            ("one", vec!["exclusive"]),
            ("one", vec!["lasting"]),
            ("one", vec!["shared"; 2]),
            ("two", vec!["lasting", "slot"]),
        ];
        for modes in wanted {
            wait_until(&format!("{modes:?}"), || {
                concurrent_modes(&sandbox.lines("history")).contains(&modes)
            });
        }
    });
    let history = sandbox.lines("history");
    let overlaps: Vec<_> =
        concurrent_modes(&history).into_iter().filter(|it| !is_allowed(it)).collect();
    assert!(overlaps.is_empty(), "seed {seed}: {overlaps:?} in {history:#?}");
}

#[test]
fn folder_keeps_the_kinds_apart() {
    run(&std::array::from_fn(|_| Route::new("./store".into(), vec![])), || ());
}

#[test]
#[ignore = "needs etcd"]
fn etcd_keeps_the_kinds_apart() {
    let mut etcd = Etcd::start();
    run(&Server::Etcd(&etcd).routes(), || etcd.restart());
}

#[test]
#[ignore = "needs kube-apiserver"]
fn kubernetes_keeps_the_kinds_apart() {
    let mut api = ApiServer::start();
    run(&Server::Kubernetes(&api).routes(), || api.restart());
}

#[test]
#[ignore = "needs redis-server"]
fn redis_keeps_the_kinds_apart() {
    let mut redis = perkey_testing::Redis::start();
    run(&Server::Redis(&redis).routes(), || redis.restart());
}

#[test]
#[ignore = "needs postgres"]
fn postgres_keeps_the_kinds_apart() {
    let mut postgres = perkey_testing::Postgres::start();
    run(&Server::Postgres(&[postgres.address()]).routes(), || postgres.restart());
}
