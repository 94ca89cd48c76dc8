//! What goes over the control socket. The reports are also what `--output json` prints, so their fields and values
//! are released names.

mod assessment;
mod path;
mod traffic;

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use assessment::{AddressLoss, Assessment, Grounds, Ruling, Verdict};
pub use path::{FallbackReport, Path, PathReason, Via};
pub use traffic::*;

use crate::model::{
    Algorithm, Family, FrontendKind, InterceptMode, ObjectName, PolicyMode, Protocol, TrafficPolicy, usual,
};

/// What `explain` is asked about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Target {
    Address(SocketAddr),
    Service(ObjectName),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write an address as 10.96.0.10:53 or [fd00::a]:53, or a Service as kube-system/kube-dns")]
pub struct InvalidTarget;

impl FromStr for Target {
    type Err = InvalidTarget;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self::Address((address.ip().to_canonical(), address.port()).into()));
        }
        parse_name(text).map(Self::Service).ok_or(InvalidTarget)
    }
}

fn parse_name(text: &str) -> Option<ObjectName> {
    match text.split('/').collect::<Vec<_>>()[..] {
        [namespace, name] if !namespace.is_empty() && !name.is_empty() && !text.contains(':') => {
            Some(ObjectName::new(namespace, name))
        }
        _ => None,
    }
}

/// Whose connections `explain --from` is asked about.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Client {
    Address(IpAddr),
    Pod(ObjectName),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a Pod as shop/web-0, or an address without a port as 10.244.1.5 or fd00::5")]
pub struct InvalidClient;

impl FromStr for Client {
    type Err = InvalidClient;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(ip) = text.parse::<IpAddr>() {
            return Ok(Self::Address(ip.to_canonical()));
        }
        // A CIDR has the form of a name, but no namespace has a dot.
        parse_name(text).filter(|name| !name.namespace.contains('.')).map(Self::Pod).ok_or(InvalidClient)
    }
}

