//! What an operator should fix in an object.

use std::fmt;
use std::net::IpAddr;

use super::entry::Invalid;
use crate::model::{Family, Frontend, FrontendKind, ObjectName, Protocol};

pub const BALANCE_ANNOTATION: &str = "kube-splice/balance";
pub const DRAIN_TIMEOUT_ANNOTATION: &str = "kube-splice/drain-timeout";
pub const PROXY_PROTOCOL_ANNOTATION: &str = "kube-splice/proxy-protocol";
pub const SERVE_ANNOTATION: &str = "kube-splice/serve";
pub const ANNOTATIONS: [&str; 4] =
    [BALANCE_ANNOTATION, DRAIN_TIMEOUT_ANNOTATION, PROXY_PROTOCOL_ANNOTATION, SERVE_ANNOTATION];

/// The kinds of object that a proxy reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ObjectKind {
    Service,
    EndpointSlice,
    Node,
    Pod,
    Namespace,
    NetworkPolicy,
}

impl ObjectKind {
    pub const FOR_SERVICES: [Self; 3] = [Self::Service, Self::EndpointSlice, Self::Node];
    pub const FOR_POLICIES: [Self; 3] = [Self::Pod, Self::Namespace, Self::NetworkPolicy];

    /// The value of the field `kind`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::EndpointSlice => "EndpointSlice",
            Self::Node => "Node",
            Self::Pod => "Pod",
            Self::Namespace => "Namespace",
            Self::NetworkPolicy => "NetworkPolicy",
        }
    }
}

impl fmt::Display for ObjectKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Something of an object that is not served, and why. Text from the object is escaped when it is shown.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, thiserror::Error)]
pub enum Notice {
    /// The whole object is skipped. With any other notice, the rest of the object is served.
    #[error("{0}")]
    Invalid(Box<Invalid>),
    #[error("{kind} {text:?} is skipped: it is not the address of a host")]
    UnusableIp { kind: FrontendKind, text: String },
    #[error(
        "{kind} {ip} is skipped: the Service has no {} cluster IP; add that family to spec.ipFamilies",
        Family::of(*ip)
    )]
    NoClusterIpInFamily { kind: FrontendKind, ip: IpAddr },
    #[error("port {port} is skipped: {cause}")]
    UnusablePort { port: i64, cause: PortProblem },
    #[error("source range {0:?} admits nobody: it is not a CIDR such as 192.0.2.0/24")]
    UnusableSourceRange(String),
    #[error("annotation {BALANCE_ANNOTATION}: {0:?} is ignored: use round-robin, least-connections or random")]
    UnknownAlgorithm(String),
    #[error(
        "annotation {DRAIN_TIMEOUT_ANNOTATION}: {0:?} is ignored: write a duration from 0 to 292 years with its unit, \
         such as 250ms, 30s or 1h30m"
    )]
    UnusableDrainTimeout(String),
    #[error("annotation {SERVE_ANNOTATION}: {0:?} counts as never beside kube-proxy: use on-failure, always or never")]
    UnknownServe(String),
    #[error("annotation {PROXY_PROTOCOL_ANNOTATION}: {0:?} is ignored, so backends get no header: use v1 or v2")]
    UnknownProxyProtocol(String),
    #[error("annotation {PROXY_PROTOCOL_ANNOTATION} has no effect, as only TCP ports send the header: remove it")]
    ProxyProtocolWithoutTcp,
    #[error(
        "annotation {PROXY_PROTOCOL_ANNOTATION} has no effect, as {SERVE_ANNOTATION} leaves the Service to \
         kube-proxy, which sends no header: set {SERVE_ANNOTATION} to always, or remove one of the two"
    )]
    ProxyProtocolNeverServed,
    #[error(
        "annotation {SERVE_ANNOTATION}: on-failure counts as always for TCP ports, as the clients left to kube-proxy \
         would lack the header of {PROXY_PROTOCOL_ANNOTATION}: set it to always, or remove it"
    )]
    ProxyProtocolOnFailure,
    #[error("annotation {key:?} is unknown and ignored: correct or remove it; the nearest known one is {nearest}")]
    UnknownAnnotation { key: String, nearest: &'static str },
    #[error("label {key:?} has no effect: write it under metadata.annotations, as {meant}")]
    AnnotationAsLabel { key: String, meant: &'static str },
    #[error("{0} more of its annotations and labels look like ours, and are ignored: correct or remove them")]
    MoreStrayKeys(usize),
    #[error("endpoint {address:?} is skipped: it is not the {family} address of a host")]
    UnusableEndpoint { address: String, family: Family },
    #[error(
        "{} {}/{protocol} is not served: another Service port has a better claim to it; \
         `kube-splice explain` on the address names it",
        frontend.kind,
        dialled(frontend)
    )]
    ClaimedByAnother { frontend: Frontend, protocol: Protocol },
    #[error(
        "only its first {used} endpoints are used, as ports times endpoints may be at most {limit}; \
         split its ports among several Services"
    )]
    TooManyEndpoints { used: usize, limit: usize },
}

impl Notice {
    pub(super) fn is_about_annotation(&self) -> bool {
        match self {
            Self::UnknownAlgorithm(_)
            | Self::UnusableDrainTimeout(_)
            | Self::UnknownServe(_)
            | Self::UnknownProxyProtocol(_)
            | Self::ProxyProtocolWithoutTcp
            | Self::ProxyProtocolNeverServed
            | Self::ProxyProtocolOnFailure
            | Self::UnknownAnnotation { .. }
            | Self::AnnotationAsLabel { .. }
            | Self::MoreStrayKeys(_) => true,
            Self::Invalid(_)
            | Self::UnusableIp { .. }
            | Self::NoClusterIpInFamily { .. }
            | Self::UnusablePort { .. }
            | Self::UnusableSourceRange(_)
            | Self::UnusableEndpoint { .. }
            | Self::ClaimedByAnother { .. }
            | Self::TooManyEndpoints { .. } => false,
        }
    }

    pub(super) fn holds_only_beside_kube_proxy(&self) -> bool {
        matches!(self, Self::ProxyProtocolNeverServed | Self::ProxyProtocolOnFailure)
    }
}

/// Shows what clients dial. A node port has no address of its own.
fn dialled(Frontend { kind, address }: &Frontend) -> String {
    if *kind == FrontendKind::NodePort { address.port().to_string() } else { address.to_string() }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, thiserror::Error)]
pub enum PortProblem {
    #[error("protocol {0:?} can't be proxied, only TCP and UDP")]
    Protocol(String),
    #[error("a port must be from 1 to 65535")]
    PortRange,
    #[error("its nodePort must be from 1 to 65535")]
    NodePortRange,
    #[error("another port has the name {0:?}; give each its own")]
    RepeatedName(String),
}

/// A notice with the object that it is about, as the log shows it.
#[derive(Debug)]
pub struct ObjectNotice {
    pub kind: ObjectKind,
    pub name: ObjectName,
    pub notice: Notice,
}

impl fmt::Display for ObjectNotice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, name, notice } = self;
        match notice {
            Notice::Invalid(invalid) => write!(f, "{kind} {name} is skipped: {invalid}"),
            _ => write!(f, "{kind} {name}: {notice}"),
        }
    }
}
