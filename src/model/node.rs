//! This node: its API object, its addresses, and the settings that depend on them.

use std::net::IpAddr;

use ipnet::IpNet;

use super::Family;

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
    pub interface: u32,
    /// Of global scope and past duplicate address detection, so other hosts can be sent to it.
    pub routable: bool,
}

/// `nodePortAddresses`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum NodePortAddresses {
    #[default]
    All,
    Primary,
    /// A family without an entry is open on all its addresses.
    Cidrs(Vec<IpNet>),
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

    /// The address that traffic is sent to when its own interface has none.
    pub fn anchor(&self, family: Family) -> Option<IpAddr> {
        let routable = || self.addresses.iter().filter(|a| a.routable && Family::of(a.ip) == family);
        routable().find(|a| self.node_ips.contains(&a.ip)).or_else(|| routable().next()).map(|a| a.ip)
    }
}
