//! What a request does next, given its view of the key.

use std::sync::Arc;
use std::time::Duration;

use super::{Acquire, Reported, Write};
use crate::Error;
use crate::protocol::Moment;
use crate::protocol::context::{Context, Next};
use crate::protocol::entry::{Entry, EntryId, Liveness, View};
use crate::protocol::failure::Failure;
use crate::protocol::follower::stagger;
use crate::protocol::leave::{EntryHandle, Goal, Leave};
use crate::protocol::messages::{Answer, WaitReason};
use crate::protocol::observer::turn_timeout;
use crate::protocol::planted::{Bug, planted};
use crate::protocol::rules::{MAX_ENTRIES, Mode, may_enter};
use crate::protocol::step::{Action, Interest, Kind, Mark, OwnEntry, Scope};

/// The key has room, but the waiters ahead have not taken it. They may be dead.
pub(super) struct Stall {
    since: Moment,
    /// The waiters that were ahead then.
    tickets: Vec<EntryId>,
    /// Whether they have had their time, and are being removed.
    passed: bool,
}

/// The pings that a `latest` request has sent to later ones, to learn whether any lives to do its work.
pub(super) struct Pings {
    sent: Moment,
    /// The beat of each when it was pinged.
    beats: Vec<(EntryId, u64)>,
}

fn admits<'a>(mode: Mode, ahead: impl IntoIterator<Item = &'a &'a Entry, IntoIter: Clone>) -> bool {
    let ahead = ahead.into_iter();
    !ahead.clone().any(|entry| entry.is_failover()) && may_enter(mode, ahead.map(|it| it.mode))
}

fn is_ticket(entry: &Entry) -> bool {
    matches!(entry.liveness, Liveness::Ticket { .. })
}

