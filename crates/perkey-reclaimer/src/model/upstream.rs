//! What upstream's `kube-utils` does, as a state machine with the same requests and replies as
//! ours.

use super::scenario::Scenario;
use crate::ledger::{Entry, Ledger};
use crate::protocol::{Names, Reply, Request};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Run {
    me: Entry,
    step: Step,
    /// The dead peers that this pass has yet to deal with, the present one last.
    todo: Vec<String>,
    /// Passes since one won a claim. Counted only if the scenario lets a run give up.
    fruitless: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Step {
    ReadToRegister,
    Register(Ledger),
    ReadList,
    ListNodes(Ledger),
    ReadClaim,
    Claim(Ledger),
    Recheck,
    TakeOver,
    ReadToFinish,
    FreeItsClaims(Ledger),
    Unlist(Ledger),
    Release(Ledger),
    GaveUp,
}

impl Run {
    pub(super) fn new(me: Entry) -> Self {
        Self { me, step: Step::ReadToRegister, todo: Vec::new(), fruitless: 0 }
    }

    /// Absent once the run has given up.
    pub(super) fn request(&self) -> Option<Request<'_>> {
        use Step::*;
        Some(match &self.step {
            ReadToRegister | ReadList | ReadClaim | Recheck | ReadToFinish => Request::Read,
            Register(next) | Claim(next) | FreeItsClaims(next) | Unlist(next) | Release(next) => {
                Request::Write(next)
            }
            ListNodes(ledger) => Request::FindMissing(ledger),
            TakeOver => Request::TakeOver(self.todo.last().unwrap()),
            GaveUp => return None,
        })
    }

    /// The run after an error, which only the claiming write survives.
    pub(super) fn after_error(&self, scenario: &Scenario) -> Option<Self> {
        matches!(self.step, Step::Claim(_)).then(|| self.clone().next_peer(scenario))
    }

    /// Every run that `reply` can lead to: more than one where upstream shuffles the dead peers.
    pub(super) fn advance(&self, reply: Reply, scenario: &Scenario) -> Vec<Self> {
        use Step::*;
        let mut run = self.clone();
        let peer = self.todo.last().map_or("", String::as_str);
        run.step = match (&self.step, reply) {
            (ReadToRegister, Reply::Ledger(mut ledger)) if !ledger.lists(&self.me.peer) => {
                ledger.entries.push(self.me.clone());
                Register(ledger)
            }
            (ReadToRegister, _) | (Register(_), Reply::Written) => ReadList,
            (Register(_), _) => ReadToRegister,
            (ReadList, Reply::Ledger(ledger)) => {
                ListNodes(Ledger { claims: Default::default(), ..ledger })
            }
            (ListNodes(ledger), Reply::Missing(missing)) => {
                return self.start_pass(ledger, &missing);
            }
            (ReadClaim, Reply::Ledger(mut ledger)) => match ledger.holder(peer) {
                Some(holder) if holder == self.me.peer => run.won(scenario),
                Some(holder) if ledger.lists(holder) => return vec![run.next_peer(scenario)],
                _ => {
                    ledger.claims.insert(peer.to_owned(), self.me.peer.clone());
                    Claim(ledger)
                }
            },
            (Claim(_), Reply::Written) => run.won(scenario),
            (Claim(_), _) | (Release(_), Reply::Written) => return vec![run.next_peer(scenario)],
            (Recheck, Reply::Ledger(ledger)) if ledger.lists(peer) => TakeOver,
            (Recheck | TakeOver, _) | (_, Reply::Conflict) => ReadToFinish,
            (ReadToFinish, Reply::Ledger(mut ledger)) => {
                ledger.claims.retain(|_, holder| holder != peer);
                FreeItsClaims(ledger)
            }
            (FreeItsClaims(ledger), _) if ledger.lists(peer) => {
                let mut ledger = ledger.clone();
                ledger.entries.retain(|entry| entry.peer != peer);
                Unlist(ledger)
            }
            (FreeItsClaims(ledger) | Unlist(ledger), _) => {
                let mut ledger = ledger.clone();
                ledger.claims.remove(peer);
                Release(ledger)
            }
            (step, reply) => unreachable!("{reply:?} is no answer in {step:?}"),
        };
        vec![run]
    }

    fn start_pass(&self, ledger: &Ledger, missing: &Names) -> Vec<Self> {
        let is_dead = |e: &&Entry| {
            e.peer != self.me.peer && (e.node == self.me.node || missing.contains(&e.node))
        };
        let dead: Vec<_> =
            ledger.entries.iter().filter(is_dead).map(|entry| entry.peer.clone()).collect();
        if dead.is_empty() {
            return vec![Self { step: Step::ReadList, fruitless: 0, ..self.clone() }];
        }
        orders(&dead)
            .into_iter()
            .map(|todo| Self { step: Step::ReadClaim, todo, ..self.clone() })
            .collect()
    }

    fn won(&mut self, scenario: &Scenario) -> Step {
        self.fruitless = 0;
        if scenario.upstream_rechecks { Step::Recheck } else { Step::TakeOver }
    }

    fn next_peer(mut self, scenario: &Scenario) -> Self {
        self.todo.pop();
        if self.todo.is_empty() {
            self.fruitless += u8::from(!scenario.upstream_runs_again);
            self.step = if self.fruitless == 3 { Step::GaveUp } else { Step::ReadList };
        } else {
            self.step = Step::ReadClaim;
        }
        self
    }
}

fn orders(peers: &[String]) -> Vec<Vec<String>> {
    if peers.is_empty() {
        return vec![Vec::new()];
    }
    let ending_in = |last: usize| {
        let mut rest = peers.to_vec();
        let last = rest.remove(last);
        orders(&rest).into_iter().map(move |order| [order, vec![last.clone()]].concat())
    };
    (0..peers.len()).flat_map(ending_in).collect()
}
