//! `perkey run`, which is two processes.
//!
//! ```text
//! wrapper          the caller's process and group: relays signals and the exit code
//! └─ keeper        a group of its own: owns the claim and supervises
//!    └─ command    back in the caller's group, so terminals and pipelines work as usual
//! ```
//!
//! Both are subreapers, so no descendant can slip out from under them. If the wrapper dies, the keeper stops the tree
//! and releases. If the keeper dies or freezes, the wrapper does it with what the keeper sent before starting anything:
//! the folder's lock, or alarms set to a cluster claim's deadlines.

mod alarms;
mod inbox;
mod job;
mod keeper;
mod link;
mod signals;
mod spawn;
mod stop;
mod supervisor;
mod tree;
mod wrapper;

use std::io;

use nix::unistd::{ForkResult, fork};

use self::job::Job;
use self::signals::Mask;
use self::tree::Tree;
use crate::args::RunArgs;
use crate::exit::Failure;
use crate::store::StoreArgs;

/// Returns in both processes, each with its own exit code.
pub(crate) fn run(store: &StoreArgs, args: RunArgs) -> Result<u8, Failure> {
    let job = Job::new(args)?;
    let callers_mask = Mask::take_over()?;
    let tree = Tree::adopt()?;
    let (wrapper_end, keeper_end) = link::pair()?;

    #[expect(unsafe_code)]
    // SAFETY: no thread has been started yet, so the child inherits no lock that another thread holds.
    match unsafe { fork() }.map_err(io::Error::from)? {
        ForkResult::Parent { child } => {
            drop(keeper_end);
            wrapper::watch(child, &wrapper_end, &tree)
        }
        ForkResult::Child => {
            drop(wrapper_end);
            keeper::keep(store, &job, keeper_end, callers_mask)
        }
    }
}
