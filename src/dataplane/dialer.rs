//! Opens a socket to an endpoint. It reads only snapshots, so a slow system call here holds up no other thread.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;
use rustix::net::SendFlags;
use socket2::Socket;

use super::client::Client;
use super::dial_error::{Blame, DialError};
use super::loops::DialPath;
use super::network::DialCapabilities;
use super::port::ServedPort;
use super::routes::Routes;
use super::shared::Shared;
use super::socket_options::configure_tcp;
use super::source_address::{SourceAddress, SourcePlan, SourceSelector};
use super::source_nat::{NatEntry, SourceNat, tuple_of};
use crate::balance::Backend;
use crate::model::{PortKey, Protocol};
use crate::stats::Counter;
use crate::sys;

/// A connected UDP socket, or a TCP socket whose connect has begun.
pub struct Dialled {
    pub socket: Socket,
    /// The entry that gives it the client's address. It is dropped after the socket, whose RST needs it.
    pub nat: Option<NatEntry>,
    pub blame: Blame,
}

pub struct Dialer {
    shared: Arc<Shared>,
    pub routes: Routes,
    pub source_nat: SourceNat,
}

impl Dialer {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { shared, routes: Routes::default(), source_nat: SourceNat::default() }
    }

    pub fn dial(&mut self, port: &ServedPort, client: Client, backend: &Backend) -> Result<Dialled, DialError> {
        let network = self.shared.network.load();
        let endpoint = backend.address;
        let path = self.shared.loops.path(&network, port, client.ip, endpoint);
        match path {
            DialPath::Loop => return Err(DialError::Loop),
            DialPath::RoundTrip => return Err(DialError::RoundTrip),
            DialPath::Clear | DialPath::Shadowed => {}
        }
        let policies = self.shared.policies.load();
        let options = &self.shared.options;
        let mut selector = SourceSelector { options, network: &network, policies: &policies, routes: &mut self.routes };
        let plan = selector.plan(client, backend, port.key.protocol);
        let source = selector.node_address(endpoint.ip());
        let mark = mark_for(&network.capabilities, port.key.protocol, path);
        let failed = |error| DialError::classify(path, error);

        if plan.by_source_nat {
            let socket = open(&port.key, source, mark).map_err(failed)?;
            match self.connect_as(client, &socket, &port.key, endpoint).map_err(failed) {
                Ok(Some(nat)) => return Ok(Dialled { socket, nat: Some(nat), blame: Blame::Endpoint }),
                Ok(None) => {}
                // The node has no source port left for this endpoint, but each client's address has ports of its own.
                Err(DialError::Local(_)) if plan.by_binding => {}
                Err(error) => return Err(error),
            }
        }
        if plan.by_binding {
            match connect(&port.key, endpoint, SourceAddress::Client(client.ip), Some(network.capabilities.dial_mark)) {
                Ok(socket) => return Ok(Dialled { socket, nat: None, blame: Blame::Endpoint }),
                Err(error) => self.warn_of_failed_binding(port, &error),
            }
        }
        let socket = connect(&port.key, endpoint, source, mark).map_err(failed)?;
        if plan.wants_client_address() {
            port.stats.count(Counter::AddressLost);
        }
        let blame = if plan.loss_for_policy.is_some() { Blame::Unclear } else { Blame::Endpoint };
        Ok(Dialled { socket, nat: None, blame })
    }

    /// What a dial for this client would do about its address.
    pub fn source_plan(&mut self, port: &ServedPort, client: Client, backend: &Backend) -> SourcePlan {
        let (network, policies) = (self.shared.network.load(), self.shared.policies.load());
        let options = &self.shared.options;
        let mut selector = SourceSelector { options, network: &network, policies: &policies, routes: &mut self.routes };
        selector.plan(client, backend, port.key.protocol)
    }

    /// Connects a socket with source NAT to the client's address. Returns `None` if the kernel won't have that, and
    /// the socket is then of no use.
    fn connect_as(
        &self,
        client: Client,
        socket: &Socket,
        port: &PortKey,
        endpoint: SocketAddr,
    ) -> io::Result<Option<NatEntry>> {
        // The entry needs the socket's port, which `connect` chooses, and must be there before the SYN.
        if port.protocol == Protocol::Tcp
            && let Err(error) = sys::defer_syn(socket.as_fd())
        {
            self.warn_of_failed_source_nat(port, &error);
            return Ok(None);
        }
        let translated = match rustix::net::connect(socket, &endpoint) {
            Ok(()) => self.source_nat.add(tuple_of(socket, port.protocol, endpoint)?, client.address()),
            // The kernel turns Fast Open off for a while after it has failed for another program.
            Err(Errno::INPROGRESS) => Err(Errno::OPNOTSUPP.into()),
            Err(error) => return Err(error.into()),
        };
        let Ok(nat) = translated.inspect_err(|error| self.warn_of_failed_source_nat(port, error)) else {
            return Ok(None);
        };
        if port.protocol == Protocol::Tcp {
            match rustix::net::send(socket, &[], SendFlags::NOSIGNAL) {
                Ok(_) | Err(Errno::INPROGRESS) => {}
                Err(error) => return Err(error.into()),
            }
        }
        Ok(Some(nat))
    }

    /// Interprets an error that came after `dial` had returned the socket.
    pub fn classify(&self, port: &ServedPort, client: Client, backend: &Backend, error: io::Error) -> DialError {
        let path = self.shared.loops.path(&self.shared.network.load(), port, client.ip, backend.address);
        DialError::classify(path, error)
    }

    fn warn_of_failed_source_nat(&self, port: &PortKey, error: &io::Error) {
        self.shared.source_nat_warning.call_once(|| {
            tracing::warn!(
                "{port}: cannot give a dial the client's address and port by source NAT: {error}; that takes the \
                 module nf_conntrack_netlink, room in the conntrack table, and for TCP Linux 4.15 and bit 1 of \
                 net.ipv4.tcp_fastopen. Later failures of this kind are not logged"
            );
        });
    }

    fn warn_of_failed_binding(&self, port: &ServedPort, error: &io::Error) {
        // An endpoint without a route fails from the node's address too, and is counted then.
        if matches!(error.kind(), io::ErrorKind::NetworkUnreachable | io::ErrorKind::HostUnreachable) {
            return;
        }
        self.shared.binding_warning.call_once(|| {
            tracing::warn!(
                "{}: cannot dial with the client's address, so the endpoint sees the node's: {error}; later failures \
                 of this kind are not logged",
                port.key
            );
        });
    }
}

