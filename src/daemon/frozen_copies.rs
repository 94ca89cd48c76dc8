//! Lets a later proxy listen where a frozen successor still has copies of our listeners.
//!
//! Any proxy port will do, so this concerns only the HTTP servers and the listeners of `direct`. They get
//! `SO_REUSEPORT` when they are offered, and lose it once no successor is left that has them. A later proxy binds
//! beside such a socket, and tells the kernel to give it every client.

use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use socket2::SockRef;

use super::node_lock::NodeLock;
use crate::admin::Admin;
use crate::dataplane::Dataplane;
use crate::model::Protocol;
use crate::state_dir::OfferedAddresses;

fn on_fixed_addresses<'a>(
    dataplane: &'a Dataplane,
    admin: &'a Admin,
) -> impl Iterator<Item = (Protocol, SocketAddr, BorrowedFd<'a>)> {
    let frontends = dataplane.frontend_sockets().map(|(protocol, address, socket)| (protocol, address, socket.as_fd()));
    frontends.chain(admin.sockets().map(|(address, socket)| (Protocol::Tcp, address, socket)))
}

/// Prepares the listeners to be offered, and returns their addresses.
pub fn share(dataplane: &Dataplane, admin: &Admin) -> OfferedAddresses {
    let mut addresses = OfferedAddresses::new();
    for (protocol, address, socket) in on_fixed_addresses(dataplane, admin) {
        if SockRef::from(&socket).set_reuse_port(true).is_ok() {
            addresses.insert((protocol, address));
        }
    }
    addresses
}

/// Looks which successors are still frozen. With none, no other program can join our listeners any more.
pub fn refresh(node_lock: &NodeLock, dataplane: &mut Dataplane, admin: &mut Admin) {
    let addresses = node_lock.frozen_addresses();
    if addresses.is_empty() {
        for (_, _, socket) in on_fixed_addresses(dataplane, admin) {
            let _ = SockRef::from(&socket).set_reuse_port(false);
        }
    }
    admin.frozen_addresses.clone_from(&addresses);
    dataplane.frozen_addresses = addresses;
}

/// Makes clients be refused once we have gone, and not wait in the queue of a copy.
pub fn stop_listening(dataplane: &Dataplane) {
    for (id, socket) in dataplane.sockets() {
        if id.port.protocol == Protocol::Tcp {
            let _ = socket.shutdown(Shutdown::Read);
        }
    }
}
