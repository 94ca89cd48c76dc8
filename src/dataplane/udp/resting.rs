//! Source ports to which an endpoint may still send datagrams for a flow that has ended.
//!
//! The kernel hands a freed port out again at random. If the next flow to that endpoint got it, those datagrams would
//! reach the wrong client. Services on different workers can share an endpoint, so the process has one table.

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

use crate::balance::Millis;

/// At this many resting ports, no flow is evicted unless it is DNS, whose ports rest only briefly.
const MAX_PORTS: usize = 1 << 17;
const SWEEP_INTERVAL: Millis = 500;
/// DNS flows that have had their answers rest their ports only at this rate, a fifth of what would leave no port free.
const ANSWERED_QUERIES_PER_SWEEP: u32 = 500;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourcePort {
    pub port: u16,
    pub endpoint: SocketAddr,
}

#[derive(Default)]
pub struct Resting(Mutex<Table>);

#[derive(Default)]
struct Table {
    until: HashMap<SourcePort, Millis>,
    answered_queries: u32,
    next_sweep: Millis,
}

impl Resting {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, source: SourcePort, until: Millis) {
        self.table().until.insert(source, until);
    }

    /// Counts a DNS flow that has had its answers, and says whether its port should rest all the same.
    pub fn admits_answered_query(&self) -> bool {
        let mut table = self.table();
        table.answered_queries = table.answered_queries.saturating_add(1);
        table.answered_queries <= ANSWERED_QUERIES_PER_SWEEP
    }

    pub fn holds(&self, source: SourcePort, now: Millis) -> bool {
        self.table().until.get(&source).is_some_and(|until| now < *until)
    }

    pub fn is_empty(&self) -> bool {
        self.table().until.is_empty()
    }

    pub fn is_full(&self) -> bool {
        self.table().until.len() >= MAX_PORTS
    }

    /// Each port with the end of its rest, for a successor.
    pub fn entries(&self) -> Vec<(SourcePort, Millis)> {
        self.table().until.iter().map(|(source, until)| (*source, *until)).collect()
    }

    /// Every worker calls this, and the first to find a sweep due does it.
    pub fn sweep(&self, now: Millis) {
        let mut table = self.table();
        if now < table.next_sweep {
            return;
        }
        table.next_sweep = now + SWEEP_INTERVAL;
        table.answered_queries = 0;
        table.until.retain(|_, until| now < *until);
        if table.until.is_empty() {
            table.until.shrink_to_fit();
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
    fn a_port_rests_for_one_endpoint_until_its_time() {
        let resting = Resting::default();
        resting.add(source(1, 1), 50);
        assert!(resting.holds(source(1, 1), 49));
        assert!(
            !resting.holds(source(1, 1), 50) && !resting.holds(source(1, 2), 49) && !resting.holds(source(2, 1), 49)
        );
    }

    #[test]
    fn a_sweep_makes_room_in_a_full_table_and_for_more_answered_queries() {
        let resting = Resting::default();
        for host in 0..2 {
            (0..=u16::MAX).for_each(|port| resting.add(source(port, host), 50));
        }
        assert!(resting.is_full());
        assert_eq!((0..1000).filter(|_| resting.admits_answered_query()).count(), 500);
        resting.sweep(50);
        assert!(resting.is_empty() && resting.admits_answered_query());
    }
}
