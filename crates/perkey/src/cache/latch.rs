//! A value that is set once and awaited by many. tokio has one, but loom could not see into it.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use crate::sync::{self, Mutex};

pub(super) struct Latch<T>(Mutex<State<T>>);

enum State<T> {
    Unset(Slab<Waker>),
    Set(T),
}

impl<T> Default for State<T> {
    fn default() -> Self {
        Self::Unset(Slab::new())
    }
}

impl<T: Clone> Latch<T> {
    pub(super) fn new() -> Self {
        Self(Mutex::default())
    }

    /// Sets the value, unless there is one already.
    pub(super) fn set(&self, value: T) {
        let mut state = self.0.lock();
        let State::Unset(wakers) = &mut *state else { return };
        let wakers = mem::take(wakers);
        *state = State::Set(value);
        drop(state);
        wakers.into_iter().for_each(|(_, waker)| waker.wake());
    }

    pub(super) fn wait(&self) -> Wait<'_, T> {
        Wait { latch: self, index: None }
    }
}

pub(super) struct Wait<'a, T> {
    latch: &'a Latch<T>,
    /// Where this waiter's waker is. Absent before the first poll and after the last.
    index: Option<usize>,
}

impl<T: Clone> Future for Wait<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let mut state = self.latch.0.lock();
        match (&mut *state, self.index) {
            (State::Set(value), _) => {
                self.index = None;
                return Poll::Ready(value.clone());
            }
            (State::Unset(wakers), None) => self.index = Some(wakers.insert(cx.waker().clone())),
            (State::Unset(wakers), Some(index)) => {
                let _replaced = sync::refresh(&mut wakers[index], cx.waker());
                drop(state);
            }
        }
        Poll::Pending
    }
}

impl<T> Drop for Wait<'_, T> {
    fn drop(&mut self) {
        let Some(index) = self.index else { return };
        let mut state = self.latch.0.lock();
        if let State::Unset(wakers) = &mut *state {
            let _removed = wakers.remove(index);
            drop(state);
        }
    }
}
