//! `perkey run` on a folder beside `flock`, taking turns so that both meet the same machine.
//!
//! `PERKEY_BIN` names another build of perkey to measure, such as the static one.
#![allow(clippy::unwrap_used)]

mod turns;
mod waiting;

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::turns::medians;

const SINGLE_RUNS: usize = 1000;
const CONTENDERS: u32 = 8;
const RUNS_EACH: u32 = 50;
const ROUNDS: usize = 9;

fn main() {
    // Under the target folder, because /tmp may be in memory, where syncing is free.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let perkey = std::env::var("PERKEY_BIN").unwrap_or(env!("CARGO_BIN_EXE_perkey").into());
    let tools: [&[&str]; 2] = [
        &["/usr/bin/flock", "lock", "/bin/true"],
        &[&perkey, "run", "--store", "./store", "k", "--", "/bin/true"],
    ];
    let run = |tool: &[&str]| run(folder.path(), tool);

    println!("| Case | flock | perkey | Ratio |\n|---|--:|--:|--:|");
    let recorded: &[&str] =
        &[&perkey, "run", "--store", "./store", "--record", "r", "--", "/bin/true"];
    let [flock, plain, recorded] = medians(SINGLE_RUNS, [tools[0], tools[1], recorded], run)
        .map(|time| time.as_secs_f64() * 1e3);
    let ratio = plain / flock;
    println!("| One uncontended run | {flock:.2} ms | {plain:.2} ms | {ratio:.2} |");
    let (ratio, extra) = (recorded / flock, recorded - plain);
    println!(
        "| One recorded run | {flock:.2} ms | {recorded:.2} ms, {extra:.2} more than a plain one | {ratio:.2} |"
    );

    let contend = |tool: &[&str]| {
        std::thread::scope(|threads| {
            for _ in 0..CONTENDERS {
                threads.spawn(|| (0..RUNS_EACH).for_each(|_| run(tool)));
            }
        });
    };
    let rate = |time: Duration| f64::from(CONTENDERS * RUNS_EACH) / time.as_secs_f64();
    let [flock, plain] = medians(ROUNDS, tools, contend).map(rate);
    let ratio = plain / flock;
    println!("| Eight contenders | {flock:.0} runs/s | {plain:.0} runs/s | {ratio:.2} |");

    let file = std::fs::File::create(folder.path().join("probe")).unwrap();
    let sync = |()| file.write_all_at(b"x", 0).and_then(|()| file.sync_data()).unwrap();
    let [sync] = medians(SINGLE_RUNS, [()], sync);
    println!("\nOne write and sync on this disk, which perkey pays and flock does not: {sync:.2?}");

    let waiting = waiting::cost(|| {
        let mut command = Command::new(&perkey);
        command.env("PERKEY_STORE", folder.path().join("store"));
        command
    });
    println!("A waiting run: {waiting}");
}

fn run(folder: &Path, tool: &[&str]) {
    let mut command = Command::new(tool[0]);
    // Without cargo's library path, which would slow every start.
    command
        .args(&tool[1..])
        .current_dir(folder)
        .env_remove("LD_LIBRARY_PATH")
        .stderr(Stdio::null());
    assert!(command.status().unwrap().success(), "{tool:?} failed");
}
