//! Gives one socket of the node another source on the wire, by making its conntrack entry before its first packet.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use super::tuple::{self, CTA_TUPLE_ORIG, CTA_TUPLE_REPLY, DESTINATION, SUBSYSTEM};
use super::tuple::{IPCTNL_MSG_CT_DELETE, IPCTNL_MSG_CT_GET};
use crate::model::{Family, Protocol};
use crate::sys::netlink::message::{Attributes, octets};
use crate::sys::netlink::{ACK, CREATE, EXCLUSIVE, Message, Netlink, address_family};
use crate::sys::{raw, sockets};

// These are the names of `linux/netfilter/nfnetlink_conntrack.h`.
const IPCTNL_MSG_CT_NEW: u16 = 0;
const CTA_PROTOINFO: u16 = 4;
const CTA_NAT_SRC: u16 = 6;
const CTA_TIMEOUT: u16 = 7;
const CTA_NAT_V4_MINIP: u16 = 1;
const CTA_NAT_V6_MINIP: u16 = 4;
const CTA_PROTOINFO_TCP: u16 = 1;
const CTA_PROTOINFO_TCP_FLAGS_REPLY: u16 = 5;
const IP_CT_TCP_FLAG_WINDOW_SCALE: u8 = 1;

/// How long the entry waits for its first packet, which gives it the protocol's usual timeout.
const FIRST_TIMEOUT_SECONDS: u32 = 5;
/// A reply may take a page of the socket's receive buffer, which has 208 KiB by default.
const LOOKUPS_AT_ONCE: usize = 16;

