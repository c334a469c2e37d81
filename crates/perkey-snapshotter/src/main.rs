//! A containerd snapshotter that routes each namespace to the snapshotter in its Firecracker microVM.
//!
//! A call passes through `server` (HTTP/2 from containerd), `service` (which asks `route` where it
//! goes), `vm` (the cached entry) and `guest` (HTTP/2 over `vsock`).

#![forbid(unsafe_code)]

mod collection;
mod config;
mod daemon;
mod discovery;
#[cfg(test)]
mod fuzz;
mod grpc;
mod guest;
mod listener;
mod locks;
mod log;
mod messages;
mod metrics;
mod mounts;
mod namespace;
mod resolver;
mod route;
mod server;
mod service;
mod vm;
mod vsock;
mod wire;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;

use crate::config::Config;

/// Routes each containerd namespace to the snapshotter in its Firecracker microVM.
#[derive(Parser)]
#[command(version, args_override_self = true)]
struct Arguments {
    /// The configuration file
    #[arg(long, value_name = "PATH", default_value = "/etc/demux-snapshotter/config.toml")]
    config: PathBuf,
    /// Check the configuration file and exit: 0 if it can be used, 1 if not
    #[arg(long)]
    check_config: bool,
}

/// Accepts long options with one dash, as Go programs do.
fn with_two_dashes(argument: OsString) -> OsString {
    let name = argument.as_encoded_bytes().split(|&byte| byte == b'=').next();
    match name {
        Some(b"-config" | b"-check-config" | b"-help" | b"-version") => {
            OsString::from_iter(["-".into(), argument])
        }
        _ => argument,
    }
}

fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let path = arguments.config.display();
    let mut warnings = Vec::new();
    let config = Config::read(&arguments.config, &mut warnings);
    log::start(config.as_ref().map_or(tracing::Level::INFO, |config| config.log_level), || {
        // Even if the file is refused: a misspelt key may be the cause.
        warnings.iter().for_each(|warning| tracing::warn!("{path}: {warning}"));
    });
    let config = config.with_context(|| format!("cannot use {path}"))?;
    if arguments.check_config {
        return write!(std::io::stdout(), "{config}").context("cannot write to stdout");
    }
    daemon::run(config)
}

fn main() -> ExitCode {
    match run(&Arguments::parse_from(std::env::args_os().map(with_two_dashes))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
