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
use perkey_claim::Holder;

use self::job::Job;
use self::link::KeeperEnd;
use self::signals::Mask;
use self::tree::Tree;
use crate::args::RunArgs;
use crate::exit::Failure;
use crate::store::StoreArgs;
use crate::voice;

pub(crate) struct Keeper {
    link: KeeperEnd,
    callers_mask: Mask,
    /// Others see the wrapper as the holder, since that is the process that the caller knows and may signal.
    wrapper: Holder,
}

/// Forks, and returns in the child. The parent is the wrapper until it exits.
pub(crate) fn become_keeper() -> Result<Keeper, Failure> {
    let wrapper = Holder::this_process();
    let callers_mask = Mask::take_over()?;
    let tree = Tree::adopt()?;
    let (wrapper_end, link) = link::pair()?;

    #[expect(unsafe_code)]
    // SAFETY: no thread has been started yet, so the child inherits no lock that another thread holds.
    match unsafe { fork() }.map_err(io::Error::from)? {
        ForkResult::Parent { child } => {
            drop(link);
            let code = wrapper::watch(child, &wrapper_end, &tree)?;
            voice::flush();
            std::process::exit(code.into())
        }
        ForkResult::Child => Ok(Keeper { link, callers_mask, wrapper }),
    }
}

impl Keeper {
    pub(crate) fn run(self, store: &StoreArgs, args: RunArgs) -> Result<u8, Failure> {
        keeper::keep(store, &Job::new(args, self.wrapper)?, self.link, self.callers_mask)
    }
}
