//! Plain values that every other module shares: Service ports, frontends and endpoints.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

mod duration;
mod listener;
mod marks;
mod node;

pub use duration::parse_duration;
pub use listener::{AcceptPolicy, Admission, EndpointScope, ListenerId, RedirectMatch, Role};
pub use marks::Marks;
pub use node::{Address, Host, Node, NodePortAddresses, PodDetection};

/// The `Server` header of our HTTP answers, which are otherwise kube-proxy's.
pub const SERVER_NAME: &str = "kube-splice";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];

    /// The name that `nft`, `iptables` and `ip` use.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
        }
    }

    /// The number in the IP header.
    pub fn number(self) -> u8 {
        match self {
            Self::Tcp => 6,
            Self::Udp => 17,
        }
    }

    pub fn from_number(number: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.number() == number)
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Family {
    #[serde(rename = "IPv4")]
    V4,
    #[serde(rename = "IPv6")]
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    pub fn unspecified(self) -> IpAddr {
        self.pick(Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into())
    }

    pub fn loopback(self) -> IpAddr {
        self.pick(Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    }

    pub fn loopback_net(self) -> IpNet {
        IpNet::new_assert(self.loopback(), self.pick(8, 128)).trunc()
    }

    pub fn holds(self, net: &IpNet) -> bool {
        Self::of(net.addr()) == self
    }

    /// Its name in the words of `nft`.
    pub fn keyword(self) -> &'static str {
        self.pick("ip", "ip6")
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        match self {
            Self::V4 => v4,
            Self::V6 => v6,
        }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

pub fn any_contains(nets: &[IpNet], ip: IpAddr) -> bool {
    nets.iter().any(|net| net.contains(&ip))
}

/// Drops the leading zeros of each number between `separators`. Kubernetes reads `010.0.0.1` as decimal, and Rust
/// refuses it.
pub fn unpad_numbers(text: &str, separators: &[char]) -> String {
    let parts = text.split_inclusive(separators).map(|mut part| {
        while let [b'0', b'0'..=b'9', ..] = part.as_bytes() {
            part = &part[1..];
        }
        part
    });
    parts.collect()
}

/// The namespace and name of an API object.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ObjectName {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl ObjectName {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }
}

/// Escaped, so that a name can't forge a log line or steer a terminal.
impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace.escape_debug(), self.name.escape_debug())
    }
}

/// Names one port of one Service in one family. Families share nothing but their metrics.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PortKey {
    pub service: ObjectName,
    /// Empty for the only port of a Service.
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub family: Family,
}

impl fmt::Display for PortKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Service {}", self.service)?;
        if !self.name.is_empty() {
            write!(f, " port {}", self.name.escape_debug())?;
        }
        write!(f, " ({}, {})", self.protocol, self.family)
    }
}

/// In order of precedence, for when two Services claim one address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum FrontendKind {
    ClusterIp,
    LoadBalancerIp,
    ExternalIp,
    NodePort,
}

impl fmt::Display for FrontendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ClusterIp => "cluster IP",
            Self::LoadBalancerIp => "load-balancer IP",
            Self::ExternalIp => "external IP",
            Self::NodePort => "node port",
        })
    }
}

/// An address at which clients reach a Service port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Frontend {
    pub kind: FrontendKind,
    /// A node port has its family's unspecified address.
    pub address: SocketAddr,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TrafficPolicy {
    #[default]
    Cluster,
    Local,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    #[default]
    RoundRobin,
    LeastConnections,
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// On this node.
    pub local: bool,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    /// Takes new connections under the Cluster traffic policy.
    pub in_cluster_set: bool,
    /// Takes new connections under the Local traffic policy.
    pub in_local_set: bool,
}

impl Endpoint {
    pub fn in_set(&self, policy: TrafficPolicy) -> bool {
        match policy {
            TrafficPolicy::Cluster => self.in_cluster_set,
            TrafficPolicy::Local => self.in_local_set,
        }
    }
}

/// What a Service asks of all its ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policies {
    pub internal: TrafficPolicy,
    pub external: TrafficPolicy,
    /// The timeout of ClientIP affinity, if that is on.
    pub affinity: Option<Duration>,
    pub algorithm: Algorithm,
    /// How long a connection may outlive its endpoint.
    pub drain_timeout: Option<Duration>,
}

/// One row of the routing table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub key: PortKey,
    pub port: u16,
    /// Only those that no other Service has a better claim to.
    pub frontends: Vec<Frontend>,
    /// Addresses at which another Service has claimed the number of this node port. An exact match wins.
    pub node_port_taken_on: Vec<IpAddr>,
    /// Who may use the load-balancer IPs. `None` admits everyone.
    pub source_ranges: Option<Arc<[IpNet]>>,
    pub policies: Policies,
    /// Sorted by address, unusable ones included.
    pub endpoints: Vec<Endpoint>,
}

impl ServicePort {
    /// Whether it has clients from outside under `externalTrafficPolicy: Local`, whose addresses backends should see.
    pub fn shows_outsiders(&self) -> bool {
        self.policies.external == TrafficPolicy::Local
            && self.frontends.iter().any(|frontend| frontend.kind != FrontendKind::ClusterIp)
    }

    /// The `port` label of its metrics.
    pub fn label(&self) -> Arc<str> {
        if self.key.name.is_empty() { self.port.to_string().into() } else { self.key.name.clone() }
    }

    pub fn has_endpoints(&self, policy: TrafficPolicy) -> bool {
        self.endpoints.iter().any(|endpoint| endpoint.in_set(policy))
    }
}

/// What a Service's `healthCheckNodePort` reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub node_port: u16,
    /// Those in which the Service has ports.
    pub families: Vec<Family>,
    pub local_endpoints: usize,
}

/// A way to make the kernel hand a Service's traffic to us.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InterceptMode {
    Nftables,
    Iptables,
    Direct,
}

impl InterceptMode {
    /// Best first.
    pub const ALL: [Self; 3] = [Self::Nftables, Self::Iptables, Self::Direct];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nftables => "nftables",
            Self::Iptables => "iptables",
            Self::Direct => "direct",
        }
    }
}

impl fmt::Display for InterceptMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
