//! A Service port as workers see it.

use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::budget::Share;
use crate::balance::{Balancer, Lease, Millis, Request};
use crate::model::{PortKey, TrafficPolicy};
use crate::stats::PortStats;

/// One connection tries no more endpoints than this. Those that failed are set aside, so the next gets further.
const MAX_TRIES: usize = 64;
const DNS_PORT: u16 = 53;

pub struct Port {
    pub key: PortKey,
    pub balancer: Balancer,
    pub stats: Arc<PortStats>,
    /// The Service port's number, which can change under one name.
    pub(super) number: AtomicU16,
    pub(super) share: Arc<Share>,
    /// The worker that has its listeners.
    pub(super) worker: usize,
}

impl Port {
    pub(super) fn new(key: PortKey, share: Arc<Share>, worker: usize) -> Self {
        Self { key, balancer: Balancer::default(), stats: Arc::default(), number: 0.into(), share, worker }
    }

    /// DNS is the one protocol of which we know that a query has a single answer, which the client checks by its ID.
    pub(super) fn is_dns(&self) -> bool {
        self.number.load(Relaxed) == DNS_PORT
    }

    pub(super) fn has_room(&self) -> bool {
        self.share.has_room(self.key.protocol)
    }

    /// The files that its Service holds for this protocol, if it may take no more.
    pub fn full_quota(&self) -> Option<usize> {
        (!self.has_room()).then(|| self.share.used())
    }

    pub(super) fn pick(
        &self,
        policy: TrafficPolicy,
        client: IpAddr,
        tried: &[SocketAddr],
        now: Millis,
    ) -> Option<Lease> {
        if tried.len() >= MAX_TRIES {
            return None;
        }
        self.balancer.pick(Request { policy, client, tried, now }, |count| rand::random_range(0..count))
    }
}

/// Counts as an active connection or flow of a port, with its files, until it is dropped.
pub struct Ticket(Arc<Port>);

impl Ticket {
    pub fn new(port: &Arc<Port>) -> Self {
        port.share.take(port.key.protocol);
        port.stats.active.fetch_add(1, Relaxed);
        Self(port.clone())
    }
}

impl Deref for Ticket {
    type Target = Port;

    fn deref(&self) -> &Port {
        &self.0
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.share.give_back(self.key.protocol);
        self.stats.active.fetch_sub(1, Relaxed);
    }
}
