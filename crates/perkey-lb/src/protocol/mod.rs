//! When to create, adopt and delete a Service's balancer. No I/O, clock or randomness.
//!
//! A [`Pass`] is one sync of one Service: it names a [`Request`], and [`Pass::step`] takes the [`Reply`]. `reconcile`
//! makes the requests for real, and `model` searches their interleavings.
//!
//! The cloud has no idempotency key and lets names repeat, so an order for a balancer is guarded at each stage:
//!
//! | Cut off after | What keeps it to one balancer |
//! |---|---|
//! | the lookup | The intent is conditional on the Service as it was before the lookup, so only one pass gets to order |
//! | the intent | Whoever finds an intent waits until the balancer shows up or the time-out has passed |
//! | the POST | The tags find the balancer, whatever the Service's annotations say by then |
//! | the time-out | If the first order still arrives, its tags mark it as a twin, which is deleted |

mod memory;
#[cfg(test)]
mod model;

use std::time::Duration;

use tokio::time::Instant;
use uuid::Uuid;

pub(crate) use memory::Memory;

use crate::cloud::Balancer;
use crate::ownership::{self, Ownership};
use crate::service::{Attempt, Duty, Identity};

/// The Service, as read at the start of a pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ServiceState {
    pub duty: Duty,
    pub has_finalizer: bool,
    pub intent: Option<Attempt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Tags {
    /// Adopted, and known only by the Service's annotations, status or UID.
    None,
    Own,
    /// Those of a Service that is gone.
    Inherited,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Candidate {
    uuid: Uuid,
    tags: Tags,
    is_changing: bool,
    /// Its DELETE was accepted, and has yet to take effect.
    is_deleting: bool,
}

/// What a lookup found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Found {
    /// The balancer to use.
    chosen: Option<Candidate>,
    /// The Service's status sends clients to it already.
    is_published: bool,
    /// The Service names a balancer that it may not use. It must not order another instead.
    is_refused: bool,
    /// The balancers that are deleted with the Service.
    owned: Vec<Candidate>,
}

impl Found {
    pub(crate) fn new(
        ownership: &Ownership,
        me: &Identity,
        is_deleting: impl Fn(Uuid) -> bool,
    ) -> Self {
        let candidate = |balancer: &Balancer| Candidate {
            uuid: balancer.uuid,
            tags: match balancer.cluster() {
                None => Tags::None,
                Some(_) if balancer.service_uid() == Some(&me.uid) => Tags::Own,
                Some(_) => Tags::Inherited,
            },
            is_changing: balancer.is_changing(),
            is_deleting: is_deleting(balancer.uuid),
        };
        let chosen = ownership.balancer.iter().flatten().next();
        Self {
            chosen: chosen.map(candidate),
            is_published: chosen.is_some_and(|chosen| ownership::may_show(me, chosen)),
            is_refused: ownership.balancer.is_err(),
            owned: ownership.owned.iter().map(candidate).collect(),
        }
    }
}

/// Writes to the Service apply only if it is unchanged since it was read, but for `CloseIntent`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Request {
    AddFinalizer,
    /// Find the Service's balancers and lock them. Unless `is_fresh`, from lists that syncs share.
    LookUp {
        is_fresh: bool,
    },
    WriteIntent(Attempt),
    /// Order a balancer with the Service's tags.
    Create,
    /// Swap this intent for the order's result, whatever else has been edited meanwhile.
    CloseIntent(Attempt, Option<Uuid>),
    /// Bring the annotations up to date, if they are not.
    Record {
        balancer: Option<Uuid>,
        drop_intent: bool,
    },
    /// Bring the balancer's tags, name and parts and the Service's status up to date.
    Serve {
        balancer: Uuid,
        is_fresh: bool,
    },
    Delete(Uuid),
    /// Remove the status, the intent and the finalizer.
    Release,
    Stop(Outcome),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reply {
    Done,
    Found(Found),
    Created(Uuid),
    /// Writes are needed, and the shared lists may be too old to base them on. Nothing was written to the cloud.
    NeedsFreshReads,
    /// It had no effect, and will have none.
    Refused,
    /// It may have had its effect, or may yet have it.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Outcome {
    Done,
    Wait(Wait),
    /// The wait has outlasted the time-out.
    Stuck(Awaited),
    Failed,
}

