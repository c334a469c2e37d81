//! Who has a resource. Two reference counts tell two things apart:
//!
//! ```text
//! the entry, handles from `get` ──▶ Usage ──┐
//! each handle from a listing ─────▶ Usage ──┼──▶ Instance ──▶ the resource
//! the keeper, while it is cached ───────────┘
//! ```
//!
//! A resource is in use while the entry shares its `Usage`, and is closed when its `Instance` drops.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use super::slot::Slot;
use super::stats::Cause;
use super::{Manager, example};
use crate::sync::primitives::Arc as Counted;

pub(super) struct Instance<M: Manager> {
    pub(super) slot: Arc<Slot<M>>,
    /// Absent only while this is being dropped.
    resource: Option<M::Resource>,
}

impl<M: Manager> Instance<M> {
    pub(super) fn new(slot: Arc<Slot<M>>, resource: M::Resource) -> Counted<Self> {
        Counted::new(Self { slot, resource: Some(resource) })
    }

    #[inline]
    pub(super) fn resource(&self) -> &M::Resource {
        self.resource.as_ref().expect("an instance keeps its resource until it is dropped")
    }
}

impl<M: Manager> Drop for Instance<M> {
    fn drop(&mut self) {
        self.slot.post(|mail| mail.returned = self.resource.take());
    }
}

pub(super) struct Usage<M: Manager> {
    pub(super) instance: Counted<Instance<M>>,
    /// Whether a handle was dropped since the keeper last looked.
    pub(super) used: AtomicBool,
    /// The eviction order's clock at the last use. Absent if the cache has no capacity.
    pub(super) last_use: Option<AtomicU64>,
    /// Whether the keeper is to be told when the last of these handles is gone.
    pub(super) watched: AtomicBool,
}

impl<M: Manager> Usage<M> {
    pub(super) fn new(instance: &Counted<Instance<M>>, ranked: bool) -> Counted<Self> {
        Counted::new(Self {
            instance: Counted::clone(instance),
            used: AtomicBool::new(false),
            last_use: ranked.then(AtomicU64::default),
            watched: AtomicBool::new(false),
        })
    }
}

impl<M: Manager> Drop for Usage<M> {
    fn drop(&mut self) {
        if *self.watched.get_mut() {
            self.instance.slot.post(|mail| mail.released = true);
        }
    }
}

/// A share in a resource, which is not closed while any handle to it exists.
///
/// It derefs to the resource. Its own functions are called as `Handle::key(&handle)`, so that they
/// hide none of the resource's methods. It can be dropped on any thread, inside a runtime or not.
///
#[doc = example!(
    "let conn = cache.get(\"vm-1\").await?;",
    "let same = conn.clone();",
    "tokio::spawn(async move { assert_eq!(same.port, 80) }).await?;"
)]
pub struct Handle<M: Manager> {
    usage: Counted<Usage<M>>,
}

impl<M: Manager> Handle<M> {
    #[inline]
    pub(super) fn new(usage: Counted<Usage<M>>) -> Self {
        Self { usage }
    }

    /// The resource's key.
    ///
    #[doc = example!("assert_eq!(Handle::key(&cache.get(\"vm-1\").await?), \"vm-1\");")]
    pub fn key(this: &Self) -> &M::Key {
        &this.usage.instance.slot.key
    }

    /// Takes this very resource out of the cache, and says whether it was still there.
    ///
    /// A newer resource of the same key is left alone, so many users can report one failure and cause
    /// only one new create. The handle stays valid.
    ///
    #[doc = example!(
        "let old = cache.get(\"vm-1\").await?;",
        "assert!(Handle::invalidate(&old));",
        "let new = cache.get(\"vm-1\").await?;",
        "assert!(!Handle::invalidate(&old));",
        "assert_eq!(cache.len(), 1);"
    )]
    pub fn invalidate(this: &Self) -> bool {
        let slot = &this.usage.instance.slot;
        slot.entries.retire(slot, Cause::Invalidated)
    }
}

impl<M: Manager> Deref for Handle<M> {
    type Target = M::Resource;

    #[inline]
    fn deref(&self) -> &M::Resource {
        self.usage.instance.resource()
    }
}

impl<M: Manager> Clone for Handle<M> {
    #[inline]
    fn clone(&self) -> Self {
        Self { usage: Counted::clone(&self.usage) }
    }
}

impl<M: Manager> Drop for Handle<M> {
    #[inline]
    fn drop(&mut self) {
        // Looking first spares a write to a cache line that other threads read.
        if !self.usage.used.load(Relaxed) {
            self.usage.used.store(true, Relaxed);
        }
        if let Some(last_use) = &self.usage.last_use {
            last_use.store(self.usage.instance.slot.entries.order.tick(), Relaxed);
        }
    }
}

impl<M: Manager<Resource: fmt::Debug>> fmt::Debug for Handle<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&**self, f)
    }
}
