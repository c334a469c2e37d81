//! What a waiting caller is told, and which failures it outlasts.

use super::{REST, Setback};
use crate::backend::Ask;
use crate::{Error, Holder, Waiting};

pub(crate) struct Wait<'a> {
    ask: &'a Ask,
    place: &'a str,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Arriving,
    Behind,
    Outage,
}

impl<'a> Wait<'a> {
    pub(crate) fn new(ask: &'a Ask, place: &'a str) -> Self {
        Self { ask, place, phase: Phase::Arriving }
    }

    /// The store has answered that others hold the key.
    pub(crate) fn behind(&mut self, holders: &[Holder]) {
        if std::mem::replace(&mut self.phase, Phase::Behind) != Phase::Behind {
            self.ask.tell(Waiting::Behind(holders));
        }
    }

    /// Returns when it is time to try again, or gives the error with which the request ends.
    pub(crate) async fn outlast(&mut self, setback: Setback) -> Result<(), Error> {
        let is_final = matches!(setback, Setback::Final(_));
        let error = setback.at(self.place);
        if is_final || self.phase == Phase::Arriving || self.ask.patience.has_ended() {
            return Err(error);
        }
        if std::mem::replace(&mut self.phase, Phase::Outage) != Phase::Outage {
            self.ask.tell(Waiting::Outage(&error));
        }
        tokio::time::sleep(REST).await;
        Ok(())
    }
}
