//! One shared resource per key: created once, and closed once after its last user.
//!
//! A [`Manager`] says how to create and close a resource. A [`ResourceCache`] hands out [`Handle`]s.
//!
//! ```
//! use perkey::cache::{Handle, Manager, ResourceCache};
//!
//! struct Vms;
//! # struct Conn;
//! # impl Conn {
//! #     async fn dial(_: &str) -> std::io::Result<Self> { Ok(Self) }
//! #     async fn ping(&self) -> std::io::Result<()> { Ok(()) }
//! #     async fn hang_up(self) {}
//! # }
//!
//! impl Manager for Vms {
//!     type Key = String;
//!     type Resource = Conn;
//!     type Error = std::io::Error;
//!
//!     async fn create(&self, vm: &String) -> std::io::Result<Conn> {
//!         Conn::dial(vm).await
//!     }
//!
//!     async fn close(&self, _vm: &String, conn: Conn) {
//!         conn.hang_up().await;
//!     }
//! }
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let cache = ResourceCache::new(Vms);
//!
//! let conn = cache.get("vm-1").await?;
//! if conn.ping().await.is_err() {
//!     Handle::invalidate(&conn); // The next `get` dials again.
//! }
//!
//! drop(conn);
//! cache.shutdown().await;
//! # Ok(()) }
//! ```
//!
//! # What the cache promises
//!
//! - Creates, closes and checks run in a task for each resource, under no shared lock. One slow key
//!   delays no other, and a caller that gives up cancels nothing.
//! - Callers that ask for a key while it is being created share that create and its error. Errors are
//!   not cached. Two creates of one key never overlap.
//! - Nobody who asks after an invalidation receives what was cached or being created before it.
//! - Every resource that was created is closed exactly once, after its last handle is dropped, for as
//!   long as the runtime on which it was first asked for lives. When that runtime ends, the resource
//!   leaves the cache and is only dropped.
//! - A create runs in the `tracing` span of the caller that started it. A close runs in the span of
//!   the caller that invalidated the resource or shut the cache down, if there was one.

mod builder;
mod capacity;
mod entries;
mod error;
mod handle;
mod keeper;
mod latch;
mod manager;
mod slot;
mod stats;
mod upkeep;

use std::borrow::Borrow;
use std::fmt;
use std::future::Pending;
use std::hash::Hash;
use std::sync::Arc;

pub use builder::Builder;
use entries::{Entries, Found};
pub use error::Error;
pub use handle::Handle;
pub use manager::Manager;
use stats::Cause;
pub use stats::Stats;

/// A cache of one resource per key. Clones share it. See [the module's page](self) for an example.
///
/// Dropping the last clone starts a [`shutdown`](Self::shutdown) without waiting for it.
pub struct ResourceCache<M: Manager> {
    entries: Arc<Entries<M>>,
    _open: Arc<ShutDownOnDrop<M>>,
}

/// Handles and tasks keep `Entries` alive too, so its own `Drop` would come too late.
struct ShutDownOnDrop<M: Manager>(Arc<Entries<M>>);

impl<M: Manager> Drop for ShutDownOnDrop<M> {
    fn drop(&mut self) {
        self.0.begin_shutdown();
    }
}

impl<M: Manager> ResourceCache<M> {
    /// Makes a cache that keeps each resource until it is invalidated.
    ///
    #[doc = example!("assert!(cache.is_empty());")]
    pub fn new(manager: M) -> Self {
        Self::builder(manager).build()
    }

    /// Starts a cache with limits, time-outs or health checks.
    ///
    #[doc = example!("let cache = ResourceCache::builder(Vms).capacity(100).build();")]
    pub fn builder(manager: M) -> Builder<M> {
        Builder::new(manager)
    }

    /// Returns the key's resource, and creates it first if need be.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future does not stop the create. Its result is cached for the next caller.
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
    pub async fn get<Q>(&self, key: &Q) -> Result<Handle<M>, Error<M::Error>>
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = M::Key> + ?Sized,
    {
        match self.entries.find(key, None::<Pending<_>>)? {
            Found::Ready(usage) => Ok(Handle::new(usage)),
            Found::Creating(flight) => flight.wait().await.map(Handle::new),
        }
    }

