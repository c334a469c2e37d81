//! What the user supplies.

use std::hash::Hash;

/// Creates, checks and closes one kind of resource. Write the methods as `async fn`s.
///
/// They are called for many keys at once. [The module's page](super) has an example.
pub trait Manager: Send + Sync + 'static {
    /// Names a resource.
    type Key: Hash + Eq + Clone + Send + Sync + 'static;
    /// What handles deref to.
    type Resource: Send + Sync + 'static;
    /// Why a create fails. If it implements [`std::error::Error`], so does [`Error`](super::Error).
    type Error: Send + Sync + 'static;

    /// Makes the resource of `key`. A panic reaches the callers as [`Error::Panicked`](super::Error::Panicked).
    ///
    /// # Cancel safety
    ///
    /// The future is dropped when the [create time-out](super::Builder::create_timeout) passes, so
    /// whatever it has half built must clean up on drop.
    fn create(
        &self,
        key: &Self::Key,
    ) -> impl Future<Output = Result<Self::Resource, Self::Error>> + Send;

    /// Disposes of a resource that has left the cache and has no handles. A panic is logged.
    ///
    /// # Cancel safety
    ///
    /// The cache never cancels a close, and [`shutdown`](super::ResourceCache::shutdown) waits for it.
    fn close(&self, key: &Self::Key, resource: Self::Resource) -> impl Future<Output = ()> + Send;

    /// Says whether a cached resource is still good, once per [check interval](super::Builder::check_interval).
    ///
    /// `false` or a panic evicts it. It stays in use meanwhile. By default every resource is good.
    ///
    /// # Cancel safety
    ///
    /// The future is dropped if the resource leaves the cache or the
    /// [check time-out](super::Builder::check_timeout) passes.
    fn check(
        &self,
        key: &Self::Key,
        resource: &Self::Resource,
    ) -> impl Future<Output = bool> + Send {
        let _ = (key, resource);
        async { true }
    }
}
