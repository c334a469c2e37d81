//! `perkey doctor`: tries each thing that perkey does on a key of its own, and asks the store what else is wrong.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use perkey_claim::{Error, Finding, Holder, Once, Store, Waiting};
use perkey_program::text::printable;
use tempfile::TempDir;
use tokio::sync::Notify;

use super::hints;
use super::table::{BAD, GOOD, Screen};
use crate::exit::{self, Failure};
use crate::{output, text};

/// Longer than any call on a store takes to fail by itself.
const TRIAL_LIMIT: Duration = Duration::from_secs(40);

pub(super) fn print_sql(store: &Store) -> Result<u8, Failure> {
    let Some(sql) = store.schema_sql() else {
        let message = format!("{} needs no SQL; --sql is for a postgres:// store", store.address());
        return Err(Failure::new(exit::USAGE, message));
    };
    output::print(format!("{}\n", sql.trim_end()).as_bytes()).map(|()| exit::OK)
}

pub(super) async fn doctor(store: &Store) -> Result<u8, Failure> {
    let screen = Screen::of_stdout();
    print_line(screen, "store", None, store.address())?;
    let substitute = hints::folder(store).map(substitute_for).transpose()?.flatten();
    let tried = match &substitute {
        Some(folder) => {
            let note = "the folder is missing or empty, so a temporary one in its place is tried";
            print_line(screen, "note", None, note)?;
            Store::open(folder.path()).await?
        }
        None => store.clone(),
    };
    let mut trials = Trials { store: &tried, key: own_key(), screen, failed: 0 };

    // The findings come before any write. A role that could create a claim but not remove it fails here, and so leaves
    // nothing behind.
    let read = trials.attempt("read a key", tried.status(&trials.key.clone())).await;
    let findings = match &read {
        Ok(_) => store.findings().await?,
        Err(TrialError::Reported) => store.findings().await.unwrap_or_default(),
        Err(TrialError::Fatal(_)) => vec![],
    };
    let result = match read {
        Ok(_) => trials.run().await,
        Err(error) => Err(error),
    };
    tried.flush().await;
    for Finding { problem, remedy, .. } in &findings {
        print_line(screen, "problem", Some(false), problem)?;
        print_line(screen, "remedy", None, remedy)?;
    }
    match (result, findings.len() + trials.failed) {
        (Err(TrialError::Fatal(failure)), _) => Err(failure),
        (Err(TrialError::Reported), _) => {
            let message = format!("no claim can be taken in {}", store.address());
            Err(Failure::new(exit::UNAVAILABLE, message))
        }
        (Ok(()), 0) => output::print(b"nothing found\n").map(|()| exit::OK),
        (Ok(()), count) => {
            output::print((text::count(count, "finding") + "\n").as_bytes()).map(|()| exit::NO)
        }
    }
}

/// A folder to try instead of one that no run has set up, so that it stays as it is.
fn substitute_for(folder: &Path) -> Result<Option<TempDir>, Failure> {
    let is_unused = match std::fs::read_dir(folder) {
        Ok(mut entries) => entries.next().is_none(),
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    };
    let Some(parent) = folder.ancestors().find(|parent| is_unused && parent.exists()) else {
        return Ok(None);
    };
    let made = tempfile::Builder::new().prefix(".perkey-doctor-").tempdir_in(parent);
    made.map(Some).map_err(|error| {
        let (folder, parent, cause) = (folder.display(), parent.display(), error.kind());
        let message = format!(
            "cannot use {folder}: this user cannot write in {parent} ({cause}); \
             make the folder, and give it to the user or to a group"
        );
        Failure::new(exit::UNAVAILABLE, message)
    })
}

