//! The peer list and the claims, and how Weave Net keeps them in a ConfigMap's annotations.
//!
//! The format is shared with upstream's pods, so nothing may be added to it: they respect a claim
//! only while its value is exactly the name of a listed peer.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

pub(crate) type Annotations = BTreeMap<String, String>;

pub(crate) const PREFIX: &str = "kube-peers.weave.works/";
pub(crate) const LIST_KEY: &str = "kube-peers.weave.works/peers";

/// The API server's limit on an object's annotations, keys and values together.
const MAX_ANNOTATION_BYTES: usize = 256 * 1024;
/// The API server's limit on the part of a key after its prefix.
const MAX_NAME_BYTES: usize = 63;

/// A router and the Node that it runs on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub(crate) struct Entry {
    #[serde(rename = "PeerName")]
    pub(crate) peer: String,
    #[serde(rename = "NodeName")]
    pub(crate) node: String,
}

impl Entry {
    pub(crate) fn new(peer: impl Into<String>, node: impl Into<String>) -> Self {
        Self { peer: peer.into(), node: node.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PeerList {
    /// In order of registration.
    pub(crate) entries: Vec<Entry>,
    /// The holder of each claimed peer.
    pub(crate) claims: BTreeMap<String, String>,
    /// How many more claims were sure to fit in the annotations when they were read.
    pub(crate) room: usize,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "the annotation {LIST_KEY} is not a peer list ({0}); it is left as it is until someone mends it"
)]
pub(crate) struct BadList(String);

impl PeerList {
    pub(crate) fn decode(annotations: &Annotations) -> Result<Self, BadList> {
        let entries = annotations.get(LIST_KEY).map_or(Ok(Vec::new()), |text| decode_list(text))?;
        let used: usize = annotations.iter().map(|(key, value)| key.len() + value.len()).sum();
        let room = MAX_ANNOTATION_BYTES.saturating_sub(used) / (PREFIX.len() + 2 * MAX_NAME_BYTES);
        let mut list = Self { entries, claims: BTreeMap::new(), room };
        for (key, holder) in annotations {
            let Some(name) = key.strip_prefix(PREFIX) else { continue };
            let peer = name.replace('_', ":");
            // Any other key under the prefix may be somebody's note.
            if is_router_name(&peer) || (is_word(&peer) && list.lists(&peer)) {
                list.claims.insert(peer, holder.clone());
            }
        }
        Ok(list)
    }

    /// Changes the annotations that `before` was read from so that they hold `self`, and touches no
    /// others.
    pub(crate) fn encode(&self, before: &Self, annotations: &mut Annotations) {
        if self.entries != before.entries {
            #[derive(Serialize)]
            struct List<'a> {
                #[serde(rename = "Peers")]
                peers: &'a [Entry],
            }
            let list = serde_json::to_string(&List { peers: &self.entries })
                .expect("strings always serialize");
            annotations.insert(LIST_KEY.to_owned(), list);
        }
        for peer in before.claims.keys() {
            annotations.remove(&claim_key(peer));
        }
        annotations
            .extend(self.claims.iter().map(|(peer, holder)| (claim_key(peer), holder.clone())));
    }

    pub(crate) fn lists(&self, peer: &str) -> bool {
        self.entries.iter().any(|entry| entry.peer == peer)
    }

    pub(crate) fn holder(&self, peer: &str) -> Option<&str> {
        self.claims.get(peer).map(String::as_str)
    }

    /// Lists `me` under its present node name, and says whether that changed anything.
    pub(crate) fn register(&mut self, me: &Entry) -> bool {
        if !self.lists(&me.peer) {
            // A claim left over from this peer's earlier life would count again.
            self.claims.remove(&me.peer);
            self.entries.push(me.clone());
            return true;
        }
        let mut changed = false;
        for entry in
            self.entries.iter_mut().filter(|entry| entry.peer == me.peer && entry.node != me.node)
        {
            entry.node.clone_from(&me.node);
            changed = true;
        }
        changed
    }

    /// Unlists `peer` and drops the claim on it. The claim must never go first.
    pub(crate) fn remove(&mut self, peer: &str) {
        self.entries.retain(|entry| entry.peer != peer);
        self.claims.remove(peer);
    }
}

/// Whether `peer` has a claim key of its own, and is no second spelling of another router's name.
///
/// Upstream validates no name, so the list may hold anything. The router reads `2::1` as
/// `02:00:00:00:00:01`, the API server refuses the key of `::1`, and the key of `peers` is the list
/// itself.
pub(crate) fn is_claimable(peer: &str) -> bool {
    is_router_name(peer) || is_word(peer)
}

fn is_router_name(name: &str) -> bool {
    let is_pair = |pair: &str| {
        pair.len() == 2 && pair.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    };
    name.len() == 17 && name.split(':').all(is_pair)
}

/// A name such as `unknown`, which is what a call without `-peer-name` registers.
fn is_word(name: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
    name.len() <= MAX_NAME_BYTES
        && name != "peers"
        && name.starts_with(is_alphanumeric)
        && name.ends_with(is_alphanumeric)
        && name.chars().all(|c| is_alphanumeric(c) || matches!(c, '-' | '.'))
}

/// In a claimable name, the colon is the only character that a key may not hold.
fn claim_key(peer: &str) -> String {
    format!("{PREFIX}{}", peer.replace(':', "_"))
}

/// Reads the list as Go does: field names match in any case, and `null` is the empty value of any
/// type.
fn decode_list(text: &str) -> Result<Vec<Entry>, BadList> {
    let list: Value = serde_json::from_str(text).map_err(|error| BadList(error.to_string()))?;
    let text_field = |entry, name| match field(entry, name)? {
        Value::Null => Ok(""),
        Value::String(text) => Ok(text.as_str()),
        _ => Err(BadList(format!("a {name} is not a string"))),
    };
    match field(&list, "Peers")? {
        Value::Null => Ok(Vec::new()),
        Value::Array(entries) => entries
            .iter()
            .map(|entry| {
                Ok(Entry::new(text_field(entry, "PeerName")?, text_field(entry, "NodeName")?))
            })
            .collect(),
        _ => Err(BadList("Peers is not an array".to_owned())),
    }
}

fn field<'a>(object: &'a Value, name: &str) -> Result<&'a Value, BadList> {
    let fields = match object {
        Value::Null => return Ok(object),
        Value::Object(fields) => fields,
        _ => return Err(BadList(format!("expected an object with the field {name}"))),
    };
    let mut matches = fields.iter().filter(|(key, _)| key.eq_ignore_ascii_case(name));
    match (matches.next(), matches.next()) {
        (None, _) => Ok(&Value::Null),
        (Some((_, value)), None) => Ok(value),
        _ => Err(BadList(format!("the field {name} is there in two spellings"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: &str = "02:00:00:00:00:0a";
    const B: &str = "02:00:00:00:00:0b";

    fn annotations(pairs: &[(&str, &str)]) -> Annotations {
        pairs.iter().map(|&(key, value)| (key.to_owned(), value.to_owned())).collect()
    }

    fn list(text: &str) -> Result<Vec<Entry>, BadList> {
        PeerList::decode(&annotations(&[(LIST_KEY, text)])).map(|list| list.entries)
    }

    #[test]
    fn every_spelling_of_an_empty_list_is_read() {
        assert_eq!(PeerList::decode(&Annotations::new()).unwrap().entries, []);
        for text in ["null", "{}", r#"{"Peers":null}"#, r#"{"Peers":[]}"#] {
            assert_eq!(list(text).unwrap(), [], "{text}");
        }
    }

    #[test]
    fn field_names_match_in_any_case_and_unknown_ones_pass() {
        let entries = list(
            r#"{"v":2,"peers":[{"PEERNAME":"p","nodename":"n","zone":"z"},{"PeerName":"q"},null]}"#,
        );
        assert_eq!(
            entries.unwrap(),
            [Entry::new("p", "n"), Entry::new("q", ""), Entry::new("", "")]
        );
    }

    #[test]
    fn damaged_list_is_an_error() {
        let two_spellings = r#"{"Peers":[],"peers":[]}"#;
        for text in
            ["", "{", "[]", "7", r#"{"Peers":{}}"#, r#"{"Peers":[{"PeerName":1}]}"#, two_spellings]
        {
            assert!(list(text).is_err(), "{text}");
        }
        assert!(list(&"[".repeat(MAX_ANNOTATION_BYTES)).is_err());
    }

    #[test]
    fn writes_what_upstream_writes() {
        let mut stored = Annotations::new();
        let before = PeerList::decode(&stored).unwrap();
        let mut after = before.clone();
        after.register(&Entry::new(A, "n1"));
        after.claims.insert(B.to_owned(), A.to_owned());
        after.encode(&before, &mut stored);
        let list = r#"{"Peers":[{"PeerName":"02:00:00:00:00:0a","NodeName":"n1"}]}"#;
        assert_eq!(
            stored,
            annotations(&[(LIST_KEY, list), ("kube-peers.weave.works/02_00_00_00_00_0b", A)])
        );
    }

    #[test]
    fn other_annotations_are_not_claims_and_survive() {
        let others = [
            ("example.com/owner", B),
            ("kube-peers.weave.works/note", B),
            (LIST_KEY, r#"{ "peers": [] }"#),
        ];
        let mut stored = annotations(&others);
        stored.insert(claim_key(B), A.to_owned());
        let before = PeerList::decode(&stored).unwrap();
        assert_eq!(before.claims.keys().collect::<Vec<_>>(), [B]);
        let mut after = before.clone();
        after.remove(B);
        after.encode(&before, &mut stored);
        assert_eq!(stored, annotations(&others));
    }

    #[test]
    fn registering_again_updates_the_node_name_in_place() {
        let entries = vec![Entry::new(A, "old"), Entry::new(B, "n2")];
        let mut list = PeerList { entries, claims: [(A.to_owned(), B.to_owned())].into(), room: 1 };
        assert!(list.register(&Entry::new(A, "new")));
        assert!(!list.register(&Entry::new(A, "new")));
        assert_eq!(list.entries, [Entry::new(A, "new"), Entry::new(B, "n2")]);
        assert_eq!(list.holder(A), Some(B), "a claim on a listed peer is its holder's to drop");
    }

    #[test]
    fn any_list_and_its_claims_come_back_as_they_were_written() {
        let names = [A, B, "unknown", "peers", "", "::1", "\"\\\n\0", "é\u{2028}", "</a>"];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut stored = annotations(&[("example.com/note", B)]);
            for _ in 0..3 {
                let before = PeerList::decode(&stored).unwrap();
                let mut after = before.clone();
                let [peer, node, gone] = [(); 3].map(|()| rng.choice(names).unwrap());
                after.remove(gone);
                after.register(&Entry::new(peer, node));
                if is_claimable(peer) && rng.bool() {
                    after.claims.insert(peer.to_owned(), node.to_owned());
                }
                after.encode(&before, &mut stored);
                let read = PeerList::decode(&stored).unwrap();
                assert_eq!((read.entries, read.claims), (after.entries, after.claims));
                assert_eq!(stored["example.com/note"], B);
            }
        }
    }

    #[test]
    fn only_names_with_one_spelling_and_a_key_of_their_own_are_claimable() {
        for name in [A, "unknown", "node-1.example"] {
            assert!(is_claimable(name), "{name}");
        }
        let long = "a".repeat(64);
        for name in [
            "",
            ".",
            "..",
            "peers",
            "::1",
            "2::1",
            "02:00:00:00:00:0A",
            "02_00_00_00_00_0a",
            "a/b",
            &long,
        ] {
            assert!(!is_claimable(name), "{name}");
        }
    }
}
