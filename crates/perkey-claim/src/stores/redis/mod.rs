//! The store on Redis and Valkey.
//!
//! Each step is one call of a Lua script, on the one connection that also brings hints. The script compares the
//! server's ids with those that it stored, and so notices a restart or a failover.

mod address;
mod connection;
mod failure;
mod findings;
#[cfg(test)]
pub(crate) mod fuzz;
mod layout;
mod script;
mod watches;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use jiff::Timestamp;
use redis::Value;

use self::connection::Connection;
use self::failure::{damaged, unexpected};
use self::layout::{LATEST, decode_queue, encode_body, encode_ttl};
use self::script::{Answer, Call, Scripts, array, bytes, number, text};
use super::address::{Url, wrong_address};
use super::steps::{Report, Steps, lock};
use crate::protocol::client::WatchRequest;
use crate::protocol::entry::View;
use crate::protocol::failure::Failure;
use crate::protocol::step::{
    Action, Attempt, KeyStep, Kind, Presence, Profile, Renewal, Reply, Scope, Step,
};
use crate::values::key::Key;
use crate::values::records::{RecordKind, Records};
use crate::{Error, Finding};

pub(crate) struct Redis {
    scripts: Arc<Scripts>,
    connection: Mutex<Arc<Connection>>,
}

impl Redis {
    pub(crate) fn open(url: &Url) -> Result<Self, Error> {
        let scripts = Arc::new(Scripts::new(address::parse(url).map_err(wrong_address)?));
        Ok(Self { scripts, connection: Mutex::new(Connection::new()) })
    }

    fn connection(&self, silence: Option<Duration>) -> Arc<Connection> {
        let mut connection = lock(&self.connection);
        if connection.retire_if_unusable(silence) {
            *connection = Connection::new();
        }
        connection.clone()
    }

    async fn run(&self, call: Call, attempt: Attempt) -> Result<Answer, Failure> {
        let connection = self.connection(attempt.silence);
        self.scripts.run(&connection.open(&self.scripts).await?.sender, call).await
    }

    async fn renew(&self, entries: Vec<Renewal>, attempt: Attempt) -> Result<Reply, Failure> {
        let add = |call: Call, entry: &Renewal| call.text(entry.key.as_str()).text(&*entry.id);
        let answer = self.run(entries.iter().fold(Call::new("renew"), add), attempt).await?;
        let words = array(&answer.result).filter(|words| words.len() == entries.len());
        let presence = |(entry, word): (Renewal, _)| match text(word) {
            Some("present") => Ok((entry.id, Presence::Present)),
            Some("revoked") => Ok((entry.id, Presence::Revoked)),
            Some("gone") => Ok((entry.id, Presence::Gone)),
            _ => Err(unexpected()),
        };
        let presences = entries.into_iter().zip(words.ok_or_else(unexpected)?).map(presence);
        presences.collect::<Result<_, _>>().map(Reply::Renewed)
    }

    async fn act(&self, step: KeyStep, attempt: Attempt) -> Result<Reply, Failure> {
        let answer = self.run(self.call(&step), attempt).await?;
        let Some([verdict, queue, records]) = array(&answer.result) else {
            return Err(unexpected());
        };
        let mut view = self.view(&step.key, queue, records, answer.now)?;
        view.entries.splice(..0, answer.failover);
        match text(verdict) {
            Some("applied") => Ok(Reply::Applied(view)),
            Some("conflict") => Ok(Reply::Conflict(view)),
            Some("missing") => Ok(Reply::Missing(view)),
            _ => Err(unexpected()),
        }
    }

    fn call(&self, step: &KeyStep) -> Call {
        let KeyStep { key, seen, records, action } = step;
        let last = if let Action::Read(Scope::UpTo(last)) = action { Some(last) } else { None };
        let call = |name| Call::new(name).text(key.as_str()).flag(*records).number(last);
        let with_records = |call: Call, new: &Records| {
            let both = [&seen.records.success, &seen.records.runs, &new.success, &new.runs];
            both.into_iter().fold(call, |call, record| {
                call.text(record.as_ref().map(|it| [b"=", &it[..]].concat()).unwrap_or_default())
            })
        };
        match action {
            Action::Read(_) => call("read"),
            Action::Join { entry, only_if_free, .. } => {
                let needs_aof = match (self.scripts.settings.volatile, &entry.holder.owner) {
                    (false, Some(_)) => "a lasting claim",
                    (false, None) if *records => "the record of this run",
                    _ => "",
                };
                call("join")
                    .text(&*entry.id)
                    .text(encode_ttl(entry.ttl().unwrap_or_default()))
                    .number(Some(entry.mode.slots()))
                    .text(String::from_iter(entry.latest.then_some(LATEST)))
                    .text(encode_body(&entry.id, &entry.holder, seen))
                    .flag(*only_if_free)
                    .text(needs_aof)
            }
            Action::Grant { entry } => {
                call("grant").text(&*entry.id).text(encode_body(&entry.id, &entry.holder, seen))
            }
            Action::Mark { ids, mark } => {
                let (added, removed) = layout::flags(*mark);
                ids.iter().fold(call("mark").text(added).text(removed), |call, id| call.text(&**id))
            }
            Action::UpdateHolder { id, holder, lasting } => {
                call("restate").text(&**id).text(encode_body(id, holder, seen)).flag(*lasting)
            }
            Action::Remove(entries) => entries
                .iter()
                .fold(call("remove"), |call, (id, beat)| call.text(&**id).number(Some(beat))),
            Action::Record { by, records } => {
                let id = by.as_deref().unwrap_or_default();
                let arrival = seen.entry(id).map(|entry| entry.arrival);
                with_records(call("record").text(id).number(arrival), records)
            }
            Action::Leave { own, records } => {
                let call = call("leave").text(&*own.id).number(own.arrival).flag(own.cancel_join);
                records.iter().fold(call, with_records)
            }
        }
    }

