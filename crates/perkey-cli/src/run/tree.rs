//! The descendants of this process: reaping them, finding them and stopping them.
//!
//! Whether any are left is the kernel's word (a subreaper with no children has no descendants). `/proc` is read only to
//! find whom to signal, so a process that slips through one scan is caught by the next.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::time::{Duration, Instant};

use procfs::process::{Process, Stat};
use rustix::io::Errno;
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use crate::{exit, text, voice};

const FIRST_KILL_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_KILL_PAUSE: Duration = Duration::from_secs(1);

/// How a process ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Status {
    Exited(u8),
    Killed(i32),
}

impl Status {
    pub(super) fn code(self) -> u8 {
        match self {
            Self::Exited(code) => code,
            Self::Killed(signal) => exit::by_signal(signal),
        }
    }
}

/// A process id and its start time, which tells it from a later process with that id.
type Identity = (i32, u64);

fn identity(stat: &Stat) -> Identity {
    (stat.pid, stat.starttime)
}

pub(super) struct Tree {
    /// Children from before, as in `sidecar & exec perkey run …`. They are not ours to stop.
    strangers: HashSet<Identity>,
}

impl Tree {
    /// Makes this process the parent of every descendant that is orphaned from now on.
    pub(super) fn adopt() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let mut tree = Self { strangers: HashSet::new() };
        if has_children() {
            tree.strangers = tree.members().iter().map(identity).collect();
        }
        Ok(tree)
    }

    /// Reaps every child that has ended, and returns the status of `watched` if it was among them.
    pub(super) fn reap(&self, watched: Option<nix::unistd::Pid>) -> Option<Status> {
        let mut found = None;
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if watched.is_some_and(|watched| watched.as_raw() == pid.as_raw_pid()) {
                let exited = status.exit_status().map(|code| Status::Exited(code as u8));
                found = exited.or(status.terminating_signal().map(Status::Killed));
            }
        }
        found
    }

    pub(super) fn is_gone(&self) -> bool {
        !has_children() || (!self.strangers.is_empty() && self.members().is_empty())
    }

    /// The names of the living members, or `None` if there are none to be seen.
    pub(super) fn names(&self) -> Option<String> {
        names(self.members().iter())
    }

    /// Parents come before their children. The ids are those of the namespace that `/proc` belongs to.
    fn members(&self) -> Vec<Stat> {
        let (Ok(me), Ok(all)) = (Process::myself(), procfs::process::all_processes()) else {
            return vec![];
        };
        let mut children = HashMap::<i32, Vec<Stat>>::new();
        for stat in all.filter_map(|process| process.ok()?.stat().ok()) {
            if !self.strangers.contains(&identity(&stat)) {
                children.entry(stat.ppid).or_default().push(stat);
            }
        }
        let mut members = children.remove(&me.pid).unwrap_or_default();
        let mut visited = 0;
        while let Some(parent) = members.get(visited).map(|member| member.pid) {
            members.extend(children.remove(&parent).unwrap_or_default());
            visited += 1;
        }
        members
    }

    /// Sends TERM, and CONT so that a stopped process can act on it.
    pub(super) fn terminate(&self, child: Option<nix::unistd::Pid>) {
        self.signal(&[Signal::TERM, Signal::CONT], child);
    }

    /// Returns the members that we may not signal. `child` is signalled if `/proc` shows nothing.
    fn signal(&self, signals: &[Signal], child: Option<nix::unistd::Pid>) -> Vec<Stat> {
        let mut members = self.members();
        if let Some(child) = child.and_then(|pid| Pid::from_raw(pid.as_raw()))
            && members.is_empty()
        {
            for signal in signals {
                process::kill_process(child, *signal).ok();
            }
        }
        members.retain(|member| send(member, signals) == Err(Errno::PERM));
        members
    }
}

fn has_children() -> bool {
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    !matches!(process::waitid(WaitId::All, look), Err(Errno::CHILD))
}

/// Signals through the process's `/proc` folder, which cannot come to mean another process as its id can.
fn send(member: &Stat, signals: &[Signal]) -> Result<(), Errno> {
    let folder = File::open(format!("/proc/{}", member.pid)).map_err(|_| Errno::SRCH)?;
    let now = Process::new(member.pid).and_then(|process| process.stat());
    if !now.is_ok_and(|now| identity(&now) == identity(member)) {
        return Err(Errno::SRCH);
    }
    let ids_are_ours =
        || Process::myself().is_ok_and(|me| me.pid == process::getpid().as_raw_pid());
    signals.iter().try_for_each(|signal| match process::pidfd_send_signal(&folder, *signal) {
        // An old kernel or a sandbox may not have the call.
        Err(errno) if errno != Errno::SRCH && ids_are_ours() => {
            process::kill_process(Pid::from_raw(member.pid).ok_or(Errno::SRCH)?, *signal)
        }
        result => result,
    })
}

fn names<'a>(members: impl Iterator<Item = &'a Stat>) -> Option<String> {
    let living = members.filter(|member| member.state != 'Z' || member.num_threads > 1);
    let names: Vec<_> =
        living.map(|member| format!("{} (pid {})", member.comm, member.pid)).collect();
    (!names.is_empty()).then(|| text::some_of(names.into_iter()))
}

/// The time after TERM: KILL when the grace is over, and again until the tree is gone.
pub(super) struct Killer {
    next: Instant,
    /// Zero until the first KILL.
    pause: Duration,
    has_reported: bool,
}

impl Killer {
    pub(super) fn after(grace: Duration) -> Self {
        Self { next: Instant::now() + grace, pause: Duration::ZERO, has_reported: false }
    }

    /// Brings the first KILL forward to at most `limit` from now.
    pub(super) fn hurry(&mut self, limit: Duration) {
        if self.pause.is_zero() {
            self.next = self.next.min(Instant::now() + limit);
        }
    }

    pub(super) fn due_in(&self) -> Duration {
        self.next.saturating_duration_since(Instant::now())
    }

    pub(super) fn kill_if_due(&mut self, tree: &Tree, child: Option<nix::unistd::Pid>) {
        if !self.due_in().is_zero() {
            return;
        }
        let refused = names(tree.signal(&[Signal::KILL], child).iter());
        self.pause = (self.pause * 2).clamp(FIRST_KILL_PAUSE, LONGEST_KILL_PAUSE);
        self.next = Instant::now() + self.pause;
        if self.has_reported {
            return;
        }
        if let Some(names) = refused {
            voice::say(format_args!(
                "not permitted to stop {names}; keeping the claim until that has ended"
            ));
            self.has_reported = true;
        } else if self.pause == LONGEST_KILL_PAUSE {
            let names = tree.names().unwrap_or("a process that /proc does not show".into());
            voice::say(format_args!("KILL has not ended {names}; keeping the claim until it does"));
            self.has_reported = true;
        }
    }
}
