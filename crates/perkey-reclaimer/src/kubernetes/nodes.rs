//! Nodes, of which only the name, the UID and one address are ever parsed.

use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Context, Result, ensure};
use http::Method;
use jiff::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Api, Call};
use crate::body::null_as_empty;
use crate::protocol::Names;

const PAGE: usize = 500;
const METADATA_ONLY: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
/// One request for a single Node costs the server about as much as listing this many.
const LISTED_PER_LOOKUP: usize = 200;

#[derive(Debug, Deserialize)]
#[serde(from = "Object")]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) uid: String,
    pub(crate) ip: NodeIp,
}

/// Where a Node's router listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NodeIp {
    Internal(Ipv4Addr),
    External(Ipv4Addr),
    Unknown,
}

impl NodeIp {
    pub(crate) fn address(self) -> Option<Ipv4Addr> {
        match self {
            Self::Internal(address) | Self::External(address) => Some(address),
            Self::Unknown => None,
        }
    }
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    name: String,
    uid: String,
    r#continue: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub(super) struct Status {
    #[serde(default, deserialize_with = "null_as_empty")]
    addresses: Vec<Address>,
}

#[derive(Clone, Debug, Deserialize)]
struct Address {
    r#type: String,
    address: String,
}

/// Both fields are required, so that no other reply can pass for a cluster without Nodes.
#[derive(Deserialize)]
struct Page {
    metadata: Metadata,
    #[serde(deserialize_with = "null_as_empty")]
    items: Vec<Node>,
}

impl From<Object> for Node {
    fn from(Object { metadata, status }: Object) -> Self {
        Self { name: metadata.name, uid: metadata.uid, ip: status.ip() }
    }
}

impl Status {
    pub(super) fn ip(&self) -> NodeIp {
        let last = |kind: &str| {
            let of_kind = self.addresses.iter().rev().filter(|address| address.r#type == kind);
            of_kind.filter_map(|address| address.address.parse().ok()).find_map(ipv4)
        };
        let ip = last("InternalIP")
            .map(NodeIp::Internal)
            .or_else(|| last("ExternalIP").map(NodeIp::External));
        ip.unwrap_or(NodeIp::Unknown)
    }
}

fn ipv4(address: IpAddr) -> Option<Ipv4Addr> {
    match address {
        IpAddr::V4(address) => Some(address),
        IpAddr::V6(address) => address.to_ipv4_mapped(),
    }
}

/// The addresses that the local router should connect to: all but this machine's own internal ones.
pub(crate) fn peer_addresses(nodes: impl Iterator<Item = NodeIp>) -> Result<Vec<Ipv4Addr>> {
    let interfaces = if_addrs::get_if_addrs().context("cannot list the network interfaces")?;
    let is_local = |address| interfaces.iter().any(|interface| interface.ip() == address);
    let others = nodes.filter(|ip| !matches!(*ip, NodeIp::Internal(address) if is_local(address)));
    Ok(others.filter_map(NodeIp::address).collect())
}

fn escape(text: &str) -> PercentEncode<'_> {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
    utf8_percent_encode(text, RESERVED)
}

/// Whether a Node could have this name. Such a name needs no escaping in a path or a selector.
fn may_name_a_node(name: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    name.len() <= 253
        && name.starts_with(is_alphanumeric)
        && name.chars().all(|c| is_alphanumeric(c) || matches!(c, '-' | '.'))
}

impl Api {
    /// Every Node, in the server's order.
    pub(crate) async fn nodes(&self) -> Result<Vec<Node>> {
        self.list("", "application/json").await
    }

    /// Those of `names` that are no Node's at this moment, in a cluster of about `size` Nodes.
    pub(crate) async fn missing_nodes(&self, mut names: Names, size: usize) -> Result<Names> {
        let mut selectors: Vec<_> = (names.iter().filter(|name| may_name_a_node(name)))
            .map(|name| format!("&fieldSelector=metadata.name%3D{name}"))
            .collect();
        if selectors.len() > (size / LISTED_PER_LOOKUP).max(1) {
            selectors = vec![String::new()];
        }
        // A list even for one Node: a 404 can come from anything on the way, but an empty list only
        // from the server.
        for selector in selectors {
            for node in self.list(&selector, METADATA_ONLY).await? {
                names.remove(&node.name);
            }
        }
        Ok(names)
    }

    /// Names no resource version, so the answer is never a stale one.
    async fn list(&self, selector: &str, accept: &str) -> Result<Vec<Node>> {
        let mut nodes = Vec::new();
        let mut next = String::new();
        loop {
            let path = format!("/api/v1/nodes?limit={PAGE}{selector}{next}");
            let Page { metadata, items } = self.call(Call { accept, ..Call::get(&path) }).await?;
            nodes.extend(items);
            if metadata.r#continue.is_empty() {
                return Ok(nodes);
            }
            next = format!("&continue={}", escape(&metadata.r#continue));
        }
    }

    pub(crate) async fn mark_network_available(&self, node: &str) -> Result<()> {
        ensure!(may_name_a_node(node), "-node-name is {node:?}, which no Node can be called");
        let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
        let patch = json!({"status": {"conditions": [{
            "type": "NetworkUnavailable",
            "status": "False",
            "lastHeartbeatTime": now,
            "lastTransitionTime": now,
            "reason": "WeaveIsUp",
            "message": "Weave pod has set this",
        }]}});
        let path = format!("/api/v1/nodes/{node}/status");
        self.call::<IgnoredAny>(Call::write(Method::PATCH, &path, &patch)).await.map(drop)
    }
}
