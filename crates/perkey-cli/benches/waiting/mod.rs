//! What a run costs while it waits for a key.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use procfs::process::Process;

/// Long enough for a waiter to have stopped polling after its arrival.
const SETTLE: Duration = Duration::from_secs(1);
/// Two renewals at the default TTL.
const PERIOD: Duration = Duration::from_secs(10);

/// Describes the two processes of a waiter. `perkey` makes a command that has its store set.
pub(crate) fn cost(perkey: impl Fn() -> Command) -> String {
    let start = |words: &[&str]| {
        let mut command = perkey();
        command.args(["run", "awaited", "--"]).args(words).env_remove("LD_LIBRARY_PATH");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut holder = start(&["sh", "-c", "echo held; exec cat"]);
    BufReader::new(holder.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    let (mut waiter, mut message) = (start(&["/bin/true"]), String::new());
    BufReader::new(waiter.stderr.as_mut().unwrap()).read_line(&mut message).unwrap();
    assert!(message.contains("waiting for"), "{message}");

    let wrapper = Process::new(waiter.id().cast_signed()).unwrap();
    let keeper = wrapper.task_main_thread().unwrap().children().unwrap()[0];
    let processes = [wrapper, Process::new(keeper.cast_signed()).unwrap()];
    let cpu_time = || {
        let threads = processes.iter().flat_map(|process| process.tasks().unwrap().flatten());
        Duration::from_nanos(threads.map(|it| it.schedstat().unwrap().sum_exec_runtime).sum())
    };
    std::thread::sleep(SETTLE);
    let before = cpu_time();
    std::thread::sleep(PERIOD);
    let percent = 100.0 * cpu_time().saturating_sub(before).div_duration_f64(PERIOD);

    let sum = |field: &str| {
        let bytes = processes.iter().map(|process| {
            process.smaps_rollup().unwrap().memory_map_rollup.0[0].extension.map[field]
        });
        bytes.sum::<u64>() as f64 / 1e6
    };
    let (own, resident) = (sum("Pss_Anon"), sum("Rss"));
    // Its input closes, so the holder ends.
    assert!(holder.wait().unwrap().success() && waiter.wait().unwrap().success());
    format!("{percent:.3}% of a core; {own:.1} MB of its own, {resident:.1} MB resident")
}
