//! Brings a balancer that exists, its floating IPs and the Service's status up to date.

use serde_json::json;
use uuid::Uuid;

use super::Reconciler;
use crate::annotations::{FloatingIpName, Settings};
use crate::cloud::{Balancer, Reads};
use crate::context::Key;
use crate::desired;
use crate::error::Error;
use crate::planner::Step;
use crate::protocol::Reply;
use crate::service::{self, Identity};
use crate::survey::Members;

impl Reconciler<'_> {
    pub(super) async fn serve(
        &mut self,
        settings: &Settings,
        balancer: &Balancer,
        lookalikes: &[Uuid],
        reads: Reads,
    ) -> Result<Reply, Error> {
        let (context, is_fresh) = (&self.term.context, reads == Reads::Fresh);
        let survey =
            |members| context.plan(self.service, settings, self.nodes, balancer, reads, members);
        let may_use_cache = self.is_routine && !is_fresh && self.memory.status == balancer.status;
        let mut surveyed =
            survey(if may_use_cache { Members::Cached } else { Members::Read }).await;
        // Cached members may be stale. They can show that nothing is to do, but no write is based on them.
        if may_use_cache && surveyed.as_ref().is_ok_and(|(_, plan)| !plan.steps.is_empty()) {
            surveyed = survey(Members::Read).await;
        }
        let (desired, plan) = match surveyed {
            Err(Error::PoolVanished(_)) if !is_fresh => return Ok(Reply::NeedsFreshReads),
            result => result?,
        };
        self.memory.status.clone_from(&balancer.status);
        // The members were just read, so they may be changed without fresh lists. A server that seems absent may only
        // be missing from a stale list.
        let members_only =
            plan.steps().all(Step::concerns_member) && !desired.has_nodes_without_server;
        if !(is_fresh || members_only || plan.steps.is_empty()) {
            return Ok(Reply::NeedsFreshReads);
        }
        for uuid in lookalikes {
            let message = format!(
                "balancer {uuid} looks like a duplicate of {}; it has no tags, so it stays",
                balancer.uuid
            );
            self.warn("DuplicateLoadBalancer", message).await;
        }
        for warning in desired.warnings {
            self.warn(warning.reason, warning.message).await;
        }
        // A rejected step, or a floating IP that cannot be assigned, does not stop the rest of the sync.
        let mut result = self.apply(balancer.uuid, &plan).await?;
        for name in &settings.floating_ips {
            result = result.and(self.assign(name, balancer.uuid).await);
        }
        let ingress = desired::ingress(settings, balancer, context.knows_ip_mode)?;
        if ingress != service::ingress(self.service) {
            self.update(json!({ "status": { "loadBalancer": { "ingress": ingress } } })).await?;
            self.memory.unreported = true;
        }
        result?;
        if std::mem::take(&mut self.memory.unreported) {
            self.note("EnsuredLoadBalancer", format!("balancer {} is up to date", balancer.uuid))
                .await;
        }
        Ok(Reply::Done)
    }

    async fn assign(&mut self, name: &FloatingIpName, balancer: Uuid) -> Result<(), Error> {
        let context = &self.term.context;
        let shared = context.cloud.floating_ips(Reads::Since(self.since)).await?;
        if shared.iter().any(|ip| ip.address() == Some(name.address) && ip.points_at(balancer)) {
            return Ok(());
        }
        let _guard = self.term.locks.lock(&Key::FloatingIp(name.address)).await;
        if context
            .must_assign(&Identity::of(self.service), name, Some(balancer), Reads::Fresh)
            .await?
        {
            let what = format!("assign floating IP {name}");
            tracing::info!("{}", crate::text::printable(&what));
            context.cloud.assign(name.address, balancer).await.map_err(Error::writing(what))?;
            self.memory.unreported = true;
        }
        Ok(())
    }
}