    fn view(
        &self,
        key: &Key,
        queue: &Value,
        records: &Value,
        now: Timestamp,
    ) -> Result<View, Failure> {
        let (Some(queue), Some([success, runs])) = (array(queue), array(records)) else {
            return Err(unexpected());
        };
        let part = |value| bytes(value).unwrap_or_default();
        let stored = queue.as_chunks().0.iter().map(|[id, value]| (part(id), part(value)));
        let view = decode_queue(stored, now).ok_or_else(|| {
            let settings = &self.scripts.settings;
            damaged(&format!("{}:claims/{}", settings.prefix, key.as_str()), settings)
        })?;
        let [success, runs] = [success, runs].map(|record| bytes(record).map(Arc::from));
        Ok(View { records: Records { success, runs }, ..view })
    }

    /// The cursor is the last key of the page before.
    async fn list(
        &self,
        prefix: &str,
        cursor: Option<Vec<u8>>,
        attempt: Attempt,
    ) -> Result<Reply, Failure> {
        let (settings, prefix) = (&self.scripts.settings, prefix.as_bytes());
        let from =
            cursor.map_or_else(|| [b"[", prefix].concat(), |last| [b"(", &last[..]].concat());
        let call = Call::new("list").text(from).text(prefix);
        let answer = self.run(call, attempt).await?;
        let Some([more, Value::Array(parts)]) = array(&answer.result) else {
            return Err(unexpected());
        };
        let part = |part| match array(part) {
            Some([key, queue, records]) => {
                let key = text(key).and_then(|key| Key::new(key).ok());
                let key =
                    key.ok_or_else(|| damaged(&format!("{}:keys", settings.prefix), settings))?;
                Ok((key.clone(), self.view(&key, queue, records, answer.now)?))
            }
            Some([_, name]) => Err(damaged(text(name).unwrap_or_default(), settings)),
            _ => Err(unexpected()),
        };
        let last = parts.last().filter(|_| number(more) == Some(1));
        let next = last.and_then(|last| Some(bytes(array(last)?.first()?)?.to_vec()));
        Ok(Reply::Page { parts: parts.iter().map(part).collect(), next })
    }
}

#[async_trait]
impl Steps for Redis {
    fn profile(&self) -> Profile {
        Profile::new(Kind::Rows)
    }

    fn address(&self) -> &str {
        &self.scripts.settings.shown
    }

    fn record_place(&self, key: &Key, kind: RecordKind) -> String {
        let name = format!("{}:records/{}", self.scripts.settings.prefix, key.as_str());
        let field = if kind == RecordKind::Success { "success" } else { "runs" };
        format!("the field {field} of {name:?} in {}", self.address())
    }

    async fn step(&self, step: Step, attempt: Attempt) -> Result<Reply, Failure> {
        match step {
            Step::Open { .. } | Step::Close { .. } => Err(Failure::refused("it has no leases")),
            Step::Renew { entries, .. } => self.renew(entries, attempt).await,
            Step::Key(step) => self.act(step, attempt).await,
            Step::List { prefix, cursor } => self.list(&prefix, cursor, attempt).await,
        }
    }

    async fn watch(&self, request: WatchRequest, report: Report<'_>) -> Result<(), Failure> {
        let connection = self.connection(None);
        let open = connection.open(&self.scripts).await?;
        let mut watch = open.watches.start(&self.scripts.settings.prefix, request);
        loop {
            tokio::select! {
                Ok(()) = watch.hints.changed() => report(None),
                () = open.sender.retired() => return Err(Failure::unknown("the connection has ended")),
            }
        }
    }

    async fn findings(&self) -> Result<Vec<Finding>, Failure> {
        let connection = self.connection(None);
        findings::request(&connection.open(&self.scripts).await?.sender, &self.scripts).await
    }
}
