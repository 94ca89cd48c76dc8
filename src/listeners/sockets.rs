//! All that the table of listeners needs from the world outside it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use super::source_ports::SourcePorts;
use crate::model::{Admission, ListenerId, PortKey, Protocol, ServicePort};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BindAddress {
    pub address: SocketAddr,
    /// The socket needs `IP_TRANSPARENT`, because the node does not have the address, or may lose it.
    pub transparent: bool,
}

/// The file descriptors of listeners, connections, flows and pipes.
#[derive(Clone, Copy, Debug)]
pub struct FdUsage {
    pub used: usize,
    pub capacity: usize,
}

/// How much a Service port is used, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    /// It has had no client since its counters began.
    Unused,
    Idle,
    /// It has an open connection or flow.
    Busy,
}

/// The dataplane is the real one, in `daemon/sockets.rs`. Tests have one that only takes notes.
pub trait Sockets {
    /// Publishes a Service port's endpoints. It comes before any call for that port's listeners.
    fn set_service_port(&mut self, service_port: &Arc<ServicePort>);

    /// Forgets a Service port whose listeners have been closed.
    fn remove_service_port(&mut self, key: &PortKey);

    fn fds(&self) -> FdUsage;

    /// Whether one more listener can be opened. A few can when connections have taken all file descriptors.
    fn has_fd_for_listener(&self) -> bool;

    fn activity(&self, key: &PortKey) -> Activity;

    /// Whether a listener could be bound to this address.
    fn is_free(&self, protocol: Protocol, address: SocketAddr) -> bool;

    /// Binds a socket and gives it to a worker. A TCP socket does not listen before the first call of `set_admission`.
    fn open(&mut self, id: &ListenerId, address: BindAddress, admission: Admission) -> io::Result<()>;

    /// Sets whom a listener lets in, and which endpoints serve them.
    fn set_admission(&mut self, id: &ListenerId, admission: Admission) -> io::Result<()>;

    /// Asks the listener's worker to close the socket. Connections that it has accepted go on.
    fn close(&mut self, id: &ListenerId);

    /// Returns once the addresses of all closed listeners can be bound again.
    fn wait_until_closed(&mut self);

    fn source_ports(&self) -> io::Result<SourcePorts>;
}
