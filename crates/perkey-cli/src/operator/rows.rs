//! What `ls` and `status` say of a key's holders, waiters, successes and runs.

use std::time::SystemTime;

use clap::builder::styling::Style;
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use perkey_claim::{Holder, KeyStatus, Run, RunStatus, Success, Token};

use super::table::{BAD, GOOD, PENDING, PLAIN};
use crate::text;

/// Shows times in the caller's time zone.
pub(super) struct LocalTime {
    now: Zoned,
}

impl LocalTime {
    pub(super) fn new() -> Self {
        // jiff reads the file that `TZ` names to its end. One that cannot be a zone means UTC, like an unknown name.
        let name = std::env::var("TZ").unwrap_or_default();
        let is_oversized = std::fs::metadata(name.strip_prefix(':').unwrap_or(&name))
            .is_ok_and(|file| !file.is_dir() && (!file.is_file() || file.len() > 1 << 20));
        let zone = if is_oversized { TimeZone::UTC } else { TimeZone::system() };
        Self { now: Timestamp::now().to_zoned(zone) }
    }

    /// With as much of the date as tells it from today.
    pub(super) fn show(&self, time: SystemTime) -> String {
        let time = Timestamp::try_from(time).unwrap_or_default();
        let time = time.to_zoned(self.now.time_zone().clone());
        let format = match time.date() {
            date if date == self.now.date() => "%H:%M:%S",
            date if date.year() == self.now.year() => "%b %d %H:%M",
            _ => "%Y-%m-%d",
        };
        time.strftime(format).to_string()
    }
}

/// One line of a listing.
pub(super) struct Item {
    pub(super) state: (String, Style),
    pub(super) since: SystemTime,
    pub(super) token: Option<Token>,
    pub(super) details: Vec<String>,
}

impl Item {
    fn new(state: &str, style: Style, since: SystemTime, holder: &Holder) -> Self {
        Self { state: (state.into(), style), since, token: holder.token(), details: who(holder) }
    }

    fn with(mut self, details: impl IntoIterator<Item = Option<String>>) -> Self {
        self.details.extend(details.into_iter().flatten());
        self
    }
}

/// Phrases that say who a holder is. Its command line is not among them: that may be secret, so it is never stored.
pub(super) fn who(holder: &Holder) -> Vec<String> {
    let place = match (holder.user(), holder.host()) {
        (Some(id), host) if id.parse::<u32>().is_ok() => format!("uid {id} on {host}"),
        (Some(user), host) => format!("{user}@{host}"),
        (None, host) => host.to_owned(),
    };
    let mut phrases = match holder.owner() {
        // The process that took a lasting claim is long gone.
        Some(owner) => vec![format!("owner {owner:?}"), place],
        None => vec![holder.program().to_owned(), place, format!("pid {}", holder.pid())],
    };
    phrases.extend(holder.note().map(|note| format!("note {note:?}")));
    phrases
}

/// The holders, then the waiters, then the successes.
pub(super) fn items(status: &KeyStatus, time: &LocalTime) -> Vec<Item> {
    let kind = |holder: &Holder| match status.slots() {
        _ if holder.is_shared() => Some("shared".to_owned()),
        slots => slots.filter(|slots| *slots > 1).map(|slots| format!("1 of {slots} slots")),
    };
    let held = |holder: &Holder| {
        let (state, style) = if holder.is_revoked() { ("revoked", BAD) } else { ("held", PLAIN) };
        let end = match (holder.until(), holder.expires_in()) {
            (Some(until), _) => Some(format!("until {}", time.show(until))),
            (_, Some(left)) => Some(format!("expires in {} if dead", text::span(left))),
            _ => holder.owner().map(|_| "until released".to_owned()),
        };
        Item::new(state, style, holder.since(), holder).with([kind(holder), end])
    };
    let waiting = |waiter: &Holder| {
        let marks = [(waiter.is_shared(), "shared"), (waiter.is_revoked(), "revoked")];
        Item::new("waiting", PENDING, waiter.since(), waiter)
            .with(marks.map(|(applies, mark)| applies.then(|| mark.to_owned())))
    };
    let done = |success: &Success| {
        let value = success.value().map(|value| format!("for {value:?}"));
        let period = success.period().map(|period| format!("until {}", time.show(period.end)));
        Item::new("done", GOOD, success.finished(), success.holder()).with([value, period])
    };
    let (holders, waiters) = (status.holders().iter(), status.waiters().iter());
    holders
        .map(held)
        .chain(waiters.map(waiting))
        .chain(status.successes().iter().map(done))
        .collect()
}

/// The last run, if it has failed.
pub(super) fn failure(status: &KeyStatus) -> Option<Item> {
    let has_failed =
        |run: &&Run| !matches!(run.status(), RunStatus::Running | RunStatus::Succeeded);
    let run = status.runs().first().filter(has_failed)?;
    let count = status.failures_in_a_row();
    Some(Item::new("failed", BAD, run.finished().unwrap_or(run.started()), run.holder()).with([
        run.value().map(|value| format!("for {value:?}")),
        (run.status() != RunStatus::Failed).then(|| run.status().to_string()),
        run.exit_code().map(|code| format!("exit {code}")),
        (count > 1).then(|| format!("{count} in a row")),
    ]))
}
