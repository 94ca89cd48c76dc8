//! File descriptors are the one resource that all Services share. These quotas keep one from starving the others.
//!
//! A Service may hold a multiple of what is still free. However many flood, each stops with some left over, and
//! nothing has to be reserved for the thousands that are idle. Within a Service, and across all of them, `holders` says
//! which client gives way.

use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::eviction::{Evictions, Resource};
use super::holders::{Holders, Ruling, Supply};
use crate::model::Protocol;

/// This many listeners may come out of the reserve of file descriptors, which a flood leaves alone.
const LISTENERS_FROM_RESERVE: usize = 16;

/// The file descriptors that the process has for listeners, connections, flows and pipes.
#[derive(Default)]
pub struct FdBudget {
    capacity: AtomicUsize,
    /// This leaves out the pipes, which give way to everything else.
    used: AtomicUsize,
    of_pipes: AtomicUsize,
    flows: AtomicUsize,
    /// Each flow takes one of the node's ephemeral UDP ports, which others need too.
    max_flows: AtomicUsize,
    /// Who holds the file descriptors, and who the flows.
    clients: Mutex<Holders>,
    flow_clients: Mutex<Holders>,
}

/// Whether a client may have another flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowRoom {
    Enough,
    /// A flow of its Service must give way first.
    ServiceFull,
    /// The node is full and nobody holds clearly more than this client, so only one of its own may give way.
    NodeFull,
}

/// The last of a resource is for the clients that displace another, and come before that one has gone.
fn node_supply(used: &AtomicUsize, limit: &AtomicUsize) -> Supply {
    let limit = limit.load(Relaxed);
    Supply::of(used.load(Relaxed), limit - limit.div_ceil(32))
}

fn lock(holders: &Mutex<Holders>) -> MutexGuard<'_, Holders> {
    holders.lock().unwrap_or_else(PoisonError::into_inner)
}

impl FdBudget {
    pub fn set_capacity(&self, capacity: usize) {
        self.capacity.store(capacity, Relaxed);
    }

    pub fn set_max_flows(&self, flows: usize) {
        self.max_flows.store(flows, Relaxed);
    }

    pub fn flows(&self) -> usize {
        self.flows.load(Relaxed)
    }

    fn spare_flows(&self) -> usize {
        self.max_flows.load(Relaxed).saturating_sub(self.flows())
    }

    pub fn capacity(&self) -> usize {
        self.capacity.load(Relaxed)
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed) + self.of_pipes.load(Relaxed)
    }

    fn free(&self) -> usize {
        self.capacity().saturating_sub(self.used.load(Relaxed))
    }

    /// Whether file descriptors can be spared for something that only makes things faster, such as a pipe.
    pub fn has_plenty(&self) -> bool {
        self.free() > self.capacity() / 8
    }

    /// Pipes take so few that the reserve covers them until they have given way.
    pub fn has_room_for_pipe(&self) -> bool {
        self.has_plenty() && self.of_pipes.load(Relaxed) < self.capacity() / 16
    }

    pub fn add_pipe(&self) {
        self.of_pipes.fetch_add(2, Relaxed);
    }

    pub fn remove_pipe(&self) {
        self.of_pipes.fetch_sub(2, Relaxed);
    }

    pub fn has_room_for_listener(&self) -> bool {
        self.used.load(Relaxed) < self.capacity() + LISTENERS_FROM_RESERVE
    }

    fn add(&self, fds: usize) {
        self.used.fetch_add(fds, Relaxed);
    }

    fn release(&self, fds: usize) {
        self.used.fetch_sub(fds, Relaxed);
    }
}

/// The file descriptors that one Service holds for one protocol.
pub struct ServiceQuota {
    budget: Arc<FdBudget>,
    /// The file descriptors of its connections or flows.
    used: AtomicUsize,
    /// Only TCP is counted here. All of a Service's flows are on one worker, which keeps count itself.
    clients: Mutex<Holders>,
}

