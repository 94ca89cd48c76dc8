//! Passes work in batches to a thread. Whoever adds to it never waits for that thread.

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

#[derive(Default)]
pub struct Mailbox<T> {
    state: Mutex<State<T>>,
    changed: Condvar,
}

#[derive(Default)]
pub struct State<T> {
    pub contents: T,
    pub is_closed: bool,
}

impl<T> Mailbox<T> {
    pub fn lock(&self) -> MutexGuard<'_, State<T>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// This takes a system call.
    pub fn wake(&self) {
        self.changed.notify_one();
    }

    pub fn close(&self) {
        self.lock().is_closed = true;
        self.wake();
    }

    /// Waits until the contents are ready, the mailbox is closed, or the time is up.
    pub fn wait(&self, timeout: Duration, is_ready: fn(&T) -> bool) -> MutexGuard<'_, State<T>> {
        let must_wait = |state: &mut State<T>| !state.is_closed && !is_ready(&state.contents);
        self.changed.wait_timeout_while(self.lock(), timeout, must_wait).unwrap_or_else(PoisonError::into_inner).0
    }
}
