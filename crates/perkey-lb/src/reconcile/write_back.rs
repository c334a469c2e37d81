//! Writes to the Service: its finalizer and annotations.

use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use serde_json::{Value, json};
use uuid::Uuid;

use super::Reconciler;
use crate::annotations::PREFIX;
use crate::cloud::Balancer;
use crate::error::Error;
use crate::ownership::{Ownership, Refusal};
use crate::service::{self, Attempt, FINALIZER, INTENT};

/// A JSON pointer to an annotation.
fn pointer(key: &str) -> String {
    format!("/metadata/annotations/{}", key.replace('/', "~1"))
}

impl Reconciler<'_> {
    pub(super) async fn update(&mut self, changes: Value) -> Result<(), Error> {
        *self.service = self.term.context.cluster.update(&*self.service, changes).await?;
        Ok(())
    }

    pub(super) async fn add_finalizer(&mut self) -> Result<(), Error> {
        let finalizers = [self.service.finalizers(), &[FINALIZER.to_owned()]].concat();
        self.update(json!({ "metadata": { "finalizers": finalizers } })).await
    }

    pub(super) async fn write_intent(&mut self, attempt: Attempt) -> Result<(), Error> {
        let intent = attempt.annotation(service::uid(self.service));
        self.update(json!({ "metadata": { "annotations": { INTENT: intent } } })).await
    }

    pub(super) async fn close_intent(
        &mut self,
        attempt: Attempt,
        created: Option<Uuid>,
    ) -> Result<(), Error> {
        let uid = service::uid(self.service);
        let mut operations = vec![
            json!({ "op": "test", "path": "/metadata/uid", "value": uid }),
            json!({ "op": "test", "path": pointer(INTENT), "value": attempt.annotation(uid) }),
            json!({ "op": "remove", "path": pointer(INTENT) }),
        ];
        let path = pointer(&format!("{PREFIX}uuid"));
        operations.extend(created.map(|uuid| json!({ "op": "add", "path": path, "value": uuid })));
        let after = self.term.context.cluster.json_patch(&*self.service, operations.into()).await?;
        // The actor syncs again if the Service differs from `self.service`. After a refused order that would skip the
        // back-off, so `self.service` takes in this write. After a successful one the next sync should start at once,
        // so it does not.
        if created.is_none() && has_same_settings(self.service, &after) {
            *self.service = after;
        }
        Ok(())
    }

    pub(super) async fn record(
        &mut self,
        balancer: Option<&Balancer>,
        drop_intent: bool,
    ) -> Result<(), Error> {
        let annotations = service::annotations(self.service);
        let mut changes = serde_json::Map::new();
        if let Some(balancer) = balancer {
            // A zone that is set stays: the Service may be on its way to a new balancer there.
            let zone = annotations.get("zone").filter(|zone| !zone.is_empty());
            let zone = zone.unwrap_or(&balancer.zone.slug);
            let wanted =
                [("uuid", &*balancer.uuid.to_string()), ("config-version", "1"), ("zone", zone)];
            let differing =
                wanted.into_iter().filter(|(suffix, value)| annotations.get(suffix) != Some(value));
            changes.extend(
                differing.map(|(suffix, value)| (format!("{PREFIX}{suffix}"), value.into())),
            );
        }
        if drop_intent && annotations.0.contains_key(INTENT) {
            changes.insert(INTENT.into(), Value::Null);
        }
        if changes.is_empty() {
            return Ok(());
        }
        self.update(json!({ "metadata": { "annotations": changes } })).await
    }

    pub(super) async fn release(&mut self, ownership: &Ownership) -> Result<(), Error> {
        let chosen = ownership.balancer.iter().flatten().map(|balancer| &balancer.uuid);
        for uuid in chosen.chain(&ownership.lookalikes) {
            let message = format!(
                "balancer {uuid} stays: it has the Service's name, but {PREFIX}uuid does not name it"
            );
            self.warn("DuplicateLoadBalancer", message).await;
        }
        // With a class, the status is another controller's.
        if !service::ingress(self.service).is_empty() && !service::has_class(self.service) {
            self.update(json!({ "status": { "loadBalancer": { "ingress": null } } })).await?;
        }
        let finalizers: Vec<_> =
            self.service.finalizers().iter().filter(|&finalizer| finalizer != FINALIZER).collect();
        self.update(
            json!({ "metadata": { "finalizers": finalizers, "annotations": { INTENT: null } } }),
        )
        .await?;
        let message = match &ownership.balancer {
            Err(Refusal::Foreign(uuid, owner)) => {
                format!("the Service owns no balancer; {uuid} stays with {owner}")
            }
            _ => "the Service owns no balancer any more".into(),
        };
        self.note("DeletedLoadBalancer", message).await;
        Ok(())
    }
}

fn has_same_settings(a: &Service, b: &Service) -> bool {
    let settings =
        |service| service::annotations(service).0.iter().filter(|(key, _)| *key != INTENT);
    a.spec == b.spec
        && a.metadata.deletion_timestamp == b.metadata.deletion_timestamp
        && settings(a).eq(settings(b))
}
