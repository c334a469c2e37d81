//! Reports how long keys are awaited and held. Without the `tracing` feature these types are empty.

#[cfg(not(feature = "tracing"))]
pub(super) use off::{Label, Stopwatch};
#[cfg(feature = "tracing")]
pub(super) use on::{Label, Stopwatch};

use super::shard::EntryId;
use super::table::Table;

#[cfg(feature = "tracing")]
mod on {
    use std::time::Instant;

    use tracing::{Level, debug, field};

    use super::{EntryId, Table};

    const TARGET: &str = "perkey::locks";

    /// A lock's name and how to write its keys. Absent unless asked for, since keys need not be
    /// `Debug` and may be secret.
    pub(crate) type Label<K> = Option<(&'static str, fn(&K) -> String)>;

    /// Absent if nobody listened when the caller arrived.
    #[derive(Default)]
    pub(crate) struct Stopwatch(Option<Box<Running>>);

    struct Running {
        lock: Option<&'static str>,
        key: Option<String>,
        key_hash: u64,
        /// When the wait or the hold began.
        since: Instant,
    }

    macro_rules! report {
        ($running:expr, $time:ident, $message:literal) => {{
            let Running { lock, key, key_hash, since } = &**$running;
            debug!(target: TARGET, lock, key = key.as_ref().map(field::display), key_hash, $time = ?since.elapsed(), $message);
        }};
    }

    impl Stopwatch {
        #[inline]
        pub(crate) fn start<K>(&mut self, table: &Table<K>, id: EntryId) {
            if tracing::event_enabled!(target: TARGET, Level::DEBUG) {
                let named = table
                    .label
                    .map(|(name, write)| (name, write(&table.shards.lock(id.hash).get(id).key)));
                let (lock, key) = named.unzip();
                self.0 =
                    Some(Box::new(Running { lock, key, key_hash: id.hash, since: Instant::now() }));
            }
        }

        #[inline]
        pub(crate) fn acquired(&mut self) {
            if let Some(running) = &mut self.0 {
                report!(running, waited, "acquired");
                running.since = Instant::now();
            }
        }

        #[inline]
        pub(crate) fn left(&self, was_held: bool) {
            match &self.0 {
                Some(running) if was_held => report!(running, held, "released"),
                Some(running) => report!(running, waited, "gave up"),
                None => {}
            }
        }
    }
}

#[cfg(not(feature = "tracing"))]
mod off {
    use std::marker::PhantomData;

    use super::{EntryId, Table};

    pub(crate) type Label<K> = PhantomData<fn(&K)>;

    #[derive(Default)]
    pub(crate) struct Stopwatch(());

    impl Stopwatch {
        #[inline]
        pub(crate) fn start<K>(&mut self, Table { label: PhantomData, .. }: &Table<K>, _: EntryId) {
        }

        #[inline]
        pub(crate) fn acquired(&mut self) {}

        #[inline]
        pub(crate) fn left(&self, _was_held: bool) {}
    }
}
