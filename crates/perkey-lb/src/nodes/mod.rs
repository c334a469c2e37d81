//! The node controllers: they initialise Nodes, keep their addresses and labels, and follow their servers' fate.
//!
//! The work goes in rounds and not Node by Node, so that one list of servers does for all Nodes.

pub(crate) mod addresses;
mod decide;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, NodeStatus};
use kube::ResourceExt;
use kube::runtime::reflector::Store;
use serde_json::json;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::Instrument;
use uuid::Uuid;

pub(crate) use decide::{Decision, Project};
use decide::{SHUTDOWN_TAINT, UNINITIALIZED_TAINT, has_taint, is_ready};

use crate::cloud::Reads;
use crate::context::Term;
use crate::error::Error;
use crate::events::{Events, Warning};
use crate::retry::Retries;
use crate::text::printable;
use crate::{cluster, servers};

/// How many Nodes are written to at a time.
const CONCURRENCY: usize = 16;
/// How often a Node that has changed under a write is read and decided on again, within one round.
const CONFLICTS: usize = 3;
/// Changes within this time share a round, as when many Nodes join.
const DEBOUNCE: Duration = Duration::from_millis(100);
/// After a failed list. Every Node that joins waits for it.
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// Drops what no controller reads from a Node that is to be kept in memory.
pub(crate) fn trim(node: &mut Node) {
    node.metadata.managed_fields = None;
    node.annotations_mut().retain(|key, _| key == addresses::PROVIDED_IP);
    if let Some(NodeStatus { addresses, mut conditions, .. }) = node.status.take() {
        conditions.iter_mut().for_each(|all| all.retain(|condition| condition.type_ == "Ready"));
        node.status = Some(NodeStatus { addresses, conditions, ..NodeStatus::default() });
    }
}

/// What about a Node calls for a list of servers as soon as it changes.
#[derive(PartialEq)]
struct Trigger {
    is_uninitialised: bool,
    has_provider_id: bool,
    provided_ip: Option<String>,
}

impl Trigger {
    fn of(node: &Node) -> Self {
        Self {
            is_uninitialised: has_taint(node, UNINITIALIZED_TAINT),
            has_provider_id: servers::provider_id(node).is_some(),
            provided_ip: node.annotations().get(addresses::PROVIDED_IP).cloned(),
        }
    }
}

/// What a leader keeps about a Node.
struct Tracked {
    node: Arc<Node>,
    events: Events,
    trigger: Trigger,
    /// The server that a list last showed for it.
    server: Option<Uuid>,
    /// The last warning. It is repeated only on the refresh timer.
    warning: Option<Warning>,
    retries: Retries,
    /// When to try again, after a failure or while it cannot be initialised.
    retry_at: Option<Instant>,
    /// A write has failed, so rounds pass the Node over until the retry.
    has_failed: bool,
}

impl Tracked {
    fn new(node: &Arc<Node>) -> Self {
        Self {
            node: Arc::clone(node),
            events: Events::about(node.as_ref()),
            trigger: Trigger::of(node),
            server: None,
            warning: None,
            retries: Retries::default(),
            retry_at: None,
            has_failed: false,
        }
    }

    fn is_due(&self, now: Instant) -> bool {
        !self.has_failed || self.retry_at.is_none_or(|at| at <= now)
    }

    async fn sync(&mut self, term: &Term, project: Option<&Project<'_>>) {
        let mut result = self.apply(term, project).await;
        for _ in 0..CONFLICTS {
            if !matches!(result, Err(Error::Cluster(cluster::Error::Changed(_)))) {
                break;
            }
            result = match term.context.cluster.reread(self.node.as_ref()).await {
                Ok(Some(node)) => {
                    self.node = Arc::new(node);
                    self.apply(term, project).await
                }
                Ok(None) => return self.retry_at = None,
                Err(error) => Err(error.into()),
            };
        }
        self.has_failed = result.is_err();
        if let Err(error) = result {
            self.events.warn(&term.context.cluster, "SyncNodeFailed", error).await;
        }
        let is_blocked =
            term.options.common.controllers.node && has_taint(&self.node, UNINITIALIZED_TAINT);
        if !self.has_failed && !is_blocked {
            (self.retries, self.retry_at) = (Retries::default(), None);
        } else if self.retry_at.is_none_or(|at| at <= Instant::now()) {
            self.retry_at = Some(Instant::now() + self.retries.next_pause());
        }
    }

    /// Each write applies only if the Node is still as it was when the decision was made.
    async fn apply(&mut self, term: &Term, project: Option<&Project<'_>>) -> Result<(), Error> {
        let cluster = &term.context.cluster;
        let decision =
            Decision::new(&self.node, term.options.common.controllers, project, self.server);
        self.server = decision.server.or(self.server);
        if project.is_some() && self.warning != decision.warning {
            self.warning.clone_from(&decision.warning);
            if let Some(warning) = &decision.warning {
                self.events.warn(cluster, warning.reason, &warning.message).await;
            }
        }
        if let Some(server) = decision.delete_for {
            term.context.confirm_gone(server).await?;
            cluster.delete_node(&self.node).await?;
            term.metrics.count_node_change("deleted");
            let message =
                format!("deleted the Node: it is not ready, and server {server} does not exist");
            self.events.note(cluster, "DeletingNode", message).await;
            return Ok(());
        }
        let status =
            decision.addresses.as_ref().map(|list| json!({ "status": { "addresses": list } }));
        let patches = Vec::from_iter(status.into_iter().chain(decision.patch(&self.node)));
        if patches.is_empty() {
            return Ok(());
        }
        for patch in patches {
            self.node = Arc::new(cluster.update(self.node.as_ref(), patch).await?);
        }
        tracing::info!("{}", printable(decision.describe().join("; ")));
        term.metrics.count_node_change(if decision.initialises {
            "initialised"
        } else {
            "updated"
        });
        if decision.initialises {
            self.events.note(cluster, "Synced", "the Node is initialised").await;
        }
        Ok(())
    }
}

