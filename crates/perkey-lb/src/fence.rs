//! The last check before any write.

use std::sync::{Arc, Weak};

use perkey_claim::Claim;

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("this process is not the leader")]
pub(crate) struct NotLeader;

/// Lets writes pass while the leader's claim stands. The default never does.
///
/// Losing the claim also cancels the leader's tasks, but a process that wakes from a freeze may run one of them first.
/// This check reads the clock, so it does not depend on that order.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fence(Weak<Claim>);

impl Fence {
    pub(crate) fn new(claim: &Arc<Claim>) -> Self {
        Self(Arc::downgrade(claim))
    }

    pub(crate) fn check(&self) -> Result<(), NotLeader> {
        self.0.upgrade().filter(|claim| claim.stop_reason().is_none()).map(drop).ok_or(NotLeader)
    }
}
