//! The text that is sent for each step. `schema.sql` has the functions that it calls.
//!
//! A write is one simple-query message, and so one transaction and one round trip that any pooler can route. Such a
//! message has no parameters, so keys and values travel as hex digits.

use std::fmt::Display;

use sha2::{Digest, Sha256};

use crate::Holder;
use crate::protocol::entry::Entry;
use crate::protocol::failure::Failure;
use crate::protocol::step::{Action, KeyStep, Mark, Renewal, Scope};
use crate::values::format;
use crate::values::key::Key;
use crate::values::records::Records;

const STRIPES: u8 = 64;
const MAX_RECORDS_BYTES: usize = 8 << 20;

/// Overrides the defaults of the role and the database, for this transaction alone.
///
/// Each statement must see what was committed while it waited for the stripe. The tables are tiny when they are
/// analyzed and then churn, so the planner is kept to the indexes, which forget dead rows as they go.
const READ: &str = "set transaction isolation level read committed;\
    set local search_path=pg_catalog,pg_temp;set local plan_cache_mode=force_generic_plan;\
    set local enable_seqscan=off;set local enable_bitmapscan=off;set local jit=off;set local lock_timeout=5000;";

/// A write must outlive a crash, and the warning that it did not reach a synchronous standby must arrive.
const WRITE: &str = "set local synchronous_commit=on;set local client_min_messages=warning;";

/// The schema that holds a store. Its name has only lower-case letters, digits and underscores.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Schema(String);

impl Display for Schema {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "\"{}\"", self.0)
    }
}

fn bytes(value: &[u8]) -> String {
    format!("E'\\\\x{}'", hex::encode(value))
}

fn text(value: &str) -> String {
    format!("E'{}'", value.replace('\\', "\\\\").replace('\'', "''"))
}

fn or_null(value: Option<impl ToString>) -> String {
    value.map_or("null".into(), |value| value.to_string())
}

fn array(kind: &str, items: impl IntoIterator<Item = String>) -> String {
    format!("array[{}]::{kind}[]", items.into_iter().collect::<Vec<_>>().join(","))
}

/// Numbers that came from the server fit. `u64::MAX` and the like mean "any".
fn bigint(number: impl TryInto<i64>) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}

/// The token has a column of its own.
fn holder(holder: &Holder) -> String {
    let mut holder = holder.clone();
    holder.set_token(None);
    bytes(format::encode(&holder).as_bytes())
}

fn records(records: &Records) -> String {
    array("bytea", [&records.success, &records.runs].map(|it| or_null(it.as_deref().map(bytes))))
}

/// The arguments that replace `seen` with `wanted`.
fn swap(key: &Key, seen: &Records, wanted: &Records) -> Result<String, Failure> {
    let size = [&wanted.success, &wanted.runs].into_iter().flatten().map(|it| it.len());
    if size.sum::<usize>() > MAX_RECORDS_BYTES {
        let place = format!("the records of {:?}", key.as_str());
        return Err(Failure::damaged(place, "they would be over 8 MiB; forget the key"));
    }
    Ok(format!("{},{}", records(seen), records(wanted)))
}

/// The statements of a step on one key.
pub(super) struct KeyQuery {
    /// Gives the verdict. Absent if the step only reads.
    write: Option<String>,
    /// Gives the rows of `read_v1`.
    read: String,
}

impl KeyQuery {
    pub(super) fn whole(&self) -> String {
        self.write_alone() + &self.read
    }

    pub(super) fn write_alone(&self) -> String {
        format!("{READ}{}", self.write.as_deref().unwrap_or_default())
    }

    pub(super) fn read_alone(&self) -> String {
        format!("{READ}{}", self.read)
    }
}

impl Schema {
    pub(super) fn new(name: &str) -> Option<Self> {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        let fits = (1..=63).contains(&name.len()) && name.chars().all(is_plain);
        (fits && !name.starts_with("pg_")).then(|| Self(name.into()))
    }

    pub(super) fn name(&self) -> &str {
        &self.0
    }

    /// Without `with_schema` it needs no right on the database.
    fn objects(&self, with_schema: bool) -> String {
        let lines = include_str!("schema.sql").split_inclusive('\n');
        let lines = lines.filter(|line| with_schema || !line.starts_with("create schema"));
        lines.collect::<String>().replace("@schema@", &self.to_string())
    }

    pub(super) fn script(&self) -> String {
        format!("begin;\n{}commit;\n", self.objects(true))
    }

    /// Of several that run this at once, all but one fail on a duplicate.
    pub(super) fn create(&self, with_schema: bool) -> String {
        format!("set local search_path=pg_catalog,pg_temp;{WRITE}\n{}", self.objects(with_schema))
    }

    /// Gives whether the server is a standby, whether the schema exists and whether its tables do.
    pub(super) fn probe(&self) -> String {
        format!(
            "{READ}select pg_is_in_recovery(), to_regnamespace('{self}') is not null, \
             to_regclass('{self}.stripes') is not null"
        )
    }

