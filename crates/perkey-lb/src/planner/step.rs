//! One write to the cloud.

use std::fmt;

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

#[derive(Debug, PartialEq)]
pub(crate) enum Step {
    /// `namesake` is an old pool of the same name, which a later step deletes.
    CreatePool {
        spec: PoolSpec,
        namesake: Option<Uuid>,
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
    },
}

impl Step {
    pub(super) fn delete_pool(pool: &Pool) -> Self {
        Self::Delete { target: Target::Pool(pool.uuid), what: format!("pool {}", pool.name) }
    }

    pub(super) fn delete_member(pool: &Pool, member: &Member) -> Self {
        let target = Target::Member { pool: pool.uuid, member: member.uuid };
        Self::Delete { target, what: format!("member {} of {}", member.name, pool.name) }
    }

    pub(super) fn delete_listener(listener: &Listener) -> Self {
        Self::Delete {
            target: Target::Listener(listener.uuid),
            what: format!("listener {}", listener.spec.name),
        }
    }

    pub(super) fn delete_monitor(pool: &Pool, monitor: &Monitor) -> Self {
        Self::Delete {
            target: Target::Monitor(monitor.uuid),
            what: format!("monitor of {}", pool.name),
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
