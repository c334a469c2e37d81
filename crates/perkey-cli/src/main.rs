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

fn main() -> ExitCode {
    let code = dispatch().unwrap_or_else(|failure| {
        output::say(failure.message);
        failure.code
    });
    output::flush();
    code.into()
}

fn dispatch() -> Result<u8, Failure> {
    // The wrapper needs no arguments. Forking before they are parsed spares copying the parser's pages.
    let is_run = std::env::args_os().nth(1).is_some_and(|word| word == "run");
    let keeper = is_run.then(run::become_keeper).transpose()?;
    let Cli { store, verbose, action } = usage::parse()?;
    log::start(verbose)?;
    match action {
        Action::Run(args) => keeper.map_or_else(run::become_keeper, Ok)?.run(&store, *args),
        Action::Acquire(args) => run::become_keeper()?.acquire(&store, &args),
        Action::Release(args) => block_on(run::release(&store, &args))?,
        Action::Operator(action) => block_on(operator::run(&store, action))?,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "perkey", &mut script);
            output::print(&script).map(|()| exit::OK)
        }
    }
}
