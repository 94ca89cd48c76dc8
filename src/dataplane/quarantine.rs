//! UDP source ports to which an endpoint may still send datagrams for a flow that has ended.
//!
//! The kernel hands a freed port out again at random. If the next flow to that endpoint got it, those datagrams would
//! reach the wrong client. Services on different workers can share an endpoint, so the process has one quarantine.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

use crate::balance::Millis;

/// With this many ports in quarantine, only DNS flows are evicted, as their ports stay only briefly.
const MAX_PORTS: usize = 1 << 17;
const EXPIRY_INTERVAL: Millis = 500;
/// Of the DNS flows that have had all their answers, only this many in each interval put their port in quarantine.
/// That is 1,000 a second for 5 s each, or about a fifth of the node's ephemeral ports.
const ANSWERED_QUERIES_PER_INTERVAL: usize = 500;
/// Each shard has a lock of its own, so that workers seldom meet, and none waits while the whole table is walked.
const SHARDS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourcePort {
    pub port: u16,
    pub endpoint: SocketAddr,
}

/// Gives the end of each port's quarantine.
type Shard = HashMap<SourcePort, Millis>;

/// A new flow takes one shard's lock for one lookup. No lock is held across a call on a socket.
#[derive(Default)]
pub struct PortQuarantine {
    shards: [Mutex<Shard>; SHARDS],
    /// The number of entries in all shards. It changes only under the lock of the shard that changes.
    len: AtomicUsize,
    answered_queries: AtomicUsize,
    next_expiry: AtomicU64,
}

fn lock(shard: &Mutex<Shard>) -> MutexGuard<'_, Shard> {
    shard.lock().unwrap_or_else(PoisonError::into_inner)
}

impl PortQuarantine {
    fn shard(&self, source: SourcePort) -> MutexGuard<'_, Shard> {
        lock(&self.shards[usize::from(source.port) % SHARDS])
    }

    pub fn add(&self, source: SourcePort, until: Millis) {
        let mut shard = self.shard(source);
        if shard.insert(source, until).is_none() {
            self.len.fetch_add(1, Relaxed);
        }
    }

    /// Counts a DNS flow that has had its answers, and says whether its port should be quarantined all the same.
    pub fn admits_answered_query(&self) -> bool {
        self.answered_queries.fetch_add(1, Relaxed) < ANSWERED_QUERIES_PER_INTERVAL
    }

    pub fn holds(&self, source: SourcePort, now: Millis) -> bool {
        self.shard(source).get(&source).is_some_and(|until| now < *until)
    }

    pub fn is_empty(&self) -> bool {
        self.len.load(Relaxed) == 0
    }

    pub fn is_full(&self) -> bool {
        self.len.load(Relaxed) >= MAX_PORTS
    }

    /// Lists each port with the end of its quarantine, for a successor.
    pub fn entries(&self) -> Vec<(SourcePort, Millis)> {
        let mut entries = Vec::new();
        for shard in &self.shards {
            entries.extend(lock(shard).iter().map(|(source, until)| (*source, *until)));
        }
        entries
    }

    /// Every worker calls this, and the first in each interval does the work.
    pub fn remove_expired(&self, now: Millis) {
        let due = self.next_expiry.load(Relaxed);
        if now < due || self.next_expiry.compare_exchange(due, now + EXPIRY_INTERVAL, Relaxed, Relaxed).is_err() {
            return;
        }
        self.answered_queries.store(0, Relaxed);
        for shard in &self.shards {
            let mut shard = lock(shard);
            let before = shard.len();
            shard.retain(|_, until| now < *until);
            self.len.fetch_sub(before - shard.len(), Relaxed);
            if shard.is_empty() {
                shard.shrink_to_fit();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(port: u16, host: u8) -> SourcePort {
        SourcePort { port, endpoint: ([10, 0, 0, host], 5683).into() }
    }

    #[test]
    fn a_port_is_quarantined_for_one_endpoint_until_its_time() {
        let quarantine = PortQuarantine::default();
        quarantine.add(source(1, 1), 50);
        assert!(quarantine.holds(source(1, 1), 49));
        assert!(!quarantine.holds(source(1, 1), 50));
        assert!(!quarantine.holds(source(1, 2), 49));
        assert!(!quarantine.holds(source(2, 1), 49));
    }

    #[test]
    fn expiry_makes_room_in_a_full_table_and_for_more_answered_queries() {
        let quarantine = PortQuarantine::default();
        for host in [0, 1, 1] {
            for port in 0..=u16::MAX {
                quarantine.add(source(port, host), 50);
            }
        }
        assert!(quarantine.is_full());
        assert_eq!((0..1000).filter(|_| quarantine.admits_answered_query()).count(), 500);
        quarantine.remove_expired(50);
        assert!(quarantine.is_empty() && quarantine.admits_answered_query());
    }
}
