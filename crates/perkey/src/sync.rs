//! The primitives that the crate is built from. `--cfg loom` swaps them for loom's, so that the
//! models run the shipped code.

use std::panic::{RefUnwindSafe, UnwindSafe};
use std::task::Waker;

#[cfg(all(test, loom))]
pub(crate) use loom::{
    sync::{Mutex as Raw, MutexGuard, atomic},
    thread,
};
#[cfg(not(all(test, loom)))]
pub(crate) use {
    spin::mutex::{SpinMutex as Raw, SpinMutexGuard as MutexGuard},
    std::{sync::atomic, thread},
};

#[cfg(all(test, loom, feature = "cache"))]
pub(crate) use loom::cell::UnsafeCell;

/// The standard cell, with the methods of loom's.
#[cfg(all(not(all(test, loom)), feature = "cache"))]
#[derive(Default)]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(all(not(all(test, loom)), feature = "cache"))]
impl<T> UnsafeCell<T> {
    #[inline(always)]
    pub(crate) fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// A model must take the same path on every run.
#[cfg(all(test, loom))]
pub(crate) type HashState = foldhash::fast::FixedState;
#[cfg(not(all(test, loom)))]
pub(crate) type HashState = foldhash::fast::RandomState;

/// Whether this build runs under the model checker.
pub(crate) const MODELLED: bool = cfg!(all(test, loom));

/// A mutex for short sections, without poisoning. Its users keep their data valid wherever a key's
/// code can panic.
///
/// Nobody is woken when it is unlocked, which makes that a plain store. A contender spins briefly and
/// then sleeps between tries, so a holder that was pre-empted gets the processor back.
#[derive(Default)]
pub(crate) struct Mutex<T>(Raw<T>);

impl<T> UnwindSafe for Mutex<T> {}
impl<T> RefUnwindSafe for Mutex<T> {}

#[cfg(not(all(test, loom)))]
impl<T> Mutex<T> {
    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.try_lock().unwrap_or_else(|| self.lock_contended())
    }

    #[cold]
    fn lock_contended(&self) -> MutexGuard<'_, T> {
        const SLEEP: std::time::Duration = std::time::Duration::from_micros(50);
        let mut backoff = Backoff::new();
        loop {
            if !backoff.spin() {
                thread::sleep(SLEEP);
            }
            if !self.0.is_locked()
                && let Some(guard) = self.0.try_lock()
            {
                return guard;
            }
        }
    }
}

#[cfg(all(test, loom))]
impl<T> Mutex<T> {
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

/// Spins between the tries of a contended operation, twice as long each time.
pub(crate) struct Backoff {
    spins: u32,
}

impl Backoff {
    const FIRST: u32 = 4;
    /// All rounds together take some tens of microseconds, about as long as a sleep and a wake-up.
    const LAST: u32 = if MODELLED { 0 } else { 512 };

    pub(crate) fn new() -> Self {
        Self { spins: Self::FIRST }
    }

    /// Returns `false` at once when it is time to stop spinning.
    pub(crate) fn spin(&mut self) -> bool {
        if self.spins > Self::LAST {
            return false;
        }
        (0..self.spins).for_each(|_| std::hint::spin_loop());
        self.spins *= 2;
        true
    }
}

/// Makes `stored` wake the same task as `current`, and returns the waker that it replaces.
///
/// Drop that one with no lock held: it may be the last reference to a task that owns a guard.
#[must_use]
pub(crate) fn refresh(stored: &mut Waker, current: &Waker) -> Option<Waker> {
    (!stored.will_wake(current)).then(|| std::mem::replace(stored, current.clone()))
}
