//! What a client saw during one stretch of time.

use std::time::Duration;
use std::{fmt, io};

use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};

pub struct Tally {
    /// Whole and correct replies.
    pub replies: u64,
    /// Bytes downloaded by bulk streams.
    pub streamed: u64,
    pub elapsed: Duration,
    pub failures: Failures,
    nanoseconds: Histogram<u64>,
}

impl Default for Tally {
    fn default() -> Self {
        let an_hour = 3_600_000_000_000;
        let nanoseconds = Histogram::new_with_max(an_hour, 3).expect("the bounds are valid");
        Self { replies: 0, streamed: 0, elapsed: Duration::ZERO, failures: Failures::default(), nanoseconds }
    }
}

impl Tally {
    pub(super) fn record_reply(&mut self, latency: Duration) {
        self.replies += 1;
        self.nanoseconds.saturating_record(latency.as_nanos() as u64);
    }

    /// Replies, or mebibytes of a stream.
    pub fn operations(&self) -> f64 {
        self.replies as f64 + self.streamed as f64 / (1024.0 * 1024.0)
    }

    pub fn rate(&self) -> f64 {
        self.operations() / self.elapsed.as_secs_f64()
    }

    /// In seconds. Streams have none.
    pub fn latency(&self, quantile: f64) -> Option<f64> {
        (self.replies > 0).then(|| self.nanoseconds.value_at_quantile(quantile) as f64 / 1e9)
    }
}

pub(super) enum Failure {
    Socket(io::Error),
    Closed,
    Corrupt,
    Timeout,
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Socket(error)
    }
}

impl From<nix::Error> for Failure {
    fn from(error: nix::Error) -> Self {
        Self::Socket(error.into())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failures {
    pub corrupt: u64,
    pub timeouts: u64,
    /// Socket errors and connections that ended early.
    pub errors: u64,
    pub first_error: Option<String>,
}

impl Failures {
    pub fn total(&self) -> u64 {
        self.corrupt + self.timeouts + self.errors
    }

    pub fn add(&mut self, other: &Self) {
        self.corrupt += other.corrupt;
        self.timeouts += other.timeouts;
        self.errors += other.errors;
        self.first_error = self.first_error.take().or_else(|| other.first_error.clone());
    }

    pub(super) fn record(&mut self, failure: Failure) {
        match failure {
            Failure::Corrupt => self.corrupt += 1,
            Failure::Timeout => self.timeouts += 1,
            Failure::Closed => self.record_error("the connection ended early"),
            Failure::Socket(error) => self.record_error(error),
        }
    }

    fn record_error(&mut self, error: impl fmt::Display) {
        self.errors += 1;
        self.first_error.get_or_insert_with(|| error.to_string());
    }
}

impl fmt::Display for Failures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.total() == 0 {
            return f.write_str("none");
        }
        write!(f, "{} corrupt, {} timed out, {} errors", self.corrupt, self.timeouts, self.errors)?;
        self.first_error.iter().try_for_each(|error| write!(f, " (first: {error})"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_good_to_a_part_in_a_thousand() {
        let mut tally = Tally::default();
        assert_eq!(tally.latency(0.5), None);
        (1..=1000).for_each(|ms| tally.record_reply(Duration::from_millis(ms)));
        for quantile in [0.5, 0.99, 1.0] {
            assert!((tally.latency(quantile).unwrap() - quantile).abs() < 0.001);
        }
    }
}
