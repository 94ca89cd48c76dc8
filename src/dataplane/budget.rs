//! Files are the one resource that all Services share. These rules keep one from starving the others.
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

#[derive(Default)]
pub struct Budget {
    capacity: AtomicUsize,
    used: AtomicUsize,
    flows: AtomicUsize,
}

impl Budget {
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

    /// Whether files can go to something that only makes things faster, such as a pipe.
    pub fn has_plenty(&self) -> bool {
        self.free() > self.capacity() / 8
    }

    /// A few may come out of the reserve, which a flood leaves alone.
    pub fn has_room_for_listener(&self) -> bool {
        self.used() < self.capacity() + 16
    }

    pub fn add(&self, files: usize) {
        self.used.fetch_add(files, Relaxed);
    }

    pub fn release(&self, files: usize) {
        self.used.fetch_sub(files, Relaxed);
    }
}

/// What one Service holds for one protocol.
pub struct Share {
    budget: Arc<Budget>,
    used: AtomicUsize,
    listeners: AtomicUsize,
}

fn files_of(protocol: Protocol) -> usize {
    match protocol {
        Protocol::Tcp => 2,
        Protocol::Udp => 1,
    }
}

impl Share {
    pub fn new(budget: &Arc<Budget>) -> Arc<Self> {
        Arc::new(Self { budget: budget.clone(), used: 0.into(), listeners: 0.into() })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// TCP may take three quarters of what the others leave. UDP may take half, as its flows can be evicted.
    pub fn has_room(&self, protocol: Protocol) -> bool {
        let (own, free) = (self.used(), self.budget.free());
        free >= files_of(protocol)
            && match protocol {
                Protocol::Tcp => own < 3 * free,
                Protocol::Udp => own < free && own < 3 * MAX_FLOWS.saturating_sub(self.budget.flows.load(Relaxed)),
            }
    }

    /// Listeners may take three quarters of the files, and of the `free_ports`, that the others leave.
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
        self.used.fetch_add(files_of(protocol), Relaxed);
        self.budget.add(files_of(protocol));
        if protocol == Protocol::Udp {
            self.budget.flows.fetch_add(1, Relaxed);
        }
    }

    pub fn give_back(&self, protocol: Protocol) {
        self.used.fetch_sub(files_of(protocol), Relaxed);
        self.budget.release(files_of(protocol));
        if protocol == Protocol::Udp {
            self.budget.flows.fetch_sub(1, Relaxed);
        }
    }
}

/// One file beyond a connection's two, for a dial that races another.
pub struct ExtraFile(Arc<Share>);

impl ExtraFile {
    pub fn new(share: &Arc<Share>) -> Self {
        share.used.fetch_add(1, Relaxed);
        share.budget.add(1);
        Self(share.clone())
    }
}

impl Drop for ExtraFile {
    fn drop(&mut self) {
        self.0.used.fetch_sub(1, Relaxed);
        self.0.budget.release(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flood(capacity: usize, protocols: &[Protocol]) -> Vec<usize> {
        let budget = Arc::new(Budget::default());
        budget.set_capacity(capacity);
        let admitted = |protocol: &Protocol| {
            let share = Share::new(&budget);
            std::iter::from_fn(|| share.has_room(*protocol).then(|| share.take(*protocol))).count()
        };
        protocols.iter().map(admitted).collect()
    }

    #[test]
    fn every_flood_leaves_room_for_the_next_service() {
        assert_eq!(flood(1600, &[Protocol::Tcp, Protocol::Udp, Protocol::Tcp]), [600, 200, 75]);
    }

    #[test]
    fn flows_are_bounded_however_many_files_there_are() {
        assert_eq!(flood(1 << 20, &[Protocol::Udp; 2]), [12_288, 3_072]);
    }
}
