//! What to do about each peer, given one look at the peer list, the Nodes and the router.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use crate::peer_list::{Entry, PeerList, is_claimable};

pub(crate) type Names = BTreeSet<String>;

/// The most claims taken in one write. It bounds the time from the re-check to the last takeover.
const MAX_BATCH: usize = 256;

/// What the local router knows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct RouterView {
    pub(crate) name: String,
    /// The names and nicknames of the peers that it reaches, since the router accepts either in a takeover.
    pub(crate) reached: Names,
    /// The peers that own addresses, with their nicknames. Absent until there is a ring.
    pub(crate) owners: Option<BTreeMap<String, String>>,
}

/// Why this peer may claim nothing at all.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Obstacle {
    /// A router with no ring answers a takeover with success and takes nothing.
    NoRing,
    /// The others count this peer as dead, so they would take its claims.
    NoNode,
    /// The others respect no claim of an unlisted peer.
    Unlisted,
    /// The claims would be in one peer's name and the takeovers in another's.
    OtherRouter(String),
    /// The router is no part of the mesh, which would never learn of its takeover. Nor does it show
    /// that a peer is dead if this router cannot reach it.
    CutOff {
        reached: usize,
        nodes: usize,
        /// The other Nodes and their peers.
        unreached: Names,
    },
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoRing => f.write_str("the router has no ring yet"),
            Self::NoNode => f.write_str("the Node that -node-name names does not exist"),
            Self::Unlisted => f.write_str(
                "this peer was unlisted after its Node was deleted, so its addresses may have a \
                 new owner; restart this pod, which then starts from an empty database",
            ),
            Self::OtherRouter(name) => {
                write!(f, "the router is {name}, which is not what -peer-name says")
            }
            Self::CutOff { reached, nodes, .. } => write!(
                f,
                "the router reaches only {reached} of the {nodes} listed Nodes, counting its own; \
                 mend its connections, or delete the Nodes that are gone"
            ),
        }
    }
}

/// What becomes of a dead peer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Verdict {
    /// Nobody holds it, or nobody who can still act.
    Claim,
    /// The claim is mine.
    TakeOver,
    /// The router still reaches it, so it is not dead yet.
    Reached,
    /// Its holder is alive.
    Held(String),
    /// Its holder counts as dead, but the router still reaches that holder.
    HolderReached(String),
    /// Its name cannot be claimed safely.
    BadName,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Claim => f.write_str("claim, take over and unlist"),
            Self::TakeOver => f.write_str("take over and unlist"),
            Self::Reached => f.write_str("wait: the router still reaches it"),
            Self::Held(holder) => write!(f, "leave to {holder}, which holds the claim"),
            Self::HolderReached(holder) => {
                write!(f, "wait: the router still reaches {holder}, which holds the claim")
            }
            Self::BadName => f.write_str("leave: not a peer name; remove the entry by hand"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    /// If there is one, nothing below is acted on.
    pub(crate) obstacle: Option<Obstacle>,
    pub(crate) dead: BTreeMap<String, Verdict>,
    /// The peers whose claims protect nothing: the peer is unlisted, or the holder can no longer
    /// act.
    pub(crate) stale_claims: Names,
}

/// The peers, other than `me`, whose Node is `missing` or has been taken by `me`. The Nodes must
/// have been read after the peer list, or a peer that has just joined would look dead.
fn dead_peers<'a>(me: &Entry, list: &'a PeerList, missing: &Names) -> BTreeSet<&'a str> {
    let is_dead = |entry: &Entry| {
        entry.peer != me.peer && (entry.node == me.node || missing.contains(&entry.node))
    };
    let mut dead: BTreeSet<_> =
        list.entries.iter().filter(|e| is_dead(e)).map(|e| e.peer.as_str()).collect();
    // A peer that is listed twice lives if either entry does.
    for entry in list.entries.iter().filter(|entry| !is_dead(entry)) {
        dead.remove(entry.peer.as_str());
    }
    dead
}

/// The peers that I hold and whose Node has come back with another peer, which `runs`.
///
/// That other peer counts them as dead but must respect my claim, so unless I go on, nobody ever
/// can.
fn replaced_peers<'a>(
    me: &Entry,
    list: &'a PeerList,
    runs: impl Fn(&str) -> bool,
) -> impl Iterator<Item = &'a str> {
    let has_successor = move |entry: &Entry| {
        list.entries
            .iter()
            .any(|other| other.node == entry.node && other.peer != entry.peer && runs(&other.peer))
    };
    let mine = list.claims.iter().filter(|&(peer, holder)| *holder == me.peer && *peer != me.peer);
    mine.map(|(peer, _)| peer.as_str()).filter(move |&peer| {
        list.lists(peer)
            && list.entries.iter().filter(|entry| entry.peer == peer).all(&has_successor)
    })
}

