//! What the locks allocate and what they keep, counted by the allocator.

use allocation_counter::measure;
use perkey::KeyedMutex;

use crate::by_hand::Task;

fn names(count: usize, length: usize) -> Vec<String> {
    (0..count).map(|n| format!("{n:0length$}")).collect()
}

#[test]
fn uncontended_lock_allocates_nothing_once_warm() {
    let keys = names(2000, 36);
    for others in [0, 1000] {
        let locks = KeyedMutex::<String>::new();
        let _held = locks.blocking_lock_many(&keys[..others]);
        let round = || keys[1000..].iter().for_each(|key| drop(locks.blocking_lock(key.as_str())));
        round();
        assert_eq!(measure(round).count_total, 0);
    }
}

#[test]
fn memory_is_given_back_after_many_keys_were_held_at_once() {
    for (count, length) in [(100_000, 36), (100_000, 127), (500, 60_000)] {
        let (locks, keys) = (KeyedMutex::<String>::new(), names(count, length));
        let kept =
            measure(|| drop(Vec::from_iter(keys.iter().map(|key| locks.blocking_lock(key)))))
                .bytes_current;
        assert!(kept <= 64 << 10, "{kept} bytes stay after {count} keys of {length} bytes");
    }
}

#[test]
fn memory_is_given_back_while_a_few_keys_stay_held() {
    let (locks, keys) = (KeyedMutex::<String>::new(), names(100_000, 36));
    let _few = locks.blocking_lock_many(&keys[..100]);
    let kept = measure(|| drop(locks.blocking_lock_many(&keys[100..]))).bytes_current;
    assert!(kept <= 64 << 10, "{kept} bytes stay");
}

#[test]
fn cancelled_waiters_leave_nothing_while_the_key_stays_held() {
    let locks = KeyedMutex::new();
    let _held = locks.try_lock(&1).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let used = measure(|| {
        let mut waiters = Vec::from_iter((0..100_000).map(|_| Task::waiting(locks.lock(&1))));
        rng.shuffle(&mut waiters);
    });
    assert_eq!(used.bytes_current, 0);
}

#[test]
fn waiters_that_come_and_go_behind_a_patient_one_do_not_pile_up() {
    let locks = KeyedMutex::new();
    let (_held, _patient) = (locks.try_lock(&1).unwrap(), Task::waiting(locks.lock(&1)));
    let used = measure(|| (0..10_000).for_each(|_| drop(Task::waiting(locks.lock(&1)))));
    assert!(used.bytes_max < 1024, "{used:?}");
}
