//! Finds out how this kernel lets a dial keep its client's address.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use crate::model::{Family, Protocol};
use crate::sys;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::conntrack::SocketTuple;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeptBy {
    /// The dial leaves from the node's address, with a conntrack entry that is made beforehand. It needs no mark.
    SourceNat,
    /// The dial's socket is bound to the client's address, and the replies are routed by their mark.
    Binding,
}

/// The methods of one family.
#[derive(Clone, Copy)]
pub struct KeptAddress {
    has_ctnetlink: bool,
    /// A TCP dial can hold its SYN back until the entry is there.
    can_defer_syn: bool,
}

impl KeptAddress {
    pub fn probe(family: Family, netfilter: Option<&mut Netlink>) -> Self {
        // No entry has this tuple, and only a kernel with ctnetlink says so.
        let nowhere = SocketAddr::new(family.unspecified(), 0);
        let tuple = SocketTuple { protocol: Protocol::Udp, local: nowhere, remote: nowhere };
        let answer = netfilter.map(|netlink| tuple.source_on_the_wire(netlink));
        Self {
            has_ctnetlink: matches!(answer, Some(Err(error)) if error.kind() == ErrorKind::NotFound),
            can_defer_syn: sys::socket(family, Protocol::Tcp)
                .is_ok_and(|socket| sys::defer_syn(socket.as_fd()).is_ok()),
        }
    }

    pub fn method(self, protocol: Protocol) -> KeptBy {
        if self.has_ctnetlink && (protocol == Protocol::Udp || self.can_defer_syn) {
            KeptBy::SourceNat
        } else {
            KeptBy::Binding
        }
    }
}
