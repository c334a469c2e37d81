//! The cluster of the model, and what can happen to its Nodes.
//!
//! Peer lists and the states of programs are numbered, so that a [`World`] is a few bytes, and what a
//! program does in given surroundings is worked out once.

mod describe;
mod steps;

use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use self::steps::{Step, Surroundings};
use super::program::Program;
use super::scenario::{Code, NODES, PEERS, Partitions, Scenario};
use super::upstream::Run;
use crate::peer_list::{Entry, PeerList};
use crate::protocol::{Pass, Request};

const DOWN: u32 = 0;

/// Sets of peers and of Nodes are bit masks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct World {
    programs: [u32; NODES],
    list: u16,
    nodes: u8,
    /// The peers whose routers run.
    live: u8,
    /// For each Node, the peers that its present router has taken over.
    taken: [u8; NODES],
    /// The peers that any router has taken over.
    ever_taken: u8,
    /// The Nodes whose programs have read the present version of the ConfigMap and may yet write on
    /// top of it.
    current: u8,
    /// The Nodes that have been given their second peer.
    renamed: u8,
    /// The Node whose router is cut off from the others, if any.
    cut_off: u8,
    changes: u8,
    late_node: bool,
}

impl Hash for World {
    // One write is much quicker than a derived hash in a build without optimization.
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        let ([a, b, c], [x, y, z]) = (self.programs, self.taken);
        let rest = u64::from_le_bytes([
            self.nodes,
            self.live,
            x,
            y,
            z,
            self.ever_taken,
            self.current,
            self.changes << 4 | self.cut_off,
        ]);
        let programs = a as u64 ^ (b as u64) << 16 ^ (c as u64) << 32 ^ (self.list as u64) << 48;
        state.write_u128((programs as u128) << 64 | rest as u128);
    }
}

/// What one step of a program does to the world.
#[derive(Clone, Copy)]
pub(super) enum Effect {
    None,
    Read,
    Write(u16),
    TakeOver(usize),
}

#[derive(Clone, Copy)]
pub(super) enum Move {
    /// A step of a Node's program. It is an ordinary one if nothing is remarked.
    Step {
        node: usize,
        effect: Effect,
        remark: &'static str,
    },
    Event {
        node: usize,
        what: &'static str,
    },
    ForeignWrite,
}

struct Numbered<T> {
    numbers: HashMap<Rc<T>, u32>,
    values: Vec<Rc<T>>,
}

impl<T: Eq + Hash> Numbered<T> {
    fn new() -> Self {
        Self { numbers: HashMap::new(), values: Vec::new() }
    }

    fn number(&mut self, value: T) -> u32 {
        *self.numbers.entry(Rc::new(value)).or_insert_with_key(|value| {
            self.values.push(Rc::clone(value));
            self.values.len() as u32 - 1
        })
    }
}

pub(super) struct Model {
    scenario: Scenario,
    programs: Numbered<Program>,
    lists: Numbered<PeerList>,
    /// For each peer, our program and upstream's as they start.
    starts: Vec<[u32; 2]>,
    steps: foldhash::HashMap<Surroundings, Rc<[Step]>>,
}

fn entry(peer: &str) -> Entry {
    Entry::new(peer, &peer[..1])
}

fn index(peer: &str) -> usize {
    PEERS.iter().position(|name| *name == peer).unwrap()
}

fn peer_on(node: usize, live: u8) -> usize {
    if live & 1 << (node + NODES) == 0 { node } else { node + NODES }
}

impl World {
    fn is_running(&self, node: usize) -> bool {
        self.programs[node] != DOWN
    }

    pub(super) fn has_takeover(&self) -> bool {
        self.ever_taken != 0
    }

    pub(super) fn has_double_takeover(&self) -> bool {
        let [a, b, c] = self.taken;
        a & b | a & c | b & c != 0
    }

    pub(super) fn is_live(&self, peer: usize) -> bool {
        self.live & 1 << peer != 0
    }

    fn with_program(mut self, node: usize, program: u32) -> Self {
        self.programs[node] = program;
        self.current &= !(1 << node);
        self
    }

    fn without_router(mut self, node: usize) -> Self {
        self.live &= !(1 << node | 1 << (node + NODES));
        self.taken[node] = 0;
        self.cut_off &= !(1 << node);
        self.with_program(node, DOWN)
    }
}

impl Model {
    pub(super) fn new(scenario: Scenario) -> (Self, World) {
        let mut programs = Numbered::new();
        assert_eq!(programs.number(Program::Down), DOWN);
        let start = |peer| {
            [Program::Ours(Pass::new(entry(peer), true)), Program::Upstream(Run::new(entry(peer)))]
        };
        let starts =
            PEERS.iter().map(|peer| start(peer).map(|program| programs.number(program))).collect();
        let mut model =
            Self { scenario, programs, lists: Numbered::new(), starts, steps: Default::default() };

        let present = (0..NODES - usize::from(scenario.late_node))
            .filter(|&node| scenario.code[node] != Code::Absent);
        let listed = present.clone().map(|node| PEERS[node]).chain(scenario.dead.iter().copied());
        let claims = scenario
            .claims
            .iter()
            .map(|&(peer, holder)| (peer.to_owned(), holder.to_owned()))
            .collect();
        let mut world = World {
            programs: [DOWN; NODES],
            list: model.list(PeerList {
                entries: listed.map(entry).collect(),
                claims,
                room: scenario.room,
            }),
            nodes: 0,
            live: 0,
            taken: [0; NODES],
            ever_taken: 0,
            current: 0,
            renamed: 0,
            cut_off: u8::from(scenario.partitions == Partitions::Lasting) << (NODES - 1),
            changes: scenario.changes,
            late_node: scenario.late_node,
        };
        for node in present {
            world = model.boot(world, node, node);
        }
        (model, world)
    }

