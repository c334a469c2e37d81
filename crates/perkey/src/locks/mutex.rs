//! One holder per key.

use super::face::prelude::*;
use super::table::Table;

/// A mutex for each key, which exists only while that key is held or awaited.
///
/// It guards no data of its own. Use it for work on something that the key names: a file, a row, a
/// load balancer. See [the crate's page](crate#what-every-lock-promises) for what it promises.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let accounts = perkey::KeyedMutex::<u64>::new();
///
/// let transfer = accounts.lock_many([&42, &7]).await;
/// assert!(accounts.try_lock(&7).is_none());
/// drop(transfer);
///
/// let _deposit = accounts.lock(&7).await;
/// # }
/// ```
pub struct KeyedMutex<K> {
    table: Table<K>,
}

impl<K> KeyedMutex<K> {
    /// Makes a mutex with no key held.
    ///
    /// ```
    /// use std::{path::PathBuf, sync::LazyLock};
    ///
    /// static FILES: LazyLock<perkey::KeyedMutex<PathBuf>> = LazyLock::new(perkey::KeyedMutex::new);
    /// assert!(FILES.is_empty());
    /// ```
    pub fn new() -> Self {
        Self { table: Table::new(1) }
    }
}

impl<K> Default for KeyedMutex<K> {
    fn default() -> Self {
        Self::new()
    }
}

access! {
    KeyedMutex, "perkey::KeyedMutex::<String>::new()", "sole use of a key", permits: 1,
    guards: KeyedMutexGuard OwnedKeyedMutexGuard,
    waiting: lock lock_owned lock_many lock_many_owned,
    trying: try_lock try_lock_owned try_lock_many,
    blocking: blocking_lock blocking_lock_owned blocking_lock_many blocking_lock_timeout,
}

lock_type!(KeyedMutex, "perkey::KeyedMutex::<String>::new()", blocking_lock);
