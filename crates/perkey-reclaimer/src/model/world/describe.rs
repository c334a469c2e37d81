//! A move in words, for the trace of a counterexample.

use super::{Effect, Model, Move, World, peer_on};
use crate::model::scenario::PEERS;
use crate::protocol::Request;

impl Model {
    pub(in crate::model) fn describe(&self, world: &World, action: Move) -> String {
        let (node, effect, remark) = match action {
            Move::Step { node, effect, remark } => (node, effect, remark),
            Move::Event { node, what } => return format!("{} {what}", &PEERS[node][..1]),
            Move::ForeignWrite => return "somebody else writes to the ConfigMap".to_owned(),
        };
        let what = match (effect, self.programs.values[world.programs[node] as usize].request()) {
            (Effect::TakeOver(peer), _) => format!("takes over {}", PEERS[peer]),
            (Effect::Write(next), _) => {
                let [old, new] =
                    [world.list, next].map(|list| &self.lists.values[usize::from(list)]);
                let unlisted = PEERS.iter().find(|peer| old.lists(peer) && !new.lists(peer));
                let claimed = PEERS
                    .iter()
                    .find(|peer| new.holder(peer).is_some_and(|h| old.holder(peer) != Some(h)));
                match (unlisted, claimed) {
                    (Some(peer), _) => format!("unlists {peer}"),
                    (_, Some(peer)) => format!("claims {peer}"),
                    _ => format!("writes the claims {:?}", new.claims),
                }
            }
            (_, Some(Request::Read)) => "reads the ConfigMap".to_owned(),
            (_, Some(Request::Write(_))) => "fails to write".to_owned(),
            (_, Some(Request::FindMissing(_))) => "reads the Nodes".to_owned(),
            _ => "calls its router".to_owned(),
        };
        let comma = if remark.is_empty() { "" } else { ", " };
        format!("{} {what}{comma}{remark}", PEERS[peer_on(node, world.live)])
    }
}
