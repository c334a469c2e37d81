//! `perkey-lb run`: stands by, leads while the claim stands, and stands by again.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context as _;
use perkey_claim::{Claim, Store, Waiting};
use perkey_program::signals::Shutdown;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::cli::RunOptions;
use crate::cluster::Connection;
use crate::context::{Context, Locks};
use crate::controller::{self, Term};
use crate::fence::Fence;
use crate::metrics::Metrics;
use crate::{cloud, endpoints};

const KEY: &str = "perkey-lb";
const RETRY: Duration = Duration::from_secs(2);
/// How long syncs get to finish at shutdown. A pod has 30 seconds by default.
const DRAIN: Duration = Duration::from_secs(10);

pub(crate) async fn run(options: RunOptions) -> anyhow::Result<()> {
    let mut shutdown = Shutdown::catch(&[]).context("cannot catch signals")?;
    let (metrics, locks) = (Arc::new(Metrics::default()), Arc::new(Locks::new()));
    let cloud = cloud::Client::from_environment(Arc::clone(&metrics))?;
    if let Some(address) = options.listen {
        endpoints::start(address, Arc::clone(&metrics), Arc::clone(&locks))?;
    }
    let connection = tokio::select! {
        connection = Connection::open(options.common.cluster_id.clone()) => connection?,
        () = shutdown.requested() => return Ok(()),
    };
    let store = Store::open(format!("k8s://{}", options.claim_namespace))
        .await
        .context("cannot open the claim's store")?;
    tracing::info!(cluster_id = connection.cluster_id, store = store.address(), "started");

    loop {
        let claim = tokio::select! {
            claim = acquire(&store, options.claim_ttl, &metrics) => Arc::new(claim?),
            () = shutdown.requested() => return Ok(()),
        };
        tracing::info!(token = %claim.token(), "leading");
        metrics.leader.set(1);
        let term = Arc::new(Term {
            context: Context::new(
                cloud.clone(),
                &connection,
                options.common.enforce_source_ranges,
                Fence::new(&claim),
            ),
            options: options.clone(),
            locks: Arc::clone(&locks),
            slots: Semaphore::new(options.concurrency.into()),
            metrics: Arc::clone(&metrics),
        });
        let mut is_shutting_down = false;
        // A sync that is cut off between its intent and its POST makes the next leader wait out the time-out.
        let drained = async {
            shutdown.requested().await;
            tracing::info!("shutting down");
            is_shutting_down = true;
            let _ = timeout(DRAIN, term.slots.acquire_many(options.concurrency.into())).await;
            term.slots.close();
        };
        let ended = tokio::select! {
            biased;
            reason = claim.stopping() => {
                tracing::warn!("no longer leading: {reason}");
                Ok(())
            }
            () = drained => Ok(()),
            panic = controller::run(Arc::clone(&term)) => Err(panic),
        };
        metrics.step_down();
        if let Some(claim) = Arc::into_inner(claim)
            && let Err(error) = claim.release().await
        {
            tracing::warn!("the claim was not released: {error}");
        }
        if is_shutting_down || ended.is_err() {
            return ended;
        }
    }
}

/// Outlasts outages. A store that refuses us is an error, since that takes an operator to mend.
async fn acquire(store: &Store, ttl: Duration, metrics: &Arc<Metrics>) -> anyhow::Result<Claim> {
    loop {
        let queued = Arc::clone(metrics);
        let request = store.claim(KEY).ttl(ttl).on_wait(move |waiting| match waiting {
            Waiting::Behind(holders) => {
                queued.set_ready();
                let leader = holders
                    .first()
                    .map_or_else(|| "another replica".to_owned(), ToString::to_string);
                tracing::info!("standing by; the leader is {leader}");
            }
            Waiting::Outage(error) => tracing::warn!("{error}"),
            _ => {}
        });
        match request.acquire().await {
            Ok(claim) => {
                metrics.set_ready();
                return Ok(claim);
            }
            Err(error @ perkey_claim::Error::Unavailable { .. }) => {
                tracing::warn!("{error}")
            }
            Err(error) => return Err(error).context("cannot take the leader's claim"),
        }
        sleep(RETRY).await;
    }
}
