//! A token bucket.

use crate::balance::Millis;

/// Allows `BURST` events at once, and then one for each `INTERVAL`.
#[derive(Default)]
pub struct RateLimit<const BURST: u64, const INTERVAL: Millis> {
    /// When the whole burst is there again. Each event puts that off by one interval.
    refilled_at: Millis,
}

impl<const BURST: u64, const INTERVAL: Millis> RateLimit<BURST, INTERVAL> {
    pub fn allows(&self, now: Millis) -> bool {
        self.refilled_at <= now + (BURST - 1) * INTERVAL
    }

    pub fn has_whole_burst(&self, now: Millis) -> bool {
        self.refilled_at <= now
    }

    pub fn count(&mut self, now: Millis) {
        self.refilled_at = self.refilled_at.max(now) + INTERVAL;
    }
}
