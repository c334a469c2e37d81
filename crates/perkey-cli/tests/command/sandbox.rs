//! A folder to run `perkey` in, with a store of its own.

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use perkey_testing::{Process, Scratch, Signal, wait_for, wait_until};
use rustix::process::{Pid, kill_process};

pub(crate) const PERKEY: &str = env!("CARGO_BIN_EXE_perkey");

/// Shell functions for the tests' scripts. `hold` says `ready` and stays until there is a file `go`, or until the
/// sandbox is gone. Each `sleep` is a process, so a long wait looks less often.
const FUNCTIONS: &str = r#"
await() {
  local looks=0
  until [ -e "$1" ]; do
    [ -d "$HOME" ] || exit 99
    if ((looks++ < 10)); then sleep 0.01; else sleep 0.1; fi
  done
}
hold() { : >ready; await go; }
"#;

pub(crate) struct Sandbox {
    scratch: Scratch,
    logs: AtomicU32,
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) code: i32,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Ended {
    /// Checks the exit code and a part of stderr. An empty part means that stderr is empty.
    #[track_caller]
    pub(crate) fn is(&self, code: i32, says: &str) -> &Self {
        let said =
            if says.is_empty() { self.stderr.is_empty() } else { self.stderr.contains(says) };
        assert!(self.code == code && said, "expected {code} and {says:?}: {self:#?}");
        self
    }
}

pub(crate) struct Started {
    pub(crate) process: Process,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Started {
    pub(crate) fn wait(mut self) -> Ended {
        let status = self.process.wait();
        let code = status.code().unwrap_or_else(|| panic!("{status}: {}", self.stderr()));
        Ended { code, stdout: fs::read_to_string(&self.stdout).unwrap(), stderr: self.stderr() }
    }

    pub(crate) fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }

    pub(crate) fn until_it_says(self, part: &str) -> Self {
        wait_until(part, || self.stderr().contains(part));
        self
    }

    pub(crate) fn keeper(&self) -> u32 {
        wait_for("the keeper", || children(self.process.id()).pop())
    }

    /// The keeper leaves the caller's group just after it has started the command.
    pub(crate) fn until_the_keeper_has_left(self) -> Self {
        let keeper = self.keeper().cast_signed();
        let process = procfs::process::Process::new(keeper).unwrap();
        wait_until("the keeper's session", || process.stat().unwrap().session == keeper);
        self
    }
}

impl Sandbox {
    pub(crate) fn new() -> Self {
        let scratch = Scratch::new();
        fs::create_dir(scratch.join("bin")).unwrap();
        std::os::unix::fs::symlink(PERKEY, scratch.join("bin/perkey")).unwrap();
        scratch.write("functions", FUNCTIONS);
        Self { scratch, logs: AtomicU32::new(0) }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.scratch.join(name)
    }

    /// A shell that becomes `line`, in which `$RUN` is `sh -c` with the functions loaded.
    pub(crate) fn command(&self, line: &str) -> Command {
        let path = format!("{}:{}", self.path("bin").display(), std::env::var("PATH").unwrap());
        // To search a changed `PATH`, std would fork this whole process.
        let mut command = Command::new("/usr/bin/env");
        // The test runner may have been started with signals ignored.
        command.args(["--default-signal", "sh", "-c", &format!("ulimit -c 0; exec {line}")]);
        command.current_dir(self.scratch.path()).env_clear().env("PATH", path);
        command.env("HOME", self.scratch.path()).env("PERKEY_STORE", self.path("store"));
        command.env("RUN", "bash --norc -c").env("BASH_ENV", self.path("functions"));
        command
    }

    pub(crate) fn start(&self, line: &str) -> Started {
        self.start_command(self.command(line))
    }

    pub(crate) fn start_command(&self, mut command: Command) -> Started {
        let number = self.logs.fetch_add(1, Ordering::Relaxed);
        let [stdout, stderr] = ["out", "err"].map(|kind| self.path(&format!("{number}.{kind}")));
        command.stdin(Stdio::null()).stdout(fs::File::create(&stdout).unwrap());
        command.stderr(fs::File::create(&stderr).unwrap());
        Started { process: Process::spawn_unlogged(&mut command), stdout, stderr }
    }

    pub(crate) fn run(&self, line: &str) -> Ended {
        self.start(line).wait()
    }

    /// Starts `line` and returns once its command has said `ready`.
    pub(crate) fn start_ready(&self, line: &str) -> Started {
        self.remove("ready");
        let started = self.start(line);
        self.await_file("ready");
        started
    }

    /// Runs `count` copies of `line` side by side.
    pub(crate) fn run_many(&self, count: usize, line: &str) -> Vec<Ended> {
        let started: Vec<_> = (0..count).map(|_| self.start(line)).collect();
        started.into_iter().map(Started::wait).collect()
    }

    pub(crate) fn touch(&self, name: &str) {
        self.scratch.write(name, "");
    }

    pub(crate) fn remove(&self, name: &str) {
        fs::remove_file(self.path(name)).ok();
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    pub(crate) fn await_file(&self, name: &str) {
        wait_until(name, || self.has(name));
    }

    /// Empty if there is no such file.
    pub(crate) fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(String::from).collect()
    }

    /// The process id that a script wrote to `name`.
    pub(crate) fn pid(&self, name: &str) -> u32 {
        wait_for(name, || self.lines(name).first()?.parse().ok())
    }

    pub(crate) fn files(&self, folder: &str) -> Vec<PathBuf> {
        fs::read_dir(self.path(folder)).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    pub(crate) fn is_held(&self, key: &str) -> bool {
        match self.run(&format!("perkey run -n {key} -- true")) {
            Ended { code: 0, .. } => false,
            busy => busy.is(75, "giving up").code == 75,
        }
    }
}

/// Requires `attempt` to take less than `limit`. A busy machine can make any one attempt slow, so it may be repeated.
#[track_caller]
pub(crate) fn takes_less_than(limit: Duration, mut attempt: impl FnMut()) {
    let mut times = vec![];
    for _ in 0..5 {
        let started = Instant::now();
        attempt();
        match started.elapsed() {
            time if time < limit => return,
            time => times.push(time),
        }
    }
    panic!("no attempt took less than {limit:?}: {times:?}");
}

/// A process's state letter, or `None` if it has ended.
pub(crate) fn state(pid: u32) -> Option<char> {
    let stat = procfs::process::Process::new(pid.cast_signed()).and_then(|p| p.stat()).ok()?;
    Some(stat.state).filter(|state| *state != 'Z')
}

pub(crate) fn children(parent: u32) -> Vec<u32> {
    let list = fs::read_to_string(format!("/proc/{parent}/task/{parent}/children"));
    list.unwrap_or_default().split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}
