//! What the command `explain` finds by its own dials, and by reading the node.

use std::net::{IpAddr, SocketAddr};

use crate::admin::control::report::Dial;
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
    /// These endpoints answer a small ping, and none of the size of a full TCP segment.
    BlackHole {
        endpoints: Vec<IpAddr>,
        bytes: usize,
    },
    /// No Node has this name, and no single one has an address of this machine.
    UnknownNode(String),
    /// The Node has none of the addresses that the command sees.
    NotOnNode(String),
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
    pub fn is_like(&self, other: &Self) -> bool {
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
    KubeProxy {
        has_rules: bool,
        running: Option<Evidence>,
    },
}
