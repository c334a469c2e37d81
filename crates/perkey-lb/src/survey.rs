//! Gathers what the deciding modules need. It only reads, so `run` and `plan` share it.

use std::sync::Arc;

use futures_util::future::{try_join_all, try_join3};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Service;
use uuid::Uuid;

use crate::annotations::Settings;
use crate::cloud::{Balancer, Reads};
use crate::context::Context;
use crate::desired::{self, BalancerSpec, Desired};
use crate::error::Error;
use crate::nodes::Backends;
use crate::ownership::{self, Register, Standing};
use crate::planner::{self, LivePool, Step};
use crate::service::Identity;

impl Context {
    /// All Services, from the watch or, for a fresh read, from the API server.
    async fn services(&self, reads: Reads) -> Result<Vec<Arc<Identity>>, Error> {
        if reads != Reads::Fresh {
            return Ok(self.watched().services.values().cloned().collect());
        }
        let services: Vec<Service> = self.cluster.list("list Services").await?;
        Ok(services.iter().map(|service| Arc::new(Identity::of(service))).collect())
    }

    fn register<'a>(
        &'a self,
        services: impl IntoIterator<Item = &'a Identity>,
        balancers: impl IntoIterator<Item = &'a Balancer>,
    ) -> Register<'a> {
        Register {
            cluster: &self.cluster_id,
            services: Vec::from_iter(services),
            balancers: Vec::from_iter(balancers),
        }
    }

    /// The recorded balancer and those in `known` count as absent only after a 404, whatever the list says.
    pub(crate) async fn standing(
        &self,
        me: &Identity,
        known: &[Uuid],
        reads: Reads,
    ) -> Result<Standing, Error> {
        let listed = self.cloud.balancers(reads).await?;
        let mut unlisted: Vec<Balancer> = Vec::new();
        for &uuid in known.iter().chain(me.recorded.iter().filter(|uuid| !known.contains(uuid))) {
            if !listed.iter().any(|balancer| balancer.uuid == uuid) {
                unlisted.extend(self.cloud.balancer(uuid).await?);
            }
        }
        let balancers = || listed.iter().chain(&unlisted);
        let contested = balancers().any(|balancer| {
            ownership::points_at(me, balancer)
                && !ownership::is_marked_for(me, balancer, &self.cluster_id)
        });
        let services = if contested { self.services(reads).await? } else { Vec::new() };
        let others = services.iter().map(Arc::as_ref).filter(|other| other.uid != me.uid);
        Ok(self.register(others.chain([me]), balancers()).standing(me))
    }

    pub(crate) async fn backends(
        &self,
        settings: &Settings,
        reads: Reads,
    ) -> Result<Backends, Error> {
        let (nodes, reads) = {
            let watched = self.watched();
            let selected =
                watched.nodes.values().filter(|node| settings.node_selector.matches(&node.labels));
            let reads = if let Reads::Since(since) = reads {
                Reads::Since(since.max(watched.nodes_changed))
            } else {
                reads
            };
            (Vec::from_iter(selected.cloned()), reads)
        };
        if nodes.is_empty() {
            return Ok(Backends::default());
        }
        let nodes = Vec::from_iter(nodes.iter().map(Arc::as_ref));
        Ok(Backends::resolve(&nodes, &self.cloud.servers(reads).await?, &settings.allowed_subnets))
    }

    /// The balancer to order and what is to go under it. The second is worked out first, so that a Service which
    /// cannot be served orders nothing.
    pub(crate) async fn blueprint(
        &self,
        service: &Service,
        settings: &Settings,
        reads: Reads,
    ) -> Result<(BalancerSpec, Desired), Error> {
        let backends = self.backends(settings, reads).await?;
        let desired = Desired::new(service, settings, &backends, true)?;
        Ok((
            BalancerSpec::new(&Identity::of(service), &self.cluster_id, settings, &backends)?,
            desired,
        ))
    }

    /// What an existing balancer should look like, and the steps that get it there.
    pub(crate) async fn steps(
        &self,
        service: &Service,
        settings: &Settings,
        balancer: &Balancer,
        reads: Reads,
    ) -> Result<(Desired, Vec<Step>), Error> {
        desired::check_immutable(settings, balancer)?;
        let backends = self.backends(settings, reads).await?;
        let enforce = self.enforce_source_ranges || balancer.cluster().is_some();
        let desired = Desired::new(service, settings, &backends, enforce)?;
        let mut steps = planner::plan_balancer(&Identity::of(service), &self.cluster_id, balancer);
        steps.extend(planner::plan(&desired, &self.layout(balancer.uuid, reads).await?));
        Ok((desired, steps))
    }

    /// All that is under a balancer, less what has been deleted and only lingers. Members are always read afresh.
    async fn layout(&self, balancer: Uuid, reads: Reads) -> Result<Vec<LivePool>, Error> {
        let cloud = &self.cloud;
        let all = cloud.pools(reads).await?;
        let pools: Vec<_> = all
            .iter()
            .filter(|p| p.load_balancer.uuid == balancer && !cloud.is_going(p.uuid))
            .collect();
        if pools.is_empty() {
            return Ok(Vec::new());
        }
        let members = try_join_all(pools.iter().map(|pool| cloud.members(pool.uuid)));
        let (listeners, monitors, members) =
            try_join3(cloud.listeners(reads), cloud.monitors(reads), members).await?;
        let live = pools.into_iter().zip(members).map(|(pool, members)| {
            let belongs =
                |parent: Option<Uuid>, uuid| parent == Some(pool.uuid) && !cloud.is_going(uuid);
            let mut members = members.ok_or(Error::PoolVanished(pool.uuid))?;
            members.retain(|member| !cloud.is_going(member.uuid));
            Ok(LivePool {
                pool: pool.clone(),
                members,
                listeners: listeners
                    .iter()
                    .filter(|l| belongs(l.pool.map(|p| p.uuid), l.uuid))
                    .cloned()
                    .collect(),
                monitors: monitors
                    .iter()
                    .filter(|m| belongs(Some(m.pool.uuid), m.uuid))
                    .cloned()
                    .collect(),
            })
        });
        live.collect()
    }

    /// Whether a floating IP has yet to be pointed at the Service's balancer. An error if it cannot be.
    pub(crate) async fn must_assign(
        &self,
        me: &Identity,
        network: IpNet,
        balancer: Option<Uuid>,
        reads: Reads,
    ) -> Result<bool, Error> {
        let all = self.cloud.floating_ips(reads).await?;
        let floating_ip = all
            .iter()
            .find(|floating_ip| floating_ip.is(network))
            .ok_or(Error::NoFloatingIp(network))?;
        let Some(holder) = floating_ip.load_balancer else { return Ok(true) };
        if Some(holder.uuid) == balancer {
            return Ok(false);
        }
        let Some(holder) = self.cloud.balancer(holder.uuid).await? else { return Ok(true) };
        let (services, balancers) =
            (self.services(reads).await?, self.cloud.balancers(reads).await?);
        let register = self.register(services.iter().map(Arc::as_ref), balancers.iter());
        register
            .keeper(me, network, &holder)
            .map_or(Ok(true), |keeper| Err(Error::FloatingIpTaken(network, keeper)))
    }

    /// Those of `balancers` that are orphans. The Services are read after the balancers, and must be: a Service is
    /// older than its balancer.
    pub(crate) async fn orphans(
        &self,
        balancers: &[Balancer],
        reads: Reads,
    ) -> Result<Vec<Balancer>, Error> {
        let services = self.services(reads).await?;
        let register = self.register(services.iter().map(Arc::as_ref), []);
        Ok(balancers.iter().filter(|balancer| register.is_orphan(balancer)).cloned().collect())
    }
}
