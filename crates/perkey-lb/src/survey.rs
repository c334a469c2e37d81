//! Gathers what the deciding modules need. It only reads, so `run` and `plan` share it.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use futures_util::future::{try_join_all, try_join3};
use k8s_openapi::api::core::v1::Service;
use uuid::Uuid;

use crate::annotations::{FloatingIpName, Settings};
use crate::backends::{Backends, Node};
use crate::cloud::{Balancer, Reads};
use crate::context::Context;
use crate::desired::{self, BalancerSpec, Desired};
use crate::error::Error;
use crate::ownership::{self, Inventory, Ownership};
use crate::planner::{self, LivePool, Plan};
use crate::servers::Servers;
use crate::service::{self, Duty, Identity};

/// Where a pool's members come from.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Members {
    Read,
    /// From the cache, if it has them.
    Cached,
}

impl Context {
    /// All Services that bear on ownership, from the watch or, for a fresh read, from the API server.
    async fn identities(&self, reads: Reads) -> Result<Vec<Identity>, Error> {
        let services = match reads {
            Reads::Since(_) => self.services.state(),
            Reads::Fresh => {
                self.cluster.list("list Services").await?.into_iter().map(Arc::new).collect()
            }
        };
        let matters = |service: &&Service| {
            Duty::of(service) != Duty::None || service::annotations(service).get("uuid").is_some()
        };
        Ok(services.iter().map(Arc::as_ref).filter(matters).map(Identity::of).collect())
    }

