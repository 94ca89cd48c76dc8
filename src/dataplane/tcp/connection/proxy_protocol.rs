//! The PROXY protocol's header, which tells a backend who the client is and which address it dialled.
//!
//! The header is made when the client is taken on, and waits as its pending bytes while the dial is under way. The
//! event that ends the dial writes it whole, or ends the connection. So a connection that is up owes no header, and
//! neither the relay nor its counters, the journal or a successor has to know of one.

use std::net::SocketAddr;
use std::sync::Once;

use proxy_header::{ProxiedAddress, ProxyHeader};
use rustix::net::{SendFlags, send};

use super::{Connection, Link};
use crate::dataplane::context::Context;
use crate::dataplane::record::{CloseReason, Delivery};
use crate::dataplane::tcp::side::{Pending, Side};
use crate::model::{Family, ProxyProtocol};

static UNKNOWN_ADDRESS_WARNING: Once = Once::new();

impl Connection {
    /// Asks the kernel each time, so that a connection that nobody looks at pays neither a system call nor memory.
    /// `SO_ORIGINAL_DST` fails once conntrack has dropped its entry, which it does 10 s after an RST.
    pub(super) fn dialled_address(&self) -> Option<SocketAddr> {
        let socket = &self.client.socket;
        let address = match (self.state.delivery, self.port().key.family) {
            (Delivery::Direct, _) => socket.local_addr(),
            (Delivery::Redirected, Family::V4) => socket.original_dst_v4(),
            (Delivery::Redirected, Family::V6) => socket.original_dst_v6(),
        };
        // After a flush, conntrack may pick the connection up from a packet of ours, whose destination is the client.
        let client = self.state.client;
        address.ok()?.as_socket().filter(|address| (address.ip(), address.port()) != (client.ip, client.port))
    }

    /// Makes the header if the Service asks for one, unless the previous process has done so.
    pub(super) fn prepare_header(&mut self) {
        if self.upstream().is_some() || self.client.pending.is_some() {
            return;
        }
        let Some(version) = self.port().balancer.policies().proxy_protocol else { return };
        // The first release hands a client over without its port, and the kernel forgets that at a reset.
        let client = Some(self.state.client.address()).filter(|client| client.port() != 0);
        let dialled = self.dialled_address().or_else(|| self.port().only_frontend());
        if dialled.is_none() {
            UNKNOWN_ADDRESS_WARNING.call_once(|| {
                tracing::warn!(
                    "{}: conntrack does not tell which address the client {} has dialled, so its PROXY header names no \
                     addresses. If that goes for every client, the kernel lacks SO_ORIGINAL_DST or other rules set a \
                     conntrack zone; use --intercept=direct. Later failures of this kind are not logged",
                    self.port().key,
                    self.state.client.address(),
                );
            });
        }
        let data = encode(version, client.zip(dialled));
        self.client.pending = Some(Box::new(Pending::Bytes { data, urgent: false }));
    }

    /// Gives the header, if there is one, to the endpoint that has just accepted.
    pub(super) fn send_header(&mut self, context: &Context) -> Result<(), CloseReason> {
        let Link::Up(upstream) = &mut self.link else { return Ok(()) };
        let Some(Pending::Bytes { data, .. }) = self.client.pending.take().map(|pending| *pending) else {
            return Ok(());
        };
        write_whole(&data, &mut upstream.side).inspect_err(|_| {
            context.shared.warn_of_shortage(
                context.now,
                format_args!(
                    "{}: client {} is reset, as the kernel has no memory for its PROXY header; raise net.ipv4.tcp_mem, \
                     or the proxy's memory limit",
                    self.permit.key, self.state.client.ip
                ),
            );
        })
    }
}

/// A socket that has sent nothing takes a hundred bytes at once, whatever its buffer or its peer's window, unless the
/// kernel is out of memory. A backend that has hung up already is left to the relay, which passes on what it said.
fn write_whole(header: &[u8], backend: &mut Side) -> Result<(), CloseReason> {
    let written = backend.stream.on_write(send(&backend.socket, header, SendFlags::NOSIGNAL));
    if written == header.len() || backend.stream.failure().is_some() { Ok(()) } else { Err(CloseReason::Overload) }
}

/// `addresses` are the client's and the one that it dialled. The protocol has no form for only one of them. Its form
/// for none makes the backend go by the addresses of its own socket.
fn encode(version: ProxyProtocol, addresses: Option<(SocketAddr, SocketAddr)>) -> Vec<u8> {
    let header = match addresses {
        Some((client, dialled)) if client.is_ipv4() == dialled.is_ipv4() => {
            ProxyHeader::with_address(ProxiedAddress::stream(client, dialled))
        }
        _ => ProxyHeader::with_local(),
    };
    let mut bytes = Vec::new();
    // Only addresses of two families could make this fail.
    let _ = match version {
        ProxyProtocol::V1 => header.encode_v1(&mut bytes),
        ProxyProtocol::V2 => header.encode_v2(&mut bytes),
    };
    bytes
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Socket, Type};

    use super::ProxyProtocol::{V1, V2};
    use super::*;
    use crate::dataplane::tcp::stream::StreamState;

    fn between(client: &str, dialled: &str) -> Option<(SocketAddr, SocketAddr)> {
        Some((client.parse().unwrap(), dialled.parse().unwrap()))
    }

    #[test]
    fn a_link_local_client_is_written_without_its_scope() {
        assert_eq!(encode(V1, between("[fe80::1%3]:4000", "[fd00::2]:80")), b"PROXY TCP6 fe80::1 fd00::2 4000 80\r\n");
    }

    #[test]
    fn without_a_pair_of_addresses_there_is_still_a_header() {
        for addresses in [None, between("192.0.2.9:4000", "[fd00::2]:80")] {
            assert_eq!(encode(V1, addresses), b"PROXY UNKNOWN\r\n");
            assert_eq!(encode(V2, addresses), b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0");
        }
    }

    #[test]
    fn only_a_socket_without_room_ends_the_connection() {
        let (socket, peer) = Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap();
        let mut backend = Side::new(socket, StreamState::default(), None);
        assert_eq!(write_whole(b"header", &mut backend), Ok(()));
        while backend.socket.send(&[0; 4096]).is_ok() {}
        assert_eq!(write_whole(b"header", &mut backend), Err(CloseReason::Overload));
        peer.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(write_whole(b"header", &mut backend), Ok(()));
        assert!(backend.stream.failure().is_some());
    }
}
