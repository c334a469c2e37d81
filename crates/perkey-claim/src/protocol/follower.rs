//! Keeping up with a key: by hints while they come, and by reading when they may have failed.

use std::sync::Arc;
use std::time::Duration;

use super::Moment;
use super::calls::Progress;
use super::context::{Context, Event, Subscription};
use super::entry::{Entry, EntryId, Liveness, View};
use super::failure::Outage;
use super::messages::WaitReason;
use super::observer::Observer;
use super::rules::Mode;
use super::step::{Action, Interest, KeyStep, Kind, Mark, Reply, Scope, Step};
use crate::values::key::Key;

/// A key is read at least this often, in case a watch has gone deaf on a connection that still answers.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// A caller that has had no sign of life from a holder for this long is told that it has to watch.
const ANNOUNCE_AFTER: Duration = Duration::from_millis(1250);

/// A holder that renews more often than this is not asked to: the answer would hardly come sooner.
const WORTH_ASKING: Duration = Duration::from_secs(1);

/// How long an entry that a fence keeps in place is left alone before its removal is tried again.
const PINNED_PAUSE: Duration = Duration::from_millis(500);

/// How much longer than the first waiter the one at `rank` waits before it acts. It grows slowly, so that a long run
/// of dead waiters is soon passed.
pub(super) fn stagger(unit: Duration, rank: usize) -> Duration {
    // log2, straight between powers of two. The real one would make every run load libm.
    let position = rank.saturating_add(1);
    let whole = position.ilog2();
    unit.mul_f64(f64::from(whole) + position as f64 / (1_usize << whole) as f64 - 1.0)
}

/// How a write ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Applied,
    Conflict,
    Missing,
}

/// The reply to a follower's call.
pub(super) struct Replied {
    pub(super) verdict: Verdict,
    pub(super) view: Arc<View>,
    pub(super) sent: Moment,
}

pub(super) struct Follower {
    pub(super) key: Key,
    records: bool,
    /// Empty until `has_view`.
    pub(super) view: Arc<View>,
    pub(super) has_view: bool,
    observer: Observer,
    pub(super) interests: Vec<Interest>,
    pub(super) outage: Option<Outage>,
    /// Whether a hint has come since the last call was made.
    pub(super) outdated: bool,
    reading: bool,
    conflicts: u32,
    /// What the call under way is to remove.
    removing: Vec<(EntryId, u64)>,
    /// Entries that the last removal had to leave, because a transaction that passed their fence is still open, and
    /// when to try again. They count as alive.
    pinned: (Vec<EntryId>, Moment),
    last_read: Moment,
    /// When a watch last delivered a view.
    last_push: Option<Moment>,
    /// Whether the read under way was made because the watch is silent.
    testing_watch: bool,
    asking: bool,
    /// False once the server has refused to let this caller write.
    may_ask: bool,
    /// Since when an answer has depended on entries that may be dead, and whether the caller has been told.
    unsure: Option<(Moment, bool)>,
}

impl Follower {
    pub(super) fn new(key: Key, records: bool) -> Self {
        Self {
            key,
            records,
            view: Arc::default(),
            has_view: false,
            observer: Observer::default(),
            interests: Vec::new(),
            outage: None,
            outdated: false,
            reading: false,
            conflicts: 0,
            removing: Vec::new(),
            pinned: Default::default(),
            last_read: Moment::ZERO,
            last_push: None,
            testing_watch: false,
            asking: false,
            may_ask: true,
            unsure: None,
        }
    }

