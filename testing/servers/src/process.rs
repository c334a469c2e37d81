//! A process that does not outlive the test.
//!
//! Each runs in a process group led by a watchdog: a shell that reads a pipe from the test process and kills its
//! group when the pipe closes. A parent-death signal would not do, as it fires when the spawning *thread* ends.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{PATIENCE, wait_for};

/// Starts a shell that runs `script`, with `argument` as `$1`, once this process has ended.
pub(crate) fn watchdog(script: &str, argument: &Path) -> Child {
    Command::new("sh")
        .args(["-c", &format!("trap '' HUP INT TERM; read -r _; {script}"), "perkey-test-watchdog"])
        .arg(argument)
        .current_dir("/")
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
        .expect("start sh")
}

/// A running program. It and the rest of its process group are killed on drop or when the test process ends.
///
/// If it is dropped by a failing test, the end of its log is printed.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    watchdog: Child,
    log: Option<PathBuf>,
}

impl Process {
    /// Starts `command` with its stdout and stderr appended to the file `log`.
    pub fn spawn(command: &mut Command, log: impl Into<PathBuf>) -> Self {
        let log = log.into();
        let open = || File::options().create(true).append(true).open(&log).expect("open the log");
        let mut process =
            Self::spawn_unlogged(command.stdin(Stdio::null()).stdout(open()).stderr(open()));
        process.log = Some(log);
        process
    }

    /// Starts `command` with the standard streams that it was given.
    pub fn spawn_unlogged(command: &mut Command) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let mut watchdog = watchdog("kill -s KILL 0", Path::new(&name));
        match command.process_group(watchdog.id() as i32).spawn() {
            Ok(child) => Self { name, child, watchdog, log: None },
            Err(error) => {
                let _ = watchdog.wait();
                panic!(
                    "cannot start {name}: {error}. Servers are installed by `PATH=$(scripts/tools)`"
                );
            }
        }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends `signal` to the process alone, unless it has ended.
    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            let _ = kill_process(Pid::from_child(&self.child), signal);
        }
    }

    /// How the process ended, if it has.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("poll a child")
    }

    /// Waits for the process to end.
    pub fn wait(&mut self) -> ExitStatus {
        wait_for(&format!("{} to exit", self.name), || self.exit_status())
    }

    /// Sends TERM and waits for the process to end.
    pub fn terminate(&mut self) -> ExitStatus {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// Kills the whole group and waits for the process to end.
    pub fn kill(&mut self) {
        // The watchdog is reaped only on drop, so the group's id cannot have passed to anyone else.
        let _ = kill_process_group(Pid::from_child(&self.watchdog), Signal::KILL);
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Waits until `ready` holds. Panics at once if the process ends first.
    pub fn wait_ready(&mut self, mut ready: impl FnMut() -> bool) {
        let started = Instant::now();
        while !ready() {
            if let Some(status) = self.exit_status() {
                panic!("{} ended before it was ready: {status}", self.name);
            }
            assert!(started.elapsed() < 2 * PATIENCE, "{} did not become ready", self.name);
            std::thread::sleep(
                (started.elapsed() / 20)
                    .clamp(Duration::from_millis(5), Duration::from_millis(200)),
            );
        }
    }

    /// All that the process has written to its log.
    pub fn log(&self) -> String {
        let bytes = self.log.as_ref().and_then(|log| std::fs::read(log).ok()).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        let _ = self.watchdog.wait();
        if std::thread::panicking() && self.log.is_some() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "--- end of the log of {} ---\n{}",
                self.name,
                lines[lines.len().saturating_sub(30)..].join("\n")
            );
        }
    }
}