    /// The channel of a key's departures. With an entry's id after it, it is that entry's.
    pub(super) fn channel(&self, key: &Key) -> String {
        let digest = Sha256::new().chain_update(&self.0).chain_update("/");
        format!("perkey_{}_", hex::encode(&digest.chain_update(key.as_str()).finalize()[..12]))
    }

    pub(super) fn key_step(&self, step: &KeyStep) -> Result<KeyQuery, Failure> {
        let KeyStep { key, seen, records: with_records, action } = step;
        let stripe = Sha256::digest(key.as_str())[0] % STRIPES;
        let head = format!("{stripe},{}", bytes(key.as_str().as_bytes()));
        let arrival = |id: &str| seen.entry(id).map(|entry| bigint(entry.arrival));
        // Those who hold need not be told of all who wait.
        let up_to = match action {
            Action::Read(Scope::UpTo(arrival)) => bigint(*arrival),
            Action::Grant { entry } => arrival(&entry.id).unwrap_or(i64::MAX),
            Action::Read(Scope::Holders) | Action::UpdateHolder { .. } => 0,
            Action::Record { .. } | Action::Leave { .. } => 0,
            _ => i64::MAX,
        };
        let read = format!("select * from {self}.read_v1({head},{up_to},{with_records})");
        let (function, arguments) = match action {
            // Only tickets are asked for a sign of life.
            Action::Read(_) | Action::Mark { mark: Mark::Ping | Mark::Pong, .. } => {
                return Ok(KeyQuery { write: None, read });
            }
            Action::Join { entry, only_if_free, .. } => {
                let Entry { id, mode, latest, .. } = entry;
                let ttl = bigint(entry.ttl().unwrap_or_default().as_nanos().div_ceil(1000));
                let (id, slots, holder) = (text(id), mode.slots(), holder(&entry.holder));
                ("join", format!("{id},{slots},{ttl},{latest},{holder},{only_if_free}"))
            }
            Action::Grant { entry } => {
                ("grant", format!("{},{}", text(&entry.id), holder(&entry.holder)))
            }
            Action::Mark { ids, mark } => {
                let ids = array("text", ids.iter().map(|id| text(id)));
                ("mark", format!("{ids},{}", *mark == Mark::Dismiss))
            }
            Action::UpdateHolder { id, holder: new, lasting } => {
                let until = or_null(new.until.map(|until| until.as_microsecond()));
                ("restate", format!("{},{},{lasting},{until}", text(id), holder(new)))
            }
            Action::Remove(entries) => {
                let ids = array("text", entries.iter().map(|(id, _)| text(id)));
                let beats = entries.iter().map(|(_, beat)| bigint(*beat).to_string());
                ("remove", format!("{ids},{}", array("bigint", beats)))
            }
            Action::Record { by, records } => {
                let (id, arrival) = (by.as_deref().map(text), by.as_deref().and_then(arrival));
                let swap = swap(key, &seen.records, records)?;
                ("record", format!("{},{},{swap}", or_null(id), or_null(arrival)))
            }
            Action::Leave { own, records } => {
                let swap = records.as_ref().map(|wanted| swap(key, &seen.records, wanted));
                let swap = swap.transpose()?.unwrap_or("null,null".into());
                let arrival = or_null(own.arrival.map(bigint));
                ("leave", format!("{},{arrival},{},{swap}", text(&own.id), own.cancel_join))
            }
        };
        let channel = self.channel(key);
        let write = format!("{WRITE}select {self}.{function}_v1({head},'{channel}',{arguments});");
        Ok(KeyQuery { write: Some(write), read })
    }

    /// Gives the id of each entry that is there, and whether it is revoked.
    pub(super) fn renew(&self, entries: &[Renewal]) -> String {
        let keys = array("bytea", entries.iter().map(|it| bytes(it.key.as_str().as_bytes())));
        let ids = array("text", entries.iter().map(|it| text(&it.id)));
        format!("{READ}{WRITE}select * from {self}.renew_v1({keys},{ids})")
    }

    /// Gives the rows of `read_v1` for each key, followed by the key and whether there are more.
    pub(super) fn list(&self, prefix: &str, cursor: Option<&[u8]>) -> String {
        let low = bytes(cursor.unwrap_or(prefix.as_bytes()));
        // No text has this byte.
        let high = bytes(&[prefix.as_bytes(), &[0xff]].concat());
        format!(
            "{READ}select r.*, encode(p.key,'hex'), p.more from {self}.page_v1({low},{high}) p, \
             {self}.read_v1(null,p.key,{},true) r order by p.key, r.arrival nulls first",
            i64::MAX
        )
    }

    /// Gives a row for each key and entry, which differs if that has changed.
    pub(super) fn poll(&self, topics: &[(&Key, Option<&str>)]) -> String {
        let keys = array("bytea", topics.iter().map(|(key, _)| bytes(key.as_str().as_bytes())));
        let ids = array("text", topics.iter().map(|(_, id)| or_null(id.map(text))));
        format!("{READ}select * from {self}.poll_v1({keys},{ids})")
    }
}
