//! Getting a claim: joining the queue, staying in it through outages, and leaving it.
//!
//! [`turn`] decides, from each view, what the request does next.

mod turn;

use std::time::Duration;

use tracing::debug;

use self::turn::{Pings, Stall};
use super::Moment;
use super::calls::{Id, Progress};
use super::claim_state::Validity;
use super::context::{Context, Event, Machine, Next, Subscription};
use super::entry::{Entry, EntryId, Liveness, View};
use super::failure::{Failure, FailureKind, OperationError, Outage};
use super::follower::{Follower, Replied, Verdict};
use super::hold::Hold;
use super::leave::{EntryHandle, Goal, Leave};
use super::messages::{ClaimRequest, Command, Output, WaitReason};
use super::planted::{Bug, planted};
use super::step::{Action, Kind, OwnEntry, Renewal, Scope};
use crate::values::holder::Holder;
use crate::values::records::Records;

/// An outage is told to the caller once it has lasted this long.
const BRIEF_OUTAGE: Duration = Duration::from_secs(1);

pub(super) struct Acquire {
    request: ClaimRequest,
    follower: Follower,
    /// Absent without a limit.
    wait_ends: Option<Moment>,
    wait_has_ended: bool,
    /// The records as they were before queueing, once they have been found to permit the work.
    first_records: Option<Records>,
    /// Absent until a write has been sent that may add it.
    own: Option<OwnEntry>,
    /// Its earlier entries, which stay in the store until their removal gets through.
    withdrawn: Vec<EntryId>,
    session: Option<Id>,
    /// Whether a `Join` has been applied. On Kubernetes a caller with no right to tickets still has no entry.
    is_queued: bool,
    /// The `Join` or `Grant` under way.
    writing: Option<Write>,
    /// When its entry was first written, or last renewed fast enough to start work. Absent while it has no entry that
    /// must be renewed.
    usable_at: Option<Moment>,
    /// How often it has left the queue because its renewals were too slow.
    too_slow: u32,
    /// After that, it does not join again before this.
    rejoin_at: Moment,
    /// Whether it has ever waited. From then on an outage does not end it.
    has_waited: bool,
    reported: Option<Reported>,
    stall: Option<Stall>,
    pings: Option<Pings>,
    cancelled: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Write {
    Join,
    Grant,
}

#[derive(Clone, Copy, PartialEq)]
enum Reported {
    Behind,
    Outage,
}

impl Acquire {
    pub(super) fn new(request: ClaimRequest, now: Moment) -> Self {
        Self {
            follower: Follower::new(request.key.clone(), request.recording.writes()),
            wait_ends: request.wait.and_then(|wait| now.checked_add(wait)),
            wait_has_ended: request.wait.is_some_and(|wait| wait.is_zero()),
            request,
            first_records: None,
            own: None,
            withdrawn: Vec::new(),
            session: None,
            is_queued: false,
            writing: None,
            usable_at: None,
            too_slow: 0,
            rejoin_at: Moment::ZERO,
            has_waited: false,
            reported: None,
            stall: None,
            pings: None,
            cancelled: false,
        }
    }

    /// The TTL as the store has granted it, which may be more than was asked.
    fn ttl(&self, cx: &Context) -> Duration {
        let lease = self.session.and_then(|session| cx.sessions.lease(session));
        lease.map_or(self.request.timing.ttl, |(_, validity)| validity.ttl)
    }

    /// What a waiter has to read.
    fn scope(&self, cx: &Context) -> Scope {
        match self.own.as_ref().and_then(|own| own.arrival) {
            // Tickets come from the watch.
            _ if cx.kind() == Kind::Object => Scope::Holders,
            Some(arrival) if !self.request.latest && !self.request.recording.history => {
                Scope::UpTo(arrival)
            }
            _ => Scope::All,
        }
    }

