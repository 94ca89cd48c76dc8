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
use super::source_ports::{FIRST_UNPRIVILEGED, PortChoice, SourcePortPermit};
use crate::balance::{Backend, Millis};
use crate::model::{Family, PortKey, Protocol};
use crate::stats::Counter;
use crate::sys;

/// How many ports of our own choice a socket is offered, and how many such sockets try to connect. Then the kernel
/// chooses.
const MAX_BINDS: usize = 32;
const MAX_CONNECTS: usize = 24;

/// A connected UDP socket, or a TCP socket whose connect has begun.
pub struct Dialled {
    pub socket: Socket,
    /// The entry that gives it the client's address. It is dropped after the socket, whose RST needs it.
    pub nat: Option<NatEntry>,
    pub blame: Blame,
    /// A TCP socket has this if it takes one of the node's ephemeral ports.
    pub source_port: Option<SourcePortPermit>,
}

/// How a dial's socket is set up.
#[derive(Clone, Copy)]
pub struct Setup<'a> {
    pub port: &'a PortKey,
    pub source: SourceAddress,
    pub mark: Option<u32>,
    /// The traffic class of a TCP connection. Each datagram has its own.
    pub class: u8,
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

    pub fn dial(
        &mut self,
        port: &ServedPort,
        client: Client,
        backend: &Backend,
        class: u8,
        now: Millis,
    ) -> Result<Dialled, DialError> {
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
        let setup = Setup { port: &port.key, source, mark, class };
        let failed = |error| DialError::classify(path, error);
        let is_privileged = (1..FIRST_UNPRIVILEGED).contains(&client.port) && network.host.owns(client.ip);

        if plan.by_source_nat {
            let dialled = self.choose_port(&port.key, client, endpoint, now).and_then(|(choice, source_port)| {
                let (socket, nat) = self
                    .open_on(setup, endpoint, choice, |socket| self.connect_as(client, socket, &port.key, endpoint))?;
                Ok(Dialled { socket, nat, blame: Blame::Endpoint, source_port })
            });
            match dialled.map_err(failed) {
                Ok(dialled) if dialled.nat.is_some() => return Ok(dialled),
                Ok(_) => {}
                // The node has no source port left for this endpoint, but each client's address has ports of its own.
                Err(DialError::Local(_)) if plan.by_binding => {}
                Err(error) => return Err(error),
            }
        }
        if plan.by_binding {
            let mark = Some(network.capabilities.dial_mark);
            match connect(Setup { source: SourceAddress::Client(client.ip), mark, ..setup }, endpoint) {
                Ok(socket) => return Ok(Dialled { socket, nat: None, blame: Blame::Endpoint, source_port: None }),
                Err(error) => self.warn_of_failed_binding(port, &error),
            }
        }
        let (choice, source_port) = if is_privileged {
            (PortChoice::Privileged, None)
        } else {
            self.choose_port(&port.key, client, endpoint, now).map_err(failed)?
        };
        let (socket, ()) =
            self.open_on(setup, endpoint, choice, |socket| begin_connect(socket, endpoint)).map_err(failed)?;
        if plan.wants_client_address() {
            port.stats.count(Counter::AddressLost);
        }
        let blame = if plan.loss_for_policy.is_some() { Blame::Unclear } else { Blame::Endpoint };
        Ok(Dialled { socket, nat: None, blame, source_port })
    }

    /// Fails if the client may have no more of the node's ports. UDP flows are bounded by their quota instead.
    fn choose_port(
        &self,
        port: &PortKey,
        client: Client,
        endpoint: SocketAddr,
        now: Millis,
    ) -> io::Result<(PortChoice, Option<SourcePortPermit>)> {
        if port.protocol == Protocol::Udp {
            return Ok((PortChoice::Kernel, None));
        }
        let Some(permit) = self.shared.source_ports.request(endpoint, client.ip, now) else {
            self.shared.warn_of_shortage(
                now,
                format_args!(
                    "{port}: client {} may have no more of the node's source ports to endpoint {endpoint}; have it \
                     close connections, add endpoints, or widen net.ipv4.ip_local_port_range",
                    client.ip
                ),
            );
            return Err(Errno::ADDRNOTAVAIL.into());
        };
        Ok((permit.choice, Some(permit)))
    }

    /// Opens a socket on a port as `choice` says, or else in the other way, and has `connect` connect it.
    fn open_on<T>(
        &self,
        setup: Setup<'_>,
        endpoint: SocketAddr,
        choice: PortChoice,
        mut connect: impl FnMut(&Socket) -> io::Result<T>,
    ) -> io::Result<(Socket, T)> {
        if choice != PortChoice::Kernel
            && let Some(result) = self.open_on_chosen_port(setup, choice, &mut connect)
        {
            return result;
        }
        if choice == PortChoice::Privileged {
            self.warn_of_missing_privileged_port(setup.port);
        }
        let socket = open(setup)?;
        bind_to_address(&socket, setup.source)?;
        match connect(&socket) {
            Err(error)
                if lacks_port(&error) && choice == PortChoice::Kernel && setup.port.protocol == Protocol::Tcp =>
            {
                let result = self.open_on_chosen_port(setup, PortChoice::Recycled, &mut connect).ok_or(error)?;
                self.shared.source_ports.note_crowded(endpoint);
                result
            }
            result => Ok((socket, result?)),
        }
    }

    /// Returns `None` if no port that was tried is free.
    fn open_on_chosen_port<T>(
        &self,
        setup: Setup<'_>,
        choice: PortChoice,
        connect: &mut impl FnMut(&Socket) -> io::Result<T>,
    ) -> Option<io::Result<(Socket, T)>> {
        for _ in 0..MAX_CONNECTS {
            let socket = open(setup).ok().filter(|socket| self.bind_to_chosen_port(socket, setup, choice))?;
            match connect(&socket) {
                // Another connection to this endpoint has the port.
                Err(error) if lacks_port(&error) => {}
                result => return Some(result.map(|connected| (socket, connected))),
            }
        }
        None
    }

    fn bind_to_chosen_port(&self, socket: &Socket, setup: Setup<'_>, choice: PortChoice) -> bool {
        // This lets TCP sockets share a port. Two UDP sockets that shared one would get each other's answers.
        if setup.port.protocol == Protocol::Tcp && socket.set_reuse_address(true).is_err() {
            return false;
        }
        let ip = match setup.source {
            SourceAddress::Any => setup.port.family.unspecified(),
            SourceAddress::Node(ip) | SourceAddress::Client(ip) => ip,
        };
        let space = self.shared.source_ports.space.load();
        let mut candidates = (0..MAX_BINDS).filter_map(|_| space.candidate(choice, rand::random()));
        candidates.any(|port| socket.bind(&SocketAddr::new(ip, port).into()).is_ok())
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

    fn warn_of_missing_privileged_port(&self, port: &PortKey) {
        self.shared.privileged_port_warning.call_once(|| {
            tracing::warn!(
                "{port}: a client on this node has a privileged source port, but its dial gets none, which an NFS \
                 server may refuse; that takes CAP_NET_BIND_SERVICE, and a free port from 665 to 1023. Later \
                 failures of this kind are not logged"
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

/// Connects from a port of the kernel's choice.
pub fn connect(setup: Setup<'_>, to: SocketAddr) -> io::Result<Socket> {
    let socket = open(setup)?;
    bind_to_address(&socket, setup.source)?;
    begin_connect(&socket, to)?;
    Ok(socket)
}

fn lacks_port(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::AddrNotAvailable
}

fn begin_connect(socket: &Socket, to: SocketAddr) -> io::Result<()> {
    match rustix::net::connect(socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn open(Setup { port, source, mark, class }: Setup<'_>) -> io::Result<Socket> {
    let socket = sys::socket(port.family, port.protocol)?;
    match port.protocol {
        Protocol::Tcp => {
            configure_tcp(&socket)?;
            let _ = sys::defer_handshake(socket.as_fd());
            if port.family == Family::V6 {
                let _ = sys::note_received_class(socket.as_fd(), true);
            }
        }
        Protocol::Udp => {
            let _ = sys::udp::report_unreachable(socket.as_fd(), port.family);
        }
    }
    if class != 0 {
        let _ = sys::set_traffic_class(&socket, port.family, class);
    }
    if let Some(mark) = mark {
        socket.set_mark(mark)?;
    }
    if let SourceAddress::Client(_) = source {
        sys::set_transparent(&socket, port.family)?;
    }
    Ok(socket)
}

fn bind_to_address(socket: &Socket, source: SourceAddress) -> io::Result<()> {
    if let SourceAddress::Node(source) | SourceAddress::Client(source) = source {
        let _ = sys::share_source_ports(socket.as_fd()); // The option exists since Linux 4.2.
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    Ok(())
}
