//! This node: its API object, its addresses, and the settings that depend on them.

use std::net::IpAddr;

use ipnet::IpNet;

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
    /// Likewise, at most 14.
    InterfaceNamePrefix(String),
}
