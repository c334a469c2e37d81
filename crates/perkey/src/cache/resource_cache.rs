//! The cache's public calls.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use super::create::Existing;
use super::error::{Error, InsertError};
use super::example::example;
use super::get::{FromManager, Get};
use super::handle::Handle;
use super::inner::Inner;
use super::manager::Manager;
use super::options::Options;
use super::send_sync::SendSync;
use super::slot::SlotRef;
use super::stats::{Cause, Stats};
use crate::key::ToKey;

/// A cache of one resource per key. Clones share it. See [the module's page](super) for an example.
///
/// Dropping the last clone starts a [`shutdown`](Self::shutdown) without waiting for it.
pub struct ResourceCache<M: Manager> {
    inner: SendSync<Arc<Inner<M>>>,
}

impl<M: Manager> ResourceCache<M> {
    pub(super) fn with_options(manager: M, options: Options) -> Self {
        Self { inner: SendSync::new(Arc::new(Inner::new(manager, options))) }
    }

    /// Returns the key's resource, and creates it first if need be.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future does not stop the create, unless that has been invalidated and has no other
    /// caller. Its result is cached for the next caller.
    ///
    /// # Panics
    ///
    /// If it has to start a create outside a tokio runtime.
    ///
    #[doc = example!(
        "let (first, second) = tokio::try_join!(cache.get(\"vm-1\"), cache.get(\"vm-1\"))?;",
        "assert_eq!(cache.stats().created, 1);"
    )]
    #[inline]
    pub fn get<Q>(&self, key: &Q) -> impl Future<Output = Result<Handle<M>, Error<M::Error>>>
    where
        M::Key: Borrow<Q>,
        Q: ToKey<M::Key> + ?Sized,
    {
        Get::new(&self.inner, key, FromManager)
    }

    /// Like [`get`](Self::get), with `create` in the place of [`Manager::create`].
    ///
    /// If the resource is cached or being created, `create` is not polled, and is dropped when the call
    /// ends.
    ///
    /// # Cancel safety
    ///
    /// Once `create` has started, it goes on as that of [`get`](Self::get) does.
    ///
    /// # Panics
    ///
    /// If it has to start `create` outside a tokio runtime.
    ///
    #[doc = example!(
        "let conn = cache.get_with(\"vm-1\", async { Ok(Conn { port: 22 }) }).await?;",
        "assert_eq!(cache.get(\"vm-1\").await?.port, 22);"
    )]
    #[inline]
    pub fn get_with<Q>(
        &self,
        key: &Q,
        create: impl Future<Output = Result<M::Resource, M::Error>> + Send + 'static,
    ) -> impl Future<Output = Result<Handle<M>, Error<M::Error>>>
    where
        M::Key: Borrow<Q>,
        Q: ToKey<M::Key> + ?Sized,
    {
        Get::new(&self.inner, key, Some(create))
    }

    /// Caches a resource that was made elsewhere, such as an accepted connection. It is closed like
    /// any other. Whatever was cached or being created for `key` is [invalidated](Self::invalidate).
    ///
    /// This never waits, even in an [exclusive](super::Builder::exclusive) cache, since `resource`
    /// exists already. The key's next create then waits for both closes.
    ///
    /// # Errors
    ///
    /// If the cache has shut down. The error has the resource.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    ///
    #[doc = example!(
        "let old = cache.get(\"vm-1\").await?;",
        "cache.insert(\"vm-1\", Conn { port: 22 })?;",
        "assert_eq!((old.port, cache.get(\"vm-1\").await?.port), (80, 22));"
    )]
    pub fn insert<Q>(
        &self,
        key: &Q,
        resource: M::Resource,
    ) -> Result<Handle<M>, InsertError<M::Resource>>
    where
        M::Key: Borrow<Q>,
        Q: ToKey<M::Key> + ?Sized,
    {
        match self.inner.enter(key, Existing::Replace) {
            Ok((create, _flight)) => Ok(Handle::new(create.publish(resource))),
            Err(_) => Err(InsertError(resource)),
        }
    }

    /// Returns the key's resource if it is ready, as [`entries`](Self::entries) would.
    ///
    #[doc = example!(
        "assert!(cache.peek(\"vm-1\").is_none());",
        "cache.get(\"vm-1\").await?;",
        "assert!(cache.peek(\"vm-1\").is_some());"
    )]
    pub fn peek<Q>(&self, key: &Q) -> Option<Handle<M>>
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let shared = &self.inner.shared;
        shared
            .table
            .peek(key)
            .filter(|slot| shared.eviction_cause(slot, shared.now()).is_none())
            .map(Handle::new)
    }

    /// Lists the resources that are ready, in no particular order. It creates nothing.
    ///
    /// These handles do not count as use, so they save no resource from eviction. Like any handle,
    /// they delay its close.
    ///
    #[doc = example!(
        "cache.get(\"vm-1\").await?;",
        "assert_eq!(Handle::key(&cache.entries()[0]), \"vm-1\");"
    )]
    pub fn entries(&self) -> Vec<Handle<M>> {
        let shared = &self.inner.shared;
        let mut ready = Vec::new();
        for shard in shared.table.each() {
            ready.extend(shard.ready().map(SlotRef::to_passive));
        }
        ready
            .into_iter()
            .filter(|slot| shared.eviction_cause(slot, shared.now()).is_none())
            .map(Handle::new)
            .collect()
    }

    /// Takes out whatever is cached or being created for `key`, and says whether there was anything.
    ///
    /// The resource is closed after its last handle is dropped. A create goes on for those who were
    /// already waiting for it, and is dropped as soon as none of them is left. After a failure of a
    /// resource that you hold, prefer [`Handle::invalidate`], which cannot hit its replacement.
    ///
    #[doc = example!(
        "cache.get(\"vm-1\").await?;",
        "assert!(cache.invalidate(\"vm-1\"));",
        "assert!(cache.is_empty());"
    )]
    pub fn invalidate<Q>(&self, key: &Q) -> bool
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.inner.shared.invalidate(key)
    }

    /// Invalidates the keys that `predicate` picks, and says how many they were.
    ///
    /// It is given each key with its resource, or with `None` if that is still being created. It runs
    /// under no lock, and a resource that has replaced the one that it saw is left alone.
    ///
    #[doc = example!(
        "tokio::try_join!(cache.get(\"eu/vm-1\"), cache.get(\"us/vm-2\"))?;",
        "assert_eq!(cache.invalidate_if(|vm, _conn| vm.starts_with(\"eu/\")), 1);",
        "assert!(cache.peek(\"eu/vm-1\").is_none() && cache.peek(\"us/vm-2\").is_some());"
    )]
    pub fn invalidate_if(
        &self,
        mut predicate: impl FnMut(&M::Key, Option<&M::Resource>) -> bool,
    ) -> usize {
        let shared = &self.inner.shared;
        let mut slots = Vec::new();
        for shard in shared.table.each() {
            let creating = shard.creating().map(|(slot, _)| slot);
            slots.extend(shard.ready().chain(creating).map(SlotRef::to_passive));
        }
        slots
            .into_iter()
            .filter(|slot| predicate(&slot.key, slot.resource.get()))
            .filter(|slot| shared.remove(slot, Cause::Invalidated))
            .count()
    }

    /// Invalidates every key.
    ///
    #[doc = example!("cache.get(\"vm-1\").await?;", "cache.invalidate_all();", "assert!(cache.is_empty());")]
    pub fn invalidate_all(&self) {
        self.inner.shared.invalidate_all();
    }

    /// Refuses further calls with [`Error::ShutDown`], and returns when every resource is closed.
    ///
    /// That means waiting for running creates and for every handle, so drop your own first. To
    /// abandon the creates instead, call [`invalidate_all`](Self::invalidate_all), before or during the wait.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, the shutdown goes on without it. Call again to wait again.
    ///
    #[doc = example!(
        "cache.get(\"vm-1\").await?;",
        "cache.shutdown().await;",
        "assert_eq!(cache.stats().closed, 1);"
    )]
    pub async fn shutdown(&self) {
        self.inner.shared.begin_shutdown();
        let all_closed = self.inner.shared.all_closed.wait();
        all_closed.await;
    }

    /// How many resources are cached. Those being created or waiting to be closed are not.
    ///
    #[doc = example!("cache.get(\"vm-1\").await?;", "assert_eq!(cache.len(), 1);")]
    pub fn len(&self) -> usize {
        self.inner.shared.table.len()
    }

    /// Whether no resource is cached.
    ///
    #[doc = example!("assert!(cache.is_empty());")]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reads the counters.
    ///
    #[doc = example!("cache.get(\"vm-1\").await?;", "assert_eq!(cache.stats().misses, 1);")]
    pub fn stats(&self) -> Stats {
        let (hits, misses) = self.inner.shared.table.hits_and_misses();
        self.inner.shared.counters.read(hits, misses)
    }

    /// The manager that the cache was made with.
    ///
    #[doc = example!("let vms: &Vms = cache.manager();")]
    pub fn manager(&self) -> &M {
        &self.inner.shared.manager
    }
}

impl<M: Manager> Clone for ResourceCache<M> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone() }
    }
}

impl<M: Manager> fmt::Debug for ResourceCache<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResourceCache").field("len", &self.len()).finish_non_exhaustive()
    }
}
