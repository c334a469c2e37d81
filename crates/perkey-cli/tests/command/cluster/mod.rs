//! The command on the network stores.

mod access;
mod commands;
mod fault_run;
mod history;
mod like_etcdctl;
mod like_kubectl;
mod mixed_fault_run;
mod postgres;
mod redis;
mod reports;
pub(crate) mod server;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Tells a test's threads to end, also when the test panics.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}
