//! What the tasks of one leader share. None of it outlives the claim.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use k8s_openapi::api::core::v1::{self, Service};
use kube::runtime::reflector::Store;
use perkey::KeyedMutex;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use crate::backends::Node;
use crate::cli::RunOptions;
use crate::cloud::{self, Cloud};
use crate::cluster::{Cluster, Connection};
use crate::fence::Fence;
use crate::metrics::Metrics;
use crate::service::{self, Duty};

/// What one task at a time may act on. A task locks in this order, and all its balancers in one call.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key {
    Service(String),
    Balancer(Uuid),
    FloatingIp(IpAddr),
}

pub(crate) type Locks = KeyedMutex<Key>;

/// One term as leader.
pub(crate) struct Term {
    pub context: Context,
    pub options: RunOptions,
    pub locks: Arc<Locks>,
    pub metrics: Arc<Metrics>,
    /// The work that a shutdown waits for. Once it is closed, no more starts.
    pub work: TaskTracker,
}

/// The eligible Nodes, and when each reason for a sync last came up. A sync may use any shared list that is newer than
/// its reason.
#[derive(Clone)]
pub(crate) struct Watched {
    nodes: Arc<BTreeMap<String, Arc<Node>>>,
    /// A list of servers from before this may lack the server of a Node.
    pub nodes_changed: Instant,
    pub services_changed: Instant,
    /// A Service may have let go of a balancer or a floating IP that another is waiting for.
    pub ownership_changed: Instant,
    /// The drift timer's last tick.
    pub round_started: Instant,
}

impl Watched {
    /// Whether the Node is, as far as balancers go, as it was last seen.
    pub(crate) fn is_current(&self, name: &str, node: Option<&Node>) -> bool {
        self.nodes.get(name).map(Arc::as_ref) == node
    }

    pub(crate) fn set_nodes<'a>(&mut self, nodes: impl IntoIterator<Item = &'a v1::Node>) {
        let eligible = nodes.into_iter().filter_map(Node::if_eligible);
        self.nodes = Arc::new(eligible.map(|node| (node.name.clone(), node.into())).collect());
        self.nodes_changed = Instant::now();
    }

    /// The Nodes that a Service's balancer is to send traffic to, by name.
    pub(crate) fn selected_by(&self, service: &Service) -> Vec<Arc<Node>> {
        match service::annotations(service).node_selector() {
            Ok(selector) if Duty::of(service) == Duty::Provide => {
                self.nodes.values().filter(|node| selector.matches(&node.labels)).cloned().collect()
            }
            _ => Vec::new(),
        }
    }
}

/// What `run` and `plan` both need.
pub(crate) struct Context {
    pub cloud: Cloud,
    pub cluster: Cluster,
    pub cluster_id: String,
    pub knows_ip_mode: bool,
    pub enforce_source_ranges: bool,
    /// As the watch last saw them.
    pub services: Store<Service>,
    watched: Mutex<Watched>,
}

impl Context {
    pub(crate) fn new(
        cloud: cloud::Client,
        connection: &Connection,
        services: Store<Service>,
        enforce_source_ranges: bool,
        fence: Fence,
    ) -> Self {
        let now = Instant::now();
        let watched = Watched {
            nodes: Arc::default(),
            nodes_changed: now,
            services_changed: now,
            ownership_changed: now,
            round_started: now,
        };
        Self {
            cloud: Cloud::new(cloud, fence.clone()),
            cluster: Cluster::new(connection, fence),
            cluster_id: connection.cluster_id.clone(),
            knows_ip_mode: connection.knows_ip_mode,
            enforce_source_ranges,
            services,
            watched: Mutex::new(watched),
        }
    }

    pub(crate) fn watched(&self) -> MutexGuard<'_, Watched> {
        self.watched.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
