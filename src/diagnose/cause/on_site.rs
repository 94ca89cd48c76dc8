//! What the command `explain` finds by its own dials, and by reading the node.

use std::net::{IpAddr, SocketAddr};

use crate::admin::control::report::{Dial, Level};
use crate::intercept::Evidence;
use crate::intercept::audit::Block;
use crate::model::{FallbackCause, Family, ObjectName};

#[derive(Debug, PartialEq, Eq)]
pub enum SiteCause {
    Kernel(KernelFailure),
    /// Connections to these endpoints fail, which these policies are enough to explain.
    Denied {
        endpoints: Vec<SocketAddr>,
        policies: Vec<ObjectName>,
    },
    /// kube-proxy drops the pod as it does outsiders, for whom this node has no endpoint.
    TakenForOutsider(SocketAddr),
    /// The client's own routes have none for this address of the Service.
    NoRoute(SocketAddr),
    /// A dial of this address did not get through the proxy.
    NotRelayed {
        address: SocketAddr,
        dial: Dial,
    },
    /// These endpoints answer small packets, and none of the size of a full TCP segment.
    BlackHole {
        endpoints: Vec<SocketAddr>,
        bytes: usize,
        lost: LostPackets,
    },
    /// These endpoints of port 53 ignore a DNS query.
    SilentNameServers(Vec<SocketAddr>),
    /// kube-proxy has rules here, and is not seen to run.
    KubeProxyGone,
    /// The Service is annotated so that we would leave it to kube-proxy.
    NeverServed,
    /// No Node has this name, and no single one has an address of this machine.
    UnknownNode(String),
    /// The Node has none of the addresses that the command sees.
    NotOnNode(String),
}

impl SiteCause {
    /// Adds it to a list, or its endpoints to an earlier cause that is the same but for those.
    pub fn add_to(mut self, causes: &mut Vec<(Level, Self)>, level: Level) {
        let Some((known_level, known)) = causes.iter_mut().find(|(_, known)| known.is_like(&self)) else {
            return causes.push((level, self));
        };
        *known_level = level.max(*known_level);
        if let (Some(known), Some(more)) = (known.endpoints(), self.endpoints()) {
            more.retain(|endpoint| !known.contains(endpoint));
            known.append(more);
        }
    }

    fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Kernel(one), Self::Kernel(other)) => one.is_like(other),
            (Self::Denied { policies, .. }, Self::Denied { policies: others, .. }) => policies == others,
            (Self::BlackHole { lost, .. }, Self::BlackHole { lost: other, .. }) => lost == other,
            _ => self == other,
        }
    }

    pub fn endpoints(&mut self) -> Option<&mut Vec<SocketAddr>> {
        match self {
            Self::Kernel(KernelFailure { endpoints, .. })
            | Self::Denied { endpoints, .. }
            | Self::BlackHole { endpoints, .. } => Some(endpoints),
            _ => None,
        }
    }
}

/// Which of the full-size packets get no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LostPackets {
    Tcp,
    /// TCP could not be tried.
    Pings,
    /// TCP's reach the endpoint. So either the way back loses them, or a firewall drops large pings.
    OnlyPings,
}

/// A failure on kube-proxy's path.
#[derive(Debug, PartialEq, Eq)]
pub struct KernelFailure {
    pub sufferers: Sufferers,
    pub cause: FallbackCause,
    /// This is empty if the failure does not depend on the endpoint.
    pub endpoints: Vec<SocketAddr>,
    pub detail: Option<Detail>,
}

impl KernelFailure {
    /// Whether the two are one finding, with different endpoints. The command that gets past a chain may name one.
    fn is_like(&self, other: &Self) -> bool {
        let has_same_detail = match (&self.detail, &other.detail) {
            (Some(Detail::Chain(one)), Some(Detail::Chain(other))) => one.chain == other.chain,
            (one, other) => one == other,
        };
        self.sufferers == other.sufferers && self.cause == other.cause && has_same_detail
    }
}

/// Whose connections fail. Only those of the first were seen to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sufferers {
    Dials,
    /// The client's, whenever kube-proxy chooses an endpoint that it chose for none of the dials.
    Client,
    Pods,
    Outsiders,
    OtherNodes,
}

/// What narrows a cause down to one thing on the node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Detail {
    Chain(Block),
    ForwardingOff(Family),
    BridgePort(String),
    /// The endpoint saw this source address.
    Source(IpAddr),
    /// The route to the endpoint leaves by this interface, which is of this kind.
    Interface {
        name: String,
        kind: String,
    },
    NoRouteToEndpoint,
    /// The node has this tunnel, and only its default route to the endpoint.
    TunnelUnused {
        name: String,
        is_up: bool,
    },
    OnlyDefaultRoute,
    /// The next hop towards the endpoint answers.
    NextHopAnswers,
    KubeProxy {
        has_rules: bool,
        running: Option<Evidence>,
    },
}
