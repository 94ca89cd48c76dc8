//! What the health checks are judged by.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::model::{Family, HealthCheck, ObjectName};

#[derive(Default)]
pub struct Health {
    pub families: Vec<Family>,
    pub last_updated: Timestamp,
    /// Since when a change, or a repair, has been waiting for the rules to be written.
    pub waiting_since: Option<Instant>,
    pub node_is_leaving: bool,
    /// SIGTERM has come, and there is no successor.
    pub draining: bool,
    pub checks: BTreeMap<ObjectName, HealthCheck>,
}

impl Health {
    pub fn is_live(&self, timeout: Duration) -> bool {
        self.waiting_since.is_none_or(|since| since.elapsed() < timeout)
    }

    pub fn is_eligible(&self) -> bool {
        !self.node_is_leaving && !self.draining
    }

    pub fn updated(&mut self, waiting_since: Option<Instant>) {
        (self.last_updated, self.waiting_since) = (Timestamp::now(), waiting_since);
    }
}
