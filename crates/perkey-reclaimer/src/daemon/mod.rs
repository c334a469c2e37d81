//! `-run-reclaim-daemon`: three loops on one thread, none of which any error ends.
//!
//! One follows the Nodes, one makes passes, and one tells the router whom to connect to.

mod cluster;
mod passes;
mod schedule;

use std::cell::RefCell;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use perkey_program::signals::Shutdown;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};
use tracing::{debug, info, warn};

use self::cluster::Cluster;
use self::schedule::{SETTLE, Schedule};
use crate::driver::Driver;
use crate::kubernetes::peer_addresses;

/// A watch that lasts this long was a healthy one, however it ends.
const HEALTHY_WATCH: Duration = Duration::from_secs(10);

struct Daemon {
    driver: Driver,
    interval: Duration,
    cluster: RefCell<Cluster>,
    schedule: RefCell<Schedule>,
    /// The first attempt to list the Nodes is over.
    listed: Notify,
    /// A deletion, for the loop that makes passes and for the one that sets targets.
    pass_wanted: Notify,
    targets_wanted: Notify,
}

/// Returns on SIGINT or SIGTERM, in whatever step: the next start resumes it.
pub(crate) async fn run(driver: Driver, interval: Duration) -> Result<()> {
    let mut shutdown = Shutdown::catch(&[]).context("cannot catch signals")?;
    info!("reclaiming as {} on the Node {}", driver.me.peer, driver.me.node);
    let daemon = Daemon {
        cluster: Cluster::new(driver.me.node.clone()).into(),
        schedule: Schedule::new(interval, Instant::now()).into(),
        driver,
        interval,
        listed: Notify::new(),
        pass_wanted: Notify::new(),
        targets_wanted: Notify::new(),
    };
    tokio::select! {
        () = shutdown.requested() => {}
        never = daemon.follow_nodes() => match never {},
        never = daemon.make_passes() => match never {},
        never = daemon.set_targets() => match never {},
    }
    info!("stopping");
    Ok(())
}

/// Pauses that grow from a quarter of a second to between 10 and 20 s.
struct Backoff(ExponentialBackoff);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(10);

    fn new() -> Self {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(250))
            .with_max_delay(Self::LONGEST);
        Self(pauses.with_factor(1.5).with_jitter().without_max_times().build())
    }

    fn next(&mut self) -> Duration {
        self.0.next().unwrap_or(Self::LONGEST)
    }
}

impl Daemon {
    async fn follow_nodes(&self) -> Infallible {
        let mut watch = self.driver.api.watch_nodes();
        let mut backoff = Backoff::new();
        loop {
            let start = Instant::now();
            let error = loop {
                let change = watch.next().await;
                self.listed.notify_one();
                let deleted = match change {
                    Ok(change) => self.cluster.borrow_mut().apply(change),
                    Err(error) => break error,
                };
                deleted.into_iter().for_each(|node| self.node_deleted(node));
            };
            warn!("cannot follow the Nodes, and will try again: {error:#}");
            if start.elapsed() > HEALTHY_WATCH {
                backoff = Backoff::new();
            }
            sleep(backoff.next()).await;
        }
    }

    fn node_deleted(&self, node: String) {
        debug!("the Node {node} was deleted");
        self.schedule.borrow_mut().node_deleted(node, Instant::now());
        self.pass_wanted.notify_one();
        self.targets_wanted.notify_one();
    }

    async fn set_targets(&self) -> Infallible {
        loop {
            self.targets_wanted.notified().await;
            let mut backoff = Backoff::new();
            sleep(SETTLE).await;
            while let Err(error) = self.send_targets().await {
                warn!(
                    "cannot tell the router of the remaining Nodes, and will try again: {error:#}"
                );
                sleep(backoff.next()).await;
            }
        }
    }

    async fn send_targets(&self) -> Result<()> {
        let targets = peer_addresses(self.cluster.borrow().ips())?;
        self.driver.router.set_targets(&targets).await
    }
}
