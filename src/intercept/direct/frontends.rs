//! The frontends of one family that need a route, and their ports as ranges.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use crate::intercept::wanted::Wanted;
use crate::model::{Family, FrontendKey, Protocol};
use crate::sys::netlink::route::RouteKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortRange {
    pub protocol: Protocol,
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    /// No routing rule can name port 65535, so it is always a range of its own.
    pub fn is_last_port(self) -> bool {
        self.first == u16::MAX
    }
}

pub struct Frontends {
    pub family: Family,
    pub cluster_ips: BTreeSet<IpAddr>,
    /// The kind of route that delivers to a listener.
    pub local: RouteKind,
    routes: BTreeMap<(IpAddr, Protocol, u16), RouteKind>,
}

impl Frontends {
    pub fn of(wanted: &Wanted, family: Family) -> Self {
        let local = RouteKind::Local { source: wanted.host.stable_ip(family) };
        let mut frontends = Self { family, cluster_ips: BTreeSet::new(), local, routes: BTreeMap::new() };
        for (redirect, target) in &wanted.redirects {
            let ip = redirect.address.ip();
            if redirect.family() != family || wanted.host.owns(ip) {
                continue;
            }
            let kind = match (target.refuses, redirect.protocol) {
                (false, _) => local,
                (true, Protocol::Tcp) => RouteKind::Unreachable,
                (true, Protocol::Udp) => RouteKind::Prohibited,
            };
            frontends.routes.insert((ip, redirect.protocol, redirect.address.port()), kind);
            if target.is_cluster_ip {
                frontends.cluster_ips.insert(ip);
            }
        }
        frontends
    }

    /// Goes on delivering each of the `present` frontends that open connections still need, and returns whether there
    /// is one. Unlike a NAT rule, a route steers every packet and not just the first.
    pub fn keep_busy(
        &mut self,
        present: Vec<(FrontendKey, RouteKind)>,
        busy_addresses: impl FnOnce() -> BTreeSet<SocketAddr>,
    ) -> bool {
        let busy_addresses = LazyCell::new(busy_addresses);
        let mut has_kept_any = false;
        for (FrontendKey { protocol, address }, kind) in present {
            let key = (address.ip(), protocol, address.port());
            let is_going = matches!(kind, RouteKind::Local { .. }) && self.routes.get(&key) != Some(&self.local);
            if protocol == Protocol::Tcp && is_going && busy_addresses.contains(&address) {
                self.routes.insert(key, self.local);
                has_kept_any = true;
            }
        }
        has_kept_any
    }

    /// Joins each address's consecutive ports that have the same kind of route.
    pub fn ranges_by_address(&self) -> BTreeMap<IpAddr, Vec<(PortRange, RouteKind)>> {
        let mut by_address: BTreeMap<IpAddr, Vec<(PortRange, RouteKind)>> = BTreeMap::new();
        for (&(ip, protocol, port), &kind) in &self.routes {
            let ranges = by_address.entry(ip).or_default();
            let next = PortRange { protocol, first: port, last: port };
            if let Some((range, range_kind)) = ranges.last_mut()
                && (range.protocol, *range_kind) == (protocol, kind)
                && range.last + 1 == port
                && !next.is_last_port()
            {
                range.last = port;
            } else {
                ranges.push((next, kind));
            }
        }
        by_address
    }
}
