//! The lock that guards a value.

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::thread;

use perkey::KeyedMap;

use crate::by_hand::{CollidingKey, Task};

#[test]
fn waiter_sees_what_the_holder_left() {
    let map = KeyedMap::new();
    let mut holder = map.try_lock(&1).unwrap();
    let (cancelled, waiter) = (Task::waiting(map.lock(&1)), Task::waiting(map.lock(&1)));
    *holder = Some("left");
    drop(holder);
    drop(cancelled);
    assert_eq!(*waiter.finish(), Some("left"));
    assert_eq!((map.len(), map.snapshot().len()), (1, 0));
}

#[test]
fn value_outlives_a_panicking_holder_and_panicking_keys() {
    let map = KeyedMap::new();
    let outcome = catch_unwind(|| {
        let mut held = map.blocking_lock(&CollidingKey::Plain(1));
        *held = Some(7);
        panic!("while holding");
    });
    assert!(outcome.is_err());
    for bad in [CollidingKey::PanicsInHash, CollidingKey::PanicsInEq, CollidingKey::PanicsInClone] {
        assert!(catch_unwind(|| drop(map.try_lock(&bad))).is_err());
    }
    assert!(map.snapshot().is_empty());
    assert_eq!(map.into_entries(), [(CollidingKey::Plain(1), 7)]);
}

#[test]
fn map_matches_a_plain_one_when_all_hashes_collide() {
    let (map, mut plain, mut held) = (KeyedMap::new(), BTreeMap::new(), BTreeMap::new());
    let mut rng = fastrand::Rng::with_seed(1);
    for step in 0..2000 {
        let key = rng.u8(..6);
        if let Some(guard) = map.try_lock(&CollidingKey::Plain(key)) {
            assert_eq!(guard.as_ref(), &CollidingKey::Plain(key));
            assert_eq!(*guard, plain.get(&key).copied());
            assert!(held.insert(key, guard).is_none());
        } else {
            let value = rng.bool().then_some(step);
            *held.remove(&key).unwrap() = value;
            plain.remove(&key);
            plain.extend(value.map(|value| (key, value)));
        }
        assert_eq!((map.len(), map.keys().len()), (plain.len(), plain.len()));
    }
}

#[test]
fn no_update_is_lost_between_threads() {
    let (map, threads) = (KeyedMap::new(), crate::more_threads_than_cores());
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                (0..900).for_each(|n| *map.blocking_lock(&(n % 3)).get_or_insert(0) += 1)
            });
        }
    });
    let counts = Vec::from_iter(map.into_entries().into_iter().map(|(_, count)| count));
    assert_eq!(counts, [300 * threads; 3]);
}

#[test]
fn keys_without_a_value_take_no_memory() {
    let map = KeyedMap::new();
    let used = allocation_counter::measure(|| {
        (0..20_000).for_each(|key| *map.blocking_lock(&key) = Some(key));
        (0..40_000).for_each(|key| *map.blocking_lock(&key) = None);
    });
    assert!(used.bytes_current <= 32 << 10, "{used:?}");
}
