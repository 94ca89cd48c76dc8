//! Gives one socket of the node another source on the wire, by making its conntrack entry before its first packet.

use std::io;
use std::net::SocketAddr;

use super::tuple::{self, CTA_TUPLE_ORIG, CTA_TUPLE_REPLY, DESTINATION, SUBSYSTEM};
use super::tuple::{IPCTNL_MSG_CT_DELETE, IPCTNL_MSG_CT_GET};
use crate::model::{Family, Protocol};
use crate::sys::netlink::message::{Attributes, octets};
use crate::sys::netlink::{ACK, CREATE, EXCLUSIVE, Message, Netlink, address_family};

// These are the names of `linux/netfilter/nfnetlink_conntrack.h`.
const IPCTNL_MSG_CT_NEW: u16 = 0;
const CTA_NAT_SRC: u16 = 6;
const CTA_TIMEOUT: u16 = 7;
const CTA_NAT_V4_MINIP: u16 = 1;
const CTA_NAT_PROTO: u16 = 3;
const CTA_NAT_V6_MINIP: u16 = 4;
const CTA_PROTONAT_PORT_MIN: u16 = 1;

/// How long the entry waits for its first packet, which gives it the protocol's usual timeout.
const FIRST_TIMEOUT_SECONDS: u32 = 5;

/// The addresses of a connected socket of the node, which are the original tuple of its conntrack entry.
#[derive(Clone, Copy, Debug)]
pub struct SocketTuple {
    pub protocol: Protocol,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

impl SocketTuple {
    /// Makes the socket's packets leave from `source`, or from another port of that address if a connection to the same
    /// destination has that one. The entry's NAT is settled from the start, so no chain of NAT rules sees the packets.
    pub fn translate_source(&self, netlink: &mut Netlink, source: SocketAddr) -> io::Result<()> {
        let is_taken =
            |result: &io::Result<()>| result.as_ref().is_err_and(|e| e.kind() == io::ErrorKind::AlreadyExists);
        let mut result = self.create(netlink, source, Some(source.port()));
        // The entry of an earlier socket with these addresses may not have expired yet.
        if is_taken(&result) && self.delete_entry(netlink).is_ok() {
            result = self.create(netlink, source, Some(source.port()));
        }
        if is_taken(&result) {
            result = self.create(netlink, source, None);
        }
        result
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

    fn create(&self, netlink: &mut Netlink, source: SocketAddr, port: Option<u16>) -> io::Result<()> {
        // A range that has only its lower end is that one address, or that one port.
        let lowest_ip = Family::of(source.ip()).pick(CTA_NAT_V4_MINIP, CTA_NAT_V6_MINIP);
        let mut nat = Attributes::new().with(lowest_ip, &octets(source.ip()));
        if let Some(port) = port {
            nat.push_nested(CTA_NAT_PROTO, &Attributes::new().with(CTA_PROTONAT_PORT_MIN, &port.to_be_bytes()));
        }
        let attributes = Attributes::new()
            .with_nested(CTA_TUPLE_REPLY, &tuple::encode(self.protocol, self.remote, self.local))
            .with_nested(CTA_NAT_SRC, &nat)
            .with_u32(CTA_TIMEOUT, FIRST_TIMEOUT_SECONDS);
        netlink.ask(self.request(IPCTNL_MSG_CT_NEW, CREATE | EXCLUSIVE | ACK).with_all(&attributes), |_| {})
    }

    fn request(&self, kind: u16, flags: u16) -> Message {
        let original = tuple::encode(self.protocol, self.local, self.remote);
        Message::netfilter(SUBSYSTEM, kind, flags, address_family(Family::of(self.remote.ip())))
            .with_all(&Attributes::new().with_nested(CTA_TUPLE_ORIG, &original))
    }
}
