//! Waiting for conditions, so that a busy machine makes a test slower and not wrong.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything that should happen at once may take.
pub const TIMEOUT: Duration = Duration::from_secs(30);

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    within(TIMEOUT, what, holds);
}

#[track_caller]
pub fn within(limit: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < limit, "waited {limit:?} in vain until {what}");
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(250)));
    }
}

/// Repeats a check that must pass all the time.
pub fn throughout(span: Duration, mut check: impl FnMut()) {
    let start = Instant::now();
    while start.elapsed() < span {
        check();
        sleep(Duration::from_millis(100));
    }
    check();
}
