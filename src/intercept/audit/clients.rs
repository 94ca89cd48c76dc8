//! Chooses the clients whose connections an audit follows, and finds the interfaces that they use.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::packet::Interface;
use crate::intercept::ruleset::{Field, Match, Ruleset, address_value};
use crate::model::{Family, Host};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::route::{self, MainRoute, NextHop};

/// This is twice the number of pods that a large node has.
const MAX_CLIENTS: usize = 512;
/// A block list may name far more addresses than it is worth looking up.
const MAX_CANDIDATES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Client {
    Pod(IpAddr),
    /// The client is a host on one of the node's links, and some rule names its address.
    Neighbour(IpAddr),
    /// The client is anyone else outside the cluster.
    Outsider,
    Node,
}

/// Looks routes up in the kernel, and remembers the names of interfaces and the main tables.
pub struct Routes {
    netlink: Netlink,
    names: BTreeMap<u32, Option<Interface>>,
    main_tables: BTreeMap<Family, Vec<MainRoute>>,
}

impl Routes {
    pub fn new(netlink: Netlink) -> Self {
        Self { netlink, names: BTreeMap::new(), main_tables: BTreeMap::new() }
    }

    pub fn next_hop(&mut self, ip: IpAddr) -> Option<NextHop> {
        route::next_hop(&mut self.netlink, ip).ok()
    }

    pub fn interface(&mut self, index: u32) -> Option<Interface> {
        let named = || route::interface_name(&mut self.netlink, index).map(|name| Interface { index, name });
        self.names.entry(index).or_insert_with(named).clone()
    }

    pub fn main_table(&mut self, family: Family) -> &[MainRoute] {
        let read = || route::main_routes(&mut self.netlink, family).unwrap_or_default();
        self.main_tables.entry(family).or_insert_with(read)
    }

    pub fn interface_to(&mut self, ip: IpAddr) -> Option<Interface> {
        let hop = self.next_hop(ip)?;
        self.interface(hop.interface)
    }
}

/// Returns an address that no block list has, to stand for the world outside. Nothing is sent to it.
pub fn outsider_address(family: Family) -> IpAddr {
    family.pick(Ipv4Addr::new(11, 107, 107, 107).into(), Ipv6Addr::new(0x2c0f, 0x6b, 0, 0, 0, 0, 0, 0x6b).into())
}

fn address_from(family: Family, value: u128) -> Option<IpAddr> {
    match family {
        Family::V4 => Some(Ipv4Addr::from_bits(value.try_into().ok()?).into()),
        Family::V6 => Some(Ipv6Addr::from_bits(value).into()),
    }
}

pub fn address_after(ip: IpAddr) -> Option<IpAddr> {
    address_from(Family::of(ip), address_value(ip).checked_add(1)?)
}

/// Collects the single addresses that rules compare a packet's source with.
fn named_sources(ruleset: &Ruleset, family: Family) -> BTreeSet<IpAddr> {
    let tables = ruleset.tables.iter().filter(|table| table.serves(family));
    let rules = tables.flat_map(|table| table.chains.values()).flat_map(|chain| &chain.rules);
    let mut found = BTreeSet::new();
    for condition in rules.flat_map(|rule| &rule.matches) {
        // Only the mask of a whole address includes the last bit.
        if let Match::Known { field: Field::Source, mask, ranges, .. } = condition
            && mask & 1 == 1
        {
            let single = ranges.iter().filter(|range| range.start() == range.end());
            found.extend(single.filter_map(|range| address_from(family, *range.start())).take(MAX_CANDIDATES));
        }
    }
    found
}

/// Returns the clients to follow. The pods come first: those that rules name, those in `endpoints`, those that the node
/// has exchanged packets with, and the first that each bridge of pods would have. Then come the neighbours that rules
/// name, an outsider, and the node itself.
pub fn find(ruleset: &Ruleset, family: Family, host: &Host, endpoints: &[IpAddr], routes: &mut Routes) -> Vec<Client> {
    let named = named_sources(ruleset, family);
    let bridges = host.addresses.iter().filter(|address| Family::of(address.ip) == family && host.is_pod(address.ip));
    let mut candidates: Vec<_> = bridges.filter_map(|bridge| address_after(bridge.ip)).collect();
    candidates.extend(route::neighbours(&mut routes.netlink).unwrap_or_default());
    candidates.extend(named.iter().filter(|ip| host.is_pod(**ip)));
    candidates.extend(endpoints);
    candidates.extend(&named);

    let uplink = host.stable_address(family).map(|address| address.interface);
    let knows_pod_ranges = host.cluster_cidrs.iter().chain(&host.pod_cidrs).any(|net| family.holds(net));
    let mut clients = BTreeSet::new();
    for ip in candidates.into_iter().filter(|ip| Family::of(*ip) == family).take(MAX_CANDIDATES) {
        let Some(hop) = routes.next_hop(ip).filter(|hop| hop.on_link && !hop.is_local()) else { continue };
        // Where no range of pods is known, every host that is not on the node's main link is taken for one.
        if host.is_pod(ip) || (!knows_pod_ranges && Some(hop.interface) != uplink) {
            clients.insert(Client::Pod(ip));
        } else if named.contains(&ip) {
            clients.insert(Client::Neighbour(ip));
        }
    }
    clients.into_iter().take(MAX_CLIENTS).chain([Client::Outsider, Client::Node]).collect()
}
