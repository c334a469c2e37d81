//! The locks' promises, one at a time.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use perkey::{KeyedMutex, KeyedRwLock, KeyedSemaphore, OwnedKeyedMutexGuard};

use crate::by_hand::{CollidingKey, Task};

#[test]
fn waiters_are_served_in_order_and_never_overtaken() {
    let locks = KeyedMutex::<String>::new();
    let a = locks.try_lock("k").unwrap();
    let (b, mut c) = (Task::waiting(locks.lock("k")), Task::waiting(locks.lock("k")));
    drop(a);
    assert!(locks.try_lock("k").is_none());
    assert!(!c.is_woken() && c.poll().is_none());
    drop(b.finish());
    drop(c.finish());
    assert!(locks.is_empty());
}

#[test]
fn waiter_cancelled_after_the_hand_over_leaves_no_entry() {
    let locks = KeyedMutex::new();
    let holder = locks.try_lock(&1).unwrap();
    let waiter = Task::waiting(locks.lock(&1));
    drop(holder);
    assert_eq!(locks.len(), 1);
    drop(waiter);
    assert!(locks.is_empty());
}

#[test]
fn cancelled_writer_admits_the_readers_behind_it() {
    let locks = KeyedRwLock::new();
    let _first = locks.try_read(&1).unwrap();
    let writer = Task::waiting(locks.write(&1));
    let readers = [(); 3].map(|()| Task::waiting(locks.read(&1)));
    drop(writer);
    let _readers = readers.map(Task::finish);
    assert_eq!(locks.snapshot()[0].holders, 4);
}

#[test]
fn lock_many_in_opposite_orders_does_not_deadlock() {
    let locks = KeyedMutex::<String>::new();
    let holders = locks.try_lock_many(["a", "b"]).unwrap();
    let first = Task::waiting(locks.lock_many(["a", "b", "a"]));
    let second = Task::waiting(locks.lock_many(["b", "a"]));
    drop(holders);
    drop(first.finish());
    drop(second.finish());
    assert!(locks.is_empty());
}

#[test]
fn failed_try_lock_many_keeps_nothing() {
    let locks = KeyedMutex::new();
    let _held = locks.try_lock(&50).unwrap();
    assert!(locks.try_lock_many(&Vec::from_iter(0..100)).is_none());
    assert_eq!(locks.len(), 1);
}

#[test]
fn lock_many_of_no_keys_is_ready_at_once() {
    let locks = KeyedMutex::<u8>::new();
    assert!(Task::new(locks.lock_many(&[])).poll().is_some());
}

#[test]
fn timed_lock_gives_up_and_leaves_the_queue() {
    let locks = KeyedMutex::new();
    let _held = locks.blocking_lock(&1);
    let (start, timeout) = (Instant::now(), Duration::from_millis(20));
    assert!(locks.blocking_lock_timeout(&1, timeout).is_none());
    assert!(start.elapsed() >= timeout);
    assert_eq!(locks.snapshot()[0].waiters, 0);
    assert!(locks.blocking_lock_timeout(&2, Duration::ZERO).is_some());
}

#[test]
fn threads_and_tasks_share_one_queue() {
    for timeout in [Duration::from_secs(600), Duration::MAX] {
        let locks = KeyedMutex::new();
        let holder = locks.blocking_lock(&1);
        thread::scope(|scope| {
            let thread = scope.spawn(|| locks.blocking_lock_timeout(&1, timeout).unwrap());
            while locks.snapshot()[0].waiters == 0 {
                thread::yield_now();
            }
            let task = Task::waiting(locks.lock(&1));
            drop(holder);
            let guard = thread.join().unwrap();
            assert!(!task.is_woken());
            drop(guard);
            drop(task.finish());
        });
    }
}

#[test]
fn panicking_holder_poisons_nothing() {
    let locks = KeyedMutex::new();
    let outcome = catch_unwind(|| {
        let _held = locks.blocking_lock(&1);
        panic!("while holding");
    });
    assert!(outcome.is_err() && locks.try_lock(&1).is_some());
}

#[test]
fn panicking_key_leaves_the_other_keys_usable() {
    for bad in [CollidingKey::PanicsInHash, CollidingKey::PanicsInEq, CollidingKey::PanicsInClone] {
        let locks = KeyedMutex::new();
        let held = locks.try_lock(&CollidingKey::Plain(1)).unwrap();
        let waiter = Task::waiting(locks.lock(&CollidingKey::Plain(1)));
        assert!(catch_unwind(|| locks.try_lock(&bad)).is_err());
        drop(locks.try_lock(&CollidingKey::Plain(2)).unwrap());
        assert!(catch_unwind(|| locks.try_lock(&bad)).is_err());
        assert!(catch_unwind(|| locks.try_lock_many([&CollidingKey::Plain(3), &bad])).is_err());

        assert_eq!(locks.len(), 1);
        drop(locks.try_lock_many([&CollidingKey::Plain(2), &CollidingKey::Plain(3)]).unwrap());
        drop(held);
        drop(waiter.finish());
        assert!(locks.is_empty());
    }
}

