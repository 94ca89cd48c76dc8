//! Adds, deletes and lists our own routes, and lists those of the main table.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;

use super::interfaces::LOOPBACK_INDEX;
use super::message::{Header, LANDING_PROTOCOL, OUR_PROTOCOL, attribute, dump_request, ignore_errno, u32_attribute};
use crate::model::Family;
use crate::sys::netlink::{ACK, CREATE, Message, Netlink, REPLACE, ip};

pub const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;
pub const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;

/// What tells one route of ours from another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RouteKey {
    pub table: u32,
    pub to: IpNet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RouteKind {
    /// Packets are delivered to this node's sockets. The node's own connections get the address `source`.
    Local { source: Option<IpAddr> },
    /// Packets are refused with an ICMP error.
    Unreachable,
    /// Packets are refused with an ICMP code that a UDP socket, too, reports as an error.
    Prohibited,
}

fn route_message(message_type: u16, flags: u16, protocol: u8, key: RouteKey, scope: u8, route_type: u8) -> Message {
    let header = Header {
        destination_prefix_length: key.to.prefix_len(),
        protocol,
        scope,
        kind: route_type,
        ..Header::new(Family::of(key.to.addr()))
    };
    let message = header.into_message(message_type, flags | ACK);
    message.with(libc::RTA_TABLE, &key.table.to_ne_bytes()).with_ip(libc::RTA_DST, key.to.addr())
}

/// Adds the route, or replaces the one that has its key.
pub fn set_route(netlink: &mut Netlink, key: RouteKey, kind: RouteKind) -> io::Result<()> {
    set(netlink, OUR_PROTOCOL, key, kind)
}

/// Makes `address` local. The node's own connections to it get the address `source`.
pub fn set_landing_route(netlink: &mut Netlink, address: IpAddr, source: Option<IpAddr>) -> io::Result<()> {
    set(netlink, LANDING_PROTOCOL, RouteKey { table: LOCAL_TABLE, to: address.into() }, RouteKind::Local { source })
}

fn set(netlink: &mut Netlink, protocol: u8, key: RouteKey, kind: RouteKind) -> io::Result<()> {
    let new = |scope, route_type| route_message(libc::RTM_NEWROUTE, CREATE | REPLACE, protocol, key, scope, route_type);
    let local = || new(libc::RT_SCOPE_HOST, libc::RTN_LOCAL).with(libc::RTA_OIF, &LOOPBACK_INDEX.to_ne_bytes());
    let message = match kind {
        RouteKind::Local { source: None } => local(),
        RouteKind::Local { source: Some(source) } => local().with_ip(libc::RTA_PREFSRC, source),
        RouteKind::Unreachable => new(libc::RT_SCOPE_UNIVERSE, libc::RTN_UNREACHABLE),
        RouteKind::Prohibited => new(libc::RT_SCOPE_UNIVERSE, libc::RTN_PROHIBIT),
    };
    netlink.ask(message, |_| {})
}

/// Deletes the route, if there is one.
pub fn delete_route(netlink: &mut Netlink, key: RouteKey) -> io::Result<()> {
    delete(netlink, OUR_PROTOCOL, key)
}

pub fn delete_landing_route(netlink: &mut Netlink, address: IpAddr) -> io::Result<()> {
    delete(netlink, LANDING_PROTOCOL, RouteKey { table: LOCAL_TABLE, to: address.into() })
}

fn delete(netlink: &mut Netlink, protocol: u8, key: RouteKey) -> io::Result<()> {
    let message = route_message(libc::RTM_DELROUTE, 0, protocol, key, libc::RT_SCOPE_NOWHERE, libc::RTN_UNSPEC);
    ignore_errno(libc::ESRCH, netlink.ask(message, |_| {}))
}

/// Lists our own routes in all tables, but for those to landing addresses.
pub fn routes(netlink: &mut Netlink, family: Family) -> io::Result<Vec<(RouteKey, RouteKind)>> {
    netlink.dump(&dump_request(libc::RTM_GETROUTE, family), |body| parse_route(body, family, OUR_PROTOCOL))
}

/// Lists the addresses that [`set_landing_route`] has made local.
pub fn landing_routes(netlink: &mut Netlink, family: Family) -> io::Result<Vec<IpAddr>> {
    netlink.dump(&dump_request(libc::RTM_GETROUTE, family), |body| {
        let (key, _) = parse_route(body, family, LANDING_PROTOCOL)?;
        (key.table == LOCAL_TABLE).then_some(key.to.addr())
    })
}

/// Returns `None` for a route of another family or routing protocol.
fn parse_route(body: &[u8], family: Family, protocol: u8) -> Option<(RouteKey, RouteKind)> {
    let header = Header::parse(body)?;
    if header.family != family || header.protocol != protocol {
        return None;
    }
    let address = |kind| attribute(body, kind).and_then(ip);
    // A default route has no destination.
    let destination = address(libc::RTA_DST).unwrap_or(family.unspecified());
    let to = IpNet::new(destination, header.destination_prefix_length).ok()?;
    let kind = match header.kind {
        libc::RTN_LOCAL => RouteKind::Local { source: address(libc::RTA_PREFSRC) },
        libc::RTN_UNREACHABLE => RouteKind::Unreachable,
        libc::RTN_PROHIBIT => RouteKind::Prohibited,
        _ => return None,
    };
    Some((RouteKey { table: u32_attribute(body, libc::RTA_TABLE)?, to }, kind))
}

#[derive(Clone, Copy, Debug)]
pub struct MainRoute {
    pub to: IpNet,
    pub gateway: Option<IpAddr>,
    pub interface: u32,
}

/// Lists the routes of the main table that lead out of one interface.
pub fn main_routes(netlink: &mut Netlink, family: Family) -> io::Result<Vec<MainRoute>> {
    netlink.dump(&dump_request(libc::RTM_GETROUTE, family), |body| {
        let header = Header::parse(body)?;
        if header.family != family || u32_attribute(body, libc::RTA_TABLE)? != MAIN_TABLE {
            return None;
        }
        let destination = attribute(body, libc::RTA_DST).and_then(ip).unwrap_or(family.unspecified());
        Some(MainRoute {
            to: IpNet::new(destination, header.destination_prefix_length).ok()?,
            gateway: attribute(body, libc::RTA_GATEWAY).and_then(ip),
            interface: u32_attribute(body, libc::RTA_OIF)?,
        })
    })
}
