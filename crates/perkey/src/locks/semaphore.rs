//! Up to a fixed number of holders per key.

use super::face::prelude::*;
use super::table::Table;

/// A semaphore for each key, which exists only while that key is held or awaited.
///
/// Every key has the same number of permits, and a caller takes one. See
/// [the crate's page](crate#what-every-lock-promises) for what it promises.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let requests = perkey::KeyedSemaphore::<String>::new(2);
///
/// let _two = (requests.acquire("tenant-a").await, requests.acquire("tenant-a").await);
/// assert!(requests.try_acquire("tenant-a").is_none());
/// assert!(requests.try_acquire("tenant-b").is_some());
/// # }
/// ```
pub struct KeyedSemaphore<K> {
    table: Table<K>,
}

impl<K> KeyedSemaphore<K> {
    /// Makes a semaphore that admits `permits` holders of each key.
    ///
    /// # Panics
    ///
    /// If `permits` is 0, since every caller would wait for ever.
    ///
    /// ```
    /// assert!(perkey::KeyedSemaphore::<u64>::new(8).is_empty());
    /// ```
    #[track_caller]
    pub fn new(permits: usize) -> Self {
        assert!(permits > 0, "a KeyedSemaphore needs at least one permit per key");
        Self { table: Table::new(permits) }
    }
}

access! {
    KeyedSemaphore, "perkey::KeyedSemaphore::<String>::new(2)", "one of a key's permits", permits: 1,
    guards: KeyedPermit OwnedKeyedPermit,
    waiting: acquire acquire_owned acquire_many acquire_many_owned,
    trying: try_acquire try_acquire_owned try_acquire_many,
    blocking: blocking_acquire blocking_acquire_owned blocking_acquire_many blocking_acquire_timeout,
}

lock_type!(KeyedSemaphore, "perkey::KeyedSemaphore::<String>::new(2)", blocking_acquire);
