//! A key's holders and waiters, as one reply shows them.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::rules::Mode;
use crate::values::holder::Holder;
use crate::values::key::Key;
use crate::values::records::Records;
use crate::values::status::KeyStatus;
use crate::values::token::Token;

/// Names one request's entry: 16 hex digits, after an `s` if the claim is shared.
///
/// The mode is in the id because version 0.1.0 erases unknown fields when it rewrites an entry.
pub(crate) type EntryId = Arc<str>;

pub(crate) fn new_id(mode: Mode, random: u64) -> EntryId {
    format!("{}{random:016x}", if mode == Mode::Shared { "s" } else { "" }).into()
}

/// The mode of the stored entry `id`.
pub(crate) fn mode_of(id: &str, slots: u32) -> Mode {
    if id.starts_with('s') { Mode::Shared } else { Mode::Slots(slots) }
}

/// A holder or a waiter.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Entry {
    pub(crate) id: EntryId,
    /// Its token is present once it holds, except between the two writes that create a Kubernetes Lease.
    pub(crate) holder: Arc<Holder>,
    pub(crate) mode: Mode,
    /// Greater for a later arrival. The store gives it.
    pub(crate) arrival: u128,
    pub(crate) held: bool,
    pub(crate) liveness: Liveness,
    /// The heartbeat. It rises with each write by the entry's own process, and on etcd with any write. A store must not
    /// let a failover lower it.
    pub(crate) beat: u64,
    /// A revoked holder must stop. A revoked waiter goes to the back of the queue when its turn comes.
    pub(crate) revoked: bool,
    /// A dismissed waiter must give up. It is revoked too.
    pub(crate) dismissed: bool,
    /// Someone has asked its process to raise its beat now.
    pub(crate) pinged: bool,
    /// It asked for [`latest`](crate::Request::latest), so earlier waiters that did the same give up for it.
    pub(crate) latest: bool,
}

/// How an entry is kept alive, and so what removes it once its process has died.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Liveness {
    /// It is attached to a lease, and the server removes it when that expires.
    Leased,
    /// It was copied from another server without its lease. Only a revocation removes it.
    Orphaned,
    /// Its process raises its beat, and an observer removes it once that has stopped for `ttl`.
    ///
    /// `age` is the time since the last beat on the server's wall clock, where there is one. It may show that the
    /// holder lives, but is never a reason to remove it.
    Renewed { ttl: Duration, age: Option<Duration> },
    /// It is not renewed. A waiter behind it removes it if it does not take its turn.
    Ticket { ttl: Duration },
    /// No process keeps it. It ends by a release, or at the holder's `until`.
    Lasting,
    /// It stands for holders that the server may have forgotten in a failover, and is ahead of everyone. An observer
    /// removes it after `ttl`.
    Failover { ttl: Duration },
}

impl Entry {
    pub(crate) fn new(id: EntryId, holder: Holder, mode: Mode, liveness: Liveness) -> Self {
        Self {
            id,
            holder: Arc::new(holder),
            mode,
            arrival: 0,
            held: false,
            liveness,
            beat: 0,
            revoked: false,
            dismissed: false,
            pinged: false,
            latest: false,
        }
    }

    pub(crate) fn token(&self) -> Option<Token> {
        self.holder.token().filter(|_| self.held)
    }

    /// Makes it a holder.
    pub(crate) fn grant(&mut self, token: Option<Token>) {
        Arc::make_mut(&mut self.holder).set_token(token);
        self.held = true;
    }

    pub(crate) fn is_failover(&self) -> bool {
        matches!(self.liveness, Liveness::Failover { .. })
    }

    /// Its TTL, unless the server or nobody enforces that.
    pub(crate) fn ttl(&self) -> Option<Duration> {
        match self.liveness {
            Liveness::Renewed { ttl, .. }
            | Liveness::Ticket { ttl }
            | Liveness::Failover { ttl } => Some(ttl),
            Liveness::Leased | Liveness::Orphaned | Liveness::Lasting => None,
        }
    }

    /// When it ends by the wall clock.
    pub(crate) fn until(&self) -> Option<Timestamp> {
        self.holder.until.filter(|_| self.liveness == Liveness::Lasting)
    }

    /// The holder as callers see it.
    pub(crate) fn report(&self) -> Holder {
        let mut holder = Holder::clone(&self.holder);
        holder.shared = self.mode == Mode::Shared;
        holder.revoked = if self.held { self.revoked } else { self.dismissed };
        holder
    }

    fn report_with_expiry(&self) -> Holder {
        let mut holder = self.report();
        if let (true, Liveness::Renewed { ttl, age: Some(age) }) = (self.revoked, self.liveness) {
            holder.expires_in = ttl.saturating_sub(age).as_secs().try_into().ok();
        }
        holder
    }
}

/// A key as of one moment.
#[derive(Debug, Clone, Default)]
pub(crate) struct View {
    /// In order of arrival. Where the queue is kept apart from the holders, they come first.
    pub(crate) entries: Vec<Entry>,
    /// Whether there may be waiters that were not read.
    pub(crate) has_unread_waiters: bool,
    /// Empty if the step did not ask for them.
    pub(crate) records: Records,
    /// The server's wall clock, where it has one to ask.
    pub(crate) clock: Option<Timestamp>,
    /// Rises with each change. Zero if it is not known.
    pub(crate) version: u128,
    /// The same for the tickets, on a store that keeps them apart from the holders.
    pub(crate) queue_version: u128,
    /// What the store needs to write on condition that nothing has changed. Only the store looks inside.
    pub(crate) stored: Option<Arc<dyn Any + Send + Sync>>,
}

impl View {
    pub(crate) fn entry(&self, id: &str) -> Option<&Entry> {
        self.entries.iter().find(|entry| *entry.id == *id)
    }

    pub(crate) fn stored<T: Any>(&self) -> Option<&T> {
        self.stored.as_deref()?.downcast_ref()
    }

    pub(crate) fn tokens(&self) -> Vec<Token> {
        self.entries.iter().filter_map(Entry::token).collect()
    }

    pub(crate) fn holders_except(&self, ids: &[&EntryId]) -> Vec<Holder> {
        let holding = self.entries.iter().filter(|entry| entry.token().is_some());
        holding.filter(|entry| !ids.contains(&&entry.id)).map(Entry::report).collect()
    }

    /// Whether both its holders and its tickets are at least as new as those of `other`.
    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.version >= other.version && self.queue_version >= other.queue_version
    }

    /// The tokens of the holders that are not overdue by the server's clock. This is only for display.
    pub(crate) fn live_tokens(&self) -> Vec<Token> {
        let overdue = |entry: &Entry| match entry.liveness {
            Liveness::Renewed { ttl, age } => age.is_some_and(|age| age > ttl),
            _ => false,
        };
        self.entries.iter().filter(|entry| !overdue(entry)).filter_map(Entry::token).collect()
    }

    /// Its holders and waiters, without lasting claims that have ended by the server's clock or else by `now`.
    pub(crate) fn status(&self, key: &Key, now: Timestamp) -> KeyStatus {
        let (mut status, now) = (KeyStatus::new(key.as_str()), self.clock.unwrap_or(now));
        for entry in &self.entries {
            if entry.is_failover() || entry.until().is_some_and(|until| until <= now) {
                continue;
            }
            status.slots.get_or_insert(entry.mode.slots());
            match entry.token() {
                Some(_) => status.holders.push(entry.report_with_expiry()),
                None if entry.held => {}
                None => status.waiters.push(entry.report()),
            }
        }
        status
    }
}
