//! Creating, invalidating, closing and shutting down.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use perkey::cache::{Error, Handle, Manager, ResourceCache};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use super::{MOMENT, SECOND, builder, closed, settle, started};
use crate::by_hand::{CollidingKey, Task};

#[tokio::test(start_paused = true)]
async fn get_and_get_with_share_one_create() {
    let cache = builder().build();
    let unused = async { panic!("the second create was polled") };
    let (a, b) = tokio::join!(cache.get("create-slow"), cache.get_with("create-slow", unused));
    assert_eq!((*a.unwrap(), *b.unwrap()), (1, 1));

    let (a, b) = tokio::join!(cache.get_with("own", async { Ok(77) }), cache.get("own"));
    assert_eq!((*a.unwrap(), *b.unwrap(), started(&cache)), (77, 77, 1));
}

#[tokio::test(start_paused = true)]
async fn error_is_shared_but_not_cached() {
    let cache = builder().build();
    let (a, b) =
        tokio::join!(cache.get("create-slow create-fails"), cache.get("create-slow create-fails"));
    let (Err(Error::Create(a)), Err(Error::Create(b))) = (a, b) else { panic!("no error") };
    assert!(Arc::ptr_eq(&a, &b));

    let again: Box<dyn std::error::Error + Send + Sync> =
        cache.get("create-fails").await.unwrap_err().into();
    assert_eq!((again.to_string().as_str(), started(&cache)), ("refused", 2));
    assert_eq!((cache.len(), cache.stats().create_failures), (0, 2));
}

#[tokio::test(start_paused = true)]
async fn panic_in_create_reaches_every_caller_as_an_error() {
    let cache = builder().build();
    let key = "create-slow create-panics";
    let (a, b) = tokio::join!(cache.get(key), cache.get(key));
    for outcome in [a, b] {
        assert!(matches!(outcome, Err(Error::Panicked(message)) if message == "told to panic"));
    }
    assert_eq!(*cache.get_with(key, async { Ok(5) }).await.unwrap(), 5);
    assert!(matches!(cache.get("create-panics").await, Err(Error::Panicked(_))));
}

#[tokio::test(start_paused = true)]
async fn hung_create_times_out_and_delays_no_other_key() {
    let (cache, start) = (builder().create_timeout(SECOND).build(), Instant::now());
    let hung = Task::waiting(cache.get("create-hangs"));
    cache.get("other").await.unwrap();
    assert!(start.elapsed().is_zero());

    sleep(SECOND + MOMENT).await;
    assert!(matches!(hung.finish(), Err(Error::TimedOut(SECOND))));
    assert_eq!(*cache.get_with("create-hangs", async { Ok(5) }).await.unwrap(), 5);
}

#[tokio::test(start_paused = true)]
async fn abandoned_create_is_cached_and_closed() {
    let cache = builder().build();
    assert!(timeout(MOMENT, cache.get("create-slow")).await.is_err());
    sleep(SECOND).await;
    assert_eq!((cache.len(), started(&cache)), (1, 1));
    cache.shutdown().await;
    assert_eq!(closed(&cache).await, ["create-slow"]);
}

