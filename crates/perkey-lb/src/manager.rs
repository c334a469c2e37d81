//! `perkey-lb run`: starts the chosen controllers for each term as leader.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{self, Service};
use kube::ResourceExt;
use kube::runtime::reflector::{self, store::Writer};
use kube::runtime::watcher::Event;
use perkey_program::signals::Shutdown;
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::backends::Node;
use crate::cli::RunOptions;
use crate::cluster::{Cluster, Connection};
use crate::context::{Context, Locks, Term};
use crate::fence::{Deadline, Fence};
use crate::metrics::Metrics;
use crate::upstream_lease::UpstreamLease;
use crate::{cloud, controller, endpoints, leader, nodes};

/// How long work in hand gets to finish at shutdown. A pod has 30 seconds by default.
const DRAIN: Duration = Duration::from_secs(10);

pub(crate) async fn run(options: RunOptions) -> anyhow::Result<()> {
    let mut signals = Shutdown::catch(&[]).context("cannot catch signals")?;
    let shutdown = CancellationToken::new();
    let requested = shutdown.clone().drop_guard();
    tokio::spawn(async move {
        signals.requested().await;
        tracing::info!("shutting down");
        drop(requested);
    });
    let (metrics, locks) = (Arc::new(Metrics::default()), Arc::new(Locks::new()));
    let cloud = cloud::Client::from_environment(Arc::clone(&metrics))?;
    if let Some(address) = options.listen {
        endpoints::start(address, &metrics, &locks)?;
    }
    let opening = Connection::open(options.common.cluster_id.clone());
    let Some(connection) = shutdown.run_until_cancelled(opening).await.transpose()? else {
        return Ok(());
    };
    let controllers = options.common.controllers;
    tracing::info!(cluster_id = connection.cluster_id, %controllers, "started");

    let term = async |mut fence: Fence| {
        let mut lease = None;
        if controllers.are_all() {
            let deadline = Deadline::default();
            let held = lease.insert(UpstreamLease::new(
                Cluster::new(&connection, fence.clone()),
                deadline.clone(),
            ));
            if shutdown.run_until_cancelled(held.acquire()).await.transpose()?.is_none() {
                return Ok(());
            }
            fence = fence.until(deadline);
        }
        let (services, writer) = reflector::store();
        let enforce = options.common.enforce_source_ranges;
        let term = Arc::new(Term {
            context: Context::new(cloud.clone(), &connection, services, enforce, fence),
            options: options.clone(),
            locks: Arc::clone(&locks),
            metrics: Arc::clone(&metrics),
            work: TaskTracker::new(),
        });
        // A task of its own, so that a panic ends the term as an error does.
        let running =
            AbortOnDropHandle::new(tokio::spawn(run_controllers(Arc::clone(&term), writer)));
        let lease_lost = async {
            match &mut lease {
                Some(lease) => lease.keep().await,
                None => pending().await,
            }
        };
        // Syncs get time to finish. One that is cut off between its intent and its POST would make the next leader wait
        // for `--create-timeout`.
        let drained = async {
            shutdown.cancelled().await;
            term.work.close();
            let _ = timeout(DRAIN, term.work.wait()).await;
        };
        tokio::select! {
            () = lease_lost => Ok(()),
            () = drained => Ok(()),
            ended = running => ended.context("a controller has failed"),
        }
    };
    leader::lead(
        connection.store(&options.claim_namespace)?,
        options.claim_ttl,
        &metrics,
        &shutdown,
        term,
    )
    .await
}

/// Runs until it is dropped. All controllers share one watch of the Nodes.
async fn run_controllers(term: Arc<Term>, services: Writer<Service>) {
    let (store, mut writer) = reflector::store::<v1::Node>();
    let (wake_services, wake_nodes) = (Arc::new(Notify::new()), Notify::new());
    let controllers = term.options.common.controllers;
    let watch = async {
        let mut events = pin!(term.context.cluster.watch(nodes::trim));
        while let Some(event) = events.next().await {
            writer.apply_watcher_event(&event);
            let mut watched = term.context.watched();
            let is_current = match &event {
                Event::Init | Event::InitApply(_) => continue,
                Event::Apply(node) => {
                    watched.is_current(&node.name_any(), Node::if_eligible(node).as_ref())
                }
                Event::Delete(_) | Event::InitDone => false,
            };
            wake_nodes.notify_one();
            if !is_current {
                watched.set_nodes(store.state().iter().map(Arc::as_ref));
                wake_services.notify_one();
            }
        }
    };
    let service_controller = async {
        if controllers.service {
            controller::run(Arc::clone(&term), services, Arc::clone(&wake_services)).await;
        }
    };
    let node_controllers = async {
        if controllers.has_node_work() {
            nodes::run(&term, &store, &wake_nodes).await;
        }
    };
    let once_nodes_are_known = async {
        if store.wait_until_ready().await.is_ok() {
            tokio::join!(service_controller, node_controllers);
        }
    };
    tokio::join!(watch, once_nodes_are_known);
}
