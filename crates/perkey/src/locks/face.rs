//! The methods and guards that the three locks share, written once so that they cannot drift apart.

/// Defines what a lock type offers besides taking keys. `$new` and `$take` are for the examples.
macro_rules! lock_type {
    ($Lock:ident, $new:literal, $take:ident) => {
        impl<K> $crate::locks::table::HasTable for $Lock<K> {
            type Key = K;
            #[inline]
            fn table(&self) -> &$crate::locks::table::Table<K> {
                &self.table
            }
        }

        impl<K> $Lock<K> {
            /// How many keys are held or awaited. While others use the lock this is an estimate,
            /// since the keys are not all counted at one instant.
            ///
            /// ```
            #[doc = concat!("let locks = ", $new, ";")]
            #[doc = concat!("let _held = locks.", stringify!($take), "(\"a\");")]
            /// assert_eq!(locks.len(), 1);
            /// ```
            pub fn len(&self) -> usize {
                self.table.len()
            }

            /// Whether no key is held or awaited.
            ///
            /// ```
            #[doc = concat!("let locks = ", $new, ";")]
            #[doc = concat!("drop(locks.", stringify!($take), "(\"a\"));")]
            /// assert!(locks.is_empty());
            /// ```
            pub fn is_empty(&self) -> bool {
                self.len() == 0
            }

            /// Lists the keys that are held or awaited, in no particular order, for debugging. Each
            /// key's figures belong together, but different keys are read at different instants.
            ///
            /// ```
            #[doc = concat!("let locks = ", $new, ";")]
            #[doc = concat!("let _held = locks.", stringify!($take), "(\"a\");")]
            /// let state = &locks.snapshot()[0];
            /// assert_eq!((state.key.as_str(), state.holders, state.waiters), ("a", 1, 0));
            /// ```
            pub fn snapshot(&self) -> Vec<$crate::KeyState<K>>
            where
                K: Clone,
            {
                self.table.snapshot()
            }

            /// Puts `name` and each key's `Debug` form in this lock's events, as the fields `lock`
            /// and `key`. Otherwise they show only `key_hash`. Needs the `tracing` feature.
            ///
            /// ```
            #[doc = concat!("let locks = ", $new, ".named(\"services\");")]
            /// // acquired lock="services" key="a" key_hash=… waited=90ns
            #[doc = concat!("let _held = locks.", stringify!($take), "(\"a\");")]
            /// ```
            #[cfg(feature = "tracing")]
            #[must_use]
            pub fn named(mut self, name: &'static str) -> Self
            where
                K: std::fmt::Debug,
            {
                self.table.label =
                    $crate::locks::trace::Label::Named(name, |key| format!("{key:?}"));
                self
            }
        }

        impl<K> std::fmt::Debug for $Lock<K> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($Lock)).field("len", &self.len()).finish_non_exhaustive()
            }
        }
    };
}