    fn inventory<'a>(
        &'a self,
        services: impl IntoIterator<Item = &'a Identity>,
        balancers: impl IntoIterator<Item = &'a Balancer>,
    ) -> Inventory<'a> {
        Inventory {
            cluster: &self.cluster_id,
            services: Vec::from_iter(services),
            balancers: Vec::from_iter(balancers),
        }
    }

    /// The recorded balancer and those in `known` count as absent only after a 404, whatever the list says.
    pub(crate) async fn ownership(
        &self,
        me: &Identity,
        known: &[Uuid],
        reads: Reads,
    ) -> Result<Ownership, Error> {
        let listed = self.cloud.balancers(reads).await?;
        let names = [me.uid.clone(), me.balancer_name.clone(), service::default_name(&me.uid)];
        listed.check_readable(&names)?;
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
        let services = if contested { self.identities(reads).await? } else { Vec::new() };
        let others = services.iter().filter(|other| other.uid != me.uid);
        Ok(self.inventory(others.chain([me]), balancers()).ownership(me))
    }

    async fn backends(
        &self,
        settings: &Settings,
        nodes: &[Arc<Node>],
        mut reads: Reads,
    ) -> Result<Backends, Error> {
        if nodes.is_empty() {
            return Ok(Backends::default());
        }
        if let Reads::Since(since) = &mut reads {
            *since = self.watched().nodes_changed.max(*since);
        }
        let servers = self.cloud.servers(reads).await?;
        Ok(Backends::resolve(nodes, &Servers::new(&servers), &settings.allowed_subnets))
    }

    /// The balancer to order and what is to go under it. The second is worked out first, so that a Service which
    /// cannot be served orders nothing.
    pub(crate) async fn plan_creation(
        &self,
        service: &Service,
        settings: &Settings,
        nodes: &[Arc<Node>],
        reads: Reads,
    ) -> Result<(BalancerSpec, Desired), Error> {
        let backends = self.backends(settings, nodes, reads).await?;
        let desired = Desired::new(service, settings, &backends, true)?;
        Ok((
            BalancerSpec::new(&Identity::of(service), &self.cluster_id, settings, &backends)?,
            desired,
        ))
    }

    /// What an existing balancer should look like, and the plan that gets it there.
    pub(crate) async fn plan(
        &self,
        service: &Service,
        settings: &Settings,
        nodes: &[Arc<Node>],
        balancer: &Balancer,
        reads: Reads,
        members: Members,
    ) -> Result<(Desired, Plan), Error> {
        desired::check_immutable(settings, balancer)?;
        let (me, backends) = (Identity::of(service), self.backends(settings, nodes, reads).await?);
        let enforce = self.enforce_source_ranges || balancer.cluster().is_some();
        let desired = Desired::new(service, settings, &backends, enforce)?;
        let mut plan = planner::plan(&desired, &self.layout(balancer.uuid, reads, members).await?);
        let released = self.released_ips(&me, balancer, reads).await;
        plan.prepend(planner::plan_balancer(&me, &self.cluster_id, balancer, &released));
        Ok((desired, plan))
    }

    /// The floating IPs that point at a balancer of ours though its Service does not name them.
    async fn released_ips(
        &self,
        me: &Identity,
        balancer: &Balancer,
        reads: Reads,
    ) -> BTreeSet<IpAddr> {
        if balancer.cluster().is_none() {
            return BTreeSet::new();
        }
        let mut held = match self.cloud.floating_ips(reads).await {
            Ok(all) => all
                .iter()
                .filter(|ip| ip.points_at(balancer.uuid))
                .filter_map(|ip| ip.address())
                .collect(),
            // Not worth failing a sync for: the next one catches up.
            Err(_) => balancer.released_ips(),
        };
        held.retain(|address| !me.floating_ips.contains(address));
        held
    }

    /// All that is under a balancer, less what has been deleted and only lingers.
    async fn layout(
        &self,
        balancer: Uuid,
        reads: Reads,
        members: Members,
    ) -> Result<Vec<LivePool>, Error> {
        let cloud = &self.cloud;
        let all = cloud.pools(reads).await?;
        all.check_readable(&[balancer.to_string()])?;
        let pools: Vec<_> = all
            .iter()
            .filter(|p| p.load_balancer.uuid == balancer && !cloud.is_deleting(p.uuid))
            .collect();
        if pools.is_empty() {
            return Ok(Vec::new());
        }
        let members = try_join_all(pools.iter().map(async |pool| {
            match (members == Members::Cached).then(|| cloud.member_cache.get(pool.uuid)).flatten()
            {
                None => cloud.members(pool.uuid).await,
                cached => Ok(cached),
            }
        }));
        let (listeners, monitors, members) =
            try_join3(cloud.listeners(reads), cloud.monitors(reads), members).await?;
        let ids = Vec::from_iter(pools.iter().map(|pool| pool.uuid.to_string()));
        listeners.check_readable(&ids).and(monitors.check_readable(&ids))?;
        let live = pools.into_iter().zip(members).map(|(pool, members)| {
            let belongs =
                |parent: Option<Uuid>, uuid| parent == Some(pool.uuid) && !cloud.is_deleting(uuid);
            let mut members = members.ok_or(Error::PoolVanished(pool.uuid))?;
            members.retain(|member| !cloud.is_deleting(member.uuid));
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
        name: &FloatingIpName,
        balancer: Option<Uuid>,
        reads: Reads,
    ) -> Result<bool, Error> {
        let all = self.cloud.floating_ips(reads).await?;
        let floating_ip = all
            .iter()
            .find(|floating_ip| floating_ip.address() == Some(name.address))
            .ok_or_else(|| Error::NoFloatingIp(name.clone()))?;
        let Some(holder) = floating_ip.load_balancer else { return Ok(true) };
        if Some(holder.uuid) == balancer {
            return Ok(false);
        }
        let Some(holder) = self.cloud.balancer(holder.uuid).await? else { return Ok(true) };
        let (services, balancers) =
            (self.identities(reads).await?, self.cloud.balancers(reads).await?);
        let inventory = self.inventory(&services, balancers.iter());
        inventory
            .reserved_by(me, name.address, &holder)
            .map_or(Ok(true), |owner| Err(Error::FloatingIpTaken(name.clone(), owner)))
    }

    /// Confirms with a GET that a server is gone, before its Node is deleted. A list can lag, or hold the server in a
    /// form that cannot be read.
    pub(crate) async fn confirm_gone(&self, server: Uuid) -> Result<(), Error> {
        if self.cloud.has_server(server).await? {
            Err(Error::ServerUnlisted(server))
        } else {
            Ok(())
        }
    }

    /// Those of `balancers` that are orphans. The Services must be read after the balancers, or a new Service's
    /// balancer would look like one.
    pub(crate) async fn orphans(
        &self,
        balancers: &[Balancer],
        reads: Reads,
    ) -> Result<Vec<Balancer>, Error> {
        let services = self.identities(reads).await?;
        let inventory = self.inventory(&services, []);
        Ok(balancers.iter().filter(|balancer| inventory.is_orphan(balancer)).cloned().collect())
    }
}
