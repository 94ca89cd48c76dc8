//! Sockets of either IP family, behind one set of calls.

use std::io;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

use crate::model::{Family, Protocol};

/// Opens a non-blocking socket.
pub fn socket(family: Family, protocol: Protocol) -> io::Result<Socket> {
    let kind = match protocol {
        Protocol::Tcp => Type::STREAM,
        Protocol::Udp => Type::DGRAM,
    };
    Socket::new(family.pick(Domain::IPV4, Domain::IPV6), kind.nonblocking(), None)
}

/// Lets a socket use an address that the node does not have (`IP_TRANSPARENT`).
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
