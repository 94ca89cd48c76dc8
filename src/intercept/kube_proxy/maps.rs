//! Where kube-proxy's nftables mode lists the addresses that it translates, and their endpoints.

use std::collections::HashSet;
use std::net::SocketAddr;

use super::rules::TABLE;
use crate::model::{Family, PortKey, Protocol};
use crate::sys::netlink::nftables::{self, Table};
use crate::sys::netlink::{Netlink, octets};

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
        let ip = octets(address.ip());
        // Each part of a key is padded to four bytes.
        let [high, low] = address.port().to_be_bytes();
        let port = [protocol.number(), 0, 0, 0, high, low, 0, 0];
        self.addresses.contains(&[&ip[..], &port].concat())
            || (self.node_ports.contains(&port[..]) && self.node_port_ips.contains(&ip))
    }
}

/// Reads a name such as `endpoint-5OJB2KTY-shop/web/tcp/http__10.244.1.2/8080`, which has dots for an IPv6 address's colons.
pub fn endpoint_of_chain(chain: &str, port: &PortKey) -> Option<SocketAddr> {
    let (_hash, rest) = chain.strip_prefix("endpoint-")?.split_once('-')?;
    let (owner, endpoint) = rest.split_once("__")?;
    let service = &port.service;
    if !owner.split('/').eq([&*service.namespace, &*service.name, port.protocol.keyword(), &*port.name]) {
        return None;
    }
    let (ip, number) = endpoint.split_once('/')?;
    let ip = port.family.pick(ip.into(), ip.replace('.', ":"));
    Some(SocketAddr::new(ip.parse().ok()?, number.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ObjectName;

    #[test]
    fn a_chain_names_its_endpoint_only_for_its_own_port() {
        let key = |family| PortKey {
            service: ObjectName::new("a-b", "web"),
            name: "".into(),
            protocol: Protocol::Tcp,
            family,
        };
        for (chain, family, expected) in [
            ("endpoint-5OJB2KTY-a-b/web/tcp/__10.244.1.2/8080", Family::V4, "10.244.1.2:8080"),
            ("endpoint-5OJB2KTY-a-b/web/tcp/__fd00.244..2/80", Family::V6, "[fd00:244::2]:80"),
            ("endpoint-5OJB2KTY-a-b/web/udp/__10.244.1.2/8080", Family::V4, ""),
            ("service-5OJB2KTY-a-b/web/tcp/", Family::V4, ""),
        ] {
            assert_eq!(endpoint_of_chain(chain, &key(family)), expected.parse().ok(), "{chain}");
        }
    }
}
