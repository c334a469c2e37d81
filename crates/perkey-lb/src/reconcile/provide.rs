//! The sync of a Service that wants a balancer.

use ipnet::IpNet;
use kube::ResourceExt;
use serde_json::json;
use uuid::Uuid;

use super::{Awaited, Outcome, Reconciler, Wait};
use crate::annotations::Settings;
use crate::cloud::{Balancer, Reads};
use crate::context::Key;
use crate::desired::{self, Desired};
use crate::error::Error;
use crate::planner::Step;
use crate::service::{self, FINALIZER};

enum Attempt {
    Ended(Option<Wait>),
    /// Shared lists are not enough to go on. Nothing has been written to the cloud.
    NeedsFreshReads,
}

impl Reconciler<'_> {
    pub(super) async fn provide(&mut self) -> Outcome {
        let settings = service::annotations(self.service).settings()?;
        if !service::has_finalizer(self.service) {
            let finalizers = [self.service.finalizers(), &[FINALIZER.to_owned()]].concat();
            self.update(json!({ "metadata": { "finalizers": finalizers } })).await?;
        }
        let mut reads = Reads::Since(self.since);
        loop {
            match self.attempt(&settings, reads).await? {
                Attempt::Ended(wait) => return Ok(wait),
                Attempt::NeedsFreshReads => reads = Reads::Fresh,
            }
        }
    }

    async fn attempt(&mut self, settings: &Settings, reads: Reads) -> Result<Attempt, Error> {
        let (context, is_fresh) = (self.context, reads == Reads::Fresh);
        let open_order = self.open_order();
        let (standing, _guards) = self.locate(reads).await?;
        let Some(balancer) = standing.balancer.clone()? else {
            return match open_order {
                Some(wait) => self.await_arrival(wait).await.map(Attempt::Ended),
                None if is_fresh => self
                    .create(&context.blueprint(self.service, settings, reads).await?.0)
                    .await
                    .map(Attempt::Ended),
                None => Ok(Attempt::NeedsFreshReads),
            };
        };
        if context.cloud.is_going(balancer.uuid) {
            return self
                .wait_for(Awaited::Gone(balancer.uuid), &balancer)
                .await
                .map(Attempt::Ended);
        }
        let twins: Vec<_> = standing.twins(&balancer).collect();
        let inherited = balancer.cluster().is_some()
            && balancer.service_uid() != Some(service::uid(self.service));
        if !is_fresh && (inherited || !twins.is_empty()) {
            return Ok(Attempt::NeedsFreshReads);
        }
        desired::check_immutable(settings, &balancer)?;
        // Before a rename or the removal of a twin, either of which could otherwise lose the balancer.
        self.record(&balancer).await?;
        if balancer.is_changing() {
            return self
                .wait_for(Awaited::Ready(balancer.uuid), &balancer)
                .await
                .map(Attempt::Ended);
        }
        self.memory.wait.take_if(|wait| wait.awaited == Awaited::Ready(balancer.uuid));

        let (desired, steps) = match context.steps(self.service, settings, &balancer, reads).await {
            Err(Error::PoolVanished(_)) if !is_fresh => return Ok(Attempt::NeedsFreshReads),
            result => result?,
        };
        // Members were read afresh, so a change of nodes needs no list of its own, unless a server seems absent.
        let members_only =
            steps.iter().all(Step::concerns_member) && !desired.has_nodes_without_server;
        if !(is_fresh || members_only || steps.is_empty()) {
            return Ok(Attempt::NeedsFreshReads);
        }
        for uuid in &standing.lookalikes {
            let message = format!(
                "balancer {uuid} looks like a duplicate of {}; it has no tags, so it stays",
                balancer.uuid
            );
            self.warn("DuplicateLoadBalancer", message).await;
        }
        // Neither of the two may hold up the other.
        let served = self.serve(settings, &balancer, desired, &steps).await;
        let removed = self.remove(&twins, "DeletingTwinLoadBalancer").await;
        served.and(removed).map(Attempt::Ended)
    }

    async fn serve(
        &mut self,
        settings: &Settings,
        balancer: &Balancer,
        desired: Desired,
        steps: &[Step],
    ) -> Result<(), Error> {
        for warning in desired.warnings {
            self.warn(warning.reason, warning.message).await;
        }
        self.apply(balancer.uuid, steps).await?;
        // A floating IP that cannot be had costs the Service neither its other ones nor its status.
        let mut assigned = Ok(());
        for &network in &settings.floating_ips {
            assigned = assigned.and(self.assign(network, balancer.uuid).await);
        }
        let ingress = desired::ingress(settings, balancer, self.context.knows_ip_mode)?;
        if ingress != service::ingress(self.service) {
            self.update(json!({ "status": { "loadBalancer": { "ingress": ingress } } })).await?;
            self.memory.unreported = true;
        }
        assigned?;
        if std::mem::take(&mut self.memory.unreported) {
            self.note("EnsuredLoadBalancer", format!("balancer {} is up to date", balancer.uuid))
                .await;
        }
        Ok(())
    }

    async fn assign(&mut self, network: IpNet, balancer: Uuid) -> Result<(), Error> {
        let context = self.context;
        let shared = context.cloud.floating_ips(Reads::Since(self.since)).await?;
        if shared.iter().any(|ip| {
            ip.is(network) && ip.load_balancer.is_some_and(|holder| holder.uuid == balancer)
        }) {
            return Ok(());
        }
        let _guard = self.locks.lock(&Key::FloatingIp(network.addr())).await;
        if context.must_assign(&self.me(), network, Some(balancer), Reads::Fresh).await? {
            let what = format!("assign floating IP {network}");
            tracing::info!("{what}");
            context.cloud.assign(network, balancer).await.map_err(Error::writing(what))?;
            self.memory.unreported = true;
        }
        Ok(())
    }
}