/// The obstacle, unless the router reaches more than half of the listed Nodes that exist. At most
/// one side of a partition does.
///
/// Nodes are counted rather than peers, so that a Node's former peers do not count.
pub(crate) fn cut_off(
    me: &Entry,
    entries: &[Entry],
    missing: &Names,
    router: &RouterView,
) -> Option<Obstacle> {
    let existing = || entries.iter().filter(|entry| !missing.contains(&entry.node));
    let is_reached = |entry: &&Entry| {
        entry.node == me.node
            || router.reached.contains(&entry.peer)
            || router.reached.contains(&entry.node)
    };
    let nodes: BTreeSet<_> = existing().map(|entry| &entry.node).collect();
    let reached: BTreeSet<_> = existing().filter(is_reached).map(|entry| &entry.node).collect();
    (2 * reached.len() <= nodes.len()).then(|| Obstacle::CutOff {
        reached: reached.len(),
        nodes: nodes.len(),
        unreached: existing()
            .filter(|entry| !reached.contains(&entry.node))
            .flat_map(|entry| [entry.peer.clone(), entry.node.clone()])
            .collect(),
    })
}

impl Plan {
    /// Whether the router's view could make a difference.
    pub(crate) fn needs_router(me: &Entry, list: &PeerList, missing: &Names) -> bool {
        !dead_peers(me, list, missing).is_empty()
            || replaced_peers(me, list, |_| true).next().is_some()
    }

    /// `router` may be absent unless [`Self::needs_router`].
    pub(crate) fn new(
        me: &Entry,
        list: &PeerList,
        missing: &Names,
        router: Option<&RouterView>,
    ) -> Self {
        let dead = dead_peers(me, list, missing);
        let reached = |peer: &str| router.is_none_or(|router| router.reached.contains(peer));
        let can_act =
            |holder: &str| list.lists(holder) && (!dead.contains(holder) || reached(holder));

        let verdict = |peer: &str| match list.holder(peer) {
            _ if !is_claimable(peer) => Verdict::BadName,
            _ if reached(peer) => Verdict::Reached,
            Some(holder) if holder == me.peer => Verdict::TakeOver,
            Some(holder) if can_act(holder) && dead.contains(holder) => {
                Verdict::HolderReached(holder.to_owned())
            }
            Some(holder) if can_act(holder) => Verdict::Held(holder.to_owned()),
            _ => Verdict::Claim,
        };
        let obstacle = match router {
            _ if !list.lists(&me.peer) => Some(Obstacle::Unlisted),
            Some(router) if router.owners.is_none() => Some(Obstacle::NoRing),
            Some(router) if router.name != me.peer => {
                Some(Obstacle::OtherRouter(router.name.clone()))
            }
            _ if missing.contains(&me.node) => Some(Obstacle::NoNode),
            Some(router) => cut_off(me, &list.entries, missing, router),
            None => None,
        };
        // My own claim on a peer that has come back is not stale_claims: I may have taken it over before a
        // crash.
        let stale_claims =
            list.claims.iter().filter(|(peer, holder)| !list.lists(peer) || !can_act(holder));
        let replaced = replaced_peers(me, list, reached);
        Self {
            obstacle,
            dead: dead
                .iter()
                .copied()
                .chain(replaced)
                .map(|peer| (peer.to_owned(), verdict(peer)))
                .collect(),
            stale_claims: stale_claims.map(|(peer, _)| peer.clone()).collect(),
        }
    }

    pub(crate) fn peers(&self, verdict: &Verdict) -> impl Iterator<Item = &String> {
        self.dead.iter().filter(move |(_, found)| *found == verdict).map(|(peer, _)| peer)
    }

    /// The peers to claim in the next write. If the annotations are full it is still one, so that
    /// the API server's refusal reaches the log.
    pub(super) fn batch(&self, room: usize) -> Names {
        self.peers(&Verdict::Claim).take(room.clamp(1, MAX_BATCH)).cloned().collect()
    }

    /// Whether only a change in the router stands in the way of some work.
    pub(crate) fn waits_for_router(&self) -> bool {
        match &self.obstacle {
            Some(obstacle) => matches!(obstacle, Obstacle::NoRing | Obstacle::CutOff { .. }),
            None => self.awaited().next().is_some(),
        }
    }

    /// Whether `router` shows a change that the plan waits for.
    pub(crate) fn is_unblocked_by(&self, router: &RouterView) -> bool {
        match &self.obstacle {
            Some(Obstacle::CutOff { unreached, .. }) => !unreached.is_disjoint(&router.reached),
            Some(_) => router.owners.is_some(),
            None => self.awaited().any(|peer| !router.reached.contains(peer)),
        }
    }

    fn awaited(&self) -> impl Iterator<Item = &String> {
        self.dead.iter().filter_map(|(peer, verdict)| match verdict {
            Verdict::Reached => Some(peer),
            Verdict::HolderReached(holder) => Some(holder),
            _ => None,
        })
    }
}
