//! How the node's interfaces are wired: to bridges, and to other network namespaces.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::ifinfomsg;

use crate::sys::netlink::{ACK, DUMP, Message, Netlink, find, native_u32, text};

// libc lacks these names of `linux/if_link.h` and `linux/net_namespace.h`.
const IFLA_BRPORT_MODE: u16 = 4;
const NETNSA_NSID: u16 = 1;
const NETNSA_FD: u16 = 3;
/// `struct rtgenmsg` is one byte, and is padded.
const NAMESPACE_HEADER: [u8; 4] = [0; 4];

#[derive(Clone, Debug)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The driver, such as `bridge`, `veth` or `vxlan`. It is empty for a network card.
    pub kind: String,
    pub is_up: bool,
    pub is_promiscuous: bool,
    /// The bridge or bond that it is a port of.
    pub master: Option<u32>,
    /// As a port of a bridge, it gets back the frames that came from it.
    pub has_hairpin_mode: bool,
    /// The number that this namespace has for the one with the link's peer or parent.
    pub peer_namespace: Option<u32>,
}

pub fn links(netlink: &mut Netlink) -> io::Result<Vec<Link>> {
    netlink.dump(&Message::new(libc::RTM_GETLINK, DUMP, &[0; size_of::<ifinfomsg>()]), |body| {
        let attribute = |path: &[u16]| find(body, size_of::<ifinfomsg>(), path);
        let flags = native_u32(body.get(offset_of!(ifinfomsg, ifi_flags)..)?)?;
        let port_mode = attribute(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_SLAVE_DATA, IFLA_BRPORT_MODE]);
        Some(Link {
            index: native_u32(body.get(offset_of!(ifinfomsg, ifi_index)..)?)?,
            name: text(attribute(&[libc::IFLA_IFNAME])?),
            kind: attribute(&[libc::IFLA_LINKINFO, libc::IFLA_INFO_KIND]).map(text).unwrap_or_default(),
            is_up: flags & libc::IFF_UP as u32 != 0,
            is_promiscuous: flags & libc::IFF_PROMISC as u32 != 0,
            master: attribute(&[libc::IFLA_MASTER]).and_then(native_u32),
            has_hairpin_mode: port_mode == Some(&[1]),
            peer_namespace: attribute(&[libc::IFLA_LINK_NETNSID]).and_then(native_u32),
        })
    })
}

/// The number that the socket's namespace has for another one, if it has any.
pub fn namespace_id(netlink: &mut Netlink, other: BorrowedFd<'_>) -> io::Result<Option<u32>> {
    let request = Message::new(libc::RTM_GETNSID, ACK, &NAMESPACE_HEADER);
    let mut id = None;
    netlink.ask(request.with(NETNSA_FD, &other.as_raw_fd().to_ne_bytes()), |body| {
        id = find(body, NAMESPACE_HEADER.len(), &[NETNSA_NSID]).and_then(native_u32);
    })?;
    Ok(id.filter(|id| id.cast_signed() >= 0))
}