/// The mark for a dial from the node's own address, if it needs one.
pub fn mark_for(capabilities: &DialCapabilities, protocol: Protocol, path: DialPath) -> Option<u32> {
    let passes_mesh = capabilities.has_mesh && protocol == Protocol::Tcp;
    (passes_mesh || path == DialPath::Shadowed).then_some(capabilities.dial_mark)
}

pub fn connect(port: &PortKey, to: SocketAddr, source: SourceAddress, mark: Option<u32>) -> io::Result<Socket> {
    let socket = open(port, source, mark)?;
    match rustix::net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}

fn open(port: &PortKey, source: SourceAddress, mark: Option<u32>) -> io::Result<Socket> {
    let socket = sys::socket(port.family, port.protocol)?;
    match port.protocol {
        Protocol::Tcp => {
            configure_tcp(&socket)?;
            let _ = sys::defer_handshake(socket.as_fd());
        }
        Protocol::Udp => {
            let _ = sys::report_unreachable(socket.as_fd(), port.family);
        }
    }
    if let Some(mark) = mark {
        socket.set_mark(mark)?;
    }
    if let SourceAddress::Client(_) = source {
        sys::set_transparent(&socket, port.family)?;
    }
    if let SourceAddress::Node(source) | SourceAddress::Client(source) = source {
        let _ = sys::share_source_ports(socket.as_fd()); // The option exists since Linux 4.2.
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    Ok(socket)
}
