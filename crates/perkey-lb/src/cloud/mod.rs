//! cloudscale.ch's REST API.

mod client;
mod listing;
mod model;

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ipnet::IpNet;
use reqwest::Method;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tokio::time::Instant;
use uuid::Uuid;

use client::Cause;
pub(crate) use client::{Client, Error};
pub(crate) use listing::Reads;
use listing::{List, Listing};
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
            deleted: Mutex::default(),
        }
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, Error> {
        self.client.send(&self.fence, Method::GET, path, None).await
    }

    pub(crate) async fn balancers(&self, reads: Reads) -> List<Balancer> {
        self.balancers.get(reads, self.get(BALANCERS)).await
    }

    pub(crate) async fn pools(&self, reads: Reads) -> List<Pool> {
        self.pools.get(reads, self.get(POOLS)).await
    }

    pub(crate) async fn listeners(&self, reads: Reads) -> List<Listener> {
        self.listeners.get(reads, self.get(LISTENERS)).await
    }

    pub(crate) async fn monitors(&self, reads: Reads) -> List<Monitor> {
        self.monitors.get(reads, self.get(MONITORS)).await
    }

    pub(crate) async fn servers(&self, reads: Reads) -> List<Server> {
        self.servers.get(reads, self.get("servers")).await
    }

    pub(crate) async fn floating_ips(&self, reads: Reads) -> List<FloatingIp> {
        self.floating_ips.get(reads, self.get("floating-ips")).await
    }

    pub(crate) async fn balancer(&self, uuid: Uuid) -> Result<Option<Balancer>, Error> {
        if_found(self.get(&Target::Balancer(uuid).path()).await)
    }

    pub(crate) async fn has_balancer_for(&self, cluster: &str, uid: &str) -> Result<bool, Error> {
        // The API server makes UIDs, of hex digits and hyphens.
        let tagged: Vec<Balancer> =
            self.get(&format!("{BALANCERS}?tag:{SERVICE_TAG}={uid}")).await?;
        Ok(tagged.iter().any(|balancer| balancer.is_tagged_for(cluster, uid)))
    }

    /// `None` if the pool is gone.
    pub(crate) async fn members(&self, pool: Uuid) -> Result<Option<Vec<Member>>, Error> {
        if_found(self.get(&members_of(pool)).await)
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

    pub(crate) async fn assign(&self, floating_ip: IpNet, balancer: Uuid) -> Result<(), Error> {
        self.patch_path(
            &format!("floating-ips/{}", floating_ip.addr()),
            &json!({ "load_balancer": balancer }),
        )
        .await
    }

    pub(crate) async fn delete(&self, target: Target) -> Result<(), Error> {
        if_found::<IgnoredAny>(
            self.client.send(&self.fence, Method::DELETE, &target.path(), None).await,
        )?;
        let mut deleted = self.deleted();
        deleted.retain(|_, when| when.elapsed() < LINGER_LIMIT);
        deleted.insert(target.uuid(), Instant::now());
        Ok(())
    }

    /// Whether the object has been deleted, whatever reads may still say.
    pub(crate) fn is_going(&self, uuid: Uuid) -> bool {
        self.deleted().get(&uuid).is_some_and(|when| when.elapsed() < LINGER_LIMIT)
    }

    fn deleted(&self) -> MutexGuard<'_, HashMap<Uuid, Instant>> {
        self.deleted.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
