//! More threads than cores on a few keys, mixing every way to take and to give up.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use perkey::{KeyedMutex, KeyedRwLock, KeyedSemaphore};

use crate::by_hand::Task;

const KEYS: usize = 3;

/// Adds up the weight of those inside each key.
struct Occupancy {
    inside: [AtomicUsize; KEYS],
    limit: usize,
}

impl Occupancy {
    fn visit<G>(&self, guard: Option<G>, keys: &[usize], weight: usize) {
        if guard.is_none() {
            return;
        }
        for &key in keys {
            assert!(
                self.inside[key].fetch_add(weight, SeqCst) + weight <= self.limit,
                "overlap on key {key}"
            );
        }
        // Giving up the processor on every visit would take minutes on a busy machine.
        if fastrand::u8(..) < 4 {
            thread::yield_now();
        }
        for &key in keys {
            self.inside[key].fetch_sub(weight, SeqCst);
        }
    }
}

fn stress(limit: usize, step: impl Fn(&Occupancy, usize) + Sync) {
    let occupancy = Occupancy { inside: Default::default(), limit };
    thread::scope(|scope| {
        for seed in 0..crate::more_threads_than_cores() {
            let (occupancy, step) = (&occupancy, &step);
            scope.spawn(move || {
                fastrand::seed(seed as u64);
                (0..3000 * crate::scale()).for_each(|_| step(occupancy, fastrand::usize(..KEYS)));
            });
        }
    });
}

/// Polls a few times, then cancels.
fn impatient<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut task = Task::new(future);
    (0..3).find_map(|_| task.poll())
}

#[test]
fn mutex_never_has_two_holders() {
    let locks = KeyedMutex::new();
    stress(1, |occupancy, key| {
        let pair = [key, (key + fastrand::usize(1..KEYS)) % KEYS];
        match fastrand::u8(..6) {
            0 => occupancy.visit(Some(locks.blocking_lock(&key)), &[key], 1),
            1 => occupancy.visit(locks.try_lock(&key), &[key], 1),
            2 => occupancy.visit(
                locks.blocking_lock_timeout(&key, Duration::from_micros(20)),
                &[key],
                1,
            ),
            3 => occupancy.visit(impatient(locks.lock(&key)), &[key], 1),
            4 => occupancy.visit(impatient(locks.lock_many(&pair)), &pair, 1),
            _ => occupancy.visit(Some(locks.blocking_lock_many(&pair)), &pair, 1),
        }
    });
    assert_eq!(locks.len(), 0);
}

#[test]
fn writer_never_has_company() {
    let locks = KeyedRwLock::new();
    stress(10_000, |occupancy, key| match fastrand::u8(..4) {
        0 => occupancy.visit(Some(locks.blocking_read(&key)), &[key], 1),
        1 => occupancy.visit(impatient(locks.read(&key)), &[key], 1),
        2 => occupancy.visit(Some(locks.blocking_write(&key)), &[key], 10_000),
        _ => occupancy.visit(impatient(locks.write(&key)), &[key], 10_000),
    });
    assert_eq!(locks.len(), 0);
}

#[test]
fn semaphore_never_exceeds_its_permits() {
    let locks = KeyedSemaphore::new(2);
    stress(2, |occupancy, key| match fastrand::bool() {
        true => occupancy.visit(Some(locks.blocking_acquire(&key)), &[key], 1),
        false => occupancy.visit(impatient(locks.acquire(&key)), &[key], 1),
    });
    assert_eq!(locks.len(), 0);
}
