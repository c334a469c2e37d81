//! A Kubernetes cloud controller manager for cloudscale.ch.
//!
//! | Layer | Modules |
//! |---|---|
//! | Who acts | `manager`, `leader`, `upstream_lease` |
//! | When | `controller` and `actor` for Services, `sweep` for orphans, `nodes` for Nodes |
//! | What a sync does | `reconcile` writes; `survey` reads, also for `preview` |
//! | What decides, without I/O | `protocol`, `ownership`, `annotations`, `backends`, `desired`, `planner`, `nodes::decide` |
//! | The outside | `cloud`, `cluster`, both behind `fence` |
//!
//! | Word | Meaning |
//! |---|---|
//! | upstream | cloudscale.ch's own cloud controller manager, which this one can replace |
//! | term | the time for which one process leads |
//! | order | the POST that creates a balancer |
//! | intent | an annotation that is written before an order, so that whoever syncs next knows of it |
//! | twin | a second balancer with a Service's tags. It is deleted |
//! | lookalike | a balancer with a Service's name but no tags. It is only reported |
//! | round | a sync of all Services, or of all Nodes, on a timer |

#![forbid(unsafe_code)]

mod actor;
mod annotations;
mod backends;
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
#[cfg(test)]
mod fuzz;
mod leader;
mod manager;
mod metrics;
mod nodes;
mod ownership;
mod planner;
mod preview;
mod protocol;
mod reconcile;
mod retry;
mod selector;
mod servers;
mod service;
mod survey;
mod sweep;
mod text;
mod upstream_lease;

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
    perkey_access::file::check_system_certificates()?;
    perkey_program::prepare_tls();
    match command {
        Command::Run(options) => manager::run(options).await.map(|()| ExitCode::SUCCESS),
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
