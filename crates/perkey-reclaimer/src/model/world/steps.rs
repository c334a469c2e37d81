//! The steps that a Node's program can take: each answer that its next request can get.

use std::rc::Rc;

use super::{Effect, Model, Move, World, entry, index, peer_on};
use crate::model::program::Program;
use crate::model::scenario::{NODES, PEERS};
use crate::peer_list::PeerList;
use crate::protocol::{Names, Reply, Request, RouterView};

#[derive(Clone, Copy)]
pub(super) struct Step {
    program: u32,
    effect: Effect,
    remark: &'static str,
}

/// All that a program's next step can depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Surroundings {
    program: u32,
    list: u16,
    nodes: u8,
    live: u8,
    cut_off: u8,
    taken: u8,
    current: bool,
}

fn names(peers: u8) -> Names {
    (0..PEERS.len())
        .filter(|peer| peers & 1 << peer != 0)
        .map(|peer| PEERS[peer].to_owned())
        .collect()
}

impl Model {
    pub(super) fn program_moves(
        &mut self,
        world: &World,
        node: usize,
        moves: &mut Vec<(Move, World)>,
    ) {
        let surroundings = Surroundings {
            program: world.programs[node],
            list: world.list,
            nodes: world.nodes,
            live: world.live,
            cut_off: world.cut_off,
            taken: world.taken[node],
            current: world.current & 1 << node != 0,
        };
        let steps = self.steps.get(&surroundings).cloned().unwrap_or_else(|| {
            let steps: Rc<[Step]> = self.work_out_steps(node, surroundings).into();
            self.steps.insert(surroundings, Rc::clone(&steps));
            steps
        });
        for &Step { program, effect, remark } in steps.iter() {
            let mut next = *world;
            next.programs[node] = program;
            match effect {
                Effect::None => {}
                Effect::Read => next.current |= 1 << node,
                // A write that changes nothing leaves the version as it is.
                Effect::Write(list) if list == world.list => {}
                Effect::Write(list) => (next.list, next.current) = (list, 1 << node),
                Effect::TakeOver(peer) => {
                    next.taken[node] |= 1 << peer;
                    next.ever_taken |= 1 << peer;
                }
            }
            // What is about to be read again cannot matter, and forgetting it makes for far fewer
            // worlds.
            if matches!(
                self.programs.values[program as usize].request(),
                None | Some(Request::Read)
            ) {
                next.current &= !(1 << node);
            }
            moves.push((Move::Step { node, effect, remark }, next));
        }
    }

    fn work_out_steps(&mut self, node: usize, around: Surroundings) -> Vec<Step> {
        let program = Rc::clone(&self.programs.values[around.program as usize]);
        let Some(request) = program.request() else { return Vec::new() };
        let peer = peer_on(node, around.live);
        let scenario = self.scenario;
        let answers = self.answers(&request, matches!(*program, Program::Ours(_)), peer, around);

        let mut steps = Vec::new();
        let mut step = |next, effect, remark| {
            steps.push(Step { program: self.programs.number(next), effect, remark })
        };
        for (reply, effect, remark) in &answers {
            for next in program.advance(reply.clone(), entry(PEERS[peer]), &scenario) {
                step(next, *effect, remark);
            }
        }
        let (failed, [before, after]) = program.after_error(entry(PEERS[peer]), &scenario);
        step(failed.clone(), Effect::None, before);
        if let (_, effect @ (Effect::Write(_) | Effect::TakeOver(_)), _) = answers[0] {
            step(failed, effect, after);
        }
        steps
    }

    /// Every answer that `request` can get, the true one first.
    fn answers(
        &mut self,
        request: &Request<'_>,
        ours: bool,
        peer: usize,
        around: Surroundings,
    ) -> Vec<(Reply, Effect, &'static str)> {
        let plain = |reply, remark| (reply, Effect::None, remark);
        match *request {
            Request::Read => {
                vec![(
                    Reply::PeerList(PeerList::clone(&self.lists.values[usize::from(around.list)])),
                    Effect::Read,
                    "",
                )]
            }
            Request::Write(next) if around.current => {
                vec![(Reply::Written, Effect::Write(self.list(next.clone())), "")]
            }
            Request::Write(_) => vec![plain(Reply::Conflict, "")],
            Request::FindMissing(list) => {
                let exists = |name: &str| {
                    (0..NODES).any(|n| around.nodes & 1 << n != 0 && PEERS[n].starts_with(name))
                };
                let missing: Names =
                    list.entries.iter().map(|e| e.node.clone()).filter(|n| !exists(n)).collect();
                let mut answers = vec![plain(Reply::Missing(missing.clone()), "")];
                for overlooked in missing.iter().filter(|_| ours) {
                    let rest = missing.iter().filter(|node| *node != overlooked).cloned().collect();
                    answers.push(plain(Reply::Missing(rest), "has not yet seen a deletion"));
                }
                answers
            }
            Request::AskRouter => {
                let view = |reached, ring: bool| {
                    let owners = ring.then(|| {
                        names(!around.taken).into_iter().map(|peer| (peer, String::new())).collect()
                    });
                    Reply::Router(RouterView {
                        name: PEERS[peer].to_owned(),
                        reached: names(reached),
                        owners,
                    })
                };
                let cut_off = around.cut_off | around.cut_off << NODES;
                if cut_off & 1 << peer != 0 {
                    return vec![plain(view(1 << peer, true), "")];
                }
                vec![
                    plain(view(around.live & !cut_off, true), ""),
                    plain(view(u8::MAX, true), "still reaches the dead"),
                    plain(view(around.live, false), "has no ring"),
                ]
            }
            Request::TakeOver(name) => {
                let effect = Effect::TakeOver(index(name));
                let addresses = u64::from(around.taken & 1 << index(name) == 0);
                let mut answers = vec![(Reply::Taken { addresses }, effect, "")];
                if ours {
                    answers.push(plain(Reply::Taken { addresses: 0 }, "has lost its ring"));
                    answers.push(plain(Reply::Failed, "is refused by its router"));
                    answers.push((Reply::Failed, effect, "but the reply is lost"));
                }
                answers
            }
            Request::Stop(_) => unreachable!("a pass that stops is followed by the next"),
        }
    }
}
