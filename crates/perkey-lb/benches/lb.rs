//! Requests, bytes and time to ready, for 50 Nodes and Services of two ports. Needs the servers of `scripts/tools`.

#![allow(clippy::unwrap_used)]
#![allow(dead_code, reason = "the tests use the rest of their modules")]

#[path = "../tests/lb/bed.rs"]
mod bed;
#[path = "../tests/lb/replica.rs"]
mod replica;
#[path = "../tests/lb/upstream.rs"]
mod upstream;

use std::time::{Duration, Instant};

use cloudscale_sim::Config;
use perkey_testing::wait_until;
use serde_json::{Value, json};

use bed::{Bed, ingress};

const NODES: u8 = 50;
const CHANGING: Duration = Duration::from_secs(5);
const WRITE: Duration = Duration::from_millis(20);

fn create(bed: &Bed, name: &str, annotations: &[(&str, &str)]) -> Value {
    bed.create_with(
        name,
        annotations,
        json!({ "ports": [{ "name": "http", "port": 80 }, { "name": "https", "port": 443 }] }),
    )
}

/// Reads and writes of one sync with nothing to do.
fn idle_sync(floating_ips: &str) -> (usize, usize) {
    let bed = Bed::with(Config::default(), NODES);
    bed.cloud.add_floating_ip("192.0.2.1/32", None);
    let balancer =
        bed.serve_as_upstream(&create(&bed, "web", &[("floating-ips", floating_ips)]), NODES);
    bed.cloud.call("PATCH", "floating-ips/192.0.2.1", json!({ "load_balancer": balancer }));
    let leader = bed.run(&[]);
    wait_until("the start-up", || leader.syncs("done") == 1 && leader.metric("sweeps_total") == 1);
    let before = bed.cloud.requests().len();
    bed.poke(&leader, "web", "done");
    (
        bed.cloud.requests()[before..].iter().filter(|request| !request.is_write()).count(),
        bed.writes().len(),
    )
}

/// From before the Service is created until its status shows an address, and what the cloud's delays require.
fn time_to_ready() -> (Duration, Duration) {
    let bed =
        Bed::with(Config { changing: CHANGING, write_delay: WRITE, ..Config::default() }, NODES);
    let leader = bed.run(&[]);
    wait_until("the start-up", || leader.metric("sweeps_total") == 1);
    let started = Instant::now();
    create(&bed, "web", &[]);
    wait_until("the status", || !ingress(&bed.service("web")).is_empty());
    let took = started.elapsed();
    // The balancer, and for each port a pool, a listener, a monitor and the members. Writes to one balancer queue.
    let writes = 1 + 2 * (3 + u32::from(NODES));
    assert_eq!(bed.writes().len(), writes as usize);
    (took, CHANGING + WRITE * writes)
}

/// Requests and reply bytes until every Service has been synced.
fn start_up(services: u64) -> (usize, usize) {
    let bed = Bed::with(Config::default(), NODES);
    (0..services)
        .for_each(|n| drop(bed.serve_as_upstream(&create(&bed, &format!("web-{n}"), &[]), NODES)));
    let leader = bed.run(&[]);
    wait_until("the start-up", || {
        leader.syncs("done") == services && leader.metric("sweeps_total") == 1
    });
    assert_eq!(bed.writes().len(), 0);
    let requests = bed.cloud.requests();
    (requests.len(), requests.iter().map(|request| request.reply_bytes).sum())
}

fn row(what: &str, figure: String, target: &str, is_met: bool) {
    println!("| {what} | {figure} | {target} | {} |", if is_met { "met" } else { "MISSED" });
}

fn main() {
    println!("| Measure | Result | Target | |\n|---|---|---|---|");
    for (what, floating_ips) in [("", "[]"), (", with a floating IP", r#"["192.0.2.1/32"]"#)] {
        let (reads, writes) = idle_sync(floating_ips);
        let figure = format!("{reads} reads, {writes} writes");
        row(
            &format!("Sync with nothing to do{what}"),
            figure,
            "at most 8 reads, no write",
            reads <= 8 && writes == 0,
        );
    }

    let mut runs = [(); 3].map(|()| time_to_ready());
    runs.sort();
    let [(best, _), _, (worst, floor)] = runs;
    let over = worst.saturating_sub(floor);
    let figure = format!(
        "{best:.2?} to {worst:.2?} in 3 runs; the delays require {floor:.2?}; at worst {over:.2?} over"
    );
    row("New Service until ready", figure, "at most 2 s over", over <= Duration::from_secs(2));

    let (small, large) = (start_up(20), start_up(200));
    for (what, small, large) in [("requests", small.0, large.0), ("bytes", small.1, large.1)] {
        let ratio = large as f64 / small as f64;
        let figure = format!("{large} against {small}: {ratio:.1} times");
        row(
            &format!("Start-up, 200 Services against 20: {what}"),
            figure,
            "at most 12 times",
            ratio <= 12.0,
        );
    }
}
