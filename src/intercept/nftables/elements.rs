//! The maps and the set of our table, which hold the Services. Their layout is what `format-1` stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;

use crate::intercept::names::TABLE;
use crate::intercept::wanted::{Delta, ProxyPort, Wanted};
use crate::model::{Family, Protocol, RedirectMatch};
use crate::sys::netlink::nftables::{self, Table};
use crate::sys::netlink::{self, Netlink};

/// An empty chain whose name is the version of this layout.
pub const FORMAT_CHAIN: &str = "format-1";
pub const PROXY_PORTS: &str = "proxy-ports";

pub struct Map {
    pub name: &'static str,
    pub outside: bool,
    pub node_ports: bool,
}

/// In the order of lookup: an exact address beats a node port.
pub const MAPS: [Map; 4] = [
    Map { name: "outside-services", outside: true, node_ports: false },
    Map { name: "services", outside: false, node_ports: false },
    Map { name: "outside-node-ports", outside: true, node_ports: true },
    Map { name: "node-ports", outside: false, node_ports: true },
];

/// The elements of one family's table.
#[derive(Default)]
pub struct Contents {
    pub redirects: BTreeMap<RedirectMatch, u16>,
    proxy_ports: BTreeSet<ProxyPort>,
}

impl Contents {
    /// What it would take to get from here to `wanted`.
    pub fn delta(&self, family: Family, wanted: &Wanted) -> Delta {
        let redirects =
            wanted.redirects.keys().filter(|redirect| redirect.family() == family).chain(self.redirects.keys());
        let ports = wanted.proxy_ports.keys().filter(|port| port.family == family).chain(&self.proxy_ports);
        Delta {
            redirects: redirects.map(|redirect| (*redirect, self.redirects.get(redirect).copied())).collect(),
            proxy_ports: ports.map(|port| (*port, self.proxy_ports.contains(port))).collect(),
        }
    }
}

/// Fails unless the table is in force and in this release's format.
pub fn read(family: Family) -> io::Result<Contents> {
    let (mut netlink, table) = (Netlink::netfilter()?, Table::new(family, TABLE));
    if nftables::is_active(&mut netlink, &table)? != Some(true)
        || !nftables::chains(&mut netlink)?.iter().any(|chain| chain.table == table && chain.name == FORMAT_CHAIN)
    {
        return Err(io::ErrorKind::NotFound.into());
    }
    // A key is an address, unless it is a node port's, then the protocol and the port.
    let parse = |key: &[u8]| {
        let (ip, rest) = key.split_at_checked(key.len().checked_sub(8)?)?;
        let address =
            SocketAddr::new(netlink::ip(ip).unwrap_or(family.unspecified()), netlink::network_u16(&rest[4..])?);
        Some((Protocol::from_number(rest[0])?, address))
    };
    let mut contents = Contents::default();
    for map in MAPS {
        for element in nftables::elements(&mut netlink, &table, map.name)? {
            let redirect = parse(&element.key).map(|(protocol, address)| RedirectMatch {
                protocol,
                address,
                outside: map.outside,
            });
            contents.redirects.extend(redirect.zip(netlink::network_u16(&element.value)));
        }
    }
    for element in nftables::elements(&mut netlink, &table, PROXY_PORTS)? {
        let port = parse(&element.key).map(|(protocol, address)| ProxyPort { family, protocol, port: address.port() });
        contents.proxy_ports.extend(port);
    }
    Ok(contents)
}

/// Commands for `nft` that delete and add the elements of a family which differ between `delta` and `wanted`.
pub fn edits(family: Family, wanted: &Wanted, delta: &Delta) -> String {
    let mut edits: BTreeMap<(bool, &str), Vec<String>> = BTreeMap::new();
    let mut edit = |add, set, element| edits.entry((add, set)).or_default().push(element);
    for (redirect, old) in &delta.redirects {
        let new = wanted.port_of(redirect);
        let is_its_map = |map: &&Map| map.outside == redirect.outside && map.node_ports == redirect.is_node_port();
        let Some(map) = MAPS.iter().find(is_its_map).filter(|_| redirect.family() == family && new != *old) else {
            continue;
        };
        let key = key(redirect.protocol.number(), redirect.address);
        if let Some(port) = new {
            edit(true, map.name, format!("{key} : {port}"));
        }
        if old.is_some() {
            edit(false, map.name, key);
        }
    }
    for (port, was_there) in &delta.proxy_ports {
        if port.family == family && wanted.proxy_ports.contains_key(port) != *was_there {
            edit(!was_there, PROXY_PORTS, format!("{} . {}", port.protocol.number(), port.port));
        }
    }
    let line = |((add, set), elements): ((bool, &str), Vec<String>)| {
        let verb = if add { "add" } else { "delete" };
        format!("{verb} element {} {TABLE} {set} {{ {} }}\n", family.keyword(), elements.join(", "))
    };
    edits.into_iter().map(line).collect()
}

/// The protocol is a number, because `nft` would look a name up in /etc/protocols, once for each element.
fn key(protocol: u8, address: SocketAddr) -> String {
    match address.ip() {
        ip if ip.is_unspecified() => format!("{protocol} . {}", address.port()),
        ip => format!("{ip} . {protocol} . {}", address.port()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intercept::{Batch, Target};

    #[test]
    fn all_elements() {
        let wanted = Wanted::example();
        let of_family = |family| edits(family, &wanted, &Contents::default().delta(family, &wanted));
        insta::assert_snapshot!(Family::ALL.map(of_family).concat());
    }

    #[test]
    fn a_change_touches_only_its_elements() {
        let (mut wanted, mut delta) = (Wanted::example(), Delta::default());
        let (redirect, target) =
            wanted.redirects.iter().map(|(c, t)| (*c, *t)).find(|(_, target)| target.port == 61005).unwrap();
        let set = vec![(redirect, Target { port: 61006, ..target })];
        wanted.apply(Batch { remove: vec![redirect], set, ..Batch::default() }, &mut delta);
        assert_eq!(edits(Family::V6, &wanted, &delta), "");
        insta::assert_snapshot!(edits(Family::V4, &wanted, &delta));
    }
}
