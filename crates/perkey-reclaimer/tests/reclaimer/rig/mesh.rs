//! Weave routers, as far as their HTTP API goes. Like real ones, they let anybody take over
//! anybody.

use std::collections::{BTreeMap, BTreeSet};

use axum::http::{Method, StatusCode, request::Parts};
use serde_json::{Value, json};

const RANGE: usize = 262_144;

#[derive(Debug, Default)]
pub(crate) struct Mesh {
    /// The owner of each range. Empty until there is a ring.
    pub(crate) ring: Vec<String>,
    /// The running routers, with their nicknames.
    pub(crate) running: BTreeMap<String, String>,
    /// Dead routers that the ring still calls known.
    pub(crate) still_known: BTreeSet<String>,
    /// Requests whose method and path start with this get a 500.
    pub(crate) failing: Option<&'static str>,
    /// The router and the peer of every takeover that was asked for, fruitless ones too.
    pub(crate) takeovers: Vec<(String, String)>,
    /// What each router was last told to connect to.
    pub(crate) targets: BTreeMap<String, Vec<String>>,
    pub(crate) reports: usize,
}

impl Mesh {
    pub(super) fn answer(
        &mut self,
        router: &str,
        request: &Parts,
        body: &str,
    ) -> (StatusCode, String) {
        let path = request.uri.path();
        let has = |name, value| request.headers.get(name).is_some_and(|found| found == value);
        if self
            .failing
            .is_some_and(|prefix| format!("{} {path}", request.method).starts_with(prefix))
        {
            return (StatusCode::INTERNAL_SERVER_ERROR, "out of order\n".to_owned());
        }
        match (&request.method, path, path.strip_prefix("/peer/")) {
            (&Method::GET, "/report", _) if has("accept", "application/json") => {
                self.reports += 1;
                (StatusCode::OK, self.report(router).to_string())
            }
            (&Method::GET, "/report", _) => (StatusCode::BAD_REQUEST, String::new()),
            (&Method::POST, "/connect", _)
                if has("content-type", "application/x-www-form-urlencoded") =>
            {
                let targets = self.targets.entry(router.to_owned()).or_default();
                if body.split('&').any(|field| field == "replace=true") {
                    targets.clear();
                }
                targets.extend(
                    body.split('&')
                        .filter_map(|field| field.strip_prefix("peer="))
                        .map(str::to_owned),
                );
                (StatusCode::OK, String::new())
            }
            // This shuts a real router's allocator down.
            (&Method::DELETE, "/peer", _) => (StatusCode::OK, self.take_over(router, "")),
            (&Method::DELETE, _, Some(peer)) if !peer.is_empty() => {
                (StatusCode::OK, self.take_over(router, peer))
            }
            _ => (StatusCode::NOT_FOUND, "404 page not found\n".to_owned()),
        }
    }

    fn take_over(&mut self, router: &str, name: &str) -> String {
        self.takeovers.push((router.to_owned(), name.to_owned()));
        let peer = self
            .running
            .iter()
            .find(|(_, nickname)| *nickname == name)
            .map_or(name, |(peer, _)| peer);
        let mut addresses = 0;
        for owner in self.ring.iter_mut().filter(|owner| *owner == peer && peer != router) {
            router.clone_into(owner);
            addresses += RANGE;
        }
        format!("{addresses} IPs taken over from {name}\n")
    }

    fn report(&self, router: &str) -> Value {
        let or_null =
            |items: Vec<Value>| if items.is_empty() { Value::Null } else { Value::Array(items) };
        let peers =
            self.running.iter().map(|(name, nickname)| json!({"Name": name, "NickName": nickname}));
        let entries = self.ring.iter().enumerate().map(|(n, owner)| {
            json!({
                "Token": std::net::Ipv4Addr::from_bits((10 << 24) + (n * RANGE) as u32),
                "Size": RANGE,
                "Peer": owner,
                "Nickname": self.running.get(owner).map_or("", String::as_str),
                "IsKnownPeer": self.running.contains_key(owner) || self.still_known.contains(owner),
                "Version": 0,
            })
        });
        json!({
            "Ready": true,
            "Router": {
                "Name": router,
                "Targets": self.targets.get(router),
                "Peers": or_null(peers.collect()),
            },
            "IPAM": {"Entries": or_null(entries.collect())},
        })
    }
}
