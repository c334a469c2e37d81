//! Carries out a plan.

use std::collections::HashMap;
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use serde_json::{Value, json};
use tokio::time::Instant;
use uuid::Uuid;

use super::Reconciler;
use crate::cloud::{self, LISTENERS, MONITORS, MonitorSpec, POOLS, Target};
use crate::desired::PoolSpec;
use crate::error::Error;
use crate::planner::{Child, Plan, Step};

/// A deleted object blocks its slot for a moment. For this long after the delete, a rejected create in that slot is
/// retried.
const CLASH_WINDOW: Duration = Duration::from_secs(10);

fn monitor_body(pool: Uuid, spec: &MonitorSpec) -> Value {
    let mut body = json!(spec);
    body["pool"] = json!(pool);
    if spec.http.is_none() {
        body["http"] = json!({});
    }
    body
}

impl Reconciler<'_> {
    /// Goes on past steps that the cloud rejects, and stops at any other failure. The inner error is the first
    /// rejection, if the balancer serves every port in spite of it.
    pub(super) async fn apply(
        &mut self,
        balancer: Uuid,
        plan: &Plan,
    ) -> Result<Result<(), Error>, Error> {
        let (mut progress, mut new_pools, mut result) = (plan.progress(), HashMap::new(), Ok(()));
        self.memory.freed.retain(|_, when| when.elapsed() < CLASH_WINDOW);
        for (role, step) in &plan.steps {
            if !progress.admit(role) {
                continue;
            }
            tracing::info!(%balancer, "{}", crate::text::printable(step));
            self.memory.unreported = true;
            let done = self.perform(balancer, step, &mut new_pools).await;
            progress.record(role, done.is_ok());
            let Err(error) = done else { continue };
            let rejection = error.rejection().map(str::to_owned);
            let error = Error::Write(format!("{step} on balancer {balancer}"), error);
            let Some(reason) = rejection else { return Err(error) };
            if let Step::Create { child: Child::Member(member), .. } = step {
                let (node, address) = (&member.node, member.address);
                let message =
                    format!("Node {node} gets no member: the cloud rejects {address}: {reason}");
                self.warn("MemberRejected", message).await;
            }
            result = result.and(Err(error));
        }
        if progress.serves_all_ports() {
            return Ok(result);
        }
        if let Some(fallback) = &plan.fallback {
            result = result.and(Box::pin(self.apply(balancer, fallback)).await.flatten());
        }
        result.map(Ok)
    }

    async fn perform<'p>(
        &mut self,
        balancer: Uuid,
        step: &'p Step,
        new_pools: &mut HashMap<&'p str, Uuid>,
    ) -> Result<(), cloud::Error> {
        let cloud = &self.term.context.cloud;
        match step {
            Step::TryMonitor { protocol, spec } => {
                self.try_monitor(balancer, protocol, spec).await?
            }
            Step::CreatePool { spec, same_name } => {
                let pool = self.create_pool(balancer, spec, *same_name).await?;
                cloud.member_cache.set(pool, Vec::new());
                new_pools.insert(&spec.name, pool);
            }
            Step::Create { pool, child } => {
                self.create_child(pool.uuid.unwrap_or_else(|| new_pools[&*pool.name]), child)
                    .await?;
            }
            Step::Patch { target, body, .. } => cloud.patch(*target, body).await?,
            Step::Delete { target, frees, .. } => {
                cloud.delete(*target).await?;
                self.memory.freed.extend(frees.map(|slot| (slot, Instant::now())));
            }
        }
        Ok(())
    }

    /// Tests `spec` on a temporary pool. If this is cut off, the next plan finds that pool unwanted and deletes it.
    async fn try_monitor(
        &self,
        balancer: Uuid,
        protocol: &str,
        spec: &MonitorSpec,
    ) -> Result<(), cloud::Error> {
        let cloud = &self.term.context.cloud;
        let pool = PoolSpec {
            name: format!("perkey-trial-{:08x}", fastrand::u32(..)),
            algorithm: "round_robin".into(),
            protocol: protocol.to_owned(),
        };
        let pool = self.create_pool(balancer, &pool, None).await?;
        let verdict = cloud.create(MONITORS, &monitor_body(pool, spec)).await;
        if let Ok(monitor) = verdict {
            cloud.delete(Target::Monitor(monitor)).await?;
        }
        let removed = cloud.delete(Target::Pool(pool)).await;
        verdict.and(removed)
    }

    async fn create_pool(
        &self,
        balancer: Uuid,
        spec: &PoolSpec,
        same_name: Option<Uuid>,
    ) -> Result<Uuid, cloud::Error> {
        let cloud = &self.term.context.cloud;
        let mut body = json!(spec);
        body["load_balancer"] = json!(balancer);
        match (cloud.create(POOLS, &body).await, same_name) {
            // The API is assumed to allow two pools of one name. If it does not, the old pool is renamed, and goes on
            // serving.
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
        let cloud = &self.term.context.cloud;
        let create = || async {
            match child {
                Child::Member(spec) => {
                    let mut body = json!(spec);
                    body["enabled"] = true.into();
                    cloud.create_member(pool, &body).await
                }
                Child::Listener(spec) => {
                    let mut body = json!(spec);
                    body["pool"] = json!(pool);
                    cloud.create(LISTENERS, &body).await.map(drop)
                }
                Child::Monitor(spec) => {
                    cloud.create(MONITORS, &monitor_body(pool, spec)).await.map(drop)
                }
            }
        };
        let freed = self.memory.freed.get(&child.slot(pool));
        let pauses = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(50))
            .with_max_delay(Duration::from_secs(1))
            .without_max_times();
        let is_clash = |error: &cloud::Error| {
            error.rejection().is_some() && freed.is_some_and(|when| when.elapsed() < CLASH_WINDOW)
        };
        create.retry(pauses).when(is_clash).await
    }
}
