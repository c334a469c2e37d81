//! What a search starts from, and what may happen in it.

pub(super) const NODES: usize = 3;

/// A peer's name is its Node's and a number. Node `n` starts with peer `n`, and may be given peer
/// `n + NODES`.
pub(super) const PEERS: [&str; 8] = ["a1", "b1", "c1", "a2", "b2", "c2", "x1", "y1"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Code {
    Ours,
    Upstream,
    /// There is no such Node.
    Absent,
}

/// How one router at a time is cut off from the rest, while its pod still reaches the API server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Partitions {
    Never,
    /// A router of ours, any number of times, but not between a look and its takeovers. Each
    /// partition ends.
    Temporary,
    /// The same, at any step.
    AtAnyStep,
    /// The last Node's router, from the start and for good.
    Lasting,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Scenario {
    pub(super) code: [Code; NODES],
    /// How often a Node is deleted, or comes up with a new peer name. One pod of ours, if any, is
    /// always left.
    pub(super) changes: u8,
    /// Listed peers whose Nodes are gone from the start, and the claims that there are then.
    pub(super) dead: &'static [&'static str],
    pub(super) claims: &'static [(&'static str, &'static str)],
    pub(super) room: usize,
    /// The last Node is created, and registers, at some later time.
    pub(super) late_node: bool,
    /// The second Node's pod may restart with either program.
    pub(super) rolling_update: bool,
    pub(super) partitions: Partitions,
    /// A deleted Node may be created again, with a new peer.
    pub(super) names_reused: bool,

    pub(super) routers_outlive_nodes: bool,
    pub(super) routers_come_back: bool,
    pub(super) pods_restart: bool,
    pub(super) upstream_restarts: bool,
    pub(super) upstream_runs_again: bool,
    pub(super) upstream_rechecks: bool,
}

impl Scenario {
    /// Every assumption holds.
    pub(super) const ASSUMED: Self = Self {
        code: [Code::Ours; NODES],
        changes: 0,
        dead: &[],
        claims: &[],
        room: PEERS.len(),
        late_node: false,
        rolling_update: false,
        partitions: Partitions::Temporary,
        names_reused: true,
        routers_outlive_nodes: false,
        routers_come_back: false,
        pods_restart: true,
        upstream_restarts: true,
        upstream_runs_again: true,
        upstream_rechecks: true,
    };
}