#[test]
fn waker_may_release_a_key_when_it_is_woken_or_dropped() {
    struct Owner(Mutex<Option<OwnedKeyedMutexGuard<CollidingKey>>>);
    impl Wake for Owner {
        fn wake(self: Arc<Self>) {
            self.0.lock().unwrap().take();
        }
    }

    for ending in ["woken", "replaced", "cancelled"] {
        let locks = Arc::new(KeyedMutex::new());
        let holder = locks.try_lock(&CollidingKey::Plain(1));
        let mut waiter = Box::pin(locks.lock(&CollidingKey::Plain(1)));
        let waker =
            Waker::from(Arc::new(Owner(Mutex::new(locks.try_lock_owned(&CollidingKey::Plain(2))))));
        assert!(waiter.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        drop(waker);
        assert_eq!(locks.len(), 2);
        match ending {
            "woken" => drop(holder),
            "replaced" => {
                assert!(waiter.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending())
            }
            _ => drop(waiter),
        }
        assert_eq!(locks.len(), 1, "{ending}");
    }
}

#[test]
fn semaphore_without_permits_is_refused() {
    assert!(catch_unwind(AssertUnwindSafe(|| KeyedSemaphore::<u8>::new(0))).is_err());
}

#[tokio::test]
async fn guards_and_futures_can_move_between_threads() {
    let locks = Arc::new((
        KeyedMutex::<String>::new(),
        KeyedRwLock::<u8>::new(),
        KeyedSemaphore::<u8>::new(2),
    ));
    let task = tokio::spawn(async move {
        let names = [String::from("b"), String::from("c")];
        let _held = (
            locks.0.lock("a").await,
            locks.0.lock_many(names.iter().map(|name| name.trim())).await,
            locks.1.read(&1).await,
            locks.1.write(&2).await,
            locks.2.acquire(&1).await,
        );
        tokio::task::yield_now().await;
        (locks.0.len(), locks.1.len(), locks.2.len())
    });
    assert_eq!(task.await.unwrap(), (3, 2, 1));
}

#[test]
fn failing_try_lock_many_is_invisible_to_others() {
    let locks = KeyedMutex::new();
    let _held = locks.try_lock(&0).unwrap();
    let failures = thread::scope(|scope| {
        let failing =
            scope.spawn(|| (0..20_000).all(|_| locks.try_lock_many(&[1, 2, 0, 3]).is_none()));
        let mut failures = 0;
        while !failing.is_finished() {
            failures += [1, 2, 3].iter().filter(|key| locks.try_lock(*key).is_none()).count();
        }
        assert!(failing.join().unwrap());
        failures
    });
    assert_eq!(failures, 0);
}

#[test]
fn downgrade_admits_the_readers_ahead_of_the_next_writer_only() {
    let locks = KeyedRwLock::new();
    let first = locks.try_write(&1).unwrap();
    let reader = Task::waiting(locks.read(&1));
    let (writer, late_reader) = (Task::waiting(locks.write(&1)), Task::waiting(locks.read(&1)));

    let first = first.downgrade();
    drop(reader.finish());
    assert!(!writer.is_woken() && !late_reader.is_woken());
    drop(first);
    drop(writer.finish());
    drop(late_reader.finish());
    assert!(locks.is_empty());
}

#[test]
fn heavy_waiter_is_not_overtaken_by_light_ones() {
    let locks = KeyedSemaphore::new(10);
    let held = locks.try_acquire_weighted(&1, 6).unwrap();
    let heavy = Task::waiting(locks.acquire_weighted(&1, 9));
    assert!(locks.try_acquire(&1).is_none());
    let light = Task::waiting(locks.acquire(&1));
    drop(held);
    let _both = (heavy.finish().unwrap(), light.finish());
    assert_eq!(locks.snapshot()[0].holders, 2);
}

#[test]
fn weight_beyond_the_limit_is_refused_at_once() {
    let locks = KeyedSemaphore::new(10);
    let error = locks.blocking_acquire_weighted(&1, 11).unwrap_err();
    assert_eq!(error.to_string(), "asked for 11 permits, but each key has only 10");
    assert!(Task::new(locks.acquire_weighted(&1, usize::MAX)).poll().unwrap().is_err());
    assert!(locks.try_acquire_weighted(&1, 11).is_none() && locks.is_empty());
}

#[test]
fn releasing_one_key_of_many_wakes_only_its_waiter() {
    let locks = KeyedMutex::<String>::new();
    let mut held = locks.try_lock_many(["a", "b"]).unwrap();
    let (a, b) = (Task::waiting(locks.lock("a")), Task::waiting(locks.lock("b")));
    assert!(held.release("b") && !held.release("b"));
    assert!(!a.is_woken());
    assert_eq!(b.finish().key(), "b");
}

#[test]
fn guard_knows_its_key_after_the_table_has_moved_it() {
    let locks = KeyedMutex::new();
    let guards = Vec::from_iter((0..2000).map(|key| locks.try_lock(&key).unwrap()));
    assert!(guards.iter().map(|guard| *guard.key()).eq(0..2000));
}

#[test]
fn shared_and_boxed_text_keys_are_found_by_str() {
    let (shared, boxed) = (KeyedMutex::<Arc<str>>::new(), KeyedRwLock::<Box<str>>::new());
    let _held = (shared.try_lock(&Arc::from("a")).unwrap(), boxed.try_write_many(["a"]).unwrap());
    assert!(shared.try_lock("a").is_none() && boxed.try_read(&Box::from("a")).is_none());
    for key in (0..500).map(|n| n.to_string()) {
        assert_eq!(&**shared.try_lock(key.as_str()).unwrap().key(), key);
    }

    // The key's type still follows from a reference to it.
    assert!(KeyedMutex::new().try_lock(&String::from("a")).is_some());
}
