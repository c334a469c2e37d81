//! The claim protocol, as a state machine that does no I/O and reads no clock.
//!
//! A [`Pass`] names its next [`Request`] and is advanced with the [`Reply`]. It goes round one
//! loop:
//!
//! 1. Look: read the peer list, then the Nodes, then the router, and make a [`Plan`].
//! 2. If that look shows claims of mine on dead peers, take those over, then unlist them and drop
//!    the claims in one write.
//! 3. Otherwise claim what can be claimed in one write, and look again.
//!
//! Only a look that began after the claim was stored can lead to a takeover. That is the re-check,
//! and it makes resuming after a crash the ordinary path. A pass may be dropped at any point, which
//! is how every error is handled.
//!
//! A live peer never gives up a claim while the claimed peer is listed, because it cannot know
//! whether it sent the takeover before a crash.

mod plan;
#[cfg(test)]
mod tests;

use std::mem;

pub(crate) use self::plan::{Names, Obstacle, Plan, RouterView, Verdict, cut_off};
use crate::peer_list::{Entry, PeerList};

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Request<'a> {
    Read,
    /// Store this, unless the ConfigMap has changed since the pass last read it.
    Write(&'a PeerList),
    /// Say which of the Nodes that this names do not exist. To leave one out is safe; to name one
    /// wrongly is not.
    FindMissing(&'a PeerList),
    AskRouter,
    TakeOver(&'a str),
    /// The pass is over, and this is what it left undone.
    Stop(&'a Plan),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reply {
    PeerList(PeerList),
    Written,
    Conflict,
    Missing(Names),
    Router(RouterView),
    Taken {
        addresses: u64,
    },
    /// The takeover failed, and may or may not have happened.
    Failed,
}

/// Something that an operator would want in the log.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Note {
    Registered,
    Claimed(Names),
    Freed(Names),
    Dropped(String, DropReason),
    Finished(Names),
}

/// Why a claimed peer is not carried to the end.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum DropReason {
    Unlisted,
    ClaimLost,
    Alive,
    Reached,
    Blocked(Obstacle),
    /// The router answered the takeover with success, but its ring does not bear that out.
    NotTaken,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pass {
    me: Entry,
    may_register: bool,
    state: State,
}

/// In the first three states, `claimed` is what the write before this look claimed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum State {
    Reading {
        claimed: Names,
    },
    FindingMissing {
        claimed: Names,
        list: PeerList,
    },
    AskingRouter {
        claimed: Names,
        list: PeerList,
        missing: Names,
    },
    Registering {
        list: PeerList,
    },
    Claiming {
        list: PeerList,
        claimed: Names,
        freed: Names,
    },
    /// `peer` is being taken over, and `rest` come after it.
    TakingOver {
        list: PeerList,
        peer: String,
        rest: Names,
        work: Work,
    },
    Confirming {
        list: PeerList,
        work: Work,
    },
    Finishing {
        list: PeerList,
        work: Work,
    },
    Rereading {
        work: Work,
    },
    Stopped(Plan),
}

/// The takeovers that follow one look.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Work {
    /// That look's plan, less the peers that have been taken over.
    plan: Plan,
    taken: Names,
    /// Those for which the router reported no addresses, as it also does when it has lost its ring.
    unconfirmed: Names,
}

impl State {
    fn start() -> Self {
        Self::Reading { claimed: Names::new() }
    }
}

impl Pass {
    pub(crate) fn new(me: Entry, may_register: bool) -> Self {
        Self { me, may_register, state: State::start() }
    }

