//! What the clones of a cache own together. Handles and tasks keep only its `Shared` alive, so dropping
//! this is the moment at which the cache is dropped.

use std::borrow::Borrow;
use std::sync::Arc;

use super::create::{Create, Existing, NotStarted};
use super::flight::Flight;
use super::manager::Manager;
use super::options::Options;
use super::runtime::Runtimes;
use super::shared::Shared;
use crate::key::ToKey;

pub(super) struct Inner<M: Manager> {
    pub(super) shared: Arc<Shared<M>>,
    runtimes: Runtimes<M>,
}

impl<M: Manager> Inner<M> {
    pub(super) fn new(manager: M, options: Options) -> Self {
        Self { shared: Arc::new(Shared::new(manager, options)), runtimes: Runtimes::new() }
    }

    /// Gives the key an entry whose create belongs to the caller's runtime.
    pub(super) fn enter<Q>(
        &self,
        key: &Q,
        existing: Existing,
    ) -> Result<(Create<M>, Arc<Flight<M>>), NotStarted>
    where
        M::Key: Borrow<Q>,
        Q: ToKey<M::Key> + ?Sized,
    {
        // Checked first, so that a cache that has shut down does not panic outside a runtime.
        if self.shared.is_shut_down() {
            return Err(NotStarted::ShutDown);
        }
        let runtime = self.runtimes.current(&self.shared).ok_or(NotStarted::ShutDown)?;
        Create::enter(runtime, key, existing)
    }
}

impl<M: Manager> Drop for Inner<M> {
    fn drop(&mut self) {
        self.shared.begin_shutdown();
    }
}
