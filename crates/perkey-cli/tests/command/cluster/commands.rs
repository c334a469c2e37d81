//! What the command does on every network store.

use std::time::Duration;

use perkey_testing::{ApiServer, Proxy, Signal};

use super::server::{DEBIAN_POSTGRES, ETCD, PGBOUNCER, POSTGRES, REDIS, Server, VALKEY};
use crate::sandbox::{Sandbox, signal, takes_less_than};

/// Makes a module `$name` that runs every case on `$server`.
macro_rules! cases_on {
    ($name:ident, $needs:literal, $server:expr) => {
        cases_on!(@each $name, $needs, $server;
            once_flags_skip_until_the_record_is_forgotten
            holders_are_listed_checked_and_revoked
            waiter_that_gives_up_leaves_nothing_behind
            lost_claim_gets_term_then_kill_before_the_successor_starts
            wall_clock_an_hour_off_neither_steals_nor_blocks
            store_that_is_down_is_named_within_ten_seconds
        );
    };
    (@each $name:ident, $needs:literal, $server:expr; $($case:ident)*) => {
        mod $name {
            use super::*;
            $(
                #[test]
                #[ignore = $needs]
                fn $case() {
                    super::$case($server);
                }
            )*
        }
    };
}

cases_on!(etcd, "needs etcd", Server::Etcd(&ETCD));
cases_on!(kubernetes, "needs kube-apiserver", Server::Kubernetes(ApiServer::shared()));
cases_on!(postgres, "needs postgres", Server::Postgres(&[POSTGRES.address()]));
cases_on!(debian_postgres, "needs postgres", Server::Postgres(&[DEBIAN_POSTGRES.address()]));
cases_on!(pgbouncer, "needs pgbouncer", Server::Postgres(&[PGBOUNCER.address()]));
cases_on!(redis, "needs redis-server", Server::Redis(&REDIS));
cases_on!(valkey, "needs valkey-server", Server::Redis(&VALKEY));

/// For cases that spend their time waiting for a deadline.
fn side_by_side<T: Send>(cases: impl IntoIterator<Item = T>, case: impl Fn(T) + Sync) {
    std::thread::scope(|threads| {
        for each in cases {
            threads.spawn(|| case(each));
        }
    });
}

fn once_flags_skip_until_the_record_is_forgotten(server: Server<'_>) {
    let (sandbox, [route]) = (Sandbox::new(), server.routes());
    for (key, flag) in [("a", "--once"), ("b", "--once-for v1"), ("c", "--once-per 87600h")] {
        let line = route.line(&format!("perkey run -q {flag} {key} -- $RUN 'echo >>{key}'"));
        sandbox.run(&route.line(&format!("perkey run {flag} {key} -- false"))).is(1, "");
        for ended in sandbox.run_many(5, &line) {
            ended.is(0, "");
        }
        assert_eq!(sandbox.lines(key).len(), 1);
        sandbox.run(&route.line(&format!("perkey forget {key}"))).is(0, "");
        sandbox.run(&line).is(0, "");
        assert_eq!(sandbox.lines(key).len(), 2);
    }
}

fn holders_are_listed_checked_and_revoked(server: Server<'_>) {
    let (sandbox, [route]) = (Sandbox::new(), server.routes());
    let run = |line: &str| sandbox.run(&route.line(line));
    let hold = route.line("perkey run --slots 2 k -- $RUN 'echo $PERKEY_TOKEN >>tokens; hold'");
    let holders = [sandbox.start_ready(&hold), sandbox.start_ready(&hold)];
    run("perkey run -n --slots 2 k -- true").is(75, "giving up");
    run("perkey run k -- true").is(2, "2 slot");
    for token in sandbox.lines("tokens") {
        assert!(run("perkey status k").stdout.contains(&token));
        run(&format!("perkey check k {token}")).is(0, "");
    }
    run("perkey revoke k").is(0, "let go");
    for (holder, token) in holders.into_iter().zip(sandbox.lines("tokens")) {
        holder.wait().is(76, "revoked");
        run(&format!("perkey check k {token}")).is(1, "");
    }
    run("perkey run k -- perkey run k -- true").is(2, "ancestor");
    run("perkey ls").is(0, "no keys");
}

