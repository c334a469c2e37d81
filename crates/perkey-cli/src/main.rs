//! The `perkey` command.

mod args;
mod duration;
mod exit;
#[cfg(test)]
mod fuzz;
mod log;
#[cfg(test)]
mod manual;
mod operator;
mod output;
mod run;
mod store;
mod text;
mod usage;

use std::process::ExitCode;

use clap::CommandFactory;
use perkey_program::block_on;

use crate::args::{Action, Cli};
use crate::exit::Failure;

// With the unwinder linked in, no run has to load libgcc_s.
#[cfg(all(target_os = "linux", target_env = "gnu", not(target_feature = "crt-static")))]
#[expect(unsafe_code, reason = "it declares nothing, and only names a library")]
#[link(name = "gcc_eh", kind = "static", modifiers = "+whole-archive")]
unsafe extern "C" {}

fn main() -> ExitCode {
    let code = start().unwrap_or_else(|failure| {
        output::say(failure.message);
        failure.code
    });
    output::flush();
    code.into()
}

fn start() -> Result<u8, Failure> {
    // The wrapper needs no arguments. Forking before they are parsed spares copying the parser's pages.
    let is_run = std::env::args_os().nth(1).is_some_and(|word| word == "run");
    dispatch(is_run.then(run::become_keeper).transpose()?)
}

// Keeps its large stack frame out of the wrapper.
#[inline(never)]
fn dispatch(keeper: Option<run::Keeper>) -> Result<u8, Failure> {
    let Cli { store, verbose, action } = usage::parse()?;
    log::start(verbose)?;
    match action {
        Action::Run(args) => keeper.map_or_else(run::become_keeper, Ok)?.run(&store, *args),
        Action::Acquire(args) => run::become_keeper()?.acquire(&store, &args),
        Action::Release(args) => run_async(|| run::release(&store, &args)),
        Action::Operator(action) => run_async(|| operator::run(&store, action)),
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "perkey", &mut script);
            output::print(&script).map(|()| exit::OK)
        }
    }
}

/// Makes the future in a stack frame of its own. Each page of the caller's frame would cost `perkey run` a fault.
#[inline(never)]
fn run_async(action: impl AsyncFnOnce() -> Result<u8, Failure>) -> Result<u8, Failure> {
    block_on(action())?
}
