//! System calls, and the kernel's quirks around them.

pub mod legacy_table;
pub mod netlink;
pub mod process;
#[allow(unsafe_code)]
mod raw;
mod reserved_ports;
mod source_filter;
pub mod tcp_table;

pub use raw::{BATCH, LARGEST_DATAGRAM, at_urgent_mark, receive_datagrams, send_datagrams};
pub use raw::{
    defer_handshake, dropped_packets, enable_packet_info, keep_no_large_blocks, peer_user, release_free_memory,
    report_unreachable, share_source_ports, take_queued_error, tcp_progress, unacknowledged_bytes,
};
pub use reserved_ports::ReservedPorts;
pub use source_filter::source_filter;

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

use crate::model::{Family, Protocol};

/// A socket that does not block.
pub fn socket(family: Family, protocol: Protocol) -> io::Result<Socket> {
    let kind = match protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Udp => Type::DGRAM,
    };
    Socket::new(family.pick(Domain::IPV4, Domain::IPV6), kind.nonblocking(), None)
}

/// Lets a socket use an address that the node does not have.
pub fn set_transparent(socket: &Socket, family: Family) -> io::Result<()> {
    match family {
        Family::V4 => socket.set_ip_transparent_v4(true),
        Family::V6 => socket.set_ip_transparent_v6(true),
    }
}

pub fn is_transparent(socket: &Socket, family: Family) -> bool {
    match family {
        Family::V4 => socket.ip_transparent_v4().unwrap_or(false),
        Family::V6 => socket.ip_transparent_v6().unwrap_or(false),
    }
}

pub fn local_address(socket: &Socket) -> Option<SocketAddr> {
    socket.local_addr().ok()?.as_socket()
}

/// Whether the kernel was built and booted with this family.
pub fn has_family(family: Family) -> bool {
    !socket(family, Protocol::Udp).is_err_and(|error| error.raw_os_error() == Some(libc::EAFNOSUPPORT))
}

/// Milliseconds on the monotonic clock; never 0.
pub fn now_millis() -> u64 {
    now_micros() / 1000 + 1
}

pub fn now_micros() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}
