//! Makes a dial from the node's own address reach its endpoint with the client's address and port.
//!
//! A socket that is bound to the client's address would do that too, but the node could then not tell it from the
//! client's own connection to the same endpoint from the same port, and would break that. With source NAT the two
//! have different conntrack entries, and whichever comes second gets another port, as under kube-proxy.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use foldhash::HashMap;
use socket2::Socket;

use crate::model::Protocol;
use crate::sys;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::conntrack::SocketTuple;

/// A worker's access to conntrack. Only that worker takes the lock, and the socket is opened by its first use.
#[derive(Clone, Default)]
pub struct SourceNat(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    netlink: Option<Netlink>,
    /// The sources of the TCP sockets whose entries have been removed after a failure, until their connections end.
    removed: HashMap<RawFd, SocketAddr>,
}

pub fn tuple_of(socket: &Socket, protocol: Protocol, endpoint: SocketAddr) -> io::Result<SocketTuple> {
    let local = sys::local_address(socket).ok_or(io::ErrorKind::NotConnected)?;
    Ok(SocketTuple { protocol, local, remote: endpoint })
}

impl SourceNat {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with_netlink<T>(&self, action: impl FnOnce(&mut Netlink) -> io::Result<T>) -> io::Result<T> {
        match &mut self.state().netlink {
            Some(netlink) => action(netlink),
            none => action(none.insert(Netlink::netfilter()?)),
        }
    }

    /// The socket must not have sent anything yet.
    pub fn add(&self, tuple: SocketTuple, client: SocketAddr) -> io::Result<NatEntry> {
        self.with_netlink(|netlink| tuple.translate_source(netlink, client))?;
        Ok(NatEntry { nat: self.clone(), tuple: Some(tuple) })
    }

    /// Makes the entry again if it has expired or has been deleted.
    pub fn renew(&self, tuple: SocketTuple, client: SocketAddr) -> io::Result<()> {
        self.with_netlink(|netlink| match tuple.source_on_the_wire(netlink) {
            Ok(source) if source.ip() == client.ip() => Ok(()),
            _ => tuple.translate_source(netlink, client),
        })
    }

    /// What the endpoint sees of a socket that has an entry of ours. That is the client's own address and port, unless
    /// the port was taken.
    pub fn source_of(
        &self,
        socket: &Socket,
        protocol: Protocol,
        endpoint: SocketAddr,
        client: SocketAddr,
    ) -> SocketAddr {
        let found = tuple_of(socket, protocol, endpoint).and_then(|tuple| self.look_up(tuple));
        found.unwrap_or(client)
    }

    fn look_up(&self, tuple: SocketTuple) -> io::Result<SocketAddr> {
        self.with_netlink(|netlink| tuple.source_on_the_wire(netlink))
    }

    pub fn remove_of(&self, socket: &Socket, protocol: Protocol, endpoint: SocketAddr) {
        if let Ok(tuple) = tuple_of(socket, protocol, endpoint) {
            self.remove(tuple);
        }
    }

    /// Keeps the source of a TCP connection that goes on for a moment after its entry is removed. It must call
    /// [`Self::forget_removed`] at its end.
    pub fn note_source_of(&self, socket: &Socket, endpoint: SocketAddr) {
        if let Ok(source) = tuple_of(socket, Protocol::Tcp, endpoint).and_then(|tuple| self.look_up(tuple)) {
            self.state().removed.insert(socket.as_raw_fd(), source);
        }
    }

    pub fn removed_source(&self, socket: &Socket) -> Option<SocketAddr> {
        self.state().removed.get(&socket.as_raw_fd()).copied()
    }

    pub fn forget_removed(&self, socket: &Socket) {
        self.state().removed.remove(&socket.as_raw_fd());
    }

    fn remove(&self, tuple: SocketTuple) {
        // An entry that is not there has expired, or has been ended by a reset.
        let _ = self.with_netlink(|netlink| tuple.delete_entry(netlink));
    }
}

/// The entry of a dial that may yet be given up. It is deleted on drop, or the next socket of the node that gets the
/// same port would pass for the client.
pub struct NatEntry {
    nat: SourceNat,
    tuple: Option<SocketTuple>,
}

impl NatEntry {
    /// Leaves the entry in the kernel. It is then up to the connection or flow to remove it.
    pub fn keep(mut self) {
        self.tuple = None;
    }
}

impl Drop for NatEntry {
    fn drop(&mut self) {
        if let Some(tuple) = self.tuple {
            self.nat.remove(tuple);
        }
    }
}
