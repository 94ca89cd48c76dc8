//! The maps in which kube-proxy's nftables mode lists the addresses that it translates.

use std::collections::HashSet;
use std::net::{IpAddr, SocketAddr};

use super::rules::TABLE;
use crate::model::{Family, Protocol};
use crate::sys::netlink::Netlink;
use crate::sys::netlink::nftables::{self, Table};

/// The keys of each map. All are empty if kube-proxy runs in another mode.
pub struct ServiceMaps {
    addresses: HashSet<Vec<u8>>,
    node_ports: HashSet<Vec<u8>>,
    node_port_ips: HashSet<Vec<u8>>,
}

impl ServiceMaps {
    pub fn read(mut netlink: Option<&mut Netlink>) -> Self {
        let mut keys = |name: &str| {
            let mut keys = HashSet::new();
            for family in Family::ALL {
                let Some(netlink) = netlink.as_deref_mut() else { break };
                let elements = nftables::elements(netlink, &Table::new(family, TABLE), name).unwrap_or_default();
                keys.extend(elements.into_iter().map(|element| element.key));
            }
            keys
        };
        Self {
            addresses: keys("service-ips"),
            node_ports: keys("service-nodeports"),
            node_port_ips: keys("nodeport-ips"),
        }
    }

    pub fn has(&self, protocol: Protocol, address: SocketAddr) -> bool {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        // Each part of a key is padded to four bytes.
        let [high, low] = address.port().to_be_bytes();
        let port = [protocol.number(), 0, 0, 0, high, low, 0, 0];
        self.addresses.contains(&[&ip[..], &port].concat())
            || (self.node_ports.contains(&port[..]) && self.node_port_ips.contains(&ip))
    }
}
