//! Carries out a plan, stopping at the first step that fails.

use std::collections::HashMap;
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;
use uuid::Uuid;

use super::Reconciler;
use crate::cloud::{self, LISTENERS, MONITORS, POOLS, Target, members_of};
use crate::desired::PoolSpec;
use crate::error::Error;
use crate::planner::{Child, Step};

/// For this long after a delete, a create that is rejected is taken to have clashed with what lingers.
const CLASH_WINDOW: Duration = Duration::from_secs(10);

impl Reconciler<'_> {
    pub(super) async fn apply(&mut self, balancer: Uuid, steps: &[Step]) -> Result<(), Error> {
        let cloud = &self.context.cloud;
        let mut new_pools = HashMap::new();
        for step in steps {
            tracing::info!(%balancer, "{step}");
            self.memory.unreported = true;
            let done = match step {
                Step::CreatePool { spec, namesake } => {
                    let pool = self.create_pool(balancer, spec, *namesake).await;
                    pool.map(|uuid| new_pools.extend([(&spec.name, uuid)]))
                }
                Step::Create { pool, child } => {
                    self.create_child(pool.uuid.unwrap_or_else(|| new_pools[&pool.name]), child)
                        .await
                }
                Step::Patch { target, body, .. } => cloud.patch(*target, body).await,
                Step::Delete { target, .. } => cloud
                    .delete(*target)
                    .await
                    .map(|()| self.memory.last_delete = Some(Instant::now())),
            };
            done.map_err(Error::writing(format!("{step} on balancer {balancer}")))?;
        }
        Ok(())
    }

    async fn create_pool(
        &self,
        balancer: Uuid,
        spec: &PoolSpec,
        namesake: Option<Uuid>,
    ) -> Result<Uuid, cloud::Error> {
        let cloud = &self.context.cloud;
        let mut body = json!(spec);
        body["load_balancer"] = json!(balancer);
        match (cloud.create(POOLS, &body).await, namesake) {
            // Names of pools are believed to repeat. If they cannot, the old pool gives way and serves on.
            (Err(error), Some(old))
                if error.rejection().is_some_and(|reason| reason.contains("name")) =>
            {
                cloud
                    .patch(Target::Pool(old), &json!({ "name": format!("replaced-{old}") }))
                    .await?;
                cloud.create(POOLS, &body).await
            }
            (created, _) => created,
        }
    }

    async fn create_child(&self, pool: Uuid, child: &Child) -> Result<(), cloud::Error> {
        let (collection, mut body) = match child {
            Child::Member(spec) => (members_of(pool), json!(spec)),
            Child::Listener(spec) => (LISTENERS.to_owned(), json!(spec)),
            Child::Monitor(spec) => (MONITORS.to_owned(), json!(spec)),
        };
        match child {
            Child::Member(_) => body["enabled"] = true.into(),
            _ => body["pool"] = json!(pool),
        }
        if matches!(child, Child::Monitor(spec) if spec.http.is_none()) {
            body["http"] = json!({});
        }
        loop {
            let since_delete = self
                .memory
                .last_delete
                .map(|when| when.elapsed())
                .filter(|&since| since < CLASH_WINDOW);
            match (self.context.cloud.create(&collection, &body).await, since_delete) {
                (Err(error), Some(since)) if error.rejection().is_some() => {
                    tokio::time::sleep(
                        (since / 2).clamp(Duration::from_millis(50), Duration::from_secs(1)),
                    )
                    .await;
                }
                (created, _) => return created.map(drop),
            }
        }
    }
}
