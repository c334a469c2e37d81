//! Giving up an entry: with the outcome of its run, without one, or to an owner.
//!
//! The caller is answered when the store has answered, or after a time-out. The removal goes on after that, since an
//! entry on a shared lease would otherwise stay for as long as the lease.

use std::sync::Arc;
use std::time::Duration;

use tracing::debug;

use super::Moment;
use super::calls::{Id, Progress};
use super::context::{Context, Event, Machine, Next};
use super::entry::View;
use super::failure::{Failure, FailureKind, OperationError};
use super::messages::{Answer, Output};
use super::planted::{Bug, planted};
use super::recording::Edit;
use super::step::{Action, KeyStep, OwnEntry, Reply, Step};
use crate::Error;
use crate::values::holder::Holder;
use crate::values::key::Key;

/// The limits of how long a caller waits for the store.
const SHORTEST_WAIT: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// A removal is retried for a TTL, but at least this long: a server that restarts gives each lease a new TTL, so the
/// entry may outlive its own.
const SHORTEST_CLEANUP: Duration = Duration::from_secs(60);

/// The caller's entry, with all that is needed to renew or remove it.
#[derive(Debug)]
pub(super) struct EntryHandle {
    pub(super) key: Key,
    pub(super) own: OwnEntry,
    /// Absent if the entry never was in a session. The operation must stop renewing before it starts a [`Leave`].
    pub(super) session: Option<Id>,
    pub(super) ttl: Duration,
    pub(super) seen: Arc<View>,
}

pub(super) enum Goal {
    /// Removes the entry, and then gives this answer, if anyone waits for one.
    Withdraw(Option<OperationError>),
    /// Releases a claim, and says whether it stood.
    Release(Option<Box<Edit>>),
    /// Makes the claim a lasting one of this holder.
    Keep(Box<Holder>),
}

pub(super) struct Leave {
    handle: EntryHandle,
    goal: Goal,
    started: Moment,
    answer_by: Moment,
    /// Why the last copy failed. `None` if the last result was a conflict.
    failure: Option<Failure>,
    /// Whether a copy may have been applied without a reply.
    in_doubt: bool,
    conflicts: u32,
}

impl Leave {
    /// The caller waits up to about `left`, the time for which the claim would stand anyway.
    pub(super) fn new(cx: &Context, handle: EntryHandle, goal: Goal, left: Duration) -> Box<Self> {
        let retry_for = cx.profile.retry_for;
        let least = match goal {
            Goal::Release(Some(_)) | Goal::Keep(_) => retry_for,
            Goal::Release(None) | Goal::Withdraw(_) => SHORTEST_WAIT,
        };
        let answer_by = cx.now + left.clamp(least, LONGEST_WAIT).max(SHORTEST_WAIT);
        let (failure, in_doubt, conflicts) = (None, false, 0);
        Box::new(Self { handle, goal, started: cx.now, answer_by, failure, in_doubt, conflicts })
    }

    pub(super) fn withdraw(
        cx: &Context,
        handle: EntryHandle,
        answer: Option<OperationError>,
    ) -> Box<Self> {
        Self::new(cx, handle, Goal::Withdraw(answer), Duration::ZERO)
    }

    fn send(&mut self, cx: &mut Context) {
        let EntryHandle { key, own, seen, session, .. } = &self.handle;
        let mut own = own.clone();
        own.cancel_join &= !planted(Bug::LateJoinStands);
        if own.cancel_join {
            // The marker that cancels the join stays for as long as the lease, so no new entry may prolong that.
            session.iter().for_each(|session| cx.sessions.retire(*session));
        }
        let action = match &self.goal {
            Goal::Keep(holder) => {
                Action::UpdateHolder { id: own.id, holder: (**holder).clone(), lasting: true }
            }
            Goal::Release(Some(edit)) => match edit.apply(&seen.records, &seen.tokens()) {
                Ok(records) => Action::Leave { own, records: Some(records) },
                Err(record) => {
                    self.goal = Goal::Withdraw(Some(record.into()));
                    Action::Leave { own, records: None }
                }
            },
            Goal::Release(None) | Goal::Withdraw(_) => Action::Leave { own, records: None },
        };
        let records = matches!(self.goal, Goal::Release(Some(_)));
        let step = Step::Key(KeyStep { key: key.clone(), seen: seen.clone(), records, action });
        let pause = cx.conflict_pause(self.conflicts);
        cx.call(step, pause);
    }