    /// Like [`get`](Self::get), with `create` in the place of [`Manager::create`].
    ///
    /// If the resource is cached or being created, `create` is dropped without being polled.
    ///
    /// # Cancel safety
    ///
    /// Once the future has been polled, dropping it does not stop `create`.
    ///
    /// # Panics
    ///
    /// If it has to start `create` outside a tokio runtime.
    ///
    #[doc = example!(
        "let conn = cache.get_with(\"vm-1\", async { Ok(Conn { port: 22 }) }).await?;",
        "assert_eq!(cache.get(\"vm-1\").await?.port, 22);"
    )]
    pub async fn get_with<Q>(
        &self,
        key: &Q,
        create: impl Future<Output = Result<M::Resource, M::Error>> + Send + 'static,
    ) -> Result<Handle<M>, Error<M::Error>>
    where
        M::Key: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = M::Key> + ?Sized,
    {
        match self.entries.find(key, Some(create))? {
            Found::Ready(usage) => Ok(Handle::new(usage)),
            Found::Creating(flight) => flight.wait().await.map(Handle::new),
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
        self.entries.peek(key).map(Handle::new)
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
        self.entries.list().into_iter().map(Handle::new).collect()
    }

    /// Takes out whatever is cached or being created for `key`, and says whether there was anything.
    ///
    /// The resource is closed after its last handle is dropped. A create goes on, and those who were
    /// already waiting for it get its result. After a failure of a resource that you hold, prefer
    /// [`Handle::invalidate`], which cannot hit its replacement.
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
        self.entries.invalidate(key)
    }

    /// Invalidates every key.
    ///
    #[doc = example!("cache.get(\"vm-1\").await?;", "cache.invalidate_all();", "assert!(cache.is_empty());")]
    pub fn invalidate_all(&self) {
        self.entries.retire_all(Cause::Invalidated);
    }

    /// Refuses further calls with [`Error::ShutDown`], and returns when every resource is closed.
    ///
    /// That means waiting for running creates and for every handle, so drop your own first.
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
        self.entries.begin_shutdown();
        self.entries.all_closed.wait().await;
    }

    /// How many resources are cached. Those being created or waiting to be closed are not.
    ///
    #[doc = example!("cache.get(\"vm-1\").await?;", "assert_eq!(cache.len(), 1);")]
    pub fn len(&self) -> usize {
        self.entries.len()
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
        self.entries.stats()
    }

    /// The manager that the cache was made with.
    ///
    #[doc = example!("let vms: &Vms = cache.manager();")]
    pub fn manager(&self) -> &M {
        &self.entries.manager
    }
}

impl<M: Manager> Clone for ResourceCache<M> {
    fn clone(&self) -> Self {
        Self { entries: Arc::clone(&self.entries), _open: Arc::clone(&self._open) }
    }
}

impl<M: Manager> fmt::Debug for ResourceCache<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResourceCache").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// A doc example in which `cache` is a `ResourceCache<Vms>` of `Conn`s.
macro_rules! example {
    ($($line:literal),*) => {
        concat!(
            "```\n",
            "# use {perkey::cache::*, std::time::Duration};\n",
            "# struct Vms;\n",
            "# #[derive(Debug)] struct Conn { port: u16 }\n",
            "# impl Manager for Vms {\n",
            "#     type Key = String; type Resource = Conn; type Error = std::io::Error;\n",
            "#     async fn create(&self, _: &String) -> std::io::Result<Conn> { Ok(Conn { port: 80 }) }\n",
            "#     async fn close(&self, _: &String, _: Conn) {}\n",
            "# }\n",
            "# #[tokio::main(flavor = \"current_thread\")] async fn main() -> Result<(), Box<dyn std::error::Error>> {\n",
            "# let cache = ResourceCache::new(Vms);\n",
            $($line, "\n",)*
            "# Ok(()) }\n",
            "```"
        )
    };
}
use example;
