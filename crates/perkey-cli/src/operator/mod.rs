//! The subcommands that look at claims and records, or act on them, from outside.

mod args;
mod check;
mod doctor;
mod forget;
mod hints;
mod json;
mod ls;
mod metrics;
mod revoke;
mod rows;
mod status;
mod table;

use perkey_claim::{KeyStatus, Store, Waiting};

pub(crate) use self::args::OperatorAction;
use crate::exit::{self, Failure};
use crate::store::StoreArgs;
use crate::{output, text};

pub(crate) async fn run(store: &StoreArgs, action: OperatorAction) -> Result<u8, Failure> {
    let store = &store.builder()?.on_wait(report_watching).open().await?;
    match action {
        OperatorAction::Ls { prefix, json } => ls::ls(store, &prefix, json).await,
        OperatorAction::Status { key, max_age, json } => {
            status::status(store, &key, max_age, json).await
        }
        OperatorAction::Check(args) => check::check(store, args).await,
        OperatorAction::Revoke(args) => revoke::revoke(store, args).await,
        OperatorAction::Forget { prefix: Some(prefix), .. } => forget::prefix(store, &prefix).await,
        OperatorAction::Forget { keys, .. } => forget::keys(store, &keys).await,
        OperatorAction::Metrics { prefix } => metrics::metrics(store, &prefix).await,
        OperatorAction::Doctor { sql: true } => doctor::print_sql(store),
        OperatorAction::Doctor { sql: false } => doctor::doctor(store).await,
    }
}

fn report_watching(reason: Waiting<'_>) {
    if let Waiting::Watching(holders, limit) = reason {
        let names = text::some_of(holders.iter().map(ToString::to_string));
        let limit = text::span(limit);
        output::say(format_args!("no sign of life from {names}; watching for up to {limit}"));
    }
}

/// The readable keys under `prefix`. Each unreadable one is reported as it is passed, and sets `code`.
async fn list(
    store: &Store,
    prefix: &str,
    code: &mut u8,
) -> Result<impl Iterator<Item = KeyStatus>, Failure> {
    let mut report = |error| {
        output::say(error);
        *code = exit::UNAVAILABLE;
    };
    Ok(store
        .list(prefix)
        .await?
        .into_iter()
        .filter_map(move |entry| entry.map_err(&mut report).ok()))
}
