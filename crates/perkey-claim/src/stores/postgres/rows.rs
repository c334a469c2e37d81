//! Reading the rows that the functions in `schema.sql` give.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::Deserialize;
use serde::de::IgnoredAny;
use tokio_postgres::SimpleQueryRow;

use crate::Holder;
use crate::protocol::entry::{Entry, Liveness, View, mode_of};
use crate::protocol::failure::Failure;
use crate::protocol::rules::Mode;
use crate::protocol::step::{Presence, Renewal, Reply};
use crate::values::format::{self, Unreadable};
use crate::values::key::Key;
use crate::values::records::Records;
use crate::values::timing::{DEFAULT_TTL, MAX_TTL};

/// The columns of `read_v1`, and the two that a listing adds.
#[derive(Clone, Copy)]
enum Column {
    Clock,
    Success,
    Runs,
    Id,
    Ttl,
    Arrival,
    Slots,
    Token,
    Beat,
    Revoked,
    Dismissed,
    Latest,
    Holder,
    Key,
    More,
}

impl From<Column> for usize {
    fn from(column: Column) -> Self {
        column as Self
    }
}

/// A row's values as text. A null, and a column that is not there, are `None`.
#[derive(Debug, Clone, Default)]
pub(super) struct Row(pub(super) Vec<Option<String>>);

impl From<SimpleQueryRow> for Row {
    fn from(row: SimpleQueryRow) -> Self {
        Self((0..row.len()).map(|index| Some(row.try_get(index).ok()??.to_owned())).collect())
    }
}

impl Row {
    pub(super) fn text(&self, column: impl Into<usize>) -> Option<&str> {
        self.0.get(column.into())?.as_deref()
    }

    pub(super) fn number<T: FromStr>(&self, column: impl Into<usize>) -> Option<T> {
        self.text(column)?.parse().ok()
    }

    pub(super) fn is_true(&self, column: impl Into<usize>) -> bool {
        self.text(column) == Some("t")
    }

    fn bytes(&self, column: Column) -> Option<Arc<[u8]>> {
        Some(hex::decode(self.text(column)?).ok()?.into())
    }

    fn ttl(&self) -> Option<Duration> {
        Some(Duration::from_micros(self.number(Column::Ttl)?).min(MAX_TTL))
    }

    fn holder(&self) -> Result<Holder, Unreadable> {
        #[derive(Deserialize)]
        struct Stored {
            #[serde(rename = "format")]
            _format: IgnoredAny,
            #[serde(flatten)]
            holder: Holder,
        }
        let stored = self.bytes(Column::Holder).unwrap_or_default();
        format::decode(&stored).map(|stored: Stored| stored.holder)
    }

    /// An entry whose holder cannot be read keeps its place.
    fn entry(&self, clock: u64) -> Option<Entry> {
        let is_plain = |id: &&str| id.len() <= 30 && id.bytes().all(|b| b.is_ascii_alphanumeric());
        let id = self.text(Column::Id).filter(is_plain)?;
        let slots = self.number(Column::Slots).filter(|slots| *slots > 0)?;
        let beat = self.number(Column::Beat)?;
        let age = Some(Duration::from_micros(clock.saturating_sub(beat)));
        let liveness = match self.text(Column::Ttl) {
            Some(_) => Liveness::Renewed { ttl: self.ttl()?, age },
            None => Liveness::Lasting,
        };
        let holder = self.holder().unwrap_or_else(|_| Holder::unknown());
        let mut entry = Entry {
            arrival: self.number(Column::Arrival)?,
            beat,
            revoked: self.is_true(Column::Revoked),
            dismissed: self.is_true(Column::Dismissed),
            latest: self.is_true(Column::Latest),
            ..Entry::new(id.into(), holder, mode_of(id, slots), liveness)
        };
        if self.text(Column::Token).is_some() {
            entry.grant(Some(self.number::<u128>(Column::Token)?.into()));
        }
        Some(entry)
    }
}

