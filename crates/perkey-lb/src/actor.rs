//! The task that acts for one Service: it decides when to sync, and does the waiting in between.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use crate::context::Key;
use crate::controller::Term;
use crate::error::Error;
use crate::events::Events;
use crate::reconcile::{Awaited, Memory, Reconciler, Wait};
use crate::service::{Duty, Identity};
use crate::{cloud, cluster};

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LAST_RETRY: Duration = Duration::from_secs(300);

fn retry_delay(failures: u32) -> Duration {
    FIRST_RETRY.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(LAST_RETRY)
}

/// The reasons to sync that have come up. Any number of them folds into one.
#[derive(Clone)]
struct Mail {
    /// When the latest one did.
    at: Instant,
    /// The Service's resourceVersion, as the watch has it.
    version: Option<String>,
    /// Counts the reasons that lie outside the Service.
    nudges: u64,
}

/// Dropping it ends the actor, after the sync in hand.
pub(crate) struct Mailbox {
    mail: watch::Sender<Mail>,
    in_conflict: Arc<AtomicBool>,
}

impl Mailbox {
    pub(crate) fn service_changed(&self, version: Option<String>, at: Instant) {
        self.mail.send_modify(|mail| (mail.at, mail.version) = (at, version));
    }

    /// Asks for a sync even though the Service has not changed.
    pub(crate) fn nudge(&self, at: Instant) {
        self.mail.send_modify(|mail| (mail.at, mail.nudges) = (at, mail.nudges + 1));
    }

    /// Whether the last sync failed over something that another Service has.
    pub(crate) fn in_conflict(&self) -> bool {
        self.in_conflict.load(Ordering::Relaxed)
    }
}

/// When to sync if no mail comes.
#[derive(Clone, Copy)]
enum Next {
    Never,
    At(Instant),
    After(Wait),
}

pub(crate) struct Actor {
    term: Arc<Term>,
    which: Arc<Identity>,
    mail: watch::Receiver<Mail>,
    in_conflict: Arc<AtomicBool>,
    memory: Memory,
    events: Events,
    /// The resourceVersion that the last sync left. Without it, each of our own writes would cause another.
    synced_version: Option<String>,
    /// No list from before this is of use: it may not show our last write.
    horizon: Instant,
    failures: u32,
}

impl Actor {
    pub(crate) fn new(term: Arc<Term>, which: Arc<Identity>, at: Instant) -> (Self, Mailbox) {
        let (sender, mail) = watch::channel(Mail { at, version: None, nudges: 0 });
        let mailbox = Mailbox { mail: sender, in_conflict: Arc::default() };
        let actor = Self {
            events: Events::new(cluster::reference(
                "Service",
                Some(&which.namespace),
                &which.name,
                Some(&which.uid),
            )),
            term,
            which,
            mail,
            in_conflict: Arc::clone(&mailbox.in_conflict),
            memory: Memory::default(),
            synced_version: None,
            horizon: at,
            failures: 0,
        };
        (actor, mailbox)
    }

    pub(crate) async fn run(mut self) {
        let (mut next, mut nudges, mut is_due) = (Next::Never, 0, true);
        loop {
            let mail = self.mail.borrow_and_update().clone();
            let must = is_due || nudges != mail.nudges;
            nudges = mail.nudges;
            if must || mail.version != self.synced_version {
                next = self.turn(must, mail.at).await.unwrap_or(next);
            }
            tokio::select! {
                changed = self.mail.changed() => match changed {
                    Ok(()) => is_due = false,
                    Err(_) => return,
                },
                horizon = until(&self.term, &self.which.uid, next) => (self.horizon, is_due) = (self.horizon.max(horizon), true),
            }
        }
    }

    /// `None` if there was nothing new to sync.
    async fn turn(&mut self, must: bool, at: Instant) -> Option<Next> {
        let term = Arc::clone(&self.term);
        let _guard = term.locks.lock(&Key::Service(self.which.uid.clone())).await;
        let _slot = term.slots.acquire().await.ok()?;
        let started = Instant::now();
        let mut duty = Duty::Provide;
        // Read from the API server and under the lock, since the watch may not show our own last write yet.
        let outcome = match term.context.cluster.service(&self.which).await {
            Ok(None) => return Some(Next::Never),
            Ok(Some(service))
                if !must && service.metadata.resource_version == self.synced_version =>
            {
                return None;
            }
            Ok(Some(mut service)) => {
                duty = Duty::of(&service);
                let mut reconciler = Reconciler {
                    context: &term.context,
                    locks: &term.locks,
                    create_timeout: term.options.create_timeout,
                    memory: &mut self.memory,
                    events: &mut self.events,
                    service: &mut service,
                    since: at.max(self.horizon),
                };
                let outcome = reconciler.run().await;
                self.synced_version = service.metadata.resource_version;
                outcome
            }
            Err(error) => Err(error.into()),
        };
        self.horizon = Instant::now();
        self.in_conflict.store(outcome.as_ref().is_err_and(Error::is_conflict), Ordering::Relaxed);
        let (result, next) = match outcome {
            Ok(None) => {
                self.failures = 0;
                ("done", Next::Never)
            }
            Ok(Some(wait)) => ("waiting", Next::After(wait)),
            // The change itself comes as mail, and sooner.
            Err(Error::Cluster(cluster::Error::Changed(_))) => {
                ("superseded", Next::At(Instant::now() + FIRST_RETRY))
            }
            Err(error) => {
                let reason = if duty == Duty::CleanUp {
                    "DeleteLoadBalancerFailed"
                } else {
                    "SyncLoadBalancerFailed"
                };
                self.events.warn(&term.context.cluster, reason, &error).await;
                self.failures = self.failures.saturating_add(1);
                ("failed", Next::At(Instant::now() + retry_delay(self.failures)))
            }
        };
        term.metrics.count_sync(result, started.elapsed());
        Some(next)
    }
}

/// Resolves when the next sync is due, with the time from which lists are of use to it.
async fn until(term: &Term, uid: &str, next: Next) -> Instant {
    match next {
        Next::Never => std::future::pending().await,
        Next::At(due) => {
            sleep_until(due).await;
            // Services that failed together retry together, and can share their lists again.
            due - FIRST_RETRY
        }
        Next::After(wait) => {
            let poll = async {
                loop {
                    sleep(
                        (wait.since.elapsed() / 10)
                            .clamp(Duration::from_millis(100), Duration::from_secs(2)),
                    )
                    .await;
                    match is_over(term, uid, wait.awaited).await {
                        Ok(false) => {}
                        // The sync reports a failure that lasts, and backs off.
                        Ok(true) | Err(_) => return,
                    }
                }
            };
            let _ = timeout_at(wait.since + term.options.create_timeout, poll).await;
            Instant::now()
        }
    }
}

/// One small read, with no lock and no slot held, so that a slow balancer holds up no other.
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

#[test]
fn retries_double_from_a_second_to_five_minutes() {
    assert_eq!(
        [1, 2, 3, 9, 10, u32::MAX].map(|failures| retry_delay(failures).as_secs()),
        [1, 2, 4, 256, 300, 300]
    );
}
