//! The counters of one Service port.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::close_reason::CloseReason;
use super::counter::Counter;
use crate::model::ServicePort;

/// The upper bounds of the connect latency's buckets, in microseconds.
pub const CONNECT_BUCKETS: [u64; 8] = [250, 1_000, 5_000, 25_000, 100_000, 300_000, 1_000_000, 5_000_000];

/// What a scrape reads of one Service port. Labels and the gauges of endpoints are worked out from `service_port`.
#[derive(Clone)]
pub struct RegisteredPort {
    pub service_port: Arc<ServicePort>,
    pub stats: Arc<PortStats>,
}

#[derive(Default)]
pub struct PortStats {
    counters: [AtomicU64; Counter::ALL.len()],
    /// The buckets of the connect latency. They are not cumulative, and the last has no upper bound.
    connects: [AtomicU64; CONNECT_BUCKETS.len() + 1],
    /// The counts by [`CloseReason`]. Most ports of a large cluster never have a client on this node.
    closes: OnceLock<Box<[AtomicU64; CloseReason::ALL.len()]>>,
    /// The number of open connections or flows.
    pub active: AtomicU64,
}

impl PortStats {
    pub fn add(&self, counter: Counter, amount: u64) {
        self.counters[counter as usize].fetch_add(amount, Relaxed);
    }

    pub fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    pub fn connected_after(&self, micros: u64) {
        self.connects[CONNECT_BUCKETS.partition_point(|bound| *bound < micros)].fetch_add(1, Relaxed);
        self.add(Counter::ConnectMicros, micros);
    }

    pub fn connects(&self) -> [u64; CONNECT_BUCKETS.len() + 1] {
        self.connects.each_ref().map(|bucket| bucket.load(Relaxed))
    }

    pub fn add_connects(&self, counts: &[u64]) {
        for (bucket, count) in self.connects.iter().zip(counts) {
            bucket.fetch_add(*count, Relaxed);
        }
    }

    pub fn add_closes(&self, reason: CloseReason, amount: u64) {
        if let Some(index) = reason.index() {
            self.closes.get_or_init(Box::default)[index].fetch_add(amount, Relaxed);
        }
    }

    pub fn closes(&self, reason: CloseReason) -> u64 {
        self.closes.get().zip(reason.index()).map_or(0, |(closes, index)| closes[index].load(Relaxed))
    }

    pub fn nonzero_counters(&self) -> impl Iterator<Item = (Counter, u64)> {
        Counter::ALL.iter().map(|counter| (*counter, self.get(*counter))).filter(|(_, value)| *value > 0)
    }
}
