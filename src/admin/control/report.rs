//! What goes over the control socket. The reports are also what `--output json` prints, so their fields and values
//! are released names.

use std::net::SocketAddr;
use std::ops::AddAssign;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::model::{Algorithm, Family, FrontendKind, InterceptMode, ObjectName, Protocol, TrafficPolicy};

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
        match text.split('/').collect::<Vec<_>>()[..] {
            [namespace, name] if !namespace.is_empty() && !name.is_empty() && !text.contains(':') => {
                Ok(Self::Service(ObjectName::new(namespace, name)))
            }
            _ => Err(InvalidTarget),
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
    pub node: String,
    #[serde(rename = "way")]
    pub mode: InterceptMode,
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
    pub frontends: Vec<FrontendReport>,
    pub endpoints: Vec<EndpointReport>,
    pub findings: Vec<Finding>,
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
    pub checks: Vec<Check>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub topic: String,
    #[serde(flatten)]
    pub finding: Finding,
}

impl Checkup {
    pub fn new(checks: Vec<Check>) -> Self {
        Self { healthy: checks.iter().all(|check| check.finding.level != Level::Fault), checks }
    }
}

/// The Services whose endpoints a traffic report lists.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Detail {
    All,
    Only(Vec<ObjectName>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Traffic {
    pub node: String,
    pub services: Vec<ServiceTraffic>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceTraffic {
    pub service: ObjectName,
    pub ready_endpoints: usize,
    #[serde(flatten)]
    pub counts: Counts,
    pub endpoints: Vec<EndpointTraffic>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EndpointTraffic {
    pub address: SocketAddr,
    pub protocol: Protocol,
    pub state: EndpointState,
    #[serde(flatten)]
    pub counts: Counts,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EndpointState {
    Ready,
    #[serde(rename = "not ready")]
    NotReady,
    Terminating,
    /// The endpoint has left the Service, and still has connections.
    Removed,
    #[serde(rename = "set aside")]
    Ejected,
    /// A proxy of a later release has sent this.
    #[serde(untagged)]
    Other(String),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub active: u64,
    pub connections: u64,
    pub bytes: u64,
    pub errors: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.active += other.active;
        self.connections += other.connections;
        self.bytes += other.bytes;
        self.errors += other.errors;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn endpoint_states_keep_their_released_names() {
        use EndpointState::{Ejected, NotReady, Other, Ready, Removed, Terminating};
        let states = [Ready, NotReady, Terminating, Removed, Ejected, Other("new".into())];
        let json = r#"["ready","not ready","terminating","removed","set aside","new"]"#;
        assert_eq!(serde_json::to_string(&states).unwrap(), json);
        assert_eq!(serde_json::from_str::<Vec<EndpointState>>(json).unwrap(), states);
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
