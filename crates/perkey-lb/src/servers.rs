//! Which server a Node runs on. No I/O.

use std::collections::HashMap;
use std::net::IpAddr;

use k8s_openapi::api::core::v1::{Node, NodeAddress};
use uuid::Uuid;

use crate::cloud::Server;

/// Why a Node has no server.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum NoServer {
    #[error("its provider id {0:?} is not cloudscale://<UUID>")]
    ForeignId(String),
    #[error("server {0} does not exist in the token's project")]
    Unlisted(Uuid),
    #[error("it has no provider id, and no server bears its name")]
    NoName,
    #[error("it has no provider id, and several servers bear its name")]
    AmbiguousName,
    #[error("the token sees none of the other Nodes' servers; is it for the cluster's project?")]
    OtherProject,
}

pub(crate) fn provider_id(node: &Node) -> Option<&str> {
    node.spec.as_ref()?.provider_id.as_deref().filter(|id| !id.is_empty())
}

/// The server in a provider id.
pub(crate) fn parse_provider_id(id: &str) -> Option<Uuid> {
    let (scheme, uuid) = id.split_once("://")?;
    uuid.trim().parse().ok().filter(|_| scheme.trim().eq_ignore_ascii_case("cloudscale"))
}

pub(crate) fn status_addresses(node: &Node) -> &[NodeAddress] {
    node.status.as_ref().and_then(|status| status.addresses.as_deref()).unwrap_or_default()
}

/// The IP addresses in a Node's status.
pub(crate) fn reported_addresses(node: &Node) -> impl Iterator<Item = IpAddr> {
    status_addresses(node).iter().filter_map(|entry| entry.address.parse().ok())
}

/// A list of the project's servers, indexed.
pub(crate) struct Servers<'a> {
    by_uuid: HashMap<Uuid, &'a Server>,
    /// By the name's first label, in lower case.
    by_host: HashMap<String, Vec<&'a Server>>,
}

fn host(name: &str) -> String {
    name.split('.').next().unwrap_or_default().to_ascii_lowercase()
}

impl<'a> Servers<'a> {
    pub(crate) fn new(servers: &'a [Server]) -> Self {
        let mut by_host = HashMap::<_, Vec<_>>::new();
        for server in servers {
            by_host.entry(host(&server.name)).or_default().push(server);
        }
        Self { by_uuid: servers.iter().map(|server| (server.uuid, server)).collect(), by_host }
    }

    pub(crate) fn get(&self, uuid: Uuid) -> Option<&'a Server> {
        self.by_uuid.get(&uuid).copied()
    }

    /// The servers whose name is this one but for case, or but for a domain that only one of the two has.
    fn named_like(&self, name: &str) -> Vec<&'a Server> {
        let is_alike = |server: &&Server| {
            server.name.eq_ignore_ascii_case(name)
                || !server.name.contains('.')
                || !name.contains('.')
        };
        self.by_host.get(&host(name)).into_iter().flatten().copied().filter(is_alike).collect()
    }

    /// The server in the provider id or, without an id, the only one with exactly the Node's name.
    pub(crate) fn find(
        &self,
        name: &str,
        provider_id: Option<&str>,
    ) -> Result<&'a Server, NoServer> {
        if let Some(id) = provider_id {
            let uuid = parse_provider_id(id).ok_or_else(|| NoServer::ForeignId(id.to_owned()))?;
            return self.get(uuid).ok_or(NoServer::Unlisted(uuid));
        }
        let mut named = self.named_like(name);
        named.retain(|server| server.name == name);
        only(&named)
    }

    /// For a new Node that [`find`](Self::find) cannot place by name: the only server with a like name that has one
    /// of the Node's addresses, if any are known.
    pub(crate) fn find_alike(
        &self,
        name: &str,
        addresses: &[IpAddr],
    ) -> Result<&'a Server, NoServer> {
        let mut alike = self.named_like(name);
        alike.retain(|server| {
            let mut has = server.interfaces.iter().flat_map(|interface| &interface.addresses);
            addresses.is_empty() || has.any(|has| addresses.contains(&has.address))
        });
        only(&alike)
    }
}

fn only<'a>(servers: &[&'a Server]) -> Result<&'a Server, NoServer> {
    match servers {
        [server] => Ok(server),
        [] => Err(NoServer::NoName),
        _ => Err(NoServer::AmbiguousName),
    }
}

#[test]
fn provider_id_is_read_in_any_spelling() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let uuid = Uuid::from_u128(rng.u128(..));
        let text = if rng.bool() { uuid.to_string() } else { uuid.simple().to_string() };
        let [a, b, c, d] = [(); 4].map(|()| " ".repeat(rng.usize(..2)));
        let id = format!("{a}cloudscale{b}://{c}{text}{d}");
        assert_eq!(parse_provider_id(&if rng.bool() { id.to_uppercase() } else { id }), Some(uuid));
    }
}
