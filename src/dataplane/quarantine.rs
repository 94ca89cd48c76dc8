//! UDP source ports to which an endpoint may still send datagrams for a flow that has ended.
//!
//! The kernel hands a freed port out again at random. If the next flow to that endpoint got it, those datagrams would
//! reach the wrong client. Services on different workers can share an endpoint, so the process has one quarantine.
//!
//! A port on which the endpoint has sent something serves its time. One on which it never has is let out early when
//! ports run short, as one-way senders would otherwise use them all up within seconds.

use std::collections::VecDeque;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;

use super::holders::Holders;
use super::source_ports::shard_index;
use crate::balance::Millis;

/// With this many ports in quarantine, no flow is evicted whose port would have to serve its time.
const MAX_PORTS: usize = 1 << 17;
const EXPIRY_INTERVAL: Millis = 500;
/// Of the DNS flows that have had all their answers, only this many in each interval put their port in quarantine.
/// That is 1,000 a second for 5 s each, or about a fifth of the node's ephemeral ports.
const ANSWERED_QUERIES_PER_INTERVAL: usize = 500;
const FEW_PORTS: usize = 8;
/// Each shard has a lock of its own, so that workers seldom meet, and none waits while the whole table is walked.
const SHARDS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourcePort {
    pub port: u16,
    pub endpoint: SocketAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// The port stays until its time, and counts against this client. A predecessor does not tell whose a port was.
    Full(Option<IpAddr>),
    /// The port may be let out early.
    WhileSpare,
}

#[derive(Default)]
struct EndpointPorts {
    /// Gives the end of each port's quarantine.
    ports: HashMap<u16, (Millis, Term)>,
    /// The ports that may be let out early, oldest first, with the same time as in `ports` unless they have left since.
    releasable: VecDeque<(u16, Millis)>,
    clients: Holders,
}

impl EndpointPorts {
    fn insert(&mut self, port: u16, until: Millis, term: Term) {
        if let Some((_, Term::Full(Some(client)))) = self.ports.insert(port, (until, term)) {
            self.clients.release(client, 1);
        }
        match term {
            Term::Full(Some(client)) => self.clients.add(client, 1),
            Term::Full(None) => {}
            Term::WhileSpare => self.releasable.push_back((port, until)),
        }
    }

    fn shrink_to(&mut self, size: usize) {
        while self.ports.len() > size
            && let Some((port, until)) = self.releasable.pop_front()
        {
            if self.ports.get(&port) == Some(&(until, Term::WhileSpare)) {
                self.ports.remove(&port);
            }
        }
    }

    fn remove_expired(&mut self, now: Millis) {
        for (_, (_, term)) in self.ports.extract_if(|_, (until, _)| now >= *until) {
            if let Term::Full(Some(client)) = term {
                self.clients.release(client, 1);
            }
        }
        self.releasable.retain(|(_, until)| now < *until);
    }
}

type Shard = HashMap<SocketAddr, EndpointPorts>;

/// A new flow takes one shard's lock for a lookup or two. No lock is held across a call on a socket.
#[derive(Default)]
pub struct PortQuarantine {
    shards: [Mutex<Shard>; SHARDS],
    /// The number of ports in all shards. It changes only under the lock of the shard that changes.
    len: AtomicUsize,
    answered_queries: AtomicUsize,
    next_expiry: AtomicU64,
}

fn lock(shard: &Mutex<Shard>) -> MutexGuard<'_, Shard> {
    shard.lock().unwrap_or_else(PoisonError::into_inner)
}

