//! The kernel memory that all streams and flows hold whose readers are behind. Past the kernel's own limit, every
//! socket on the node would be squeezed.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::holders::Holders;

pub struct SocketMemory {
    pub limit: usize,
    used: AtomicUsize,
}

impl SocketMemory {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0.into() }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// From here on, streams get small buffers, so that the rest lasts for many more of them.
    pub fn is_short(&self) -> bool {
        self.used() > self.limit / 4
    }

    /// Up to here, a stream whose reader is merely slow is not evicted.
    pub fn spares_slow_readers(&self) -> bool {
        self.used() / 2 < self.limit
    }

    /// Replaces a worker's last figure with its new one, and returns that worker's part of what is over the limit.
    pub fn report(&self, last: usize, own: usize) -> usize {
        self.used.fetch_add(own, Relaxed);
        let used = self.used.fetch_sub(last, Relaxed) - last;
        let excess = used.saturating_sub(self.limit) as u128;
        (excess * own as u128).checked_div(used as u128).unwrap_or(0) as usize
    }
}

/// A connection of which one peer is behind with reading.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stalled {
    /// Its place in the worker's slab.
    pub index: usize,
    pub client: IpAddr,
    pub bytes: usize,
    /// The reader is slow, but has not stopped.
    pub is_moving: bool,
}

/// Chooses the connections whose end frees `excess`, beginning with the client that holds most.
pub fn victims(mut stalled: Vec<Stalled>, mut excess: usize, spares_slow_readers: bool) -> Vec<Stalled> {
    if excess == 0 {
        return Vec::new();
    }
    let mut holders = Holders::default();
    for connection in &stalled {
        holders.add(connection.client, connection.bytes);
    }
    stalled.sort_by_key(|connection| Reverse((holders.of(connection.client), !connection.is_moving, connection.bytes)));
    stalled.retain(|connection| {
        let is_needed = excess > 0;
        excess = excess.saturating_sub(connection.bytes);
        // One that is moving is spared, and nobody who holds less pays for it.
        is_needed && !(spares_slow_readers && connection.is_moving)
    });
    stalled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_worker_frees_its_part_of_the_excess() {
        let memory = SocketMemory::new(1000);
        assert_eq!(memory.report(0, 500), 0);
        assert_eq!(memory.report(0, 1500), 750);
        assert_eq!(memory.report(500, 500), 250);
        assert_eq!((memory.report(1500, 0), memory.used()), (0, 500));
    }

    #[test]
    fn the_stopped_streams_of_the_client_that_holds_most_go_first() {
        let all = [(1, 50, false), (2, 30, true), (2, 20, false), (2, 25, false)];
        let stalled = |(index, (client, bytes, is_moving))| Stalled {
            index,
            client: [10, 0, 0, client].into(),
            bytes,
            is_moving,
        };
        let chosen = |excess, spares_slow_readers| {
            let victims = victims(all.into_iter().enumerate().map(stalled).collect(), excess, spares_slow_readers);
            victims.iter().map(|victim| victim.index).collect::<Vec<_>>()
        };
        assert_eq!([0, 25, 75, 76].map(|excess| chosen(excess, true)), [vec![], vec![3], vec![3, 2], vec![3, 2, 0]]);
        assert_eq!(chosen(75, false), [3, 2, 1]);
    }
}
