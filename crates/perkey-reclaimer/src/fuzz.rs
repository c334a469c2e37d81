//! The properties of the parsers.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use perkey_fuzz::{Parser, lines};
use serde_json::Value;

use crate::flags::Flags;
use crate::kubernetes::Node;
use crate::peer_list::{Annotations, Entry, LIST_KEY, PREFIX, PeerList, is_claimable};
use crate::protocol::RouterView;
use crate::router::{Report, parse_address};

const LIST: &str =
    r#"{"Peers":[{"PeerName":"02:00:00:00:00:0a","NodeName":"n1"},{"PeerName":"unknown"},null]}"#;
const REPORT: &str = r#"{"Router":{"Name":"02:00:00:00:00:0a","Peers":[{"Name":"02:00:00:00:00:0b","NickName":"n2"}]},
    "IPAM":{"Entries":[{"Peer":"02:00:00:00:00:0c","Nickname":"n3","IsKnownPeer":true},{"Peer":"d","IsKnownPeer":false}]}}"#;
const NODE: &str = r#"{"metadata":{"name":"n1","uid":"u"},"status":{"addresses":[
    {"type":"InternalIP","address":"::ffff:10.0.0.1"},{"type":"ExternalIP","address":"192.0.2.1"}]}}"#;

#[test]
fn any_input_is_read_or_refused() {
    let claims = ["02_00_00_00_00_0a\nunknown\nnode-1.test", "unknown\n::1\n02:00:00:00:00:0b"];
    let flags = ["--reclaim=1\0-peer-name\0p\0-node-name=n\0-reclaim-interval=1m30s\0-dry-run\0--"];
    perkey_fuzz::run([
        Parser::of_text("peer list", &[LIST, r#"{"v":2,"peers":null}"#], peer_list),
        Parser::of_text("claim", &claims, claim),
        Parser::of_bytes("router report", &[REPORT], report),
        Parser::of_text("router address", &["router.test:6784", "[::1]", ":99"], router_address),
        Parser::of_bytes("Node", &[NODE], node),
        Parser::of_bytes("flags", &flags, command_line),
    ]);
}

/// Makes `change`, and checks that the annotations then hold the result, and still hold another's note.
fn rewrite(mut stored: Annotations, change: impl FnOnce(&mut PeerList)) -> Option<()> {
    stored.insert("example.com/note".into(), "kept".into());
    let before = PeerList::decode(&stored).ok()?;
    let mut after = before.clone();
    change(&mut after);
    after.encode(&before, &mut stored);
    let read = PeerList::decode(&stored).unwrap();
    assert_eq!(read.entries, after.entries);
    assert!(after.claims.iter().all(|(peer, holder)| read.holder(peer) == Some(holder)));
    assert_eq!(stored["example.com/note"], "kept");
    Some(())
}

fn peer_list(text: &str) -> Option<()> {
    let stored = Annotations::from([(LIST_KEY.into(), text.into())]);
    // Where the fields are spelt as upstream writes them, a strict decoder reads the same.
    let entries = PeerList::decode(&stored).ok()?.entries;
    let strict: Value = serde_json::from_str(text).unwrap();
    if let Some(expected) = strict["Peers"].as_array() {
        assert_eq!(entries.len(), expected.len());
        for (entry, expected) in entries.iter().zip(expected) {
            assert!(expected["PeerName"].as_str().is_none_or(|name| name == entry.peer));
            assert!(expected["NodeName"].as_str().is_none_or(|name| name == entry.node));
        }
    }
    rewrite(stored, |list| {
        list.register(&Entry::new("02:00:00:00:00:ff", "n"));
    })
}

/// The lines are the end of an annotation's key, its value, and a peer that is listed and then claimed.
fn claim(text: &str) -> Option<()> {
    let [key, holder, peer] = lines(text);
    let mut stored = Annotations::from([(format!("{PREFIX}{key}"), holder.into())]);
    stored.insert(LIST_KEY.into(), LIST.into());
    rewrite(stored, |list| {
        list.register(&Entry::new(peer, holder));
        list.claims.extend(is_claimable(peer).then(|| (peer.into(), holder.into())));
    })
}

/// Whoever the router calls connected is never taken for dead.
fn report(bytes: &[u8]) -> Option<()> {
    let view = RouterView::from(serde_json::from_slice::<Report>(bytes).ok()?);
    assert!(view.reached.contains(&view.name));
    assert!(view.owners.as_ref().is_none_or(|owners| !owners.is_empty()));
    let report: Value = serde_json::from_slice(bytes).ok()?;
    let peers = report["Router"]["Peers"].as_array().into_iter().flatten().map(|it| &it["Name"]);
    let ranges = report["IPAM"]["Entries"].as_array().into_iter().flatten();
    let known = ranges.filter(|range| range["IsKnownPeer"] == true).map(|range| &range["Peer"]);
    assert!(peers.chain(known).filter_map(Value::as_str).all(|name| view.reached.contains(name)));
    Some(())
}

/// It is only a host and a port.
fn router_address(text: &str) -> Option<()> {
    let (address, url) = parse_address(text)?;
    assert_eq!(address, format!("{}:{}", url.host().unwrap(), url.port_u16().unwrap()));
    assert_eq!((url.path(), url.query()), ("/", None));
    assert_eq!(parse_address(&address), Some((address, url)));
    Some(())
}

fn node(bytes: &[u8]) -> Option<()> {
    let node: Node = serde_json::from_slice(bytes).ok()?;
    let object: Value = serde_json::from_slice(bytes).ok()?;
    assert!(object["metadata"]["name"].as_str().is_none_or(|name| name == node.name));
    node.ip.address().map(drop)
}

/// NUL ends each word. A dry run is never combined with a mode that writes.
fn command_line(bytes: &[u8]) -> Option<()> {
    let words = bytes.split(|byte| *byte == 0).map(|word| OsString::from_vec(word.into()));
    let flags = Flags::parse(words).ok()?;
    assert!(!flags.dry_run || (flags.reclaim && !flags.check_peer_new && !flags.set_node_status));
    assert!(!flags.reclaim_interval.is_zero());
    Some(())
}
