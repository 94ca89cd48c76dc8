//! Covers any number of frontends with a few prefixes. A packet that none of them holds need not pass the rules by
//! port.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;

/// The ports that a routing rule can name.
pub const NAMEABLE_PORTS: (u16, u16) = (1, u16::MAX - 1);

/// Cluster IPs lie together, in a range that holds nothing else.
const MAX_CLUSTER_IP_GATES: usize = 4;
/// Other addresses have gates of their own, as they may lie among hosts that have nothing to do with Services.
const MAX_OTHER_GATES: usize = 12;
pub const MAX_GATES: usize = MAX_CLUSTER_IP_GATES + MAX_OTHER_GATES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gate {
    pub to: IpNet,
    /// The first and the last port.
    pub ports: (u16, u16),
}

impl Gate {
    pub fn holds(&self, address: SocketAddr) -> bool {
        self.to.contains(&address.ip()) && (self.ports.0..=self.ports.1).contains(&address.port())
    }
}

/// Takes each address with its lowest and its highest port, sorted by address.
pub fn cover(addresses: Vec<(IpAddr, (u16, u16))>, cluster_ips: &BTreeSet<IpAddr>) -> Vec<Gate> {
    let (cluster, other): (Vec<_>, Vec<_>) = addresses.into_iter().partition(|(ip, _)| cluster_ips.contains(ip));
    let mut gates = at_most(MAX_CLUSTER_IP_GATES, &cluster);
    gates.extend(at_most(MAX_OTHER_GATES, &other));
    make_ports_differ(&mut gates);
    gates
}

/// Parts the addresses where neighbours have least in common. The first cut is at the highest bit that differs, so no
/// prefix has length 0.
fn at_most(limit: usize, addresses: &[(IpAddr, (u16, u16))]) -> Vec<Gate> {
    let mut cuts: Vec<usize> = (1..addresses.len()).collect();
    cuts.sort_by_cached_key(|&index| common_prefix(addresses[index - 1].0, addresses[index].0).prefix_len());
    cuts.truncate(limit - 1);
    let mut gates: Vec<Gate> = Vec::new();
    for (index, &(ip, (first, last))) in addresses.iter().enumerate() {
        match gates.last_mut() {
            Some(gate) if !cuts.contains(&index) => {
                gate.to = common_prefix(gate.to.addr(), ip);
                gate.ports = (gate.ports.0.min(first), gate.ports.1.max(last));
            }
            _ => gates.push(Gate { to: ip.into(), ports: (first, last) }),
        }
    }
    gates
}

fn common_prefix(one: IpAddr, other: IpAddr) -> IpNet {
    let length = match (one, other) {
        (IpAddr::V4(one), IpAddr::V4(other)) => (one.to_bits() ^ other.to_bits()).leading_zeros(),
        (IpAddr::V6(one), IpAddr::V6(other)) => (one.to_bits() ^ other.to_bits()).leading_zeros(),
        _ => 0,
    };
    IpNet::new_assert(one, length as u8).trunc()
}

/// Release 0.1.0 does not read a rule's prefix. Of rules that differ in nothing else it deletes only one at a time, so
/// its `--cleanup` would leave the others. A gate may be wider than it need be.
fn make_ports_differ(gates: &mut [Gate]) {
    let mut taken = BTreeSet::new();
    for Gate { ports, .. } in gates {
        while !taken.insert(*ports) && *ports != NAMEABLE_PORTS {
            if ports.1 < NAMEABLE_PORTS.1 {
                ports.1 += 1;
            } else {
                ports.0 -= 1;
            }
        }
    }
}
