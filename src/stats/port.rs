//! The counters of one Service port.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::close_reason::CloseReason;
use super::counter::Counter;
use super::node_errors;
use crate::balance::Balancer;
use crate::model::{Protocol, ServicePort};

/// The upper bounds of the connect latency's buckets, in microseconds.
pub const CONNECT_BUCKETS: [u64; 8] = [250, 1_000, 5_000, 25_000, 100_000, 300_000, 1_000_000, 5_000_000];

/// What a scrape reads of one Service port. Labels and the gauges of endpoints are worked out from `service_port`.
#[derive(Clone)]
pub struct RegisteredPort {
    pub service_port: Arc<ServicePort>,
    pub stats: Arc<PortStats>,
}

pub struct PortStats {
    protocol: Protocol,
    counters: [AtomicU64; Counter::ALL.len()],
    /// Most ports of a large cluster never have a client on this node.
    details: OnceLock<Box<Details>>,
    /// The number of open connections or flows.
    pub active: AtomicU64,
    /// It has the counters of each endpoint.
    pub(super) balancer: Arc<Balancer>,
}

#[derive(Default)]
struct Details {
    /// The buckets of the connect latency. They are not cumulative, and the last has no upper bound.
    connects: [AtomicU64; CONNECT_BUCKETS.len() + 1],
    /// The counts by [`CloseReason`].
    closes: [AtomicU64; CloseReason::ALL.len()],
}

impl PortStats {
    pub fn new(protocol: Protocol, balancer: Arc<Balancer>) -> Self {
        Self { protocol, counters: Default::default(), details: OnceLock::new(), active: 0.into(), balancer }
    }

    pub fn add(&self, counter: Counter, amount: u64) {
        self.add_to_port_only(counter, amount);
        node_errors::add(counter, self.protocol, amount);
    }

    /// This is for what an earlier process has counted, as the node's totals begin anew with each.
    pub fn add_to_port_only(&self, counter: Counter, amount: u64) {
        self.counters[counter as usize].fetch_add(amount, Relaxed);
    }

    pub fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counters[counter as usize].load(Relaxed)
    }

    pub fn connected_after(&self, micros: u64) {
        self.details().connects[CONNECT_BUCKETS.partition_point(|bound| *bound < micros)].fetch_add(1, Relaxed);
        self.add(Counter::ConnectMicros, micros);
    }

    pub fn connects(&self) -> [u64; CONNECT_BUCKETS.len() + 1] {
        let load = |details: &Details| details.connects.each_ref().map(|bucket| bucket.load(Relaxed));
        self.details.get().map(|details| load(details)).unwrap_or_default()
    }

    pub fn add_connects(&self, counts: &[u64]) {
        for (bucket, count) in self.details().connects.iter().zip(counts) {
            bucket.fetch_add(*count, Relaxed);
        }
    }

    pub fn add_closes(&self, reason: CloseReason, amount: u64) {
        if let Some(index) = reason.index() {
            self.details().closes[index].fetch_add(amount, Relaxed);
        }
    }

    pub fn closes(&self, reason: CloseReason) -> u64 {
        self.details.get().zip(reason.index()).map_or(0, |(details, index)| details.closes[index].load(Relaxed))
    }

    pub fn nonzero_counters(&self) -> impl Iterator<Item = (Counter, u64)> {
        Counter::ALL.iter().map(|counter| (*counter, self.get(*counter))).filter(|(_, value)| *value > 0)
    }

    fn details(&self) -> &Details {
        self.details.get_or_init(Box::default)
    }
}
