//! Turns the kernel's count of the packets that a socket has dropped into a count of datagrams.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use socket2::Socket;

use super::inbox::Received;
use crate::sys;

/// The kernel counts a packet of GRO as one, so each is taken to have held as many datagrams as those read last.
pub struct Drops {
    /// The kernel's count, as far as it has been reported.
    reported: AtomicU32,
    datagrams_per_packet: AtomicU32,
}

impl Drops {
    pub fn of_new_socket() -> Self {
        Self { reported: 0.into(), datagrams_per_packet: 1.into() }
    }

    /// Leaves out what the socket has dropped so far.
    pub fn from_now(socket: &Socket) -> Self {
        let drops = Self::of_new_socket();
        drops.take(socket);
        drops
    }

    pub fn note(&self, received: Received) {
        // A queue that has overflowed gives full batches.
        if received.is_full() {
            self.datagrams_per_packet.store((received.datagrams / received.packets) as u32, Relaxed);
        }
    }

    /// Returns the number of datagrams that were dropped since the last call.
    pub fn take(&self, socket: &Socket) -> u64 {
        let Ok(total) = sys::dropped_packets(socket.as_fd()) else { return 0 };
        let packets = total.wrapping_sub(self.reported.swap(total, Relaxed));
        u64::from(packets) * u64::from(self.datagrams_per_packet.load(Relaxed))
    }
}
