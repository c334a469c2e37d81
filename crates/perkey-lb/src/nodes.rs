//! From Nodes to the addresses that a balancer sends traffic to.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use k8s_openapi::api::core::v1;
use kube::ResourceExt;
use uuid::Uuid;

use crate::cloud::Server;
use crate::events::Warning;

const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const SCALE_DOWN_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

/// An eligible Node. It holds nothing that a heartbeat changes, so two that are equal need no sync.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// `None` looks for a server with the Node's name.
    pub provider_id: Option<String>,
    /// What the Node says of itself. This never makes a member, and only keeps one whose server cannot be told.
    pub addresses: BTreeSet<IpAddr>,
}

impl Node {
    pub(crate) fn if_eligible(node: v1::Node) -> Option<Self> {
        let name = node.name_any();
        let (spec, labels) =
            (node.spec.unwrap_or_default(), node.metadata.labels.unwrap_or_default());
        let leaving = node.metadata.deletion_timestamp.is_some()
            || spec.taints.iter().flatten().any(|taint| taint.key == SCALE_DOWN_TAINT);
        let addresses = node.status.and_then(|status| status.addresses).unwrap_or_default();
        (!leaving && !labels.contains_key(EXCLUDE_LABEL)).then(|| Self {
            name,
            labels,
            provider_id: spec.provider_id.filter(|id| !id.is_empty()),
            addresses: addresses
                .iter()
                .filter_map(|address| address.address.parse().ok())
                .collect(),
        })
    }

    fn server<'a>(&self, servers: &'a [Server]) -> Result<&'a Server, String> {
        let Some(id) = &self.provider_id else {
            let mut named = servers.iter().filter(|server| server.name == self.name);
            return match (named.next(), named.next()) {
                (Some(server), None) => Ok(server),
                (None, _) => Err("it has no provider id, and no server bears its name".into()),
                _ => Err("it has no provider id, and several servers bear its name".into()),
            };
        };
        let uuid: Option<Uuid> =
            id.strip_prefix("cloudscale://").and_then(|uuid| uuid.parse().ok());
        let uuid =
            uuid.ok_or_else(|| format!("its provider id {id:?} is not cloudscale://<UUID>"))?;
        servers
            .iter()
            .find(|server| server.uuid == uuid)
            .ok_or_else(|| format!("server {uuid} does not exist"))
    }
}

/// Where the selected Nodes are.
#[derive(Debug, Default)]
pub(crate) struct Backends {
    /// Each address with the UUID of its subnet.
    pub addresses: BTreeMap<IpAddr, String>,
    /// Empty if no Node has a server.
    pub zones: BTreeSet<String>,
    /// One for each Node that has no server.
    pub unresolved: Vec<Warning>,
    /// The addresses that those Nodes report.
    pub spared: BTreeSet<IpAddr>,
}

impl Backends {
    pub(crate) fn resolve(nodes: &[&Node], servers: &[Server], allowed_subnets: &[String]) -> Self {
        let mut backends = Self::default();
        for node in nodes {
            let server = match node.server(servers) {
                Ok(server) => server,
                Err(why) => {
                    let message = format!("Node {} gets no member: {why}", node.name);
                    backends.unresolved.push(Warning { reason: "NodeWithoutServer", message });
                    backends.spared.extend(&node.addresses);
                    continue;
                }
            };
            backends.zones.insert(server.zone.slug.clone());
            let private = server.interfaces.iter().filter(|interface| interface.kind != "public");
            for address in private.flat_map(|interface| &interface.addresses) {
                let allowed = |subnet: &&str| {
                    allowed_subnets.is_empty() || allowed_subnets.iter().any(|s| s == subnet)
                };
                if let Some(subnet) = address.subnet().filter(allowed) {
                    // A pool cannot hold one address twice, even if two networks use it.
                    backends.addresses.entry(address.address).or_insert_with(|| subnet.to_owned());
                }
            }
        }
        backends
    }
}
