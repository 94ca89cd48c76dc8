//! The tuples by which ctnetlink names an entry: the addresses, ports and protocol of one direction.

use std::net::SocketAddr;

use crate::model::{Family, Protocol};
use crate::sys::netlink::message::{Attributes, NETFILTER_HEADER_LENGTH, octets};
use crate::sys::netlink::{find, ip, network_u16};

pub const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_CTNETLINK as u16;

// These are the names of `linux/netfilter/nfnetlink_conntrack.h`.
pub const IPCTNL_MSG_CT_GET: u16 = 1;
pub const IPCTNL_MSG_CT_DELETE: u16 = 2;

pub const CTA_TUPLE_ORIG: u16 = 1;
pub const CTA_TUPLE_REPLY: u16 = 2;

const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;

const CTA_IP_V4_SRC: u16 = 1;
const CTA_IP_V4_DST: u16 = 2;
const CTA_IP_V6_SRC: u16 = 3;
const CTA_IP_V6_DST: u16 = 4;

const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_SRC_PORT: u16 = 2;
const CTA_PROTO_DST_PORT: u16 = 3;

/// The attributes that hold one end of a tuple.
pub struct TupleEnd {
    ipv4: u16,
    ipv6: u16,
    port: u16,
}

pub const SOURCE: TupleEnd = TupleEnd { ipv4: CTA_IP_V4_SRC, ipv6: CTA_IP_V6_SRC, port: CTA_PROTO_SRC_PORT };
pub const DESTINATION: TupleEnd = TupleEnd { ipv4: CTA_IP_V4_DST, ipv6: CTA_IP_V6_DST, port: CTA_PROTO_DST_PORT };

/// Reads one end of one of the tuples in an entry's message.
pub fn address(body: &[u8], tuple: u16, end: TupleEnd) -> Option<SocketAddr> {
    let attribute = |part, kind| find(body, NETFILTER_HEADER_LENGTH, &[tuple, part, kind]);
    let octets = attribute(CTA_TUPLE_IP, end.ipv4).or_else(|| attribute(CTA_TUPLE_IP, end.ipv6))?;
    Some(SocketAddr::new(ip(octets)?, network_u16(attribute(CTA_TUPLE_PROTO, end.port)?)?))
}

/// Returns `None` for an entry that is neither TCP nor UDP.
pub fn protocol(body: &[u8]) -> Option<Protocol> {
    let number = find(body, NETFILTER_HEADER_LENGTH, &[CTA_TUPLE_ORIG, CTA_TUPLE_PROTO, CTA_PROTO_NUM])?;
    Protocol::from_number(*number.first()?)
}

pub fn encode(protocol: Protocol, source: SocketAddr, destination: SocketAddr) -> Attributes {
    let mut ips = Attributes::new();
    let mut ports = Attributes::new().with(CTA_PROTO_NUM, &[protocol.number()]);
    for (end, address) in [(SOURCE, source), (DESTINATION, destination)] {
        ips.push(Family::of(address.ip()).pick(end.ipv4, end.ipv6), &octets(address.ip()));
        ports.push(end.port, &address.port().to_be_bytes());
    }
    Attributes::new().with_nested(CTA_TUPLE_IP, &ips).with_nested(CTA_TUPLE_PROTO, &ports)
}
