//! One term as leader: watches Services and Nodes, and keeps an actor for each Service that needs one.

use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::sync::Arc;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{self, Service};
use kube::ResourceExt;
use kube::runtime::watcher::Event;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval};
use tracing::Instrument;

use crate::actor::{Actor, Mailbox};
use crate::cli::RunOptions;
use crate::context::{Context, Locks};
use crate::metrics::Metrics;
use crate::nodes::Node;
use crate::service::{self, Identity};
use crate::sweep;

pub(crate) struct Term {
    pub context: Context,
    pub options: RunOptions,
    pub locks: Arc<Locks>,
    /// One for each sync in progress.
    pub slots: Semaphore,
    pub metrics: Arc<Metrics>,
}

struct Controller {
    term: Arc<Term>,
    /// Dropping these cancels them, and with them all writes.
    tasks: JoinSet<()>,
    /// By UID, so a Service that takes another's name is another.
    actors: HashMap<String, Mailbox>,
    /// A list that is being received. It takes the place of what is known only when it is whole.
    listed_services: Vec<(Identity, Option<String>)>,
    listed_nodes: BTreeMap<String, Arc<Node>>,
    has_services: bool,
    has_nodes: bool,
}

/// Runs until it is dropped. Returns only if a task has panicked.
pub(crate) async fn run(term: Arc<Term>) -> anyhow::Error {
    let mut services = pin!(term.context.cluster.watch::<Service>());
    let mut nodes = pin!(term.context.cluster.watch::<v1::Node>());
    let mut drift = interval(term.options.drift_interval);
    drift.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (sweeps, due) = watch::channel(Instant::now());
    let mut tasks = JoinSet::new();
    tasks.spawn(sweep::run(Arc::clone(&term), due));
    let mut controller = Controller {
        term,
        tasks,
        actors: HashMap::new(),
        listed_services: Vec::new(),
        listed_nodes: BTreeMap::new(),
        has_services: false,
        has_nodes: false,
    };
    let mut is_first = true;
    loop {
        tokio::select! {
            Some(event) = nodes.next() => controller.on_node(event),
            // A sync before the Nodes are known would empty the pools.
            Some(event) = services.next(), if controller.has_nodes => controller.on_service(event),
            _ = drift.tick(), if controller.has_services => {
                if std::mem::take(&mut is_first) {
                    drift.reset();
                    sweeps.send_modify(|_| {});
                } else {
                    sweeps.send_replace(controller.nudge_all());
                }
            }
            Some(ended) = controller.tasks.join_next() => if let Err(panic) = ended {
                return panic.into();
            },
        }
    }
}

impl Controller {
    /// Gives all the same time, so that they share one set of lists.
    fn nudge_all(&self) -> Instant {
        let now = Instant::now();
        self.actors.values().for_each(|actor| actor.nudge(now));
        now
    }

    fn on_node(&mut self, event: Event<v1::Node>) {
        let mut watched = self.term.context.watched();
        let changed = match event {
            Event::Init => return self.listed_nodes.clear(),
            Event::InitApply(node) => {
                return self
                    .listed_nodes
                    .extend(Node::if_eligible(node).map(|node| (node.name.clone(), node.into())));
            }
            Event::InitDone => {
                self.has_nodes = true;
                std::mem::replace(&mut watched.nodes, std::mem::take(&mut self.listed_nodes))
                    != watched.nodes
            }
            Event::Delete(node) => watched.nodes.remove(&node.name_any()).is_some(),
            Event::Apply(node) => match (node.name_any(), Node::if_eligible(node).map(Arc::new)) {
                (name, Some(node)) => watched.nodes.insert(name, Arc::clone(&node)) != Some(node),
                (name, None) => watched.nodes.remove(&name).is_some(),
            },
        };
        if changed {
            watched.nodes_changed = self.nudge_all();
        }
    }

    fn on_service(&mut self, event: Event<Service>) {
        let now = Instant::now();
        match event {
            Event::Init => self.listed_services.clear(),
            Event::InitApply(service) => {
                self.listed_services.push((Identity::of(&service), service.resource_version()))
            }
            Event::InitDone => {
                self.has_services = true;
                let listed = std::mem::take(&mut self.listed_services);
                let mut gone = self.term.context.watched().services.clone();
                for (identity, version) in listed {
                    gone.remove(&identity.uid);
                    self.apply(identity, version, now);
                }
                gone.keys().for_each(|uid| self.forget(uid, now));
            }
            Event::Apply(service) => {
                self.apply(Identity::of(&service), service.resource_version(), now)
            }
            Event::Delete(service) => self.forget(service::uid(&service), now),
        }
        self.term.metrics.services.set(self.actors.len().try_into().unwrap_or(i64::MAX));
    }

    fn apply(&mut self, identity: Identity, version: Option<String>, now: Instant) {
        let new = Arc::new(identity);
        let old = self.term.context.watched().services.insert(new.uid.clone(), Arc::clone(&new));
        if old.is_some_and(|old| old.is_live() && old != new) {
            self.nudge_conflicts(&new.uid, now);
        }
        if !new.is_live() {
            return drop(self.actors.remove(&new.uid));
        }
        // The runtime has one thread, so no actor runs before a whole list has been applied.
        let mailbox = self.actors.entry(new.uid.clone()).or_insert_with(|| {
            let span = tracing::error_span!("sync", service = %new);
            let (actor, mailbox) = Actor::new(Arc::clone(&self.term), new, now);
            self.tasks.spawn(actor.run().instrument(span));
            mailbox
        });
        mailbox.service_changed(version, now);
    }

    fn forget(&mut self, uid: &str, now: Instant) {
        self.term.context.watched().services.remove(uid);
        if self.actors.remove(uid).is_some() {
            self.nudge_conflicts(uid, now);
        }
    }

    /// A Service may have let go of a balancer or a floating IP that others are waiting for.
    fn nudge_conflicts(&self, changed: &str, now: Instant) {
        let waiting =
            self.actors.iter().filter(|(uid, actor)| *uid != changed && actor.in_conflict());
        waiting.for_each(|(_, actor)| actor.nudge(now));
    }
}
