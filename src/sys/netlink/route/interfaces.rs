//! The node's interfaces, their addresses, and the hosts on their links.

use std::io;
use std::mem::offset_of;
use std::net::IpAddr;

use ipnet::IpNet;
use libc::{ifaddrmsg, ifinfomsg};

use crate::model::Address;
use crate::sys::netlink::{ACK, DUMP, Message, Netlink, find, ip, native_u32, text};

pub const LOOPBACK_INDEX: u32 = 1;

/// This mirrors `struct ifa_cacheinfo`, which libc lacks, for its offsets.
#[repr(C)]
struct AddressTimes {
    preferred: u32,
    valid: u32,
    created: u32,
    updated: u32,
}

/// This mirrors `struct ndmsg`, which libc lacks, for its size and offsets.
#[repr(C)]
struct NeighbourHeader {
    family: u8,
    interface: i32,
    state: u16,
    flags: u8,
    kind: u8,
}

/// Lists the node's addresses. Those that are likely to last come first: each interface's primary IPv4 address, and the
/// oldest IPv6 one. IPv6 link-local addresses are left out: they serve no Service, and one comes and goes with every
/// pod.
pub fn addresses(netlink: &mut Netlink) -> io::Result<Vec<Address>> {
    let request = Message::new(libc::RTM_GETADDR, DUMP, &[0; size_of::<ifaddrmsg>()]);
    let mut found = netlink.dump(&request, |body| {
        let address = parse_address(body)?;
        // The kernel lists primary IPv4 addresses first, and the stable sort keeps that order.
        let created = if address.ip.is_ipv6() { creation_time(body) } else { None };
        Some((created, address))
    })?;
    found.sort_by_key(|(created, _)| *created);
    Ok(found.into_iter().map(|(_, address)| address).collect())
}

/// The [`addresses`] of this thread's network namespace.
pub fn own_addresses() -> io::Result<Vec<Address>> {
    addresses(&mut Netlink::route()?)
}

fn address_attribute(body: &[u8], kind: u16) -> Option<&[u8]> {
    find(body, size_of::<ifaddrmsg>(), &[kind])
}

fn parse_address(body: &[u8]) -> Option<Address> {
    let header = body.first_chunk::<{ size_of::<ifaddrmsg>() }>()?;
    // On a point-to-point link, IFA_ADDRESS is the peer's address.
    let ip = ip(address_attribute(body, libc::IFA_LOCAL).or_else(|| address_attribute(body, libc::IFA_ADDRESS))?)?;
    let is_tentative = u32::from(header[offset_of!(ifaddrmsg, ifa_flags)]) & libc::IFA_F_TENTATIVE != 0;
    if is_tentative || is_link_local(ip) {
        return None;
    }
    Some(Address {
        ip,
        subnet: IpNet::new(ip, header[offset_of!(ifaddrmsg, ifa_prefixlen)]).ok()?.trunc(),
        interface: native_u32(&header[offset_of!(ifaddrmsg, ifa_index)..])?,
        routable: header[offset_of!(ifaddrmsg, ifa_scope)] == libc::RT_SCOPE_UNIVERSE && !ip.is_loopback(),
    })
}

fn creation_time(body: &[u8]) -> Option<u32> {
    native_u32(address_attribute(body, libc::IFA_CACHEINFO)?.get(offset_of!(AddressTimes, created)..)?)
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// Lists the hosts on the node's links, pods among them, with which the node has exchanged packets.
pub fn neighbours(netlink: &mut Netlink) -> io::Result<Vec<IpAddr>> {
    let request = Message::new(libc::RTM_GETNEIGH, DUMP, &[0; size_of::<NeighbourHeader>()]);
    netlink.dump(&request, |body| {
        let state = u16::from_ne_bytes(*body.get(offset_of!(NeighbourHeader, state)..)?.first_chunk()?);
        let ip = ip(find(body, size_of::<NeighbourHeader>(), &[libc::NDA_DST])?)?;
        let is_host = state & (libc::NUD_NOARP | libc::NUD_FAILED | libc::NUD_INCOMPLETE) == 0 && !is_link_local(ip);
        is_host.then_some(ip)
    })
}

/// The port of a bridge behind which the node has last heard from this neighbour.
pub fn port_towards(netlink: &mut Netlink, bridge: u32, neighbour: IpAddr) -> io::Result<Option<u32>> {
    fn attribute(body: &[u8], kind: u16) -> Option<&[u8]> {
        find(body, size_of::<NeighbourHeader>(), &[kind])
    }
    // libc lacks this attribute of `linux/neighbour.h` for musl.
    const NDA_MASTER: u16 = 9;
    let interface = |body: &[u8]| native_u32(body.get(offset_of!(NeighbourHeader, interface)..)?);
    let mut header = [0; size_of::<NeighbourHeader>()];
    let macs = netlink.dump(&Message::new(libc::RTM_GETNEIGH, DUMP, &header), |body| {
        let is_wanted = interface(body)? == bridge && ip(attribute(body, libc::NDA_DST)?)? == neighbour;
        attribute(body, libc::NDA_LLADDR).filter(|_| is_wanted).map(<[u8]>::to_vec)
    })?;
    let Some(mac) = macs.first() else { return Ok(None) };
    header[offset_of!(NeighbourHeader, family)] = libc::AF_BRIDGE as u8;
    let ports = netlink.dump(&Message::new(libc::RTM_GETNEIGH, DUMP, &header), |body| {
        let is_wanted =
            native_u32(attribute(body, NDA_MASTER)?)? == bridge && attribute(body, libc::NDA_LLADDR)? == mac;
        interface(body).filter(|_| is_wanted)
    })?;
    Ok(ports.first().copied())
}

pub fn interface_name(netlink: &mut Netlink, index: u32) -> Option<String> {
    let mut header = [0; size_of::<ifinfomsg>()];
    header[offset_of!(ifinfomsg, ifi_index)..][..size_of::<u32>()].copy_from_slice(&index.to_ne_bytes());
    let request = Message::new(libc::RTM_GETLINK, ACK, &header);
    let mut name = None;
    netlink.ask(request, |body| name = find(body, size_of::<ifinfomsg>(), &[libc::IFLA_IFNAME]).map(text)).ok()?;
    name
}

pub fn interface_index(netlink: &mut Netlink, name: &str) -> Option<u32> {
    let request = Message::new(libc::RTM_GETLINK, ACK, &[0; size_of::<ifinfomsg>()]).with_text(libc::IFLA_IFNAME, name);
    let mut index = None;
    netlink.ask(request, |body| index = body.get(offset_of!(ifinfomsg, ifi_index)..).and_then(native_u32)).ok()?;
    index
}