/// The addresses of a connected socket of the node, which are the original tuple of its conntrack entry.
#[derive(Clone, Copy, Debug)]
pub struct SocketTuple {
    pub protocol: Protocol,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

/// Whether this kernel lets a socket of this kind have its entry before its first packet.
pub fn can_translate_source(family: Family, protocol: Protocol) -> bool {
    // No entry has this tuple, and only a kernel with ctnetlink says so.
    let nowhere = SocketAddr::new(family.unspecified(), 0);
    let tuple = SocketTuple { protocol, local: nowhere, remote: nowhere };
    let answer = Netlink::netfilter().and_then(|mut netlink| tuple.source_on_the_wire(&mut netlink));
    let can_defer_syn = || sockets::socket(family, protocol).is_ok_and(|socket| raw::defer_syn(socket.as_fd()).is_ok());
    answer.is_err_and(|error| error.kind() == io::ErrorKind::NotFound) && (protocol == Protocol::Udp || can_defer_syn())
}

/// Like [`SocketTuple::source_on_the_wire`] for many sockets, in fewer calls. One without an entry gets `None`.
pub fn sources_on_the_wire(netlink: &mut Netlink, tuples: &[SocketTuple]) -> io::Result<Vec<Option<SocketAddr>>> {
    let mut sources = vec![None; tuples.len()];
    for (tuples, sources) in tuples.chunks(LOOKUPS_AT_ONCE).zip(sources.chunks_mut(LOOKUPS_AT_ONCE)) {
        let requests = tuples.iter().map(|tuple| tuple.request(IPCTNL_MSG_CT_GET, 0)).collect();
        netlink.ask_each(requests, |index, reply| {
            match reply {
                // The kernel also finds an entry by its reply tuple, whose destination is then the endpoint.
                Ok(body) => {
                    let source = tuple::address(body, CTA_TUPLE_REPLY, DESTINATION);
                    sources[index] = source.filter(|source| *source != tuples[index].remote);
                }
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
            Ok(())
        })?;
    }
    Ok(sources)
}

/// Before Linux 6.8, the SYN that meets an existing entry loses its window scale unless the other side is known to have
/// one. Conntrack would then take all but the first 64 KiB from the endpoint for invalid, and not translate them. The
/// SYN-ACK puts the truth in place of this claim.
fn claim_of_window_scaling() -> Attributes {
    let (flags, mask) = (IP_CT_TCP_FLAG_WINDOW_SCALE, IP_CT_TCP_FLAG_WINDOW_SCALE);
    Attributes::new()
        .with_nested(CTA_PROTOINFO_TCP, &Attributes::new().with(CTA_PROTOINFO_TCP_FLAGS_REPLY, &[flags, mask]))
}

impl SocketTuple {
    /// Makes the socket's packets leave from `source`, or from another port of that address if a connection to the same
    /// destination has that one. The entry's NAT is settled from the start, so no chain of NAT rules sees the packets.
    pub fn translate_source(&self, netlink: &mut Netlink, source: SocketAddr) -> io::Result<()> {
        let family = Family::of(source.ip());
        // NAT starts from the reply tuple, and keeps its port if it can. Any address but the client's will do there.
        let preferred = SocketAddr::new(family.unspecified(), source.port());
        // A range that has only its lower end is that one address.
        let range = Attributes::new().with(family.pick(CTA_NAT_V4_MINIP, CTA_NAT_V6_MINIP), &octets(source.ip()));
        let mut attributes = Attributes::new()
            .with_nested(CTA_TUPLE_REPLY, &tuple::encode(self.protocol, self.remote, preferred))
            .with_nested(CTA_NAT_SRC, &range)
            .with_u32(CTA_TIMEOUT, FIRST_TIMEOUT_SECONDS);
        if self.protocol == Protocol::Tcp {
            attributes.push_nested(CTA_PROTOINFO, &claim_of_window_scaling());
        }
        let create = self.request(IPCTNL_MSG_CT_NEW, CREATE | EXCLUSIVE | ACK).with_all(&attributes);
        // The entry of an earlier socket with these addresses may not have expired yet.
        netlink.ask_last(vec![self.request(IPCTNL_MSG_CT_DELETE, 0), create], |_| {})
    }

    /// The source that the socket's packets have on the wire. It fails if there is no entry.
    pub fn source_on_the_wire(&self, netlink: &mut Netlink) -> io::Result<SocketAddr> {
        let mut source = None;
        let request = self.request(IPCTNL_MSG_CT_GET, ACK);
        netlink.ask(request, |body| source = tuple::address(body, CTA_TUPLE_REPLY, DESTINATION))?;
        source.ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    pub fn delete_entry(&self, netlink: &mut Netlink) -> io::Result<()> {
        netlink.ask(self.request(IPCTNL_MSG_CT_DELETE, ACK), |_| {})
    }

    fn request(&self, kind: u16, flags: u16) -> Message {
        let original = tuple::encode(self.protocol, self.local, self.remote);
        Message::netfilter(SUBSYSTEM, kind, flags, address_family(Family::of(self.remote.ip())))
            .with_all(&Attributes::new().with_nested(CTA_TUPLE_ORIG, &original))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::netlink::find;
    use crate::sys::netlink::message::NETFILTER_HEADER_LENGTH;
    use crate::sys::netlink::nftables::testing::in_new_namespace;

    /// A kernel that needs no such claim shows nothing in traffic, so the entry itself is read.
    #[test]
    fn a_tcp_entry_begins_with_window_scaling_on_the_endpoints_side() {
        in_new_namespace(|namespace| {
            let netlink = &mut namespace.netlink;
            let [local, remote, client] = ["10.0.0.1:40000", "10.0.1.2:80", "10.0.0.7:555"].map(|a| a.parse().unwrap());
            let tuple = SocketTuple { protocol: Protocol::Tcp, local, remote };
            tuple.translate_source(netlink, client).unwrap();
            assert_eq!(tuple.source_on_the_wire(netlink).unwrap(), client);
            let mut flags = None;
            let path = [CTA_PROTOINFO, CTA_PROTOINFO_TCP, CTA_PROTOINFO_TCP_FLAGS_REPLY];
            let read = |body: &[u8]| flags = find(body, NETFILTER_HEADER_LENGTH, &path).map(|flags| flags[0]);
            netlink.ask(tuple.request(IPCTNL_MSG_CT_GET, ACK), read).unwrap();
            assert_eq!(flags, Some(IP_CT_TCP_FLAG_WINDOW_SCALE));
        });
    }
}
