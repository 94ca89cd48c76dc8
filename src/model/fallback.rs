//! Fallbacks: traffic that we have taken from kube-proxy, because it got no answer through the kernel.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::ip::Family;
use super::protocol::Protocol;

/// Whose traffic to a Service port is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Clients {
    All,
    One(IpAddr),
}

/// The likely reason why a connection through kube-proxy's rules failed. Events and `explain` give the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FallbackCause {
    Hairpin,
    BridgeNetfilter,
    Masquerade,
    Forward,
    DeadEndpoint,
    NoRule,
    Firewall,
    Overlay,
    TargetPort,
    Unknown,
}

impl FallbackCause {
    pub const ALL: [Self; 10] = [
        Self::Hairpin,
        Self::BridgeNetfilter,
        Self::Masquerade,
        Self::Forward,
        Self::DeadEndpoint,
        Self::NoRule,
        Self::Firewall,
        Self::Overlay,
        Self::TargetPort,
        Self::Unknown,
    ];

    /// The cause's name in JSON, and in the kernel's sets, from which a later release reads it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hairpin => "hairpin",
            Self::BridgeNetfilter => "br_netfilter",
            Self::Masquerade => "masquerade",
            Self::Forward => "forward",
            Self::DeadEndpoint => "dead_endpoint",
            Self::NoRule => "no_rule",
            Self::Firewall => "firewall",
            Self::Overlay => "overlay",
            Self::TargetPort => "target_port",
            Self::Unknown => "unknown",
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|cause| cause.name() == name)
    }

    /// Completes the words "the likely cause is".
    pub fn description(self) -> &'static str {
        match self {
            Self::Hairpin => "hairpin: the kernel sent the pod's connection to the pod itself, and its link drops that",
            Self::BridgeNetfilter => {
                "br_netfilter: the endpoint replies straight across the bridge, where nothing translates the reply back"
            }
            Self::Masquerade => {
                "masquerade: the connection left the node with a source address that is not answered from there"
            }
            Self::Forward => "FORWARD: a filter of this node drops or rejects the packets, or it has no route for them",
            Self::DeadEndpoint => "a dead endpoint: it is listed as ready, and does not answer",
            Self::NoRule => {
                "a missing rule: kube-proxy did not send the connection to any of the Service's present endpoints"
            }
            Self::Firewall => "a host firewall: a filter of this node drops or rejects the packets",
            Self::Overlay => "a dead overlay or route: nothing gets from this node to the endpoint's node",
            Self::TargetPort => "a wrong targetPort: the endpoint refuses that port",
            Self::Unknown => "not known: no rule or setting of this node is seen to stop the packets",
        }
    }

    pub fn remedy(self) -> &'static str {
        match self {
            Self::Hairpin => "turn hairpin mode on for the bridge's ports (hairpinMode in the network plugin's config)",
            Self::BridgeNetfilter => {
                "load br_netfilter, and set net.bridge.bridge-nf-call-iptables and bridge-nf-call-ip6tables to 1"
            }
            Self::Masquerade => {
                "give kube-proxy the pods' range as clusterCIDR, or set its masqueradeAll; for a pod's connection that \
                 leaves the pod network, it is the network plugin that must masquerade"
            }
            Self::Forward => "let the pods' range pass the node's FORWARD chains, and check that ip_forward is 1",
            Self::DeadEndpoint => {
                "check that the pod runs, its readiness probe, and that its node's firewall forwards to it"
            }
            Self::NoRule => "check that kube-proxy runs on this node, and read its log",
            Self::Firewall => "let the Service's and the pods' addresses pass the node's firewall",
            Self::Overlay => {
                "check that the other node is up, that the network plugin runs on both, and that firewalls between them \
                 pass its tunnel (UDP 8472 or 4789 for VXLAN, 6081 for Geneve, IP protocol 4 for IPIP)"
            }
            Self::TargetPort => "check that targetPort is the port that the pod listens on, and not on 127.0.0.1 alone",
            Self::Unknown => "look for packet loss, an overloaded endpoint, or a firewall between the nodes",
        }
    }
}

/// Some traffic of one Service port that comes to us at present.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fallback {
    pub clients: Clients,
    /// There is none until we have served the client, which shows that taking it is a cure.
    pub cause: Option<FallbackCause>,
    /// How long it is until the kernel is tried again.
    pub remaining: Duration,
}

/// A frontend as the kernel's sets hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct FrontendKey {
    pub protocol: Protocol,
    /// A node port has its family's unspecified address.
    pub address: SocketAddr,
}

impl FrontendKey {
    pub fn family(self) -> Family {
        Family::of(self.address.ip())
    }

    pub fn is_node_port(self) -> bool {
        self.address.ip().is_unspecified()
    }

    /// The frontends that a client may mean by this address, in the order in which the rules try them.
    pub fn candidates(protocol: Protocol, dialled: SocketAddr) -> [Self; 2] {
        let node_port = SocketAddr::new(Family::of(dialled.ip()).unspecified(), dialled.port());
        [dialled, node_port].map(|address| Self { protocol, address })
    }
}

/// The new connections of some clients to one frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Traffic {
    pub frontend: FrontendKey,
    pub clients: Clients,
}

/// The terms on which traffic is taken. The kernel stores them, so they outlast the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hold {
    pub length: Duration,
    pub until: Instant,
    /// As in [`Fallback`].
    pub cause: Option<FallbackCause>,
}

/// The changes that the kernel's sets have to follow.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct FallbackChanges {
    /// Whether each of these frontends is now watched.
    pub watched: BTreeMap<FrontendKey, bool>,
    /// Traffic without a hold is given back.
    pub taken: BTreeMap<Traffic, Option<Hold>>,
}

impl FallbackChanges {
    pub fn is_empty(&self) -> bool {
        self.watched.is_empty() && self.taken.is_empty()
    }
}

/// How far the first packet of an unanswered connection got, according to conntrack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelPath {
    /// It never left the node, so its endpoint is not known.
    Dropped,
    /// It left with the Service's address as its destination.
    Untranslated,
    Sent {
        endpoint: SocketAddr,
        is_masqueraded: bool,
    },
    /// The endpoint's answer came to the node, and got no further.
    AnswerDropped {
        endpoint: SocketAddr,
    },
}

impl KernelPath {
    pub fn endpoint(self) -> Option<SocketAddr> {
        match self {
            Self::Sent { endpoint, .. } | Self::AnswerDropped { endpoint } => Some(endpoint),
            Self::Dropped | Self::Untranslated => None,
        }
    }
}

/// What our own relay has done for traffic that was just taken. Each state follows those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum RelayProgress {
    #[default]
    NoClientYet,
    Dialled,
    /// An endpoint has accepted a connection, or answered a datagram.
    Served,
}
