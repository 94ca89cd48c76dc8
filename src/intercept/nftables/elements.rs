//! The elements of our table's maps and set, which hold the Services.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;

use super::layout::{FORMAT_CHAIN, PROXY_PORTS, SERVICE_MAPS};
use crate::intercept::names::TABLE;
use crate::intercept::wanted::{Delta, Wanted};
use crate::listeners::ProxyPort;
use crate::model::{Family, RedirectMatch};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Destination, Table, Transaction};

/// The elements that the kernel has in one family's table.
#[derive(Default)]
pub struct Elements {
    pub redirects: BTreeMap<RedirectMatch, u16>,
    proxy_ports: BTreeSet<ProxyPort>,
}

impl Elements {
    /// Fails unless the table is in force and in this release's format.
    pub fn read(netlink: &mut Netlink, family: Family) -> io::Result<Self> {
        let table = Table::new(family, TABLE);
        if nftables::is_active(netlink, &table)? != Some(true)
            || !nftables::chains(netlink)?.iter().any(|chain| chain.table == table && chain.name == FORMAT_CHAIN)
        {
            return Err(io::ErrorKind::NotFound.into());
        }
        let mut found = Self::default();
        for map in SERVICE_MAPS {
            for element in nftables::elements(netlink, &table, map.name)? {
                if let Some(Destination { address, protocol, port }) = Destination::parse(&element.key)
                    && let Some(proxy_port) = element.mapped_port()
                {
                    let address = SocketAddr::new(address.unwrap_or(family.unspecified()), port);
                    found.redirects.insert(RedirectMatch { protocol, address, outside: map.outside }, proxy_port);
                }
            }
        }
        for element in nftables::elements(netlink, &table, PROXY_PORTS.name)? {
            if let Some(Destination { protocol, port, .. }) = Destination::parse(&element.key) {
                found.proxy_ports.insert(ProxyPort { family, protocol, port });
            }
        }
        Ok(found)
    }

    /// What it takes to get from these elements to the wanted ones.
    pub fn changes_to(&self, family: Family, wanted: &Wanted) -> ElementChanges {
        let redirects =
            wanted.redirects.keys().filter(|redirect| redirect.family() == family).chain(self.redirects.keys());
        let ports = wanted.proxy_ports.keys().filter(|port| port.family == family).chain(&self.proxy_ports);
        let delta = Delta {
            redirects: redirects.map(|redirect| (*redirect, self.redirects.get(redirect).copied())).collect(),
            proxy_ports: ports.map(|port| (*port, self.proxy_ports.contains(port))).collect(),
        };
        ElementChanges::new(family, wanted, &delta)
    }
}

/// The elements to delete and to add, by the name of their set. To give a key another port takes both.
#[derive(Debug, Default, PartialEq)]
pub struct ElementChanges {
    deleted: BTreeMap<&'static str, Vec<Destination>>,
    added: BTreeMap<&'static str, Vec<(Destination, Option<u16>)>>,
}

impl ElementChanges {
    /// Finds the family's elements whose earlier value in `delta` is not the wanted one.
    pub fn new(family: Family, wanted: &Wanted, delta: &Delta) -> Self {
        let mut changes = Self::default();
        for (redirect, old_port) in &delta.redirects {
            let new_port = wanted.port_of(redirect);
            if redirect.family() != family || new_port == *old_port {
                continue;
            }
            let Some(map) = SERVICE_MAPS.iter().find(|map| map.holds(redirect)) else { continue };
            let address = if map.node_ports { None } else { Some(redirect.address.ip()) };
            let key = Destination { address, protocol: redirect.protocol, port: redirect.address.port() };
            if old_port.is_some() {
                changes.deleted.entry(map.name).or_default().push(key);
            }
            if new_port.is_some() {
                changes.added.entry(map.name).or_default().push((key, new_port));
            }
        }
        for (port, &was_there) in &delta.proxy_ports {
            if port.family != family || wanted.proxy_ports.contains_key(port) == was_there {
                continue;
            }
            let key = Destination { address: None, protocol: port.protocol, port: port.port };
            if was_there {
                changes.deleted.entry(PROXY_PORTS.name).or_default().push(key);
            } else {
                changes.added.entry(PROXY_PORTS.name).or_default().push((key, None));
            }
        }
        changes
    }

    pub fn is_empty(&self) -> bool {
        self.deleted.is_empty() && self.added.is_empty()
    }

    pub fn write(self, transaction: &mut Transaction) {
        for (set, keys) in self.deleted {
            transaction.delete_elements(set, &keys);
        }
        for (set, elements) in self.added {
            transaction.add_elements(set, &elements);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::listeners::{Batch, RedirectTarget};
    use crate::model::Protocol;
    use crate::sys::netlink::nftables::testing::listing_after;

    #[test]
    fn all_elements() {
        let listing = |family| {
            let mut transaction = Transaction::new(Table::new(family, TABLE));
            transaction.add_table();
            for map in SERVICE_MAPS {
                transaction.add_set(map.spec(family));
            }
            transaction.add_set(PROXY_PORTS);
            Elements::default().changes_to(family, &Wanted::example()).write(&mut transaction);
            listing_after(transaction)
        };
        insta::assert_snapshot!(Family::ALL.map(listing).concat());
    }

    #[test]
    fn a_change_touches_only_its_elements() {
        let (mut wanted, mut delta) = (Wanted::example(), Delta::default());
        let (&redirect, &target) = wanted.redirects.iter().find(|(_, target)| target.port == 61005).unwrap();
        let set = vec![(redirect, RedirectTarget { port: 61006, ..target })];
        wanted.apply(Batch { remove: vec![redirect], set, ..Batch::default() }, &mut delta);
        assert!(ElementChanges::new(Family::V6, &wanted, &delta).is_empty());

        let frontend = Destination { address: Some([198, 51, 100, 7].into()), protocol: Protocol::Tcp, port: 80 };
        let proxy_port = |port| Destination { address: None, protocol: Protocol::Tcp, port };
        let expected = ElementChanges {
            deleted: [("services", vec![frontend]), ("proxy-ports", vec![proxy_port(61005)])].into(),
            added: [("services", vec![(frontend, Some(61006))]), ("proxy-ports", vec![(proxy_port(61006), None)])]
                .into(),
        };
        assert_eq!(ElementChanges::new(Family::V4, &wanted, &delta), expected);
    }
}
