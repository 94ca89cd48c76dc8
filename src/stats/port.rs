//! The counters of one Service port.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};

/// The names are part of the handover protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Counter {
    Connections,
    BytesToBackend,
    BytesToClient,
    SplicedBytes,
    DialRetries,
    DialRefused,
    DialUnreachable,
    DialTimeout,
    DialLoop,
    DialLocal,
    /// This and the next four are TCP clients that we turn away, or UDP datagrams that we drop.
    NoEndpoints,
    Overload,
    NotAllowed,
    Undeliverable,
    QueueFull,
    EvictedFlows,
    ConnectMicros,
    /// A counter of a later release. It takes no room and counts nothing.
    #[serde(other)]
    Unknown,
}

impl Counter {
    const ALL: [Self; Self::Unknown as usize] = {
        use Counter::*;
        [
            Connections,
            BytesToBackend,
            BytesToClient,
            SplicedBytes,
            DialRetries,
            DialRefused,
            DialUnreachable,
            DialTimeout,
            DialLoop,
            DialLocal,
            NoEndpoints,
            Overload,
            NotAllowed,
            Undeliverable,
            QueueFull,
            EvictedFlows,
            ConnectMicros,
        ]
    };
    pub const DIAL_ERRORS: [Self; 5] =
        [Self::DialRefused, Self::DialUnreachable, Self::DialTimeout, Self::DialLoop, Self::DialLocal];
    pub const TURNED_AWAY: [Self; 5] =
        [Self::NoEndpoints, Self::Overload, Self::NotAllowed, Self::Undeliverable, Self::QueueFull];
}

/// Upper bounds of the connect latency's buckets, in microseconds.
pub const CONNECT_BUCKETS: [u64; 8] = [250, 1_000, 5_000, 25_000, 100_000, 300_000, 1_000_000, 5_000_000];

#[derive(Default)]
pub struct PortStats {
    counters: [AtomicU64; Counter::ALL.len()],
    /// Not cumulative; the last has no upper bound.
    connects: [AtomicU64; CONNECT_BUCKETS.len() + 1],
    pub active: AtomicU64,
    pub ready_endpoints: AtomicU64,
}

impl PortStats {
    pub fn add(&self, counter: Counter, amount: u64) {
        if let Some(counter) = self.counters.get(counter as usize) {
            counter.fetch_add(amount, Relaxed);
        }
    }

    pub fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.counters.get(counter as usize).map_or(0, |counter| counter.load(Relaxed))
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

    /// Those above zero.
    pub fn counters(&self) -> BTreeMap<Counter, u64> {
        Counter::ALL.into_iter().map(|counter| (counter, self.get(counter))).filter(|(_, value)| *value > 0).collect()
    }
}
