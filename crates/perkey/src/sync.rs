//! The primitives that the crate is built from. `--cfg loom` swaps them for loom's, so that the
//! models run the shipped code.

use std::sync::PoisonError;
use std::task::Waker;

#[cfg(all(test, loom))]
pub(crate) use loom::{
    sync::{self as primitives, MutexGuard, atomic},
    thread,
};
#[cfg(not(all(test, loom)))]
pub(crate) use std::{
    sync::{self as primitives, MutexGuard, atomic},
    thread,
};

/// A model must take the same path on every run.
#[cfg(all(test, loom))]
pub(crate) type HashState = foldhash::fast::FixedState;
#[cfg(not(all(test, loom)))]
pub(crate) type HashState = foldhash::fast::RandomState;

/// Whether this build runs under the model checker.
pub(crate) const MODELLED: bool = cfg!(all(test, loom));

/// A mutex without poisoning. Its users keep their data valid wherever a key's code can panic.
#[derive(Default)]
pub(crate) struct Mutex<T>(primitives::Mutex<T>);

impl<T> Mutex<T> {
    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Makes `stored` wake the same task as `current`, and returns the waker that it replaces.
///
/// Drop that one with no lock held: it may be the last reference to a task that owns a guard.
#[must_use]
pub(crate) fn refresh(stored: &mut Waker, current: &Waker) -> Option<Waker> {
    (!stored.will_wake(current)).then(|| std::mem::replace(stored, current.clone()))
}
