//! What the watch has shown of the Nodes. It may lag, so it can show that a peer is alive, but never
//! that one is dead.

use std::collections::BTreeMap;

use crate::kubernetes::{Change, Node, NodeIp};

#[derive(Debug)]
pub(super) struct Cluster {
    nodes: BTreeMap<String, NodeIp>,
    my_node: String,
    /// The UID that my Node had when it was first seen. Absent until then.
    my_uid: Option<String>,
    /// Whether it still had that UID when it was last seen.
    same_uid: bool,
}

impl Cluster {
    pub(super) fn new(my_node: String) -> Self {
        Self { nodes: BTreeMap::new(), my_node, my_uid: None, same_uid: false }
    }

    pub(super) fn has(&self, node: &str) -> bool {
        self.nodes.contains_key(node)
    }

    /// In the order of the Nodes' names.
    pub(super) fn ips(&self) -> impl Iterator<Item = NodeIp> {
        self.nodes.values().copied()
    }

    /// Whether my Node has existed ever since it was first seen, so that nobody can have taken this
    /// peer for dead. Absent if it has never been seen.
    pub(super) fn my_node_was_never_deleted(&self) -> Option<bool> {
        self.my_uid.is_some().then(|| self.same_uid && self.has(&self.my_node))
    }

    /// Returns the names of the Nodes that have gone.
    pub(super) fn apply(&mut self, change: Change) -> Vec<String> {
        match change {
            Change::Listed(nodes) => {
                let before = std::mem::take(&mut self.nodes);
                nodes.into_iter().for_each(|node| self.insert(node));
                before.into_keys().filter(|name| !self.has(name)).collect()
            }
            Change::Present(node) => {
                self.insert(node);
                Vec::new()
            }
            Change::Deleted(name) => {
                self.nodes.remove(&name);
                vec![name]
            }
        }
    }

    fn insert(&mut self, Node { name, uid, ip }: Node) {
        if name == self.my_node {
            self.same_uid = *self.my_uid.get_or_insert_with(|| uid.clone()) == uid;
        }
        self.nodes.insert(name, ip);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, uid: &str) -> Node {
        Node { name: name.to_owned(), uid: uid.to_owned(), ip: NodeIp::Unknown }
    }

    #[test]
    fn new_list_shows_what_the_watch_missed() {
        let mut cluster = Cluster::new("mine".to_owned());
        assert!(
            cluster.apply(Change::Listed(vec![node("mine", "1"), node("other", "2")])).is_empty()
        );
        assert_eq!(cluster.my_node_was_never_deleted(), Some(true));
        assert_eq!(cluster.apply(Change::Listed(vec![node("mine", "3")])), ["other"]);
        assert_eq!(cluster.my_node_was_never_deleted(), Some(false));
    }
}