#[tokio::test(start_paused = true)]
async fn invalidated_create_goes_only_to_earlier_callers_and_is_closed() {
    let (cache, start) = (builder().build(), Instant::now());
    let early = Task::waiting(cache.get("create-slow"));
    assert!(cache.invalidate("create-slow"));
    let late = cache.get("create-slow").await.unwrap();
    assert_eq!((*late, start.elapsed()), (2, 2 * SECOND), "the creates must not overlap");

    let early = early.finish().unwrap();
    assert_eq!((*early, closed(&cache).await.len()), (1, 0));
    drop(early);
    assert_eq!((closed(&cache).await.len(), cache.len()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn invalidations_during_one_create_line_up_no_creates_for_nobody() {
    let cache = builder().build();
    let _patient = Task::waiting(cache.get("create-slow"));
    cache.invalidate("create-slow");
    for _ in 0..100 {
        drop(Task::waiting(cache.get("create-slow")));
        cache.invalidate("create-slow");
    }
    assert_eq!(*cache.get("create-slow").await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn holder_can_invalidate_and_ask_again() {
    let cache = builder().build();
    let old = cache.get("k").await.unwrap();
    assert!(Handle::invalidate(&old));
    let new = cache.get("k").await.unwrap();
    assert!(!Handle::invalidate(&old));
    assert_eq!((*old, *new, *cache.get("k").await.unwrap()), (1, 2, 2));

    let last = old.clone();
    drop(old);
    assert!(closed(&cache).await.is_empty());
    std::thread::spawn(move || drop(last)).join().unwrap();
    assert_eq!(closed(&cache).await, ["k"]);
}

#[tokio::test(start_paused = true)]
async fn exclusive_create_waits_for_the_old_close() {
    let cache = builder().exclusive(true).build();
    let old = cache.get("close-slow").await.unwrap();
    cache.invalidate("close-slow");
    assert!(timeout(60 * SECOND, cache.get("close-slow")).await.is_err());

    drop(old);
    let start = Instant::now();
    assert_eq!((*cache.get("close-slow").await.unwrap(), start.elapsed()), (2, SECOND));
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_handles_creates_and_closes() {
    let cache = builder().build();
    let held = cache.get("close-slow").await.unwrap();
    let overtaken = Task::waiting(cache.get("create-slow"));
    let shutdowns = [(); 2].map(|()| Task::waiting(cache.shutdown()));
    assert!(matches!(overtaken.finish(), Err(Error::ShutDown)));
    assert!(matches!(cache.get("close-slow").await, Err(Error::ShutDown)));

    sleep(60 * SECOND).await;
    assert_eq!(closed(&cache).await, ["create-slow"]);
    drop(held);
    settle().await;
    assert!(!shutdowns[0].is_woken());
    sleep(SECOND).await;
    shutdowns.into_iter().for_each(Task::finish);
    assert_eq!(closed(&cache).await, ["create-slow", "close-slow"]);
}

#[tokio::test(start_paused = true)]
async fn bad_close_harms_no_other_key() {
    let cache = builder().exclusive(true).build();
    for key in ["close-panics", "close-hangs", "good"] {
        cache.get(key).await.unwrap();
    }
    cache.invalidate_all();
    assert_eq!(closed(&cache).await, ["good"]);
    assert_eq!(*cache.get("close-panics").await.unwrap(), 4);
}

/// Reports each close on a channel, which also shows when the manager has been dropped.
struct Reporting(mpsc::UnboundedSender<CollidingKey>);

impl Manager for Reporting {
    type Key = CollidingKey;
    type Resource = ();
    type Error = Infallible;

    async fn create(&self, _: &CollidingKey) -> Result<(), Infallible> {
        Ok(())
    }

    async fn close(&self, key: &CollidingKey, (): ()) {
        self.0.send(key.clone()).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_the_cache_closes_everything_and_frees_the_manager() {
    let (sender, mut closes) = mpsc::unbounded_channel();
    let cache = ResourceCache::builder(Reporting(sender)).capacity(9).idle_time(SECOND).build();
    let held = cache.get(&CollidingKey::Plain(1)).await.unwrap();
    cache.clone().get(&CollidingKey::Plain(2)).await.unwrap();
    assert_eq!(cache.len(), 2);

    drop(cache);
    assert_eq!(timeout(MOMENT, closes.recv()).await, Ok(Some(CollidingKey::Plain(2))));
    drop(held);
    assert_eq!(timeout(MOMENT, closes.recv()).await, Ok(Some(CollidingKey::Plain(1))));
    assert_eq!(timeout(MOMENT, closes.recv()).await, Ok(None));
}

#[tokio::test(start_paused = true)]
async fn panicking_key_leaves_the_other_keys_usable() {
    let (sender, closes) = mpsc::unbounded_channel();
    let cache = ResourceCache::new(Reporting(sender));
    cache.get(&CollidingKey::Plain(1)).await.unwrap();
    for bad in [CollidingKey::PanicsInHash, CollidingKey::PanicsInEq, CollidingKey::PanicsInClone] {
        assert!(catch_unwind(AssertUnwindSafe(|| Task::new(cache.get(&bad)).poll())).is_err());
    }
    cache.get(&CollidingKey::Plain(2)).await.unwrap();
    assert!(cache.invalidate(&CollidingKey::Plain(1)));
    cache.shutdown().await;
    assert_eq!(closes.len(), 2);
}

#[tokio::test(start_paused = true)]
async fn invalidated_create_is_abandoned_once_nobody_waits_for_it() {
    for (exclusive, gives_up_first) in [(false, false), (false, true), (true, false), (true, true)]
    {
        let cache = builder().exclusive(exclusive).build();
        let mut caller = Some(Task::waiting(cache.get("create-hangs")));
        settle().await;
        caller.take_if(|_| gives_up_first);
        assert!(cache.invalidate("create-hangs"));
        settle().await;
        drop(caller);

        let fresh = timeout(MOMENT, cache.get_with("create-hangs", async { Ok(5) })).await;
        assert_eq!(*fresh.unwrap().unwrap(), 5);
        timeout(MOMENT, cache.shutdown()).await.unwrap();
        assert_eq!((cache.stats().created, cache.stats().create_failures), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn invalidation_ends_a_shutdowns_wait_for_a_hung_create() {
    let cache = builder().build();
    drop(Task::waiting(cache.get("create-hangs")));
    assert!(timeout(60 * SECOND, cache.shutdown()).await.is_err());
    cache.invalidate_all();
    timeout(MOMENT, cache.shutdown()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn create_goes_on_while_its_caller_is_not_polled() {
    let cache = builder().build();
    let _snoozing = Task::waiting(cache.get("create-slow"));
    sleep(SECOND + MOMENT).await;
    assert_eq!(cache.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn exclusive_create_times_out_behind_a_handle_that_is_kept() {
    let (cache, start) = (builder().exclusive(true).create_timeout(SECOND).build(), Instant::now());
    let old = cache.get("k").await.unwrap();
    Handle::invalidate(&old);
    let error = cache.get("k").await.unwrap_err();
    assert!(matches!(error, Error::NotClosed(SECOND)) && start.elapsed() == SECOND);
    assert!(error.to_string().contains("a handle to it is still held"), "{error}");

    drop(old);
    assert_eq!(*cache.get("k").await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn insert_replaces_a_resource_and_a_create() {
    let cache = builder().build();
    cache.manager().0.lock().unwrap().open.extend([70, 80]);
    cache.get("k").await.unwrap();
    drop(Task::waiting(cache.get("create-hangs")));
    assert_eq!(*cache.insert("k", 70).unwrap(), 70);
    cache.insert("create-hangs", 80).unwrap();
    assert_eq!(
        (*cache.get("k").await.unwrap(), *cache.get("create-hangs").await.unwrap()),
        (70, 80)
    );
    assert_eq!(closed(&cache).await, ["k"]);

    timeout(MOMENT, cache.shutdown()).await.unwrap();
    assert_eq!(closed(&cache).await.len(), 3);
    assert_eq!(cache.insert("k", 90).unwrap_err().0, 90);
}

#[tokio::test(start_paused = true)]
async fn exclusive_create_waits_for_an_inserted_resource_and_the_one_that_it_replaced() {
    for last in [0, 1] {
        let cache = builder().exclusive(true).build();
        cache.manager().0.lock().unwrap().open.insert(70);
        let mut handles = vec![cache.get("k").await.unwrap(), cache.insert("k", 70).unwrap()];
        cache.invalidate("k");
        drop(handles.remove(1 - last));
        assert!(timeout(SECOND, cache.get("k")).await.is_err());
        drop(handles);
        assert_eq!(*cache.get("k").await.unwrap(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn predicate_sees_resources_and_creates_and_may_call_the_cache() {
    let cache = builder().build();
    tokio::try_join!(cache.get("one"), cache.get("two"), cache.get("three")).unwrap();
    drop(Task::waiting(cache.get("create-slow")));
    let picked = cache.invalidate_if(|key, number| {
        if key == "three" {
            cache.manager().0.lock().unwrap().open.insert(70);
            cache.insert(key, 70).unwrap();
        }
        number != Some(&1)
    });
    sleep(2 * SECOND).await;
    assert_eq!((picked, cache.len()), (2, 2));
    assert_eq!((*cache.peek("one").unwrap(), *cache.peek("three").unwrap()), (1, 70));
}

#[tokio::test(start_paused = true)]
async fn callers_that_give_up_on_a_hung_create_leave_nothing() {
    let cache = builder().build();
    let _patient = Task::waiting(cache.get("create-hangs"));
    let used = allocation_counter::measure(|| {
        (0..10_000).for_each(|_| drop(Task::waiting(cache.get("create-hangs"))))
    });
    assert_eq!(used.bytes_current, 0);
}
