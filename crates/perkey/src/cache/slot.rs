//! The identity of one resource, from before its create to its close, and its keeper's mailbox.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::{Context, Poll, Waker};

use tracing::Span;

use super::Manager;
use super::entries::Entries;
use crate::sync::Mutex;

pub(super) struct Slot<M: Manager> {
    pub(super) entries: Arc<Entries<M>>,
    pub(super) key: M::Key,
    pub(super) hash: u64,
    /// Its place in the eviction order, or 0. Used only under that order's lock.
    pub(super) rank: AtomicU64,
    mailbox: Mutex<Mailbox<M::Resource>>,
}

pub(super) struct Mail<R> {
    /// Present once the entry has left the cache: the span of whoever took it out.
    pub(super) retired: Option<Span>,
    /// The handles that saved the resource from eviction are gone.
    pub(super) released: bool,
    /// Present once the last handle is gone.
    pub(super) returned: Option<R>,
}

pub(super) enum News {
    Retired(Span),
    Released,
}

impl<R> Mail<R> {
    pub(super) fn news(&mut self) -> Option<News> {
        let released = std::mem::take(&mut self.released).then_some(News::Released);
        self.retired.take().map(News::Retired).or(released)
    }
}

struct Mailbox<R> {
    mail: Mail<R>,
    /// Absent while the keeper is not waiting for mail.
    keeper: Option<Waker>,
}

impl<R> Default for Mailbox<R> {
    fn default() -> Self {
        Self { mail: Mail { retired: None, released: false, returned: None }, keeper: None }
    }
}

impl<M: Manager> Slot<M> {
    pub(super) fn new(entries: Arc<Entries<M>>, key: M::Key, hash: u64) -> Self {
        Self { entries, key, hash, rank: AtomicU64::new(0), mailbox: Mutex::default() }
    }

    pub(super) fn post(&self, write: impl FnOnce(&mut Mail<M::Resource>)) {
        let mut mailbox = self.mailbox.lock();
        write(&mut mailbox.mail);
        let keeper = mailbox.keeper.take();
        drop(mailbox);
        if let Some(keeper) = keeper {
            keeper.wake();
        }
    }

    /// Is ready when `read` finds what it wants. For the keeper alone.
    pub(super) fn poll<T>(
        &self,
        cx: &Context<'_>,
        read: impl FnOnce(&mut Mail<M::Resource>) -> Option<T>,
    ) -> Poll<T> {
        let mut mailbox = self.mailbox.lock();
        let found = read(&mut mailbox.mail);
        match &mut mailbox.keeper {
            keeper if found.is_some() => *keeper = None,
            Some(keeper) => keeper.clone_from(cx.waker()),
            keeper => *keeper = Some(cx.waker().clone()),
        }
        found.map_or(Poll::Pending, Poll::Ready)
    }
}
