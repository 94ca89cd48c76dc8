//! Spaces the attempts after a failure.

use std::time::Duration;

use kube::runtime::watcher::DefaultBackoff;

/// This is client-go's backoff: 0.8 s, doubling to 30 s, each times 1 to 2. It resets after two minutes without use.
#[derive(Default)]
pub struct Backoff(DefaultBackoff);

impl Backoff {
    pub fn next_delay(&mut self) -> Duration {
        self.0.next().expect("kube's default backoff has no last attempt")
    }
}
