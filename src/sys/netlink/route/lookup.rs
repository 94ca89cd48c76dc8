//! Asks the kernel where it would route a packet, as `ip route get` does.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

use super::interfaces::LOOPBACK_INDEX;
use super::message::{Header, attribute, u32_attribute};
use crate::model::{Family, Protocol};
use crate::sys::netlink::{ACK, Message, Netlink, ip};

// libc lacks these attributes of `linux/rtnetlink.h`, at least for musl.
const RTA_VIA: u16 = 18;
const RTA_IP_PROTO: u16 = 27;
const RTA_DPORT: u16 = 29;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    pub interface: u32,
    /// The route has no gateway.
    pub on_link: bool,
    /// A gateway of the other family is not given.
    pub gateway: Option<IpAddr>,
    /// The address that a socket of the node would send from.
    pub source: Option<IpAddr>,
}

impl NextHop {
    /// Whether the packet is delivered to the node itself.
    pub fn is_local(&self) -> bool {
        self.interface == LOOPBACK_INDEX
    }
}

/// Where a packet comes from.
#[derive(Clone, Copy, Debug)]
pub enum Origin {
    Node,
    Remote { source: IpAddr, interface: u32 },
}

/// Looks up the route of a packet that the node itself sends.
pub fn next_hop(netlink: &mut Netlink, to: IpAddr) -> io::Result<NextHop> {
    look_up(netlink, query(Origin::Node, to))
}

/// Looks up the route of a packet that has this mark.
pub fn next_hop_marked(netlink: &mut Netlink, from: Origin, to: IpAddr, mark: u32) -> io::Result<NextHop> {
    look_up(netlink, query(from, to).with(libc::RTA_MARK, &mark.to_ne_bytes()))
}

/// Looks up the route of a packet to this port. It takes Linux 4.18.
pub fn next_hop_to_port(
    netlink: &mut Netlink,
    from: Origin,
    protocol: Protocol,
    to: SocketAddr,
) -> io::Result<NextHop> {
    let query = query(from, to.ip()).with(RTA_IP_PROTO, &[protocol.number()]).with(RTA_DPORT, &to.port().to_be_bytes());
    look_up(netlink, query)
}

fn query(from: Origin, to: IpAddr) -> Message {
    let header = Header { destination_prefix_length: IpNet::from(to).prefix_len(), ..Header::new(Family::of(to)) };
    let message = |header: Header| header.into_message(libc::RTM_GETROUTE, ACK).with_ip(libc::RTA_DST, to);
    match from {
        Origin::Node => message(header),
        Origin::Remote { source, interface } => {
            let header = Header { source_prefix_length: IpNet::from(source).prefix_len(), ..header };
            message(header).with_ip(libc::RTA_SRC, source).with(libc::RTA_IIF, &interface.to_ne_bytes())
        }
    }
}

fn look_up(netlink: &mut Netlink, query: Message) -> io::Result<NextHop> {
    let mut hop = None;
    netlink.ask(query, |body| hop = parse_next_hop(body))?;
    hop.ok_or_else(|| io::ErrorKind::NetworkUnreachable.into())
}

fn parse_next_hop(body: &[u8]) -> Option<NextHop> {
    Some(NextHop {
        interface: u32_attribute(body, libc::RTA_OIF)?,
        on_link: attribute(body, libc::RTA_GATEWAY).is_none() && attribute(body, RTA_VIA).is_none(),
        gateway: attribute(body, libc::RTA_GATEWAY).and_then(ip),
        source: attribute(body, libc::RTA_PREFSRC).and_then(ip),
    })
}
