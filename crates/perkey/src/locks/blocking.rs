//! Waits for a place on a plain thread.

use std::sync::Arc;
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use super::place::Place;
use super::table::HasTable;
use crate::sync::atomic::{AtomicBool, Ordering};
use crate::sync::{MODELLED, thread};

/// A short hold ends sooner than a thread can sleep and wake, so look a few times first.
const SPINS: u32 = if MODELLED { 0 } else { 200 };

struct Sleeper {
    thread: thread::Thread,
    woken: AtomicBool,
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::Release);
        self.thread.unpark();
    }
}

impl Sleeper {
    fn woken_soon(&self) -> bool {
        (0..SPINS).any(|_| {
            std::hint::spin_loop();
            self.woken.load(Ordering::Acquire)
        })
    }
}

impl<T: HasTable> Place<T> {
    /// Blocks until the permits are held, or for `timeout` if that is sooner.
    #[inline]
    pub(super) fn block(mut self, timeout: Option<Duration>) -> Self {
        if !self.is_held() {
            self.sleep(timeout);
        }
        self
    }

    #[cold]
    fn sleep(&mut self, timeout: Option<Duration>) {
        // A deadline too far off to represent is no deadline.
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let sleeper =
            Arc::new(Sleeper { thread: thread::current(), woken: AtomicBool::new(false) });
        let waker = Waker::from(Arc::clone(&sleeper));
        while self.poll(&waker).is_pending() {
            match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
                Some(Duration::ZERO) => return,
                _ if sleeper.woken_soon() => {}
                Some(left) => std::thread::park_timeout(left),
                None => thread::park(),
            }
        }
    }
}
