//! A token bucket.

use std::ops::Add;
use std::time::Duration;

/// Allows `BURST` events at once, and then one for each `INTERVAL_SECONDS`. `Time` is an `Instant`, or the `Duration`
/// since a clock began.
pub struct RateLimit<Time, const BURST: u32, const INTERVAL_SECONDS: u64> {
    /// When the whole burst is there again. Each event puts that off by one interval.
    refilled_at: Option<Time>,
}

impl<Time, const BURST: u32, const INTERVAL_SECONDS: u64> Default for RateLimit<Time, BURST, INTERVAL_SECONDS> {
    fn default() -> Self {
        Self { refilled_at: None }
    }
}

impl<Time, const BURST: u32, const INTERVAL_SECONDS: u64> RateLimit<Time, BURST, INTERVAL_SECONDS>
where
    Time: Copy + Ord + Add<Duration, Output = Time>,
{
    pub const INTERVAL: Duration = Duration::from_secs(INTERVAL_SECONDS);

    pub fn allows(&self, now: Time) -> bool {
        self.refilled_at.is_none_or(|time| time <= now + Self::INTERVAL * (BURST - 1))
    }

    pub fn has_whole_burst(&self, now: Time) -> bool {
        self.refilled_at.is_none_or(|time| time <= now)
    }

    pub fn count(&mut self, now: Time) {
        self.refilled_at = Some(self.refilled_at.map_or(now, |time| time.max(now)) + Self::INTERVAL);
    }

    /// Returns whether an event is allowed now, and counts it if so.
    pub fn admit(&mut self, now: Time) -> bool {
        let is_allowed = self.allows(now);
        if is_allowed {
            self.count(now);
        }
        is_allowed
    }
}
