//! Acts for one Service. It is woken by anything that might concern the Service, and syncs only if something does.

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use tokio::time::Instant;

use crate::backends::{self, Node};
use crate::context::{Key, Term, Watched};
use crate::error::Error;
use crate::events::Events;
use crate::protocol::{Awaited, Wait};
use crate::reconcile::{Memory, Reconciler};
use crate::retry::{FIRST_RETRY, Retries};
use crate::service::{self, Duty};
use crate::{cloud, cluster};

/// When to act if nothing changes.
#[derive(Clone, Copy)]
enum Next {
    Never,
    Sync(Instant),
    /// See whether the wait is over.
    Poll(Instant, Wait),
}

/// What the last sync worked from.
struct Synced {
    /// As our own writes left it. Otherwise each of them would cause another sync.
    service: Service,
    nodes: Vec<Arc<Node>>,
    watched: Watched,
    /// When it ended. An older list may not show its writes, and must not be used.
    ended: Instant,
    /// It failed over something that another Service has.
    is_in_conflict: bool,
}

pub(crate) struct Actor {
    memory: Memory,
    events: Events,
    synced: Option<Synced>,
    next: Next,
    retries: Retries,
}

fn poll(term: &Term, wait: Wait) -> Next {
    let pause =
        (wait.since.elapsed() / 10).clamp(Duration::from_millis(100), Duration::from_secs(2));
    Next::Poll((Instant::now() + pause).min(wait.since + term.options.create_timeout), wait)
}

impl Actor {
    pub(crate) fn new(service: &Service) -> Self {
        Self {
            memory: Memory::default(),
            events: Events::about(service),
            synced: None,
            next: Next::Never,
            retries: Retries::default(),
        }
    }

    /// Does what is due, given the Service as the watch has it. Returns when it must be woken again at the latest.
    pub(crate) async fn wake(&mut self, term: &Term, service: &Service) -> Option<Instant> {
        if let Some(pause) = term.context.cloud.pause() {
            return Some(Instant::now() + pause);
        }
        // Each reason to sync is a time: the sync may use shared lists that were read since then.
        let timer = self.timer(term, service::uid(service)).await;
        let watched = term.context.watched().clone();
        let (mut outside, mut round) = (timer, None);
        if let Some(synced) = &mut self.synced {
            if watched.nodes_changed != synced.watched.nodes_changed
                && !backends::need_same_members(
                    &synced.nodes,
                    &watched.selected_by(&synced.service),
                )
            {
                outside = outside.max(Some(watched.nodes_changed));
            }
            if synced.is_in_conflict
                && watched.ownership_changed != synced.watched.ownership_changed
            {
                outside = outside.max(Some(watched.ownership_changed));
            }
            round = Some(watched.round_started).filter(|&at| at != synced.watched.round_started);
        }
        let edit = self.is_edited(service).then_some(watched.services_changed);
        if let Some(since) = outside.max(round).max(edit) {
            self.sync(term, service, since, outside.is_some(), round.is_some()).await;
        }
        match self.next {
            Next::Never => None,
            Next::Sync(at) | Next::Poll(at, _) => Some(at),
        }
    }

    /// If a retry is due or a wait is over: the time since which shared lists may be used.
    async fn timer(&mut self, term: &Term, uid: &str) -> Option<Instant> {
        let now = Instant::now();
        match self.next {
            Next::Sync(at) if at <= now => Some(at - FIRST_RETRY),
            Next::Poll(at, wait) if at <= now => {
                // A failed poll counts as the end of the wait. The sync that follows reports the failure and backs off.
                let is_over = now >= wait.since + term.options.create_timeout
                    || is_over(term, uid, wait.awaited).await.unwrap_or(true);
                self.next = poll(term, wait);
                is_over.then(Instant::now)
            }
            _ => None,
        }
    }

    /// Any edit counts while syncs fail, so that a user can ask for a retry.
    fn is_edited(&self, service: &Service) -> bool {
        self.synced.as_ref().is_none_or(|synced| {
            synced.service.metadata.resource_version != service.metadata.resource_version
                && (self.retries.is_failing()
                    || !service::needs_same_balancer(&synced.service, service))
        })
    }

    async fn sync(
        &mut self,
        term: &Term,
        seen: &Service,
        since: Instant,
        is_forced: bool,
        is_round: bool,
    ) {
        let _guard = term.locks.lock(&Key::Service(service::uid(seen).to_owned())).await;
        let started = Instant::now();
        // From the API server and under the lock, since the watch may not show our own last write yet.
        let (mut service, read) = match term.context.cluster.reread(seen).await {
            Ok(Some(service)) => (service, Ok(())),
            Ok(None) => return self.next = Next::Never,
            Err(error) => (seen.clone(), Err(error.into())),
        };
        let is_edited = self.is_edited(&service);
        if !(is_forced || is_round || is_edited) {
            return;
        }
        let (duty, watched) = (Duty::of(&service), term.context.watched().clone());
        let nodes = watched.selected_by(&service);
        let mut since = self.synced.as_ref().map_or(since, |synced| synced.ended.max(since));
        if is_edited {
            since = since.max(watched.services_changed);
        }
        let same_nodes = |synced: &Synced| backends::need_same_members(&synced.nodes, &nodes);
        let mut reconciler = Reconciler {
            term,
            is_routine: !is_forced && !is_edited && self.synced.as_ref().is_some_and(same_nodes),
            memory: &mut self.memory,
            events: &mut self.events,
            service: &mut service,
            nodes: &nodes,
            since,
        };
        let outcome = if read.is_ok() { reconciler.run().await } else { read.map(|()| None) };
        let is_in_conflict = outcome.as_ref().is_err_and(Error::is_conflict);
        self.synced =
            Some(Synced { service, nodes, watched, ended: Instant::now(), is_in_conflict });
        let result;
        (result, self.next) = match outcome {
            Ok(None) => {
                self.retries = Retries::default();
                ("done", Next::Never)
            }
            Ok(Some(wait)) => ("waiting", poll(term, wait)),
            // The Service was edited during the sync. The watch will report that, so this retry is only a fallback.
            Err(Error::Cluster(cluster::Error::Changed(_))) => {
                ("superseded", Next::Sync(Instant::now() + FIRST_RETRY))
            }
            Err(error) => {
                let reason = match duty {
                    Duty::CleanUp => "DeleteLoadBalancerFailed",
                    _ => "SyncLoadBalancerFailed",
                };
                self.events.warn(&term.context.cluster, reason, &error).await;
                ("failed", Next::Sync(Instant::now() + self.retries.next_pause()))
            }
        };
        term.metrics.count_sync(result, started.elapsed());
    }
}

/// Whether the cloud has done what is awaited. It is one small read with no lock held, so a slow balancer holds up no
/// other.
async fn is_over(term: &Term, uid: &str, awaited: Awaited) -> Result<bool, cloud::Error> {
    let cloud = &term.context.cloud;
    Ok(match awaited {
        Awaited::Arrival => cloud.has_balancer_for(&term.context.cluster_id, uid).await?,
        Awaited::Ready(uuid) => {
            cloud.balancer(uuid).await?.is_none_or(|balancer| !balancer.is_changing())
        }
        Awaited::Gone(uuid) => cloud.balancer(uuid).await?.is_none(),
    })
}
