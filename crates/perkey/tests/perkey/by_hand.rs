//! Polls futures by hand, so that a test decides the order of events and sees each wake-up.

use std::hash::{Hash, Hasher};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, SeqCst);
    }
}

pub(crate) struct Task<'a, T> {
    future: Pin<Box<dyn Future<Output = T> + 'a>>,
    woken: Arc<Woken>,
}

impl<'a, T> Task<'a, T> {
    pub(crate) fn new(future: impl Future<Output = T> + 'a) -> Self {
        Self { future: Box::pin(future), woken: Arc::default() }
    }

    /// Polls a future that must have to wait.
    #[track_caller]
    pub(crate) fn waiting(future: impl Future<Output = T> + 'a) -> Self {
        let mut task = Self::new(future);
        assert!(task.poll().is_none(), "it did not wait");
        task
    }

    /// Polls with a new waker each time, so that waking an old one does not count.
    pub(crate) fn poll(&mut self) -> Option<T> {
        self.woken = Arc::default();
        match self.future.as_mut().poll(&mut Context::from_waker(&Waker::from(self.woken.clone())))
        {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    pub(crate) fn is_woken(&self) -> bool {
        self.woken.0.load(SeqCst)
    }

    #[track_caller]
    pub(crate) fn finish(mut self) -> T {
        assert!(self.is_woken(), "it was not woken");
        self.poll().expect("it is still waiting")
    }
}

/// Keys that all share one hash, and so one shard, and that can panic in one of their traits.
#[derive(Debug)]
pub(crate) enum CollidingKey {
    Plain(u8),
    PanicsInHash,
    PanicsInEq,
    PanicsInClone,
}

impl Hash for CollidingKey {
    fn hash<H: Hasher>(&self, _: &mut H) {
        assert!(!matches!(self, Self::PanicsInHash));
    }
}

impl PartialEq for CollidingKey {
    fn eq(&self, other: &Self) -> bool {
        assert!(!matches!(self, Self::PanicsInEq) && !matches!(other, Self::PanicsInEq));
        matches!((self, other), (Self::Plain(a), Self::Plain(b)) if a == b)
    }
}

impl Eq for CollidingKey {}

impl Clone for CollidingKey {
    fn clone(&self) -> Self {
        match self {
            Self::Plain(n) => Self::Plain(*n),
            Self::PanicsInHash => Self::PanicsInHash,
            Self::PanicsInEq => Self::PanicsInEq,
            Self::PanicsInClone => panic!("in clone"),
        }
    }
}
