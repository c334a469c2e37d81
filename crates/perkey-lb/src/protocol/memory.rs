//! What a leader keeps about a Service between passes. A new leader starts without, and is only slower for it.

use std::time::Duration;

use tokio::time::Instant;
use uuid::Uuid;

use super::{Found, Tags, Wait};
use crate::service::Attempt;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Memory {
    /// The last intent that was seen on the Service.
    seen_intent: Option<Attempt>,
    /// The last intent that this leader tried to write. Even if the write's reply was lost, the leader knows whether it
    /// then sent the order.
    pub(super) own_intent: Option<Attempt>,
    /// Since when the outcome of the latest order has been unknown. `None` once it is known.
    pub(super) unknown_since: Option<Instant>,
    /// The Service's balancers as last seen, which a list may not show yet.
    pub(super) known: Vec<Uuid>,
    /// The last pass's wait, so that its clock runs on.
    pub(super) wait: Option<Wait>,
}

impl Memory {
    /// The balancers that count as absent only after a 404.
    pub(crate) fn known(&self) -> &[Uuid] {
        &self.known
    }

    pub(crate) fn wait(&self) -> Option<Wait> {
        self.wait
    }

    /// Starts the clock for an intent that is new to us. An order stays open even if a user wipes its intent.
    pub(super) fn observe(&mut self, intent: Option<Attempt>, now: Instant) {
        if intent.is_some() && intent != self.seen_intent {
            self.seen_intent = intent;
            if intent != self.own_intent {
                self.unknown_since = Some(now);
            }
        }
    }

    pub(super) fn note_found(&mut self, found: &Found) {
        self.known = found.chosen.iter().chain(&found.owned).map(|it| it.uuid).collect();
        self.known.sort();
        self.known.dedup();
        if found.owned.iter().any(|it| it.tags == Tags::Own) {
            self.unknown_since = None;
        }
    }

    /// `Some` while a balancer may yet come of the latest order.
    pub(super) fn open_order(&self, timeout: Duration, now: Instant) -> Option<Instant> {
        self.unknown_since.filter(|&since| now < since + timeout)
    }
}