/// Defines one way to hold a key, `$what`: its two guards and every form of taking it.
macro_rules! access {
    (
        $Lock:ident, $new:literal, $what:literal, permits: $permits:expr,
        guards: $Guard:ident $Owned:ident,
        waiting: $take:ident $take_owned:ident $take_many:ident $take_many_owned:ident,
        trying: $try:ident $try_owned:ident $try_many:ident,
        blocking: $block:ident $block_owned:ident $block_many:ident $block_timeout:ident,
    ) => {
        #[doc = concat!("Holds ", $what, " until it is dropped, on any thread.")]
        ///
        /// ```
        #[doc = concat!("let locks = ", $new, ";")]
        #[doc = concat!("let guard: perkey::", stringify!($Guard), "<'_, String> = locks.", stringify!($block), "(\"a\");")]
        /// drop(guard);
        /// assert!(locks.is_empty());
        /// ```
        #[must_use = "the key is released as soon as this is dropped"]
        #[clippy::has_significant_drop]
        pub struct $Guard<'a, K> {
            _place: Place<&'a $Lock<K>>,
        }

        #[doc = concat!("Like [`", stringify!($Guard), "`], but keeps its lock alive instead of borrowing it.")]
        ///
        /// ```
        #[doc = concat!("let locks = std::sync::Arc::new(", $new, ");")]
        #[doc = concat!("let guard: perkey::", stringify!($Owned), "<String> = locks.", stringify!($block_owned), "(\"a\");")]
        /// std::thread::spawn(move || drop(guard)).join().unwrap();
        /// assert!(locks.is_empty());
        /// ```
        #[must_use = "the key is released as soon as this is dropped"]
        #[clippy::has_significant_drop]
        pub struct $Owned<K> {
            _place: Place<Arc<$Lock<K>>>,
        }

        impl<K> std::fmt::Debug for $Guard<'_, K> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($Guard)).finish_non_exhaustive()
            }
        }

        impl<K> std::fmt::Debug for $Owned<K> {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($Owned)).finish_non_exhaustive()
            }
        }

        impl<K> $Lock<K> {
            #[doc = concat!("Waits for ", $what, ", behind everyone who asked for that key earlier.")]
            ///
            /// # Cancel safety
            ///
            /// Dropping the future gives up its place in the queue. If its turn had already come,
            /// the turn passes to the next waiter. A future that is kept but no longer polled
            /// keeps its turn, and so holds up those behind it.
            ///
            /// ```
            /// # #[tokio::main(flavor = "current_thread")] async fn main() {
            /// # use std::time::Duration;
            #[doc = concat!("let locks = ", $new, ";")]
            #[doc = concat!("let _a = locks.", stringify!($take), "(\"a\").await;")]
            ///
            /// // With a time limit:
            #[doc = concat!("let b = tokio::time::timeout(Duration::from_secs(1), locks.", stringify!($take), "(\"b\")).await;")]
            /// assert!(b.is_ok());
            /// # }
            /// ```
            #[inline]
            pub async fn $take<Q>(&self, key: &Q) -> $Guard<'_, K>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
            {
                $Guard { _place: Acquire::new(self, key, $permits).await }
            }

            #[doc = concat!("Like [`", stringify!($take), "`](Self::", stringify!($take), "), with a guard that can outlive the borrow.")]
            ///
            /// # Cancel safety
            ///
            /// Dropping the future gives up its place in the queue, or passes on its turn.
            ///
            /// ```
            /// # #[tokio::main(flavor = "current_thread")] async fn main() {
            #[doc = concat!("let locks = std::sync::Arc::new(", $new, ");")]
            #[doc = concat!("let guard = locks.", stringify!($take_owned), "(\"a\").await;")]
            /// tokio::spawn(async move { drop(guard) }).await.unwrap();
            /// # }
            /// ```
            #[inline]
            pub async fn $take_owned<Q>(self: &Arc<Self>, key: &Q) -> $Owned<K>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
            {
                $Owned { _place: Acquire::new(Arc::clone(self), key, $permits).await }
            }

            #[doc = concat!("Waits for ", $what, ", for each distinct key of `keys`.")]
            ///
            /// It joins all the queues at once, so calls for several keys never deadlock with each
            /// other, in whatever order they name them. It holds the keys that it has been given
            /// while it waits for the rest, so it can deadlock with a caller that holds one of
            /// them and then asks for another.
            ///
            /// # Cancel safety
            ///
            /// Dropping the future releases the keys that it has and leaves the other queues.
            ///
            /// ```
            /// # #[tokio::main(flavor = "current_thread")] async fn main() {
            #[doc = concat!("let locks = ", $new, ";")]
            #[doc = concat!("let _held = locks.", stringify!($take_many), "([\"b\", \"a\", \"b\"]).await;")]
            /// assert_eq!(locks.len(), 2);
            /// # }
            /// ```
            pub fn $take_many<'k, Q>(
                &self,
                keys: impl IntoIterator<Item = &'k Q>,
            ) -> impl Future<Output = Guards<$Guard<'_, K>>>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'k,
            {
                // Collected here so that the future is `Send` whatever the iterator is.
                let keys = keys.into_iter().collect();
                async move { Guards::new(all_held(queue_for_many(&self, keys, $permits)).await, |_place| $Guard { _place }) }
            }

            #[doc = concat!("Like [`", stringify!($take_many), "`](Self::", stringify!($take_many), "), with guards that can outlive the borrow.")]
            ///
            /// # Cancel safety
            ///
            /// Dropping the future releases the keys that it has and leaves the other queues.
            ///
            /// ```
            /// # #[tokio::main(flavor = "current_thread")] async fn main() {
            #[doc = concat!("let locks = std::sync::Arc::new(", $new, ");")]
            #[doc = concat!("let guards = locks.", stringify!($take_many_owned), "([\"a\", \"b\"]).await;")]
            /// tokio::spawn(async move { drop(guards) }).await.unwrap();
            /// # }
            /// ```
            pub fn $take_many_owned<'k, Q>(
                self: &Arc<Self>,
                keys: impl IntoIterator<Item = &'k Q>,
            ) -> impl Future<Output = Guards<$Owned<K>>>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'k,
            {
                let keys = keys.into_iter().collect();
                async move { Guards::new(all_held(queue_for_many(self, keys, $permits)).await, |_place| $Owned { _place }) }
            }

            #[doc = concat!("Takes ", $what, " if that needs no waiting. It never overtakes a waiter.")]
            ///
            /// ```
            #[doc = concat!("let locks = ", $new, ";")]
            #[doc = concat!("assert!(locks.", stringify!($try), "(\"a\").is_some());")]
            /// ```
            #[inline]
            #[must_use = "the key is released as soon as the guard is dropped"]
            pub fn $try<Q>(&self, key: &Q) -> Option<$Guard<'_, K>>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
            {
                Place::try_take(self, key, $permits).map(|_place| $Guard { _place })
            }

            #[doc = concat!("Like [`", stringify!($try), "`](Self::", stringify!($try), "), with a guard that can outlive the borrow.")]
            ///
            /// ```
            #[doc = concat!("let locks = std::sync::Arc::new(", $new, ");")]
            #[doc = concat!("assert!(locks.", stringify!($try_owned), "(\"a\").is_some());")]
            /// ```
            #[inline]
            #[must_use = "the key is released as soon as the guard is dropped"]
            pub fn $try_owned<Q>(self: &Arc<Self>, key: &Q) -> Option<$Owned<K>>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
            {
                Place::try_take(Arc::clone(self), key, $permits).map(|_place| $Owned { _place })
            }

            #[doc = concat!("Takes ", $what, " for each distinct key of `keys` if none needs waiting for, and otherwise keeps none.")]
            ///
            /// ```
            #[doc = concat!("let locks = ", $new, ";")]
            #[doc = concat!("assert!(locks.", stringify!($try_many), "([\"a\", \"b\"]).is_some());")]
            /// ```
            #[must_use = "the keys are released as soon as the guards are dropped"]
            pub fn $try_many<'k, Q>(&self, keys: impl IntoIterator<Item = &'k Q>) -> Option<Guards<$Guard<'_, K>>>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'k,
            {
                let places = Place::join_many(&self, keys.into_iter().collect(), $permits, None)?;
                Some(Guards::new(places, |_place| $Guard { _place }))
            }

            #[doc = concat!("Blocks the thread until it has ", $what, ". Threads and tasks share one queue.")]
            ///
            /// Do not call this in async code: the holder may need this very thread to go on.
            ///
            /// ```
            #[doc = concat!("let locks = ", $new, ";")]
            /// std::thread::scope(|scope| {
            #[doc = concat!("    scope.spawn(|| drop(locks.", stringify!($block), "(\"a\")));")]
            #[doc = concat!("    scope.spawn(|| drop(locks.", stringify!($block), "(\"a\")));")]
            /// });
            /// ```
            #[inline]
            pub fn $block<Q>(&self, key: &Q) -> $Guard<'_, K>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
            {
                $Guard { _place: Place::join(self, key, $permits, Waker::noop()).block(None) }
            }

            #[doc = concat!("Like [`", stringify!($block), "`](Self::", stringify!($block), "), with a guard that can outlive the borrow.")]
            ///
            /// ```
            #[doc = concat!("let locks = std::sync::Arc::new(", $new, ");")]
            #[doc = concat!("let guard = locks.", stringify!($block_owned), "(\"a\");")]
            /// std::thread::spawn(move || drop(guard)).join().unwrap();
            /// ```
            #[inline]
            pub fn $block_owned<Q>(self: &Arc<Self>, key: &Q) -> $Owned<K>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
            {
                $Owned { _place: Place::join(Arc::clone(self), key, $permits, Waker::noop()).block(None) }
            }

            #[doc = concat!("Like [`", stringify!($take_many), "`](Self::", stringify!($take_many), "), but blocks the thread.")]
            ///
            /// ```
            #[doc = concat!("let locks = ", $new, ";")]
            #[doc = concat!("let _held = locks.", stringify!($block_many), "([\"a\", \"b\"]);")]
            /// assert_eq!(locks.len(), 2);
            /// ```
            pub fn $block_many<'k, Q>(&self, keys: impl IntoIterator<Item = &'k Q>) -> Guards<$Guard<'_, K>>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'k,
            {
                let places = queue_for_many(&self, keys.into_iter().collect(), $permits);
                Guards::new(places, |place| $Guard { _place: place.block(None) })
            }

            #[doc = concat!("Like [`", stringify!($block), "`](Self::", stringify!($block), "), but leaves the queue and returns `None` after `timeout`.")]
            ///
            /// ```
            /// # use std::time::Duration;
            #[doc = concat!("let locks = ", $new, ";")]
            #[doc = concat!("assert!(locks.", stringify!($block_timeout), "(\"a\", Duration::from_secs(1)).is_some());")]
            /// ```
            #[must_use = "the key is released as soon as the guard is dropped"]
            pub fn $block_timeout<Q>(&self, key: &Q, timeout: Duration) -> Option<$Guard<'_, K>>
            where
                K: Borrow<Q>,
                Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
            {
                let place = Place::join(self, key, $permits, Waker::noop()).block(Some(timeout));
                place.is_held().then(|| $Guard { _place: place })
            }
        }
    };
}

pub(crate) use {access, lock_type};

/// The two macros, and the names that they expand to.
pub(super) mod prelude {
    pub(crate) use std::borrow::Borrow;
    pub(crate) use std::hash::Hash;
    pub(crate) use std::sync::Arc;
    pub(crate) use std::task::Waker;
    pub(crate) use std::time::Duration;

    pub(crate) use super::{access, lock_type};
    pub(crate) use crate::locks::Guards;
    pub(in crate::locks) use crate::locks::place::{Acquire, Place, all_held, queue_for_many};
}
