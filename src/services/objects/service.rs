//! The Service object.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::annotations;
use super::fields::{Integer, nullable, parse_cidr, parse_ip, parse_port, parse_protocol, parse_time};
use super::metadata::Metadata;
use super::stray_keys;
use crate::model::{Family, FrontendKind, Policies, Protocol, TrafficPolicy, usual};
use crate::services::entry::{Entry, InvalidCause};
use crate::services::notice::{Notice, PortProblem};

const DEFAULT_AFFINITY_SECONDS: u64 = 10_800;
/// The API has this limit too.
const MAX_AFFINITY_SECONDS: u64 = 86_400;
/// The limit on a Service's addresses times its ports. One object can ask for hundreds of millions, and each is a rule
/// that all Services wait for. A media server with 10,000 ports on a dual-stack load balancer has 40,000.
const MAX_FRONTENDS: usize = 1 << 17;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Service {
    /// `kubectl describe` finds a Service's Events by it.
    pub uid: Box<str>,
    /// The creation time, in seconds since 1970. The older Service wins a contested address.
    pub created: i64,
    /// There is at most one cluster IP of each family, and other addresses only in families that have one.
    pub ips: Box<[(FrontendKind, IpAddr)]>,
    pub ports: Box<[PortSpec]>,
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub source_ranges: Box<[IpNet]>,
    /// A range could not be read, so a family without ranges must not be taken for open.
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub has_unreadable_range: bool,
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub policies: Policies,
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub health_check_node_port: Option<u16>,
    /// The parts of the object that were skipped, and why.
    #[serde(skip)]
    pub notices: Vec<Notice>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PortSpec {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: u16,
    #[serde(default, skip_serializing_if = "usual::is_default")]
    pub node_port: Option<u16>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct ServiceObject {
    #[serde(deserialize_with = "nullable")]
    pub metadata: Metadata,
    #[serde(deserialize_with = "nullable")]
    spec: Spec,
    #[serde(deserialize_with = "nullable")]
    status: Status,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    r#type: Option<String>,
    #[serde(rename = "clusterIP", deserialize_with = "nullable")]
    cluster_ip: String,
    #[serde(rename = "clusterIPs", deserialize_with = "nullable")]
    cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs", deserialize_with = "nullable")]
    external_ips: Vec<String>,
    #[serde(deserialize_with = "nullable")]
    ports: Vec<PortObject>,
    #[serde(deserialize_with = "nullable")]
    load_balancer_source_ranges: Vec<String>,
    session_affinity: Option<String>,
    #[serde(deserialize_with = "nullable")]
    session_affinity_config: AffinityConfig,
    internal_traffic_policy: Option<String>,
    external_traffic_policy: Option<String>,
    health_check_node_port: Option<Integer>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PortObject {
    #[serde(deserialize_with = "nullable")]
    name: String,
    #[serde(deserialize_with = "nullable")]
    protocol: String,
    #[serde(deserialize_with = "nullable")]
    port: Integer,
    #[serde(deserialize_with = "nullable")]
    node_port: Integer,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct AffinityConfig {
    #[serde(rename = "clientIP", deserialize_with = "nullable")]
    client_ip: ClientIpConfig,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClientIpConfig {
    timeout_seconds: Option<Integer>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    #[serde(deserialize_with = "nullable")]
    load_balancer: LoadBalancer,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct LoadBalancer {
    #[serde(deserialize_with = "nullable")]
    ingress: Vec<Ingress>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Ingress {
    #[serde(deserialize_with = "nullable")]
    ip: String,
    ip_mode: Option<String>,
}

impl ServiceObject {
    pub fn into_entry(self) -> Entry<Service> {
        let cluster_ip = self.spec.cluster_ips.first().unwrap_or(&self.spec.cluster_ip);
        if self.metadata.is_hidden() || cluster_ip == "None" || self.spec.r#type.as_deref() == Some("ExternalName") {
            return Entry::Absent;
        }
        self.check().map_or_else(Entry::invalid, Entry::Present)
    }

    fn check(&self) -> Result<Service, InvalidCause> {
        let mut notices = Vec::new();
        let source_ranges = self.source_ranges(&mut notices);
        let policies = Policies {
            internal: traffic_policy("internalTrafficPolicy", self.spec.internal_traffic_policy.as_deref())?,
            external: traffic_policy("externalTrafficPolicy", self.spec.external_traffic_policy.as_deref())?,
            affinity: self.affinity()?,
            algorithm: annotations::algorithm(&self.metadata, &mut notices),
            drain_timeout: annotations::drain_timeout(&self.metadata, &mut notices),
            serve: annotations::serve(&self.metadata, &mut notices),
            proxy_protocol: annotations::proxy_protocol(&self.metadata, &mut notices),
        };
        let health_check_node_port = match policies.external {
            TrafficPolicy::Local => self.spec.health_check_node_port.and_then(parse_port),
            TrafficPolicy::Cluster => None,
        };
        let ips = self.ips(&mut notices)?;
        let ports = self.ports(&mut notices);
        if ips.len().saturating_mul(ports.len()) > MAX_FRONTENDS {
            return Err(InvalidCause::TooManyFrontends {
                ports: ports.len(),
                addresses: ips.len(),
                limit: MAX_FRONTENDS,
            });
        }
        if policies.proxy_protocol.is_some() {
            let has_tcp = ports.iter().any(|port| port.protocol == Protocol::Tcp);
            notices.extend(annotations::proxy_protocol_conflict(&self.metadata, policies.serve, has_tcp));
        }
        notices.extend(stray_keys::notices(&self.metadata));
        Ok(Service {
            uid: self.metadata.uid.as_str().unwrap_or_default().into(),
            created: parse_time(self.metadata.creation_timestamp.as_deref()).map_or(0, |time| time.as_second()),
            ips,
            ports,
            has_unreadable_range: source_ranges.len() < self.spec.load_balancer_source_ranges.len(),
            source_ranges,
            health_check_node_port,
            policies,
            notices,
        })
    }

    fn ips(&self, notices: &mut Vec<Notice>) -> Result<Box<[(FrontendKind, IpAddr)]>, InvalidCause> {
        let cluster_ips = match self.spec.cluster_ips.as_slice() {
            [] => std::slice::from_ref(&self.spec.cluster_ip),
            ips => ips,
        };
        let mut ips = Vec::new();
        let mut families = Vec::new();
        for text in cluster_ips {
            let ip = parse_ip(text).ok_or_else(|| InvalidCause::ClusterIp(text.clone()))?;
            if families.contains(&Family::of(ip)) {
                return Err(InvalidCause::TwoClusterIps(Family::of(ip)));
            }
            families.push(Family::of(ip));
            ips.push((FrontendKind::ClusterIp, ip));
        }
        // In Proxy mode the load balancer must see the traffic, so it is not ours to take.
        let ingress = self.status.load_balancer.ingress.iter();
        let balanced = ingress.filter(|ingress| !ingress.ip.is_empty() && ingress.ip_mode.as_deref() != Some("Proxy"));
        let balanced = balanced.map(|ingress| (FrontendKind::LoadBalancerIp, &ingress.ip));
        let external = self.spec.external_ips.iter().map(|ip| (FrontendKind::ExternalIp, ip));
        let mut seen: HashSet<_> = ips.iter().map(|(_, ip)| *ip).collect();
        for (kind, text) in balanced.chain(external) {
            let Some(ip) = parse_ip(text) else {
                notices.push(Notice::UnusableIp { kind, text: text.clone() });
                continue;
            };
            if !families.contains(&Family::of(ip)) {
                notices.push(Notice::NoClusterIpInFamily { kind, ip });
            } else if seen.insert(ip) {
                ips.push((kind, ip));
            }
        }
        Ok(ips.into())
    }

    fn ports(&self, notices: &mut Vec<Notice>) -> Box<[PortSpec]> {
        let mut names = HashSet::new();
        let mut ports = Vec::with_capacity(self.spec.ports.len());
        for port in &self.spec.ports {
            let mut skip = |cause| notices.push(Notice::UnusablePort { port: port.port.0, cause });
            match port.check() {
                Ok(spec) if names.insert((&port.name, spec.protocol)) => ports.push(spec),
                Ok(_) => skip(PortProblem::RepeatedName(port.name.clone())),
                Err(cause) => skip(cause),
            }
        }
        ports.into()
    }

    fn source_ranges(&self, notices: &mut Vec<Notice>) -> Box<[IpNet]> {
        let mut ranges = Vec::new();
        for text in &self.spec.load_balancer_source_ranges {
            match parse_cidr(text) {
                Some(range) => ranges.push(range.trunc()),
                None => notices.push(Notice::UnusableSourceRange(text.clone())),
            }
        }
        ranges.into()
    }

    fn affinity(&self) -> Result<Option<Duration>, InvalidCause> {
        match self.spec.session_affinity.as_deref() {
            None | Some("" | "None") => return Ok(None),
            Some("ClientIP") => {}
            Some(other) => return Err(InvalidCause::SessionAffinity(other.into())),
        }
        let Integer(seconds) = self.spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or_default();
        match u64::try_from(seconds) {
            Ok(0) => Ok(Some(Duration::from_secs(DEFAULT_AFFINITY_SECONDS))),
            Ok(seconds @ ..=MAX_AFFINITY_SECONDS) => Ok(Some(Duration::from_secs(seconds))),
            _ => Err(InvalidCause::AffinityTimeout { seconds, limit: MAX_AFFINITY_SECONDS }),
        }
    }
}

impl PortObject {
    fn check(&self) -> Result<PortSpec, PortProblem> {
        let protocol = parse_protocol(&self.protocol).ok_or_else(|| PortProblem::Protocol(self.protocol.clone()))?;
        let port = parse_port(self.port).ok_or(PortProblem::PortRange)?;
        let node_port = match self.node_port {
            Integer(0) => None,
            number => Some(parse_port(number).ok_or(PortProblem::NodePortRange)?),
        };
        Ok(PortSpec { name: self.name.as_str().into(), protocol, port, node_port })
    }
}

fn traffic_policy(field: &'static str, text: Option<&str>) -> Result<TrafficPolicy, InvalidCause> {
    match text {
        None | Some("" | "Cluster") => Ok(TrafficPolicy::Cluster),
        Some("Local") => Ok(TrafficPolicy::Local),
        Some(other) => Err(InvalidCause::TrafficPolicy { field, value: other.into() }),
    }
}
