//! Waiting on a condition.

use std::time::{Duration, Instant};

/// How long a wait lasts before it fails the test. Only a failing test pays for it, so it allows for a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The pause before the next look, which grows with the time already spent.
fn pause(what: &str, started: Instant) -> Duration {
    let waited = started.elapsed();
    assert!(waited < PATIENCE, "waited {PATIENCE:?} in vain for: {what}");
    (waited / 10).clamp(Duration::from_millis(2), Duration::from_millis(100))
}

/// Blocks until `probe` gives a value. Panics after [`PATIENCE`], naming `what`.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        match probe() {
            Some(value) => return value,
            None => std::thread::sleep(pause(what, started)),
        }
    }
}

/// Blocks until `condition` holds. Panics after [`PATIENCE`], naming `what`.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// [`wait_for`] on tokio: `eventually_some("a holder", async || holder().await).await`.
pub async fn eventually_some<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        match probe().await {
            Some(value) => return value,
            None => tokio::time::sleep(pause(what, started)).await,
        }
    }
}

/// [`wait_until`] on tokio: `eventually("the key is free", async || is_free().await).await`.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    eventually_some(what, async || condition().await.then_some(())).await;
}