    /// Sends a `Join` or a `Grant`. On a store of leases it only opens the lease, if that is not open yet.
    fn write(&mut self, cx: &mut Context, write: Write) {
        let (mode, ttl) = (self.request.mode, self.request.timing.ttl);
        let mut lease = 0;
        if cx.kind() == Kind::Leases {
            let session = *self.session.get_or_insert_with(|| cx.join_session(ttl, cx.now));
            let Some((opened, _)) = cx.sessions.lease(session) else { return };
            lease = opened;
        }
        let own = self.own.get_or_insert_with(|| OwnEntry {
            id: cx.entry_id(mode),
            mode,
            lease,
            arrival: None,
            joined: false,
            cancel_join: false,
        });
        let liveness = match (cx.kind(), write) {
            (Kind::Leases, _) => Liveness::Leased,
            (Kind::Object, Write::Join) => Liveness::Ticket { ttl },
            _ => Liveness::Renewed { ttl, age: None },
        };
        if !matches!(liveness, Liveness::Ticket { .. }) {
            self.usable_at.get_or_insert(cx.now);
        }
        let entry =
            Entry::new(own.id.clone(), self.request.holder.at(cx.wall, None), mode, liveness);
        let entry = Entry { latest: self.request.latest, ..entry };
        own.joined |= write == Write::Join;
        self.writing = Some(write);
        // A caller that will not wait joins unseen only if the key is free. With a view, it has seen that there is
        // room.
        let only_if_free = self.wait_has_ended && !self.follower.has_view;
        self.follower.call(
            cx,
            match write {
                Write::Join => Action::Join { entry, lease, only_if_free },
                Write::Grant => Action::Grant { entry },
            },
        );
    }

    fn written(&mut self, cx: &mut Context, write: Write, replied: Replied) -> Option<Next> {
        let Replied { verdict, view, sent } = replied;
        let own = self.own.as_mut()?;
        let entry = view.entry(&own.id);
        match (verdict, write) {
            (Verdict::Applied, Write::Join) => {
                own.arrival = entry.map(|entry| entry.arrival);
                self.is_queued = true;
                if cx.kind() == Kind::Rows {
                    self.session = Some(cx.join_session(self.request.timing.ttl, sent));
                }
                debug!(key = self.request.key.as_str(), entries = view.entries.len(), "joined");
            }
            (Verdict::Conflict, Write::Join) if cx.kind() != Kind::Object => {
                self.withdraw(cx);
                return None;
            }
            (Verdict::Missing, _) => {
                self.session.iter().for_each(|session| cx.sessions.retire(*session));
                self.start_over(cx);
                return None;
            }
            _ => {}
        }
        let sent = if planted(Bug::DeadlineFromReply) { cx.now } else { sent };
        let validity = Validity { ttl: self.request.timing.ttl, sent };
        let granted = entry.filter(|entry| entry.token().is_some() && !entry.revoked)?;
        let is_usable = verdict == Verdict::Applied && validity.is_fresh(cx.now) && !self.cancelled;
        (is_usable && cx.kind() != Kind::Leases).then(|| self.granted(cx, &view, granted, validity))
    }

    /// The entry holds. `view` was read or written under the claim, so its records are the ones to go by.
    fn granted(
        &mut self,
        cx: &mut Context,
        view: &std::sync::Arc<View>,
        entry: &Entry,
        validity: Validity,
    ) -> Next {
        let stale = self.first_records.as_ref().filter(|_| planted(Bug::NoSecondRead));
        let records = stale.unwrap_or(&view.records);
        self.follower.view = view.clone();
        if let Err(error) = self.request.recording.permit(records, &view.tokens(), cx.wall) {
            return self.refuse(cx, error);
        }
        debug!(key = self.request.key.as_str(), token = entry.token().map(u128::from), "granted");
        let mut holder = entry.report();
        if cx.kind() == Kind::Leases && self.has_waited {
            holder = holder.at(cx.wall, entry.token());
        }
        if holder.owner.is_some() {
            holder.until = self.until(cx, view);
            let goal = Goal::Keep(Box::new(holder));
            let handle = self.give_up_entry(cx);
            return handle
                .map_or(Next::Done, |at| Next::Become(Leave::new(cx, at, goal, validity.ttl)));
        }
        let session = self.session.unwrap_or_else(|| cx.join_session(validity.ttl, validity.sent));
        let Some(own) = self.own.take() else { return Next::Done };
        let (key, seen) = (self.request.key.clone(), view.clone());
        let handle = EntryHandle { key, own, session: Some(session), ttl: validity.ttl, seen };
        Next::Become(Hold::start(cx, &self.request, handle, holder, validity, self.has_waited))
    }

