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
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use cli::Command;

fn start_logging() -> anyhow::Result<()> {
    let filter = match std::env::var("RUST_LOG").ok().filter(|text| !text.is_empty()) {
        Some(text) => text.parse().context("RUST_LOG is not valid")?,
        // Failed requests to Kubernetes are logged where their context is known.
        None => Targets::new()
            .with_default(Level::INFO)
            .with_target("kube", tracing::level_filters::LevelFilter::OFF),
    };
    let format = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(false)
        .with_target(false);
    Ok(tracing_subscriber::registry().with(format).with(filter).try_init()?)
}

async fn run(command: Command) -> anyhow::Result<ExitCode> {
    start_logging()?;
    // Fails only if a provider is installed already.
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds with a C compiler alone"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    match command {
        Command::Run(options) => leader::run(options).await.map(|()| ExitCode::SUCCESS),
        Command::Plan(options) => preview::run(options).await,
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    run(Command::parse()).await.unwrap_or_else(|error| {
        if error
            .downcast_ref::<io::Error>()
            .is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe)
        {
            eprintln!("perkey-lb: {}", text::printable(format_args!("{error:#}")));
        }
        ExitCode::FAILURE
    })
}
