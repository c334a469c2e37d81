//! Deleting balancers, and letting a Service go.

use kube::ResourceExt;
use serde_json::json;

use super::{Awaited, Outcome, Reconciler};
use crate::annotations::PREFIX;
use crate::cloud::{Balancer, Reads, Target};
use crate::error::Error;
use crate::ownership::Refusal;
use crate::service::{self, FINALIZER, INTENT};

impl Reconciler<'_> {
    /// Parses no settings, so no annotation can stand in its way.
    pub(super) async fn clean_up(&mut self) -> Outcome {
        let open_order = self.open_order();
        let (standing, _guards) = self.locate(Reads::Fresh).await?;
        if !standing.owned.is_empty() {
            // Whoever finishes this must know which balancer to see gone, and that the order has arrived.
            if let Ok(Some(balancer)) = &standing.balancer
                && standing.owned.iter().any(|owned| owned.uuid == balancer.uuid)
            {
                self.record(balancer).await?;
            } else if self.memory.order.open_since(self.create_timeout).is_none()
                && service::intent(self.service).is_some()
            {
                self.update(json!({ "metadata": { "annotations": { INTENT: null } } })).await?;
            }
            return self.remove(&Vec::from_iter(&standing.owned), "DeletingLoadBalancer").await;
        }
        if let Some(wait) = open_order {
            return self.await_arrival(wait).await;
        }

        for uuid in standing
            .balancer
            .iter()
            .flatten()
            .map(|balancer| balancer.uuid)
            .chain(standing.lookalikes)
        {
            let message = format!(
                "balancer {uuid} stays: it has the Service's name, but {PREFIX}uuid does not name it"
            );
            self.warn("DuplicateLoadBalancer", message).await;
        }
        if !service::ingress(self.service).is_empty() {
            self.update(json!({ "status": { "loadBalancer": { "ingress": null } } })).await?;
        }
        let finalizers: Vec<_> =
            self.service.finalizers().iter().filter(|&finalizer| finalizer != FINALIZER).collect();
        self.update(
            json!({ "metadata": { "finalizers": finalizers, "annotations": { INTENT: null } } }),
        )
        .await?;
        let message = match standing.balancer {
            Err(Refusal::Foreign(uuid, owner)) => {
                format!("the Service owns no balancer; {uuid} stays with {owner}")
            }
            _ => "the Service owns no balancer any more".into(),
        };
        self.note("DeletedLoadBalancer", message).await;
        Ok(None)
    }

    /// Deletes balancers that are locked and were read afresh, and waits for the first that is not gone yet.
    pub(super) async fn remove(&mut self, balancers: &[&Balancer], reason: &str) -> Outcome {
        let cloud = &self.context.cloud;
        for balancer in balancers.iter().filter(|balancer| !cloud.is_going(balancer.uuid)) {
            let what = format!("balancer {} ({:?})", balancer.uuid, balancer.name);
            // One that is changing may refuse. One that is stuck so is tried all the same.
            if balancer.is_changing() {
                match self.wait_for(Awaited::Ready(balancer.uuid), balancer).await {
                    Err(Error::Stuck { .. }) => {}
                    outcome => return outcome,
                }
            }
            cloud
                .delete(Target::Balancer(balancer.uuid))
                .await
                .map_err(Error::writing(format!("delete {what}")))?;
            self.note(reason, format!("deleting {what}")).await;
        }
        match balancers.first() {
            Some(balancer) => self.wait_for(Awaited::Gone(balancer.uuid), balancer).await,
            None => Ok(None),
        }
    }
}