fn view(rows: &[Row]) -> Option<View> {
    let (head, rows) = rows.split_first()?;
    let clock: i64 = head.number(Column::Clock)?;
    let failover = head.text(Column::Id).map(|id| {
        let ttl = head.ttl().filter(|ttl| !ttl.is_zero()).unwrap_or(DEFAULT_TTL);
        Some(Entry::new(id.into(), Holder::unknown(), Mode::EXCLUSIVE, Liveness::Failover { ttl }))
    });
    let entries = rows.iter().map(|row| row.entry(clock.unsigned_abs()));
    Some(View {
        entries: failover.into_iter().chain(entries).collect::<Option<_>>()?,
        records: Records { success: head.bytes(Column::Success), runs: head.bytes(Column::Runs) },
        clock: Some(Timestamp::from_microsecond(clock).ok()?),
        ..View::default()
    })
}

/// Names the rows of a key, for errors.
pub(super) type Place<'a> = &'a (dyn Fn(&str) -> String + Sync);

fn foreign(place: String) -> Failure {
    Failure::damaged(place, "perkey did not write one of them; delete it")
}

pub(super) fn key_reply(key: &Key, rows: &[Row], place: Place<'_>) -> Result<Reply, Failure> {
    let (verdict, rows): (fn(View) -> Reply, _) = match rows.first().and_then(|it| it.text(0_usize))
    {
        Some("applied") => (Reply::Applied, &rows[1..]),
        Some(verdict) if verdict.starts_with("granted ") => (Reply::Applied, &rows[1..]),
        Some("conflict") => (Reply::Conflict, &rows[1..]),
        Some("missing") => (Reply::Missing, &rows[1..]),
        _ => (Reply::Applied, rows),
    };
    key_view(key, rows, place).map(verdict)
}

pub(super) fn key_view(key: &Key, rows: &[Row], place: Place<'_>) -> Result<View, Failure> {
    view(rows).ok_or_else(|| foreign(place(key.as_str())))
}

/// The key that `entry` has joined, if the verdict says that it was free.
pub(super) fn granted(entry: &Entry, verdict: &Row) -> Option<View> {
    let (token, now) = verdict.text(0_usize)?.strip_prefix("granted ")?.split_once(' ')?;
    let (arrival, beat): (u128, u64) = (token.parse().ok()?, now.parse().ok()?);
    let liveness = Liveness::Renewed { ttl: entry.ttl()?, age: Some(Duration::ZERO) };
    let mut entry = Entry { arrival, beat, liveness, ..entry.clone() };
    entry.grant(Some(arrival.into()));
    let clock = Some(Timestamp::from_microsecond(beat.try_into().ok()?).ok()?);
    Some(View { entries: vec![entry], clock, ..View::default() })
}

pub(super) fn renewed(entries: &[Renewal], rows: &[Row]) -> Reply {
    let revoked: HashMap<_, _> =
        rows.iter().map(|row| (row.text(0_usize), row.is_true(1_usize))).collect();
    let presence = |entry: &Renewal| match revoked.get(&Some(&*entry.id)) {
        Some(true) => Presence::Revoked,
        Some(false) => Presence::Present,
        None => Presence::Gone,
    };
    Reply::Renewed(entries.iter().map(|entry| (entry.id.clone(), presence(entry))).collect())
}

pub(super) fn page(rows: &[Row], place: Place<'_>) -> Reply {
    let part = |rows: &[Row]| {
        let name = rows[0].bytes(Column::Key).unwrap_or_default();
        let place = || place(&String::from_utf8_lossy(&name));
        for row in &rows[1..] {
            row.holder().map_err(|fault| Failure::damaged(place(), fault))?;
        }
        let key = str::from_utf8(&name).ok().and_then(|name| Key::new(name).ok());
        key.zip(view(rows)).ok_or_else(|| foreign(place()))
    };
    let keys = rows.chunk_by(|one, next| one.text(Column::Key) == next.text(Column::Key));
    let last = rows.last().filter(|last| last.is_true(Column::More));
    let next = last.and_then(|last| Some([&*last.bytes(Column::Key)?, &[0]].concat()));
    Reply::Page { parts: keys.map(part).collect(), next }
}
