//! A dial that only tries an endpoint, made as it would be for a client on the node itself.

use std::io;
use std::net::SocketAddr;

use socket2::Socket;

use super::dial_socket::{Setup, connect};
use super::dialer::mark_for;
use super::loops::DialPath;
use super::port::ServedPort;
use super::shared::Shared;
use super::source_address::SourceAddress;
use crate::model::{PortKey, Protocol};

pub struct Probe {
    port: PortKey,
    endpoint: SocketAddr,
    path: DialPath,
    mark: Option<u32>,
}

impl Probe {
    pub(super) fn new(shared: &Shared, port: &ServedPort, endpoint: SocketAddr) -> Self {
        let network = shared.network.load();
        let path = shared.loops.path(&network, port, port.key.family.loopback(), endpoint);
        Self { port: port.key.clone(), endpoint, path, mark: mark_for(&network.capabilities, port.key.protocol, path) }
    }

    /// The same dial over TCP, to which a host that is up says something whether or not it has the port.
    pub fn over_tcp(self) -> Self {
        Self { port: PortKey { protocol: Protocol::Tcp, ..self.port }, ..self }
    }

    pub fn protocol(&self) -> Protocol {
        self.port.protocol
    }

    /// Whether the endpoint is one of our frontends, so that a failure means that nobody else has the address.
    pub fn is_shadowed(&self) -> bool {
        self.path == DialPath::Shadowed
    }

    /// Returns `None` if the dial would lead back to us.
    pub fn connect(&self) -> Option<io::Result<Socket>> {
        if self.path == DialPath::Loop {
            return None;
        }
        Some(connect(Setup { port: &self.port, source: SourceAddress::Any, mark: self.mark, class: 0 }, self.endpoint))
    }
}
