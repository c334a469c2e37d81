//! Ordering a balancer, with an API that has no idempotency key and lets names repeat.
//!
//! | Cut off after | What keeps it to one balancer |
//! |---|---|
//! | the lookup | The intent is conditional on the Service as it was before the lookup, so only one actor gets to order |
//! | the intent | Whoever finds an intent waits until the balancer shows up or the time-out has passed |
//! | the POST | The tags find the balancer, whatever the Service's annotations say by then |
//! | the time-out | If the first order still arrives, its tags mark it as a twin, which is deleted |

use std::time::Duration;

use k8s_openapi::api::core::v1::Service;
use serde_json::json;
use tokio::time::Instant;

use super::{Awaited, Outcome, Reconciler, Wait};
use crate::annotations::PREFIX;
use crate::cloud::BALANCERS;
use crate::desired::BalancerSpec;
use crate::error::Error;
use crate::service::{self, INTENT};

/// The latest order for a balancer.
#[derive(Default)]
pub(super) struct Order {
    intent: Option<String>,
    /// Since when this leader has not known the outcome. `None` once it does.
    unknown_since: Option<Instant>,
}

impl Order {
    /// Starts the clock for an intent that is new to us. Our own stays open even if a user has wiped it.
    pub(super) fn observe(&mut self, service: &Service) {
        if let Some(intent) =
            service::intent(service).filter(|&intent| self.intent.as_deref() != Some(intent))
        {
            *self = Self { intent: Some(intent.to_owned()), unknown_since: Some(Instant::now()) };
        }
    }

    pub(super) fn settle(&mut self) {
        self.unknown_since = None;
    }

    /// `Some` while a balancer may yet come of it.
    pub(super) fn open_since(&self, timeout: Duration) -> Option<Instant> {
        self.unknown_since.filter(|since| since.elapsed() < timeout)
    }
}

/// A JSON pointer to an annotation.
fn pointer(key: &str) -> String {
    format!("/metadata/annotations/{}", key.replace('/', "~1"))
}

impl Reconciler<'_> {
    /// The wait that an order of unknown outcome calls for. Ask before the lookup: only one that starts after the
    /// time-out shows that the order came to nothing.
    pub(super) fn open_order(&mut self) -> Option<Wait> {
        self.memory.order.observe(self.service);
        self.memory
            .order
            .open_since(self.create_timeout)
            .map(|since| Wait { awaited: Awaited::Arrival, since })
    }

    pub(super) async fn await_arrival(&mut self, wait: Wait) -> Outcome {
        if self.memory.wait.replace(wait).is_none_or(|last| last.since != wait.since) {
            let message = "a balancer was ordered and has not shown up; waiting for it or for --create-timeout";
            self.note("WaitingForLoadBalancer", message.into()).await;
        }
        Ok(Some(wait))
    }

    pub(super) async fn create(&mut self, spec: &BalancerSpec) -> Outcome {
        let intent = format!("{}/{:016x}", service::uid(self.service), fastrand::u64(..));
        // If the write of the intent lands and we do not hear of it, we still know that no order followed.
        self.memory.order = Order { intent: Some(intent.clone()), unknown_since: None };
        self.update(json!({ "metadata": { "annotations": { INTENT: intent } } })).await?;

        let created = self.context.cloud.create(BALANCERS, &json!(spec)).await;
        // Not conditional on the resourceVersion: an edit in the meantime must not lose the outcome.
        let mut operations = vec![
            json!({ "op": "test", "path": "/metadata/uid", "value": service::uid(self.service) }),
            json!({ "op": "test", "path": pointer(INTENT), "value": intent }),
            json!({ "op": "remove", "path": pointer(INTENT) }),
        ];
        match &created {
            Ok(uuid) => {
                self.memory.known.push(*uuid);
                operations.push(json!({ "op": "add", "path": pointer(&format!("{PREFIX}uuid")), "value": uuid }));
            }
            Err(error) if error.had_no_effect() => {}
            Err(error) => {
                let since = *self.memory.order.unknown_since.insert(Instant::now());
                self.warn(
                    "CreateOutcomeUnknown",
                    format!("a balancer may or may not have been created: {error}"),
                )
                .await;
                return self.await_arrival(Wait { awaited: Awaited::Arrival, since }).await;
            }
        }
        let amended = self.context.cluster.amend(self.service, operations.into()).await;
        let uuid = match created {
            Ok(uuid) => uuid,
            Err(error) => {
                // Taking our own write for a user's edit would cut the back-off short.
                if let Some(after) = amended.ok().filter(|after| asks_the_same(self.service, after))
                {
                    *self.service = after;
                }
                return Err(Error::writing("create the balancer")(error));
            }
        };
        self.memory.unreported = true;
        self.note("EnsuringLoadBalancer", format!("created balancer {uuid} ({:?})", spec.name))
            .await;
        // The Service is left as it was read, so the amendment counts as a change and the next sync starts at once.
        amended?;
        Ok(Some(Wait { awaited: Awaited::Ready(uuid), since: Instant::now() }))
    }
}

fn asks_the_same(a: &Service, b: &Service) -> bool {
    let settings =
        |service| service::annotations(service).0.iter().filter(|(key, _)| *key != INTENT);
    a.spec == b.spec
        && a.metadata.deletion_timestamp == b.metadata.deletion_timestamp
        && settings(a).eq(settings(b))
}
