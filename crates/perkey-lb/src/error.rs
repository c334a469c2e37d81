//! Why a sync stopped.

use uuid::Uuid;

use crate::annotations::{BadAnnotation, FloatingIpName, PREFIX};
use crate::desired::Unsupported;
use crate::ownership::Refusal;
use crate::{cloud, cluster};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Annotation(#[from] BadAnnotation),
    #[error(transparent)]
    Unsupported(#[from] Unsupported),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
    #[error("cannot read from the cloud: {0}")]
    Read(#[from] cloud::Error),
    #[error("cannot {0}: {1}")]
    Write(String, cloud::Error),
    #[error(
        "server {0} exists, but the list of servers lacks it or shows it in a form that cannot be read"
    )]
    ServerUnlisted(Uuid),
    #[error("pool {0} vanished while it was being read")]
    PoolVanished(Uuid),
    #[error(
        "balancer {uuid} ({name:?}) is still {state} after {waited:#}; if that lasts, ask the cloud's support"
    )]
    Stuck { uuid: Uuid, name: String, state: &'static str, waited: jiff::SignedDuration },
    #[error("floating IP {0} in annotation {PREFIX}floating-ips does not exist in this project")]
    NoFloatingIp(FloatingIpName),
    #[error(
        "floating IP {0} stays with {1}; release it there, or take it out of annotation {PREFIX}floating-ips"
    )]
    FloatingIpTaken(FloatingIpName, String),
}

impl Error {
    /// Whether a change to another Service can end it.
    pub(crate) fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::FloatingIpTaken(..))
    }

    /// Whether it is about a write that was turned down, and so had no effect.
    pub(crate) fn had_no_effect(&self) -> bool {
        self.is_forbidden() || matches!(self, Self::Write(_, error) if error.had_no_effect())
    }

    /// Whether the API server's policy or validation stands in the way.
    pub(crate) fn is_forbidden(&self) -> bool {
        matches!(self, Self::Cluster(cluster::Error::Refused(..)))
    }

    /// For `map_err` on a write.
    pub(crate) fn writing(what: impl std::fmt::Display) -> impl FnOnce(cloud::Error) -> Self {
        move |error| Self::Write(what.to_string(), error)
    }
}
