//! File descriptors are the one resource that all Services share. These quotas keep one from starving the others.
//!
//! A Service may hold a multiple of what is still free. However many flood, each stops with some left over, and
//! nothing has to be reserved for the thousands that are idle.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::model::Protocol;

/// Each flow takes one of the node's 28,232 ephemeral UDP ports, which others need too.
const MAX_FLOWS: usize = 16_384;
/// A Service may have this many listeners whatever the others use: a flood must not keep a new Service from starting.
const FEW_LISTENERS: usize = 64;

/// This many listeners may come out of the reserve of file descriptors, which a flood leaves alone.
const LISTENERS_FROM_RESERVE: usize = 16;

/// The file descriptors that the process has for listeners, connections, flows and pipes.
#[derive(Default)]
pub struct FdBudget {
    capacity: AtomicUsize,
    used: AtomicUsize,
    flows: AtomicUsize,
}

impl FdBudget {
    pub fn set_capacity(&self, capacity: usize) {
        self.capacity.store(capacity, Relaxed);
    }

    pub fn capacity(&self) -> usize {
        self.capacity.load(Relaxed)
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    fn free(&self) -> usize {
        self.capacity().saturating_sub(self.used())
    }

    /// Whether file descriptors can go to something that only makes things faster, such as a pipe.
    pub fn has_plenty(&self) -> bool {
        self.free() > self.capacity() / 8
    }

    pub fn has_room_for_listener(&self) -> bool {
        self.used() < self.capacity() + LISTENERS_FROM_RESERVE
    }

    pub fn add(&self, fds: usize) {
        self.used.fetch_add(fds, Relaxed);
    }

    pub fn release(&self, fds: usize) {
        self.used.fetch_sub(fds, Relaxed);
    }
}

/// The file descriptors that one Service holds for one protocol.
pub struct ServiceQuota {
    budget: Arc<FdBudget>,
    /// The file descriptors of its connections or flows.
    used: AtomicUsize,
    listeners: AtomicUsize,
}

/// The file descriptors that one connection or flow takes.
fn fds_of(protocol: Protocol) -> usize {
    match protocol {
        Protocol::Tcp => 2,
        Protocol::Udp => 1,
    }
}

impl ServiceQuota {
    pub fn new(budget: &Arc<FdBudget>) -> Arc<Self> {
        Arc::new(Self { budget: budget.clone(), used: 0.into(), listeners: 0.into() })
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
                Protocol::Udp => own < free && own < 3 * MAX_FLOWS.saturating_sub(self.budget.flows.load(Relaxed)),
            }
    }

    /// Listeners may take three quarters of the file descriptors, and of the `free_ports`, that the others leave.
    pub fn may_add_listener(&self, free_ports: usize) -> bool {
        self.listeners.load(Relaxed) < FEW_LISTENERS.max(3 * self.budget.free().min(free_ports))
    }

    pub fn add_listener(&self) {
        self.listeners.fetch_add(1, Relaxed);
        self.budget.add(1);
    }

    pub fn remove_listener(&self) {
        self.listeners.fetch_sub(1, Relaxed);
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
    fn flows_are_bounded_however_many_fds_there_are() {
        assert_eq!(flood(1 << 20, &[Protocol::Udp; 2]), [12_288, 3_072]);
    }
}
