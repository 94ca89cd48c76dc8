//! What goes over the control socket. The reports are also what `--output json` prints, so their fields and values
//! are released names.

mod assessment;
mod dial;
mod on_site;
mod path;
mod question;
mod traffic;

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use assessment::{AddressLoss, Assessment, Grounds, Ruling, Verdict};
pub use dial::Dial;
pub use on_site::{Cure, ServiceDials, Unchecked};
pub use path::{FallbackReport, Path, PathReason, Via};
pub use question::{Client, InvalidClient, InvalidTarget, Target};
pub use traffic::*;

use crate::model::{
    Algorithm, Family, FrontendKind, InterceptMode, ObjectName, PolicyMode, Protocol, TrafficPolicy, usual,
};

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
    /// No fault was found.
    pub works: bool,
    /// Besides, every address that was dialled has led to an endpoint.
    #[serde(default)]
    pub proven: bool,
    /// The answer is from the saved state, as the API server's lists have not come.
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub stale: bool,
    pub node: String,
    /// There is none if no proxy runs on the node.
    #[serde(rename = "way", skip_serializing_if = "Option::is_none")]
    pub mode: Option<InterceptMode>,
    /// This tells the command whether its own dials would meet the proxy's rules. It is not printed.
    #[serde(default, rename = "networkNamespace", skip_serializing_if = "Option::is_none")]
    pub network_namespace: Option<u64>,
    /// A release that does not know NetworkPolicy sends none, and behaves as `off`.
    #[serde(default, rename = "networkPolicy")]
    pub policy_mode: PolicyMode,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from: Option<Client>,
    /// The addresses of a Pod that the proxy does not watch, and has looked up for the command's dials. They are not printed.
    #[serde(default, rename = "fromAddresses", skip_serializing_if = "Vec::is_empty")]
    pub from_addresses: Vec<IpAddr>,
    pub ports: Vec<PortReport>,
    /// The findings that are not about one port.
    pub findings: Vec<Finding>,
    #[serde(default, rename = "notChecked", skip_deserializing)]
    pub not_checked: Vec<Unchecked>,
    /// Whether kube-splice would cure what was found. This is there only if no proxy runs on the node.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub cure: Option<Cure>,
}

impl Explanation {
    pub fn has_fault(&self) -> bool {
        self.ports.iter().flat_map(|port| &port.findings).chain(&self.findings).any(|one| one.level == Level::Fault)
    }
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
    #[serde(default, rename = "externalTrafficPolicy")]
    pub external_policy: TrafficPolicy,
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

    /// The endpoints that take a frontend's new connections.
    pub fn used_by(&self, frontend: &FrontendReport) -> impl Iterator<Item = &EndpointReport> + use<'_> {
        let policy = frontend.policy;
        self.endpoints.iter().filter(move |endpoint| endpoint.used_for.contains(&policy))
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
    /// What a client dials. For a node port that is one of the node's addresses.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reached_at: Option<SocketAddr>,
    /// The command adds this and the next, as only it can dial from a pod.
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub dials: Vec<ServiceDials>,
    /// The names of the likely causes of failures on kube-proxy's path.
    #[serde(skip_deserializing, skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<&'static str>,
}

impl FrontendReport {
    /// Whether it takes the client that was asked about, or else the node.
    pub fn is_for(&self, client: Option<IpAddr>) -> bool {
        client.is_some() || self.clients != Clients::Outside
    }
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    pub local: bool,
    /// Its EndpointSlice names no node for it.
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub external: bool,
    /// The traffic policies of the port's frontends under which it takes new connections.
    pub used_for: Vec<TrafficPolicy>,
    /// Why it takes no new connections under the other policies.
    pub unused_because: Option<String>,
    /// The endpoint is ready, or terminating and still able to take connections.
    pub serving: bool,
    pub terminating: bool,
    #[serde(rename = "setAside")]
    pub ejected: bool,
    /// The proxy's connections and flows to it so far, and its failed dials.
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub connections: u64,
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub errors: u64,
    /// The dial from the node.
    pub dial: Dial,
    /// The dial straight from the client's pod, where the traffic is kube-proxy's.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    pub client_dial: Option<Dial>,
    /// The dial failed, but it had the node's address, which the clients in question don't come from.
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