/// What the cloud has yet to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Awaited {
    /// Show a balancer that was ordered, if the order went through.
    Arrival,
    Ready(Uuid),
    Gone(Uuid),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Wait {
    pub awaited: Awaited,
    pub since: Instant,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pass {
    service: ServiceState,
    /// For the intent, should this pass order a balancer.
    attempt: Attempt,
    create_timeout: Duration,
    request: Request,
    /// When the outcome of an order became unknown, if its time-out had not passed before the lookup. Only a lookup
    /// that starts after the time-out shows that the order created nothing.
    open_order: Option<Instant>,
    is_fresh: bool,
    found: Found,
    /// `Serve` has failed. The twins are still deleted, and then the pass fails.
    has_failed: bool,
}

impl Pass {
    pub(crate) fn start(
        service: ServiceState,
        attempt: Attempt,
        create_timeout: Duration,
        memory: &mut Memory,
        now: Instant,
    ) -> Self {
        let mut pass = Self {
            service,
            attempt,
            create_timeout,
            request: Request::Stop(Outcome::Done),
            open_order: None,
            is_fresh: false,
            found: Found::default(),
            has_failed: false,
        };
        memory.observe(service.intent, now);
        pass.request = match service.duty {
            Duty::Provide if !service.has_finalizer => Request::AddFinalizer,
            Duty::Provide => pass.look_up(false, memory, now),
            Duty::CleanUp => pass.look_up(true, memory, now),
            Duty::None => pass.request,
        };
        pass
    }

    pub(crate) fn request(&self) -> Request {
        self.request
    }

    /// Takes the reply to the current request, and moves on to the next.
    pub(crate) fn step(&mut self, reply: Reply, memory: &mut Memory, now: Instant) {
        let wait = |awaited| Request::Stop(Outcome::Wait(Wait { awaited, since: now }));
        self.request = match (self.request, reply) {
            (Request::AddFinalizer, Reply::Done) => self.look_up(false, memory, now),
            (Request::LookUp { .. }, Reply::Found(found)) => {
                memory.note_found(&found);
                self.found = found;
                match self.service.duty {
                    Duty::Provide => self.provide(memory, now),
                    _ => self.clean_up(memory, now),
                }
            }
            (Request::WriteIntent(_), Reply::Done) => Request::Create,
            (Request::Create, Reply::Created(uuid)) => {
                memory.known.push(uuid);
                Request::CloseIntent(self.attempt, Some(uuid))
            }
            (Request::Create, Reply::Refused) => Request::CloseIntent(self.attempt, None),
            (Request::Create, _) => {
                memory.unknown_since = Some(now);
                wait(Awaited::Arrival)
            }
            (Request::CloseIntent(_, Some(uuid)), Reply::Done) => wait(Awaited::Ready(uuid)),
            (Request::Record { .. }, Reply::Done) => self.after_record(memory, now),
            // An admission policy forbids the annotation. The intent stays in its place, and the tags find the balancer.
            (Request::Record { .. }, Reply::Refused) if self.can_do_without_record() => {
                self.after_record(memory, now)
            }
            (Request::Serve { is_fresh: false, .. }, Reply::NeedsFreshReads) => {
                self.look_up(true, memory, now)
            }
            // Twins are deleted only once the Service's status points at the balancer that stays.
            (Request::Serve { .. }, reply) if reply == Reply::Done || self.found.is_published => {
                self.has_failed = reply != Reply::Done;
                self.delete_next(memory, now)
            }
            (Request::Delete(uuid), Reply::Done) => {
                let owned = self.found.owned.iter_mut();
                owned.filter(|it| it.uuid == uuid).for_each(|it| it.is_deleting = true);
                self.delete_next(memory, now)
            }
            (Request::Release, Reply::Done) => Request::Stop(Outcome::Done),
            _ => Request::Stop(Outcome::Failed),
        };
        match self.request {
            Request::Stop(Outcome::Done) => memory.wait = None,
            Request::Stop(Outcome::Wait(wait)) => memory.wait = Some(wait),
            _ => {}
        }
        if self.has_failed && matches!(self.request, Request::Stop(_)) {
            self.request = Request::Stop(Outcome::Failed);
        }
    }

    fn look_up(&mut self, is_fresh: bool, memory: &Memory, now: Instant) -> Request {
        self.open_order = memory.open_order(self.create_timeout, now);
        self.is_fresh = is_fresh;
        Request::LookUp { is_fresh }
    }

    fn await_order(&self) -> Option<Request> {
        let wait = Wait { awaited: Awaited::Arrival, since: self.open_order? };
        Some(Request::Stop(Outcome::Wait(wait)))
    }

    fn provide(&mut self, memory: &mut Memory, now: Instant) -> Request {
        if self.found.is_refused {
            return Request::Stop(Outcome::Failed);
        }
        let Some(chosen) = self.found.chosen else {
            return match self.await_order() {
                Some(wait) => wait,
                None if self.is_fresh => {
                    memory.own_intent = Some(self.attempt);
                    Request::WriteIntent(self.attempt)
                }
                None => self.look_up(true, memory, now),
            };
        };
        if chosen.is_deleting {
            return Request::Stop(self.wait_for(Awaited::Gone(chosen.uuid), memory, now));
        }
        if !self.is_fresh && (chosen.tags == Tags::Inherited || self.surplus().next().is_some()) {
            return self.look_up(true, memory, now);
        }
        // The UUID is recorded first. Without it, a rename or the deletion of a twin could leave the balancer
        // impossible to find.
        self.record(Some(chosen.uuid), memory, now)
    }

    fn clean_up(&self, memory: &Memory, now: Instant) -> Request {
        if self.found.owned.is_empty() {
            return self.await_order().unwrap_or(Request::Release);
        }
        // The UUID is recorded first, so that a later pass or leader knows which balancer to wait for, and that no
        // order is open.
        let chosen = self.found.chosen.filter(|chosen| self.found.owned.contains(chosen));
        self.record(chosen.map(|chosen| chosen.uuid), memory, now)
    }

    fn record(&self, balancer: Option<Uuid>, memory: &Memory, now: Instant) -> Request {
        let drop_intent = memory.open_order(self.create_timeout, now).is_none();
        Request::Record { balancer, drop_intent }
    }

    fn can_do_without_record(&self) -> bool {
        self.service.duty == Duty::CleanUp
            || self.found.chosen.is_some_and(|it| it.tags == Tags::Own)
    }

    fn after_record(&self, memory: &mut Memory, now: Instant) -> Request {
        let Some(chosen) = self.found.chosen.filter(|_| self.service.duty == Duty::Provide) else {
            return self.delete_next(memory, now);
        };
        let ready = Awaited::Ready(chosen.uuid);
        if chosen.is_changing {
            return Request::Stop(self.wait_for(ready, memory, now));
        }
        memory.wait.take_if(|wait| wait.awaited == ready);
        Request::Serve { balancer: chosen.uuid, is_fresh: self.is_fresh }
    }

    /// The balancers to delete: all in a clean-up, and otherwise the twins. A lookalike may be somebody else's, so it
    /// stays.
    fn surplus(&self) -> impl Iterator<Item = &Candidate> {
        self.found.owned.iter().filter(|it| {
            self.service.duty == Duty::CleanUp
                || (it.tags != Tags::None && Some(**it) != self.found.chosen)
        })
    }

    fn delete_next(&self, memory: &Memory, now: Instant) -> Request {
        let outcome = match (self.surplus().find(|it| !it.is_deleting), self.surplus().next()) {
            (Some(next), _) => match self.wait_for(Awaited::Ready(next.uuid), memory, now) {
                // A balancer that is `changing` may refuse a DELETE, so that waits. After the time-out it is tried
                // anyway.
                wait @ Outcome::Wait(_) if next.is_changing => wait,
                _ => return Request::Delete(next.uuid),
            },
            (None, Some(going)) => self.wait_for(Awaited::Gone(going.uuid), memory, now),
            (None, None) => Outcome::Done,
        };
        Request::Stop(outcome)
    }

    /// A wait that an earlier pass began keeps its start, so that it times out.
    fn wait_for(&self, awaited: Awaited, memory: &Memory, now: Instant) -> Outcome {
        match memory.wait.filter(|wait| wait.awaited == awaited) {
            Some(wait) if now >= wait.since + self.create_timeout => Outcome::Stuck(awaited),
            wait => Outcome::Wait(wait.unwrap_or(Wait { awaited, since: now })),
        }
    }
}
