//! Decides how long a watcher waits after a failure, and which failures it logs.

use std::collections::HashSet;
use std::mem::{self, Discriminant};
use std::time::{Duration, Instant};

use super::backoff::Backoff;
use super::error::Error;

/// A server that asks for no wait would get a flood, and one that asks for a day would leave Services stale.
const MIN_RETRY_AFTER: Duration = Duration::from_secs(1);
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
/// After this many failures in a row, backoff applies even where `Retry-After` asks for less. client-go has the same.
const MAX_PROMPT_RETRIES: u32 = 10;
/// Each cause gets one warning in this time.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// What the log last said of a kind.
#[derive(Clone, Copy, PartialEq)]
enum Reported {
    Following,
    RequestsFail,
    /// Watches begin well and then fail, so one that begins proves nothing.
    WatchesFail,
}

pub struct Retry {
    kind: &'static str,
    backoff: Backoff,
    failures_in_a_row: u32,
    reported: Reported,
    /// The errors and status codes that have had a warning since `interval_start`.
    warned: HashSet<(Discriminant<Error>, Option<u16>)>,
    interval_start: Instant,
}

impl Retry {
    pub fn new(kind: &'static str) -> Self {
        Self {
            kind,
            backoff: Backoff::default(),
            failures_in_a_row: 0,
            reported: Reported::Following,
            warned: HashSet::new(),
            interval_start: Instant::now(),
        }
    }

    /// Logs a failure, and returns how long to wait.
    pub fn failed(&mut self, error: &Error) -> Duration {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        let delay = self.delay(error);
        self.log(error, delay);
        delay
    }

    /// Notes that a request got its 200.
    pub fn answered(&mut self) {
        self.failures_in_a_row = 0;
        if self.reported == Reported::RequestsFail {
            self.log_recovery();
        }
    }

    /// Notes that a watch brought a change.
    pub fn watch_delivered(&mut self) {
        if self.reported != Reported::Following {
            self.log_recovery();
        }
    }

    fn delay(&mut self, error: &Error) -> Duration {
        let Some(asked) = error.failure().and_then(|failure| failure.retry_after) else {
            return self.backoff.next_delay();
        };
        // Nodes that were turned away together should not come back together.
        let asked = asked.clamp(MIN_RETRY_AFTER, MAX_RETRY_AFTER).mul_f64(rand::random_range(1.0..1.25));
        let was_shed = matches!(error, Error::Status(_)) && !error.is_version_unavailable();
        if was_shed && self.failures_in_a_row <= MAX_PROMPT_RETRIES {
            asked
        } else {
            asked.max(self.backoff.next_delay())
        }
    }

    fn log(&mut self, error: &Error, delay: Duration) {
        let kind = self.kind;
        if self.interval_start.elapsed() >= WARNING_INTERVAL {
            self.interval_start = Instant::now();
            self.warned.clear();
        }
        if !self.warned.insert((mem::discriminant(error), error.code())) {
            tracing::debug!("cannot follow {kind}: {error}; retrying in {delay:.1?}");
        } else if error.is_version_unavailable() {
            tracing::info!("listing {kind} again, as {error}");
        } else {
            tracing::warn!("cannot follow {kind}: {error}; the last state stays in force while we retry");
            self.reported = match error {
                Error::WatchEnded(_) | Error::EmptyWatch | Error::Unreadable(_) => Reported::WatchesFail,
                _ => Reported::RequestsFail,
            };
        }
    }

    fn log_recovery(&mut self) {
        self.reported = Reported::Following;
        tracing::info!("following {} again", self.kind);
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::super::status::Failure;
    use super::*;

    fn shed(seconds: u64) -> Error {
        let mut failure = Failure::from(Status::failure("too many requests", "").with_code(429));
        failure.retry_after = Some(Duration::from_secs(seconds));
        Error::Status(failure)
    }

    #[track_caller]
    fn assert_between(delay: Duration, least: f64, most: f64) {
        assert!((least - 0.01..most + 0.01).contains(&delay.as_secs_f64()), "{delay:?} is not {least} to {most} s");
    }

    #[test]
    fn backoff_doubles_to_half_a_minute_with_jitter() {
        let mut retry = Retry::new("Services");
        for base in [0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30.0, 30.0] {
            assert_between(retry.failed(&Error::Silent), base, 2.0 * base);
        }
        let firsts: HashSet<_> = (0..10).map(|_| Retry::new("Services").failed(&Error::Silent)).collect();
        assert!(firsts.len() > 1, "every node would retry at the same time");
    }

    #[test]
    fn retry_after_is_honoured_within_bounds() {
        for (asked, least) in [(0, 1.0), (30, 30.0), (u64::MAX, 300.0)] {
            assert_between(Retry::new("Services").failed(&shed(asked)), least, 1.25 * least);
        }
    }

    #[test]
    fn a_server_that_keeps_shedding_gets_backoff_until_it_answers() {
        let mut retry = Retry::new("Services");
        let delays: Vec<_> = (0..20).map(|_| retry.failed(&shed(1))).collect();
        assert_between(delays[9], 1.0, 1.25);
        assert_between(delays[19], 30.0, 60.0);
        retry.answered();
        assert_between(retry.failed(&shed(1)), 1.0, 1.25);
    }
}
