use std::collections::HashSet;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use procfs::FromRead;
use procfs::process::{Process, Stat};
use serde::{Deserialize, Serialize};

use super::format::UnknownFields;
use super::shared_str::SharedStr;
use super::token::Token;

/// Longer host and program names are cut, so that a holder's entry has a known greatest size.
const MAX_NAME_BYTES: usize = 128;
const MAX_USER_BYTES: usize = 32;

/// A process that holds a key, waits for it, or once held it.
///
/// Its text comes from another process. [`Display`](fmt::Display) escapes it; the accessors do not.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    host: SharedStr,
    pid: u32,
    program: SharedStr,
    /// When the process started, in clock ticks since boot. Absent where `/proc` is not mounted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    started: Option<u64>,
    since: Timestamp,
    /// Absent while it waits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    token: Option<Token>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    user: Option<SharedStr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) note: Option<String>,
    /// Present if it holds or asks for a lasting claim.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) owner: Option<String>,
    /// Present if its lasting claim ends by itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) until: Option<Timestamp>,
    #[serde(flatten)]
    unknown: UnknownFields,
    // Stores keep these beside the holder, and fill them in when they report it.
    #[serde(skip)]
    pub(crate) shared: bool,
    #[serde(skip)]
    pub(crate) revoked: bool,
    /// In seconds.
    #[serde(skip)]
    pub(crate) expires_in: Option<u32>,
}

impl Holder {
    /// The calling process, named after its executable. Requests use this unless told otherwise.
    pub fn this_process() -> Self {
        let path = std::env::args_os().next().unwrap_or_default();
        let program = Path::new(&path).file_name().unwrap_or_default();
        Self {
            host: this_host(),
            pid: std::process::id(),
            program: sanitize(&program.to_string_lossy(), MAX_NAME_BYTES),
            started: start_time(),
            since: Timestamp::now(),
            user: Some(this_user()),
            ..Self::unknown()
        }
    }

    /// Another process of this machine, for a claim that is kept on its behalf. `None` if there is no such process.
    pub fn of_process(pid: u32) -> Option<Self> {
        let stat = Process::new(pid.try_into().ok()?).and_then(|process| process.stat()).ok()?;
        Some(Self { pid, started: Some(stat.starttime), ..Self::this_process() }.named(&stat.comm))
    }

    /// Stands in for a holder whose entry cannot be read.
    pub(crate) fn unknown() -> Self {
        Self {
            host: "an unknown host".into(),
            pid: 0,
            program: "an unknown program".into(),
            started: None,
            since: Timestamp::UNIX_EPOCH,
            token: None,
            user: None,
            note: None,
            owner: None,
            until: None,
            unknown: UnknownFields::default(),
            shared: false,
            revoked: false,
            expires_in: None,
        }
    }

    /// Replaces the program name that others see. It is cut to 128 bytes.
    #[must_use]
    pub fn named(mut self, program: &str) -> Self {
        self.program = sanitize(program, MAX_NAME_BYTES);
        self
    }

    /// The name of its machine or pod.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// Its process id there.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The name of its program.
    pub fn program(&self) -> &str {
        &self.program
    }

    /// When it got the claim, or began to wait, by its own clock.
    pub fn since(&self) -> SystemTime {
        self.since.into()
    }

    /// Its token, or `None` if it is waiting.
    pub fn token(&self) -> Option<Token> {
        self.token
    }

    /// The login name that its environment gave, or else its user id. Version 0.1.0 stored neither.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The text that it gave to [`Request::note`](crate::Request::note).
    pub fn note(&self) -> Option<&str> {
        self.note.as_deref()
    }

    /// The name that its claim belongs to, if that is a [lasting one](crate::LastingClaim).
    pub fn owner(&self) -> Option<&str> {
        self.owner.as_deref()
    }

    /// When its lasting claim ends by itself, if it does.
    pub fn until(&self) -> Option<SystemTime> {
        self.until.map(Into::into)
    }

    /// Whether its claim is [shared](crate::Request::shared).
    pub fn is_shared(&self) -> bool {
        self.shared
    }

