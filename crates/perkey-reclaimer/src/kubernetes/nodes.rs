//! Nodes, of which only the name, the UID and one address are ever parsed.

use std::net::{IpAddr, Ipv4Addr};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use http::{Method, StatusCode};
use jiff::Timestamp;
use kube::api::WatchEvent;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Api, Call, TIMEOUT};
use crate::body::{self, null_as_empty};
use crate::protocol::Names;

const PAGE: usize = 500;
const METADATA_ONLY: &str =
    "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
/// One request for a single Node costs the server about as much as listing this many.
const LISTED_PER_LOOKUP: usize = 200;
/// A watch is reopened after this much, since kube has no limit on the size of an event.
const MAX_WATCH_BYTES: usize = 64 << 20;
/// The server sends a bookmark each minute, so a longer silence means a dead connection.
const MAX_SILENCE: Duration = Duration::from_secs(90);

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

#[derive(Debug)]
pub(crate) enum Change {
    Present(Node),
    Deleted(String),
}

#[derive(Clone, Debug, Deserialize)]
struct Object {
    metadata: Metadata,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    resource_version: String,
    r#continue: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct Status {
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
        let last = |kind: &str| {
            let of_kind = status.addresses.iter().rev().filter(|address| address.r#type == kind);
            of_kind.filter_map(|address| address.address.parse().ok()).find_map(ipv4)
        };
        let ip = last("InternalIP")
            .map(NodeIp::Internal)
            .or_else(|| last("ExternalIP").map(NodeIp::External));
        Self { name: metadata.name, uid: metadata.uid, ip: ip.unwrap_or(NodeIp::Unknown) }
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
    /// Every Node, in the server's order, and the version from which to watch them.
    pub(crate) async fn nodes(&self) -> Result<(Vec<Node>, String)> {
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
            for node in self.list(&selector, METADATA_ONLY).await?.0 {
                names.remove(&node.name);
            }
        }
        Ok(names)
    }

    /// Names no resource version, so the answer is never a stale one.
    async fn list(&self, selector: &str, accept: &str) -> Result<(Vec<Node>, String)> {
        let mut nodes = Vec::new();
        let mut next = String::new();
        loop {
            let path = format!("/api/v1/nodes?limit={PAGE}{selector}{next}");
            let Page { metadata, items } = self.call(Call { accept, ..Call::get(&path) }).await?;
            nodes.extend(items);
            if metadata.r#continue.is_empty() {
                return Ok((nodes, metadata.resource_version));
            }
            next = format!("&continue={}", escape(&metadata.r#continue));
        }
    }

    /// Reports the changes after `version` until the watch ends, and keeps `version` up to date. It
    /// is emptied if the server cannot go on from there, and the Nodes must then be listed again.
    pub(crate) async fn watch_nodes(
        &self,
        version: &mut String,
        mut report: impl FnMut(Change),
    ) -> Result<()> {
        let path = format!(
            "/api/v1/nodes?watch=true&allowWatchBookmarks=true\
             &timeoutSeconds={}&resourceVersion={}",
            fastrand::u32(300..600),
            escape(version),
        );
        let call = Call::get(&path);
        let watch = async {
            let (client, request) = (self.client_with_limit(MAX_WATCH_BYTES), call.request()?);
            let events = body::within(TIMEOUT, async { Ok(client.request_events(request).await) });
            let mut events = match events.await? {
                Err(kube::Error::Api(status)) if status.code == StatusCode::GONE => {
                    version.clear();
                    return Ok(());
                }
                events => pin!(events?),
            };
            let mut has_progressed = false;
            while let Ok(Some(event)) = tokio::time::timeout(MAX_SILENCE, events.next()).await {
                match event {
                    Ok(WatchEvent::<Object>::Added(object) | WatchEvent::Modified(object)) => {
                        version.clone_from(&object.metadata.resource_version);
                        report(Change::Present(object.into()));
                    }
                    Ok(WatchEvent::Deleted(object)) => {
                        *version = object.metadata.resource_version;
                        report(Change::Deleted(object.metadata.name));
                    }
                    Ok(WatchEvent::Bookmark(mark)) => *version = mark.metadata.resource_version,
                    // The next watch goes on from here. This is also how the limit ends a busy one.
                    Err(kube::Error::ReadEvents(_)) if has_progressed => break,
                    Err(error @ kube::Error::ReadEvents(_)) => return Err(error.into()),
                    // An ERROR event, or one that cannot be parsed. A new list repairs both.
                    other => {
                        let why =
                            other.map_or_else(|error| error.to_string(), |it| format!("{it:?}"));
                        tracing::debug!("the watch of Nodes cannot go on: {why:.300}");
                        version.clear();
                        break;
                    }
                }
                has_progressed = true;
            }
            anyhow::Ok(())
        };
        watch.await.with_context(|| self.describe(&call))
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

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use bytes::Bytes;
    use futures_util::stream;
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;

    const DELETED: &str = "{\"type\":\"DELETED\",\"object\":{\"metadata\":{\"name\":\"n\",\"resourceVersion\":\"8\"}}}\n";

    /// Watches from version 7 while the server sends `lines`, and then one line without an end.
    /// Returns whether the watch ended without an error, its version and the number of changes.
    async fn watch(status: u16, lines: &str) -> (bool, String, usize) {
        let lines = Bytes::from(lines.to_owned());
        let server = tower::service_fn(move |_| {
            let endless = std::iter::repeat_n(Bytes::from(vec![b' '; 1 << 20]), 1000);
            let chunks = [lines.clone()].into_iter().chain(endless.filter(move |_| status == 200));
            let frames = stream::iter(chunks.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))));
            std::future::ready(
                http::Response::builder().status(status).body(StreamBody::new(frames)),
            )
        });
        let api = Api { client: kube::Client::new(server, ""), server: String::new() };
        let (mut version, mut changes) = ("7".to_owned(), 0);
        let ended = api.watch_nodes(&mut version, |_| changes += 1).await;
        (ended.is_ok(), version, changes)
    }

    #[tokio::test]
    async fn watch_resumes_after_its_limit_and_lists_again_when_it_cannot_go_on() {
        let bookmark = r#"{"type":"BOOKMARK","object":{"apiVersion":"v1","kind":"Node","metadata":{"resourceVersion":"9"}}}"#;
        let expired = r#"{"kind":"Status","status":"Failure","reason":"Expired","code":410}"#;
        for (status, lines, (is_ok, version, changes)) in [
            (200, format!("{DELETED}{bookmark}\n"), (true, "9", 1)),
            (200, String::new(), (false, "7", 0)),
            (200, format!("{DELETED}{{\"type\":\"ERROR\",\"object\":{expired}}}\n"), (true, "", 1)),
            (200, format!("garbage\n{DELETED}"), (true, "", 0)),
            (410, expired.to_owned(), (true, "", 0)),
            (403, "forbidden".to_owned(), (false, "7", 0)),
        ] {
            assert_eq!(watch(status, &lines).await, (is_ok, version.into(), changes), "{lines}");
        }
    }
}
