//! Compares random sequences of calls, polls, releases and cancellations with a plain list.

use std::fmt::Debug;
use std::hash::Hash;

use perkey::{KeyState, KeyedMutex, KeyedRwLock, KeyedSemaphore};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::by_hand::{CollidingKey, Task};

const KEYS: u8 = 4;
/// The model's weight of a writer.
const WHOLE: usize = 1000;

#[derive(Clone, Debug)]
enum Step {
    Ask { keys: Vec<u8>, write: bool, wait: bool },
    Poll(Index),
    Drop(Index),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let keys = prop_oneof![3 => vec(0..KEYS, 1), 1 => vec(0..KEYS, 0..5)];
    let ask = (keys, any::<bool>(), proptest::bool::weighted(0.8))
        .prop_map(|(keys, write, wait)| Step::Ask { keys, write, wait });
    vec(
        prop_oneof![4 => ask, 2 => any::<Index>().prop_map(Step::Poll), 3 => any::<Index>().prop_map(Step::Drop)],
        0..80,
    )
}

type Held<'a> = Box<dyn Debug + 'a>;

enum AnyLock<K> {
    Mutex(KeyedMutex<K>),
    RwLock(KeyedRwLock<K>),
    /// With the weight that stands for writing.
    Semaphore(KeyedSemaphore<K>, usize),
}

impl<K: Hash + Eq + Clone + Debug> AnyLock<K> {
    fn weight(&self, keys: usize, write: bool) -> usize {
        match self {
            Self::RwLock(_) if write => WHOLE,
            Self::Semaphore(_, weight) if write && keys == 1 => *weight,
            _ => 1,
        }
    }

    async fn take(&self, keys: Vec<K>, write: bool) -> Held<'_> {
        match (self, &keys[..]) {
            (Self::Mutex(lock), [key]) => Box::new(lock.lock(key).await),
            (Self::Mutex(lock), keys) => Box::new(lock.lock_many(keys).await),
            (Self::RwLock(lock), [key]) if write => Box::new(lock.write(key).await),
            (Self::RwLock(lock), keys) if write => Box::new(lock.write_many(keys).await),
            (Self::RwLock(lock), [key]) => Box::new(lock.read(key).await),
            (Self::RwLock(lock), keys) => Box::new(lock.read_many(keys).await),
            (Self::Semaphore(lock, _), [key]) if write => {
                Box::new(lock.acquire_weighted(key, self.weight(keys.len(), write)).await.unwrap())
            }
            (Self::Semaphore(lock, _), [key]) => Box::new(lock.acquire(key).await),
            (Self::Semaphore(lock, _), keys) => Box::new(lock.acquire_many(keys).await),
        }
    }

    fn try_take(&self, keys: &[K], write: bool) -> Option<Held<'_>> {
        Some(match (self, keys) {
            (Self::Mutex(lock), [key]) => Box::new(lock.try_lock(key)?),
            (Self::Mutex(lock), keys) => Box::new(lock.try_lock_many(keys)?),
            (Self::RwLock(lock), [key]) if write => Box::new(lock.try_write(key)?),
            (Self::RwLock(lock), keys) if write => Box::new(lock.try_write_many(keys)?),
            (Self::RwLock(lock), [key]) => Box::new(lock.try_read(key)?),
            (Self::RwLock(lock), keys) => Box::new(lock.try_read_many(keys)?),
            (Self::Semaphore(lock, _), [key]) if write => {
                Box::new(lock.try_acquire_weighted(key, self.weight(keys.len(), write))?)
            }
            (Self::Semaphore(lock, _), [key]) => Box::new(lock.try_acquire(key)?),
            (Self::Semaphore(lock, _), keys) => Box::new(lock.try_acquire_many(keys)?),
        })
    }

    fn state(&self) -> (usize, Vec<KeyState<K>>) {
        match self {
            Self::Mutex(lock) => (lock.len(), lock.snapshot()),
            Self::RwLock(lock) => (lock.len(), lock.snapshot()),
            Self::Semaphore(lock, _) => (lock.len(), lock.snapshot()),
        }
    }
}