/// By UID, so a new Node with an old name starts afresh.
#[derive(Default)]
struct Nodes(HashMap<String, Tracked>);

impl Nodes {
    /// Takes in what the watch has seen, and says whether that calls for a list of servers.
    fn update(&mut self, store: &Store<Node>) -> bool {
        let (mut before, mut needs_list) = (std::mem::take(&mut self.0), false);
        for node in store.state() {
            let (uid, trigger) = (node.uid().unwrap_or_default(), Trigger::of(&node));
            let (mut tracked, is_new) =
                before.remove(&uid).map_or_else(|| (Tracked::new(&node), true), |it| (it, false));
            if is_new || trigger != tracked.trigger {
                needs_list |= trigger.is_uninitialised
                    || !trigger.has_provider_id
                    || trigger.provided_ip != tracked.trigger.provided_ip;
                (tracked.trigger, tracked.retry_at) = (trigger, None);
            }
            tracked.node = node;
            self.0.insert(uid, tracked);
        }
        needs_list
    }

    async fn sync(
        &mut self,
        term: &Term,
        project: Option<&Project<'_>>,
        which: impl Fn(&Node) -> bool,
    ) {
        let now = Instant::now();
        let due = self.0.values_mut().filter(|tracked| tracked.is_due(now) && which(&tracked.node));
        let syncs = Vec::from_iter(due.map(|tracked| {
            let span = tracing::error_span!("sync", node = %tracked.node.name_any());
            term.work.track_future(tracked.sync(term, project)).instrument(span)
        }));
        stream::iter(syncs).buffer_unordered(CONCURRENCY).collect::<()>().await;
    }

    async fn round(&mut self, term: &Term) -> Result<(), Error> {
        // A list of its own: it must be newer than every Node that it is compared with.
        let servers = term.context.cloud.servers(Reads::Fresh).await?;
        let project =
            Project::new(&servers, self.0.values().map(|it| (it.node.as_ref(), it.server)));
        self.sync(term, Some(&project), |_| true).await;
        Ok(())
    }
}

/// Whether the lifecycle controller has to ask after the Node's server.
fn needs_checks(node: &Node) -> bool {
    !is_ready(node)
        && servers::provider_id(node).is_none_or(|id| servers::parse_provider_id(id).is_some())
}

/// Runs until shutdown. `changed` is told of each change in `store`.
pub(crate) async fn run(term: &Term, store: &Store<Node>, changed: &Notify) {
    let (options, mut nodes) = (&term.options, Nodes::default());
    let has_lifecycle = options.common.controllers.lifecycle;
    let (mut next_refresh, mut next_check) = (Instant::now(), Instant::now());
    // After a failed list: the back-off, and when it ends.
    let (mut retries, mut retry_at) = (Retries::default(), None);
    while !term.work.is_closed() {
        let needs_list = nodes.update(store);
        if has_lifecycle {
            // This needs no list, so a Node that is ready again loses its taint even while the cloud is down.
            nodes.sync(term, None, |node| is_ready(node) && has_taint(node, SHUTDOWN_TAINT)).await;
        }
        let next_round = |nodes: &Nodes, refresh: Instant, check: Instant| {
            let check = (has_lifecycle && nodes.0.values().any(|it| needs_checks(&it.node)))
                .then_some(check);
            nodes.0.values().filter_map(|it| it.retry_at).chain(check).fold(refresh, Instant::min)
        };
        let now = Instant::now();
        let due = retry_at.unwrap_or_else(|| next_round(&nodes, next_refresh, next_check));
        if needs_list || due <= now {
            if next_refresh <= now {
                next_refresh = now + options.node_status_update_frequency;
                nodes.0.values_mut().for_each(|tracked| tracked.warning = None);
            }
            let result = nodes.round(term).await;
            next_check = Instant::now() + options.node_monitor_period;
            term.metrics.count_node_round(if result.is_ok() { "done" } else { "failed" });
            retry_at = result.err().map(|error| {
                tracing::warn!("cannot check the Nodes: {error}");
                let pause = retries.next_pause().min(LONGEST_RETRY);
                Instant::now() + pause.max(term.context.cloud.pause().unwrap_or_default())
            });
            if retry_at.is_none() {
                retries = Retries::default();
            }
        }
        let due = retry_at.unwrap_or_else(|| next_round(&nodes, next_refresh, next_check));
        if timeout_at(due, changed.notified()).await.is_ok() {
            sleep(DEBOUNCE).await;
        }
    }
}