impl PortQuarantine {
    fn shard(&self, endpoint: SocketAddr) -> MutexGuard<'_, Shard> {
        lock(&self.shards[shard_index(endpoint, SHARDS)])
    }

    /// Takes on a port that the previous process had in quarantine.
    pub fn inherit(&self, source: SourcePort, until: Millis) {
        self.add(source, until, Term::Full(None), usize::MAX);
    }

    /// `spare` is the number of ports that no flow has. Half of them stay free, as far as releasable ports allow, so
    /// that the kernel soon picks one that is.
    pub(super) fn add(&self, source: SourcePort, until: Millis, term: Term, spare: usize) {
        let mut shard = self.shard(source.endpoint);
        let endpoint = shard.entry(source.endpoint).or_default();
        let before = endpoint.ports.len();
        endpoint.insert(source.port, until, term);
        endpoint.shrink_to(if self.is_full() { before.min(spare / 2) } else { spare / 2 });
        self.len.fetch_add(endpoint.ports.len(), Relaxed);
        self.len.fetch_sub(before, Relaxed);
    }

    /// Counts a DNS flow that has had its answers, and says whether its port should be quarantined all the same.
    pub fn admits_answered_query(&self) -> bool {
        self.answered_queries.fetch_add(1, Relaxed) < ANSWERED_QUERIES_PER_INTERVAL
    }

    pub(super) fn term_of(&self, source: SourcePort, now: Millis) -> Option<Term> {
        let (until, term) = *self.shard(source.endpoint).get(&source.endpoint)?.ports.get(&source.port)?;
        (now < until).then_some(term)
    }

    /// Whether the client must leave the endpoint's last ports to others, as its own ended flows have taken more than a
    /// few, and at least half as many as the average client's.
    pub fn is_hoarder(&self, endpoint: SocketAddr, client: IpAddr, spare: usize) -> bool {
        self.shard(endpoint).get(&endpoint).is_some_and(|EndpointPorts { ports, clients, .. }| {
            let own = clients.of(client);
            ports.len() > spare - spare / 4 && own > FEW_PORTS && 2 * own * clients.clients() >= clients.total()
        })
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
            for (&endpoint, EndpointPorts { ports, .. }) in lock(shard).iter() {
                entries.extend(ports.iter().map(|(&port, (until, _))| (SourcePort { port, endpoint }, *until)));
            }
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
            lock(shard).retain(|_, endpoint| {
                let before = endpoint.ports.len();
                endpoint.remove_expired(now);
                self.len.fetch_sub(before - endpoint.ports.len(), Relaxed);
                !endpoint.ports.is_empty()
            });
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
        quarantine.inherit(source(1, 1), 50);
        let holds = |source, now| quarantine.term_of(source, now).is_some();
        assert!(holds(source(1, 1), 49));
        assert!(!holds(source(1, 1), 50));
        assert!(!holds(source(1, 2), 49));
        assert!(!holds(source(2, 1), 49));
    }

    #[test]
    fn only_ports_that_were_never_answered_leave_early_and_the_oldest_first() {
        let quarantine = PortQuarantine::default();
        for port in 0..10 {
            let term = if port < 2 { Term::Full(None) } else { Term::WhileSpare };
            quarantine.add(source(port, 1), 50, term, 10);
        }
        let held: Vec<_> = (0..10).filter(|port| quarantine.term_of(source(*port, 1), 0).is_some()).collect();
        assert_eq!(held, [0, 1, 7, 8, 9]);
    }

    #[test]
    fn the_client_that_has_filled_the_quarantine_is_the_one_that_waits() {
        let quarantine = PortQuarantine::default();
        let [hoarder, modest] = [1, 2].map(|host| IpAddr::from([10, 0, 1, host]));
        let is_hoarder = |client| quarantine.is_hoarder(source(0, 1).endpoint, client, 100);
        for port in 0..=75 {
            assert!(!is_hoarder(hoarder));
            quarantine.add(source(port, 1), 50, Term::Full(Some(if port < 5 { modest } else { hoarder })), 100);
        }
        assert!(is_hoarder(hoarder) && !is_hoarder(modest));
        quarantine.remove_expired(50);
        assert!(!is_hoarder(hoarder));
    }

    #[test]
    fn expiry_makes_room_in_a_full_table_and_for_more_answered_queries() {
        let quarantine = PortQuarantine::default();
        for host in [0, 1, 1] {
            for port in 0..=u16::MAX {
                quarantine.inherit(source(port, host), 50);
            }
        }
        assert!(quarantine.is_full());
        assert_eq!((0..1000).filter(|_| quarantine.admits_answered_query()).count(), 500);
        quarantine.remove_expired(50);
        assert!(quarantine.is_empty() && quarantine.admits_answered_query());
    }
}