/// The file descriptors that one connection or flow takes.
pub fn fds_of(protocol: Protocol) -> usize {
    match protocol {
        Protocol::Tcp => 2,
        Protocol::Udp => 1,
    }
}

impl ServiceQuota {
    pub fn new(budget: &Arc<FdBudget>) -> Arc<Self> {
        Arc::new(Self { budget: budget.clone(), used: 0.into(), clients: Mutex::default() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// TCP may take three quarters of what the others leave. UDP may take half, as its flows can be evicted.
    pub fn has_room(&self, protocol: Protocol) -> bool {
        let own = self.used();
        let free = self.budget.free();
        free >= fds_of(protocol)
            && match protocol {
                Protocol::Tcp => own < 3 * free,
                Protocol::Udp => own < free && own < 3 * self.budget.spare_flows(),
            }
    }

    pub fn supply(&self, protocol: Protocol) -> Supply {
        match protocol {
            _ if !self.has_room(protocol) => Supply::Exhausted,
            Protocol::Tcp => Supply::of(self.used(), (3 * (self.used() + self.budget.free())).div_ceil(4)),
            Protocol::Udp => Supply::Ample,
        }
    }

    /// Whether others have grown so much that this Service's flows are clearly past its quota of file descriptors.
    pub fn flows_are_in_the_way(&self) -> bool {
        let free = self.budget.free();
        self.used() > free + free / 8 + 1
    }

    pub fn resource(&self) -> Resource {
        Resource::ServiceFds(std::ptr::from_ref(self).addr())
    }

    /// Whether this client may have another connection. If another client must give way, that is noted in `evictions`.
    pub fn admits_connection(&self, client: IpAddr, evictions: &mut Evictions) -> bool {
        let cost = fds_of(Protocol::Tcp);
        let budget = &self.budget;
        let of_service = match self.supply(Protocol::Tcp) {
            Supply::Ample => Ruling::Admit,
            _ if budget.free() < cost => Ruling::Refuse,
            // The quota is small only because a client of other Services holds more than this whole Service does.
            _ if lock(&budget.clients).clearly_above(self.used(), cost).is_some_and(|holder| holder != client) => {
                Ruling::Admit
            }
            supply => lock(&self.clients).rule(client, cost, supply),
        };
        let of_node = match node_supply(&budget.used, &budget.capacity) {
            Supply::Ample => Ruling::Admit,
            supply => lock(&budget.clients).rule(client, cost, supply),
        };
        match (of_service, of_node) {
            (Ruling::Refuse, _) | (Ruling::Admit, Ruling::Refuse) => return false,
            // This takes no more of the node's than it frees.
            (Ruling::Displace { .. }, _) => evictions.follow(of_service, self.resource(), cost),
            (Ruling::Admit, _) => evictions.follow(of_node, Resource::NodeFds, cost),
        }
        true
    }

    /// Flows can be evicted at little cost, so nobody is refused one before the node is full.
    pub fn room_for_flow(&self, client: IpAddr, evictions: &mut Evictions) -> FlowRoom {
        let budget = &self.budget;
        for (resource, used, limit, holders) in [
            (Resource::UdpPorts, &budget.flows, &budget.max_flows, &budget.flow_clients),
            (Resource::NodeFds, &budget.used, &budget.capacity, &budget.clients),
        ] {
            if node_supply(used, limit) == Supply::Exhausted {
                match lock(holders).rule(client, 1, Supply::Exhausted) {
                    Ruling::Refuse => return FlowRoom::NodeFull,
                    ruling if self.has_room(Protocol::Udp) || self.used() == 0 => evictions.follow(ruling, resource, 1),
                    _ => {}
                }
            }
        }
        if self.has_room(Protocol::Udp) { FlowRoom::Enough } else { FlowRoom::ServiceFull }
    }

    fn holders_for(&self, protocol: Protocol) -> [&Mutex<Holders>; 2] {
        match protocol {
            Protocol::Tcp => [&self.budget.clients, &self.clients],
            Protocol::Udp => [&self.budget.clients, &self.budget.flow_clients],
        }
    }

    /// Counts a connection or flow as its client's, until [`Self::release_client`].
    pub fn hold_for_client(&self, client: IpAddr, protocol: Protocol) {
        for holders in self.holders_for(protocol) {
            lock(holders).add(client, fds_of(protocol));
        }
    }

    pub fn release_client(&self, client: IpAddr, protocol: Protocol) {
        for holders in self.holders_for(protocol) {
            lock(holders).release(client, fds_of(protocol));
        }
    }

    pub fn add_listener(&self) {
        self.budget.add(1);
    }

    pub fn remove_listener(&self) {
        self.budget.release(1);
    }

    pub fn take(&self, protocol: Protocol) {
        self.used.fetch_add(fds_of(protocol), Relaxed);
        self.budget.add(fds_of(protocol));
        if protocol == Protocol::Udp {
            self.budget.flows.fetch_add(1, Relaxed);
        }
    }

    pub fn give_back(&self, protocol: Protocol) {
        self.used.fetch_sub(fds_of(protocol), Relaxed);
        self.budget.release(fds_of(protocol));
        if protocol == Protocol::Udp {
            self.budget.flows.fetch_sub(1, Relaxed);
        }
    }
}

/// One file descriptor beyond a connection's two, for a dial that races another.
pub struct ExtraFd(Arc<ServiceQuota>);

impl ExtraFd {
    pub fn new(quota: &Arc<ServiceQuota>) -> Self {
        quota.used.fetch_add(1, Relaxed);
        quota.budget.add(1);
        Self(quota.clone())
    }
}

impl Drop for ExtraFd {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
        self.0.budget.release(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flood(capacity: usize, protocols: &[Protocol]) -> Vec<usize> {
        let budget = Arc::new(FdBudget::default());
        budget.set_capacity(capacity);
        budget.set_max_flows(24_000);
        let admitted = |protocol: &Protocol| {
            let quota = ServiceQuota::new(&budget);
            let mut count = 0;
            while quota.has_room(*protocol) {
                quota.take(*protocol);
                count += 1;
            }
            count
        };
        protocols.iter().map(admitted).collect()
    }

    #[test]
    fn every_flood_leaves_room_for_the_next_service() {
        assert_eq!(flood(1600, &[Protocol::Tcp, Protocol::Udp, Protocol::Tcp]), [600, 200, 75]);
    }

    #[test]
    fn flows_are_bounded_by_the_scarcer_of_fds_and_source_ports() {
        assert_eq!(flood(30_000, &[Protocol::Udp]), [15_000]);
        assert_eq!(flood(1 << 20, &[Protocol::Udp; 2]), [18_000, 4_500]);
    }

    #[test]
    fn one_client_that_floods_every_service_leaves_room_for_another() {
        let budget = Arc::new(FdBudget::default());
        budget.set_capacity(3200);
        let take_all = |quota: &ServiceQuota, client: [u8; 4]| {
            let mut count = 0;
            while count < 100_000 && quota.admits_connection(client.into(), &mut Evictions::default()) {
                quota.take(Protocol::Tcp);
                quota.hold_for_client(client.into(), Protocol::Tcp);
                count += 1;
            }
            count
        };
        let hoarded: Vec<_> = (0..4).map(|_| take_all(&ServiceQuota::new(&budget), [10, 0, 0, 1])).collect();
        assert_eq!(hoarded, [1050, 307, 0, 0]);
        assert!(take_all(&ServiceQuota::new(&budget), [10, 0, 0, 2]) > 150);
    }

    #[test]
    fn pipes_take_nothing_from_a_quota() {
        let budget = Arc::new(FdBudget::default());
        budget.set_capacity(320);
        while budget.has_room_for_pipe() {
            budget.add_pipe();
        }
        assert_eq!((budget.used(), budget.free()), (20, 320));
    }
}
