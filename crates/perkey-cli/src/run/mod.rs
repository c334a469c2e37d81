//! `perkey run`, which is two processes, and `perkey acquire`, which starts in the same way.
//!
//! ```text
//! wrapper          the caller's process and group: relays signals and the exit code
//! └─ keeper        owns the claim and supervises; in a session of its own once the command runs
//!    └─ command    in the caller's group, so terminals and pipelines work as usual
//! ```
//!
//! Both are subreapers, so no descendant can slip out from under them. If the wrapper dies, the keeper stops the tree
//! and releases. If the keeper dies or freezes, the wrapper does it with what the keeper sent before starting anything:
//! the folder's lock, or timers set to a cluster claim's deadlines. If both die, the kernel kills the command, and on a
//! folder its descendants keep the lock.

mod acquire;
pub(crate) mod args;
mod claims;
mod diagnosis;
mod events;
mod helper;
mod job;
mod keeper;
mod lasting;
mod link;
mod outcome;
mod processes;
pub(crate) mod program_name;
mod shutdown;
mod signals;
mod spawn;
mod supervisor;
mod timers;
mod tree;
mod waiting;
mod wrapper;

use std::io;

use perkey_claim::{Holder, Token};
use rustix::process::Pid;

use self::args::{AcquireArgs, ReleaseArgs, RunArgs};
use self::job::Job;
use self::link::KeeperEnd;
use self::outcome::{RunOutcome, Stop};
use self::signals::CallerSignals;
use self::tree::Tree;
use crate::exit::{self, Failure};
use crate::output;
use crate::store::StoreArgs;

pub(crate) struct Keeper {
    link: KeeperEnd,
    caller: CallerSignals,
    /// Others see the wrapper as the holder, since that is the process that the caller knows and may signal.
    wrapper: Holder,
}

/// Forks, and returns in the child. The parent is the wrapper until it exits.
pub(crate) fn become_keeper() -> Result<Keeper, Failure> {
    let wrapper = Holder::this_process();
    let caller = CallerSignals::take_over();
    let tree = Tree::adopt();
    let (wrapper_end, link) = link::pair().map_err(Failure::system("make a socket pair"))?;
    // Before the fork, so that a failure leaves no keeper behind.
    let signals = caller.open().map_err(Failure::system("open a signalfd"))?;

    let Some(keeper) = fork()? else { return Ok(Keeper { link, caller, wrapper }) };
    drop(link);
    let code = wrapper::watch(keeper, wrapper_end, signals, tree);
    if output::has_queued() {
        // stderr may be a full pipe.
        signals::stop_relaying();
        output::flush();
    }
    std::process::exit(code.into())
}

/// Gives the child's id to the parent, and `None` to the child. Call it before the runtime starts or anything is said.
fn fork() -> Result<Option<Pid>, Failure> {
    #[expect(unsafe_code)]
    // SAFETY: no thread has been started yet, so the child inherits no lock that another thread holds.
    let forked = unsafe { libc::fork() };
    if forked < 0 {
        return Err(Failure::system("fork")(io::Error::last_os_error()));
    }
    Ok(Pid::from_raw(forked))
}

impl Keeper {
    pub(crate) fn run(self, store: &StoreArgs, args: RunArgs) -> Result<u8, Failure> {
        keeper::keep(store, &Job::new(args, self.wrapper)?, self.link, self.caller)
    }

    pub(crate) fn acquire(self, store: &StoreArgs, args: &AcquireArgs) -> Result<u8, Failure> {
        let Self { link, caller, wrapper } = self;
        let result = match args.pid {
            Some(pid) if pid == wrapper.pid() => {
                let message = format!(
                    "--pid {pid} is perkey itself, so the claim would end at once; \
                     give the id of the script, which must go on after this command"
                );
                return Err(Failure::new(exit::USAGE, message));
            }
            Some(pid) => helper::acquire(store, args, pid, link, caller),
            None => keeper::with_store(store, link, caller, async |store, events| {
                let owner = args.owner.as_deref().unwrap_or_default();
                Ok(print_token(lasting::acquire(store, args, owner, wrapper, events).await?)?)
            }),
        };
        match result {
            Ok(()) => Ok(exit::OK),
            Err(RunOutcome::Busy(_)) if args.claim.quiet => Ok(args.claim.conflict_exit_code),
            Err(RunOutcome::Busy(held)) => {
                Err(Failure::new(args.claim.conflict_exit_code, format!("giving up on {held}")))
            }
            Err(RunOutcome::NotStarted(failure)) => Err(failure),
            Err(RunOutcome::Stopped(Stop::Signal(signal), _)) => Ok(exit::by_signal(signal)),
            // The wrapper has died, so nobody reads this.
            Err(_) => Ok(exit::LOST),
        }
    }
}

fn print_token(token: Token) -> Result<(), Failure> {
    output::print(format!("{token}\n").as_bytes())
}

pub(crate) async fn release(store: &StoreArgs, args: &ReleaseArgs) -> Result<u8, Failure> {
    let (store, ReleaseArgs { key, owner, pid, quiet }) = (store.open().await?, args);
    match pid {
        Some(pid) => helper::release(&store, key, *pid, *quiet).await?,
        None => lasting::release(&store, key, owner.as_deref().unwrap_or_default(), *quiet).await?,
    }
    Ok(exit::OK)
}