    /// Holders that finish together take turns to write. While they do, the store works and this one's turn will come.
    fn wait_longer_if_others_leave(&mut self, cx: &Context, view: &View) {
        let one_left = self.handle.seen.entries.iter().any(|it| view.entry(&it.id).is_none());
        if one_left && !matches!(self.goal, Goal::Withdraw(_)) {
            let later = cx.now + self.handle.ttl.max(cx.profile.retry_for);
            self.answer_by = self.answer_by.max(later.min(self.started + LONGEST_WAIT));
        }
    }

    /// Answers the caller, after which only the removal is left.
    fn answer(&mut self, cx: &mut Context, result: Result<(), OperationError>) {
        let result = match std::mem::replace(&mut self.goal, Goal::Withdraw(None)) {
            Goal::Withdraw(None) => return,
            Goal::Withdraw(Some(answer)) => Err(answer),
            Goal::Release(_) => result.map(|()| Answer::Released),
            Goal::Keep(holder) => result.map(|()| Answer::Lasting(holder)),
        };
        cx.output(Output::Done(result));
    }

    /// Whether an entry that is missing was removed by an earlier copy of this very step.
    fn was_applied(&self, view: &View) -> bool {
        match &self.goal {
            Goal::Release(Some(edit)) => {
                edit.apply(&view.records, &view.tokens()).is_ok_and(|after| after == view.records)
            }
            Goal::Release(None) | Goal::Withdraw(_) => self.in_doubt,
            Goal::Keep(_) => false,
        }
    }

    fn end(&mut self, cx: &mut Context) -> Next {
        self.handle.session.into_iter().for_each(|session| cx.leave_session(session));
        Next::Done
    }
}

impl Machine for Leave {
    fn handle(&mut self, cx: &mut Context, event: Event) -> Next {
        match event {
            Event::Call(Progress::Replied { reply: Reply::Conflict(view), .. }) => {
                self.wait_longer_if_others_leave(cx, &view);
                (self.handle.seen, self.failure) = (Arc::new(view), None);
                self.conflicts += 1;
            }
            Event::Call(Progress::Replied { reply, .. }) => {
                let stood = !matches!(&reply, Reply::Missing(view) if !self.was_applied(view));
                debug!(key = self.handle.key.as_str(), stood, "left");
                let OwnEntry { id, mode, arrival, cancel_join, .. } = self.handle.own.clone();
                if arrival.is_some() && !cancel_join && !matches!(self.goal, Goal::Keep(_)) {
                    cx.recycle(id, mode);
                }
                self.answer(cx, if stood { Ok(()) } else { Err(Error::Lost.into()) });
                return self.end(cx);
            }
            Event::Call(Progress::Failed { failure, .. }) => {
                debug!(key = self.handle.key.as_str(), cause = failure.cause, "leaving failed");
                self.in_doubt |= failure.kind == FailureKind::Unknown;
                self.handle.session.iter().for_each(|session| cx.sessions.retire(*session));
                if failure.kind == FailureKind::Damaged {
                    self.answer(cx, Err(failure.into()));
                    return self.end(cx);
                } else if cx.profile.retry_for.is_zero() {
                    self.answer_by = cx.now;
                }
                self.failure = Some(failure);
            }
            _ => {}
        }
        if !self.is_cleanup() && cx.is_due(self.answer_by) {
            let cause = if self.conflicts > 0 {
                "others keep its entry locked or keep changing it"
            } else {
                "no answer in time"
            };
            let failure = self.failure.take().unwrap_or_else(|| Failure::unknown(cause));
            self.answer(cx, Err(failure.into()));
            cx.calls.end(cx.id);
        }
        if self.is_cleanup() {
            let lease = self.handle.session.and_then(|session| cx.sessions.lease(session));
            let renewed =
                lease.map_or(self.started, |(_, validity)| validity.sent.max(self.started));
            if cx.is_due(renewed + self.handle.ttl.max(SHORTEST_CLEANUP)) {
                return self.end(cx);
            }
        }
        if !cx.is_calling() {
            self.send(cx);
        }
        Next::Stay
    }

    fn is_cleanup(&self) -> bool {
        matches!(self.goal, Goal::Withdraw(None))
    }
}