fn own_key() -> String {
    let (me, now) = (Holder::this_process(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    format!("perkey-doctor/{}/{}/{}", me.host(), me.pid(), now.as_nanos())
}

fn print_line(screen: Screen, label: &str, is_ok: Option<bool>, text: &str) -> Result<(), Failure> {
    let mut label = format!("{label:8}");
    if let Some(is_ok) = is_ok {
        label = screen.paint(if is_ok { GOOD } else { BAD }, &label);
    }
    output::print(format!("{label} {}\n", printable(text)).as_bytes())
}

/// Why a trial did not pass.
enum TrialError {
    /// It has been reported, and others may still pass.
    Reported,
    /// The store or stdout is down.
    Fatal(Failure),
}

/// What went wrong in a trial.
enum Fault {
    Store(Error),
    WrongAnswer(&'static str),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Store(error)
    }
}

fn expect(holds: bool, otherwise: &'static str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::WrongAnswer(otherwise)) }
}

struct Trials<'a> {
    store: &'a Store,
    key: String,
    screen: Screen,
    failed: usize,
}

impl Trials<'_> {
    /// Only a store that grants no claim at all gives [`TrialError::Reported`].
    async fn run(&mut self) -> Result<(), TrialError> {
        let (store, key) = (self.store, &self.key.clone());
        let claim = async { store.claim(key).no_wait().acquire().await?.release().await };
        self.attempt("take and release a claim", claim).await?;
        let unless_fatal = |result| match result {
            Err(TrialError::Reported) => Ok(()),
            other => other,
        };
        unless_fatal(self.attempt("list keys", list(store, key)).await)?;
        unless_fatal(self.attempt("wait behind a holder", hand_over(store, key)).await)?;
        unless_fatal(self.attempt("revoke a holder", revoke(store, key)).await)?;
        let recorded = self.attempt("record a run", record(store, key)).await;
        // Also after a failure, which may have left a part of the record.
        let forgotten = self.attempt(&format!("forget its key, {key}"), forget(store, key)).await;
        unless_fatal(recorded).and(unless_fatal(forgotten))
    }

    async fn attempt<T>(
        &mut self,
        what: &str,
        trial: impl Future<Output = Result<T, impl Into<Fault>>>,
    ) -> Result<(), TrialError> {
        let cause = match tokio::time::timeout(TRIAL_LIMIT, trial)
            .await
            .map(|it| it.map_err(Into::into))
        {
            Ok(Ok(_)) => {
                return print_line(self.screen, "ok", Some(true), what).map_err(TrialError::Fatal);
            }
            Ok(Err(Fault::Store(error @ Error::Unavailable { .. }))) => {
                return Err(TrialError::Fatal(error.into()));
            }
            Ok(Err(Fault::Store(error))) => error.to_string(),
            Ok(Err(Fault::WrongAnswer(what))) => {
                format!(
                    "{what}; check that the address leads to one server or cluster, with no cache between"
                )
            }
            Err(_) => {
                format!("no result in {}; perkey -v doctor shows why", text::span(TRIAL_LIMIT))
            }
        };
        self.failed += 1;
        let line = format!("{what}: {cause}");
        Err(print_line(self.screen, "failed", Some(false), &line)
            .map_or_else(TrialError::Fatal, |()| TrialError::Reported))
    }
}

async fn list(store: &Store, key: &str) -> Result<(), Fault> {
    let claim = store.claim(key).acquire().await?;
    let listing = store.list(key).await;
    claim.release().await?;
    let is_listed = listing?.iter().flatten().any(|status| !status.holders().is_empty());
    expect(is_listed, "a key that was held was not listed")
}

async fn hand_over(store: &Store, key: &str) -> Result<(), Fault> {
    let first = store.claim(key).acquire().await?;
    let (token, waiting) = (first.token(), Arc::new(Notify::new()));
    let told = Arc::clone(&waiting);
    let request = store.claim(key).on_wait(move |reason| {
        if matches!(reason, Waiting::Behind(_)) {
            told.notify_one();
        }
    });
    let mut second = std::pin::pin!(request.acquire());
    tokio::select! {
        early = &mut second => return expect(early.map(|_| false)?, "two held one key at once"),
        () = waiting.notified() => first.release().await?,
    }
    let second = second.await?;
    let rises = second.token() > token;
    second.release().await?;
    expect(rises, "the next holder's token was not greater")
}

async fn revoke(store: &Store, key: &str) -> Result<(), Fault> {
    let claim = store.claim(key).acquire().await?;
    let obey = async {
        claim.stopping().await;
        claim.release().await
    };
    let (revoked, ()) = tokio::try_join!(store.revoke(key, TRIAL_LIMIT), obey)?;
    expect(revoked.len() == 1, "the holder was not found")
}

async fn record(store: &Store, key: &str) -> Result<(), Fault> {
    store.claim(key).once(Once::ever()).record().acquire().await?.succeed().await?;
    expect(store.status(key).await?.success().is_some(), "a success that was recorded is not there")
}

async fn forget(store: &Store, key: &str) -> Result<(), Fault> {
    store.forget(key).await?;
    expect(store.status(key).await?.runs().is_empty(), "a run that was forgotten is still there")
}
