//! What the tasks of one leader share. None of it outlives the claim.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use perkey::KeyedMutex;
use tokio::time::Instant;
use uuid::Uuid;

use crate::cloud::{self, Cloud};
use crate::cluster::{Cluster, Connection};
use crate::fence::Fence;
use crate::nodes::Node;
use crate::service::Identity;

/// What one task at a time may act on. A task locks in this order, and all its balancers in one call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Service(String),
    Balancer(Uuid),
    FloatingIp(IpAddr),
}

pub(crate) type Locks = KeyedMutex<Key>;

/// The cluster as the watches last saw it.
pub(crate) struct Watched {
    /// By UID.
    pub services: HashMap<String, Arc<Identity>>,
    /// The eligible ones, by name.
    pub nodes: BTreeMap<String, Arc<Node>>,
    /// A list of servers from before this may lack the server of a Node.
    pub nodes_changed: Instant,
}

pub(crate) struct Context {
    pub cloud: Cloud,
    pub cluster: Cluster,
    pub cluster_id: String,
    pub knows_ip_mode: bool,
    pub enforce_source_ranges: bool,
    watched: Mutex<Watched>,
}

impl Context {
    pub(crate) fn new(
        cloud: cloud::Client,
        connection: &Connection,
        enforce_source_ranges: bool,
        fence: Fence,
    ) -> Self {
        let watched = Watched {
            services: HashMap::new(),
            nodes: BTreeMap::new(),
            nodes_changed: Instant::now(),
        };
        Self {
            cloud: Cloud::new(cloud, fence.clone()),
            cluster: Cluster::new(connection, fence),
            cluster_id: connection.cluster_id.clone(),
            knows_ip_mode: connection.knows_ip_mode,
            enforce_source_ranges,
            watched: Mutex::new(watched),
        }
    }

    pub(crate) fn watched(&self) -> MutexGuard<'_, Watched> {
        self.watched.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
