//! One sync of one Service, under that Service's lock: makes the requests that `protocol` asks for.
//!
//! A sync starts from lists that it shares with other syncs, and mostly finds nothing to do. Before it concludes that
//! something is missing, deletes a balancer or takes one over, it reads again for itself with the balancer locked.
//! It never waits for the cloud: it returns a [`Wait`], and runs again when that is over.

mod apply;
mod serve;
mod write_back;

use std::collections::HashMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Service;
use serde_json::json;
use tokio::time::Instant;
use uuid::Uuid;

use crate::annotations::{PREFIX, Settings};
use crate::backends::Node;
use crate::cloud::{BALANCERS, Balancer, Reads, Target};
use crate::context::{Key, Term};
use crate::desired::{self, BalancerSpec};
use crate::error::Error;
use crate::events::Events;
use crate::ownership::Ownership;
use crate::planner::Slot;
use crate::protocol::{self, Awaited, Found, Outcome, Pass, Reply, Request, ServiceState, Wait};
use crate::service::{self, Attempt, Duty, Identity};

/// What a leader keeps about a Service between syncs.
#[derive(Default)]
pub(crate) struct Memory {
    protocol: protocol::Memory,
    /// What was lately deleted under the balancer, and when.
    freed: HashMap<Slot, Instant>,
    /// The balancer's status when its members were last compared. It changes with their health.
    status: String,
    /// Whether the cloud has been written to since the last report of success.
    unreported: bool,
}

pub(crate) struct Reconciler<'a> {
    pub term: &'a Term,
    pub memory: &'a mut Memory,
    pub events: &'a mut Events,
    /// As read at the start, then as each of our writes left it.
    pub service: &'a mut Service,
    /// The Nodes that the Service selects.
    pub nodes: &'a [Arc<Node>],
    /// How old a shared list may be.
    pub since: Instant,
    /// Only the drift timer asked for this sync, so members that are not due for a read need none.
    pub is_routine: bool,
}

/// What one request leaves for the later ones.
#[derive(Default)]
struct PassState<'a> {
    ownership: Ownership,
    /// The locks on its balancers.
    guards: Option<Box<dyn Send + 'a>>,
    /// The balancer to create. It is worked out before the intent is written.
    spec: Option<BalancerSpec>,
    /// The first error.
    error: Option<Error>,
}

impl PassState<'_> {
    fn balancer(&self, uuid: Uuid) -> &Balancer {
        let found = self.ownership.involved().find(|balancer| balancer.uuid == uuid);
        found.expect("the protocol names only balancers that the lookup found")
    }
}

impl<'a> Reconciler<'a> {
    /// `None` if all is done.
    pub(crate) async fn run(&mut self) -> Result<Option<Wait>, Error> {
        let state = ServiceState {
            duty: Duty::of(self.service),
            has_finalizer: service::has_finalizer(self.service),
            intent: service::intent(self.service),
        };
        // A clean-up parses no settings, so no annotation can stand in its way.
        let settings = match state.duty {
            Duty::Provide => Some(service::annotations(self.service).settings()?),
            _ => None,
        };
        let (timeout, last_wait) = (self.term.options.create_timeout, self.memory.protocol.wait());
        let attempt = Attempt(fastrand::u64(..));
        let mut pass =
            Pass::start(state, attempt, timeout, &mut self.memory.protocol, Instant::now());
        let mut pass_state = PassState::default();
        let outcome = loop {
            let request = pass.request();
            if let Request::Stop(outcome) = request {
                break outcome;
            }
            let reply = match self.make(request, settings.as_ref(), &mut pass_state).await {
                Ok(reply) => reply,
                Err(error) => self.failure(request, error, &mut pass_state).await,
            };
            pass.step(reply, &mut self.memory.protocol, Instant::now());
        };
        let state_of = |awaited| match awaited {
            Awaited::Arrival => None,
            Awaited::Ready(uuid) => Some((uuid, "changing")),
            Awaited::Gone(uuid) => Some((uuid, "being deleted")),
        };
        match (outcome, pass_state.error.take()) {
            (Outcome::Done, _) => Ok(None),
            (Outcome::Wait(wait), _) => {
                if last_wait != Some(wait) {
                    let message = state_of(wait.awaited).map_or(
                        "a balancer was ordered and has not shown up; waiting for it or for --create-timeout".into(),
                        |(uuid, state)| format!("balancer {uuid} is {state}"),
                    );
                    self.note("WaitingForLoadBalancer", message).await;
                }
                Ok(Some(wait))
            }
            (Outcome::Stuck(awaited), _) => {
                let (uuid, state) =
                    state_of(awaited).expect("an order times out, and is never stuck");
                let (name, waited) = (
                    pass_state.balancer(uuid).name.clone(),
                    timeout.try_into().unwrap_or_default(),
                );
                Err(Error::Stuck { uuid, name, state, waited })
            }
            (Outcome::Failed, Some(error)) => Err(error),
            (Outcome::Failed, None) => Err(pass_state
                .ownership
                .balancer
                .expect_err("only a refusal fails a pass by itself")
                .into()),
        }
    }

