//! A Service port as the proxy serves it: its frontends, its policies and its endpoints.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::duty::Serve;
use super::ip::Family;
use super::names::PortKey;
use super::protocol::Protocol;

/// The kinds are in order of precedence, for when two Services claim one address.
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

/// The version of HAProxy's PROXY protocol, whose header tells a TCP backend who has connected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyProtocol {
    V1,
    V2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: SocketAddr,
    /// The Pod that `targetRef` names, as `NAMESPACE/NAME` if it is not in the Service's namespace. The API server does
    /// not check this text, so it is only shown to people, and nothing is decided by it.
    pub pod: Option<Arc<str>>,
    /// The endpoint is on this node.
    pub local: bool,
    /// The EndpointSlice names a node for it, so it is not outside the cluster.
    pub has_node: bool,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    /// The endpoint takes new connections under the Cluster traffic policy.
    pub in_cluster_set: bool,
    /// The endpoint takes new connections under the Local traffic policy.
    pub in_local_set: bool,
}

impl Endpoint {
    /// Whether it keeps the connections and flows that it has. With `publishNotReadyAddresses`, an endpoint is ready
    /// even if it is not serving.
    pub fn may_keep_connections(&self) -> bool {
        self.ready || self.serving
    }

    /// Whether it can get new connections at all. One that is terminating does only while none is ready.
    pub fn may_take_connections(&self) -> bool {
        self.ready || (self.serving && self.terminating)
    }

    pub fn in_set(&self, policy: TrafficPolicy) -> bool {
        match policy {
            TrafficPolicy::Cluster => self.in_cluster_set,
            TrafficPolicy::Local => self.in_local_set,
        }
    }
}

/// The settings of a Service. Each of its ports has them as [`Self::for_protocol`] gives them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Policies {
    /// The value of `internalTrafficPolicy`.
    pub internal: TrafficPolicy,
    /// The value of `externalTrafficPolicy`.
    pub external: TrafficPolicy,
    /// The timeout of ClientIP affinity, if that is on.
    pub affinity: Option<Duration>,
    pub algorithm: Algorithm,
    /// How long a connection may outlive its endpoint.
    pub drain_timeout: Option<Duration>,
    pub serve: Serve,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy_protocol: Option<ProxyProtocol>,
}

impl Policies {
    /// Only TCP has a PROXY header. kube-proxy sends none, so a port that has one takes all its clients from there:
    /// otherwise its backends would get the header from some clients and not from others.
    pub fn for_protocol(self, protocol: Protocol) -> Self {
        match protocol {
            Protocol::Udp => Self { proxy_protocol: None, ..self },
            Protocol::Tcp if self.proxy_protocol.is_some() && self.serve == Serve::OnFailure => {
                Self { serve: Serve::Always, ..self }
            }
            Protocol::Tcp => self,
        }
    }
}

/// One port of one Service in one family, with all that it takes to serve it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub key: PortKey,
    pub port: u16,
    /// The frontends of the port, without those to which another Service has a better claim.
    pub frontends: Vec<Frontend>,
    /// The addresses at which another Service has claimed the number of this node port. An exact match wins.
    pub node_port_taken_on: Vec<IpAddr>,
    /// The clients that may use the load-balancer IPs. `None` admits everyone.
    pub source_ranges: Option<Arc<[IpNet]>>,
    pub policies: Policies,
    /// All endpoints, including unusable ones, sorted by address.
    pub endpoints: Vec<Endpoint>,
}

impl ServicePort {
    /// The clients that may use a frontend of this kind. `loadBalancerSourceRanges` holds for load-balancer IPs alone.
    pub fn source_ranges_of(&self, kind: FrontendKind) -> Option<&Arc<[IpNet]>> {
        match kind {
            FrontendKind::LoadBalancerIp => self.source_ranges.as_ref(),
            FrontendKind::ClusterIp | FrontendKind::ExternalIp | FrontendKind::NodePort => None,
        }
    }

    /// Whether the port has external clients under `externalTrafficPolicy: Local`, whose addresses endpoints should
    /// see.
    pub fn shows_outsiders(&self) -> bool {
        self.policies.external == TrafficPolicy::Local
            && self.frontends.iter().any(|frontend| frontend.kind != FrontendKind::ClusterIp)
    }

    /// The `port` label of the port's metrics.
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
    /// The families in which the Service has ports.
    pub families: Vec<Family>,
    pub local_endpoints: usize,
}

#[cfg(test)]
impl Endpoint {
    /// A ready endpoint, which is on this node if it is `local`.
    pub fn ready_at(address: SocketAddr, local: bool) -> Self {
        Self {
            address,
            pod: None,
            local,
            has_node: true,
            ready: true,
            serving: true,
            terminating: false,
            in_cluster_set: true,
            in_local_set: local,
        }
    }
}

#[cfg(test)]
impl ServicePort {
    /// Port 80 with the default policies, and with no frontend or endpoint yet.
    pub fn bare(key: PortKey) -> Self {
        Self {
            key,
            port: 80,
            frontends: Vec::new(),
            node_port_taken_on: Vec::new(),
            source_ranges: None,
            policies: Policies::default(),
            endpoints: Vec::new(),
        }
    }
}
