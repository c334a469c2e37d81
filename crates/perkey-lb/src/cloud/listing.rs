//! One project-wide list, shared between syncs.
//!
//! The API cannot filter by parent, so if each Service read the lists for itself, the bytes would grow with the square
//! of the number of Services.

use std::ops::Deref;
use std::sync::Arc;

use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::Error;

/// How recent a read must be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Reads {
    /// Any that was sent at this time or later. Enough to see that something is there, never that it is not.
    Since(Instant),
    /// One that is sent now, for this caller alone.
    Fresh,
}

/// The objects of a list that could be read. Lists span the project, so another team's odd object must stop nobody.
pub(crate) struct Objects<T> {
    pub(super) readable: Vec<T>,
    pub(super) unreadable: Vec<(Value, Error)>,
}

impl<T> Deref for Objects<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.readable
    }
}

impl<T> Objects<T> {
    /// Fails if an object that could not be read holds one of these names or ids, and so may be the caller's.
    pub(crate) fn check_readable(&self, ids: &[String]) -> Result<(), Error> {
        fn mentions(value: &Value, ids: &[String]) -> bool {
            match value {
                Value::String(text) => ids.contains(text),
                Value::Array(items) => items.iter().any(|item| mentions(item, ids)),
                Value::Object(fields) => fields.values().any(|field| mentions(field, ids)),
                _ => false,
            }
        }
        let found = self.unreadable.iter().find(|(object, _)| mentions(object, ids));
        found.map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

pub(crate) type List<T> = Result<Arc<Objects<T>>, Error>;

/// The last shared read and when it was sent. A failure is shared too, or in an outage each Service would wait for its
/// own time-out.
pub(super) struct Listing<T>(Mutex<Option<(Instant, List<T>)>>);

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T> Listing<T> {
    pub(super) async fn get(
        &self,
        reads: Reads,
        fetch: impl Future<Output = Result<Objects<T>, Error>>,
    ) -> List<T> {
        let Reads::Since(since) = reads else { return fetch.await.map(Arc::from) };
        let mut last = self.0.lock().await;
        if let Some((_, list)) = last.as_ref().filter(|(sent, _)| *sent >= since) {
            return list.clone();
        }
        let sent = Instant::now();
        last.insert((sent, fetch.await.map(Arc::from))).1.clone()
    }
}
