//! The Service controller: kube's `Controller` wakes an [`Actor`] for each Service that needs one.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::future::ready;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::Service;
use kube::runtime::controller::{Action, Config};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::reflector::store::Writer;
use kube::runtime::watcher::Event;
use kube::runtime::{Controller, WatchStreamExt};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep};
use tracing::Instrument;

use crate::actor::Actor;
use crate::context::Term;
use crate::service::{self, Duty, Identity};
use crate::sweep;

/// A round reads the members of this many pools, or of one for every two Services if that is more.
const POOLS_PER_ROUND: usize = 50;

struct Shared {
    term: Arc<Term>,
    /// By UID, so a new Service with an old name gets a new actor. An entry is `None` while its actor runs.
    actors: Mutex<HashMap<String, Option<Actor>>>,
    /// Wakes all actors.
    wake_all: Arc<Notify>,
}

impl Shared {
    fn actors<T>(&self, change: impl FnOnce(&mut HashMap<String, Option<Actor>>) -> T) -> T {
        let mut actors: MutexGuard<'_, _> =
            self.actors.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut actors);
        self.term.metrics.services.set(actors.len().try_into().unwrap_or(i64::MAX));
        result
    }

    /// Sees each event before the store does.
    fn observe(&self, event: &Event<Service>) {
        let (context, now) = (&self.term.context, Instant::now());
        let (old, new) = match event {
            Event::Init | Event::InitApply(_) => return,
            Event::InitDone => (None, None),
            Event::Apply(new) => (context.services.get(&ObjectRef::from_obj(new)), Some(new)),
            Event::Delete(old) => (Some(Arc::new(old.clone())), None),
        };
        let live = |service: Option<&Service>| service.map(Identity::of).filter(Identity::is_live);
        let (old, new, is_list) =
            (live(old.as_deref()), live(new), matches!(event, Event::InitDone));
        let mut watched = context.watched();
        if is_list || new.is_some() {
            watched.services_changed = now;
        }
        if is_list || (old.is_some() && old != new) {
            watched.ownership_changed = now;
            self.wake_all.notify_one();
        }
        if let Some(old) = old.filter(|old| new.is_none_or(|new| new.uid != old.uid)) {
            self.actors(|actors| actors.remove(&old.uid));
        }
    }

    fn start_round(&self) -> Instant {
        let context = &self.term.context;
        // A Service that went while the watch was broken has had no event of its own.
        let live = context.services.state_filter(|service| Duty::of(service) != Duty::None);
        let uids: HashSet<_> = live.iter().map(|service| service::uid(service)).collect();
        self.actors(|actors| actors.retain(|uid, _| uids.contains(uid.as_str())));
        context.cloud.member_cache.forget_oldest(POOLS_PER_ROUND.max(live.len() / 2));
        let now = Instant::now();
        context.watched().round_started = now;
        self.wake_all.notify_one();
        now
    }
}

async fn reconcile(service: Arc<Service>, shared: Arc<Shared>) -> Result<Action, Infallible> {
    let (term, uid) = (&shared.term, service::uid(&service));
    if Duty::of(&service) == Duty::None || term.work.is_closed() {
        return Ok(Action::await_change());
    }
    let actor = shared.actors(|actors| actors.entry(uid.to_owned()).or_default().take());
    let mut actor = actor.unwrap_or_else(|| Actor::new(&service));
    let span = tracing::error_span!("sync", service = %service::full_name(&service));
    let next = term.work.track_future(actor.wake(term, &service)).instrument(span).await;
    shared.actors(|actors| actors.get_mut(uid).map(|slot| *slot = Some(actor)));
    let requeue = |at: Instant| Action::requeue(at.saturating_duration_since(Instant::now()));
    Ok(next.map_or_else(Action::await_change, requeue))
}

/// Runs until it is dropped. The Nodes must be known, or the first syncs would empty the pools. `wake_all` is told
/// when they change.
pub(crate) async fn run(term: Arc<Term>, services: Writer<Service>, wake_all: Arc<Notify>) {
    let shared = Arc::new(Shared {
        term: Arc::clone(&term),
        actors: Mutex::default(),
        wake_all: Arc::clone(&wake_all),
    });
    let observer = Arc::clone(&shared);
    let changed = term
        .context
        .cluster
        .watch(service::trim)
        .inspect(move |event| observer.observe(event))
        .map(Ok)
        .reflect(services)
        .applied_objects();
    let wakes = stream::unfold(wake_all, async |wake_all| {
        wake_all.notified().await;
        Some(((), wake_all))
    });
    let syncs = Controller::for_stream(changed, term.context.services.clone())
        .with_config(Config::default().concurrency(term.options.concurrency))
        .reconcile_all_on(wakes)
        .run(reconcile, |_, never, _| match *never {}, Arc::clone(&shared))
        .for_each(|_| ready(()));

    let (rounds, due) = watch::channel(term.context.watched().round_started);
    let drift = async {
        if term.context.services.wait_until_ready().await.is_ok() {
            rounds.send_replace(term.context.watched().services_changed);
            loop {
                sleep(term.options.drift_interval).await;
                rounds.send_replace(shared.start_round());
            }
        }
    };
    tokio::join!(syncs, drift, sweep::run(&term, due));
}
