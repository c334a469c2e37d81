//! Holds upstream's own Lease while perkey-lb does all of upstream's work, so that the two never run together.
//!
//! The Lease elects nobody: replicas take turns by their claim, and all use one identity here. So it is never released,
//! and an upstream that was left running cannot take it between two leaders.

use std::time::Duration;

use anyhow::Context;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta};
use tokio::time::{Instant, sleep, timeout_at};

use crate::cluster::{self, Cluster};
use crate::fence::Deadline;

const NAMESPACE: &str = "kube-system";
const NAME: &str = "cloud-controller-manager";
const HOLDER: &str = "perkey-lb";
// Upstream's times.
const DURATION_SECONDS: i32 = 15;
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

pub(crate) struct UpstreamLease {
    cluster: Cluster,
    deadline: Deadline,
    /// Another holder's Lease: its version, and when that version was first seen.
    unchanged_since: Option<(Option<String>, Instant)>,
}

impl UpstreamLease {
    /// Each renewal moves `deadline`.
    pub(crate) fn new(cluster: Cluster, deadline: Deadline) -> Self {
        Self { cluster, deadline, unchanged_since: None }
    }

    /// Waits until upstream has stopped. A lack of rights is an error, since that takes an operator to mend.
    pub(crate) async fn acquire(&mut self) -> anyhow::Result<()> {
        let mut reported = None;
        loop {
            match self.try_hold().await {
                Ok(None) => return Ok(()),
                Ok(holder) if holder == reported => {}
                Ok(Some(holder)) => {
                    tracing::warn!(
                        "waiting for Lease {NAMESPACE}/{NAME}, which {holder:?} holds. Remove the other cloud \
                         controller manager, or leave its controllers out of --controllers"
                    );
                    reported = Some(holder);
                }
                Err(error @ cluster::Error::Refused(..)) => {
                    return Err(error)
                        .context("apply deploy/lb/standalone/rbac.yaml to run all controllers");
                }
                Err(error) => tracing::warn!("{error}"),
            }
            sleep(RETRY).await;
        }
    }

    /// Renews the Lease, and returns when it is lost.
    pub(crate) async fn keep(&mut self) {
        let why = loop {
            sleep(RETRY).await;
            match timeout_at(self.deadline.get(), self.try_hold()).await {
                Ok(Ok(Some(holder))) => break format!("{holder:?} has taken it"),
                Ok(Err(error)) => tracing::warn!("{error}"),
                _ => {}
            }
            if self.deadline.has_passed() {
                break format!("it was not renewed in {RENEW_DEADLINE:?}");
            }
        };
        tracing::warn!("no longer leading: Lease {NAMESPACE}/{NAME} is lost, as {why}");
    }

    /// Takes or renews the Lease, or else names its holder.
    async fn try_hold(&mut self) -> Result<Option<String>, cluster::Error> {
        let started = Instant::now();
        let mut lease = self.cluster.lease(NAMESPACE, NAME).await?.unwrap_or_else(|| Lease {
            metadata: ObjectMeta {
                namespace: Some(NAMESPACE.into()),
                name: Some(NAME.into()),
                ..ObjectMeta::default()
            },
            spec: None,
        });
        let (version, spec) =
            (&lease.metadata.resource_version, lease.spec.get_or_insert_default());
        let (holder, now) =
            (spec.holder_identity.take().unwrap_or_default(), MicroTime(jiff::Timestamp::now()));
        if holder != HOLDER {
            // The holder's `renewTime` is by its own clock, so its death is judged by how long the version stays the
            // same.
            self.unchanged_since.take_if(|(seen, _)| seen != version);
            let (_, since) =
                self.unchanged_since.get_or_insert_with(|| (version.clone(), Instant::now()));
            let seconds = spec.lease_duration_seconds.unwrap_or(DURATION_SECONDS).unsigned_abs();
            if !holder.is_empty() && since.elapsed() < Duration::from_secs(seconds.into()) {
                return Ok(Some(holder));
            }
            spec.acquire_time = Some(now.clone());
            spec.lease_transitions =
                Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity = Some(HOLDER.into());
        spec.lease_duration_seconds = Some(DURATION_SECONDS);
        spec.renew_time = Some(now);
        self.cluster.put_lease(&lease).await?;
        self.deadline.set(started + RENEW_DEADLINE);
        Ok(None)
    }
}