impl Acquire {
    /// Makes the next call, or arranges to be woken. It gives the machine's successor if the request has ended.
    pub(super) fn advance(&mut self, cx: &mut Context) -> Option<Next> {
        let entering = if cx.kind() == Kind::Object { Write::Grant } else { Write::Join };
        let reads_first =
            self.request.recording.may_refuse() || self.request.holder.owner.is_some();
        if self.follower.outdated || (reads_first && !self.follower.has_view) {
            let scope = self.scope(cx);
            self.follower.call(cx, Action::Read(scope));
            return None;
        } else if !self.follower.has_view {
            // Most keys are free, so it writes without reading first.
            self.write(cx, entering);
            return None;
        }

        let view = self.follower.view.clone();
        if reads_first && self.first_records.is_none() {
            // Work that is done is skipped without queueing.
            if let Err(error) =
                self.request.recording.permit(&view.records, &view.tokens(), cx.wall)
            {
                return Some(self.refuse(cx, error));
            }
            self.first_records = Some(view.records.clone());
        }
        let position = self
            .own
            .as_ref()
            .and_then(|own| view.entries.iter().position(|entry| entry.id == own.id));
        let own = position.map(|position| &view.entries[position]);
        if own.is_none() && self.own.as_ref().is_some_and(|own| own.arrival.is_some()) {
            self.start_over(cx);
            return self.advance(cx);
        } else if own.is_some_and(|own| own.dismissed) {
            return Some(self.refuse(cx, Error::Revoked));
        } else if position.unwrap_or(view.entries.len()) >= MAX_ENTRIES {
            let cause = format!("{MAX_ENTRIES} hold or await it, the most that may; stop some");
            let place = format!("the key {:?}", self.request.key.as_str());
            return Some(self.refuse(cx, Failure::damaged(place, cause)));
        }
        // On a store of objects a holder is ahead even if it came later.
        let is_ahead = |&(index, entry): &(usize, &Entry)| match position {
            Some(position) if cx.kind() == Kind::Object && entry.held => index != position,
            Some(position) => index < position,
            None => true,
        };
        let ahead: Vec<_> =
            view.entries.iter().enumerate().filter(is_ahead).map(|it| it.1).collect();
        if cx.kind() == Kind::Object && !own.is_some_and(|own| own.held) {
            self.usable_at = None;
        }

        let dead: Vec<_> =
            ahead.iter().copied().filter(|it| self.follower.is_dead(cx, it)).collect();
        if !dead.is_empty() {
            self.follower.remove(cx, &dead);
            return None;
        }
        let same_owner = || ahead.iter().filter(|it| self.has_same_owner(it));
        if let Some(lasting) = same_owner().find(|entry| entry.liveness == Liveness::Lasting) {
            return Some(self.adopt(cx, &view, lasting));
        }
        // An owner's second request waits for the first to become lasting, or it would take a second slot. A ticket
        // does not count: its process may be dead, and it cannot take a slot without seeing this request's.
        let waits_for_owner = same_owner().any(|entry| !is_ticket(entry));
        if own.is_some_and(|own| own.pinged && is_ticket(own)) {
            self.follower.mark(cx, own.as_slice(), Mark::Pong);
            return None;
        }

        let (tickets, queue): (Vec<_>, Vec<_>) =
            ahead.iter().copied().partition(|it| is_ticket(it));
        let mode = self.request.mode;
        let other_slots: Vec<_> = (queue.iter().copied())
            .filter(|entry| !entry.is_failover() && entry.mode.slots() != mode.slots())
            .collect();
        if let Some(live) = other_slots.iter().find(|entry| self.follower.is_alive(entry)) {
            let (asked, live) = (mode.slots(), live.mode.slots());
            return Some(self.refuse(cx, Error::SlotsDiffer { asked, live }));
        } else if !other_slots.is_empty() {
            self.follower.await_signs(cx, &other_slots);
            self.follow(cx, &ahead);
            return None;
        }

        if self.request.replace && self.is_queued && !admits(mode, &ahead) {
            let is_in_the_way = |entry: &&Entry| {
                !entry.revoked && entry.liveness != Liveness::Lasting && !entry.is_failover()
            };
            // From the back, so that no waiter gets its turn before it has been told to give way.
            let replaced: Vec<_> = ahead.iter().rev().copied().filter(is_in_the_way).collect();
            if !replaced.is_empty() {
                self.follower.mark(cx, &replaced, Mark::Revoke);
                return None;
            }
        }
        // The waiters that could enter now. One that waits for holders of another mode is not late, and is not passed
        // over.
        let has_room = |ticket: &&Entry| queue.is_empty() || ticket.mode == mode;
        let due: Vec<_> = tickets.iter().copied().take_while(has_room).collect();
        if waits_for_owner || !admits(mode, &queue) || (due.is_empty() && !tickets.is_empty()) {
            (self.stall, self.pings) = (None, None);
            return self.wait(cx, &view, &ahead, own);
        }
        if view.has_unread_waiters && !self.is_queued && own.is_none() {
            self.follower.call(cx, Action::Read(Scope::All));
            return None;
        }
        // Waiters write one at a time, or they would spoil each other's writes.
        if tickets.is_empty() || (self.wait_has_ended && admits(mode, &ahead)) {
            return self.take_turn(cx, &view, own, entering);
        }
        self.pass_over(cx, &view, &due, &ahead, own)
    }

    fn take_turn(
        &mut self,
        cx: &mut Context,
        view: &Arc<View>,
        own: Option<&Entry>,
        entering: Write,
    ) -> Option<Next> {
        let Some(own) = own else {
            self.write(cx, entering);
            return None;
        };
        if own.revoked {
            // A revoked waiter has started no work, so it only goes to the back. It stops replacing, or two requests
            // that replace each other would do so for ever.
            self.request.replace = false;
            self.start_over(cx);
            return self.advance(cx);
        }
        match self.superseded(cx, view, own) {
            Some(Some(later)) => {
                return Some(self.refuse(cx, Error::Superseded(Box::new(later.report()))));
            }
            Some(None) => {}
            None => return None,
        }
        if cx.kind() != Kind::Leases {
            self.write(cx, Write::Grant);
            return None;
        }
        let (_, validity) = cx.sessions.lease(self.session?)?;
        // If the lease is not fresh, its next renewal makes it so, or the request leaves the queue.
        validity.is_fresh(cx.now).then(|| self.granted(cx, view, own, validity))
    }

