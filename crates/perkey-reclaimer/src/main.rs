//! A replacement for Weave Net's `kube-utils`, which gives the addresses of deleted Nodes to one
//! router each.
//!
//! `protocol` decides and `driver` carries its decisions out; `model` checks the former. The manual
//! is `docs/reclaimer.md`.

#![forbid(unsafe_code)]

mod body;
mod daemon;
mod driver;
mod dry_run;
mod flags;
#[cfg(test)]
mod fuzz;
mod kubernetes;
mod logging;
#[cfg(test)]
mod model;
mod orphans;
mod peer_list;
mod protocol;
mod router;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use perkey_program::text::printable;

use crate::driver::Driver;
use crate::flags::{Flags, Stop, USAGE};
use crate::kubernetes::Api;
use crate::protocol::Obstacle;
use crate::router::Router;

const WRONG_USAGE: u8 = 2;
const PEER_IS_LISTED: u8 = 9;

fn main() -> ExitCode {
    let flags = match Flags::parse(std::env::args_os().skip(1)) {
        Ok(flags) => flags,
        Err(Stop::Help) => {
            let _ = write!(io::stderr(), "{USAGE}");
            return ExitCode::SUCCESS;
        }
        Err(Stop::Usage(problem)) => {
            let _ = write!(io::stderr(), "{problem}\n\n{USAGE}");
            return ExitCode::from(WRONG_USAGE);
        }
    };
    start(flags).unwrap_or_else(|error| {
        logging::fatal(&error);
        ExitCode::FAILURE
    })
}

fn start(flags: Flags) -> Result<ExitCode> {
    logging::init(&flags.log_level)?;
    perkey_program::block_on(run(flags)).context("cannot start")?
}

async fn run(flags: Flags) -> Result<ExitCode> {
    let api = Api::from_environment().await?;
    let me = flags.me;
    if flags.check_peer_new {
        // On exit code 0 the launch script deletes the router's database.
        let listed = api.read_or_create().await?.list()?.lists(&me.peer);
        tracing::debug!("{} is {}", me.peer, if listed { "listed" } else { "not listed" });
        return Ok(if listed { ExitCode::from(PEER_IS_LISTED) } else { ExitCode::SUCCESS });
    }
    if flags.set_node_status {
        api.mark_network_available(&me.node).await?;
    } else if flags.reclaim {
        let driver = Driver { me, api, router: Router::from_environment()? };
        if flags.dry_run {
            print(&dry_run::table(&driver).await?)?;
        } else {
            let outcome = driver.pass(true, |_| false).await?;
            if let Some(obstacle @ Obstacle::OtherRouter(_)) = outcome.plan.obstacle {
                bail!("{obstacle}");
            }
            orphans::report(&driver, &outcome.entries).await;
        }
    } else {
        if flags.print_k8s_version {
            print_line(&api.version().await?)?;
        }
        if flags.print_uid {
            print_line(api.read_or_create().await?.uid())?;
        }
        if flags.run_reclaim_daemon {
            daemon::run(
                Driver { me, api, router: Router::from_environment()? },
                flags.reclaim_interval,
            )
            .await?;
        } else {
            // The local Node too: the launch script takes their count for the size of the cluster,
            // of which a majority must agree on the first ring.
            let addresses = api.nodes().await?.into_iter().filter_map(|node| node.ip.address());
            print(&addresses.map(|address| format!("{address}\n")).collect::<String>())?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn print_line(text: &str) -> Result<()> {
    print(&(printable(text) + "\n"))
}

fn print(text: &str) -> Result<()> {
    io::stdout().write_all(text.as_bytes()).context("cannot write to stdout")
}