impl fmt::Display for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(ip) => ip.fmt(f),
            Self::Pod(name) => write!(f, "Pod {name}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Level {
    Ok,
    Skipped,
    Warning,
    Fault,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub level: Level,
    pub message: String,
    pub remedy: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub works: bool,
    /// The answer is from the saved state, as the API server's lists have not come.
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub stale: bool,
    pub node: String,
    #[serde(rename = "way")]
    pub mode: InterceptMode,
    /// A release that does not know NetworkPolicy sends none, and behaves as `off`.
    #[serde(default, rename = "networkPolicy")]
    pub policy_mode: PolicyMode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Client>,
    pub ports: Vec<PortReport>,
    /// The findings that are not about one port.
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortReport {
    pub service: ObjectName,
    pub name: String,
    pub port: u16,
    pub protocol: Protocol,
    pub family: Family,
    pub algorithm: Algorithm,
    pub affinity_seconds: Option<u64>,
    /// The address of the client that was asked about. Only the frontends that take it are listed then.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub client: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub path: Option<Path>,
    pub frontends: Vec<FrontendReport>,
    pub endpoints: Vec<EndpointReport>,
    pub findings: Vec<Finding>,
}

impl PortReport {
    /// Whether kube-proxy has the client that was asked about, or else the clients without a fallback of their own.
    pub fn is_in_kernel(&self) -> bool {
        self.path.as_ref().is_some_and(|path| path.via == Via::Kernel)
    }

    /// Whether any of the traffic in question comes to the proxy.
    pub fn leads_to_proxy(&self) -> bool {
        self.path.as_ref().is_none_or(Path::leads_to_proxy)
    }

    /// The mode by which endpoints are chosen under a proxy in `mode`. kube-proxy heeds no policy.
    pub fn balancing_mode(&self, mode: PolicyMode) -> PolicyMode {
        if self.is_in_kernel() { PolicyMode::Off } else { mode }
    }
}

/// A frontend that treats clients from outside differently has two of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct FrontendReport {
    pub kind: FrontendKind,
    pub address: SocketAddr,
    pub clients: Clients,
    pub source_ranges: Option<Vec<IpNet>>,
    pub policy: TrafficPolicy,
    pub listener: Option<SocketAddr>,
    pub rule: Rule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Clients {
    All,
    /// The clients are pods, and the node itself.
    Inside,
    Outside,
}

/// Whether the kernel has the rule or route that leads a frontend's traffic to its listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Rule {
    Present,
    Missing,
    NotNeeded,
    Unknown,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointReport {
    pub address: SocketAddr,
    pub local: bool,
    /// The traffic policies of the port's frontends under which it takes new connections.
    pub used_for: Vec<TrafficPolicy>,
    /// Why it takes no new connections under the other policies.
    pub unused_because: Option<String>,
    /// The endpoint is ready, or terminating and still able to take connections.
    pub serving: bool,
    pub terminating: bool,
    #[serde(rename = "setAside")]
    pub ejected: bool,
    pub dial: Dial,
    /// The dial failed, but a policy shuts out the node's address, which clients don't come from.
    #[serde(default, rename = "dialInconclusive", skip_serializing_if = "std::ops::Not::not")]
    pub dial_is_inconclusive: bool,
    /// The NetworkPolicies that isolate the endpoint's Pod for ingress.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub isolated_by: Vec<ObjectName>,
    /// This is there if a client was asked about, and the proxy has policies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub network_policy: Option<Assessment>,
}

impl EndpointReport {
    pub fn verdict(&self) -> Verdict {
        self.network_policy.as_ref().map_or(Verdict::Allowed, |assessment| assessment.verdict)
    }

    /// Whether a proxy in this mode may send the client here.
    pub fn takes_client(&self, mode: PolicyMode) -> bool {
        !self.used_for.is_empty() && (mode != PolicyMode::Enforce || self.verdict() == Verdict::Allowed)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "result", rename_all = "camelCase")]
pub enum Dial {
    Answered {
        micros: u64,
    },
    /// A UDP endpoint said nothing, which a server that is well may do too.
    Silent,
    Refused,
    NoRoute,
    Timeout,
    Loop,
    Failed {
        error: String,
    },
    /// The time for all dials ran out first.
    NotTried,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkup {
    pub healthy: bool,
    /// The mode that the checks are for. A release that does not know NetworkPolicy sends none, and behaves as `off`.
    #[serde(default, rename = "networkPolicy")]
    pub policy_mode: PolicyMode,
    pub checks: Vec<Check>,
}

#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Check {
    pub topic: String,
    #[serde(flatten)]
    pub finding: Finding,
}

impl Checkup {
    pub fn new(checks: Vec<Check>, policy_mode: PolicyMode) -> Self {
        Self { healthy: checks.iter().all(|check| check.finding.level != Level::Fault), policy_mode, checks }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients() {
        assert_eq!("::ffff:10.244.1.5".parse(), Ok(Client::Address([10, 244, 1, 5].into())));
        assert_eq!("shop/web.0".parse(), Ok(Client::Pod(ObjectName::new("shop", "web.0"))));
        for bad in ["", "web", "10.244.1.5:80", "10.244.1.0/24", "fd00::/64", "/web", "a/b/c"] {
            assert_eq!(bad.parse::<Client>(), Err(InvalidClient), "{bad}");
        }
    }

    #[test]
    fn targets() {
        let address = |text: &str| Ok(Target::Address(text.parse().unwrap()));
        assert_eq!("[fd00::a]:53".parse(), address("[fd00::a]:53"));
        assert_eq!("[::ffff:10.96.0.1]:443".parse(), address("10.96.0.1:443"));
        assert_eq!("shop/web".parse(), Ok(Target::Service(ObjectName::new("shop", "web"))));
        for bad in ["", "web", "10.96.0.1", "10.96.0.1:65536", "10.96.0.1:53/udp", "/web", "shop/", "a/b/c"] {
            assert!(bad.parse::<Target>().is_err(), "{bad}");
        }
    }
}