struct Caller<'a> {
    keys: Vec<u8>,
    weight: usize,
    state: Result<Held<'a>, Task<'a, Held<'a>>>,
}

/// The whole model: a caller has a key if it fits in the limit together with all who came before it.
fn fits(earlier: &[Caller], key: u8, weight: usize, limit: usize) -> bool {
    earlier
        .iter()
        .filter(|caller| caller.keys.contains(&key))
        .map(|caller| caller.weight)
        .sum::<usize>()
        + weight
        <= limit
}

fn compare<K: Hash + Eq + Clone + Debug>(
    lock: &AnyLock<K>,
    limit: usize,
    key: fn(u8) -> K,
    steps: &[Step],
) {
    let admits = |earlier: &[Caller], keys: &[u8], weight| {
        keys.iter().all(|&key| fits(earlier, key, weight, limit))
    };
    let mut callers = Vec::new();
    for step in steps {
        match step {
            Step::Ask { keys, write, wait } => {
                let weight = lock.weight(keys.len(), *write);
                let real: Vec<_> = keys.iter().copied().map(key).collect();
                let state = if *wait {
                    let mut task = Task::new(lock.take(real, *write));
                    Some(task.poll().ok_or(task))
                } else {
                    lock.try_take(&real, *write).map(Ok)
                };
                assert_eq!(matches!(state, Some(Ok(_))), admits(&callers, keys, weight));
                callers.extend(state.map(|state| Caller { keys: keys.clone(), weight, state }));
            }
            _ if callers.is_empty() => {}
            Step::Poll(index) => {
                let index = index.index(callers.len());
                let due = admits(&callers[..index], &callers[index].keys, callers[index].weight);
                if let Err(task) = &mut callers[index].state {
                    assert!(task.is_woken() || !due, "a wake-up was lost");
                    if let Some(held) = task.poll() {
                        callers[index].state = Ok(held);
                    }
                }
                assert_eq!(callers[index].state.is_ok(), due);
            }
            Step::Drop(index) => drop(callers.remove(index.index(callers.len()))),
        }

        let (len, snapshot) = lock.state();
        assert_eq!(len, snapshot.len());
        for k in 0..KEYS {
            let asking =
                || callers.iter().enumerate().filter(|(_, caller)| caller.keys.contains(&k));
            let holders = asking()
                .filter(|(i, caller)| fits(&callers[..*i], k, caller.weight, limit))
                .count();
            let expected = asking().next().map(|(_, first)| {
                (holders, asking().count() - holders, holders == 1 && first.weight == limit)
            });
            let seen = snapshot.iter().find(|state| state.key == key(k));
            assert_eq!(seen.map(|state| (state.holders, state.waiters, state.exclusive)), expected);
        }
    }
    drop(callers);
    assert_eq!(lock.state().0, 0);
}

fn compare_each_lock<K: Hash + Eq + Clone + Debug>(key: fn(u8) -> K, steps: &[Step]) {
    compare(&AnyLock::Mutex(KeyedMutex::new()), 1, key, steps);
    compare(&AnyLock::RwLock(KeyedRwLock::new()), WHOLE, key, steps);
    for weight in [0, 2, 3] {
        compare(&AnyLock::Semaphore(KeyedSemaphore::new(3), weight), 3, key, steps);
    }
}

proptest! {
    #![proptest_config(crate::seeded(100))]

    #[test]
    fn locks_match_the_model_with_short_and_long_keys(steps in steps()) {
        compare_each_lock(|n| "x".repeat(usize::from(n) * 70), &steps);
    }

    #[test]
    fn locks_match_the_model_when_all_hashes_collide(steps in steps()) {
        compare_each_lock(CollidingKey::Plain, &steps);
    }
}
