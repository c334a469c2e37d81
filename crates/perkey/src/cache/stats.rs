//! The cache's counters.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::example::example;

/// Totals since the cache was made. While it is in use, they are not all read at one instant.
///
#[doc = example!(
    "cache.get(\"vm-1\").await?;",
    "cache.get(\"vm-1\").await?;",
    "let stats = cache.stats();",
    "assert_eq!((stats.misses, stats.hits, stats.created - stats.closed), (1, 1, 1));"
)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Calls that found their resource ready.
    pub hits: u64,
    /// Calls that started or joined a create.
    pub misses: u64,
    /// Resources that were created or inserted.
    pub created: u64,
    /// Creates that failed, panicked or timed out.
    pub create_failures: u64,
    /// Closes that ended, even in a panic.
    pub closed: u64,
    /// Resources and creates that were invalidated.
    pub invalidated: u64,
    /// Resources evicted after the idle time.
    pub evicted_idle: u64,
    /// Resources evicted at the maximum age.
    pub evicted_aged: u64,
    /// Resources evicted to keep within the capacity.
    pub evicted_for_capacity: u64,
    /// Resources evicted because they were broken, or their check failed, panicked or timed out.
    pub evicted_unhealthy: u64,
}

/// Why an entry leaves the cache.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    Invalidated,
    Idle,
    Aged,
    Capacity,
    Unhealthy,
    CreateFailed,
    ShutDown,
}

#[derive(Default)]
pub(super) struct Counter(AtomicU64);

impl Counter {
    pub(super) fn add(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// Hits and misses are not here: each shard counts its own, under the lock that a call takes anyway.
#[derive(Default)]
pub(super) struct Counters {
    pub(super) created: Counter,
    pub(super) create_failures: Counter,
    pub(super) closed: Counter,
    /// Hits on a resource that was then not handed out.
    pub(super) rejected_hits: Counter,
    /// The most hits yet reported, so that taking off the rejected ones never makes the figure fall.
    reported_hits: AtomicU64,
    left: [Counter; Cause::ShutDown as usize + 1],
}

impl Counters {
    pub(super) fn left(&self, cause: Cause) -> &Counter {
        &self.left[cause as usize]
    }

    pub(super) fn read(&self, hits: u64, misses: u64) -> Stats {
        let closed = self.closed.get();
        let hits = hits.saturating_sub(self.rejected_hits.get());
        Stats {
            hits: self.reported_hits.fetch_max(hits, Relaxed).max(hits),
            misses,
            // Users subtract `closed` from `created`, so the two separate reads must not make that negative.
            created: self.created.get().max(closed),
            create_failures: self.create_failures.get(),
            closed,
            invalidated: self.left(Cause::Invalidated).get(),
            evicted_idle: self.left(Cause::Idle).get(),
            evicted_aged: self.left(Cause::Aged).get(),
            evicted_for_capacity: self.left(Cause::Capacity).get(),
            evicted_unhealthy: self.left(Cause::Unhealthy).get(),
        }
    }
}