    async fn make(
        &mut self,
        request: Request,
        settings: Option<&Settings>,
        pass_state: &mut PassState<'a>,
    ) -> Result<Reply, Error> {
        let context = &self.term.context;
        let wanted =
            || settings.expect("only a Service that wants a balancer orders or serves one");
        match request {
            Request::AddFinalizer => self.add_finalizer().await?,
            Request::LookUp { is_fresh } => {
                self.look_up(self.reads(is_fresh), pass_state).await?;
                if let (Some(settings), Ok(Some(balancer))) =
                    (settings, &pass_state.ownership.balancer)
                    && !context.cloud.is_deleting(balancer.uuid)
                {
                    desired::check_immutable(settings, balancer)?;
                }
                let is_deleting = |uuid| context.cloud.is_deleting(uuid);
                return Ok(Reply::Found(Found::new(
                    &pass_state.ownership,
                    &Identity::of(self.service),
                    is_deleting,
                )));
            }
            Request::WriteIntent(attempt) => {
                let planned =
                    context.plan_creation(self.service, wanted(), self.nodes, Reads::Fresh);
                pass_state.spec = Some(planned.await?.0);
                self.write_intent(attempt).await?;
            }
            Request::Create => {
                let created = context.cloud.create(BALANCERS, &json!(pass_state.spec)).await;
                return Ok(Reply::Created(created.map_err(Error::writing("create the balancer"))?));
            }
            Request::CloseIntent(attempt, created) => {
                let closed = self.close_intent(attempt, created).await;
                if let (Some(uuid), Some(spec)) = (created, &pass_state.spec) {
                    self.memory.unreported = true;
                    let message = format!("created balancer {uuid} ({:?})", spec.name);
                    self.note("EnsuringLoadBalancer", message).await;
                }
                closed?;
            }
            Request::Record { balancer, drop_intent } => {
                self.record(balancer.map(|uuid| pass_state.balancer(uuid)), drop_intent).await?;
            }
            Request::Serve { balancer, is_fresh } => {
                let (balancer, lookalikes) =
                    (pass_state.balancer(balancer), &pass_state.ownership.lookalikes);
                return self.serve(wanted(), balancer, lookalikes, self.reads(is_fresh)).await;
            }
            Request::Delete(uuid) => {
                let what = format!("balancer {uuid} ({:?})", pass_state.balancer(uuid).name);
                let deleted = context.cloud.delete(Target::Balancer(uuid)).await;
                deleted.map_err(Error::writing(format!("delete {what}")))?;
                let reason = if settings.is_some() {
                    "DeletingTwinLoadBalancer"
                } else {
                    "DeletingLoadBalancer"
                };
                self.note(reason, format!("deleting {what}")).await;
            }
            Request::Release => self.release(&pass_state.ownership).await?,
            Request::Stop(_) => {}
        }
        Ok(Reply::Done)
    }

    /// Turns an error into the protocol's reply. Errors after which the pass goes on are reported to the user here.
    async fn failure(
        &mut self,
        request: Request,
        error: Error,
        pass_state: &mut PassState<'_>,
    ) -> Reply {
        let reply = if error.had_no_effect() { Reply::Refused } else { Reply::Failed };
        match (request, &reply) {
            (Request::Create, Reply::Failed) => {
                let message = format!("a balancer may or may not have been created: {error}");
                self.warn("CreateOutcomeUnknown", message).await;
            }
            (Request::Record { .. }, Reply::Refused) => {
                let message =
                    format!("annotation {PREFIX}uuid and its like were not written: {error}");
                self.warn("AnnotationsRefused", message).await;
            }
            _ => {}
        }
        // The first error is kept, unless it was a refused `Record`, after which the pass went on.
        if pass_state.error.as_ref().is_none_or(Error::is_forbidden) {
            pass_state.error = Some(error);
        }
        reply
    }

    fn reads(&self, is_fresh: bool) -> Reads {
        if is_fresh { Reads::Fresh } else { Reads::Since(self.since) }
    }

    /// Finds the Service's balancers and locks them. Fresh reads are made while the locks are held.
    async fn look_up(&self, reads: Reads, pass_state: &mut PassState<'a>) -> Result<(), Error> {
        let (me, term, known) =
            (Identity::of(self.service), self.term, self.memory.protocol.known());
        let uuids_in =
            |ownership: &Ownership| Vec::from_iter(ownership.involved().map(|it| it.uuid));
        let (mut uuids, mut shared) = (known.to_vec(), None);
        pass_state.guards = None;
        if reads != Reads::Fresh {
            uuids = uuids_in(shared.insert(term.context.ownership(&me, known, reads).await?));
        }
        loop {
            let keys: Vec<_> = uuids.iter().copied().map(Key::Balancer).collect();
            let guards = term.locks.lock_many(&keys).await;
            let ownership = match shared.take() {
                Some(ownership) => ownership,
                None => term.context.ownership(&me, known, Reads::Fresh).await?,
            };
            if ownership.involved().all(|balancer| uuids.contains(&balancer.uuid)) {
                pass_state.ownership = ownership;
                pass_state.guards = Some(Box::new(guards));
                return Ok(());
            }
            uuids = uuids_in(&ownership);
        }
    }

    async fn note(&mut self, reason: &str, message: String) {
        self.events.note(&self.term.context.cluster, reason, message).await;
    }

    async fn warn(&mut self, reason: &str, message: String) {
        self.events.warn(&self.term.context.cluster, reason, message).await;
    }
}
