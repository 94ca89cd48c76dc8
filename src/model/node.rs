//! This node: its API object, its addresses, and the settings that depend on them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;

use super::{Family, any_contains};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// The primary IP, then the first of the other family.
    pub ips: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    pub zone: Option<String>,
    /// Being deleted or scaled down, so load balancers should look elsewhere.
    pub leaving: bool,
}

/// An address on one of the node's interfaces.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Address {
    pub ip: IpAddr,
    pub subnet: IpNet,
    pub interface: u32,
    /// Of global scope and past duplicate address detection, so other hosts can be sent to it.
    pub routable: bool,
}

/// `nodePortAddresses`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum NodePortAddresses {
    #[default]
    All,
    /// The Node's IPs if `primary`, and the addresses in `cidrs`. Without `primary`, a family that has no CIDR is open
    /// on all its addresses.
    Listed { primary: bool, cidrs: Vec<IpNet> },
}

/// `detectLocalMode`, with its argument.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum PodDetection {
    #[default]
    ClusterCidr,
    NodeCidr,
    /// Holds only ASCII letters, digits and `_.-`, at most 15 of them: it goes into rules.
    BridgeInterface(String),
    /// Likewise, at most 14, and a literal `+` too.
    InterfaceNamePrefix(String),
}

/// What the settings, the Node and the interfaces together say about this node at present.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    pub addresses: Vec<Address>,
    /// The Node's IPs, whether or not an interface has them.
    pub node_ips: Vec<IpAddr>,
    /// The local addresses that serve node ports. Loopback may be a whole range.
    pub node_port_nets: Vec<IpNet>,
    /// Source ranges that count as pods. With `pod_interface`, only a guess for those who can't see interfaces.
    pub pod_cidrs: Vec<IpNet>,
    /// The interface that pods' traffic arrives on. A final `*` stands for any ending.
    pub pod_interface: Option<String>,
    pub cluster_cidrs: Vec<IpNet>,
}

impl Host {
    pub fn owns(&self, ip: IpAddr) -> bool {
        ip.is_loopback() || self.addresses.iter().any(|address| address.ip == ip)
    }

    /// Everything that the node answers on in one family, each once.
    pub fn local_nets(&self, family: Family) -> Vec<IpNet> {
        let ips = self.addresses.iter().map(|address| address.ip).filter(|ip| !ip.is_loopback());
        let mut nets: Vec<_> = ips.map(IpNet::from).filter(|net| family.holds(net)).collect();
        nets.push(family.loopback_net());
        nets.sort();
        nets.dedup();
        nets
    }

    /// The node ports' addresses in a form that a socket can bind.
    pub fn node_port_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.node_port_nets.iter().filter_map(|net| net.hosts().next())
    }

    /// The address that is most likely to stay: the Node's IP, or else the first that other hosts can reach.
    pub fn stable_ip(&self, family: Family) -> Option<IpAddr> {
        self.stable_address(family).map(|address| address.ip)
    }

    pub fn stable_address(&self, family: Family) -> Option<&Address> {
        let routable = || self.addresses.iter().filter(|a| a.routable && Family::of(a.ip) == family);
        routable().find(|a| self.node_ips.contains(&a.ip)).or_else(|| routable().next())
    }

    /// The IPv4 addresses that are the only ones on their interfaces, so that REDIRECT can't take another. In IPv6
    /// it takes the newest, and one may be added at any time.
    pub fn sole_addresses(&self, family: Family) -> impl Iterator<Item = &Address> {
        let ipv4 = || self.addresses.iter().filter(|address| address.ip.is_ipv4());
        let mut counts: BTreeMap<u32, usize> = BTreeMap::new();
        for address in ipv4() {
            *counts.entry(address.interface).or_default() += 1;
        }
        ipv4().filter(move |address| family == Family::V4 && address.routable && counts[&address.interface] == 1)
    }

    /// Whether the address is in a range that is known to hold pods.
    pub fn is_pod(&self, ip: IpAddr) -> bool {
        any_contains(&self.cluster_cidrs, ip) || any_contains(&self.pod_cidrs, ip)
    }
}
