//! All that the table of listeners needs from the world outside it.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use super::error::ListenError;
use crate::model::{Admission, ListenerId, PortKey, ServicePort};
use crate::sys::ReservedPorts;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BindAddress {
    pub address: SocketAddr,
    /// The socket needs `IP_TRANSPARENT`, because the node does not have the address, or may lose it.
    pub transparent: bool,
}

/// The dataplane is the real one, in `daemon/sockets.rs`. Tests have one that only takes notes.
pub trait Sockets {
    /// Publishes a Service port's endpoints. It comes before any call for that port's listeners.
    fn set_service_port(&mut self, service_port: &Arc<ServicePort>);

    /// Forgets a Service port whose listeners have been closed.
    fn remove_service_port(&mut self, key: &PortKey);

    /// Says whether the process, and the Service's quota, have room for one more listener.
    fn check_room(&self, key: &PortKey, free_proxy_ports: usize) -> Result<(), ListenError>;

    /// Binds a socket and gives it to a worker. A TCP socket does not listen before the first call of `set_admission`.
    fn open(&mut self, id: &ListenerId, address: BindAddress, admission: Admission) -> io::Result<()>;

    /// Sets whom a listener lets in, and which endpoints serve them.
    fn set_admission(&mut self, id: &ListenerId, admission: Admission) -> io::Result<()>;

    /// Asks the listener's worker to close the socket. Connections that it has accepted go on.
    fn close(&mut self, id: &ListenerId);

    /// Returns once the addresses of all closed listeners can be bound again.
    fn wait_until_closed(&mut self);

    fn reserved_ports(&self) -> io::Result<ReservedPorts>;
}
