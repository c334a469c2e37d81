//! Many readers or one writer per key.

use super::face::prelude::*;
use super::table::{ALL, Table};

/// A read-write lock for each key, which exists only while that key is held or awaited.
///
/// Readers and writers share one queue, so neither can starve the other. A reader that arrives
/// behind a waiting writer waits too, even if it already holds the key for reading. See
/// [the crate's page](crate#what-every-lock-promises) for the other promises.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let files = perkey::KeyedRwLock::<String>::new();
///
/// let readers = (files.read("index").await, files.read("index").await);
/// assert!(files.try_write("index").is_none());
/// drop(readers);
///
/// let _writer = files.write("index").await;
/// assert!(files.try_read("index").is_none());
/// # }
/// ```
pub struct KeyedRwLock<K> {
    table: Table<K>,
}

impl<K> KeyedRwLock<K> {
    /// Makes a lock with no key held.
    ///
    /// ```
    /// assert!(perkey::KeyedRwLock::<u64>::new().is_empty());
    /// ```
    pub fn new() -> Self {
        Self { table: Table::new(ALL) }
    }
}

impl<K> Default for KeyedRwLock<K> {
    fn default() -> Self {
        Self::new()
    }
}

access! {
    KeyedRwLock, "perkey::KeyedRwLock::<String>::new()", "shared use of a key", permits: 1,
    guards: KeyedReadGuard OwnedKeyedReadGuard,
    waiting: read read_owned read_many read_many_owned,
    trying: try_read try_read_owned try_read_many,
    blocking: blocking_read blocking_read_owned blocking_read_many blocking_read_timeout,
}

access! {
    KeyedRwLock, "perkey::KeyedRwLock::<String>::new()", "sole use of a key", permits: ALL,
    guards: KeyedWriteGuard OwnedKeyedWriteGuard,
    waiting: write write_owned write_many write_many_owned,
    trying: try_write try_write_owned try_write_many,
    blocking: blocking_write blocking_write_owned blocking_write_many blocking_write_timeout,
}

lock_type!(KeyedRwLock, "perkey::KeyedRwLock::<String>::new()", blocking_write);
