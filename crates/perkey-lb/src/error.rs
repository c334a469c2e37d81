//! Why a sync stopped.

use ipnet::IpNet;
use uuid::Uuid;

use crate::annotations::{BadAnnotation, PREFIX};
use crate::desired::Unfit;
use crate::ownership::Refusal;
use crate::{cloud, cluster};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Annotation(#[from] BadAnnotation),
    #[error(transparent)]
    Unfit(#[from] Unfit),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
    #[error("cannot read from the cloud: {0}")]
    Read(#[from] cloud::Error),
    #[error("cannot {0}: {1}")]
    Write(String, cloud::Error),
    #[error("pool {0} vanished while it was being read")]
    PoolVanished(Uuid),
    #[error(
        "balancer {uuid} ({name:?}) is still {state} after {waited:#}; if that lasts, ask the cloud's support"
    )]
    Stuck { uuid: Uuid, name: String, state: &'static str, waited: jiff::SignedDuration },
    #[error("floating IP {0} in annotation {PREFIX}floating-ips does not exist in this project")]
    NoFloatingIp(IpNet),
    #[error(
        "floating IP {0} stays with {1}; release it there, or take it out of annotation {PREFIX}floating-ips"
    )]
    FloatingIpTaken(IpNet, String),
}

impl Error {
    /// Whether a change to another Service can end it.
    pub(crate) fn is_conflict(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::FloatingIpTaken(..))
    }

    /// For `map_err` on a write.
    pub(crate) fn writing(what: impl std::fmt::Display) -> impl FnOnce(cloud::Error) -> Self {
        move |error| Self::Write(what.to_string(), error)
    }
}