    /// Whether it had been told to stop when the store was read.
    pub fn is_revoked(&self) -> bool {
        self.revoked
    }

    /// Whether both are one process, whatever it holds.
    pub fn is_same_process(&self, other: &Self) -> bool {
        (&self.host, self.pid, self.started) == (&other.host, other.pid, other.started)
    }

    /// How long a revoked holder's claim has left unless it is renewed, in a [listing](crate::Store::list) of a store
    /// whose server can tell.
    pub fn expires_in(&self) -> Option<Duration> {
        self.expires_in.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// Whether the calling process descends from it. Waiting for such a holder is usually a deadlock.
    #[doc(hidden)]
    pub fn is_ancestor(&self) -> bool {
        if self.host != this_host() {
            return false;
        }
        let me = Process::myself().and_then(|me| me.stat()).ok();
        // The holder stored its id in its own pid namespace, which need not be the one that /proc shows.
        let own_id = |pid| {
            let ids = Process::new(pid).and_then(|process| process.status()).ok()?.nspid;
            u32::try_from(ids.and_then(|ids| ids.last().copied()).unwrap_or(pid)).ok()
        };
        // The start time tells it from a process with the same id in another container.
        std::iter::successors(me, |child| Process::new(child.ppid).and_then(|p| p.stat()).ok())
            .skip(1)
            // Further ancestors are older still.
            .take_while(|stat| Some(stat.starttime) >= self.started)
            .any(|stat| Some(stat.starttime) == self.started && own_id(stat.pid) == Some(self.pid))
    }

    /// The same process, waiting from now.
    pub(crate) fn waiting(&self) -> Self {
        self.at(Timestamp::now(), None)
    }

    /// The same process, holding from now.
    pub(crate) fn holding(&self, token: Token) -> Self {
        self.at(Timestamp::now(), Some(token))
    }

    pub(crate) fn at(&self, since: Timestamp, token: Option<Token>) -> Self {
        Self { since, token, ..self.clone() }
    }

    /// Whether both are the holder of one claim. The token alone may be given out again after a restore.
    pub(crate) fn has_same_claim(&self, other: &Self) -> bool {
        (self.token, self.since) == (other.token, other.since)
    }

    /// Shares the memory of its host, program and user with equal ones in `names`, and adds those that are new.
    pub(crate) fn intern(&mut self, names: &mut HashSet<Arc<str>>) {
        for name in [&mut self.host, &mut self.program].into_iter().chain(&mut self.user) {
            name.intern(names);
        }
    }

    pub(crate) fn set_token(&mut self, token: Option<Token>) {
        self.token = token;
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (program, host) = (self.program.escape_debug(), self.host.escape_debug());
        write!(f, "{program} (pid {} on {host})", self.pid)
    }
}

/// Cached, since reading `/proc` is slow beside a claim on a warm connection. The cache does not apply after a fork.
fn start_time() -> Option<u64> {
    static FIRST: OnceLock<(u32, Option<u64>)> = OnceLock::new();
    let read = || Some(Stat::from_file("/proc/self/stat").ok()?.starttime);
    let pid = std::process::id();
    match *FIRST.get_or_init(|| (pid, read())) {
        (first, Some(started)) if first == pid => Some(started),
        _ => read(),
    }
}

fn this_host() -> SharedStr {
    sanitize(&rustix::system::uname().nodename().to_string_lossy(), MAX_NAME_BYTES)
}

/// The user database may be on the network, so it is not asked.
fn this_user() -> SharedStr {
    let name = ["LOGNAME", "USER"].into_iter().find_map(|name| std::env::var(name).ok());
    match name.filter(|name| !name.is_empty()) {
        Some(name) => sanitize(&name, MAX_USER_BYTES),
        None => rustix::process::geteuid().as_raw().to_string().into(),
    }
}

fn sanitize(name: &str, limit: usize) -> SharedStr {
    name[..name.floor_char_boundary(limit)].replace(char::is_control, "?").into()
}
