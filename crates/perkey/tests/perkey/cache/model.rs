//! Compares random sequences of calls, cancellations and create outcomes with a simple model.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use perkey::cache::{Error, Handle, Manager, ResourceCache};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use tokio::sync::oneshot;

use super::{builder, closed, settle};
use crate::by_hand::Task;

#[derive(Clone, Debug)]
enum Step {
    Get(u8),
    EndCreate(u8, bool),
    Invalidate(u8),
    InvalidateHandle(Index),
    Drop(Index),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let step = prop_oneof![
        4 => (0..3_u8).prop_map(Step::Get),
        3 => (0..3_u8, proptest::bool::weighted(0.8)).prop_map(|(key, ok)| Step::EndCreate(key, ok)),
        1 => (0..3_u8).prop_map(Step::Invalidate),
        1 => any::<Index>().prop_map(Step::InvalidateHandle),
        3 => any::<Index>().prop_map(Step::Drop),
    ];
    vec(step, 0..60)
}

/// Each create waits for the test to give it a number, or to fail it.
#[derive(Default)]
struct ManualManager {
    running: Mutex<BTreeMap<u8, oneshot::Sender<Option<usize>>>>,
    closed: Mutex<Vec<usize>>,
}

impl Manager for ManualManager {
    type Key = u8;
    type Resource = usize;
    type Error = ();

    async fn create(&self, key: &u8) -> Result<usize, ()> {
        let (sender, outcome) = oneshot::channel();
        let earlier = self.running.lock().unwrap().insert(*key, sender);
        assert!(earlier.is_none_or(|earlier| earlier.is_closed()), "creates overlap");
        outcome.await.unwrap().ok_or(())
    }