fn waiter_that_gives_up_leaves_nothing_behind(server: Server<'_>) {
    let (sandbox, [route]) = (Sandbox::new(), server.routes());
    let holder = sandbox.start_ready(&route.line("perkey run --ttl 1h k -- $RUN hold"));
    sandbox.run(&route.line("perkey run --ttl 1h -w 0.2 k -- true")).is(75, "giving up");
    let waiter = sandbox.start(&route.line("perkey run --ttl 1h k -- true"));
    let mut waiter = waiter.until_it_says("waiting for");
    waiter.process.signal(Signal::TERM);
    assert_eq!(waiter.wait().code, 143);
    sandbox.touch("go");
    holder.wait().is(0, "");
    sandbox.run(&route.line("perkey ls")).is(0, "no keys");
}

fn lost_claim_gets_term_then_kill_before_the_successor_starts(server: Server<'_>) {
    side_by_side(["nobody", "wrapper", "keeper"], |stopped| {
        let (sandbox, [cut_off, other]) = (Sandbox::new(), server.routes());
        let script = "trap \"echo term >>log\" TERM; : >ready; \
                      while [ -d $HOME ]; do echo alive >>log; sleep 0.02; done";
        let line = format!("perkey run --once --ttl 9 k -- $RUN '{script}'");
        let holder = sandbox.start_ready(&cut_off.line(&line));
        let line = "perkey run --once k -- $RUN 'echo successor >>log; hold'";
        let successor = sandbox.start(&other.line(line)).until_it_says("waiting for");
        match stopped {
            "wrapper" => signal(holder.process.id(), Signal::STOP),
            "keeper" => signal(holder.keeper(), Signal::STOP),
            _ => {}
        }
        cut_off.apply(Proxy::drop_traffic);

        perkey_testing::wait_until("the successor", || {
            sandbox.lines("log").contains(&"successor".into())
        });
        cut_off.apply(Proxy::heal);
        signal(holder.process.id(), Signal::CONT);
        holder.wait().is(76, "in time");
        sandbox.touch("go");
        successor.wait().is(0, "waiting for");
        let mut log = sandbox.lines("log");
        log.dedup();
        assert_eq!(log, ["alive", "term", "alive", "successor"], "with {stopped} stopped");
    });
}

fn wall_clock_an_hour_off_neither_steals_nor_blocks(server: Server<'_>) {
    side_by_side([(0, 1), (0, -1), (1, 0), (-1, 0)], |(holders_hours, contenders_hours)| {
        let (sandbox, [first, second]) = (Sandbox::new(), server.routes());
        let perkey =
            |hours: i64| format!("faketime --exclude-monotonic -f {hours:+}h perkey run --ttl 9");
        let holder =
            sandbox.start_ready(&first.line(&format!("{} k -- $RUN hold", perkey(holders_hours))));
        let listing = sandbox.run(&second.line("perkey ls --json")).stdout;
        let listing: serde_json::Value = serde_json::from_str(&listing).unwrap();
        let since: jiff::Timestamp =
            listing["keys"][0]["holders"][0]["since"].as_str().unwrap().parse().unwrap();
        let skew = since.duration_since(jiff::Timestamp::now()).as_secs();
        assert!((skew - holders_hours * 3600).abs() < 600, "libfaketime had no effect");

        let contend = |wait| {
            sandbox.run(&second.line(&format!("{} {wait} k -- true", perkey(contenders_hours))))
        };
        contend("-n").is(75, "giving up");
        // Longer than the TTL.
        contend("-w 10").is(75, "giving up");
        first.apply(Proxy::refuse);
        assert_eq!(contend("-w 60").code, 0);
        holder.wait().is(76, "in time");
    });
}

fn store_that_is_down_is_named_within_ten_seconds(server: Server<'_>) {
    let faults: [fn(&Proxy); 2] = [Proxy::refuse, Proxy::drop_traffic];
    let lines = ["perkey run k -- touch ran", "perkey run --once k -- touch ran", "perkey ls"];
    side_by_side(
        faults.into_iter().flat_map(|fault| lines.map(|line| (fault, line))),
        |(fault, line)| {
            let (sandbox, [route]) = (Sandbox::new(), server.routes());
            route.apply(fault);
            takes_less_than(Duration::from_secs(10), || {
                sandbox.run(&route.line(line)).is(69, &route.endpoint());
            });
            assert!(!sandbox.has("ran"));
        },
    );
}