    pub(crate) fn request(&self) -> Request<'_> {
        match &self.state {
            State::Reading { .. } | State::Rereading { .. } => Request::Read,
            State::FindingMissing { list, .. } => Request::FindMissing(list),
            State::AskingRouter { .. } | State::Confirming { .. } => Request::AskRouter,
            State::Registering { list }
            | State::Claiming { list, .. }
            | State::Finishing { list, .. } => Request::Write(list),
            State::TakingOver { peer, .. } => Request::TakeOver(peer),
            State::Stopped(plan) => Request::Stop(plan),
        }
    }

    /// # Panics
    ///
    /// If `reply` is not an answer to [`Self::request`].
    pub(crate) fn advance(&mut self, reply: Reply) -> Vec<Note> {
        let mut notes = Vec::new();
        self.state = match (mem::replace(&mut self.state, State::start()), reply) {
            (State::Reading { claimed }, Reply::PeerList(mut list)) => {
                // If this peer was unlisted after it claimed, another took it for dead, and it must
                // not register again.
                if self.may_register && claimed.is_empty() && list.register(&self.me) {
                    State::Registering { list }
                } else {
                    State::FindingMissing { claimed, list }
                }
            }
            (State::Registering { .. }, Reply::Written) => {
                notes.push(Note::Registered);
                State::start()
            }
            (State::FindingMissing { claimed, list }, Reply::Missing(missing)) => {
                if Plan::needs_router(&self.me, &list, &missing) {
                    State::AskingRouter { claimed, list, missing }
                } else {
                    let plan = Plan::new(&self.me, &list, &missing, None);
                    self.decide(plan, list, claimed, &mut notes)
                }
            }
            (State::AskingRouter { claimed, list, missing }, Reply::Router(router)) => {
                let plan = Plan::new(&self.me, &list, &missing, Some(&router));
                self.decide(plan, list, claimed, &mut notes)
            }
            (State::Claiming { claimed, freed, .. }, Reply::Written) => {
                notes.extend((!freed.is_empty()).then_some(Note::Freed(freed)));
                notes.extend((!claimed.is_empty()).then(|| Note::Claimed(claimed.clone())));
                State::Reading { claimed }
            }
            (State::Registering { .. } | State::Claiming { .. }, Reply::Conflict) => State::start(),
            (State::TakingOver { list, peer, rest, mut work }, Reply::Taken { addresses }) => {
                if addresses == 0 {
                    work.unconfirmed.insert(peer);
                } else {
                    work.accept(peer);
                }
                self.take_over(list, rest, work, &mut notes)
            }
            (State::TakingOver { list, rest, work, .. }, Reply::Failed) => {
                self.take_over(list, rest, work, &mut notes)
            }
            (State::Confirming { list, mut work }, Reply::Router(router)) => {
                for peer in mem::take(&mut work.unconfirmed) {
                    if router.owners.as_ref().is_some_and(|owners| !owners.contains_key(&peer)) {
                        work.accept(peer);
                    } else {
                        notes.push(Note::Dropped(peer, DropReason::NotTaken));
                    }
                }
                self.finish(list, work, &mut notes)
            }
            (State::Finishing { work, .. }, Reply::Written) => {
                notes.push(Note::Finished(work.taken));
                after_work(work.plan)
            }
            (State::Finishing { work, .. }, Reply::Conflict) => State::Rereading { work },
            (State::Rereading { work }, Reply::PeerList(list)) => {
                self.finish(list, work, &mut notes)
            }
            (state, reply) => unreachable!("{reply:?} is no answer in {state:?}"),
        };
        notes
    }

    fn decide(
        &self,
        plan: Plan,
        mut list: PeerList,
        claimed: Names,
        notes: &mut Vec<Note>,
    ) -> State {
        for peer in claimed {
            let reason =
                self.claim_problem(&list, &peer).or(match (plan.dead.get(&peer), &plan.obstacle) {
                    (None, _) => Some(DropReason::Alive),
                    (Some(Verdict::Reached), _) => Some(DropReason::Reached),
                    (_, obstacle) => obstacle.clone().map(DropReason::Blocked),
                });
            notes.extend(reason.map(|reason| Note::Dropped(peer, reason)));
        }
        if plan.obstacle.is_some() {
            return State::Stopped(plan);
        }

        let mine: Names = plan.peers(&Verdict::TakeOver).cloned().collect();
        if !mine.is_empty() {
            return self.take_over(
                list,
                mine,
                Work { plan, taken: Names::new(), unconfirmed: Names::new() },
                notes,
            );
        }

        let claimed = plan.batch(list.room);
        if claimed.is_empty() && plan.stale_claims.is_empty() {
            return State::Stopped(plan);
        }
        list.claims.retain(|peer, _| !plan.stale_claims.contains(peer));
        list.claims.extend(claimed.iter().map(|peer| (peer.clone(), self.me.peer.clone())));
        State::Claiming { list, claimed, freed: plan.stale_claims }
    }

    fn take_over(
        &self,
        list: PeerList,
        mut rest: Names,
        work: Work,
        notes: &mut Vec<Note>,
    ) -> State {
        match rest.pop_first() {
            Some(peer) => State::TakingOver { list, peer, rest, work },
            None if work.unconfirmed.is_empty() => self.finish(list, work, notes),
            None => State::Confirming { list, work },
        }
    }

    /// A peer that was taken over is unlisted even if it has come back, so that its pod discards
    /// its database.
    fn finish(&self, mut list: PeerList, mut work: Work, notes: &mut Vec<Note>) -> State {
        for peer in mem::take(&mut work.taken) {
            if let Some(reason) = self.claim_problem(&list, &peer) {
                notes.push(Note::Dropped(peer, reason));
            } else {
                list.remove(&peer);
                work.taken.insert(peer);
            }
        }
        if work.taken.is_empty() { after_work(work.plan) } else { State::Finishing { list, work } }
    }

    fn claim_problem(&self, list: &PeerList, peer: &str) -> Option<DropReason> {
        if !list.lists(peer) {
            Some(DropReason::Unlisted)
        } else if list.holder(peer) != Some(&self.me.peer) {
            Some(DropReason::ClaimLost)
        } else {
            None
        }
    }
}

impl Work {
    fn accept(&mut self, peer: String) {
        self.plan.dead.remove(&peer);
        self.taken.insert(peer);
    }
}

/// Goes round again if there is more to write. A failed takeover ends the pass, so that the caller
/// can back off.
fn after_work(plan: Plan) -> State {
    let failed = plan.peers(&Verdict::TakeOver).next().is_some();
    let more = plan.peers(&Verdict::Claim).next().is_some() || !plan.stale_claims.is_empty();
    if more && !failed { State::start() } else { State::Stopped(plan) }
}
