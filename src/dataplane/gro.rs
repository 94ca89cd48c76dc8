//! Whether a UDP socket takes several datagrams in one packet. That is turned on only once it has carried bulk.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::net::{RecvFlags, recv};
use socket2::Socket;

use crate::sys::udp;

/// How often a socket is read before its GRO is turned off all the same. Under a flood, this bounds the pause.
pub const MAX_ROUNDS: usize = 256;

/// An inherited socket may have GRO although this says not, which does no harm: each packet says what it holds.
#[derive(Default)]
pub struct Gro(AtomicBool);

impl Gro {
    pub fn is_on(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn turn_on(&self, socket: &Socket) {
        if !self.0.swap(true, Relaxed) {
            let _ = udp::set_gro(socket.as_fd(), true);
        }
    }

    /// Turns GRO off, unless the socket must be read first, and returns whether it has. Packets that were queued before
    /// would pass for one datagram each. `round` counts the earlier tries.
    pub fn turn_off(&self, socket: &Socket, round: usize) -> bool {
        self.0.store(false, Relaxed);
        if !udp::may_have_gro(socket.as_fd()) {
            return true;
        }
        let _ = udp::set_gro(socket.as_fd(), false);
        let must_be_read = round < MAX_ROUNDS && recv(socket, &mut [0], RecvFlags::PEEK).is_ok();
        if must_be_read {
            self.turn_on(socket);
        }
        !must_be_read
    }
}