    fn list(&mut self, list: PeerList) -> u16 {
        self.lists.number(list).try_into().unwrap()
    }

    fn start(&self, peer: usize, code: Code) -> u32 {
        self.starts[peer][usize::from(code == Code::Upstream)]
    }

    fn boot(&self, mut world: World, node: usize, peer: usize) -> World {
        world.nodes |= 1 << node;
        world.live |= 1 << peer;
        world.with_program(node, self.start(peer, self.scenario.code[node]))
    }

    /// Whether no dead peer is listed and no claim is left.
    pub(super) fn is_clean(&self, world: &World) -> bool {
        let list = &self.lists.values[usize::from(world.list)];
        list.claims.is_empty() && list.entries.iter().all(|entry| world.is_live(index(&entry.peer)))
    }

    /// Whether a partition that is going to end excuses work that stays undone.
    pub(super) fn may_wait(&self, world: &World) -> bool {
        world.cut_off != 0 && self.scenario.partitions != Partitions::Lasting
    }

    /// Whether `node` is cut off from a router that has been in the mesh from the start.
    pub(super) fn is_outside_the_mesh(&self, world: &World, node: usize) -> bool {
        let founders = (1 << (NODES - usize::from(self.scenario.late_node))) - 1;
        world.cut_off == 1 << node && world.live & world.nodes & founders & !world.cut_off != 0
    }

    /// Whether going from `before` to `after` unlisted a peer that nobody has taken over, and so
    /// lost its addresses.
    pub(super) fn leaks(&self, before: &World, after: &World) -> bool {
        let [old, new] = [before, after].map(|world| &self.lists.values[usize::from(world.list)]);
        before.list != after.list
            && old.entries.iter().any(|entry| {
                !new.lists(&entry.peer) && after.ever_taken & 1 << index(&entry.peer) == 0
            })
    }

    pub(super) fn moves(&mut self, world: &World, moves: &mut Vec<(Move, World)>) {
        for node in 0..NODES {
            if world.is_running(node) {
                self.program_moves(world, node, moves);
            }
            self.node_moves(world, node, moves);
        }
        if world.current != 0 {
            moves.push((Move::ForeignWrite, World { current: 0, ..*world }));
        }
    }

    fn may_be_cut_off(&self, world: &World, node: usize) -> bool {
        let Program::Ours(pass) = &*self.programs.values[world.programs[node] as usize] else {
            return false;
        };
        world.cut_off == 0
            && match self.scenario.partitions {
                Partitions::Never | Partitions::Lasting => false,
                Partitions::Temporary => !matches!(pass.request(), Request::TakeOver(_)),
                Partitions::AtAnyStep => true,
            }
    }

    fn node_moves(&self, world: &World, node: usize, moves: &mut Vec<(Move, World)>) {
        let scenario = &self.scenario;
        let mut event = |what, next| moves.push((Move::Event { node, what }, next));
        if world.late_node && node == NODES - 1 {
            return event("joins", self.boot(World { late_node: false, ..*world }, node, node));
        }
        let exists = world.nodes & 1 << node != 0;
        let peer = peer_on(node, world.live);
        if world.is_running(node) {
            let restarted = |code| world.with_program(node, self.start(peer, code));
            if !scenario.pods_restart {
                // The first pod stays up, so that somebody is left to do the work.
                if node != 0 {
                    event("crashes", world.with_program(node, DOWN));
                }
            } else if scenario.rolling_update && node == 1 {
                event("restarts with our program", restarted(Code::Ours));
                // Upstream's program takes no care in a partition.
                if world.cut_off != 1 << node {
                    event("restarts with upstream's program", restarted(Code::Upstream));
                }
            } else {
                event("crashes and restarts", restarted(scenario.code[node]));
            }
        }
        if self.may_be_cut_off(world, node) {
            event("is cut off", World { cut_off: 1 << node, ..*world });
        }
        if world.cut_off == 1 << node && self.may_wait(world) {
            event("rejoins the mesh", World { cut_off: 0, ..*world });
        }
        if !exists && world.is_live(peer) {
            event("stops at last", world.without_router(node));
        }
        if !exists && scenario.routers_come_back && scenario.code[node] != Code::Absent {
            event("comes back", self.boot(*world, node, node));
        }
        if world.changes == 0 || scenario.code[node] == Code::Absent {
            return;
        }
        let changed = World { changes: world.changes - 1, ..*world };
        let is_ours =
            |other: usize| world.nodes & 1 << other != 0 && scenario.code[other] == Code::Ours;
        if exists && (0..NODES).any(|other| other != node && is_ours(other)) {
            let deleted = World { nodes: world.nodes & !(1 << node), ..changed };
            event("is deleted", deleted.without_router(node));
            if scenario.routers_outlive_nodes {
                event("is deleted, but its router lives on", deleted);
            }
        }
        if world.renamed & 1 << node == 0 && (exists || scenario.names_reused) {
            let renamed =
                World { renamed: world.renamed | 1 << node, ..changed.without_router(node) };
            event("comes up with a new peer name", self.boot(renamed, node, node + NODES));
        }
    }
}
