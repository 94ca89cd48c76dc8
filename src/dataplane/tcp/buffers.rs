//! Bounds what the kernel queues for one stream, which it would let grow to many MiB on each of our two sockets.
//!
//! Only bytes that wait are bounded. Those in flight to a reader follow the congestion window, and a distant writer keeps
//! the kernel's own tuning, so that neither is starved.

use std::os::fd::AsFd;
use std::time::Duration;

use socket2::Socket;

use crate::dataplane::socket_memory::SocketMemory;
use crate::sys;

/// Buffers grow only as bytes pass, so shorter streams never pay for the system calls that bound them.
const BOUNDED_FROM_BYTES: u64 = 64 << 10;
/// A writer with a round trip below this is taken to be in the cluster. The zones of a cloud's region are.
const NEAR: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffers {
    Unbounded,
    Large,
    /// These were chosen while socket memory was short.
    Small,
}

impl Buffers {
    /// `bytes` have been passed on from `from` to `to` so far.
    pub fn bound_if_due(&mut self, from: &Socket, to: &Socket, bytes: u64, memory: &SocketMemory) {
        if *self != Self::Unbounded || bytes < BOUNDED_FROM_BYTES {
            return;
        }
        *self = if memory.is_short() { Self::Small } else { Self::Large };
        let (unread, unsent) = if *self == Self::Small { (128 << 10, 32 << 10) } else { (768 << 10, 256 << 10) };
        let _ = to.set_tcp_notsent_lowat(unsent);
        if sys::round_trip_time(from.as_fd()).is_ok_and(|round_trip| round_trip < NEAR) {
            sys::set_receive_buffer(from, unread);
            let _ = sys::set_window_clamp(from.as_fd(), unread);
        }
    }
}