    /// The holders to name to the caller. A grant whose reply was lost would make it seem to wait for itself.
    fn other_holders(&self, view: &View) -> Vec<Holder> {
        let own = self.own.iter().map(|own| &own.id).chain(&self.withdrawn);
        view.holders_except(&own.collect::<Vec<_>>())
    }

    /// When a lasting claim that is granted now ends.
    fn until(&self, cx: &Context, view: &View) -> Option<jiff::Timestamp> {
        view.clock.unwrap_or(cx.wall).checked_add(self.request.lasts?).ok()
    }

    /// Stops renewing. Gives the entry, unless it is certain not to be in the store.
    fn give_up_entry(&mut self, cx: &mut Context) -> Option<EntryHandle> {
        let (ttl, session) = (self.ttl(cx), self.session.take());
        let unanswered = self.writing.take() == Some(Write::Join);
        cx.calls.end(cx.id);
        session.into_iter().for_each(|session| cx.stop_renewing(session));
        (self.usable_at, self.stall, self.pings) = (None, None, None);
        self.follower.interests.clear();
        let (is_queued, seen) = (std::mem::take(&mut self.is_queued), self.follower.view.clone());
        let own = self
            .own
            .take()
            .map(|own| OwnEntry { cancel_join: own.cancel_join || unanswered, ..own });
        let own = own.filter(|own| {
            let ticket = own.joined && cx.kind() == Kind::Object;
            is_queued || ticket || own.cancel_join || seen.entry(&own.id).is_some()
        });
        if own.is_none() {
            session.into_iter().for_each(|session| cx.leave_session(session));
        }
        Some(EntryHandle { key: self.request.key.clone(), own: own?, session, ttl, seen })
    }

    /// Gives up the entry, and leaves its removal to another machine.
    fn withdraw(&mut self, cx: &mut Context) {
        if let Some(handle) = self.give_up_entry(cx) {
            self.withdrawn.retain(|id| !self.follower.has_view || handle.seen.entry(id).is_some());
            self.withdrawn.push(handle.own.id.clone());
            cx.spawn(Leave::withdraw(cx, handle, None));
        }
    }

    /// Gives up the entry, to join again at the back.
    fn start_over(&mut self, cx: &mut Context) {
        debug!(key = self.request.key.as_str(), "lost its place");
        self.withdraw(cx);
        self.follower.outdated = self.follower.has_view;
    }

    /// Ends with `error`. A caller that gives up is likely to exit, so it is answered only after its entry has been
    /// removed, unless the store is failing.
    fn refuse(&mut self, cx: &mut Context, error: impl Into<OperationError>) -> Next {
        let (mut answer, handle) = (Some(error.into()), self.give_up_entry(cx));
        debug!(key = self.request.key.as_str(), ?answer, "refused");
        if let Some(now) =
            answer.take_if(|it| handle.is_none() || matches!(it, OperationError::Store(_)))
        {
            cx.output(Output::Done(Err(now)));
        }
        handle.map_or(Next::Done, |handle| Next::Become(Leave::withdraw(cx, handle, answer)))
    }

    /// Leaves the queue if no write has been confirmed fast enough for a whole TTL. The request could not start on its
    /// turn, and would hold up those behind it.
    fn leave_if_unusable(&mut self, cx: &mut Context) -> Option<Next> {
        let ttl = self.ttl(cx);
        if planted(Bug::SlowCallerStays) || !cx.is_due(self.usable_at? + ttl) {
            return None;
        }
        self.start_over(cx);
        if self.follower.outage.is_none() {
            let failure = Failure::unknown(format!(
                "it answers too slowly for a TTL of {ttl:?}, or this process was stopped; \
                 a renewal must take less than a third of the TTL"
            ));
            if self.wait_has_ended {
                return Some(self.refuse(cx, failure));
            }
            // Longer each time, so that the others get most of the turns.
            self.rejoin_at = cx.now + ttl * ((1 << self.too_slow.min(3)) - 1);
            (self.too_slow, self.has_waited) = (self.too_slow + 1, true);
            if self.rejoin_at > cx.now {
                Outage::note(&mut self.follower.outage, failure, cx.now, cx.now);
            }
        }
        None
    }

