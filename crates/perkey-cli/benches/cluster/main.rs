//! `perkey run` and the library on each network store, beside that server's usual lock and a bare write.
//!
//! The subjects take turns, so that all meet the same machine. `PERKEY_BIN` names another build of perkey to measure.
//! `PERKEY_BENCH_STORE` names the one store to measure.
#![allow(clippy::unwrap_used)]

mod etcd;
mod postgres;
mod redis;
#[path = "../turns/mod.rs"]
mod turns;
#[path = "../waiting/mod.rs"]
mod waiting;

use std::ffi::OsStr;
use std::process::{Command, Stdio};
use std::time::Duration;

use perkey_claim::Store;
use tokio::runtime::Runtime;

use crate::turns::medians;

const SINGLE_RUNS: usize = 200;
const WARM_CLAIMS: usize = 1000;
const CONTENDERS: u32 = 8;
const RUNS_EACH: u32 = 15;
const ROUNDS: usize = 5;

struct Bench {
    perkey: String,
    runtime: Runtime,
}

impl Bench {
    fn claim_and_release(&self, store: &Store) {
        let claim = async { store.claim("warm").acquire().await?.release().await };
        self.runtime.block_on(claim).unwrap();
    }

    fn perkey_run(&self, store: &str) -> Command {
        let mut command = Command::new(&self.perkey);
        command.args(["run", "-q", "--store", store, "k", "--", "/bin/true"]);
        command
    }

    /// `variables` choose the store.
    fn measure_waiting(&self, store: &str, variables: &[(&str, &OsStr)]) {
        let cost = waiting::cost(|| {
            let mut command = Command::new(&self.perkey);
            command.envs(variables.iter().copied());
            command
        });
        println!("| {store}: a waiting run | | {cost} | |");
    }
}

fn main() {
    let perkey = std::env::var("PERKEY_BIN").unwrap_or(env!("CARGO_BIN_EXE_perkey").into());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (bench, only) = (Bench { perkey, runtime }, std::env::var("PERKEY_BENCH_STORE").ok());
    let measure = |store: &str, measure: fn(&Bench)| {
        if only.as_ref().is_none_or(|only| only == store) {
            measure(&bench);
        }
    };
    println!("| Case | Baseline | perkey | Ratio |\n|---|---|---|---|");
    measure("etcd", etcd::measure);
    measure("postgres", postgres::measure);
    measure("redis", redis::measure);
}

fn run(command: &mut Command) {
    // Without cargo's library path, which would slow every start.
    command.env_remove("LD_LIBRARY_PATH").stdout(Stdio::null());
    assert!(command.status().unwrap().success(), "{command:?} failed");
}

/// `tools` are the peer and perkey.
fn compare_commands(store: &str, peer: &str, tools: [&(dyn Fn() + Sync); 2]) {
    let [lock, perkey] = medians(SINGLE_RUNS, tools, |tool| tool()).map(milliseconds);
    let ratio = lock / perkey;
    println!(
        "| {store}: one uncontended run | {peer} {lock:.1} ms | {perkey:.1} ms | {ratio:.2} times as fast |"
    );
    let contend = |tool: &(dyn Fn() + Sync)| {
        std::thread::scope(|threads| {
            for _ in 0..CONTENDERS {
                threads.spawn(|| (0..RUNS_EACH).for_each(|_| tool()));
            }
        });
    };
    let rate = |time: Duration| f64::from(CONTENDERS * RUNS_EACH) / time.as_secs_f64();
    let [lock, perkey] = medians(ROUNDS, tools, contend).map(rate);
    let ratio = perkey / lock;
    println!(
        "| {store}: eight contenders | {peer} {lock:.0} runs/s | {perkey:.0} runs/s | {ratio:.2} times the rate |"
    );
}

fn compare_calls(store: &str, baseline: &str, calls: [&dyn Fn(); 2]) {
    let [write, claim] = medians(WARM_CLAIMS, calls, |call| call()).map(milliseconds);
    let ratio = claim / write;
    println!(
        "| {store}: warm claim and release | {baseline} {write:.2} ms | {claim:.2} ms | {ratio:.2} times the time |"
    );
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
