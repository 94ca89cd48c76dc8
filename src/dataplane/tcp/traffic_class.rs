//! Gives each leg of a connection the DSCP that the other's handshake had. ECN is each leg's own affair.

use std::os::fd::AsFd;

use socket2::Socket;

use crate::model::Family;
use crate::sys;

const DSCP_BITS: u8 = 0xfc;

/// Returns the class of the client's SYN, and marks what goes back to the client with it too. In IPv4 that is the best
/// guess there is, as the kernel does not tell a socket that connects what class its peer sends.
pub fn adopt_from_client(client: &Socket, family: Family) -> u8 {
    let class = sys::take_class_of_syn(client.as_fd()).unwrap_or(0) & DSCP_BITS;
    if class != 0 {
        let _ = sys::set_traffic_class(client, family, class);
    }
    class
}

/// In IPv6, replaces that guess with the class of the backend, which has just accepted.
pub fn follow_backend(backend: &Socket, client: &Socket, family: Family, guess: u8) {
    if family == Family::V6 {
        let class = sys::received_class(backend.as_fd()).map_or(guess, |class| class & DSCP_BITS);
        let _ = sys::note_received_class(backend.as_fd(), false);
        if class != guess {
            let _ = sys::set_traffic_class(client, family, class);
        }
    }
}
