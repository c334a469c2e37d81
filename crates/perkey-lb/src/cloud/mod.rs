//! cloudscale.ch's REST API.

mod client;
#[cfg(test)]
pub(crate) mod fuzz;
mod listing;
mod members;
mod model;
mod throttle;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use reqwest::Method;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::time::Instant;
use uuid::Uuid;

use client::Cause;
pub(crate) use client::{Client, Error};
pub(crate) use listing::Reads;
use listing::{List, Listing, Objects};
use members::MemberCache;
pub(crate) use model::*;

use crate::fence::Fence;

/// How long an object may still be seen after its DELETE, before it counts as not deleted.
const LINGER_LIMIT: Duration = Duration::from_secs(60);

pub(crate) struct Cloud {
    client: Client,
    fence: Fence,
    balancers: Listing<Balancer>,
    pools: Listing<Pool>,
    listeners: Listing<Listener>,
    monitors: Listing<Monitor>,
    servers: Listing<Server>,
    floating_ips: Listing<FloatingIp>,
    pub member_cache: MemberCache,
    /// Objects whose DELETE was accepted, and when. Deletes take effect after the reply.
    deleted: Mutex<HashMap<Uuid, Instant>>,
}

fn if_found<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error { cause: Cause::NotFound, .. }) => Ok(None),
        result => result.map(Some),
    }
}

impl Cloud {
    pub(crate) fn new(client: Client, fence: Fence) -> Self {
        Self {
            client,
            fence,
            balancers: Listing::default(),
            pools: Listing::default(),
            listeners: Listing::default(),
            monitors: Listing::default(),
            servers: Listing::default(),
            floating_ips: Listing::default(),
            member_cache: MemberCache::default(),
            deleted: Mutex::default(),
        }
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.client.send(&self.fence, Method::GET, path, None).await
    }

    async fn list<T: DeserializeOwned>(&self, path: &str) -> Result<Objects<T>, Error> {
        self.client.list(&self.fence, path).await
    }

    /// What is left of the pause that the cloud has asked for, if any.
    pub(crate) fn pause(&self) -> Option<Duration> {
        self.client.throttle.remaining()
    }

    pub(crate) async fn balancers(&self, reads: Reads) -> List<Balancer> {
        self.balancers.get(reads, self.list(BALANCERS)).await
    }

    pub(crate) async fn pools(&self, reads: Reads) -> List<Pool> {
        self.pools.get(reads, self.list(POOLS)).await
    }

    pub(crate) async fn listeners(&self, reads: Reads) -> List<Listener> {
        self.listeners.get(reads, self.list(LISTENERS)).await
    }

    pub(crate) async fn monitors(&self, reads: Reads) -> List<Monitor> {
        self.monitors.get(reads, self.list(MONITORS)).await
    }

    pub(crate) async fn servers(&self, reads: Reads) -> List<Server> {
        self.servers.get(reads, self.list("servers")).await
    }

    pub(crate) async fn floating_ips(&self, reads: Reads) -> List<FloatingIp> {
        self.floating_ips.get(reads, self.list("floating-ips")).await
    }

    pub(crate) async fn balancer(&self, uuid: Uuid) -> Result<Option<Balancer>, Error> {
        if_found(self.get(&Target::Balancer(uuid).path()).await)
    }

    /// `false` only after the API's own 404.
    pub(crate) async fn has_server(&self, uuid: Uuid) -> Result<bool, Error> {
        Ok(if_found::<IgnoredAny>(self.get(&format!("servers/{uuid}")).await)?.is_some())
    }

    pub(crate) async fn has_balancer_for(&self, cluster: &str, uid: &str) -> Result<bool, Error> {
        // The API server makes UIDs, of hex digits and hyphens.
        let tagged: Objects<Balancer> =
            self.list(&format!("{BALANCERS}?tag:{SERVICE_TAG}={uid}")).await?;
        Ok(tagged.iter().any(|balancer| balancer.is_tagged_for(cluster, uid)))
    }

    /// `None` if the pool is gone.
    pub(crate) async fn members(&self, pool: Uuid) -> Result<Option<Vec<Member>>, Error> {
        let members: Option<Vec<Member>> = if_found(self.get(&members_of(pool)).await)?;
        if let Some(members) = &members {
            self.member_cache.set(pool, members.clone());
        }
        Ok(members)
    }

    pub(crate) async fn create_member(&self, pool: Uuid, body: &Value) -> Result<(), Error> {
        let path = members_of(pool);
        let write = self.client.send(&self.fence, Method::POST, &path, Some(body));
        self.member_cache.write(pool, write, |members, made| members.push(made)).await
    }

    pub(crate) async fn create(&self, collection: &str, body: &Value) -> Result<Uuid, Error> {
        self.client
            .send(&self.fence, Method::POST, collection, Some(body))
            .await
            .map(|made: Stub| made.uuid)
    }

    async fn patch_path(&self, path: &str, body: &Value) -> Result<(), Error> {
        self.client.send(&self.fence, Method::PATCH, path, Some(body)).await.map(|_: IgnoredAny| ())
    }

    pub(crate) async fn patch(&self, target: Target, body: &Value) -> Result<(), Error> {
        self.patch_path(&target.path(), body).await
    }

    pub(crate) async fn assign(&self, floating_ip: IpAddr, balancer: Uuid) -> Result<(), Error> {
        self.patch_path(
            &format!("floating-ips/{floating_ip}"),
            &json!({ "load_balancer": balancer }),
        )
        .await
    }

    pub(crate) async fn delete(&self, target: Target) -> Result<(), Error> {
        let path = target.path();
        let write = async {
            if_found::<IgnoredAny>(self.client.send(&self.fence, Method::DELETE, &path, None).await)
        };
        match target {
            Target::Member { pool, member } => {
                let remove = |members: &mut Vec<Member>, _| members.retain(|m| m.uuid != member);
                self.member_cache.write(pool, write, remove).await?;
            }
            _ => write.await.map(drop)?,
        }
        let mut deleted = self.deleted();
        deleted.retain(|_, when| when.elapsed() < LINGER_LIMIT);
        deleted.insert(target.uuid(), Instant::now());
        Ok(())
    }

    /// Whether the object has been deleted, whatever reads may still say.
    pub(crate) fn is_deleting(&self, uuid: Uuid) -> bool {
        self.deleted().get(&uuid).is_some_and(|when| when.elapsed() < LINGER_LIMIT)
    }

    fn deleted(&self) -> MutexGuard<'_, HashMap<Uuid, Instant>> {
        self.deleted.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
