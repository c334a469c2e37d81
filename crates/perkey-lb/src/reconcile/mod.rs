//! One sync of one Service, under that Service's lock.
//!
//! A sync starts from lists that it shares with other syncs, and mostly finds nothing to do. Before it concludes that
//! something is missing, deletes a balancer or takes one over, it reads again for itself with the balancer locked.
//! It never waits for the cloud: it returns a [`Wait`], and runs again when that is over.

mod apply;
mod create;
mod provide;
mod remove;

use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use serde_json::{Value, json};
use tokio::time::Instant;
use uuid::Uuid;

use crate::annotations::PREFIX;
use crate::cloud::{Balancer, Reads};
use crate::context::{Context, Key, Locks};
use crate::error::Error;
use crate::events::Events;
use crate::ownership::Standing;
use crate::service::{self, Duty, INTENT, Identity};

/// What the cloud has yet to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Awaited {
    /// Show a balancer that was ordered, if the order went through.
    Arrival,
    Ready(Uuid),
    Gone(Uuid),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Wait {
    pub awaited: Awaited,
    pub since: Instant,
}

/// `None` if all is done.
pub(crate) type Outcome = Result<Option<Wait>, Error>;

/// What a leader keeps about a Service between syncs. A new leader starts without, and is only slower for it.
#[derive(Default)]
pub(crate) struct Memory {
    order: create::Order,
    /// The Service's balancers as last seen, which a list may not show yet.
    known: Vec<Uuid>,
    /// The last sync's wait, so that its clock runs on.
    wait: Option<Wait>,
    /// When something under the balancer was last deleted.
    last_delete: Option<Instant>,
    /// Whether the cloud has been written to since the last report of success.
    unreported: bool,
}

pub(crate) struct Reconciler<'a> {
    pub context: &'a Context,
    pub locks: &'a Locks,
    pub create_timeout: Duration,
    pub memory: &'a mut Memory,
    pub events: &'a mut Events,
    /// As read at the start, then as each of our writes left it.
    pub service: &'a mut Service,
    /// How old a shared list may be.
    pub since: Instant,
}

/// The balancers that a sync may write to.
fn involved(standing: &Standing) -> Vec<Uuid> {
    let balancers = standing.balancer.iter().flatten().chain(&standing.owned);
    let mut uuids: Vec<_> = balancers.map(|balancer| balancer.uuid).collect();
    uuids.sort();
    uuids.dedup();
    uuids
}

impl<'a> Reconciler<'a> {
    pub(crate) async fn run(&mut self) -> Outcome {
        let outcome = match Duty::of(self.service) {
            Duty::Provide => self.provide().await,
            Duty::CleanUp => self.clean_up().await,
            Duty::None => Ok(None),
        };
        if matches!(outcome, Ok(None)) {
            self.memory.wait = None;
        }
        outcome
    }

    fn me(&self) -> Identity {
        Identity::of(self.service)
    }

    /// Finds the Service's balancers and locks them. A fresh standing was read while the locks were held.
    async fn locate(&mut self, reads: Reads) -> Result<(Standing, impl Send + use<'a>), Error> {
        let (me, context, locks) = (self.me(), self.context, self.locks);
        let mut uuids = self.memory.known.clone();
        let mut shared = None;
        if reads != Reads::Fresh {
            uuids =
                involved(shared.insert(context.standing(&me, &self.memory.known, reads).await?));
        }
        loop {
            let keys: Vec<_> = uuids.iter().copied().map(Key::Balancer).collect();
            let guards = locks.lock_many(&keys).await;
            let standing = match shared.take() {
                Some(standing) => standing,
                None => context.standing(&me, &self.memory.known, Reads::Fresh).await?,
            };
            let found = involved(&standing);
            if found.iter().all(|uuid| uuids.contains(uuid)) {
                self.memory.known = found;
                if standing
                    .owned
                    .iter()
                    .any(|balancer| balancer.is_tagged_for(&context.cluster_id, &me.uid))
                {
                    self.memory.order.settle();
                }
                return Ok((standing, guards));
            }
            uuids = found;
        }
    }

    async fn update(&mut self, changes: Value) -> Result<(), Error> {
        *self.service = self.context.cluster.update(self.service, changes).await?;
        Ok(())
    }

    /// Writes the balancer into the Service's annotations, and drops an intent that has run its course.
    async fn record(&mut self, balancer: &Balancer) -> Result<(), Error> {
        let annotations = service::annotations(self.service);
        let mut changes = serde_json::Map::new();
        // A zone that is set stays: the Service may be on its way to a new balancer there.
        let zone =
            annotations.get("zone").filter(|zone| !zone.is_empty()).unwrap_or(&balancer.zone.slug);
        let wanted =
            [("uuid", &*balancer.uuid.to_string()), ("config-version", "1"), ("zone", zone)];
        for (suffix, value) in
            wanted.into_iter().filter(|(suffix, value)| annotations.get(suffix) != Some(value))
        {
            changes.insert(format!("{PREFIX}{suffix}"), value.into());
        }
        if annotations.0.contains_key(INTENT)
            && self.memory.order.open_since(self.create_timeout).is_none()
        {
            changes.insert(INTENT.into(), Value::Null);
        }
        if changes.is_empty() {
            Ok(())
        } else {
            self.update(json!({ "metadata": { "annotations": changes } })).await
        }
    }

    /// Waits for a balancer to be ready or gone, unless that has already taken too long.
    async fn wait_for(&mut self, awaited: Awaited, balancer: &Balancer) -> Outcome {
        let (uuid, name) = (balancer.uuid, balancer.name.clone());
        let state = if awaited == Awaited::Gone(uuid) { "being deleted" } else { "changing" };
        let Some(wait) = self.memory.wait.filter(|wait| wait.awaited == awaited) else {
            self.note("WaitingForLoadBalancer", format!("balancer {uuid} ({name:?}) is {state}"))
                .await;
            return Ok(Some(*self.memory.wait.insert(Wait { awaited, since: Instant::now() })));
        };
        if wait.since.elapsed() < self.create_timeout {
            return Ok(Some(wait));
        }
        Err(Error::Stuck {
            uuid,
            name,
            state,
            waited: self.create_timeout.try_into().unwrap_or_default(),
        })
    }

    async fn note(&mut self, reason: &str, message: String) {
        self.events.note(&self.context.cluster, reason, message).await;
    }

    async fn warn(&mut self, reason: &str, message: String) {
        self.events.warn(&self.context.cluster, reason, message).await;
    }
}
