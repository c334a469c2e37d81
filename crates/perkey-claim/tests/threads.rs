//! Alone in its process, because it counts the process's threads and descriptors.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use futures_util::future::join_all;
use perkey_claim::Store;

#[tokio::test]
async fn cancelled_waits_leak_no_thread_and_no_descriptor() {
    let count =
        || ["task", "fd"].map(|of| std::fs::read_dir(format!("/proc/self/{of}")).unwrap().count());
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(folder.path()).await.unwrap();
    let _claim = store.claim("k").acquire().await.unwrap();

    let before = count();
    let wait = |_| tokio::time::timeout(Duration::from_millis(50), store.claim("k").acquire());
    assert!(join_all((0..200).map(wait)).await.iter().all(Result::is_err));
    let after = count();
    assert!(after[0] <= before[0] && after[1] <= before[1], "{before:?} became {after:?}");
}
