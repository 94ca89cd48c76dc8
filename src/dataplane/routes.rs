//! Route lookups, remembered for a moment, as one costs about a tenth of a new connection.

use std::io;
use std::net::IpAddr;

use super::recent::Recent;
use crate::sys;
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{self, NextHop, Origin};

#[derive(Default)]
pub struct Routes {
    /// The socket is opened by the first lookup.
    netlink: Option<Netlink>,
    /// The key is the source, unless that is the node, and the destination.
    recent: Recent<(Option<IpAddr>, IpAddr), NextHop>,
}

impl Routes {
    /// The route of a packet that the node itself sends.
    pub fn next_hop(&mut self, to: IpAddr) -> io::Result<NextHop> {
        self.look_up((None, to), |netlink| route::next_hop(netlink, to))
    }

    /// The route of a packet that the node forwards.
    pub fn next_hop_from(&mut self, source: IpAddr, interface: u32, to: IpAddr) -> io::Result<NextHop> {
        let origin = Origin::Remote { source, interface };
        self.look_up((Some(source), to), |netlink| route::next_hop_marked(netlink, origin, to, 0))
    }

    fn look_up(
        &mut self,
        key: (Option<IpAddr>, IpAddr),
        ask: impl FnOnce(&mut Netlink) -> io::Result<NextHop>,
    ) -> io::Result<NextHop> {
        if let Some(hop) = self.recent.get(&key, sys::now_millis()) {
            return Ok(*hop);
        }
        let netlink = match &mut self.netlink {
            Some(netlink) => netlink,
            none => none.insert(Netlink::route()?),
        };
        let hop = ask(netlink)?;
        self.recent.insert(key, hop);
        Ok(hop)
    }
}