    /// Looks for a later `latest` waiter that lives. The outer `None` means that pings are still unanswered.
    fn superseded<'a>(
        &mut self,
        cx: &mut Context,
        view: &'a View,
        own: &Entry,
    ) -> Option<Option<&'a Entry>> {
        let later = view.entries.iter().skip_while(|entry| entry.id != own.id).skip(1);
        let supersedes = |entry: &&Entry| entry.latest && !entry.held && !entry.dismissed;
        let later: Vec<_> = later.filter(|_| self.request.latest).filter(supersedes).collect();
        if cx.kind() != Kind::Object || later.is_empty() {
            return Some(later.into_iter().rfind(|entry| self.follower.is_alive(entry)));
        }
        // A ticket may have been left by a process that died long ago, so it has to answer first.
        let Some(Pings { sent, beats }) = &self.pings else {
            let beats = later.iter().map(|entry| (entry.id.clone(), entry.beat)).collect();
            self.pings = Some(Pings { sent: cx.now, beats });
            self.follower.mark(cx, &later.iter().rev().copied().collect::<Vec<_>>(), Mark::Ping);
            return None;
        };
        let has_answered =
            |entry: &&Entry| beats.iter().all(|(id, beat)| *id != entry.id || *beat < entry.beat);
        let alive = later.into_iter().rfind(has_answered);
        (alive.is_some() || cx.is_due(*sent + turn_timeout(self.request.timing.ttl) / 2))
            .then_some(alive)
    }

    /// Others hold the key, or are sure to get it first.
    fn wait(
        &mut self,
        cx: &mut Context,
        view: &View,
        ahead: &[&Entry],
        own: Option<&Entry>,
    ) -> Option<Next> {
        if self.wait_has_ended {
            let (alive, silent): (Vec<_>, Vec<_>) = (ahead.iter().copied())
                .filter(|entry| !is_ticket(entry))
                .partition(|entry| self.follower.is_alive(entry));
            if silent.is_empty() || !admits(self.request.mode, &alive) {
                return Some(self.refuse(cx, Error::Busy { holders: self.other_holders(view) }));
            }
            self.follower.await_signs(cx, &silent);
        } else if !self.is_queued && own.is_none() {
            self.write(cx, Write::Join);
            return None;
        } else {
            self.report_behind(cx, view);
        }
        self.follow(cx, ahead);
        None
    }

    /// Removes the waiters ahead if none takes the free slot in time. A request further back waits longer, so that not
    /// all do this at once.
    fn pass_over(
        &mut self,
        cx: &mut Context,
        view: &View,
        tickets: &[&Entry],
        ahead: &[&Entry],
        own: Option<&Entry>,
    ) -> Option<Next> {
        let ids = || tickets.iter().map(|entry| entry.id.clone());
        let moved = self.stall.take_if(|stall| !stall.passed && !ids().eq(stall.tickets.clone()));
        if self.wait_has_ended && moved.is_some_and(|_| view.entries.iter().any(|it| it.held)) {
            return Some(self.refuse(cx, Error::Busy { holders: self.other_holders(view) }));
        } else if !self.wait_has_ended && !self.is_queued && own.is_none() {
            self.write(cx, Write::Join);
            return None;
        }
        let since = cx.now;
        let stall = self.stall.get_or_insert_with(|| Stall {
            since,
            tickets: ids().collect(),
            passed: false,
        });
        let unit = tickets
            .iter()
            .filter_map(|entry| entry.ttl())
            .map(turn_timeout)
            .max()
            .unwrap_or_default();
        let rank = ahead.iter().filter(|entry| is_ticket(entry)).count();
        let due = stall.since + stagger(unit, rank);
        stall.passed |= cx.is_due(due) && !planted(Bug::NoPassingOver);
        if stall.passed {
            self.follower.remove(cx, tickets);
            return None;
        }
        if !self.wait_has_ended {
            self.report_behind(cx, view);
        } else if self.reported.is_none() && cx.is_due(stall.since + Duration::from_secs(1)) {
            self.reported = Some(Reported::Behind);
            cx.report_wait(WaitReason::Watching(
                tickets.iter().map(|it| it.report()).collect(),
                due - cx.now.min(due),
            ));
        }
        self.follow(cx, ahead);
        None
    }

    fn report_behind(&mut self, cx: &mut Context, view: &View) {
        self.has_waited = true;
        if self.follower.outage.is_none()
            && self.reported.replace(Reported::Behind) != Some(Reported::Behind)
        {
            tracing::debug!(key = self.request.key.as_str(), "waiting");
            let failover = view.entries.iter().find(|entry| entry.is_failover());
            cx.report_wait(match failover.and_then(Entry::ttl) {
                Some(ttl) => WaitReason::Failover(ttl),
                None => WaitReason::Behind(self.other_holders(view)),
            });
        }
    }

    /// Arranges to hear of whatever could let the request in.
    ///
    /// In a queue it watches only the nearest entry in its way, so a hand-over wakes one waiter. There are two
    /// exceptions. A request watches an earlier one of the same owner, whose claim it will adopt. The first waiter for
    /// one of several slots watches every departure.
    fn follow(&mut self, cx: &mut Context, ahead: &[&Entry]) {
        let mode = self.request.mode;
        let rank = ahead.iter().filter(|entry| !entry.held && !entry.is_failover()).count();
        let nearest = ahead.iter().rfind(|entry| mode != Mode::Shared || entry.mode != mode);
        let on = |id: &EntryId, mode| Interest::Entry(id.clone(), mode);
        match (&self.own, nearest) {
            (Some(own), _) if cx.kind() == Kind::Object && own.arrival.is_some() => {
                self.follower.interests = vec![Interest::Views { waiters: true }];
            }
            (Some(own), Some(nearest)) if cx.kind() != Kind::Object && self.is_queued => {
                let before = match ahead.iter().rfind(|entry| self.has_same_owner(entry)) {
                    Some(same_owner) => on(&same_owner.id, same_owner.mode),
                    None if rank == 0 && mode.slots() > 1 => Interest::Departures,
                    None => on(&nearest.id, nearest.mode),
                };
                self.follower.interests = vec![on(&own.id, mode), before];
            }
            _ => self.follower.watch_from_outside(cx),
        }
        let scope = self.scope(cx);
        self.follower.poll(cx, ahead, rank, scope);
    }

    fn has_same_owner(&self, entry: &Entry) -> bool {
        self.request.holder.owner.is_some() && entry.holder.owner == self.request.holder.owner
    }

    /// The owner already has the key. It gets the same token, and the new note and limit.
    fn adopt(&mut self, cx: &mut Context, view: &Arc<View>, lasting: &Entry) -> Next {
        self.withdraw(cx);
        let mut holder = lasting.report();
        holder.until = self.until(cx, view);
        holder.note = self.request.holder.note.clone().or(holder.note);
        if holder == lasting.report() {
            return cx.done(Ok(Answer::Lasting(Box::new(holder))));
        }
        let (id, mode, arrival) = (lasting.id.clone(), lasting.mode, Some(lasting.arrival));
        let own = OwnEntry { id, mode, lease: 0, arrival, joined: false, cancel_join: false };
        let (key, ttl) = (self.request.key.clone(), self.request.timing.ttl);
        let handle = EntryHandle { key, own, session: None, ttl, seen: view.clone() };
        Next::Become(Leave::new(cx, handle, Goal::Keep(Box::new(holder)), Duration::ZERO))
    }
}
