//! Opens a socket to an endpoint. It reads only snapshots, so a slow system call here holds up no other thread.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use rustix::io::Errno;
use socket2::Socket;

use super::client::Client;
use super::dial_error::DialError;
use super::loops::DialPath;
use super::network::DialCapabilities;
use super::port::ServedPort;
use super::shared::Shared;
use super::socket_options::configure_tcp;
use super::source_address::{SourceAddress, SourceSelector};
use crate::balance::Backend;
use crate::model::{PortKey, Protocol};
use crate::sys;

pub struct Dialer {
    shared: Arc<Shared>,
    sources: SourceSelector,
    /// A dial has lost its client's address through an error, and the log has said so.
    has_warned: bool,
}

impl Dialer {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { sources: SourceSelector::new(shared.options.preserve_client_ip), shared, has_warned: false }
    }

    /// Returns a connected UDP socket, or a TCP socket whose connect has begun.
    pub fn dial(&mut self, port: &ServedPort, client: Client, backend: &Backend) -> Result<Socket, DialError> {
        let network = self.shared.network.load();
        let endpoint = backend.address;
        let path = self.shared.loops.path(&network, port, client.ip, endpoint);
        match path {
            DialPath::Loop => return Err(DialError::Loop),
            DialPath::RoundTrip => return Err(DialError::RoundTrip),
            DialPath::Clear | DialPath::Shadowed => {}
        }
        match self.sources.keeps_client_address(&network, client, backend) {
            Ok(true) => {
                let mark = Some(network.capabilities.dial_mark);
                match connect(&port.key, endpoint, SourceAddress::Client(client.ip), mark) {
                    Ok(socket) => return Ok(socket),
                    Err(error) => self.warn_of_lost_source(port, &error),
                }
            }
            Ok(false) => {}
            Err(error) => self.warn_of_lost_source(port, &error),
        }
        let source = self.sources.node_address(&network.host, endpoint.ip());
        let mark = mark_for(&network.capabilities, port.key.protocol, path);
        connect(&port.key, endpoint, source, mark).map_err(|error| DialError::classify(path, error))
    }

    /// Interprets an error that came after `dial` had returned the socket.
    pub fn classify(&self, port: &ServedPort, client: Client, backend: &Backend, error: io::Error) -> DialError {
        let path = self.shared.loops.path(&self.shared.network.load(), port, client.ip, backend.address);
        DialError::classify(path, error)
    }

    fn warn_of_lost_source(&mut self, port: &ServedPort, error: &io::Error) {
        // An endpoint without a route fails from the node's address too, and is counted then.
        let is_unreachable = matches!(error.kind(), io::ErrorKind::NetworkUnreachable | io::ErrorKind::HostUnreachable);
        if !is_unreachable && !self.has_warned {
            self.has_warned = true;
            tracing::warn!(
                "{}: cannot dial with the client's address, so the endpoint sees the node's: {error}; later failures \
                 of this kind are not logged",
                port.key
            );
        }
    }
}

/// The mark for a dial from the node's own address, if it needs one.
pub fn mark_for(capabilities: &DialCapabilities, protocol: Protocol, path: DialPath) -> Option<u32> {
    let passes_mesh = capabilities.has_mesh && protocol == Protocol::Tcp;
    (passes_mesh || path == DialPath::Shadowed).then_some(capabilities.dial_mark)
}

pub fn connect(port: &PortKey, to: SocketAddr, source: SourceAddress, mark: Option<u32>) -> io::Result<Socket> {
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
    match rustix::net::connect(&socket, &to) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error.into()),
    }
}
