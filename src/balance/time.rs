//! Points in time, as the balancer and the workers keep them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A time in milliseconds on a clock that only goes forward, or a span of that clock.
pub type Millis = u64;

/// An `Option<Millis>` that threads can share without a lock.
#[derive(Debug, Default)]
pub struct AtomicTime {
    /// The time plus one, which leaves zero for `None`.
    encoded: AtomicU64,
}

impl AtomicTime {
    pub fn get(&self) -> Option<Millis> {
        self.encoded.load(Relaxed).checked_sub(1)
    }

    pub fn set(&self, time: Option<Millis>) {
        self.encoded.store(time.map_or(0, |time| time.saturating_add(1)), Relaxed);
    }
}
