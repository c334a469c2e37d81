//! A Kubernetes controller for cloudscale.ch's load balancers.
//!
//! | Layer | Modules |
//! |---|---|
//! | Who acts, and when | `leader`, `controller`, `actor`, `sweep` |
//! | What a sync does | `reconcile` writes; `survey` reads, also for `preview` |
//! | What decides, without I/O | `annotations`, `nodes`, `desired`, `ownership`, `planner` |
//! | The outside | `cloud`, `cluster`, both behind `fence` |

#![forbid(unsafe_code)]

mod actor;
mod annotations;
mod cli;
mod cloud;
mod cluster;
mod context;
mod controller;
mod desired;
mod endpoints;
mod error;
mod events;
mod fence;
mod leader;
mod metrics;
mod nodes;
mod ownership;
mod planner;
mod preview;
mod reconcile;
mod selector;
mod service;
mod survey;
mod sweep;
mod text;

use std::io;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use perkey_program::log;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::util::SubscriberInitExt;

use cli::Command;

fn start_logging() -> anyhow::Result<()> {
    let filter = match std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty()) {
        Some(text) => text.parse().context("RUST_LOG is not valid")?,
        // Failed requests to Kubernetes are logged where their context is known.
        None => Targets::new()
            .with_default(Level::INFO)
            .with_target("kube", tracing::level_filters::LevelFilter::OFF),
    };
    let form = tracing_subscriber::fmt::format().with_target(false);
    Ok(log::subscriber(filter, form).try_init()?)
}

async fn run(command: Command) -> anyhow::Result<ExitCode> {
    start_logging()?;
    perkey_program::prepare_tls();
    match command {
        Command::Run(options) => leader::run(options).await.map(|()| ExitCode::SUCCESS),
        Command::Plan(options) => preview::run(options).await,
    }
}

fn main() -> ExitCode {
    let outcome = perkey_program::block_on(run(Command::parse())).context("cannot start");
    outcome.flatten().unwrap_or_else(|error| {
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            log::write_line(&format!("perkey-lb: {error:#}"));
        }
        ExitCode::FAILURE
    })
}