    /// The failure with which the request ends, if an outage has lasted too long.
    fn fatal_failure(&mut self, cx: &mut Context) -> Option<Failure> {
        let outage = self.follower.outage.as_ref()?;
        let waits_for_store =
            !self.wait_has_ended && (self.has_waited || self.request.wait.is_some());
        let ends = match outage.refused_since {
            _ if outage.last.kind == FailureKind::Damaged => true,
            Some(_) if outage.began_refused && !self.has_waited => true,
            // A server that is starting may refuse for a while, and credentials may be renewed meanwhile.
            Some(since) if cx.is_due(since + cx.profile.retry_for) => true,
            _ => !waits_for_store && cx.is_past_retry_limit(outage),
        };
        if ends {
            return Some(outage.last.clone());
        }
        let brief = BRIEF_OUTAGE.min(cx.profile.retry_for);
        if waits_for_store
            && self.reported != Some(Reported::Outage)
            && cx.is_due(outage.since + brief)
        {
            self.reported = Some(Reported::Outage);
            cx.report_wait(WaitReason::Outage(outage.last.clone()));
        }
        None
    }
}

impl Machine for Acquire {
    fn handle(&mut self, cx: &mut Context, event: Event) -> Next {
        let mut failed = false;
        match &event {
            Event::Command(Command::Cancel) => self.cancelled = true,
            Event::Gone => self.start_over(cx),
            // While a `Grant` is under way, only its reply can start the work, so fast renewals do not keep the place.
            Event::Renewed(sent)
                if self.writing != Some(Write::Grant)
                    && (Validity { ttl: self.ttl(cx), sent: *sent }).is_fresh(cx.now) =>
            {
                self.usable_at = self.usable_at.and(Some(cx.now));
            }
            Event::Call(Progress::Failed { failure, .. }) => {
                failed = true;
                if let Some(own) = self.own.as_mut().filter(|_| self.writing.is_some()) {
                    own.cancel_join |= failure.kind == FailureKind::Unknown;
                }
            }
            _ => {}
        }
        if let Some(replied) = self.follower.handle(cx, event)
            && let Some(write) = self.writing.take()
            && let Some(next) = self.written(cx, write, replied)
        {
            return next;
        }
        if self.cancelled {
            // A write under way is given the time to land, or the withdrawal might overtake it.
            if self.writing.is_some() && !failed {
                return Next::Stay;
            }
            let handle = self.give_up_entry(cx);
            return handle.map_or(Next::Done, |at| Next::Become(Leave::withdraw(cx, at, None)));
        }
        if !self.wait_has_ended && self.wait_ends.is_some_and(|end| cx.is_due(end)) {
            (self.wait_has_ended, self.follower.outdated) = (true, self.follower.has_view);
        }
        if let Some(next) = self.leave_if_unusable(cx) {
            return next;
        }
        if let Some(failure) = self.fatal_failure(cx) {
            return self.refuse(cx, failure);
        }
        if !cx.is_calling()
            && cx.is_due(self.rejoin_at)
            && let Some(next) = self.advance(cx)
        {
            return next;
        }
        // `advance` may have just set `usable_at`, so its timer is set here.
        self.usable_at.map(|usable_at| cx.is_due(usable_at + self.ttl(cx)));
        Next::Stay
    }

    fn subscription(&self) -> Option<Subscription<'_>> {
        self.follower.subscription()
    }

    fn renewal(&self) -> Option<Renewal> {
        let id = self.own.as_ref().filter(|_| self.is_queued)?.id.clone();
        Some(Renewal { key: self.request.key.clone(), id, seen: self.follower.view.clone() })
    }
}
