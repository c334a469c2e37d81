//! One write to the cloud.

use std::fmt;
use std::net::IpAddr;

use serde_json::Value;
use uuid::Uuid;

use crate::cloud::{Listener, ListenerSpec, Member, Monitor, MonitorSpec, Pool, Target};
use crate::desired::{MemberSpec, PoolSpec};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PoolRef {
    pub name: String,
    /// `None` for the pool of that name which an earlier step of the plan creates.
    pub uuid: Option<Uuid>,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Child {
    Member(MemberSpec),
    Listener(ListenerSpec),
    Monitor(MonitorSpec),
}

impl Child {
    pub(crate) fn slot(&self, pool: Uuid) -> Slot {
        match self {
            Self::Member(spec) => Slot::Member(pool, spec.address, spec.protocol_port),
            Self::Listener(spec) => Slot::Listener(spec.protocol_port),
            Self::Monitor(_) => Slot::Monitor(pool),
        }
    }
}

/// A place on a balancer that holds one object. A deleted object blocks it for a moment longer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Slot {
    Member(Uuid, IpAddr, u16),
    Listener(u16),
    Monitor(Uuid),
}

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// Makes the monitor on a temporary pool and deletes both. The API has no dry run.
    TryMonitor {
        protocol: String,
        spec: MonitorSpec,
    },
    /// `same_name` is an old pool of the same name, which a later step deletes.
    CreatePool {
        spec: PoolSpec,
        same_name: Option<Uuid>,
    },
    Create {
        pool: PoolRef,
        child: Child,
    },
    Patch {
        target: Target,
        what: String,
        body: Value,
    },
    Delete {
        target: Target,
        what: String,
        frees: Option<Slot>,
    },
}

impl Step {
    pub(super) fn delete_pool(pool: &Pool) -> Self {
        Self::Delete {
            target: Target::Pool(pool.uuid),
            what: format!("pool {}", pool.name),
            frees: None,
        }
    }

    pub(super) fn delete_member(pool: &Pool, member: &Member) -> Self {
        let target = Target::Member { pool: pool.uuid, member: member.uuid };
        Self::Delete {
            target,
            what: format!("member {} of {}", member.name, pool.name),
            frees: Some(Slot::Member(pool.uuid, member.address, member.protocol_port)),
        }
    }

    pub(super) fn delete_listener(listener: &Listener) -> Self {
        Self::Delete {
            target: Target::Listener(listener.uuid),
            what: format!("listener {}", listener.spec.name),
            frees: Some(Slot::Listener(listener.spec.protocol_port)),
        }
    }

    pub(super) fn delete_monitor(pool: &Pool, monitor: &Monitor) -> Self {
        Self::Delete {
            target: Target::Monitor(monitor.uuid),
            what: format!("monitor of {}", pool.name),
            frees: Some(Slot::Monitor(pool.uuid)),
        }
    }

    pub(crate) fn concerns_member(&self) -> bool {
        matches!(
            self,
            Self::Create { child: Child::Member(_), .. }
                | Self::Delete { target: Target::Member { .. }, .. }
        )
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TryMonitor { spec, .. } => {
                write!(f, "try the new {} monitor on a temporary pool", spec.kind)
            }
            Self::CreatePool { spec, .. } => {
                write!(f, "create pool {} ({}, {})", spec.name, spec.protocol, spec.algorithm)
            }
            Self::Create { pool, child: Child::Member(spec) } => {
                write!(f, "create member {} of {}", spec.name, pool.name)
            }
            Self::Create { pool, child: Child::Listener(spec) } => {
                write!(f, "create listener {} for {}", spec.name, pool.name)
            }
            Self::Create { pool, child: Child::Monitor(spec) } => {
                write!(f, "create {} monitor of {}", spec.kind, pool.name)
            }
            Self::Patch { what, body, .. } => write!(f, "change {what} to {body}"),
            Self::Delete { what, .. } => write!(f, "delete {what}"),
        }
    }
}