    pub(super) fn subscription(&self) -> Option<Subscription<'_>> {
        let Self { key, interests, view, .. } = self;
        Some(Subscription { key, interests, from: view, is_holder: false })
    }

    pub(super) fn call(&mut self, cx: &mut Context, action: Action) {
        self.reading = matches!(action, Action::Read(_));
        self.asking = matches!(action, Action::Mark { mark: Mark::Ping, .. });
        self.outdated = false;
        self.removing =
            if let Action::Remove(entries) = &action { entries.clone() } else { vec![] };
        let pause = if self.reading { Duration::ZERO } else { cx.conflict_pause(self.conflicts) };
        let (key, seen, records) = (self.key.clone(), self.view.clone(), self.records);
        cx.call(Step::Key(KeyStep { key, seen, records, action }), pause);
    }

    /// Takes in an event, and gives the reply if it is one.
    pub(super) fn handle(&mut self, cx: &mut Context, event: Event) -> Option<Replied> {
        match event {
            Event::Call(Progress::Replied { reply, sent }) => return self.replied(cx, reply, sent),
            // An ask only shortens the wait, so a caller that may not write does without.
            Event::Call(Progress::Failed { failure, .. })
                if self.asking && !failure.is_transient() =>
            {
                self.may_ask = false;
                cx.calls.end(cx.id);
            }
            Event::Call(Progress::Failed { failure, since })
            | Event::RenewalFailed(failure, since) => {
                tracing::debug!(key = self.key.as_str(), cause = failure.cause, "a step failed");
                Outage::note(&mut self.outage, failure, since, cx.now);
            }
            Event::Renewed(_) if !cx.is_calling() => self.outage = None,
            Event::Changed(Some(view)) if view.covers(&self.view) => {
                self.observer.observe(&view, cx.now, None);
                (self.view, self.last_push) = (view, Some(cx.now));
            }
            Event::Changed(None) | Event::WatchEnded => self.outdated = true,
            _ => {}
        }
        None
    }

    fn replied(&mut self, cx: &mut Context, reply: Reply, sent: Moment) -> Option<Replied> {
        let (verdict, view) = match reply {
            Reply::Applied(view) => (Verdict::Applied, Arc::new(view)),
            Reply::Conflict(view) => (Verdict::Conflict, Arc::new(view)),
            Reply::Missing(view) => (Verdict::Missing, Arc::new(view)),
            Reply::Opened { .. } | Reply::Renewed(_) | Reply::Page { .. } => return None,
        };
        self.outage = None;
        self.conflicts = if verdict == Verdict::Conflict { self.conflicts + 1 } else { 0 };
        if cx.kind() == Kind::Rows && verdict == Verdict::Conflict && !self.removing.is_empty() {
            let stayed = self.removing.drain(..).filter(|(id, beat)| {
                view.entry(id).is_some_and(|entry| entry.held && entry.beat <= *beat)
            });
            self.pinned = (stayed.map(|(id, _)| id).collect(), cx.now + PINNED_PAUSE);
            self.conflicts *= u32::from(self.pinned.0.is_empty());
        }
        if self.reading || !self.has_view {
            self.last_read = cx.now;
        }
        self.observer.observe(&view, cx.now, self.reading.then_some(sent));
        // A watch may have overtaken the reply, and would not deliver that view again.
        let overtaken = self.last_push >= Some(sent) && self.view.covers(&view);
        cx.rewatch |= std::mem::take(&mut self.testing_watch)
            && !overtaken
            && view.version != self.view.version;
        if !overtaken || (self.reading && view.covers(&self.view)) {
            self.view = view.clone();
        }
        self.has_view = true;
        Some(Replied { verdict, view, sent })
    }

    pub(super) fn is_alive(&self, entry: &Entry) -> bool {
        self.observer.is_alive(entry) || self.pinned.0.contains(&entry.id)
    }

    /// Whether it is too soon to try again to remove it.
    pub(super) fn is_pinned(&self, cx: &Context, entry: &Entry) -> bool {
        cx.now < self.pinned.1 && self.pinned.0.contains(&entry.id)
    }

    /// Whether it may be removed: its process is past its deadline, or it was to last only until now.
    pub(super) fn is_dead(&self, cx: &Context, entry: &Entry) -> bool {
        let has_ended = self.time_left(cx, entry) == Some(Duration::ZERO);
        (self.observer.is_dead(entry) || has_ended) && !self.is_pinned(cx, entry)
    }

    /// How long a lasting claim has left, as of the last reply if the clock is the server's.
    fn time_left(&self, cx: &Context, entry: &Entry) -> Option<Duration> {
        let left = entry.until()?.duration_since(self.view.clock.unwrap_or(cx.wall));
        Some(left.try_into().unwrap_or_default())
    }

    /// Removes `entries`, unless they turn out to have been written meanwhile.
    pub(super) fn remove(&mut self, cx: &mut Context, entries: &[&Entry]) {
        let condition = |entry: &&Entry| -> (EntryId, u64) {
            tracing::debug!(key = self.key.as_str(), holder = %entry.holder, "removing an entry");
            (entry.id.clone(), self.observer.of(entry).map_or(entry.beat, |seen| seen.beat))
        };
        self.call(cx, Action::Remove(entries.iter().map(condition).collect()));
    }

    pub(super) fn mark(&mut self, cx: &mut Context, entries: &[&Entry], mark: Mark) {
        let ids = entries.iter().map(|entry| entry.id.clone()).collect();
        self.call(cx, Action::Mark { ids, mark });
    }

    /// Subscribes to the departures of others, for a caller that has no place in the queue.
    pub(super) fn watch_from_outside(&mut self, cx: &Context) {
        self.interests = vec![match cx.kind() {
            Kind::Object => Interest::Views { waiters: self.view.queue_version > 0 },
            Kind::Leases | Kind::Rows => Interest::Departures,
        }];
    }

    /// For a caller whose answer depends on whether `entries` live. Asks them for a sign where that helps, and says
    /// so if none comes.
    ///
    /// An ask is one write, which cannot be made again until the holder has answered. So holders set the pace.
    pub(super) fn await_signs(&mut self, cx: &mut Context, entries: &[&Entry]) {
        let silent: Vec<_> = entries.iter().copied().filter(|it| !self.is_alive(it)).collect();
        let (since, told) = *self.unsure.get_or_insert((cx.now, false));
        if !told && cx.is_due(since + ANNOUNCE_AFTER) {
            let expiry = silent.iter().filter_map(|entry| self.observer.of(entry));
            if let Some(expires) = expiry.map(|seen| seen.expires).max() {
                let left = expires.saturating_sub(cx.now);
                let holders = silent.iter().filter(|it| !it.is_failover()).map(|it| it.report());
                cx.report_wait(match holders.collect::<Vec<_>>() {
                    none if none.is_empty() => WaitReason::Failover(left),
                    holders => WaitReason::Watching(holders, left),
                });
                self.unsure = Some((since, true));
            }
        }
        // An entry without a token is about to be written again, and that write must not be made to fail.
        let is_worth_asking = |entry: &&Entry| {
            let rarely = entry.ttl().is_some_and(|ttl| ttl / 6 > WORTH_ASKING);
            rarely && entry.token().is_some() && !entry.pinged
        };
        let asked: Vec<_> = silent.into_iter().filter(is_worth_asking).collect();
        if cx.kind() == Kind::Object && self.may_ask && !asked.is_empty() {
            self.mark(cx, &asked, Mark::Ping);
        }
    }

    /// Reads `scope` when it is time to look at `entries` again. `rank` waiters ahead would do so first.
    ///
    /// The further back a waiter is, the less often it reads, so a long queue costs hardly more than a short one.
    pub(super) fn poll(&mut self, cx: &mut Context, entries: &[&Entry], rank: usize, scope: Scope) {
        let heard = self.last_read.max(self.last_push.unwrap_or_default());
        let slower = |period: Duration| period.mul_f64(1.0 + rank as f64 / 4.0);
        let (mut silence, mut due) = (heard + LONGEST_SILENCE, Moment::MAX);
        for entry in entries {
            if self.is_pinned(cx, entry) {
                due = due.min(self.pinned.1 + stagger(PINNED_PAUSE, rank));
                continue;
            }
            if let Some(left) = self.time_left(cx, entry) {
                let from = if self.view.clock.is_some() { self.last_read } else { cx.now };
                due = due.min(from + left.min(LONGEST_SILENCE));
            }
            let (Some(seen), Some(ttl)) = (self.observer.of(entry), entry.ttl()) else { continue };
            // A live holder writes twice in a third of its TTL.
            let is_pushed = cx.kind() == Kind::Object && entry.mode == Mode::EXCLUSIVE;
            if is_pushed {
                silence = silence.min(heard + slower(ttl / 3));
            } else {
                due = due.min(self.last_read + slower(ttl / 6));
            }
            let is_timed = is_pushed || !matches!(entry.liveness, Liveness::Renewed { .. });
            if is_timed || seen.confirmed >= seen.since + ttl / 3 {
                due = due.min(seen.expires + stagger((ttl / 16).min(Duration::from_secs(1)), rank));
            }
        }
        if !cx.is_calling() && cx.is_due(due.min(silence)) {
            self.testing_watch = silence <= cx.now;
            self.call(cx, Action::Read(scope));
        }
    }
}
