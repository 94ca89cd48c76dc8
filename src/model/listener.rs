//! Listeners: what each is for, whom it lets in, and which traffic the kernel hands to it.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Family, PortKey, Protocol, TrafficPolicy, any_contains};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Role {
    /// The cluster IP, and every other frontend that is served by the same rules.
    Main,
    /// The other frontends, when the internal traffic policy is Local.
    External,
    /// Clients from outside, when the external traffic policy is Local.
    Outside,
    /// Load-balancer IPs that have source ranges.
    Restricted,
    /// Both of the above.
    RestrictedOutside,
    /// The `direct` way: bound to this frontend itself.
    Bound(SocketAddr),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ListenerId {
    pub port: PortKey,
    pub role: Role,
}

/// What a client meets at connect. The socket enforces it, so it holds in every way to intercept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AcceptPolicy {
    Open,
    /// Other sources are dropped without an answer.
    Only(Arc<[IpNet]>),
    Refuse,
}

impl AcceptPolicy {
    pub fn admits(&self, client: IpAddr) -> bool {
        match self {
            Self::Only(sources) => any_contains(sources, client),
            Self::Open | Self::Refuse => true,
        }
    }
}

/// Which endpoints serve a listener's clients.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EndpointScope {
    Set(TrafficPolicy),
    /// The Local set, which is promised the client's own address.
    Outside,
    /// The Cluster set for these sources and the Local set for others, where no rule can tell them apart.
    BySource(Arc<[IpNet]>),
}

impl EndpointScope {
    pub fn policy(&self, client: IpAddr) -> TrafficPolicy {
        match self {
            Self::Set(policy) => *policy,
            Self::BySource(inside) if any_contains(inside, client) => TrafficPolicy::Cluster,
            Self::Outside | Self::BySource(_) => TrafficPolicy::Local,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Admission {
    pub accept_policy: AcceptPolicy,
    pub scope: EndpointScope,
}

/// Traffic that the kernel hands to one listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RedirectMatch {
    pub protocol: Protocol,
    /// A node port has its family's unspecified address.
    pub address: SocketAddr,
    /// Applies only to clients that are neither pods nor this node, ahead of the same capture without the flag.
    pub outside: bool,
}

impl RedirectMatch {
    pub fn family(&self) -> Family {
        Family::of(self.address.ip())
    }

    pub fn is_node_port(&self) -> bool {
        self.address.ip().is_unspecified()
    }
}