    async fn close(&self, _: &u8, number: usize) {
        self.closed.lock().unwrap().push(number);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Queued,
    Creating,
    Open,
    Closed,
    Failed,
}

/// One create and what became of it. Its index in the model is its resource's number.
struct Life {
    key: u8,
    phase: Phase,
    current: bool,
}

enum Caller<'a> {
    Waiting(Task<'a, Result<Handle<ManualManager>, Error<()>>>),
    Holding(Handle<ManualManager>),
}

/// Moves each life on as far as it can go, oldest first.
fn advance(lives: &mut [Life], callers: &[(usize, Caller)], exclusive: bool) {
    let mut busy_keys = BTreeSet::new();
    for (number, life) in lives.iter_mut().enumerate() {
        let wanted = life.current || callers.iter().any(|(of, _)| *of == number);
        life.phase = match life.phase {
            Phase::Queued | Phase::Creating if !wanted => Phase::Failed,
            Phase::Queued if !busy_keys.contains(&life.key) => Phase::Creating,
            Phase::Open if !wanted => Phase::Closed,
            phase => phase,
        };
        if life.phase == Phase::Creating || (exclusive && life.phase == Phase::Open) {
            busy_keys.insert(life.key);
        }
    }
}

async fn compare(steps: Vec<Step>, exclusive: bool) {
    let cache = ResourceCache::builder(ManualManager::default()).exclusive(exclusive).build();
    let (manager, cache) = (cache.manager(), &cache);
    let (mut lives, mut callers) = (Vec::<Life>::new(), Vec::new());
    let end_create = |lives: &mut [Life], key, ok: bool| {
        if let Some(number) =
            lives.iter().position(|life| life.key == key && life.phase == Phase::Creating)
        {
            manager
                .running
                .lock()
                .unwrap()
                .remove(&key)
                .unwrap()
                .send(ok.then_some(number))
                .unwrap();
            lives[number].phase = if ok { Phase::Open } else { Phase::Failed };
            lives[number].current &= ok;
        }
    };
    let assert_closed = |lives: &[Life], phases: &[Phase]| {
        let mut closed = manager.closed.lock().unwrap().clone();
        closed.sort_unstable();
        assert_eq!(
            closed,
            Vec::from_iter((0..lives.len()).filter(|&n| phases.contains(&lives[n].phase)))
        );
    };

    for step in steps {
        let current = |key| lives.iter().position(|life| life.key == key && life.current);
        match step {
            Step::Get(key) => {
                let number = current(key).unwrap_or_else(|| {
                    lives.push(Life { key, phase: Phase::Queued, current: true });
                    lives.len() - 1
                });
                let mut task = Task::new(async move { cache.get(&key).await });
                callers.push((
                    number,
                    task.poll().map_or(Caller::Waiting(task), |hit| Caller::Holding(hit.unwrap())),
                ));
            }
            Step::EndCreate(key, ok) => end_create(&mut lives, key, ok),
            Step::Invalidate(key) => {
                assert_eq!(cache.invalidate(&key), current(key).is_some());
                lives.iter_mut().for_each(|life| life.current &= life.key != key);
            }
            _ if callers.is_empty() => {}
            Step::InvalidateHandle(index) => {
                if let (number, Caller::Holding(handle)) = index.get(&callers) {
                    assert_eq!(
                        Handle::invalidate(handle),
                        std::mem::take(&mut lives[*number].current)
                    );
                }
            }
            Step::Drop(index) => drop(callers.remove(index.index(callers.len()))),
        }
        settle().await;
        advance(&mut lives, &callers, exclusive);

        callers.retain_mut(|(number, caller)| {
            if let Caller::Waiting(task) = caller {
                match (task.is_woken().then(|| task.poll()).flatten(), lives[*number].phase) {
                    (None, Phase::Queued | Phase::Creating) => return true,
                    (Some(Err(Error::Create(_))), Phase::Failed) => return false,
                    (Some(Ok(handle)), Phase::Open) => *caller = Caller::Holding(handle),
                    (outcome, _) => panic!("a caller of {number} got {outcome:?}"),
                }
            }
            assert!(matches!(caller, Caller::Holding(handle) if **handle == *number));
            true
        });
        manager.running.lock().unwrap().retain(|_, create| !create.is_closed());
        let creating =
            lives.iter().filter(|life| life.phase == Phase::Creating).map(|life| life.key);
        assert_eq!(
            BTreeSet::from_iter(manager.running.lock().unwrap().keys().copied()),
            creating.collect()
        );
        assert_eq!(
            cache.len(),
            lives.iter().filter(|life| life.current && life.phase == Phase::Open).count()
        );
        assert_closed(&lives, &[Phase::Closed]);
    }

    drop((callers, Task::new(cache.shutdown()).poll()));
    (0..3).for_each(|key| end_create(&mut lives, key, true));
    cache.shutdown().await;
    assert_closed(&lives, &[Phase::Open, Phase::Closed]);
    assert_eq!((cache.len(), cache.stats().closed), (0, cache.stats().created));
}

/// The model is a list of keys from the least to the most recently used.
async fn compare_eviction(uses: Vec<u8>, capacity: usize) {
    let cache = builder().capacity(capacity).build();
    let (mut order, mut evicted) = (Vec::new(), Vec::new());
    for key in uses.iter().map(u8::to_string) {
        cache.get(&key).await.unwrap();
        order.retain(|other| *other != key);
        order.push(key);
        evicted.extend(order.drain(..order.len().saturating_sub(capacity)));
        assert_eq!(closed(&cache).await, evicted);
    }
    cache.shutdown().await;
    assert_eq!((cache.len(), cache.stats().closed), (0, cache.stats().created));
}

fn run(test: impl Future<Output = ()>) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime
        .unwrap()
        .block_on(async { tokio::time::timeout(3600 * super::SECOND, test).await })
        .expect("it hangs");
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    #[test]
    fn cache_matches_the_model(steps in steps(), exclusive: bool) {
        run(compare(steps, exclusive));
    }

    #[test]
    fn eviction_matches_a_list(uses in vec(0..8_u8, 0..40), capacity in 0..6_usize) {
        run(compare_eviction(uses, capacity));
    }
}
