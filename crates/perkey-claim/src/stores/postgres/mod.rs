//! The store on PostgreSQL.
//!
//! A key's holders and waiters are rows, which their processes renew and observers remove. Each write is one short
//! transaction. Nothing is kept in a session, so it works through a pooler and never delays `CREATE INDEX
//! CONCURRENTLY`.

mod address;
mod connect;
mod connection;
mod errors;
mod files;
mod findings;
#[cfg(test)]
pub(crate) mod fuzz;
mod rows;
mod settings;
mod sql;
mod tls;
mod watch;
mod wire;

use std::sync::Arc;

use async_trait::async_trait;
use tokio_postgres::error::SqlState;

use self::connection::{Connection, Connector};
use self::rows::{Place, Row};
use self::settings::Settings;
use super::address::{Url, wrong_address};
use super::steps::{Report, Steps};
use crate::protocol::client::WatchRequest;
use crate::protocol::entry::View;
use crate::protocol::failure::Failure;
use crate::protocol::step::{Action, Attempt, KeyStep, Kind, Profile, Reply, Step};
use crate::values::key::Key;
use crate::values::records::RecordKind;
use crate::{Error, Finding};

const FIRST_ATTEMPT: Attempt = Attempt { number: 0, silence: None };

pub(crate) struct Postgres {
    settings: Arc<Settings>,
    connector: Connector,
    /// Lets one of the process's steps create the schema.
    creating: tokio::sync::Mutex<()>,
}

impl Postgres {
    pub(crate) fn open(url: &Url) -> Result<Self, Error> {
        let given = address::parse(&url.rest).map_err(wrong_address)?;
        let settings = Settings::new(given, &|name| std::env::var(name).ok());
        let settings = Arc::new(settings.map_err(Error::invalid)?);
        let connector = Connector::new(settings.clone());
        Ok(Self { settings, connector, creating: tokio::sync::Mutex::default() })
    }

    /// Runs `sql`. If there is no schema yet, it makes one if it `creates`, and otherwise gives `None`.
    async fn query(
        &self,
        attempt: Attempt,
        sql: &str,
        creates: bool,
    ) -> Result<Option<Vec<Row>>, Failure> {
        let connection = self.connector.get(attempt).await?;
        let is_missing = |error: &tokio_postgres::Error| {
            matches!(
                error.code(),
                Some(&SqlState::INVALID_SCHEMA_NAME | &SqlState::UNDEFINED_FUNCTION)
            )
        };
        let result = match connection.query(sql).await {
            Err(error) if is_missing(&error) => {
                if !self.find_schema(&connection, creates).await? {
                    return Ok(None);
                }
                connection.query(sql).await
            }
            result => result,
        };
        result.map(Some).map_err(|error| connection.failure(error))
    }

    async fn key_step(
        &self,
        step: &KeyStep,
        attempt: Attempt,
        place: Place<'_>,
    ) -> Result<Reply, Failure> {
        let sql = self.settings.schema.key_step(step)?;
        let write = async || {
            let rows = self.query(attempt, &sql.write_alone(), true).await?;
            Ok::<_, Failure>(rows.unwrap_or_default().pop().unwrap_or_default())
        };
        // A plain claim on a free key and its release are the common steps, and their verdicts say enough.
        match &step.action {
            Action::Join { entry, .. } if !step.records && step.seen.entries.is_empty() => {
                if let Some(view) = rows::granted(entry, &write().await?) {
                    return Ok(Reply::Applied(view));
                }
                let rows = self.query(attempt, &sql.read_alone(), false).await?;
                let view = rows::key_view(&step.key, &rows.unwrap_or_default(), place)?;
                let has_joined = view.entry(&entry.id).is_some();
                return Ok(if has_joined { Reply::Applied(view) } else { Reply::Conflict(view) });
            }
            // Any other verdict has left the entry alone, so the whole step can follow.
            Action::Leave { .. } if write().await?.text(0_usize) == Some("applied") => {
                return Ok(Reply::Applied(View::default()));
            }
            _ => {}
        }
        match self.query(attempt, &sql.whole(), !matches!(step.action, Action::Read(_))).await? {
            Some(rows) => rows::key_reply(&step.key, &rows, place),
            None => Ok(Reply::Applied(View::default())),
        }
    }

    /// Whether the schema is there, after it has been made if this `creates` it.
    async fn find_schema(&self, connection: &Connection, creates: bool) -> Result<bool, Failure> {
        let (schema, _turn) = (&self.settings.schema, self.creating.lock().await);
        let probe = connection.row(&schema.probe()).await?;
        let [is_standby, has_schema, has_tables] = [0_usize, 1, 2].map(|it| probe.is_true(it));
        if is_standby {
            return Err(connection.refuse_standby());
        } else if has_tables || !creates {
            return Ok(has_tables);
        }
        let Err(error) = connection.query(&schema.create(!has_schema)).await else {
            return Ok(true);
        };
        if error.code() == Some(&SqlState::INSUFFICIENT_PRIVILEGE) {
            return Err(errors::cannot_create(&self.settings, error));
        }
        // Another process may have been quicker.
        if connection.row(&schema.probe()).await?.is_true(2_usize) {
            return Ok(true);
        }
        Err(connection.failure(error))
    }

    fn place_in(&self, table: &str, key: &str) -> String {
        let Settings { schema, address, .. } = &*self.settings;
        format!("{key:?} in the table {}.{table} of {address}", schema.name())
    }
}

#[async_trait]
impl Steps for Postgres {
    fn profile(&self) -> Profile {
        // One connection works through them in turn, and a renewal waits behind those that were sent before it.
        let in_flight = 16;
        let servers = self.settings.hosts.len() as u32;
        Profile { servers, in_flight, ..Profile::new(Kind::Rows) }
    }

    fn address(&self) -> &str {
        &self.settings.address
    }

    fn record_place(&self, key: &Key, kind: RecordKind) -> String {
        let column = if kind == RecordKind::Success { "success" } else { "runs" };
        format!("the {column} of {}", self.place_in("records", key.as_str()))
    }

    async fn step(&self, step: Step, attempt: Attempt) -> Result<Reply, Failure> {
        let schema = &self.settings.schema;
        let place = |key: &str| format!("the rows of {}", self.place_in("entries", key));
        match step {
            Step::Key(step) => self.key_step(&step, attempt, &place).await,
            Step::Renew { entries, .. } => {
                let rows = self.query(attempt, &schema.renew(&entries), false).await?;
                Ok(rows::renewed(&entries, &rows.unwrap_or_default()))
            }
            Step::List { prefix, cursor } => {
                let sql = schema.list(&prefix, cursor.as_deref());
                Ok(rows::page(&self.query(attempt, &sql, false).await?.unwrap_or_default(), &place))
            }
            Step::Open { .. } | Step::Close { .. } => {
                Err(Failure::refused("PostgreSQL has no leases"))
            }
        }
    }

    async fn watch(&self, request: WatchRequest, report: Report<'_>) -> Result<(), Failure> {
        let connection = self.connector.get(FIRST_ATTEMPT).await?;
        watch::follow(&connection, request, report).await
    }

    async fn findings(&self) -> Result<Vec<Finding>, Failure> {
        findings::request(&*self.connector.get(FIRST_ATTEMPT).await?).await
    }

    fn schema_sql(&self) -> Option<String> {
        Some(self.settings.schema.script())
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
