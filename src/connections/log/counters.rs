//! The metrics of the connection log.

use metrics::{Counter, counter, describe_counter};

const WRITTEN: &str = "kube_splice_connection_log_lines_total";
const DROPPED: &str = "kube_splice_connection_log_dropped_lines_total";

#[derive(Clone)]
pub struct Counters {
    pub written: Counter,
    /// Lines came faster than the file took them.
    pub backlog: Counter,
    /// More clients were refused in one second than are logged.
    pub flood: Counter,
    pub write_failed: Counter,
}

impl Counters {
    /// The series begin at 0, so that the first drop shows as an increase.
    pub fn register() -> Self {
        describe_counter!(WRITTEN, "Lines written to the connection log.");
        describe_counter!(DROPPED, "Lines that the connection log has dropped.");
        Self {
            written: counter!(WRITTEN),
            backlog: counter!(DROPPED, "reason" => "backlog"),
            flood: counter!(DROPPED, "reason" => "flood"),
            write_failed: counter!(DROPPED, "reason" => "write_failed"),
        }
    }
}
